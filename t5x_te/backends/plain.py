"""The plain backend: Flax modules over ordinary matmuls."""

import dataclasses
import functools
import operator
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from t5x_te.backends.base import Backend, rms_norm
from t5x_te.parallel import sequence
from t5x_te.parallel.mesh import constrain

_ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "relu": nn.relu,
    "gelu": nn.gelu,
    "gelu_exact": lambda x: nn.gelu(x, approximate=False),
    "silu": nn.silu,
    "linear": lambda x: x,
}
# Values always come from `model.parameters`; the modules declare only shapes.
_SUPPLIED = nn.initializers.zeros


def activate(activations: tuple[str, ...], x: jax.Array) -> jax.Array:
    """The activated parts of x [..., activations, F], multiplied together to [..., F]."""
    gates = (_ACTIVATIONS[name](part) for name, part in zip(activations, jnp.unstack(x, axis=-2), strict=True))
    return functools.reduce(operator.mul, gates)


@dataclasses.dataclass(frozen=True)
class PlainBackend(Backend):
    @property
    def name(self) -> str:
        return "plain"

    def dense(self, features: tuple[int, ...], kernel_axes: tuple[str | None, ...]) -> nn.Module:
        return Dense(self, features, ends_block=kernel_axes[-1] == "embed")

    def norm_dense(self, features: tuple[int, ...], kernel_axes: tuple[str | None, ...], epsilon: float) -> nn.Module:
        return Dense(self, features, epsilon)

    def norm_mlp(self, hidden: int, activations: tuple[str, ...], dropout_rate: float, epsilon: float) -> nn.Module:
        return NormMlp(self, hidden, activations, dropout_rate, epsilon)

    def length_axis(self, length: int) -> str | None:
        # Our FP8 kernels are checked on whole sequences.
        return "length" if self.sequence_parallel and not self.fused and sequence.can_split(length) else None

    def first_matmul(self, module: nn.Module, x: jax.Array, kernel: jax.Array, postfix: str = "") -> jax.Array:
        """`matmul` at the start of a block."""
        matmul = functools.partial(self.matmul, module, kernel=kernel, postfix=postfix)
        return sequence.after_gather(matmul, x) if self.length_axis(x.shape[1]) else matmul(x)

    def last_matmul(self, module: nn.Module, x: jax.Array, kernel: jax.Array, postfix: str = "") -> jax.Array:
        """`matmul` at the end of a block."""
        matmul = functools.partial(self.matmul, module, kernel=kernel, postfix=postfix)
        return sequence.before_scatter(matmul, x) if self.length_axis(x.shape[1]) else matmul(x)

    def matmul(self, module: nn.Module, x: jax.Array, kernel: jax.Array, postfix: str = "") -> jax.Array:
        """x [B, L, I] times kernel [I, ...]. A subclass may keep state in `module`, under names with `postfix`."""
        kernel = kernel.astype(x.dtype)
        if jax.sharding.get_abstract_mesh().shape.get("model", 1) > 1:  # Its last axis is sharded, so cannot be merged.
            return jnp.tensordot(x, kernel, axes=1)
        # With three axes, a CPU would transpose the kernel for every backward pass.
        return (x @ kernel.reshape(len(kernel), -1)).reshape(*x.shape[:-1], *kernel.shape[1:])


class Dense(nn.Module):
    backend: PlainBackend
    features: tuple[int, ...]
    norm_epsilon: float | None = None
    ends_block: bool = False

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        norm_scale, kernel = self.weights(x.shape[-1])
        if self.norm_epsilon is not None:
            return self.backend.first_matmul(self, rms_norm(x, norm_scale, self.norm_epsilon), kernel)
        if self.ends_block:
            return self.backend.last_matmul(self, x, kernel)
        return self.backend.matmul(self, x, kernel)

    @nn.nowrap
    def weights(self, width: int) -> tuple[Any, jax.Array]:
        norm_scale = None if self.norm_epsilon is None else self.param("scale", _SUPPLIED, (width,))
        return norm_scale, self.param("kernel", _SUPPLIED, (width, *self.features))


class NormMlp(nn.Module):
    backend: PlainBackend
    hidden: int
    activations: tuple[str, ...]
    dropout_rate: float
    norm_epsilon: float

    @nn.compact
    def __call__(self, x: jax.Array, deterministic: bool) -> jax.Array:
        norm_scale, wi, wo = self.weights(x.shape[-1])
        x = rms_norm(x, norm_scale, self.norm_epsilon)
        gates = self.backend.first_matmul(self, x, wi, "_0")
        gates = checkpoint_name(constrain(gates, "batch", None, None, "mlp"), "ffn1")
        hidden = self.dropout()(activate(self.activations, gates), deterministic)
        return self.backend.last_matmul(self, hidden, wo, "_1")

    @nn.nowrap
    def weights(self, width: int) -> tuple[jax.Array, jax.Array, jax.Array]:
        wi = self.param("wi_kernel", _SUPPLIED, (width, len(self.activations), self.hidden))
        wo = self.param("wo_kernel", _SUPPLIED, (self.hidden, width))
        return self.param("scale", _SUPPLIED, (width,)), wi, wo

    @nn.nowrap
    def dropout(self) -> nn.Module:
        return nn.Dropout(self.dropout_rate, broadcast_dims=(-2,))
