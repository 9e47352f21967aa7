"""From settings to a model on a mesh, checked before anything is compiled, and how a run describes that model."""

import dataclasses
import logging
from collections.abc import Iterable, Mapping
from typing import Any

from jax.sharding import Mesh

from t5x_te.backends.checks.verify import verify_backends
from t5x_te.backends.devices import on_gpu
from t5x_te.backends.selection import select_backend
from t5x_te.backends.settings import BackendSettings
from t5x_te.backends.workload import Matmuls, Workload
from t5x_te.errors import UserError
from t5x_te.model.architecture import Architecture
from t5x_te.model.model import Model
from t5x_te.model.parameters import count_parameters
from t5x_te.parallel.mesh import axis_sizes
from t5x_te.parallel.xla_flags import unsupported_jax_reason
from t5x_te.runs.settings import ModelSettings, SummaryDetail, SummaryLine, SummaryWarning

logger = logging.getLogger(__name__)

_BACKEND_TITLES = {
    "plain": "plain Flax",
    "xla_fp8": "XLA FP8",
    "te": "Transformer Engine",
    "te_fp8": "Transformer Engine FP8",
}


def build_model(
    settings: ModelSettings,
    architecture: Architecture,
    mesh: Mesh,
    lengths: Mapping[str, int] | None = None,
    packed: bool = False,
    training_sequences: int | None = None,
) -> tuple[Model, Workload]:
    """The model, and the work for which to check its kernels before trusting it.

    `training_sequences` is the size of one device's microbatch; None for a model that does not train.
    """
    check_mesh_divides(architecture, mesh.shape)
    _check_fp8_widths(architecture, settings.backend, mesh)
    options = settings.options.resolved(on_gpu(mesh))
    sizes = (lengths["inputs"], lengths["targets"]) if lengths else ()
    requires_our_kernels = settings.backend.attention == "t5" or (
        settings.backend.fused_kernels is True and training_sequences
    )
    if requires_our_kernels and settings.options.dtype == "auto":
        options = dataclasses.replace(options, dtype="bfloat16")  # as on the GPU that a CPU then stands for
    matmuls = None
    if training_sequences is not None:
        matmuls = Matmuls(
            sequences=training_sequences,
            lengths=sizes,
            width=architecture.emb_dim,
            joined_kv=architecture.joined_kv // mesh.shape["model"],
            hidden=architecture.mlp_dim // mesh.shape["model"],
            activations=architecture.mlp_activations,
            dropout_rate=options.dropout_rate,
        )
    workload = Workload(
        num_heads=architecture.num_heads,
        head_dim=architecture.head_dim,
        dtype=options.dtype,
        lengths=sizes,
        packed=packed,
        training=matmuls is not None,
        matmuls=matmuls,
        query_scale=architecture.query_scale,
        fused_projections=options.fuse_qkv_params,
        bias_limit=architecture.relative_max_distance,
    )
    return Model(architecture, options, select_backend(settings.backend, mesh, workload)), workload


def verified(model: Model, mesh: Mesh, workload: Workload) -> Model:
    """The model with only those kernels that have passed their checks on this device."""
    (backend,) = verify_backends([(model.backend, workload)], mesh)
    return dataclasses.replace(model, backend=backend)


def check_mesh_divides(arch: Architecture, sizes: Mapping[str, int], owner: str = "model") -> None:
    for setting, axis, names in (
        ("TP_SIZE", "model", ("num_heads", "mlp_dim", "vocab_size")),
        ("FSDP_SIZE", "fsdp", ("emb_dim",)),
    ):
        for name in names:
            if getattr(arch, name) % sizes[axis]:
                raise UserError(
                    f"{setting} is {sizes[axis]}, which does not divide the {owner}'s {name} of "
                    f"{getattr(arch, name)}. Choose a {setting} that does."
                )


def _check_fp8_widths(arch: Architecture, backend: BackendSettings, mesh: Mesh) -> None:
    split = mesh.shape["model"]
    widths = {
        "emb_dim": arch.emb_dim,
        "num_heads x head_dim / TP_SIZE": arch.joined_kv // split,
        "mlp_dim / TP_SIZE": arch.mlp_dim // split,
    }
    for name, width in widths.items():
        if width % backend.shape_multiple:
            raise UserError(
                f"FP8 needs widths that are multiples of {backend.shape_multiple}, but {name} is {width}. "
                "Change it, or set ENABLE_FP8=False."
            )


def model_metadata(model: Model, mesh: Mesh) -> dict[str, Any]:
    """The model's entries in `run.json`."""
    backend = model.backend
    settings = backend.settings
    fp8 = {name: getattr(settings, name) for name in ("fp8_format", "scaling", "margin", "amax_history_len")}
    return {
        "architecture": model.architecture.to_json(),
        "parameters": count_parameters(model.architecture),
        "mesh": axis_sizes(mesh),
        "optimizer_shards": mesh.shape["optimizer"],
        "backend": {"name": backend.name, "attention": backend.attention.name, "emulated": backend.emulated}
        | (fp8 | {"fused_kernels": list(backend.fused)} if settings.enable_fp8 else {}),
        "dtype": model.options.dtype,
        "scan_layers": model.options.scan_layers,
        "remat_policy": model.options.remat_policy,
    }


def describe_model(model: Model, mesh: Mesh) -> list[SummaryLine]:
    arch = model.architecture
    backend = model.backend
    axes = " x ".join(f"{axis} {size}" for axis, size in axis_sizes(mesh).items())
    if (shards := mesh.shape["optimizer"]) > 1:
        axes += f", with the optimizer sharded {shards} ways"
    title = _BACKEND_TITLES.get(backend.name, backend.name)
    if backend.settings.enable_fp8:
        title += f" with {backend.settings.scaling} scaling"
    if backend.fused:
        title += " and fused kernels"
    if backend.emulated:
        title += " (emulated)"
    layout = f"Mesh: {axes}"
    kernels = f"Backend: {title}, {backend.attention.name} attention"
    lines: list[SummaryLine] = [
        f"Model: {count_parameters(arch) / 1e6:,.1f}M parameters in {model.options.dtype}, "
        f"on {mesh.size} x {mesh.devices.flat[0].device_kind}",
        SummaryDetail(
            f"Shape: width {arch.emb_dim}, {arch.num_heads} heads, "
            f"{arch.num_encoder_layers}+{arch.num_decoder_layers} layers"
        ),
        layout if mesh.size > 1 else SummaryDetail(layout),
        kernels if on_gpu(mesh) or backend.name != "plain" else SummaryDetail(kernels),
    ]
    if reason := unsupported_jax_reason():
        lines.append(f"Our GPU kernels: off, as {reason}")
    return lines


def log_summary(lines: Iterable[SummaryLine], in_full: bool = False) -> None:
    for line in lines:
        if isinstance(line, SummaryWarning):
            logger.warning("%s", line.text)
        elif isinstance(line, SummaryDetail):
            logger.log(logging.INFO if in_full else logging.DEBUG, "%s", line.text)
        else:
            logger.info("%s", line)
