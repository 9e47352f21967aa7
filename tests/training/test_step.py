"""The whole step, on every backend."""

import jax
import numpy as np
import optax
import pytest

from t5x_te.model.parameters import flatten
from t5x_te.parallel.mesh import put_batch
from t5x_te.training.gradients import Objective
from t5x_te.training.losses import CrossEntropy
from t5x_te.training.optimizers import AdamW, OptaxChain
from t5x_te.training.schedules import FactorSchedule, LearningRates
from t5x_te.training.state import named_tensors
from t5x_te.training.step import Trainer
from tests.support.backends import FP8_BACKENDS, assert_trees_close, gradients_of, tiny_params
from tests.support.tiny import features_of, make_model, mesh_of, random_examples

FEATURES = features_of([[example] for example in random_examples(4)], 16, 8, packed=False)


def first_step(model, optimizer, schedule, step=0):
    trainer = Trainer(Objective(model, CrossEntropy(z_loss=1e-4)), optimizer, mesh_of())
    before, batch = trainer.new_state(jax.tree.map(np.copy, tiny_params()), step), put_batch(trainer.mesh, FEATURES)
    return before, *trainer.compile(batch)(before, batch, LearningRates(schedule).after(step))


def test_the_logged_rate_is_the_applied_one_and_the_state_is_donated():
    schedule = FactorSchedule("constant * linear_warmup", 0.5, warmup_steps=100)
    before, after, totals = first_step(make_model(scan_layers=True), AdamW(weight_decay=0.0), schedule, step=4)
    name = "decoder/layers_1/mlp/wo/kernel"
    moved = np.abs(flatten(after.params)[name] - flatten(tiny_params())[name])
    assert totals["learning_rate"] == pytest.approx(0.02)
    assert np.median(moved) == pytest.approx(0.02, rel=1e-3)  # Adam's first step has the size of the rate.
    assert after.step == 5
    assert flatten(before.params)[name].is_deleted()


def test_an_optax_optimizer_keeps_its_own_schedule():
    own = optax.constant_schedule(0.02)
    optimizer = OptaxChain(optax.adam(own), own)
    _, after, totals = first_step(make_model(scan_layers=True), optimizer, FactorSchedule("constant", 0.5))
    name = "decoder/layers_1/mlp/wo/kernel"
    moved = np.abs(flatten(after.params)[name] - flatten(tiny_params())[name])
    assert totals["learning_rate"] == pytest.approx(0.02)
    assert np.median(moved) == pytest.approx(0.02, rel=1e-3)


def test_the_hosts_learning_rates_are_the_schedules_in_any_order():
    rates = LearningRates(FactorSchedule("constant * rsqrt_decay", 2.0, warmup_steps=1))
    for step in (1, 4095, 4096, 1_000_000, 4):
        assert rates.after(step) == pytest.approx(2 / step**0.5)


@pytest.mark.parametrize("backend", FP8_BACKENDS)
def test_scales_pass_through_neither_clipping_nor_weight_decay(backend):
    model = make_model(backend, scan_layers=True)
    _, after, totals = first_step(model, AdamW(weight_decay=0.5, clip_norm=1e-3), FactorSchedule("constant", 1.0))
    alone = gradients_of(model, FEATURES)
    assert_trees_close(after.fp8, alone.fp8, 0.15)
    weights_norm = np.sqrt(sum(np.sum(np.square(grad)) for grad in jax.tree.leaves(alone.grads)))
    assert totals["gradient_norm"] == pytest.approx(weights_norm, rel=0.05)
    assert not [name for name in named_tensors(after) if name.startswith("optimizer/") and "amax" in name]
