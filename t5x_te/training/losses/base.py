"""What training asks of a loss."""

import abc
from collections.abc import Mapping
from typing import ClassVar, Literal

import jax
import jax.numpy as jnp

from t5x_te.data.fields import PAIR, WEIGHT, Fields, scalar_feature
from t5x_te.model.network import Features
from t5x_te.training.losses.inputs import LossBatch, Outputs, mean_by_example
from t5x_te.training.losses.projection import Sums

PER_TOKEN = "loss_per_nonpadding_target_token"


class Loss(abc.ABC):
    """A loss returns sums, which are added up over microbatches and devices and only then divided.

    A subclass writes `sums`, and sets whichever attributes differ. It must be hashable, as a frozen dataclass is.

    Attributes:
      fields: What it reads of each example.
      per_token: Its terms are target tokens. Otherwise they are examples.
      metrics: The names in its `Sums.metrics`. Each is logged as a weighted mean over the terms.
      compares_with: The frozen model whose outputs it needs, which TEACHER_CHECKPOINT_PATH or
        REFERENCE_CHECKPOINT_PATH names.
    """

    fields: ClassVar[Fields] = PAIR
    per_token: ClassVar[bool] = False
    metrics: ClassVar[tuple[str, ...]] = ()
    compares_with: ClassVar[Literal["teacher", "reference"] | None] = None

    @abc.abstractmethod
    def sums(self, batch: LossBatch, model: Outputs, reference: Outputs | None) -> Sums:
        """The sums of a microbatch. `reference` is the outputs of the model that `compares_with` names."""

    def weights(self, features: Features) -> jax.Array:
        """The weight of each term."""
        weights = times_example_weights(features, features["decoder_loss_weights"].astype(jnp.float32))
        return weights if self.per_token else mean_by_example(features, weights)

    def divisor(self, weights: jax.Array) -> jax.Array:
        """What the sum over a whole batch with these weights is divided by."""
        return jnp.maximum(weights.sum(), 1e-9)

    def totals(self, sums: Sums, weights: jax.Array) -> dict[str, jax.Array]:
        """What `summarise` needs of a batch beside the counts that every loss has."""
        return {f"metrics/{name}": value for name, value in sums.metrics.items()}

    def summarise(self, total: Mapping[str, float]) -> dict[str, float]:
        """The loss's metrics, from the totals of some steps."""
        weight = total["weight"] or 1.0
        means = {name: total[f"metrics/{name}"] / weight for name in self.metrics}
        names = ("loss", PER_TOKEN) if self.per_token else ("loss",)
        return dict.fromkeys(names, total["summed_loss"] / weight) | means

    @property
    def term(self) -> str:
        """What the loss is a mean over, in messages."""
        return "token" if self.per_token else "example"


def times_example_weights(features: Features, token_weights: jax.Array) -> jax.Array:
    """The tokens' weights with WEIGHT_COLUMN applied."""
    example_weights = features.get(scalar_feature(WEIGHT))
    return token_weights if example_weights is None else token_weights * example_weights


def mean_loss(metrics: Mapping[str, float]) -> float:
    """The loss per token or per example, out of a run's metrics. T5X's `loss` is a whole batch's."""
    return metrics.get(PER_TOKEN, metrics["loss"])
