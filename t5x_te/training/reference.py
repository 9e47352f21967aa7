"""The frozen model that a loss compares with: distillation's teacher, or DPO's reference.

It is a `Model` whose `frozen` names the weights that it holds itself. Any others it shares with the model that trains,
as a reference shares the base of LoRA. `TrainState.reference` has its own, under "frozen", and the factors of any
adapters that it has, under "factors".
"""

import dataclasses

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from t5x_te.model import layout
from t5x_te.model.lora import factor_specs
from t5x_te.model.model import Model
from t5x_te.model.parameters import Tree, flatten, unflatten, weight_table
from t5x_te.parallel.mesh import sharding
from t5x_te.training.freezing import abstract_frozen, rearranged


def shares_base(reference: Model) -> bool:
    return reference.frozen != weight_table(reference.architecture).keys()


def laid_out_like(reference: Model, model: Model) -> Model:
    """The reference with its layers scanned if the model's are, since the two may read the same arrays."""
    options = dataclasses.replace(reference.options, scan_layers=model.options.scan_layers)
    return dataclasses.replace(reference, options=options)


def factor_targets(reference: Model, mesh: Mesh) -> dict[str, jax.ShapeDtypeStruct]:
    specs = factor_specs(reference.lora, reference.architecture).items()
    return {name: jax.ShapeDtypeStruct(x.shape, jnp.float32, sharding=sharding(mesh, *x.axes)) for name, x in specs}


def abstract_reference(reference: Model | None, mesh: Mesh) -> Tree:
    """The shapes, dtypes and shardings of `TrainState.reference`."""
    if reference is None:
        return {}
    return {"frozen": abstract_frozen(reference, mesh), "factors": unflatten(factor_targets(reference, mesh))}


def rearranged_reference(held: Tree, old: Model | None, new: Model | None, mesh: Mesh) -> Tree:
    """`rearranged`, for `TrainState.reference`."""
    if old is None or new is None:
        return held
    return held | {"frozen": rearranged(held["frozen"], old, new, mesh)}


def reference_weights(reference: Model | None, held: Tree, frozen: Tree) -> Tree:
    """All that the reference computes with, from `TrainState.reference` and `TrainState.frozen`."""
    if reference is None:
        return {}
    shared = flatten(frozen) if shares_base(reference) else {}
    return layout.add(unflatten(shared | flatten(held["frozen"])), reference.arrange(held["factors"]))
