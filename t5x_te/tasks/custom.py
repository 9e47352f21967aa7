"""A task in the user's own Python: two functions, or a subclass with two methods."""

import dataclasses
import functools
import hashlib
import inspect
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Self

from t5x_te.data.fields import Fields
from t5x_te.data.records import (
    OTHER_COLUMNS,
    BadRecord,
    Columns,
    Names,
    Record,
    as_json,
    as_text,
    is_blank,
    shown_names,
)
from t5x_te.data.split import Item
from t5x_te.errors import UserError, suggest
from t5x_te.tasks import ranking
from t5x_te.tasks.task import WEIGHT_FIELD, WEIGHT_REMEDY, Example, PairTask, pair_item, references

_REMEDY = "Correct PREPROCESSOR, or have it return None for rows that are to be left out"


@dataclasses.dataclass(frozen=True, kw_only=True)
class CustomTask(PairTask):
    """Give it `preprocessor` and `metric_fn`, or subclass it and override `preprocess` and `compute_metrics`."""

    name: str = "custom"
    preprocessor: Callable[[dict[str, Any]], Any] | None = None
    metric_fn: Callable[[list[Any], list[str]], Mapping[str, float]] | None = None
    reads_any_targets: ClassVar[bool] = True

    def preprocess(self, row: dict[str, Any]) -> Any:
        """A row's example as {"inputs": text, "targets": text or a list of references}; a list of those; or None.

        Under a loss that reads other fields, those are the keys. WEIGHT_COLUMN is read from the row itself.
        It must give the same for the same row, and may be called from several threads or processes.
        """
        assert self.preprocessor
        return self.preprocessor(row)

    def compute_metrics(self, targets: list[Any], predictions: list[str]) -> Mapping[str, float]:
        """Each of `targets` is as `preprocess` gave it."""
        assert self.metric_fn
        return self.metric_fn(targets, predictions)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (callable(self.preprocessor) or self._overrides("preprocess")):
            raise UserError(f"PREPROCESSOR is {self.preprocessor!r}; name a function, as in @my_task.preprocess.")
        if not (self.metric_fn is None or callable(self.metric_fn)):
            raise UserError(f"METRIC_FN is {self.metric_fn!r}; name a function, as in @my_task.metrics.")

    def for_loss(self, fields: Fields) -> Self:
        if fields.are_candidates and self.needs_predictions:
            raise UserError("METRIC_FN scores predicted texts, and ranking predicts none. Leave it out.")
        return super().for_loss(fields)

    def template_end(self) -> str:
        return ranking.TEMPLATE.rpartition("}")[2] if self.fields.are_candidates else ""

    def _overrides(self, method: str) -> bool:
        return getattr(type(self), method) is not getattr(CustomTask, method)

    @property
    def needs_predictions(self) -> bool:
        return bool(self.metric_fn) or self._overrides("compute_metrics")

    @property
    def runs_user_code(self) -> bool:
        return True

    def input_fields(self) -> Mapping[str, Names]:
        return {}

    def field_names(self) -> list[str]:
        return []

    def wanted_columns(self, targets_optional: bool) -> Columns:
        return Columns({}, others=True, keep_blank=targets_optional)

    def items(self, record: Record, targets_optional: bool) -> Sequence[Item]:
        row = record[OTHER_COLUMNS]
        if targets_optional and all(map(is_blank, row.values())):
            return [pair_item(record, "", None, {})]  # Every record gets a prediction, so that none shifts.
        try:
            made = self.preprocess(as_json(row))
        except Exception as error:  # The user's own, of any kind.
            raise BadRecord(
                f"preprocessing raised {error!r:.200}, on a row with the columns {shown_names(row)}", _REMEDY
            ) from error
        if made is None:
            return []
        examples = made if isinstance(made, list) else [made]
        checked = [self._checked(example, targets_optional) for example in examples]
        return [item for example in checked for item in self._items_of(example, row, targets_optional)]

    def _items_of(self, example: Record, row: Record, targets_optional: bool) -> Sequence[Item]:
        record = {**example, OTHER_COLUMNS: row}
        if self.weight_column is not None and not targets_optional:
            record |= self._weight_columns.pick(row)
        if self.fields.are_candidates:
            if is_blank(example["query"]):
                raise BadRecord("preprocessing made an empty query", _REMEDY)
            fill = functools.partial(ranking.prompt, as_text(example["query"], "query"))
            return self.ranked_items(record, fill, targets_optional)
        if targets_optional or self.fields.has_usual_targets:
            item = pair_item(record, *self.texts(example, targets_optional))
            return [self.with_scalars(item, record, targets_optional)]
        inputs, _, _ = self.texts({"inputs": example["inputs"]}, targets_optional=True)
        return [self.answered_item(record, inputs)]

    @functools.cached_property
    def _weight_columns(self) -> Columns:
        return Columns({WEIGHT_FIELD: (str(self.weight_column),)}, remedies=WEIGHT_REMEDY)

    def _checked(self, example: Any, targets_optional: bool) -> Record:
        """The message shows no value, as the example may be the user's whole row."""
        keys = ["query" if self.fields.are_candidates else "inputs", *self.fields.targets, *self.loss_fields.scalars]
        needed = keys[:1] if targets_optional else [key for key in keys if key != "targets"]
        allowed = [*keys, *([ranking.DOCUMENT] if self.fields.are_candidates else [])]
        if not isinstance(example, Mapping):
            problem = f"a {type(example).__name__}."
        elif unknown := [str(key) for key in example if key not in allowed]:
            problem = f"keys that would not be used: {shown_names(unknown)}.{suggest(unknown[0], allowed)}"
        elif missing := [key for key in needed if key not in example]:
            problem = f"no {missing[0]!r}."
        else:
            return example
        wanted = ", ".join(f"{key!r}: ..." for key in keys)
        raise UserError(f"The PREPROCESSOR of {self.name} returned {problem} Return {{{wanted}}}.")

    def texts(self, record: Record, targets_optional: bool) -> tuple[str, str | None, Record]:
        given = record.get("targets")
        entries = given if isinstance(given, list | tuple) else [given]
        accepted = [as_text(entry, "targets") for entry in entries if not is_blank(entry)]
        if is_blank(record["inputs"]) or not (accepted or targets_optional):
            raise BadRecord(
                f"preprocessing made empty {'inputs' if is_blank(record['inputs']) else 'targets'}", _REMEDY
            )
        more = {"references": accepted} if entries is given else {}
        return as_text(record["inputs"], "inputs"), next(iter(accepted), None), more

    def metrics(
        self, examples: Sequence[Example], predictions: Sequence[str], scores: Sequence[float] | None = None
    ) -> dict[str, float]:
        if not self.needs_predictions:
            return self.score_metrics(examples, scores)
        results = self.compute_metrics(references(self, examples, predictions), list(predictions))
        if not isinstance(results, Mapping) or not all(isinstance(value, numbers.Real) for value in results.values()):
            raise UserError(f"The metrics of {self.name} are {results!r:.80}. Return a dict from name to number.")
        return {str(name): float(value) for name, value in results.items()} | self.score_metrics(examples, scores)

    @property
    def metric_source(self) -> str:
        """Names the code that scores."""
        return _named_by_source(self.metric_fn or type(self).compute_metrics)

    def _text_settings(self) -> dict[str, Any]:
        preprocessor = _named_by_source(self.preprocessor or type(self).preprocess)
        return super()._text_settings() | {"preprocessor": preprocessor, "metric_fn": None}


def _named_by_source(function: Callable[..., Any]) -> str:
    """A function's name and a digest of its source, as its repr holds an address."""
    function = inspect.unwrap(function)
    try:
        source = hashlib.sha256(inspect.getsource(function).encode()).hexdigest()[:8]
    except (OSError, TypeError):  # Typed at a prompt, or not a plain function.
        source = ""
    return f"{getattr(function, '__qualname__', type(function).__name__)} {source}"
