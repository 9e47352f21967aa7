"""The workers of the `gpu` suite: the kernels' checks, the compilation of a case, and its timing.

A case is compiled and timed in two processes. Compiling takes minutes and almost none of the GPU's memory, so many do
it at once; timing takes seconds and most of that memory, in one piece. Needs only JAX, Flax and optax.
"""

import dataclasses
import functools
import importlib
import logging
import math
import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental import serialize_executable

from t5x_te.backends.base import MODULES
from t5x_te.backends.checks import runner
from t5x_te.backends.checks.verdicts import AttentionCheck
from t5x_te.backends.checks.verify import checks_of, with_checked_libraries, with_passing_kernels, without_kernels
from t5x_te.backends.settings import BackendSettings
from t5x_te.backends.workload import Workload
from t5x_te.benchmarks.gpu_cases import Recipe
from t5x_te.benchmarks.harness import queued_seconds
from t5x_te.benchmarks.workers import messages
from t5x_te.errors import UserError, first_line
from t5x_te.model.network import Features
from t5x_te.model.options import ModelOptions
from t5x_te.model.parameters import initial_parameters
from t5x_te.parallel.mesh import make_mesh, optimizer_shards, put_batch, with_optimizer_shards
from t5x_te.parallel.workers import pause_the_others
from t5x_te.planning.estimate import estimate_step
from t5x_te.runs.build import build_model, model_metadata
from t5x_te.runs.compile_cache import use_compilation_cache
from t5x_te.runs.settings import ModelSettings
from t5x_te.runs.train import remat
from t5x_te.training.gradients import Objective
from t5x_te.training.losses import CrossEntropy
from t5x_te.training.optimizers import AdamW
from t5x_te.training.state import shardings_of
from t5x_te.training.step import Trainer

logger = logging.getLogger(__name__)

Result = dict[str, Any]

_EXAMPLES_A_PACKED_ROW = 4


@dataclasses.dataclass(frozen=True)
class Job:
    """One case at one size, as the suite hands it to a worker.

    Attributes:
      fused: The modules whose kernels passed their check, and "attention" if ours did.
      usable_bytes: Of a GPU that a run has to itself; None on a CPU.
      program: The file in which the compiled step passes from one worker to the next.
    """

    size: str
    rows: int
    gpus: int
    case: str = "fp8"
    fp8: bool = True
    fused: tuple[str, ...] = ()
    usable_bytes: int | None = None
    program: str = ""

    @property
    def recipe(self) -> Recipe:
        return Recipe(self.size, self.rows, self.gpus)

    @property
    def packed(self) -> bool:
        return self.case == "packed"

    @property
    def settings(self) -> ModelSettings:
        """Whatever is not named here is as a user gets it."""
        use_te = self.case.startswith("te_")
        attention = "unfused" if self.case == "unfused_attention" else "auto"
        backend = BackendSettings(use_te=use_te, enable_fp8=self.fp8, emulate=True, attention=attention)
        scan_layers = True if self.case == "scanned" else None
        options = ModelOptions("bfloat16", self.recipe.dropout_rate, scan_layers=scan_layers)
        return ModelSettings(options=options, backend=backend)

    def batch_shapes(self, trainer: Trainer) -> Features:
        return trainer.abstract_batch(self.rows * self.gpus, *self.recipe.lengths, self.packed)

    def unchecked_trainer(self) -> tuple[Trainer, Workload]:
        """As `train` makes it, but with no dataset, whose libraries need not be installed."""
        settings = self.settings
        architecture = self.recipe.architecture
        mesh = make_mesh(settings.mesh, jax.local_devices()[: self.gpus])
        mesh = with_optimizer_shards(mesh, optimizer_shards(settings.mesh, mesh, architecture.emb_dim))
        lengths = dict(zip(("inputs", "targets"), self.recipe.lengths, strict=True))
        model, workload = build_model(settings, architecture, mesh, lengths, self.packed, training_sequences=self.rows)
        objective = Objective(model, CrossEntropy(z_loss=1e-4), microbatches=1)
        return Trainer(objective, AdamW(), mesh), workload

    def trainer(self) -> tuple[Trainer, Workload]:
        """With only the kernels in `fused`."""
        trainer, workload = self.unchecked_trainer()
        model = trainer.objective.model
        passed = () if self.case == "no_fused_kernels" else self.fused
        left_out = [name for name in (AttentionCheck.name, *MODULES) if name not in passed]
        backend = without_kernels(model.backend, left_out, trainer.mesh, workload)
        return trainer.with_model(dataclasses.replace(model, backend=backend)), workload


def check_kernels(recipes: list[Result], minutes: float) -> dict[str, Result]:
    """By size, the kernels that a run would use on one GPU, and what it would log of them."""
    use_compilation_cache("auto")

    uses = {}
    notes = {}
    for recipe in recipes:
        with messages(logging.INFO) as notes[recipe["size"]]:
            trainer, workload = Job(recipe["size"], recipe["rows"], gpus=1).unchecked_trainer()
        uses[recipe["size"]] = trainer.objective.model.backend, workload
    mesh = trainer.mesh
    # All sizes are checked side by side, and then decided one by one.
    checks = [check for backend, workload in uses.values() for check in checks_of(backend, mesh, workload)]
    verdicts = runner.verdicts_of_all_gpus(checks, mesh.local_devices, minutes=minutes)
    results = {}
    for size, (backend, workload) in uses.items():
        with messages(logging.INFO) as decisions:
            (backend,) = with_passing_kernels([(backend, workload)], mesh, verdicts)
        results[size] = {
            "fused": [check.name for check in checks_of(backend, mesh, workload)],
            "notes": [
                line for line in notes[size] + decisions if line.startswith(("Running without our", "Our kernel"))
            ],
        }
    return results


def compile_case(fields: Result) -> Result:
    """Checks attention and chooses the layers as a run does, and leaves the step in the job's file."""
    use_compilation_cache(None)  # A program that came from the cache can lose its kernels when it is serialised again.
    job = Job(**fields)

    def compile_step(candidate: Trainer) -> tuple[jax.stages.Compiled, int]:
        step = candidate.compile(job.batch_shapes(candidate))
        return step, remat.compiled_bytes(step)

    with messages(logging.WARNING) as warnings:
        trainer, workload = job.trainer()
        backend = with_checked_libraries(trainer.objective.model.backend, trainer.mesh, workload)
        trainer = trainer.with_model(dataclasses.replace(trainer.objective.model, backend=backend))
        shapes = job.batch_shapes(trainer)
        usable_bytes = job.usable_bytes or math.inf
        trainer, step = remat.first_that_fits(trainer, job.settings.options, shapes, usable_bytes, compile_step)
        try:
            Path(job.program).write_bytes(pickle.dumps(serialize_executable.serialize(step)))
        except Exception as error:  # The timing worker can still compile it.
            logger.warning("The compiled step could not be handed on (%s).", first_line(error)[:200])
    metadata = model_metadata(trainer.objective.model, trainer.mesh)
    kept = {name: metadata[name] for name in ("backend", "scan_layers", "remat_policy", "optimizer_shards")}
    return kept | _estimate(step, trainer) | {"bytes": remat.compiled_bytes(step), "warnings": warnings}


def _estimate(step: jax.stages.Compiled, trainer: Trainer) -> Result:
    try:
        return {"estimate": estimate_step(step.as_text() or "", trainer.mesh.local_devices[0].device_kind).to_json()}
    except UserError as error:
        return {"no_estimate": str(error)}
    except Exception as error:  # An instruction that the count does not know must not cost the measurement.
        return {"no_estimate": f"The estimate failed ({type(error).__name__}: {first_line(error)[:200]})."}


def time_case(fields: Result, compiled: Result, repeats: int) -> Result:
    """`compiled` is what `compile_case` gave."""
    use_compilation_cache("auto")
    job = Job(**fields)
    trainer = _as_compiled(job.trainer()[0], compiled)
    shapes = job.batch_shapes(trainer)
    if job.fused:  # This import tells XLA where Mosaic's runtime is, which our kernels need in order to load.
        importlib.import_module("jax.experimental.mosaic.gpu")
    with messages(logging.WARNING) as warnings:
        step = _load(job.program, trainer, shapes)
    arch = trainer.objective.model.architecture
    batch = put_batch(trainer.mesh, random_rows(shapes, arch.vocab_size))
    state = trainer.new_state(initial_parameters(arch, 0, shardings_of(trainer.abstract_state.params)))
    totals_by_step = []

    def queue_step() -> Callable[[], object]:
        nonlocal state
        state, totals = step(state, batch, np.float32(1e-4))
        totals_by_step.append(totals)
        return functools.partial(jax.block_until_ready, totals)

    queue_step()()  # loads the kernels, which the others need not wait for
    pause_the_others()
    seconds = queued_seconds(queue_step, repeats)
    losses = [float(jax.device_get(totals_by_step[index])["loss"]) for index in (0, -1)]
    if not math.isfinite(losses[-1]):
        raise FloatingPointError("the loss is not finite")
    return {
        "seconds": seconds,
        "losses": [loss / batch["decoder_loss_weights"].size for loss in losses],
        "warnings": [*compiled["warnings"], *warnings],
    }


def _as_compiled(trainer: Trainer, compiled: Result) -> Trainer:
    model = trainer.objective.model
    options = dataclasses.replace(model.options, **{name: compiled[name] for name in ("scan_layers", "remat_policy")})
    backend: Any = model.backend
    if backend.attention.name != compiled["backend"]["attention"]:  # It failed its check.
        backend = dataclasses.replace(backend, attention=backend.attention.fallback)
    return trainer.with_model(dataclasses.replace(model, options=options, backend=backend))


def _load(program: str, trainer: Trainer, shapes: Features) -> jax.stages.Compiled:
    try:
        (code, inputs, outputs), devices = pickle.loads(Path(program).read_bytes()), list(trainer.mesh.devices.flat)
        return serialize_executable.deserialize_and_load(code, inputs, outputs, execution_devices=devices)
    except Exception as error:  # JAX calls this interface experimental.
        logger.warning("The compiled step did not load (%s), and was compiled again.", first_line(error)[:200])
        return trainer.compile(shapes)


def random_rows(shapes: Features, vocab_size: int) -> dict[str, np.ndarray]:
    """Full rows. Packed ones hold examples of equal length."""
    rng, rows = np.random.default_rng(0), {}
    for name, like in shapes.items():
        segment, position = np.divmod(np.arange(like.shape[1]), like.shape[1] // _EXAMPLES_A_PACKED_ROW)
        kinds = {"tokens": rng.integers(2, vocab_size, like.shape), "weights": 1, "ids": 1 + segment}
        values: Any = (kinds | {"positions": position})[name.rpartition("_")[2]]
        rows[name] = np.broadcast_to(values, like.shape).astype(np.int32)
    return rows
