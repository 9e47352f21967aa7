"""Paces the data axis's collectives under tensor parallelism: one for each layer, beside the next layer's work.

They then have a stream to themselves (see `xla_flags.TWO_STREAM_FLAGS`), on which XLA keeps only one in flight. Left
to itself, it would finish all gathers before the first layer, and wait for most reductions as soon as it starts them.
"""

import collections
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import flax.linen as nn
import jax
from jax.experimental.xla_metadata import set_xla_metadata
from jax.sharding import AbstractMesh, Mesh

from t5x_te.backends.base import Backend
from t5x_te.model.gradient_order import GradientOrder
from t5x_te.model.options import ModelOptions
from t5x_te.model.parameters import Tree, flatten, unflatten
from t5x_te.parallel.mesh import paces_data_axis

Gather = Callable[[Tree], Tree]
Inputs = tuple[Any, ...]  # a layer's arguments
KernelName = tuple[str, str]  # the path of a layer, and the kernel's within it


def is_paced(mesh: Mesh | AbstractMesh, options: ModelOptions, backend: Backend) -> bool:
    """Whether `LayerOrder` applies. FP8 has gathers and reductions of maxima of its own, which it does not order."""
    return paces_data_axis(mesh) and not options.scan_layers and not backend.settings.enable_fp8


class LayerOrder(GradientOrder):
    """A `GradientOrder` that also gathers each layer's kernels while the layers before it run. It changes no value.

    Args:
      layers: The weights of each layer in order, by the start of their paths. The first layer's are gathered already.
      gather: Shards some of the network's weights as the network uses them.
    """

    slack_layers = 1

    def __init__(self, layers: Mapping[str, Tree], gather: Gather) -> None:
        super().__init__(list(layers.values()))
        self._paths = collections.deque(layers)
        self._gather = gather
        self._gathers = collections.deque(_gathers(layers))

    def apply(self, layer: nn.Module, x: jax.Array, *context: Any) -> Any:
        # The context waits too. Layers that shared a mask would have their kernels fused, and wait for each other.
        inputs = self._start_next_gather((self._make_ready(x), *context))
        # XLA merges only collectives that have one key and do not depend on each other. Those two layers apart do.
        with set_xla_metadata(combiner_key=len(self._paths) % 2):
            return super().apply(layer, *inputs)

    def between_stacks(self, encoded: jax.Array, y: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Ties the two together, so that the encoder's backward pass waits for the decoder's barriers."""
        return jax.lax.optimization_barrier((encoded, y))

    def _start_next_gather(self, inputs: Inputs) -> Inputs:
        layers = dict(zip(self._paths, (*self._ready, *self._waiting), strict=True))
        self._paths.popleft()
        ending = self._gathers.popleft()
        starting = self._gathers[0]

        def kernels(names: Sequence[KernelName]) -> Tree:
            return {path + name: layers[path][name] for path, name in names}

        inputs, gathered = _gather_after(self._gather, inputs, kernels(ending), kernels(starting))
        for path, name in (*ending, *starting):
            layers[path][name] = gathered[path + name]
        return inputs


def _gathers(layers: Mapping[str, Tree]) -> list[list[KernelName]]:
    """For each layer, the kernels of the gather that must end before it starts.

    A decoder layer has more weights than an encoder layer and, as a rule, fewer tokens to hide a gather behind. So
    its cross-attention travels with the encoder.
    """
    gathers: dict[str, list[KernelName]] = {path: [] for path in layers}
    for path, weights in layers.items():
        in_encoder = path.replace("decoder/", "encoder/")
        for name in flatten(weights):
            if name.endswith("kernel"):
                early = name.startswith("encoder_decoder_attention/") and in_encoder in list(layers)[1:]
                gathers[in_encoder if early else path].append((path, name))
    return list(gathers.values())


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _gather_after(gather: Gather, inputs: Inputs, ending: Tree, starting: Tree) -> tuple[Inputs, Tree]:
    """Gathers `starting` once a layer's inputs and the gather before are there. Gradients pass through untouched."""
    inputs, ending, starting = jax.lax.optimization_barrier((inputs, ending, starting))
    return inputs, ending | flatten(gather(unflatten(starting)))


def _gather_after_jvp(gather: Gather, primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Any, Any]:
    d_inputs, d_ending, d_starting = tangents
    return _gather_after(gather, *primals), (d_inputs, d_ending | d_starting)


_gather_after.defjvp(_gather_after_jvp, symbolic_zeros=True)
