"""Transformer Engine's real partition rules on four CPU devices, against one device."""

import concurrent.futures
import dataclasses
import functools
import re
import subprocess
import sys

import jax
import numpy as np
import optax
import pytest

from t5x_te.decoding.settings import DecodeSettings
from t5x_te.parallel.mesh import put_batch
from t5x_te.training.gradients import Objective
from t5x_te.training.losses import CrossEntropy
from t5x_te.training.optimizers import OptaxChain
from t5x_te.training.step import Trainer
from tests.support.backends import assert_trees_close
from tests.support.launching import environment
from tests.support.prediction import best_tokens, lively_params, make_predictor
from tests.support.runs import pretrain, rows_of, write_text
from tests.support.te_kernels import te_kernels_on_cpu
from tests.support.tiny import TINY, features_of, make_model, mesh_of, random_examples

pytestmark = pytest.mark.gpu_toolchain

SHALLOW = dataclasses.replace(TINY, num_encoder_layers=1, num_decoder_layers=1)
EXAMPLES = random_examples(32)
ROWS = features_of([EXAMPLES[i : i + 2] for i in range(0, 32, 2)])
# Its state is the last gradient, and it leaves the weights alone, so a difference does not grow from step to step.
KEEP_GRADIENT = OptaxChain(optax.chain(optax.trace(0.0), optax.scale(0.0)))
FP8_TOLERANCE = 0.03  # A sum in another order rounds a few values the other way. Other scales give over 0.1.
DATA, FSDP_MODEL, DATA_FSDP, DATA_MODEL = (4, 1, 1), (1, 2, 2), (2, 2, 1), (2, 1, 2)
SPLIT_OPTIMIZER = (4, 1, 1, 2)  # in two groups of two, which makes a batch axis that TE has no name for


@pytest.fixture(scope="module", autouse=True)
def _kernels():
    with te_kernels_on_cpu():
        yield


def trainer_on(shape, backend="te_fp8", microbatches=1, architecture=SHALLOW, **settings):
    mesh = mesh_of(*shape)
    objective = Objective(make_model(backend, architecture, mesh, settings), CrossEntropy(), microbatches)
    return Trainer(objective, KEEP_GRADIENT, mesh)


def after_two_steps(trainer, step=None):
    """(loss, gradients, FP8 state on the mesh). The second step casts with the scales that the first found."""
    step = step or trainer.compile(trainer.abstract_batch(16, 32, 16, packed=True))
    state = trainer.new_state(lively_params(trainer.objective.model.architecture))
    for _ in range(2):
        state, totals = step(state, put_batch(trainer.mesh, ROWS), np.float32(1))
    return float(totals["loss"]), jax.device_get(optax.tree.get(state.optimizer, "trace")), state.fp8


@functools.cache
def on_one_device(backend="te_fp8", **settings):
    return after_two_steps(trainer_on((), backend, **settings))


def assert_as_on_one_device(loss, grads, fp8):
    wanted_loss, wanted_grads, wanted_fp8 = on_one_device()
    assert loss == pytest.approx(wanted_loss, rel=1e-5)
    assert_trees_close(grads, wanted_grads, FP8_TOLERANCE)
    for device in range(4):
        assert_trees_close(jax.tree.map(lambda x, device=device: x.addressable_data(device), fp8), wanted_fp8, 1e-3)


def test_the_kernels_compute_what_the_other_back_ends_do():
    assert_trees_close(on_one_device("te")[1], on_one_device("plain")[1], 1e-4)
    assert_trees_close(on_one_device()[1], on_one_device("xla_fp8")[1], FP8_TOLERANCE)


@pytest.mark.parametrize(
    ("shape", "microbatches"),
    [(SPLIT_OPTIMIZER, 1), (DATA, 2), (FSDP_MODEL, 1), (DATA_FSDP, 2), (DATA_MODEL, 2)],
    ids=str,
)
def test_training_with_delayed_scaling(shape, microbatches):
    assert_as_on_one_device(*after_two_steps(trainer_on(shape, microbatches=microbatches)))


def test_the_state_is_the_one_that_te_itself_would_compute(monkeypatch):
    ours = on_one_device()[2]
    for method in ("fp8_variables", "next_fp8"):
        monkeypatch.delattr(f"t5x_te.backends.transformer_engine.TransformerEngineBackend.{method}")
    assert_trees_close(ours, after_two_steps(trainer_on(()))[2], 1e-6)


def test_a_step_compiled_by_a_thread_that_knows_no_mesh():
    trainer = trainer_on((1, 4, 1))
    lowered = trainer.trace(trainer.abstract_batch(16, 32, 16, packed=True)).lower()
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        assert_as_on_one_device(*after_two_steps(trainer, pool.submit(lowered.compile).result()))


@pytest.mark.parametrize("shape", [FSDP_MODEL, (*DATA_MODEL, 2)], ids=str)
def test_training_without_fp8(shape):
    assert_trees_close(after_two_steps(trainer_on(shape, "te"))[1], on_one_device("te")[1], 1e-4)


def test_training_with_current_scaling():
    grads = after_two_steps(trainer_on(FSDP_MODEL, scaling="current"))[1]
    assert_trees_close(grads, on_one_device(scaling="current")[1], FP8_TOLERANCE)


@functools.cache
def predictions(shape, has_scales):
    """Without scales from training, each tensor is scaled by its own maximum."""
    fp8 = jax.device_get(on_one_device()[2]) if has_scales else None
    predictor, weights = make_predictor("te_fp8", SHALLOW, mesh_of(*shape), batch_size=32, fp8=fp8)
    inputs, targets = zip(*EXAMPLES[:8], strict=True)
    found = predictor.predict(weights, inputs, DecodeSettings(max_length=6, fast_path=False))
    return best_tokens(found), [best.score for best, *_ in found], predictor.score(weights, inputs, targets, False)


@pytest.mark.parametrize(
    ("shape", "has_scales"), [(DATA_FSDP, True), (FSDP_MODEL, False), (DATA_MODEL, False)], ids=str
)
def test_decoding_and_scoring(shape, has_scales):
    tokens, *scores = predictions(shape, has_scales)
    wanted_tokens, *wanted_scores = predictions((), has_scales)
    assert tokens == wanted_tokens
    np.testing.assert_allclose(scores, wanted_scores, rtol=1e-3)


@pytest.mark.parametrize("macros", [{"FSDP_SIZE": 2, "TP_SIZE": 2}, {"FSDP_SIZE": 2, "NUM_MICROBATCHES": 2}], ids=str)
def test_a_run_and_its_held_out_loss(macros, tmp_path_factory, monkeypatch):
    monkeypatch.setenv("ENABLE_TE", "1")
    folder = tmp_path_factory.getbasetemp()
    with monkeypatch.context() as patch:
        one_device = jax.devices()[:1]
        patch.setattr(jax, "devices", lambda *_: one_device)
        wanted = held_out_losses(folder)
    np.testing.assert_allclose(held_out_losses(folder, **macros), wanted, rtol=1e-4)


@functools.cache
def held_out_losses(folder, **macros):
    run, data = folder / re.sub(r"\W", "", f"te_run{macros}"), write_text(folder / "te_text")
    still = {"DROPOUT_RATE": 0.0, "LEARNING_RATE": 1e-20, "RANDOM_SEED": 0, "NUM_MICROBATCHES": 1}
    pretrain(run, data, backend="te_fp8", TRAIN_STEPS=2, EVAL_PERIOD=1, EVAL_STEPS=1, **still | macros)
    (metrics,) = (run / "training_eval").glob("*-metrics.jsonl")
    return [row["loss"] for row in rows_of(metrics) if row["step"]]


JOB = """
import dataclasses, pathlib, sys
from t5x_te.runs.compile_cache import use_compilation_cache
from tests.gpu_toolchain.test_te_partitioned import SHALLOW, te_kernels_on_cpu, trainer_on
use_compilation_cache(sys.argv[1])
with te_kernels_on_cpu():
    for activation in sys.argv[2:]:
        trainer = trainer_on((2,), architecture=dataclasses.replace(SHALLOW, mlp_activations=(activation, "linear")))
        trainer.compile(trainer.abstract_batch(16, 32, 16, packed=True))
        print(len(list(pathlib.Path(sys.argv[1]).glob("jit__step-*-cache"))))
"""


def test_a_restarted_job_finds_its_program_and_no_other_job_does(tmp_path):
    """The last step differs only in what TE's calls mean, which a lowered program does not show by itself."""

    def programs_after_each(*activations):
        command = [sys.executable, "-c", JOB, tmp_path, *activations]
        done = subprocess.run(command, env=environment(JAX_NUM_CPU_DEVICES=2), capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout.split()

    assert programs_after_each("gelu") + programs_after_each("gelu", "silu") == ["1", "1", "2"]
