"""XLA's FP8 GEMMs with our kernels between them, so that no operand is ever stored in more than eight bits.

It has the variables, scales and dropout masks of the XLA FP8 backend, whose modules it falls back on.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax

from t5x_te.backends.attention import Mask, Projections
from t5x_te.backends.attention_block import Projection, Weights, attention_block
from t5x_te.backends.base import MODULES, Backend
from t5x_te.backends.fp8_matmul import Axes, Fp8Matmul, Saved, fuses_norm_gradient
from t5x_te.backends.fused_mlp import FusedMlp
from t5x_te.backends.plain import Dense
from t5x_te.backends.xla_fp8 import Scalings, XlaFp8Backend
from t5x_te.kernels import interpreter
from t5x_te.kernels.grids import AMAX_SLOTS
from t5x_te.kernels.operands import ElementwiseOp, QuantizeInputs


@dataclasses.dataclass(frozen=True)
class FusedFp8Backend(XlaFp8Backend):
    """The backend of our FP8 kernels: for delayed scaling and bfloat16, on Hopper or, if `emulated`, interpreted."""

    fused: tuple[str, ...] = MODULES

    @property
    def amax_shape(self) -> tuple[int, int]:
        """[devices, blocks]: each block of threads has a slot, so that nothing is reduced before the step's end."""
        mesh = jax.sharding.get_abstract_mesh()
        devices = math.prod(mesh.shape[axis] for axis in mesh.auto_axes)
        blocks = interpreter.BLOCKS if self.emulated else AMAX_SLOTS
        return devices, blocks

    def dense(self, features: tuple[int, ...], kernel_axes: tuple[str | None, ...]) -> nn.Module:
        if "dense" not in self.fused:
            return super().dense(features, kernel_axes)
        return _FusedDense(self, features, axes=(kernel_axes[0], kernel_axes[-1]))

    def norm_dense(self, features: tuple[int, ...], kernel_axes: tuple[str | None, ...], epsilon: float) -> nn.Module:
        if "norm_dense" not in self.fused:
            return super().norm_dense(features, kernel_axes, epsilon)
        return _FusedDense(self, features, epsilon, axes=(kernel_axes[0], kernel_axes[-1]))

    def norm_mlp(self, hidden: int, activations: tuple[str, ...], dropout_rate: float, epsilon: float) -> nn.Module:
        if "norm_mlp" not in self.fused:
            return super().norm_mlp(hidden, activations, dropout_rate, epsilon)
        return FusedMlp(self, hidden, activations, dropout_rate, epsilon)

    def attention_block(
        self, sources: Sequence[tuple[Any, jax.Array]], projections: Projections, bias: Any, mask: Mask, out: Any
    ) -> tuple[jax.Array, jax.Array]:
        inward = [(module.projection(x, fuse_residual=index == 0), x) for index, (module, x) in enumerate(sources)]
        first, x = sources[0]
        outward = out.projection(jax.ShapeDtypeStruct(first.features[-1:], x.dtype), fuse_residual=False)
        return attention_block(inward, projections, bias, mask, outward, self.amax_shape[1])

    def without_fused_kernels(self) -> Backend:
        return XlaFp8Backend(self.settings, self.attention, self.emulated)


class _FusedDense(Dense):
    backend: FusedFp8Backend
    axes: Axes = (None, None)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.with_residual(x, fuse_residual=False)[0]

    def with_residual(self, x: jax.Array, fuse_residual: bool = True) -> tuple[jax.Array, jax.Array]:
        matmul, weights = self.projection(x, fuse_residual)
        y, residual = _dense(matmul, x.reshape(-1, 1, x.shape[-1]), *weights)
        y = y.reshape(*x.shape[:-1], *self.features)
        return y, x if residual is None else residual.reshape(x.shape)

    @nn.compact
    def projection(self, x: Any, fuse_residual: bool) -> Projection:
        """The matmul and its variables, for an input of the width and dtype of x."""
        norm_scale, kernel = self.weights(x.shape[-1])
        kernel = kernel.astype(x.dtype).reshape(len(kernel), -1, self.features[-1])
        matmul = Fp8Matmul(self.backend, self.axes, self.norm_epsilon, fuse_residual and fuses_norm_gradient(x))
        return matmul, Weights(norm_scale, kernel, self.backend.scalings(self))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _dense(matmul: Fp8Matmul, x: jax.Array, norm_scale: jax.Array | None, kernel: jax.Array, scalings: Scalings) -> Any:
    return _dense_forward(matmul, x, norm_scale, kernel, scalings)[0]


def _dense_forward(
    matmul: Fp8Matmul, x: jax.Array, norm_scale: jax.Array | None, kernel: jax.Array, scalings: Scalings
) -> tuple[Any, Saved]:
    x8, norm = matmul.quantize_normed(x, norm_scale, scalings)
    kernel8 = matmul.quantize_kernel(kernel, scalings)
    y = matmul.forward(x8, kernel8, scalings)
    residual = x if matmul.returns_residual else None
    return (y, residual), Saved.of(x8, kernel8, scalings, norm)


def _dense_backward(matmul: Fp8Matmul, saved: Saved, gradients: Any) -> tuple[Any, ...]:
    dy, d_residual = gradients
    dy8 = matmul.quantize_gradient(ElementwiseOp(), QuantizeInputs((dy,)), saved.scalings)
    return matmul.gradients(saved, dy8, d_residual)


_dense.defvjp(_dense_forward, _dense_backward)
