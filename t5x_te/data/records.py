"""Records, the sources (files, shards) that give them, and the columns that a task takes from them."""

import abc
import collections
import dataclasses
import decimal
import functools
import itertools
import logging
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from t5x_te.errors import UserError, require_count
from t5x_te.parallel.watchdog import Heartbeat

Record = Mapping[str, Any]
Names = tuple[str, ...]

# Fields that no template can name.
OTHER_COLUMNS = "{}"  # The columns that no other field takes.
ABSENT = "{absent}"  # For each required field such as "a.b" where the row's a has no b: what it has instead.

_LIKE_DATA = re.compile(r"@|://|\d{5}|\d[-/.: ]\d\d[-/.: ]\d|(\S+\s+){5}|.{41}", re.DOTALL)


@functools.cache
def warn_once(message: str) -> None:
    """Files are looked up and opened several times in a run."""
    logging.getLogger(__name__).warning("%s", message)


class BadRecord(Exception):
    """Why one record cannot be used. Whoever catches it adds the file and the line.

    Skipping is not the usual remedy: the records that share a fault, such as an unknown label, may be a whole class.
    """

    def __init__(self, reason: str, remedy: str = "Correct the file") -> None:
        super().__init__(reason)
        self.remedy = remedy

    def at(self, place: str) -> UserError:
        return UserError(f"{place}: {self}. {self.remedy}.")


def damaged(reason: str) -> BadRecord:
    """A record whose fault has nothing to do with what it means, and which can therefore be skipped."""
    return BadRecord(reason, "Correct the file, or set SKIP_BAD_ROWS = True to skip such rows")


def shown_names(names: Iterable[str]) -> str:
    """Columns or keys, for a message. The first row of a table with no header is the user's data, and is not shown."""
    names = list(map(str, names))
    if any(map(_LIKE_DATA.search, names)):
        return f"{len(names)} that look like data and not like names"
    return ", ".join(map(repr, names[:30])) or "none"


class MissingColumn(UserError):
    """A whole file lacks a column that the task needs."""


class Unlabelled(Exception):
    """A record that its data set marks as having no answer. It is left out and counted, but is no error."""


class RawRecord(NamedTuple):
    """A record as it was read, not yet parsed.

    Attributes:
      content: A `BadRecord` if the reader already knows that it cannot be used.
      line: Where it begins, for messages.
      bytes_read: Of the file's text so far, for estimates of size and progress. 0 where the reader cannot tell.
    """

    content: Any
    line: int
    bytes_read: int = 0


RawRecords = Iterator[RawRecord]


class RecordSource(abc.ABC):
    """A file or shard of a split.

    Attributes:
      size: In any unit that the other sources of the split share.
      num_bytes: As stored. None if the records are computed rather than stored.
      span: Which records of the file these are.
    """

    name: str
    size: int
    num_bytes: int | None = None
    span: range = range(1 << 62)

    @property
    def file_names(self) -> Sequence[str]:
        """`name`, and any other file that the records come from."""
        return [self.name]

    @abc.abstractmethod
    def read(self, seed: int) -> RawRecords:
        """All the records, the same ones for the same seed."""

    def records(self, start: int = 0, seed: int = 0) -> RawRecords:
        """The records from number `start` on."""
        records = self.read(seed)
        heartbeat = Heartbeat(f"Seeking in {self.name}")
        for number, _ in enumerate(itertools.islice(records, start)):
            if number % 1024 == 0:
                heartbeat(f"{number / start:.0%}")
        yield from records

    def parse(self, content: Any) -> Record:
        return content

    def locate(self, record: RawRecord) -> str:
        return f"{self.name}, row {record.line}"

    def fingerprint(self, cache: Path) -> str:
        """A name for the content, which is the same wherever the file lies. Hashes are remembered in `cache`."""
        return f"{self.name}:{self.size}"

    def fetch(self) -> None:  # noqa: B027
        """Downloads the source, if it is not on this machine."""

    def bytes_to_download(self) -> int:
        """What reading it will add to the Hugging Face cache."""
        return 0

    def for_training(self) -> "RecordSource":
        """The source as training should read it."""
        return self

    def fraction_read(self, records: int, bytes_read: int = 0) -> float | None:
        """Roughly how much of the source its first `records` records are, if that is cheap to tell."""
        return None


@dataclasses.dataclass(frozen=True)
class ReadOptions:
    """How files are read.

    Attributes:
      skip_bad_rows: Count and leave out rows that cannot be used, rather than stop at the first.
      encoding: None reads UTF-8, UTF-16 and UTF-32.
      quoting: Whether quotes in a table enclose fields (True) or are text (False). None tells from the file.
      max_record_mb: The largest record, in MiB.
      json_key: Which list holds the records, in a file that is one JSON object. None tells from the task's columns.
    """

    skip_bad_rows: bool = False
    encoding: str | None = None
    quoting: bool | None = None
    max_record_mb: int = 64
    json_key: str | None = None

    def __post_init__(self) -> None:
        require_count("max_record_mb", self.max_record_mb)
        if self.quoting not in (None, True, False):
            raise UserError(f"quoting is {self.quoting!r}; use True, False, or None to tell from the file.")
        if not isinstance(self.json_key, str | None):
            raise UserError(f"JSON_KEY is {self.json_key!r}; give the key of a list of records, such as 'data'.")
        try:
            b"a".decode(self.encoding or "utf-8", "ignore")
        except (LookupError, TypeError):
            raise UserError(f"encoding is {self.encoding!r}; use a name such as 'cp1252' or 'latin-1'.") from None

    @property
    def max_record_bytes(self) -> int:
        return self.max_record_mb << 20

    def too_large(self) -> BadRecord:
        return damaged(
            f"the record is larger than {self.max_record_mb} MiB (if it is meant to be, raise max_record_mb)"
        )


@functools.lru_cache(maxsize=4096)
def plain(name: str) -> str:
    """Case, spaces, hyphens and underscores do not tell columns apart."""
    return re.sub(r"[\s_\-\ufeff\u200b]+", "", name).casefold()


@dataclasses.dataclass(frozen=True)
class Columns:
    """The columns that a task reads.

    Attributes:
      required, optional: For each field of the task, the column names that can hold it, best first.
        "a.b" is the key b inside the column a, and "a.-1" the last entry of the list a.
      running_text: The lines of a plain text file belong together, rather than being an example each.
      others: Read the remaining columns too, as the field `OTHER_COLUMNS`.
      keep_blank: A blank line or row is a record too, so that predictions stay beside their inputs.
      by_position: A table need have no header. Its columns are then called "0", "1" and so on.
      layouts: Other fields that will do, such as a chat's. Each is known by its first required field.
      remedies: What to set if a field's column is missing, with {} for the COLUMNS that would name it.
    """

    required: Mapping[str, Names]
    optional: Mapping[str, Names] = dataclasses.field(default_factory=dict)
    running_text: bool = False
    others: bool = False
    keep_blank: bool = False
    by_position: bool = False
    layouts: Sequence["Columns"] = ()
    remedies: Mapping[str, str] = dataclasses.field(default_factory=dict)

    def missing(self, found: Iterable[str]) -> list[str]:
        """The required fields that none of the columns `found` holds."""
        found = list(found)
        return self._layout_of(found)._lacking(found)

    def _lacking(self, found: Iterable[str]) -> list[str]:
        present = set(map(plain, found))
        return [field for field, names in self.required.items() if not present & _spellings(names)]

    def _layout_of(self, found: Sequence[str]) -> "Columns":
        """The first whose inputs are there. The targets do not decide, so training and prediction agree."""
        for layout in (self, *self.layouts):
            if next(iter(layout.required), None) not in layout._lacking(found):
                return layout
        return self

    def wants(self, column: str) -> bool:
        """Whether any layout reads the column."""
        return not self.required or any(plain(column) in layout._wanted for layout in (self, *self.layouts))

    def wanted_among(self, found: Sequence[str]) -> list[str]:
        """The columns that are read of a record that has those `found`."""
        wanted = self._layout_of(found)._wanted
        return [column for column in found if not self.required or plain(column) in wanted]

    @functools.cached_property
    def _wanted(self) -> set[str]:
        return _spellings(name for names in (*self.required.values(), *self.optional.values()) for name in names)

    def explain_missing(self, found: Iterable[str]) -> str:
        found = list(found)
        layout = self._layout_of(found)
        fields = layout._lacking(found)
        names = " or ".join(map(repr, layout.required[fields[0]]))
        setting = dict.fromkeys((field for field in fields if not field.startswith("{")), "its name")
        remedy = self.remedies.get(fields[0], "set COLUMNS = {}").format(setting)
        return f"there is no column {names}; the columns found are {shown_names(found)} ({remedy})"

    def require_distinct(self, found: Sequence[str], place: str) -> None:
        for name, count in collections.Counter(self.wanted_among(found)).items():
            if count > 1 and name:
                raise UserError(f"{place}: {count} columns are called {name!r}. Rename all but one.")

    def pick(self, record: Record) -> dict[str, Any]:
        """The record's values by field. Optional fields that it lacks are left out."""
        required, places, others = self._match(tuple(record))
        picked: dict[str, Any] = {}
        for field, key, path in places:
            try:
                picked[field] = _inside(record[key], key, path) if path else record[key]
            except LookupError as error:
                picked[field] = None
                if field in required:
                    picked.setdefault(ABSENT, {})[field] = str(error)
        if self.others:
            picked[OTHER_COLUMNS] = {key: record[key] for key in others}
        return picked

    @functools.cached_property
    def _match(self) -> Any:
        @functools.lru_cache(maxsize=64)  # The rows of a file nearly always share their keys.
        def match(keys: Names) -> tuple[Mapping[str, Names], list[tuple[str, str, list[str]]], list[str]]:
            if self.missing(keys):
                raise BadRecord(self.explain_missing(keys), "Correct the file or the setting")
            layout = self._layout_of(keys)
            fields = {**layout.required, **layout.optional}
            places = [(field, *place) for field, names in fields.items() if (place := _find(names, keys))]
            taken = {key for field, key, path in places if field in layout.required and not path}
            return layout.required, places, [key for key in keys if key not in taken]

        return match


def _spellings(names: Iterable[str]) -> set[str]:
    return {plain(form) for name in names for form in (name, name.partition(".")[0])}


def _find(names: Names, keys: Names) -> tuple[str, list[str]] | None:
    for name in names:
        for first, *path in ([name], name.split(".")):
            alike = [first] if first in keys else [key for key in keys if plain(key) == plain(first)]
            if len(alike) > 1:
                raise BadRecord(f"the columns {alike[0]!r} and {alike[1]!r} could both be {name!r} (rename one)")
            if alike:
                return alike[0], path
    return None


def _inside(value: Any, name: str, path: list[str]) -> Any:
    for step in path:
        if isinstance(value, Mapping):
            if step not in value:
                raise LookupError(f"{name} has no key {step!r}, only {shown_names(value)}")
            value = value[step]
        elif isinstance(value, list) and re.fullmatch(r"-?[0-9]+", step) and -len(value) <= int(step) < len(value):
            value = value[int(step)]
        else:
            kind = f"a list of {len(value)}" if isinstance(value, list) else "neither an object nor a list"
            raise LookupError(f"{name} is {kind}, with no entry {step!r}")
        name += f".{step}"
    return value


class Number(str):
    """A JSON number as the file spells it: a target of 1.10 must not become 1.1."""


def as_json(value: Any) -> Any:
    """A value from any reader as plain Python that JSON can hold. Dates and the like become text."""
    if isinstance(value, Mapping):
        return {key: as_json(entry) for key, entry in value.items()}
    if isinstance(value, list | tuple):
        return list(map(as_json, value))
    if isinstance(value, Number | decimal.Decimal):
        return float(value)
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return value if value is None or isinstance(value, str | int | float) else str(value)


def as_text(value: Any, field: str) -> str:
    """A value as the file spells it. Lists and objects are refused, as any spelling of them would be a guess."""
    if isinstance(value, str):
        return value if value.isascii() else _composed(value, field)
    if value is None:
        raise BadRecord(f"{field} has no value")
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            raise BadRecord(f"{field} holds bytes that are not UTF-8 text") from None
    if isinstance(value, Mapping):
        raise BadRecord(
            f"{field} is an object, not text; its keys are {shown_names(value)}",
            "Name one in COLUMNS or TEMPLATE, as in 'column.key'",
        )
    if isinstance(value, list | tuple):
        raise BadRecord(f"{field} is a list, not text", "Name an entry in COLUMNS or TEMPLATE, as in 'column.0'")
    if value != value:
        raise BadRecord(f"{field} is NaN, which stands for a missing value")
    return format(value, "f") if isinstance(value, decimal.Decimal) and abs(value.adjusted()) < 40 else str(value)


def _composed(text: str, field: str) -> str:
    """macOS writes an accent as a character of its own, which would never match a prediction."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise damaged(f"{field} holds half of a surrogate pair, {text[error.start]!a}") from None
    return unicodedata.normalize("NFC", text)


def label_key(text: str) -> str:
    """One spelling for " Neutral" and "NEUTRAL", and one for 1, 1.0, 1,0 and 1e+00, as spreadsheets write them."""
    key = text.strip().casefold()
    if re.fullmatch(r"[+-]?\d+([.,]0+|([.,]\d+)?e[+-]\d\d?)", key) and float(key.replace(",", ".")).is_integer():
        return str(int(float(key.replace(",", "."))))
    return key


def is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())
