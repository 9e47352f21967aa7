"""A split of a task, with its lengths and batch size: all that a run asks of its data."""

import collections
import dataclasses
import functools
import itertools
import logging
import math
import os
from collections.abc import Iterator, Sequence

import numpy as np

from t5x_te.data import files
from t5x_te.data.batches import Batches, BatchSettings, sequences_in_epochs
from t5x_te.data.fields import Fields
from t5x_te.data.names import listed
from t5x_te.data.packing import Batch, build_batch
from t5x_te.data.position import Position, has_other_data
from t5x_te.data.prepared import PreparedFolder
from t5x_te.data.records import RecordSource
from t5x_te.data.sampler import Order
from t5x_te.data.split import Split
from t5x_te.data.vocabulary import Vocabulary
from t5x_te.errors import UserError
from t5x_te.tasks.encoder import encoded_sizes
from t5x_te.tasks.mixture import Mixture, map_tasks, shares_of
from t5x_te.tasks.reading import TaskReader
from t5x_te.tasks.settings import DataSettings
from t5x_te.tasks.task import Example, FileTask, Task
from t5x_te.tasks.text_to_text import TextToText
from t5x_te.tasks.tokens import TaskTokens, Use

_log = logging.getLogger(__name__)


class Dataset(DataSettings):
    """Goes over the tasks of a mixture. Each task's records are its `TaskReader`'s, and its ids its `TaskTokens`'."""

    @property
    def fields(self) -> Fields:
        """Those of the batches. Tasks differ only in whether they have weights."""
        return max((task.fields for task, _ in shares_of(self.task)), key=lambda fields: len(fields.scalars))

    def for_loss(self, fields: Fields) -> "Dataset":
        """The data with every task reading what a loss needs."""
        task = map_tasks(lambda task: task.for_loss(fields), self.task)
        return self if task is self.task else dataclasses.replace(self, task=task)

    @property
    def ignores_instructions(self) -> bool:
        tasks = (subtask._reader.task for subtask in self.subtasks())
        return any(isinstance(task, TextToText) and task.ignore_instruction for task in tasks)

    def subtasks(self) -> list["Dataset"]:
        """One for each task of a mixture. There "validation" means each task's own, MNLI's being the matched one."""
        return self._subtasks if isinstance(self.task, Mixture) else [self]

    def own_vocabulary(self) -> Vocabulary | None:
        """The vocabulary that the task requires, as a seqio task does."""
        return next(filter(None, (task.own_vocabulary() for task, _ in shares_of(self.task))), None)

    def split_of(self, task: Task) -> str:
        """The split, but the task's usual one for evaluation where "validation" is asked of data that has none."""
        if self.split != "validation" or task.default_eval_split == self.split:
            return self.split
        try:
            _ = dataclasses.replace(self, task=task).found
        except UserError:
            return task.default_eval_split
        return self.split

    def shares_rows_with(self, other: "Dataset") -> bool:
        """True where, say, DATA_PATH is one file and so serves as every split."""
        if self.validation_fraction == other.validation_fraction and self.held_out != other.held_out:
            return False
        own_spans = collections.defaultdict(list)
        for source in self._sources():
            own_spans[os.path.realpath(source.name)].append(source.span)
        return any(
            span.start < source.span.stop and source.span.start < span.stop
            for source in other._sources()
            if source.num_bytes is not None
            for span in own_spans[os.path.realpath(source.name)]
        )

    def _sources(self) -> list[RecordSource]:
        return [source for subtask in self.subtasks() for source in subtask.found.sources]

    def fetch(self) -> None:
        """Downloads whatever of the split is not on this machine."""
        for source in self._sources():
            source.fetch()

    def check(self, vocabulary: Vocabulary, use: Use = "prediction") -> None:
        """Stops at bad records near the start, and where too much of the text would be lost.

        Large data is judged by a sample from all over it. For training, `tokenise` judges every example instead.
        """
        for subtask in self.subtasks():
            subtask.tokens(vocabulary).encoder.check()
            subtask.tokens(vocabulary).check(use)

    def tokenise(self, vocabulary: Vocabulary) -> None:
        """Makes sure that the files are there as tokens, and fit to train on. Every process of a job calls it."""
        for subtask in self._indexed_subtasks():
            subtask.tokens(vocabulary).check_whole()

    def require_held_out(self, other: "Dataset", vocabulary: Vocabulary) -> None:
        """Stops if too many examples of `other` are among these training examples. Every process of a job calls it."""
        if self.resumed or self.allow_eval_overlap:
            return
        indices = [subtask.tokens(vocabulary).index for subtask in self._indexed_subtasks()]
        for held_out in other.subtasks():
            if isinstance(held_out.task, FileTask):
                held_out.tokens(vocabulary).require_absent_from(indices)

    def digests(self, vocabulary: Vocabulary) -> dict[str, str]:
        """A digest of each task's training examples, as a saved position has it. Every process of a job calls it."""
        digests = {}
        for task in self._batch_settings(vocabulary, 0, (0, 1)).tasks:
            digests[task.split.task] = task.open_index().digest if task.open_index else task.split.stream_digest
        return digests

    def has_changed_since(self, positions: Sequence[Position], vocabulary: Vocabulary, seed: int) -> bool:
        """Whether a saved place was in other data. Every process of a job calls it."""
        settings = self._batch_settings(vocabulary, seed, (0, 1))
        return has_other_data(positions, [task.split for task in settings.tasks], settings.open_samplers())

    def example_sizes(self, vocabulary: Vocabulary, whole: bool) -> list[tuple[np.ndarray, float]]:
        """For each task, its examples' tokens as [examples, 2] before truncation, and its share of a mixture.

        Args:
          whole: Tokenise all of the files, for which every process of a job must call it. Else judge by their start.
        """
        sizes = []
        for subtask, (_, share) in zip(self.subtasks(), self._shares, strict=True):
            if whole and isinstance(subtask.task, FileTask) and not subtask.fills_sequences:
                index = subtask.tokens(vocabulary).index
                sizes.append((index.sizes(np.arange(index.count)), share))
            else:
                sizes.append((encoded_sizes(subtask.tokens(vocabulary).survey(thorough=True).encoded), share))
        return sizes

    def estimated_epochs(self, vocabulary: Vocabulary, steps: int, thorough: bool = False) -> list[float | None]:
        """About how many epochs of each of `subtasks` lie in `steps` steps, judged by its start."""
        surveys = [subtask.tokens(vocabulary).survey(thorough) for subtask in self.subtasks()]
        weighted = [(survey, weight) for survey, (_, weight) in zip(surveys, self._shares, strict=True)]
        sequences_per_example = sum(weight * s.count_sequences(self.pack) / len(s.encoded) for s, weight in weighted)
        examples = steps * self.batch_size / (sequences_per_example or 1)
        return [examples * weight / survey.total if survey.total else None for survey, weight in weighted]

    def describe(self, vocabulary: Vocabulary, steps: int | None = None) -> str:
        """The report of --dry_run, for a run of `steps` steps. It stops where such a run would, as far as it reads."""
        subtasks = self.subtasks()
        epochs = self.estimated_epochs(vocabulary, steps, thorough=True) if steps else [0.0] * len(subtasks)
        lines = []
        for data, count in zip(subtasks, epochs, strict=True):
            if steps:
                data.tokens(vocabulary).check("training", thorough=True)
            where = data.prepared.folder if data.prepared else listed([s.name for s in data.found.sources], 1)
            lines.append(f"{data.task.name} ({data.label}): {where}")
            lines += [f"  {line}" for line in data.tokens(vocabulary).survey(thorough=True).describe(self.pack, count)]
        return "\n".join(lines)

    def train_batches(self, vocabulary: Vocabulary, seed: int, shard: tuple[int, int] = (0, 1)) -> Batches:
        """Endless batches.

        Args:
          seed: The run's, which the data's own overrides.
          shard: (rank, count): this process gives the rank-th of count equal parts of each batch.
        """
        return Batches(self._batch_settings(vocabulary, seed, shard))

    def sequences_in_epochs(
        self,
        vocabulary: Vocabulary,
        seed: int,
        epochs: float,
        estimate: bool = False,
        positions: Sequence[Position] | None = None,
    ) -> int:
        """The sequences of `train_batches` that complete `epochs` epochs of every task.

        Args:
          estimate: Judge by the start of the data, which needs nothing tokenised. It counts from the beginning.
          positions: Count from this saved place. An epoch in which the data has changed is done again, whole.
        """
        settings = self._batch_settings(vocabulary, seed, (0, 1))
        if streamed := [task.split.name for task in settings.tasks if not task.open_index]:
            raise UserError(
                f"EPOCHS needs the exact size of the data, but {streamed[0]} is a seqio task, which is streamed. "
                "Set TRAIN_STEPS, for which --dry_run gives the epochs."
            )
        if estimate:
            per_step = self.estimated_epochs(vocabulary, 1, thorough=True)
            if None not in per_step:
                return math.ceil(round(epochs * self.batch_size / min(filter(None, per_step)), 6))
        return sequences_in_epochs(settings, epochs, positions)

    def held_out_batches(
        self, vocabulary: Vocabulary, limit: int | None = None, shard: tuple[int, int] = (0, 1)
    ) -> Iterator[Batch]:
        """One epoch in file order, or a seeded sample if that is more than `limit` batches. The same each time.

        Every process lays out the whole batch and keeps its own part, so the batches do not depend on their number.
        Empty sequences fill the last batch.
        """
        lengths = self.sequence_lengths()
        size = self._shard_size(shard)
        parts = [subtask.tokens(vocabulary).for_evaluation() for subtask in self.subtasks()]
        most = None if limit is None else math.ceil(limit * self.batch_size / len(parts))
        in_turn = itertools.zip_longest(*(part.sequences(bool(self.pack), most) for part in parts))
        sequences = filter(None, itertools.chain.from_iterable(in_turn))
        batches = iter(lambda: list(itertools.islice(sequences, self.batch_size)), [])
        for batch in itertools.islice(batches, limit):
            own = batch[shard[0] * size : (shard[0] + 1) * size]
            yield build_batch(own, lengths, bool(self.pack), size, vocabulary.special_ids, self.fields)

    def examples(self, vocabulary: Vocabulary, limit: int | None = None) -> Iterator[Example]:
        """In file order; for a mixture, task after task. Fewer than all are a seeded sample."""
        parts = (subtask.tokens(vocabulary).for_evaluation().examples(limit) for subtask in self.subtasks())
        return itertools.islice(itertools.chain.from_iterable(parts), limit)

    # What follows, down to `_subtasks`, is for one of `subtasks`.

    @property
    def prepared(self) -> PreparedFolder | None:
        return self._reader.prepared

    @property
    def is_prepared_without_held_out(self) -> bool:
        return bool(self._reader.folder and self._reader.folder.has_only_training_records)

    @property
    def found(self) -> files.Found:
        return self._reader.found

    def records(self, training: bool = False) -> Split:
        return self._reader.records(training)

    def tokens(self, vocabulary: Vocabulary) -> TaskTokens:
        if vocabulary not in self._tokens:
            self._tokens[vocabulary] = TaskTokens(self._reader, vocabulary)
        return self._tokens[vocabulary]

    @functools.cached_property
    def _reader(self) -> TaskReader:
        return TaskReader(self)

    @functools.cached_property
    def _tokens(self) -> dict[Vocabulary, TaskTokens]:
        return {}

    @functools.cached_property
    def _subtasks(self) -> list["Dataset"]:
        assert isinstance(self.task, Mixture)
        return [
            dataclasses.replace(self, task=task, split=self.split_of(task), mixture=self.task)
            for task, _ in self._shares
        ]

    def _indexed_subtasks(self) -> list["Dataset"]:
        """Those that are trained on from token files."""
        weighted = zip(self.subtasks(), self._shares, strict=True)
        return [subtask for subtask, (task, weight) in weighted if weight and isinstance(task, FileTask)]

    @functools.cached_property
    def _shares(self) -> list[tuple[Task, float]]:
        """As in seqio, a mixture leaves out its tasks that lack the split. If all do, reading the first says so."""
        shares = shares_of(self.task)
        lacking = [task.name for task, _ in shares if not task.has_split(self.split)] if len(shares) > 1 else []
        if len(lacking) in (0, len(shares)):
            return shares
        _log.info("%s: leaving out %s, with no split %r.", self.task.name, ", ".join(lacking), self.split)
        kept = [(task, share) for task, share in shares if task.name not in lacking]
        total = sum(share for _, share in kept) or 1
        return [(task, share / total) for task, share in kept]

    def _batch_settings(self, vocabulary: Vocabulary, seed: int, shard: tuple[int, int]) -> BatchSettings:
        weighted = zip(self.subtasks(), self._shares, strict=True)
        tasks = [subtask.tokens(vocabulary).for_training(weight) for subtask, (_, weight) in weighted if weight]
        if not tasks:
            raise UserError(f"Every task of {self.task.name} with the split {self.split!r} has the rate 0. Raise one.")
        self._shard_size(shard)
        order = Order(seed if self.seed is None else self.seed, bool(self.shuffle), int(self.shuffle_buffer_mb * 2**20))
        lengths = self.sequence_lengths()
        return BatchSettings(tasks, lengths, self.batch_size, bool(self.pack), order, shard, self.prefetch, self.fields)

    def _shard_size(self, shard: tuple[int, int]) -> int:
        if self.batch_size % shard[1]:
            raise UserError(f"BATCH_SIZE {self.batch_size} does not divide among {shard[1]} processes. Use a multiple.")
        return self.batch_size // shard[1]
