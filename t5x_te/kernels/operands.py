"""What the FP8 quantisation kernels compute, in plain JAX. The kernels apply the same operations to a tile at a time.

Hopper's FP8 GEMMs want the contracted axis last in both operands. A tensor enters two of a matmul's three GEMMs,
contracted over another axis in each, so it is needed both as it is and transposed. Shapes: T rows, P parts, W width.
"""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

_GELU_SLOPE = math.sqrt(2 / math.pi)
_GELU_CUBE = 0.044715


def _gelu(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    cdf = 0.5 + 0.5 * jnp.tanh(x * (_GELU_SLOPE + _GELU_SLOPE * _GELU_CUBE * (x * x)))
    return x * cdf, cdf + x * cdf * (1 - cdf) * (2 * _GELU_SLOPE + 6 * _GELU_SLOPE * _GELU_CUBE * (x * x))


def _exact_gelu(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """GELU and its derivative by Abramowitz and Stegun's 26.2.17, which is within 1e-7 and needs no `erf`."""
    t = 1 / (1 + 0.2316419 * jnp.abs(x))
    density = jnp.exp(-0.5 * x * x) / math.sqrt(2 * math.pi)
    tail = density * t * (0.31938153 + t * (-0.356563782 + t * (1.781477937 + t * (-1.821255978 + t * 1.330274429))))
    cdf = jnp.where(x > 0, 1 - tail, tail)
    return x * cdf, cdf + x * density


def _silu(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    sigmoid = 0.5 + 0.5 * jnp.tanh(0.5 * x)
    return x * sigmoid, sigmoid + x * sigmoid * (1 - sigmoid)


def _relu(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """An inactive unit gives -0, which tells it from an active one too small for FP8. See `relu_gate`."""
    return jnp.where(x <= 0, -0.0, x), jnp.where(x > 0, 1.0, 0.0)


def relu_gate(hidden: jax.Array) -> jax.Array:
    """1 where a ReLU's gate was positive, and 0 elsewhere, from the sign bit of its result at any precision."""
    return jnp.where(jax.lax.bitcast_convert_type(hidden.astype(jnp.float32), jnp.int32) < 0, 0.0, 1.0)


# Each returns its value and its derivative.
_ACTIVATIONS: dict[str, Callable[[jax.Array], tuple[jax.Array, jax.Array | float]]] = {
    "gelu": _gelu,
    "gelu_exact": _exact_gelu,
    "silu": _silu,
    "relu": _relu,
    "linear": lambda x: (x, 1.0),
}


@dataclasses.dataclass(frozen=True)
class ElementwiseOp:
    """The elementwise operation that a kernel applies before it quantises.

    With no activations it is the identity. With them it multiplies an MLP's activated parts together or, if `gradient`,
    gives the gradient of each part. The gradient of the output then comes as one more part, the last.
    """

    activations: tuple[str, ...] = ()
    gradient: bool = False

    @property
    def name(self) -> str:
        name = "_".join(self.activations) or "cast"
        return f"{name}_gradient" if self.gradient else name

    @property
    def num_outputs(self) -> int:
        return len(self.activations) if self.gradient else 1

    @property
    def needs_gates(self) -> bool:
        """Whether the gradient needs the gates. A ReLU's needs only the signs of its results."""
        return self.activations != ("relu",)

    def __call__(self, parts: Sequence[jax.Array]) -> list[jax.Array]:
        if not self.activations:
            return list(parts)
        activated = [_ACTIVATIONS[name](x) for name, x in zip(self.activations, parts, strict=False)]
        values = [value for value, _ in activated]
        if not self.gradient:
            return [functools.reduce(operator.mul, values)]
        d_output = parts[-1]
        return [
            functools.reduce(operator.mul, values[:index] + values[index + 1 :], d_output * derivative)
            for index, (_, derivative) in enumerate(activated)
        ]


class QuantizeInputs(NamedTuple):
    """A quantisation's inputs. The `ElementwiseOp` of the arrays, times any factors, is rounded to bfloat16 first.

    Attributes:
      arrays: Each bfloat16 [T, P, W].
      row_factors: Float32 [T], such as a norm's inverse RMS.
      column_factors: Float32 [G, W], for G equal groups of rows: a norm's scale, or a dropout mask for each sequence.
    """

    arrays: tuple[jax.Array, ...]
    row_factors: jax.Array | None = None
    column_factors: jax.Array | None = None


class Fp8Operand(NamedTuple):
    """A tensor times its scale, in FP8.

    Attributes:
      values, transposed: [T, P, W] and [P, W, T].
      amax: Partial results, whose largest is the tensor's amax: its largest magnitude before scaling.
    """

    values: jax.Array
    transposed: jax.Array
    amax: jax.Array


class GemmInputs(NamedTuple):
    """The inputs of a GEMM that ends in an MLP's activation or in its gradient. K is the contracted width.

    Going forward, the product is the gates. Going backward it is the gradient of the activation's result.

    Attributes:
      x, kernel: FP8 [T, K] and [P, W, K].
      factor: Float32 [1], which takes their scales out of the product.
      column_factors: As in `QuantizeInputs`.
      saved: Only for the gradient. The forward pass's gates, or for a ReLU its transposed FP8 result.
    """

    x: jax.Array
    kernel: jax.Array
    factor: jax.Array
    column_factors: jax.Array | None = None
    saved: jax.Array | None = None


class GemmResults(NamedTuple):
    """The next GEMM's operand and, if a gradient will need them, the gates: bfloat16 [T, P, W]."""

    operand: Fp8Operand
    gates: jax.Array | None


def saturated(x: jax.Array, scale: jax.Array, dtype: str) -> jax.Array:
    largest = float(jnp.finfo(dtype).max)
    return jnp.clip(x.astype(jnp.float32) * scale, -largest, largest).astype(dtype)


def reference_operand(op: ElementwiseOp, dtype: str, inputs: QuantizeInputs, scale_inv: jax.Array) -> Fp8Operand:
    """The result that a kernel must give, computed by XLA. `scale_inv` [1] is the reciprocal of the FP8 scale."""
    parts = [part.astype(jnp.float32) for array in inputs.arrays for part in jnp.unstack(array, axis=1)]
    x = jnp.stack(op(parts), 1)
    if inputs.row_factors is not None:
        x *= inputs.row_factors[:, None, None]
    if inputs.column_factors is not None:
        x *= jnp.repeat(inputs.column_factors, len(x) // len(inputs.column_factors), axis=0)[:, None]
    x = jax.lax.reduce_precision(x, 8, 7)  # bfloat16; XLA may skip a cast there and back
    values = saturated(x, 1 / scale_inv[0], dtype)
    return Fp8Operand(values, values.transpose(1, 2, 0), jnp.abs(x).max()[None])


def reference_gemm(op: ElementwiseOp, dtype: str, inputs: GemmInputs, scale_inv: jax.Array) -> GemmResults:
    """The results that our GEMM must give, computed by XLA."""
    precision = jax.lax.Precision.HIGHEST if op.gradient else jax.lax.Precision.DEFAULT
    scaled = jnp.einsum("tk,pwk->tpw", inputs.x, inputs.kernel, precision=precision, preferred_element_type="bfloat16")
    product = jax.lax.reduce_precision(scaled * inputs.factor[0].astype(scaled.dtype), 8, 7)
    arrays: tuple[jax.Array, ...] = (product,)
    if inputs.saved is not None:
        gates = inputs.saved if op.needs_gates else relu_gate(inputs.saved.transpose(2, 0, 1))
        arrays = gates, product
    operand = reference_operand(op, dtype, QuantizeInputs(arrays, column_factors=inputs.column_factors), scale_inv)
    return GemmResults(operand, product if op.needs_gates and not op.gradient else None)
