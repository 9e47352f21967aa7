"""The `gpu` suite, at a tiny size. Nothing here depends on how long anything takes."""

import json
import subprocess

import jax
import pytest

from t5x_te.benchmarks.gpu import memory_share, prediction_report, size_figures
from t5x_te.benchmarks.gpu_cases import CASES, Recipe, by_importance, uses_fp8
from t5x_te.benchmarks.gpu_steps import Job, random_rows
from t5x_te.benchmarks.steps import shipped_run
from t5x_te.parallel.mesh import make_mesh
from t5x_te.runs.train.setup import abstract_batch, make_trainer
from tests.benchmarks.bare import BARE, python_with, run_on_bare_python
from tests.support.configs import run_module


def test_the_bare_python_has_nothing_else():
    names = ["jax", "flax", "ijson", "xopen", "xxhash", "gin", "grain", "tokenizers", "filelock", "tqdm", "pytest"]
    code = f"import importlib.util; print(*filter(importlib.util.find_spec, {names}))"
    assert subprocess.check_output([python_with(*BARE), "-c", code], text=True).split() == ["jax", "flax"]


@pytest.mark.slow
def test_the_whole_path_runs_on_two_cpu_devices_with_little_installed(tmp_path):
    flags = "--sizes=tiny", "--num_gpus=2", "--repeats=2", "--json=out.json", "--cases", "packed", "transformers"
    printed = run_on_bare_python("benchmark", "gpu", *flags, cwd=tmp_path, JAX_NUM_CPU_DEVICES="2")

    assert "says nothing of any GPU's speed" in printed
    assert "no rates to estimate 'cpu'" in printed
    peer, packed = json.loads((tmp_path / "out.json").read_text())["details"]["tiny"]["cases"]
    assert peer == {"case": "transformers", "skipped": "this Python lacks torch and transformers"}
    assert (len(packed["seconds"]), packed["optimizer_shards"], packed["backend"]["name"]) == (2, 2, "xla_fp8")
    assert packed["losses"][1] < packed["losses"][0]
    assert packed["warnings"] == []  # The compiled step passed from one process to the next.


@pytest.mark.slow
def test_prediction_is_timed_with_little_installed(tmp_path):
    flags = "--sizes=tiny", "--inputs=2", "--repeats=1", "--json=out.json", "--cases", "predict_fp8"
    printed = run_on_bare_python("benchmark", "gpu", *flags, "predict_transformers", cwd=tmp_path)
    assert "tiny, 4 beams, FP8, measured" in printed
    assert "prediction in transformers was skipped: this Python lacks torch" in printed


def test_prediction_figures_from_given_timings():
    ours = {"inputs": 32, "seconds_by_beams": {"1": [0.25], "4": [0.5]}, "how": ""}
    theirs = ours | {"seconds_by_beams": {"1": [2.0], "4": [3.0]}}
    report = prediction_report(Recipe("large", 32), {"predict_bf16": ours, "predict_transformers": theirs})
    found = {figure.name: figure.value for figure in report.figures}
    assert found["large, greedy decoding, bf16, measured"] == 32 * 128 * 4
    assert found["large, 4 beams, bf16 over transformers"] == pytest.approx(6)


@pytest.mark.slow
@pytest.mark.parametrize(("arguments", "message"), [((), "sees no GPU"), (("--minutes", "0"), "time ran out")])
def test_nothing_to_time_is_one_message(tmp_path, arguments, message):
    printed = run_module("benchmark", "gpu", *arguments, cwd=tmp_path, code=2)
    assert (message in printed, "Traceback" in printed) == (True, False)


@pytest.mark.parametrize("size", ["small", "large", "xl"])
def test_the_step_is_the_one_that_train_makes_of_the_shipped_recipe(size):
    macros = {"VOCABULARY": "bytes", "BATCH_SIZE": 8, "NUM_MICROBATCHES": 1, "DTYPE": "bfloat16", "ENABLE_FP8": False}
    run = shipped_run(f"baselines/{size}_pile.gin", "tasks/synthetic.gin", **macros)
    shipped, shipped_workload = make_trainer(run, run.model.architecture, make_mesh(run.model.mesh))
    job = Job(size, rows=2, gpus=4, case="bf16", fp8=False)
    timed, workload = job.unchecked_trainer()
    assert timed.objective.model.architecture == shipped.objective.model.architecture
    assert timed.objective.model.options == shipped.objective.model.options
    assert job.settings.options.layer_choices(True) == run.model.options.layer_choices(True)
    assert timed.objective.loss.z_loss == shipped.objective.loss.z_loss
    assert (timed.optimizer, timed.mesh, workload) == (shipped.optimizer, shipped.mesh, shipped_workload)
    assert job.batch_shapes(timed) == abstract_batch(shipped, run.train_data)


@pytest.mark.parametrize(("device", "rows"), [("NVIDIA A100-SXM4-80GB", 8), ("NVIDIA H200", 14)])
def test_rows_are_as_published_for_the_gpu(device, rows):
    assert Recipe.published("xl", device).rows == rows


def test_every_sizes_defaults_come_before_any_comparison():
    order = by_importance(["large", "xl"], ["scanned", "bf16", "fp8"])
    defaults = [(size, case) for size in ("large", "xl") for case in ("fp8", "bf16")]
    assert order == [*defaults, ("large", "scanned"), ("xl", "scanned")]


def test_without_fp8_the_comparisons_run_in_bfloat16():
    assert [case for case in CASES if uses_fp8(case, has_fp8=False)] == ["fp8", "no_fused_kernels", "te_fp8"]


def test_packed_rows_hold_several_examples():
    rows = random_rows(dict.fromkeys(["a_segment_ids", "a_positions"], jax.ShapeDtypeStruct((1, 8), "int32")), 10)
    assert rows["a_segment_ids"].tolist() == [[1, 1, 2, 2, 3, 3, 4, 4]]
    assert rows["a_positions"].tolist() == [[0, 1] * 4]


@pytest.mark.parametrize(("needed", "fraction"), [(30e9, 0.45), (69e9, 0.9)])
def test_a_timing_takes_only_the_memory_that_it_needs(monkeypatch, needed, fraction):
    monkeypatch.delenv("XLA_CLIENT_MEM_FRACTION", raising=False)
    monkeypatch.setenv("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.9")
    assert float(memory_share(needed, 70e9)["XLA_PYTHON_CLIENT_MEM_FRACTION"]) == fraction


def timed(seconds, rows=32, scan_layers=False, attention="cudnn", fused=(), **more):
    backend = {"attention": attention, "fused_kernels": fused}
    return {"rows": rows, "seconds": [seconds], "scan_layers": scan_layers, "backend": backend, **more}


def figures(device, has_fp8=True, **cases):
    found = size_figures("large", {"device": device, "on_gpu": True, "has_fp8": has_fp8}, 1e12, cases)
    return {figure.name.removeprefix("large, ").strip(): figure.value for figure in reversed(found)}


def test_figures_from_given_timings():
    assert figures(
        "NVIDIA H100 80GB HBM3",
        fp8=timed(0.1, fused=["dense"], estimate={"estimated_step_seconds": {"likely": 0.125, "best": 0.08}}),
        bf16=timed(0.2),
        transformers={"rows": 16, "seconds": [0.2]},
        no_fused_kernels=timed(0.125),
        scanned=timed(0.16, scan_layers=True),
    ) == pytest.approx(
        {
            "FP8, measured": 320,
            "estimated at the likely rates": 256,
            "estimated at the best rates": 400,
            "model FLOPs, of the bf16 peak": 100 * 320 / 989.4,
            "bf16, measured": 160,
            "transformers, measured": 80,
            "FP8, no fused kernels, measured": 256,
            "FP8, scanned, measured": 200,
            "FP8 over bf16": 2,
            "bf16 over transformers": 2,
            "FP8 over transformers": 4,
            "fused kernels over none": 1.25,
            "unrolled over scanned": 1.6,
            "FP8 over the published 174.1": 320 / 174.1,
        }
    )


def test_no_ratio_sets_a_case_against_itself():
    stepped_down = timed(0.2, scan_layers=True, attention="unfused")
    found = figures("NVIDIA L4", False, bf16=stepped_down, scanned=stepped_down, unfused_attention=stepped_down)
    assert all(name.endswith("measured") for name in found)
