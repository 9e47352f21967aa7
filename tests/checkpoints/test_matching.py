"""A checkpoint against the model that is to use it."""

import dataclasses
import math

import jax
import numpy as np
import pytest

from t5x_te.checkpoints.opening import check_architecture, for_architecture, load_params, open_checkpoint
from t5x_te.checkpoints.writer import CheckpointWriter
from t5x_te.errors import UserError
from t5x_te.model.parameters import flatten, unflatten
from tests.support.checkpoints import (
    SMALL,
    assert_holds,
    save_steps,
    targets_for,
    weights,
    write_hf_folder,
    write_t5x_folder,
)

SCALED = dataclasses.replace(SMALL, scale_attn_logits=True)
QUERY = "decoder/layers_0/encoder_decoder_attention/query/kernel"


def assert_queries_times(params, factor, seed=0):
    for path, value in weights(seed=seed).items():
        np.testing.assert_allclose(flatten(params)[path], value * (factor if "/query/" in path else 1), rtol=2e-7)


def test_weights_arrive_in_the_layout_and_dtype_asked_for(tmp_path):
    expected = {path: value.astype("bfloat16") for path, value in weights().items()}
    shardings = {path: target.sharding for path, target in targets_for(expected, "mixed").items()}
    params = flatten(load_params(open_checkpoint(write_hf_folder(tmp_path)), SMALL, unflatten(shardings), "bfloat16"))
    assert_holds(params, expected)
    assert {path: value.sharding for path, value in params.items()} == shardings


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"emb_dim": 16}, "emb_dim is 8 there and 16 here"),
        ({"num_heads": 3, "head_dim": 4}, "num_heads is 4 there and 3 here"),
        ({"mlp_activations": ("silu", "linear")}, "mlp_activations"),
        ({"relative_max_distance": 64}, "relative_max_distance"),
        ({"logits_via_embedding": True}, "logits_via_embedding"),
    ],
)
def test_another_architecture_is_refused_even_where_the_shapes_fit(tmp_path, change, message):
    with pytest.raises(UserError, match=message):
        check_architecture(open_checkpoint(write_hf_folder(tmp_path)), dataclasses.replace(SMALL, **change))


def test_the_config_supplies_what_t5x_does_not_record(tmp_path):
    checkpoint = open_checkpoint(write_t5x_folder(tmp_path / "t5x", weights()))
    wanted = dataclasses.replace(SMALL, mlp_activations=("silu", "linear"), norm_epsilon=1e-5)
    assert for_architecture(checkpoint, wanted).architecture == wanted
    with pytest.raises(UserError, match="mlp_activations"):
        check_architecture(checkpoint, dataclasses.replace(SMALL, mlp_activations=("relu",)))


def test_scaling_is_folded_into_public_weights(tmp_path):
    assert_queries_times(load_params(open_checkpoint(write_hf_folder(tmp_path)), SCALED), math.sqrt(3))


def test_scaling_is_folded_out_of_ours_once(tmp_path):
    checkpoint = open_checkpoint(save_steps(tmp_path, 1, architecture=SCALED))
    assert_queries_times(load_params(checkpoint, SCALED), 1, seed=1)
    assert_queries_times(load_params(for_architecture(checkpoint, SMALL), SMALL), 1 / math.sqrt(3), seed=1)


def test_t5x_weights_are_taken_as_they_are(tmp_path):
    checkpoint = open_checkpoint(write_t5x_folder(tmp_path / "t5x", weights()))
    assert_queries_times(load_params(checkpoint, SMALL), 1)
    assert_queries_times(load_params(checkpoint, SCALED), 1)


def test_folded_moments_are_those_of_the_folded_weights_gradient(tmp_path):
    def gradient(kernel, scaled):
        return jax.grad(lambda q: ((q / math.sqrt(3) if scaled else q) ** 3).sum())(kernel)

    state = {f"params/{path}": value for path, value in weights().items()}
    before = gradient(state[f"params/{QUERY}"], scaled=False)
    with CheckpointWriter(tmp_path, SMALL, None) as writer:
        slots = {"mu": before, "momentum": before, "nu": before**2}
        writer.save(1, state | {f"optimizer/{slot}/{QUERY}": value for slot, value in slots.items()})
    stored = for_architecture(open_checkpoint(tmp_path), SCALED).stored
    after = gradient(stored[f"params/{QUERY}"].read(), scaled=True)
    np.testing.assert_allclose(stored[f"optimizer/mu/{QUERY}"].read(), after, rtol=1e-5)
    np.testing.assert_allclose(stored[f"optimizer/momentum/{QUERY}"].read(), after, rtol=1e-5)
    np.testing.assert_allclose(stored[f"optimizer/nu/{QUERY}"].read(), after**2, rtol=1e-5)
