"""Decides, for each use of a model, which of the chosen kernels may run. All processes come to the same answer."""

import dataclasses
import logging
import math
import statistics
from collections.abc import Mapping, Sequence

import jax
from jax.sharding import Mesh

from t5x_te.backends.base import ATTENTION_BLOCK, MLP_GEMM, MODULES, Backend
from t5x_te.backends.checks import runner
from t5x_te.backends.checks.attention import attention_errors
from t5x_te.backends.checks.measure import first_error
from t5x_te.backends.checks.verdicts import AttentionBlockCheck, AttentionCheck, Fp8Check, KernelCheck, Verdict
from t5x_te.backends.devices import gpu_name
from t5x_te.backends.fused import FusedAttention
from t5x_te.backends.selection import library_attention
from t5x_te.backends.settings import BackendSettings
from t5x_te.backends.t5_attention import T5Attention
from t5x_te.backends.workload import Workload
from t5x_te.errors import UserError, first_line
from t5x_te.parallel.mesh import MeshSettings, make_mesh
from t5x_te.parallel.processes import gather_json

logger = logging.getLogger(__name__)

Use = tuple[Backend, Workload]  # what `select_backend` chose, and for what


def verify_backends(uses: Sequence[Use], mesh: Mesh) -> list[Backend]:
    """Each use's backend, with only the kernels that have passed a check in that use's own form."""
    # Our kernels come first, while this process has not yet taken the GPU's memory.
    backends = with_passing_kernels(uses, mesh)
    return [
        with_checked_libraries(backend, mesh, workload) for backend, (_, workload) in zip(backends, uses, strict=True)
    ]


def with_passing_kernels(uses: Sequence[Use], mesh: Mesh, known: runner.Verdicts | None = None) -> list[Backend]:
    """Each use's backend, without those of our kernels that are wrong or slow on these GPUs.

    The checks that have `known` verdicts are not run.
    """
    known = known or {}
    backends = [backend for backend, _ in uses]
    workloads = [workload for _, workload in uses]
    passed: dict[KernelCheck, bool] = {}
    # A fallback for attention may pad to other lengths, at which the FP8 kernels are then checked in a second round.
    while unchecked := {
        check: _setting_that_requires(check, backend.settings)
        for backend, workload in zip(backends, workloads, strict=True)
        for check in checks_of(backend, mesh, workload)
        if check not in passed
    }:
        logger.info("Checking our kernels on each %s.", gpu_name(mesh))
        verdicts = known | runner.verdicts_of_all_gpus([c for c in unchecked if c not in known], mesh.local_devices)
        for check, required_by in unchecked.items():
            passed[check] = _passes(check, verdicts[check], required_by)
        for index, workload in enumerate(workloads):
            failed = [check.name for check in checks_of(backends[index], mesh, workload) if not passed[check]]
            backends[index] = without_kernels(backends[index], failed, mesh, workload)
    return backends


def checks_of(backend: Backend, mesh: Mesh, workload: Workload) -> list[KernelCheck]:
    """Those that our kernels in this backend must pass. The interpreter runs only where it was asked for."""
    if backend.emulated:
        return []
    checks: list[KernelCheck] = []
    if isinstance(backend.attention, T5Attention):
        checks.append(AttentionCheck(workload.shard(mesh.shape["model"]), backend.settings.use_te))
    if workload.matmuls:
        lengths = tuple(n + -n % backend.attention.length_multiple for n in workload.matmuls.lengths)
        matmuls = dataclasses.replace(workload.matmuls, lengths=lengths)
        checks += [Fp8Check(name, matmuls, backend.settings.fp8_format) for name in backend.fused if name in MODULES]
        if ATTENTION_BLOCK in backend.fused:
            padded = dataclasses.replace(workload.shard(mesh.shape["model"]), lengths=lengths, matmuls=matmuls)
            checks.append(AttentionBlockCheck(padded, backend.settings.fp8_format))
    return checks


def without_kernels(backend: Backend, names: Sequence[str], mesh: Mesh, workload: Workload) -> Backend:
    """The backend with fallbacks in place of the kernels that these checks' names stand for."""
    if AttentionCheck.name in names and isinstance(backend.attention, T5Attention):
        backend = dataclasses.replace(backend, attention=library_attention(backend.settings, mesh, workload))
    if "norm_mlp" in names:  # whose other kernels run on either side of our GEMM
        names = [*names, MLP_GEMM]
    if ATTENTION_BLOCK in backend.fused and {AttentionCheck.name, "norm_dense", "dense"} & set(names):
        logger.info("Running without our %s: it needs our attention and projections.", AttentionBlockCheck.title)
        names = [*names, ATTENTION_BLOCK]
    fused = tuple(module for module in backend.fused if module not in names)
    return dataclasses.replace(backend, fused=fused) if fused else backend.without_fused_kernels()


def _setting_that_requires(check: KernelCheck, settings: BackendSettings) -> str | None:
    if isinstance(check, AttentionCheck) and settings.attention == "t5":
        return "TransformerEngineConfig.attention is 't5'"
    return "FUSED_KERNELS is on" if settings.fused_kernels is True else None


def _passes(check: KernelCheck, verdicts: Mapping[str, Verdict], required_by: str | None) -> bool:
    """Right on every GPU, and faster on the median one, so that one noisy timing in hundreds does not decide."""
    for gpu, verdict in verdicts.items():
        if not verdict.error:
            continue
        failure = f"Our kernel for {check.title} failed its check on {gpu}: {verdict.error}."
        if required_by:
            raise UserError(f"{required_by}. {failure} Set it to 'auto'.{_how_to_check_again(verdict)}")
        logger.warning("%s This run uses %s instead.%s", failure, check.fallback, _how_to_check_again(verdict))
        return False

    speed_up = statistics.median(verdict.fallback_seconds / verdict.seconds for verdict in verdicts.values())
    is_used = bool(required_by) or speed_up > 1
    timing = f"{speed_up:.2f}x as fast as {check.fallback}"
    if math.isinf(speed_up):
        timing = f"{check.fallback} cannot take these shapes"
    logger.info("Our kernel for %s is right, and %s: %s.", check.title, timing, "used" if is_used else "not used")
    return is_used


def _how_to_check_again(verdict: Verdict) -> str:
    folder = runner.verdicts_folder()
    if verdict.is_final and folder:
        return f" To check it again, delete {folder}."
    return " The next start checks it again."


def with_checked_libraries(backend: Backend, mesh: Mesh, workload: Workload) -> Backend:
    """The backend after the checks of Transformer Engine and cuDNN, which run in this process on its first GPU."""
    kernel = backend.attention
    with jax.set_mesh(make_mesh(MeshSettings(), mesh.local_devices[:1])):
        backend.verify()
        if not isinstance(kernel, FusedAttention):
            return backend
        error = library_attention_error(backend, workload.shard(mesh.shape["model"]))
    error = next(filter(None, gather_json(error)), None)
    title = AttentionCheck(workload).title
    if error is None:
        logger.info("cuDNN's kernel for %s is right.", title)
        return backend
    failure = f"cuDNN's kernel for {title} failed its check on this {gpu_name(mesh)}: {error}."
    if backend.settings.attention != "auto":
        raise UserError(f"{failure} Try another cuDNN, or set TransformerEngineConfig.attention to 'unfused'.")
    logger.warning("%s It runs unfused, which is slower and needs more memory.", failure)
    return dataclasses.replace(backend, attention=kernel.fallback)


def library_attention_error(backend: Backend, workload: Workload) -> str | None:
    """What is wrong with the backend's attention on the device of the mesh in use, if anything is."""
    try:
        with backend.tracing():
            return first_error(attention_errors(backend.attention, workload))
    except Exception as error:  # JAX, XLA, cuDNN and TE each refuse a shape with an error of their own.
        return f"{type(error).__name__}: {first_line(error)[:300]}"
