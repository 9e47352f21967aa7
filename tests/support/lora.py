"""Tiny models with adapters or frozen weights, and what full training says their gradients are."""

import jax
import numpy as np

from t5x_te.model.lora import factor_specs
from t5x_te.model.parameters import flatten, unflatten
from t5x_te.parallel.mesh import put_batch
from t5x_te.training.freezing import Tuning, arrange_frozen, frozen_targets
from t5x_te.training.gradients import Objective
from t5x_te.training.losses import CrossEntropy
from t5x_te.training.optimizers import AdamW
from t5x_te.training.step import Trainer
from tests.support.backends import tiny_params
from tests.support.tiny import TINY, make_model, mesh_of

ALL = Tuning(4, 6, "all-linear")
SOME = Tuning(2, 6, r".*block\.0.*\.(q|wi_1)|.*block\.1.*\.(q|v|o)")  # so that scanned layers differ in rank


def lively_factors(lora, architecture=TINY):
    """By path. B is not zero, or A would have no gradient."""
    rng = np.random.default_rng(0)
    return {name: rng.normal(0, 0.05, x.shape).astype("f4") for name, x in factor_specs(lora, architecture).items()}


def merged(params, lora, factors):
    flat = flatten(params)
    changes = {x.kernel: x.alpha / x.rank * factors[x.factors[0]] @ factors[x.factors[1]] for x in lora}
    return unflatten(flat | {name: flat[name] + change for name, change in changes.items()})


def expected_gradients(model, full):
    """From the gradients of the merged weights."""
    full, factors = flatten(jax.device_get(full)), lively_factors(model.lora, model.architecture)
    expected = {name: grad for name, grad in full.items() if name not in model.frozen}
    for adapter in model.lora:
        (a, b), grad = adapter.factors, adapter.alpha / adapter.rank * full[adapter.kernel]
        expected |= {a: grad @ factors[b].T, b: factors[a].T @ grad}
    return unflatten(expected)


def split_weights(model, mesh, params=None):
    """(`params`, `frozen`) of a training state."""
    flat = lively_factors(model.lora, model.architecture) | flatten(params or tiny_params(model.architecture))
    held = {name: jax.device_put(flat.pop(name), x.sharding) for name, x in frozen_targets(model, mesh).items()}
    return jax.device_put(unflatten(flat), model.param_shardings(mesh)), arrange_frozen(model, mesh, held)


def tuned_gradients(model, features, fp8=None, mesh=None, microbatches=1, key=None, params=None, loss=None):
    mesh = mesh or mesh_of()
    (params, frozen), batch = split_weights(model, mesh, params), put_batch(mesh, features)
    objective = Objective(model, loss or CrossEntropy(z_loss=1e-4), microbatches)
    with jax.set_mesh(mesh):
        return jax.jit(objective.gradients)(params, jax.device_get(fp8 or {}), batch, key, frozen)


def tuned_trainer(tuning, backend="plain", mesh=None, **options):
    mesh = mesh or mesh_of()
    model = tuning.applied_to(make_model(backend, mesh=mesh, **options))
    return Trainer(Objective(model, CrossEntropy()), AdamW(), mesh)
