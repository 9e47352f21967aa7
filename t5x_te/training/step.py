"""The jitted training step."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh

from t5x_te.backends.devices import on_gpu
from t5x_te.data.fields import Fields
from t5x_te.data.packing import build_batch
from t5x_te.model.layer_order import is_paced
from t5x_te.model.model import Model, fresh_fp8
from t5x_te.model.network import Features
from t5x_te.model.parameters import Tree
from t5x_te.model.staged_order import is_staged
from t5x_te.parallel.mesh import sharding
from t5x_te.parallel.streams import allows_two_streams
from t5x_te.parallel.xla_flags import step_options
from t5x_te.training.gradient_norm import KnownNorm, global_norm
from t5x_te.training.gradients import Objective
from t5x_te.training.metrics import Totals, batch_totals
from t5x_te.training.optimizers import Optimizer
from t5x_te.training.reference import laid_out_like, reference_weights
from t5x_te.training.state import TrainState, abstract_state, shardings_of
from t5x_te.training.update_groups import in_update_groups

TrainStep = Callable[[TrainState, Features, np.float32], tuple[TrainState, Totals]]


@dataclasses.dataclass(frozen=True)
class Trainer:
    """Builds the step. The learning rate is an argument of it, so runs that differ in that share one program."""

    objective: Objective
    optimizer: Optimizer
    mesh: Mesh

    @functools.cached_property
    def abstract_state(self) -> TrainState:
        return abstract_state(self.objective.model, self.optimizer, self.mesh, self.objective.reference)

    def with_model(self, model: Model, reference: Model | None = None) -> "Trainer":
        """The trainer of this model, which keeps its reference unless it is given another."""
        reference = reference or self.objective.reference
        reference = reference and laid_out_like(reference, model)
        objective = dataclasses.replace(self.objective, model=model, reference=reference)
        return dataclasses.replace(self, objective=objective)

    def new_state(
        self,
        params: Tree,
        step: int = 0,
        seed: int = 0,
        slots: optax.OptState | None = None,
        fp8: Tree | None = None,
        frozen: Tree | None = None,
        reference: Tree | None = None,
    ) -> TrainState:
        """A state for these weights, with a fresh optimizer and fresh FP8 scales unless they are given."""
        shardings = shardings_of(self.abstract_state)
        if slots is None:
            slots = jax.jit(self.optimizer.transformation(1.0).init, out_shardings=shardings.optimizer)(params)
        fp8 = fp8 or fresh_fp8(self.abstract_state.fp8)
        state = TrainState(np.int32(step), np.uint32(seed), params, slots, fp8, frozen or {}, reference or {})
        return jax.tree.map(_place, state, shardings)

    def abstract_batch(
        self, sequences: int, input_length: int, target_length: int, packed: bool, fields: Fields | None = None
    ) -> Features:
        """`fields` are the data's, which may add a weight to those of the loss."""
        lengths = {"inputs": input_length, "targets": target_length}
        empty = build_batch([], lengths, packed, batch_size=1, fields=fields or self.objective.loss.fields)
        by_sequence = sharding(self.mesh, "batch")
        batch: dict[str, Any] = {}
        for name, x in empty.items():
            batch[name] = jax.ShapeDtypeStruct((sequences, *x.shape[1:]), x.dtype, sharding=by_sequence)
        return batch

    def trace(self, batch: Features) -> jax.stages.Traced:
        """The `TrainStep` for batches shaped and sharded like this one.

        The step takes over the memory of the state it is given.
        """
        state = self.abstract_state
        learning_rate = jax.ShapeDtypeStruct((), jnp.float32, sharding=sharding(self.mesh))
        step = jax.jit(self._step, out_shardings=(shardings_of(state), sharding(self.mesh)), donate_argnums=0)
        with jax.sharding.use_abstract_mesh(self.mesh.abstract_mesh):
            return step.trace(state, batch, learning_rate)

    def compile(self, batch: Features, options: dict[str, Any] | None = None) -> jax.stages.Compiled:
        """The step that `trace` gives, compiled."""
        # Transformer Engine's partition rules run while XLA compiles, and find the mesh in this thread's context.
        with jax.sharding.use_abstract_mesh(self.mesh.abstract_mesh):
            return self.trace(batch).lower().compile(self._collective_options() | (options or {}))

    def _collective_options(self) -> dict[str, Any]:
        if not on_gpu(self.mesh) or self.mesh.size == 1:
            return {}
        model = self.objective.model
        sizes = self.mesh.shape
        layer = sum(math.prod(x.shape) for name, x in model.specs.items() if name.startswith("encoder/layers_0/"))
        layer_bytes = layer * jnp.dtype(model.options.dtype).itemsize // sizes["model"]
        scanned = bool(model.options.scan_layers)
        paced = is_paced(self.mesh, model.options, model.backend) and self.objective.microbatches == 1
        two_streams = paced and allows_two_streams(self.mesh)
        staged = is_staged(self.mesh, model.options, model.backend) and self.objective.microbatches == 1
        return step_options(layer_bytes, sizes["optimizer"] * sizes["fsdp"], scanned, two_streams, staged)

    def _step(self, state: TrainState, batch: Features, learning_rate: jax.Array) -> tuple[TrainState, Totals]:
        dropout_key = jax.random.fold_in(jax.random.key(state.seed), state.step)
        reference = reference_weights(self.objective.reference, state.reference, state.frozen)
        sums, grads, fp8 = self.objective.gradients(
            state.params, state.fp8, batch, dropout_key, state.frozen, reference
        )
        totals = batch_totals(self.objective.loss, batch, sums, self.objective.model.architecture.pad_id)
        updated, totals["gradient_norm"] = self.update(state, grads, learning_rate)
        applied_rate = self.optimizer.applied_rate(learning_rate, state.step, state.optimizer)
        if applied_rate is not None:
            totals["learning_rate"] = applied_rate
        return updated.replace(fp8=fp8), totals

    @jax.named_scope("optimizer")
    def update(self, state: TrainState, grads: Tree, learning_rate: jax.Array | float) -> tuple[TrainState, jax.Array]:
        """The state after the optimizer's step, and the gradient's norm before any clipping."""
        shardings = shardings_of(self.abstract_state.params)
        norm = global_norm(grads, shardings, self.mesh)
        if on_gpu(self.mesh):
            grads = in_update_groups(grads, shardings)
        transformation = optax.with_extra_args_support(self.optimizer.transformation(learning_rate))
        updates, slots = transformation.update(
            grads, state.optimizer, state.params, norm_of=KnownNorm(grads, norm).norm_of
        )
        params = optax.apply_updates(state.params, updates)
        return state.replace(step=state.step + 1, params=params, optimizer=slots), norm


def _place(value: Any, where: jax.sharding.Sharding) -> jax.Array:
    if isinstance(value, jax.Array):
        return jax.device_put(value, where)
    # `device_put` would have the processes compare their copies of a host value, one collective for each.
    return jax.make_array_from_callback(value.shape, where, np.asarray(value).__getitem__)
