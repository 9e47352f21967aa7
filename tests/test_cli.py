import re

import pytest

from t5x_te.cli import COMMANDS, main
from t5x_te.runs.predict.decoding import batch_size_of
from tests.support.configs import load, run_module, tiny_pretraining


@pytest.mark.parametrize("command", COMMANDS)
def test_help_imports_nothing_heavy(command, tmp_path):
    output = run_module("", command, "--help", cwd=tmp_path, PYTHONPROFILEIMPORTTIME="1")
    imported = set(re.findall(r"^import time:.*\| +(\w+)", output, re.MULTILINE))
    assert "usage:" in output
    assert "argparse" in imported
    assert not imported & {"jax", "tensorflow", "torch", "orbax", "grain"}


def test_help_shows_the_defaults_that_a_run_gets(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["infer", "--help"])
    batch_size = batch_size_of(load("infer", "./model", "questions.csv").data)
    assert re.search(rf"--batch-size N .*\(default: {batch_size}\)", capsys.readouterr().out)


def test_a_misspelt_command(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["trian"])
    assert "Did you mean 'train'?" in capsys.readouterr().err


def test_t5x_mains_run_mode_names_the_command(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--help", "--run_mode=infer"])
    assert "--shard_id" in capsys.readouterr().out


def test_a_users_error_is_one_message_with_a_traceback_only_on_request(tmp_path):
    flags = (*tiny_pretraining(), "--gin.DTYPE=float16")
    message = "Error: DTYPE is 'float16', which T5's activations overflow. Use 'bfloat16' or 'float32'.\n"
    assert run_module("train", *flags, cwd=tmp_path, code=2) == message
    assert "Traceback" in run_module("train", *flags, cwd=tmp_path, code=2, T5X_TE_TRACEBACK="1")
    assert not list(tmp_path.iterdir())
