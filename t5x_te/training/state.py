"""Everything that a training step reads and replaces, and the names under which it is stored."""

import collections
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import struct
from jax.sharding import Mesh
from jax.tree_util import DictKey, GetAttrKey

from t5x_te.model.model import Model
from t5x_te.model.parameters import Tree, flatten, unflatten
from t5x_te.parallel.mesh import sharding
from t5x_te.training.freezing import abstract_frozen
from t5x_te.training.optimizers import Optimizer
from t5x_te.training.reference import abstract_reference


class TrainState(struct.PyTreeNode):
    """FP8 scales, frozen weights and the reference are fields of their own, so the optimizer never sees them."""

    step: Any
    seed: Any
    params: Tree
    optimizer: optax.OptState
    fp8: Tree
    frozen: Tree = struct.field(default_factory=dict)  # arranged; see `training.freezing`
    reference: Tree = struct.field(default_factory=dict)  # see `training.reference`


def abstract_state(model: Model, optimizer: Optimizer, mesh: Mesh, reference: Model | None = None) -> TrainState:
    """The state's shapes, dtypes and shardings, with nothing allocated."""
    shardings = flatten(model.param_shardings(mesh))
    params = {
        name: jax.ShapeDtypeStruct(spec.shape, jnp.float32, sharding=shardings[name])
        for name, spec in model.trained_specs.items()
    }

    def replicated(x: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding(mesh))

    def like_its_parameter(path: tuple[Any, ...], slot: Any) -> jax.ShapeDtypeStruct:
        param = params.get("/".join(str(key.key) for key in path if isinstance(key, DictKey)))
        if param is None or param.shape != slot.shape:
            return replicated(slot)
        return jax.ShapeDtypeStruct(slot.shape, slot.dtype, sharding=param.sharding)

    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        slots = jax.eval_shape(optimizer.transformation(1.0).init, unflatten(params))
        fp8 = model.initial_fp8()
    return TrainState(
        step=replicated(jax.ShapeDtypeStruct((), jnp.int32)),
        seed=replicated(jax.ShapeDtypeStruct((), jnp.uint32)),
        params=unflatten(params),
        optimizer=jax.tree.map_with_path(like_its_parameter, slots),
        fp8=jax.tree.map(replicated, fp8),
        frozen=abstract_frozen(model, mesh),
        reference=abstract_reference(reference, mesh),
    )


def shardings_of(abstract: Any) -> Any:
    return jax.tree.map(lambda x: x.sharding, abstract)


def named_tensors(state: TrainState) -> dict[str, Any]:
    """`params/...`, `optimizer/...` and `fp8/...`, as checkpoints store them. Nothing frozen is among them."""
    return {**flatten({"params": state.params, "fp8": state.fp8}), **named_slots(state.optimizer)}


def named_slots(slots: optax.OptState) -> dict[str, Any]:
    """Names such as `optimizer/mu/<parameter>`.

    Positions in a chain are left out, so that the same moments keep their names when clipping is added or removed.
    """
    seen: collections.Counter[str] = collections.Counter()
    named = {}
    for path, leaf in jax.tree.leaves_with_path(slots):
        keys = [key for key in path if isinstance(key, GetAttrKey | DictKey)]
        name = "optimizer/" + jax.tree_util.keystr(tuple(keys), simple=True, separator="/")
        named[f"{name}_{seen[name]}" if seen[name] else name] = leaf
        seen[name] += 1
    return named


def slots_from_names(like: optax.OptState, tensors: Mapping[str, Any]) -> optax.OptState:
    return jax.tree.unflatten(jax.tree.structure(like), [tensors[name] for name in named_slots(like)])
