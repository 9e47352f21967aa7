"""What the tasks share whose examples are texts in the columns of a record."""

import abc
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Self

import numpy as np

from t5x_te.data.fields import PAIR, PREFERENCE, WEIGHT, Compound, Fields
from t5x_te.data.records import OTHER_COLUMNS, Columns, Names, Record, as_json, as_text, damaged, is_blank
from t5x_te.data.split import Item
from t5x_te.data.vocabulary import Vocabulary
from t5x_te.errors import UserError
from t5x_te.tasks import compound, ranking
from t5x_te.tasks.cells import as_number
from t5x_te.tasks.task import Encoded, Example, FileTask, Lengths, Task, are_names_or_positions

WEIGHT_FIELD = "{weight}"  # No template can name it.
WEIGHT_REMEDY = {WEIGHT_FIELD: "correct WEIGHT_COLUMN"}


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
        if self.weight_column == "" or not are_names_or_positions([self.weight_column]):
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
            if isinstance(ids, Compound):
                pairs = ids.pairs()
                inputs, targets = pairs[0]
                text = item.targets.texts[0]
            else:
                pairs = []
                inputs, targets = ids
                text = item.targets
            example = Example(inputs, targets, item.inputs, text, record, columns=columns, vocabulary=vocabulary)
            if self.fields.has_several_targets:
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


def references(task: Task, examples: Sequence[Example], predictions: Sequence[str]) -> list[Any]:
    """Each example's target, or its list of them, once it is certain that each has one and a prediction."""
    if not examples or len(examples) != len(predictions):
        raise UserError(f"Cannot score {len(predictions)} prediction(s) against {len(examples)} example(s).")
    texts = [e.record.get("references", e.targets_text) for e in examples if e.targets_text is not None]
    if len(texts) != len(examples):
        raise UserError(f"Some examples of {task.name} have no answer to score against. Use infer for such data.")
    return texts
