"""Which runs get our kernels, and the checks that they must pass first."""

import dataclasses
import logging
import os
import re
import sys
import threading
from multiprocessing.connection import Connection
from pathlib import Path

import jax
import pytest

from t5x_te.backends.base import ATTENTION_BLOCK, MLP_GEMM, MODULES
from t5x_te.backends.checks import runner
from t5x_te.backends.checks.verdicts import AttentionCheck, Fp8Check, Verdict
from t5x_te.backends.checks.verify import with_passing_kernels
from t5x_te.backends.fused_fp8 import FusedFp8Backend
from t5x_te.backends.plain import PlainBackend
from t5x_te.backends.selection import select_backend
from t5x_te.backends.settings import BackendSettings
from t5x_te.backends.t5_attention import T5Attention
from t5x_te.backends.workload import Matmuls, Workload
from t5x_te.errors import UserError
from t5x_te.parallel.workers import Workers
from t5x_te.parallel.xla_flags import is_tuned_jax
from t5x_te.runs.build import describe_model
from tests.support.tiny import make_model, mesh_of

pytestmark = pytest.mark.skipif(not is_tuned_jax(), reason="the kernels are for JAX 0.11.2 to 0.12")

FP8 = BackendSettings(use_te=False, enable_fp8=True)
MATMULS = Matmuls(2, (32, 32), 64, 64, 64, ("gelu", "linear"), 0.1)
TRAINING = Workload(1, 64, "bfloat16", (32, 32), packed=True, training=True, matmuls=MATMULS)
FASTER = Verdict(None, 1.0, 1.5)
SLOWER = Verdict(None, 1.0, 0.9)


def test_a_cpu_interprets_them_only_in_training_and_when_asked_to():
    insisting = dataclasses.replace(FP8, fused_kernels=True)
    backend = select_backend(insisting, mesh_of(), TRAINING)
    assert (backend.name, backend.fused, backend.emulated) == ("xla_fp8", (*MODULES, ATTENTION_BLOCK), True)
    assert select_backend(FP8, mesh_of(), TRAINING).fused == ()
    assert select_backend(insisting, mesh_of(), Workload(1, 64, "bfloat16")).fused == ()


@pytest.mark.parametrize(
    ("settings", "dtype", "cause"),
    [
        ({"enable_fp8": False, "attention": "unfused"}, "bfloat16", "ENABLE_FP8 is off"),
        ({"use_te": True, "attention": "unfused"}, "bfloat16", "kernels of its own"),
        ({"scaling": "current"}, "bfloat16", "'delayed' scaling"),
        ({}, "float32", "DTYPE 'bfloat16'"),
    ],
)
def test_asked_for_by_name_they_work_or_stop(settings, dtype, cause):
    with pytest.raises(UserError, match=f"FUSED_KERNELS is on, but .*{cause}.*'auto'"):
        select_backend(
            dataclasses.replace(FP8, fused_kernels=True, **settings),
            mesh_of(),
            dataclasses.replace(TRAINING, dtype=dtype),
        )


def test_a_jax_that_is_too_old_does_without_and_the_summary_says_why(monkeypatch):
    model = make_model()
    assert "kernels: off" not in str(describe_model(model, mesh_of()))
    monkeypatch.setattr(jax, "__version_info__", (0, 10, 2))
    monkeypatch.setattr(sys, "version_info", (3, 11, 7))
    assert re.search("kernels: off.*Python 3.12", describe_model(model, mesh_of())[-1])
    with pytest.raises(UserError, match=r"need JAX 0\.11\.2"):
        select_backend(dataclasses.replace(FP8, fused_kernels=True), mesh_of(), TRAINING)


@pytest.fixture
def cache(tmp_path, monkeypatch, caplog):
    """The folder of verdicts, which is empty."""
    caplog.set_level(logging.INFO, "t5x_te")
    monkeypatch.setattr(runner, "verdicts_folder", lambda: tmp_path / "verdicts")
    return tmp_path / "verdicts"


def passing(backend, workload=TRAINING, devices=1):
    return with_passing_kernels([(backend, workload)], mesh_of(data=devices))[0]


@pytest.fixture
def plant(tmp_path, monkeypatch):
    """`plant(code)` has a check's process run `code` in place of each launch, with its result as `launch()`."""

    def plant(code):
        (tmp_path / "sitecustomize.py").write_text(f"""
import os, pathlib, time
from t5x_te.kernels import quantize
original = quantize._launch
def faulty(*arguments):
    launch = lambda: original(*arguments)
    {code}
quantize._launch = faulty
""")
        monkeypatch.setenv("PYTHONPATH", os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")])))

    return plant


@pytest.mark.slow
@pytest.mark.parametrize(
    ("code", "error", "is_kept"),
    [
        ("values, turned, top = launch(); return values, turned.T, top", "the transposed copy differs", True),
        ("os.abort()", "its process ended with code -6", False),
        ("raise RuntimeError('RESOURCE_EXHAUSTED')", "RuntimeError: RESOURCE_EXHAUSTED", False),
    ],
)
def test_a_wrong_kernel_fails_for_good_and_a_crash_until_the_next_start(plant, cache, caplog, code, error, is_kept):
    plant(f"print('first words', flush=True); {code}")
    assert passing(FusedFp8Backend(FP8, fused=("dense",))).fused == ()
    assert error in caplog.text
    assert bool(list(cache.rglob("*.json"))) == is_kept
    if not is_kept:
        assert "first words" in Path(re.search(r"its log is (\S+\.log)", caplog.text)[1]).read_text()


@pytest.mark.slow
def test_a_kernel_that_hangs_is_given_up(plant, tmp_path, monkeypatch):
    """The time runs out once the kernel has begun to hang, however long its process took to get there."""
    hanging = tmp_path / "hanging"
    plant(f"pathlib.Path({str(hanging)!r}).write_text(str(os.getpid())); time.sleep(3600)")

    poll = Connection.poll

    def time_out_on_the_hang(connection, timeout):
        while not poll(connection, 0.05):
            if hanging.exists() and hanging.read_text():
                return False
        return True

    monkeypatch.setattr(Connection, "poll", time_out_on_the_hang)
    verdict = runner.run_in_worker(Workers(), Fp8Check("dense", MATMULS), {}, 300, tmp_path / "log")
    assert verdict.error.startswith("it took over 300 s")
    assert verdict.timed_out
    assert not verdict.is_final
    with pytest.raises(ProcessLookupError):
        os.kill(int(hanging.read_text()), 0)


@pytest.mark.slow
def test_kernels_that_are_right_but_slower_are_not_used(cache, caplog, monkeypatch):
    """The real checks, of the interpreter, which takes a hundred times as long as XLA."""
    monkeypatch.setattr(runner, "TIME_LIMIT", 900)
    workload = dataclasses.replace(TRAINING, lengths=(16, 8))
    backend = passing(FusedFp8Backend(FP8, T5Attention(), fused=("norm_mlp",)), workload)
    assert (backend.fused, backend.attention.name) == ((), "unfused")
    assert len(re.findall("(FP8 norm_mlp|attention in training) is right, .*: not used", caplog.text)) == 2


@pytest.fixture
def answer(cache, monkeypatch):
    """`answer(function)` gives each check the function's verdict, and returns the checks made with their variables."""

    def answer(verdict_of):
        made = []

        def run(workers, check, environment, limit, log):
            made.append((check, environment))
            return verdict_of(check)

        monkeypatch.setattr(runner, "run_in_worker", run)
        return made

    return answer


def test_each_module_earns_its_own_place_and_is_checked_once_for_a_shape(answer, caplog):
    verdicts = {"norm_mlp": FASTER, "norm_dense": SLOWER, "dense": Verdict("it is wrong"), MLP_GEMM: SLOWER}
    made = answer(lambda check: verdicts[check.name])
    larger = dataclasses.replace(TRAINING, matmuls=dataclasses.replace(MATMULS, sequences=4))
    for workload, checks in ((TRAINING, 4), (TRAINING, 4), (larger, 8)):
        assert passing(FusedFp8Backend(FP8), workload).fused == ("norm_mlp",)
        assert len(made) == checks
    assert re.search("FP8 dense failed its check on GPU 0.*it is wrong. This run uses XLA's path", caplog.text)
    required = FusedFp8Backend(dataclasses.replace(FP8, fused_kernels=True))
    assert passing(dataclasses.replace(required, fused=MODULES[:2])).fused == MODULES[:2]
    with pytest.raises(UserError, match=r"FUSED_KERNELS is on.*it is wrong.*delete"):
        passing(required)


def test_our_gemm_runs_only_among_the_mlps_other_kernels(answer):
    answer(lambda check: Verdict("it is wrong") if check.name == "norm_mlp" else FASTER)
    assert passing(FusedFp8Backend(FP8)).fused == ("norm_dense", "dense")


def test_three_activations_do_without_our_gemm():
    three = dataclasses.replace(TRAINING, matmuls=dataclasses.replace(MATMULS, activations=("gelu", "relu", "linear")))
    fused = select_backend(dataclasses.replace(FP8, fused_kernels=True), mesh_of(), three).fused
    assert "norm_mlp" in fused
    assert MLP_GEMM not in fused


@pytest.mark.parametrize(
    ("verdict", "chosen", "named"), [(FASTER, "t5", "t5"), (SLOWER, "unfused", "t5"), (Verdict("no"), "unfused", None)]
)
def test_attention_that_is_named_need_only_be_right(answer, verdict, chosen, named):
    answer(lambda check: verdict)
    assert passing(PlainBackend(BackendSettings(), T5Attention())).attention.name == chosen
    by_name = PlainBackend(BackendSettings(attention="t5"), T5Attention())
    if named:
        assert passing(by_name).attention.name == named
    else:
        with pytest.raises(UserError, match=r"attention is 't5'.*failed its check"):
            passing(by_name)


@pytest.mark.parametrize("training_wins", [False, True])
def test_each_use_has_its_own_verdict(answer, training_wins):
    answer(lambda check: FASTER if check.workload.training == training_wins else SLOWER)
    backend = PlainBackend(BackendSettings(), T5Attention())
    training, prediction = with_passing_kernels(
        [(backend, TRAINING), (backend, TRAINING.without_gradients())], mesh_of()
    )
    assert (training.attention.name == "t5", prediction.attention.name == "t5") == (training_wins, not training_wins)


def test_fp8_kernels_are_checked_at_the_lengths_that_the_final_attention_leaves(answer):
    made = answer(lambda check: SLOWER if isinstance(check, AttentionCheck) else FASTER)
    uneven = dataclasses.replace(TRAINING, matmuls=dataclasses.replace(MATMULS, lengths=(30, 32)))
    passing(FusedFp8Backend(FP8, T5Attention(), fused=("dense",)), uneven)
    assert [check.matmuls.lengths for check, _ in made if isinstance(check, Fp8Check)] == [(32, 32), (30, 32)]


@pytest.mark.parametrize(("timed_out", "checks", "used"), [(False, 2, True), (True, 1, False)])
def test_a_crash_gets_a_second_try_and_a_hang_does_not(answer, timed_out, checks, used):
    verdicts = iter([Verdict("it ended", is_final=False, timed_out=timed_out), FASTER])
    made = answer(lambda check: next(verdicts))
    assert bool(passing(FusedFp8Backend(FP8, fused=("dense",))).fused) == used
    assert len(made) == checks


@pytest.mark.parametrize(("verdict", "writes"), [(FASTER, ["0", "inf", "inf", "inf"]), (Verdict("wrong"), ["0"])])
def test_the_first_gpu_compiles_for_the_others_and_spares_them_what_it_failed(answer, verdict, writes):
    made = answer(lambda check: verdict)
    runner.verdicts_of_all_gpus([Fp8Check("dense", MATMULS)], jax.devices(), again=True)
    assert [environment["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] for _, environment in made] == writes


def test_the_checks_run_side_by_side(answer, monkeypatch):
    monkeypatch.setattr(runner, "workers_that_fit", lambda bytes_each: 8)
    all_have_begun = threading.Barrier(len(MODULES), timeout=60)
    answer(lambda check: FASTER if all_have_begun.wait() >= 0 else None)
    assert passing(FusedFp8Backend(FP8)).fused == MODULES


@pytest.mark.parametrize(
    ("others", "used"), [([FASTER, SLOWER], True), ([SLOWER, SLOWER], False), ([FASTER, Verdict("wrong")], False)]
)
def test_all_processes_have_a_say(answer, monkeypatch, others, used):
    answer(lambda check: FASTER)
    theirs = [[(0, f"GPU {index + 1}", dataclasses.asdict(verdict))] for index, verdict in enumerate(others)]
    monkeypatch.setattr(runner.processes, "broadcast_json", lambda own: own)
    monkeypatch.setattr(runner.processes, "gather_json", lambda own: [own, *theirs])
    assert bool(passing(FusedFp8Backend(FP8, fused=("dense",))).fused) == used
