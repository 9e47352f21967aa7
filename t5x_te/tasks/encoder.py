"""Tokenises a task's items, cuts them to length, and counts the text that is lost."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from t5x_te.data.fields import PAIR, Compound
from t5x_te.data.packing import FEATURES, Pair, sizes_of
from t5x_te.data.round_trip import RoundTrip
from t5x_te.data.split import Item, Uniform
from t5x_te.data.vocabulary import Vocabulary
from t5x_te.errors import UserError
from t5x_te.tasks import compound
from t5x_te.tasks.data_checks import LENGTH_MACROS, DataChecks, Tolerance
from t5x_te.tasks.pair_task import PairTask
from t5x_te.tasks.span_corruption import SpanCorruption
from t5x_te.tasks.task import Encoded, Example, Lengths, Task


@dataclasses.dataclass(frozen=True)
class TaskEncoder:
    """A task with a vocabulary and lengths, as `data.split.ExampleEncoder` describes it.

    Shares are judged before a run, of a whole split. Here `checks` only stop at the first loss where none may be.
    """

    task: Task
    vocabulary: Vocabulary
    lengths: Lengths | None
    checks: DataChecks

    def whole(self, items: Sequence[Item], rng: np.random.Generator) -> list[Encoded]:
        return self.task.encode(items, self.vocabulary, self.lengths, rng)

    def pairs(self, items: Sequence[Item], rng: np.random.Generator) -> list[Pair]:
        """For the loss: both sides cut to length."""
        encoded = self.whole(items, rng)
        self._check_if_strict(items, encoded, FEATURES)
        return self.truncate(encoded)

    @functools.cached_property
    def text_length(self) -> int | None:
        return self.task.text_length(self.vocabulary, self.lengths) if isinstance(self.task, SpanCorruption) else None

    def ids(self, items: Sequence[Item]) -> tuple[Mapping[str, Sequence[np.ndarray]], RoundTrip]:
        if self.text_length:
            texts = [item.inputs for item in items]
            ids = self.vocabulary.encode_all(texts)
            counts = RoundTrip.of_ids(self.vocabulary, ids, [])
            counts.count_inputs(self.vocabulary, texts, ids)
            return {"text": ids}, counts
        encoded = self.whole(items, np.random.default_rng(0))
        names = FEATURES if self.task.fields == PAIR else Compound._fields
        columns = {name: [example[place] for example in encoded] for place, name in enumerate(names)}
        return columns, self.round_trip(items, encoded)

    def round_trip(self, items: Sequence[Item], encoded: Sequence[Encoded]) -> RoundTrip:
        """Of the items, from which `whole` made `encoded`. Each of several targets counts as an example."""
        if self.text_length:
            return self.ids(items)[1]
        if self.task.fields != PAIR:
            items, encoded = self._as_pairs(items, encoded)
        inputs = side(encoded, "inputs")
        targets = [pair[0][:0] if pair[1] is None else pair[1] for pair in encoded]
        counts = RoundTrip.of_ids(self.vocabulary, inputs, targets)
        if isinstance(self.task, PairTask):
            most = self.task.longest_text(self.lengths)
            counts.count_inputs(self.vocabulary, [item.inputs[:most] for item in items], inputs)
            texts = [item.targets[:most] for item in items if item.targets is not None]
            counts.count_targets(self.vocabulary, texts, side(encoded, "targets"))
        return counts

    def truncate(self, pairs: list[Any]) -> list[Pair]:
        assert self.lengths
        most = self.lengths["inputs"], self.lengths["targets"]
        long = [index for index, pair in enumerate(pairs) if len(pair[0]) > most[0] or len(pair[1]) > most[1]]
        if long and self.checks.tolerance is Tolerance.NONE:
            self.checks.check_lengths([sizes_of(pairs)], FEATURES)
        for index in long:
            pair = pairs[index]
            if isinstance(pair, Compound):
                pairs[index] = self.cut_compound(pair)
            else:
                pairs[index] = self.cut(pair[0], "inputs"), self.cut(pair[1], "targets")
        return pairs

    def denoise(self, texts: np.ndarray, uniform: Uniform) -> list[Pair]:
        assert isinstance(self.task, SpanCorruption)
        return self.task.denoise(texts, self.vocabulary, self.lengths, uniform)

    def examples(self, items: Sequence[Item], rng: np.random.Generator) -> list[Example]:
        """For prediction and scoring: the targets stay whole."""
        encoded = self.whole(items, rng)
        self._check_if_strict(items, encoded, ["inputs"])
        return self.task.examples(items, list(map(self._with_inputs_cut, encoded)), self.vocabulary)

    def check(self) -> None:
        """Refuses settings that cannot work together."""
        self.task.check(self.vocabulary, self.lengths)
        fields = self.task.fields
        if not (self.lengths and fields.has_several_targets):
            return
        least = {"inputs": 2 * (self._kept_end + 1) if fields.are_candidates else 1, "targets": len(fields.targets)}
        for feature in FEATURES:
            if self.lengths[feature] < least[feature]:
                raise UserError(
                    f"{LENGTH_MACROS[feature]} is {self.lengths[feature]}, which cannot hold "
                    f"{' and '.join(fields.targets)} together. Raise it, or set it to 'auto'."
                )

    def cut(self, ids: np.ndarray, feature: str) -> np.ndarray:
        if self.lengths is None or len(ids) <= self.lengths[feature]:
            return ids
        return self._cut_to(ids, self.lengths[feature], feature)

    def cut_compound(self, example: Compound) -> Compound:
        assert self.lengths
        return compound.cut(example, self.lengths, self._cut_to, self._kept_end)

    def _cut_to(self, ids: np.ndarray, length: int, feature: str) -> np.ndarray:
        kept = ids[:length].copy()
        if feature == "inputs" and self._kept_end:
            kept[-self._kept_end :] = ids[-self._kept_end :]
        elif self.task.cuts_keep_eos:
            kept[-1] = self.vocabulary.eos_id
        return kept

    @functools.cached_property
    def _kept_end(self) -> int:
        """The tokens of the template's end with EOS, or 0 if no more than EOS need be kept."""
        end = self.task.template_end()
        return len(self.vocabulary.encode(end)) + 1 if end else 0

    def _with_inputs_cut(self, example: Encoded) -> Encoded:
        """A prediction has a sequence for each segment."""
        if not isinstance(example, Compound):
            return self.cut(example[0], "inputs"), example[1]
        inputs, targets = example.segments()
        return Compound.of([self.cut(ids, "inputs") for ids in inputs], targets, example.target_fields, example.scalars)

    def _as_pairs(self, items: Sequence[Item], encoded: Sequence[Encoded]) -> tuple[list[Item], list[Encoded]]:
        pair_items = []
        pairs: list[Encoded] = []
        for item, example in zip(items, encoded, strict=True):
            if not isinstance(example, Compound):
                pair_items.append(item)
                pairs.append(example)
            elif self.task.fields.are_candidates:
                pair_items += [Item(0, text) for text in item.targets.texts]
                pairs += [(ids, None) for ids in example.segments()[0]]
            else:
                pair_items += [Item(0, item.inputs, text) for text in item.targets.texts]
                pairs += example.pairs()
        return pair_items, pairs

    def _check_if_strict(self, items: Sequence[Item], encoded: Sequence[Encoded], cut: Sequence[str]) -> None:
        if self.checks.tolerance is Tolerance.NONE:
            self.checks.check_text(self.round_trip(items, encoded))
            self.checks.check_lengths([encoded_sizes(encoded, by_segment="targets" not in cut)], cut)


def encoded_sizes(encoded: Sequence[Encoded], by_segment: bool = False) -> np.ndarray:
    """As `sizes_of`, with 0 where there are no targets. `by_segment` measures the pairs that a `Compound` holds."""
    if by_segment:
        encoded = [pair for e in encoded for pair in (e.pairs() if isinstance(e, Compound) else [e])]
    return sizes_of((pair[0], () if pair[1] is None else pair[1]) for pair in encoded)


def side(encoded: Sequence[Encoded], feature: str) -> list[np.ndarray]:
    index = FEATURES.index(feature)
    return [pair[index] for pair in encoded if pair[index] is not None]


def count_unknown(encoded: Sequence[Encoded], vocabulary: Vocabulary) -> tuple[int, int]:
    """Unknown tokens, and all tokens."""
    tokens = np.concatenate([np.zeros(0, np.int32), *side(encoded, "inputs"), *side(encoded, "targets")])
    return int(np.count_nonzero(tokens == vocabulary.unk_id)), len(tokens)
