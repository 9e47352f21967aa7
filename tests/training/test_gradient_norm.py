"""The gradient's norm against NumPy's, and the update around it against optax's."""

import jax
import numpy as np
import optax
import pytest

from t5x_te.training.gradient_norm import KnownNorm, global_norm
from t5x_te.training.optimizers import AdamW
from t5x_te.training.update_groups import in_update_groups
from tests.support.backends import assert_trees_close, tiny_params
from tests.support.tiny import make_model, mesh_of


def random_gradients():
    """Each leaf has about the same norm, so that one that is counted twice shows."""
    rng = np.random.default_rng(0)
    return jax.tree.map(lambda x: rng.normal(0, x.size**-0.5, x.shape).astype("f4"), tiny_params())


@pytest.mark.parametrize("shape", [(4, 1, 1), (4, 1, 1, 2), (1, 2, 2), (2, 1, 2, 2)])
def test_sharded_and_replicated_leaves_count_once(shape):
    mesh, grads = mesh_of(*shape), random_gradients()
    shardings = make_model(mesh=mesh).param_shardings(mesh)
    norm = jax.jit(lambda grads: global_norm(grads, shardings, mesh))(jax.device_put(grads, shardings))
    assert norm == pytest.approx(np.linalg.norm(np.concatenate(jax.tree.leaves(grads), axis=None)), rel=1e-5)


def test_grouping_changes_no_gradient():
    mesh, grads = mesh_of(), random_gradients()
    grouped = jax.jit(lambda grads: in_update_groups(grads, make_model().param_shardings(mesh)))(grads)
    assert_trees_close(grouped, grads, 0)


def test_clipping_inside_a_users_chain_measures_what_reaches_it():
    ours = optax.chain(optax.scale(100), AdamW(eps=1.0).transformation(1.0))
    stock = optax.chain(optax.scale(100), optax.clip_by_global_norm(1.0), optax.adamw(1.0, eps=1.0, weight_decay=0.01))
    params, grads = {"w": np.ones(4, "f4")}, {"w": np.full(4, 3, "f4")}
    updates, _ = ours.update(grads, ours.init(params), params, norm_of=KnownNorm(grads, np.float32(6)).norm_of)
    assert_trees_close(updates, stock.update(grads, stock.init(params), params)[0], 1e-5)
