"""scripts/gpu_node.py on the stand-in GPU, with only the packages that a node has. No figure here means anything."""

import json
import runpy
from pathlib import Path

import pytest

from tests import stand_in_gpu
from tests.benchmarks.bare import BARE, python_with
from tests.conftest import REPOSITORY
from tests.stand_in_gpu import StandIn
from tests.support.configs import run_module

pytestmark = pytest.mark.gpu_toolchain

SCRIPT = REPOSITORY / "scripts" / "gpu_node.py"
ONLY_JAX = ("jax[cuda13]", *BARE)
# Those of our dependencies that come with an image of JAX, PyTorch and transformers.
USUAL_IMAGE = (
    *ONLY_JAX,
    *("fsspec", "huggingface-hub", "pyarrow", "regex", "sacrebleu", "safetensors", "sentencepiece"),
    *("tensorboard", "tokenizers", "tqdm", "xxhash"),
)
ATTENTION = {f"t5_attention_{way}{mask}" for way in ("forward", "backward") for mask in ("", "_causal")}
FP8_ATTENTION = {name.replace("ward", "ward_fp8") for name in ATTENTION}
FP8 = {"fp8_cast", "fp8_norm", "mlp_gemm_gelu_linear", "mlp_gemm_gelu_linear_gradient"}

# The checks would take most of the time, and test_commands_on_gpu.py runs them.
PATCHES = f"""
import runpy
from sitecustomize import after_import

runpy.run_path({str(Path(stand_in_gpu.__file__).with_name("patches.py"))!r})

@after_import("t5x_te.backends.checks.runner")
def pass_every_check(module):
    module.run_in_worker = lambda *arguments, **options: module.Verdict(seconds=1.0, fallback_seconds=2.0)
"""


def run_part(gpu, packages, part, *options):
    patches = gpu.folder / "patches.py"
    patches.write_text(PATCHES)
    arguments = ("run", part, "--output", gpu.folder / "out", "--wheels", gpu.folder / "no_wheels", "--", *options)
    done = gpu.run(SCRIPT, *arguments, env={"STAND_IN_PATCHES": patches}, check=False, python=python_with(*packages))
    assert gpu.invalid() == []
    return done


def our_kernels(gpu):
    suffix = "_mosaic_gpu_kernel"
    return {launch["kernel"].removesuffix(suffix) for launch in gpu.launches() if launch["kernel"].endswith(suffix)}


def test_the_steps_are_timed_with_only_jax_and_not_timed_twice(tmp_path):
    gpu = StandIn(tmp_path)
    done = run_part(gpu, ONLY_JAX, "steps", "--sizes=tiny", "--repeats=2", "--cases", "bf16", "transformers")
    assert done.returncode == 0, done.stdout + done.stderr
    assert our_kernels(gpu) == ATTENTION
    ours, peer = json.loads((tmp_path / "out/steps.json").read_text())["details"]["tiny"]["cases"]
    assert len(ours["seconds"]) == 2
    assert "estimate" in ours
    assert ours["warnings"] == []  # The compiled step passed from one process to the next, with its kernels.
    assert peer["skipped"] == "this Python lacks torch and transformers"

    printed = run_module("compare", "out", cwd=tmp_path)
    for words in ("steps: finished", "kernels: not run", "tiny, bf16", "Measured on NVIDIA H100"):
        assert words in printed

    events = gpu.events()
    assert "steps: finished before" in run_part(gpu, ONLY_JAX, "steps").stdout
    assert gpu.events() == events


def test_training_reaches_all_our_kernels_with_the_gathered_packages(tmp_path):
    gpu = StandIn(tmp_path)
    gathered = runpy.run_path(str(SCRIPT))["PACKAGES"]
    done = run_part(gpu, (*USUAL_IMAGE, *gathered), "training", "--precisions=fp8", "--steps=300")
    # It is killed and resumes in full, but kernels that compute nothing cannot learn.
    results = json.loads((tmp_path / "out/training.json").read_text())
    assert results["failures"] == [
        "fp8: its loss was back at 1 after the resume, from 1 at the start.",
        "fp8: its loss went only from 1 to 1.",
    ]
    assert our_kernels(gpu) == FP8_ATTENTION | FP8 | {"norm_gradient"}
    assert gpu.fp8_gemms()
    assert done.returncode == 1
    assert "training: failed; see training.log" in run_module("compare", "out", cwd=tmp_path)
