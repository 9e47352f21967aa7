"""Loads and runs gin configs as the commands do."""

import os
import subprocess
import sys

from t5x_te.config import loading
from t5x_te.config.flags import gin_parser, parse_flags
from tests.conftest import REPOSITORY

TINY = "gin_configs/models/t5_1_1/tiny.gin"
DATES = REPOSITORY / "gin_configs" / "examples" / "dates"


def gin_flags(*files, **macros):
    return [*(f"--gin_file={file}" for file in files), *(f"--gin.{name}={value}" for name, value in macros.items())]


def tiny_pretraining(*more_files):
    files = (TINY, "gin_configs/runs/pretrain.gin", "gin_configs/tasks/text_to_text.gin", *more_files)
    return gin_flags(*files, MODEL_DIR="runs/a", TRAIN_STEPS=10, DATA_PATH=DATES)


def load(command, *arguments):
    flags = parse_flags(gin_parser(command, "", ""), list(arguments))
    return getattr(loading, f"load_{command}_run")(flags)


def run_module(module, *arguments, cwd, code=0, python=sys.executable, **environment):
    """Runs `python -m t5x_te.<module>` and returns all that it printed."""
    path = os.pathsep.join(filter(None, [str(REPOSITORY), os.environ.get("PYTHONPATH")]))
    inherited = dict(os.environ)
    inherited.pop("NVTE_JAX_CUSTOM_CALLS", None)  # A test that emulated Transformer Engine has turned its kernels off.
    done = subprocess.run(
        [python, "-m", f"t5x_te.{module}".rstrip("."), *arguments],
        cwd=cwd,
        env={**inherited, "PYTHONPATH": path, **environment},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert done.returncode == code, done.stdout
    return done.stdout
