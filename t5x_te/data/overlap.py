"""How much of some held-out examples the training tokens hold too."""

from collections.abc import Mapping, Sequence

import numpy as np

from t5x_te.data.cache import map_across_processes
from t5x_te.data.token_files import Column, TokenFile, TokenTable
from t5x_te.parallel import processes
from t5x_te.parallel.preemption import stop_if_signalled
from t5x_te.parallel.watchdog import feed_watchdog

_TOKENS_PER_PROCESS = 1 << 30  # Of a larger corpus, files drawn at random are searched.
_BLOCK = 128  # Tokens of running text that must agree in a row. Shorter phrases recur by nature.
_MULTIPLIERS = np.random.default_rng(0).integers(1 << 64, size=_BLOCK, dtype=np.uint64)

Entries = Mapping[str, Sequence[np.ndarray]]  # The ids of each entry, by the columns of a token file.


def share_trained_on(held_out: Entries, files: Sequence[TokenFile]) -> tuple[float, int]:
    """The share of the examples that are in the files, or of the tokens of running text; and the entry most in them.

    Every process of a job calls it.
    """
    search = _TextSearch(held_out) if "text" in held_out else _EntrySearch(held_out)

    def find(file: TokenFile) -> list[int]:
        feed_watchdog(f"looking for held-out examples in {file.path}")
        stop_if_signalled()
        return search.find(file.map(sequential=True))

    found = set[int]().union(*map_across_processes(find, _searched(files)))
    seen = search.seen(found)
    return float(seen.sum() / max(search.weights.sum(), 1)), int(seen.argmax())


def _searched(files: Sequence[TokenFile]) -> list[TokenFile]:
    shuffled = [files[number] for number in np.random.default_rng(0).permutation(len(files))]
    tokens = np.cumsum([file.tokens for file in shuffled])
    return shuffled[: np.searchsorted(tokens, _TOKENS_PER_PROCESS * processes.process_count()) + 1]


class _EntrySearch:
    """Finds entries by `_compared`. A checksum rules out nearly all of a file's at NumPy's speed."""

    def __init__(self, held_out: Entries) -> None:
        columns = _compared({name: _as_column(entries) for name, entries in held_out.items()})
        self._checksums = _checksums(columns)
        self._numbers: dict[tuple[bytes, ...], list[int]] = {}
        for number in range(len(self._checksums)):
            self._numbers.setdefault(_content(columns, number), []).append(number)
        self.weights = np.ones(len(self._checksums), np.int64)

    def find(self, table: TokenTable) -> list[int]:
        """The numbers of the held-out entries that the table has."""
        columns = _compared(table.columns)
        candidates = np.flatnonzero(np.isin(_checksums(columns), self._checksums)).tolist()
        contents = {_content(columns, number) for number in candidates}
        return [number for content in contents for number in self._numbers.get(content, ())]

    def seen(self, found: set[int]) -> np.ndarray:
        """How much of each entry's weight was found."""
        return self.weights * np.isin(np.arange(len(self.weights)), list(found))


class _TextSearch(_EntrySearch):
    """Also finds parts of passages, as two files may cut the same text in different places.

    The training text is cut into blocks, and each is looked up among the held-out text's windows of that length. The
    windows are numbered after the entries, by where they begin.
    """

    def __init__(self, held_out: Entries) -> None:
        super().__init__(held_out)
        self._text = _as_column(held_out["text"])
        self.weights = np.diff(self._text.offsets)
        self._windows = np.zeros(0, np.uint64)
        if len(self._text.ids) >= _BLOCK:
            self._windows = _hashes(np.lib.stride_tricks.sliding_window_view(self._text.ids, _BLOCK))

    def find(self, table: TokenTable) -> list[int]:
        ids = table.columns["text"].ids
        blocks = _hashes(ids[: len(ids) // _BLOCK * _BLOCK].reshape(-1, _BLOCK))
        windows = np.flatnonzero(np.isin(self._windows, blocks)) + len(self.weights)
        return [*super().find(table), *windows.tolist()]

    def seen(self, found: set[int]) -> np.ndarray:
        is_covered = np.zeros(len(self._text.ids), bool)
        for number in found:
            if (start := number - len(self.weights)) >= 0:
                is_covered[start : start + _BLOCK] = True
        return np.maximum(super().seen(found), _sums(Column(is_covered, self._text.offsets)))


def _as_column(entries: Sequence[np.ndarray]) -> Column:
    return Column(np.concatenate(entries), np.cumsum([0, *map(len, entries)]))


def _compared(columns: Mapping[str, Column]) -> list[Column]:
    """Of a `Compound`, the first segment of each side: a query with its positive has been seen, whatever the rest."""
    if "input_lengths" not in columns:
        return list(columns.values())
    firsts = []
    for side, lengths in (("inputs", "input_lengths"), ("targets", "target_lengths")):
        ids, starts = columns[side]
        sizes = columns[lengths].ids[columns[lengths].offsets[:-1]]
        offsets = np.concatenate([[0], np.cumsum(sizes)])
        firsts.append(Column(ids[np.arange(offsets[-1]) + np.repeat(starts[:-1] - offsets[:-1], sizes)], offsets))
    return firsts


def _content(columns: Sequence[Column], entry: int) -> tuple[bytes, ...]:
    return tuple(ids[ends[entry] : ends[entry + 1]].astype(np.int32).tobytes() for ids, ends in columns)


def _sums(column: Column) -> np.ndarray:
    """Of each entry's ids, modulo 2**32."""
    running = np.zeros(len(column.ids) + 1, np.uint32)
    np.cumsum(column.ids, dtype=np.uint32, out=running[1:])
    return np.diff(running[column.offsets])


def _checksums(columns: Sequence[Column]) -> np.ndarray:
    parts = [part for column in columns for part in (_sums(column), np.diff(column.offsets))]
    return _hashes(np.stack(parts, axis=1))


def _hashes(rows: np.ndarray) -> np.ndarray:
    """Of each row of at most `_BLOCK` integers."""
    return np.einsum("ij,j->i", rows, _MULTIPLIERS[: rows.shape[1]], dtype=np.uint64, casting="unsafe")
