"""From T5X's parameter tree, which is stored and optimised, to the arrangement that the network computes with.

The arrangement is Transformer Engine's: a norm sits with the matmul that it feeds, matmuls of one input are fused into
one kernel, and scanned layers are stacked. A training step arranges once, however many microbatches it has.
"""

import re
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from t5x_te.model.architecture import Architecture
from t5x_te.model.options import ModelOptions
from t5x_te.model.parameters import Parameter, Tree, flatten, parameter_specs, unflatten, weight_table
from t5x_te.parallel.mesh import Axis, constrain, stored_axes

_LAYER = re.compile(r"/layers_\d+/")
_NEEDED_FIRST = re.compile(r"embedding|encoder/layers_[01]/.*kernel")


class VariableLayout(NamedTuple):
    """How one of the network's variables is assembled from T5X's parameters.

    Attributes:
      names: For each layer, the parameters that are fused in it, which are called its parts.
      has_layers, has_parts: Whether the variable has a leading axis of layers, and a middle axis of parts.
    """

    names: list[list[str]]
    has_layers: bool
    has_parts: bool

    @property
    def all_names(self) -> list[str]:
        return [name for parts in self.names for name in parts]

    def join(self, take: Callable[[str], Any], stack: Callable[..., Any]) -> Any:
        """The variable, assembled from `take(parameter name)` of each part by `stack(parts, axis)`."""
        if self.has_parts:
            layers = [stack([take(name) for name in parts], 1) for parts in self.names]
        else:
            layers = [take(parts[0]) for parts in self.names]
        return stack(layers, 0) if self.has_layers else layers[0]

    def split(self, array: jax.Array) -> dict[str, jax.Array]:
        """The parameters in the variable's array, by name: the inverse of `join`."""
        parts = list(jnp.unstack(array)) if self.has_layers else [array]
        if self.has_parts:
            parts = [part for layer in parts for part in jnp.unstack(layer, axis=1)]
        return dict(zip(self.all_names, parts, strict=True))

    def shape(self, specs: Mapping[str, Parameter]) -> tuple[int, ...]:
        def stack_shapes(shapes: list[tuple[int, ...]], axis: int) -> tuple[int, ...]:
            return *shapes[0][:axis], len(shapes), *shapes[0][axis:]

        return self.join(lambda name: specs[name].shape, stack_shapes)

    def axes(self, axes_of: Callable[[str], tuple[Axis, ...]]) -> tuple[Axis, ...]:
        """The variable's logical axes, given those of each parameter. Layers and parts are never sharded."""

        def stack_axes(axes: list[tuple[Axis, ...]], axis: int) -> tuple[Axis, ...]:
            return *axes[0][:axis], None, *axes[0][axis:]

        return self.join(axes_of, stack_axes)


def stacked_path(path: str) -> str:
    """The path that a variable of an unrolled layer has when the layers are stacked."""
    return _LAYER.sub("/layers/", path)


def variables(
    arch: Architecture, options: ModelOptions, holding: Collection[str] | None = None
) -> dict[str, VariableLayout]:
    """The network's variables by path: all of them, or those `holding` any of these parameters."""
    found: dict[str, VariableLayout] = {}
    for name, weight in weight_table(arch).items():
        unrolled, part = weight.fused if options.fuse_qkv_params else weight.unfused
        path = stacked_path(unrolled) if options.scan_layers else unrolled
        if path not in found:
            found[path] = VariableLayout([], has_layers=path != unrolled, has_parts=part is not None)
        layers = found[path].names
        if part in (None, 0):
            layers.append([])
        layers[-1].append(name)
    if holding is None:
        return found
    return {path: variable for path, variable in found.items() if any(name in holding for name in variable.all_names)}


def arrange_with(
    arch: Architecture, options: ModelOptions, take: Callable[[str], Any], stack: Callable[..., Any]
) -> Tree:
    """The tree of all the network's variables, each made by `VariableLayout.join`."""
    return unflatten({path: variable.join(take, stack) for path, variable in variables(arch, options).items()})


def arrange(arch: Architecture, options: ModelOptions, params: Tree) -> Tree:
    """`params` as the network's variables. The map is linear, so its transpose takes gradients back to T5X's tree.

    Given only some parameters, it returns the variables that hold them, with zeros in place of their other parts.
    """
    flat = flatten(params)
    arranged = {}
    for path, variable in variables(arch, options, holding=flat).items():
        like = next(flat[name] for name in variable.all_names if name in flat)
        parts = {name: flat[name] if name in flat else jnp.zeros(like.shape, like.dtype) for name in variable.all_names}
        arranged[path] = variable.join(parts.__getitem__, jnp.stack)
    return unflatten(arranged)


def add(weights: Tree, others: Tree) -> Tree:
    """The union of two arranged trees. A variable that has parts in both is their sum."""
    flat = flatten(weights)
    other_flat = flatten(others)
    sums = {path: flat[path] + other_flat[path] for path in flat if path in other_flat}
    return unflatten(flat | other_flat | sums)


def constrain_arranged(arch: Architecture, options: ModelOptions, weights: Tree, stored: bool = False) -> Tree:
    """Arranged weights, or their gradients, sharded as the network uses them, or as they are `stored`."""
    specs = parameter_specs(arch)
    mesh = jax.sharding.get_abstract_mesh()
    flat = flatten(weights)

    def axes_of(name: str) -> tuple[Axis, ...]:
        spec = specs[name]
        return stored_axes(mesh, spec.shape, spec.axes) if stored else spec.axes

    for path, variable in variables(arch, options).items():
        if path in flat:
            flat[path] = constrain(flat[path], *variable.axes(axes_of))
    return unflatten(flat)


def gather_first_layers_first(arch: Architecture, options: ModelOptions, stored: Tree) -> Tree:
    """`constrain_arranged` in two stages. XLA starts all gathers at once, and may queue the first layer's last."""
    if options.scan_layers:
        return constrain_arranged(arch, options, stored)
    flat = flatten(stored)
    first = {path: x for path, x in flat.items() if _NEEDED_FIRST.fullmatch(path)}
    rest = {path: x for path, x in flat.items() if path not in first and path.endswith("kernel")}
    first = flatten(constrain_arranged(arch, options, unflatten(first)))
    first, rest = jax.lax.optimization_barrier((first, rest))
    rest = flatten(constrain_arranged(arch, options, unflatten(rest), stored=True))
    return constrain_arranged(arch, options, unflatten(flat | first | rest))


def gather_first_layer(arch: Architecture, options: ModelOptions, stored: Tree) -> Tree:
    """`constrain_arranged` for the weights that `layer_order` does not gather."""
    flat = flatten(stored)
    first = {path: x for path, x in flat.items() if "encoder/layers_0/" in path or not path.endswith("kernel")}
    return unflatten(flat | flatten(constrain_arranged(arch, options, unflatten(first))))


def cast_kernels(weights: Tree, dtype: str) -> Tree:
    """The weights with their kernels in `dtype`.

    Norm scales, bias tables and the embedding stay in float32: their gradients are sums of many small terms.
    """
    flat = flatten(weights)
    kernels = {name: weight.astype(dtype) for name, weight in flat.items() if name.endswith("kernel")}
    return unflatten(flat | kernels)


def unstack_layers(stacked: Tree) -> Tree:
    """The tree with each stacked `encoder/layers/...` split into `encoder/layers_0/...` and so on."""
    flat: Tree = {}
    for name, value in flatten(stacked).items():
        layers = jnp.unstack(value) if "/layers/" in name else [value]
        flat |= {name.replace("/layers/", f"/layers_{i}/"): layer for i, layer in enumerate(layers)}
    return unflatten(flat)
