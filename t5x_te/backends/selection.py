"""Chooses the attention kernel and the matmuls' backend, each from a table in order of preference.

Nothing is compiled or run here, so a choice that cannot work is refused at once. `checks.verify` then tests what was
chosen on the GPU, and goes down the table if it fails.
"""

import dataclasses
import functools
import logging
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.sharding import Mesh

from t5x_te.backends.attention import AttentionKernel, DenseBiasAttention, UnfusedAttention
from t5x_te.backends.base import ATTENTION_BLOCK, MLP_GEMM, MODULES, Backend
from t5x_te.backends.cudnn import CudnnAttention
from t5x_te.backends.devices import compute_capability, gpu_generation, gpu_name, on_gpu
from t5x_te.backends.fused import FusedAttention, log_unfused
from t5x_te.backends.plain import PlainBackend
from t5x_te.backends.settings import BackendSettings
from t5x_te.backends.t5_attention import T5Attention
from t5x_te.backends.te_loading import emulate_te, load_te
from t5x_te.backends.workload import Workload
from t5x_te.backends.xla_fp8 import XlaFp8Backend
from t5x_te.errors import UserError
from t5x_te.kernels.attention_inputs import HEAD_SIZES
from t5x_te.parallel.xla_flags import unsupported_jax_reason

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Target:
    """What kernels are chosen for."""

    settings: BackendSettings
    mesh: Mesh
    workload: Workload

    @property
    def requires_our_kernels(self) -> bool:
        """`FUSED_KERNELS=True` is about the training step."""
        return self.settings.fused_kernels is True and self.workload.matmuls is not None


@dataclasses.dataclass(frozen=True)
class Entry:
    """One implementation of an operation.

    Attributes:
      title: What messages call it.
      is_allowed: Whether the user's settings leave it in the running.
      build: Returns the `AttentionKernel`, or the class of the `Backend`.
      unsupported_reason: Why it cannot serve on these devices or shapes, if it cannot.
    """

    title: str
    is_allowed: Callable[[Target], bool]
    build: Callable[[Target], Any]
    unsupported_reason: Callable[[Target], str | None] = lambda target: None


def select_backend(settings: BackendSettings, mesh: Mesh, workload: Workload) -> Backend:
    target = Target(settings, mesh, workload)
    if settings.enable_fp8:
        _require_fp8_arithmetic(target)
    if target.requires_our_kernels:
        _require_our_kernels(target)
    if settings.use_te:
        _start_te(target)
    attention = _first_attention(_ATTENTION_KERNELS, target)
    backend_class = _first_supported(_MATMUL_BACKENDS, target).build(target)
    needs_gpu = isinstance(attention, T5Attention) or settings.enable_fp8 or settings.use_te
    return backend_class(settings, attention, emulated=needs_gpu and not on_gpu(mesh))


def library_attention(settings: BackendSettings, mesh: Mesh, workload: Workload) -> AttentionKernel:
    """The attention that runs in place of ours: cuDNN's, through JAX or Transformer Engine, or else unfused."""
    entries = [entry for entry in _ATTENTION_KERNELS if entry is not _OUR_ATTENTION]
    return _first_attention(entries, Target(settings, mesh, workload))


def _first_supported(table: Sequence[Entry], target: Target) -> Entry:
    """Of the entries that the settings allow, the first that can serve, or else the last."""
    *preferred, last_resort = (entry for entry in table if entry.is_allowed(target))
    for entry in preferred:
        reason = entry.unsupported_reason(target)
        if reason is None:
            return entry
        if on_gpu(target.mesh) or target.requires_our_kernels:
            _log_once(f"Running without {entry.title}: {reason}.")
    return last_resort


def _first_attention(table: Sequence[Entry], target: Target) -> AttentionKernel:
    entry = _first_supported(table, target)
    if reason := entry.unsupported_reason(target):
        raise UserError(
            f"TransformerEngineConfig.attention is {target.settings.attention!r}, but {entry.title} cannot be used: "
            f"{reason}. Change that, or set it to 'auto'."
        )
    return entry.build(target)


@functools.cache
def _log_once(message: str) -> None:
    logger.info("%s", message)


# Our kernels.


def _why_no_kernel_of_ours(target: Target, required: bool) -> str | None:
    """The limits that all our kernels share."""
    mesh = target.mesh
    if not on_gpu(mesh) and not required:
        return "a CPU could only interpret our kernels"
    if on_gpu(mesh) and not gpu_generation(mesh).runs_our_kernels:
        return f"our kernels are for Hopper (H100, H200), not this {gpu_name(mesh)}"
    if target.workload.dtype != "bfloat16":
        return f"our kernels need DTYPE 'bfloat16', not {target.workload.dtype!r}"
    return unsupported_jax_reason()


def _why_not_our_attention(target: Target) -> str | None:
    if not target.settings.fused_kernels:
        return "FUSED_KERNELS is off"
    if target.workload.head_dim not in HEAD_SIZES:
        return f"it takes heads of 64 or 128, not {target.workload.head_dim}"
    if not on_gpu(target.mesh) and jax.__version_info__ < (0, 12):
        return "a CPU interprets it only from JAX 0.12"
    return _why_no_kernel_of_ours(target, target.settings.attention == "t5" or target.requires_our_kernels)


def _why_not_our_fp8(target: Target) -> str | None:
    if target.settings.scaling != "delayed":
        return f"they need 'delayed' scaling, not {target.settings.scaling!r}"
    return _why_no_kernel_of_ours(target, target.requires_our_kernels)


def _may_use_our_fp8(target: Target) -> bool:
    settings = target.settings
    return settings.enable_fp8 and bool(settings.fused_kernels) and target.workload.matmuls is not None


def _why_not_our_gemm(target: Target) -> str | None:
    matmuls = target.workload.matmuls
    if matmuls and len(matmuls.activations) > 2:
        return f"it takes one or two activations, not {len(matmuls.activations)}"
    if not on_gpu(target.mesh) and jax.__version_info__ < (0, 12):
        return "a CPU interprets it only from JAX 0.12"
    return None


def _our_fp8_backend(target: Target) -> Callable[..., Backend]:
    from t5x_te.backends.fused_fp8 import FusedFp8Backend  # Mosaic's names differ in other versions of JAX.

    fused = list(MODULES)
    if reason := _why_not_our_gemm(target):
        _log_once(f"Running without our GEMM for the MLP: {reason}.")
        fused.remove(MLP_GEMM)
    if _OUR_ATTENTION.is_allowed(target) and not _why_not_our_attention(target):
        if target.workload.fused_projections:
            fused.append(ATTENTION_BLOCK)
        else:
            _log_once("Running without our attention with FP8 results: FUSE_QKV is off.")
    return functools.partial(FusedFp8Backend, fused=tuple(fused))


def _require_our_kernels(target: Target) -> None:
    """With XLA's FP8, our FP8 kernels must serve. Otherwise our attention must, as there is no other."""
    settings = target.settings
    if settings.enable_fp8 and not settings.use_te:
        reason = _why_not_our_fp8(target)
    else:
        reason = _why_not_our_attention(target)
        if not _OUR_ATTENTION.is_allowed(target):
            reason = f"TransformerEngineConfig.attention is {settings.attention!r}"
        if reason:
            no_fp8 = "Transformer Engine has FP8 kernels of its own" if settings.enable_fp8 else "ENABLE_FP8 is off"
            reason = f"{no_fp8}, and our attention kernel cannot be used: {reason}"
    if reason:
        raise UserError(f"FUSED_KERNELS is on, but {reason}. Change that, or set it to 'auto'.")


# The libraries' kernels.


def _unfused_attention(target: Target) -> DenseBiasAttention:
    if not target.settings.use_te:
        return UnfusedAttention()
    from t5x_te.backends.te_attention import TeUnfusedAttention

    return TeUnfusedAttention()


def _cudnn_attention(target: Target) -> FusedAttention:
    kernel_class: type[FusedAttention] = CudnnAttention
    if target.settings.use_te:
        from t5x_te.backends.te_attention import TeFusedAttention

        kernel_class = TeFusedAttention
    required = target.settings.attention != "auto"
    return kernel_class(gpu_generation(target.mesh), _unfused_attention(target), required=required)


def _why_not_cudnn(target: Target) -> str | None:
    """Unless it was asked for by name, cuDNN takes those of the three attentions that it can."""
    kernel = _cudnn_attention(target)
    shapes = target.workload.attentions().values()
    reasons = {shape: reason for shape in shapes if isinstance(reason := kernel.kernel_shape(shape), str)}
    if kernel.required or len(reasons) == len(shapes):
        return next(iter(reasons.values()), None)
    for shape, reason in reasons.items():
        log_unfused(shape.queries, shape.keys, reason)
    return None


def _te_backend(target: Target) -> type[Backend]:
    from t5x_te.backends.transformer_engine import TransformerEngineBackend

    return TransformerEngineBackend


def _attention_is(*values: str) -> Callable[[Target], bool]:
    return lambda target: target.settings.attention in values


_OUR_ATTENTION = Entry(
    title="our attention kernel",
    is_allowed=_attention_is("auto", "fused", "t5"),
    build=lambda target: T5Attention(interpreted=not on_gpu(target.mesh)),
    unsupported_reason=_why_not_our_attention,
)
_ATTENTION_KERNELS = (
    _OUR_ATTENTION,
    Entry("cuDNN's fused attention", _attention_is("auto", "fused", "cudnn"), _cudnn_attention, _why_not_cudnn),
    Entry("unfused attention", _attention_is("auto", "unfused"), _unfused_attention),
)
_MATMUL_BACKENDS = (
    Entry("Transformer Engine", lambda target: target.settings.use_te, _te_backend),
    Entry("your own backend", lambda target: bool(target.settings.backend), lambda target: target.settings.backend),
    Entry("our FP8 kernels", _may_use_our_fp8, _our_fp8_backend, _why_not_our_fp8),
    Entry("XLA's FP8", lambda target: target.settings.enable_fp8, lambda target: XlaFp8Backend),
    Entry("plain Flax", lambda target: True, lambda target: PlainBackend),
)


def _require_fp8_arithmetic(target: Target) -> None:
    mesh = target.mesh
    this_gpu = "this {} (compute capability {}.{})".format(gpu_name(mesh), *compute_capability(mesh))
    if on_gpu(mesh) and not gpu_generation(mesh).has_fp8:
        raise UserError(
            f"ENABLE_FP8 is on, but {this_gpu} has no FP8 arithmetic, which needs 8.9 (L40S, H100) or later. "
            "Set ENABLE_FP8=False."
        )
    if target.settings.scaling != "mxfp8":
        return
    if not target.settings.use_te:
        raise UserError(
            "TransformerEngineConfig.scaling is 'mxfp8', which only Transformer Engine has. "
            "Set ENABLE_TE=1, or choose 'delayed' or 'current'."
        )
    if on_gpu(mesh) and not gpu_generation(mesh).has_mxfp8:
        raise UserError(
            f"TransformerEngineConfig.scaling is 'mxfp8', which needs a Blackwell GPU (10.0), not {this_gpu}. "
            "Choose 'delayed' or 'current'."
        )


def _start_te(target: Target) -> None:
    load_te()
    if on_gpu(target.mesh):
        return
    if not target.settings.emulate:
        raise UserError(
            "ENABLE_TE=1, but JAX sees no GPU, and Transformer Engine's kernels need one. Unset ENABLE_TE, or run "
            "its JAX fallbacks on the CPU with --gin.TransformerEngineConfig.emulate=True."
        )
    emulate_te()
