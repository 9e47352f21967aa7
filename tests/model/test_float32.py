"""A GPU multiplies float32 in TF32 unless each matmul asks for more, which no result on a CPU would show."""

import re

import jax
import pytest

from t5x_te.decoding import programs
from t5x_te.decoding.beam import BeamSearch
from t5x_te.decoding.weights import weights_from_params
from t5x_te.model.parameters import initial_parameters
from t5x_te.training.gradients import Objective
from t5x_te.training.losses import CrossEntropy
from tests.support.tiny import TINY, features_of, make_model, mesh_of, random_examples


def training(model, params, batch):
    return Objective(model, CrossEntropy(), microbatches=2).gradients(params, {}, batch, None)


def held_out_loss(model, params, batch):
    return Objective(model, CrossEntropy()).sums(model.weights(params), {}, batch)


def prediction(model, params, batch):
    model = model.for_inference(has_fp8_scales=False)
    weights = weights_from_params(model, params, {})
    tokens = batch["encoder_input_tokens"]
    lengths = (tokens > 0).sum(1, keepdims=True)
    memory = programs.encode(model, weights, tokens, lengths)
    beams = programs.begin(model, BeamSearch(8, 1, 2, 0.6), 8, weights, memory, 0, lengths[:, 0])
    return beams, programs.log_likelihoods(model, weights, tokens, lengths, tokens, lengths)


@pytest.mark.parametrize("program", [training, held_out_loss, prediction])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_every_float32_matmul_asks_for_full_precision(program, dtype):
    model = make_model(dtype=dtype, scan_layers=True, remat_policy="full")
    params = jax.eval_shape(lambda: initial_parameters(TINY, 0))
    batch = features_of([[example] for example in random_examples(2)])
    with jax.set_mesh(mesh_of()):
        text = jax.jit(program, static_argnums=0).lower(model, params, batch).as_text()
    precisions = {"HIGHEST, HIGHEST" in line for line in re.findall(r"stablehlo\.dot_general.*", text)}
    assert precisions == {dtype == "float32"}
