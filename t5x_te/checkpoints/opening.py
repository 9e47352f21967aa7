"""Opens whatever a user calls a checkpoint, and resumes a run from its newest good one."""

import contextlib
import dataclasses
import functools
import logging
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from t5x_te.checkpoints import adapters, folders
from t5x_te.checkpoints.buckets import fetch_by_alias, fetch_checkpoint, require_every_chunk
from t5x_te.checkpoints.folders import checkpoint_folder, checkpoint_steps
from t5x_te.checkpoints.hf import hub, peft
from t5x_te.checkpoints.hf.names import architecture_from_config
from t5x_te.checkpoints.hf.reader import looks_like_hf, open_hf, read_config
from t5x_te.checkpoints.hf_settings import kept_settings
from t5x_te.checkpoints.matching import check_architecture, for_architecture, load_params, with_scaling
from t5x_te.checkpoints.native import MANIFEST, looks_native, open_native
from t5x_te.checkpoints.raw_files import read_json
from t5x_te.checkpoints.source import (
    Checkpoint,
    DamagedCheckpointError,
    NoCheckpointError,
    agree_on_damage,
    damaged,
    from_tensorflow,
    retried,
)
from t5x_te.checkpoints.t5x.reader import EXPORT_NOTE, looks_like_t5x, open_t5x
from t5x_te.checkpoints.task_record import TASK_FILE, with_task
from t5x_te.data import remote
from t5x_te.errors import UserError
from t5x_te.model.architecture import Architecture
from t5x_te.parallel.processes import broadcast_json, is_main

__all__ = [
    "Checkpoint",
    "DamagedCheckpointError",
    "NoCheckpointError",
    "check_architecture",
    "checkpoint_folder",
    "checkpoint_steps",
    "for_architecture",
    "load_params",
    "open_checkpoint",
    "resume_latest",
    "with_alias",
]

logger = logging.getLogger(__name__)

T = TypeVar("T")

_FILES_OF_A_FOLDER = ("checkpoint", "config.json", "model.safetensors", "model.safetensors.index.json")
_ALIASES = ("best", "latest")  # Of a checkpoint in a run's folder.
_KINDS = "a checkpoint of t5x_te or T5X, a run's folder, a Hugging Face model's folder or its name on the hub"


def open_checkpoint(path: str | Path) -> Checkpoint:
    """Reads the metadata of one of our checkpoints, T5X's, or a Hugging Face folder or hub name.

    A run's folder stands for its best checkpoint if it has one, else for its latest. `RUN_DIR/best` and
    `RUN_DIR/latest` name either. An adapter, ours or PEFT's, comes with its base's weights.
    """
    return _with_base(_open_alone(str(path)))


def with_alias(path: str, alias: str) -> str:
    """The path that names a run's "best" or "latest" checkpoint. A lone checkpoint is its own latest."""
    name = os.path.basename(path.rstrip("/"))
    if name == alias:
        return path
    if remote.is_remote(path):
        may_be_run = name not in (*_ALIASES, *_FILES_OF_A_FOLDER) and not name.startswith("checkpoint_")
    else:
        may_be_run = bool(checkpoint_steps(Path(path).expanduser()))
    return os.path.join(path, alias) if may_be_run or alias == "best" else path


def _with_base(opened: Checkpoint | peft.Files, verify: bool = True) -> Checkpoint:
    if opened.base is None:
        assert isinstance(opened, Checkpoint)
        return opened
    from_hub = isinstance(opened, peft.Files) and opened.from_hub
    # An adapter on the hub may be anyone's, so it does not choose which of the user's folders or buckets is read.
    only_on_hub = from_hub and not os.environ.get(adapters.BASE_VARIABLE)
    open_named = _open_on_hub if only_on_hub else _open_alone
    base = adapters.open_base(opened.path, opened.base, lambda name: _whole_model(open_named(name)), verify)
    if "scale_attn_logits" not in base.assumed:  # transformers never scales
        base = with_scaling(base, isinstance(opened, Checkpoint) and opened.architecture.scale_attn_logits)
    if isinstance(opened, peft.Files):
        return opened.on(base)
    return adapters.joined(opened, base)


def _open_on_hub(name: str) -> Checkpoint | peft.Files:
    if not hub.has_hub_form(name):
        raise UserError("An adapter from the Hugging Face hub can name only a base that is on the hub.")
    return hub.open_from_hub(name)


def _whole_model(opened: Checkpoint | peft.Files) -> Checkpoint:
    if isinstance(opened, peft.Files) or opened.base:
        raise UserError("It is an adapter too, and a base is a whole model.")
    return opened


def _open_alone(text: str) -> Checkpoint | peft.Files:
    if remote.is_remote(text):
        url, copy = _fetched(text)
        try:
            opened = _open_local(copy)
            require_every_chunk(Path(opened.path))
        except DamagedCheckpointError:
            remote.distrust(copy)  # Its upload may have been under way.
            raise
        # Records and adapters name it by its place in the bucket, which outlasts the copy.
        return dataclasses.replace(opened, path=url + opened.path.removeprefix(str(copy)))
    if "://" in text or text.startswith(("gs:/", "s3:/")):
        raise UserError(
            f"The checkpoint {text} is not on this machine, nor at gs://BUCKET/... or s3://BUCKET/... "
            "Copy it here and give the folder."
        )
    location = _with_alias_resolved(Path(text).expanduser().absolute())
    if not text or not location.exists():
        if hub.is_hub_name(text):
            return hub.open_from_hub(text)
        if location.name in _ALIASES:
            raise NoCheckpointError(
                f"There is no {location.name} checkpoint at {text!r}, as {location.parent} is no run's folder."
            )
        raise NoCheckpointError(f"There is no checkpoint at {text!r}: the path does not exist. Give {_KINDS}.")
    try:
        return _open_local(location)
    except PermissionError as error:
        raise UserError(f"Cannot read {error.filename}: {error.strerror}. Check its permissions.") from error


def _fetched(url: str) -> tuple[str, Path]:
    """The folder that `url` stands for, and its copy."""
    url = url.rstrip("/")
    parent, _, name = url.rpartition("/")
    if name in _FILES_OF_A_FOLDER:
        return parent, fetch_checkpoint(parent)
    if name in _ALIASES and not parent.endswith("/"):
        return fetch_by_alias(parent, name)
    return url, fetch_checkpoint(url)


def peek_hf_settings(path: str) -> dict[str, Any]:
    """A checkpoint's `hf_settings`, without opening it. Whatever is amiss is for `open_checkpoint` to report."""
    location = _fetched(path)[1] if remote.is_remote(path) else Path(path).expanduser()
    with contextlib.suppress(OSError, UserError):
        folder = _with_alias_resolved(location)
        folder = folder.parent if folder.is_file() else folder
        if not folder.exists() and hub.is_hub_name(path):
            folder = hub.download_settings(path)
        if checkpoint_steps(folder):
            folder = checkpoint_folder(folder, _default_step(folder))
        return kept_settings(_stored_hf_settings(folder), path)
    return {}


def peek_architecture(path: str) -> Architecture:
    """A checkpoint's architecture. That of a Hugging Face model is what its config.json says, without its weights."""
    folder = Path(path).expanduser()
    if not folder.exists() and hub.is_hub_name(path):
        folder = hub.download_settings(path)
    if not (folder / "config.json").exists():
        return open_checkpoint(path).architecture
    config = read_config(folder, path)
    is_tied = config.get("tie_word_embeddings", config["model_type"] == "t5")
    return architecture_from_config(config, {}, config.get("scale_decoder_outputs", is_tied), has_decoder=True)


def _stored_hf_settings(folder: Path) -> Any:
    for file in (folder / MANIFEST, folder / EXPORT_NOTE):
        if file.exists():
            return read_json(file).get("hf_settings", {})
    if (folder / TASK_FILE).exists():
        return with_task({}, read_json(folder / TASK_FILE))
    return {"config.json": read_json(folder / "config.json")}


def _with_alias_resolved(location: Path) -> Path:
    if location.name not in _ALIASES or location.exists() or not (steps := checkpoint_steps(location.parent)):
        return location
    if location.name == "latest":
        return checkpoint_folder(location.parent, steps[-1])
    step = folders.best_step(location.parent)
    if step is None:
        raise UserError(
            f"No checkpoint in {location.parent} is marked as the best, which takes a run with WATCH_METRIC and "
            "KEEP_BEST. Give the folder itself for its latest checkpoint."
        )
    return checkpoint_folder(location.parent, step)


def _default_step(run_folder: Path) -> int:
    """The step that a run's folder stands for: its best if it has one, else its latest."""
    best = folders.best_step(run_folder)
    return checkpoint_steps(run_folder)[-1] if best is None else best


def _open_local(location: Path) -> Checkpoint | peft.Files:
    if location.is_file():
        # T5X's users may name the `checkpoint` file. Any other could be one of several models in its folder.
        if location.name not in _FILES_OF_A_FOLDER:
            raise UserError(f"{location} is a file, and is not loaded. Give {_KINDS}.")
        location = location.parent
    steps = checkpoint_steps(location)
    if steps:
        step = _default_step(location)
        if step != steps[-1]:
            message = "%s stands for its best checkpoint, of step %d. Its latest, of step %d, is %s."
            logger.info(message, location, step, steps[-1], location / "latest")
        return _open_step(location, step)
    if checkpoint := _open_folder(location):
        return checkpoint
    if any(location.glob("*.ckpt*.index")):
        raise from_tensorflow(location)
    raise NoCheckpointError(f"There is no checkpoint in {location}. Give {_KINDS}.")


def _open_folder(folder: Path) -> Checkpoint | peft.Files | None:
    opened = retried(_open_by_format, folder)
    return opened.with_retries() if isinstance(opened, Checkpoint) else opened


def _open_by_format(folder: Path) -> Checkpoint | peft.Files | None:
    if looks_native(folder):
        return open_native(folder)
    if looks_like_t5x(folder):
        return open_t5x(folder)
    if file := peft.choose_file(os.listdir(folder) if folder.is_dir() else [], str(folder)):
        return peft.read_files(folder / file, str(folder))
    return open_hf(folder, str(folder)) if looks_like_hf(folder) else None


def _open_step(run_folder: Path, step: int) -> Checkpoint | peft.Files:
    checkpoint = _open_folder(checkpoint_folder(run_folder, step))
    if checkpoint is None:
        raise damaged(checkpoint_folder(run_folder, step), "its files are missing")
    return checkpoint


def resume_latest(run_folder: str | Path, restore: Callable[[Checkpoint], T], quiet: bool = False) -> T | None:
    """Calls `restore` on the newest checkpoint, and on the one before for as long as it meets damage.

    Every process calls this, and all end up with the same checkpoint. None if the folder has none.
    `quiet` is for a first look: it neither warns of damage nor marks it, and does not read an adapter's base.
    """
    run_folder = Path(run_folder).absolute()
    if is_main():
        folders.finish_publishing(run_folder)
    problems = []
    for step in reversed(broadcast_json(checkpoint_steps(run_folder), "checkpoint/steps")):
        try:
            checkpoint = _with_base(agree_on_damage(functools.partial(_open_step, run_folder, step)), verify=not quiet)
            restored = agree_on_damage(functools.partial(restore, checkpoint))
        except DamagedCheckpointError as error:
            problems.append(str(error).rsplit(". ", 1)[0])  # without its advice
            if not quiet:
                _mark(run_folder, step, True)
            continue
        if quiet:
            return restored
        _mark(run_folder, step, False)
        for problem in problems:
            logger.warning("%s. It is left as it is, and the run resumes from %s.", problem, checkpoint.path)
        return restored
    if problems:
        raise DamagedCheckpointError(
            f"No checkpoint in {run_folder} can be used. {'. '.join(problems[:3])}. Nothing was deleted. "
            "Restore one from a backup, or choose another MODEL_DIR to start again."
        )
    return None


def _mark(run_folder: Path, step: int, is_damaged: bool) -> None:
    if is_main():
        folders.mark_damage(checkpoint_folder(run_folder, step), is_damaged)
