"""MultiNLI in T5's format, from GLUE's files, the original ones or Hugging Face's."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from t5x_te.data.records import BadRecord, Names, Record, Unlabelled, as_text, is_blank, label_key
from t5x_te.data.split import UnknownLabel
from t5x_te.tasks.pair_task import PairTask, references
from t5x_te.tasks.task import Example

LABELS = ("entailment", "neutral", "contradiction")
_SPELLINGS = {**dict(zip(LABELS, LABELS, strict=True)), **dict(zip("012", LABELS, strict=True)), "-": None, "-1": None}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Mnli(PairTask):
    name: str = "mnli"
    default_eval_split: ClassVar[str] = "validation_matched"

    def input_fields(self) -> Mapping[str, Names]:
        return {"premise": ("premise", "sentence1"), "hypothesis": ("hypothesis", "sentence2")}

    def target_fields(self) -> Mapping[str, Names]:
        return {"label": ("gold_label", "label")}

    def texts(self, record: Record, targets_optional: bool) -> tuple[str, str | None, Record]:
        label = None if targets_optional and is_blank(record.get("label")) else _label(record["label"])
        if label is None and not targets_optional:
            raise Unlabelled
        premise, hypothesis = (as_text(record[field], field).strip() for field in ("premise", "hypothesis"))
        if not premise or not hypothesis:
            raise BadRecord(f"the {'hypothesis' if premise else 'premise'} is empty")
        return f"mnli hypothesis: {hypothesis} premise: {premise}", label, {}

    def metrics(
        self, examples: Sequence[Example], predictions: Sequence[str], scores: Sequence[Any] | None = None
    ) -> dict[str, float]:
        """A prediction that is none of the three words is wrong, and is counted in `unparseable`."""
        labels = references(self, examples, predictions)
        guesses = [prediction.strip() for prediction in predictions]
        right = sum(guess == label for guess, label in zip(guesses, labels, strict=True))
        return {"accuracy": 100 * right / len(labels), "unparseable": sum(guess not in LABELS for guess in guesses)}


def _label(value: Any) -> str | None:
    """None where the annotators did not agree, or the label is withheld."""
    text = as_text(value, "label")
    spelling = text if text in _SPELLINGS else label_key(text)
    if spelling not in _SPELLINGS:
        raise UnknownLabel(f"the label is {text[:40]!r}, not one of {', '.join(LABELS)} (or 0, 1, 2 for those)")
    return _SPELLINGS[spelling]
