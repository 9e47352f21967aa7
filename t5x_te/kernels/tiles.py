"""The steps of a Mosaic GPU kernel in which one warpgroup turns a tile of 64 x 64 into part of an `Fp8Operand`."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from t5x_te.kernels.grids import TILE
from t5x_te.kernels.operands import saturated

LAYOUT = plgpu.Layout.WGMMA  # the layout that has a transposed counterpart
_STAGES = 2  # One tile is written to shared memory while the one before leaves it.


def tiling(dtype: Any, columns: int = TILE) -> tuple[Any, ...]:
    """The transforms of a tile in shared memory, so that a warp's accesses fall in different banks."""
    return plgpu.TilingTransform((8, columns)), plgpu.SwizzleTransform(columns * jnp.dtype(dtype).itemsize)  # type: ignore[abstract]


def span(tile: jax.Array | int, size: int = TILE) -> Any:
    return pl.ds(tile * size, size)


def broadcast_tile(vector: Any, tile: jax.Array, axis: int) -> jax.Array:
    """One tile's slice of a vector in global memory that runs along `axis`, repeated along the other."""
    x = plgpu.load(vector.at[span(tile)], layout=LAYOUT.reduce(1 - axis), optimized=False)
    return plgpu.layout_cast(lax.broadcast_in_dim(x, (TILE, TILE), [axis]), LAYOUT)


def column_factors(factors: Any, i: jax.Array, j: jax.Array, group_rows: int) -> jax.Array:
    """The factors of tile (i, j). `factors` has a row for each group of rows, and a tile can span several groups."""
    groups = factors.shape[0]
    extra_groups = max((start % group_rows + TILE - 1) // group_rows for start in range(0, groups * group_rows, TILE))
    first = lax.min(lax.div(i * TILE, group_rows), groups - 1)  # A tile of padding lies beyond the last group.

    def with_group(offset: jax.Array, before: jax.Array) -> jax.Array:
        row = i * TILE + plgpu.broadcasted_iota(jnp.int32, (TILE, TILE), 0, layout=LAYOUT)
        current = broadcast_tile(factors.at[lax.min(first + offset, groups - 1)], j, axis=1)
        return jnp.where(row < (first + offset) * group_rows, before, current)

    result = broadcast_tile(factors.at[first], j, axis=1)
    if not extra_groups or groups == 1:
        return result
    return lax.fori_loop(1, extra_groups + 1, with_group, result)


def operand_type(rows: int, columns: int, dtype: str, slots: int) -> tuple[jax.ShapeDtypeStruct, ...]:
    """A kernel's outputs for a matrix's values, its transposed values and its amax."""
    return (
        jax.ShapeDtypeStruct((rows, columns), dtype),
        jax.ShapeDtypeStruct((columns, rows), dtype),
        jax.ShapeDtypeStruct((slots,), jnp.float32),
    )


def operand_buffers(dtype: str, parts: int) -> list[tuple[Any, Any]]:
    """The shared memory of an `OperandWriter`."""
    buffer = plgpu.SMEM((_STAGES, TILE, TILE), dtype, transforms=tiling(dtype))
    return [(buffer, buffer)] * parts


@dataclasses.dataclass(frozen=True)
class OperandWriter:
    """Writes to the outputs of `operand_type`, in which the parts lie side by side, through `operand_buffers`."""

    values: Any
    transposed: Any
    amax: Any
    buffers: Sequence[tuple[Any, Any]]
    scale: jax.Array
    interpret: bool

    def initial_amax(self) -> jax.Array:
        """The running amax, which has an entry for each of a tile's rows."""
        return plgpu.layout_cast(jnp.zeros(TILE, jnp.float32), LAYOUT.reduce(1))

    def write(
        self, count: jax.Array, parts: Sequence[jax.Array], i: jax.Array, j: jax.Array, running_amax: jax.Array
    ) -> jax.Array:
        """Starts to store tile (i, j) of each part, after `count` earlier tiles, and returns the new running amax.

        The parts are bfloat16. On return, all of the warpgroup's warps have finished their reads of shared memory.
        """
        stage = lax.rem(count, _STAGES)
        buffers = [(values.at[stage], transposed.at[stage]) for values, transposed in self.buffers]
        plgpu.wait_smem_to_gmem((_STAGES - 1) * 2 * len(parts), wait_read_only=True)  # until this stage is free
        for x, (value_tile, transposed_tile) in zip(parts, buffers, strict=True):
            value_tile[...] = self._cast(x)
            # An 8-bit tile cannot change its layout, so the transposed tile is cast a second time.
            transposed_tile.T[...] = self._cast(plgpu.layout_cast(x, plgpu.Layout.WGMMA_TRANSPOSED))
            running_amax = jnp.maximum(running_amax, jnp.abs(x.astype(jnp.float32)).max(1))
        plgpu.commit_smem()
        tiles_across = self.values.shape[1] // len(parts) // TILE
        for part, (value_tile, transposed_tile) in enumerate(buffers):
            columns = span(part * tiles_across + j)
            plgpu.copy_smem_to_gmem(value_tile, self.values.at[span(i), columns])
            plgpu.copy_smem_to_gmem(transposed_tile, self.transposed.at[columns, span(i)])
        return running_amax

    def finish(self, running_amax: jax.Array, block: jax.Array, blocks: int) -> None:
        """Writes the block's amax to its share of the slots, and waits for the stores."""
        amax = running_amax.max(0)

        @pl.loop(0, share(self.amax.shape[0], block, blocks))
        def _(step: jax.Array) -> None:
            self.amax[block + step * blocks] = amax

        plgpu.wait_smem_to_gmem(0)

    def _cast(self, x: jax.Array) -> jax.Array:
        if self.interpret:
            return saturated(x, self.scale, self.values.dtype)
        return (x.astype(jnp.float32) * self.scale).astype(self.values.dtype)  # The GPU's own conversion saturates.


def share(items: int, worker: jax.Array, workers: int) -> jax.Array:
    """How many items a worker gets when all take them in turn."""
    return lax.div(items - worker + workers - 1, workers)


def launch_options(interpret: bool) -> dict[str, Any]:
    """`interpret` runs a kernel on a CPU, where a race or a read out of bounds raises an error."""
    return {
        "compiler_params": plgpu.CompilerParams(approx_math=True, lowering_semantics=plgpu.LoweringSemantics.Lane),
        "interpret": plgpu.InterpretGPUParams(detect_races=True) if interpret else None,
    }
