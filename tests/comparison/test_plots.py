import subprocess
import sys

import pytest

from t5x_te.comparison.plots import plot_curves
from t5x_te.comparison.run_folder import load_runs
from tests.support.run_folders import write_pretraining, write_published_recipe


@pytest.fixture
def runs(tmp_path):
    pytest.importorskip("matplotlib")
    write_pretraining(tmp_path / "a_fp8", "xla_fp8", 2.1)
    write_pretraining(tmp_path / "b_plain", "plain", 2.0)
    write_published_recipe(tmp_path, accuracy=88.0)
    return load_runs(tmp_path)


def test_matplotlib_and_jax_load_only_when_needed():
    check = "import sys, t5x_te.comparison.plots; print({'matplotlib', 'jax'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", check], text=True) == "set()\n"


def test_any_runs_curves_share_their_panels(runs, tmp_path):
    panels = {axes.get_title(): axes for axes in plot_curves(runs).axes}
    assert list(panels) == ["Training loss per token", "text: held-out loss per token", "mnli: accuracy"]
    lines = panels["text: held-out loss per token"].lines
    assert {line.get_label(): list(line.get_ydata()) for line in lines} == {"a_fp8": [6, 2.1], "b_plain": [6, 2]}
    subprocess.run(
        [sys.executable, "-m", "t5x_te.compare", tmp_path, "--plot", tmp_path / "new/curves.svg"], check=True
    )
    assert "<svg" in (tmp_path / "new" / "curves.svg").read_text()


def test_another_loss_has_panels_of_its_own(runs, tmp_path):
    write_pretraining(tmp_path / "distilled", "plain", 1.0, loss="Distillation")
    lines = {axes.get_title(): len(axes.lines) for axes in plot_curves(load_runs(tmp_path)).axes}
    assert (lines["Training loss per token"], lines["Training loss (Distillation)"]) == (2, 1)
