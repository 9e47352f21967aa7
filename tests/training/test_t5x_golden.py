"""Against values computed by T5X itself, from checkpoints that it wrote."""

import dataclasses

import jax
import numpy as np
import pytest

from t5x_te.checkpoints.opening import load_params, open_checkpoint
from t5x_te.model.parameters import flatten
from t5x_te.parallel.mesh import put_batch
from t5x_te.training.gradients import Objective
from t5x_te.training.losses import CrossEntropy
from t5x_te.training.optimizers import Adafactor, AdamW
from t5x_te.training.state import named_slots, slots_from_names
from t5x_te.training.step import Trainer
from tests.support.backends import gradients_of
from tests.support.tiny import make_model, mesh_of

LOSS = CrossEntropy(z_loss=1e-4)


def restore(shared, name, scaled=False):
    folder = shared / "golden" / "t5x" / name
    checkpoint = open_checkpoint(str(folder / "checkpoint_300"))
    architecture = dataclasses.replace(checkpoint.architecture, scale_attn_logits=scaled)
    model = make_model(architecture=architecture, scan_layers=True)
    params = load_params(checkpoint, architecture, model.param_shardings(mesh_of()))
    return checkpoint, model, params, np.load(folder / "golden.npz")


def batch_of(golden, kind):
    prefixes = f"{kind}_encoder", f"{kind}_decoder"
    return {name.removeprefix(f"{kind}_"): golden[name] for name in golden if name.startswith(prefixes)}


def forward(model, params, batch):
    def run(params, batch):
        weights = model.weights(params)
        logits = model.apply(weights, {}, lambda network: network.logits(network(batch)))
        return logits, Objective(model, LOSS).sums(weights, {}, batch)

    return jax.jit(run)(params, batch)


def assert_logits_close(logits, expected, weights):
    real = weights > 0
    assert real.any()
    assert np.abs(logits - expected)[real].max() <= 1e-4 * np.abs(expected[real]).max()


@pytest.mark.parametrize("name", ["a_classic_v11", "b_orbax_v11", "c_classic_v10"])
@pytest.mark.parametrize("kind", ["padded", "packed", "long"])
def test_logits_and_losses(shared, name, kind):
    _, model, params, golden = restore(shared, name)
    batch = batch_of(golden, kind)
    logits, sums = forward(model, params, batch)
    kept = slice(132, 140) if kind == "long" else slice(None)
    assert_logits_close(logits[:, kept], golden[f"{kind}_logits"], batch["decoder_loss_weights"][:, kept])
    assert sums.loss == pytest.approx(golden[f"{kind}_loss"], rel=1e-4)
    assert sums.metrics["z_loss"] == pytest.approx(golden[f"{kind}_z_loss"], rel=1e-4)
    assert sums.metrics["accuracy"] / golden[f"{kind}_weight_sum"] == pytest.approx(golden[f"{kind}_accuracy"])


def test_scaled_attention_logits(shared):
    _, model, params, golden = restore(shared, "a_classic_v11", scaled=True)
    batch = batch_of(golden, "padded")
    logits, sums = forward(model, params, batch)
    assert_logits_close(logits, golden["scaled_logits"], batch["decoder_loss_weights"])
    assert sums.loss == pytest.approx(golden["scaled_loss"], rel=1e-4)


def test_gradient_norms(shared):
    _, model, params, golden = restore(shared, "a_classic_v11")
    grads = flatten(gradients_of(model, batch_of(golden, "padded"), params).grads)
    norms = [np.linalg.norm(grads[name]) for name in golden["param_names"]]
    assert len(norms) == len(grads)
    np.testing.assert_allclose(norms, golden["grad_norms"], rtol=1e-3)


@pytest.mark.parametrize("name", ["adafactor", "adamw", pytest.param("adamw_scaled", marks=pytest.mark.slow)])
def test_ten_optimizer_steps(shared, name):
    checkpoint, model, params, golden = restore(shared, "a_classic_v11", scaled=name == "adamw_scaled")
    optimizer, rate = (Adafactor(min_dim_size_to_factor=32), 1e-2) if name == "adafactor" else (AdamW(), 1e-4)
    trainer = Trainer(Objective(model, LOSS), optimizer, mesh_of())
    like = trainer.abstract_state.optimizer
    slots = slots_from_names(like, checkpoint.read(named_slots(like))) if name == "adafactor" else None
    before = {path: np.array(value) for path, value in flatten(params).items()}
    state = trainer.new_state(params, checkpoint.step, slots=slots)
    batch = put_batch(trainer.mesh, batch_of(golden, "padded"))
    step, losses = trainer.compile(batch), []
    for _ in range(10):
        state, totals = step(state, batch, np.float32(rate))
        losses.append(totals["loss"])

    after = flatten(jax.device_get(state.params))
    moved = [np.linalg.norm(after[path] - before[path]) for path in golden["param_names"]]
    np.testing.assert_allclose(losses, golden[f"{name}_losses"][:10], rtol=1e-3)
    np.testing.assert_allclose(moved, golden[f"{name}_delta_norms"], rtol=1e-3)
    query, rows = after["encoder/layers_0/attention/query/kernel"], after["token_embedder/embedding"][:8]
    np.testing.assert_allclose(query, golden[f"{name}_final_query"], rtol=1e-3, atol=1e-5)
    np.testing.assert_allclose(rows, golden[f"{name}_final_token_rows"], rtol=1e-3, atol=1e-5)
