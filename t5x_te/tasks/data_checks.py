"""Whether a model can learn and read a split as it is tokenised and cut. Small losses are logged; large ones stop."""

import dataclasses
import enum
from collections.abc import Iterable, Mapping, Sequence
from typing import NoReturn

import numpy as np

from t5x_te.data.fields import Fields
from t5x_te.data.packing import FEATURES
from t5x_te.data.round_trip import RoundTrip, comparable, lost_pieces, returned, survives
from t5x_te.data.split import MOST_LOST_SHARE, Notices
from t5x_te.data.tokenizer import with_tokens
from t5x_te.data.vocabulary import Vocabulary
from t5x_te.errors import UserError

MOST_CUT_UNASKED = 0.01  # Of the examples, at a length that the user has not set.

_MOST_ADDED_TOKENS = 100
LENGTH_MACROS = {"inputs": "INPUT_LENGTH", "targets": "TARGET_LENGTH"}
_OTHER_VOCABULARY = "a model whose vocabulary has this text, such as google/byt5-small, which has all"


class Tolerance(enum.Enum):
    """How much of the text may be lost."""

    NONE = enum.auto()
    SMALL = enum.auto()
    ANY = enum.auto()


@dataclasses.dataclass(frozen=True)
class DataChecks:
    """The checks of one task's split.

    Attributes:
      name: Of the task and split, for messages.
      added_tokens: ADD_TOKENS as it stands, which a new list must keep.
      has_labels: The task names its labels.
    """

    name: str
    vocabulary: Vocabulary
    lengths: Mapping[str, int] | None
    auto_lengths: Sequence[str]
    tolerance: Tolerance
    added_tokens: Sequence[str]
    has_labels: bool
    notices: Notices
    fields: Fields

    def check_lengths(self, sizes: Iterable[np.ndarray], features: Sequence[str], training: bool = False) -> None:
        """`sizes` are blocks of [examples, 2] tokens, and `features` the sides that get cut."""
        if not self.lengths:
            return
        limits = [self.lengths[feature] for feature in FEATURES]
        examples = 0
        cut = np.zeros(2, np.int64)
        longest = np.zeros(2, np.int64)
        for block in filter(len, sizes):
            examples += len(block)
            cut += (block > limits).sum(axis=0)
            longest = np.maximum(longest, block.max(axis=0))

        problems = []
        settings = []
        for feature, limit, count, most in zip(FEATURES, limits, cut.tolist(), longest.tolist(), strict=True):
            if feature not in features or not count:
                continue
            problem = (
                f"the {feature} of {_share(count, examples)} are truncated at {limit:,} tokens, from up to {most:,}"
            )
            if self._is_shared(feature) and "targets" in features:
                problem += f" for {' and '.join(self.fields.targets)} together"
            if self._refuses(count, examples * self._most_cut(feature, training)):
                problems.append(problem)
                settings.append(f"{LENGTH_MACROS[feature]} = {-(-most // 8) * 8}")
            else:
                self._inform(problem, topic=f"{feature} {limit}")
        if problems:
            self._stop(", and ".join(problems), f"Set {' and '.join(settings)}")

    def _most_cut(self, feature: str, training: bool) -> float:
        """To set a length is to ask for inputs to be cut. Cut targets teach a model to stop in mid-sentence.

        A length that candidates share may have been meant for each.
        """
        if feature in self.auto_lengths:
            return MOST_CUT_UNASKED
        return MOST_LOST_SHARE if training and (feature == "targets" or self._is_shared(feature)) else 1

    def _is_shared(self, feature: str) -> bool:
        return self.fields.are_candidates if feature == "inputs" else self.fields.has_several_targets

    def check_text(self, counts: RoundTrip, training: bool = False) -> None:
        """Targets are judged only for `training`, since metrics compare with the text as it was given."""
        most = counts.examples * MOST_LOST_SHARE
        if counts.unreadable:
            text = counts.first_unreadable
            problem = (
                f"the inputs of {_share(counts.unreadable, counts.examples)} are largely unknown to the vocabulary, "
                f"such as {text[:60]!r}, which the model reads as {returned(self.vocabulary, text)[:60]!r}"
            )
            if self._refuses(counts.unreadable, most):
                self._stop(problem, f"Use {_OTHER_VOCABULARY}")
            self._inform(problem, topic="unreadable")
        if counts.padded:
            padding = self.vocabulary.pieces[self.vocabulary.pad_id]
            problem = f"{_share(counts.padded, counts.examples)} hold the padding token {padding!r}, which is not read"
            if self._refuses(counts.padded, most):
                self._stop(problem, "Remove it from the text")
            self._inform(problem, topic="padding")
        if counts.changed and (training or self.tolerance is Tolerance.NONE):
            self._check_targets(counts)
        if counts.unknown and self.tolerance is Tolerance.NONE:
            self._stop(
                f"{_share(counts.unknown, counts.examples)} have text that is unknown to the vocabulary, such as "
                f"{counts.first_unknown!r}",
                "Replace it, or add it with ADD_TOKENS",
            )

    def _check_targets(self, counts: RoundTrip) -> None:
        if problem := self._problem_of_labels(counts):
            most = 0.0
        else:
            most = 0 if self.tolerance is Tolerance.NONE else counts.examples * MOST_LOST_SHARE
            problem = f"the vocabulary cannot write the targets of {_share(counts.changed, counts.examples)}"
            if counts.samples:
                problem += f": {self._change(counts.samples[0])}"
        if self._refuses(counts.changed, most):
            self._stop(problem, self._fix_of_targets(counts, most))
        self._inform(problem, topic="targets")

    def _problem_of_labels(self, counts: RoundTrip) -> str:
        """A class that can never be predicted counts however rare it is. Targets that repeat are taken for labels."""
        labels = counts.labels or []
        if not self.has_labels and counts.examples < 2 * len(labels):
            return ""
        label_of: dict[str, str] = {}
        for label in labels:
            written = returned(self.vocabulary, label)
            other = label_of.setdefault(comparable(written), label)
            if comparable(other) != comparable(label):
                return f"the labels {other!r} and {label!r} both become {written!r} in the vocabulary"
        if self.has_labels and counts.samples:
            return f"the vocabulary cannot write a label: {self._change(counts.samples[0])}"
        return ""

    def _change(self, text: str) -> str:
        """The text and what comes back, from shortly before their first difference."""
        written = comparable(returned(self.vocabulary, text))
        text = comparable(text)
        same = next(n for n in range(len(text) + 1) if text[: n + 1] != written[: n + 1] or n == len(text))
        shown = slice(max(same - 30, 0), same + 30)
        return f"{text[shown]!r} becomes {written[shown]!r}"

    def _fix_of_targets(self, counts: RoundTrip, most: float) -> str:
        """Tokens are offered only once they have been tried on the samples. `most` examples may stay changed."""
        if not counts.samples:
            return "Run `prepare` into a new folder, which names the ADD_TOKENS that they need"
        tokens = sorted(counts.lost, key=lambda piece: (-counts.lost[piece], piece))
        left_out = sum(counts.lost[piece] for piece in tokens[_MOST_ADDED_TOKENS:])
        tokens = tokens[:_MOST_ADDED_TOKENS]
        if tokens and left_out <= most:
            grown = with_tokens(self.vocabulary, tokens)
            tried = [text for text in counts.samples if set(lost_pieces(self.vocabulary, text)) <= set(tokens)]
            failures = sum(not survives(grown, text) for text in tried)
            if left_out + counts.changed * failures / len(counts.samples) <= most:
                return f"Set ADD_TOKENS = {list(dict.fromkeys([*self.added_tokens, *sorted(tokens)]))}"
        return f"Added tokens cannot mend that. Correct the text, or use {_OTHER_VOCABULARY}"

    def _refuses(self, count: int, most: float) -> bool:
        return self.tolerance is Tolerance.NONE or (self.tolerance is Tolerance.SMALL and count > most)

    def _stop(self, problem: str, fix: str) -> NoReturn:
        accept = "STRICT_DATA = False" if self.tolerance is Tolerance.NONE else "ALLOW_DATA_LOSS = True"
        raise UserError(f"{self.name}: {problem}. {fix}. To accept the loss instead, set {accept}.")

    def _inform(self, problem: str, topic: str) -> None:
        self.notices.inform(f"{self.name}: {problem}.", f"{self.name} {topic}")


def _share(count: int, examples: int) -> str:
    return f"{count:,} of {examples:,} examples checked ({count / examples:.1%})"
