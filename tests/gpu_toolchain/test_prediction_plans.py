"""What `plan` counts for one token of T5-1.1-large with two decoder layers, against closed forms."""

import json

import pytest

from tests.support.configs import run_module

pytestmark = pytest.mark.gpu_toolchain

LARGE = [
    *(f"--gin_file=gin_configs/{name}.gin" for name in ("models/t5_1_1/large", "runs/infer", "tasks/text_to_text")),
    *("--gin.T5Config.num_encoder_layers=1", "--gin.T5Config.num_decoder_layers=2"),
    *("--input-length=512", "--max-decode-length=128"),
]
LAYER_WEIGHTS = 2 * (6 * 1024 * 1024 + 3 * 1024 * 2816)
OUTPUT_BYTES = 2 * 1024 * 32128
BYTES_OF_A_POSITION = 2 * 2 * 1024 * 2  # layers x keys and values x width x bfloat16


def planned(tmp_path, *flags, **environment):
    printed = run_module("plan", *LARGE, *flags, "--json=plan.json", cwd=tmp_path, **environment)
    assert "launches a token" in printed
    return json.loads((tmp_path / "plan.json").read_text())


def test_beam_search_reads_its_cache_once(tmp_path):
    found = planned(tmp_path, "--batch-size=32", "--num-beams=4")
    cached = 32 * (512 + 4 * 128) * BYTES_OF_A_POSITION
    least = 2 * LAYER_WEIGHTS + OUTPUT_BYTES + cached
    assert least < found["hbm_bytes_per_token"] < 1.55 * least  # One copy of the beams' cache would make it 2.1.
    assert found["kernel_launches_per_token"] < 75
    assert found["weight_bytes"] + cached < found["memory_bytes"] < found["usable_bytes"]


@pytest.mark.parametrize(("te", "scaling"), [("0", "current"), ("1", "delayed")])
def test_fp8_reads_one_byte_of_each_weight(tmp_path, te, scaling):
    flags = "--batch-size=32", "--enable-fp8", f"--gin.TransformerEngineConfig.scaling={scaling}"
    found = planned(tmp_path, *flags, ENABLE_TE=te)
    least = LAYER_WEIGHTS + OUTPUT_BYTES + 32 * (512 + 128) * BYTES_OF_A_POSITION
    assert least < found["hbm_bytes_per_token"] < least + LAYER_WEIGHTS
    assert found["kernels"]["FP8 GEMMs"]["launches"] == 12


@pytest.mark.parametrize("gpu", ["h100", "a100"])
def test_an_automatic_batch_needs_less_memory_than_it_was_given(tmp_path, gpu):
    found = planned(tmp_path, "--input-length=1024", "--num-beams=4", "--gpu", gpu, "--num_gpus=2", "--tp-size=2")
    assert found["batch_size"] >= 128
    assert found["memory_bytes"] < 0.6 * found["usable_bytes"]
