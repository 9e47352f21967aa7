"""The four back ends as test parameters, and one way to get a batch's gradients on any of them."""

import functools

import jax
import numpy as np
import pytest

from t5x_te.model.parameters import flatten, initial_parameters
from t5x_te.parallel.mesh import put_batch
from t5x_te.training.gradients import Objective
from t5x_te.training.losses import CrossEntropy
from tests.support.tiny import TINY, mesh_of


def backends(*names):
    marks = {"xla_fp8": [], "plain": [], "te": pytest.mark.gpu_toolchain, "te_fp8": pytest.mark.gpu_toolchain}
    return [pytest.param(name, marks=marks[name]) for name in names or ("plain", "xla_fp8", "te", "te_fp8")]


FP8_BACKENDS = backends("xla_fp8", "te_fp8")


@functools.cache
def tiny_params(architecture=TINY):
    return jax.device_get(initial_parameters(architecture, seed=0))


@functools.cache
def _program(objective):
    return jax.jit(objective.gradients, compiler_options={"xla_backend_optimization_level": 0})


def gradients_of(model, features, params=None, fp8=None, mesh=None, microbatches=1, key=None, loss=None):
    """`Objective.gradients`, with its results still on the mesh."""
    mesh = mesh or mesh_of()
    params = jax.device_put(params or tiny_params(model.architecture), model.param_shardings(mesh))
    batch = put_batch(mesh, features)
    with jax.set_mesh(mesh):
        fp8 = model.initial_fp8() if fp8 is None else jax.device_get(fp8)
        return _program(Objective(model, loss or CrossEntropy(z_loss=1e-4), microbatches))(params, fp8, batch, key)


def relative_error(actual, expected):
    actual, expected = (np.asarray(x, np.float64) for x in (actual, expected))
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def assert_trees_close(actual, expected, tolerance):
    """Each leaf within `tolerance`, in relative L2 error."""
    actual, expected = flatten(actual), flatten(expected)
    assert actual.keys() == expected.keys()
    errors = {name: relative_error(actual[name], expected[name]) for name in expected}
    assert not {name: error for name, error in errors.items() if not error <= tolerance}
