"""LOSS, and the settings of the losses that it can name."""

import copy
import dataclasses
from typing import Any

from t5x_te.config.configurables.values import as_path
from t5x_te.errors import UserError, require_choice
from t5x_te.training.losses import CrossEntropy, Distillation, Dpo, Fields, Loss, Ranking

LOSSES = ("cross_entropy", "distillation", "dpo", "ranking")


@dataclasses.dataclass(frozen=True)
class LossChoice:
    """`loss` is a name in `LOSSES`, or the user's own `Loss`."""

    loss: Any = "cross_entropy"
    teacher_checkpoint_path: str | None = None
    distillation_weight: float = Distillation.weight
    distillation_temperature: float = Distillation.temperature
    reference_checkpoint_path: str | None = None
    dpo_beta: float = Dpo.beta

    def build(self, cross_entropy: CrossEntropy) -> Loss:
        """The loss. `cross_entropy` has the settings that T5X gives its model."""
        if not isinstance(self.loss, str):
            return _users_loss(self.loss)
        require_choice("LOSS", self.loss, LOSSES)
        match self.loss:
            case "distillation":
                return Distillation(self.distillation_weight, self.distillation_temperature, cross_entropy)
            case "dpo":
                return Dpo(self.dpo_beta)
            case "ranking":
                return Ranking()
        return cross_entropy

    def reference_checkpoint(self, loss: Loss) -> str | None:
        if loss.compares_with == "teacher" and self.teacher_checkpoint_path is not None:
            return as_path("TEACHER_CHECKPOINT_PATH", self.teacher_checkpoint_path)
        if loss.compares_with == "reference" and self.reference_checkpoint_path is not None:
            return as_path("REFERENCE_CHECKPOINT_PATH", self.reference_checkpoint_path)
        return None


def fields_of(loss: Any) -> Fields:
    """What LOSS reads, which is all that `eval` and `infer` ask of it."""
    return LossChoice(loss).build(CrossEntropy()).fields


def _users_loss(loss: Any) -> Loss:
    if not isinstance(loss, Loss):
        raise UserError(
            f"LOSS is {getattr(loss, '__name__', loss)!r}. Give one of {', '.join(LOSSES)}, or an instance of a "
            "subclass of t5x_te.training.losses.Loss, such as @my_loss.MyLoss() with its parentheses."
        )
    name = type(loss).__name__
    if not isinstance(loss.fields, Fields):
        raise UserError(f"{name}.fields is {loss.fields!r}; give a Fields, such as Fields(scalars=('reward',)).")
    if loss.compares_with is not None:
        require_choice(f"{name}.compares_with", loss.compares_with, ("teacher", "reference"))
    if isinstance(loss.metrics, str) or "loss" in loss.metrics:
        raise UserError(f"{name}.metrics is {loss.metrics!r}; give a tuple of names other than 'loss'.")
    try:
        hash(loss)
    except TypeError as error:
        raise UserError(
            f"{name} cannot be hashed ({error}). Make it a frozen dataclass of numbers or tuples."
        ) from None
    return copy.copy(loss)  # Compiled programs are cached by the object, which its owner may go on to change.
