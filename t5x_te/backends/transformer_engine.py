"""The Transformer Engine backend: TE's own Flax modules. Import only after `te_loading.load_te`."""

import contextlib
import dataclasses
import math
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import transformer_engine
import transformer_engine.jax as te
from transformer_engine.common import recipe
from transformer_engine.jax import flax as te_flax
from transformer_engine.jax import sharding as te_sharding
from transformer_engine.jax.cpp_extensions import amax, normalization
from transformer_engine.jax.cpp_extensions.gemm import GemmPrimitive
from transformer_engine.jax.quantize.quantizer import DelayedScaleQuantizer

from t5x_te.backends.base import Backend
from t5x_te.backends.settings import BackendSettings
from t5x_te.backends.te_quirks import mlp_error
from t5x_te.backends.xla_fp8 import XlaFp8Backend
from t5x_te.errors import UserError
from t5x_te.parallel.mesh import BATCH_AXES, automatic_batch_shards, partition_spec

# TE reads this while XLA compiles, long after any context of ours has closed, so it is set for the whole process.
# The model axis is left out: TE finds it in the operands' shardings, and naming it would need a mesh at that time.
_MESH_RESOURCE = te.MeshResource(dp_resource="data", fsdp_resource="fsdp")
_FOR_THE_PROCESS = contextlib.ExitStack()
_FOR_THE_PROCESS.enter_context(te_sharding.global_shard_guard(_MESH_RESOURCE))
# Under FSDP, TE gathers a norm's scale, as it should, and warns of it while compiling.
warnings.filterwarnings("ignore", r"te_norm_\w+ does not support sharding of")

_LOGICAL_AXES = {name: name for name in ("batch", "embed", "joined_kv", "mlp")} | {
    te_sharding.BATCH_AXES: "batch",
    te_sharding.HEAD_AXES: "heads",
}
_AXIS_RULES = tuple((theirs, partition_spec((ours,))[0]) for theirs, ours in _LOGICAL_AXES.items())
_TOKENS = ("batch", None, None)
_MXFP8_BLOCK = 32  # tokens that share a scale, which must be of one sequence
_UPDATE = DelayedScaleQuantizer.update
_SUPPLIED = nn.initializers.zeros  # values always come from `model.parameters`


def _sum_over_batch(x: jax.Array, _mesh: Any) -> jax.Array:
    return jax.lax.psum(x, BATCH_AXES)


def _amax_over_shards(_scope: Any, local_amax: jax.Array, spec: tuple[Any, ...], *_: Any) -> jax.Array:
    axes = tuple(jax.tree.leaves(tuple(spec)))
    return jax.lax.pmax(local_amax, axes) if axes else local_amax


def _update_or_report(quantizer: Any, amax: jax.Array) -> None:
    """TE's update of a tensor's state, unless `fp8_variables` has put a slot for the amax in its history's place."""
    if quantizer.amax_history.ndim == 1:
        _UPDATE(quantizer, amax)
    else:
        quantizer.amax_history = amax.reshape(quantizer.amax_history.shape)


def _replace(owner: Any, name: str, function: Callable[..., Any]) -> None:
    if not hasattr(owner, name):
        raise _unlike_the_tested_version(f"there is no {name}")
    setattr(owner, name, function)


def _unlike_the_tested_version(error: str) -> UserError:
    return UserError(
        f"ENABLE_TE=1, but in Transformer Engine {transformer_engine.__version__}, {error}. "
        "Install the tested version as docs/fp8.md shows, or unset ENABLE_TE."
    )


# TE sums a norm's gradient over one data axis and one FSDP axis, and silently skips any other that splits the batch.
_replace(normalization, "all_reduce_sum_along_dp_fsdp_tpsp", _sum_over_batch)
# Under current scaling, TE lets each device scale its own shard but tells XLA that all hold the same scale. Whatever
# XLA then moves between devices in FP8 is decoded wrongly.
_replace(amax.AmaxScope, "all_reduce_amax_along_TPSP_and_FSDP", _amax_over_shards)
# TE updates each tensor's scale and history by itself, in five kernels.
_replace(DelayedScaleQuantizer, "update", _update_or_report)


@dataclasses.dataclass(frozen=True)
class TransformerEngineBackend(Backend):
    @property
    def name(self) -> str:
        return "te_fp8" if self.settings.enable_fp8 else "te"

    @property
    def runs_per_shard(self) -> bool:  # type: ignore[override]
        """Whether the mesh is data-parallel only. TE's kernels partition themselves over a whole mesh or not at all."""
        mesh = jax.sharding.get_abstract_mesh()
        return mesh.shape.get("fsdp", 1) == mesh.shape.get("model", 1) == 1

    def dense(self, features: tuple[int, ...], kernel_axes: tuple[str | None, ...]) -> nn.Module:
        in_axis = None if kernel_axes[0] == "embed" else kernel_axes[0]  # FSDP gathers the model's width.
        input_axes = ("batch", None, in_axis)
        return _Dense(features, use_bias=False, kernel_axes=kernel_axes, input_axes=input_axes, **self._common())

    def norm_dense(self, features: tuple[int, ...], kernel_axes: tuple[str | None, ...], epsilon: float) -> nn.Module:
        return _NormDense(features, kernel_axes=kernel_axes, dot_input_axes=_TOKENS, **self._with_norm(epsilon))

    def norm_mlp(self, hidden: int, activations: tuple[str, ...], dropout_rate: float, epsilon: float) -> nn.Module:
        if "gelu_exact" in activations:
            raise UserError("This model uses the exact GELU, which Transformer Engine lacks. Set ENABLE_TE=0.")
        return _NormMlp(
            hidden,
            activations=activations,
            intermediate_dropout_rate=dropout_rate,
            intermediate_hidden_dropout_dims=(-2,),
            kernel_axes_1=("embed", None, "mlp"),
            kernel_axes_2=("mlp", "embed"),
            dot_1_input_axes=_TOKENS,
            dot_2_input_axes=("batch", None, "mlp"),
            **self._with_norm(epsilon),
        )

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        autocast = te.autocast(self.settings.enable_fp8, _recipe(self.settings), _MESH_RESOURCE)
        full_float32 = jax.config.jax_default_matmul_precision == "highest" and not self.settings.enable_fp8
        matmuls = _matmuls_left_to_xla() if full_float32 and GemmPrimitive.enabled() else contextlib.nullcontext()
        with autocast, matmuls, nn.logical_axis_rules(_AXIS_RULES):
            yield

    def fp8_variables(self, state: dict[str, Any]) -> dict[str, Any]:
        return XlaFp8Backend(self.settings).fp8_variables(state)

    def next_fp8(self, state: dict[str, Any], gradient: dict[str, Any]) -> dict[str, Any]:
        """The state that TE would compute, but for all tensors at once."""
        return XlaFp8Backend(self.settings).next_fp8(state, gradient)

    def verify(self) -> None:
        """Checks that the installed TE has the two quirks which `_NormMlp` undoes. Needs a mesh of one device."""
        if error := mlp_error(self):
            raise _unlike_the_tested_version(error)

    def _common(self) -> dict[str, Any]:
        return {"kernel_init": _SUPPLIED, "token_multiple": self.settings.shape_multiple}

    def _with_norm(self, epsilon: float) -> dict[str, Any]:
        norm = {"layernorm_type": "rmsnorm", "epsilon": epsilon, "scale_axes": (None,), "layernorm_input_axes": _TOKENS}
        return self._common() | norm


@contextlib.contextmanager
def _matmuls_left_to_xla() -> Iterator[None]:
    """A context without TE's own GEMM, which multiplies float32 in TF32 whatever precision JAX is asked for."""
    GemmPrimitive.set_enabled(False)
    try:
        yield
    finally:
        GemmPrimitive.set_enabled(True)


def _recipe(settings: BackendSettings) -> recipe.Recipe:
    fp8_format = recipe.Format[settings.fp8_format.upper()]
    if settings.scaling == "delayed":
        return recipe.DelayedScaling(
            margin=settings.margin, fp8_format=fp8_format, amax_history_len=settings.amax_history_len
        )
    if settings.scaling == "current":
        return recipe.Float8CurrentScaling(fp8_format=fp8_format)
    return recipe.MXFP8BlockScaling(fp8_format=fp8_format)


def _on_whole_tiles(apply: Callable[[jax.Array], jax.Array], x: jax.Array, multiple: int) -> jax.Array:
    """`apply(x)`, with x [B, L, I] padded to a multiple of `multiple` tokens on each device, as decoding needs."""
    sequences, length, _ = x.shape
    if multiple == _MXFP8_BLOCK:
        length_multiple = multiple
    else:
        local_sequences = math.ceil(sequences / automatic_batch_shards())
        length_multiple = multiple // math.gcd(multiple, local_sequences)
    padding = -length % length_multiple
    if not padding:
        return apply(x)
    return apply(jnp.pad(x, [(0, 0), (0, padding), (0, 0)]))[:, :length]


class _Dense(te_flax.DenseGeneral):
    token_multiple: int = 1

    def __call__(self, x: jax.Array) -> jax.Array:
        return _on_whole_tiles(super().__call__, x, self.token_multiple)


class _NormDense(te_flax.LayerNormDenseGeneral):
    token_multiple: int = 1

    def __call__(self, x: jax.Array) -> jax.Array:
        apply = super().__call__
        return _on_whole_tiles(lambda x: apply(x)[0], x, self.token_multiple)


class _NormMlp(te_flax.LayerNormMLP):
    token_multiple: int = 1

    def __call__(self, x: jax.Array, deterministic: bool) -> jax.Array:
        apply = super().__call__
        return _on_whole_tiles(lambda x: apply(x, deterministic)[0], x, self.token_multiple)

    @nn.nowrap
    def param(self, name: str, *args: Any, **kwargs: Any) -> Any:
        """The parameter, with `wi_kernel` reordered: TE moves a leading "linear" activation last, but not its part."""
        value = super().param(name, *args, **kwargs)
        if name == "wi_kernel" and self.activations[0] == "linear":
            return value[:, ::-1]
        return value

    @nn.nowrap
    def variable(self, collection: str, name: str, *args: Any, **kwargs: Any) -> Any:
        """The variable, under its right name: TE's fused MLP swaps the names of its two matmuls' gradient scales."""
        is_plain_or_gated = len(self.activations) - self.activations.count("linear") == 1
        if name.startswith("grad_") and is_plain_or_gated and self.intermediate_dropout_rate < 1e-3:
            name = name.translate(str.maketrans("01", "10"))
        return super().variable(collection, name, *args, **kwargs)
