"""A Mosaic GPU kernel for Hopper that computes a tensor, takes its amax, casts it to FP8 and transposes it in one pass.

Blocks of one warpgroup each take the tiles in turn. Each fetches its next tile while it works on this one, and writes
one amax at the end, so there are no atomics. Shapes: T rows, P parts, W width.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from t5x_te.kernels import tiles
from t5x_te.kernels.grids import AMAX_SLOTS, TILE, cast_blocks
from t5x_te.kernels.operands import ElementwiseOp, Fp8Operand, QuantizeInputs

_STAGES = 2


@functools.partial(jax.jit, static_argnums=(0, 1), static_argnames=("blocks", "interpret"))
def quantize(
    op: ElementwiseOp,
    dtype: str,
    inputs: QuantizeInputs,
    scale_inv: jax.Array,
    blocks: int = AMAX_SLOTS,
    interpret: bool = False,
) -> Fp8Operand:
    """`reference_operand` on one device, in at most so many blocks, with as many slots for the amax.

    Partial tiles cost a padded copy.
    """
    rows, parts, width = inputs.arrays[0].shape
    group_rows = rows if inputs.column_factors is None else rows // len(inputs.column_factors)
    if op.activations:
        parts = op.num_outputs
    elif parts > 1:  # To a cast, the parts are one wide array.
        column_factors = None if inputs.column_factors is None else jnp.tile(inputs.column_factors, parts)
        inputs = QuantizeInputs((inputs.arrays[0].reshape(rows, 1, -1),), inputs.row_factors, column_factors)
    columns = inputs.arrays[0].shape[2]
    row_padding = -rows % TILE
    column_padding = -columns % TILE
    padded = _padded(inputs, row_padding, column_padding)
    padded_width = columns + column_padding
    values, transposed, amax = _launch(op, dtype, padded, scale_inv, padded_width, group_rows, blocks, interpret)
    values = values.reshape(len(values), op.num_outputs, -1)[:rows, :, :columns]
    transposed = transposed.reshape(op.num_outputs, -1, transposed.shape[1])[:, :columns, :rows]
    return Fp8Operand(values.reshape(rows, parts, width), transposed.reshape(parts, width, rows), amax)


def _padded(inputs: QuantizeInputs, rows: int, columns: int) -> QuantizeInputs:
    """The inputs with so many more rows and columns of zeros, which every operation maps to zeros, as matrices."""
    arrays = tuple(jnp.pad(x, [(0, rows), (0, 0), (0, columns)]).reshape(len(x) + rows, -1) for x in inputs.arrays)
    row_factors = None if inputs.row_factors is None else jnp.pad(inputs.row_factors, (0, rows))
    column_factors = None if inputs.column_factors is None else jnp.pad(inputs.column_factors, [(0, 0), (0, columns)])
    return QuantizeInputs(arrays, row_factors, column_factors)


def _launch(
    op: ElementwiseOp,
    dtype: str,
    inputs: QuantizeInputs,
    scale_inv: jax.Array,
    width: int,
    group_rows: int,
    slots: int,
    interpret: bool,
) -> tuple[jax.Array, ...]:
    """The kernel's values, transposed values and amax, for matrices whose parts lie side by side, each `width` wide."""
    rows = len(inputs.arrays[0])
    tiles_across = width // TILE
    all_tiles = rows // TILE * tiles_across
    blocks = cast_blocks(all_tiles, slots)
    parts = [(index, part) for index, x in enumerate(inputs.arrays) for part in range(x.shape[1] // width)]

    def kernel(inputs: Any, scale_inv: Any, values: Any, transposed: Any, amax: Any, *buffers: Any) -> None:
        block = lax.axis_index("block")
        writer = tiles.OperandWriter(values, transposed, amax, buffers, 1 / scale_inv[0], interpret)

        def tile_index(step: jax.Array, part: int = 0) -> tuple[jax.Array, jax.Array]:
            tile = block + step * blocks
            return lax.div(tile, tiles_across), part * tiles_across + lax.rem(tile, tiles_across)

        def one_tile(step: tuple[jax.Array], *sources_and_amax: Any) -> jax.Array:
            *sources, running_amax = sources_and_amax
            i, j = tile_index(*step)
            factors = []
            if inputs.row_factors is not None:
                factors.append(tiles.broadcast_tile(inputs.row_factors, i, axis=0))
            if inputs.column_factors is not None:
                factors.append(tiles.column_factors(inputs.column_factors, i, j, group_rows))
            results = op([plgpu.load(source, layout=tiles.LAYOUT).astype(jnp.float32) for source in sources])
            results = [functools.reduce(jnp.multiply, factors, x).astype(jnp.bfloat16) for x in results]
            return writer.write(step[0], results, i, j, running_amax)

        tiling = tiles.tiling("bfloat16")
        running_amax = plgpu.emit_pipeline(
            one_tile,
            grid=(tiles.share(all_tiles, block, blocks),),
            in_specs=[
                plgpu.BlockSpec((TILE, TILE), functools.partial(tile_index, part=p), transforms=tiling)
                for _, p in parts
            ],
            max_concurrent_steps=_STAGES,
            init_carry=writer.initial_amax(),
        )(*(inputs.arrays[index] for index, _ in parts))
        writer.finish(running_amax, block, blocks)

    name = op.name if inputs.row_factors is None else "norm"
    return plgpu.kernel(
        kernel,
        out_type=tiles.operand_type(rows, op.num_outputs * width, dtype, slots),
        scratch_types=tiles.operand_buffers(dtype, op.num_outputs),
        grid=(blocks,),
        grid_names=("block",),
        kernel_name=f"fp8_{name}",
        **tiles.launch_options(interpret),
    )(inputs, scale_inv)
