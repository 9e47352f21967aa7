"""Arguments that are read, but that the run's other settings leave without effect."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from t5x_te.config.statements import Config, Key, Reference
from t5x_te.runs.settings import EvalRun, InferRun, TrainRun
from t5x_te.training.losses import Distillation
from t5x_te.training.optimizers import OptaxChain
from t5x_te.training.schedules import NAMED, FactorSchedule

_SCHEDULER = "utils.create_learning_rate_scheduler"
_FP8 = "te_helper.TransformerEngineConfig"
_TRAIN = "train_script.train"
_DATASET = "utils.DatasetConfig"
_MODEL = "models.EncoderDecoderModel"
_PREDICT = "models.EncoderDecoderModel.predict_batch_with_aux"
_LOSS = "trainer.LossChoice"

# The schedules and factors that read each argument of the scheduler.
_READ_BY = {
    "base_learning_rate": ("constant", "linear_decay", *NAMED),
    "warmup_steps": ("linear_warmup", "linear_decay", "rsqrt_decay", "rsqrt_normalized_decay", "cosine_decay", *NAMED),
    "decay_factor": ("linear_decay", "decay_every"),
    "steps_per_decay": ("decay_every",),
    "steps_per_cycle": ("cosine_decay",),
    "decay_fraction": ("wsd",),
}


class Inert(NamedTuple):
    """An argument of a configurable that has no effect in this run.

    Attributes:
      reason: Why, and the setting that would give it one.
      neutral: Values that, like None, ask for nothing.
    """

    name: str
    argument: str
    reason: str
    neutral: tuple[Any, ...] = ()


def inert_arguments(config: Config, run: TrainRun | EvalRun | InferRun) -> list[Inert]:
    found = [*_of_the_model(config, run), *_of_decoding(config), *_of_the_data(config)]
    if isinstance(run, TrainRun):
        found += [*_of_the_learning_rate(run), *_of_training(run), *_of_the_loss(config, run)]
    elif isinstance(run, InferRun) and run.data.fields.are_candidates:
        found += _of_a_reranker()
    return found


def _of_the_model(config: Config, run: TrainRun | EvalRun | InferRun) -> Iterator[Inert]:
    backend = run.model.backend
    delayed_scaling = {"margin": 0, "amax_history_len": 1024}
    if not backend.enable_fp8:
        for argument, default in (delayed_scaling | {"scaling": "delayed", "fp8_format": "hybrid"}).items():
            yield Inert(_FP8, argument, "FP8 is off. Set ENABLE_FP8=True", (default, f"fp8_{default}"))
    elif backend.scaling != "delayed":
        for argument, default in delayed_scaling.items():
            yield Inert(_FP8, argument, f"it is for delayed scaling, but scaling is {backend.scaling!r}", (default,))
    partitioner = "partitioning.PjitPartitioner"
    if config.value_of(Key("", partitioner, "model_parallel_submesh")):
        yield Inert(partitioner, "num_partitions", "model_parallel_submesh takes its place", (1, run.model.mesh.model))


def _of_decoding(config: Config) -> Iterator[Inert]:
    """By the bindings, since what is left unset may yet come from the checkpoint."""
    decode_fn = config.value_of(Key("", "models.EncoderDecoderModel", "decode_fn"))
    if not isinstance(decode_fn, Reference) or decode_fn.name != "decoding.automatic":
        return
    temperature = config.value_of(Key("", "decoding.automatic", "temperature"))
    if temperature == 0:
        yield Inert(_PREDICT, "seed", "decoding does not sample. Set a TEMPERATURE above 0", (0,))
    if temperature:
        yield Inert("decoding.beam_search", "alpha", "it ranks beams, but a TEMPERATURE above 0 samples")
    elif config.value_of(Key("", _PREDICT, "num_decodes")) == 1:
        yield Inert("decoding.beam_search", "alpha", "it ranks beams, but decoding is greedy. Set NUM_BEAMS above 1")


def _of_a_reranker() -> Iterator[Inert]:
    reason = "a reranker's prediction is a score, and nothing is decoded. For text, set LOSS='cross_entropy'"
    yield Inert("infer_script.infer", "mode", reason, ("score",))
    yield Inert(_MODEL, "decode_fn", reason)
    rules = ("min_length", "no_repeat_ngram_size", "repetition_penalty", "choices", "pattern", "generation_config")
    for argument in ("num_decodes", "return_all_decodes", "seed", *rules):
        yield Inert(_PREDICT, argument, reason)


def _of_the_data(config: Config) -> Iterator[Inert]:
    """A dataset passes its files on only to a task that is given by name. Random tokens stand in for any files."""
    keys = [key for key in config.bindings if (key.name, key.argument) == (_DATASET, "mixture_or_task_name")]
    tasks = [config.value_of(key) for key in keys]
    if all(isinstance(task, Reference) and task.name != "tasks.Synthetic" for task in tasks):
        for argument in ("data_path", "columns", "skip_bad_rows"):
            reason = f"this task does not read it. Bind the task's own `{argument}`, if it has one"
            yield Inert(_DATASET, argument, reason, (False,))


def _of_the_learning_rate(run: TrainRun) -> Iterator[Inert]:
    if isinstance(run.optimizer, OptaxChain):
        reason = (
            "as in T5X, an optax optimizer keeps its own learning_rate. Set that one, as in optax.adamw.learning_rate, "
            f"to a number or to @{_SCHEDULER}()"
        )
        yield Inert("trainer.Trainer", "learning_rate_fn", reason)
    if isinstance(run.schedule, FactorSchedule):
        factors = run.schedule.factors
        for argument, readers in _READ_BY.items():
            if not set(readers) & set(run.schedule.names):
                wanted = readers[0] if readers[0] in NAMED else f"{factors} * {readers[0]}"
                reason = f"SCHEDULE is {factors!r}, which does not use it. Set another, such as {wanted!r}"
                yield Inert(_SCHEDULER, argument, reason, (0,) if argument == "warmup_steps" else ())


def _of_the_loss(config: Config, run: TrainRun) -> Iterator[Inert]:
    name = config.value_of(Key("", _LOSS, "loss")) or "cross_entropy"
    for role, reader in (("teacher", "distillation"), ("reference", "dpo")):
        if run.loss.compares_with != role:
            yield Inert(_LOSS, f"{role}_checkpoint_path", f"this loss has no {role}. Set LOSS={reader!r}")
    readers = {"distillation_weight": "distillation", "distillation_temperature": "distillation", "dpo_beta": "dpo"}
    for argument, reader in readers.items():
        if name != reader:
            yield Inert(_LOSS, argument, f"it is for LOSS={reader!r}")
    if not run.loss.is_never_negative:
        reason = "this loss may be negative. If it cannot be, give its class `is_never_negative = True`"
        yield Inert(_TRAIN, "loss_spike_factor", reason, (None,))
    if name not in ("cross_entropy", "distillation"):
        for argument in ("z_loss", "label_smoothing", "loss_normalizing_factor"):
            yield Inert(_MODEL, argument, "it is for cross-entropy, which is no part of this LOSS", (0,))
    elif isinstance(run.loss, Distillation) and run.loss.weight == 1:
        for argument in ("z_loss", "label_smoothing"):
            yield Inert(_MODEL, argument, "it is for cross-entropy, which DISTILLATION_WEIGHT=1 leaves out", (0,))


def _of_training(run: TrainRun) -> Iterator[Inert]:
    if run.epochs is not None:
        for argument in ("total_steps", "relative_steps"):
            yield Inert(_TRAIN, argument, "EPOCHS ends the run. Set EPOCHS=None")
    if not run.tuning.lora_rank:
        for argument in ("lora_alpha", "lora_targets"):
            yield Inert("trainer.Tuning", argument, "LoRA is off. Set LORA_RANK above 0")
    if run.watch is None:
        for argument in ("mode", "keep_best", "min_delta"):
            yield Inert("trainer.MetricWatch", argument, "no metric is watched. Set WATCH_METRIC", (0,))
