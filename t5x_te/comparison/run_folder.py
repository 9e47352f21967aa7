"""Reads what a training or evaluation run left in its folder."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from t5x_te.errors import UserError
from t5x_te.model.architecture import Architecture
from t5x_te.reporting.metrics_log import HELD_OUT_FOLDER, TASK_METRICS_FOLDER, TRAIN_FILE, metrics_files
from t5x_te.reporting.run_record import RECORD_FILE, read_run_record
from t5x_te.reporting.step_file import Row, read_rows

LOSS = "loss_per_nonpadding_target_token"
_BACKEND_LABELS = {"plain": "no FP8", "te": "TE, no FP8", "xla_fp8": "XLA FP8", "te_fp8": "TE FP8"}


@dataclasses.dataclass(frozen=True)
class RunFolder:
    """Attributes:
    record: The content of `run.json`.
    held_out, task_metrics: Rows by task.
    parent: The run that wrote the checkpoint this one starts from or scores, if its folder is still there.
    """

    path: Path
    record: Mapping[str, Any]
    architecture: Architecture
    train: list[Row]
    held_out: Mapping[str, list[Row]]
    task_metrics: Mapping[str, list[Row]]
    parent: "RunFolder | None" = None

    @property
    def name(self) -> str:
        return self.path.resolve().name

    @property
    def is_training(self) -> bool:
        return "last_step" in self.record

    @property
    def backend(self) -> str:
        return self.section("backend").get("name", "plain")

    @property
    def fp8(self) -> bool:
        return self.backend.endswith("fp8")

    @property
    def trains_a_part(self) -> bool:
        """With LoRA or frozen weights."""
        return self.record.get("trained_parameters") not in (None, self.record.get("parameters"))

    @property
    def emulated(self) -> bool:
        return bool(self.section("backend").get("emulated"))

    @property
    def backend_label(self) -> str:
        return _BACKEND_LABELS.get(self.backend, self.backend) + (", emulated" if self.emulated else "")

    @property
    def device_kind(self) -> str:
        return self.section("hardware").get("device_kind", "unknown").replace("cpu", "CPU")

    @property
    def device_count(self) -> int:
        return self.section("hardware").get("device_count", 1)

    @property
    def starting_step(self) -> int:
        """Of the first attempt, however often the run was resumed."""
        return self.record.get("origin_step", self.record.get("first_step", 0))

    @property
    def lineage(self) -> list["RunFolder"]:
        """This run, then the runs its weights came through, newest first."""
        return [self, *(self.parent.lineage if self.parent else [])]

    @property
    def origin(self) -> str | None:
        """The checkpoint at the start of the lineage; None if the weights began at random."""
        return _source(self.lineage[-1].record)

    def section(self, name: str) -> Mapping[str, Any]:
        """A nested part of the record; empty if it is missing."""
        section = self.record.get(name)
        return section if isinstance(section, Mapping) else {}


def curve(rows: list[Row], metric: str) -> dict[int, float]:
    """The metric by step, where it was logged and finite."""
    return {row["step"]: row[metric] for row in rows if isinstance(row.get(metric), int | float)}


def history(run: RunFolder) -> list[Row]:
    """A row for each step: the mean `loss`, `learning_rate`, `eval_loss`, and `eval_NAME` for the task's metrics.

    With several tasks, the task's name and a slash come before the last two.
    """
    curves = {"loss": _mean_loss(run.train), "learning_rate": curve(run.train, "learning_rate/current")}
    tasks = list({**run.held_out, **run.task_metrics})
    for task in tasks:
        own = {"loss": _mean_loss(run.held_out.get(task, []))} | metric_curves(run.task_metrics.get(task, []))
        curves |= {f"{task}/" * (len(tasks) > 1) + f"eval_{name}": values for name, values in own.items()}
    steps = sorted({step for values in curves.values() for step in values})
    return [{"step": step} | {name: by[step] for name, by in curves.items() if step in by} for step in steps]


def _mean_loss(rows: list[Row]) -> dict[int, float]:
    """Per token or, for a loss that has no such metric, per example."""
    return curve(rows, LOSS) or curve(rows, "loss")


def metric_curves(rows: list[Row]) -> dict[str, dict[int, float]]:
    """Every metric of a task's rows, by step. The count of examples is none."""
    names = dict.fromkeys(name for row in rows for name in row if name not in ("step", "examples"))
    return {name: values for name in names if (values := curve(rows, name))}


def load_runs(*folders: str | Path) -> list[RunFolder]:
    """Each is a run's folder or a folder of those, such as `baselines/runs`."""
    return [load_run(path) for folder in folders for path in run_folders_in(folder) or [Path(folder).expanduser()]]


def run_folders_in(folder: str | Path) -> list[Path]:
    """The folder itself if it holds a run, otherwise the runs directly inside it."""
    folder = Path(folder).expanduser()
    if (folder / RECORD_FILE).is_file():
        return [folder]
    return sorted(path.parent for path in folder.glob(f"[!.]*/{RECORD_FILE}"))


def load_run(folder: Path, descendants: tuple[Path, ...] = ()) -> RunFolder:
    record = _checked_record(folder)
    try:
        architecture = Architecture.from_json(record["architecture"])
    except (KeyError, TypeError, UserError):
        raise UserError(
            f"{folder / RECORD_FILE} does not describe a model. Give the folder of a training or evaluation run."
        ) from None
    # An evaluation into a training run's folder adds to its scores, and keeps its own record one level down.
    if split := read_run_record(folder / "eval").get("split"):
        record["split"] = split
    seen = (*descendants, folder.resolve())
    parent = _parent_folder(folder, record)
    return RunFolder(
        path=folder,
        record=record,
        architecture=architecture,
        train=read_rows(folder / TRAIN_FILE),
        held_out=_rows_by_task(folder / HELD_OUT_FOLDER),
        task_metrics=_rows_by_task(folder / TASK_METRICS_FOLDER),
        parent=load_run(parent, seen) if parent and parent.resolve() not in seen else None,
    )


def _checked_record(folder: Path) -> dict[str, Any]:
    if record := read_run_record(folder):
        return record
    if (folder / RECORD_FILE).exists():
        raise UserError(f"{folder / RECORD_FILE} cannot be read as JSON. Restore it, or leave this run out.")
    cause = f"{folder} has no {RECORD_FILE}" if folder.is_dir() else f"There is no folder {folder}"
    raise UserError(f"{cause}. Give a run's MODEL_DIR or EVAL_OUTPUT_DIR, or a folder of them.")


def _rows_by_task(folder: Path) -> dict[str, list[Row]]:
    return {task: rows for task, path in metrics_files(folder).items() if (rows := read_rows(path))}


def _source(record: Mapping[str, Any]) -> str | None:
    return record.get("initial_checkpoint") or record.get("checkpoint")


def _parent_folder(folder: Path, record: Mapping[str, Any]) -> Path | None:
    if not (source := _source(record)):
        return None
    # A recorded copy has no working directory, and names its parent relative to itself.
    path = Path(record.get("working_directory", folder)) / source
    path = path.parent if path.name.startswith("checkpoint_") or path.name in ("best", "latest") else path
    return path if "architecture" in read_run_record(path) else None
