"""Turns the totals of training steps into metrics for files, trackers and the progress bar."""

import dataclasses
import logging
import uuid
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

from t5x_te.model.model import Model
from t5x_te.parallel.processes import is_main
from t5x_te.reporting.files import write_atomically
from t5x_te.reporting.metrics_log import HELD_OUT_FOLDER, MetricsLog, task_file_stem
from t5x_te.reporting.progress import Progress
from t5x_te.reporting.timing import TimeLedger
from t5x_te.reporting.trackers.base import TrackedRun, Trackers
from t5x_te.runs.train.changes import has_metrics
from t5x_te.runs.train.identity import LOSS
from t5x_te.runs.train.plan import Start, TrainPlan
from t5x_te.runs.train.setup import lengths_of
from t5x_te.training.losses.base import mean_loss
from t5x_te.training.metrics import add_totals, summarise

logger = logging.getLogger(__name__)

_WARM_UP_STEPS = 2  # left out of the run's throughput: they load kernels and fill the input buffers
_INPUT_BOUND_FRACTION = 0.2
_INPUT_BOUND_SECONDS = 10


class _Mark(NamedTuple):
    """A point in this attempt, with the training time and the examples up to it."""

    step: int
    seconds: float = 0.0
    examples: float = 0.0


def open_trackers(plan: TrainPlan, first_step: int, is_new_run: bool) -> Trackers:
    """The run's trackers. Its id is kept in the folder, so that a run forked from a copied checkpoint gets its own."""
    if not is_main():
        return Trackers()
    folder = plan.run.model_dir
    id_file = folder / "run_id"
    if is_new_run or not id_file.is_file():
        write_atomically(id_file, uuid.uuid4().hex + "\n")
    return Trackers(plan.run.trackers, TrackedRun(id_file.read_text().strip(), folder, first_step, plan.config_text))


class Reporter:
    """Writes an entry of metrics every `STATS_PERIOD` steps, for the window of steps since the last one."""

    def __init__(self, plan: TrainPlan, start: Start, model: Model, trackers: Trackers, clock: TimeLedger) -> None:
        folder = plan.run.model_dir
        self.progress = Progress(start.step, plan.last_step)
        self._plan = plan
        self._model = model
        self._loss = plan.run.loss
        self._trackers = trackers
        self._clock = clock
        # A new start keeps no entry of an earlier run, not even those from before its initial checkpoint's step.
        replaces_a_run = not start.resuming and has_metrics(folder)
        self._log = MetricsLog(folder, -1 if replaces_a_run else start.step, enabled=is_main())
        self._window: dict[str, float] = {}
        self._first = _Mark(start.step)
        self._warm = self._first
        self._window_start = self._first
        self._now = self._first
        self._warned = False

    def __enter__(self) -> Self:
        self._log.__enter__()
        return self

    def __exit__(self, *exception: Any) -> None:
        self._log.__exit__(*exception)

    def state_dict(self) -> dict[str, float]:
        """The totals of the open window, with which a resumed run writes the same entries."""
        return dict(self._window)

    def load_state_dict(self, state: Mapping[str, float]) -> None:
        self._window = {} if LOSS in self._plan.changes else dict(state)

    def on_step(self, step: int, totals: Mapping[str, float]) -> None:
        self._window = add_totals(self._window, totals)
        seconds = self._clock.seconds["step"] + self._clock.seconds["input_wait"]
        self._now = _Mark(step, seconds, self._now.examples + totals["examples"])
        if step == self._first.step + _WARM_UP_STEPS:
            self._warm = self._now
        if self._plan.stats_due(step):
            self._write_entry(step, totals)
        else:
            self._show(step, summarise(self._loss, self._window), totals, interim=step > self._first.step + 1)

    def on_held_out(self, step: int, task: str, metrics: Mapping[str, float]) -> None:
        self._log.held_out(task, step, metrics)
        self._trackers.log_metrics(step, f"{HELD_OUT_FOLDER}/{task_file_stem(task)}", metrics)
        parts = [f"loss {mean_loss(metrics):.4f} per {self._loss.term}"]
        for name in self._loss.metrics:
            if name == "accuracy":
                parts.append(f"{self._loss.term} accuracy {metrics[name]:.1%}")
            elif name != "z_loss":
                parts.append(f"{name} {metrics[name]:.4g}")
        logger.info("Step %d, %s held out: %s", step, task, ", ".join(parts))

    def throughput(self) -> dict[str, float]:
        """The speed of this attempt's steps and their wait for input, without saves and evaluations."""
        speeds = self._speeds(self._warm if self._now.step > self._warm.step else self._first)
        if not speeds:
            return {}
        return {
            "seqs_per_second": speeds["timing/seqs_per_second"],
            "seqs_per_second_per_device": speeds["timing/seqs_per_second_per_core"],
            "examples_per_second": speeds["timing/examples_per_second"],
            "model_flops_per_second": speeds["timing/model_flops_per_second"],
        }

    def _write_entry(self, step: int, latest: Mapping[str, float]) -> None:
        entry = summarise(self._loss, self._window) | self._speeds(self._window_start) | self._time_spent()
        if "learning_rate" in latest:
            entry["learning_rate/current"] = latest["learning_rate"]
        self._log.train(step, entry)
        self._trackers.log_metrics(step, "train", entry)
        self._show(step, entry, latest, interim=False)
        self._window = {}
        self._window_start = self._now
        self._warn_if_input_bound()

    def _show(self, step: int, entry: Mapping[str, float], latest: Mapping[str, float], interim: bool) -> None:
        """Shows the mean loss and the speed of the window so far."""
        speed_text = None
        since = self._window_start
        if seconds := self._now.seconds - since.seconds:
            speed = (step - since.step) * self._plan.run.train_data.batch_size / seconds
            decimals = 0 if speed >= 100 else 2
            speed_text = f"{speed:,.{decimals}f} seq/s"
        self.progress.update(step, mean_loss(entry), latest.get("learning_rate"), speed_text, interim)

    def _speeds(self, since: _Mark) -> dict[str, float]:
        steps = self._now.step - since.step
        if not steps:
            return {}
        seconds = self._now.seconds - since.seconds
        data = self._plan.run.train_data
        devices = self._plan.mesh.size
        input_length, target_length = lengths_of(data)
        per_second = steps * data.batch_size / seconds
        speeds = {
            "seconds": seconds,
            "seqs": steps * data.batch_size,
            "steps_per_second": steps / seconds,
            "seqs_per_second": per_second,
            "seqs_per_second_per_core": per_second / devices,
            "target_tokens_per_second": per_second * target_length,
            "target_tokens_per_second_per_core": per_second * target_length / devices,
            "examples_per_second": (self._now.examples - since.examples) / seconds,
            "model_flops_per_second": per_second * self._flops(input_length, target_length),
        }
        return {f"timing/{name}": value for name, value in speeds.items()}

    def _flops(self, input_length: int, target_length: int) -> int:
        objective = dataclasses.replace(self._plan.trainer.objective, model=self._model)
        return objective.flops(input_length, target_length).total

    def _time_spent(self) -> dict[str, float]:
        """The seconds of this attempt so far, under T5X's names."""
        names = {"restore": "init_or_restore", "evaluation": "evaluate"}
        spent = {f"timing/{names.get(name, name)}_seconds": value for name, value in self._clock.seconds.items()}
        return spent | {"timing/uptime": self._clock.elapsed}

    def _warn_if_input_bound(self) -> None:
        waited = self._clock.seconds["input_wait"]
        if not self._warned and waited > max(_INPUT_BOUND_SECONDS, _INPUT_BOUND_FRACTION * self._now.seconds):
            self._warned = True
            logger.warning(
                "The input is the bottleneck: %.0f%% of training time so far was spent waiting for data. "
                "Give the job more CPU cores, or move DATA_CACHE_DIR or the prepared data to a faster disk.",
                100 * waited / self._now.seconds,
            )
