"""The gradient's global norm, as one sum on each device and one all-reduce."""

import collections
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from t5x_te.backends.devices import on_gpu
from t5x_te.model.parameters import Tree

_ARRAYS_PER_SUM = 64  # XLA gives a kernel at most 96 operands.


class KnownNorm(NamedTuple):
    """A gradient and its norm, which the step reports and which clipping then need not compute again."""

    grads: Tree
    norm: jax.Array

    def norm_of(self, grads: Any) -> jax.Array:
        """The norm of these, which an optimizer may have changed on their way to the clipping."""
        return self.norm if grads is self.grads else optax.tree.norm(grads)


def global_norm(grads: Tree, shardings: Tree, mesh: Mesh) -> jax.Array:
    """`optax.tree.norm`, which on a GPU would launch several kernels for each leaf."""
    if mesh.size == 1 and not on_gpu(mesh):
        return optax.tree.norm(grads)
    leaves = jax.tree.leaves(grads)
    places = jax.tree.leaves(shardings)
    if all(place.is_fully_replicated for place in places):
        return jnp.sqrt(_sum_of_squares(leaves, [1] * len(leaves)))

    def on_device(*shards: jax.Array) -> jax.Array:
        copies = list(map(_copies, leaves, places))
        return jax.lax.psum(_sum_of_squares(list(shards), copies), mesh.axis_names)

    in_specs = tuple(place.spec for place in places)
    summed = jax.shard_map(on_device, mesh=mesh, in_specs=in_specs, out_specs=PartitionSpec(), check_vma=False)
    return jnp.sqrt(summed(*leaves))


def _copies(x: jax.Array, place: NamedSharding) -> int:
    """How many devices hold each of the array's shards."""
    return place.num_devices * math.prod(place.shard_shape(x.shape)) // x.size


def _sum_of_squares(arrays: list[jax.Array], copies: list[int]) -> jax.Array:
    """Arrays of one shape are added element by element first, so that one kernel reduces them all."""
    alike = collections.defaultdict(list)
    for x, count in zip(arrays, copies, strict=True):
        alike[x.shape, count].append(x)
    total = jnp.zeros(())
    for (_, count), group in alike.items():
        for start in range(0, len(group), _ARRAYS_PER_SUM):
            squares = sum(jnp.square(x) for x in group[start : start + _ARRAYS_PER_SUM])
            total += jnp.sum(squares) / count
    return total
