"""The operands and results of the attention kernels, in plain JAX.

Shapes: B sequences, Q queries, K keys, H heads, D head size.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from t5x_te.kernels.operands import Fp8Operand

BLOCK = 64  # positions along each side of a tile
HEAD_SIZES = (64, 128)
LENGTH_MULTIPLE = 8  # The copy engine (TMA) moves eight positions at a time.
REMAINDER_DTYPE = "float8_e5m2"

_REMAINDER_SCALE = 256.0
_PAIRED_BLOCKS = range(4, 23, 2)
_PADDED_QUERY_ID = -1  # No key has it, not even a padded one.


@dataclasses.dataclass(frozen=True)
class AttentionConfig:
    """What a kernel is compiled for, besides its shapes. `keep_rate` is one minus the rate of the values' dropout."""

    head_dim: int
    causal: bool = False
    query_scale: float = 1.0
    keep_rate: float = 1.0


class TiledBias(NamedTuple):
    """A bias that depends on key position minus query position, and is constant far away.

    So a head has only a few distinct tiles at any length: five with T5's buckets, or three if it is causal.

    Attributes:
      diagonals: Float32 [H, near tiles + 1, 2 * BLOCK], at the offsets of `diagonal_offsets`. It takes the gradient.
      tiles, transposed: [H, near tiles, BLOCK, BLOCK], divided by the query scale, with -inf for the causal mask.
    """

    diagonals: jax.Array
    tiles: jax.Array
    transposed: jax.Array


class AttentionInputs(NamedTuple):
    """One call's operands. All but `arrays` are padded to whole blocks.

    Attributes:
      arrays: Each bfloat16 [B, length, parts * H * D]. Their parts, in order, are the queries, keys and values.
      keep_mask: Float32 [B, H, K], 0 where a value is dropped and 1 elsewhere.
      query_ids, key_ids: Segments, [B, Q] and [B, K]. A query sees the keys that have its id.
      ranges: [B, query blocks + key blocks, 2], the start and stop of the other side's blocks that each one visits.
    """

    arrays: tuple[jax.Array, ...]
    bias: TiledBias | None
    keep_mask: jax.Array | None
    query_ids: jax.Array
    key_ids: jax.Array
    ranges: jax.Array

    @property
    def query_blocks(self) -> int:
        return self.query_ids.shape[1] // BLOCK

    def heads(self, config: AttentionConfig) -> int:
        return sum(x.shape[2] for x in self.arrays) // 3 // config.head_dim


class AttentionOutputs(NamedTuple):
    """The forward pass's results. The last two are only for a backward pass.

    Attributes:
      out: Bfloat16 [B, Q, H * D].
      log_totals: The base-2 logarithm of each softmax's divisor, [B, H, Q in whole blocks].
      remainder: The rounding error of `out`, in eight bits. Where one key has nearly all the weight, the logits'
        gradient is a small difference, which would be off by a percent without it.
    """

    out: jax.Array
    log_totals: jax.Array | None = None
    remainder: jax.Array | None = None

    def exact(self) -> jax.Array:
        """The output in float32."""
        assert self.remainder is not None
        return self.out.astype(jnp.float32) + self.remainder.astype(jnp.float32) / _REMAINDER_SCALE


class Fp8AttentionOutputs(NamedTuple):
    """The results of a forward pass that writes its output as the FP8 operand of the next matmul.

    Attributes:
      scaled: The output times the FP8 scale, [B, Q, H * D], for a backward pass. Its float16 has as many bits as
        `AttentionOutputs.exact`, and the scale keeps it in range.
    """

    operand: Fp8Operand
    log_totals: jax.Array
    scaled: jax.Array


def weighted_means(out: jax.Array, d_out: jax.Array, head_dim: int) -> jax.Array:
    """Each query's weighted mean of its weights' gradients, shaped like `log_totals`. `out` is in float32."""
    with jax.named_scope("t5_attention_means"):
        means = (out * d_out).reshape(*d_out.shape[:2], -1, head_dim).sum(-1)
        return in_blocks(means.swapaxes(1, 2))


def remainder_of(exact: jax.Array) -> jax.Array:
    """The scaled error of rounding `exact` to bfloat16."""
    largest = float(jnp.finfo(REMAINDER_DTYPE).max)
    error = exact - exact.astype(jnp.bfloat16).astype(jnp.float32)
    return jnp.clip(error * _REMAINDER_SCALE, -largest, largest)


def forward_warpgroups(query_blocks: int, has_bias: bool) -> int:
    """How many warpgroups, each with a block of queries, share each fetch of keys, values and bias.

    Two do in self-attention of 256 to 1,408 positions, which L2 would otherwise hold back. Shorter ones wait for HBM.
    Longer ones, cross-attention and the backward pass wait for their matmuls.
    """
    return 2 if has_bias and query_blocks in _PAIRED_BLOCKS else 1


def near_blocks(count: int, causal: bool) -> range:
    """The key blocks that `count` tiles are for, as offsets from the query block."""
    return range(1 - count, 1) if causal else range(-(count // 2), count // 2 + 1)


def diagonal_offsets(length: int, limit: int, causal: bool) -> np.ndarray:
    """The offsets of each near tile's diagonals. A last row, for the far tiles, is half -`limit` and half `limit`."""
    reach = min((limit + BLOCK - 2) // BLOCK, (length - 1) // BLOCK)
    count = 1 + reach if causal else 1 + 2 * reach
    near = BLOCK * np.array(near_blocks(count, causal))[:, None] + np.arange(-BLOCK, BLOCK)
    return np.concatenate([near, np.repeat([[-limit, limit]], BLOCK, axis=1)])


def tiled_bias(diagonals: jax.Array, causal: bool, query_scale: float) -> TiledBias:
    """The tiles of these diagonals, in float16: half the bytes of float32, and eight times as precise as bfloat16."""
    within = np.arange(BLOCK) - np.arange(BLOCK)[:, None]
    largest = float(jnp.finfo(jnp.float16).max)
    near = jnp.clip(jax.lax.stop_gradient(diagonals[:, :-1]) / query_scale, -largest, largest).astype(jnp.float16)
    tiles = near[:, :, within + BLOCK]
    if causal:
        offsets = BLOCK * np.array(near_blocks(tiles.shape[1], causal))[:, None, None] + within
        tiles = jnp.where(offsets > 0, -jnp.inf, tiles)
    return TiledBias(diagonals, tiles, tiles.swapaxes(2, 3))


def in_blocks(x: jax.Array) -> jax.Array:
    """x with its last axis padded with zeros to whole blocks."""
    return jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % BLOCK)])


def segments_and_ranges(query_ids: jax.Array, key_ids: jax.Array, causal: bool) -> tuple[jax.Array, ...]:
    """The last three fields of `AttentionInputs`, from segment ids in any order. Padding, id 0, sees nothing."""
    query_ids = in_blocks(query_ids.astype(jnp.int32))
    key_ids = in_blocks(key_ids.astype(jnp.int32))

    def id_bounds(ids: jax.Array) -> tuple[jax.Array, jax.Array]:
        ids = ids.reshape(len(ids), -1, BLOCK)
        return jnp.where(ids > 0, ids, jnp.iinfo(jnp.int32).max).min(-1), ids.max(-1)

    def ranges(visited: jax.Array) -> jax.Array:
        index = jnp.arange(visited.shape[-1], dtype=jnp.int32)
        start = jnp.where(visited, index, len(index)).min(-1)
        stop = jnp.where(visited, index + 1, 0).max(-1)
        return jnp.stack([start, stop], -1)

    query_low, query_high = id_bounds(query_ids)
    key_low, key_high = id_bounds(key_ids)
    # Two blocks can share a segment only if their ranges of ids overlap.
    visited = (query_low[:, :, None] <= key_high[:, None]) & (key_low[:, None] <= query_high[:, :, None])
    if causal:
        visited = jnp.tril(visited)
    block_ranges = jnp.concatenate([ranges(visited), ranges(visited.swapaxes(1, 2))], axis=1)
    return jnp.where(query_ids > 0, query_ids, _PADDED_QUERY_ID), key_ids, block_ranges
