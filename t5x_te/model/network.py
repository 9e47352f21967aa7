"""The T5 encoder-decoder.

Shapes: B sequences, S input positions, T target positions, E width, H heads, D head size.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from t5x_te.backends.attention import Bias, Mask
from t5x_te.backends.base import FP8_COLLECTION
from t5x_te.model.embedding import look_up
from t5x_te.model.gradient_order import GradientOrder
from t5x_te.model.layer_order import LayerOrder, is_paced
from t5x_te.model.layers import DecoderLayer, EncoderLayer, RmsNorm, T5Module
from t5x_te.model.layout import constrain_arranged
from t5x_te.model.relative_bias import RelativeBias
from t5x_te.model.remat import rematerialised
from t5x_te.model.staged_order import StagedOrder, is_staged
from t5x_te.parallel.mesh import automatic_batch_shards, constrain

Features = Mapping[str, jax.Array]


def segments(features: Features, side: str, pad_id: int) -> jax.Array:
    """Segment ids for "encoder" or "decoder": 0 on padding, and 1 elsewhere in sequences that are not packed."""
    tokens = features["encoder_input_tokens" if side == "encoder" else "decoder_target_tokens"]
    return jnp.where(tokens != pad_id, features.get(f"{side}_segment_ids", 1), 0)


def _pad_length(x: jax.Array, multiple: int) -> jax.Array:
    padding = -x.shape[1] % multiple
    return jnp.pad(x, [(0, 0), (0, padding)]) if padding else x


class Stack(T5Module):
    """The base of the encoder and the decoder: a stack of layers, scanned or unrolled."""

    def make_layers(self, layer: type[nn.Module], count: int) -> Any:
        layer = rematerialised(layer, self.options)
        if not self.options.scan_layers:
            return [layer(*self.settings) for _ in range(count)]
        scanned = nn.scan(
            layer,
            variable_axes={"params": 0, FP8_COLLECTION: 0},
            split_rngs={"params": True, "dropout": True},
            in_axes=nn.broadcast,
            length=count,
            metadata_params={nn.PARTITION_NAME: None},
            check_constancy_invariants=False,
        )
        return scanned(*self.settings)

    def shared_bias(self, x: jax.Array) -> Any:
        """The bias of all the stack's layers, or None if each has its own."""
        if self.architecture.relative_bias_per_layer:
            return None
        return self.attention_bias(self.relpos_bias, x)

    def run_layers(self, order: GradientOrder | None, x: jax.Array, *context: Any) -> jax.Array:
        layers = [self.layers] if self.options.scan_layers else self.layers
        x = self.between_blocks(constrain(x, "batch", None, None))
        for layer in layers:
            if order is None:
                x, _ = layer(x, *context)
            else:
                x, _ = order.apply(layer, x, *context)
        return x


class Encoder(Stack):
    def setup(self) -> None:
        self.relpos_bias = RelativeBias(self.architecture, bidirectional=True)
        self.layers = self.make_layers(EncoderLayer, self.architecture.num_encoder_layers)
        self.encoder_norm = RmsNorm(self.architecture.norm_epsilon)

    def __call__(self, x: jax.Array, mask: Mask, order: GradientOrder | None = None) -> jax.Array:
        x = self.run_layers(order, self.dropout(x), self.shared_bias(x), mask)
        return self.gathered(self.dropout(self.encoder_norm(x), broadcast_axis=None))


class Decoder(Stack):
    def setup(self) -> None:
        self.relpos_bias = RelativeBias(self.architecture, bidirectional=False)
        self.layers = self.make_layers(DecoderLayer, self.architecture.num_decoder_layers)
        self.decoder_norm = RmsNorm(self.architecture.norm_epsilon)

    def __call__(
        self, y: jax.Array, mask: Mask, encoded: jax.Array, memory_mask: Mask, order: GradientOrder | None = None
    ) -> jax.Array:
        y = self.run_layers(order, self.dropout(y), self.shared_bias(y), mask, encoded, memory_mask)
        return self.gathered(self.dropout(self.final_norm(y)))

    def final_norm(self, y: jax.Array) -> jax.Array:
        y = self.decoder_norm(y)
        if self.architecture.logits_via_embedding:
            y = y * self.architecture.emb_dim**-0.5
        return y


class T5(T5Module):
    """The whole network, on weights arranged by `model.layout`. Sequences without segment ids must be left-aligned."""

    def setup(self) -> None:
        vocabulary = self.architecture.vocab_size
        width = self.architecture.emb_dim
        self.embedding = self.param("embedding", nn.initializers.zeros, (vocabulary, width))
        if self.architecture.separate_decoder_embedding:
            self.decoder_embedding = self.param("decoder_embedding", nn.initializers.zeros, (vocabulary, width))
        if not self.architecture.logits_via_embedding:
            self.logits_kernel = self.param("logits_kernel", nn.initializers.zeros, (width, vocabulary))
        self.encoder = Encoder(*self.settings)
        self.decoder = Decoder(*self.settings)

    def __call__(self, features: Features, order: GradientOrder | None = None) -> jax.Array:
        """The decoder's output [B, T, E] for seqio's features. Multiplied by `output_kernel`, it gives the logits."""
        packed = "encoder_segment_ids" in features
        input_segments = segments(features, "encoder", self.architecture.pad_id)
        target_segments = segments(features, "decoder", self.architecture.pad_id)
        target_length = target_segments.shape[1]

        # Padding the sequences here spares the attention kernel a copy in every layer.
        multiple = self.backend.attention.length_multiple
        input_segments = _pad_length(input_segments, multiple)
        target_segments = _pad_length(target_segments, multiple)
        encoder_tokens = _pad_length(features["encoder_input_tokens"], multiple)
        decoder_tokens = _pad_length(features["decoder_input_tokens"], multiple)
        attended_segments = target_segments
        if "decoder_memory_segment_ids" in features:  # Several targets attend to the same inputs.
            attended_segments = _pad_length(features["decoder_memory_segment_ids"], multiple)

        if self.architecture.separate_decoder_embedding:
            x = self.embed(encoder_tokens)
            y = self.embed_for_decoder(decoder_tokens)
        else:  # One lookup for both sides, so that the table's gradient crosses devices once.
            tokens = jnp.concatenate([encoder_tokens, decoder_tokens], axis=1)
            x, y = jnp.split(self.embed(tokens), [encoder_tokens.shape[1]], axis=1)
        encoded = self.encoder(x, Mask(input_segments, input_segments, packed=packed), order)
        if order is not None:
            encoded, y = order.between_stacks(encoded, y)
        self_mask = Mask(target_segments, target_segments, causal=True, packed=packed)
        memory_mask = Mask(attended_segments, input_segments, packed=packed)
        return self.decoder(y, self_mask, encoded, memory_mask, order)[:, :target_length]

    def loss_operands(self, features: Features) -> tuple[jax.Array, jax.Array]:
        """The decoder's output and `output_kernel`, for a pass that may be differentiated."""
        if self.options.scan_layers or automatic_batch_shards() == 1:
            return self(features), self.output_kernel()
        modules = *self.encoder.layers, *self.decoder.layers
        layers = {"/".join((*layer.path, "")): layer.variables["params"] for layer in modules}
        layers[""] = {"logits_kernel": self.output_kernel()}
        order = GradientOrder(list(layers.values()))
        mesh = jax.sharding.get_abstract_mesh()
        if is_staged(mesh, self.options, self.backend):
            order = StagedOrder(list(layers.values()), len(self.encoder.layers))
        elif is_paced(mesh, self.options, self.backend):
            order = LayerOrder(layers, functools.partial(constrain_arranged, self.architecture, self.options))
        return self(features, order), order.next_weights()["logits_kernel"]

    def embed(self, tokens: jax.Array) -> jax.Array:
        return look_up(self.embedding, tokens, self.options.dtype)

    def embed_for_decoder(self, tokens: jax.Array) -> jax.Array:
        if self.architecture.separate_decoder_embedding:
            return look_up(self.decoder_embedding, tokens, self.options.dtype)
        return self.embed(tokens)

    def encode(self, tokens: jax.Array, segment_ids: jax.Array, packed: bool = False) -> jax.Array:
        """The encoder's output [B, S, E] for tokens [B, S]."""
        return self.encoder(self.embed(tokens), Mask(segment_ids, segment_ids, packed=packed))

    def decode(
        self, tokens: jax.Array, segment_ids: jax.Array, encoded: jax.Array, input_segment_ids: jax.Array
    ) -> jax.Array:
        """The decoder's output [B, T, E] for tokens [B, T] that are not packed."""
        self_mask = Mask(segment_ids, segment_ids, causal=True)
        memory_mask = Mask(segment_ids, input_segment_ids)
        return self.decoder(self.embed_for_decoder(tokens), self_mask, encoded, memory_mask)

    def output_kernel(self) -> jax.Array:
        """The kernel [E, vocabulary] of the output layer."""
        kernel = self.embedding.T if self.architecture.logits_via_embedding else self.logits_kernel
        return kernel.astype(self.options.dtype)

    def logits(self, hidden: jax.Array) -> jax.Array:
        """Float32 logits [..., vocabulary] of the decoder's output [..., E]."""
        return jnp.matmul(hidden, self.output_kernel(), preferred_element_type=jnp.float32)

    # The methods below serve decoding, which runs unrolled so that each layer's cache is updated in place.

    def memories(self, encoded: jax.Array) -> list[tuple[jax.Array, jax.Array]]:
        """Each decoder layer's keys and values [B, S, H, D] for the encoder's output."""
        return [layer.encoder_decoder_attention.project_memory(encoded) for layer in self.decoder.layers]

    def decoder_biases(self) -> list[Bias]:
        if self.architecture.relative_bias_per_layer:
            return [layer.relpos_bias() for layer in self.decoder.layers]
        return [self.decoder.relpos_bias()] * len(self.decoder.layers)

    def decode_step(
        self, tokens: jax.Array, attend_self: Callable[..., jax.Array], attend_memory: Callable[..., jax.Array]
    ) -> jax.Array:
        """The decoder's output [B, N, E] for one new token [B, N] of each input's N hypotheses.

        `attend_self(layer, q, k, v)` and `attend_memory(layer, q)` take and return [B, N, H, D].
        """
        y = self.embed_for_decoder(tokens)
        for index, layer in enumerate(self.decoder.layers):
            y = layer.step(y, functools.partial(attend_self, index), functools.partial(attend_memory, index))
        return self.decoder.final_norm(y)
