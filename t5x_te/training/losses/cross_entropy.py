"""T5X's loss."""

import dataclasses
import math
from collections.abc import Mapping

import jax
import jax.numpy as jnp

from t5x_te.errors import require_choice, require_number
from t5x_te.model.network import Features
from t5x_te.training.losses.base import PER_TOKEN, Loss, times_example_weights
from t5x_te.training.losses.inputs import LossBatch, Outputs
from t5x_te.training.losses.projection import Sums, is_target, projected_sums

NORMALISATIONS = ("NUM_REAL_TARGET_TOKENS", "NUM_TOTAL_TARGET_TOKENS", "AVERAGE_PER_SEQUENCE")


@dataclasses.dataclass(frozen=True)
class CrossEntropy(Loss):
    """It includes `z_loss`. `normalizing_factor` divides its sum: None, a number, or one of `NORMALISATIONS`."""

    z_loss: float = 0.0
    label_smoothing: float = 0.0
    normalizing_factor: float | str | None = None

    per_token = True
    metrics = ("z_loss", "accuracy")

    def __post_init__(self) -> None:
        require_number("Z_LOSS", self.z_loss)
        require_number("LABEL_SMOOTHING", self.label_smoothing, below=1)
        if isinstance(self.normalizing_factor, str):
            object.__setattr__(self, "normalizing_factor", self.normalizing_factor.upper())
            require_choice("LOSS_NORMALIZING_FACTOR", self.normalizing_factor, NORMALISATIONS)
        elif self.normalizing_factor is not None:
            require_number("LOSS_NORMALIZING_FACTOR", self.normalizing_factor, minimum=1e-30)

    def sums(self, batch: LossBatch, model: Outputs, reference: Outputs | None) -> Sums:
        return projected_sums(self.of_chunk, model.hidden, model.kernel, [batch.targets, batch.weights])

    def of_chunk(self, logits: jax.Array, targets: jax.Array, weights: jax.Array) -> tuple[Sums, jax.Array]:
        """The sums [shards] and the gradient of logits [shards, N, V], for targets and weights [shards, N, 1]."""
        vocabulary = logits.shape[-1]
        on_value = 1 - self.label_smoothing
        off_value = self.label_smoothing / (vocabulary - 1)
        at_target = is_target(logits, targets)
        target_logit = jnp.where(at_target, logits, 0).sum(-1, keepdims=True)
        max_logit = logits.max(-1, keepdims=True)
        exp_logits = jnp.exp(logits - max_logit)
        total = exp_logits.sum(-1, keepdims=True)
        log_z = max_logit + jnp.log(total)

        cross_entropy = log_z - (on_value - off_value) * target_logit
        if off_value:  # less the entropy of the smoothed labels, so that the best loss is still zero
            entropy = -on_value * math.log(on_value) - self.label_smoothing * math.log(off_value)
            cross_entropy -= off_value * logits.sum(-1, keepdims=True) + entropy
        z_loss = self.z_loss * log_z**2
        per_token = Sums(cross_entropy + z_loss, {"z_loss": z_loss, "accuracy": target_logit >= max_logit})
        softmax_scale = weights * (1 + 2 * self.z_loss * log_z) / total
        gradient = exp_logits * softmax_scale - weights * jnp.where(at_target, on_value, off_value)
        return jax.tree.map(lambda value: (weights * value).sum((1, 2)), per_token), gradient

    def weights(self, features: Features) -> jax.Array:
        weights = features["decoder_loss_weights"].astype(jnp.float32)
        if self.normalizing_factor == "AVERAGE_PER_SEQUENCE":
            ids = features.get("decoder_segment_ids", jnp.ones_like(weights))  # Padding has no weight.
            same_example = ids[:, :, None] == ids[:, None, :]
            example_totals = jnp.where(same_example, weights[:, None, :], 0).sum(-1)
            weights = weights / jnp.where(example_totals > 0, example_totals, 1)
        return times_example_weights(features, weights)

    def divisor(self, weights: jax.Array) -> jax.Array:
        factor = self.normalizing_factor
        if factor == "NUM_TOTAL_TARGET_TOKENS":
            return jnp.float32(weights.size)
        if isinstance(factor, str):
            return super().divisor(weights)
        return jnp.float32(factor or 1)

    def totals(self, sums: Sums, weights: jax.Array) -> dict[str, jax.Array]:
        return {
            "z_loss": sums.metrics["z_loss"] / self.divisor(weights),
            "summed_z_loss": sums.metrics["z_loss"],
            "correct": sums.metrics["accuracy"],
            "weighted_tokens": (weights > 0).sum(),
        }

    def summarise(self, total: Mapping[str, float]) -> dict[str, float]:
        """Under T5X's names. Those per token are of the loss before it is normalised."""
        count = total["steps"]
        weight = total["weight"] or 1.0
        slots = total["target_slots"]
        return {
            "loss": total["loss"] / count,
            "z_loss": total["z_loss"] / count,
            "cross_ent_loss": (total["loss"] - total["z_loss"]) / count,
            "accuracy": total["correct"] / weight,
            PER_TOKEN: total["summed_loss"] / weight,
            "loss_per_all_target_tokens": total["summed_loss"] / slots,
            "z_loss_per_all_target_tokens": total["summed_z_loss"] / slots,
            "cross_ent_loss_per_all_target_tokens": (total["summed_loss"] - total["summed_z_loss"]) / slots,
            "non_padding_fraction/loss_weights": total["weighted_tokens"] / slots,
        }
