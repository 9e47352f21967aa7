"""What a run evaluates on: never its own training records, and known by content so that a change is noticed."""

import dataclasses
import logging
from collections.abc import Iterator, Mapping

from t5x_te.data.names import NoHeldOutSplit
from t5x_te.data.packing import Batch
from t5x_te.data.vocabulary import Vocabulary
from t5x_te.errors import UserError
from t5x_te.parallel.processes import broadcast_json, is_main
from t5x_te.runs.fingerprint import ExamplesDigest, settings_digest
from t5x_te.runs.settings import TrainRun
from t5x_te.runs.train.sizing import BatchRules, fit_held_out_data, fit_metrics_data
from t5x_te.tasks.dataset import Dataset
from t5x_te.tasks.mixture import Mixture
from t5x_te.tasks.task import FileTask

logger = logging.getLogger(__name__)


def with_possible_evaluation(run: TrainRun) -> TrainRun:
    """The run without the evaluation that is off, or for which the data has no held-out split.

    Stops where a setting needs that split.
    """
    held_out = run.held_out_data if run.evaluates and run.eval_steps != 0 else None
    metrics = run.metrics_data if run.evaluates else None
    wanted = dataclasses.replace(run, held_out_data=held_out, metrics_data=metrics)
    possible = dataclasses.replace(
        run, held_out_data=_held_out_part(run, held_out), metrics_data=_held_out_part(run, metrics)
    )
    if evaluated_data(wanted) and not evaluated_data(possible):
        _require_no_need_of_evaluation(run)
        logger.info("Nothing is evaluated, as DATA_PATH has no held-out split. VALIDATION_FRACTION would make one.")
    elif left_out := sorted(_evaluated_tasks(wanted) - _evaluated_tasks(possible)):
        logger.info("Evaluation leaves out %s, with no held-out split.", ", ".join(left_out))
    return possible


def with_evaluation_data(run: TrainRun, vocabulary: Vocabulary, rules: BatchRules) -> TrainRun:
    """The run with its evaluation data fitted, and with None for each kind of evaluation that it goes without."""
    run = with_possible_evaluation(run)
    held_out = run.held_out_data
    metrics = run.metrics_data
    if held_out:
        held_out = fit_held_out_data(held_out, run.train_data, vocabulary, rules)
    if metrics:
        metrics = fit_metrics_data(metrics, run.train_data, vocabulary, rules)
    return dataclasses.replace(run, held_out_data=held_out, metrics_data=metrics)


def evaluated_data(run: TrainRun) -> list[Dataset]:
    return [data for data in (run.held_out_data, run.metrics_data) if data]


def require_no_overlap(run: TrainRun, vocabulary: Vocabulary, has_changed: bool) -> None:
    """Stops if held-out examples are training examples too. A resumed run is judged only if its split `has_changed`."""
    training = dataclasses.replace(run.train_data, resumed=False) if has_changed else run.train_data
    by_split = {data.label: data for data in evaluated_data(run) if _is_meant_to_be_held_out(run, data)}
    for data in by_split.values():
        training.require_held_out(data, vocabulary)


def _is_meant_to_be_held_out(run: TrainRun, data: Dataset) -> bool:
    """False where the user has asked to evaluate on the training split, or the run began by doing so."""
    return data.label != run.train_data.label and not run.kept_defaults


def held_out_digest(run: TrainRun, vocabulary: Vocabulary) -> str:
    """Of the examples that are evaluated. Every process of a job calls it."""
    digests = []
    if is_main() and run.held_out_data:
        for part in run.held_out_data.subtasks():
            batches = part.held_out_batches(vocabulary, run.eval_steps)
            pairs = (pair for batch in batches for pair in _examples_in(batch, vocabulary))
            digests.append(settings_digest(sorted(map(settings_digest, pairs))))  # Packing changes their order.
    if is_main() and run.metrics_data:
        for part in run.metrics_data.subtasks():
            if part.only_task.needs_predictions:
                digests.append(ExamplesDigest(part.examples(vocabulary, run.eval_num_examples)).value)
    return broadcast_json(settings_digest(digests))


def _examples_in(batch: Batch, vocabulary: Vocabulary) -> Iterator[list[list[int]]]:
    """The ids of each segment of targets, after those of its inputs."""
    inputs = batch["encoder_input_tokens"]
    targets = batch["decoder_target_tokens"]
    input_segments = batch.get("encoder_segment_ids", inputs != vocabulary.pad_id)
    target_segments = batch.get("decoder_segment_ids", targets != vocabulary.pad_id)
    attended = batch.get("decoder_memory_segment_ids", target_segments)
    for sequence, segments in enumerate(target_segments):
        for segment in range(1, int(segments.max()) + 1):
            is_own = segments == segment
            is_attended = input_segments[sequence] == attended[sequence][is_own][0]
            yield [inputs[sequence][is_attended].tolist(), targets[sequence][is_own].tolist()]


def _evaluated_tasks(run: TrainRun) -> set[str]:
    return {part.task.name for data in evaluated_data(run) for part in data.subtasks()}


def _held_out_part(run: TrainRun, data: Dataset | None) -> Dataset | None:
    """`data` less its tasks that have only training records, or None if that leaves none."""
    if data is None or not _is_meant_to_be_held_out(run, data):
        return data
    parts = data.subtasks()
    kept = [part.only_task for part in parts if not _has_only_training_records(run, part)]
    if len(kept) == len(parts):
        return data
    return dataclasses.replace(data, task=Mixture(kept, name=data.task.name)) if kept else None


def _has_only_training_records(run: TrainRun, data: Dataset) -> bool:
    """Whether one task's DATA_PATH has no split for evaluation, or serves as every split, as a single file does."""
    task = data.only_task
    is_usual_split = data.label in ("validation", task.default_eval_split)
    is_chosen_split = not is_usual_split or "EVAL_SPLIT" in run.typed_evaluation
    is_training_path = any(part.source_name == data.source_name for part in run.train_data.subtasks())
    try:
        is_training_data = (is_usual_split and data.is_prepared_without_held_out) or _shares_rows(run, data)
    except NoHeldOutSplit:
        # A number of steps, as the published recipes have, counts on an evaluation.
        if is_chosen_split or not is_training_path or run.eval_period != "auto":
            raise
        return True
    names_its_splits = isinstance(task, FileTask) and isinstance(task.data_path, Mapping)
    if not is_training_data or not is_training_path or names_its_splits:
        return False  # What the user gave for evaluation is for `require_no_overlap` to judge.
    if is_chosen_split:
        raise UserError(
            f"EVAL_SPLIT is {data.split!r}, but {data.source_name} has only training records. Leave it out, or set "
            f"it to {run.train_data.split!r} to evaluate on those."
        )
    return True


def _shares_rows(run: TrainRun, data: Dataset) -> bool:
    if not run.train_data.shares_rows_with(data):
        return False
    if "[" in data.split or "+" in run.train_data.split:
        raise UserError(
            f"EVAL_SPLIT {data.split!r} overlaps TRAIN_SPLIT {run.train_data.split!r}, so it is not held out. "
            "Choose splits that share no record."
        )
    return True


def _require_no_need_of_evaluation(run: TrainRun) -> None:
    needs = {
        "WATCH_METRIC": run.watch is not None,
        "EVAL_BEFORE_TRAINING": run.eval_before_training,
        "EVAL_PERIOD": "EVAL_PERIOD" in run.typed_evaluation and run.eval_period != "auto",
    }
    if setting := next((name for name, is_set in needs.items() if is_set), None):
        raise UserError(
            f"{setting} needs held-out data, but there are only training records. Give a validation split, set "
            f"VALIDATION_FRACTION=0.1, or leave {setting} out."
        )
