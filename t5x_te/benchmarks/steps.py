"""Training steps as a user's gin files define them, input pipeline included, for suites to time."""

import argparse
import dataclasses
import itertools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from t5x_te.config.flags import add_gin_flags, parse_flags
from t5x_te.config.loading import load_train_run
from t5x_te.model.parameters import initial_parameters
from t5x_te.parallel.mesh import make_mesh, put_batch
from t5x_te.runs.resolving import resolve
from t5x_te.runs.settings import TrainRun
from t5x_te.runs.train.plan import plan_training
from t5x_te.runs.train.restore import restore_state
from t5x_te.runs.train.setup import abstract_batch, make_trainer
from t5x_te.training.metrics import add_totals
from t5x_te.training.schedules import LearningRates
from t5x_te.training.state import shardings_of

_LEARNING_RATE = np.float32(1e-4)


def shipped_run(*gin_files: str, **macros: Any) -> TrainRun:
    """The run that these files under `gin_configs/` describe. It is never given a folder to write to."""
    parser = argparse.ArgumentParser()
    add_gin_flags(parser)
    macros = {"MODEL_DIR": "unused", "TRAIN_STEPS": 1, "INITIAL_CHECKPOINT_PATH": None, **macros}
    files = [f"--gin_file=gin_configs/{name}" for name in gin_files]
    return load_train_run(parse_flags(parser, [*files, *(f"--gin.{name}={x!r}" for name, x in macros.items())]))


def synthetic_run(size: str, rows: int, **macros: Any) -> TrainRun:
    """A run that pre-trains T5 1.1 on random tokens, with 512 inputs and 128 targets per sequence."""
    files = f"models/t5_1_1/{size}.gin", "runs/pretrain.gin", "tasks/synthetic.gin"
    lengths = {"inputs": 512, "targets": 128}
    run = shipped_run(*files, BATCH_SIZE=rows, VOCABULARY="bytes", TASK_FEATURE_LENGTHS=lengths, **macros)
    # Bytes only spare a download. The embedding keeps the model's size, and does not shrink to fit them.
    return dataclasses.replace(run, model=dataclasses.replace(run.model, vocab_size_is_default=False))


def training_rounds(make_run: Callable[[], TrainRun], steps: int) -> Callable[[], None]:
    """A function that trains one round, from the checkpoint and through the input pipeline, as `train` does."""
    plan = plan_training(make_run())
    state = restore_state(plan, plan.trainer, plan.start).state
    learning_rates = map(LearningRates(plan.schedule).after, itertools.count(plan.start.step))
    batches = plan.run.train_data.train_batches(plan.vocabulary, plan.seed)
    train_step = plan.trainer.compile(abstract_batch(plan.trainer, plan.run.train_data))

    def one_round() -> None:
        nonlocal state
        for _ in range(steps):
            state, _totals = train_step(state, put_batch(plan.mesh, next(batches)), next(learning_rates))
        jax.block_until_ready(state.params)

    return one_round


class Steps:
    """Training steps from fresh weights on one device. Calling it takes one, and waits for it.

    Attributes:
      totals: What the steps so far counted (see `training.metrics`).
    """

    def __init__(self, run: TrainRun) -> None:
        architecture, vocabulary, _ = resolve(run.model, None, may_grow=True)
        self.trainer, _ = make_trainer(run, architecture, make_mesh(run.model.mesh, jax.devices()[:1]))
        self.totals: dict[str, float] = {}
        self._batches = run.train_data.train_batches(vocabulary, seed=0)
        self._step = self.trainer.compile(abstract_batch(self.trainer, run.train_data))
        shardings = shardings_of(self.trainer.abstract_state.params)
        self._state = self.trainer.new_state(initial_parameters(architecture, 0, shardings))

    def __call__(self) -> None:
        batch = put_batch(self.trainer.mesh, next(self._batches))
        self._state, totals = jax.block_until_ready(self._step(self._state, batch, _LEARNING_RATE))
        self.totals = add_totals(self.totals, jax.device_get(totals))

    def close(self) -> None:
        self._batches.close()
