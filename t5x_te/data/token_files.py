"""Tokens as they are stored: Arrow files, and for each source file a JSON record of those that were made from it."""

import ctypes
import dataclasses
import json
import mmap
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, NotRequired, Self, TypedDict

import numpy as np
import xxhash

from t5x_te.data.fingerprint import file_hash, file_stamp
from t5x_te.data.round_trip import RoundTrip
from t5x_te.data.split import RecordCounts
from t5x_te.data.text import reading
from t5x_te.errors import UserError
from t5x_te.parallel.preemption import stop_if_signalled
from t5x_te.parallel.watchdog import feed_watchdog
from t5x_te.reporting.files import open_atomically, write_atomically
from t5x_te.schema import require_schema

_RECORD_COLUMN = "record"
TOKEN_COLUMNS = ("inputs", "targets", "text")  # Any others are the rest of a `Compound`.


class Column(NamedTuple):
    """Lists of ids: entry n is `ids[offsets[n] : offsets[n + 1]]`."""

    ids: np.ndarray
    offsets: np.ndarray


class TokenTable(NamedTuple):
    """A token file's content. `records` has the number in its source of the record that gave each entry."""

    columns: Mapping[str, Column]
    records: np.ndarray

    @property
    def tokens(self) -> int:
        return sum(len(column.ids) for name, column in self.columns.items() if name in TOKEN_COLUMNS)


@dataclasses.dataclass(frozen=True)
class TokenFile:
    """An Arrow file of one record batch, with an entry for each example or passage.

    Attributes:
      digest: Of the ids.
      stamp: The file's `file_stamp` when it was written.
    """

    path: Path
    entries: int
    tokens: int
    digest: str
    stamp: str

    @classmethod
    def write(cls, path: Path, table: TokenTable) -> Self:
        import pyarrow

        def as_arrow(values: np.ndarray) -> Any:  # `pyarrow.array` would load pandas.
            kind = pyarrow.from_numpy_dtype(values.dtype)
            return pyarrow.Array.from_buffers(kind, len(values), [None, pyarrow.py_buffer(values)])

        arrays = [pyarrow.ListArray.from_arrays(as_arrow(c.offsets), as_arrow(c.ids)) for c in table.columns.values()]
        batch = pyarrow.RecordBatch.from_arrays([*arrays, as_arrow(table.records)], [*table.columns, _RECORD_COLUMN])
        with open_atomically(path) as file, pyarrow.ipc.new_file(file, batch.schema) as writer:
            writer.write_batch(batch)
        return cls(path, batch.num_rows, table.tokens, ids_digest(table.columns.values()), file_stamp(path))

    def map(self, sequential: bool = False) -> TokenTable:
        """The content, mapped into memory. Read-ahead would fetch hundreds of KB for each example read at random."""
        table = _map_table(self.path, mmap.MADV_SEQUENTIAL if sequential else mmap.MADV_RANDOM)
        shapes = {len(column.offsets) - 1 for column in table.columns.values()}
        if shapes != {self.entries} or table.tokens != self.tokens:
            raise UserError(f"{self.path} has changed since the run began. Start the run again.")
        return table

    def is_intact(self, cache: Path) -> bool:
        """Whether the file holds what was written. It is read only if it has been touched or copied since."""
        try:
            return file_stamp(self.path) == self.stamp or file_hash(self.path, cache, _hash_ids) == self.digest
        except (OSError, UserError):
            return False


def _map_table(path: Path, advice: int) -> TokenTable:
    """Arrow's map, unlike Python's, keeps no file open, so a process can hold thousands."""
    import pyarrow

    columns = {}
    records = np.zeros(0, np.uint32)
    with reading(path), pyarrow.memory_map(str(path)) as file:
        first_byte = file.read_buffer(1)  # Arrow would fetch a longer buffer from the disk at once.
        content = pyarrow.foreign_buffer(first_byte.address, file.size(), base=first_byte)
        ctypes.CDLL(None).madvise(ctypes.c_void_p(content.address), ctypes.c_size_t(content.size), advice)
        batch = pyarrow.ipc.open_file(content).get_batch(0)
        for name, array in zip(batch.schema.names, batch.columns, strict=True):
            if name == _RECORD_COLUMN:
                records = np.frombuffer(array.buffers()[1], np.uint32, len(array))
                continue
            _, offsets, _, ids = array.buffers()
            dtype = {pyarrow.uint16(): np.uint16, pyarrow.float32(): np.float32}.get(array.type.value_type, np.int32)
            columns[name] = Column(
                np.frombuffer(ids or b"", dtype, len(array.values)), np.frombuffer(offsets, np.int32, len(array) + 1)
            )
    return TokenTable(columns, records)


def ids_digest(columns: Iterable[Column]) -> str:
    digest = xxhash.xxh3_64()
    for column in columns:
        digest.update(column.ids.data)
        digest.update(column.offsets.data)
    return digest.hexdigest()


def _hash_ids(path: Path) -> str:
    feed_watchdog(f"checking {path}")
    stop_if_signalled()
    return ids_digest(_map_table(path, mmap.MADV_SEQUENTIAL).columns.values())


class _SavedFile(TypedDict):
    name: str
    entries: int
    tokens: int
    digest: str
    stamp: str


class _SavedCounts(TypedDict):
    read: int
    bad: int
    unlabelled: int
    first_bad: str
    absent: dict[str, str] | None
    unknown_labels: NotRequired[dict[str, int]]


class _SavedRoundTrip(TypedDict):
    examples: int
    unknown: int
    first_unknown: str
    padded: int
    unreadable: int
    first_unreadable: str
    changed: int
    samples: list[str]
    lost: dict[str, int]
    labels: list[str] | None


class SavedSourceTokens(TypedDict):
    key: str
    files: list[_SavedFile]
    chunk_tokens: str  # With spaces between them, as a corpus has millions and a list is slow to check.
    counts: _SavedCounts
    round_trip: NotRequired[_SavedRoundTrip]
    is_complete: bool


@dataclasses.dataclass
class SourceTokens:
    """What has been tokenised of one source file.

    Attributes:
      key: A digest of the source's content and of all else that decides its tokens.
      chunk_tokens: The tokens of each chunk, as running text is cut into examples afresh at the end of some chunk.
      counts: Of the records that `files` cover.
      round_trip: Of their examples. It counts none in a folder that an earlier release prepared.
    """

    key: str
    files: list[TokenFile] = dataclasses.field(default_factory=list)
    chunk_tokens: list[int] = dataclasses.field(default_factory=list)
    counts: RecordCounts = dataclasses.field(default_factory=RecordCounts)
    is_complete: bool = False
    round_trip: RoundTrip = dataclasses.field(default_factory=RoundTrip)

    @classmethod
    def read(cls, path: Path) -> Self | None:
        """None if the file is missing or damaged."""
        try:
            saved = json.loads(path.read_text())
            require_schema(str(path), saved, SavedSourceTokens)
            return cls.from_json(saved, path.parent)
        except (OSError, ValueError):
            return None

    def save(self, path: Path) -> None:
        write_atomically(path, json.dumps(self.to_json()))

    def to_json(self) -> dict[str, Any]:
        files = [
            _SavedFile(name=f.path.name, entries=f.entries, tokens=f.tokens, digest=f.digest, stamp=f.stamp)
            for f in self.files
        ]
        return {
            "key": self.key,
            "files": files,
            "chunk_tokens": " ".join(map(str, self.chunk_tokens)),
            "counts": dataclasses.asdict(self.counts),
            "round_trip": dataclasses.asdict(self.round_trip),
            "is_complete": self.is_complete,
        }

    @classmethod
    def from_json(cls, saved: SavedSourceTokens, folder: Path) -> Self:
        """Raises ValueError unless every file is a token file of `folder`, and the sizes are possible."""
        files = []
        for file in saved["files"]:
            if not re.fullmatch(r"tokens-[0-9a-f-]+\.arrow", file["name"]):
                raise ValueError(f"{file['name']!r:.60} is not the name of a token file")
            if not (0 < file["entries"] < 1 << 31 and 0 <= file["tokens"] < 1 << 32):
                raise ValueError(f"{file['name']} has an impossible size")
            files.append(
                TokenFile(folder / file["name"], file["entries"], file["tokens"], file["digest"], file["stamp"])
            )
        chunk_tokens = list(map(int, saved["chunk_tokens"].split()))
        if chunk_tokens and (min(chunk_tokens) < 0 or sum(chunk_tokens) != sum(file.tokens for file in files)):
            raise ValueError("its chunks do not add up to its files")
        counts = RecordCounts(**known_fields(saved["counts"], _SavedCounts))
        round_trip = RoundTrip(**known_fields(saved.get("round_trip", {}), _SavedRoundTrip))
        return cls(saved["key"], files, chunk_tokens, counts, saved["is_complete"], round_trip)


def known_fields(saved: Mapping[str, Any], kind: type) -> Any:
    """What a `TypedDict` names of some JSON, which anyone may have written."""
    return {field: saved[field] for field in kind.__annotations__ if field in saved}
