"""LoRA, applied from outside the network: a kernel W acts as W + alpha / rank * A B, and only A and B train.

The sum is never formed. The backend computes x W as ever, in FP8 or not, and (x A) B is added to its result, so
W needs no gradient, and a change far below W's rounding error is not lost.
Shapes: I input width, O output width, P parts of a fused kernel, R its adapters' total rank.
"""

import dataclasses
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from t5x_te.backends.base import ATTENTION_BLOCK, FP8_COLLECTION, Backend
from t5x_te.backends.plain import activate
from t5x_te.errors import UserError, suggest
from t5x_te.model import layout
from t5x_te.model.architecture import Architecture
from t5x_te.model.options import ModelOptions
from t5x_te.model.parameters import Parameter, Tree, flatten, parameter_specs, unflatten, weight_table
from t5x_te.parallel.mesh import constrain

ALL_LINEAR = "all-linear"

Axes = tuple[str | None, ...]

_WI_AXES = ("embed", None, "mlp")
_WO_AXES = ("mlp", "embed")


class Adapter(NamedTuple):
    """The factors of one kernel, which is named by its path."""

    kernel: str
    rank: int
    alpha: float

    @property
    def scale(self) -> float:
        return self.alpha / self.rank

    @property
    def factors(self) -> tuple[str, str]:
        """The paths of A [I, rank] and B [rank, O]."""
        return _factor_paths(self.kernel)


Lora = tuple[Adapter, ...]  # in the order of the weight table


def _factor_paths(kernel: str) -> tuple[str, str]:
    return kernel.removesuffix("kernel") + "lora_a", kernel.removesuffix("kernel") + "lora_b"


def adaptable(arch: Architecture) -> dict[str, str]:
    """The layers' kernels by path, each with the name of its module in transformers."""
    table = weight_table(arch).items()
    return {name: entry.hf_module for name, entry in table if "/layers_" in name and name.endswith("/kernel")}


def targeted(arch: Architecture, targets: str | Sequence[str]) -> list[str]:
    """The kernels that PEFT's `target_modules` would choose: by the ends of their names, or by one regex."""
    modules = adaptable(arch)
    if targets == ALL_LINEAR:
        return list(modules)
    if isinstance(targets, str):
        patterns = {targets: targets}
    else:
        patterns = {target: rf"(.*\.)?{re.escape(target)}" for target in targets}
    chosen = set()
    for target, pattern in patterns.items():
        try:
            found = [name for name, module in modules.items() if re.fullmatch(pattern, module)]
        except re.error as error:
            raise UserError(f"LORA_TARGETS is the regular expression {target!r}, with an error: {error}.") from None
        if not found:
            known = list(dict.fromkeys(module.rpartition(".")[2] for module in modules.values()))
            raise UserError(
                f"{target!r} in LORA_TARGETS matches none of the layers' kernels. Give a list out of {known}, "
                f"{ALL_LINEAR!r}, or one regular expression for whole names such as {next(iter(modules.values()))}."
                f"{suggest(target, [*known, ALL_LINEAR])}"
            )
        chosen.update(found)
    return [name for name in modules if name in chosen]


def targets_of(lora: Lora, arch: Architecture) -> list[str]:
    """The targets that choose these adapters' kernels: short names where they suffice, and otherwise whole ones."""
    modules = adaptable(arch)
    kernels = [adapter.kernel for adapter in lora]
    short = list(dict.fromkeys(modules[kernel].rpartition(".")[2] for kernel in kernels))
    if targeted(arch, short) == kernels:
        return short
    return [modules[kernel] for kernel in kernels]


def factor_specs(lora: Lora, arch: Architecture) -> dict[str, Parameter]:
    """Every factor's spec by its path. As in PEFT, A starts uniform within 1 / sqrt(I) and B at zero."""
    kernel_specs = parameter_specs(arch)
    specs = {}
    for adapter in lora:
        in_width, out_width = kernel_specs[adapter.kernel].shape
        in_axis, out_axis = kernel_specs[adapter.kernel].axes
        a_path, b_path = adapter.factors
        specs[a_path] = Parameter((in_width, adapter.rank), (in_axis, "rank"), "uniform", (3 * in_width) ** -0.5)
        specs[b_path] = Parameter((adapter.rank, out_width), ("rank", out_axis), "zeros")
    return specs


def arrange_factors(lora: Lora, arch: Architecture, options: ModelOptions, params: Tree) -> Tree:
    """The factors as variables beside each adapted kernel: `lora_a` [I, R], and `lora_b` [R, O] or [R, P, O].

    The map is linear. The adapters of a fused kernel lie side by side in A and on the diagonal of B, so two matmuls
    serve them all. Scanned layers are padded with zeros to the same R.
    """
    flat = flatten(params)
    adapters = {adapter.kernel: adapter for adapter in lora}
    arranged = {}
    for path, variable in layout.variables(arch, options, holding=adapters).items():
        layers = [_fused_factors([adapters.get(name) for name in parts], flat) for parts in variable.names]
        highest_rank = max(filter(None, layers), key=lambda factors: len(factors[1]))
        for index, name in enumerate(_factor_paths(path)):
            shape = highest_rank[index].shape
            padded = [_padded(layer[index], shape) if layer else jnp.zeros(shape) for layer in layers]
            if len(shape) == 3 and not variable.has_parts:
                padded = [b[:, 0] for b in padded]
            arranged[name] = jnp.stack(padded) if variable.has_layers else padded[0]
    return unflatten(arranged)


def _fused_factors(parts: Sequence[Adapter | None], flat: Tree) -> tuple[jax.Array, jax.Array] | None:
    """A [I, R] and the scaled B [R, P, O] of one layer's fused kernel, or None if no part has an adapter."""
    a_blocks = []
    b_blocks = []
    for part, adapter in enumerate(parts):
        if adapter is None:
            continue
        a_path, b_path = adapter.factors
        a_blocks.append(flat[a_path])
        scaled = adapter.scale * flat[b_path][:, None]
        b_blocks.append(jnp.pad(scaled, [(0, 0), (part, len(parts) - 1 - part), (0, 0)]))
    if not a_blocks:
        return None
    return jnp.concatenate(a_blocks, axis=1), jnp.concatenate(b_blocks)


def _padded(x: jax.Array, shape: Sequence[int]) -> jax.Array:
    return jnp.pad(x, [(0, wanted - size) for wanted, size in zip(shape, x.shape, strict=True)])


def adaptable_backend(backend: Backend) -> Backend:
    """The backend without its attention block, which keeps in FP8 the tensors that adapters need in bfloat16."""
    if ATTENTION_BLOCK not in backend.fused:
        return backend
    return dataclasses.replace(backend, fused=tuple(name for name in backend.fused if name != ATTENTION_BLOCK))


@dataclasses.dataclass(frozen=True)
class WithAdapters:
    """A backend whose modules add their adapters' result, wherever they find factors among their variables."""

    backend: Backend

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "backend"), name)

    def dense(self, features: tuple[int, ...], kernel_axes: Axes) -> nn.Module:
        return _Dense(self.backend.dense(features, kernel_axes), kernel_axes)

    def norm_dense(self, features: tuple[int, ...], kernel_axes: Axes, epsilon: float) -> nn.Module:
        return _Dense(self.backend.norm_dense(features, kernel_axes, epsilon), kernel_axes, epsilon)

    def norm_mlp(self, hidden: int, activations: tuple[str, ...], dropout_rate: float, epsilon: float) -> nn.Module:
        base = self.backend.norm_mlp(hidden, activations, dropout_rate, epsilon)
        # Our kernels are checked for a whole MLP, not for its two matmuls as separate modules.
        return _Mlp(base, self.backend.without_fused_kernels(), activations, dropout_rate, epsilon)


def _adapted(y: jax.Array, x: jax.Array, weights: Tree, axes: Axes, epsilon: float | None) -> jax.Array:
    """y + (x A) B, with x under an RMS norm if there is an `epsilon`. `axes` are the kernel's."""
    if "lora_a" not in weights:
        return y
    in_axis, *out_axes = (None if axis == "embed" else axis for axis in axes)  # FSDP gathers the model's width.
    a = weights["lora_a"]
    if epsilon is not None:
        # The norm's scale goes into A and its divisor onto x A, so no normalised copy of x is made or kept.
        a = a * weights["scale"][:, None]
    a = constrain(a.astype(x.dtype), in_axis, None)
    low_rank = jnp.matmul(x, a, preferred_element_type=jnp.float32)
    if epsilon is not None:
        low_rank *= jax.lax.rsqrt(jnp.square(x.astype(jnp.float32)).mean(-1, keepdims=True) + epsilon)
    low_rank = checkpoint_name(constrain(low_rank.astype(x.dtype), "batch", None, None), "projection")
    b = constrain(weights["lora_b"].astype(x.dtype), None, *out_axes)
    return y + jnp.tensordot(low_rank, b, axes=1)


class _Dense(nn.Module):
    base: nn.Module
    axes: Axes
    epsilon: float | None = None

    def setup(self) -> None:
        nn.share_scope(self, self.base)

    def __call__(self, x: jax.Array) -> jax.Array:
        return _adapted(self.base(x), x, dict(self.variables["params"]), self.axes, self.epsilon)


class _Mlp(nn.Module):
    """An MLP that, if it has adapters, runs as two dense modules on the same weights and FP8 state."""

    base: nn.Module
    backend: Backend
    activations: tuple[str, ...]
    dropout_rate: float
    epsilon: float

    def setup(self) -> None:
        nn.share_scope(self, self.base)

    @nn.compact
    def __call__(self, x: jax.Array, deterministic: bool) -> jax.Array:
        if not {"wi_lora_a", "wo_lora_a"} & self.variables["params"].keys():
            return self.base(x, deterministic)
        wi_vars = self._variables_of("wi_", "_0")
        wo_vars = self._variables_of("wo_", "_1")
        wi = self.backend.norm_dense(wi_vars["params"]["kernel"].shape[1:], _WI_AXES, self.epsilon).clone()
        wo = self.backend.dense(x.shape[-1:], _WO_AXES).clone()
        gates = _adapted(wi.apply(wi_vars, x), x, wi_vars["params"], _WI_AXES, self.epsilon)  # type: ignore[arg-type]
        hidden = activate(self.activations, checkpoint_name(constrain(gates, "batch", None, None, "mlp"), "ffn1"))
        hidden = nn.Dropout(self.dropout_rate, broadcast_dims=(-2,))(hidden, deterministic)
        return _adapted(wo.apply(wo_vars, hidden), hidden, wo_vars["params"], _WO_AXES, None)  # type: ignore[arg-type]

    @nn.nowrap
    def _variables_of(self, prefix: str, postfix: str) -> Tree:
        """One matmul's variables, under the names that a dense module has for them."""
        params = self.variables["params"].items()
        fp8 = self.variables.get(FP8_COLLECTION, {}).items()
        return {
            "params": {name.removeprefix(prefix): value for name, value in params},
            FP8_COLLECTION: {name.replace(postfix, ""): value for name, value in fp8 if postfix in name},
        }
