"""The check of attention that writes FP8 operands, against our attention and casts, which have checks of their own."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from t5x_te.backends import t5_attention
from t5x_te.backends.base import ATTENTION_BLOCK, FP8_COLLECTION, Backend, with_residual
from t5x_te.backends.checks.attention import Example, checked_segment_ids, example, timed_segment_ids
from t5x_te.backends.checks.fp8 import example_variables, module_errors, within_memory
from t5x_te.backends.checks.measure import relative_error
from t5x_te.backends.checks.verdicts import AttentionBlockCheck
from t5x_te.backends.fused_fp8 import FusedFp8Backend
from t5x_te.backends.settings import BackendSettings
from t5x_te.backends.xla_fp8 import FORWARD_DTYPE, gradient_dtype
from t5x_te.kernels.checks import QuantizeCase, noise
from t5x_te.kernels.operands import ElementwiseOp, Fp8Operand, QuantizeInputs

_TOLERANCE = 0.002  # of the relative L2 error of what is not in FP8, which has at least 11 bits
_OVERFLOW = 3.0  # Magnitudes above this many times a tensor's RMS saturate.
_EPSILON = 1e-6


class AttentionBlockSubject:
    """`Backend.attention_block` and its two kernels, as a `checker.Subject`."""

    def __init__(self, check: AttentionBlockCheck, interpreted: bool) -> None:
        self._workload = check.workload
        settings = BackendSettings(use_te=False, enable_fp8=True, fp8_format=check.fp8_format)
        attention = t5_attention.T5Attention(interpreted)
        self._separate = FusedFp8Backend(settings, attention, interpreted, fused=("norm_dense", "dense"))
        self._block = dataclasses.replace(self._separate, fused=(*self._separate.fused, ATTENTION_BLOCK))

    def errors(self) -> Iterator[str]:
        rng = np.random.default_rng(0)
        for name, shape in self._workload.attentions().items():
            given = example(self._workload, shape, *checked_segment_ids(rng, shape))
            yield from (f"in {name}, {error}" for error in kernel_errors(self._block, given))
        yield from module_errors(self.ours()(), self.fallback()())

    def ours(self) -> Callable[[], Any]:
        return functools.partial(_both_passes, self._block, self._examples)

    def fallback(self) -> Callable[[], Any]:
        return functools.partial(_both_passes, self._separate, self._examples)

    def kernels_alone(self) -> dict[str, Any]:
        return {}

    @functools.cached_property
    def _examples(self) -> list[dict[str, Any]]:
        """A batch like the run's own, for each attention."""
        workload = self._workload
        assert workload.matmuls is not None
        ids = timed_segment_ids(workload, within_memory(workload.matmuls).sequences)
        attentions = [example(workload, s, ids[s.queries], ids[s.keys]) for s in workload.attentions().values()]
        return [_layer_example(self._separate, workload.matmuls.width, attention) for attention in attentions]


def kernel_errors(backend: FusedFp8Backend, given: Example) -> Iterator[str]:
    """How the two kernels' results differ from plain JAX's casts of what they give in bfloat16."""
    (projections,) = given.layers
    config, inputs = t5_attention.kernel_arguments(projections, _tiled_bias(backend, given), given.mask)
    outputs = t5_attention.forward(backend.emulated, config, True, inputs)
    d_arrays, d_bias = t5_attention.backward(backend.emulated, config, inputs, outputs, given.d_out)

    dtypes = FORWARD_DTYPE, gradient_dtype(backend.settings)
    lengths = tuple(x.shape[1] for x in projections.arrays)
    kernels = t5_attention.Fp8Kernels(backend.emulated, config, dtypes, lengths, backend.amax_shape[1])
    scale_inv = _scale_inv(outputs.out, dtypes[0])
    operand, log_totals, scaled = kernels.forward(inputs, scale_inv)
    # Both backward passes start from the same output, so that they differ only in how they store.
    scale_invs = tuple(_scale_inv(d_array, dtypes[1]) for d_array in d_arrays)
    d_operands, fp8_d_bias = kernels.backward(inputs, log_totals, outputs.exact(), given.d_out, jnp.ones(1), scale_invs)

    yield from _operand_errors(outputs.out[:, :, None], scale_inv, operand)
    for operands in zip(d_arrays, scale_invs, d_operands, strict=True):
        yield from _operand_errors(*operands)
    if not relative_error(scaled.astype(jnp.float32) * scale_inv, outputs.exact()) <= _TOLERANCE:
        yield "the output that is kept for the backward pass is wrong"
    if d_bias is not None and not relative_error(fp8_d_bias, d_bias) <= _TOLERANCE:
        yield "the bias's gradient is wrong"


def _tiled_bias(backend: Backend, given: Example) -> Any:
    if given.bias is None:
        return None
    mask = given.mask
    return backend.attention.format_bias(given.bias, mask.keys.shape[1], mask.causal, given.layers[0].query_scale)


@jax.jit
def _rms(x: jax.Array) -> jax.Array:
    return jnp.sqrt(jnp.square(x.astype(jnp.float32)).mean())


def _scale_inv(x: jax.Array, dtype: str) -> jax.Array:
    return (_OVERFLOW / float(jnp.finfo(dtype).max) * _rms(x))[None]


def _operand_errors(x: jax.Array, scale_inv: jax.Array, actual: Fp8Operand) -> Iterator[str]:
    """x is [B, L, P, W]. The cast's check is for entries of about 1, so all is divided by a power of two."""
    unit = 2.0 ** np.round(np.log2(float(_rms(x))))
    tokens = (x / float(unit)).reshape(-1, *x.shape[2:])
    case = QuantizeCase(ElementwiseOp(), actual.values.dtype.name, tokens.shape)
    if error := case.error(QuantizeInputs((tokens,)), scale_inv / unit, actual._replace(amax=actual.amax / unit)):
        yield error


class _Layer(nn.Module):
    """An attention and its projections, as in the network. Self-attention has one input, and cross-attention two."""

    backend: Backend

    @nn.compact
    def __call__(self, xs: Sequence[jax.Array], attention: Example) -> tuple[jax.Array, jax.Array]:
        backend = self.backend
        (projections,) = attention.layers
        bias = _tiled_bias(backend, attention)
        first, *others = (array.shape[2:] for array in projections.arrays)
        axes = None, None, None
        modules = [backend.norm_dense(first, axes, _EPSILON), *(backend.dense(features, axes) for features in others)]
        out = backend.dense(xs[0].shape[-1:], (None, None))
        sources = list(zip(modules, xs, strict=True))
        if ATTENTION_BLOCK in backend.fused:
            return backend.attention_block(sources, projections.replace(arrays=()), bias, attention.mask, out)
        array, residual = with_residual(*sources[0])
        arrays = array, *(module(x) for module, x in sources[1:])
        return out(backend.attention.attend(projections.replace(arrays=arrays), bias, attention.mask)), residual


@functools.partial(jax.jit, static_argnums=(0, 1))
def _layer_example(backend: Backend, width: int, attention: Example) -> dict[str, Any]:
    shapes = [(*array.shape[:2], width) for array in attention.layers[0].arrays]
    xs = [noise(seed, shape).astype(jnp.bfloat16) for seed, shape in enumerate(shapes)]
    variables = jax.eval_shape(_Layer(backend).init, jax.random.key(0), xs, attention)
    gradients = tuple(noise(seed, shapes[0]).astype(jnp.bfloat16) for seed in (-2, -3))
    return {"attention": attention, "xs": xs, "gradients": gradients, **example_variables(variables)}


@functools.partial(jax.jit, static_argnums=0)
def _both_passes(backend: Backend, examples: list[dict[str, Any]]) -> list[Any]:
    def one_layer(given: dict[str, Any]) -> dict[str, Any]:
        attention = given["attention"]

        def apply(xs: list[jax.Array], bias: Any, params: Any, fp8: Any) -> Any:
            variables = {"params": params, FP8_COLLECTION: jax.tree.map(lambda stacked: stacked[0], fp8)}
            return _Layer(backend).apply(variables, xs, attention._replace(bias=bias))

        fp8 = backend.fp8_variables(given["fp8"])
        (y, _), backward = jax.vjp(apply, given["xs"], attention.bias, given["params"], fp8)
        d_xs, d_bias, d_params, measured = backward(given["gradients"])
        gradients = {"input": d_xs, "bias": d_bias, **d_params}
        return {"the output": y, "the gradient of": gradients, "the measured": jax.tree.map(jnp.max, measured)}

    return list(map(one_layer, examples))
