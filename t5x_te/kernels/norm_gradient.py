"""An RMS norm's gradients, with the residual's gradient added, in one pass: a Mosaic GPU kernel for Hopper.

XLA reads the operands once for each row's sum and again for the result. Here a block of threads holds a few whole rows
in its registers. It writes its own sum of the scale's gradient, so there are no atomics. Shapes: T rows, E width.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from t5x_te.kernels.checks import noise
from t5x_te.kernels.grids import NORM_BLOCKS

_THREADS = 128
_REGISTER_ELEMENTS = 4096  # of each operand in a block's registers
_LEAST_ROWS = 16  # for each block, so that its sum is small beside them


def supports_width(width: int) -> bool:
    return width % (2 * _THREADS) == 0 and width <= _REGISTER_ELEMENTS


def reference_norm_gradient(
    dy: jax.Array, x: jax.Array, d_residual: jax.Array, scale: jax.Array, inverse_rms: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The gradient of x, and partial sums [n, E] of the scale's gradient.

    `dy`, `x` and `d_residual` are [T, E], `scale` is [E] and `inverse_rms` [T].
    """
    inverse_rms = inverse_rms[:, None]
    dy = dy.astype(jnp.float32)
    normed = x * inverse_rms
    d_normed = dy * scale
    dx = inverse_rms * (d_normed - normed * (d_normed * normed).mean(1, keepdims=True))
    return (dx + d_residual).astype(x.dtype), (dy * normed).sum(0, keepdims=True)


@functools.partial(jax.jit, static_argnames=("blocks", "interpret"))
def norm_gradient(
    *operands: jax.Array, blocks: int = NORM_BLOCKS, interpret: bool = False
) -> tuple[jax.Array, jax.Array]:
    """`reference_norm_gradient` on one device, at a width for which `supports_width` holds."""
    rows, width = operands[0].shape
    max_height = 1 << (
        (_REGISTER_ELEMENTS // width).bit_length() - 1
    )  # the largest power of two that fits in the registers
    height = math.gcd(rows, max_height)
    vector = math.gcd(width // _THREADS, 4)
    blocks = min(blocks, pl.cdiv(rows, _LEAST_ROWS))
    tiling = plgpu.Tiling(((1, _THREADS * vector), (32 * vector,), (vector,)))
    layout = plgpu.Layout.TILED(tiling, warp_dims=(-3,), lane_dims=(-2,), vector_dim=-1)

    def broadcast(x: jax.Array, axis: int) -> jax.Array:
        return plgpu.layout_cast(lax.broadcast_in_dim(x, (height, width), [axis]), layout)

    def load(ref: Any, layout: Any = layout) -> jax.Array:
        return plgpu.load(ref, layout=layout, optimized=False).astype(jnp.float32)

    def kernel(dy: Any, x: Any, d_residual: Any, scale: Any, inverse_rms: Any, dx: Any, d_scale: Any) -> None:
        block = lax.axis_index("block")

        def one_tile(step: jax.Array, total: jax.Array) -> jax.Array:
            span = pl.ds((block + step * blocks) * height, height)
            d_out, value, d_skip = (load(ref.at[span]) for ref in (dy, x, d_residual))
            inverse = broadcast(load(inverse_rms.at[span], layout.reduce(1)), 0)
            normed = value * inverse
            d_normed = d_out * broadcast(load(scale, layout.reduce(0)), 1)
            total += (d_out * normed).sum(0)
            mean = broadcast((d_normed * normed).sum(1) * (1 / width), 0)
            dx[span] = (inverse * (d_normed - normed * mean) + d_skip).astype(dx.dtype)
            return total

        start = plgpu.layout_cast(jnp.zeros(width, jnp.float32), layout.reduce(0))
        steps = lax.div(rows // height - block + blocks - 1, blocks)
        d_scale[block] = lax.fori_loop(0, steps, one_tile, start)

    return plgpu.kernel(
        kernel,
        out_type=(jax.ShapeDtypeStruct((rows, width), operands[1].dtype), jax.ShapeDtypeStruct((blocks, width), "f4")),
        grid=(blocks,),
        grid_names=("block",),
        kernel_name="norm_gradient",
        compiler_params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane),
        interpret=plgpu.InterpretGPUParams(detect_races=True) if interpret else None,
    )(*operands)


@functools.partial(jax.jit, static_argnums=(0, 1))
def example(rows: int, width: int) -> tuple[jax.Array, ...]:
    """Operands in which every term counts: the rows differ in size, and the gradient is correlated with the input."""
    x = noise(0, (rows, width))
    dy = x + noise(1, (rows, width))
    d_residual = noise(2, (rows, width))
    row_size = 1.5 + jnp.tanh(noise(3, (rows,))) / 2
    scale = 1.5 + jnp.tanh(noise(4, (width,))) / 2
    return *(z.astype(jnp.bfloat16) for z in (dy, x * row_size[:, None], d_residual)), scale, 1 / row_size


def error(operands: tuple[jax.Array, ...], results: tuple[jax.Array, jax.Array]) -> str | None:
    """How the kernel's results differ from the reference's, if by more than rounding."""
    input_is_right, scale_is_right = _agreement(operands, *results)
    if not input_is_right:
        return "the norm's gradient is off by more than one rounding"
    return None if scale_is_right else "the scale's gradient is wrong"


@jax.jit
def _agreement(operands: tuple[jax.Array, ...], dx: jax.Array, partial_sums: jax.Array) -> tuple[jax.Array, jax.Array]:
    expected_dx, expected_sums = reference_norm_gradient(*operands)
    return (
        jnp.allclose(dx.astype(jnp.float32), expected_dx.astype(jnp.float32), rtol=2**-7, atol=1e-3),
        jnp.allclose(partial_sums.sum(0), expected_sums[0], rtol=1e-3, atol=1e-2),
    )
