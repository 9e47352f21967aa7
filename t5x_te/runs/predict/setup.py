"""From a checkpoint to a model that predicts: what `eval`, `infer` and the Python API share."""

import contextlib
import dataclasses
import logging
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from jax.sharding import Mesh

from t5x_te.backends.workload import Workload
from t5x_te.checkpoints.opening import open_checkpoint
from t5x_te.checkpoints.source import Checkpoint
from t5x_te.checkpoints.task_record import as_gin, recorded_macros, task_record
from t5x_te.data.vocabulary import Vocabulary
from t5x_te.decoding.settings import DecodeSettings
from t5x_te.decoding.weights import Weights
from t5x_te.errors import UserError
from t5x_te.model.model import Model
from t5x_te.parallel import processes
from t5x_te.parallel.mesh import make_mesh
from t5x_te.reporting.run_record import read_run_record, update_run_record
from t5x_te.reporting.timing import TimeLedger
from t5x_te.runs.build import build_model, describe_model, model_metadata, verified
from t5x_te.runs.data_summary import describe_files
from t5x_te.runs.fingerprint import settings_digest
from t5x_te.runs.predict.decoding import batch_size_of, describe_decoding, largest_batch
from t5x_te.runs.predict.weights import read_arranged, read_fp8
from t5x_te.runs.recording import explaining_memory, recording
from t5x_te.runs.resolving import require_decoder, resolve
from t5x_te.runs.settings import EvalRun, InferRun, ModelSettings, SummaryLine, SummaryWarning
from t5x_te.tasks.dataset import Dataset
from t5x_te.tasks.inventory import inventory

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class PredictSetup:
    """A checkpoint with its model as training would build it. `load` gives the model to predict with."""

    checkpoint: Checkpoint
    model: Model
    workload: Workload
    mesh: Mesh
    vocabulary: Vocabulary

    def verified(self) -> "PredictSetup":
        return dataclasses.replace(self, model=verified(self.model, self.mesh, self.workload))

    def load(self) -> tuple[Model, Weights]:
        fp8 = read_fp8(self.checkpoint, self.model, self.mesh)
        model = self.model.for_inference(has_fp8_scales=bool(fp8))
        return model, Weights(read_arranged(self.checkpoint, model, self.mesh), fp8)

    def describe(self, run: EvalRun | InferRun) -> list[SummaryLine]:
        adapted = f", an adapter for {self.checkpoint.base.name}" if self.checkpoint.base else ""
        return [
            *describe_model(self.model, self.mesh),
            f"Checkpoint: {self.checkpoint.path} (step {self.checkpoint.step:,}){adapted}",
            _describe_data(run.data, self.mesh),
            *describe_files(inventory([run.data])),
            describe_decoding(run.model.decoding),
            *run.config_notes,
            *self._differences_from_training(run.data),
        ]

    def _differences_from_training(self, data: Dataset) -> list[SummaryLine]:
        trained = recorded_macros(self.checkpoint.hf_settings)
        used = task_record(data)["macros"]
        names = [name for name in ("TEMPLATE", "LABELS") if name in trained and trained[name] != used.get(name)]
        then = as_gin({name: trained[name] for name in names})
        now = as_gin({name: used.get(name) for name in names})
        return [SummaryWarning(f"The checkpoint was trained with {then}, but this run has {now}.")] if names else []

    def model_digest(self) -> str:
        """Of all but the weights that decides the logits. The batch size and the devices do not."""
        adapters = [(adapter.kernel, adapter.scale) for adapter in self.checkpoint.lora]
        model = self.model
        return settings_digest([model.architecture.to_json(), model.options.dtype, model.backend.name, adapters])

    def metadata(self, run: EvalRun | InferRun) -> dict[str, Any]:
        return model_metadata(self.model.for_inference(has_fp8_scales=True), self.mesh) | {
            "kind": _command(run),
            "checkpoint": run.checkpoint,
            "step": self.checkpoint.step,
            "task": run.data.task.name,
            "data": run.data.source_name,
            "data_files": inventory([run.data]),
            "split": run.data.split,
            "batch_size": batch_size_of(run.data),
            "lengths": dict(run.data.lengths or {}),
            "decoding": run.model.decoding.to_json(),
        }


def _describe_data(data: Dataset, mesh: Mesh) -> str:
    is_one_file = os.path.isfile(data.source_name) and data.label.isidentifier()  # which serves as any split
    source = data.source_name if is_one_file else f"{data.source_name} ({data.label})"
    size = f"{'up to ' * data.auto_batch}{largest_batch(data, mesh)}"
    return f"Data: {data.task.name} on {source}, in batches of {size}"


def open_agreed(path: str) -> Checkpoint:
    """The same checkpoint on every process, even from the folder of a run that is saving newer ones."""
    checkpoint = open_checkpoint(path)
    step, main_path = processes.broadcast_json([checkpoint.step, checkpoint.path])
    return checkpoint if checkpoint.step == step else open_checkpoint(main_path)


def set_up_prediction(settings: ModelSettings, checkpoint: Checkpoint, data: Dataset | None = None) -> PredictSetup:
    """The setup, with all checked that can be without compiling or writing anything."""
    mesh = make_mesh(settings.mesh)
    architecture, vocabulary, _ = resolve(settings, checkpoint, data)
    model, workload = build_model(settings, architecture, mesh)
    setup = PredictSetup(checkpoint, dataclasses.replace(model, lora=checkpoint.lora), workload, mesh, vocabulary)
    if data is not None:
        require_decoder(architecture)
        data.check(vocabulary)
    return setup


def decoding_digest(settings: DecodeSettings) -> str:
    return settings_digest(settings.to_json() | {"fast_path": None})


def refuse_a_training_runs_folder(run: EvalRun | InferRun) -> None:
    command = _command(run)
    if not run.overwrite and processes.broadcast_json(read_run_record(run.output_dir).get("kind")) == "train":
        raise UserError(
            f"{run.output_dir} holds a training run and its results. Choose another {command.upper()}_OUTPUT_DIR, "
            f"such as {run.output_dir / command}, or set OVERWRITE=True to replace those of this task."
        )


def another_jobs_results(run: EvalRun | InferRun, path: Path, changed: Sequence[str]) -> UserError:
    """The refusal to write where `path` is. `changed` are the parts that differ; none where its job is unknown."""
    origin = f"whose {' and '.join(changed)} differed from this one's" if changed else "that may not be this one"
    return UserError(
        f"{path} holds the results of a job {origin}. Choose another {output_setting(run)}, "
        "or set OVERWRITE=True to replace them."
    )


def output_setting(run: EvalRun | InferRun) -> str:
    """The setting that says where the results go."""
    return "--output" if isinstance(run, InferRun) and run.output_file else f"{_command(run).upper()}_OUTPUT_DIR"


def _command(run: EvalRun | InferRun) -> str:
    return "eval" if isinstance(run, EvalRun) else "infer"


def record_folder(run: EvalRun | InferRun) -> Path:
    """Where `run.json` and `config.gin` go. Those of a training run are never replaced."""
    if read_run_record(run.output_dir).get("kind") != "train":
        return run.output_dir
    return run.output_dir / _command(run)


@contextlib.contextmanager
def recorded(run: EvalRun | InferRun, setup: PredictSetup, clock: TimeLedger, write: bool = True) -> Iterator[None]:
    """Keeps `run.json` and `config.gin`, with how the block ended."""
    folder = record_folder(run)
    record = recording(folder, setup.metadata(run), run.config_text, time=clock.seconds)
    with record if write else contextlib.nullcontext():
        with explaining_memory("Lower BATCH_SIZE or NUM_BEAMS, set INPUT_LENGTH, or raise TP_SIZE."):
            yield
        logger.debug("%s", clock.summary())
        if write and processes.is_main():
            update_run_record(folder, status="finished", time=clock.seconds)
