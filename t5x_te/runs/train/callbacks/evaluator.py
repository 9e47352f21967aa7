"""Evaluation during training: the held-out loss and the task's metrics."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax

from t5x_te.model import layout
from t5x_te.model.model import Model
from t5x_te.model.network import Features
from t5x_te.model.parameters import Tree
from t5x_te.parallel.mesh import data_shard_of_process, put_batch
from t5x_te.reporting.trackers.base import Trackers
from t5x_te.runs.predict.task_metrics import Results, TaskEvaluator
from t5x_te.runs.train.plan import TrainPlan
from t5x_te.tasks.dataset import Dataset
from t5x_te.training.gradients import Objective
from t5x_te.training.metrics import Totals, add_totals, batch_totals, summarise
from t5x_te.training.reference import reference_weights
from t5x_te.training.state import TrainState


class Evaluator:
    """Reads the state that it is given, and changes nothing in it. None stands for an evaluation that is off."""

    def __init__(
        self, plan: TrainPlan, held_out: Objective | None, prediction_model: Model | None, trackers: Trackers
    ) -> None:
        run = plan.run
        self._plan = plan
        self._held_out = held_out
        self._arrange = jax.jit(held_out.model.weights) if held_out else None
        self._batches: dict[str, list[Any]] = {}
        self._tasks = None
        if prediction_model and plan.metrics_data:
            self._tasks = TaskEvaluator(
                prediction_model,
                plan.mesh,
                plan.vocabulary,
                plan.metrics_data,
                run.model.decoding,
                output_dir=run.model_dir,
                num_examples=run.eval_num_examples,
                write_n_results=run.eval_write_n_results,
                trackers=trackers,
            )

    def held_out_losses(self, state: TrainState, on_batch: Callable[[], None]) -> Results:
        plan = self._plan
        if not (plan.held_out_data and self._held_out and self._arrange):
            return {}
        model = self._held_out.model.for_evaluation(has_fp8_scales=bool(state.fp8))
        objective = dataclasses.replace(self._held_out, model=model)
        with jax.set_mesh(plan.mesh):
            weights = layout.add(self._arrange(state.params), state.frozen)  # cast once
            reference = reference_weights(objective.reference, state.reference, state.frozen)
        results = {}
        for data in plan.held_out_data.subtasks():
            total: dict[str, float] = {}
            for features in self._batches_of(data):
                batch = put_batch(plan.mesh, features)
                with jax.set_mesh(plan.mesh):
                    totals = _evaluate(objective, weights, state.fp8, batch, reference)
                total = add_totals(total, jax.device_get(totals))
                on_batch()
            results[data.task.name] = summarise(objective.loss, total)
        return results

    def task_metrics(self, step: int, state: TrainState, on_batch: Callable[[], None]) -> Results:
        """The metrics of decoded predictions, which are also written and logged."""
        if self._tasks is None:
            return {}
        return self._tasks.run(step, state.params, state.fp8, on_batch, state.frozen)

    def _batches_of(self, data: Dataset) -> list[Any]:
        plan = self._plan
        if data.task.name not in self._batches:
            batches = data.held_out_batches(plan.vocabulary, plan.run.eval_steps, data_shard_of_process(plan.mesh))
            self._batches[data.task.name] = list(batches)
        return self._batches[data.task.name]


@functools.partial(jax.jit, static_argnums=0)
def _evaluate(objective: Objective, weights: Tree, fp8: Tree, batch: Features, reference: Tree) -> Totals:
    sums = objective.sums(weights, fp8, batch, reference)
    return batch_totals(objective.loss, batch, sums, objective.model.architecture.pad_id)
