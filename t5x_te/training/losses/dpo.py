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
    """Per pair: -log sigmoid(margin). The margin is `beta` times how much more than the reference the model prefers
    the chosen answer, in log-odds.

    `accuracy` is the share of pairs with a margin above 0, and `likelihood_accuracy` the share in which the chosen
    answer is the likelier one.
    """

    beta: float = 0.1

    fields = PREFERENCE
    metrics = ("margin", "accuracy", "likelihood_accuracy")
    compares_with = "reference"

    def __post_init__(self) -> None:
        require_number("DPO_BETA", self.beta, minimum=1e-30)

    def sums(self, batch: LossBatch, model: Outputs, reference: Outputs | None) -> Sums:
        assert reference is not None
        preference = _log_odds(model)
        margin = self.beta * (preference - _log_odds(reference))
        metrics = {"margin": margin, "accuracy": margin > 0, "likelihood_accuracy": preference > 0}
        return jax.tree.map(batch.total, Sums(-jax.nn.log_sigmoid(margin), metrics))


def _log_odds(outputs: Outputs) -> jax.Array:
    return outputs.log_likelihoods("chosen") - outputs.log_likelihoods("rejected")
