"""Distillation from a teacher's distribution over the next token (Hinton et al., 2015)."""

import dataclasses

import jax
import jax.numpy as jnp

from t5x_te.errors import UserError, require_number
from t5x_te.model.network import Features
from t5x_te.parallel.mesh import constrain
from t5x_te.training.losses.base import Loss
from t5x_te.training.losses.cross_entropy import CrossEntropy
from t5x_te.training.losses.inputs import LossBatch, Outputs
from t5x_te.training.losses.projection import Sums, project, projected_sums

_NEVER = -1e10  # The logit of a token with no probability. It is finite, so that 0 times it is 0.


@dataclasses.dataclass(frozen=True)
class Distillation(Loss):
    """Per token: (1 - weight) x cross-entropy + weight x temperature² x KL(teacher, student).

    The sum is weighted and divided as `cross_entropy`'s is, so a `weight` of 0 trains exactly as that does.
    """

    weight: float = 0.5
    temperature: float = 1.0
    cross_entropy: CrossEntropy = dataclasses.field(default_factory=CrossEntropy)

    per_token = True
    metrics = ("cross_entropy", "kl", "accuracy")
    compares_with = "teacher"

    def __post_init__(self) -> None:
        require_number("DISTILLATION_WEIGHT", self.weight)
        if self.weight > 1:
            raise UserError(f"DISTILLATION_WEIGHT is {self.weight!r}; set it to a number from 0 to 1.")
        require_number("DISTILLATION_TEMPERATURE", self.temperature, minimum=1e-3)

    def sums(self, batch: LossBatch, model: Outputs, reference: Outputs | None) -> Sums:
        assert reference is not None
        per_token = [batch.targets, batch.weights, reference.hidden]
        teacher_kernel = constrain(reference.kernel, None, "vocab")
        return projected_sums(self._of_chunk, model.hidden, model.kernel, per_token, [teacher_kernel])

    def _of_chunk(
        self,
        logits: jax.Array,
        targets: jax.Array,
        weights: jax.Array,
        teacher_hidden: jax.Array,
        teacher_kernel: jax.Array,
    ) -> tuple[Sums, jax.Array]:
        hard, d_hard = self.cross_entropy.of_chunk(logits, targets, weights)
        teacher_logits = _resized(project(teacher_hidden, teacher_kernel), logits.shape[-1])
        log_teacher = jax.nn.log_softmax(teacher_logits / self.temperature)
        log_student = jax.nn.log_softmax(logits / self.temperature)
        teacher = jnp.exp(log_teacher)
        kl = (weights * (teacher * (log_teacher - log_student)).sum(-1, keepdims=True)).sum((1, 2))
        d_kl = weights * (jnp.exp(log_student) - teacher) / self.temperature

        kl_factor = self.weight * self.temperature**2
        loss = (1 - self.weight) * hard.loss + kl_factor * kl
        metrics = {"cross_entropy": hard.loss - hard.metrics["z_loss"], "kl": kl, "accuracy": hard.metrics["accuracy"]}
        return Sums(loss, metrics), (1 - self.weight) * d_hard + kl_factor * d_kl

    def weights(self, features: Features) -> jax.Array:
        return self.cross_entropy.weights(features)

    def divisor(self, weights: jax.Array) -> jax.Array:
        return self.cross_entropy.divisor(weights)


def _resized(logits: jax.Array, rows: int) -> jax.Array:
    """The logits for an output layer of so many rows. Models of one vocabulary may differ in their spare rows."""
    missing = rows - logits.shape[-1]
    if missing <= 0:
        return logits[..., :rows]
    return jnp.pad(logits, [(0, 0), (0, 0), (0, missing)], constant_values=_NEVER)
