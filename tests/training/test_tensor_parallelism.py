"""Sequence parallelism and the pacing of the data axis change no value. The reference is one device."""

import dataclasses

import jax
import numpy as np
import pytest

from t5x_te.model.network import T5
from t5x_te.model.parameters import flatten, unflatten
from t5x_te.training.freezing import Tuning
from tests.support.backends import assert_trees_close, gradients_of, relative_error, tiny_params
from tests.support.tiny import TINY, features_of, make_model, mesh_of, random_examples

EXAMPLES = random_examples(16)
ROWS = [EXAMPLES[i : i + 2] for i in range(0, 16, 2)]
PACED = (2, 1, 2, 2)  # data, fsdp, model, optimizer shards
SHALLOW = dataclasses.replace(TINY, num_encoder_layers=1, num_decoder_layers=1)
TIED = dataclasses.replace(TINY, num_encoder_layers=1, logits_via_embedding=True)


def with_adapters(model):
    """The model with a factor beside each kernel. All weights train, so the gradients of both are compared."""
    model = dataclasses.replace(Tuning(4).applied_to(model), frozen=frozenset())
    rng = np.random.default_rng(0)
    random = {name: rng.normal(0, 0.1, spec.shape).astype(np.float32) for name, spec in model.specs.items()}
    return model, unflatten(random | flatten(tiny_params(model.architecture)))


def gradients(layout, lengths=(32, 16), microbatches=1, lora=False, **options):
    mesh = mesh_of(*layout)
    model = make_model(mesh=mesh, dropout_rate=0.2, **{"architecture": SHALLOW} | options)
    model, params = with_adapters(model) if lora else (model, None)
    features = features_of(ROWS, *lengths)
    return gradients_of(model, features, params, mesh=mesh, microbatches=microbatches, key=jax.random.key(1))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "settings"),
    [
        pytest.param(PACED, {"architecture": TINY}, id="paced"),
        pytest.param(PACED, {"architecture": TIED, "lengths": (31, 16), "remat_policy": "minimal"}, id="odd inputs"),
        pytest.param((1, 1, 4), {"lengths": (32, 18), "microbatches": 2, "fuse_qkv_params": False}, id="odd targets"),
        pytest.param(PACED, {"lora": True}, id="lora"),
    ],
)
def test_with_dropout_and_packing_the_gradients_are_one_devices(layout, settings):
    actual, expected = gradients(layout, **settings), gradients((), **settings)
    assert relative_error(actual.sums.loss, expected.sums.loss) < 1e-5
    assert_trees_close(actual.grads, expected.grads, 2e-5)


@pytest.mark.parametrize(("length", "inference", "split"), [(32, False, True), (31, False, False), (32, True, False)])
def test_sequences_are_split_where_the_length_divides_and_never_for_decoding(length, inference, split):
    mesh = mesh_of(model=2)
    model = make_model(architecture=SHALLOW, mesh=mesh)
    model = model.for_inference(has_fp8_scales=False) if inference else model
    tokens = np.ones((2, length), np.int32)
    encode = jax.jit(lambda params: model.apply(model.weights(params), {}, T5.encode, tokens, tokens))
    with jax.set_mesh(mesh):
        text = encode.lower(tiny_params(SHALLOW)).as_text()
    by_position = '{"model"}, {}]> : ' + f"tensor<2x{length}x{SHALLOW.emb_dim}xf32>"
    assert (by_position in text) == split
