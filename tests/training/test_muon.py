"""Muon against the SVD and PyTorch, and on every kind of mesh."""

import dataclasses
import functools
import math

import jax
import numpy as np
import optax
import pytest

from t5x_te.errors import UserError
from t5x_te.model.lora import Adapter, adaptable
from t5x_te.model.parameters import flatten, unflatten
from t5x_te.planning import census, hlo
from t5x_te.training import muon
from t5x_te.training.gradients import Objective
from t5x_te.training.losses import CrossEntropy
from t5x_te.training.muon import Muon, orthogonalise
from t5x_te.training.optimizers import AdamWScale
from t5x_te.training.state import named_slots, shardings_of
from t5x_te.training.step import Trainer
from tests.support.backends import assert_trees_close, relative_error
from tests.support.tiny import TINY, make_model, mesh_of

RATE = 0.05
BFLOAT16_ERROR = 0.04  # of five Newton-Schulz steps, relative
MATRICES = {
    "encoder/layers_0/attention/key/kernel": (16, 40),
    "encoder/layers_1/attention/key/kernel": (16, 40),
    "decoder/layers_0/mlp/wo/kernel": (48, 16),
}
FACTORS = {"decoder/layers_0/mlp/wi/lora_a": (16, 4), "decoder/layers_0/mlp/wi/lora_b": (4, 48)}
REST = {
    "token_embedder/embedding": (20, 16),
    "decoder/logits_dense/kernel": (16, 20),
    "decoder/layers_0/relpos_bias/rel_embedding": (2, 8),
    "decoder/layers_0/pre_mlp_layer_norm/scale": (16,),
}


def draw(shapes, seed):
    """Arrays whose sizes differ by up to ten times."""
    rng = np.random.default_rng(seed)
    return {name: rng.normal(0, rng.uniform(0.1, 1), shape).astype("f4") for name, shape in shapes.items()}


def by_svd(matrix):
    """Newton-Schulz applies its polynomial to each singular value."""
    left, values, right = np.linalg.svd(np.float64(matrix), full_matrices=False)
    values /= np.linalg.norm(values)
    for _ in range(5):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    return left * values @ right


def rms(array):
    return float(np.sqrt(np.mean(np.square(array))))


def descend(optimizer, weights, gradients):
    """How far the weights have moved after these gradients, and the state."""
    transformation = optimizer.transformation(RATE)
    params = unflatten(weights)
    slots = transformation.init(params)
    update = jax.jit(transformation.update)
    for grads in gradients:
        updates, slots = update(unflatten(grads), slots, params)
        params = optax.apply_updates(params, updates)
    return {name: value - weights[name] for name, value in flatten(params).items()}, slots


@pytest.mark.parametrize("shape", [(24, 24), (8, 56), (56, 8), (1, 9)])
def test_orthogonalising_keeps_the_singular_vectors_at_any_scale(shape):
    scales = np.array([1e-5, 1, 1e5, 0], "f4")[:, None, None]
    matrices = scales * np.random.default_rng(0).normal(size=(4, *shape)).astype("f4")
    *found, zero = jax.jit(orthogonalise)(matrices)
    for result, matrix in zip(found, matrices, strict=False):
        assert relative_error(result, by_svd(matrix)) < 1e-4
    assert not zero.any()


def test_in_bfloat16_singular_values_end_near_one_however_uneven_they_begin():
    rng = np.random.default_rng(0)
    left, _, right = np.linalg.svd(rng.normal(size=(200, 16, 48)), full_matrices=False)
    values = np.arange(1, 17) ** -rng.uniform(0, 8, (200, 1))
    matrices = (left * values[:, None] @ right).astype(jax.numpy.bfloat16)
    found = np.linalg.svd(np.float64(jax.jit(orthogonalise)(matrices)), compute_uv=False)
    large_enough = values > 0.01 * np.linalg.norm(values, axis=1, keepdims=True)
    assert found[large_enough].min() > 0.65
    assert found.max() < 1.25


@pytest.mark.parametrize("moment_dtype", ["float32", "bfloat16"])
def test_matrices_and_factors_follow_the_svd_and_the_rest_adamwscale(moment_dtype):
    shapes = MATRICES | FACTORS | REST
    weights = draw(shapes, seed=0) | {"decoder/layers_0/mlp/wi/lora_b": np.zeros((4, 48), "f4")}
    gradients = [draw(shapes, seed) for seed in (1, 2, 3)]
    settings = {"weight_decay": 0.1, "clip_norm": 2.0, "moment_dtype": moment_dtype}
    moved, slots = descend(Muon(momentum=0.8, **settings), weights, gradients)

    for name in MATRICES | FACTORS:
        weight, momentum = weights[name], 0
        for grads in gradients:
            clipped = grads[name] * 2.0 / math.hypot(*map(np.linalg.norm, grads.values()))
            momentum = 0.8 * momentum + clipped
            size = 0.2 * math.sqrt(max(weight.shape)) * (rms(weight) if name in MATRICES else 1)
            weight = weight - RATE * (size * by_svd(clipped + 0.8 * momentum) + 0.1 * weight)
        assert relative_error(moved[name], weight - weights[name]) < BFLOAT16_ERROR
    expected, _ = descend(AdamWScale(**settings), weights, gradients)
    assert_trees_close({name: moved[name] for name in REST}, {name: expected[name] for name in REST}, 1e-4)

    names = {f"optimizer/momentum/{name}" for name in MATRICES | FACTORS}
    names |= {f"optimizer/rest/{slot}/{name}" for slot in ("mu", "nu") for name in REST}
    assert {name for name, slot in named_slots(slots).items() if slot.dtype == moment_dtype} == names


@pytest.mark.slow
def test_matrices_move_as_under_pytorchs_muon():
    torch = pytest.importorskip("torch")
    weights = draw(MATRICES, seed=0)
    gradients = [draw(MATRICES, seed) for seed in range(1, 9)]
    moved, _ = descend(Muon(clip_norm=None), weights, gradients)
    for name, start in weights.items():
        weight = torch.tensor(start, requires_grad=True)
        peer = torch.optim.Muon([weight], weight_decay=0, adjust_lr_fn="match_rms_adamw")
        for grads in gradients:
            peer.param_groups[0]["lr"] = RATE * rms(weight.detach().numpy())
            weight.grad = torch.tensor(grads[name])
            peer.step()
        assert relative_error(moved[name], weight.detach().numpy() - start) < BFLOAT16_ERROR


def test_a_run_may_train_no_matrix():
    weights, grads = draw(REST, seed=0), draw(REST, seed=1)
    assert_trees_close(descend(Muon(), weights, [grads])[0], descend(AdamWScale(), weights, [grads])[0], 1e-4)


def test_small_stacks_give_the_same_steps(monkeypatch):
    weights, grads = draw(MATRICES, seed=0), draw(MATRICES, seed=1)
    together, _ = descend(Muon(), weights, [grads])
    monkeypatch.setattr(muon, "_STACK_ELEMENTS", 1)
    assert_trees_close(descend(Muon(), weights, [grads])[0], together, 2 * BFLOAT16_ERROR)


@pytest.mark.parametrize(
    "settings", [{"momentum": 1}, {"weight_decay": -1}, {"clip_norm": 0}, {"moment_dtype": "float16"}]
)
def test_bad_settings_are_refused(settings):
    with pytest.raises(UserError, match=f"Muon.{next(iter(settings))}"):
        Muon(**settings)


@functools.cache
def update_on(*layout):
    """The compiled update of an encoder's matrices and two adapters, and what its second step does to them."""
    mesh = mesh_of(*layout)
    kernels = [name for name in adaptable(TINY) if name.startswith("encoder/")]
    lora = tuple(Adapter(f"encoder/layers_0/mlp/{name}/kernel", 4, 8) for name in ("wi_0", "wo"))
    model = make_model(mesh=mesh)
    model = dataclasses.replace(model, lora=lora, frozen=frozenset(model.specs.keys() - kernels))
    trainer = Trainer(Objective(model, CrossEntropy()), Muon(), mesh)
    shardings = shardings_of(trainer.abstract_state.replace(frozen={}))
    shapes = {name: spec.shape for name, spec in model.trained_specs.items()}
    weights, *gradients = (jax.device_put(unflatten(draw(shapes, seed)), shardings.params) for seed in range(3))
    slots = jax.device_put(Muon().transformation(1.0).init(weights), shardings.optimizer)
    update = jax.jit(Muon().transformation(RATE).update, out_shardings=(shardings.params, shardings.optimizer))
    with jax.set_mesh(mesh):
        compiled = update.lower(weights, slots, weights).compile({"xla_backend_optimization_level": 0})
    for grads in gradients:
        updates, slots = compiled(grads, slots, weights)
    return hlo.instructions(compiled.as_text()), updates, slots


def newton_schulz_flops(shape):
    short, long = sorted(shape)
    return 5 * 2 * (2 * short * short * long + short**3)


@pytest.mark.parametrize(
    "layout",  # data, fsdp, model, and the optimizer's shards
    [
        (4, 1, 1, 2),
        (2, 1, 2, 2),
        *(
            pytest.param(layout, marks=pytest.mark.slow)
            for layout in [(4, 1, 1, 4), (3, 1, 1, 1), (1, 2, 2, 1), (2, 2, 1, 2), (2, 1, 2, 1)]
        ),
    ],
    ids=str,
)
def test_a_mesh_shares_out_the_matrices_and_takes_the_same_step(layout):
    program, updates, slots = update_on(*layout)
    _, expected, expected_slots = update_on(1, 1, 1, 1)
    assert_trees_close(updates, expected, 2 * BFLOAT16_ERROR)
    assert_trees_close(slots[1].momentum, expected_slots[1].momentum, 1e-5)

    devices = math.prod(layout[:3])
    shapes = [update.shape for update in jax.tree.leaves(updates)]
    share = sum(math.ceil(shapes.count(shape) / devices) * newton_schulz_flops(shape) for shape in set(shapes))
    assert sum(matmul.flops for matmul in census.matmuls(program)) == share


@pytest.mark.parametrize("layout", [(2, 1, 2, 2), (2, 2, 1, 2), (1, 2, 2, 1)], ids=str)
def test_each_matrix_is_dealt_out_from_where_it_is_stored(layout):
    mesh = mesh_of(*layout)
    model = dataclasses.replace(make_model(mesh=mesh), lora=tuple(Adapter(name, 4, 8) for name in adaptable(TINY)))
    stored = flatten(model.param_shardings(mesh))
    specs = model.specs
    for name in (name for adapter in model.lora for name in (adapter.kernel, *adapter.factors)):
        with jax.set_mesh(mesh):
            kind = muon._kind_of(name, specs[name].shape)
        assert stored[name].is_equivalent_to(jax.NamedSharding(mesh, jax.P(kind.row_axes, kind.column_axes)), 2)
