"""From a run's settings to its trainer and first checkpoint: what `train`, `plan` and the benchmarks share."""

import dataclasses
import logging
import os
from pathlib import Path
from typing import NamedTuple

from jax.sharding import Mesh

from t5x_te.backends.devices import on_gpu
from t5x_te.backends.settings import BackendSettings
from t5x_te.backends.workload import Workload
from t5x_te.checkpoints.layers import with_layers
from t5x_te.checkpoints.opening import open_checkpoint, resume_latest
from t5x_te.checkpoints.source import Checkpoint, NoCheckpointError
from t5x_te.errors import UserError
from t5x_te.model.architecture import Architecture
from t5x_te.model.lora import Lora
from t5x_te.model.model import Model
from t5x_te.model.network import Features
from t5x_te.model.parameters import weight_table
from t5x_te.parallel.mesh import batch_shards, optimizer_shards, with_optimizer_shards
from t5x_te.runs.build import build_model, check_mesh_divides
from t5x_te.runs.settings import TrainRun
from t5x_te.tasks.dataset import Dataset
from t5x_te.training.gradients import Objective
from t5x_te.training.step import Trainer

logger = logging.getLogger(__name__)

# Activations of about this many numbers stay in a CPU's cache: one sequence of 512 tokens for T5-small.
_CPU_MICROBATCH_ELEMENTS = 512 * 512


class ReferenceShape(NamedTuple):
    """What the step needs to know of a teacher or reference.

    Attributes:
      shares_base: It reads the weights that LoRA has frozen, in place of a copy. `lora` is then its own adapters.
    """

    architecture: Architecture
    shares_base: bool = False
    lora: Lora = ()


def starting_checkpoint(run: TrainRun) -> tuple[Checkpoint | None, bool]:
    """(checkpoint, whether it is the run's own). A run that has its own no longer needs the initial one to exist."""
    if own := resume_latest(run.model_dir, lambda checkpoint: checkpoint, quiet=True):
        return own, True
    return open_initial_checkpoint(run), False


def open_initial_checkpoint(run: TrainRun) -> Checkpoint | None:
    """None for a run that starts from new weights."""
    if not run.initial_checkpoint:
        return None
    try:
        return open_as_initial(run, run.initial_checkpoint)
    except NoCheckpointError:
        if not run.fallback_to_scratch:
            raise
        return None


def open_as_initial(run: TrainRun, path: str) -> Checkpoint:
    """The checkpoint with only the run's INITIAL_LAYERS."""
    checkpoint = open_checkpoint(path)
    return checkpoint if run.initial_layers is None else with_layers(checkpoint, run.initial_layers)


def is_same_path(first: str | Path, second: str | Path) -> bool:
    return os.path.realpath(os.path.expanduser(first)) == os.path.realpath(os.path.expanduser(second))


def make_trainer(
    run: TrainRun, architecture: Architecture, mesh: Mesh, reference: ReferenceShape | None = None
) -> tuple[Trainer, Workload]:
    """The trainer, and the work for which to check its kernels. The mesh may be of devices that only compile.

    Where the loss compares with a frozen model, `reference` is by default that of a run's initial weights.
    """
    data = run.train_data
    backend = run.model.backend
    check_mesh_divides(architecture, mesh.shape)
    mesh = with_optimizer_shards(mesh, optimizer_shards(run.model.mesh, mesh, architecture.emb_dim))
    microbatches = run.num_microbatches or _default_microbatches(architecture, backend, mesh, data)
    sequences = data.batch_size // batch_shards(mesh) // microbatches
    model, workload = build_model(run.model, architecture, mesh, data.lengths, has_segments(data), sequences)
    model = run.tuning.applied_to(model)
    _check_batch(backend, mesh, data, microbatches)
    frozen_model = None
    if run.loss.compares_with:
        reference = reference or ReferenceShape(architecture, shares_base=bool(model.lora))
        frozen_model, _ = build_reference(run, model, reference, mesh, data)
    return Trainer(Objective(model, run.loss, microbatches, frozen_model), run.optimizer, mesh), workload


def build_reference(
    run: TrainRun, model: Model, shape: ReferenceShape, mesh: Mesh, data: Dataset
) -> tuple[Model, Workload]:
    """The frozen model that the loss compares with, and its work on this data.

    It runs without dropout, and without FP8, whose scales would make it a function that changes from step to step.
    """
    check_mesh_divides(shape.architecture, mesh.shape, owner=str(run.loss.compares_with))
    settings = dataclasses.replace(
        run.model,
        options=dataclasses.replace(model.options, dropout_rate=0.0, remat_policy="none"),
        backend=dataclasses.replace(run.model.backend, enable_fp8=False),
    )
    reference, workload = build_model(settings, shape.architecture, mesh, data.lengths, has_segments(data))
    held = frozenset(weight_table(shape.architecture))
    if shape.shares_base:
        held -= model.frozen
    return dataclasses.replace(reference, lora=shape.lora, frozen=held), workload


def has_segments(data: Dataset) -> bool:
    """Whether attention is given segments. An example with several targets has them even where it is not packed."""
    return bool(data.pack) or data.fields.has_several_targets


def without_needless_packing(run: TrainRun, mesh: Mesh, own_checkpoint: Checkpoint | None = None) -> TrainRun:
    """The run, unpacked if each example fills its sequence: packing would widen a GPU's attention heads to no gain.

    A resumed run goes on as it began, since the odd short example's place depends on it.
    """
    data = run.train_data
    if own_checkpoint:
        choices = own_checkpoint.info.choices
        unpack = choices is not None and not choices["pack"]
    else:
        unpack = on_gpu(mesh) and run.model.backend.attention != "unfused"
    if not (unpack and data.pack and data.fills_sequences):
        return run
    logger.info("Sequences are not packed, as each example of %s fills one.", data.task.name)
    return dataclasses.replace(run, train_data=dataclasses.replace(data, pack=False))


def held_out_microbatches(trainer: Trainer, train_data: Dataset, held_out_data: Dataset) -> int:
    """The fewest that are no larger than training's, which are known to fit; else as many as the batch allows."""
    backend = trainer.objective.model.backend.settings
    needed = held_out_data.batch_size * trainer.objective.microbatches / train_data.batch_size
    microbatches = _fewest_microbatches(backend, trainer.mesh, held_out_data, at_least=needed)
    _check_batch(backend, trainer.mesh, held_out_data, microbatches)
    return microbatches


def abstract_batch(trainer: Trainer, data: Dataset) -> Features:
    return trainer.abstract_batch(data.batch_size, *lengths_of(data), data.pack, data.fields)


def lengths_of(data: Dataset) -> tuple[int, int]:
    lengths = data.sequence_lengths()
    return lengths["inputs"], lengths["targets"]


def _default_microbatches(architecture: Architecture, backend: BackendSettings, mesh: Mesh, data: Dataset) -> int:
    if on_gpu(mesh):
        return 1
    elements = data.batch_size // batch_shards(mesh) * max(lengths_of(data)) * architecture.emb_dim
    return _fewest_microbatches(backend, mesh, data, at_least=elements / _CPU_MICROBATCH_ELEMENTS)


def _fewest_microbatches(backend: BackendSettings, mesh: Mesh, data: Dataset, at_least: float) -> int:
    """The smallest count from `at_least` up that divides a device's batch into valid shapes; else the largest."""
    sequences = data.batch_size // batch_shards(mesh)
    largest = 1
    for count in range(1, sequences + 1):
        tokens = (sequences // count * length for length in lengths_of(data))
        if sequences % count or any(size % backend.shape_multiple for size in tokens):
            continue
        if count >= at_least:
            return count
        largest = count
    return largest


def _check_batch(backend: BackendSettings, mesh: Mesh, data: Dataset, microbatches: int) -> None:
    parts = batch_shards(mesh) * microbatches
    if data.batch_size % parts:
        raise UserError(
            f"BATCH_SIZE is {data.batch_size} (split {data.split!r}), which {batch_shards(mesh)} data shard(s) x "
            f"{microbatches} microbatch(es) do not divide. Use a multiple of {parts}, or change NUM_MICROBATCHES."
        )
    sequences = data.batch_size // parts
    multiple = backend.shape_multiple
    for length in lengths_of(data):
        if sequences * length % multiple:
            raise UserError(
                f"FP8 needs a multiple of {multiple} tokens in each matmul, but a device's microbatch has {sequences} "
                f"sequence(s) of {length}. Make TASK_FEATURE_LENGTHS multiples of {multiple}, or set ENABLE_FP8=False."
            )
