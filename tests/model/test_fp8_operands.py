"""Kernels that the step quantises once, against those that each module quantises for itself."""

import jax
import numpy as np
import pytest

from t5x_te.model.parameters import flatten, unflatten
from t5x_te.training.freezing import Tuning
from tests.support.backends import assert_trees_close
from tests.support.lora import tuned_gradients
from tests.support.tiny import features_of, make_model, mesh_of, random_examples

FEATURES = features_of([[example] for example in random_examples(8)], 16, 8, packed=False)


@pytest.mark.slow
@pytest.mark.parametrize("scan_layers", [False, True])
def test_each_layer_has_its_own_scale_and_amax_beside_frozen_kernels(scan_layers):
    tuning = Tuning(freeze=["encoder/layers_0/mlp", "decoder/layers_1/self_attention/key"])
    model = tuning.applied_to(make_model("xla_fp8", scan_layers=scan_layers))
    rng = np.random.default_rng(0)
    fp8 = flatten(model.initial_fp8())
    fp8 |= {name: 2.0 ** rng.integers(0, 6, x.shape).astype("f4") for name, x in fp8.items() if "scale" in name}
    once, each = (tuned_gradients(model, FEATURES, unflatten(fp8), mesh) for mesh in (mesh_of(4, 1, 1, 2), mesh_of()))

    assert_trees_close(once.grads, each.grads, 0.1)
    of_kernels = ({name: x for name, x in flatten(result.fp8).items() if "/kernel" in name} for result in (once, each))
    assert_trees_close(*jax.device_get(list(of_kernels)), 0)
