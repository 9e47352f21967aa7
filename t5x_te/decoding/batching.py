"""Sorts examples by length into batches of a few shapes, weighing the cost of padding against that of compiling.

A batch is made of sequences. Each holds one example, or several if they are packed.
"""

import bisect
import dataclasses
import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

_SHORTEST = 16
_PACKED_COUNTS = (2, 4, 8)  # how many examples a packed sequence may hold
MOST_PACKED = max(_PACKED_COUNTS)


class BatchShape(NamedTuple):
    sequences: int
    length: int
    per_sequence: int = 1  # how many examples are packed in one

    @property
    def capacity(self) -> int:
        """The most examples that a batch of this shape holds."""
        return self.sequences * self.per_sequence


class Batch(NamedTuple):
    """A shape and the indices of its examples, sequence by sequence. Any slots after them are empty."""

    shape: BatchShape
    examples: np.ndarray


@dataclasses.dataclass(frozen=True)
class Batcher:
    """A planner of batches.

    Attributes:
      batch_size: Examples per batch, rounded up to `sequence_multiple`.
      sequence_multiple: What the mesh and FP8 need a batch's number of sequences to be a multiple of.
      compile_cost: The cost of one more shape, as the input tokens that could be computed while it compiles.
      attention_parity: The sequence length at which attention costs as much as all the rest.
    """

    batch_size: int
    sequence_multiple: int = 1
    compile_cost: float = 0
    attention_parity: float = math.inf

    def in_order(self, count: int, length: int) -> list[Batch]:
        """Batches of `count` examples in their given order, all padded to one length."""
        shape = BatchShape(self._max_sequences(1), length)
        return [
            Batch(shape, np.arange(at, min(at + shape.sequences, count))) for at in range(0, count, shape.sequences)
        ]

    def by_length(
        self, lengths: Sequence[int], compiled: Collection[BatchShape] = (), pack: bool = False
    ) -> list[Batch]:
        """The cheapest batches for examples of these lengths, given the shapes that are already compiled.

        The longest come first, so a batch too large for memory fails at once, and the one partly filled batch is cheap.
        With `pack`, a sequence may hold several examples. Long and short ones together make sequences of nearly one
        length, which need neither padding nor many shapes.
        """

        def cost(batches: list[Batch]) -> float:
            new_shapes = {shape for shape, _ in batches}.difference(compiled)
            work = sum(self._work(shape.sequences, shape.length) for shape, _ in batches)
            return work + len(new_shapes) * self.compile_cost

        counts = [1]
        if pack:
            multiples = self._max_sequences(1) // self.sequence_multiple
            counts += [count for count in _PACKED_COUNTS if count <= len(lengths) and multiples % count == 0]
        return min((self._sorted_batches(lengths, per_sequence, compiled) for per_sequence in counts), key=cost)

    def _work(self, sequences: int, length: int) -> float:
        return sequences * length * (1 + length / self.attention_parity)

    def _max_sequences(self, per_sequence: int) -> int:
        return round_up(self.batch_size, self.sequence_multiple) // per_sequence

    def _sorted_batches(
        self, lengths: Sequence[int], per_sequence: int, compiled: Collection[BatchShape]
    ) -> list[Batch]:
        sequences = _pack_evenly(lengths, per_sequence)
        totals = [sum(lengths[example] for example in sequence) for sequence in sequences]
        order = np.argsort(np.negative(totals), kind="stable")
        shapes = self._cheapest_shapes(
            np.sort(totals), per_sequence, [s for s in compiled if s.per_sequence == per_sequence]
        )
        batches = []
        while len(order):
            shape = next(shape for shape in shapes if shape.length >= totals[order[0]])
            batches.append(Batch(shape, np.concatenate([sequences[index] for index in order[: shape.sequences]])))
            order = order[shape.sequences :]
        return batches

    def _cheapest_shapes(
        self, ascending: np.ndarray, per_sequence: int, compiled: Collection[BatchShape]
    ) -> list[BatchShape]:
        """The cheapest shapes for sequences of these lengths, shortest first, by dynamic programming."""
        # `plans[n]` is the cost and the shapes of the best plan for the n shortest sequences.
        plans: dict[int, tuple[float, list[BatchShape]]] = {0: (0, [])}
        # Packed sequences differ little, so all of them pay for a step up in length, and finer steps are worthwhile.
        steps = 4 if per_sequence == 1 else 16
        limits = {padded_length(int(length), steps) for length in np.unique(ascending)}
        for length in sorted(limits | {s.length for s in compiled}):
            covered = int(np.searchsorted(ascending, length, side="right"))
            options = [plans[covered]] if covered in plans else []
            for before, (cost, shapes) in plans.items():
                if before < covered:
                    extra, shape = self._cheapest_shape(covered - before, length, per_sequence, compiled)
                    options.append((cost + extra, [*shapes, shape]))
            plans[covered] = min(options)
        return plans[len(ascending)][1]

    def _cheapest_shape(
        self, count: int, length: int, per_sequence: int, compiled: Collection[BatchShape]
    ) -> tuple[float, BatchShape]:
        """The cost and the shape of the best way to batch `count` sequences at one length."""

        def cost(shape: BatchShape) -> float:
            work = self._work(max(count, shape.sequences), length)
            return work if shape in compiled else work + self.compile_cost

        most = self._max_sequences(per_sequence)
        sequences = round_up(min(most, power_of_two(count)), self.sequence_multiple)
        # A smaller compiled shape is not considered: a step takes nearly as long for one sequence as for many.
        larger = [shape for shape in compiled if shape.length == length and sequences < shape.sequences <= most]
        return min((cost(shape), shape) for shape in [BatchShape(sequences, length, per_sequence), *larger])


def _pack_evenly(lengths: Sequence[int], per_sequence: int) -> list[list[int]]:
    """Groups of `per_sequence` examples whose total lengths are nearly equal. The shortest left over form one more."""
    order: list[int] = np.argsort(lengths, kind="stable").tolist()
    leftover = order[: len(order) % per_sequence]
    order = order[len(leftover) :]
    tokens_left = sum(lengths[example] for example in order)
    sequences = []
    while order:
        # Start with the longest example, then add those nearest below an even split of the remaining room.
        room = tokens_left * per_sequence / len(order)
        sequence = [order.pop()]
        for free_slots in range(per_sequence - 1, 0, -1):
            room -= lengths[sequence[-1]]
            fitting = bisect.bisect_right(order, room / free_slots, key=lengths.__getitem__)
            sequence.append(order.pop(max(fitting - 1, 0)))
        tokens_left -= sum(lengths[example] for example in sequence)
        sequences.append(sequence)
    if leftover:
        sequences.append(leftover)
    return sequences


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def power_of_two(value: int) -> int:
    """The smallest power of two that is at least `value`."""
    return 1 << (value - 1).bit_length()


def padded_length(length: int, steps: int = 4) -> int:
    """The next of 16, 32, ..., 128, 160, 192, 224, 256, 320, ...: at most `steps` lengths to each doubling."""
    return round_up(length, max(_SHORTEST, power_of_two(length) // (2 * steps)))


def padded_tokens(token_ids: Sequence[np.ndarray], examples: np.ndarray, shape: BatchShape) -> np.ndarray:
    """A batch's tokens [sequences, length], with each sequence's examples packed from the left."""
    padded = np.zeros((shape.sequences, shape.length), np.int32)
    for index, start in enumerate(range(0, len(examples), shape.per_sequence)):
        tokens = np.concatenate([token_ids[example] for example in examples[start : start + shape.per_sequence]])
        padded[index, : len(tokens)] = tokens
    return padded


def example_lengths(token_ids: Sequence[np.ndarray], examples: np.ndarray, shape: BatchShape) -> np.ndarray:
    """The lengths [sequences, per_sequence] of a batch's examples, with 0 for an empty slot."""
    lengths = np.zeros((shape.sequences, shape.per_sequence), np.int32)
    lengths.flat[: len(examples)] = [len(token_ids[example]) for example in examples]
    return lengths
