"""The `prepare` command: writes a training run's data as tokens."""

import dataclasses
import logging
from pathlib import Path

from t5x_te.checkpoints.lock import run_lock
from t5x_te.data.cache import cached_tokens
from t5x_te.data.prepared import PreparedFolder, follows_earlier_rules, write_shard
from t5x_te.data.tokenising import TokenisingJob, available_cores
from t5x_te.data.vocabulary import Vocabulary
from t5x_te.errors import UserError, require_count
from t5x_te.runs.build import log_summary
from t5x_te.runs.resolving import resolve
from t5x_te.runs.settings import TrainRun
from t5x_te.runs.train.held_out import evaluated_data, with_possible_evaluation
from t5x_te.runs.train.setup import starting_checkpoint
from t5x_te.tasks.dataset import Dataset
from t5x_te.tasks.inventory import describe_inventory, inventory
from t5x_te.tasks.task import FileTask

logger = logging.getLogger(__name__)


def prepare(run: TrainRun, output: Path | None, shard: tuple[int, int] = (0, 1), workers: int | None = None) -> None:
    """Writes shard (index, count) into `output`, where each task of a mixture gets a folder, or else the cache."""
    workers = available_cores() if workers is None else workers
    require_count("--workers", workers)
    checkpoint, resuming = starting_checkpoint(run)
    vocabulary = resolve(run.model, checkpoint, run.train_data, may_grow=not resuming).vocabulary
    evaluation = [subtask for data in evaluated_data(with_possible_evaluation(run)) for subtask in data.subtasks()]
    log_summary([f"Vocabulary: {vocabulary!r}", "Data:", *describe_inventory(inventory([run.train_data, *evaluation]))])
    if output:
        _require_no_source_in(output, [*run.train_data.subtasks(), *evaluation])
    for data in run.train_data.subtasks():
        task = data.only_task
        if not isinstance(task, FileTask) or data.prepared:
            if output is None and data is not run.train_data:  # Training will take this task of the mixture as it is.
                continue
            raise UserError(
                f"`prepare` tokenises the text under DATA_PATH, and {task.name} has none. Train on it as it is."
            )
        if output is None:
            _fill_cache(data, vocabulary, shard, workers)
        else:
            folder = output if data is run.train_data else output / task.name
            copied = [other for other in evaluation if other.task.name == task.name]
            _write_folder(folder, data, copied, vocabulary, shard, workers)
    when = "Train" if shard[1] == 1 else "Once every shard is done, train"
    logger.info("%s with %s.", when, f"DATA_PATH = {str(output)!r}" if output else "the same flags")


def _checked_job(data: Dataset, vocabulary: Vocabulary, shard: tuple[int, int], workers: int) -> TokenisingJob:
    if shard[0] == 0:
        data.check(vocabulary, "storage")
    return dataclasses.replace(data.tokens(vocabulary).job(), workers=workers, use_processes=True)


def _fill_cache(data: Dataset, vocabulary: Vocabulary, shard: tuple[int, int], workers: int) -> None:
    job = _checked_job(data, vocabulary, shard, workers)
    sources = cached_tokens(job, shard)
    job.report(sources, scope="" if shard[1] == 1 else " in this shard")
    if shard[1] == 1:  # Else training judges all the shards together.
        data.tokens(vocabulary).check_stored_text(sources)


def _write_folder(
    folder: Path, data: Dataset, copied: list[Dataset], vocabulary: Vocabulary, shard: tuple[int, int], workers: int
) -> None:
    if follows_earlier_rules(folder):
        data = dataclasses.replace(data, earlier_rules=True)
        copied = [dataclasses.replace(other, earlier_rules=True) for other in copied]
    task = data.only_task
    assert isinstance(task, FileTask)
    job = _checked_job(data, vocabulary, shard, workers)
    copies = {other.label: other.records() for other in copied}
    with run_lock(folder / f".shard-{shard[0]}", "--output"):
        write_shard(folder, job, task.source_name, task.recipe(), copies, shard)
    if shard[1] == 1:
        data.tokens(vocabulary).check_stored_text(PreparedFolder.open(folder).sources)


def _require_no_source_in(output: Path, datasets: list[Dataset]) -> None:
    """A prepared folder is not searched for data, so the source would be hidden from then on."""
    folder = output.resolve()
    for source in (source for data in datasets for source in data.found.sources):
        path = Path(source.name)
        if path.is_file() and any(folder in place.parents for place in (path.resolve(), path.parent.resolve() / "_")):
            raise UserError(f"--output {output} holds {path}, which is to be read. Choose a folder of its own.")
