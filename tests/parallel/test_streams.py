"""When real GPUs get a second stream. The devices that only compile are in `gpu_toolchain/test_parallel_plans.py`."""

from types import SimpleNamespace

import numpy as np
import pytest

from t5x_te.parallel import streams


def mesh_on(domains):
    client = SimpleNamespace(runtime_type="pjrt_ifrt")
    devices = np.array([SimpleNamespace(client=client, slice_index=domain) for domain in domains])
    return SimpleNamespace(devices=devices, shape={"model": 2})


@pytest.mark.parametrize(
    ("domains", "launch_order", "nccl", "allowed"),
    [
        pytest.param((0, 0, 1, 1), "1", 22600, True, id="safe"),
        pytest.param((0, 0, 1, 1), None, 22600, False, id="order never set"),
        pytest.param((0, 0, 1, 1), "1", 22501, False, id="old NCCL"),
        pytest.param((0, 0, 0, 0), "1", 22600, False, id="one domain"),
        pytest.param((0, 1, 2, 3), "1", 22600, False, id="model axis across domains"),
    ],
)
def test_two_streams_are_allowed_only_where_they_cannot_deadlock(domains, launch_order, nccl, allowed, monkeypatch):
    monkeypatch.delenv("NCCL_LAUNCH_ORDER_IMPLICIT", raising=False)
    if launch_order:
        monkeypatch.setenv("NCCL_LAUNCH_ORDER_IMPLICIT", launch_order)
    monkeypatch.setattr(streams, "_nccl_version", lambda: nccl)
    assert streams.allows_two_streams(mesh_on(domains)) == allowed
