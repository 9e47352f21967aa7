"""Derives preference pairs from MNLI's labels, and paragraphs to rank from SQuAD's questions."""

import argparse
import collections
import gzip
import json
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any

Row = dict[str, Any]

_ANSWERS = ("yes", "maybe", "no")  # For entailment, neutral and contradiction.
_LONGEST_PARAGRAPH = 600  # Characters, so that the run takes minutes on a CPU.
_NEGATIVES = {"train": 3, "validation": 4}


def preferences(rows: list[Row], rng: random.Random) -> Iterator[Row]:
    """The label's word is chosen, and one of the other two is rejected."""
    for row in rows:
        premise = row["premise"].strip()
        hypothesis = row["hypothesis"].strip()
        chosen = _ANSWERS[row["label"]]
        yield {
            "prompt": f"Premise: {premise} Hypothesis: {hypothesis} Does the premise entail the hypothesis?",
            "chosen": chosen,
            "rejected": rng.choice([answer for answer in _ANSWERS if answer != chosen]),
        }


def candidates(rows: list[Row], negatives: int, rng: random.Random) -> Iterator[Row]:
    """A question's own paragraph is its positive, and others of the same article are its negatives."""
    rows = [row for row in rows if len(row["context"]) <= _LONGEST_PARAGRAPH]
    articles = collections.defaultdict(set)
    for row in rows:
        articles[row["title"]].add(row["context"])
    for row in rows:
        others = sorted(articles[row["title"]] - {row["context"]})
        if len(others) >= negatives:
            yield {"query": row["question"], "positive": row["context"], "negatives": rng.sample(others, negatives)}


def _read(path: Path) -> list[Row]:
    with gzip.open(path, "rt", encoding="utf-8") as lines:
        return [json.loads(line) for line in lines]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=("preferences", "candidates"))
    parser.add_argument("data", type=Path, help="the folder that holds mnli/ and squad/")
    parser.add_argument("output", type=Path, help="receives train.jsonl and validation.jsonl")
    arguments = parser.parse_args()

    arguments.output.mkdir(parents=True, exist_ok=True)
    for split in ("train", "validation"):
        rng = random.Random(0)
        if arguments.kind == "preferences":
            name = "validation_matched" if split == "validation" else split
            rows = preferences(_read(arguments.data / "mnli" / f"{name}.jsonl.gz"), rng)
        else:
            rows = candidates(_read(arguments.data / "squad" / f"{split}.jsonl.gz"), _NEGATIVES[split], rng)
        (arguments.output / f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


if __name__ == "__main__":
    main()
