"""Slots through which our FP8 modules report a weight's gradient before it is summed, so that we choose when it is.

A weight's slots are copies of it along a new first axis, which nothing reads. Their gradient is the partial sums.
"""

import collections

import jax
import jax.numpy as jnp

from t5x_te.backends.xla_fp8 import SLOTS
from t5x_te.kernels.grids import NORM_BLOCKS
from t5x_te.model import layout
from t5x_te.model.parameters import Tree, flatten, unflatten
from t5x_te.parallel.mesh import automatic_batch_shards


def with_norm_slots(weights: Tree) -> Tree:
    """Unrolled weights with a slot for each block of the norms' backward kernel. A launch then sums all layers'."""
    flat = flatten(weights)
    alike = collections.defaultdict(list)
    for path in flat:
        if "/layers_" in path and path.endswith("/scale"):
            alike[layout.stacked_path(path)].append(path)
    for paths in alike.values():
        # The barrier keeps XLA from splitting that sum by layer again.
        scales = jax.lax.optimization_barrier(jnp.stack([flat[path] for path in paths]))
        slots = copies(scales, automatic_batch_shards() * NORM_BLOCKS, axis=1)
        flat |= {path + SLOTS: of_layer for path, of_layer in zip(paths, jnp.unstack(slots), strict=True)}
    return unflatten(flat)


def copies(x: jax.Array, count: int, axis: int) -> jax.Array:
    """Its transpose sums in x's dtype, so bfloat16 gradients cross devices as such."""
    shape = *x.shape[:axis], count, *x.shape[axis:]
    return jax.lax.broadcast_in_dim(x, shape, [other for other in range(len(shape)) if other != axis])
