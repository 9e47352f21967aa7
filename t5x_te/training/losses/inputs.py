"""What a loss is given: a microbatch, and each model's outputs on it.

Shapes: B sequences, T target positions, N places for examples in a sequence, E width, V vocabulary.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp

from t5x_te.data.fields import Fields, scalar_feature
from t5x_te.data.packing import MAX_SEGMENTS
from t5x_te.errors import require_choice
from t5x_te.model.network import Features
from t5x_te.training.losses.projection import project, projected_log_likelihoods


def example_mask(features: Features) -> jax.Array:
    """[B, N, T]: True where a target token belongs to a sequence's n-th example."""
    is_real = features["decoder_loss_weights"] > 0
    ids = features.get("decoder_example_ids", features.get("decoder_segment_ids"))
    if ids is None:
        return is_real[:, None]
    places = jnp.arange(1, min(ids.shape[1], MAX_SEGMENTS) + 1)
    return is_real[:, None] & (ids[:, None] == places[:, None])


def mean_by_example(features: Features, values: jax.Array) -> jax.Array:
    """[B, N] from a value [B, T] for each target token, with 0 where there is no example."""
    mask = example_mask(features)
    return jnp.where(mask, values[:, None], 0).sum(-1) / jnp.maximum(mask.sum(-1), 1)


@dataclasses.dataclass(frozen=True)
class LossBatch:
    """A microbatch. A loss's terms are its target tokens [B, T] or its examples [B, N].

    Attributes:
      features: The arrays that the data gives, under seqio's names.
      weights: Of each term, WEIGHT_COLUMN included. It is 0 at padding, and at a place without an example.
    """

    features: Features
    fields: Fields
    per_token: bool
    weights: jax.Array

    @property
    def targets(self) -> jax.Array:
        """The target tokens [B, T]."""
        return self.features["decoder_target_tokens"]

    def total(self, values: jax.Array) -> jax.Array:
        """The weighted sum of a value for each term."""
        return jnp.where(self.weights > 0, self.weights * values, 0).sum()

    def scalar(self, name: str) -> jax.Array:
        """One of `Fields.scalars`, for each term."""
        require_choice("The scalar that the loss asks for", name, self.fields.scalars)
        values = self.features[scalar_feature(name)]
        return values if self.per_token else mean_by_example(self.features, values)

    def is_in(self, field: str) -> jax.Array:
        """[B, T]: True at the tokens of one of `Fields.targets`."""
        require_choice("The target that the loss asks for", field, self.fields.targets)
        if not self.fields.has_several_targets:
            return self.features["decoder_loss_weights"] > 0
        return self.features["decoder_field_ids"] == self.fields.targets.index(field) + 1

    def sum_by_example(self, values: jax.Array, field: str = "targets") -> jax.Array:
        """[B, N]: the sum of a value [B, T] over each example's tokens of that field."""
        mask = example_mask(self.features) & self.is_in(field)[:, None]
        return jnp.where(mask, values[:, None], 0).sum(-1)


@dataclasses.dataclass(frozen=True)
class Outputs:
    """What a model makes of a microbatch. The logits are `hidden [B, T, E] @ kernel [E, V]`.

    The network runs once for a microbatch, whatever the loss asks for: FP8 measures each tensor in a single pass.
    """

    batch: LossBatch
    hidden: jax.Array
    kernel: jax.Array

    def logits(self, ids: jax.Array | None = None) -> jax.Array:
        """Float32 logits [B, T, V] or, at a small part of that cost, those of only some token ids."""
        if ids is None:
            return project(self.hidden, self.kernel)
        return jnp.matmul(self.hidden, self.kernel[:, jnp.asarray(ids)], preferred_element_type=jnp.float32)

    def token_log_likelihoods(self) -> jax.Array:
        """The log-probability [B, T] of each target token. No more than a chunk of the logits is held for it."""
        return self._token_log_likelihoods

    def log_likelihoods(self, field: str = "targets") -> jax.Array:
        """The log-probability [B, N] of each example's text in that field."""
        return self.batch.sum_by_example(self._token_log_likelihoods, field)

    @functools.cached_property
    def _token_log_likelihoods(self) -> jax.Array:
        return projected_log_likelihoods(self.hidden, self.kernel, self.batch.targets)
