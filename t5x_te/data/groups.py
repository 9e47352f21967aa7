"""Draws the tasks' examples a group at a time, and packs each group into sequences. Saved runs depend on the result.

Every process of a job goes through all the job's groups to find its own sequences, so a group holds only arrays of
sizes and keys, and no work is done for single examples.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from t5x_te.data.fields import Fields
from t5x_te.data.packing import FEATURES, Packing, pack_groups
from t5x_te.data.sampler import IndexSampler, Order, Sampler, State

GROUP_SEQUENCES = 128  # A group has about as many tokens as these hold. Only its last sequence can be short.
_DRAW = 128  # Examples. A group is a whole number of draws, unless it ends an epoch.
_MOST_DRAWS = 256
_MOST_GROUPS_AT_ONCE = 128
_MOST_EXAMPLES_AT_ONCE = 1 << 18

Key = tuple[int, Any]  # A task, and its sampler's key to an example.


@dataclasses.dataclass
class Group:
    """Consecutive examples of the mixture.

    Attributes:
      seed: Of the generator that drew `tasks`, and that then shuffles the packed sequences if `shuffle` is set.
      start, end: The samplers' states before and after it.
      tasks, keys, sizes: Of each example. `sizes` is None where each takes a sequence of its own.
    """

    number: int
    seed: list[int]
    shuffle: bool
    start: list[State]
    end: list[State]
    tasks: np.ndarray
    keys: np.ndarray
    sizes: np.ndarray | None
    packing: Packing | None = None

    @property
    def num_sequences(self) -> int:
        return self.packing.num_sequences if self.packing else len(self.keys)

    def sequences(self, start: int, stop: int) -> list[list[Key]]:
        """The examples of each of these sequences."""
        if not self.packing:
            return [[key] for key in self._keys_of(slice(start, stop))]
        return [self._keys_of(self.packing.examples_of(sequence)) for sequence in self._order[start:stop]]

    def _keys_of(self, examples: slice | np.ndarray) -> list[Key]:
        return list(zip(self.tasks[examples].tolist(), self.keys[examples].tolist(), strict=True))

    @functools.cached_property
    def _order(self) -> Sequence[int]:
        if not self.shuffle:
            return range(self.num_sequences)
        rng = np.random.default_rng(self.seed)
        rng.random(math.ceil(len(self.tasks) / _DRAW) * _DRAW)  # The numbers that drew the tasks.
        return rng.permutation(self.num_sequences).tolist()


class Grouper:
    """Makes the groups of a mixture.

    Where every task has an index, the groups are the whole job's, and so do not depend on the number of processes.
    Beside a stream, each process has groups of its own.

    Args:
      weights: Each task's fraction of the examples.
      batch_size: The whole job's. A lone task that is not packed has the same order in groups of any size.
    """

    def __init__(
        self,
        samplers: Sequence[Sampler],
        weights: Sequence[float],
        lengths: Mapping[str, int],
        pack: bool,
        order: Order,
        rank: int,
        batch_size: int,
        fields: Fields,
    ) -> None:
        self._fields = fields
        self._samplers = samplers
        self._weights = weights
        self._lengths = lengths
        self._order = order
        indexed = [sampler for sampler in samplers if isinstance(sampler, IndexSampler)]
        self.is_global = len(indexed) == len(samplers)
        self.packs = pack and not all(sampler.fills_sequences for sampler in samplers)
        self._rank = 0 if self.is_global else rank
        self._unpacked_size = batch_size if self.is_global and len(samplers) == 1 else _DRAW
        self._likely_draws = 1
        self._slowest: tuple[int, IndexSampler] | None = None
        if self.is_global:
            task = int(np.argmax([sampler.index.count / w for sampler, w in zip(indexed, weights, strict=True)]))
            self._slowest = (task, indexed[task])

    def groups(self, first: int) -> Iterator[Group]:
        """The groups from where the samplers stand, numbered from `first`."""
        groups = map(self._take_group, itertools.count(first))
        if not self.packs:
            yield from groups
        at_once = 1
        while True:
            taken = list(itertools.islice(groups, at_once))
            sizes = [group.sizes for group in taken if group.sizes is not None]
            packings = pack_groups(sizes, self._lengths, self._fields)
            for group, packing in zip(taken, packings, strict=True):
                group.packing = packing
                yield group
            # Packing many at once is faster, but would delay the first batch, and a stream would have to read them.
            if self.is_global:
                largest = max(len(group.keys) for group in taken)
                at_once = min(4 * at_once, _MOST_GROUPS_AT_ONCE, _MOST_EXAMPLES_AT_ONCE // largest)

    def _take_group(self, number: int) -> Group:
        seed = [self._order.seed, self._rank, number]
        start = [sampler.state_dict() for sampler in self._samplers]
        sizes = None
        if self.packs:
            tasks, sizes = self._draw_until_full(seed)
        else:
            tasks, _ = self._draw(seed, self._unpacked_size)
        keys = np.empty(len(tasks), np.int64 if self.is_global else object)
        for sampler, turns, count in self._turns(tasks):
            keys[turns] = sampler.take(count)
        end = [sampler.state_dict() for sampler in self._samplers]
        return Group(number, seed, self._order.shuffle, start, end, tasks, keys, sizes)

    def _draw_until_full(self, seed: list[int]) -> tuple[np.ndarray, np.ndarray]:
        """The tasks and sizes of the fewest draws that fill the group's inputs or its targets."""
        limits = np.array([self._lengths[feature] for feature in FEATURES], np.int32)
        draws = self._likely_draws
        while True:
            tasks, ends_epoch = self._draw(seed, draws * _DRAW)
            sizes = np.empty((len(tasks), 2), np.int32)
            for sampler, turns, count in self._turns(tasks):
                sizes[turns] = sampler.peek_sizes(count)
            np.minimum(sizes, limits, out=sizes)
            tokens = np.add.reduceat(sizes, np.arange(0, len(sizes), _DRAW)).cumsum(axis=0)
            full = np.flatnonzero((tokens >= GROUP_SEQUENCES * limits).any(axis=1))
            if len(full):
                draws = int(full[0]) + 1
            if len(full) or ends_epoch or draws == _MOST_DRAWS:
                self._likely_draws = min(draws + 1, _MOST_DRAWS)
                return tasks[: draws * _DRAW], sizes[: draws * _DRAW]
            draws = min(2 * draws, _MOST_DRAWS)

    def _draw(self, seed: list[int], count: int) -> tuple[np.ndarray, bool]:
        """The tasks of the next `count` examples, and whether they end an epoch of the slowest task.

        They stop there, so that no sequence reaches into the next epoch.
        """
        tasks = np.zeros(count, np.int64)
        if len(self._samplers) > 1:
            tasks = np.random.default_rng(seed).choice(len(self._samplers), count, p=self._weights)
        if self._slowest:
            task, sampler = self._slowest
            left = sampler.left_in_epoch()
            if left <= count and left <= len(turns := np.flatnonzero(tasks == task)):
                return tasks[: turns[left - 1] + 1], True
        return tasks, False

    def _turns(self, tasks: np.ndarray) -> Iterator[tuple[Sampler, slice | np.ndarray, int]]:
        """Each sampler that was drawn, which examples are its own, and their number."""
        if len(self._samplers) == 1:
            yield self._samplers[0], slice(None), len(tasks)
            return
        for task in np.unique(tasks).tolist():
            turns = np.flatnonzero(tasks == task)
            yield self._samplers[task], turns, len(turns)
