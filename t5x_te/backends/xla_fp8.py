"""FP8 without Transformer Engine: quantised operands that XLA turns into FP8 GEMMs.

XLA recognises quantise, multiply in FP8, rescale. (Dequantising before the matmul silently gives a bfloat16 GEMM.)
Flax's ready-made FP8 matmul fixes the gradient format and has no margin, so this one is built from its parts. Scales
and histories follow Transformer Engine's conventions, which lets either backend continue the other's run.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import traverse_util
from flax.linen import fp8_ops

from t5x_te.backends.base import FP8_COLLECTION
from t5x_te.backends.plain import PlainBackend
from t5x_te.backends.settings import BackendSettings
from t5x_te.kernels.operands import Fp8Operand

FORWARD_DTYPE = "float8_e4m3fn"
KERNEL_NAMES = {"": "kernel", "_0": "wi_kernel", "_1": "wo_kernel"}  # by the postfix of their FP8 variables
KERNEL_POSTFIXES = {name: postfix for postfix, name in KERNEL_NAMES.items()}
QUANTIZED = "_fp8"  # ends the name under which a module may find a kernel's `Fp8Operand`, beside the kernel
SLOTS = "_slots"  # the same for a weight's `model.gradient_slots`

_SCALE = "_scale"
_HISTORY = "_amax_history"


class Scaling(NamedTuple):
    """Delayed scaling of one tensor: its scale [1], and slots whose gradient reports the tensor's amax.

    Attributes:
      operand: A kernel that the step has already quantised. The kernel itself then only takes the gradient.
      weight_slots: Their gradient may report that of the kernel, or of the input's norm's scale, as partial sums.
    """

    scale: jax.Array
    amax: jax.Array
    operand: Fp8Operand | None = None
    weight_slots: jax.Array | None = None

    def gradient(self, amax: jax.Array) -> "Scaling":
        return Scaling(jnp.zeros_like(self.scale), jnp.broadcast_to(amax, self.amax.shape))


class Quantized(NamedTuple):
    values: jax.Array
    scale_inv: jax.Array  # the reciprocal of the scale
    amax: jax.Array


Scalings = tuple[Any, Any, Any]  # a `Scaling` for the input, kernel and gradient; each None under current scaling


@dataclasses.dataclass(frozen=True)
class XlaFp8Backend(PlainBackend):
    @property
    def name(self) -> str:
        return "xla_fp8"

    @property
    def amax_shape(self) -> tuple[int, int]:
        """The shape of the slots in which a module reports one tensor's amax."""
        return 1, 1

    def matmul(self, module: nn.Module, x: jax.Array, kernel: jax.Array, postfix: str = "") -> jax.Array:
        return _fp8_matmul(self.settings, x, kernel.astype(x.dtype), self.scalings(module, postfix))

    def scalings(self, module: nn.Module, postfix: str = "") -> Scalings:
        def scaling(name: str, operand: Any = None, slots: Any = None) -> Scaling | None:
            if self.settings.scaling != "delayed":
                return None
            return Scaling(
                module.variable(FP8_COLLECTION, name + _SCALE, jnp.ones, 1).value,
                module.variable(FP8_COLLECTION, name + _HISTORY, jnp.zeros, self.settings.amax_history_len).value,
                operand,
                slots,
            )

        given = functools.partial(module.get_variable, "params")
        kernel = KERNEL_NAMES[postfix]
        return (
            scaling(f"x{postfix}", slots=given("scale" + SLOTS)),
            scaling(f"kernel{postfix}", given(kernel + QUANTIZED), given(kernel + SLOTS)),
            scaling(f"grad{postfix}"),
        )

    def fp8_variables(self, state: dict[str, Any]) -> dict[str, Any]:
        """The state with each history replaced by slots for the amax, which is all that the modules report."""

        def variable(path: Any, x: jax.Array) -> jax.Array:
            if path[-1].endswith(_HISTORY):
                return jnp.zeros((len(x), *self.amax_shape))
            return x

        return dict(traverse_util.path_aware_map(variable, state))

    def next_fp8(self, state: dict[str, Any], gradient: dict[str, Any]) -> dict[str, Any]:
        """The next state. All tensors are updated as rows of one table, which takes one reduction across devices."""
        flat = traverse_util.flatten_dict(state, sep="/")
        measured = traverse_util.flatten_dict(gradient, sep="/")
        names = [name.removesuffix(_SCALE) for name in flat if name.endswith(_SCALE)]
        if not names:
            return state
        layers = [len(flat[name + _SCALE]) for name in names]
        dtypes = [gradient_dtype(self.settings) if "/grad" in name else FORWARD_DTYPE for name in names]
        fp8_max = jnp.concatenate([jnp.full((n, 1), _fp8_max(dtype)) for n, dtype in zip(layers, dtypes, strict=True)])
        scales = jnp.concatenate([flat[name + _SCALE] for name in names])
        histories = jnp.concatenate([flat[name + _HISTORY] for name in names])
        amax = jnp.concatenate([measured[name + _HISTORY] for name in names]).max((1, 2))
        # Without the barrier, XLA would copy each tensor of the state before the kernel that reads and overwrites them.
        scales, histories = jax.lax.optimization_barrier((scales, histories.at[:, 0].set(amax)))
        tables = {
            _SCALE: _scale_for(histories.max(1, keepdims=True), fp8_max / 2**self.settings.margin, scales),
            _HISTORY: jnp.roll(histories, -1, 1).at[:, 0].set(0),
        }
        for kind, table in tables.items():
            flat |= zip((name + kind for name in names), jax.lax.split(table, layers), strict=True)
        return traverse_util.unflatten_dict(flat, sep="/")


def gradient_dtype(settings: BackendSettings) -> str:
    return "float8_e5m2" if settings.fp8_format == "hybrid" else FORWARD_DTYPE


def gemm_precision(backward: bool) -> jax.lax.Precision:
    """The precision of an FP8 GEMM. cuBLAS's fast accumulation has too few bits for a gradient's sum over tokens."""
    return jax.lax.Precision.HIGHEST if backward else jax.lax.Precision.DEFAULT


def _fp8_max(dtype: str) -> float:
    return float(jnp.finfo(dtype).max)


def _scale_for(amax: jax.Array, fp8_max: jax.Array | float, fallback: jax.Array | float) -> jax.Array:
    scale = fp8_max / amax
    return jnp.where(jnp.isfinite(scale) & (scale > 0), scale, fallback)


def quantize_kernel(kernel: jax.Array, scale: jax.Array) -> Quantized:
    return _quantize(kernel, FORWARD_DTYPE, Scaling(scale, jnp.zeros(())))


def _quantize(x: jax.Array, dtype: str, scaling: Scaling | None) -> Quantized:
    if scaling is not None and scaling.operand is not None:
        return Quantized(scaling.operand.values.reshape(x.shape), 1 / scaling.scale[0], scaling.operand.amax)
    amax = jnp.abs(x).max().astype(jnp.float32)
    scale = _scale_for(amax, _fp8_max(dtype), 1.0) if scaling is None else scaling.scale[0]
    scale_inv = 1 / scale
    values = fp8_ops.quantize(x.astype(jnp.float32), jnp.dtype(dtype), scale_inv, jnp.float32)
    return Quantized(values, scale_inv, amax)


def _gemm(a: Quantized, b: Quantized, a_axes: range, b_axes: range, dtype: Any, backward: bool) -> jax.Array:
    contract = (tuple(a_axes), tuple(b_axes)), ((), ())
    scaled = jax.lax.dot_general(a.values, b.values, contract, gemm_precision(backward), preferred_element_type=dtype)
    return fp8_ops.dequantize(scaled, dtype, a.scale_inv * b.scale_inv)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _fp8_matmul(settings: BackendSettings, x: jax.Array, kernel: jax.Array, scalings: Scalings) -> jax.Array:
    return _forward(settings, x, kernel, scalings)[0]


def _forward(settings: BackendSettings, x: jax.Array, kernel: jax.Array, scalings: Scalings) -> tuple[jax.Array, Any]:
    x8 = _quantize(x, FORWARD_DTYPE, scalings[0])
    kernel8 = _quantize(kernel, FORWARD_DTYPE, scalings[1])
    y = _gemm(x8, kernel8, range(x.ndim - 1, x.ndim), range(1), x.dtype, backward=False)
    return y, (x8, kernel8, scalings)


def _backward(settings: BackendSettings, saved: Any, dy: jax.Array) -> tuple[jax.Array, jax.Array, tuple[Any, ...]]:
    x8, kernel8, scalings = saved
    dy8 = _quantize(dy, gradient_dtype(settings), scalings[2])
    token_axes = range(x8.values.ndim - 1)
    dy_feature_axes = range(len(token_axes), dy.ndim)
    kernel_feature_axes = range(1, kernel8.values.ndim)
    dx = _gemm(dy8, kernel8, dy_feature_axes, kernel_feature_axes, dy.dtype, backward=True)
    d_kernel = _gemm(x8, dy8, token_axes, token_axes, dy.dtype, backward=True)
    d_scalings = tuple(
        None if scaling is None else scaling.gradient(tensor.amax)
        for scaling, tensor in zip(scalings, (x8, kernel8, dy8), strict=True)
    )
    return dx, d_kernel, d_scalings


_fp8_matmul.defvjp(_forward, _backward)
