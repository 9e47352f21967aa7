"""Has XLA update several small weights in one GPU kernel, whatever the optimizer.

Sharded over 64 GPUs, a weight takes less time to update than a kernel takes to launch. XLA merges kernels of one shape
only if they read the same array, so each group of gradients is multiplied by a one from an array of its own.
"""

import collections
import math

import jax
import jax.numpy as jnp

from t5x_te.model.parameters import Tree

_GROUP_SIZE = 8  # A thread holds the new weights and moments of the whole group in its registers.
_SMALL = 2**20  # elements on a device; beside the update of more, a launch counts for little


def in_update_groups(grads: Tree, shardings: Tree) -> Tree:
    """The same values."""
    leaves, structure = jax.tree.flatten(grads)
    alike = collections.defaultdict(list)
    for index, place in enumerate(jax.tree.leaves(shardings)):
        shape = place.shard_shape(leaves[index].shape)
        if math.prod(shape) <= _SMALL:
            alike[shape].append(index)
    groups = [
        same[start : start + _GROUP_SIZE] for same in alike.values() for start in range(0, len(same), _GROUP_SIZE)
    ]
    shared = jax.lax.optimization_barrier([jnp.ones(2) for _ in groups])  # A scalar would not count as an array.
    for group, ones in zip(groups, shared, strict=True):
        for index in group:
            leaves[index] *= ones[0]
    return jax.tree.unflatten(structure, leaves)
