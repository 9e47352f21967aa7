"""Tokenises and cuts the examples that have several targets, or scalars."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from t5x_te.data.fields import Compound, Fields, relevance_ids
from t5x_te.data.vocabulary import Vocabulary

_FEWEST_CANDIDATE_TOKENS = 64  # Rather than cut candidates shorter, leave negatives out.


class Parts(NamedTuple):
    """The `targets` of such an example's `Item`: its answers, or its candidates in their template, and its scalars."""

    texts: Sequence[str]
    scalars: Sequence[float]


def encode(
    inputs: Sequence[np.ndarray],
    parts: Sequence[Parts | None],
    fields: Fields,
    vocabulary: Vocabulary,
    most: int | None,
) -> list[Compound | tuple[np.ndarray, None]]:
    """`inputs` are ids already, and stay alone where there are no parts. Of a text, `most` characters are tokenised."""
    distinct = list({text for entry in parts if entry for text in entry.texts})
    ids = dict(zip(distinct, vocabulary.encode_marked([shortened(text, most) for text in distinct]), strict=True))
    labels = np.array(relevance_ids(vocabulary) if fields.are_candidates else (), np.int32)

    def example(own: np.ndarray, entry: Parts) -> Compound:
        texts = [ids[text] for text in entry.texts]
        if not fields.are_candidates:
            return Compound.of([own], texts, scalars=entry.scalars)
        is_negative = np.minimum(np.arange(len(texts)), 1)
        return Compound.of(texts, labels[is_negative, None], is_negative, entry.scalars)

    return [example(own, entry) if entry else (own, None) for own, entry in zip(inputs, parts, strict=True)]


def shortened(text: str, most: int | None) -> str:
    """At most so many characters, with the text's end, which may be a template's."""
    return text if most is None or len(text) <= most else text[: most - most // 64] + text[-(most // 64) :]


def cut(
    example: Compound, lengths: Mapping[str, int], cut_to: Callable[[np.ndarray, int, str], np.ndarray], kept_end: int
) -> Compound:
    """The example within a sequence's lengths. The longest segments of each side are cut, all to one length.

    Args:
      cut_to: Cuts a segment's ids to a length, on the side that is named.
      kept_end: The tokens at the end of each candidate that `cut_to` keeps.
    """
    inputs, targets = example.segments()
    if len(inputs) > 1:
        count = min(len(inputs), lengths["targets"])
        fewest = max(_FEWEST_CANDIDATE_TOKENS, 2 * kept_end)
        while count > 2 and _common_length(inputs[:count], lengths["inputs"]) < fewest:
            count -= 1
        inputs = inputs[:count]
        targets = targets[:count]
    sides = []
    for feature, segments in (("inputs", inputs), ("targets", targets)):
        length = _common_length(segments, lengths[feature])
        sides.append([cut_to(ids, int(length), feature) if len(ids) > length else ids for ids in segments])
    return Compound.of(sides[0], sides[1], example.target_fields[: len(targets)], example.scalars)


def _common_length(segments: Sequence[np.ndarray], total: int) -> float:
    """The greatest length at which cut segments have no more than `total` tokens. Infinite if none need be cut."""
    for shorter, size in enumerate(sorted(map(len, segments))):
        share = total // (len(segments) - shorter)
        if size > share:
            return share
        total -= size
    return np.inf
