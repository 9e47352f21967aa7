"""How the attention kernels store their results: as they are, or as a matmul's FP8 operand.

Shapes: B sequences, L positions, P parts, H heads, D head size.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from t5x_te.kernels.attention_inputs import BLOCK
from t5x_te.kernels.attention_walk import Head, Ref, load_column_vector, smem_tiles, span
from t5x_te.kernels.operands import Fp8Operand, saturated


class Store(NamedTuple):
    """A tile in registers and its place in global memory, where it lies `transposed` or not.

    With a `scale`, the tile is multiplied by it and saturates in the destination's dtype.
    """

    destination: Ref
    tile: jax.Array
    scale: jax.Array | None = None
    transposed: bool = False

    def write_to(self, buffer: Ref) -> None:
        tile = plgpu.layout_cast(self.tile, plgpu.Layout.WGMMA_TRANSPOSED) if self.transposed else self.tile
        view = buffer.T if self.transposed else buffer
        view[...] = tile.astype(buffer.dtype) if self.scale is None else saturated(tile, self.scale, buffer.dtype)


class AmaxStore(NamedTuple):
    """The largest magnitudes of a tile's rows, and the place of their maximum: `slots[index]`."""

    slots: Ref
    index: jax.Array
    by_row: jax.Array


Stores = list[Store | AmaxStore]


def store(head: Head, stores: Stores) -> None:
    """Stores a warpgroup's results through the shared memory that its walk has given back."""
    tiles = [each for each in stores if isinstance(each, Store)]
    maxima = [each for each in stores if isinstance(each, AmaxStore)]

    def through(*shared: Sequence[Ref]) -> None:
        tile_buffers, row_buffers = ([buffer.at[head.warpgroup] for buffer in buffers] for buffers in shared)
        for buffer, (slots, index, by_row) in zip(row_buffers, maxima, strict=True):
            # Mosaic's own reduction across warps has one scratch buffer, in which two warpgroups would race.
            buffer[...] = by_row
            slots[index] = load_column_vector(buffer).max(0)
        for buffer, tile in zip(tile_buffers, tiles, strict=True):
            tile.write_to(buffer)
        plgpu.commit_smem()
        for buffer, tile in zip(tile_buffers, tiles, strict=True):
            plgpu.copy_smem_to_gmem(buffer, tile.destination)
        plgpu.wait_smem_to_gmem(0)

    head.scoped(
        through,
        [smem_tiles((head.warpgroups, *tile.destination.shape), tile.destination.dtype) for tile in tiles],
        [plgpu.SMEM((head.warpgroups, BLOCK), jnp.float32) for _ in maxima],
    )


def operand_type(sequences: int, length: int, parts: int, heads: int, head_dim: int, dtype: str) -> Fp8Operand:
    """The arrays in which a kernel writes the operand of a tensor [B, L, P * H * D].

    The transposed one is [P * H * D, B * L], with each sequence in whole blocks. Each tile has an amax of its own.
    """
    blocks = -(-length // BLOCK)
    columns = parts * heads * head_dim
    array: Any = jax.ShapeDtypeStruct
    return Fp8Operand(
        values=array((sequences, length, columns), dtype),
        transposed=array((columns, sequences * blocks * BLOCK), dtype),
        amax=array((sequences, heads, parts, blocks), jnp.float32),
    )


def quantized(head: Head, operand: Any, scale_inv: Ref, block: jax.Array, part: int, tile: jax.Array) -> Stores:
    """The stores of a tile as part of an FP8 operand. `operand` refers to `operand_type`'s arrays."""
    scale = 1 / scale_inv[0]
    # An 8-bit tile cannot change its layout, so both copies are cast from one of 16 bits.
    rounded = tile.astype(jnp.bfloat16)
    row_maxima = jnp.abs(tile).max(1).astype(jnp.bfloat16).astype(jnp.float32)
    tokens = span(lax.axis_index("sequence") * operand.amax.shape[-1] + block)
    return [
        Store(head.tile(operand.values, block, part), rounded, scale),
        Store(operand.transposed.at[head.columns(part), tokens], rounded, scale, transposed=True),
        AmaxStore(head.of(operand.amax).at[part], block, row_maxima),
    ]
