"""A Task from seqio's registry, with its own preprocessing, vocabulary, postprocessor and metrics."""

import dataclasses
import functools
import logging
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from t5x_te.data.files import Found
from t5x_te.data.records import Record
from t5x_te.data.split import Item
from t5x_te.data.tensorflow_setup import INSTALL_T5, import_seqio
from t5x_te.data.tensorflow_sources import convert_vocabulary, may_have_split, seqio_shards, to_python
from t5x_te.data.vocabulary import Vocabulary
from t5x_te.errors import UserError, suggest
from t5x_te.tasks.mixture import Mixture
from t5x_te.tasks.task import Encoded, Example, Lengths, Task

_log = logging.getLogger(__name__)


def from_registry(name: str, use_cached: bool) -> "SeqioTask | Mixture":
    seqio = import_seqio()
    if name not in seqio.MixtureRegistry.names():
        task = SeqioTask(name, use_cached)
        _ = task.registered
        return task
    mixture = seqio.MixtureRegistry.get(name)
    try:
        rates = [float(mixture.get_rate(task)) for task in mixture.tasks]
    except (ValueError, AssertionError) as error:
        raise UserError(f"The seqio mixture {name} cannot work out its rates: {error}") from error
    return Mixture([SeqioTask(task.name, use_cached) for task in mixture.tasks], rates, name)


@dataclasses.dataclass(frozen=True)
class SeqioTask(Task):
    """Attributes:
    use_cached: Read what seqio's `cache_tasks_main` wrote, if the task has a `CacheDatasetPlaceholder`.
    """

    name: str
    use_cached: bool = False
    cuts_keep_eos: ClassVar[bool] = False  # Where the task wants that, it has `append_eos_after_trim`.
    most_surveyed: ClassVar[float] = 1 << 20  # Reading is preprocessing here, in TensorFlow, and may have no end.

    @functools.cached_property
    def registered(self) -> Any:
        seqio = import_seqio()
        if self.name not in seqio.TaskRegistry.names():
            known = [*seqio.TaskRegistry.names(), *seqio.MixtureRegistry.names()]
            raise UserError(
                f"No seqio task is called {self.name!r}.{suggest(self.name, known)} "
                "Import the module that registers it in the gin file, or set MIXTURE_OR_TASK_MODULE. "
                f"For those of t5.data.mixtures, run `{INSTALL_T5}`."
            )
        task = seqio.TaskRegistry.get(self.name)
        # Pre-training tasks often declare only targets, and make their inputs of them in a preprocessor.
        if "targets" not in task.output_features:
            raise UserError(
                f"The seqio task {self.name} has the features {', '.join(task.output_features)}, "
                "but an encoder-decoder model needs inputs and targets."
            )
        return task

    @property
    def needs_predictions(self) -> bool:
        return bool(self.registered.predict_metric_fns or self._metric_objects("PREDICTION"))

    @property
    def needs_scores(self) -> bool:
        return bool(self.registered.score_metric_fns or self._metric_objects("SCORE"))

    def own_vocabulary(self) -> Vocabulary | None:
        return self._vocabulary

    @functools.cached_property
    def _vocabulary(self) -> Vocabulary | None:
        features = self.registered.output_features
        declared = features.get("inputs", features["targets"]), features["targets"]
        inputs, targets = (convert_vocabulary(feature.vocabulary) for feature in declared)
        if inputs != targets:
            raise UserError(f"The seqio task {self.name} has two vocabularies, but T5 has one embedding. Use one.")
        return targets

    def check(self, vocabulary: Vocabulary, lengths: Lengths | None) -> None:
        own = self._vocabulary
        # Sentinels only extend a vocabulary, and tasks that do not use them often leave them out.
        if own is not None and not (vocabulary.extends(own) or own.extends(vocabulary)):
            raise UserError(
                f"The seqio task {self.name} tokenises with {own!r}, but the model has {vocabulary!r}. "
                "Give both the same vocabulary."
            )
        if self.registered.predict_with_aux_metric_fns or self._metric_objects("PREDICTION_WITH_AUX"):
            _log.warning("Metrics of %s that take aux_values are not computed.", self.name)

    def has_split(self, split: str) -> bool:
        return may_have_split(self.registered, split)

    def find(self, split: str, lengths: Lengths | None, targets_optional: bool, other_columns: bool) -> Found:
        return Found(seqio_shards(self.registered, split, lengths, self.use_cached))

    def items(self, record: Record, targets_optional: bool) -> Sequence[Item]:
        inputs = record.get("inputs")
        targets = record.get("targets")
        if not isinstance(inputs, np.ndarray) or inputs.dtype.kind not in "iu":
            raise UserError(
                f"The examples of the seqio task {self.name} have no tokenised inputs, which an encoder-decoder "
                "model needs. Declare the feature, or make it in a preprocessor such as span corruption."
            )
        if targets is None and not targets_optional:
            raise UserError(f"The examples of the seqio task {self.name} have no targets. Use infer for such data.")
        return (Item(4 * (len(inputs) + (0 if targets is None else len(targets))) + 1, inputs, targets, record),)

    def encode(
        self, items: Sequence[Item], vocabulary: Vocabulary, lengths: Lengths | None, rng: np.random.Generator
    ) -> list[Encoded]:
        return [(item.inputs, item.targets) for item in items]

    def examples(self, items: Sequence[Item], encoded: Sequence[Encoded], vocabulary: Vocabulary) -> list[Example]:
        def text(record: Record, feature: str) -> Any:
            if f"{feature}_pretokenized" in record:
                return to_python(record[f"{feature}_pretokenized"])
            return vocabulary.decode(record[feature]) if feature in record else None

        examples = []
        for item, pair in zip(items, encoded, strict=True):
            kept = {key: to_python(value) for key, value in item.record.items() if key not in ("inputs", "targets")}
            texts = text(item.record, "inputs") or "", text(item.record, "targets")
            examples.append(Example(pair[0], pair[1], *texts, kept, item.record))
        return examples

    def postprocess(self, prediction_text: str, example: Example) -> Any:
        return self.registered.postprocess_fn(prediction_text, example=example.source, is_target=False)

    def metrics(
        self, examples: Sequence[Example], predictions: Sequence[str], scores: Sequence[Any] | None = None
    ) -> dict[str, float]:
        """The task's own, on its own scale. Results that are not numbers, such as sample texts, are left out."""
        task = self.registered
        targets = [task.postprocess_fn(e.targets_text, example=e.source, is_target=True) for e in examples]
        results: dict[str, Any] = {}
        if self.needs_predictions:
            outputs = [self.postprocess(text, example) for text, example in zip(predictions, examples, strict=True)]
            for metric in task.predict_metric_fns:
                results |= metric(targets=targets, predictions=outputs)
            if self._metric_objects("PREDICTION"):
                results |= self._from_objects("PREDICTION", examples, self._padded_ids(predictions))
        if scores is not None:
            for metric in task.score_metric_fns:
                results |= metric(targets=targets, scores=list(scores))
            results |= self._from_objects("SCORE", examples, np.asarray(scores))
        values = {name: getattr(value, "value", value) for name, value in results.items()}
        return {name: float(value) for name, value in values.items() if _is_number(value)}

    def _metric_objects(self, output: str) -> list[Any]:
        """Those given as `metric_objs`; seqio lists the plain functions after them, wrapped."""
        objects = self.registered.metric_objs
        own = objects[: len(objects) - len(self.registered.metric_fns)]
        return [metric for metric in own if metric.model_output_type.name == output]

    def _from_objects(self, output: str, examples: Sequence[Example], model_output: np.ndarray) -> dict[str, Any]:
        sources = [example.source for example in examples]
        features = self.registered.output_features
        results: dict[str, Any] = {}
        for metric in self._metric_objects(output):
            filled = metric.from_model_output(sources, model_output, features)
            if isinstance(filled, import_seqio().metrics.CollectingMetric):
                results |= filled.actual_compute(sources, features)[0]
            else:
                results |= filled.compute()
        return results

    def _padded_ids(self, predictions: Sequence[str]) -> np.ndarray:
        vocabulary = self.registered.output_features["targets"].vocabulary
        rows = [[*vocabulary.encode(text), vocabulary.eos_id] for text in predictions]
        width = max(map(len, rows))
        return np.array([row + [0] * (width - len(row)) for row in rows], np.int32)


def _is_number(value: Any) -> bool:
    array = np.asarray(value)
    return array.ndim == 0 and array.dtype.kind in "biuf"
