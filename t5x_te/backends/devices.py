"""What the devices of a mesh are."""

from typing import Any

import jax
from jax.sharding import Mesh

from t5x_te.gpus import Capability, Generation, generation_of


def on_gpu(mesh: Mesh) -> bool:
    return mesh.devices.flat[0].platform in ("gpu", "cuda")


def gpu_name(mesh: Mesh) -> str:
    return mesh.devices.flat[0].device_kind


def gpu_generation(mesh: Mesh) -> Generation:
    return generation_of(compute_capability(mesh))


def compute_capability(mesh: Mesh) -> Capability:
    """That of the oldest device, or (0, 0) for anything that is not an NVIDIA GPU."""
    return min(map(_capability_of, mesh.devices.flat))


def _capability_of(device: Any) -> Capability:
    major, _, minor = str(getattr(device, "compute_capability", "")).partition(".")
    if not (major.isdigit() and minor[:1].isdigit()):
        return 0, 0
    return int(major), int(minor[0])  # The minor may end in a letter, as in "9.0a".


def is_out_of_memory(error: Exception) -> bool:
    """`jit` raises either type when a device runs out."""
    return isinstance(error, jax.errors.JaxRuntimeError | ValueError) and "RESOURCE_EXHAUSTED" in str(error)
