"""Rematerialisation: what a layer saves for the backward pass. The rest is computed again."""

from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax

from t5x_te.model.architecture import Architecture
from t5x_te.model.options import ModelOptions

_KEPT_NAMES = {"minimal": ("projection", "attention", "ffn1"), "projections": ("projection", "attention")}
_FUSED_ATTENTION_PRIMITIVES = ("dot_product_attention_fwd", "te_fused_attn_forward")


def rematerialised(layer: type[nn.Module], options: ModelOptions) -> type[nn.Module]:
    if options.remat_policy == "none":
        return layer
    # A loop already stops XLA from merging the second computation with the first.
    return nn.remat(layer, policy=_policy(options.remat_policy), prevent_cse=not options.scan_layers)


def least_kept(arch: Architecture, policy: str, inputs: int, targets: int, tp_size: int) -> int:
    """A lower bound on the activations, in elements, that a device saves for one sequence under a remat policy."""
    width = arch.emb_dim // (tp_size if policy == "none" else 1)  # Remat turns sequence parallelism off.
    if policy == "full":
        return width * (arch.num_encoder_layers * inputs + arch.num_decoder_layers * targets)
    joined = arch.joined_kv // tp_size
    gates = 0 if policy == "projections" else len(arch.mlp_activations) * arch.mlp_dim // tp_size
    if arch.mlp_activations == ("relu",):  # Our FP8 GEMM keeps an 8-bit result in their place.
        gates //= 2
    encoder = inputs * (2 * width + 4 * joined + gates)
    decoder = targets * (3 * width + 6 * joined + gates) + inputs * 2 * joined
    return arch.num_encoder_layers * encoder + arch.num_decoder_layers * decoder


def _policy(name: str) -> Callable[..., bool]:
    if name == "full":
        return jax.checkpoint_policies.nothing_saveable
    named = jax.checkpoint_policies.save_only_these_names(*_KEPT_NAMES[name])

    def keep(primitive: Any, *args: Any, **params: Any) -> bool:
        # cuDNN's results are small, and `checkpoint_name` cannot reach them.
        return primitive.name.startswith(_FUSED_ATTENTION_PRIMITIVES) or named(primitive, *args, **params)

    return keep
