"""The loss and gradients of a batch, over microbatches and a mesh."""

import dataclasses
import operator
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from t5x_te.errors import UserError
from t5x_te.model import layout
from t5x_te.model.flops import Flops, step_flops, training_flops
from t5x_te.model.model import Model
from t5x_te.model.network import T5, Features
from t5x_te.model.parameters import Tree, flatten, unflatten
from t5x_te.parallel.mesh import DATA_AXES, constrain, data_shards
from t5x_te.training.losses import Loss, LossBatch, Outputs, Sums

_WEIGHTS = "term_weights"  # The loss's weights travel with a batch's features, to be split as they are.


class Gradients(NamedTuple):
    sums: Sums
    grads: Tree
    fp8: Tree  # the next FP8 state


class _Weights(NamedTuple):
    """Arranged weights. Only `trained` is differentiated, so the frozen ones' gradient GEMMs are dead code."""

    trained: Tree
    frozen: Tree
    reference: Tree


@dataclasses.dataclass(frozen=True)
class Objective:
    """A model's loss on whole batches. Its methods are for use under `jit`, with the mesh set.

    Attributes:
      reference: The frozen model that the loss compares with. The methods take its `reference_weights`.
    """

    model: Model
    loss: Loss
    microbatches: int = 1
    reference: Model | None = None

    def sums(self, weights: Tree, fp8: Tree, batch: Features, reference: Tree | None = None) -> Sums:
        """The summed loss of a batch, without dropout and not normalised."""

        def of_microbatch(features: Features) -> Sums:
            return self._loss(weights, fp8, features, None, self._reference_outputs(reference or {}, features))

        batch, _ = self._with_loss_weights(batch)
        return jax.tree.map(jnp.sum, jax.lax.map(of_microbatch, self._split(batch)))

    def gradients(
        self,
        params: Tree,
        fp8: Tree,
        batch: Features,
        key: jax.Array | None,
        frozen: Tree | None = None,
        reference: Tree | None = None,
    ) -> Gradients:
        """The gradient of the normalised loss as a tree like `params`, with the summed loss and the next FP8 state."""
        batch, divisor = self._with_loss_weights(batch)
        reduce_once = self.microbatches > 1 and _data_shards() > 1 and self.model.backend.runs_per_shard
        accumulate = self._accumulate_per_shard if reduce_once else self._accumulate
        trained, operands = self.model.step_weights(params, fp8, self.microbatches)
        result = accumulate(_Weights(trained, layout.add(frozen or {}, operands), reference or {}), fp8, batch, key)
        (grads,) = jax.linear_transpose(self.model.arrange, params)(_as_float32(result.grads))
        # Dividing last keeps FP8 gradients at one scale whatever the batch, and makes microbatches add up exactly.
        return result._replace(grads=jax.tree.map(lambda grad: grad / divisor, grads))

    def flops(self, input_length: int, target_length: int) -> Flops:
        """What one sequence of a training step needs, the reference's forward pass included."""
        own = step_flops(self.model, input_length, target_length)
        dense, attention, logits = map(operator.add, own, self.reference_flops(input_length, target_length))
        return Flops(dense, attention, 0 if self.loss.fields.are_candidates else logits)

    def reference_flops(self, input_length: int, target_length: int) -> Flops:
        if self.reference is None:
            return Flops(0, 0, 0)
        both_passes = training_flops(self.reference.architecture, input_length, target_length)
        return Flops(*(count // 3 for count in both_passes))

    def _with_loss_weights(self, batch: Features) -> tuple[Features, jax.Array]:
        weights = self.loss.weights(batch)
        return {**batch, _WEIGHTS: weights}, self.loss.divisor(weights)

    def _split(self, batch: Features) -> Features:
        """The batch with a leading axis of microbatches.

        Microbatch i is every n-th sequence from the i-th, so each draws evenly on all devices and no sequence moves.
        """
        return {
            name: constrain(x.reshape(-1, self.microbatches, x.shape[1]).swapaxes(0, 1), None, "batch")
            for name, x in batch.items()
        }

    def _loss_batch(self, features: Features) -> LossBatch:
        return LossBatch(features, self.loss.fields, self.loss.per_token, features[_WEIGHTS])

    def _reference_outputs(self, weights: Tree, features: Features) -> Outputs | None:
        if self.reference is None:
            return None
        with jax.named_scope("reference"):
            hidden, kernel = self.reference.apply(weights, {}, lambda t5: (t5(features), t5.output_kernel()))
        return Outputs(self._loss_batch(features), hidden, kernel)

    def _loss(
        self, weights: Tree, fp8: Tree, features: Features, key: jax.Array | None, reference: Outputs | None
    ) -> Sums:
        hidden, kernel = self.model.apply(weights, fp8, T5.loss_operands, features, dropout_key=key)
        batch = self._loss_batch(features)
        with jax.named_scope("loss"), self.model.tracing():
            return _checked(self.loss, self.loss.sums(batch, Outputs(batch, hidden, kernel), reference))

    def _differentiate(self, weights: _Weights, fp8: Tree, batch: Features, key: jax.Array | None) -> Gradients:
        reference = self._reference_outputs(weights.reference, batch)

        def loss(trained: Tree, fp8: Tree) -> tuple[jax.Array, Sums]:
            sums = self._loss(layout.add(trained, weights.frozen), fp8, batch, key, reference)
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
            Sums(jnp.zeros(()), {name: jnp.zeros(()) for name in self.loss.metrics}),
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


def _checked(loss: Loss, sums: Sums) -> Sums:
    """The sums in float32. A user's own loss may have returned something else."""
    name = type(loss).__name__
    if not isinstance(sums, Sums) or any(jnp.ndim(value) for value in jax.tree.leaves(sums)):
        raise UserError(f"{name}.sums must return Sums(loss, metrics) of single numbers, such as `batch.total` gives.")
    if sums.metrics.keys() != set(loss.metrics):
        raise UserError(
            f"{name}.sums returns the metrics {sorted(sums.metrics)}, but {name}.metrics is {loss.metrics!r}. "
            "Make them the same."
        )
    return jax.tree.map(lambda value: jnp.asarray(value, jnp.float32), sums)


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
