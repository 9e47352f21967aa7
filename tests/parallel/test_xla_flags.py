import os
import subprocess
import sys

import pytest

from t5x_te.parallel.xla_flags import GPU_FLAGS, apply_gpu_flags, compiler_options


@pytest.fixture
def environment(monkeypatch):
    clean = {name: value for name, value in os.environ.items() if not name.startswith(("XLA_", "NCCL_"))}
    monkeypatch.setattr(os, "environ", clean)
    return clean


def test_the_users_flags_win(environment):
    environment["XLA_FLAGS"] = theirs = "--xla_gpu_enable_triton_gemm=true --xla_dump_to='a  b'"
    assert compiler_options().keys() == GPU_FLAGS.keys() - {"xla_gpu_enable_triton_gemm"}
    apply_gpu_flags()
    apply_gpu_flags()
    assert environment["XLA_FLAGS"].endswith(theirs)
    assert [environment["XLA_FLAGS"].count(name) for name in GPU_FLAGS] == [1] * len(GPU_FLAGS)


def test_a_file_of_flags_is_left_alone(environment):
    environment["XLA_FLAGS"] = "/etc/xla.flags"
    apply_gpu_flags()
    assert environment["XLA_FLAGS"] == "/etc/xla.flags"


@pytest.mark.parametrize("name", ["XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION"])
def test_the_users_memory_fraction_wins(environment, name):
    environment[name] = "0.5"
    apply_gpu_flags()
    assert {key: value for key, value in environment.items() if "MEM_FRACTION" in key} == {name: "0.5"}


@pytest.mark.parametrize(("before", "value"), [("", "1"), ("import jax; jax.devices(); ", "0")])
def test_nccls_launch_order_is_counted_on_only_if_it_was_set_in_time(environment, before, value):
    code = f"{before}import os, t5x_te.parallel.xla_flags as f; f.apply_gpu_flags(); "
    code += "print(os.environ['NCCL_LAUNCH_ORDER_IMPLICIT'])"
    result = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)
    assert result.stdout.split() == [value], result.stderr


def test_this_xla_knows_every_flag(environment):
    apply_gpu_flags()
    result = subprocess.run([sys.executable, "-c", "import jax; jax.devices()"], env=environment, capture_output=True)
    assert result.returncode == 0, result.stderr
