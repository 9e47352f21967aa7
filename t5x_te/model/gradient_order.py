"""Overlaps the reduction of each layer's gradients across devices with the backward pass of the layers before it.

Left to itself, XLA merges the reductions and starts them after the backward pass, with no computation to overlap.
"""

import collections
from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax
from jax.custom_derivatives import SymbolicZero

from t5x_te.model.parameters import Tree, flatten, unflatten


class GradientOrder:
    """The weights of consecutive layers, with barriers that order their gradients. It changes no value."""

    # How many more layers the backward pass may go through before a layer's gradients must be reduced. XLA may merge
    # a layer's reduction with the next one's, and again in its second stage between nodes; one must be left to overlap.
    slack_layers = 3

    def __init__(self, weights: Sequence[Tree]) -> None:
        self._waiting = collections.deque(map(flatten, weights))
        self._ready = collections.deque([self._waiting.popleft()])

    def apply(self, layer: nn.Module, x: jax.Array, *context: Any) -> Any:
        """The result of the next layer, a bound module, on its weights from this queue."""
        x = self._make_ready(x)
        variables = {"params": self.next_weights()}
        return nn.map_variables(lambda layer: layer(x, *context), "params", lambda _: variables)(layer)

    def _make_ready(self, x: jax.Array) -> jax.Array:
        while self._waiting and len(self._ready) <= self.slack_layers:
            weights = self._waiting.popleft()
            # The small gradients are cheaper to send all at once, at the end.
            kernels = {name: weight for name, weight in weights.items() if name.endswith("kernel")}
            x, kernels = gradient_barrier(x, kernels)
            self._ready.append(weights | kernels)
        return x

    def between_stacks(self, encoded: jax.Array, y: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The encoder's output and the decoder's input, which a subclass may order too."""
        return encoded, y

    def next_weights(self) -> Tree:
        return unflatten(self._ready.popleft())


@jax.custom_vjp
def gradient_barrier(x: jax.Array, kernels: Tree) -> tuple[jax.Array, Tree]:
    """The identity. In the backward pass, x's gradient is not used until the kernels' gradients are complete."""
    return x, kernels


def _barrier_forward(x: Any, kernels: Tree) -> tuple[tuple[jax.Array, Tree], Tree]:
    values = x.value, {name: kernel.value for name, kernel in kernels.items()}
    trained = {name: None for name, kernel in kernels.items() if kernel.perturbed}
    return values, trained


def _barrier_backward(trained: Tree, gradients: tuple[Any, Tree]) -> tuple[Any, Tree]:
    """The gradients behind one barrier. Frozen kernels are left out, as waiting for a gradient would compute it."""
    dx, d_kernels = jax.tree.map(lambda d: None if isinstance(d, SymbolicZero) else d, gradients)
    d_kernels = {name: d if name in trained else None for name, d in d_kernels.items()}
    return jax.lax.optimization_barrier((dx, d_kernels))


gradient_barrier.defvjp(_barrier_forward, _barrier_backward, symbolic_zeros=True)
