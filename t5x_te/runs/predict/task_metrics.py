"""Predicts a task's examples and scores them with its metrics, in training and in `eval` alike."""

import dataclasses
import functools
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
from jax.sharding import Mesh

from t5x_te.data.vocabulary import Vocabulary
from t5x_te.decoding.predictor import Hypothesis, OnBatch, Predictor
from t5x_te.decoding.settings import DecodeSettings
from t5x_te.decoding.weights import Weights, weights_from_params
from t5x_te.errors import UserError
from t5x_te.model import layout
from t5x_te.model.model import Model
from t5x_te.model.parameters import Tree
from t5x_te.parallel.processes import broadcast_json, is_main
from t5x_te.reporting.files import to_json_value, write_atomically
from t5x_te.reporting.metrics_log import TASK_METRICS_FOLDER, task_file_stem, write_task_metrics
from t5x_te.reporting.progress import Progress
from t5x_te.reporting.trackers.base import Trackers
from t5x_te.runs.predict import text as predict_text
from t5x_te.runs.predict.decoding import with_whole_inputs
from t5x_te.runs.predict.scoring import score_examples
from t5x_te.tasks.dataset import Dataset
from t5x_te.tasks.task import Example

logger = logging.getLogger(__name__)

Results = dict[str, dict[str, float]]  # by task, then by metric

_SAMPLES_SHOWN = 3
_SAMPLES_TRACKED = 16


@dataclasses.dataclass(frozen=True)
class _Outputs:
    """An entry for each example, or none where the task's metrics have no use for them."""

    hypotheses: list[list[Hypothesis]]
    texts: list[str]
    scores: list[float]


class TaskEvaluator:
    """Every process of a job makes the same calls and gets the same numbers; the main one writes the files.

    Examples and compiled programs are kept from call to call.

    Args:
      num_examples: How many of each task's first examples to score; None for all.
      write_n_results: How many of their predictions to write; None for all.
      examples: Those of each task, if the caller has read them.
    """

    def __init__(
        self,
        model: Model,
        mesh: Mesh,
        vocabulary: Vocabulary,
        data: Dataset,
        decoding: DecodeSettings,
        output_dir: str | Path,
        num_examples: int | None = None,
        write_n_results: int | None = None,
        trackers: Trackers | None = None,
        examples: Mapping[str, list[Example]] | None = None,
    ) -> None:
        self._trackers = trackers or Trackers()
        self._model = model
        self._mesh = mesh
        self._vocabulary = vocabulary
        self._data = with_whole_inputs(data)
        self._decoding = decoding
        self._num_examples = num_examples
        self._write_n_results = write_n_results
        self._folder = Path(output_dir)
        self.tasks = tasks_with_metrics(self._data)
        self._examples = dict(examples or {})
        self._predictors: dict[bool, Predictor] = {}
        self._arrange = jax.jit(functools.partial(weights_from_params, model.for_inference(has_fp8_scales=True)))

    def run(
        self,
        step: int,
        params: Tree,
        fp8: Tree,
        on_progress: Callable[[], None] | None = None,
        frozen: Tree | None = None,
    ) -> Results:
        """Leaves T5X's `params` as they are. `fp8` is empty where no scales have been learnt."""
        if not self.tasks:
            return {}
        with jax.set_mesh(self._mesh):
            trained, fp8 = self._arrange(params, fp8)
            weights = Weights(layout.add(trained, layout.unstack_layers(frozen or {})), fp8)
        return self.run_on(step, weights, on_progress)

    def run_on(self, step: int, weights: Weights, on_progress: Callable[[], None] | None = None) -> Results:
        results = {}
        for data in self.tasks:
            examples = self._read(data)
            outputs = self._outputs(data, examples, weights, on_progress)
            # Some metrics resample at random, and early stopping needs every process to see one value.
            results[data.task.name] = broadcast_json(self._report(step, data, examples, outputs) if is_main() else None)
        return results

    def _read(self, data: Dataset) -> list[Example]:
        if data.task.name not in self._examples:
            self._examples[data.task.name] = examples_to_score(data, self._vocabulary, self._num_examples)
        return self._examples[data.task.name]

    def _predictor(self, has_fp8_scales: bool) -> Predictor:
        if has_fp8_scales not in self._predictors:
            model = self._model.for_inference(has_fp8_scales)
            data = self._data
            vocabulary = self._vocabulary
            predictor = Predictor(
                model, self._mesh, vocabulary.eos_id, data.batch_size, data.lengths, vocabulary=vocabulary
            )
            self._predictors[has_fp8_scales] = predictor
        return self._predictors[has_fp8_scales]

    def _outputs(
        self, data: Dataset, examples: Sequence[Example], weights: Weights, on_progress: Callable[[], None] | None
    ) -> _Outputs:
        predictor = self._predictor(bool(weights.fp8))
        inputs = [example.inputs for example in examples]
        hypotheses = []
        scores = []
        if data.only_task.needs_predictions:
            with Progress(0, len(inputs), label="Predicting", unit="examples") as bar:
                settings = self._settings(data, examples)
                hypotheses = predictor.predict(weights, inputs, settings, on_batch=_advancing(bar, on_progress))
            predict_text.warn_of_cut_off(predict_text.count_cut_off(hypotheses), len(inputs))
        if data.only_task.needs_scores:
            with Progress(0, len(inputs), label="Scoring", unit="examples") as bar:
                on_batch = _advancing(bar, on_progress)
                fast_path = self._decoding.fast_path
                scores = score_examples(
                    predictor, weights, examples, data.fields, self._vocabulary, fast_path, on_batch
                )
        texts = [predict_text.text_of(best, self._vocabulary, self._decoding) for best, *_ in hypotheses]
        return _Outputs(hypotheses, texts, scores)

    def _settings(self, data: Dataset, examples: Sequence[Example]) -> DecodeSettings:
        """Without any stated length, a prediction may be as long as the longest reference, as in T5X."""
        if self._decoding.max_length or data.lengths or self._decoding.is_guided:
            return self._decoding
        lengths = (len(example.targets) for example in examples if example.targets is not None)
        return dataclasses.replace(self._decoding, max_length=max(lengths, default=None))

    def _report(self, step: int, data: Dataset, examples: list[Example], outputs: _Outputs) -> dict[str, Any]:
        name = data.task.name
        metrics = {**data.only_task.metrics(examples, outputs.texts, outputs.scores or None), "examples": len(examples)}
        if self._write_n_results != 0:
            path = self._folder / TASK_METRICS_FOLDER / f"{task_file_stem(name)}-{step:06}.jsonl"
            write_atomically(path, predict_text.json_lines(self._records(data, examples, outputs)))
        write_task_metrics(self._folder, name, step, metrics)
        self._trackers.log_metrics(step, f"{TASK_METRICS_FOLDER}/{task_file_stem(name)}", metrics)
        if pairs := list(zip(examples[:_SAMPLES_TRACKED], outputs.texts, strict=False)):
            samples = [{"input": e.inputs_text, "prediction": text, "target": e.targets_text} for e, text in pairs]
            self._trackers.log_samples(step, name, samples)
        for example, text in zip(examples[:_SAMPLES_SHOWN], outputs.texts, strict=False):
            shown = (_shortened(part) for part in (example.inputs_text, text, example.targets_text))
            logger.info("  %r -> %r (target %r)", *shown)
        numbers = {key: value for key, value in to_json_value(metrics).items() if isinstance(value, int | float)}
        summary = ", ".join(
            f"{key} {value:{',' if isinstance(value, int) else '.2f'}}" for key, value in numbers.items()
        )
        logger.info("Step %d, %s %s: %s", step, name, data.split, summary)
        return numbers

    def _records(self, data: Dataset, examples: Sequence[Example], outputs: _Outputs) -> Iterator[dict[str, Any]]:
        for index, example in enumerate(examples[: self._write_n_results]):
            record: dict[str, Any] = {"input": example.record | predict_text.pretokenized(example)}
            record["target"] = example.targets_text
            if outputs.texts:
                record["prediction"] = outputs.texts[index]
                if outputs.hypotheses[index][0].truncated:
                    record["truncated"] = True
                value = data.only_task.postprocess(outputs.texts[index], example)
                if not isinstance(value, str) or value != record["prediction"]:
                    record["postprocessed"] = value
            if outputs.texts and self._decoding.return_all:
                fields = predict_text.prediction_fields(outputs.hypotheses[index], self._vocabulary, self._decoding)
                record["aux_predictions"], record["aux_scores"] = fields
            if outputs.scores:
                record["score"] = outputs.scores[index]
            yield record


def tasks_with_metrics(data: Dataset) -> list[Dataset]:
    return [part for part in data.subtasks() if part.only_task.needs_predictions or part.only_task.needs_scores]


def examples_to_score(data: Dataset, vocabulary: Vocabulary, limit: int | None) -> list[Example]:
    examples = list(data.examples(vocabulary, limit))
    if not examples:
        raise UserError(f"The split {data.split!r} of {data.task.name} has no examples. Choose another EVAL_SPLIT.")
    return examples


def _advancing(bar: Progress, on_progress: Callable[[], None] | None) -> OnBatch:
    def on_batch(done: int) -> None:
        bar.update(done)
        if on_progress is not None:
            on_progress()

    return on_batch


def _shortened(text: str | None, width: int = 80) -> str | None:
    return text if text is None or len(text) <= width else text[: width - 3] + "..."
