"""Overlaps both stages of each layer's reduction with the backward pass, under a sharded optimizer.

The stages are a reduce-scatter within each group of devices that shard the optimizer, and an all-reduce across groups.
XLA would start the second as early as it can, and so have the backward pass wait for the first at once.

Layers are numbered through both stacks. The backward pass reaches position p when it has gone through layer p.
"""

import collections
from collections.abc import Sequence
from typing import Any

import jax
from jax.experimental.xla_metadata import set_xla_metadata
from jax.sharding import AbstractMesh, Mesh

from t5x_te.backends.base import Backend
from t5x_te.backends.xla_fp8 import SLOTS
from t5x_te.model.gradient_order import GradientOrder, gradient_barrier
from t5x_te.model.gradient_slots import copies
from t5x_te.model.options import ModelOptions
from t5x_te.model.parameters import Tree, flatten

# How many layers of the backward pass each stage may take.
_SCATTER_LAYERS = 1
_ALL_REDUCE_LAYERS = 2


def is_staged(mesh: Mesh | AbstractMesh, options: ModelOptions, backend: Backend) -> bool:
    """Whether `StagedOrder` applies. Only our FP8 modules report a kernel's gradient before it is summed."""
    sizes = mesh.shape
    only_data_axis = sizes["fsdp"] == sizes["model"] == 1
    return bool(backend.fused) and not options.scan_layers and only_data_axis and sizes["optimizer"] > 1


class StagedOrder(GradientOrder):
    """A `GradientOrder` with barriers between the stages too. It changes no value.

    A decoder layer has more weights than an encoder layer and, as a rule, fewer tokens to hide a collective behind. So
    its all-reduce waits for that of an encoder layer.
    """

    def __init__(self, weights: Sequence[Tree], encoder_layers: int) -> None:
        self._layers = [flatten(layer) for layer in weights]
        self._ready = collections.deque(self._layers)
        self._all_reduce_starts = _all_reduce_starts(encoder_layers, len(weights) - 1 - encoder_layers)
        self._of_groups: dict[int, Tree] = {}
        self._position = -_SCATTER_LAYERS
        while self._position < 0:  # What is due after the backward pass needs no barrier.
            self._make_ready(None)

    def between_stacks(self, encoded: jax.Array, y: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Ties the two together, so that the encoder's backward pass waits for the decoder's barriers."""
        return jax.lax.optimization_barrier((encoded, y))

    def _make_ready(self, x: Any) -> Any:
        """x behind the barriers of the next position. Read backwards, this is the order of the gradients' stages."""
        position = self._position
        self._position += 1
        sizes = jax.sharding.get_abstract_mesh().shape
        for index, start in enumerate(self._all_reduce_starts):
            if start - _ALL_REDUCE_LAYERS == position:
                x, kernels = _behind_barrier(x, _kernels(self._layers[index]))
                self._layers[index] |= kernels
            if start == position:
                self._of_groups[index] = _slots(_kernels(self._layers[index]), sizes["data"], axis=0, key=start)
            if position in (start, index - _SCATTER_LAYERS):
                x, self._of_groups[index] = _behind_barrier(x, self._of_groups[index])
            if position == index - _SCATTER_LAYERS:
                of_devices = _slots(self._of_groups.pop(index), sizes["optimizer"], axis=1, key=index)
                self._layers[index] |= {name + SLOTS: slots for name, slots in of_devices.items()}
        return x


def _all_reduce_starts(encoder_layers: int, decoder_layers: int) -> list[int]:
    """The position at which each layer's starts, and last the output layer's. None is added to the last few."""
    encoder = [index - _SCATTER_LAYERS for index in range(encoder_layers)]
    hosts = encoder[_SCATTER_LAYERS + _ALL_REDUCE_LAYERS :] or encoder[-1:]
    decoder = [hosts[index * len(hosts) // decoder_layers] for index in range(decoder_layers)]
    return [*encoder, *decoder, encoder_layers + decoder_layers - _SCATTER_LAYERS]


def _kernels(layer: Tree) -> Tree:
    return {name: weight for name, weight in layer.items() if name.endswith("kernel")}


def _behind_barrier(x: Any, arrays: Tree) -> tuple[Any, Tree]:
    return (x, arrays) if x is None else gradient_barrier(x, arrays)


def _slots(arrays: Tree, count: int, axis: int, key: int) -> Tree:
    """XLA merges only collectives of one key. One that held two layers' gradients would have no time to overlap."""
    with set_xla_metadata(combiner_key=key):
        return {name: copies(array, count, axis) for name, array in arrays.items()}
