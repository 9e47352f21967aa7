import dataclasses

import jax
import numpy as np
import pytest

from t5x_te.decoding import fp8, programs
from t5x_te.decoding.sampling import Sampler
from t5x_te.decoding.weights import weights_from_params
from t5x_te.model.lora import Adapter, factor_specs, targeted
from t5x_te.model.parameters import flatten, unflatten
from tests.support.prediction import EOS, lively_params
from tests.support.tiny import TINY, make_model

ONE_LAYER = dataclasses.replace(TINY, num_encoder_layers=1, num_decoder_layers=1)
LORA = tuple(Adapter(kernel, 2, 4.0) for kernel in targeted(ONE_LAYER, "all-linear"))
BACKENDS = ["xla_fp8", pytest.param("te_fp8", marks=pytest.mark.gpu_toolchain)]


def model_and_weights(backend, stored_scales, lora):
    """Each stored scale is another power of two, so that both sides round alike and a wrong one shows."""
    rng = np.random.default_rng(0)
    model = make_model(backend, ONE_LAYER).for_inference(stored_scales)
    state = {name: x * 2.0 ** rng.integers(2, 9) for name, x in flatten(model.initial_fp8()).items()}
    factors = {name: rng.normal(0, 0.1, x.shape).astype("float32") for name, x in factor_specs(lora, ONE_LAYER).items()}
    model = dataclasses.replace(model, lora=lora)
    params = unflatten(flatten(lively_params(ONE_LAYER)) | factors)
    return model, jax.jit(weights_from_params, static_argnums=0)(model, params, unflatten(state))


def decode(model, weights, memory):
    return programs.begin(model, Sampler(3, EOS), 3, weights, memory, 0, np.arange(16))[1]


def encode(model, weights):
    return programs.encode(model, weights, np.arange(2, 50).reshape(16, 3), np.full((16, 1), 3))


@pytest.mark.slow
@pytest.mark.parametrize("lora", [(), LORA], ids=["whole", "lora"])
@pytest.mark.parametrize("backend", BACKENDS)
def test_with_stored_scales_it_decodes_as_the_backend_that_trains(backend, lora):
    model, weights = model_and_weights(backend, True, lora)
    memory = jax.jit(encode, static_argnums=0)(model, weights)
    expected = jax.jit(decode, static_argnums=0)(model, weights, memory)
    found = jax.jit(decode, static_argnums=0)(fp8.for_decoding(model), fp8.quantized(model, weights), memory)
    np.testing.assert_array_equal(found.tokens, expected.tokens)
    np.testing.assert_allclose(found.scores, expected.scores, rtol=1e-4)


@pytest.mark.parametrize("stored_scales", [True, False])
@pytest.mark.parametrize("backend", BACKENDS)
def test_the_loop_reads_no_kernel_of_a_layer_that_is_not_quantised(backend, stored_scales):
    model, weights = model_and_weights(backend, stored_scales, LORA)
    memory = jax.eval_shape(lambda: encode(model, weights))
    arguments = fp8.for_decoding(model), fp8.quantized(model, weights), memory
    program = jax.jit(decode, static_argnums=0).lower(*arguments).as_text(debug_info=True)
    signature = next(line for line in program.splitlines() if "@main(" in line)  # Unused arguments are left out.
    assert signature.count("_values']") == 6
    assert signature.count("kernel']") == signature.count("['logits_kernel']") == 1
