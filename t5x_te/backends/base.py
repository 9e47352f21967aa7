"""What the network asks of a backend."""

import abc
import contextlib
import dataclasses
from collections.abc import Sequence
from typing import Any, ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp

from t5x_te.backends.attention import AttentionKernel, Mask, Projections, UnfusedAttention
from t5x_te.backends.settings import BackendSettings

ATTENTION_BLOCK = "attention_block"
FP8_COLLECTION = "fp8_metas"
MODULES = ("norm_mlp", "norm_dense", "dense")  # in order of how much our FP8 kernels save


@dataclasses.dataclass(frozen=True)
class Backend(abc.ABC):
    """A provider of the Flax modules that do matmuls, and of an attention kernel. It owns no weights.

    The modules of every backend name their variables as Transformer Engine's do, so all of them run on the same
    weights (see `model.layout`) and the same FP8 state. They compute in the dtype of their input, and report what
    they measured for FP8 as the gradient of their FP8 variables.

    Attributes:
      emulated: FP8, Transformer Engine or our attention is running without its GPU kernels.
      fused: The methods, of `MODULES` and `ATTENTION_BLOCK`, that use our own FP8 kernels.
      sequence_parallel: Its modules may take and return activations that are split by position.
    """

    settings: BackendSettings
    attention: AttentionKernel = dataclasses.field(default_factory=UnfusedAttention)
    emulated: bool = False
    fused: tuple[str, ...] = ()
    sequence_parallel: bool = dataclasses.field(default=True, kw_only=True)

    # Whether the modules may be traced for one data shard at a time, inside `jax.shard_map`.
    runs_per_shard: ClassVar[bool] = True

    @property
    @abc.abstractmethod
    def name(self) -> str:
        """Its name in the summary and run.json. The built-in ones are "plain", "xla_fp8", "te" and "te_fp8"."""

    @abc.abstractmethod
    def dense(self, features: tuple[int, ...], kernel_axes: tuple[str | None, ...]) -> nn.Module:
        """A module from x [..., I] to [..., *features], with `kernel` [I, *features]."""

    @abc.abstractmethod
    def norm_dense(self, features: tuple[int, ...], kernel_axes: tuple[str | None, ...], epsilon: float) -> nn.Module:
        """A module that applies an RMS norm with `scale` [I], and then acts as `dense`."""

    @abc.abstractmethod
    def norm_mlp(self, hidden: int, activations: tuple[str, ...], dropout_rate: float, epsilon: float) -> nn.Module:
        """A module that applies an RMS norm and an MLP, called as (x [B, L, E], deterministic).

        Its parameters are `scale` [E], `wi_kernel` [E, activations, hidden] and `wo_kernel` [hidden, E].
        """

    def attention_block(
        self, sources: Sequence[tuple[Any, jax.Array]], projections: Projections, bias: Any, mask: Mask, out: Any
    ) -> tuple[jax.Array, jax.Array]:
        """An attention with the projections around it. The network calls this only if it is among the `fused`.

        It returns the result and the first source's input, as `with_residual` does.

        Args:
          sources: The dense modules that give the arrays which `projections` lacks, each with its input [B, L, E].
          out: The dense module that follows the attention.
        """
        raise NotImplementedError

    def length_axis(self, length: int) -> str | None:
        """The logical axis of the positions between blocks: "length" under `parallel.sequence`, and else None."""
        return None

    def tracing(self) -> contextlib.AbstractContextManager[Any]:
        """The context in which this backend's modules are traced, backward pass included."""
        return contextlib.nullcontext()

    def fp8_variables(self, state: dict[str, Any]) -> dict[str, Any]:
        """What the modules are given of the FP8 state, in a pass that is differentiated."""
        return state

    def next_fp8(self, state: dict[str, Any], gradient: dict[str, Any]) -> dict[str, Any]:
        """The state after that pass, from the gradient of those variables. Transformer Engine's is the next state."""
        return gradient

    def verify(self) -> None:  # noqa: B027
        """Raises `UserError` if the installed library does not behave as this backend assumes."""

    def without_fused_kernels(self) -> "Backend":
        """This backend without our FP8 kernels, which are checked only at the shapes of the training step."""
        return self


def with_residual(module: nn.Module, x: jax.Array, *arguments: Any) -> tuple[jax.Array, jax.Array]:
    """The result of a module that starts with a norm, and x for the residual connection around it.

    A module with a method of this name sees the gradients of both, and so can add them in a kernel of its own.
    """
    if hasattr(type(module), "with_residual"):
        return module.with_residual(x, *arguments)
    return module(x, *arguments), x


def rms_norm(x: jax.Array, scale: jax.Array, epsilon: float) -> jax.Array:
    x32 = x.astype(jnp.float32)
    return (x32 * jax.lax.rsqrt(jnp.mean(x32 * x32, axis=-1, keepdims=True) + epsilon) * scale).astype(x.dtype)
