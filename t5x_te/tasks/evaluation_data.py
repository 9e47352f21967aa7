"""A task's split as evaluation reads it: whole in file order, or a seeded sample that the log names."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from t5x_te.data.packing import MAX_SEGMENTS, Pair, pack_pairs
from t5x_te.data.reservoir import Sample, draw_sample
from t5x_te.data.split import Item, Scan, Split
from t5x_te.tasks.encoder import TaskEncoder
from t5x_te.tasks.task import Example

_CHARACTERS_PER_TOKEN = 8  # More than any usual text has, so that a sample of so many characters is enough.


@dataclasses.dataclass(frozen=True)
class EvaluationData:
    """A limit takes a seeded sample if it `is_sampled`, and else the first examples."""

    split: Split
    encoder: TaskEncoder
    seed: int
    is_sampled: bool

    def sequences(self, pack: bool, limit: int | None) -> Iterator[list[Pair]]:
        """The examples of each sequence, for the held-out loss."""
        if not (limit and self.is_sampled):
            return itertools.islice(self._lay_out(Scan(self.split, self.seed).chunks(), pack), limit)
        sample = self._draw(limit, pack)
        if sample.is_whole:
            whole = list(itertools.islice(self._lay_out(self._chunks(sample.in_file_order), pack), limit + 1))
            if len(whole) <= limit:
                return iter(whole)
        laid_out = list(self._lay_out(self._chunks(sample.shuffled), pack))
        sequences = laid_out[:limit]
        examples_per_item = sum(map(len, laid_out)) / len(sample.shuffled)
        described = sample.describe(sum(map(len, sequences)), examples_per_item)
        self._announce("the held-out loss is", described, "EVAL_STEPS")
        return iter(sequences)

    def examples(self, limit: int | None) -> Iterator[Example]:
        """In file order, for prediction and scoring."""
        if not (limit and self.is_sampled):
            chunks = Scan(self.split, self.seed).chunks(None if self.encoder.text_length else limit)
            return itertools.islice(self._examples(chunks), limit)
        sample = self._draw(limit, pack=False)
        examples = list(self._examples(self._chunks(sample.in_file_order)))
        if sample.is_whole and len(examples) <= limit:
            return iter(examples)
        kept = np.sort(np.random.default_rng(self.seed).permutation(len(examples))[:limit])
        described = sample.describe(len(kept), len(examples) / len(sample.shuffled))
        self._announce("the metrics are", described, "EVALUATOR_NUM_EXAMPLES")
        return (examples[number] for number in kept)

    def _draw(self, sequences: int, pack: bool) -> Sample:
        """Enough to fill so many sequences. An item's weight is the least share of one that it can be expected to."""
        if self.encoder.text_length:
            characters = _CHARACTERS_PER_TOKEN * self.encoder.text_length
            return draw_sample(self.split, self.seed, sequences, lambda item: item.size / characters)
        if pack and self.encoder.lengths:
            characters = _CHARACTERS_PER_TOKEN * sum(self.encoder.lengths.values())
            return draw_sample(
                self.split, self.seed, sequences, lambda item: min(max(item.size / characters, 1 / MAX_SEGMENTS), 1)
            )
        return draw_sample(self.split, self.seed, sequences, lambda item: 1)

    def _chunks(self, items: Sequence[Item]) -> Iterator[list[Item]]:
        """As a `Scan` cuts them, so that a limit which is not reached changes nothing."""
        chunk: list[Item] = []
        size = 0
        for item in items:
            chunk.append(item)
            size += item.size
            if size >= self.split.chunk_size:
                yield chunk
                chunk = []
                size = 0
        if chunk:
            yield chunk

    def _lay_out(self, chunks: Iterable[list[Item]], pack: bool) -> Iterator[list[Pair]]:
        assert self.encoder.lengths
        fields = self.encoder.task.fields
        rng = np.random.default_rng(self.seed)
        for chunk in chunks:
            pairs = self.encoder.pairs(chunk, rng)
            yield from pack_pairs(pairs, self.encoder.lengths, fields) if pack else ([pair] for pair in pairs)

    def _examples(self, chunks: Iterable[list[Item]]) -> Iterator[Example]:
        rng = np.random.default_rng(self.seed)
        for chunk in chunks:
            yield from self.encoder.examples(chunk, rng)

    def _announce(self, figures: str, sample: str, macro: str) -> None:
        self.split.notices.inform(
            f"{self.split.name}: {figures} of {sample}, with seed {self.seed}. {macro} sets its size."
        )
