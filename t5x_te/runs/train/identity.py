"""Whether the run in MODEL_DIR is this one: by the content of its data, its task, its loss and its checkpoints."""

import contextlib
import dataclasses
import inspect
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from t5x_te.checkpoints.folders import checkpoint_steps
from t5x_te.checkpoints.info import RunInfo
from t5x_te.checkpoints.source import Checkpoint
from t5x_te.data.vocabulary import Vocabulary
from t5x_te.errors import UserError
from t5x_te.parallel.processes import broadcast_json, gather_json
from t5x_te.reporting.run_record import read_run_record
from t5x_te.runs.fingerprint import Fingerprint, checkpoint_digest, differences, settings_digest
from t5x_te.runs.settings import TrainRun
from t5x_te.runs.train.held_out import held_out_digest
from t5x_te.runs.train.setup import is_same_path, open_as_initial, open_initial_checkpoint
from t5x_te.tasks.dataset import Dataset
from t5x_te.tasks.mixture import shares_of
from t5x_te.tasks.span_corruption import SpanCorruption
from t5x_te.training.losses import CrossEntropy, Loss

DATA = "training data"
TASK = "task"
INITIAL_CHECKPOINT = "initial checkpoint"
HELD_OUT = "held-out data"
LOSS = "loss"  # Cross-entropy has no such part: its settings may change on a resume.
REFERENCES = ("teacher", "reference")


def identify(
    run: TrainRun,
    opened: Checkpoint | None,
    saved: RunInfo | None,
    reference: Checkpoint | None,
    vocabulary: Vocabulary,
    dry_run: bool,
) -> tuple[Fingerprint, list[str]]:
    """The run's fingerprint, and its parts that have changed. Refuses a folder that holds another run's results.

    Every process of a job calls it.

    Args:
      opened: The checkpoint that the run starts from.
      saved: The info of that checkpoint, if it is the run's own.
      reference: The teacher or reference that the loss compares with.
      dry_run: Leave out what takes reading all the data or all the weights.
    """
    now = {TASK: _task_digest(run.train_data)}
    earlier = dict(saved.fingerprint if saved else _earlier_results(run.model_dir))
    if type(run.loss) is not CrossEntropy:
        now[LOSS] = _loss_digest(run.loss)
    if not dry_run:
        # The tokens stand for the files and for all that makes text of them, such as a template or the user's code.
        now[DATA] = settings_digest(list(run.train_data.digests(vocabulary).values()))
        now[HELD_OUT] = held_out_digest(run, vocabulary)
        if opened is None or saved is None:
            now[INITIAL_CHECKPOINT] = checkpoint_digest(opened)
        else:
            if not saved.fingerprint and _has_other_data(run, saved, vocabulary):
                earlier[DATA] = "unrecorded"
            began, given = _initial_checkpoint_digests(run, opened, saved)
            earlier |= {INITIAL_CHECKPOINT: began} if began else {}
            now |= {INITIAL_CHECKPOINT: given} if given else {}
        if reference is not None:
            # Of the weights alone, as a converted copy is the same model.
            now[str(run.loss.compares_with)] = checkpoint_digest(reference).partition(":")[2]
    changes = differences(earlier, now)
    if (saved or earlier) and (LOSS in earlier) != (LOSS in now):
        changes.append(LOSS)
    if not run.resume_with_changes:
        _refuse(run, earlier, [part for part in changes if part != HELD_OUT])
    return now, changes


def loss_parts(fingerprint: Fingerprint) -> list[str]:
    """The digests of the loss and of the model that it compares with. Cross-entropy has none."""
    return [fingerprint[part] for part in (LOSS, *REFERENCES) if part in fingerprint]


def _loss_digest(loss: Loss) -> str:
    """Of its class and its attributes and, for a user's own, the code of its `sums`."""
    code = None
    if not loss.sums.__module__.startswith("t5x_te."):
        with contextlib.suppress(OSError, TypeError):  # Python keeps no source of what is typed at its prompt.
            code = inspect.getsource(loss.sums)
    attributes = json.dumps(vars(loss), sort_keys=True, default=_as_json)
    return settings_digest([type(loss).__name__, attributes, code])


def _as_json(value: Any) -> Any:
    """An array or a dataclass by its content, and anything else by its name."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, set | frozenset):
        return sorted(map(repr, value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return vars(value)
    return getattr(value, "__name__", type(value).__name__)


def _has_other_data(run: TrainRun, saved: RunInfo, vocabulary: Vocabulary) -> bool:
    """For a run with no fingerprint, whose place in the data is all that names that data."""
    return run.train_data.has_changed_since(saved.data_positions or [], vocabulary, saved.seed or 0)


def _task_digest(data: Dataset) -> str:
    tasks = []
    for task, share in shares_of(data.task):
        noises = [dataclasses.asdict(noise) for noise in task.noises] if isinstance(task, SpanCorruption) else None
        tasks.append([task.name, round(share, 9), noises])
    return settings_digest(tasks)


def _initial_checkpoint_digests(run: TrainRun, own: Checkpoint, saved: RunInfo) -> tuple[str | None, str | None]:
    """Of the checkpoint that a resumed run began from, and of the one that it is given now. None is for unknown.

    A run that has a checkpoint of its own needs the initial one neither to be named nor to exist any longer.
    """
    earlier = saved.fingerprint.get(INITIAL_CHECKPOINT)
    given = run.initial_checkpoint
    began_in_t5x = saved.origin_step is None or (saved.fingerprint and earlier is None)
    if not given or began_in_t5x or is_same_path(given, run.model_dir):
        return earlier, earlier
    is_as_began = saved.initial_checkpoint is not None and is_same_path(given, saved.initial_checkpoint)
    checkpoint = _open_everywhere(run, given) if is_as_began else open_initial_checkpoint(run)
    if checkpoint is None or is_same_path(checkpoint.path, own.path):
        return earlier, earlier
    now = checkpoint_digest(checkpoint)
    if saved.fingerprint:
        return earlier, now
    return _unrecorded_digest(run, saved, checkpoint, now), now


def _unrecorded_digest(run: TrainRun, saved: RunInfo, given: Checkpoint, given_digest: str) -> str | None:
    """What can be told of the initial checkpoint from a release that kept only its path and its step."""
    if saved.initial_checkpoint is None:
        return checkpoint_digest(None)
    if given.step != saved.origin_step:
        return f"{saved.origin_step}:"
    began = _open_everywhere(run, saved.initial_checkpoint)
    if began is None:
        return None
    return given_digest if began.path == given.path else checkpoint_digest(began)


def _open_everywhere(run: TrainRun, path: str) -> Checkpoint | None:
    """None on every process if the checkpoint is gone for any of them."""
    checkpoint = None
    with contextlib.suppress(UserError):
        checkpoint = open_as_initial(run, path)
    return checkpoint if all(gather_json(checkpoint is not None)) else None


def _refuse(run: TrainRun, earlier: Fingerprint, changed: list[str]) -> None:
    if not changed:
        return
    advice = "Choose another MODEL_DIR, or set RESUME_WITH_CHANGES=True to train that run on."
    if changed == [INITIAL_CHECKPOINT]:
        step, has_step, _ = earlier[INITIAL_CHECKPOINT].partition(":")
        origin = f"other weights, of step {step}" if has_step else "new weights"
        advice = f"It began from {origin}. {advice}"
    raise UserError(f"{run.model_dir} holds a run that differs from this one in its {' and '.join(changed)}. {advice}")


def _earlier_results(model_dir: Path) -> Fingerprint:
    """The fingerprint of a run that finished in this folder and left no checkpoint. Refuses any other job's folder."""
    record: Mapping = broadcast_json(read_run_record(model_dir))
    if checkpoint_steps(model_dir) or record.get("status") not in ("finished", "stopped_early"):
        return {}
    if record.get("kind", "train") != "train":
        raise UserError(f"{model_dir} holds the results of `{record['kind']}`. Choose another MODEL_DIR.")
    fingerprint = record.get("fingerprint")
    return fingerprint if isinstance(fingerprint, dict) else {}
