"""Any table of inputs and targets, with optional prompt templates. Chats and Alpaca's records need no setting."""

import dataclasses
import functools
import re
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Self

from t5x_te.data.fields import PAIR, Fields
from t5x_te.data.in_memory import python_value
from t5x_te.data.records import ABSENT, BadRecord, Columns, Names, Record, as_text, damaged, is_blank, label_key
from t5x_te.data.split import Item, UnknownLabel
from t5x_te.errors import UserError, require_choice
from t5x_te.tasks import chats, ranking
from t5x_te.tasks.metrics import TEXT_METRICS, classification, exact_match
from t5x_te.tasks.pair_task import PairTask, pair_item, references
from t5x_te.tasks.task import Example

_USUAL_NAMES = {"inputs": ("inputs", "input"), "targets": ("targets", "target")}
_CHAT_NAMES = ("messages", "conversations", "conversation")

# Fields that no template can name.
_CHAT = "{chat}"
_SYSTEM = "{system}"
_INSTRUCTION = "{instruction}"
_CONTEXT = "{context}"  # What an instruction is about, if anything.
_INDEXED_CHAT = "{indexed chat}"  # The one whose first and last turns COLUMNS picks.


class _Template:
    """`{column}` stands for a column's value, whatever its name holds; `{{` and `}}` are braces."""

    _MARK = re.compile(r"\{\{|\}\}|\{([^{}]+)\}|[{}]")

    def __init__(self, setting: str, text: str) -> None:
        marks = list(self._MARK.finditer(text)) if isinstance(text, str) else []
        self.fields = list(dict.fromkeys(mark[1] for mark in marks if mark[1]))
        if not self.fields or any(len(mark[0]) == 1 for mark in marks):
            raise UserError(
                f"{setting} is {text!r}. Put column names in braces, as in 'summarize: {{article}}', "
                "and double any other brace."
            )
        self._format = self._MARK.sub(lambda mark: f"{{{self.fields.index(mark[1])}}}" if mark[1] else mark[0], text)
        last = [mark for mark in marks if mark[1]][-1]
        self.last_field = last[1]
        self.end = text[last.end() :].format()

    def is_blank(self, record: Record) -> bool:
        return all(is_blank(record.get(field)) for field in self.fields)

    @property
    def emptiness(self) -> str:
        return f"{' and '.join(self.fields)} {'is' if len(self.fields) == 1 else 'are'} empty"

    def fill(self, record: Record) -> str:
        # A null beside other values is what an empty cell would be in a table.
        return self._format.format(*("" if record[f] is None else as_text(record[f], f) for f in self.fields))


def fill_template(
    template: str,
    columns: Mapping[str, str | int] | None,
    row: Record,
    ignore_instruction: bool = False,
    fields: Fields = PAIR,
) -> str:
    """The inputs for one record that is given in Python, as `infer` would read it from a file.

    The record may have the template's own names in place of those that `columns` gives. Under ranking's `fields` it
    has one document, which is a column like any other.
    """
    row = python_value(row)
    chosen = []
    for field in _Template("TEMPLATE", template).fields:
        if columns and field in columns:
            has_column = _has_column(row, (str(columns[field]),))
            if has_column or not _has_column(row, _usual_names(field)):
                chosen.append((field, columns[field]))
    fields = PAIR if fields.are_candidates else fields
    task, wanted = _reader_of_inputs(template, tuple(chosen), ignore_instruction, fields)
    try:
        record = wanted.pick(row)
        [item] = task.items(record, targets_optional=True)
        if ABSENT in record and not item.inputs:
            raise BadRecord("; ".join(record[ABSENT].values()))
    except BadRecord as error:
        raise UserError(f"A row does not fill the TEMPLATE {template!r}: {error}.") from error
    return item.inputs


@functools.lru_cache(maxsize=16)
def _reader_of_inputs(
    template: str, columns: tuple[tuple[str, str | int], ...], ignore_instruction: bool, fields: Fields
) -> tuple["TextToText", Columns]:
    """A task that reads no target column. It joins lists, as a model that was trained on them had it."""
    task = TextToText(
        "rows",
        template=template,
        columns=dict(columns),
        list_targets="sequence",
        ignore_instruction=ignore_instruction,
        loss_fields=fields,
    )

    def without_targets(layout: Columns) -> Columns:
        optional = {field: names for field, names in layout.optional.items() if field != "targets"}
        return dataclasses.replace(layout, optional=optional, layouts=list(map(without_targets, layout.layouts)))

    return task, without_targets(task.wanted_columns(targets_optional=True))


def _has_column(row: Record, names: Names) -> bool:
    return not Columns({"field": names}).missing(row)


def _usual_names(field: str) -> Names:
    return _USUAL_NAMES.get(field, (field,))


def fits_template(template: str, text: str) -> bool:
    """Whether the text has all of the template's own words."""
    return all(words.strip() in text for words in _Template._MARK.split(template)[::2])


@dataclasses.dataclass(frozen=True, kw_only=True)
class TextToText(PairTask):
    """Attributes:
    template, target_template: Such as "summarize: {article}". None takes the column inputs, or targets, as it is.
    labels: For classes: the words for the targets 0, 1, ..., or a dict from the value in the file to the word.
      The words themselves are accepted too, in any case.
    list_targets: What a list in the target column is: "references", which are all right and of which the first is
      trained on, or a "sequence", which is joined by spaces, as lists in the inputs then are.
    ignore_instruction: A column `instruction` does not open the inputs.
    metric_names: Any of "exact_match", "bleu", "chrf" and "rouge". With `labels`, accuracy and macro F1 come too.
    """

    name: str = "text_to_text"
    template: str | None = None
    target_template: str | None = None
    labels: Sequence[str] | Mapping[Any, str] | None = None
    list_targets: str | None = None
    ignore_instruction: bool = False
    metric_names: Sequence[str] = tuple(TEXT_METRICS)
    reads_any_targets: ClassVar[bool] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        _ = self._inputs, self._targets
        if not isinstance(self.metric_names, list | tuple):
            raise UserError(f"metric_names is {self.metric_names!r}; give a list, such as ['exact_match'].")
        for name in self.metric_names:
            require_choice("An entry of metric_names", name, TEXT_METRICS)
        if self.labels is not None and not (isinstance(self.labels, list | tuple | Mapping) and self.labels):
            raise UserError(f"LABELS is {self.labels!r}; give a list of words, such as ['negative', 'positive'].")
        if self.list_targets is not None:
            require_choice("LIST_TARGETS", self.list_targets, ("references", "sequence"))

    def for_loss(self, fields: Fields) -> Self:
        if fields.has_usual_targets:
            return super().for_loss(fields)
        settings = {"TARGET_TEMPLATE": self.target_template, "LABELS": self.labels, "LIST_TARGETS": self.list_targets}
        if macro := next((name for name, value in settings.items() if value), None):
            read = " and ".join(fields.targets)
            raise UserError(f"{macro} is for the column 'targets', but LOSS reads {read} instead. Leave it out.")
        task = self
        if fields.are_candidates:
            task = dataclasses.replace(self, template=self.template or ranking.TEMPLATE)
            if task._inputs.last_field != ranking.DOCUMENT or len(task._inputs.fields) < 2:
                raise UserError(
                    f"TEMPLATE is {self.template!r}, but for ranking it needs the query, and {{document}} as its last "
                    f"column, which is the one to be cut. The default is {ranking.TEMPLATE!r}."
                )
        return dataclasses.replace(task, loss_fields=fields)

    def template_end(self) -> str:
        return self._inputs.end if self.fields.are_candidates else ""

    def _text_settings(self) -> dict[str, Any]:
        """Wherever no LIST_TARGETS is needed, "references" gives the same texts."""
        settings = super()._text_settings()
        return settings | {"list_targets": None} if self.list_targets == "references" else settings

    @functools.cached_property
    def _inputs(self) -> _Template:
        return _Template("TEMPLATE", "{inputs}" if self.template is None else self.template)

    @functools.cached_property
    def _targets(self) -> _Template:
        return _Template("TARGET_TEMPLATE", "{targets}" if self.target_template is None else self.target_template)

    @functools.cached_property
    def _words(self) -> dict[str, str]:
        given = self.labels if isinstance(self.labels, Mapping) else dict(enumerate(self.labels or ()))
        words = {label_key(str(word)): str(word) for word in given.values()}
        return words | {label_key(str(value)): str(word) for value, word in given.items()}

    @property
    def needs_predictions(self) -> bool:
        return bool(self.metric_names) and self.fields.has_usual_targets

    def input_fields(self) -> Mapping[str, Names]:
        names = {field: self._usual_names(field) for field in self._inputs.fields}
        if self.fields.are_candidates:
            del names[ranking.DOCUMENT]
        return names

    def target_fields(self) -> Mapping[str, Names]:
        fields = self._targets.fields if self.fields.has_usual_targets else self.fields.targets
        return {field: self._usual_names(field) for field in fields}

    def field_names(self) -> list[str]:
        return [*super().field_names(), *([ranking.DOCUMENT] if self.fields.are_candidates else [])]

    def _usual_names(self, field: str) -> Names:
        if self.fields.are_candidates:
            return ranking.USUAL_NAMES.get(field, (field,))
        if field == "inputs" and not self.fields.has_usual_targets:
            return (*_usual_names(field), "prompt")
        return _usual_names(field)

    def wanted_columns(self, targets_optional: bool) -> Columns:
        """Where no setting says what the inputs are, they may also be an instruction or a chat."""
        usual = super().wanted_columns(targets_optional)
        chosen = self.columns or {}
        if not self.fields.has_usual_targets:
            remedy = "set COLUMNS = {} or, if this is other data than LOSS is for, LOSS = 'cross_entropy'"
            remedies = dict.fromkeys([*self.input_fields(), *self.fields.targets], remedy)
            usual = dataclasses.replace(usual, remedies={**usual.remedies, **remedies})
        if self.fields.are_candidates:
            more: dict[str, Names] = {} if "negatives" in chosen else dict(ranking.NUMBERED_NEGATIVES)
            if targets_optional:
                more[ranking.DOCUMENT] = self.column_names(ranking.DOCUMENT, ranking.USUAL_NAMES[ranking.DOCUMENT])
            return dataclasses.replace(usual, optional={**usual.optional, **more})
        if chat := _indexed_chat(chosen):
            return dataclasses.replace(usual, optional={**usual.optional, _INDEXED_CHAT: (chat,)})
        if self._inputs.fields != ["inputs"] or "inputs" in chosen:
            return usual
        layouts = [usual]
        if not (self.ignore_instruction or usual.wants("instruction") or usual.wants("context")):
            layouts.insert(0, self._instruction_layout(usual))
        if not self.fields.has_usual_targets:  # The answers may be chats that begin with the inputs.
            required = {field: names for field, names in usual.required.items() if field != "inputs"}
            answers = {field: names for field, names in usual.optional.items() if field in self.fields.targets}
            layouts.append(Columns(answers | required, usual.optional))
        has_plain_targets = self._targets.fields == ["targets"] and "targets" not in chosen
        if has_plain_targets and (self.fields.has_usual_targets or targets_optional):
            scalars = {} if targets_optional else self.scalar_columns()
            optional = {field: names for field, names in usual.optional.items() if field != "targets"}
            layouts.append(Columns({_CHAT: _CHAT_NAMES} | scalars, optional | {_SYSTEM: ("system",)}))
        # A column `input` is only part of the inputs where there is an instruction, so it comes after that layout.
        return dataclasses.replace(usual, required={**usual.required, "inputs": ("inputs",)}, layouts=layouts)

    def _instruction_layout(self, usual: Columns) -> Columns:
        """Alpaca's instruction, input and output, or Dolly's instruction, context and response."""
        required = {field: names for field, names in usual.required.items() if field != "inputs"}
        optional = dict(usual.optional)
        for fields in (required, optional):
            if "targets" in fields:
                fields["targets"] = self.column_names("targets", (*_USUAL_NAMES["targets"], "output", "response"))
        return Columns({_INSTRUCTION: ("instruction",)} | required, optional | {_CONTEXT: ("input", "context")})

    def items(self, record: Record, targets_optional: bool) -> Sequence[Item]:
        if self.fields.are_candidates:
            return self._ranked(record, targets_optional)
        items: list[Item] = []
        for pair in self._pairs(record, targets_optional):
            if self.fields.has_usual_targets:
                items += super().items(pair, targets_optional)
            else:
                items.append(self._answered(pair, targets_optional))
        return items

    def _ranked(self, record: Record, targets_optional: bool) -> Sequence[Item]:
        query = {field: record[field] for field in self.input_fields()}
        if all(map(is_blank, query.values())):
            if targets_optional:
                return [pair_item(record, "", None, {})]
            raise damaged("the query is empty")

        def fill(document: str) -> str:
            return self._inputs.fill(query | {ranking.DOCUMENT: document})

        return self.ranked_items(record, fill, targets_optional)

    def _answered(self, record: Record, targets_optional: bool) -> Item:
        """The inputs with each of the answers that the loss reads. Prediction reads none."""
        given = {field: record[field] for field in self.fields.targets if field in record}
        inputs, answers = chats.prompt_and_answers(record.get("inputs"), given)
        if self._inputs.fields == ["inputs"]:
            if inputs is None and "inputs" not in record:
                raise BadRecord("there is no column 'inputs' or 'prompt'", "Set COLUMNS = {'inputs': 'its name'}")
            record = {**record, "inputs": inputs}
        is_empty = self._inputs.is_blank(record)
        if targets_optional:
            return pair_item(record, "" if is_empty else self._inputs.fill(record), None, {})
        if is_empty:
            raise damaged(self._inputs.emptiness)
        return self.answered_item({**record, **answers}, self._inputs.fill(record))

    def _pairs(self, record: Record, targets_optional: bool) -> Sequence[Record]:
        """The record with the templates' fields, once for each of its examples."""
        if _CHAT in record:
            if targets_optional and is_blank(record[_CHAT]):
                return [{**record, "inputs": ""}]
            turns = chats.read_chat(record[_CHAT], record.get(_SYSTEM))
            pairs = [chats.last_exchange(turns)] if targets_optional else chats.exchanges(turns)
            return [{**record, "inputs": inputs, "targets": targets} for inputs, targets in pairs]
        if _INSTRUCTION in record:
            parts = {"instruction": record[_INSTRUCTION], "input": record.get(_CONTEXT)}
            texts = [as_text(part, name) for name, part in parts.items() if not is_blank(part)]
            return [{**record, "inputs": "\n".join(texts)}]
        chat = record.get(_INDEXED_CHAT)
        if isinstance(chat, list) and len(chat) > 2:
            raise UserError(
                f"COLUMNS pairs a chat's first turn with its last, which is wrong for one of {len(chat)} turns. "
                "Set COLUMNS = None: each of the assistant's turns then follows the turns before it."
            )
        return [record]

    def texts(self, record: Record, targets_optional: bool) -> tuple[str, str | None, Record]:
        if self._inputs.is_blank(record):
            raise damaged(self._inputs.emptiness)
        if self.list_targets == "sequence":
            inputs = self._inputs.fill({field: _joined(record[field], field) for field in self._inputs.fields})
        else:
            inputs = self._inputs.fill(record)
        fields = self._targets.fields
        if targets_optional and (any(field not in record for field in fields) or self._targets.is_blank(record)):
            return inputs, None, {}
        given = record[fields[0]] if len(fields) == 1 else None
        if isinstance(given, list):
            return inputs, *self._list_target(fields[0], given, targets_optional)
        if self.list_targets == "sequence":
            record = {field: _joined(record[field], field) for field in fields}
        return inputs, self._target(record), {}

    def _list_target(self, field: str, entries: list[Any], targets_optional: bool) -> tuple[str | None, Record]:
        is_in_doubt = len(entries) > 1 and self.list_targets is None
        if targets_optional and (is_in_doubt or not entries):
            return None, {}
        if not entries:
            raise _no_target(f"{field} is an empty list")
        if is_in_doubt:
            raise UserError(
                f"{self.source_name}: {field} is a list of {len(entries)} in some rows. Set LIST_TARGETS = 'sequence' "
                "if the model is to write all the entries in order, or 'references' if any one of them is right."
            )
        if self.list_targets == "sequence":
            words = [self._word(as_text(entry, field)) for entry in entries] if self.labels else entries
            return self._targets.fill({field: _joined(words, field)}), {}
        accepted = [self._target({field: entry}) for entry in entries]
        return accepted[0], {"references": accepted}

    def _target(self, record: Record) -> str:
        if self.labels:
            return self._word(self._targets.fill(record))
        if self._targets.is_blank(record):
            raise _no_target(self._targets.emptiness)
        return self._targets.fill(record)

    def _word(self, label: str) -> str:
        word = self._words.get(label_key(label))
        if word is None:
            raise UnknownLabel(
                f"the label is {label[:40]!r}, not one of {', '.join(self._words)}",
                "Correct the file, or add it to LABELS, which can be a dict from the value in the file to its word",
            )
        return word

    def metrics(
        self, examples: Sequence[Example], predictions: Sequence[str], scores: Sequence[Any] | None = None
    ) -> dict[str, float]:
        if not self.needs_predictions:
            return self.score_metrics(examples, scores)
        targets = references(self, examples, predictions)
        known = TEXT_METRICS | {"exact_match": functools.partial(exact_match, vocabulary=examples[0].vocabulary)}
        results: dict[str, float] = {}
        for name in self.metric_names:
            results |= known[name](targets, predictions)
        if self.labels and self.list_targets != "sequence":
            results |= classification(targets, predictions, set(self._words.values()))
        return results


def _joined(value: Any, field: str) -> Any:
    return " ".join(as_text(entry, field) for entry in value) if isinstance(value, list) else value


def _no_target(reason: str) -> BadRecord:
    return BadRecord(
        reason,
        "Give such rows a target, such as 'none' if that is their answer. Only if they are unlabelled, set "
        "SKIP_BAD_ROWS = True",
    )


def _indexed_chat(columns: Mapping[str, str | int]) -> str | None:
    """The name of the chat's column, if `columns` take its first turn for the inputs and its last for the targets."""
    match = re.fullmatch(r"([^.]+)\.0\.(content|value)", str(columns.get("inputs")))
    return match[1] if match and columns.get("targets") == f"{match[1]}.-1.{match[2]}" else None
