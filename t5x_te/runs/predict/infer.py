"""Writes a prediction or a score for every example, in input order, and continues where an attempt stopped."""

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Iterator, Sequence
from typing import Any

from t5x_te.checkpoints.lock import run_lock
from t5x_te.decoding.predictor import OnBatch, Predictor
from t5x_te.decoding.settings import DecodeSettings
from t5x_te.decoding.weights import Weights
from t5x_te.parallel.processes import is_main
from t5x_te.parallel.watchdog import Watchdog
from t5x_te.reporting.progress import Progress
from t5x_te.reporting.timing import TimeLedger
from t5x_te.runs.build import log_summary
from t5x_te.runs.compile_cache import use_compilation_cache
from t5x_te.runs.predict import text as predict_text
from t5x_te.runs.predict.decoding import prediction_decoding, require_possible, with_whole_inputs
from t5x_te.runs.predict.infer_start import ShardReader, Start, find_starts
from t5x_te.runs.predict.scoring import score_examples
from t5x_te.runs.predict.setup import (
    PredictSetup,
    open_agreed,
    output_setting,
    recorded,
    refuse_a_training_runs_folder,
    set_up_prediction,
)
from t5x_te.runs.settings import InferRun
from t5x_te.tasks.ranking import DOCUMENT
from t5x_te.tasks.task import Example

logger = logging.getLogger(__name__)


def infer(run: InferRun) -> None:
    """Writes one output file for each task. Every process of a job calls it."""
    use_compilation_cache(run.compilation_cache)
    clock = TimeLedger()
    run, setup = _set_up(run)
    with clock.spend("input_wait"):
        starts = find_starts(run, setup)
    inference = _Inference(run, setup.verified(), clock, Watchdog(run.watchdog_seconds))
    log_summary(inference.setup.describe(run))
    with recorded(run, inference.setup, clock, write=run.shard_id == 0), inference.watchdog:
        for start in starts:
            with run_lock(start.output.workspace, output_setting(run)) if is_main() else contextlib.nullcontext():
                inference.write(start)


def dry_run(run: InferRun) -> None:
    """Checks the run and describes it and its data. Compiles nothing and writes nothing."""
    run, setup = _set_up(run)
    find_starts(run, setup)
    log_summary(setup.describe(run), in_full=True)
    logger.info("\n%s", run.data.describe(setup.vocabulary, 0))


def _set_up(run: InferRun) -> tuple[InferRun, PredictSetup]:
    """The run with its lengths and decoding settled, and its model."""
    refuse_a_training_runs_folder(run)
    ranks = run.data.fields.are_candidates
    if ranks:  # A reranker's prediction is its score, which needs no label.
        run = dataclasses.replace(run, mode="score")
    predicts = run.mode != "score"
    data = dataclasses.replace(with_whole_inputs(run.data), targets_optional=predicts or ranks, other_columns=True)
    setup = set_up_prediction(run.model, open_agreed(run.checkpoint), data)
    decoding = DecodeSettings(fast_path=run.model.decoding.fast_path)
    if predicts:
        decoding = prediction_decoding(run.model.decoding, setup.checkpoint, run.data)
        require_possible(decoding, setup.vocabulary)
    return dataclasses.replace(run, data=data, model=dataclasses.replace(run.model, decoding=decoding)), setup


@dataclasses.dataclass
class _Inference:
    run: InferRun
    setup: PredictSetup
    clock: TimeLedger
    watchdog: Watchdog
    cut_off: int = 0

    @functools.cached_property
    def _loaded(self) -> tuple[Predictor, Weights]:
        with self.clock.spend("restore"):
            model, weights = self.setup.load()
        data = self.run.data
        vocabulary = self.setup.vocabulary
        mesh = self.setup.mesh
        return Predictor(model, mesh, vocabulary.eos_id, data.batch_size, data.lengths, vocabulary=vocabulary), weights

    def write(self, start: Start) -> None:
        output = start.output
        reader = start.reader
        mark = start.begin()
        if mark.finished:
            logger.info("%s is complete already.", output.path)
            return
        if mark.rows:
            logger.info("Continuing after the %s examples that are done.", f"{mark.rows:,}")
        size = self.run.checkpoint_period * self.run.data.batch_size
        first = reader.rows
        self.cut_off = 0
        chunk = self._next_chunk(reader, size)
        label = "Scoring" if self.run.mode == "score" else "Predicting"
        total = reader.rows
        with Progress(first, total if len(chunk) < size else None, label=label, unit="examples") as bar:
            while chunk:
                with self.clock.spend("evaluation"):
                    rows = self._rows(chunk, reader.rows - len(chunk), bar)
                if is_main():
                    mark = output.append(mark, predict_text.json_lines(rows), len(rows), reader.examples, reader.digest)
                chunk = self._next_chunk(reader, size)
        if is_main():
            output.finish(mark, reader.examples, reader.digest)
        predict_text.warn_of_cut_off(self.cut_off, reader.rows - first)
        logger.info("Wrote %s rows to %s.", f"{reader.rows:,}", output.path)

    def _next_chunk(self, reader: ShardReader, size: int) -> list[Example]:
        with self.clock.spend("input_wait"):
            return reader.take(size)

    def _rows(self, examples: Sequence[Example], before: int, bar: Progress) -> list[dict[str, Any]]:
        def on_batch(done: int) -> None:
            bar.update(before + done)
            self.watchdog.beat(f"example {before + done}")

        outputs = self._scores if self.run.mode == "score" else functools.partial(self._predictions, before)
        fields = outputs(examples, on_batch)
        return [
            {"inputs": predict_text.input_fields(e, self.run.fields), **row}
            for e, row in zip(examples, fields, strict=True)
        ]

    def _scores(self, examples: Sequence[Example], on_batch: OnBatch) -> Iterator[dict[str, Any]]:
        predictor, weights = self._loaded
        fields = self.run.data.fields
        fast_path = self.run.model.decoding.fast_path
        scores = score_examples(predictor, weights, examples, fields, self.setup.vocabulary, fast_path, on_batch)
        for example, score in zip(examples, scores, strict=True):
            is_lone_document = fields.are_candidates and DOCUMENT in example.record
            yield {"score": next(iter(score), None) if is_lone_document else score}

    def _predictions(self, before: int, examples: Sequence[Example], on_batch: OnBatch) -> Iterator[dict[str, Any]]:
        predictor, weights = self._loaded
        run = self.run
        vocabulary = self.setup.vocabulary
        decoding = run.model.decoding
        places = [(before + i) * run.num_shards + run.shard_id for i in range(len(examples))]
        found = predictor.predict(weights, [example.inputs for example in examples], decoding, places, on_batch)
        self.cut_off += predict_text.count_cut_off(found)
        for hypotheses in found:
            text, score = predict_text.prediction_fields(hypotheses, vocabulary, decoding)
            fields: dict[str, Any] = {"prediction": text}
            if hypotheses[0].truncated:
                fields["truncated"] = True
            if run.fields.ids:
                ids = [hypothesis.tokens.tolist() for hypothesis in reversed(hypotheses)]
                fields["prediction_tokens"] = ids if decoding.return_all else ids[-1]
            if run.mode == "predict_with_aux":
                fields["aux"] = {"scores": score}
            yield fields
