"""An attention and the FP8 projections around it, as one differentiable function.

Our attention kernel then writes the FP8 operands of those matmuls itself: its output for the projection after it, and
the gradients of the queries, keys and values for those before it. None of them is stored in bfloat16 and cast.
Shapes: B sequences, L positions, T = B L tokens, E the model's width, P parts, H heads, D head size.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from jax.ad_checkpoint import checkpoint_name

from t5x_te.backends.attention import Mask, Projections
from t5x_te.backends.fp8_matmul import Fp8Matmul, Saved
from t5x_te.backends.t5_attention import Fp8Kernels, inputs_gradient, kernel_arguments, kernel_arrays
from t5x_te.backends.xla_fp8 import FORWARD_DTYPE, Scalings, gradient_dtype
from t5x_te.kernels.attention_inputs import AttentionInputs, TiledBias
from t5x_te.kernels.operands import ElementwiseOp, QuantizeInputs


class Weights(NamedTuple):
    """A projection's variables, as an `Fp8Matmul` takes them."""

    norm_scale: jax.Array | None
    kernel: jax.Array
    scalings: Scalings


Projection = tuple[Fp8Matmul, Weights]


def attention_block(
    sources: Sequence[tuple[Projection, jax.Array]],
    projections: Projections,
    bias: TiledBias | None,
    mask: Mask,
    out: Projection,
    amax_slots: int,
) -> tuple[jax.Array, jax.Array]:
    """`Backend.attention_block`, given the modules' matmuls and variables."""
    out_matmul, out_weights = out
    backend = out_matmul.backend
    matmuls = tuple(matmul for (matmul, _), _ in sources)
    weights = tuple(weights for (_, weights), _ in sources)
    xs = tuple(x for _, x in sources)
    config, inputs = kernel_arguments(projections, bias, mask)
    dtypes = FORWARD_DTYPE, gradient_dtype(backend.settings)
    kernels = Fp8Kernels(backend.emulated, config, dtypes, tuple(x.shape[1] for x in xs), amax_slots)
    tokens = tuple(x.reshape(-1, 1, x.shape[-1]) for x in xs)
    y, residual = _block(_Block(matmuls, kernels, out_matmul), tokens, weights, inputs, out_weights)
    x = xs[0]
    return y.reshape(x.shape), x if residual is None else residual.reshape(x.shape)


@dataclasses.dataclass(frozen=True)
class _Block:
    projections: tuple[Fp8Matmul, ...]
    attention: Fp8Kernels
    out: Fp8Matmul


class _Saved(NamedTuple):
    """What the block keeps for its backward pass. The attention's own part is as in `Fp8AttentionOutputs`."""

    projections: list[Saved]
    inputs: AttentionInputs
    log_totals: jax.Array
    scaled: jax.Array
    out: Saved


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _block(block: _Block, *operands: Any) -> Any:
    return _forward(block, *operands)[0]


def _forward(
    block: _Block, xs: tuple[jax.Array, ...], weights: tuple[Weights, ...], inputs: AttentionInputs, out: Weights
) -> tuple[Any, _Saved]:
    """The output [T, 1, E] and any residual. Each of `xs` is [T, 1, E], and `inputs` has no arrays yet."""
    arrays = []
    saved_projections = []
    for matmul, x, (norm_scale, kernel, scalings) in zip(block.projections, xs, weights, strict=True):
        x8, norm = matmul.quantize_normed(x, norm_scale, scalings)
        kernel8 = matmul.quantize_kernel(kernel, scalings)
        projected = matmul.forward(x8, kernel8, scalings)
        arrays.append(projected.reshape(len(inputs.query_ids), -1, *projected.shape[1:]))
        saved_projections.append(Saved.of(x8, kernel8, scalings, norm))
    inputs = inputs._replace(arrays=kernel_arrays(arrays))

    outputs = block.attention.forward(inputs, 1 / out.scalings[0].scale)
    context8, log_totals, scaled = jax.tree.map(lambda x: checkpoint_name(x, "attention"), outputs)

    kernel8 = block.out.quantize_kernel(out.kernel, out.scalings)
    y = block.out.forward(context8, kernel8, out.scalings)
    residual = xs[0] if block.projections[0].returns_residual else None
    saved_out = Saved.of(context8, kernel8, out.scalings)
    return (y, residual), _Saved(saved_projections, inputs, log_totals, scaled, saved_out)


def _backward(block: _Block, saved: _Saved, gradients: Any) -> tuple[Any, ...]:
    dy, d_residual = gradients
    dy8 = block.out.quantize_gradient(ElementwiseOp(), QuantizeInputs((dy,)), saved.out.scalings)
    d_context, *d_out_weights = block.out.gradients(saved.out, dy8)

    d_context = d_context.reshape(len(saved.scaled), -1, d_context.shape[-1])
    context_scale_inv = 1 / saved.out.scalings[0].scale
    scale_invs = tuple(1 / projection.scalings[2].scale for projection in saved.projections)
    d_arrays8, d_diagonals = block.attention.backward(
        saved.inputs, saved.log_totals, saved.scaled, d_context, context_scale_inv, scale_invs
    )

    d_xs = []
    d_weights = []
    for matmul, projection, d_array8 in zip(block.projections, saved.projections, d_arrays8, strict=True):
        dx, *d_variables = matmul.gradients(projection, d_array8, d_residual if matmul.returns_residual else None)
        d_xs.append(dx)
        d_weights.append(Weights(*d_variables))
    return tuple(d_xs), tuple(d_weights), inputs_gradient((), d_diagonals), Weights(*d_out_weights)


_block.defvjp(_forward, _backward)
