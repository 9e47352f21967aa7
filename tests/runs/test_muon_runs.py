"""Whole runs under `optimizers/muon.gin`."""

import shutil

import numpy as np
import pytest

from t5x_te.errors import UserError
from t5x_te.training.muon import Muon
from tests.support.backends import assert_trees_close
from tests.support.configs import load
from tests.support.runs import assert_identical, pretraining_flags, rows_of, stored

MUON = "gin_configs/optimizers/muon.gin"
SHORT = {"TRAIN_STEPS": 4, "CHECKPOINT_PERIOD": 2, "WARMUP_STEPS": 0, "DROPOUT_RATE": 0.0}


def resumed(run, folder, name, *files, **macros):
    shutil.copytree(folder / "checkpoint_2", folder.with_name(name) / "checkpoint_2")
    return run(name, *files, **SHORT, **macros)


def moved_in_the_last_steps(folder):
    before, after = stored(folder / "checkpoint_2", "params/"), stored(folder, "params/")
    return {name.removeprefix("params/") for name in after if not np.array_equal(before[name], after[name])}


def with_momentum(folder):
    return {name.removeprefix("optimizer/momentum/") for name in stored(folder, "optimizer/momentum/")}


@pytest.mark.parametrize(
    ("macros", "rate"),
    [
        ({}, 2e-2),
        ({"INITIAL_CHECKPOINT_PATH": "model"}, 1e-3),
        ({"INITIAL_CHECKPOINT_PATH": "model", "LORA_RANK": 8}, 4e-3),
        ({"LEARNING_RATE": 0.3}, 0.3),
    ],
)
def test_the_file_sets_a_rate_for_each_kind_of_run_and_takes_the_macros(text, macros, rate):
    typed = {"WEIGHT_DECAY": 0.1, "CLIP_NORM": 2, "MOMENT_DTYPE": "bfloat16"}
    run = load("train", *pretraining_flags("unused", text, MUON, **typed, **macros))
    assert run.schedule.base_learning_rate == rate
    assert run.optimizer == Muon(weight_decay=0.1, clip_norm=2, moment_dtype="bfloat16")


@pytest.mark.slow
def test_it_learns_and_resumes_exactly_and_also_on_another_mesh(run):
    whole = run("whole", MUON, **SHORT)
    first, last = (row["loss_per_nonpadding_target_token"] for row in rows_of(whole / "metrics.jsonl"))
    assert last < first
    assert_identical(stored(resumed(run, whole, "same", MUON)), stored(whole))
    assert_trees_close(stored(resumed(run, whole, "other", MUON, TP_SIZE=2, FSDP_SIZE=2)), stored(whole), 0.02)
    with pytest.raises(UserError, match="the state of another optimizer"):
        resumed(run, whole, "adamw")


@pytest.mark.slow
def test_fp8_with_scanned_layers_and_frozen_weights_resumes_exactly(run):
    macros = {"backend": "xla_fp8", "SCAN_LAYERS": True, "FREEZE": ["encoder"], "MOMENT_DTYPE": "bfloat16"}
    whole = run("whole", MUON, **SHORT, **macros)
    assert_identical(stored(resumed(run, whole, "again", MUON, **macros)), stored(whole))
    moved = moved_in_the_last_steps(whole)
    assert not any(name.startswith("encoder/") for name in moved)
    assert with_momentum(whole) == {name for name in moved if "/layers_" in name and name.endswith("/kernel")} != set()


@pytest.mark.slow
def test_both_factors_of_a_new_adapter_move_and_it_resumes_exactly(run, trained):
    macros = {"INITIAL_CHECKPOINT_PATH": trained, "LORA_RANK": 4, "TP_SIZE": 2}
    whole = run("whole", MUON, **SHORT, **macros)
    assert_identical(stored(resumed(run, whole, "again", MUON, **macros)), stored(whole))
    assert with_momentum(whole) == moved_in_the_last_steps(whole)
    assert {name.rpartition("/")[2] for name in with_momentum(whole)} == {"lora_a", "lora_b"}
