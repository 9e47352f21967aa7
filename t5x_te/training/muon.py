"""Muon: each of the layers' matrices steps along its orthogonalised momentum.

Matrices of one shape and sharding are stacked, so that a few kernels and collectives serve them all.
"""

import collections
import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.sharding import PartitionSpec

from t5x_te.errors import require_number
from t5x_te.model.parameters import Tree, flatten, unflatten
from t5x_te.parallel.mesh import partition_spec, stored_axes
from t5x_te.training.optimizers import AdamWScale, Optimizer, clipping, require_update_settings

# Five steps of this odd quintic take singular values from 0.003 to 1 into the range 0.68 to 1.21.
_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
_NEWTON_SCHULZ_STEPS = 5
_LEAST_NORM = 1e-7
_ADAM_RMS = 0.2  # Adam's steps have about this root mean square. Muon's are given the same, so one rate serves both.

_STACK_ELEMENTS = 2**24  # A device's share of a stack is about this at most, which bounds the memory of an update.
_ADAPTER_FACTORS = ("lora_a", "lora_b")

MeshAxes = tuple[str, ...]


class _Kind(NamedTuple):
    """What the matrices of one stack share. The axes are those of the mesh that shard their rows and columns."""

    shape: tuple[int, ...]
    row_axes: MeshAxes
    column_axes: MeshAxes
    is_adapter: bool


class MuonState(NamedTuple):
    """`momentum` is each matrix's decaying sum of gradients, and `rest` is AdamWScale's state."""

    momentum: Tree
    rest: optax.OptState


@dataclasses.dataclass(frozen=True)
class Muon(Optimizer):
    """Global-norm clipping, then Muon for the layers' matrices and LoRA's factors, and AdamWScale for the rest.

    As in AdamWScale, a step is relative to its weight's root mean square. A factor's is not, as one starts at zero.
    """

    momentum: float = 0.95
    weight_decay: float = 0.0
    clip_norm: float | None = 1.0
    moment_dtype: str = "float32"

    def __post_init__(self) -> None:
        require_number("Muon.momentum", self.momentum, below=1)
        require_update_settings("Muon", self.weight_decay, self.clip_norm, self.moment_dtype)

    def transformation(self, rate: jax.Array | float) -> optax.GradientTransformation:
        return optax.chain(
            clipping(self.clip_norm),
            self._descent(),
            optax.add_decayed_weights(-self.weight_decay),
            optax.scale(rate),
        )

    def _descent(self) -> optax.GradientTransformation:
        """The update at a rate of one, without clipping or decay."""
        for_rest = AdamWScale(clip_norm=None, moment_dtype=self.moment_dtype).transformation(1.0)

        def init(params: Tree) -> MuonState:
            matrices, rest = _split(params)
            return MuonState(optax.tree.zeros_like(unflatten(matrices), self.moment_dtype), for_rest.init(rest))

        def update(grads: Tree, state: MuonState, params: Tree) -> tuple[Tree, MuonState]:
            matrices, rest = _split(params)
            matrix_grads, rest_grads = _split(grads)
            rest_updates, rest_state = for_rest.update(rest_grads, state.rest, rest)
            updates = flatten(rest_updates)
            momentum = flatten(state.momentum)
            for kind, names in _stacks(matrices):
                # XLA merges the kernels that unstack the momentum only if each reads two slices of one stored array.
                terms = jnp.stack([self.momentum * _stack(momentum, names), _stack(matrix_grads, names)])
                decayed, stacked_grads = jax.lax.optimization_barrier(terms)
                nesterov = self.momentum * (decayed + stacked_grads) + stacked_grads
                steps = _steps(nesterov, _stack(matrices, names), kind)
                for index, name in enumerate(names):
                    updates[name] = steps[index]
                    momentum[name] = (decayed[index] + stacked_grads[index]).astype(self.moment_dtype)
            return unflatten(updates), MuonState(unflatten(momentum), rest_state)

        return optax.GradientTransformation(init, update)


def _steps(momenta: jax.Array, weights: jax.Array, kind: _Kind) -> jax.Array:
    """The steps of a stack of matrices, at a rate of one."""
    directions = _orthogonalise_once_each(momenta.astype(jnp.bfloat16), kind).astype(jnp.float32)
    steps = -_ADAM_RMS * math.sqrt(max(kind.shape)) * directions
    if kind.is_adapter:
        return steps
    rms = jnp.sqrt(jnp.mean(jnp.square(weights), axis=(1, 2), keepdims=True))
    return steps * jnp.maximum(rms, AdamWScale.min_scale)


def _stack(arrays: dict[str, jax.Array], names: list[str]) -> jax.Array:
    return jnp.stack([arrays[name] for name in names], dtype=jnp.float32)


def orthogonalise(matrices: jax.Array) -> jax.Array:
    """A stack of matrices with the same singular vectors, and singular values near one. Zero stays zero."""
    rows, columns = matrices.shape[1:]
    if rows > columns:
        return orthogonalise(matrices.mT).mT
    norms = jnp.linalg.matrix_norm(matrices.astype(jnp.float32), keepdims=True)
    x = (matrices / jnp.maximum(norms, _LEAST_NORM)).astype(matrices.dtype)
    a, b, c = _NEWTON_SCHULZ
    for _ in range(_NEWTON_SCHULZ_STEPS):
        gram = x @ x.mT
        squared = jnp.matmul(gram, gram, preferred_element_type=jnp.float32)
        polynomial = a * jnp.eye(rows) + b * gram.astype(jnp.float32) + c * squared
        x = polynomial.astype(x.dtype) @ x
    return x


def _split(tree: Tree) -> tuple[dict[str, jax.Array], Tree]:
    """Muon's matrices by their paths, and the tree of all else."""
    flat = flatten(tree)
    matrices = {
        name: x for name, x in flat.items() if "/layers_" in name and name.endswith(("kernel", *_ADAPTER_FACTORS))
    }
    return matrices, unflatten({name: x for name, x in flat.items() if name not in matrices})


def _stacks(matrices: dict[str, jax.Array]) -> Iterator[tuple[_Kind, list[str]]]:
    """The names of the matrices that are stacked together, and their kind."""
    by_kind = collections.defaultdict(list)
    for name in sorted(matrices):
        by_kind[_kind_of(name, matrices[name].shape)].append(name)
    devices = max(jax.sharding.get_abstract_mesh().size, 1)
    for kind, names in by_kind.items():
        most = devices * math.ceil(_STACK_ELEMENTS / math.prod(kind.shape))
        for start in range(0, len(names), most):
            yield kind, names[start : start + most]


def _kind_of(name: str, shape: tuple[int, ...]) -> _Kind:
    mesh = jax.sharding.get_abstract_mesh()
    unsplit = [axis for axis, size in mesh.shape.items() if size == 1]
    spec = partition_spec(stored_axes(mesh, shape, _logical_axes(name)), without=unsplit)
    row_axes, column_axes = ((axes,) if isinstance(axes, str) else axes or () for axes in spec)
    return _Kind(shape, row_axes, column_axes, is_adapter=name.endswith(_ADAPTER_FACTORS))


def _logical_axes(name: str) -> tuple[str, str]:
    """A matrix's axes, as far as its sharding goes: attention's inner axis is sharded like the MLP's."""
    *_, module, leaf = name.split("/")
    rows, columns = ("mlp", "embed") if module in ("out", "wo") else ("embed", "mlp")
    return ("rank" if leaf == "lora_b" else rows), ("rank" if leaf == "lora_a" else columns)


def _orthogonalise_once_each(matrices: jax.Array, kind: _Kind) -> jax.Array:
    """`orthogonalise`, with the matrices dealt out to all the mesh's devices. Zeros fill the last round."""
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.size <= 1:
        return orthogonalise(matrices)
    sharded = {1: kind.row_axes, 2: kind.column_axes}
    copies = tuple(
        axis for axis, size in mesh.shape.items() if size > 1 and axis not in kind.row_axes + kind.column_axes
    )

    @functools.partial(
        jax.shard_map,
        in_specs=PartitionSpec(copies, kind.row_axes, kind.column_axes),
        out_specs=PartitionSpec(copies, kind.row_axes, kind.column_axes),
    )
    def on_device(shards: jax.Array) -> jax.Array:
        for dimension, axes in sharded.items():
            if axes:
                shards = jax.lax.all_to_all(shards, axes, split_axis=0, concat_axis=dimension, tiled=True)
        shards = orthogonalise(shards)
        for dimension, axes in reversed(sharded.items()):
            if axes:
                shards = jax.lax.all_to_all(shards, axes, split_axis=dimension, concat_axis=0, tiled=True)
        return shards

    count = len(matrices)
    as_stored = PartitionSpec(None, kind.row_axes, kind.column_axes)
    padded = jnp.pad(matrices, [(0, -count % mesh.size), (0, 0), (0, 0)])
    dealt = on_device(jax.lax.with_sharding_constraint(padded, as_stored))
    return jax.lax.with_sharding_constraint(dealt, as_stored)[:count]
