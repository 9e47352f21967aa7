"""What every task provides, and what the tasks that read files share."""

import abc
import dataclasses
import functools
import json
import math
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, ClassVar, Self

import numpy as np

from t5x_te.data.fields import PAIR, PREFERENCE, WEIGHT, Compound, Fields
from t5x_te.data.files import DataPath, Found, files_in, find_sources, require_data_path
from t5x_te.data.names import LeftOut
from t5x_te.data.records import (
    OTHER_COLUMNS,
    Columns,
    Names,
    ReadOptions,
    Record,
    RecordSource,
    as_json,
    as_text,
    damaged,
    is_blank,
)
from t5x_te.data.split import Item, parse_split, sliced
from t5x_te.data.vocabulary import Vocabulary
from t5x_te.errors import UserError, suggest
from t5x_te.tasks import compound, ranking
from t5x_te.tasks.cells import as_number

Lengths = Mapping[str, int]
Encoded = tuple[np.ndarray, Any] | Compound  # Ids of inputs, and of targets or None; with EOS, and not yet cut.

WEIGHT_FIELD = "{weight}"  # No template can name it.
WEIGHT_REMEDY = {WEIGHT_FIELD: "correct WEIGHT_COLUMN"}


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
        return [Example(*pair, vocabulary.decode(pair[0]), vocabulary.decode(pair[1]), {}) for pair in encoded]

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
        self, examples: Sequence[Example], predictions: Sequence[str], scores: Sequence[float] | None = None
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
        if not isinstance(mapping, Mapping) or not _are_names_or_positions(mapping.values()):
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


@dataclasses.dataclass(frozen=True, kw_only=True)
class PairTask(FileTask):
    """Each record is one example: a text of inputs and a text of targets, or whatever else its loss reads.

    Attributes:
      loss_fields: Set by `for_loss`.
      weight_column: As WEIGHT_COLUMN.
    """

    loss_fields: Fields = PAIR
    weight_column: str | int | None = None
    reads_any_targets: ClassVar[bool] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.weight_column is None:
            return
        if self.weight_column == "" or not _are_names_or_positions([self.weight_column]):
            raise UserError(f"WEIGHT_COLUMN is {self.weight_column!r}; give a column's name, or its position from 0.")
        if WEIGHT in (*self.loss_fields.targets, *self.loss_fields.scalars):
            raise UserError(f"LOSS reads a field {WEIGHT!r} itself. Leave WEIGHT_COLUMN out, or rename that field.")

    @functools.cached_property
    def fields(self) -> Fields:  # type: ignore[override]
        if self.weight_column is None:
            return self.loss_fields
        return dataclasses.replace(self.loss_fields, scalars=(*self.loss_fields.scalars, WEIGHT))

    def for_loss(self, fields: Fields) -> Self:
        if not (fields.has_usual_targets or self.reads_any_targets):
            return super().for_loss(fields)
        return self if fields == self.loss_fields else dataclasses.replace(self, loss_fields=fields)

    def weighted_by(self, column: str | int) -> Self:
        return dataclasses.replace(self, weight_column=column)

    @property
    def needs_predictions(self) -> bool:
        return True

    @property
    def needs_scores(self) -> bool:
        return self.fields.are_candidates or self.fields.targets == PREFERENCE.targets

    def field_names(self) -> list[str]:
        return [*super().field_names(), *self.loss_fields.scalars]

    def wanted_columns(self, targets_optional: bool) -> Columns:
        columns = super().wanted_columns(targets_optional)
        if targets_optional:
            return columns
        required = {**columns.required, **self.scalar_columns()}
        return dataclasses.replace(columns, required=required, remedies=WEIGHT_REMEDY)

    def scalar_columns(self) -> dict[str, Names]:
        columns = {field: self.column_names(field, (field,)) for field in self.loss_fields.scalars}
        return columns if self.weight_column is None else columns | {WEIGHT_FIELD: (str(self.weight_column),)}

    @abc.abstractmethod
    def texts(self, record: Record, targets_optional: bool) -> tuple[str, str | None, Record]:
        """Inputs, targets, and what to keep with the example beside its identifiers."""

    def items(self, record: Record, targets_optional: bool) -> Sequence[Item]:
        if targets_optional and all(is_blank(record[field]) for field in self.input_fields()):
            return (pair_item(record, "", None, {}),)  # Every record gets a prediction, so that none shifts.
        return (self.with_scalars(pair_item(record, *self.texts(record, targets_optional)), record, targets_optional),)

    def with_scalars(self, item: Item, record: Record, targets_optional: bool) -> Item:
        if targets_optional or not self.fields.scalars:
            return item
        return item._replace(targets=compound.Parts([item.targets], self.scalars(record)))

    def scalars(self, record: Record) -> list[float]:
        values = [as_number(record[field], field) for field in self.loss_fields.scalars]
        if self.weight_column is None:
            return values
        weight = as_number(record[WEIGHT_FIELD], "the weight")
        if weight < 0:
            raise damaged(f"the weight is {weight:g}, which is negative")
        return [*values, weight]

    def answered_item(self, record: Record, inputs: str) -> Item:
        """With the record's text for each of the loss's targets."""
        if empty := [field for field in self.fields.targets if is_blank(record[field])]:
            raise damaged(f"{empty[0]} is empty")
        answers = {field: as_text(record[field], field) for field in self.fields.targets}
        return _parts_item(record, inputs, list(answers.values()), self.scalars(record), answers)

    def ranked_items(self, record: Record, fill: Callable[[str], str], targets_optional: bool) -> list[Item]:
        """`fill` puts a document into the template with the record's query."""
        query = fill("")  # It decides a record's side of VALIDATION_FRACTION, and groups the metrics.
        if targets_optional:
            texts, kept = ranking.documents_to_score(record)
            return [_parts_item(record, query, list(map(fill, texts)), [], kept)]
        scalars = self.scalars(record)
        lists = ranking.labelled_lists(record)
        return [_parts_item(record, query, list(map(fill, texts)), scalars, {"documents": texts}) for texts in lists]

    def encode(
        self, items: Sequence[Item], vocabulary: Vocabulary, lengths: Lengths | None, rng: np.random.Generator
    ) -> list[Encoded]:
        most = self.longest_text(lengths)
        inputs = vocabulary.encode_marked([item.inputs[:most] for item in items])
        if self.fields != PAIR and any(isinstance(item.targets, compound.Parts) for item in items):
            return compound.encode(inputs, [item.targets for item in items], self.fields, vocabulary, most)
        distinct = list({item.targets for item in items} - {None})  # Labels repeat.
        targets = dict(zip(distinct, vocabulary.encode_marked([text[:most] for text in distinct]), strict=True))
        return [(ids, targets.get(item.targets)) for ids, item in zip(inputs, items, strict=True)]

    def examples(self, items: Sequence[Item], encoded: Sequence[Encoded], vocabulary: Vocabulary) -> list[Example]:
        examples = []
        for item, ids in zip(items, encoded, strict=True):
            record = as_json(item.record)
            columns = record.pop(OTHER_COLUMNS, {})
            pairs = ids.pairs() if isinstance(ids, Compound) else [ids]
            text = item.targets.texts[0] if isinstance(ids, Compound) else item.targets
            example = Example(*pairs[0], item.inputs, text, record, columns=columns, vocabulary=vocabulary)
            if isinstance(ids, Compound) and self.fields.has_several_targets:
                example.pairs = pairs
            if self.fields.are_candidates:
                example.targets_text = None
            examples.append(example)
        return examples

    def score_metrics(self, examples: Sequence[Example], scores: Any) -> dict[str, float]:
        """`scores` has a list for each example: its candidates' scores, or its answers' log-likelihoods."""
        if not self.needs_scores:
            return {}
        if self.fields.are_candidates:
            return ranking.metrics([e.inputs_text for e in examples], [e.record["documents"] for e in examples], scores)
        return {"likelihood_accuracy": 100 * float(np.mean([chosen > rejected for chosen, rejected in scores]))}

    def _text_settings(self) -> dict[str, Any]:
        weights = None if self.weight_column is None else str(self.weight_column)
        fields = None if self.loss_fields == PAIR else self.loss_fields
        return super()._text_settings() | {"loss_fields": fields, "weight_column": weights}


def _parts_item(record: Record, inputs: str, texts: Sequence[str], scalars: Sequence[float], more: Record) -> Item:
    """As `pair_item`, with any number of targets or candidates."""
    item = pair_item(record, inputs, None, more)
    parts = compound.Parts(texts, scalars) if texts else None
    return item._replace(size=item.size + sum(map(len, texts)), targets=parts)


def pair_item(record: Record, inputs: str, targets: str | None, more: Record) -> Item:
    """An example of `record`, which keeps its identifiers and `more`."""
    kept = {field: record[field] for field in ("idx", "id", OTHER_COLUMNS) if field in record}
    return Item(len(inputs) + len(targets or ""), inputs, targets, {**kept, **more})


def _are_names_or_positions(columns: Collection[Any]) -> bool:
    are_positions = all(type(column) is int and column >= 0 for column in columns)
    return are_positions or all(isinstance(column, str) for column in columns)


def require_task_name(name: object) -> None:
    if not isinstance(name, str) or not name or "/" in name:
        raise UserError(f"A task's name is {name!r}; use a word without '/', as output files are named after it.")


def references(task: Task, examples: Sequence[Example], predictions: Sequence[str]) -> list[Any]:
    """Each example's target, or its list of them, once it is certain that each has one and a prediction."""
    if not examples or len(examples) != len(predictions):
        raise UserError(f"Cannot score {len(predictions)} prediction(s) against {len(examples)} example(s).")
    texts = [e.record.get("references", e.targets_text) for e in examples if e.targets_text is not None]
    if len(texts) != len(examples):
        raise UserError(f"Some examples of {task.name} have no answer to score against. Use infer for such data.")
    return texts
