"""The optimizer's update alone, against copying the bytes it touches and against stock optax."""

import argparse
import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from t5x_te.benchmarks.harness import Figure, Report, Timing, alternate
from t5x_te.benchmarks.steps import Steps, synthetic_run
from t5x_te.errors import require_count
from t5x_te.model.parameters import Tree, count_parameters, initial_parameters
from t5x_te.parallel.mesh import make_mesh
from t5x_te.runs.resolving import resolve_architecture
from t5x_te.runs.settings import TrainRun
from t5x_te.runs.train.setup import make_trainer
from t5x_te.training.state import TrainState

# Clipped AdamW reads each gradient twice, and reads and writes each weight and both moments: 8 arrays in all.
# Copying the weights moves 2.
_COPIES_PER_UPDATE = 4


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--size", default="large", help="of T5 1.1; large needs 14 GB of memory")
    parser.add_argument("--step_size", default="small", help="the model whose whole step is timed, for the share")
    parser.add_argument("--repeats", type=int, default=7)


def run(args: argparse.Namespace) -> Report:
    require_count("--repeats", args.repeats)
    updates = _Updates(_run(args.size))
    contenders = {"t5x_te": updates.ours, "stock optax": updates.stock, "copy": updates.copy}
    timings = alternate(contenders, args.repeats)
    work = f"Clipped AdamW on T5-1.1-{args.size}: {updates.tensors} tensors, {updates.parameters / 1e6:,.1f}M weights."
    del updates, contenders

    ours = timings["t5x_te"]
    share = _share_of_a_step(args.step_size, args.repeats)
    figures = [
        Figure("time against a copy of the same bytes", ours.median / timings["copy"].median),
        Figure("speed against stock optax", timings["stock optax"].median / ours.median),
        Figure(f"share of a {args.step_size} step of 8 x 512/128", 100 * share[0].median / share[1].median, "%"),
    ]
    return Report(work, [*timings.values(), *share], figures)


def _run(size: str) -> TrainRun:
    return synthetic_run(size, rows=8)


def _share_of_a_step(size: str, repeats: int) -> list[Timing]:
    steps = Steps(_run(size))
    timings = alternate({f"update, {size}": _Updates(_run(size)).ours, f"step, {size}": steps}, min(repeats, 3))
    steps.close()
    return list(timings.values())


class _Updates:
    """The contenders. All work in place on one state, since there may be memory for no second one."""

    def __init__(self, run: TrainRun) -> None:
        architecture = resolve_architecture(run.model, None)
        trainer, _ = make_trainer(run, architecture, make_mesh(run.model.mesh, jax.devices()[:1]))
        self._state = trainer.new_state(initial_parameters(architecture, seed=0))
        self._grads = initial_parameters(architecture, seed=1)
        self.tensors = len(jax.tree.leaves(self._grads))
        self.parameters = count_parameters(architecture)
        self.ours = self._in_place(lambda state, grads: trainer.update(state, grads, 1e-4)[0])
        self.stock = self._in_place(_stock_update)
        self.copy = self._in_place(_copy_into_first_moment, _COPIES_PER_UPDATE)

    def _in_place(self, update: Callable[[TrainState, Tree], TrainState], times: int = 1) -> Callable[[], None]:
        program = jax.jit(update, donate_argnums=0, keep_unused=True)

        def work() -> None:
            for _ in range(times):
                self._state = jax.block_until_ready(program(self._state, self._grads))

        return work


def _stock_update(state: TrainState, grads: Tree) -> TrainState:
    stock = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-4, weight_decay=0.01))
    updates, slots = stock.update(grads, _restructured(state.optimizer, stock.init(state.params)), state.params)
    params = optax.apply_updates(state.params, updates)
    return dataclasses.replace(state, params=params, optimizer=_restructured(slots, state.optimizer))


def _restructured(tree: Any, like: Any) -> Any:
    return jax.tree.unflatten(jax.tree.structure(like), jax.tree.leaves(tree))


def _copy_into_first_moment(state: TrainState, grads: Tree) -> TrainState:
    return dataclasses.replace(state, optimizer=optax.tree.set(state.optimizer, mu=jax.tree.map(jnp.copy, grads)))
