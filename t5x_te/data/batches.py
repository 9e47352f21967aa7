"""The training input: this process's part of each batch, prefetched, and the position that it has reached."""

import collections
import contextlib
import dataclasses
import itertools
import logging
import math
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, Self

from t5x_te.data.fields import PAIR, Fields
from t5x_te.data.groups import Grouper, Key
from t5x_te.data.index import Index
from t5x_te.data.packing import FEATURES, Batch, build_batch
from t5x_te.data.position import FORMAT, Place, Position, resume
from t5x_te.data.sampler import IndexSampler, Order, Sampler
from t5x_te.data.split import ExampleEncoder, Split, map_ahead

_log = logging.getLogger(__name__)

_COUNTED_EXAMPLES = 2_000_000  # Packed to find where a number of epochs ends. Any more are taken to pack alike.
_LOADED_AT_ONCE = 128  # Sequences, as NumPy is slow on a few.


class TaskData(NamedTuple):
    """One task of a run. `weight` is its fraction of the examples; `open_index` is None if it is streamed."""

    split: Split
    encoder: ExampleEncoder
    weight: float
    open_index: Callable[[], Index] | None


@dataclasses.dataclass(frozen=True)
class BatchSettings:
    """All that decides the batches.

    Attributes:
      batch_size: Sequences over all processes.
      shard: (rank, count): this process takes the rank-th of count equal parts of each batch.
    """

    tasks: Sequence[TaskData]
    lengths: Mapping[str, int]
    batch_size: int
    pack: bool
    order: Order
    shard: tuple[int, int]
    prefetch: int
    fields: Fields = PAIR

    @property
    def has_stream(self) -> bool:
        return any(task.open_index is None for task in self.tasks)

    def open_samplers(self) -> list[Sampler]:
        samplers: list[Sampler] = []
        shard = self.shard if self.has_stream else (0, 1)
        for task in self.tasks:
            if task.open_index:
                samplers.append(IndexSampler(task.open_index(), task.encoder, self.order, shard))
            else:
                from t5x_te.data.stream import StreamSampler  # Grain takes seconds to load.

                samplers.append(StreamSampler(task.split, task.encoder, self.order, shard))
        return samplers

    def grouper(self, samplers: Sequence[Sampler]) -> Grouper:
        weights = [task.weight for task in self.tasks]
        return Grouper(
            samplers, weights, self.lengths, self.pack, self.order, self.shard[0], self.batch_size, self.fields
        )

    def to_json(self) -> dict[str, Any]:
        """The settings that a saved position depends on."""
        return {
            "shard": list(self.shard),
            "order": [self.order.seed, self.order.shuffle],
            "layout": {
                "tasks": [[task.split.task, task.weight] for task in self.tasks],
                "lengths": [self.lengths[feature] for feature in FEATURES],
                "pack": self.pack,
                "window_size": self.order.window_size if self.has_stream else None,
            },
        }


def sequences_in_epochs(settings: BatchSettings, epochs: float, positions: Sequence[Position] | None = None) -> int:
    """How many sequences, from `positions` on, complete `epochs` epochs of every task. All must have an index."""
    samplers = settings.open_samplers()
    grouper = settings.grouper(samplers)
    start, _ = resume(positions, settings.to_json(), [task.split for task in settings.tasks], samplers, grouper)
    goals = []  # The examples that each task has yet to give, from the start of the group.
    for sampler, state in zip(samplers, start.states, strict=True):
        sampler.load_state_dict(state)
        goals.append(math.ceil(round((epochs - sampler.epochs(state)) * state["count"], 4)))
    if max(goals) <= 0:
        return 0
    if len(samplers) == 1 and not grouper.packs:
        return max(goals[0] - start.sequence, 0)
    sequences = 0
    done = 0.0
    for group in grouper.groups(start.group):
        taken = [state["taken"] - first["taken"] for state, first in zip(group.end, start.states, strict=True)]
        done_before = done
        done = min(count / goal for count, goal in zip(taken, goals, strict=True) if goal > 0)
        if done >= 1:
            sequences += math.ceil(group.num_sequences * ((1 - done_before) / (done - done_before)))
            return max(sequences - start.sequence, 0)
        sequences += group.num_sequences
        if sum(taken) >= _COUNTED_EXAMPLES:
            break
    examples = max(goal / task.weight for goal, task in zip(goals, settings.tasks, strict=True))
    return math.ceil(sequences * examples / sum(taken)) - start.sequence


class _Step(NamedTuple):
    """Where the data stands after a batch. `epochs` are those of the task that has had the fewest."""

    place: Place
    epochs: float


class Batches:
    """Endless batches, from the beginning or from where `seek` says."""

    def __init__(self, settings: BatchSettings) -> None:
        self._settings = settings
        self._samplers: list[Sampler] = []
        self._open = contextlib.ExitStack()
        self._prefetched: Iterator[tuple[Batch, _Step]] = iter(())
        self._count = 0  # Of batches since `seek`.
        self._recent = collections.deque[_Step](maxlen=2)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Batch:
        if not self._recent:
            self.seek(None)
        batch, step = next(self._prefetched)
        self._recent.append(step)
        self._count += 1
        return batch

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._open.close()

    def epochs(self, batches: int | None = None) -> float:
        """The epochs done after the last batch or, as training runs a step ahead, after `batches` since `seek`."""
        return self._recent[0 if batches == self._count - 1 else -1].epochs

    def position(self) -> dict[str, Any]:
        """JSON for the place after the last batch handed out, however far prefetching has run ahead."""
        if not self._recent:
            self.seek(None)
        digests = [sampler.digest for sampler in self._samplers]
        return {"format": FORMAT, **self._settings.to_json(), "digests": digests, **self._recent[-1].place._asdict()}

    def seek(self, positions: Sequence[Position] | None) -> None:
        """Goes on exactly where that is possible, and else as nearly as it can. Every process of a job calls it.

        Args:
          positions: One from each data shard of the job that saved; None for the beginning.
        """
        self.close()
        settings = self._settings
        self._samplers = settings.open_samplers()
        grouper = settings.grouper(self._samplers)
        splits = [task.split for task in settings.tasks]
        place, changes = resume(positions, settings.to_json(), splits, self._samplers, grouper)
        for change in changes:
            _log.info("%s", change)
        for sampler, state in zip(self._samplers, place.states, strict=True):
            sampler.load_state_dict(state)
            self._open.callback(sampler.close)
        batches = self._open.enter_context(contextlib.closing(self._batches(grouper, place)))
        pool = ThreadPoolExecutor(1, "prefetch")
        self._open.callback(pool.shutdown, cancel_futures=True)
        self._prefetched = map_ahead(pool, next, itertools.repeat(batches), settings.prefetch)
        self._count = 0
        self._recent.append(_Step(place, 0.0))

    def _batches(self, grouper: Grouper, start: Place) -> Generator[tuple[Batch, _Step], None, None]:
        size = self._settings.batch_size // self._settings.shard[1]
        steps = self._own_sequences(grouper, start)
        while True:
            coming = list(itertools.islice(steps, math.ceil(_LOADED_AT_ONCE / size)))
            features = self._load([sequence for sequences, _ in coming for sequence in sequences])
            for index, (_, step) in enumerate(coming):
                yield {name: values[index * size : (index + 1) * size] for name, values in features.items()}, step

    def _own_sequences(self, grouper: Grouper, start: Place) -> Iterator[tuple[list[list[Key]], _Step]]:
        """This process's sequences of each batch, and where the data stands after it."""
        settings = self._settings
        rank, processes = settings.shard if grouper.is_global else (0, 1)
        size = settings.batch_size // settings.shard[1]
        groups = grouper.groups(start.group)
        group = next(groups)
        offset = start.sequence  # In `group`, of the batch's end.
        while True:
            first = offset + rank * size
            offset += processes * size
            sequences = []
            while True:
                if first < group.num_sequences and first + size > 0:
                    sequences += group.sequences(max(first, 0), first + size)
                if offset < group.num_sequences:
                    break
                first -= group.num_sequences
                offset -= group.num_sequences
                group = next(groups)
            fraction = offset / group.num_sequences
            epochs = min(
                (1 - fraction) * sampler.epochs(before) + fraction * sampler.epochs(after)
                for sampler, before, after in zip(self._samplers, group.start, group.end, strict=True)
            )
            yield sequences, _Step(Place(group.start, group.number, offset), epochs)

    def _load(self, sequences: list[list[Key]]) -> Batch:
        settings = self._settings
        keys = collections.defaultdict(list)
        for task, key in itertools.chain.from_iterable(sequences):
            keys[task].append(key)
        loaded = {task: iter(self._samplers[task].load(own)) for task, own in keys.items()}
        pairs = [[next(loaded[task]) for task, _ in sequence] for sequence in sequences]
        ids = settings.tasks[0].encoder.vocabulary.special_ids
        return build_batch(pairs, settings.lengths, settings.pack, ids=ids, fields=settings.fields)
