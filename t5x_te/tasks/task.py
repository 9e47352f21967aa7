"""What every task provides, and what the tasks that read files share."""

import abc
import dataclasses
import functools
import json
import math
import os
from collections.abc import Collection, Mapping, Sequence
from typing import Any, ClassVar, Self

import numpy as np

from t5x_te.data.fields import PAIR, Compound, Fields
from t5x_te.data.files import DataPath, Found, files_in, find_sources, require_data_path
from t5x_te.data.names import LeftOut
from t5x_te.data.records import Columns, Names, ReadOptions, Record, RecordSource
from t5x_te.data.split import Item, parse_split, sliced
from t5x_te.data.vocabulary import Vocabulary
from t5x_te.errors import UserError, suggest

Lengths = Mapping[str, int]
Encoded = tuple[np.ndarray, Any] | Compound  # Ids of inputs, and of targets or None; with EOS, and not yet cut.


@dataclasses.dataclass
class Example:
    """An example for prediction or scoring.

    Attributes:
      inputs: Ids with EOS, cut to the inputs' length.
      targets: Ids with EOS, never cut; None where the data has no answer.
      record: Source fields that JSON can hold, such as idx, id, answers and references.
      source: The example as a seqio task gave it, for that task's postprocessor.
      columns: The row's other columns, where the dataset keeps them.
      vocabulary: The one that made the ids, for metrics that ask what it can write.
      pairs: Where there are several targets or candidates, the inputs and targets of each. The ids above are the first.
    """

    inputs: np.ndarray
    targets: np.ndarray | None
    inputs_text: str
    targets_text: str | None
    record: dict[str, Any]
    source: Any = None
    columns: dict[str, Any] = dataclasses.field(default_factory=dict)
    vocabulary: Vocabulary | None = dataclasses.field(default=None, repr=False)
    pairs: Sequence[tuple[np.ndarray, np.ndarray]] = ()


class Task(abc.ABC):
    """Turns a split's records into items (cheap, in file order), and items into ids (costly, by the workers)."""

    name: str
    skip_bad_rows: bool = False
    default_eval_split: ClassVar[str] = "validation"
    cuts_keep_eos: ClassVar[bool] = True
    most_surveyed: ClassVar[float] = math.inf  # Characters that are read before a run, to check and describe the data.
    fills_sequences: ClassVar[bool] = False  # Examples are cut to the inputs' length, so they are not packed.

    @property
    def source_name(self) -> str:
        return self.name

    @property
    def fields(self) -> Fields:
        """What each example has beside its inputs."""
        return PAIR

    def for_loss(self, fields: Fields) -> Self:
        """The task, reading what a loss needs."""
        if fields != PAIR:
            raise UserError(
                f"LOSS reads {' and '.join((*fields.targets, *fields.scalars))}, which the task {self.name} does not "
                "have. Use gin_configs/tasks/text_to_text.gin, or custom.gin with a PREPROCESSOR that makes them."
            )
        return self

    def weighted_by(self, column: str | int) -> Self:
        raise UserError(f"WEIGHT_COLUMN is for tasks whose examples are rows of DATA_PATH, and {self.name}'s are not.")

    @property
    def needs_predictions(self) -> bool:
        return False

    @property
    def needs_scores(self) -> bool:
        return False

    @abc.abstractmethod
    def find(self, split: str, lengths: Lengths | None, targets_optional: bool, other_columns: bool) -> Found:
        """The sources that hold `split`."""

    @abc.abstractmethod
    def items(self, record: Record, targets_optional: bool) -> Sequence[Item]:
        """Raises `BadRecord` or `Unlabelled`."""

    @abc.abstractmethod
    def encode(
        self, items: Sequence[Item], vocabulary: Vocabulary, lengths: Lengths | None, rng: np.random.Generator
    ) -> list[Encoded]: ...

    def examples(self, items: Sequence[Item], encoded: Sequence[Encoded], vocabulary: Vocabulary) -> list[Example]:
        """Puts the text beside the ids that `encode` made of `items`."""
        return [Example(ids[0], ids[1], vocabulary.decode(ids[0]), vocabulary.decode(ids[1]), {}) for ids in encoded]

    def template_end(self) -> str:
        """The words that end every text of inputs, and that a cut must keep."""
        return ""

    def has_split(self, split: str) -> bool:
        """False only where the task itself declares its splits. Missing files are an error of `find`."""
        return True

    def check(self, vocabulary: Vocabulary, lengths: Lengths | None) -> None:  # noqa: B027
        """Refuses settings that cannot work together."""

    def own_vocabulary(self) -> Vocabulary | None:
        return None

    def postprocess(self, prediction_text: str, example: Example) -> Any:
        return prediction_text

    def metrics(
        self, examples: Sequence[Example], predictions: Sequence[str], scores: Sequence[Any] | None = None
    ) -> dict[str, float]:
        """From 0 to 100, but for counts. `predictions` are as decoded, not postprocessed."""
        return {}


@dataclasses.dataclass(frozen=True)
class FileTask(Task):
    """A task that reads DATA_PATH.

    Attributes:
      data_path: A folder whose files are named after splits, a dict from split to files, a file, a glob, a
        Hugging Face dataset, or a folder that `prepare` wrote.
      columns: The column for each of the task's fields, where it is not one of the usual names. In a table with no
        header, its position from 0.
      skip_bad_rows, encoding, quoting, max_record_mb, json_key: See `ReadOptions`.
    """

    data_path: DataPath
    _: dataclasses.KW_ONLY
    name: str = ""
    columns: Mapping[str, str | int] | None = None
    skip_bad_rows: bool = False
    encoding: str | None = None
    quoting: bool | None = None
    max_record_mb: int = 64
    json_key: str | None = None

    def __post_init__(self) -> None:
        require_data_path(self.data_path)
        require_task_name(self.name)
        _ = self.read_options
        mapping = {} if self.columns is None else self.columns
        if not isinstance(mapping, Mapping) or not are_names_or_positions(mapping.values()):
            raise UserError(
                f"COLUMNS is {mapping!r}; give a dict from the task's fields to the names of their columns or, for a "
                "table with no header, to their positions from 0."
            )

    def _require_known_fields(self, fields: Sequence[str]) -> None:
        """Not when the task is made, as its loss may add fields after that."""
        for field in self.columns or {}:
            if field not in fields:
                raise UserError(
                    f"COLUMNS names {field!r}, but the fields of {self.name} are {', '.join(fields)}."
                    f"{suggest(str(field), fields)} Write it as {{{fields[0]!r}: 'your column'}}."
                )

    @property
    def source_name(self) -> str:
        is_one = isinstance(self.data_path, str | os.PathLike)
        return str(self.data_path) if is_one else json.dumps(self.data_path, default=str)

    @abc.abstractmethod
    def input_fields(self) -> Mapping[str, Names]:
        """Each field with its usual column names."""

    def target_fields(self) -> Mapping[str, Names]:
        return {}

    def field_names(self) -> list[str]:
        """Those that COLUMNS can name."""
        return [*self.input_fields(), *self.target_fields()]

    def longest_text(self, lengths: Lengths | None) -> int | None:
        """The characters of a text that are tokenised. A tokenizer takes many times a text's size in memory."""
        characters_per_token = 8 if self.fields.has_several_targets else 64  # Several texts share the lengths.
        return max(1 << 16, characters_per_token * max(lengths.values())) if lengths else None

    def wanted_columns(self, targets_optional: bool) -> Columns:
        inputs = {field: self.column_names(field, names) for field, names in self.input_fields().items()}
        targets = {field: self.column_names(field, names) for field, names in self.target_fields().items()}
        identifiers = {"idx": ("idx", "index"), "id": ("id", "pairID")}
        identifiers = {field: names for field, names in identifiers.items() if field not in inputs | targets}
        by_position = any(isinstance(column, int) for column in (self.columns or {}).values())
        if targets_optional:
            return Columns(inputs, identifiers | targets, keep_blank=True, by_position=by_position)
        return Columns(inputs | targets, identifiers, by_position=by_position)

    def column_names(self, field: str, usual: Names) -> Names:
        """A position serves only where there is no header, so files that name the field can still be read."""
        chosen = (self.columns or {}).get(field)
        if chosen is None:
            return usual
        return (chosen,) if isinstance(chosen, str) else (*usual, str(chosen))

    def find(self, split: str, lengths: Lengths | None, targets_optional: bool, other_columns: bool) -> Found:
        """`split` may join several with "+", and slice each, as in "train[:90%]"."""
        self._require_known_fields(self.field_names())
        columns = self.wanted_columns(targets_optional)
        columns = dataclasses.replace(columns, others=columns.others or other_columns)
        sources: dict[Any, RecordSource] = {}
        others: list[str] = []
        doubts: list[LeftOut] = []
        named: set[str] = set()
        for name, start, stop in parse_split(split):
            found = find_sources(self.data_path, name, columns, self.read_options)
            sources |= {(source.name, source.span): source for source in sliced(found.sources, start, stop)}
            others += found.others
            doubts += found.doubts
            named |= files_in(found.sources)
        for doubt in doubts:
            doubt.require_among(named)
        if not sources:
            raise UserError(f"The split {split!r} of {self.name} has no rows. Widen the slice.")
        return Found(list(sources.values()), others)

    @property
    def runs_user_code(self) -> bool:
        return not type(self).__module__.startswith("t5x_te.")

    def recipe(self) -> str:
        """The settings that decide the texts of a record. A prepared folder holds this, and must match it."""
        shown = (f"{name}={value!r}" for name, value in self._text_settings().items() if value)
        return f"{type(self).__name__}({', '.join(shown)})"

    def _text_settings(self) -> dict[str, Any]:
        ignored = ("data_path", "name", "metric_names", *(field.name for field in dataclasses.fields(ReadOptions)))
        return {
            field.name: getattr(self, field.name) for field in dataclasses.fields(self) if field.name not in ignored
        }

    @functools.cached_property
    def read_options(self) -> ReadOptions:
        return ReadOptions(self.skip_bad_rows, self.encoding, self.quoting, self.max_record_mb, self.json_key)


def are_names_or_positions(columns: Collection[Any]) -> bool:
    are_positions = all(type(column) is int and column >= 0 for column in columns)
    return are_positions or all(isinstance(column, str) for column in columns)


def require_task_name(name: object) -> None:
    if not isinstance(name, str) or not name or "/" in name:
        raise UserError(f"A task's name is {name!r}; use a word without '/', as output files are named after it.")
