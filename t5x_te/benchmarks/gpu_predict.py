"""The `gpu` suite's timings of our prediction, in a worker. Needs only JAX, Flax and optax."""

import dataclasses
import functools
from typing import Any

import jax
import numpy as np

from t5x_te.backends.settings import BackendSettings
from t5x_te.benchmarks.gpu_cases import BEAM_COUNTS, Recipe
from t5x_te.benchmarks.harness import seconds_of
from t5x_te.decoding.predictor import Predictor
from t5x_te.decoding.settings import DecodeSettings, GenerationRules
from t5x_te.decoding.weights import weights_from_params
from t5x_te.model.options import ModelOptions
from t5x_te.model.parameters import initial_parameters
from t5x_te.parallel.mesh import make_mesh
from t5x_te.runs.build import build_model, verified
from t5x_te.runs.compile_cache import use_compilation_cache
from t5x_te.runs.settings import ModelSettings


def time_prediction(size: str, inputs: int, fp8: bool, repeats: int) -> dict[str, Any]:
    """The seconds for one batch on one device, by the number of beams. The end mark is barred, so none ends early."""
    use_compilation_cache("auto")
    recipe = Recipe(size, inputs)
    arch = recipe.architecture
    input_length, new_tokens = recipe.lengths
    settings = ModelSettings(options=ModelOptions("bfloat16"), backend=BackendSettings(use_te=False, enable_fp8=fp8))
    mesh = make_mesh(settings.mesh, jax.local_devices()[:1])
    model, workload = build_model(settings, arch, mesh)
    model = verified(model, mesh, workload).for_inference(has_fp8_scales=True)
    with jax.set_mesh(mesh):
        params = initial_parameters(arch, 0, model.param_shardings(mesh))
        weights = jax.jit(functools.partial(weights_from_params, model))(params, model.initial_fp8())
    del params
    predictor = Predictor(model, mesh, arch.eos_id, inputs)
    tokens = list(np.random.default_rng(0).integers(2, arch.vocab_size, (inputs, input_length)))
    greedy = DecodeSettings(max_length=new_tokens, rules=GenerationRules("transformers", suppressed_ids=(arch.eos_id,)))

    seconds = {}
    for beams in BEAM_COUNTS:
        predict = functools.partial(predictor.predict, weights, tokens, dataclasses.replace(greedy, num_beams=beams))
        if any(len(best.tokens) != new_tokens for (best,) in predict()):  # This call compiles.
            raise RuntimeError("a prediction ended early")
        seconds[str(beams)] = [seconds_of(predict) for _ in range(repeats)]
    return {"inputs": inputs, "seconds_by_beams": seconds, "how": f"{model.backend.attention.name} attention"}
