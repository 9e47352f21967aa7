"""Whether the model axis's collectives may have a CUDA stream of their own, apart from the data axis's.

NCCL's kernels wait for their peers. Two communicators on two streams can therefore deadlock, if one GPU starts them in
one order and its peer in the other. Since 2.26, NCCL can hold every GPU to the order of the program.
"""

import ctypes
import os
import sys
from typing import Any

_LAUNCH_ORDER = "NCCL_LAUNCH_ORDER_IMPLICIT"
_OLDEST_NCCL = 22600  # 2.26.0


def order_nccl_launches() -> None:
    """Turns that ordering on, unless the user has chosen, or JAX has started and so NCCL may have read its settings."""
    bridge = sys.modules.get("jax._src.xla_bridge")
    too_late = bridge is not None and bridge.backends_are_initialized()
    os.environ.setdefault(_LAUNCH_ORDER, "0" if too_late else "1")


def allows_two_streams(mesh: Any) -> bool:
    """Whether that is safe, and XLA would tell the axes apart: the model axis on NVLink, and the data axis not."""
    groups = mesh.devices.reshape(-1, mesh.shape["model"])
    domains = [set(map(_nvlink_domain, group)) for group in groups]
    if any(len(domain) > 1 for domain in domains) or len(set.union(*domains)) == 1:
        return False
    if_unset = "1" if _only_compiles(groups[0, 0]) else "0"  # A plan stands for a run, which would have set it.
    return os.environ.get(_LAUNCH_ORDER, if_unset) == "1" and _nccl_version() >= _OLDEST_NCCL


def _only_compiles(device: Any) -> bool:
    return device.client.runtime_type == "compile_only_runtime"


def _nvlink_domain(device: Any) -> int:
    """JAX calls it a slice. The devices that only compile have none, and one process for each host."""
    return device.process_index if _only_compiles(device) else device.slice_index


def _nccl_version() -> int:
    """That of the library which JAX's plugin has loaded, or 0 without one."""
    version = ctypes.c_int()
    try:
        ctypes.CDLL("libnccl.so.2").ncclGetVersion(ctypes.byref(version))
    except OSError:
        return 0
    return version.value
