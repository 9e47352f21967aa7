"""Settles how a command decodes, between the user, the checkpoint and the data, and what training records of it."""

import dataclasses
import logging
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from jax.sharding import Mesh

from t5x_te.checkpoints.decoding_record import own_decoding, with_decoding
from t5x_te.checkpoints.source import Checkpoint
from t5x_te.checkpoints.task_record import task_record, with_task
from t5x_te.data.vocabulary import Vocabulary
from t5x_te.decoding import batch_size
from t5x_te.decoding.batch_size import BatchSize
from t5x_te.decoding.generation_config import (
    CLEAN_UP,
    OwnDecoding,
    as_asked,
    as_evaluated,
    check_overrides,
    settled,
    stated_length,
)
from t5x_te.decoding.guiding import guide_for
from t5x_te.decoding.settings import DEFAULT_MAX_LENGTH, DecodeSettings, require_room
from t5x_te.runs.predict.text import cleaned_up
from t5x_te.runs.settings import TrainRun
from t5x_te.tasks.dataset import Dataset
from t5x_te.tasks.task import Example, FileTask

logger = logging.getLogger(__name__)


def prediction_decoding(
    asked: DecodeSettings, checkpoint: Checkpoint, data: Dataset, scored: Sequence[Example] = ()
) -> DecodeSettings:
    """How `eval` and `infer` decode. An 'auto' length leaves room for the references of the `scored` examples."""
    settings = _spaced_as_references(settled(asked, own_decoding(checkpoint)), scored)
    length = settings.max_length or (data.lengths or {}).get("targets")
    if asked.max_length is None and "targets" in data.auto_lengths:
        length = max(length or 0, _longest_reference(scored))
    return _with_length(settings, length)


def require_possible(settings: DecodeSettings, vocabulary: Vocabulary) -> None:
    """Refuses settled choices or a pattern that no prediction could match, before anything is compiled or written."""
    if settings.is_guided:
        guide_for(settings, vocabulary, settings.max_length or DEFAULT_MAX_LENGTH)


def with_settled_decoding(run: TrainRun, start: Checkpoint | None, vocabulary: Vocabulary) -> TrainRun:
    """The run with the decoding that its evaluations are to use. Its lengths must have been fitted by now."""
    data = _predicted_data(run)
    asked = run.model.decoding
    if data is None:
        check_overrides(asked)
        return run
    own = own_decoding(start) if start else OwnDecoding("the model", {}, "t5x", vocabulary.size)
    # Whatever the weights came from, only transformers' beam search can be repeated on an export.
    settings = settled(asked, own._replace(ranking="transformers"))
    length = asked.max_length
    fits_length = length is None and "targets" in data.auto_lengths
    scored = []
    if fits_length or settings.rules.clean_up_spaces:
        scored = [example for part in data.subtasks() for example in part.examples(vocabulary, run.eval_num_examples)]
    if fits_length:
        length = max(settings.max_length or 0, _trained_length(run.train_data), _longest_reference(scored))
    settings = _spaced_as_references(settings, scored)
    settings = _with_length(settings, length or (data.lengths or {}).get("targets"))
    require_possible(settings, vocabulary)
    return dataclasses.replace(run, model=dataclasses.replace(run.model, decoding=settings))


def with_training_record(hf_settings: Mapping[str, Any], run: TrainRun, start: Checkpoint | None) -> dict[str, Any]:
    """The settings for a run's checkpoints, with its task and decoding. `run` is from `with_settled_decoding`."""
    decoding = run.model.decoding
    source = own_decoding(start).config if start else {}
    length = _trained_length(run.train_data)
    if _predicted_data(run):
        config = as_evaluated(decoding, source)
        ranking = decoding.rules.ranking
    else:
        config = as_asked(decoding, source)
        ranking = "transformers" if decoding.algorithm == "auto" else "t5x"
        if "targets" in run.train_data.auto_lengths:
            length = max(length, stated_length(source) or 0)
    config.pop("max_length", None)
    config["max_new_tokens"] = decoding.max_length or length
    return with_decoding(with_task(hf_settings, task_record(run.train_data)), config, ranking)


def with_whole_inputs(data: Dataset) -> Dataset:
    """The data to predict from. No input is cut unless a length was set for it."""
    reads_pairs = all(isinstance(part.task, FileTask) and not part.fills_sequences for part in data.subtasks())
    if "inputs" in data.auto_lengths and reads_pairs:
        return dataclasses.replace(data, lengths=None, auto_lengths=())
    return data


def batch_size_of(data: Dataset) -> BatchSize:
    return "auto" if data.auto_batch else data.batch_size


def largest_batch(data: Dataset, mesh: Mesh) -> int:
    return batch_size.largest(mesh) if data.auto_batch else data.batch_size


def describe_decoding(settings: DecodeSettings) -> str:
    """A line for the start-up summary."""
    method = settings.method
    if method == "beam":
        whose = "T5X's" if settings.rules.ranking == "t5x" else "transformers'"
        method = f"{whose} beam search"
    elif method == "sample" and settings.num_beams > 1:
        method = f"the likeliest of {settings.num_beams} samples"
    config = as_evaluated(settings, {})
    if settings.is_guided:
        config |= {CLEAN_UP: False, **settings.guidance}
    stated = ", ".join(f"{key}={value!r:.40}" for key, value in config.items() if value)
    return f"Decoding: {method} ({stated})" if stated else f"Decoding: {method}"


def _predicted_data(run: TrainRun) -> Dataset | None:
    """The data that the run decodes when it evaluates, if it does."""
    data = run.metrics_data
    if data and run.evaluates and any(part.only_task.needs_predictions for part in data.subtasks()):
        return data
    return None


def _trained_length(data: Dataset) -> int:
    length = data.sequence_lengths()["targets"]
    return max(length, DEFAULT_MAX_LENGTH) if "targets" in data.auto_lengths else length


def _longest_reference(examples: Iterable[Example]) -> int:
    return max((len(example.targets) for example in examples if example.targets is not None), default=0)


def _spaced_as_references(settings: DecodeSettings, scored: Iterable[Example]) -> DecodeSettings:
    """Without a tokenizer's clean-up where it would spoil right answers, as SQuAD's, unless the user asks for it."""
    if not settings.rules.clean_up_spaces or CLEAN_UP in (settings.generation_config or {}):
        return settings
    for text in (example.targets_text or "" for example in scored):
        if cleaned_up(text) != text:
            logger.info("The tokenizer's clean-up of spaces is off, as it would change the reference %.60r.", text)
            return dataclasses.replace(settings, rules=dataclasses.replace(settings.rules, clean_up_spaces=False))
    return settings


def _with_length(settings: DecodeSettings, length: int | None) -> DecodeSettings:
    if length is not None:
        require_room(settings.min_length, length)
    return dataclasses.replace(settings, max_length=length)
