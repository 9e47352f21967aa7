"""A look at a split before any compilation: to check it, and for the report of --dry_run."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from t5x_te.data.fields import Compound
from t5x_te.data.index import Index
from t5x_te.data.packing import FEATURES, pack_groups, sizes_of
from t5x_te.data.round_trip import RoundTrip
from t5x_te.data.split import Item, RecordCounts, Scan, Split
from t5x_te.parallel.watchdog import Heartbeat
from t5x_te.tasks.encoder import TaskEncoder, count_unknown, side
from t5x_te.tasks.task import Encoded

_SHOWN_EXAMPLES = 3
_SHOWN_SEGMENTS = 3
_SHOWN_CHARACTERS = 300
_PACKED_TOGETHER = 8192  # Examples, since packing all at once takes quadratic time.
_PREPARED_EXAMPLES = 2048


@dataclasses.dataclass(frozen=True)
class Survey:
    """The start of a split, or examples from all over one that is stored as ids.

    Attributes:
      items, encoded: As text, and as ids that are not yet cut.
      total: About how many examples the split has; None if that cannot be told without reading it all.
    """

    encoder: TaskEncoder
    items: Sequence[Item]
    encoded: Sequence[Encoded]
    counts: RecordCounts
    total: float | None

    @classmethod
    def take(cls, split: Split, encoder: TaskEncoder, read: int, tokenise: int) -> "Survey":
        """Reads the first `read` characters, which finds their bad records, and tokenises the first `tokenise`.

        It reads on while some field has been in no record, as only the end can tell a misspelt key from a rare one.
        """
        scan = Scan(split)
        rng = np.random.default_rng(0)
        heartbeat = Heartbeat(f"Checking {split.name}")
        items: list[Item] = []
        encoded: list[Encoded] = []
        size = 0
        tokenised = 0
        for chunk in scan.chunks():
            size += sum(item.size for item in chunk)
            if tokenised < tokenise:
                encoded += encoder.whole(chunk, rng)
                items += chunk
                tokenised = size
            if absent := scan.counts.absent:
                heartbeat(f"none of {scan.counts.read:,} rows has {' or '.join(map(repr, absent))} so far")
            elif size >= min(read, encoder.task.most_surveyed):
                break
        if not encoded:
            raise split.nothing_usable(scan.counts)
        fraction = scan.fraction_read()
        total = len(encoded) * size / tokenised / fraction if fraction else None
        return cls(encoder, items, encoded, scan.counts, total)

    @classmethod
    def of_index(cls, index: Index, encoder: TaskEncoder) -> "Survey":
        numbers = np.linspace(0, index.count - 1, min(index.count, _PREPARED_EXAMPLES)).round().astype(np.int64)
        encoded: Any = index.load(numbers, numbers.astype(np.uint64) << 32)
        return cls(encoder, [], encoded, RecordCounts(), index.count)

    @property
    def is_whole(self) -> bool:
        return self.total == len(self.encoded)

    @functools.cached_property
    def round_trip(self) -> RoundTrip:
        if self.items:
            return self.encoder.round_trip(self.items, self.encoded)
        vocabulary = self.encoder.vocabulary
        inputs = side(self.encoded, "inputs")
        targets = [] if self.encoder.text_length else side(self.encoded, "targets")
        counts = RoundTrip.of_ids(vocabulary, inputs, targets)
        counts.count_stored(vocabulary, inputs, targets)
        return counts

    def count_sequences(self, pack: bool) -> int:
        if not pack or not self.encoder.lengths:
            return len(self.encoded)
        lengths = self.encoder.lengths
        sizes = np.minimum(sizes_of(self.encoded), [lengths[feature] for feature in FEATURES])
        groups = np.split(sizes, range(_PACKED_TOGETHER, len(sizes), _PACKED_TOGETHER))
        return sum(packing.num_sequences for packing in pack_groups(groups, lengths, self.encoder.task.fields))

    def describe(self, pack: bool, epochs: float | None) -> list[str]:
        lines = [self._size()]
        lines += [self._lengths(feature) for feature in FEATURES if side(self.encoded, feature)]
        unknown, total = count_unknown(self.encoded, self.encoder.vocabulary)
        lines.append(f"unknown tokens: {unknown:,} of {total:,} ({unknown / max(total, 1):.3%})")
        if changed := self.round_trip.changed:
            lines.append(f"targets that the vocabulary cannot write: {changed:,} ({changed / len(self.encoded):.2%})")
        if self.encoder.lengths and len(side(self.encoded, "targets")) == len(self.encoded):
            lines += self._fill(pack, self.count_sequences(pack))
        if epochs != 0:
            lines.append(f"epochs: {format_epochs(epochs)}")
        return lines + self._samples()

    def _size(self) -> str:
        count = len(self.encoded)
        skipped = f"; skipped {self.counts.skipped} in {self.counts.read:,} rows" if self.counts.skipped else ""
        if self.is_whole:
            return f"examples: {count:,}{skipped}"
        total = f"about {self.total:,.0f}" if self.total else f"more than {count:,}"
        which = f"the first {count:,}" if self.items else f"{count:,} of them"
        return f"examples: {total}; the figures below are for {which}{skipped}"

    def _lengths(self, feature: str) -> str:
        sizes = np.array([len(ids) for ids in side(self.encoded, feature)])
        p50, p90, p99 = np.percentile(sizes, (50, 90, 99), method="higher")
        text = f"{feature} length: median {p50}, 90% {p90}, 99% {p99}, longest {sizes.max()}"
        if not self.encoder.lengths:
            return text
        limit = self.encoder.lengths[feature]
        return f"{text}; truncated at {limit}: {(sizes > limit).sum():,} ({(sizes > limit).mean():.2%})"

    def _fill(self, pack: bool, sequences: int) -> list[str]:
        lengths = self.encoder.lengths or {}
        tokens = {f: sum(min(len(ids), lengths[f]) for ids in side(self.encoded, f)) for f in FEATURES}
        inputs, targets = (tokens[feature] / (sequences * lengths[feature]) for feature in FEATURES)
        kind = "fill without packing"
        if pack:
            kind = f"packing fill ({len(self.encoded) / sequences:.1f} examples per sequence)"
        lines = [f"{kind}: inputs {inputs:.1%}, targets {targets:.1%}"]
        if pack and inputs < 0.9 and targets > inputs and sequences > 10:
            better = 8 * int(np.ceil(1.3 * lengths["inputs"] * tokens["targets"] / max(tokens["inputs"], 1) / 8))
            lines.append(f"the targets fill up first: a targets length of {better} would fill the inputs")
        return lines

    def _samples(self) -> list[str]:
        """Decoded from the ids, so that they show what the model gets."""
        lines = []
        for number, example in enumerate(self.encoded[:_SHOWN_EXAMPLES], 1):
            for field, ids in self._named_segments(example):
                text = self.encoder.vocabulary.decode(ids)
                more = " ..." if len(text) > _SHOWN_CHARACTERS else ""
                lines.append(f"example {number} {field}: {text[:_SHOWN_CHARACTERS]!r}{more}")
            if isinstance(example, Compound):
                scalars = zip(self.encoder.task.fields.scalars, example.scalars, strict=False)
                lines += [f"example {number} {field}: {value:g}" for field, value in scalars]
        return lines

    def _named_segments(self, example: Encoded) -> list[tuple[str, np.ndarray]]:
        if not isinstance(example, Compound):
            sides = zip(FEATURES, example, strict=True)
            return [(feature, self.encoder.cut(ids, feature)) for feature, ids in sides if ids is not None]
        if self.encoder.lengths:
            example = self.encoder.cut_compound(example)
        fields = self.encoder.task.fields
        inputs, targets = example.segments()
        names = [fields.targets[place] for place in example.target_fields]
        if fields.are_candidates:
            return list(zip(names, inputs, strict=True))[:_SHOWN_SEGMENTS]
        return [("inputs", inputs[0]), *zip(names, targets, strict=True)]


def format_epochs(epochs: float | None) -> str:
    return "unknown, as its size is" if epochs is None else f"{epochs:,.{2 if epochs >= 0.1 else 5}f}"
