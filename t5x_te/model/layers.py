"""T5's encoder and decoder layers. Shapes: B sequences, L positions, E width, H heads, D head size."""

from collections.abc import Callable, Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from t5x_te.backends.attention import Mask, Projections, as_heads
from t5x_te.backends.base import ATTENTION_BLOCK, Backend, rms_norm, with_residual
from t5x_te.model.architecture import Architecture
from t5x_te.model.options import ModelOptions
from t5x_te.model.relative_bias import RelativeBias
from t5x_te.parallel.mesh import constrain

_TO_HEADS = ("embed", "joined_kv")
_TO_FUSED_HEADS = ("embed", None, "joined_kv")


class T5Module(nn.Module):
    """The base of the network's modules, with their shared settings. Dropout is on if the options give a rate."""

    architecture: Architecture
    options: ModelOptions
    backend: Backend

    @property
    def settings(self) -> tuple[Architecture, ModelOptions, Backend]:
        return self.architecture, self.options, self.backend

    def keep_mask(self, *shape: int) -> jax.Array | None:
        """A dropout mask that is True where a value is kept, or None if dropout is off."""
        rate = self.options.dropout_rate
        if not rate:
            return None
        return jax.random.bernoulli(self.make_rng("dropout"), 1 - rate, shape)

    def dropout(self, x: jax.Array, broadcast_axis: int | None = 1) -> jax.Array:
        """x after dropout. By default all positions of a sequence share one mask, as in T5X."""
        mask_shape = list(x.shape)
        if broadcast_axis is not None:
            mask_shape[broadcast_axis] = 1
        keep_mask = self.keep_mask(*mask_shape)
        if keep_mask is None:
            return x
        return jnp.where(keep_mask, x / (1 - self.options.dropout_rate), 0)

    def attention_bias(self, bias: RelativeBias, x: jax.Array) -> Any:
        """The bias for the self-attention of x, in the attention kernel's format."""
        causal = not bias.bidirectional
        return self.backend.attention.format_bias(bias(), x.shape[1], causal, self.architecture.query_scale)

    def add_residual(self, branch: jax.Array, x: jax.Array) -> jax.Array:
        return self.between_blocks(x + self.dropout(branch))

    def between_blocks(self, x: jax.Array) -> jax.Array:
        """x [B, L, E], sharded as it is outside attention and the MLP."""
        return constrain(x, "batch", self.backend.length_axis(x.shape[1]), None)

    def gathered(self, x: jax.Array) -> jax.Array:
        """x [B, L, E] from between blocks, with whole sequences on each device."""
        return constrain(self.between_blocks(x), "batch", None, None)

    def make_mlp(self) -> nn.Module:
        arch = self.architecture
        return self.backend.norm_mlp(arch.mlp_dim, arch.mlp_activations, self.options.dropout_rate, arch.norm_epsilon)


class RmsNorm(nn.Module):
    epsilon: float

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        return rms_norm(x, self.param("scale", nn.initializers.ones, x.shape[-1:]), self.epsilon)


class Attention(T5Module):
    """The base of self- and cross-attention. A call returns the result and the residual, as `with_residual` does."""

    def setup(self) -> None:
        self.out = self.backend.dense((self.architecture.emb_dim,), ("joined_kv", "embed"))

    def projections(self, arrays: Sequence[jax.Array]) -> Projections:
        """The attention kernel's input, from matmul outputs [B, L, parts, H * D], or [B, L, H * D] for one part."""
        arch = self.architecture
        arrays = tuple(x.reshape(*x.shape[:2], -1, x.shape[-1]) for x in arrays)
        keep_mask = self.keep_mask(*arrays[-1].shape[:2], arch.num_heads, 1)
        return Projections(arrays, arch.head_dim, arch.query_scale, keep_mask, 1 - self.options.dropout_rate)

    def project_output(self, context: jax.Array) -> jax.Array:
        """The output projection [B, L, E] of a context [B, L, H, D] or [B, L, H * D]."""
        context = constrain(context.reshape(*context.shape[:2], -1), "batch", None, "joined_kv")
        return checkpoint_name(self.between_blocks(self.out(context)), "projection")

    def as_one_block(self, sources: Sequence[Any], bias: Any, mask: Mask) -> tuple[jax.Array, jax.Array]:
        """A call's results from `Backend.attention_block`."""
        arch = self.architecture
        keep_mask = self.keep_mask(*mask.keys.shape, arch.num_heads, 1)
        projections = Projections((), arch.head_dim, arch.query_scale, keep_mask, 1 - self.options.dropout_rate)
        y, residual = self.backend.attention_block(sources, projections, bias, mask, self.out)
        return checkpoint_name(constrain(y, "batch", None, None), "projection"), residual


class SelfAttention(Attention):
    def setup(self) -> None:
        super().setup()
        joined = self.architecture.joined_kv
        epsilon = self.architecture.norm_epsilon
        if self.options.fuse_qkv_params:
            self.qkv = self.backend.norm_dense((3, joined), _TO_FUSED_HEADS, epsilon)
        else:
            self.norm = RmsNorm(epsilon)
            self.query = self.backend.dense((joined,), _TO_HEADS)
            self.key = self.backend.dense((joined,), _TO_HEADS)
            self.value = self.backend.dense((joined,), _TO_HEADS)

    def project(self, x: jax.Array) -> tuple[Projections, jax.Array]:
        if self.options.fuse_qkv_params:
            qkv, x = with_residual(self.qkv, x)
            return self.projections([qkv]), x
        normed = self.gathered(self.norm(x))
        return self.projections([self.query(normed), self.key(normed), self.value(normed)]), x

    def __call__(self, x: jax.Array, bias: Any, mask: Mask) -> tuple[jax.Array, jax.Array]:
        if ATTENTION_BLOCK in self.backend.fused:
            return self.as_one_block([(self.qkv, x)], bias, mask)
        projections, x = self.project(x)
        return self.project_output(self.backend.attention.attend(projections, bias, mask)), x


class CrossAttention(Attention):
    def setup(self) -> None:
        super().setup()
        joined = self.architecture.joined_kv
        self.query = self.backend.norm_dense((joined,), _TO_HEADS, self.architecture.norm_epsilon)
        if self.options.fuse_qkv_params:
            self.kv = self.backend.dense((2, joined), _TO_FUSED_HEADS)
        else:
            self.key = self.backend.dense((joined,), _TO_HEADS)
            self.value = self.backend.dense((joined,), _TO_HEADS)

    def kv_projections(self, encoded: jax.Array) -> list[jax.Array]:
        if self.options.fuse_qkv_params:
            return [self.kv(encoded)]
        return [self.key(encoded), self.value(encoded)]

    def project_query(self, y: jax.Array) -> jax.Array:
        return as_heads(self.query(y), self.architecture.head_dim, self.architecture.query_scale)

    def project_memory(self, encoded: jax.Array) -> tuple[jax.Array, jax.Array]:
        arrays = self.kv_projections(encoded)
        k, v = jnp.unstack(arrays[0], axis=2) if self.options.fuse_qkv_params else arrays
        return as_heads(k, self.architecture.head_dim), as_heads(v, self.architecture.head_dim)

    def __call__(self, y: jax.Array, encoded: jax.Array, mask: Mask) -> tuple[jax.Array, jax.Array]:
        if ATTENTION_BLOCK in self.backend.fused:
            return self.as_one_block([(self.query, y), (self.kv, encoded)], None, mask)
        query, y = with_residual(self.query, y)
        projections = self.projections([query, *self.kv_projections(encoded)])
        return self.project_output(self.backend.attention.attend(projections, None, mask)), y


class EncoderLayer(T5Module):
    def setup(self) -> None:
        self.relpos_bias = RelativeBias(self.architecture, bidirectional=True)
        self.attention = SelfAttention(*self.settings)
        self.mlp = self.make_mlp()

    def __call__(self, x: jax.Array, bias: Any, mask: Mask) -> tuple[jax.Array, None]:
        """`bias` is the whole stack's, or None where each layer has a table of its own."""
        if bias is None:
            bias = self.attention_bias(self.relpos_bias, x)
        deterministic = not self.options.dropout_rate
        x = self.add_residual(*self.attention(x, bias, mask))
        x = self.add_residual(*with_residual(self.mlp, x, deterministic))
        return x, None  # `nn.scan` wants a carry and an output.


class DecoderLayer(T5Module):
    def setup(self) -> None:
        self.relpos_bias = RelativeBias(self.architecture, bidirectional=False)
        self.self_attention = SelfAttention(*self.settings)
        self.encoder_decoder_attention = CrossAttention(*self.settings)
        self.mlp = self.make_mlp()

    def __call__(
        self, y: jax.Array, bias: Any, mask: Mask, encoded: jax.Array, memory_mask: Mask
    ) -> tuple[jax.Array, None]:
        if bias is None:
            bias = self.attention_bias(self.relpos_bias, y)
        deterministic = not self.options.dropout_rate
        y = self.add_residual(*self.self_attention(y, bias, mask))
        y = self.add_residual(*self.encoder_decoder_attention(y, encoded, memory_mask))
        y = self.add_residual(*with_residual(self.mlp, y, deterministic))
        return y, None

    def step(
        self, y: jax.Array, attend_self: Callable[..., jax.Array], attend_memory: Callable[..., jax.Array]
    ) -> jax.Array:
        """The layer's output for one decoding step. The caller holds the cache, and so supplies both attentions."""
        projections, _ = self.self_attention.project(y)
        context = attend_self(*projections.split())
        y = self.add_residual(self.self_attention.project_output(context), y)
        context = attend_memory(self.encoder_decoder_attention.project_query(y))
        y = self.add_residual(self.encoder_decoder_attention.project_output(context), y)
        return self.add_residual(self.mlp(y, True), y)
