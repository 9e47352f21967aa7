"""Everything that describes a run, as plain values. Gin builds these; tests and benchmarks build them directly."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from t5x_te.backends.settings import BackendSettings
from t5x_te.data.vocabulary import Vocabulary
from t5x_te.decoding.settings import DecodeSettings
from t5x_te.errors import UserError, require_choice, require_count, require_number
from t5x_te.model.architecture import Architecture
from t5x_te.model.options import ModelOptions
from t5x_te.parallel.mesh import MeshSettings
from t5x_te.reporting.trackers.base import Tracker
from t5x_te.reporting.trackers.tensorboard import TensorBoard
from t5x_te.training.freezing import Tuning
from t5x_te.training.losses import CrossEntropy, Loss
from t5x_te.training.optimizers import AdamW, Optimizer
from t5x_te.training.schedules import FactorSchedule, Schedule

if TYPE_CHECKING:  # `benchmark gpu` builds a model where the libraries that read data are not installed.
    from t5x_te.checkpoints.layers import LayerChoice
    from t5x_te.tasks.dataset import Dataset


@dataclasses.dataclass(frozen=True)
class SummaryWarning:
    """A line of the start-up summary that is logged as a warning."""

    text: str


@dataclasses.dataclass(frozen=True)
class SummaryDetail:
    """A line of the start-up summary that is shown only in a dry run, or with T5X_TE_VERBOSE=1."""

    text: str


SummaryLine = str | SummaryWarning | SummaryDetail

Period = int | Literal["epoch", "auto"]


def _require_period(setting: str, period: object) -> None:
    if period not in ("epoch", "auto") and (type(period) is not int or period < 0):
        raise UserError(f"{setting} is {period!r}; set it to a whole number of at least 0, 'epoch' or 'auto'.")


@dataclasses.dataclass(frozen=True)
class ModelSettings:
    """The model, and how it is computed and decoded.

    Attributes:
      architecture, vocabulary: None takes the checkpoint's.
      scale_attn_logits: Overrides the checkpoint's, where the architecture comes from a checkpoint.
      scaling_is_inherited: That setting comes with a config for T5X, and so says nothing about these weights.
      vocabulary_is_named: The user named a vocabulary in place of the model file's, so the embedding is to fit it.
      vocab_size_is_default: The architecture's `vocab_size` is only a model file's, and gives way to the vocabulary's.
      add_tokens: Texts that are each to have a token.
      dimensions: Fields that the user has set in an architecture that is otherwise the checkpoint's.
      typed_decoding: Macros that the user has typed, and that the decoding must use once it is settled.
    """

    architecture: Architecture | None = None
    vocabulary: Vocabulary | None = None
    scale_attn_logits: bool | None = None
    options: ModelOptions = dataclasses.field(default_factory=ModelOptions)
    backend: BackendSettings = dataclasses.field(default_factory=BackendSettings)
    mesh: MeshSettings = dataclasses.field(default_factory=MeshSettings)
    decoding: DecodeSettings = dataclasses.field(default_factory=DecodeSettings)
    vocabulary_is_named: bool = False
    vocab_size_is_default: bool = False
    add_tokens: Sequence[str] = ()
    dimensions: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    scaling_is_inherited: bool = dataclasses.field(default=False, compare=False)
    typed_decoding: Sequence[str] = dataclasses.field(default=(), compare=False)

    def __post_init__(self) -> None:
        texts = self.add_tokens
        if not isinstance(texts, list | tuple) or not all(isinstance(text, str) and text for text in texts):
            raise UserError(f"ADD_TOKENS is {texts!r}; give a list of texts that are not empty, such as ['{{', '}}'].")
        if " " in texts:
            raise UserError("ADD_TOKENS has a single space, which would part every word from its space. Remove it.")
        if not self.decoding.use_generation_config:
            self._require_typed_decoding_to_apply()

    def _require_typed_decoding_to_apply(self) -> None:
        method = self.decoding.method
        if "LENGTH_PENALTY" in self.typed_decoding and method != "beam":
            raise UserError(
                "LENGTH_PENALTY has no effect: it ranks beams, but this run does not search. Set NUM_BEAMS above 1, "
                "or leave it out."
            )
        if "SAMPLING_SEED" in self.typed_decoding and method != "sample":
            raise UserError(
                "SAMPLING_SEED has no effect: this run does not sample. Set a TEMPERATURE above 0, or leave it out."
            )


@dataclasses.dataclass(frozen=True)
class SaveSettings:
    """When training saves, and which checkpoints stay.

    Attributes:
      period: Steps between checkpoints, 0 for none but the last. The last step is always saved.
      keep: How many recent checkpoints stay; None keeps all.
      steps: Further steps to save at.
      dtype: Of the stored weights. Resuming from "bfloat16" is not exact.
      best: The metric whose best checkpoint T5X's `SaveBestCheckpointer` asks to keep.
      keep_period: Checkpoints at multiples of this step stay too; 0 for none.
    """

    period: Period = 1000
    keep: int | Literal["auto"] | None = None
    steps: tuple[int, ...] = ()
    dtype: str = "float32"
    best: MetricWatch | None = None
    keep_period: int = 0

    def __post_init__(self) -> None:
        _require_period("CHECKPOINT_PERIOD", self.period)
        require_count("force_keep_period", self.keep_period, minimum=0)
        if self.keep not in (None, "auto"):
            require_count("KEEP_CHECKPOINTS", self.keep)
        require_choice("SaveCheckpointConfig.dtype", self.dtype, ("float32", "bfloat16"))


@dataclasses.dataclass(frozen=True)
class MetricWatch:
    """Keeps the best checkpoint by one metric and, given `patience`, stops when it no longer improves.

    Attributes:
      metric: A task metric such as "accuracy" or a held-out one such as "loss"; "task/metric" in a mixture.
      mode: None is the direction in which a known metric improves.
      per_batch: A loss is that of a batch, as in T5X, and not per token.
      patience: Evaluations without a gain of more than `min_delta` after which the run stops.
    """

    metric: str
    mode: str | None = None
    keep_best: bool = True
    patience: int | None = None
    min_delta: float = 0.0
    per_batch: bool = False

    def __post_init__(self) -> None:
        if self.mode is not None:
            require_choice("WATCH_MODE", self.mode, ("max", "min"))
        require_number("EARLY_STOPPING_MIN_DELTA", self.min_delta)
        if self.patience is not None:
            require_count("EARLY_STOPPING_PATIENCE", self.patience)


@dataclasses.dataclass(frozen=True)
class TrainRun:
    """All that `train` is told.

    Attributes:
      total_steps: The step to end at.
      relative_steps: Steps to take from the run's start; with `total_steps`, the earlier end holds.
      schedule_is_typed: The user chose it, and not in a file for T5X. One that cannot be meant is then refused.
      epochs: Ends the run in place of those two.
      reference_checkpoint: The teacher or reference that the loss compares with. None is the initial checkpoint.
      initial_layers: Which of the initial checkpoint's layers the model has. None is all.
      held_out_data: For the held-out loss, over at most `eval_steps` batches (None for all).
      metrics_data: For task metrics, on `eval_num_examples` examples (None for all).
      typed_evaluation: Which of EVAL_PERIOD and EVAL_SPLIT the user has set, and not in a file for T5X.
      num_microbatches: None is one on a GPU, and on a CPU as many as keep each within the cache.
      loss_spike_factor: Sets the threshold of `SpikeDetector`; None never looks for spikes.
      restore_training_state: Take the initial checkpoint's step, optimizer state and FP8 scales with its weights.
      reset_state_after: After this step the weights stay, and the optimizer and the FP8 scales are reset.
      resume_with_changes: Go on in `model_dir` although the data, the task, the loss or a checkpoint given differ.
      fallback_to_scratch: Start from fresh weights if `initial_checkpoint` holds no checkpoint.
      save: None writes no checkpoints.
      seed: None draws one, which the run's checkpoints then keep.
      profile_steps: First and last step of a profiler trace.
      compilation_cache: A folder, "auto" for the user's cache folder, or None for no cache.
      watchdog_seconds: The job ends if no step finishes for this long; 0 turns that off.
      config_text: The resolved gin config, for `config.gin`.
      kept_defaults: As in `RunInfo`.
      object_digests: For each setting that holds Python objects, which `config_text` cannot show.
      config_notes: What reading the config has to say in the start-up summary.
    """

    model_dir: Path
    model: ModelSettings
    train_data: Dataset
    total_steps: int | None = None
    relative_steps: int | None = None
    epochs: float | None = None
    optimizer: Optimizer = dataclasses.field(default_factory=AdamW)
    schedule: Schedule = dataclasses.field(default_factory=lambda: FactorSchedule("constant", 1e-4))
    schedule_is_typed: bool = False
    loss: Loss = dataclasses.field(default_factory=CrossEntropy)
    reference_checkpoint: str | None = None
    tuning: Tuning = dataclasses.field(default_factory=Tuning)
    num_microbatches: int | None = None
    held_out_data: Dataset | None = None
    metrics_data: Dataset | None = None
    typed_evaluation: Sequence[str] = dataclasses.field(default=(), compare=False)
    eval_period: Period = 1000
    eval_steps: int | None = 20
    eval_num_examples: int | None = None
    eval_write_n_results: int | None = None
    eval_before_training: bool = False
    watch: MetricWatch | None = None
    on_loss_spike: str = "roll_back"
    loss_spike_factor: float | None = 2.0
    initial_checkpoint: str | None = None
    initial_layers: LayerChoice | None = None
    restore_training_state: bool = True
    reset_state_after: int | None = None
    resume_with_changes: bool = False
    fallback_to_scratch: bool = False
    save: SaveSettings | None = dataclasses.field(default_factory=SaveSettings)
    stats_period: int = 100
    trackers: Sequence[Tracker] = dataclasses.field(default_factory=lambda: (TensorBoard(),))
    seed: int | None = 0
    profile_steps: tuple[int, int] | None = None
    compilation_cache: str | None = "auto"
    watchdog_seconds: float = 1800
    config_text: str = ""
    kept_defaults: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    object_digests: Mapping[str, str] = dataclasses.field(default_factory=dict)
    config_notes: Sequence[SummaryLine] = dataclasses.field(default=(), compare=False)

    def __post_init__(self) -> None:
        if self.total_steps is None and self.relative_steps is None and self.epochs is None:
            raise UserError("The run has no end. Set TRAIN_STEPS, TRAIN_STEPS_RELATIVE or EPOCHS.")
        if self.epochs is not None:
            require_number("EPOCHS", self.epochs, minimum=1e-6)
        optional = {
            "TRAIN_STEPS": (self.total_steps, 0),
            "TRAIN_STEPS_RELATIVE": (self.relative_steps, 1),
            "NUM_MICROBATCHES": (self.num_microbatches, 1),
            "EVALUATOR_NUM_EXAMPLES": (self.eval_num_examples, 1),
            "EVAL_STEPS": (self.eval_steps, 0),
            "RESET_STATE_AFTER": (self.reset_state_after, 0),
            "RANDOM_SEED": (self.seed, 0),
        }
        for name, (value, minimum) in optional.items():
            if value is not None:
                require_count(name, value, minimum)
        require_number("RANDOM_SEED", self.seed or 0, below=2**32)
        _require_period("EVAL_PERIOD", self.eval_period)
        require_count("STATS_PERIOD", self.stats_period)
        require_choice("ON_LOSS_SPIKE", self.on_loss_spike, ("warn", "stop", "roll_back"))
        if self.loss_spike_factor is not None:
            require_number("LOSS_SPIKE_FACTOR", self.loss_spike_factor, minimum=1)
        require_number("WATCHDOG_SECONDS", self.watchdog_seconds)
        steps = self.profile_steps
        if steps is not None and not (isinstance(steps, tuple | list) and len(steps) == 2 and steps[0] <= steps[1]):
            raise UserError(f"PROFILE_STEPS is {steps!r}; give the first and last step, such as (10, 12).")
        if self.loss.compares_with == "teacher" and not self.reference_checkpoint:
            raise UserError(
                "The loss needs a teacher. Set TEACHER_CHECKPOINT_PATH to a model with the same vocabulary."
            )
        if self.initial_layers is not None and not self.initial_checkpoint:
            raise UserError("INITIAL_LAYERS chooses layers of INITIAL_CHECKPOINT_PATH, which is not set. Set it.")
        if self.initial_layers is not None and self.tuning.lora_rank:
            raise UserError(
                "An adapter belongs to a stored model, and INITIAL_LAYERS makes a new one. Set LORA_RANK=0, or train "
                "the adapter on the result of such a run."
            )

    @property
    def reference_macro(self) -> str:
        """The macro that `reference_checkpoint` comes from."""
        return f"{self.loss.compares_with}_checkpoint_path".upper()

    @property
    def evaluates(self) -> bool:
        return self.eval_period != 0 or self.eval_before_training


@dataclasses.dataclass(frozen=True)
class EvalRun:
    """All that `eval` is told.

    Attributes:
      all_checkpoints: Evaluate every checkpoint in the run folder `checkpoint`, not only its best or latest.
      overwrite: Replace the results of another job in `output_dir`.
    """

    output_dir: Path
    model: ModelSettings
    data: Dataset
    checkpoint: str
    all_checkpoints: bool = False
    overwrite: bool = False
    num_examples: int | None = None
    write_n_results: int | None = None
    trackers: Sequence[Tracker] = dataclasses.field(default_factory=lambda: (TensorBoard(),))
    compilation_cache: str | None = "auto"
    watchdog_seconds: float = 1800
    config_text: str = ""
    config_notes: Sequence[SummaryLine] = dataclasses.field(default=(), compare=False)

    def __post_init__(self) -> None:
        require_number("WATCHDOG_SECONDS", self.watchdog_seconds)


@dataclasses.dataclass(frozen=True)
class OutputFields:
    """What a record of `infer` holds beside the prediction and the example's text.

    Attributes:
      all_inputs: Every field of the example, token ids included.
      inputs: Only these fields, each with its `_pretokenized` text.
      ids: The prediction's token ids.
    """

    all_inputs: bool = False
    inputs: Sequence[str] | None = None
    ids: bool = False

    def __post_init__(self) -> None:
        if self.inputs is not None and (self.all_inputs or not isinstance(self.inputs, list | tuple)):
            raise UserError("input_fields_to_include takes a list of names, and only without include_all_inputs.")


@dataclasses.dataclass(frozen=True)
class InferRun:
    """All that `infer` is told.

    Attributes:
      output_file: A table for the input's rows and their predictions. `output_dir` then gets only the job's record.
      checkpoint_period: Batches between the points from which an interrupted run continues.
      shard_id, num_shards: This job's shard of the examples, where several jobs divide a file.
      overwrite: Replace the results of another job in `output_dir`.
    """

    output_dir: Path
    model: ModelSettings
    data: Dataset
    checkpoint: str
    output_file: Path | None = None
    mode: str = "predict"
    checkpoint_period: int = 100
    shard_id: int = 0
    num_shards: int = 1
    fields: OutputFields = OutputFields()
    overwrite: bool = False
    compilation_cache: str | None = "auto"
    watchdog_seconds: float = 1800
    config_text: str = ""
    config_notes: Sequence[SummaryLine] = dataclasses.field(default=(), compare=False)

    def __post_init__(self) -> None:
        require_choice("infer.mode", self.mode, ("predict", "predict_with_aux", "score"))
        require_count("infer.checkpoint_period", self.checkpoint_period)
        require_number("WATCHDOG_SECONDS", self.watchdog_seconds)
        require_count("infer.num_shards", self.num_shards)
        require_count("infer.shard_id", self.shard_id, minimum=0)
        if self.shard_id >= self.num_shards:
            raise UserError(f"shard_id is {self.shard_id}, but num_shards is {self.num_shards}. Shards count from 0.")
        if self.output_file and (self.num_shards > 1 or self.fields != OutputFields()):
            raise UserError(
                "--output is one table of the input's columns, so it takes neither infer.num_shards nor the arguments "
                "of write_inferences_to_file. Set INFER_OUTPUT_DIR instead."
            )


def table_workspace(table: Path) -> Path:
    """The hidden folder beside one of `infer`'s tables, which says what job it is of and how far that has come."""
    return table.with_name(f".{table.name}.t5x-te")
