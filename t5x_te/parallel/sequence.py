"""Sequence parallelism: between blocks, each device of the model axis holds a slice of every sequence.

The norms, dropout and residual sums are then done once, not on each device. The all-reduce after a block becomes a
reduce-scatter there and an all-gather before the next, which together send the same bytes. No value changes.

Both collectives work on the leading axis, so the matmuls beside them take positions first, as [L, B, ...]. XLA would
otherwise transpose the whole activations, where this transposes only each device's heads or hidden units.
"""

from collections.abc import Callable

import jax

from t5x_te.parallel.mesh import constrain

Matmul = Callable[[jax.Array], jax.Array]


def can_split(length: int) -> bool:
    """Whether the mesh in use has a model axis that cuts sequences of this length evenly."""
    shards = jax.sharding.get_abstract_mesh().shape.get("model", 1)
    return shards > 1 and length % shards == 0


def after_gather(matmul: Matmul, x: jax.Array) -> jax.Array:
    """`matmul` of x [B, L, E], which is split by position, for a kernel that is split by column."""
    sliced = constrain(x.swapaxes(0, 1), "length", "batch", None)
    return matmul(constrain(sliced, None, "batch", None)).swapaxes(0, 1)


def before_scatter(matmul: Matmul, x: jax.Array) -> jax.Array:
    """`matmul` of x [B, L, I] for a kernel that is split by row, with the result split by position."""
    whole = constrain(matmul(x.swapaxes(0, 1)), None, "batch", None)
    return constrain(whole, "length", "batch", None).swapaxes(0, 1)
