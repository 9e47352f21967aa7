"""SQuAD v1.1 and v2.0 in T5's format, from the original nested files or from flat rows."""

import dataclasses
import json
import re
import string
from collections.abc import Mapping, Sequence
from typing import Any

from t5x_te.data.records import BadRecord, Names, Record, as_text, is_blank
from t5x_te.tasks import metrics
from t5x_te.tasks.pair_task import PairTask, references
from t5x_te.tasks.task import Example

NO_ANSWER = "unanswerable"  # The target where the paragraph has no answer, as in Flan.

_CONTEXT = " context: "
_PUNCTUATION = re.compile(f"([{re.escape(string.punctuation)}])")


def space_punctuation(text: str) -> str:
    return " ".join(" ".join(_PUNCTUATION.split(text)).split())


def paragraph_of(inputs: str) -> str:
    """The context in an example's inputs. A question cannot hold the mark, as its colons are spaced."""
    return inputs.partition(_CONTEXT)[2]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Squad(PairTask):
    name: str = "squad"

    def input_fields(self) -> Mapping[str, Names]:
        return {"question": ("question",), "context": ("context",)}

    def target_fields(self) -> Mapping[str, Names]:
        return {"answers": ("answers", "answers.text", "answer", "answer_text")}

    def texts(self, record: Record, targets_optional: bool) -> tuple[str, str | None, Record]:
        answers = [] if targets_optional and is_blank(record.get("answers")) else _answers(record["answers"])
        question, context = (space_punctuation(as_text(record[field], field)) for field in ("question", "context"))
        if not question or not context:
            raise BadRecord(f"the {'context' if question else 'question'} is empty")
        targets = None
        if answers:
            targets = space_punctuation(answers[0])
        elif not targets_optional:
            targets = NO_ANSWER
        return f"question: {question}{_CONTEXT}{context}", targets, {"answers": answers}

    def metrics(
        self, examples: Sequence[Example], predictions: Sequence[str], scores: Sequence[Any] | None = None
    ) -> dict[str, float]:
        """`em` and `f1` are T5's, against answers spaced as the model learns to write them.

        The official script deletes punctuation, so that against the raw answers "24 - 10" is two words and "24-10"
        one: `em_raw` and `f1_raw` are lower by several points.

        As in v2.0's script, a question with no answer scores 100 if the prediction says so or is empty, and else 0.
        """
        references(self, examples, predictions)
        raw = [example.record["answers"] or [NO_ANSWER] for example in examples]
        predictions = [
            prediction if example.record["answers"] else _as_abstention(prediction)
            for example, prediction in zip(examples, predictions, strict=True)
        ]
        em, f1 = metrics.squad([list(map(space_punctuation, answers)) for answers in raw], predictions)
        em_raw, f1_raw = metrics.squad(raw, predictions)
        return {"em": em, "f1": f1, "em_raw": em_raw, "f1_raw": f1_raw}


def _as_abstention(prediction: str) -> str:
    """All of `NO_ANSWER` or none of it, as there is no partial credit."""
    exact_match, _ = metrics.squad([[NO_ANSWER, ""]], [prediction])
    return NO_ANSWER if exact_match else ""


def _answers(value: Any) -> list[str]:
    """Takes {"text": [...]}, [{"text": ...}], a list of texts, one text, or any of them as JSON in a table's cell."""
    if isinstance(value, str) and re.match(r"""\s*(\{\s*["']|\[\s*[\]{"'])""", value):
        try:
            value = json.loads(value, parse_float=str)
        except (ValueError, RecursionError):
            raise BadRecord(f"answers is {value[:60]!r}, which is neither plain text nor JSON") from None
    if isinstance(value, Mapping):
        value = value.get("text")
    entries = value if isinstance(value, list) else [value]
    answers = [as_text(entry.get("text") if isinstance(entry, Mapping) else entry, "answers") for entry in entries]
    if not all(map(str.strip, answers)):
        raise BadRecord("an answer is empty")
    return answers
