"""Reads a checkpoint straight into the arrangement and precision of prediction, so that nothing is held twice."""

import dataclasses
import functools
import logging
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

from t5x_te.checkpoints.adapters import merged
from t5x_te.checkpoints.opening import for_architecture
from t5x_te.checkpoints.source import Checkpoint
from t5x_te.checkpoints.stored import Stored
from t5x_te.decoding.weights import dtype_of
from t5x_te.model import layout
from t5x_te.model.lora import arrange_factors, factor_specs
from t5x_te.model.model import Model
from t5x_te.model.parameters import Tree, flatten, parameter_specs, unflatten
from t5x_te.parallel.mesh import sharding

logger = logging.getLogger(__name__)


class _Tensor(NamedTuple):
    stored: Stored
    axes: tuple[str | None, ...]


def read_arranged(checkpoint: Checkpoint, model: Model, mesh: Mesh) -> Tree:
    """The model's adapters stay beside their kernels: merged in bfloat16 or FP8, they could be rounded away."""
    checkpoint = for_architecture(
        checkpoint if checkpoint.lora == model.lora else merged(checkpoint), model.architecture
    )
    params = checkpoint.params
    specs = parameter_specs(model.architecture)
    tensors = flatten(
        layout.arrange_with(
            model.architecture, model.options, lambda name: _Tensor(params[name], specs[name].axes), _stack
        )
    )
    targets = {
        name: jax.ShapeDtypeStruct(stored.shape, dtype_of(model, name), sharding=sharding(mesh, *axes))
        for name, (stored, axes) in tensors.items()
    }
    arranged = dataclasses.replace(checkpoint, stored={name: tensor.stored for name, tensor in tensors.items()})
    return layout.add(unflatten(arranged.read(targets)), _read_factors(checkpoint, model, mesh))


def _read_factors(checkpoint: Checkpoint, model: Model, mesh: Mesh) -> Tree:
    if not checkpoint.lora:
        return {}
    specs = factor_specs(checkpoint.lora, model.architecture).items()
    whole = sharding(mesh)
    targets = {f"params/{name}": jax.ShapeDtypeStruct(spec.shape, "float32", sharding=whole) for name, spec in specs}
    arrange = functools.partial(arrange_factors, checkpoint.lora, model.architecture, model.options)
    return jax.jit(arrange, out_shardings=whole)(unflatten(checkpoint.read(targets))["params"])


def _stack(parts: Sequence[_Tensor], axis: int) -> _Tensor:
    axes = parts[0].axes
    return _Tensor(Stored.stacked([part.stored for part in parts], axis), (*axes[:axis], None, *axes[axis:]))


def read_fp8(checkpoint: Checkpoint, model: Model, mesh: Mesh) -> Tree:
    """The FP8 state. Empty unless the model uses delayed scaling and training has moved the scales."""
    with jax.set_mesh(mesh):
        state = flatten({"fp8": model.initial_fp8()})
    if not state:
        return {}
    # Prediction reads no amax history, so it does not matter how long a one the checkpoint kept.
    whole = sharding(mesh)
    wanted = {
        n: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=whole) for n, x in state.items() if n.endswith("scale")
    }
    scales = checkpoint.read(wanted) if wanted.keys() <= checkpoint.tensors.keys() else {}
    if all((np.asarray(scale) == 1).all() for scale in scales.values()):
        logger.info("The checkpoint has no FP8 scales for these settings, so each token is scaled by its own amax.")
        return {}
    placed = {n: jax.make_array_from_callback(x.shape, whole, x.__getitem__) for n, x in state.items()}
    return unflatten(placed | scales)["fp8"]
