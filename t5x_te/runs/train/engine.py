"""The part of a training run that is on the devices: its state, its checked kernels and its compiled step."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from t5x_te.backends.base import Backend
from t5x_te.backends.checks.verify import verify_backends
from t5x_te.backends.selection import select_backend
from t5x_te.checkpoints.host_tensor import HostTensor
from t5x_te.checkpoints.info import Choices
from t5x_te.checkpoints.source import Base
from t5x_te.model.model import Model
from t5x_te.model.network import Features
from t5x_te.reporting.trackers.base import Trackers
from t5x_te.runs.train import remat
from t5x_te.runs.train.callbacks.evaluator import Evaluator
from t5x_te.runs.train.plan import Start, TrainPlan
from t5x_te.runs.train.restore import restore_state
from t5x_te.runs.train.setup import ReferenceShape, abstract_batch, build_reference, has_segments, lengths_of
from t5x_te.runs.train.weights import tensors_to_save
from t5x_te.training.freezing import rearranged
from t5x_te.training.gradients import Objective
from t5x_te.training.metrics import Totals
from t5x_te.training.reference import rearranged_reference
from t5x_te.training.state import TrainState
from t5x_te.training.step import Trainer, TrainStep


class Engine:
    """Does the arithmetic that the loop asks for, and decides nothing about when.

    Call `check_kernels` once, then `restore` and `compile` for each attempt.

    Attributes:
      base: The model that the run's adapters belong to, once it has been restored; None without LoRA.
    """

    _state: TrainState
    _unrounded: Mapping[str, HostTensor]

    def __init__(self, plan: TrainPlan) -> None:
        self.base: Base | None = None
        self._plan = plan
        self._trainer = plan.trainer
        self._backends: dict[str, Backend] = {}
        self._compiled: TrainStep | None = None
        self._has_fp8_scales = False

    @property
    def model(self) -> Model:
        return self._trainer.objective.model

    def check_kernels(self) -> None:
        """Chooses and checks a backend apart for the training step, the held-out loss and prediction.

        A teacher or reference has its own for the first two.
        """
        plan = self._plan
        uses = {"training": (plan.model.backend, plan.workload)}
        workloads = {}
        if data := plan.held_out_data:
            workloads["held_out"] = plan.workload.without_gradients(lengths_of(data), has_segments(data))
        if plan.metrics_data:
            workloads["prediction"] = plan.workload.without_gradients()
        for use, workload in workloads.items():
            uses[use] = select_backend(plan.run.model.backend, plan.mesh, workload), workload
        if reference := plan.trainer.objective.reference:
            shape = ReferenceShape(reference.architecture)
            for use, data in (("reference", plan.run.train_data), ("held_out_reference", plan.held_out_data)):
                if data:
                    model, workload = build_reference(plan.run, plan.model, shape, plan.mesh, data)
                    uses[use] = model.backend, workload
        self._backends = dict(zip(uses, verify_backends(list(uses.values()), plan.mesh), strict=True))
        training = dataclasses.replace(plan.model, backend=self._backends["training"])
        self._trainer = plan.trainer.with_model(training, self._for_use("reference", reference))

    def _for_use(self, use: str, model: Model | None) -> Model | None:
        """The model with the backend that was checked for this use. None if the run has no such use."""
        if model is None or use not in self._backends:
            return None
        return dataclasses.replace(model, backend=self._backends[use])

    def restore(self, start: Start) -> None:
        if hasattr(self, "_state"):
            del self._state, self._unrounded  # There may be no memory for two.
        restored = restore_state(self._plan, self._trainer, start)
        self._state = restored.state
        self._has_fp8_scales = restored.has_fp8_scales
        self._unrounded = restored.unrounded
        self.base = restored.base

    def compile(self, on_progress: Callable[[], None]) -> None:
        """Compiles the step with the fastest way of running the layers that fits. It also serves after a rollback."""
        if self._compiled is not None:
            return
        plan = self._plan
        batch = abstract_batch(self._trainer, plan.run.train_data)

        def compile_step(trainer: Trainer) -> tuple[jax.stages.Compiled, int]:
            step = trainer.compile(batch)
            on_progress()
            return step, remat.compiled_bytes(step)

        restored_for = self._trainer.objective
        memory = remat.usable_memory(plan.mesh)
        self._trainer, self._compiled = remat.first_that_fits(
            self._trainer, plan.run.model.options, batch, memory, compile_step, plan.start.info.choices
        )
        state = self._state
        chosen = self._trainer.objective
        self._state = state.replace(
            frozen=rearranged(state.frozen, restored_for.model, chosen.model, plan.mesh),
            reference=rearranged_reference(state.reference, restored_for.reference, chosen.reference, plan.mesh),
        )

    def choices(self) -> Choices:
        return Choices(
            scan_layers=self.model.options.scan_layers,
            remat_policy=self.model.options.remat_policy,
            pack=bool(self._plan.run.train_data.pack),
        )

    def step(self, batch: Features, learning_rate: np.float32) -> Totals:
        """Queues one training step, and returns its totals without waiting for them."""
        assert self._compiled is not None
        self._state, totals = self._compiled(self._state, batch, learning_rate)
        self._has_fp8_scales = True
        return totals

    def reset(self, step: int) -> None:
        """Keeps the weights, and starts the optimizer's state and the FP8 scales anew."""
        old = self._state
        self._state = self._trainer.new_state(
            old.params, step, self._plan.seed, frozen=old.frozen, reference=old.reference
        )

    def tensors(self) -> dict[str, Any]:
        """The state, under the names that a checkpoint gives it."""
        return tensors_to_save(self.model, self._plan.mesh, self._state, self._unrounded)

    def evaluation_state(self) -> TrainState:
        """The state, without FP8 scales until they have been restored or measured."""
        return self._state if self._has_fp8_scales else self._state.replace(fp8={})

    def evaluator(self, trackers: Trackers) -> Evaluator:
        held_out = self._for_use("held_out", self.model)
        reference = self._for_use("held_out_reference", self._trainer.objective.reference)
        objective = held_out and Objective(held_out, self._plan.run.loss, self._plan.held_out_microbatches, reference)
        return Evaluator(self._plan, objective, self._for_use("prediction", self.model), trackers)
