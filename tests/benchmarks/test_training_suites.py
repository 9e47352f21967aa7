"""Each suite's code path, at a tiny size. Nothing here depends on how long anything takes."""

import dataclasses
import itertools
import json

import pytest

from t5x_te.benchmarks.lora_peer import by_length, unpacked
from t5x_te.benchmarks.steps import synthetic_run
from t5x_te.checkpoints.conversion import convert
from t5x_te.model.parameters import count_parameters, flatten
from t5x_te.runs.resolving import resolve
from tests.support.backends import tiny_params
from tests.support.checkpoints import save_weights
from tests.support.configs import run_module
from tests.support.tiny import TINY, features_of, random_examples


def suite(tmp_path, *arguments):
    printed = run_module("benchmark", *arguments, "--size=tiny", "--repeats=2", "--json=out.json", cwd=tmp_path)
    results = json.loads((tmp_path / "out.json").read_text())
    assert results["hardware"]["cpu"] in printed
    assert all(figure["name"] in printed for figure in results["figures"])
    timings = {timing["name"]: timing for timing in results["timings"]}
    return timings, {figure["name"]: figure["value"] for figure in results["figures"]}


@pytest.mark.slow
def test_train(tmp_path):
    pytest.importorskip("transformers")
    timings, figures = suite(tmp_path, "train", "--rows=1")
    assert figures["speed against transformers"] == timings["transformers"]["median"] / timings["t5x_te"]["median"]
    assert len(timings["t5x_te"]["seconds"]) == 2


@pytest.mark.slow
def test_packing_fills_its_rows(tmp_path, mnli_data):
    timings, figures = suite(tmp_path, "packing", f"--data={mnli_data}", "--no_fp8")
    assert figures["padded"] * timings["padded"]["median"] == pytest.approx(8)
    assert figures["packed"] * timings["packed"]["median"] > 8


@pytest.mark.slow
def test_lora(tmp_path, mnli_data):
    pytest.importorskip("peft")
    architecture = dataclasses.replace(TINY, vocab_size=384, num_encoder_layers=1, num_decoder_layers=1)
    convert(save_weights(tmp_path / "native", architecture, flatten(tiny_params(architecture))), tmp_path / "hf", "hf")
    flags = f"--data={mnli_data}", f"--model={tmp_path / 'hf'}", "--steps=1", "--repeats=2", "--json=out.json"
    run_module("benchmark", "lora", *flags, cwd=tmp_path)
    results = json.loads((tmp_path / "out.json").read_text())
    figures = {figure["name"]: figure["value"] for figure in results["figures"]}
    for timing in results["timings"]:
        assert figures[timing["name"]] * sum(timing["seconds"]) == pytest.approx(results["details"]["examples"])
        assert len(results["details"]["cpu_seconds"][timing["name"]]) == 2


@pytest.mark.slow
def test_losses(tmp_path, mnli_data):
    pytest.importorskip("transformers")
    architecture = dataclasses.replace(TINY, vocab_size=384, num_encoder_layers=1, num_decoder_layers=1)
    convert(save_weights(tmp_path / "native", architecture, flatten(tiny_params(architecture))), tmp_path / "hf", "hf")
    flags = f"--data={mnli_data}", f"--model={tmp_path / 'hf'}", "--student_layers=1", "--repeats=1", "--json=out.json"
    run_module("benchmark", "losses", *flags, cwd=tmp_path)
    results = json.loads((tmp_path / "out.json").read_text())
    figures = {figure["name"]: figure["value"] for figure in results["figures"]}
    seconds = {timing["name"]: timing["median"] for timing in results["timings"]}
    for loss in ("dpo", "distillation"):
        ratio = seconds[f"{loss}: transformers"] / seconds[f"{loss}: t5x_te"]
        assert figures[f"{loss}: speed against transformers"] == pytest.approx(ratio)


def test_the_timed_model_has_its_public_size():
    architecture, _, _ = resolve(synthetic_run("small", rows=1).model, None)
    assert count_parameters(architecture) == pytest.approx(77.0e6, rel=2e-3)


def test_packed_rows_come_apart_into_their_examples():
    examples = random_examples(5)
    pairs = unpacked(features_of([examples[:2], examples[2:3], examples[3:]]))
    assert pairs == [(inputs.tolist(), targets.tolist()) for inputs, targets in examples]
    assert sorted(itertools.chain(*by_length(pairs, 2))) == sorted(pairs)


@pytest.mark.slow
def test_optimizer(tmp_path):
    timings, figures = suite(tmp_path, "optimizer", "--step_size=tiny")
    assert figures["speed against stock optax"] == timings["stock optax"]["median"] / timings["t5x_te"]["median"]


def test_a_file_that_cannot_be_written_is_refused_before_any_timing(tmp_path):
    assert "Cannot write" in run_module("benchmark", "train", "--json=missing/out.json", cwd=tmp_path, code=2)


@pytest.mark.slow
def test_finetune(tmp_path):
    pytest.importorskip("peft")
    architecture = dataclasses.replace(TINY, vocab_size=384, num_encoder_layers=1, num_decoder_layers=1)
    convert(save_weights(tmp_path / "native", architecture, flatten(tiny_params(architecture))), tmp_path / "hf", "hf")
    flags = f"--model={tmp_path / 'hf'}", "--examples=32", "--held_out=4", "--epochs=2", "--lora_rank=2"
    run_module("benchmark", "finetune", *flags, "--json=out.json", cwd=tmp_path)
    results = json.loads((tmp_path / "out.json").read_text())
    figures = {figure["name"]: figure["value"] for figure in results["figures"]}
    ours, peer = results["timings"]
    assert peer["note"] == "8 steps"
    assert figures["speed against transformers"] == peer["median"] / ours["median"]
