"""The `kernels` suite, interpreted. Nothing here depends on how long anything takes."""

import functools
import json
import math

import jax
import pytest

from t5x_te.backends.checks.fp8 import kernel_cases
from t5x_te.backends.checks.verdicts import AttentionCheck, Fp8Check, Verdict
from t5x_te.backends.workload import Workload
from t5x_te.benchmarks.gpu_cases import Recipe
from t5x_te.benchmarks.kernels import report
from t5x_te.kernels.operands import reference_operand
from tests.benchmarks.bare import run_on_bare_python

LARGE = Recipe("large", 32).matmuls
ON_GPU = {"on_gpu": True, "environment": {}}


@pytest.mark.slow
def test_a_module_is_checked_and_timed_with_little_installed(tmp_path):
    flags = "--sizes=tiny", "--modules=dense", "--json=out.json"
    printed = run_on_bare_python("benchmark", "kernels", *flags, cwd=tmp_path)
    details = json.loads((tmp_path / "out.json").read_text())["details"]
    kernels = details["tiny, dense"]["kernels"]
    assert details["emulated"]
    assert "(emulated)" in printed
    assert printed.count("GB/s against") == len(kernels) > 0


def test_the_bytes_counted_are_those_of_a_kernels_arrays():
    for case in kernel_cases(Fp8Check("norm_mlp", LARGE)):
        sources, unit = jax.eval_shape(case.example)
        operand = jax.eval_shape(functools.partial(reference_operand, case.op, case.dtype), sources, unit)
        assert case.least_bytes == sum(x.size * x.dtype.itemsize for x in (*sources.arrays, *operand[:2]))


def test_a_wrong_or_unfinished_module_is_a_failure_and_a_slow_one_is_not():
    kernel = "cast of 16384 x 1024 to float8_e4m3fn"
    checks = dict.fromkeys(["wrong", "running", "slow"], Fp8Check("dense", LARGE))
    verdicts = {"wrong": Verdict("the amax is wrong"), "slow": Verdict(None, 2.0, 1.0, {kernel: [1e-4, 2e-4]})}
    found = report(checks, verdicts, ON_GPU)
    assert found.failures == ["running: it has not ended.", "wrong: the amax is wrong."]
    assert [figure.value for figure in found.figures] == [0.5, 2]
    assert found.figures[1].name == f"  {kernel}: 671 GB/s against XLA's 336"


def test_attention_is_set_beside_cudnns_and_a_missing_fallback_is_a_failure():
    checks = dict.fromkeys(["packed", "alone"], AttentionCheck(Workload(16, 64, "bfloat16", (512, 64), True, True)))
    found = report(checks, {"packed": Verdict(None, 0.002, 0.003), "alone": Verdict(None, 0.002, math.inf)}, ON_GPU)
    assert [(figure.name, figure.value) for figure in found.figures] == [
        ("packed: right; both passes of all three in 2 ms against cuDNN's 3", 1.5)
    ]
    assert found.failures == ["alone: it is right, but its fallback did not run."]
