"""T5X's `train`, `evaluate` and `infer`. Here they describe the run and do not start it."""

from collections.abc import Mapping, Sequence
from typing import Any

from t5x_te.config.configurables.checkpoints import CheckpointConfig, as_restore
from t5x_te.config.configurables.datasets import as_dataset, as_optional_dataset
from t5x_te.config.configurables.evaluation import Evaluator, as_evaluator, single_watch
from t5x_te.config.configurables.fields import with_fields_of
from t5x_te.config.configurables.losses import LossChoice, fields_of
from t5x_te.config.configurables.model import EncoderDecoderModel, model_settings
from t5x_te.config.configurables.optimizers import Trainer, optimizer_and_schedule
from t5x_te.config.configurables.trackers import as_trackers
from t5x_te.config.configurables.values import as_bool, as_output_folder, as_table_file, call_reference, require_type
from t5x_te.errors import UserError
from t5x_te.runs.settings import (
    EvalRun,
    InferRun,
    MetricWatch,
    OutputFields,
    Period,
    SaveSettings,
    TrainRun,
    table_workspace,
)
from t5x_te.training.freezing import Tuning

# Fields that the functions below fill in from T5X's arguments, or that loading adds. Gin binds all others directly.
_FROM_LOADING = ("config_text", "config_notes")
_ADAPTED_FOR_TRAIN = (
    *("train_data", "held_out_data", "metrics_data", "eval_num_examples", "eval_write_n_results"),
    *("eval_before_training", "optimizer", "schedule", "loss", "num_microbatches", "seed", "typed_evaluation"),
    *("initial_checkpoint", "fallback_to_scratch", "save", "kept_defaults", "object_digests", "schedule_is_typed"),
    "reference_checkpoint",
)
_ADAPTED_FOR_EVAL = ("data", "checkpoint", "all_checkpoints", "num_examples", "write_n_results")
_ADAPTED_FOR_INFER = ("data", "checkpoint", "fields")


@with_fields_of(TrainRun, except_for=_ADAPTED_FOR_TRAIN + _FROM_LOADING)
def train(
    *,
    model: EncoderDecoderModel,
    model_dir: str,
    train_dataset_cfg: Any,
    checkpoint_cfg: CheckpointConfig,
    partitioner: Any,
    trainer_cls: Any,
    train_eval_dataset_cfg: Any = None,
    infer_eval_dataset_cfg: Any = None,
    inference_evaluator_cls: Any = Evaluator,
    te_config_cls: Any = None,
    eval_period: Period = 1000,
    stats_period: int | None = None,
    random_seed: int | None = None,
    run_eval_before_training: bool = False,
    restore_training_state: bool = True,
    resume_with_changes: bool = False,
    actions: Mapping[str, Sequence[Any]] | None = None,
    watch: MetricWatch | None = None,
    tuning: Tuning | None = None,
    loss: LossChoice | None = None,
    trackers: Any = "tensorboard",
    upload_samples: bool = False,
    **fields: Any,
) -> TrainRun:
    settings = model_settings(model, partitioner, te_config_cls)
    trainer = call_reference("train.trainer_cls", trainer_cls, Trainer, "@trainer.Trainer")
    optimizer, schedule = optimizer_and_schedule(model.optimizer_def, trainer.learning_rate_fn)
    checkpoints = require_type("train.checkpoint_cfg", checkpoint_cfg, CheckpointConfig, "@utils.CheckpointConfig()")
    save = checkpoints.save_settings()
    restore = as_restore("CheckpointConfig.restore", checkpoints.restore)
    restore.refuse_all("train")
    evaluator = as_evaluator(inference_evaluator_cls)
    eval_first = as_bool("EVAL_BEFORE_TRAINING", run_eval_before_training)
    evaluates = eval_period or eval_first
    held_out_data = as_optional_dataset("train.train_eval_dataset_cfg", train_eval_dataset_cfg if evaluates else None)
    metrics_data = as_optional_dataset("train.infer_eval_dataset_cfg", infer_eval_dataset_cfg if evaluates else None)
    eval_period = eval_period if held_out_data or metrics_data else 0
    watch = single_watch(watch, save.best if save else None, actions, has_task_metrics=metrics_data is not None)
    if (watch and not eval_period) or (eval_first and not (held_out_data or metrics_data)):
        needy = f"Watching {watch.metric!r}" if watch else "EVAL_BEFORE_TRAINING"
        raise UserError(f"{needy} needs evaluation, which is off. Set EVAL_PERIOD above 0, with data to evaluate on.")
    choice = require_type("train.loss", loss or LossChoice(), LossChoice, "@trainer.LossChoice(), and set LOSS")
    chosen_loss = choice.build(model.loss)
    return TrainRun(
        model_dir=as_output_folder("MODEL_DIR", model_dir),
        model=settings,
        train_data=as_dataset("train.train_dataset_cfg", train_dataset_cfg).for_loss(chosen_loss.fields),
        optimizer=optimizer,
        schedule=schedule,
        loss=chosen_loss,
        reference_checkpoint=choice.reference_checkpoint(chosen_loss),
        tuning=require_type("train.tuning", tuning or Tuning(), Tuning, "@trainer.Tuning()"),
        num_microbatches=trainer.num_microbatches or None,
        held_out_data=held_out_data and held_out_data.for_loss(chosen_loss.fields),
        metrics_data=metrics_data and metrics_data.for_loss(chosen_loss.fields),
        eval_period=eval_period,
        eval_num_examples=evaluator.num_examples,
        eval_write_n_results=evaluator.write_n_results(),
        eval_before_training=eval_first,
        watch=watch,
        initial_checkpoint=restore.optional_path("INITIAL_CHECKPOINT_PATH"),
        fallback_to_scratch=as_bool("RestoreCheckpointConfig.fallback_to_scratch", restore.fallback_to_scratch),
        restore_training_state=as_bool("RESTORE_TRAINING_STATE", restore_training_state),
        resume_with_changes=as_bool("RESUME_WITH_CHANGES", resume_with_changes),
        save=save,
        stats_period=stats_period or _shortest_period(eval_period, save),
        seed=random_seed,
        trackers=as_trackers(trackers, upload_samples),
        **fields,
    )


def _shortest_period(eval_period: Period, save: SaveSettings | None) -> int:
    """How often T5X logs when it is not told."""
    periods = (eval_period, save.period if save else 0)
    return min((period for period in periods if isinstance(period, int) and period > 0), default=1000)


@with_fields_of(EvalRun, except_for=_ADAPTED_FOR_EVAL + _FROM_LOADING)
def evaluate(
    *,
    model: EncoderDecoderModel,
    dataset_cfg: Any,
    restore_checkpoint_cfg: Any,
    partitioner: Any,
    output_dir: str,
    inference_evaluator_cls: Any = Evaluator,
    te_config_cls: Any = None,
    trackers: Any = "tensorboard",
    overwrite: bool = False,
    upload_samples: bool = False,
    loss: Any = "cross_entropy",
    **fields: Any,
) -> EvalRun:
    restore = as_restore("evaluate.restore_checkpoint_cfg", restore_checkpoint_cfg)
    evaluator = as_evaluator(inference_evaluator_cls)
    return EvalRun(
        output_dir=as_output_folder("EVAL_OUTPUT_DIR", output_dir),
        model=model_settings(model, partitioner, te_config_cls),
        data=as_dataset("evaluate.dataset_cfg", dataset_cfg).for_loss(fields_of(loss)),
        checkpoint=restore.required_path("CHECKPOINT_PATH"),
        overwrite=as_bool("OVERWRITE", overwrite),
        all_checkpoints=restore.mode == "all",
        num_examples=evaluator.num_examples,
        write_n_results=evaluator.write_n_results(),
        trackers=as_trackers(trackers, upload_samples),
        **fields,
    )


def write_inferences_to_file(
    include_all_inputs: bool = False, input_fields_to_include: Sequence[str] | None = None, output_ids: bool = False
) -> OutputFields:
    return OutputFields(
        as_bool("include_all_inputs", include_all_inputs), input_fields_to_include, as_bool("output_ids", output_ids)
    )


@with_fields_of(InferRun, except_for=_ADAPTED_FOR_INFER + _FROM_LOADING)
def infer(
    *,
    model: EncoderDecoderModel,
    dataset_cfg: Any,
    restore_checkpoint_cfg: Any,
    partitioner: Any,
    output_dir: str | None = None,
    output_file: str | None = None,
    write_fn: Any = write_inferences_to_file,
    te_config_cls: Any = None,
    overwrite: bool = False,
    loss: Any = "cross_entropy",
    **fields: Any,
) -> InferRun:
    restore = as_restore("infer.restore_checkpoint_cfg", restore_checkpoint_cfg)
    restore.refuse_all("infer")
    table = None if output_file is None else as_table_file("--output", output_file)
    if output_dir is not None:
        folder = as_output_folder("INFER_OUTPUT_DIR", output_dir)
    elif table:
        folder = table_workspace(table)
    else:
        raise UserError("The run needs --output FILE, or INFER_OUTPUT_DIR for a folder as T5X writes it.")
    return InferRun(
        output_dir=folder,
        output_file=table,
        model=model_settings(model, partitioner, te_config_cls),
        data=as_dataset("infer.dataset_cfg", dataset_cfg).for_loss(fields_of(loss)),
        checkpoint=restore.required_path("CHECKPOINT_PATH"),
        overwrite=as_bool("OVERWRITE", overwrite),
        fields=call_reference(
            "infer.write_fn", write_fn or write_inferences_to_file, OutputFields, "@infer.write_inferences_to_file"
        ),
        **fields,
    )
