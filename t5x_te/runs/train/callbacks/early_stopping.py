"""Follows the watched metric, for keeping the best checkpoint and stopping early."""

import collections
import dataclasses
import logging
import math
import re
from collections.abc import Mapping
from typing import Any

from t5x_te.data.vocabulary import Vocabulary
from t5x_te.errors import UserError, suggest
from t5x_te.runs.predict.task_metrics import Results, tasks_with_metrics
from t5x_te.runs.settings import MetricWatch
from t5x_te.tasks.dataset import Dataset
from t5x_te.tasks.task import FileTask
from t5x_te.training.losses.base import PER_TOKEN, Loss
from t5x_te.training.metrics import summarise

logger = logging.getLogger(__name__)

_LOWER_IS_BETTER = {
    *("loss", "entropy", "kl", "perplexity", "ppl"),
    *("wer", "cer", "ter", "error", "unparseable", "mse", "mae", "rmse"),
}
_HIGHER_IS_BETTER = {
    *(
        "accuracy",
        "exact",
        "em",
        "f1",
        "precision",
        "recall",
        "pearson",
        "spearman",
        "matthews",
        "margin",
        "mrr",
        "ndcg",
    ),
    *("bleu", "sacrebleu", "chrf", "meteor", "rouge1", "rouge2", "rougel", "rougelsum"),
}
_LOSSES_OF_A_BATCH = ("loss", "z_loss", "cross_ent_loss")


@dataclasses.dataclass
class EarlyStopping:
    """The best value of the watched metric so far, and the evaluations since. Checkpoints keep it.

    Attributes:
      evaluation: A digest of what is evaluated and how. Values are compared only where it is the same.
    """

    settings: MetricWatch
    evaluation: str
    best: float | None = None
    best_step: int | None = None
    since_best: int = 0
    observed_step: int | None = None

    def state_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def load_state_dict(self, state: Mapping[str, Any] | None) -> None:
        """Takes up the state, unless its values cannot be compared with those to come."""
        if not state:
            return
        watched = state["settings"]
        is_same_metric = watched["metric"] == self.settings.metric and watched["mode"] == self.settings.mode
        if not is_same_metric or state.get("evaluation", self.evaluation) != self.evaluation:
            logger.info("The watched metric, its data or the decoding has changed, so the best is sought anew.")
            return
        self.settings = dataclasses.replace(self.settings, per_batch=watched["per_batch"])
        self.best = state["best"]
        self.best_step = state["best_step"]
        self.since_best = state["since_best"]
        self.observed_step = state["observed_step"]

    def observe(self, step: int, results: Results) -> None:
        """Counts an evaluation. A step counts once, although a resumed run evaluates its first step again."""
        if step == self.observed_step:
            return
        settings = self.settings
        value = _value(settings.metric, results if settings.per_batch else _per_token(results))
        self.observed_step = step
        self.since_best += 1
        if math.isnan(value):
            return
        sign = 1 if settings.mode == "max" else -1
        if self.best is None or sign * (value - self.best) > settings.min_delta:
            self.best = value
            self.best_step = step
            self.since_best = 0

    def metadata(self) -> dict[str, Any]:
        """The best evaluation, for `run.json`."""
        return {"metric": self.settings.metric, "value": self.best, "step": self.best_step}

    def describe(self, term: str = "token") -> str:
        """`term` is what the loss is a mean over."""
        is_mean_loss = self.settings.metric.rpartition("/")[2] in _LOSSES_OF_A_BATCH and not self.settings.per_batch
        value = f"{self.best:.4f} per {term}" if is_mean_loss else f"{self.best:.4g}"
        return f"Best {self.settings.metric}: {value}, at step {self.best_step}."

    @property
    def out_of_patience(self) -> bool:
        return self.settings.patience is not None and self.since_best >= self.settings.patience


def with_direction(watch: MetricWatch, saved_state: Mapping[str, Any] | None) -> MetricWatch:
    """The watch with a mode: the user's, else the metric's known one, else the one that a resumed run has had."""
    if watch.mode:
        return watch
    words = set(re.split(r"[^a-z0-9]+", watch.metric.rpartition("/")[2].lower()))
    is_minimised = bool(words & _LOWER_IS_BETTER)
    if is_minimised != bool(words & _HIGHER_IS_BETTER):
        return dataclasses.replace(watch, mode="min" if is_minimised else "max")
    if saved_state and saved_state["settings"]["metric"] == watch.metric:
        return dataclasses.replace(watch, mode=saved_state["settings"]["mode"])
    raise UserError(f"It is not known whether a higher {watch.metric!r} is better. Set WATCH_MODE to 'max' or 'min'.")


def _per_token(results: Results) -> Results:
    """With each of T5X's losses of a batch, which grow with the batch, divided by its tokens."""
    converted = {}
    for task, metrics in results.items():
        converted[task] = dict(metrics)
        per_token = metrics.get(PER_TOKEN)
        if per_token is not None and metrics["loss"]:
            for name in metrics.keys() & set(_LOSSES_OF_A_BATCH):
                converted[task][name] = per_token * (metrics[name] / metrics["loss"])
    return converted


def check_watch(
    watch: MetricWatch, loss: Loss, held_out_data: Dataset | None, metrics_data: Dataset | None, vocabulary: Vocabulary
) -> None:
    """Refuses a metric that no evaluation will give. A seqio task's are known only once it has been evaluated."""
    held_out = held_out_data.subtasks() if held_out_data else []
    names = {data.task.name: summarise(loss, collections.defaultdict(lambda: 1.0)) for data in held_out}
    for data in tasks_with_metrics(metrics_data) if metrics_data else []:
        if not isinstance(data.task, FileTask):
            return
        example = next(data.examples(vocabulary))
        names[data.task.name] = names.get(data.task.name, {}) | data.task.metrics([example], [""], [0.0])
    if not names:
        raise UserError(f"The run watches {watch.metric!r}, but evaluates nothing. Set EVAL_STEPS above 0.")
    _value(watch.metric, names)


def _by_name(results: Results) -> dict[str, float]:
    """Each value under "task/metric" and, where there is only one task, under "metric"."""
    known = {f"{task}/{name}": value for task, metrics in results.items() for name, value in metrics.items()}
    return known | next(iter(results.values())) if len(results) == 1 else known


def _value(metric: str, results: Results) -> float:
    known = _by_name(results)
    if metric not in known:
        names = next(iter(results.values())) if len(results) == 1 else known
        raise UserError(
            f"WATCH_METRIC is {metric!r}, but the evaluations give only {', '.join(names)}.{suggest(metric, names)}"
        )
    return known[metric]
