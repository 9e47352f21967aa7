"""The MLP of the fused FP8 backend. Shapes: B sequences, L positions, T = B L tokens.

In each pass a GEMM comes just before the activation. With `MLP_GEMM` the two are one kernel of ours. Otherwise the GEMM
is XLA's, and the kernel that quantises reads its result back.
"""

import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import PartitionSpec

from t5x_te.backends.base import MLP_GEMM
from t5x_te.backends.fp8_matmul import Fp8Matmul, Saved, fuses_norm_gradient, gemm_factors
from t5x_te.backends.plain import NormMlp
from t5x_te.backends.xla_fp8 import FORWARD_DTYPE, Scalings, XlaFp8Backend, gradient_dtype
from t5x_te.kernels import interpreter
from t5x_te.kernels.mlp_gemm import mlp_gemm
from t5x_te.kernels.operands import ElementwiseOp, Fp8Operand, GemmInputs, GemmResults, QuantizeInputs
from t5x_te.parallel.mesh import constrain, partition_spec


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
    hidden8, gates = _hidden(matmuls, ElementwiseOp(activations), x8, wi8, dropout_factors, scalings)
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
    op = ElementwiseOp(activations, gradient=True)
    d_gates8 = _gates_gradient(matmuls, op, dy8, gates, dropout_factors, (wi_saved, wo_saved))
    d_wo = wo.kernel_gradient(wo_saved, dy8)
    d_wo_scalings = wo.scalings_gradient(wo_saved, dy8)
    dx, d_norm_scale, d_wi, d_wi_scalings = wi.gradients(wi_saved, d_gates8, d_residual)
    return dx, d_norm_scale, (d_wi, d_wo), None, (d_wi_scalings, d_wo_scalings)


_mlp.defvjp(_mlp_forward, _mlp_backward)


def _hidden(
    matmuls: tuple[Fp8Matmul, Fp8Matmul],
    op: ElementwiseOp,
    x8: Fp8Operand,
    wi8: Fp8Operand,
    dropout_factors: jax.Array | None,
    scalings: tuple[Scalings, Scalings],
) -> GemmResults:
    """The second matmul's operand, and the gates."""
    wi, wo = matmuls
    if MLP_GEMM not in wi.backend.fused:
        gates = checkpoint_name(wi.forward(x8, wi8, scalings[0]), "ffn1")
        inputs = QuantizeInputs((gates,), column_factors=dropout_factors)
        return GemmResults(wo.quantize_input(op, inputs, scalings[1]), gates)
    kernel = constrain(wi8.transposed, None, "mlp", None)
    operands = GemmInputs(x8.values[:, 0], kernel, gemm_factors(scalings[0]).forward[None], dropout_factors)
    results = _sharded_gemm(wi.backend.emulated, op, FORWARD_DTYPE, operands, 1 / scalings[1][0].scale)
    # Remat must keep all that the backward pass reads of these, or else run the GEMM again.
    return jax.tree.map(lambda x: checkpoint_name(x, "ffn1"), results)


def _gates_gradient(
    matmuls: tuple[Fp8Matmul, Fp8Matmul],
    op: ElementwiseOp,
    dy8: Fp8Operand,
    gates: Any,
    dropout_factors: jax.Array | None,
    saved: tuple[Saved, Saved],
) -> Fp8Operand:
    wi, wo = matmuls
    wi_saved, wo_saved = saved
    if MLP_GEMM not in wi.backend.fused:
        d_hidden, _ = wo.input_gradient(wo_saved, dy8)
        inputs = QuantizeInputs((gates, d_hidden), column_factors=dropout_factors)
        return wi.quantize_gradient(op, inputs, wi_saved.scalings)
    operands = GemmInputs(
        x=dy8.values[:, 0],
        kernel=constrain(wo_saved.kernel, "mlp", None, None).swapaxes(0, 1),
        factor=gemm_factors(wo_saved.scalings).input_gradient[None],
        column_factors=dropout_factors,
        saved=gates if op.needs_gates else wo_saved.x_transposed,
    )
    dtype = gradient_dtype(wi.backend.settings)
    return _sharded_gemm(wi.backend.emulated, op, dtype, operands, 1 / wi_saved.scalings[2].scale).operand


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _sharded_gemm(
    interpret: bool, op: ElementwiseOp, dtype: str, inputs: GemmInputs, scale_inv: jax.Array
) -> GemmResults:
    """Each device takes its own tokens and hidden units, and the whole sum over the model's width."""

    def on_device(inputs: GemmInputs, scale_inv: jax.Array) -> GemmResults:
        if interpret:
            operand, gates = interpreter.interpreted(mlp_gemm, op, dtype, blocks=interpreter.BLOCKS)(inputs, scale_inv)
        else:
            operand, gates = mlp_gemm(op, dtype, inputs, scale_inv)
        return GemmResults(operand._replace(amax=operand.amax[None]), gates)

    mesh = jax.sharding.get_abstract_mesh()
    if not mesh.auto_axes:
        return on_device(inputs, scale_inv)
    tokens, hidden = partition_spec(("batch", "mlp"), without=mesh.manual_axes)
    spec: Any = PartitionSpec
    array = spec(tokens, None, hidden)
    transposed = spec(None, hidden, tokens)
    saved = array if op.needs_gates else transposed
    return jax.shard_map(
        on_device,
        in_specs=(GemmInputs(spec(tokens), spec(None, hidden), spec(), spec(tokens, hidden), saved), spec()),
        out_specs=GemmResults(Fp8Operand(array, transposed, spec(mesh.auto_axes)), array),
        axis_names=set(mesh.auto_axes),
        check_vma=False,
    )(inputs, scale_inv)
