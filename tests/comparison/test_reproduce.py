import json
import os
import shlex
import subprocess
import sys

import pytest

from t5x_te.comparison.report import report_text
from t5x_te.comparison.run_folder import LOSS, curve, load_runs
from t5x_te.reporting.run_record import config_values
from tests.conftest import REPOSITORY
from tests.support.configs import load

SHORT = {"TRAIN_STEPS": 12, "STATS_PERIOD": 2, "WARMUP_STEPS": 2, "EVAL_STEPS": 1, "BATCH_SIZE": 4, "INPUT_LENGTH": 128}


def reproduce(folder, *arguments, **variables):
    variables |= {"RUNS": str(folder / "runs"), "RECORDS": str(folder / "records"), "PYTHON": sys.executable}
    command = [REPOSITORY / "baselines" / "reproduce.sh", *arguments]
    return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, check=False)


def settings_on_a_cpu(config_text):
    """Every record's training batch is set, and prediction's automatic batch is 32 on a CPU."""
    values = config_values(config_text)
    return values | {name: 32 for name in ("BATCH_SIZE", "EVAL_BATCH_SIZE") if values.get(name) == "auto"}


def test_a_wrong_name_stops_the_script_before_any_run(tmp_path):
    done = reproduce(tmp_path, "pretrain_plain", "mnli")
    assert (done.returncode, list(tmp_path.iterdir())) == (2, [])
    assert "there is no baseline 'mnli'" in done.stderr


@pytest.mark.slow
def test_every_command_is_accepted_and_has_the_settings_of_its_record(tmp_path, monkeypatch):
    """A default that changes must be pinned in the script. Paths, and what is now said another way, are spared."""
    spared = {"DATA_PATH", "MODEL_DIR", "EVAL_OUTPUT_DIR", "CHECKPOINT_PATH", "INITIAL_CHECKPOINT_PATH"}
    spared |= {"CHECKPOINT_MODE", "KEEP_CHECKPOINTS", "EVAL_SPLIT", "EVALUATOR_NUM_EXAMPLES", "REMAT_POLICY"}
    names = []
    for line in reproduce(tmp_path, "all", "--dry_run").stdout.splitlines():
        words = shlex.split(line)
        if words[0] != "env":
            continue
        monkeypatch.setenv(*words[1].split("="))
        run = load(words[4].removeprefix("t5x_te."), *words[5:])
        names.append(words[-1].rpartition("/")[2])
        recorded = settings_on_a_cpu((REPOSITORY / "baselines/runs" / names[-1] / "config.gin").read_text())
        today = settings_on_a_cpu(run.config_text)
        macros = [name for name in recorded.keys() - spared if name.isupper() and today.get(name) is not None]
        assert {name: today[name] for name in macros} == {name: recorded[name] for name in macros}, names[-1]
        # A record without these macros was made as if they had these values.
        for name, unrecorded in (("USE_GENERATION_CONFIG", False), ("RESTORE_TRAINING_STATE", True)):
            assert today.get(name, unrecorded) == recorded.get(name, unrecorded), names[-1]
        if scored := load_runs(REPOSITORY / "baselines/runs" / names[-1])[0].task_metrics:
            split = (run.metrics_data if "t5x_te.train" in words else run.data).split
            count = next(iter(scored.values()))[-1]["examples"]
            assert split.endswith(f"[:{count}]") or count in (today["EVALUATOR_NUM_EXAMPLES"], 9815, 9832, 10570)
    assert sorted(names) == sorted(path.name for path in (REPOSITORY / "baselines/runs").iterdir())
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_a_real_run_is_recorded_and_compared(tmp_path, shared):
    flags = [f"--gin.{name}={value}" for name, value in SHORT.items()]
    done = reproduce(tmp_path, "pretrain_plain", "pretrain_plain", *flags, T5X_TE_TEST_DATA=str(shared))
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("is already at step 12") == 1

    (run,) = load_runs(tmp_path / "records")
    held_out = curve(run.held_out["span_corruption"], LOSS)
    assert list(curve(run.train, LOSS)) == [2, 4, 6, 8, 10, 12]
    assert held_out[12] < held_out[0]
    assert "other hardware (CPU)" in report_text([run])
    text = json.dumps(run.record) + (run.path / "config.gin").read_text()
    assert str(tmp_path) not in text
    assert str(shared) not in text
