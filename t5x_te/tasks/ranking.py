"""A query with documents to rank, as monoT5 reads them, and the metrics of a ranking."""

import collections
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from t5x_te.data.packing import MAX_SEGMENTS
from t5x_te.data.records import BadRecord, Record, as_text, damaged, is_blank
from t5x_te.tasks.cells import as_list, is_list

TEMPLATE = "Query: {query} Document: {document} Relevant:"
DOCUMENT = "document"
USUAL_NAMES = {
    "query": ("query", "question", "anchor"),
    "positive": ("positive", "positives", "pos", "positive_passages"),
    "negatives": ("negatives", "negative", "neg", "negative_passages", "negative_1"),
    DOCUMENT: ("document", "documents", "passage", "passages"),
}
NUMBERED_NEGATIVES = {f"{{negative {number}}}": (f"negative_{number}",) for number in range(1000)}

_MOST_NEGATIVES = MAX_SEGMENTS - 1
_CUT_OFF = 10


def prompt(query: str, document: str) -> str:
    return TEMPLATE.format(query=query, document=document)


def labelled_lists(record: Record) -> list[list[str]]:
    """Lists that each have a positive and then negatives. Several positives, or very many negatives, make several."""
    positives = _distinct(_documents(record["positive"], "positive"))
    negatives = [text for text in _distinct(_negatives(record)) if text not in positives]
    if not positives or not negatives:
        raise damaged("there is no negative that differs from the positive" if positives else "positive is empty")
    starts = range(0, len(negatives), _MOST_NEGATIVES)
    return [[positive, *negatives[start : start + _MOST_NEGATIVES]] for positive in positives for start in starts]


def documents_to_score(record: Record) -> tuple[list[str], Record]:
    """The record's documents or else its positives and then its negatives; and those as its example keeps them."""
    if DOCUMENT in record:
        texts = _documents(record[DOCUMENT], DOCUMENT)
        if not is_list(record[DOCUMENT]):
            return texts, {DOCUMENT: next(iter(texts), "")}
    elif "positive" in record or "negatives" in record:
        texts = _documents(record.get("positive"), "positive") + _negatives(record)
    else:
        raise BadRecord("there is no column 'document' to score", "Set COLUMNS = {'document': 'its name'}")
    return texts, {"documents": texts}


def _negatives(record: Record) -> list[str]:
    numbered = [record[field] for field in record if field in NUMBERED_NEGATIVES]
    values = numbered if record.get("negatives") in numbered else [record.get("negatives"), *numbered]
    return [text for value in values for text in _documents(value, "negatives")]


def _documents(value: Any, field: str) -> list[str]:
    return [] if is_blank(value) else [_document(entry, field) for entry in as_list(value, field)]


def _document(entry: Any, field: str) -> str:
    """A text, or an object with `text` and perhaps `title`, as in BEIR and Tevatron."""
    parts = [entry.get("title"), entry["text"]] if isinstance(entry, Mapping) and "text" in entry else [entry]
    return " ".join(as_text(part, field) for part in parts if not is_blank(part))


def _distinct(texts: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(filter(None, texts)))


def metrics(
    queries: Sequence[str], documents: Sequence[Sequence[str]], scores: Sequence[Sequence[float]]
) -> dict[str, float]:
    """Means over the distinct queries, from 0 to 100. Each list begins with a positive, which loses any tie."""
    scored: dict[str, dict[str, float]] = collections.defaultdict(dict)
    positives = collections.defaultdict(set)
    for query, texts, values in zip(queries, documents, scores, strict=True):
        scored[query].update(zip(texts, values, strict=True))
        positives[query].add(texts[0])

    found = collections.defaultdict(list)
    for query, by_text in scored.items():
        ranked = sorted((-score, text in positives[query]) for text, score in by_text.items())
        ranks = 1 + np.flatnonzero([is_positive for _, is_positive in ranked])
        best_ranks = 1 + np.arange(len(ranks))
        for suffix, depth in (("", len(ranked)), (f"_at_{_CUT_OFF}", _CUT_OFF)):
            found[f"mrr{suffix}"].append(1 / ranks[0] if ranks[0] <= depth else 0)
            found[f"ndcg{suffix}"].append(_discounted_gain(ranks, depth) / _discounted_gain(best_ranks, depth))
    return {name: 100 * float(np.mean(values)) for name, values in found.items()} | {"queries": len(scored)}


def _discounted_gain(ranks: np.ndarray, depth: int) -> float:
    return float(np.sum(1 / np.log2(1 + ranks[ranks <= depth])))
