"""Direct preference optimisation (Rafailov et al., 2023)."""

import dataclasses

import jax

from t5x_te.data.fields import PREFERENCE
from t5x_te.errors import require_number
from t5x_te.training.losses.base import Loss
from t5x_te.training.losses.inputs import LossBatch, Outputs
from t5x_te.training.losses.projection import Sums


@dataclasses.dataclass(frozen=True)
class Dpo(Loss):
    """Per pair: -log sigmoid(margin). `accuracy` is the share of pairs with a margin above 0.

    The margin is `beta` times the log-odds of the chosen answer against the rejected one, less the reference's.
    """

    beta: float = 0.1

    fields = PREFERENCE
    metrics = ("margin", "accuracy")
    compares_with = "reference"
    is_never_negative = True

    def __post_init__(self) -> None:
        require_number("DPO_BETA", self.beta, minimum=1e-30)

    def sums(self, batch: LossBatch, model: Outputs, reference: Outputs | None) -> Sums:
        assert reference is not None
        margin = self.beta * (_log_odds(model) - _log_odds(reference))
        metrics = {"margin": batch.total(margin), "accuracy": batch.total(margin > 0)}
        return Sums(batch.total(-jax.nn.log_sigmoid(margin)), metrics)


def _log_odds(outputs: Outputs) -> jax.Array:
    return outputs.log_likelihoods("chosen") - outputs.log_likelihoods("rejected")
