"""FP8 operands that a step makes only once: the layers' kernels, and the encoder's output for all cross-attentions."""

import collections
import re
from collections.abc import Collection

import jax
import jax.numpy as jnp

from t5x_te.backends.xla_fp8 import KERNEL_POSTFIXES, quantize_kernel
from t5x_te.kernels.operands import Fp8Operand
from t5x_te.model import layout
from t5x_te.model.parameters import Tree, flatten, unflatten

_LAYER_KERNEL = re.compile(r"(\w+/layers)(?:_(\d+))?/(.*)/(\w*kernel)")
_MEMORY_SCALE = re.compile(r"decoder/layers/encoder_decoder_attention/(kv|key|value)/x_scale")


def quantize_kernels(weights: Tree, fp8: Tree, without: Collection[str]) -> tuple[Tree, Tree]:
    """The FP8 values and the amax of the layers' kernels among these arranged weights, both by path."""
    flat = flatten(weights)
    scales = flatten(fp8)
    by_scale: dict[str, dict[str, str | None]] = collections.defaultdict(dict)
    for path in flat:
        if (found := _LAYER_KERNEL.fullmatch(path)) and path not in without:
            stack, layer, module, name = found.groups()
            by_scale[f"{stack}/{module}/kernel{KERNEL_POSTFIXES[name]}_scale"][path] = layer
    values = {}
    amax = {}
    for name, layers in by_scale.items():
        paths = list(layers)
        if layers[paths[0]] is None:
            (path,) = paths
            values[path], _, amax[path] = jax.vmap(quantize_kernel)(flat[path], scales[name])
            continue
        # Unrolled layers are stacked too, which takes a few launches for all. The barriers keep XLA from undoing that.
        stacked = jax.lax.optimization_barrier(jnp.stack([flat[path] for path in paths]))
        indices = [int(layer or 0) for layer in layers.values()]
        quantized = jax.vmap(quantize_kernel)(stacked, scales[name][jnp.array(indices)])
        values.update(zip(paths, jnp.unstack(quantized.values), strict=True))
        amax.update(zip(paths, jnp.unstack(jax.lax.optimization_barrier(quantized.amax)), strict=True))
    return values, amax


def kernel_operand(values: jax.Array, amax: jax.Array) -> Fp8Operand:
    """The operand of a kernel [I, O] or [I, P, O]. Both arrays may have a leading axis of layers."""
    if amax.ndim:
        return jax.vmap(kernel_operand)(values, amax)
    values = values.reshape(len(values), -1, values.shape[-1])
    return Fp8Operand(values, values.transpose(1, 2, 0), amax)


def unstack_with_one_memory_scale(fp8: Tree) -> Tree:
    """`layout.unstack_layers`, with one array for the scales of the encoder's output, so that XLA casts that once.

    All cross-attentions measure the same tensor, so their stored scales are equal anyway.
    """
    stacked = flatten(fp8)
    memory_scales = [scale for name, scale in stacked.items() if _MEMORY_SCALE.fullmatch(name)]
    flat = flatten(layout.unstack_layers(fp8))
    if not memory_scales:
        return unflatten(flat)
    smallest = jax.lax.stop_gradient(jnp.concatenate(memory_scales)).min(0)
    shared = {name: smallest for name in flat if _MEMORY_SCALE.fullmatch(layout.stacked_path(name))}
    return unflatten(flat | shared)
