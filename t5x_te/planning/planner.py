"""Plans a configured run, and variations of it, on a named number of GPUs."""

import dataclasses
import logging
from typing import Any

from t5x_te.backends.settings import BackendSettings
from t5x_te.errors import UserError
from t5x_te.gpus import CARDS
from t5x_te.model.architecture import Architecture
from t5x_te.parallel.mesh import batch_shards, make_mesh
from t5x_te.planning.compiling import Plan, make_plan
from t5x_te.planning.gpus import compile_only_devices, usable_memory
from t5x_te.planning.te_queries import answer_te_queries
from t5x_te.runs.resolving import resolve_architecture
from t5x_te.runs.settings import TrainRun
from t5x_te.runs.train.reference import planned_shape
from t5x_te.runs.train.remat import first_that_fits
from t5x_te.runs.train.setup import (
    abstract_batch,
    lengths_of,
    make_trainer,
    starting_checkpoint,
    without_needless_packing,
)
from t5x_te.runs.train.sizing import without_data
from t5x_te.runs.train.weights import tuning_from
from t5x_te.training.step import Trainer

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Layout:
    """The settings that decide what fits, and how fast it runs."""

    batch_size: int
    tp_size: int
    fsdp_size: int
    microbatches: int
    remat_policy: str
    scan_layers: bool

    def bindings(self) -> str:
        names = ("BATCH_SIZE", "TP_SIZE", "FSDP_SIZE", "NUM_MICROBATCHES", "REMAT_POLICY", "SCAN_LAYERS")
        return " ".join(f"--gin.{name}={value}" for name, value in zip(names, dataclasses.astuple(self), strict=True))


def devices_for(backend: BackendSettings, gpu: str, num_gpus: int) -> list[Any]:
    """Devices that only compile, with the backend made ready for them."""
    if backend.use_te:
        answer_te_queries(CARDS[gpu])
    devices = compile_only_devices(gpu, num_gpus)
    if backend.enable_fp8 and backend.scaling == "mxfp8":
        raise UserError(f"MXFP8 needs a Blackwell GPU, not an {gpu.upper()}. Choose 'delayed' or 'current' scaling.")
    return devices


class Planner:
    """Reads no data and no weights; a checkpoint is opened only if the architecture comes from it."""

    def __init__(self, run: TrainRun, gpu: str, num_gpus: int) -> None:
        self.gpu, self.num_gpus = gpu, num_gpus
        self._devices = devices_for(run.model.backend, gpu, num_gpus)
        checkpoint = None if run.model.architecture else starting_checkpoint(run)[0]
        run = dataclasses.replace(run, tuning=tuning_from(run.tuning, checkpoint, bool(run.model.add_tokens)))
        mesh = make_mesh(run.model.mesh, self._devices)
        run = dataclasses.replace(run, train_data=without_data(run.train_data, batch_shards(mesh)))
        self._run = without_needless_packing(run, mesh)
        self.architecture: Architecture = resolve_architecture(run.model, checkpoint)
        self._reference = planned_shape(run)
        self._plans: dict[Layout, Plan] = {}

    def configured(self) -> Layout:
        """With the way of running layers that the run would choose, which takes a compilation or more."""

        def compile_step(trainer: Trainer) -> tuple[Layout, int]:
            layout = self._layout_of(trainer)
            return layout, self.plan(layout).memory_bytes

        trainer = self._trainer(self._run)
        batch = abstract_batch(trainer, self._run.train_data)
        return first_that_fits(trainer, self._run.model.options, batch, usable_memory(self.gpu), compile_step)[1]

    def _layout_of(self, trainer: Trainer) -> Layout:
        shape, options = trainer.mesh.shape, trainer.objective.model.options
        return Layout(
            batch_size=self._run.train_data.batch_size,
            tp_size=shape["model"],
            fsdp_size=shape["fsdp"],
            microbatches=trainer.objective.microbatches,
            remat_policy=options.remat_policy,
            scan_layers=bool(options.scan_layers),
        )

    def trainer(self, layout: Layout) -> Trainer:
        """Raises `UserError` if the run could not start with this layout."""
        run, replace = self._run, dataclasses.replace
        model = replace(
            run.model,
            mesh=replace(run.model.mesh, model=layout.tp_size, fsdp=layout.fsdp_size),
            options=replace(run.model.options, remat_policy=layout.remat_policy, scan_layers=layout.scan_layers),
        )
        data = replace(run.train_data, batch_size=layout.batch_size)
        return self._trainer(replace(run, model=model, train_data=data, num_microbatches=layout.microbatches))

    def plan(self, layout: Layout) -> Plan:
        if layout not in self._plans:
            trainer, data = self.trainer(layout), self._run.train_data
            logger.info("Compiling %s", layout.bindings())
            lengths = lengths_of(data)
            self._plans[layout] = make_plan(trainer, self.gpu, layout.batch_size, lengths, data.pack, data.fields)
        return self._plans[layout]

    def _trainer(self, run: TrainRun) -> Trainer:
        return make_trainer(run, self.architecture, make_mesh(run.model.mesh, self._devices), self._reference)[0]
