"""The loss and gradients of a batch, over microbatches and a mesh."""

import dataclasses
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from t5x_te.model import layout
from t5x_te.model.model import Model
from t5x_te.model.network import T5, Features
from t5x_te.model.parameters import Tree, flatten, unflatten
from t5x_te.parallel.mesh import DATA_AXES, constrain, data_shards
from t5x_te.training.loss import LossSettings, LossSums, projected_loss, weights_and_divisor


class Gradients(NamedTuple):
    sums: LossSums
    grads: Tree
    fp8: Tree  # the next FP8 state


class _Weights(NamedTuple):
    """Arranged weights. Only `trained` is differentiated, so the frozen ones' gradient GEMMs are dead code."""

    trained: Tree
    frozen: Tree


@dataclasses.dataclass(frozen=True)
class Objective:
    """A model's loss on whole batches. Its methods are for use under `jit`, with the mesh set."""

    model: Model
    loss: LossSettings
    microbatches: int = 1

    def sums(self, weights: Tree, fp8: Tree, batch: Features) -> LossSums:
        """The summed loss of a batch, without dropout and not normalised."""
        batch, _ = self._with_loss_weights(batch)
        microbatches = self._split(batch)
        sums = jax.lax.map(lambda microbatch: self._loss(weights, fp8, microbatch, None), microbatches)
        return jax.tree.map(jnp.sum, sums)

    def gradients(
        self, params: Tree, fp8: Tree, batch: Features, key: jax.Array | None, frozen: Tree | None = None
    ) -> Gradients:
        """The gradient of the normalised loss as a tree like `params`, with the summed loss and the next FP8 state."""
        batch, divisor = self._with_loss_weights(batch)
        reduce_once = self.microbatches > 1 and _data_shards() > 1 and self.model.backend.runs_per_shard
        accumulate = self._accumulate_per_shard if reduce_once else self._accumulate
        trained, operands = self.model.step_weights(params, fp8, self.microbatches)
        result = accumulate(_Weights(trained, layout.add(frozen or {}, operands)), fp8, batch, key)
        (grads,) = jax.linear_transpose(self.model.arrange, params)(_as_float32(result.grads))
        # Dividing last keeps FP8 gradients at one scale whatever the batch, and makes microbatches add up exactly.
        return result._replace(grads=jax.tree.map(lambda grad: grad / divisor, grads))

    def _with_loss_weights(self, batch: Features) -> tuple[Features, jax.Array]:
        weights, divisor = weights_and_divisor(self.loss, batch)
        return {**batch, "decoder_loss_weights": weights}, divisor

    def _split(self, batch: Features) -> Features:
        """The batch with a leading axis of microbatches.

        Microbatch i is every n-th sequence from the i-th, so each draws evenly on all devices and no sequence moves.
        """
        return {
            name: constrain(x.reshape(-1, self.microbatches, x.shape[1]).swapaxes(0, 1), None, "batch")
            for name, x in batch.items()
        }

    def _loss(self, weights: Tree, fp8: Tree, batch: Features, key: jax.Array | None) -> LossSums:
        hidden, kernel = self.model.apply(weights, fp8, T5.loss_operands, batch, dropout_key=key)
        with jax.named_scope("loss"), self.model.tracing():
            return projected_loss(
                self.loss, hidden, kernel, batch["decoder_target_tokens"], batch["decoder_loss_weights"]
            )

    def _differentiate(self, weights: _Weights, fp8: Tree, batch: Features, key: jax.Array | None) -> Gradients:
        def loss(trained: Tree, fp8: Tree) -> tuple[jax.Array, LossSums]:
            sums = self._loss(layout.add(trained, weights.frozen), fp8, batch, key)
            return sums.loss, sums

        backend = self.model.backend
        with self.model.tracing():
            variables = backend.fp8_variables(fp8)
            (grads, measured), sums = jax.grad(loss, argnums=(0, 1), has_aux=True)(weights.trained, variables)
        if not self.model.trains_encoder:  # Their amax would be the only reason to compute the encoder's gradients.
            unmeasured = {name: x for name, x in flatten(variables).items() if re.match(r"encoder/.*/grad", name)}
            measured = unflatten(flatten(measured) | unmeasured)
        return Gradients(sums, self.model.as_stored(grads), backend.next_fp8(fp8, measured))

    def _accumulate(self, weights: _Weights, fp8: Tree, batch: Features, key: jax.Array | None) -> Gradients:
        if self.microbatches == 1:
            return self._differentiate(weights, fp8, batch, key)

        def add(total: Gradients, indexed: tuple[jax.Array, Features]) -> tuple[Gradients, None]:
            index, microbatch = indexed
            microbatch_key = None if key is None else jax.random.fold_in(key, index)
            result = self._differentiate(weights, fp8, microbatch, microbatch_key)
            sums = jax.tree.map(jnp.add, total.sums, result.sums)
            grads = jax.tree.map(jnp.add, total.grads, result.grads)
            return Gradients(sums, grads, _map_fp8(jnp.minimum, jnp.maximum, total.fp8, result.fp8)), None

        initial = Gradients(
            LossSums(*jnp.zeros(3)),
            self.model.as_stored(jax.tree.map(lambda weight: jnp.zeros(weight.shape), weights.trained)),
            _map_fp8(lambda scale: jnp.full_like(scale, jnp.inf), jnp.zeros_like, fp8),
        )
        total, _ = jax.lax.scan(add, initial, (jnp.arange(self.microbatches), self._split(batch)))
        return total

    def _accumulate_per_shard(self, weights: _Weights, fp8: Tree, batch: Features, key: jax.Array | None) -> Gradients:
        """`_accumulate` with one reduction across the data shards, where XLA would make one for each microbatch."""
        mesh = jax.sharding.get_abstract_mesh()
        manual = {axis for axis, size in mesh.shape.items() if axis in DATA_AXES or size == 1}
        replicated = PartitionSpec()
        sharded = PartitionSpec(DATA_AXES)

        def on_shard(weights: _Weights, fp8: Tree, batch: Features, keys: jax.Array | None) -> Gradients:
            shard_key = None if keys is None else keys[0]
            local = self._accumulate(weights, fp8, batch, shard_key)
            grads = jax.tree.map(lambda grad: grad.astype(self.model.options.dtype), local.grads)
            return jax.tree.map(lambda x: x[None], local._replace(grads=grads))

        keys = None if key is None else jax.random.split(key, _data_shards())
        in_specs = replicated, replicated, sharded, sharded
        per_shard = jax.shard_map(on_shard, in_specs=in_specs, out_specs=sharded, axis_names=manual, check_vma=False)
        shards = per_shard(weights, fp8, batch, keys)
        sums, grads = jax.tree.map(lambda x: jax.lax.reduce_sum(x, (0,)), (shards.sums, shards.grads))
        next_fp8 = _map_fp8(lambda x: x.min(0), lambda x: x.max(0), shards.fp8)
        return Gradients(sums, self.model.as_stored(grads), next_fp8)


def _map_fp8(on_scales: Callable[..., Any], on_histories: Callable[..., Any], *states: Tree) -> Tree:
    """A tree map over FP8 states, with one function for the scales and another for the amax histories.

    Microbatches and data shards all start from one state, so their smallest scale and largest amax are the batch's.
    """
    flats = [flatten(state) for state in states]
    mapped = {}
    for name in flats[0]:
        function = on_scales if name.endswith("_scale") else on_histories
        mapped[name] = function(*(flat[name] for flat in flats))
    return unflatten(mapped)


def _data_shards() -> int:
    return data_shards(jax.sharding.get_abstract_mesh())


def _as_float32(tree: Tree) -> Tree:
    return jax.tree.map(lambda x: x.astype(jnp.float32), tree)
