"""FP8 for decoding, whose steps would otherwise spend longer quantising the kernels than multiplying by them.

XLA's FP8 GEMMs serve under Transformer Engine too, as its modules take no kernel that is already quantised.
"""

import dataclasses
import re

import flax.linen as nn
import jax
import jax.numpy as jnp

from t5x_te.backends.base import FP8_COLLECTION
from t5x_te.backends.plain import PlainBackend
from t5x_te.backends.xla_fp8 import FORWARD_DTYPE, KERNEL_POSTFIXES
from t5x_te.decoding.weights import Weights
from t5x_te.model import layout
from t5x_te.model.model import Model
from t5x_te.model.parameters import Tree, flatten, unflatten

_FP8_MAX = float(jnp.finfo(FORWARD_DTYPE).max)

# The kernels that every token uses: all of a decoder layer's but those that project the encoder's output.
_USED_BY_EVERY_TOKEN = re.compile(r"decoder/layers_\d+/(?!encoder_decoder_attention/(kv|key|value)/).*kernel")


@dataclasses.dataclass(frozen=True)
class DecodingFp8Backend(PlainBackend):
    """FP8 matmuls with no gradient, by the kernels of `quantized` where there are any.

    With no stored scales, each token is scaled by its own amax, so no prediction depends on the rest of its batch.
    """

    @property
    def name(self) -> str:
        return "decoding_fp8"

    def matmul(self, module: nn.Module, x: jax.Array, kernel: jax.Array, postfix: str = "") -> jax.Array:
        variables = module.variables.get(FP8_COLLECTION, {})
        stem = f"kernel{postfix}"
        if f"{stem}_values" in variables:
            kernel8, kernel_scale = variables[f"{stem}_values"], variables[f"{stem}_scale"]
        else:
            kernel8, kernel_scale = _quantize_kernel(kernel, variables.get(f"{stem}_scale"))
        x_scale = variables.get(f"x{postfix}_scale")
        if x_scale is None:
            x_scale = _scale_for(jnp.abs(x).max(-1, keepdims=True))
        last_axes = ((x.ndim - 1,), (kernel8.ndim - 1,)), ((), ())
        y = jax.lax.dot_general(_cast(x, x_scale), kernel8, last_axes, "default", preferred_element_type=x.dtype)
        scale = (x_scale * kernel_scale).reshape(*x_scale.shape, *[1] * (kernel8.ndim - 2))
        return (y / scale).astype(x.dtype)


def quantizes_once(model: Model) -> bool:
    """Whether the model's FP8 is ours to replace. A user's backend and MXFP8 have arithmetic of their own."""
    settings = model.backend.settings
    return settings.enable_fp8 and settings.scaling != "mxfp8" and settings.backend is None


def for_decoding(model: Model) -> Model:
    """The model whose matmuls take `quantized` weights."""
    if not quantizes_once(model):
        return model
    backend = model.backend
    return dataclasses.replace(model, backend=DecodingFp8Backend(backend.settings, backend.attention, backend.emulated))


def for_whole_sequences(model: Model) -> Model:
    """The model that encodes and scores. Training's current scaling would let the batch's size change the results."""
    return model if model.has_fp8_state else for_decoding(model)


@jax.jit
def decoder_variables(weights: Weights) -> Tree:
    """The decoder's FP8 variables by layer: its scales, and the kernels that every token uses, in FP8."""
    variables = flatten(layout.unstack_layers(weights.fp8))
    for path, kernel in flatten(weights.arranged).items():
        if _USED_BY_EVERY_TOKEN.fullmatch(path):
            module, _, name = path.rpartition("/")
            stem = f"{module}/kernel{KERNEL_POSTFIXES[name]}"
            stored_scale = variables.get(f"{stem}_scale")
            variables[f"{stem}_values"], variables[f"{stem}_scale"] = _quantize_kernel(kernel, stored_scale)
    needed = [name for name in variables if name.startswith("decoder/") and name.endswith(("_scale", "_values"))]
    return unflatten({name: variables[name] for name in needed})


def quantized(model: Model, weights: Weights) -> Weights:
    """The weights of the decoding loop."""
    if not quantizes_once(model):
        return weights
    return weights._replace(fp8=decoder_variables(weights))


def _quantize_kernel(kernel: jax.Array, scale: jax.Array | None) -> tuple[jax.Array, jax.Array]:
    """A kernel [I, ...] as [..., I], the only layout that an FP8 GEMM takes without a copy, and its scale."""
    if scale is None:
        scale = _scale_for(jnp.abs(kernel).max())
    return _cast(jnp.moveaxis(kernel, 0, -1), scale), scale


def _scale_for(amax: jax.Array) -> jax.Array:
    return _FP8_MAX / jnp.maximum(amax.astype(jnp.float32), 1e-12)


def _cast(x: jax.Array, scale: jax.Array) -> jax.Array:
    return jnp.clip(x * scale, -_FP8_MAX, _FP8_MAX).astype(FORWARD_DTYPE)
