"""Lays examples out in sequences of fixed length, one to a sequence or packed, under seqio's feature names."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from t5x_te.data.fields import PAIR, Compound, Fields, Ids, scalar_feature
from t5x_te.data.vocabulary import T5_IDS, SpecialIds
from t5x_te.errors import UserError

Batch = dict[str, np.ndarray]
Pair = tuple[Ids, Ids] | Compound  # (inputs, targets), EOS included

FEATURES = ("inputs", "targets")
MAX_SEGMENTS = 255  # The fused attention kernel takes no more in a sequence.
_TOP_UP_TRIES = 48
_SLOTS = MAX_SEGMENTS + 1


class Packing:
    """Where a group's examples go. An example's slot is its sequence times 256, plus its place in the sequence."""

    def __init__(self, slots: np.ndarray) -> None:
        self._slots = slots
        self.num_sequences = int(slots.max()) // _SLOTS + 1

    def examples_of(self, sequence: int) -> np.ndarray:
        examples, bounds = self._by_sequence
        return examples[bounds[sequence] : bounds[sequence + 1]]

    @functools.cached_property
    def _by_sequence(self) -> tuple[np.ndarray, np.ndarray]:
        examples = np.argsort(self._slots)
        return examples, np.searchsorted(self._slots[examples], _SLOTS * np.arange(self.num_sequences + 1))


def sizes_of(pairs: Iterable[Pair]) -> np.ndarray:
    """[examples, 2]: the tokens of inputs and of targets."""
    return np.array([(len(pair[0]), len(pair[1])) for pair in pairs])


def pack_pairs(pairs: Sequence[Pair], lengths: Mapping[str, int], fields: Fields = PAIR) -> list[list[Pair]]:
    """The examples of each sequence."""
    if not pairs:
        return []
    _require_fit(pairs, lengths)
    [packing] = pack_groups([sizes_of(pairs)], lengths, fields)
    return [[pairs[index] for index in packing.examples_of(n).tolist()] for n in range(packing.num_sequences)]


def pack_groups(groups: Sequence[np.ndarray], lengths: Mapping[str, int], fields: Fields = PAIR) -> list[Packing]:
    """Packs each group of [examples, 2] sizes by itself. Every example must fit an empty sequence.

    A sequence takes examples in order until the next does not fit, and is then topped up with the longest waiting ones
    that do. Packing by decreasing length would leave the short inputs to the last sequences, whose targets fill first.
    """
    if fields.are_candidates:  # Each token of the targets is a segment.
        lengths = {**lengths, "targets": min(lengths["targets"], MAX_SEGMENTS)}
    packer = _Packer(groups, lengths, most_examples=MAX_SEGMENTS // len(fields.targets))
    while len(unfinished := packer.start_sequence()):
        packer.fill_in_order(unfinished)
        packer.top_up(unfinished)
    return [Packing(slots[: len(sizes)]) for slots, sizes in zip(packer.slots, groups, strict=True)]


class _Packer:
    """Fills one sequence of every group at a time, so that each NumPy call serves all the groups.

    Arrays are [groups] or [groups, examples], and those of sizes have inputs and targets on a first axis of 2.
    """

    def __init__(self, groups: Sequence[np.ndarray], lengths: Mapping[str, int], most_examples: int) -> None:
        self._most_examples = most_examples
        self._limits = np.array([[lengths[feature]] for feature in FEATURES], np.int32)
        self._too_long = int(self._limits.max()) + 1
        self._counts = np.array([len(sizes) for sizes in groups])
        usual_segments = self._limits[0, 0] // max(groups[0][:, 0].mean(), 1)
        self._ahead = np.arange(min(int(2 * usual_segments) + 4, _SLOTS))  # Examples that are tried in one go.
        # Examples that are too long pad each group, and end its filling.
        shape = (len(groups), self._counts.max() + len(self._ahead))
        self._sizes = np.full((2, *shape), self._too_long, np.min_scalar_type(self._too_long))
        for group, sizes in enumerate(groups):
            self._sizes[:, group, : len(sizes)] = sizes.T
        self.slots = np.full(shape, -1, np.int32)
        self._oldest = np.zeros(len(groups), np.int64)  # All examples before it are placed.
        self._shortest = self._sizes.min(axis=2)

        # The examples again, from the longest inputs to the shortest. Here one that is placed becomes too long.
        self._by_length = np.argsort(self._too_long - self._sizes[0], axis=1, kind="stable")
        self._sorted_sizes = np.take_along_axis(self._sizes, self._by_length[None], axis=2)
        self._rank = np.empty(shape, np.int32)
        np.put_along_axis(self._rank, self._by_length, np.arange(shape[1], dtype=np.int32)[None], axis=1)

        self._sequence = -1
        self._room = np.zeros((2, len(groups)), np.int32)
        self._segments = np.zeros(len(groups), np.int32)

    def start_sequence(self) -> np.ndarray:
        """Begins an empty sequence, and returns the groups that have examples left for it."""
        self._sequence += 1
        self._room[:] = self._limits
        self._segments[:] = 0
        return np.flatnonzero(self._oldest < self._counts)

    def fill_in_order(self, groups: np.ndarray) -> None:
        while len(groups):
            flat = (groups * self.slots.shape[1] + self._oldest[groups])[:, None] + self._ahead
            is_waiting = self.slots.take(flat) < 0
            tokens = np.cumsum(self._sizes.reshape(2, -1).take(flat, axis=1) * is_waiting, axis=2, dtype=np.int32)
            segments = np.cumsum(is_waiting, axis=1, dtype=np.int32) + self._segments[groups, None]
            fits = (tokens <= self._room[:, groups, None]).all(axis=0) & (segments <= self._most_examples)
            taken = fits & is_waiting
            self._place(flat[taken], segments[taken] - 1)

            passed = fits.sum(axis=1)
            moved = np.flatnonzero(passed)
            self._room[:, groups[moved]] -= tokens[:, moved, passed[moved] - 1]
            self._segments[groups[moved]] = segments[moved, passed[moved] - 1]
            self._oldest[groups] += passed
            groups = groups[fits[:, -1]]

    def top_up(self, groups: np.ndarray) -> None:
        while True:
            has_room = (self._room[:, groups] >= self._shortest[:, groups]).all(axis=0)
            groups = groups[has_room & (self._segments[groups] < self._most_examples)]
            if not len(groups):
                return
            room = self._room[:, groups, None].astype(self._sizes.dtype)
            inputs_fit = self._sorted_sizes[0, groups] <= room[0]
            both_fit = inputs_fit & (self._sorted_sizes[1, groups] <= room[1])
            best = both_fit.argmax(axis=1)
            is_found = both_fit[np.arange(len(groups)), best]
            # Only the longest few whose inputs fit are candidates.
            for far in np.flatnonzero(best - inputs_fit.argmax(axis=1) >= _TOP_UP_TRIES).tolist():
                is_found[far] = np.count_nonzero(inputs_fit[far, : best[far]]) < _TOP_UP_TRIES
            groups = groups[is_found]
            examples = self._by_length[groups, best[is_found]]
            self._place(groups * self.slots.shape[1] + examples, self._segments[groups])
            self._room[:, groups] -= self._sizes[:, groups, examples]
            self._segments[groups] += 1

    def _place(self, flat: np.ndarray, places: np.ndarray) -> None:
        """Puts examples, given by their index into the flattened arrays, at these places of the current sequence."""
        self.slots.put(flat, self._sequence * _SLOTS + places)
        group_starts = flat - flat % self.slots.shape[1]
        self._sorted_sizes[0].put(group_starts + self._rank.take(flat), self._too_long)


def build_batch(
    contents: Sequence[Sequence[Pair]],
    lengths: Mapping[str, int],
    packed: bool,
    batch_size: int | None = None,
    ids: SpecialIds = T5_IDS,
    fields: Fields = PAIR,
) -> Batch:
    """Turns each sequence's examples into features [batch_size, length]. Empty sequences fill the batch.

    Unless `fields` are a plain pair's, the examples are `Compound`. Scalars are float32, and all else is int32.
    """
    batch_size = len(contents) if batch_size is None else batch_size
    if len(contents) > batch_size:
        raise UserError(f"These examples need {len(contents)} sequences, but the batch has {batch_size}. Enlarge it.")
    examples: list[Any] = [example for sequence in contents for example in sequence]
    _require_fit(examples, lengths)
    sequences = np.repeat(np.arange(len(contents)), [len(sequence) for sequence in contents])
    segments: list[Any] = [None, None]
    if fields.has_several_targets:
        segments = [[e.input_lengths for e in examples], [e.target_lengths for e in examples]]
    inputs, targets = (
        _Side([example[side] for example in examples], segments[side], sequences, (batch_size, lengths[name]))
        for side, name in enumerate(FEATURES)
    )
    target_tokens = targets.tokens(ids.pad)
    shifted = np.full_like(target_tokens, ids.start)
    shifted[:, 1:] = target_tokens[:, :-1]
    batch = {
        "encoder_input_tokens": inputs.tokens(ids.pad),
        "decoder_input_tokens": shifted,
        "decoder_target_tokens": target_tokens,
        "decoder_loss_weights": (target_tokens != ids.pad).astype(np.int32),
    }
    if packed or fields.has_several_targets:
        for name, side in (("encoder", inputs), ("decoder", targets)):
            batch[f"{name}_segment_ids"] = side.spread(side.segment_ids)
            batch[f"{name}_positions"] = side.positions()
        shifted[batch["decoder_positions"] == 0] = ids.start  # No segment starts from the last token of the one before.
    if fields.has_several_targets:
        batch["decoder_memory_segment_ids"] = targets.spread(_attended_segments(inputs, targets))
        batch["decoder_example_ids"] = targets.spread(_places(sequences)[targets.owners] + 1)
        batch["decoder_field_ids"] = targets.spread(_joined([example.target_fields for example in examples]) + 1)
    for place, name in enumerate(fields.scalars):
        values = np.array([_scalar(example, place) for example in examples])
        batch[scalar_feature(name)] = targets.spread(values[targets.owners], np.float32)
    return batch


def _scalar(example: Pair, place: int) -> float:
    """Only a weight can be missing, in a mixture of which some tasks have none."""
    return example.scalars[place] if isinstance(example, Compound) and place < len(example.scalars) else 1.0


class _Side:
    """The inputs or the targets of a batch.

    Args:
      ids: Of each example.
      segments: The lengths of each example's segments. None where each is one segment.
      sequences: That of each example.

    Attributes:
      owners: The example of each segment.
    """

    def __init__(
        self, ids: Sequence[Ids], segments: Sequence[Ids] | None, sequences: np.ndarray, shape: tuple[int, int]
    ) -> None:
        self._ids = ids
        if segments is None:
            self._sizes = np.fromiter(map(len, ids), np.int32)
            self.owners = np.arange(len(ids))
        else:
            self._sizes = _joined(segments)
            self.owners = np.repeat(np.arange(len(ids)), [len(lengths) for lengths in segments])
        self.segment_ids = _places(sequences[self.owners]) + 1
        used = np.bincount(sequences[self.owners], self._sizes, shape[0]).astype(np.int32)
        self._filled = np.arange(shape[1], dtype=np.int32) < used[:, None]

    def tokens(self, pad_id: int) -> np.ndarray:
        return self._feature(_joined(self._ids), pad_id)

    def positions(self) -> np.ndarray:
        starts = np.cumsum(self._sizes) - self._sizes
        return self._feature(np.arange(self._sizes.sum()) - np.repeat(starts, self._sizes))

    def spread(self, values: np.ndarray, dtype: type = np.int32) -> np.ndarray:
        """Each segment's value at all of its tokens."""
        return self._feature(np.repeat(values, self._sizes), dtype=dtype)

    def _feature(self, values: np.ndarray, padding: int = 0, dtype: type = np.int32) -> np.ndarray:
        feature: np.ndarray = np.full(self._filled.shape, padding, dtype)
        feature[self._filled] = values
        return feature


def _attended_segments(inputs: _Side, targets: _Side) -> np.ndarray:
    """For each segment of targets, the id of its example's only segment of inputs, or else of the one at its place."""
    first = np.searchsorted(inputs.owners, targets.owners)
    last = np.searchsorted(inputs.owners, targets.owners, "right") - 1
    return inputs.segment_ids[np.minimum(first + _places(targets.owners), last)]


def _places(groups: np.ndarray) -> np.ndarray:
    """Each entry's place among those of its group, from 0. `groups` is sorted."""
    return np.arange(len(groups)) - np.searchsorted(groups, groups)


def _joined(arrays: Sequence[Ids]) -> np.ndarray:
    return np.concatenate(arrays) if arrays else np.zeros(0, np.int32)


def _require_fit(pairs: Sequence[Pair], lengths: Mapping[str, int]) -> None:
    for side, feature in enumerate(FEATURES):
        longest = max((len(pair[side]) for pair in pairs), default=0)
        if longest > lengths[feature]:
            raise UserError(
                f"An example has {longest} tokens of {feature}, but a sequence holds {lengths[feature]}. "
                "Cut the example or lengthen the sequences."
            )
