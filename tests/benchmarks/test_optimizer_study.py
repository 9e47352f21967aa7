"""The searches of baselines/optimizers.py on losses with a closed form, and its recorded summary."""

import json
import math
import runpy
from types import SimpleNamespace

import pytest

from tests.conftest import REPOSITORY

RECORD = REPOSITORY / "baselines" / "optimizers.json"


@pytest.fixture(scope="module")
def script():
    return SimpleNamespace(**runpy.run_path(str(REPOSITORY / "baselines" / "optimizers.py")))


@pytest.mark.parametrize("best", [0.00035, 0.008, 0.011, 0.26])
def test_the_search_finds_the_best_rate_on_either_side(script, best):
    study = SimpleNamespace(loss=lambda optimizer, rate: math.log(rate / best) ** 2)
    assert script.tuned_rate(study, "AdamW") == best


@pytest.mark.parametrize("needed", [70, 400, 750])
def test_the_steps_to_a_loss_are_exact_for_a_logarithmic_curve(script, needed):
    study = SimpleNamespace(size=script.Size(steps=800), loss=lambda optimizer, rate, steps=800: 9 - math.log(steps))
    assert script.steps_to_reach(study, "Muon", 0.1, target=9 - math.log(needed)) == needed


def test_the_recorded_summary_follows_from_the_recorded_runs(script, tmp_path):
    copy = tmp_path / RECORD.name
    copy.write_text(RECORD.read_text())
    study = script.Study(script.Size(), tmp_path / "no_data", copy, tmp_path)
    assert script.compare(study) == json.loads(RECORD.read_text())["summary"]
