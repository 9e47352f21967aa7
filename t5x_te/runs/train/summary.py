"""How a training run describes itself: in its start-up summary, and in `run.json`."""

import dataclasses
from typing import Any

import optax

from t5x_te.model.model import Model
from t5x_te.runs.build import describe_model, model_metadata
from t5x_te.runs.data_summary import describe_files
from t5x_te.runs.settings import SummaryLine, SummaryWarning
from t5x_te.runs.train.changes import describe_new_start, describe_resume
from t5x_te.runs.train.plan import Start, TrainPlan
from t5x_te.runs.train.reference import describe_reference
from t5x_te.runs.train.setup import lengths_of
from t5x_te.runs.train.sizing import ExampleStats
from t5x_te.tasks.inventory import inventory
from t5x_te.tasks.survey import format_epochs
from t5x_te.training.freezing import count_trained, describe_tuning
from t5x_te.training.losses import CrossEntropy
from t5x_te.training.optimizers import OptaxChain
from t5x_te.training.schedules import describe_schedule


def describe_training(plan: TrainPlan, model: Model) -> list[SummaryLine]:
    """The start-up summary. `model` is the plan's, with the kernels that will run."""
    run = plan.run
    changes = describe_resume(run, plan.start.info) if plan.start.resuming else describe_new_start(run.model_dir)
    return [
        *describe_model(model, plan.mesh),
        *describe_tuning(model),
        *_describe_loss(plan),
        _describe_batch(plan),
        *describe_files(_data_files(plan)),
        _describe_epochs(plan),
        *_describe_periods(plan),
        *_describe_learning_rate(plan),
        *run.config_notes,
        *changes,
    ]


def training_metadata(plan: TrainPlan, model: Model, start: Start) -> dict[str, Any]:
    """What `run.json` holds from the start of an attempt."""
    run = plan.run
    data = run.train_data
    return model_metadata(model, plan.mesh) | {
        "kind": "train",
        "trained_parameters": count_trained(model),
        "loss": type(run.loss).__name__,
        "reference_checkpoint": plan.reference.path if plan.reference else None,
        "task": data.task.name,
        "data": data.source_name,
        "data_files": _data_files(plan),
        "epochs": run.epochs,
        "split": run.metrics_data.split if run.metrics_data else None,
        "batch_size": data.batch_size,
        "lengths": dict(data.lengths or {}),
        "pack": data.pack,
        "num_microbatches": plan.trainer.objective.microbatches,
        "periods": dataclasses.asdict(plan.periods),
        "initial_checkpoint": plan.initial_checkpoint,
        "resumed_from": start.checkpoint.path if start.checkpoint and start.resuming else None,
        "origin_step": plan.origin_step,
        "first_step": start.step,
        "last_step": plan.last_step,
        "seed": plan.seed,
        "fingerprint": plan.fingerprint,
    }


def _data_files(plan: TrainPlan) -> dict[str, Any]:
    return inventory([plan.run.train_data, plan.held_out_data, plan.metrics_data])


def _describe_loss(plan: TrainPlan) -> list[str]:
    loss = plan.run.loss
    if type(loss) is CrossEntropy:
        return []
    numbers = (f", {name} {value:g}" for name, value in vars(loss).items() if isinstance(value, int | float))
    lines = [f"Loss: {type(loss).__name__} per {loss.term}{''.join(numbers)}"]
    reference = plan.trainer.objective.reference
    if reference and plan.reference:
        lines.append(describe_reference(str(loss.compares_with), reference, plan.reference))
    return lines


def _describe_batch(plan: TrainPlan) -> str:
    data = plan.run.train_data
    layout = "packed" if data.pack else "padded"
    inputs, targets = lengths_of(data)
    line = f"Data: {data.task.name}, {data.batch_size} {layout} sequences of {inputs}/{targets} tokens a step"
    if (microbatches := plan.trainer.objective.microbatches) > 1:
        line += f", in {microbatches} microbatches"
    if data.pack and not data.fills_sequences:
        line += f"; about {ExampleStats.of(data, plan.vocabulary, whole=False).examples_per_step(data):,.0f} examples"
    return line


def _describe_periods(plan: TrainPlan) -> list[str]:
    periods = plan.periods
    events: dict[int, list[str]] = {}
    if plan.evaluates and periods.evaluation:
        events.setdefault(periods.evaluation, []).append("evaluation")
    if plan.run.save and periods.checkpoint:
        kept = f" (the latest {periods.keep} stay)" if periods.keep else ""
        events.setdefault(periods.checkpoint, []).append(f"a checkpoint{kept}")
    parts = [f"{' and '.join(names)} every {period:,} steps" for period, names in events.items()]
    return [f"Periods: {'; '.join(parts)}"] if parts else []


def _describe_epochs(plan: TrainPlan) -> str:
    data = plan.run.train_data
    steps = plan.last_step - plan.origin_step
    by_task = []
    for part, epochs in zip(data.subtasks(), data.estimated_epochs(plan.vocabulary, steps), strict=True):
        amount = f"about {format_epochs(epochs)}" if epochs else format_epochs(epochs)
        by_task.append(f"{part.task.name} {amount}")
    if plan.run.epochs is None:
        return f"Epochs: {', '.join(by_task)}"
    line = f"Epochs: EPOCHS = {plan.run.epochs:g} makes {steps:,} steps"
    if len(by_task) > 1:
        line += f" ({', '.join(by_task)})"
    return line


def _describe_learning_rate(plan: TrainPlan) -> list[SummaryLine]:
    schedule = plan.schedule
    if isinstance(plan.trainer.optimizer, OptaxChain):
        own = plan.trainer.optimizer.learning_rate
        # An optax schedule reads the optimizer's count, which is known to be the step only from new weights.
        if own is None or (callable(own) and plan.origin_step):
            return ["Learning rate: the optax optimizer's own"]
        schedule = own if callable(own) else optax.constant_schedule(own)  # type: ignore[assignment]
    summary, warning = describe_schedule(schedule, plan.origin_step, plan.last_step)
    lines: list[SummaryLine] = [f"Learning rate: {summary}"]
    if warning:
        lines.append(SummaryWarning(warning))
    return lines
