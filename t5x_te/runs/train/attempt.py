"""One attempt at a run: its steps, and the order in which it checks, reports, saves, evaluates and stops."""

import collections
import contextlib
import enum
import logging
import math
from typing import Any

import jax

from t5x_te.checkpoints.folders import best_step
from t5x_te.checkpoints.info import RunInfo
from t5x_te.model.network import Features
from t5x_te.parallel import processes
from t5x_te.parallel.mesh import data_shard_of_process, put_batch
from t5x_te.parallel.preemption import StopSignals
from t5x_te.parallel.watchdog import Watchdog
from t5x_te.reporting.run_record import update_run_record
from t5x_te.reporting.timing import TimeLedger
from t5x_te.runs.predict.task_metrics import Results
from t5x_te.runs.train.callbacks.checkpointer import Checkpointer
from t5x_te.runs.train.callbacks.early_stopping import EarlyStopping
from t5x_te.runs.train.callbacks.profiler import Profiler
from t5x_te.runs.train.callbacks.reporter import Reporter, open_trackers
from t5x_te.runs.train.callbacks.spikes import Spike, SpikeDetector
from t5x_te.runs.train.changes import settings_of
from t5x_te.runs.train.engine import Engine
from t5x_te.runs.train.plan import Start, TrainPlan
from t5x_te.runs.train.sizing import batch_shape
from t5x_te.training.metrics import Totals
from t5x_te.training.schedules import LearningRates

logger = logging.getLogger(__name__)


class Status(enum.StrEnum):
    """How an attempt ended, as `run.json` has it."""

    FINISHED = "finished"
    STOPPED_EARLY = "stopped_early"
    INTERRUPTED = "interrupted"
    PREEMPTED = "preempted"
    DIVERGED = "diverged"

    @property
    def will_resume(self) -> bool:
        return self in (Status.INTERRUPTED, Status.PREEMPTED)


class Attempt:
    """Trains from a restored state to the last save.

    The host runs one step ahead: it reads a step's loss only once the next step is queued, so the device never waits.
    It catches up before it saves or evaluates, so only steps with a finite loss are saved.
    """

    def __init__(
        self,
        plan: TrainPlan,
        start: Start,
        engine: Engine,
        spikes: SpikeDetector,
        signals: StopSignals,
        watchdog: Watchdog,
        clock: TimeLedger,
        after_rollback: bool,
    ) -> None:
        self._plan = plan
        self._start = start
        self._engine = engine
        self._spikes = spikes
        self._signals = signals
        self._watchdog = watchdog
        self._clock = clock
        self._after_rollback = after_rollback
        self._step = start.step  # Counted on the host, since reading the state's would wait for the device.
        self._unchecked: collections.deque[tuple[int, Totals]] = collections.deque()
        self._announced_spike: Spike | None = None
        self._learning_rates = LearningRates(plan.schedule)
        self._early_stopping = plan.early_stopping()
        if self._early_stopping:
            self._early_stopping.load_state_dict(start.info.watch)

    def run(self) -> Status:
        with contextlib.ExitStack() as stack:
            self._open(stack)
            with self._reporter.progress, self._profiler, self._clock.spend("step"):
                status = self._train()
                self._save()
                # No later loss has vouched for the last checkpoint of a run that was stopped, or has diverged.
                is_sound = not (status.will_resume or self._spikes.halts)
                self._checkpointer.finish(is_sound, self._spikes.protected_steps())
            if self._spikes.ongoing and not status.will_resume:
                status = Status.DIVERGED
            self._conclude(status)
        return status

    def _open(self, stack: contextlib.ExitStack) -> None:
        plan = self._plan
        start = self._start
        batches = plan.run.train_data.train_batches(plan.vocabulary, plan.seed, data_shard_of_process(plan.mesh))
        self._batches = stack.enter_context(contextlib.closing(batches))
        self._batches.seek(start.info.data_positions)
        with self._clock.spend("compilation"):
            self._engine.compile(lambda: self._watchdog.beat("the step was compiled"))
        if processes.is_main():
            update_run_record(plan.run.model_dir, **self._engine.choices())

        is_new_run = not (start.resuming or self._after_rollback)
        self._trackers = stack.enter_context(open_trackers(plan, start.step, is_new_run))
        self._reporter = stack.enter_context(Reporter(plan, start, self._engine.model, self._trackers, self._clock))
        self._reporter.load_state_dict(start.info.window)
        self._reporter.progress.epochs = self._batches.epochs
        self._checkpointer = stack.enter_context(Checkpointer(plan, start, self._engine.base, self._clock))
        self._evaluator = self._engine.evaluator(self._trackers)
        self._profiler = Profiler(plan.run, self._clock)

    def _train(self) -> Status:
        """The loop. A step is saved before it is evaluated, so a resumed run repeats the evaluation."""
        plan = self._plan
        self._evaluate_if_due()
        self._follow_best()
        while not (self._spikes.halts or self._stops_early()):
            if self._step >= plan.last_step:
                return Status.FINISHED
            self._take_step()
            signal = self._signals.agreed(self._step)
            self._checkpointer.poll()
            if plan.save_due(self._step):
                self._save()
            if signal and (self._step < plan.last_step or self._evaluation_due()):
                # Queued again without a checkpoint, a job would start from the beginning for ever.
                return Status.PREEMPTED if signal == "preemption" and plan.run.save else Status.INTERRUPTED
            self._evaluate_if_due()
        return Status.DIVERGED if self._spikes.halts else Status.STOPPED_EARLY

    def _follow_best(self) -> None:
        """A mark that is left from another metric, other data or a rollback must not stand for this run."""
        early_stopping = self._early_stopping
        keeps_best = early_stopping and early_stopping.settings.keep_best
        self._checkpointer.follow_best(early_stopping.best_step if early_stopping and keeps_best else None)

    def _take_step(self) -> None:
        step = self._step + 1
        batch = self._next_batch(step)
        # A reset at the attempt's first step is part of restoring.
        if self._step == self._plan.run.reset_state_after and self._step != self._start.step:
            logger.info("Step %d: optimizer and FP8 state start anew (RESET_STATE_AFTER).", self._step)
            self._engine.reset(self._step)
        if self._profiler.starts_at(step):
            self._check_losses()
            self._profiler.start()
        with jax.profiler.StepTraceAnnotation("train", step_num=step):
            totals = self._engine.step(batch, self._learning_rates.after(self._step))
            self._step = step
            self._unchecked.append((step, totals))
            self._check_losses(steps_ahead=1)
        self._watchdog.beat(f"step {step}")
        if self._profiler.ends_at(step):
            self._check_losses()
            self._profiler.stop()

    def _next_batch(self, step: int) -> Features:
        seconds = self._clock.seconds
        waited_before = seconds["input_wait"]
        with self._clock.spend("input_wait"):
            for _ in range(self._spikes.batches_to_skip(step)):
                next(self._batches)
                self._watchdog.beat(f"a batch that step {step} skips")
            batch = put_batch(self._plan.mesh, next(self._batches))
        if self._unchecked and not self._unchecked[-1][1]["loss"].is_ready():  # type: ignore[attr-defined]
            # The wait was hidden behind the step before.
            seconds["step"] += seconds["input_wait"] - waited_before
            seconds["input_wait"] = waited_before
        return batch

    def _check_losses(self, steps_ahead: int = 0) -> None:
        """Waits for all but the last `steps_ahead` steps, and passes their totals on."""
        while len(self._unchecked) > steps_ahead:
            step, on_device = self._unchecked.popleft()
            with self._clock.spend("step"):
                totals = {name: float(value) for name, value in jax.device_get(on_device).items()}
            self._check_loss(step, totals)

    def _check_loss(self, step: int, totals: dict[str, float]) -> None:
        if not (math.isfinite(totals["loss"]) and math.isfinite(totals["gradient_norm"])):
            self._spikes.observe(step, math.nan)
            return
        if totals["weight"]:
            # A user's own loss may be negative, and the threshold is a multiple of the usual loss.
            self._spikes.observe(step, max(totals["summed_loss"] / totals["weight"], 0), totals["weight"])
        self._reporter.on_step(step, totals)
        self._announce_spike()
        self._checkpointer.on_finite_loss(step, self._spikes.protected_steps())

    def _announce_spike(self) -> None:
        spike = self._spikes.ongoing
        if spike is None or spike is self._announced_spike or self._spikes.halts:
            return
        self._announced_spike = spike
        logger.warning(
            "%s. %s ON_LOSS_SPIKE='roll_back' goes back and skips those batches, also in a resumed run.",
            spike.describe(),
            self._checkpointer.describe_last_before(spike.first_step),
        )

    def _save(self) -> None:
        self._check_losses()
        if self._checkpointer.needs(self._step) and not self._spikes.halts:
            with self._clock.spend("checkpoint"):
                self._checkpointer.save(self._step, self._engine.tensors(), self._info())
            self._watchdog.beat(f"the save of step {self._step}")

    def _info(self) -> RunInfo:
        plan = self._plan
        rank, _ = data_shard_of_process(plan.mesh)
        positions = dict(processes.gather_json([rank, self._batches.position()]))
        return RunInfo(
            origin_step=plan.origin_step,
            initial_checkpoint=plan.initial_checkpoint,
            last_step=plan.last_step,
            settings=settings_of(plan.run),
            kept_defaults=dict(plan.run.kept_defaults),
            fingerprint=dict(plan.fingerprint),
            batch=batch_shape(plan.run.train_data),
            seed=plan.seed,
            choices=self._engine.choices(),
            data_positions=[position for _, position in sorted(positions.items())],
            window=self._reporter.state_dict(),
            watch=self._early_stopping.state_dict() if self._early_stopping else None,
            loss_spikes=self._spikes.state_dict(),
            evaluation_due=self._evaluation_due(),
        )

    def _evaluation_due(self) -> bool:
        was_due_when_saved = self._step == self._start.step and self._start.info.evaluation_due
        return (was_due_when_saved and self._plan.evaluates) or self._plan.evaluation_due(self._step)

    def _evaluate_if_due(self) -> None:
        if not self._evaluation_due():
            return
        self._check_losses()
        if self._spikes.halts:
            return
        early_stopping = self._early_stopping
        try:
            with self._clock.spend("evaluation"):
                results = self._evaluate()
            if early_stopping and not self._spikes.halts:
                early_stopping.observe(self._step, results)
        except Exception:
            # The failure need not cost the steps before it. Of several processes, though, only one may be here.
            if processes.process_count() == 1 and self._step > self._start.step:
                self._save()
            raise
        if early_stopping and early_stopping.best_step == self._step and early_stopping.settings.keep_best:
            self._save()
            self._checkpointer.mark_best(self._step, self._spikes.protected_steps())

    def _evaluate(self) -> Results:
        """Both kinds of evaluation. Task metrics win over held-out ones of the same name."""
        step = self._step
        state = self._engine.evaluation_state()

        def on_batch() -> None:
            self._checkpointer.poll()
            self._watchdog.beat(f"a batch of step {step}'s evaluation")

        results = self._evaluator.held_out_losses(state, on_batch)
        for task, metrics in results.items():
            if not math.isfinite(metrics["loss"]):
                self._spikes.observe(step, math.nan)
                return results
            self._reporter.on_held_out(step, task, metrics)
        for task, metrics in self._evaluator.task_metrics(step, state, on_batch).items():
            results[task] = results.get(task, {}) | metrics
        return results

    def _stops_early(self) -> bool:
        if self._early_stopping is None or self._step >= self._plan.last_step:
            return False
        return self._evaluation_due() and self._early_stopping.out_of_patience

    def _conclude(self, status: Status) -> None:
        """Says how the attempt ended, in the log, in `run.json` and to the trackers."""
        metadata: dict[str, Any] = {
            "status": status.value,
            "step": self._step,
            "time": self._clock.seconds,
            "throughput": self._reporter.throughput(),
        }
        if self._spikes.spikes:
            metadata["loss_spikes"] = self._spikes.state_dict()["spikes"]
        logger.info("%s", self._clock.summary())
        if self._early_stopping and self._early_stopping.best is not None:
            metadata["best"] = self._early_stopping.metadata()
            self._log_best(self._early_stopping)
        self._trackers.status = "failed" if status == Status.DIVERGED else status.value
        if processes.is_main():
            update_run_record(self._plan.run.model_dir, **metadata)
        if status != Status.DIVERGED:
            self._log_ending(status)

    def _log_best(self, early_stopping: EarlyStopping) -> None:
        run = self._plan.run
        best = early_stopping.describe(run.loss.term)
        if not (run.save and early_stopping.settings.keep_best):
            logger.info("%s", best)
        elif best_step(run.model_dir) == early_stopping.best_step:
            logger.info("%s Its checkpoint is %s.", best, run.model_dir / "best")
        else:  # It was moved, or had given way to a better one that was then lost or rolled back.
            logger.warning("%s That checkpoint is no longer in %s.", best, run.model_dir)

    def _log_ending(self, status: Status) -> None:
        run = self._plan.run
        step = f"{self._step:,}"
        saved = f"Its last checkpoint is in {run.model_dir}." if run.save else "Checkpoints are turned off."
        if status == Status.FINISHED:
            logger.info("Training ended at step %s. %s", step, saved)
        elif status == Status.STOPPED_EARLY:
            logger.info("Training stopped early at step %s, as the metric no longer improves. %s", step, saved)
        else:
            logger.info("Training was %s at step %s. %s Run it again to go on.", status, step, saved)
