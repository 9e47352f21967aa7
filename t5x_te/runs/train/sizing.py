"""Fits the lengths and the batch size that are 'auto' to the data."""

import dataclasses
import logging
import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from t5x_te.checkpoints.info import BatchShape
from t5x_te.data.packing import FEATURES, MAX_SEGMENTS
from t5x_te.data.vocabulary import Vocabulary
from t5x_te.tasks.dataset import Dataset
from t5x_te.tasks.task import PairTask

logger = logging.getLogger(__name__)

_LONGEST = 1024  # Attention's cost is quadratic, so a longer sequence is the user's decision.
_LONGEST_CANDIDATES = 8192  # Of a query together.
_T5_LENGTHS = {"inputs": 512, "targets": 128}
_PACKED_INPUT_LENGTH = 512  # The most to which packing lengthens a sequence.
_TARGET_ROOM = 1.25  # So that the inputs, which cost more, fill up first.

_STEPS_PER_EPOCH = 128
_FEWEST_EXAMPLES = 8
_MOST_EXAMPLES = 128
_MOST_TOKENS_PER_SHARD = 4096


class BatchRules(NamedTuple):
    """What the devices ask of a batch: its size is a multiple of `parts`, and its lengths of `length_multiple`."""

    parts: int
    length_multiple: int

    def round_up(self, length: float) -> int:
        multiple = max(self.length_multiple, 8 if length <= 128 else 64)
        return multiple * math.ceil(length / multiple)


@dataclasses.dataclass(frozen=True)
class ExampleStats:
    """The number of examples and, by feature, the tokens of the longest and of an average one."""

    count: int
    longest: Mapping[str, int]
    mean: Mapping[str, float]

    @classmethod
    def of(cls, data: Dataset, vocabulary: Vocabulary, whole: bool) -> "ExampleStats":
        """Counts only the tokens that `data.lengths` leaves."""
        limits = [data.sequence_lengths()[feature] for feature in FEATURES]
        tasks = [(np.minimum(sizes, limits), share) for sizes, share in data.example_sizes(vocabulary, whole) if share]
        longest = np.max([sizes.max(axis=0) for sizes, _ in tasks], axis=0)
        mean = np.sum([share * sizes.mean(axis=0) for sizes, share in tasks], axis=0)
        return cls(
            count=sum(len(sizes) for sizes, _ in tasks),
            longest=dict(zip(FEATURES, np.maximum(longest, 1).tolist(), strict=True)),
            mean=dict(zip(FEATURES, np.maximum(mean, 1).tolist(), strict=True)),
        )

    def examples_per_sequence(self, data: Dataset) -> float:
        if not data.pack or data.fills_sequences:
            return 1.0
        return min(data.sequence_lengths()[feature] / self.mean[feature] for feature in FEATURES)

    def examples_per_step(self, data: Dataset) -> float:
        return data.batch_size * self.examples_per_sequence(data)


def fit_training_data(
    data: Dataset, vocabulary: Vocabulary, rules: BatchRules, earlier: BatchShape | None, whole: bool
) -> Dataset:
    """The training data with what was 'auto' chosen. Logs the choice.

    Args:
      earlier: What a resumed run had chosen, which it keeps as far as it can.
      whole: As for `Dataset.example_sizes`.
    """
    if not (data.auto_lengths or data.auto_batch):
        return data
    widest = _with_auto_lengths(data, _longest(data) if _has_pairs(data) else _T5_LENGTHS)
    stats = ExampleStats.of(widest, vocabulary, whole)
    fitted = _as_before(widest, earlier, stats, rules) if earlier else None
    if fitted is None and data.auto_batch:
        fitted = _fit_batch(widest, stats, rules)
    elif fitted is None:
        fitted = _fit_lengths(widest, stats, rules, examples_per_sequence=1)
    shortened = [name for name in FEATURES if fitted.sequence_lengths()[name] < data.sequence_lengths()[name]]
    chosen = tuple(name for name in FEATURES if name in data.auto_lengths or name in shortened)
    fitted = dataclasses.replace(fitted, auto_lengths=chosen)
    logger.debug("Fitted to the data: %s", _describe(fitted))
    return fitted


def fit_held_out_data(data: Dataset, training: Dataset, vocabulary: Vocabulary, rules: BatchRules) -> Dataset:
    """The data for the held-out loss, in training's batches unless its own examples are longer."""
    if data.auto_batch:
        data = dataclasses.replace(data, batch_size=training.batch_size)
    return _with_room(data, training.sequence_lengths(), vocabulary, rules)


def fit_metrics_data(data: Dataset, training: Dataset, vocabulary: Vocabulary, rules: BatchRules) -> Dataset:
    """The data for task metrics, with room to decode the longest target of either split."""
    if data.lengths is None:
        return data
    least = {feature: max(data.lengths[feature], training.sequence_lengths()[feature]) for feature in FEATURES}
    return _with_room(data, least, vocabulary, rules)


def without_data(data: Dataset, shards: int) -> Dataset:
    """For planning, which reads no data: T5's usual lengths, and the largest batch that is chosen at those."""
    if not (data.auto_lengths or data.auto_batch):
        return data
    data = _with_auto_lengths(data, _T5_LENGTHS)
    if data.auto_batch:
        sequences = max(_MOST_TOKENS_PER_SHARD // data.sequence_lengths()["inputs"], 1)
        data = dataclasses.replace(data, batch_size=shards * sequences)
    logger.info("No data is read, so 'auto' is planned as %s. `train --dry_run` gives the run's own.", _describe(data))
    return data


def batch_shape(data: Dataset) -> BatchShape:
    return BatchShape(size=data.batch_size, lengths=dict(data.sequence_lengths()), pack=bool(data.pack))


def _has_pairs(data: Dataset) -> bool:
    """Whether the examples are the same at any lengths. Those of running text and of seqio's tasks need not be."""
    return all(isinstance(part.only_task, PairTask) for part in data.subtasks())


def _longest(data: Dataset) -> dict[str, int]:
    if data.fields.are_candidates:
        return {"inputs": _LONGEST_CANDIDATES, "targets": MAX_SEGMENTS + 1}
    return {"inputs": _LONGEST, "targets": _LONGEST * len(data.fields.targets)}


def _with_auto_lengths(data: Dataset, lengths: Mapping[str, int]) -> Dataset:
    chosen = {feature: lengths[feature] for feature in data.auto_lengths}
    return dataclasses.replace(data, lengths={**data.sequence_lengths(), **chosen}) if chosen else data


def _with_room(data: Dataset, least: Mapping[str, int], vocabulary: Vocabulary, rules: BatchRules) -> Dataset:
    if not data.auto_lengths:
        return data
    if not _has_pairs(data):
        return _with_auto_lengths(data, _T5_LENGTHS)
    widest = _with_auto_lengths(data, _longest(data))
    longest = ExampleStats.of(widest, vocabulary, whole=False).longest
    return _with_auto_lengths(data, {name: max(least[name], rules.round_up(longest[name])) for name in FEATURES})


def _as_before(data: Dataset, earlier: BatchShape, stats: ExampleStats, rules: BatchRules) -> Dataset | None:
    """None if the earlier shape no longer suits the data, the devices or the user's settings."""
    if data.auto_batch:
        data = dataclasses.replace(data, batch_size=earlier["size"], pack=data.pack and earlier["pack"])
        shorter = tuple(name for name in FEATURES if earlier["lengths"].get(name, 0) < data.sequence_lengths()[name])
        data = dataclasses.replace(data, auto_lengths=tuple(dict.fromkeys(data.auto_lengths + shorter)))
    for feature in data.auto_lengths:
        length = earlier["lengths"].get(feature, 0)
        if length < stats.longest[feature] or length % rules.length_multiple:
            return None
    if data.batch_size % rules.parts:
        return None
    return _with_auto_lengths(data, earlier["lengths"])


def _fit_batch(data: Dataset, stats: ExampleStats, rules: BatchRules) -> Dataset:
    """The batch whose number of examples is nearest to what suits the data's size."""
    that_fit = rules.parts * _MOST_TOKENS_PER_SHARD / stats.mean["inputs"]
    wanted = max(min(stats.count / _STEPS_PER_EPOCH, _MOST_EXAMPLES, that_fit), _FEWEST_EXAMPLES)
    fitted = _holding(wanted, data, stats, rules)
    if stats.examples_per_step(fitted) > 2 * wanted and _has_pairs(data):
        # Shorter sequences than the user's cut nothing more, as they still hold the longest example.
        fitted = _holding(wanted, dataclasses.replace(data, auto_lengths=FEATURES), stats, rules)
    if stats.examples_per_step(fitted) > 4 * wanted:
        fitted = _holding(wanted, dataclasses.replace(fitted, pack=False), stats, rules)
    return fitted


def _holding(examples: float, data: Dataset, stats: ExampleStats, rules: BatchRules) -> Dataset:
    """The data in batches of about so many examples, or of as few as the devices allow."""
    if "inputs" in data.auto_lengths and _has_pairs(data):
        longest = max(stats.longest["inputs"], _PACKED_INPUT_LENGTH)
        per_sequence = longest / stats.mean["inputs"] if data.pack else 1
        if data.pack and "targets" not in data.auto_lengths:
            per_sequence = min(per_sequence, data.sequence_lengths()["targets"] / stats.mean["targets"])
        batch_size = rules.parts * math.ceil(examples / per_sequence / rules.parts)
        data = _fit_lengths(data, stats, rules, examples / batch_size)
    else:
        data = _fit_lengths(data, stats, rules, examples_per_sequence=1)
        batch_size = rules.parts * max(round(examples / stats.examples_per_sequence(data) / rules.parts), 1)
    return dataclasses.replace(data, batch_size=batch_size)


def _fit_lengths(data: Dataset, stats: ExampleStats, rules: BatchRules, examples_per_sequence: float) -> Dataset:
    """Shortens the lengths that are 'auto' to what the longest example, or so many average ones, need."""
    if not _has_pairs(data):
        return data
    lengths = dict(data.sequence_lengths())

    def shorten(feature: str, packed_tokens: float) -> None:
        if feature in data.auto_lengths:
            needed = max(stats.longest[feature], packed_tokens if data.pack else 0)
            lengths[feature] = min(rules.round_up(needed), lengths[feature])

    shorten("inputs", examples_per_sequence * stats.mean["inputs"])
    shorten("targets", _TARGET_ROOM * lengths["inputs"] / stats.mean["inputs"] * stats.mean["targets"])
    return dataclasses.replace(data, lengths=lengths)


def _describe(data: Dataset) -> str:
    macros = {"inputs": "INPUT_LENGTH", "targets": "TARGET_LENGTH"}
    chosen = [f"{macros[name]}={data.sequence_lengths()[name]}" for name in FEATURES if name in data.auto_lengths]
    if data.auto_batch:
        chosen.append(f"BATCH_SIZE={data.batch_size}")
    return " ".join(chosen)
