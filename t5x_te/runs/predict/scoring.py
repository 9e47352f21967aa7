"""The scores of examples: a target's log-likelihood, each answer's, or monoT5's score of each candidate."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from t5x_te.data.fields import Fields, relevance_ids
from t5x_te.data.vocabulary import Vocabulary
from t5x_te.decoding.predictor import OnBatch, Predictor
from t5x_te.decoding.weights import Weights
from t5x_te.runs.predict.text import targets_to_score
from t5x_te.tasks.task import Example


def score_examples(
    predictor: Predictor,
    weights: Weights,
    examples: Sequence[Example],
    fields: Fields,
    vocabulary: Vocabulary,
    fast_path: bool,
    on_batch: OnBatch,
) -> list[Any]:
    """A number for each example or, where `fields` have several targets, a list."""
    if not fields.has_several_targets:
        inputs = [example.inputs for example in examples]
        return predictor.score(weights, inputs, targets_to_score(examples), fast_path, on_batch)
    pairs = [pair for example in examples for pair in example.pairs]
    inputs = [ids for ids, _ in pairs]
    targets = [ids for _, ids in pairs]
    rival = None
    if fields.are_candidates:
        relevant, rival = relevance_ids(vocabulary)
        targets = [np.array([relevant])] * len(pairs)

    def on_pairs(done: int) -> None:
        on_batch(done * len(examples) // len(pairs))

    scores = iter(predictor.score(weights, inputs, targets, fast_path, on_pairs, rival) if pairs else ())
    return [list(itertools.islice(scores, len(example.pairs))) for example in examples]
