"""The MLP of the fused FP8 backend. Shapes: B sequences, L positions, T = B L tokens."""

import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from t5x_te.backends.fp8_matmul import Fp8Matmul, Saved, fuses_norm_gradient
from t5x_te.backends.plain import NormMlp
from t5x_te.backends.xla_fp8 import Scalings, XlaFp8Backend
from t5x_te.kernels.operands import ElementwiseOp, QuantizeInputs


class FusedMlp(NormMlp):
    backend: XlaFp8Backend

    def __call__(self, x: jax.Array, deterministic: bool) -> jax.Array:
        return self.with_residual(x, deterministic, fuse_residual=False)[0]

    @nn.compact
    def with_residual(
        self, x: jax.Array, deterministic: bool, fuse_residual: bool = True
    ) -> tuple[jax.Array, jax.Array]:
        norm_scale, wi, wo = self.weights(x.shape[-1])
        dropout_factors = None
        if self.dropout_rate and not deterministic:
            dropout_factors = self.dropout()(jnp.ones((len(x), 1, self.hidden)), deterministic)[:, 0]
        returns_residual = fuse_residual and fuses_norm_gradient(x)
        wi_matmul = Fp8Matmul(self.backend, ("embed", "mlp"), self.norm_epsilon, returns_residual)
        matmuls = wi_matmul, Fp8Matmul(self.backend, ("mlp", "embed"))
        kernels = wi.astype(x.dtype), wo.astype(x.dtype)[:, None]
        scalings = self.backend.scalings(self, "_0"), self.backend.scalings(self, "_1")
        y, residual = _mlp(
            matmuls, self.activations, x.reshape(-1, 1, x.shape[-1]), norm_scale, kernels, dropout_factors, scalings
        )
        return y.reshape(x.shape), x if residual is None else residual.reshape(x.shape)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _mlp(matmuls: tuple[Fp8Matmul, Fp8Matmul], activations: tuple[str, ...], *operands: Any) -> Any:
    return _mlp_forward(matmuls, activations, *operands)[0]


def _mlp_forward(
    matmuls: tuple[Fp8Matmul, Fp8Matmul],
    activations: tuple[str, ...],
    x: jax.Array,
    norm_scale: jax.Array,
    kernels: tuple[jax.Array, jax.Array],
    dropout_factors: jax.Array | None,
    scalings: tuple[Scalings, Scalings],
) -> tuple[Any, Any]:
    """The MLP's outputs and what it saves. `dropout_factors` [B, hidden] serve all positions of a sequence."""
    wi, wo = matmuls
    x8, norm = wi.quantize_normed(x, norm_scale, scalings[0])
    wi8 = wi.quantize_kernel(kernels[0], scalings[0])
    gates = checkpoint_name(wi.forward(x8, wi8, scalings[0]), "ffn1")
    hidden_inputs = QuantizeInputs((gates,), column_factors=dropout_factors)
    hidden8 = wo.quantize_input(ElementwiseOp(activations), hidden_inputs, scalings[1])
    wo8 = wo.quantize_kernel(kernels[1], scalings[1])
    y = wo.forward(hidden8, wo8, scalings[1])
    wi_saved = Saved.of(x8, wi8, scalings[0], norm)
    wo_saved = Saved.of(hidden8, wo8, scalings[1])
    residual = x if wi.returns_residual else None
    return (y, residual), (wi_saved, wo_saved, gates, dropout_factors)


def _mlp_backward(
    matmuls: tuple[Fp8Matmul, Fp8Matmul], activations: tuple[str, ...], saved: Any, gradients: Any
) -> Any:
    wi, wo = matmuls
    wi_saved, wo_saved, gates, dropout_factors = saved
    dy, d_residual = gradients
    dy8 = wo.quantize_gradient(ElementwiseOp(), QuantizeInputs((dy,)), wo_saved.scalings)
    d_hidden, _, d_wo, d_wo_scalings = wo.gradients(wo_saved, dy8)
    gates_gradient = ElementwiseOp(activations, gradient=True)
    inputs = QuantizeInputs((gates, d_hidden), column_factors=dropout_factors)
    d_gates8 = wi.quantize_gradient(gates_gradient, inputs, wi_saved.scalings)
    dx, d_norm_scale, d_wi, d_wi_scalings = wi.gradients(wi_saved, d_gates8, d_residual)
    return dx, d_norm_scale, (d_wi, d_wo), None, (d_wi_scalings, d_wo_scalings)


_mlp.defvjp(_mlp_forward, _mlp_backward)
