"""The losses that a run can train on, and what a user's own is made of."""

from t5x_te.data.fields import Fields
from t5x_te.training.losses.base import Loss
from t5x_te.training.losses.cross_entropy import CrossEntropy
from t5x_te.training.losses.distillation import Distillation
from t5x_te.training.losses.dpo import Dpo
from t5x_te.training.losses.inputs import LossBatch, Outputs
from t5x_te.training.losses.projection import Sums
from t5x_te.training.losses.ranking import Ranking

__all__ = ["CrossEntropy", "Distillation", "Dpo", "Fields", "Loss", "LossBatch", "Outputs", "Ranking", "Sums"]
