"""What selection refuses on a given GPU, or with Transformer Engine present."""

import logging

import pytest

from t5x_te.backends.base import ATTENTION_BLOCK, MODULES
from t5x_te.backends.fused import log_unfused
from t5x_te.backends.selection import _log_once, select_backend
from t5x_te.backends.settings import BackendSettings
from t5x_te.backends.workload import Workload
from t5x_te.errors import UserError
from tests.support.absent_gpus import gpu_mesh, gpu_trainer
from tests.support.tiny import mesh_of

pytestmark = pytest.mark.gpu_toolchain

USUAL = Workload(8, 64, "bfloat16", (512, 128), packed=True, training=True)


def test_te_without_a_gpu_needs_emulate():
    with pytest.raises(UserError, match=r"no GPU.*emulate=True"):
        select_backend(BackendSettings(use_te=True), mesh_of(), USUAL)
    backend = select_backend(BackendSettings(use_te=True, emulate=True), mesh_of(), USUAL)
    assert (backend.name, backend.attention.name, backend.emulated) == ("te", "te_unfused", True)


@pytest.mark.parametrize("use_te", [False, True])
def test_an_a100_has_no_fp8(use_te):
    with pytest.raises(UserError, match=r"A100.*8\.0.*ENABLE_FP8=False"):
        select_backend(BackendSettings(use_te=use_te, enable_fp8=True, emulate=True), gpu_mesh("a100"), USUAL)


def test_fused_kernels_are_chosen_where_they_can_serve(caplog):
    backend = gpu_trainer(gpu_mesh("h100"), tuned=True, enable_fp8=True).objective.model.backend
    assert backend.fused == (*MODULES, ATTENTION_BLOCK)
    assert (
        gpu_trainer(gpu_mesh("h100"), tuned=True, enable_fp8=True, fused_kernels=False).objective.model.backend.fused
        == ()
    )
    with caplog.at_level(logging.INFO, "t5x_te"):
        assert (
            gpu_trainer(gpu_mesh("h100"), tuned=True, enable_fp8=True, scaling="current").objective.model.backend.fused
            == ()
        )
    assert "Running without our FP8 kernels: they need 'delayed' scaling" in caplog.text


@pytest.mark.parametrize(
    ("gpu", "attention", "kernel"),
    [("h100", "auto", "t5"), ("h100", "fused", "t5"), ("h100", "cudnn", "cudnn"), ("a100", "fused", "cudnn")],
)
def test_our_attention_is_chosen_on_hopper_unless_another_is_named(gpu, attention, kernel):
    assert select_backend(BackendSettings(attention=attention), gpu_mesh(gpu), USUAL).attention.name == kernel
    with pytest.raises(UserError, match=r"attention is 't5', but .*Hopper.*A100"):
        select_backend(BackendSettings(attention="t5"), gpu_mesh("a100"), USUAL)


def test_an_h100_has_no_mxfp8():
    with pytest.raises(UserError, match=r"Blackwell.*H100"):
        select_backend(BackendSettings(use_te=True, enable_fp8=True, scaling="mxfp8"), gpu_mesh("h100"), USUAL)


@pytest.mark.parametrize(
    ("gpu", "workload", "kernel", "reason"),
    [
        ("h100", USUAL, "cudnn", None),
        ("h100", Workload(32, 128, "bfloat16", (512, 128), packed=True), "cudnn", None),
        ("a100", Workload(32, 128, "bfloat16", (512, 128), packed=False), "cudnn", None),
        ("a100", Workload(32, 128, "bfloat16", (512, 128), packed=True), "unfused", "is 160"),
        ("h100", Workload(8, 64, "float32", (512, 128)), "unfused", "'bfloat16'"),
        ("h100", Workload(8, 64, "float32"), "unfused", "'bfloat16'"),
        ("h100", Workload(8, 64, "bfloat16", (512, 113)), "cudnn", "even lengths"),
    ],
)
def test_shapes_that_the_kernel_cannot_take_are_logged_or_refused(gpu, workload, kernel, reason, caplog):
    log_unfused.cache_clear()
    _log_once.cache_clear()
    with caplog.at_level(logging.INFO, "t5x_te"):
        assert select_backend(BackendSettings(fused_kernels=False), gpu_mesh(gpu), workload).attention.name == kernel
    assert reason in caplog.text if reason else "unfused" not in caplog.text
    if reason:
        with pytest.raises(UserError, match=reason):
            select_backend(BackendSettings(attention="cudnn"), gpu_mesh(gpu), workload)
