"""The plans in `baselines/plans/` are at today's rates, and their configs describe NVIDIA's published rows."""

import dataclasses
import json

import pytest

from t5x_te.benchmarks.steps import shipped_run
from t5x_te.comparison.published import published_rows
from t5x_te.model.architecture import T5_1_1
from t5x_te.model.parameters import count_parameters, flatten
from t5x_te.planning.rates import RATES
from tests.conftest import REPOSITORY

PLANS = sorted((REPOSITORY / "baselines" / "plans").glob("*.json"))


@pytest.mark.parametrize("row", published_rows(), ids=lambda row: row.label)
def test_a_shipped_config_has_its_rows_model_batch_and_precision(row):
    run = shipped_run(f"baselines/published/{row.size}_{row.num_gpus}_{row.gpu}.gin", DATA_PATH="unused")
    assert count_parameters(run.model.architecture) == count_parameters(T5_1_1[row.size])
    assert run.train_data.batch_size == row.global_batch
    assert run.model.mesh.model <= row.tensor_parallel
    assert run.model.backend.enable_fp8 == row.fp8


def numbers_of(rates):
    return {name: rate for name, rate in flatten(rates).items() if rate is not None}


@pytest.mark.parametrize("path", PLANS, ids=lambda path: path.stem)
def test_a_recorded_plan_names_its_command_and_has_no_estimate_at_other_rates(path):
    plan = json.loads(path.read_text())
    assert plan["command"].endswith(f"--json baselines/plans/{path.name}")
    if "estimated" in path.read_text():
        rates = RATES[plan["gpu"]]._asdict()
        current = {case: dataclasses.asdict(rates[case]) for case in rates}
        assert numbers_of(plan["assumed_rates"]) == pytest.approx(numbers_of(current), rel=1e-12)
