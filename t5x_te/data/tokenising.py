"""Tokenises source files into token files, from where any earlier attempt stopped. `train` and `prepare` share it."""

import contextlib
import dataclasses
import itertools
import logging
import os
import shutil
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash

from t5x_te.caches import why_unwritable
from t5x_te.data.fingerprint import short_digest
from t5x_te.data.records import RawRecord
from t5x_te.data.round_trip import RoundTrip
from t5x_te.data.split import ExampleEncoder, RecordCounts, Split, map_ahead, record_size
from t5x_te.data.token_files import TOKEN_COLUMNS, Column, SourceTokens, TokenFile, TokenTable
from t5x_te.data.workers import in_worker_processes
from t5x_te.errors import UserError
from t5x_te.parallel.preemption import stop_if_signalled
from t5x_te.parallel.watchdog import Heartbeat, feed_watchdog
from t5x_te.reporting.progress import Progress
from t5x_te.reporting.timing import format_duration

_log = logging.getLogger(__name__)

FILE_TOKENS = 1 << 24
_CHUNK_CHARACTERS = 1 << 18  # Decides where running text is cut into examples, so saved runs depend on it.
_SAMPLED_CHUNKS = 4
_BRIEF_SECONDS = 30  # Shorter work needs no estimate of its cost.
_MB = 10**6


class Cost(NamedTuple):
    """An estimate of what each byte of the source files takes: a worker's seconds, and bytes of token files."""

    seconds: float
    disk_bytes: float


class Target(NamedTuple):
    """A source's number in its split, the path of its JSON record, and the tokens that it has so far."""

    source: int
    path: Path
    tokens: SourceTokens

    def file_path(self, number: int) -> Path:
        return self.path.with_name(f"{self.path.stem}-{number:05}.arrow")


class _Chunk(NamedTuple):
    """Consecutive records of a source, from number `first` on. A source's last chunk may be empty."""

    source: int
    first: int
    records: list[RawRecord]
    is_last: bool


class _TokenisedChunk(NamedTuple):
    source: int
    table: TokenTable
    counts: RecordCounts
    round_trip: RoundTrip
    bytes_read: int
    is_last: bool

    @property
    def tokens(self) -> int:
        return self.table.tokens


@dataclasses.dataclass(frozen=True)
class TokenisingJob:
    """A split to be tokenised, and how.

    Attributes:
      settings: Text that names all that decides the tokens, beside the data.
      runs_user_code: The texts come from the user's Python, which can change in ways that `settings` does not show.
      cache: The folder of the user's data cache.
      use_processes: Whether the workers are processes. They must be threads once JAX runs, as a fork could hang.
    """

    split: Split
    encoder: ExampleEncoder
    settings: str
    runs_user_code: bool
    cache: Path
    workers: int
    use_processes: bool = False

    def key(self, source: int) -> str:
        """A digest of all that decides the source's tokens."""
        key = self._file_key(source)
        return key + self._hash_texts(source) if self.runs_user_code else key

    def target(self, source: int, path: Path, key: str, only_complete: bool = False) -> Target:
        """With the tokens that `path` records, or none if they are damaged or for another key."""
        saved = SourceTokens.read(path)
        is_wanted = saved and saved.key == key and (saved.is_complete or not only_complete)
        if saved and is_wanted and all(file.is_intact(self.cache) for file in saved.files):
            return Target(source, path, saved)
        return Target(source, path, SourceTokens(key))

    def source_bytes(self, targets: Iterable[Target]) -> int:
        return sum(self.split.sources[target.source].num_bytes or 0 for target in targets)

    def estimate_cost(self, source: int) -> Cost:
        """From tokenising the start of one source."""
        file = self.split.sources[source]
        sample = list(itertools.islice(self._read_chunks(source, 0), _SAMPLED_CHUNKS))
        started = time.perf_counter()
        chunks = list(map(self._tokenise, sample))
        seconds = time.perf_counter() - started
        sample_bytes: float = max(file.num_bytes or 0, 1)
        if not chunks[-1].is_last:
            fraction = file.fraction_read(sum(chunk.counts.read for chunk in chunks), chunks[-1].bytes_read)
            sample_bytes = sample_bytes * fraction if fraction else _SAMPLED_CHUNKS * _CHUNK_CHARACTERS
        columns = [column for chunk in chunks for column in chunk.table.columns.values()]
        disk_bytes = sum(column.ids.nbytes + column.offsets.nbytes for column in columns)
        disk_bytes += sum(chunk.table.records.nbytes for chunk in chunks)
        return Cost(seconds / sample_bytes, max(disk_bytes, 1) / sample_bytes)

    def announce(self, missing: Sequence[Target], processes: int, setting: str, advice: str = "") -> None:
        """Says what tokenising will take, and stops if the disk is too small. `setting` chooses the folder."""
        folder = missing[0].path.parent
        cost = self.estimate_cost(max(missing, key=lambda target: self.source_bytes([target])).source)
        written = sum(file.path.stat().st_size for target in missing for file in target.tokens.files)
        bytes_left = max(self.source_bytes(missing) - written / cost.disk_bytes, 0)
        needed = bytes_left * cost.disk_bytes
        self._require_space(missing, needed, setting)
        workers = min(max(self.workers, 1), available_cores()) * min(processes, len(missing))
        seconds = bytes_left * cost.seconds / workers
        if seconds < _BRIEF_SECONDS:
            _log.info("Tokenising %s file(s) of %s", f"{len(missing):,}", self.split.name)
            return
        _log.info(
            "Tokenising %s file(s) of %s into %s: about %s, and %s MB of disk.%s",
            f"{len(missing):,}",
            self.split.name,
            folder,
            format_duration(seconds),
            f"{max(needed / _MB, 1):,.0f}",
            advice,
        )

    def run(self, targets: Iterable[Target], expected_bytes: int) -> Iterator[Target]:
        """Completes the targets, and yields each as it is done. A stop signal raises `StoppedBeforeTraining`."""
        begun: dict[int, Target] = {}

        def chunks() -> Iterator[_Chunk]:
            for target in targets:
                begun[target.source] = target
                yield from self._read_chunks(target.source, target.tokens.counts.read)

        with contextlib.ExitStack() as stack:
            pool = ThreadPoolExecutor(max(self.workers, 1), "tokenise")
            stack.callback(pool.shutdown, cancel_futures=True)
            tokenise: Callable[[_Chunk], _TokenisedChunk] = self._tokenise
            if self.use_processes:
                tokenise = stack.enter_context(in_worker_processes(tokenise, self.workers))
            progress = stack.enter_context(Progress(0, expected_bytes // _MB, "Tokenising", "MB"))
            finished_bytes = 0
            unwritten: list[_TokenisedChunk] = []
            for chunk in map_ahead(pool, tokenise, chunks(), ahead=2 * self.workers):
                target = begun[chunk.source]
                source = self.split.sources[chunk.source]
                unwritten.append(chunk)
                if chunk.is_last or sum(earlier.tokens for earlier in unwritten) >= FILE_TOKENS:
                    self._write(target, unwritten)
                    unwritten = []
                if chunk.is_last:
                    finished_bytes += source.num_bytes or 0
                    done_bytes = finished_bytes
                    yield begun.pop(chunk.source)
                else:
                    records = target.tokens.counts.read + sum(earlier.counts.read for earlier in unwritten)
                    fraction = min(source.fraction_read(records, chunk.bytes_read) or 0, 1)
                    done_bytes = finished_bytes + int(fraction * (source.num_bytes or 0))
                progress.update(min(done_bytes, expected_bytes) // _MB)
                feed_watchdog(f"tokenising {source.name}")
                stop_if_signalled()

    def report(self, sources: Sequence[SourceTokens], scope: str = "") -> None:
        """Reports on skipped records. `sources` are the whole split unless `scope` says otherwise."""
        counts = RecordCounts()
        for source in sources:
            counts.add(source.counts)
        # One token of running text cannot be both hidden and kept.
        if not scope and sum(file.tokens for source in sources for file in source.files) < 2:
            raise self.split.nothing_usable(counts)
        self.split.report(counts, scope)

    def _require_space(self, missing: Sequence[Target], token_bytes: float, setting: str) -> None:
        folder = missing[0].path.parent
        if download_bytes := sum(self.split.sources[target.source].bytes_to_download() for target in missing):
            from huggingface_hub.constants import HF_HUB_CACHE

            if not why_unwritable(HF_HUB_CACHE):  # Else the download itself says so.
                _require_free(Path(HF_HUB_CACHE), download_bytes, f"The downloads of {self.split.name}", "HF_HOME")
                if os.stat(HF_HUB_CACHE).st_dev == folder.stat().st_dev:
                    both = f"The downloads and tokens of {self.split.name}"
                    _require_free(folder, download_bytes + token_bytes, both, f"HF_HOME or {setting}")
        _require_free(folder, token_bytes, f"The tokens of {self.split.name}", setting)

    def _file_key(self, source: int) -> str:
        return short_digest(self.settings + self.split.sources[source].fingerprint(self.cache))

    def _require_unchanged(self, target: Target) -> None:
        """The key was made earlier, perhaps on another node, and must not come to stand for other content."""
        if not target.tokens.key.startswith(self._file_key(target.source)):
            target.path.unlink(missing_ok=True)
            raise UserError(
                f"{self.split.sources[target.source].name} has changed since this command began, or differs between "
                "nodes. Run the command again once the file is final, and the same everywhere."
            )

    def _hash_texts(self, source: int) -> str:
        file = self.split.sources[source]
        digest = xxhash.xxh3_64()
        counts = RecordCounts()
        heartbeat = Heartbeat(f"Preprocessing {file.name}")
        for record in file.read(0):
            texts = [(item.inputs, item.targets) for item in self.split.items_of(file, record, counts)]
            digest.update(repr(texts).encode())
            if counts.read % 256 == 0:
                heartbeat(f"{counts.read:,} rows")
                stop_if_signalled()
        return digest.hexdigest()

    def _read_chunks(self, source: int, first: int) -> Iterator[_Chunk]:
        records = []
        size = 0
        for record in self.split.sources[source].records(first):
            records.append(record)
            size += record_size(record)
            if size >= _CHUNK_CHARACTERS:
                yield _Chunk(source, first, records, is_last=False)
                first += len(records)
                records = []
                size = 0
        yield _Chunk(source, first, records, is_last=True)

    def _tokenise(self, chunk: _Chunk) -> _TokenisedChunk:
        source = self.split.sources[chunk.source]
        counts = RecordCounts()
        items = []
        record_numbers = []
        for number, record in enumerate(chunk.records, chunk.first):
            for item in self.split.items_of(source, record, counts):
                items.append(item)
                record_numbers.append(number)
        dtype = np.uint16 if self.encoder.vocabulary.size <= 1 << 16 else np.int32
        columns = {}
        ids, round_trip = self.encoder.ids(items) if items else ({}, RoundTrip())
        for name, entries in ids.items():
            offsets = np.cumsum([0, *map(len, entries)], dtype=np.int32)
            values = np.concatenate(entries, dtype=dtype if name in TOKEN_COLUMNS else None, casting="unsafe")
            columns[name] = Column(values, offsets)
        table = TokenTable(columns, np.array(record_numbers, np.uint32))
        bytes_read = chunk.records[-1].bytes_read if chunk.records else 0
        return _TokenisedChunk(chunk.source, table, counts, round_trip, bytes_read, chunk.is_last)

    def _write(self, target: Target, chunks: Sequence[_TokenisedChunk]) -> None:
        """Adds a token file to the target, and then its record, so that a kill loses only this file."""
        tokens = target.tokens
        if chunks[-1].is_last or not tokens.files:
            self._require_unchanged(target)
        if tables := [chunk.table for chunk in chunks if chunk.table.columns]:
            tokens.files.append(TokenFile.write(target.file_path(len(tokens.files)), joined_tables(tables)))
        for chunk in chunks:
            tokens.counts.add(chunk.counts)
            tokens.round_trip.add(chunk.round_trip)
        tokens.chunk_tokens += [chunk.tokens for chunk in chunks]
        tokens.is_complete = chunks[-1].is_last
        tokens.save(target.path)
        surplus = len(tokens.files)  # Left by an earlier, longer version of the source.
        while tokens.is_complete and target.file_path(surplus).exists():
            target.file_path(surplus).unlink()
            surplus += 1


def _require_free(folder: Path, needed: float, what: str, setting: str) -> None:
    free = shutil.disk_usage(folder).free
    if needed > free:
        raise UserError(
            f"{what} need about {needed / _MB:,.0f} MB, but {folder} has {free / _MB:,.0f} MB free. "
            f"Free some space, or set {setting} to a folder on a larger disk."
        )


def joined_tables(tables: Sequence[TokenTable]) -> TokenTable:
    columns = {}
    for name in tables[0].columns:
        pieces = [table.columns[name] for table in tables]
        sizes = np.concatenate([[0], *(np.diff(piece.offsets) for piece in pieces)])
        columns[name] = Column(np.concatenate([piece.ids for piece in pieces]), np.cumsum(sizes, dtype=np.int32))
    return TokenTable(columns, np.concatenate([table.records for table in tables]))


def available_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
