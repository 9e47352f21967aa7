"""RankT5's listwise softmax (Zhuang et al., 2022) over monoT5's scores (Nogueira et al., 2020)."""

import dataclasses

import jax
import jax.numpy as jnp

from t5x_te.data.fields import RANKING
from t5x_te.training.losses.base import Loss
from t5x_te.training.losses.inputs import LossBatch, Outputs, example_mask
from t5x_te.training.losses.projection import Sums

_ABSENT = -1e10  # The score of another query's document. It is finite, so that an empty place gives no NaN.


@dataclasses.dataclass(frozen=True)
class Ranking(Loss):
    """Per query: -log of the positive's share in a softmax over its documents' scores.

    A score is the logit of "true" less that of "false". `accuracy` is the share of queries whose positive comes first.
    """

    fields = RANKING
    metrics = ("accuracy",)

    def sums(self, batch: LossBatch, model: Outputs, reference: Outputs | None) -> Sums:
        # Every positive has "true" as its target, and every negative "false".
        true_id = jnp.where(batch.is_in("positive"), batch.targets, 0).max()
        false_id = jnp.where(batch.is_in("negatives"), batch.targets, 0).max()
        logits = model.logits(jnp.stack([true_id, false_id]))
        scores = logits[..., 0] - logits[..., 1]

        by_query = jnp.where(example_mask(batch.features), scores[:, None], _ABSENT)
        positive = batch.sum_by_example(scores, "positive")
        best_negative = jnp.where(batch.is_in("negatives")[:, None], by_query, _ABSENT).max(-1)
        loss = jax.nn.logsumexp(by_query, -1) - positive
        return Sums(batch.total(loss), {"accuracy": batch.total(positive > best_negative)})
