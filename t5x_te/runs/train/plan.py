"""A training run, resolved once against its checkpoint, its data and its devices."""

import dataclasses
import logging
import math
import secrets

from jax.sharding import Mesh

from t5x_te.backends.workload import Workload
from t5x_te.checkpoints.info import RunInfo
from t5x_te.checkpoints.source import Checkpoint
from t5x_te.checkpoints.upgrade import upgrade
from t5x_te.data.vocabulary import Vocabulary
from t5x_te.decoding.generation_config import as_evaluated
from t5x_te.errors import UserError
from t5x_te.model.model import Model
from t5x_te.parallel.mesh import batch_shards, data_shard_of_process, make_mesh
from t5x_te.parallel.processes import broadcast_json
from t5x_te.runs.fingerprint import Fingerprint, settings_digest
from t5x_te.runs.predict.decoding import with_settled_decoding
from t5x_te.runs.resolving import require_decoder, resolve
from t5x_te.runs.settings import TrainRun
from t5x_te.runs.train import identity
from t5x_te.runs.train.callbacks.early_stopping import EarlyStopping, check_watch, with_direction
from t5x_te.runs.train.callbacks.spikes import SpikeDetector
from t5x_te.runs.train.changes import settings_of
from t5x_te.runs.train.held_out import evaluated_data, require_no_overlap, with_evaluation_data
from t5x_te.runs.train.periods import Periods, choose_periods
from t5x_te.runs.train.reference import open_reference, shape_of
from t5x_te.runs.train.setup import held_out_microbatches, make_trainer, starting_checkpoint, without_needless_packing
from t5x_te.runs.train.sizing import BatchRules, batch_shape, fit_training_data
from t5x_te.runs.train.weights import check_start, tuning_from
from t5x_te.tasks.dataset import Dataset
from t5x_te.training.optimizers import require_fit_for_new_adapters
from t5x_te.training.schedules import Schedule, require_as_meant, spanning
from t5x_te.training.step import Trainer

logger = logging.getLogger(__name__)

_PRETRAINED_STEPS = 100_000


@dataclasses.dataclass(frozen=True)
class Start:
    """Where an attempt begins: at the run's own checkpoint if `resuming`, else at the initial one or at new weights.

    Attributes:
      weights_only: The steps count from zero, and the optimizer's state and the FP8 scales are new.
    """

    checkpoint: Checkpoint | None
    resuming: bool
    weights_only: bool = False

    @classmethod
    def at(cls, run: TrainRun, checkpoint: Checkpoint | None, resuming: bool) -> "Start":
        if not (checkpoint and resuming):
            return cls(checkpoint, resuming=False, weights_only=not run.restore_training_state)
        info = upgrade(checkpoint.info, run.model_dir, settings_of(run))
        return cls(dataclasses.replace(checkpoint, info=info), resuming=True)

    @property
    def step(self) -> int:
        return self.checkpoint.step if self.checkpoint and not self.weights_only else 0

    @property
    def info(self) -> RunInfo:
        """What this run had saved by then. An initial checkpoint's info belongs to another run."""
        if self.checkpoint and self.resuming:
            return self.checkpoint.info
        return RunInfo()


@dataclasses.dataclass(frozen=True)
class TrainPlan:
    """All that is decided before a run compiles or writes anything. It holds for every attempt, rollbacks included.

    Attributes:
      trainer: With kernels that have yet to be checked.
      start: The newest checkpoint that opens. If its tensors prove damaged, the first attempt begins at an older one.
      origin_step: Where the run first began, however often it has been resumed.
      initial_checkpoint: The one that the run really began from, whatever this command was given.
      run: With its data fitted, and with None for the data of each kind of evaluation that is off.
      changes: The parts of the fingerprint that differ from those of the run's own checkpoint.
      reference: The teacher or reference that the loss compares with.
    """

    run: TrainRun
    trainer: Trainer
    workload: Workload
    vocabulary: Vocabulary
    schedule: Schedule
    seed: int
    start: Start
    origin_step: int
    last_step: int
    periods: Periods
    initial_checkpoint: str | None
    fingerprint: Fingerprint
    changes: list[str]
    held_out_microbatches: int
    reference: Checkpoint | None

    @property
    def model(self) -> Model:
        return self.trainer.objective.model

    @property
    def mesh(self) -> Mesh:
        return self.trainer.mesh

    @property
    def held_out_data(self) -> Dataset | None:
        return self.run.held_out_data

    @property
    def metrics_data(self) -> Dataset | None:
        return self.run.metrics_data

    @property
    def evaluates(self) -> bool:
        return bool(evaluated_data(self.run))

    @property
    def config_text(self) -> str:
        if self.run.seed is None:
            return f"{self.run.config_text}\n# Drawn at start-up.\ntrain.random_seed = {self.seed}\n"
        return self.run.config_text

    def evaluation_due(self, step: int) -> bool:
        if not self.evaluates:
            return False
        if step == self.origin_step:
            return self.run.eval_before_training
        period = self.periods.evaluation
        return period > 0 and (step % period == 0 or step == self.last_step)

    def save_due(self, step: int) -> bool:
        save = self.run.save
        if save is None:
            return False
        period = self.periods.checkpoint
        is_periodic = period > 0 and step % period == 0
        return is_periodic or step in save.steps or step == self.last_step

    def stats_due(self, step: int) -> bool:
        return step % self.run.stats_period == 0 or step == self.last_step

    def spike_detector(self, start: Start) -> SpikeDetector:
        run = self.run
        # Saved runs know cross-entropy by this text.
        loss = identity.loss_parts(self.fingerprint) or repr(run.loss).replace("CrossEntropy", "LossSettings")
        usual_loss_depends_on = [self.fingerprint[identity.DATA], self.fingerprint[identity.TASK], loss]
        # Data that is read in order may get harder, though never harder than guessing.
        least_alarming = 0 if run.train_data.shuffle else math.log(self.vocabulary.size)
        return SpikeDetector(
            run.on_loss_spike,
            run.loss_spike_factor,
            settings_digest(usual_loss_depends_on),
            usual_step=start.step + 1,
            last_step=self.last_step,
            least_alarming=least_alarming,
        )

    def early_stopping(self) -> EarlyStopping | None:
        if self.run.watch is None:
            return None
        is_loss = "loss" in self.run.watch.metric.rpartition("/")[2]
        decoding = None if is_loss else as_evaluated(self.run.model.decoding, {}) | self.run.model.decoding.guidance
        evaluation = [self.fingerprint[identity.HELD_OUT], decoding, *identity.loss_parts(self.fingerprint)]
        return EarlyStopping(self.run.watch, settings_digest(evaluation))


def plan_training(run: TrainRun, dry_run: bool = False) -> TrainPlan:
    """The plan of a run, or `UserError` if it could not start. Every process of a job calls it.

    It tokenises the data, except for a `dry_run`, which judges the data by its start and does not know its content.
    """
    mesh = make_mesh(run.model.mesh)
    data_shard_of_process(mesh)  # Refuses a mesh whose processes cannot divide a batch.
    opened, resuming = starting_checkpoint(run)
    saved = Start.at(run, opened, resuming).info
    run = without_needless_packing(run, mesh, opened if resuming else None)
    run = _with_history(run, resuming)

    architecture, vocabulary, checkpoint = resolve(run.model, opened, run.train_data, may_grow=not resuming)
    require_decoder(architecture)
    rules = BatchRules(batch_shards(mesh) * (run.num_microbatches or 1), run.model.backend.shape_multiple)
    train_data = fit_training_data(run.train_data, vocabulary, rules, saved.batch, whole=not dry_run)
    run = with_evaluation_data(dataclasses.replace(run, train_data=train_data), vocabulary, rules)
    run = dataclasses.replace(run, tuning=tuning_from(run.tuning, opened, adds_tokens=checkpoint is not opened))
    reference = open_reference(run, checkpoint, saved if resuming else None, architecture, vocabulary)
    reference_shape = shape_of(reference, checkpoint, run, architecture) if reference else None
    trainer, workload = make_trainer(run, architecture, mesh, reference_shape)
    model = trainer.objective.model
    check_start(model, opened, resuming, adds_tokens=checkpoint is not opened)
    if model.lora and not (opened and opened.lora):
        require_fit_for_new_adapters(run.optimizer)
    start = Start.at(run, checkpoint, resuming)
    origin_step = start.step if saved.origin_step is None else saved.origin_step
    if run.epochs is None:
        _check_steps(run, start, origin_step)
    run = _with_checked_data(run, start, vocabulary)
    run = with_settled_decoding(run, checkpoint, vocabulary)
    held_out = run.held_out_data
    microbatches = held_out_microbatches(trainer, run.train_data, held_out) if held_out else 1

    fingerprint, changes = identity.identify(run, opened, saved if resuming else None, reference, vocabulary, dry_run)
    if not dry_run:
        run.train_data.tokenise(vocabulary)
        require_no_overlap(run, vocabulary, has_changed=identity.HELD_OUT in changes)
    seed = _seed(run, saved)
    if run.epochs is None:
        last_step = _end_of_steps(run, origin_step)
    else:
        last_step = _end_of_epochs(run, start, vocabulary, seed, changes, dry_run)
    if run.schedule_is_typed and not resuming:
        require_as_meant(run.schedule, origin_step, last_step)
    steps = last_step - origin_step
    return TrainPlan(
        run=run,
        trainer=trainer,
        workload=workload,
        vocabulary=vocabulary,
        schedule=spanning(run.schedule, origin_step, last_step),
        seed=seed,
        start=start,
        origin_step=origin_step,
        last_step=last_step,
        periods=choose_periods(run, steps, _steps_per_epoch(run, vocabulary, steps)),
        initial_checkpoint=_initial_checkpoint(run, start),
        fingerprint=fingerprint,
        changes=changes,
        held_out_microbatches=microbatches,
        reference=reference,
    )


def _with_history(run: TrainRun, resuming: bool) -> TrainRun:
    """The run with data that is not judged again on a resume, and is divided as when the run began."""
    resumed = resuming and not run.resume_with_changes

    def told(data: Dataset) -> Dataset:
        return dataclasses.replace(data, resumed=resumed, earlier_rules=bool(run.kept_defaults))

    return dataclasses.replace(
        run,
        train_data=told(run.train_data),
        held_out_data=run.held_out_data and told(run.held_out_data),
        metrics_data=run.metrics_data and told(run.metrics_data),
    )


def _seed(run: TrainRun, saved: RunInfo) -> int:
    if run.seed is not None:
        return run.seed
    if saved.seed is not None:
        return saved.seed
    return broadcast_json(secrets.randbits(31))


def _initial_checkpoint(run: TrainRun, start: Start) -> str | None:
    if start.resuming:
        return start.info.initial_checkpoint
    return run.initial_checkpoint if start.checkpoint else None


def _check_steps(run: TrainRun, start: Start, origin_step: int) -> None:
    if start.resuming:
        return
    last_step = _end_of_steps(run, origin_step)
    if last_step <= start.step:
        raise UserError(
            f"TRAIN_STEPS is {last_step:,}, but training starts from step {start.step:,}. Raise it, or set it to None "
            "and use TRAIN_STEPS_RELATIVE."
        )
    pretrained = start.checkpoint.step if start.checkpoint and start.weights_only else 0
    if pretrained >= _PRETRAINED_STEPS and pretrained < last_step < 1.5 * pretrained and run.relative_steps is None:
        raise UserError(
            f"TRAIN_STEPS is {last_step:,}, which seems to include the initial checkpoint's {pretrained:,}, but this "
            f"run counts from zero. In its place set TRAIN_STEPS_RELATIVE, to {last_step - pretrained:,} or to "
            f"{last_step:,}."
        )


def _end_of_steps(run: TrainRun, origin_step: int) -> int:
    ends = []
    if run.total_steps is not None:
        ends.append(run.total_steps)
    if run.relative_steps is not None:
        ends.append(origin_step + run.relative_steps)
    return min(ends)


def _end_of_epochs(
    run: TrainRun, start: Start, vocabulary: Vocabulary, seed: int, changes: list[str], dry_run: bool
) -> int:
    """The step at which EPOCHS are complete. It stays as it was saved unless the batches have changed."""
    assert run.epochs is not None
    saved = start.info
    data = run.train_data
    saved_epochs = (saved.settings or {}).get("EPOCHS")
    same_data = identity.DATA not in changes and identity.TASK not in changes
    same_batches = same_data and saved.batch == batch_shape(data) and saved.seed == seed
    if saved.last_step is not None and saved_epochs == run.epochs and same_batches:
        return saved.last_step
    if dry_run:
        steps = math.ceil(data.sequences_in_epochs(vocabulary, seed, run.epochs, estimate=True) / data.batch_size)
        return max((start.step if saved.origin_step is None else saved.origin_step) + steps, start.step)
    left = data.sequences_in_epochs(vocabulary, seed, run.epochs, positions=saved.data_positions)
    if not left and (saved_epochs is None or saved_epochs > run.epochs):
        raise UserError(
            f"{run.model_dir} holds a run that is already past EPOCHS={run.epochs:g}. Choose another MODEL_DIR for a "
            "shorter run."
        )
    return start.step + math.ceil(left / data.batch_size)


def _steps_per_epoch(run: TrainRun, vocabulary: Vocabulary, steps: int) -> int | None:
    """In a mixture, of the task whose epochs take longest."""
    if run.epochs is not None:
        return max(math.ceil(steps / run.epochs), 1)
    epochs_per_step = [epochs for epochs in run.train_data.estimated_epochs(vocabulary, 1) if epochs != 0]
    if None in epochs_per_step or not epochs_per_step:
        return None
    return math.ceil(round(1 / min(filter(None, epochs_per_step)), 6))


def _with_checked_data(run: TrainRun, start: Start, vocabulary: Vocabulary) -> TrainRun:
    """Checks the start of each split and the watched metric, and gives that metric its direction."""
    run.train_data.check(vocabulary, "training")
    if run.held_out_data:
        run.held_out_data.check(vocabulary, "loss")
    if run.metrics_data:
        run.metrics_data.check(vocabulary, "prediction")
    if run.watch is None:
        return run
    check_watch(run.watch, run.loss, run.held_out_data, run.metrics_data, vocabulary)
    return dataclasses.replace(run, watch=with_direction(run.watch, start.info.watch))
