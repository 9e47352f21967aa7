import json
import subprocess
import sys

import pytest

from t5x_te.comparison.fp8_effect import fp8_effects
from t5x_te.comparison.report import report_text
from t5x_te.comparison.run_folder import load_runs
from t5x_te.errors import UserError
from tests.support.run_folders import backend, write_folder, write_pretraining, write_published_recipe


def compare(*arguments):
    command = [sys.executable, "-m", "t5x_te.compare", *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def test_the_command_shows_the_gap_the_interval_and_the_verdict(tmp_path):
    scored = write_published_recipe(tmp_path / "gpu", accuracy=88.0)
    write_pretraining(tmp_path / "cpu" / "plain", "plain", 2.0)
    write_pretraining(tmp_path / "cpu" / "te", "te_fp8", 2.03)
    done = compare(scored, tmp_path / "cpu", "--json", tmp_path / "out.json")
    assert (done.returncode, done.stderr) == (0, "")
    lines = [" ".join(line.split()) for line in done.stdout.splitlines()]
    row = lines.index("MNLI matched accuracy 88.00 87.34 to 88.63 89.10 -1.10 large, 64 H100, TE FP8")
    assert lines[row + 1] == "behind"
    assert "not comparable: other model (T5, width 64, 2+2 layers); other hardware (CPU); emulated" in lines
    assert "te TE FP8, emulated text held-out loss 3 2.0300 2.0000 +1.50% plain" in lines
    written = json.loads((tmp_path / "out.json").read_text())
    assert [result["verdict"] for result in written["results"]] == ["behind", "not comparable", "not comparable"]


def test_a_rehearsal_says_so_first_and_last(tmp_path):
    run = write_pretraining(tmp_path / "run", "plain", 2.0)
    first, *_, last = compare(run, "--rehearsal", "--json", tmp_path / "out.json").stdout.split("\n\n")
    assert (first, last.partition(",")[0]) == ("REHEARSAL", "This was a rehearsal")
    assert json.loads((tmp_path / "out.json").read_text())["rehearsal"] is True


def test_any_tasks_metrics_stand_side_by_side(tmp_path):
    rows = [{"step": step, "examples": 9, "chrf": 50.0 + step % 20} for step in (5, 10, 20)]
    write_folder(tmp_path / "a", {"inference_eval/news-metrics.jsonl": rows}, split="dev", best={"step": 10})
    write_folder(tmp_path / "b", {"inference_eval/news-metrics.jsonl": [{"step": 7, "mine": 1.5}]})
    lines = [" ".join(line.split()) for line in compare(tmp_path).stdout.splitlines()]
    table = ["Split Step Examples chrf mine", "a dev 10 (best) 9 60.00 -", "a dev 20 9 50.00 -", "b - 7 - - 1.50"]
    assert lines[lines.index("Metrics on news") + 1 :][:4] == table


def test_a_missing_folder_is_one_message(tmp_path):
    done = compare(tmp_path / "nowhere")
    assert (done.returncode, done.stdout, len(done.stderr.splitlines())) == (2, "", 1)
    assert "There is no folder" in done.stderr


@pytest.mark.parametrize(
    ("content", "message"),
    [(None, "has no run.json"), ("{", "cannot be read as JSON"), ('{"architecture": 3}', "does not describe a model")],
)
def test_a_folder_that_is_not_a_run_is_named(tmp_path, content, message):
    if content:
        (tmp_path / "run.json").write_text(content)
    with pytest.raises(UserError, match=message):
        load_runs(tmp_path)


def test_a_run_that_names_itself_as_its_source_still_loads(tmp_path):
    (run,) = load_runs(write_folder(tmp_path / "run", checkpoint="run/checkpoint_5"))
    assert run.lineage == [run]


def test_fp8_is_set_only_beside_the_same_recipe(tmp_path):
    write_pretraining(tmp_path / "a_fp8", "xla_fp8", 2.1)
    write_pretraining(tmp_path / "b_other_batch", "plain", 1.0, batch_size=8)
    write_pretraining(tmp_path / "c_same", "plain", 2.0)
    write_pretraining(tmp_path / "d_alone", "te_fp8", 2.0, batch_size=16)
    effects = fp8_effects(load_runs(tmp_path))
    assert [(effect.run, effect.reference, effect.gap_text) for effect in effects] == [("a_fp8", "c_same", "+5.00%")]


def test_runs_on_another_loss_show_it_and_are_set_only_beside_their_like(tmp_path):
    def write(name, backend_name, value, digest):
        files = {"training_eval/text-metrics.jsonl": [{"step": 3, "loss": value}]}
        facts = {"last_step": 3, "loss": "Dpo", "fingerprint": {"loss": digest}}
        write_folder(tmp_path / name, files, backend=backend(backend_name), **facts)

    write("a_other_beta", "plain", 0.1, "x")
    write("b_plain", "plain", 0.5, "y")
    write("c_fp8", "xla_fp8", 0.55, "y")
    runs = load_runs(tmp_path)
    [effect] = fp8_effects(runs)
    assert (effect.reference, effect.gap_text) == ("b_plain", "+10.00%")
    assert "Held-out loss on text: 0.5500 at step 3" in report_text(runs)


def test_a_distilled_model_is_not_judged_by_the_published_figures(tmp_path):
    scored = write_published_recipe(tmp_path, finetuning={"loss": "Distillation"})
    assert "not comparable: other loss (Distillation)" in report_text(load_runs(scored))
