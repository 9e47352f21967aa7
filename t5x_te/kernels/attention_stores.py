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
from t5x_te.kernels.attention_walk import Head, Ref, load_column_vector, load_tile, smem_tiles, span
from t5x_te.kernels.operands import Fp8Operand, saturated

Copies = list[tuple[Ref, Ref]]  # from shared to global memory


class Store(NamedTuple):
    """A tile in registers, and its place in global memory."""

    destination: Ref
    tile: jax.Array

    def buffers(self, warpgroups: int) -> list[Any]:
        return [smem_tiles((warpgroups, *self.tile.shape), self.destination.dtype)]

    def stage(self, buffer: Ref) -> Copies:
        buffer[...] = self.tile.astype(buffer.dtype)
        return [(buffer, self.destination)]


class Fp8Store(NamedTuple):
    """A tile in registers, as one block of one part of an FP8 operand. `operand` refers to `operand_type`'s arrays."""

    head: Head
    operand: Any
    scale_inv: Ref
    block: jax.Array
    part: int
    tile: jax.Array

    def buffers(self, warpgroups: int) -> list[Any]:
        shape = self.tile.shape
        dtype = self.operand.values.dtype
        return [
            smem_tiles((warpgroups, *shape), jnp.bfloat16),
            smem_tiles((warpgroups, *shape), dtype),
            smem_tiles((warpgroups, *shape[::-1]), dtype),
            plgpu.SMEM((warpgroups, BLOCK), jnp.float32),
        ]

    def stage(self, rounded: Ref, values: Ref, transposed: Ref, row_maxima: Ref) -> Copies:
        head, operand, scale_inv, block, part, tile = self
        # Only a tile of 16 bits can be transposed. In registers, that would leave room for fewer blocks of threads.
        rounded[...] = tile.astype(rounded.dtype)
        # Mosaic's own reduction across warps has one scratch buffer, in which two warpgroups would race.
        row_maxima[...] = jnp.abs(load_tile(rounded)).max(1)
        head.of(operand.amax)[part, block] = load_column_vector(row_maxima).max(0)
        scale = 1 / scale_inv[0]
        values[...] = saturated(load_tile(rounded), scale, values.dtype)
        transposed[...] = saturated(load_tile(rounded.T), scale, transposed.dtype)
        tokens = span(lax.axis_index("sequence") * operand.amax.shape[-1] + block)
        return [
            (values, head.tile(operand.values, block, part)),
            (transposed, operand.transposed.at[head.columns(part), tokens]),
        ]


def store(head: Head, stores: Sequence[Store | Fp8Store]) -> None:
    """Stores a warpgroup's results through the shared memory that its walk has given back."""

    def through(all_buffers: Sequence[Sequence[Ref]]) -> None:
        copies = []
        for result, buffers in zip(stores, all_buffers, strict=True):
            copies += result.stage(*(buffer.at[head.warpgroup] for buffer in buffers))
        plgpu.commit_smem()
        for buffer, destination in copies:
            plgpu.copy_smem_to_gmem(buffer, destination)
        plgpu.wait_smem_to_gmem(0)

    head.scoped(through, [result.buffers(head.warpgroups) for result in stores])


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
