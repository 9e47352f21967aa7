"""Runs the kernels on a CPU, in Mosaic GPU's interpreter with race detection.

The interpreter simulates one device, keeps its state in globals and has ordered effects, which neither a mesh nor
remat allows. So it lives in a worker process, and a step reaches it through a callback.
"""

import functools
import importlib
import threading
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from t5x_te.parallel.workers import Worker

BLOCKS = 2  # of the FP8 kernel: few enough that small tensors give each block several tiles

_ONE_CALL_AT_A_TIME = threading.Lock()


def interpreted(kernel: Any, *settings: Any, **options: Any) -> Callable[..., Any]:
    """A jitted kernel, given its static arguments, as a function of its arrays for use under any transformation."""

    def in_worker(*arrays: Any) -> Any:
        arguments = (*settings, *jax.tree.map(np.asarray, arrays))
        with _ONE_CALL_AT_A_TIME:
            return _worker().call(_interpret, kernel.__module__, kernel.__name__, arguments, options)

    def call(*arrays: Any) -> Any:
        result_shapes = jax.eval_shape(functools.partial(kernel, *settings, **options), *arrays)
        return jax.pure_callback(in_worker, result_shapes, *arrays)

    return call


@functools.cache
def _worker() -> Worker:
    # A warpgroup that waits at a barrier holds one of XLA's threads, so these must outnumber a cluster's warpgroups.
    return Worker({"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "1", "PJRT_NPROC": "16"})


def _interpret(module: str, name: str, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    kernel = getattr(importlib.import_module(module), name)
    return jax.device_get(kernel(*arguments, **options, interpret=True))
