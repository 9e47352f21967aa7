"""Any example of a split, by its number."""

import abc
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from t5x_te.data.fields import Compound
from t5x_te.data.fingerprint import short_digest
from t5x_te.data.packing import FEATURES, Pair
from t5x_te.data.shuffle import scrambled
from t5x_te.data.split import ExampleEncoder
from t5x_te.data.token_files import Column, SourceTokens

SEGMENT_TOKENS = 1 << 24  # Saved runs depend on it.
_MAPPED_FILES = 16_384  # Linux allows a process 65,530 maps.


class Index(abc.ABC):
    """The numbered examples of a split.

    Attributes:
      digest: Of their content.
      fills_sequences: Each example takes a sequence of its own.
    """

    count: int
    digest: str
    fills_sequences: bool

    @abc.abstractmethod
    def load(self, numbers: np.ndarray, seeds: np.ndarray) -> list[Pair]:
        """The examples, not yet truncated. Any noise in one depends on its seed alone."""

    def sizes(self, numbers: np.ndarray) -> np.ndarray:
        """[examples, 2]: the tokens of inputs and of targets, before truncation."""
        return np.full((len(numbers), 2), np.iinfo(np.int32).max)

    @abc.abstractmethod
    def examples_from(self, source: int, record: int) -> range:
        """The numbers of the examples that hold a source's records from this one on."""


class TokenIndex(Index):
    """Examples that are read from token files."""

    def __init__(self, sources: Sequence[SourceTokens]) -> None:
        self.sources = sources
        self.files = [file for source in sources for file in source.files]
        self.chunk_tokens = [tokens for source in sources for tokens in source.chunk_tokens]
        self._first_file = np.cumsum([0, *(len(source.files) for source in sources)])
        self._table = functools.lru_cache(_MAPPED_FILES)(lambda file: self.files[file].map())
        self.digest = short_digest("".join(file.digest for file in self.files))

    def _find_record(self, source: int, record: int) -> tuple[int, int] | None:
        """The token file and the entry that are the first of this record or a later one of its source."""
        for file in range(self._first_file[source], self._first_file[source + 1]):
            records = self._table(file).records
            if records[-1] >= record:
                return file, int(np.searchsorted(records, np.uint32(record)))
        return None


class PairIndex(TokenIndex):
    """Each entry of the token files is an example."""

    fills_sequences = False

    def __init__(self, sources: Sequence[SourceTokens]) -> None:
        super().__init__(sources)
        self._starts = np.cumsum([0, *(file.entries for file in self.files)])
        self.count = int(self._starts[-1])

    def load(self, numbers: np.ndarray, seeds: np.ndarray) -> list[Pair]:
        pairs: list[Pair] = [((), ())] * len(numbers)
        for which, entries, columns in self._by_file(numbers):
            made: Iterator[Pair]
            if len(columns) > len(FEATURES):
                made = map(Compound, *(_entries_of(columns[name], entries) for name in Compound._fields))
            else:
                made = zip(*(_entries_of(columns[name], entries) for name in FEATURES), strict=True)
            for place, pair in zip(which.tolist(), made, strict=True):
                pairs[place] = pair
        return pairs

    def sizes(self, numbers: np.ndarray) -> np.ndarray:
        sizes = np.empty((len(numbers), 2), np.int32)
        for which, entries, columns in self._by_file(numbers):
            for side, feature in enumerate(FEATURES):
                offsets = columns[feature].offsets
                sizes[which, side] = offsets[entries + 1] - offsets[entries]
        return sizes

    def sizes_by_file(self) -> Iterator[np.ndarray]:
        """`sizes` of all the examples, a token file at a time."""
        for file in self.files:
            columns = file.map(sequential=True).columns
            yield np.stack([np.diff(columns[feature].offsets) for feature in FEATURES], axis=1)

    def examples_from(self, source: int, record: int) -> range:
        found = self._find_record(source, record)
        if found is None:
            return range(0)
        file, entry = found
        return range(self._starts[file] + entry, self._starts[self._first_file[source + 1]])

    def _by_file(self, numbers: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray, Mapping[str, Column]]]:
        """For each token file that holds some of `numbers`: which of them, their entries, and its columns."""
        order = np.argsort(numbers)
        bounds = np.searchsorted(numbers[order], self._starts)
        for file in np.flatnonzero(np.diff(bounds)).tolist():
            which = order[bounds[file] : bounds[file + 1]]
            yield which, numbers[which] - self._starts[file], self._table(file).columns


def _entries_of(column: Column, entries: np.ndarray) -> list[np.ndarray]:
    bounds = zip(column.offsets[entries].tolist(), column.offsets[entries + 1].tolist(), strict=True)
    return [column.ids[start:stop] for start, stop in bounds]


class TextIndex(TokenIndex):
    """Running text: all the tokens in a row, in segments that are each cut into examples of `text_length` tokens."""

    fills_sequences = True

    def __init__(self, sources: Sequence[SourceTokens], encoder: ExampleEncoder) -> None:
        super().__init__(sources)
        assert encoder.text_length
        self._encoder = encoder
        self._length = encoder.text_length
        self._file_starts = np.cumsum([0, *(file.tokens for file in self.files)])
        # A folder of the first format records no chunks, and each of its files is a segment.
        self._segment_starts = segment_starts(self.chunk_tokens) if self.chunk_tokens else self._file_starts
        # A last token alone is dropped, as it cannot be both hidden and kept.
        examples = (np.diff(self._segment_starts) + self._length - 2) // self._length
        self._first_example = np.cumsum([0, *examples])
        self.count = int(self._first_example[-1])

    def load(self, numbers: np.ndarray, seeds: np.ndarray) -> list[Pair]:
        segments = np.searchsorted(self._first_example, numbers, "right") - 1
        starts = self._segment_starts[segments] + (numbers - self._first_example[segments]) * self._length
        lengths = np.minimum(self._segment_starts[segments + 1] - starts, self._length)
        pairs: list[Pair] = [((), ())] * len(numbers)
        for length in set(lengths.tolist()):
            which = np.flatnonzero(lengths == length)
            made = self._encoder.denoise(self._read(starts[which], length), _uniform(seeds[which]))
            for place, pair in zip(which.tolist(), made, strict=True):
                pairs[place] = pair
        return pairs

    def examples_from(self, source: int, record: int) -> range:
        found = self._find_record(source, record)
        if found is None:
            return range(0)
        file, entry = found
        start = self._file_starts[file] + self._table(file).columns["text"].offsets[entry]
        stop = self._file_starts[self._first_file[source + 1]]
        return range(self._example_at(start), min(self._example_at(stop - 1) + 1, self.count))

    def _example_at(self, token: int) -> int:
        segment = np.searchsorted(self._segment_starts, token, "right") - 1
        return int(self._first_example[segment] + (token - self._segment_starts[segment]) // self._length)

    def _read(self, starts: np.ndarray, length: int) -> np.ndarray:
        """[texts, length] tokens. A text may reach into the following files."""
        texts = np.empty((len(starts), length), np.int32)
        files = np.searchsorted(self._file_starts, starts, "right") - 1
        for text, file, offset in zip(texts, files.tolist(), (starts - self._file_starts[files]).tolist(), strict=True):
            while len(text):
                piece = self._table(file).columns["text"].ids[offset : offset + len(text)]
                text[: len(piece)] = piece
                text = text[len(piece) :]
                file += 1
                offset = 0
        return texts


def segment_starts(chunk_tokens: Sequence[int]) -> np.ndarray:
    """Where each segment begins, and the last ends. One ends with the chunk that brings it to SEGMENT_TOKENS."""
    chunk_ends = np.cumsum(chunk_tokens)
    starts = [0]
    while starts[-1] < chunk_ends[-1]:
        last_chunk = min(int(np.searchsorted(chunk_ends, starts[-1] + SEGMENT_TOKENS)), len(chunk_ends) - 1)
        starts.append(int(chunk_ends[last_chunk]))
    return np.array(starts)


def _uniform(seeds: np.ndarray) -> Callable[[np.ndarray, int], np.ndarray]:
    """A counter-based generator with a stream of its own for each seed."""
    drawn = np.zeros(len(seeds), np.uint64)

    def draw(which: np.ndarray, count: int) -> np.ndarray:
        counters = (seeds[which] + drawn[which])[:, None] + np.arange(count, dtype=np.uint64)
        drawn[which] += np.uint64(count)
        return scrambled(counters, 0).view(np.int64) * 2.0**-53

    return draw
