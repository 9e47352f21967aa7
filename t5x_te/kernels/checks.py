"""Compares a kernel with plain JAX element by element, so that one wrong tile in thousands does not pass."""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp

from t5x_te.kernels.operands import (
    ElementwiseOp,
    Fp8Operand,
    GemmInputs,
    GemmResults,
    QuantizeInputs,
    reference_gemm,
    reference_operand,
    relu_gate,
)

_OVERFLOW = 3.0  # At the examples' scale, larger magnitudes saturate.
# A GPU's tanh is good to about 2**-11, which is all of a gate's value where that is nearly zero.
_ABSOLUTE_ERROR = 0.02
_MAX_ROUNDED_DIFFERENTLY = 0.05  # a fraction of the values; rounding in another order gives under a tenth of it


def noise(seed: int, shape: tuple[int, ...]) -> jax.Array:
    """Float32 values with a mean of 0 and a variance of 1. A hash of their index compiles far sooner than a PRNG."""
    bits = jnp.arange(math.prod(shape), dtype=jnp.uint32) + jnp.uint32((seed + 1) * 0x9E3779B9 % 2**32)
    for multiplier in (0x85EBCA6B, 0xC2B2AE35):
        bits = (bits ^ (bits >> 16)) * jnp.uint32(multiplier)
    uniform = ((bits >> 16).astype(jnp.float32) + 0.5) / 2**16
    return (jnp.log(uniform / (1 - uniform)) * (math.sqrt(3) / math.pi)).reshape(shape)


@dataclasses.dataclass(frozen=True)
class QuantizeCase:
    """One call of the quantisation kernel, with example inputs and a check of its result.

    Attributes:
      shape: Of its first array, [rows, parts, width].
      row_groups: How many rows `QuantizeInputs.column_factors` has; 0 for no such factors.
    """

    op: ElementwiseOp
    dtype: str
    shape: tuple[int, ...]
    has_row_factors: bool = False
    row_groups: int = 0

    @property
    def name(self) -> str:
        rows, parts, width = self.shape
        operation = "norm" if self.has_row_factors else self.op.name
        return f"{operation} of {rows} x {parts * width} to {self.dtype}"

    @property
    def least_bytes(self) -> int:
        """What a kernel must move: its bfloat16 sources once, and its FP8 result both ways round."""
        rows, parts, width = self.shape
        results = self.op.num_outputs if self.op.activations else parts
        return rows * width * 2 * (parts + self.op.gradient + results)

    @functools.partial(jax.jit, static_argnums=0)
    def example(self) -> tuple[QuantizeInputs, jax.Array]:
        """Inputs, some of whose results overflow, and their inverse scale."""
        rows, _, width = self.shape
        shapes = [self.shape, (rows, 1, width)] if self.op.gradient else [self.shape]
        arrays = tuple(noise(seed, shape).astype(jnp.bfloat16) for seed, shape in enumerate(shapes))
        row_factors = 1 + jnp.tanh(noise(2, (rows,))) / 2 if self.has_row_factors else None
        return QuantizeInputs(arrays, row_factors, _dropout_factors(self.row_groups, width)), _scale_inv(self.dtype)

    def error(self, inputs: QuantizeInputs, scale_inv: jax.Array, actual: Fp8Operand) -> str | None:
        """What is wrong with a kernel's result, if anything is."""
        return _first_found(self.name, self._errors(inputs, scale_inv, actual))

    @functools.partial(jax.jit, static_argnums=0)
    def _errors(self, inputs: QuantizeInputs, scale_inv: jax.Array, actual: Fp8Operand) -> dict[str, jax.Array]:
        return _operand_errors(actual, reference_operand(self.op, self.dtype, inputs, scale_inv), scale_inv)


@dataclasses.dataclass(frozen=True)
class GemmCase:
    """One call of the MLP's GEMM, like a `QuantizeCase`. Its `x` has the result's `dtype`, and its kernel is E4M3."""

    op: ElementwiseOp
    dtype: str
    rows: int
    depth: int
    width: int
    row_groups: int = 0

    @property
    def name(self) -> str:
        return f"GEMM and {self.op.name} of {self.rows} x {self.depth} x {self.width} to {self.dtype}"

    @property
    def least_bytes(self) -> int:
        """What the kernel must move: its two operands, its FP8 result both ways round, and what is saved."""
        inputs, scale_inv = jax.eval_shape(self.example)
        operand, gates = jax.eval_shape(functools.partial(reference_gemm, self.op, self.dtype), inputs, scale_inv)
        arrays = inputs.x, inputs.kernel, inputs.saved, operand.values, operand.transposed, gates
        return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(arrays))

    @functools.partial(jax.jit, static_argnums=0)
    def example(self) -> tuple[GemmInputs, jax.Array]:
        """The operands are small integers and the factor is a power of two, so that no sum is rounded."""
        parts = len(self.op.activations)
        x = jnp.round(noise(0, (self.rows, self.depth))).astype(self.dtype)
        kernel = jnp.round(noise(1, (1 if self.op.gradient else parts, self.width, self.depth))).astype("float8_e4m3fn")
        factor = jnp.full(1, 0.5 ** round(math.log2(self.depth) / 2))
        saved = None
        if self.op.gradient:
            saved = noise(2, (self.rows, parts, self.width)).astype(jnp.bfloat16)
            if not self.op.needs_gates:  # At this scale, some active units round to zero.
                relu = ElementwiseOp(self.op.activations)
                saved = reference_operand(relu, "float8_e4m3fn", QuantizeInputs((saved,)), jnp.full(1, 64.0)).transposed
        inputs = GemmInputs(x, kernel, factor, _dropout_factors(self.row_groups, self.width), saved)
        return inputs, _scale_inv(self.dtype)

    def error(self, inputs: GemmInputs, scale_inv: jax.Array, actual: GemmResults) -> str | None:
        return _first_found(self.name, self._errors(inputs, scale_inv, actual))

    @functools.partial(jax.jit, static_argnums=0)
    def _errors(self, inputs: GemmInputs, scale_inv: jax.Array, actual: GemmResults) -> dict[str, jax.Array]:
        expected = reference_gemm(self.op, self.dtype, inputs, scale_inv)
        errors = _operand_errors(actual.operand, expected.operand, scale_inv)
        if expected.gates is not None:
            assert actual.gates is not None
            errors["a gate is wrong"] = ~(actual.gates == expected.gates).all()
        elif not self.op.gradient:
            got, wanted = (relu_gate(x.operand.transposed) for x in (actual, expected))
            errors["the sign of a zero is wrong"] = (got != wanted).any()
        return errors


def _dropout_factors(row_groups: int, width: int) -> jax.Array | None:
    """As dropout of a fifth gives."""
    return (noise(3, (row_groups, width)) < 0.75) / 0.8 if row_groups else None


def _scale_inv(dtype: str) -> jax.Array:
    return jnp.full(1, _OVERFLOW / float(jnp.finfo(dtype).max))


def _first_found(name: str, errors: dict[str, jax.Array]) -> str | None:
    return next((f"{name}: {error}" for error, found in jax.device_get(errors).items() if found), None)


def _operand_errors(actual: Fp8Operand, expected: Fp8Operand, scale_inv: jax.Array) -> dict[str, jax.Array]:
    got = actual.values.astype(jnp.float32) * scale_inv
    wanted = expected.values.astype(jnp.float32) * scale_inv
    error = jnp.abs(got - wanted)
    spacing = float(jnp.finfo(expected.values.dtype).eps) * jnp.abs(wanted)
    transposed = actual.transposed.astype(jnp.float32) * scale_inv
    return {  # Each comparison is such that a NaN fails it.
        "a value is off by more than one rounding": ~(error <= 1.01 * spacing + _ABSOLUTE_ERROR).all(),
        "too many values are rounded differently": (error > _ABSOLUTE_ERROR).mean() > _MAX_ROUNDED_DIFFERENTLY,
        "the transposed copy differs": ~(transposed == got.transpose(1, 2, 0)).all(),
        "the amax is wrong": ~(jnp.abs(actual.amax.max() / expected.amax[0] - 1) <= 0.01),
    }
