"""One split of one task: its sources, slices of them, and the texts that its records give."""

import collections
import dataclasses
import itertools
import logging
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Executor, Future
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np

from t5x_te.data.fingerprint import short_digest
from t5x_te.data.packing import Pair
from t5x_te.data.records import (
    ABSENT,
    OTHER_COLUMNS,
    BadRecord,
    RawRecord,
    RawRecords,
    Record,
    RecordSource,
    Unlabelled,
)
from t5x_te.data.round_trip import RoundTrip
from t5x_te.data.vocabulary import Vocabulary
from t5x_te.errors import UserError
from t5x_te.parallel.watchdog import Heartbeat

_log = logging.getLogger(__name__)

MOST_LOST_SHARE = 0.05  # Of the records or examples, that may be skipped or changed without ALLOW_DATA_LOSS.

_HOPELESS_RECORDS = 10_000
_FEW_RECORDS = 10  # Fewer bad ones may be skipped, however small the file.
_CLASS_RECORDS = 5  # An unknown label is a class, and no slip, in this many records
_CLASS_SHARE = 0.001  # that are this share of all.
_MOST_UNKNOWN_LABELS = 100
_BOUND = r"\s*(-?\d+|-?\d+(?:\.\d+)?%)?\s*"

T = TypeVar("T")
Uniform = Callable[[np.ndarray, int], np.ndarray]  # (which examples, n) to [examples, n] random numbers in [0, 1)


class Item(NamedTuple):
    """An example, or a passage of running text, before it is tokenised. `size` is in characters, or the like."""

    size: int
    inputs: Any
    targets: Any = None
    record: Any = None


class UnknownLabel(BadRecord):
    """A record whose label is none of the task's. The reason names the label, and is the same for all that have it."""


def record_size(record: RawRecord) -> int:
    """About its characters. It decides where running text is cut into examples, so saved runs depend on it."""
    values = record.content.values() if isinstance(record.content, dict) else [record.content]
    return 64 + sum(len(value) for value in values if isinstance(value, str | bytes))


class ExampleEncoder(Protocol):
    """What makes a task's items into examples. Several threads call it at once."""

    @property
    def vocabulary(self) -> Vocabulary: ...

    @property
    def text_length(self) -> int | None:
        """The tokens of running text that make one example. None where each item is an example."""

    def pairs(self, items: Sequence[Item], rng: np.random.Generator) -> list[Pair]:
        """Examples that fit a sequence."""

    def ids(self, items: Sequence[Item]) -> tuple[Mapping[str, Sequence[np.ndarray]], RoundTrip]:
        """The columns of a token file (a pair's or a `Compound`'s, not yet truncated, or "text"), and their loss."""

    def truncate(self, pairs: list[Pair]) -> list[Pair]:
        """Stored examples, cut to fit a sequence."""

    def denoise(self, texts: np.ndarray, uniform: Uniform) -> list[Pair]:
        """An example from each text of [texts, length]."""


class Notices(set[str]):
    """The topics that have been logged, so that each comes once whatever the epochs and threads."""

    def inform(self, message: str, topic: str | None = None, level: int = logging.INFO) -> None:
        if (topic or message) not in self:
            self.add(topic or message)
            _log.log(level, "%s", message)

    def warn(self, message: str, topic: str | None = None) -> None:
        self.inform(message, topic, logging.WARNING)


@dataclasses.dataclass
class RecordCounts:
    """What became of the records that were read.

    Attributes:
      first_bad: The place of the first bad record, and what is wrong with it.
      absent: The fields inside a column that every record has lacked, and why the first did. None before any record.
      unknown_labels: The bad records that have each, by their reason.
    """

    read: int = 0
    bad: int = 0
    unlabelled: int = 0
    first_bad: str = ""
    absent: Mapping[str, str] | None = None
    unknown_labels: dict[str, int] = dataclasses.field(default_factory=dict)

    def add(self, later: "RecordCounts") -> None:
        self.read += later.read
        self.bad += later.bad
        self.unlabelled += later.unlabelled
        self.first_bad = self.first_bad or later.first_bad
        if later.absent is not None:
            self.note_absent(later.absent)
        for reason, count in later.unknown_labels.items():
            self.note_unknown_label(reason, count)

    def note_unknown_label(self, reason: str, count: int = 1) -> None:
        if reason in self.unknown_labels or len(self.unknown_labels) < _MOST_UNKNOWN_LABELS:
            self.unknown_labels[reason] = self.unknown_labels.get(reason, 0) + count

    def note_absent(self, fields: Mapping[str, str]) -> None:
        if self.absent is None:
            self.absent = fields
        else:
            self.absent = {field: reason for field, reason in self.absent.items() if field in fields}

    @property
    def skipped(self) -> str:
        """The skipped records in words; empty if there are none."""
        kinds = {"bad row(s)": self.bad, "row(s) with no agreed answer": self.unlabelled}
        return " and ".join(f"{count:,} {kind}" for kind, count in kinds.items() if count)

    @property
    def too_many_bad(self) -> str:
        """The bad records in words, if skipping them would make it another data set. Otherwise empty."""
        for reason, count in self.unknown_labels.items():
            if count >= max(_CLASS_RECORDS, _CLASS_SHARE * self.read):
                return f"a whole class: in {count:,} of {self.read:,} rows read {reason}"
        if self.bad >= _FEW_RECORDS and self.bad > MOST_LOST_SHARE * self.read:
            return f"more than {MOST_LOST_SHARE:.0%}: {self.bad:,} of {self.read:,} rows read are bad"
        return ""


@dataclasses.dataclass(frozen=True)
class Split:
    """The records of one split of a task.

    Attributes:
      convert: A record to its items. Raises `BadRecord` or `Unlabelled`.
      chunk_size: How many characters a `Scan` gives at a time.
      may_skip_many: Bad records are skipped even if they are a class, or a large share.
      keeps: Whether a record, which gave these items, is on this side of VALIDATION_FRACTION. None keeps all.
      keeps_rows: A skipped record gives an empty example, so that predictions stay beside their inputs.
      drops_other_columns: The sources read all columns, but only for `keeps`.
    """

    task: str
    split: str
    sources: Sequence[RecordSource]
    convert: Callable[[Record], Sequence[Item]]
    chunk_size: int
    skip_bad_rows: bool
    notices: Notices
    may_skip_many: bool = False
    keeps: Callable[[RecordSource, RawRecord, Sequence[Item]], bool] | None = None
    keeps_rows: bool = False
    drops_other_columns: bool = False

    @property
    def name(self) -> str:
        return f"{self.task} ({self.split})"

    @property
    def stream_digest(self) -> str:
        """Names the data of a task that is streamed, and so has no tokens on disk to name it."""
        return short_digest("".join(source.fingerprint(Path()) for source in self.sources))

    def parse(self, source: RecordSource, content: Any) -> Record:
        """The fields that the task reads."""
        record = source.parse(content)
        if self.drops_other_columns:
            return {field: value for field, value in record.items() if field != OTHER_COLUMNS}
        return record

    def items_of(self, source: RecordSource, raw: RawRecord, counts: RecordCounts) -> Sequence[Item]:
        counts.read += 1
        absent: dict[str, str] = {}
        try:
            if isinstance(raw.content, BadRecord):
                raise raw.content
            record = self.parse(source, raw.content)
            absent = record.get(ABSENT, absent)
            if counts.absent != {}:
                counts.note_absent(absent)
            items = self.convert(record)
            if not items or self.keeps is None or self.keeps(source, raw, items):
                return items
        except Unlabelled:
            counts.unlabelled += 1
        except BadRecord as error:
            bad = BadRecord(f"{error} ({'; '.join(absent.values())})", error.remedy) if absent else error
            if not self.skip_bad_rows:
                raise bad.at(source.locate(raw)) from None
            counts.bad += 1
            if isinstance(error, UnknownLabel):
                counts.note_unknown_label(str(error))
            if not counts.first_bad:
                counts.first_bad = f"{source.locate(raw)}: {bad}"
            if self.keeps_rows:
                return (Item(0, "", None, {}),)
        return ()

    def report(self, counts: RecordCounts, scope: str = "") -> None:
        """Reports on the records read, which are all of them unless `scope` says otherwise."""
        if counts.absent and not scope:
            field, reason = next(iter(counts.absent.items()))
            raise UserError(
                f"{self.name}: none of the {counts.read:,} row(s) has {field!r}: {reason}. Correct TEMPLATE or COLUMNS."
            )
        if counts.too_many_bad and not self.may_skip_many:
            raise UserError(
                f"{self.name}: SKIP_BAD_ROWS would leave out {counts.too_many_bad}. The first bad row is "
                f"{counts.first_bad}. Correct the file, or the settings that it is read with, such as COLUMNS and "
                "LABELS. To accept the loss instead, set ALLOW_DATA_LOSS = True."
            )
        if counts.bad:
            self.notices.warn(f"{self.name}: skipped {counts.skipped}{scope}. The first is {counts.first_bad}.")
        elif counts.skipped:
            self.notices.inform(f"{self.name}: skipped {counts.skipped}{scope}.")

    def nothing_usable(self, counts: RecordCounts) -> UserError:
        if counts.skipped:
            found = f"gives no example, only {counts.skipped}."
        elif counts.read:
            found = f"gives no example from {counts.read:,} row(s): there is too little text, or all are left out."
        else:
            found = "is empty."
        if counts.first_bad:
            found += f" The first is {counts.first_bad}."
        files = self.sources[0].name
        if len(self.sources) > 1:
            files += f" and {len(self.sources) - 1} more"
        return UserError(f"The split {self.split!r} of {self.task} ({files}) {found} Check the data and the split.")


class Scan:
    """One reading of a split in file order, in chunks, which knows how far it has come."""

    def __init__(self, split: Split, seed: int = 0) -> None:
        self._split = split
        self._seed = seed
        self._reached = (0, 0, 0)  # The source, and the records and bytes read of it.
        self.counts = RecordCounts()
        self.finished = False

    def chunks(self, limit: int | None = None) -> Iterator[list[Item]]:
        """Stops reading after `limit` items."""
        split = self._split
        chunk = []
        chunk_size = 0
        num_items = 0
        for index, source in enumerate(split.sources):
            for number, record in enumerate(source.read(self._seed), 1):
                for item in split.items_of(source, record, self.counts):
                    chunk.append(item)
                    chunk_size += item.size
                    num_items += 1
                    if chunk_size >= split.chunk_size or num_items == limit:
                        self._reached = (index, number, record.bytes_read)
                        yield chunk
                        chunk = []
                        chunk_size = 0
                    if num_items == limit:
                        return
                if not num_items and self.counts.bad >= _HOPELESS_RECORDS:
                    raise split.nothing_usable(self.counts)
        if not num_items or self.counts.bad == self.counts.read:
            raise split.nothing_usable(self.counts)
        self.finished = True
        split.report(self.counts)
        if chunk:
            yield chunk

    def fraction_read(self) -> float | None:
        if self.finished:
            return 1.0
        index, records, bytes_read = self._reached
        within = self._split.sources[index].fraction_read(records, bytes_read)
        if within is None:
            return None
        sizes = [source.size for source in self._split.sources]
        return (sum(sizes[:index]) + min(within, 1.0) * sizes[index]) / max(sum(sizes), 1)


def parse_split(split: str) -> list[tuple[str, str | None, str | None]]:
    """The name and the bounds of each piece of a split such as "train[:90%]+extra"."""
    pieces = [re.fullmatch(rf"\s*([^\[\]]+?)\s*(?:\[{_BOUND}:{_BOUND}\])?\s*", piece) for piece in split.split("+")]
    bounds = [bound for piece in pieces if piece for bound in piece.groups()[1:] if bound]
    if not all(pieces) or any(bound.endswith("%") and abs(float(bound[:-1])) > 100 for bound in bounds):
        raise UserError(f"The split is {split!r}; write a name, 'a+b', or a slice such as 'train[:90%]' or 'a[-100:]'.")
    return [(piece[1], piece[2], piece[3]) for piece in pieces if piece]


def sliced(sources: Sequence[RecordSource], start: str | None, stop: str | None) -> list[RecordSource]:
    """The records from `start` to `stop` in file order."""
    if not start and not stop:
        return list(sources)
    counts_from_start = stop and f"{start or ''}{stop}".isdecimal()
    counted = _count_records(sources, limit=int(stop) + 1 if stop and counts_from_start else None)
    total = sum(count for count, _ in counted)
    wanted = range(total)[_record_number(start, total) : _record_number(stop, total)]
    kept: list[RecordSource] = []
    before = 0
    for source, (count, fraction) in zip(sources, counted, strict=False):
        span = range(max(wanted.start - before, 0), min(wanted.stop - before, count))
        before += count
        if span:
            kept.append(source if len(span) == count else RecordRange(source, span, fraction * len(span) / count))
    return kept


def _count_records(sources: Sequence[RecordSource], limit: int | None) -> list[tuple[int, float]]:
    """Each source's records, and the fraction of it that they are. Stops after `limit` records in all."""
    heartbeat = Heartbeat("Counting rows for a slice")
    counted: list[tuple[int, float]] = []
    total = 0
    for source in sources:
        count = 0
        for count, record in enumerate(source.read(0), 1):
            total += 1
            if total % 1024 == 0:
                heartbeat(f"{total:,}")
            if total == limit:
                return [*counted, (count, min(source.fraction_read(count, record.bytes_read) or 1, 1))]
        counted.append((count, 1.0))
    return counted


def _record_number(bound: str | None, total: int) -> int | None:
    """Percentages go to the nearest record, as in `datasets` and TFDS."""
    if bound is None:
        return None
    if not bound.endswith("%"):
        return int(bound)
    percent = float(bound[:-1])
    number = round(percent * total / 100)
    return number + total if percent < 0 else number


class RecordRange(RecordSource):
    """Some consecutive records of a source, which are about `fraction` of it."""

    def __init__(self, whole: RecordSource, span: range, fraction: float) -> None:
        self.whole = whole
        self.span = span
        self.name = whole.name
        self.size = max(int(whole.size * fraction), 1)
        self.num_bytes = whole.num_bytes and int(whole.num_bytes * fraction)

    def read(self, seed: int) -> RawRecords:
        return itertools.islice(self.whole.records(self.span.start, seed), len(self.span))

    def parse(self, content: Any) -> Record:
        return self.whole.parse(content)

    def locate(self, record: RawRecord) -> str:
        return self.whole.locate(record)

    def fingerprint(self, cache: Path) -> str:
        return f"{self.whole.fingerprint(cache)}:{self.span}"

    def fraction_read(self, records: int, bytes_read: int = 0) -> float | None:
        return records / len(self.span)


def map_ahead(pool: Executor, function: Callable[[Any], T], values: Iterable[Any], ahead: int) -> Iterator[T]:
    """As `map`, with up to `ahead` calls under way in `pool`. `Executor.map` would take in all the values at once."""
    if not ahead:
        yield from map(function, values)
        return
    pending: collections.deque[Future[T]] = collections.deque()
    for value in values:
        pending.append(pool.submit(function, value))
        if len(pending) > ahead:
            yield pending.popleft().result()
    yield from (future.result() for future in pending)
