"""`eval` and `infer` on checkpoints that were trained to rank, or on preferences."""

import csv
import json

import numpy as np
import pytest

import t5x_te
from t5x_te import eval as eval_command
from t5x_te import infer as infer_command
from tests.support.data import write_jsonl
from tests.support.prediction import save_lively_checkpoint

pytestmark = pytest.mark.slow

SETTINGS = {"train_steps_relative": 2, "eval_period": 2, "trackers": []}


def last_metrics(folder):
    return json.loads((folder / "inference_eval/text_to_text-metrics.jsonl").read_text().splitlines()[-1])


def test_a_reranker_is_evaluated_and_scores_documents_as_monot5_does(tmp_path):
    rows = [{"ask": f"q{n}", "good": f"p{n}", "negatives": ["a" * n + "b", "c", "dd"], "w": n} for n in range(16)]
    settings = {"loss": "ranking", "columns": {"query": "ask", "positive": "good"}, "weight_column": "w", **SETTINGS}
    run = tmp_path / "run"
    model = t5x_te.fit(save_lively_checkpoint(tmp_path / "base"), rows[:10], rows[10:], run, **settings)

    def score(query, document):
        [inputs] = model.vocabulary.encode_marked([f"Query: {query} Document: {document} Relevant:"])
        true, false = model.score([inputs] * 2, [model.vocabulary.encode(word)[:1] for word in ("true", "false")])
        return true - false

    scores = np.array([[score(row["ask"], text) for text in [row["good"], *row["negatives"]]] for row in rows[10:]])
    mrr = 100 * np.mean(1 / (scores >= scores[:, :1]).sum(axis=1))
    assert last_metrics(run)["mrr"] == pytest.approx(mrr)
    held_out = write_jsonl(tmp_path / "test.jsonl", rows[10:])
    eval_command.main([str(run), str(held_out), "--eval-output-dir", str(tmp_path / "eval")])
    assert last_metrics(tmp_path / "eval")["mrr"] == pytest.approx(mrr)

    asked = [{"ask": "q10", "document": "c"}, {"ask": "", "document": "c"}, {"ask": "q10", "document": ["c", "p10"]}]
    output = tmp_path / "scores.csv"
    infer_command.main([str(run), str(write_jsonl(tmp_path / "new.jsonl", asked)), "--output", str(output)])
    with output.open() as file:
        one, blank, both = (row["score"] for row in csv.DictReader(file))
    assert blank == ""
    np.testing.assert_allclose([float(one), *json.loads(both)], scores[0, [2, 2, 0]], atol=1e-3)


def test_a_preference_tuned_model_is_evaluated_on_pairs_and_answers_prompts(tmp_path, capsys):
    rows = [{"prompt": f"q{n}", "chosen": "abc"[n % 3], "rejected": "xyzw"[n % 4]} for n in range(20)]
    run = tmp_path / "run"
    model = t5x_te.fit(save_lively_checkpoint(tmp_path / "base"), rows[:8], rows[8:], run, loss="dpo", **SETTINGS)
    prompts = [row["prompt"] for row in rows[8:]]
    chosen, rejected = (np.array(model.score(prompts, [row[f] for row in rows[8:]])) for f in ("chosen", "rejected"))
    held_out = str(write_jsonl(tmp_path / "test.jsonl", rows[8:]))
    eval_command.main([str(run), held_out, "--eval-output-dir", str(tmp_path / "eval")])
    assert last_metrics(tmp_path / "eval")["likelihood_accuracy"] == pytest.approx(100 * np.mean(chosen > rejected))

    output = tmp_path / "answers.jsonl"
    infer_command.main([str(run), held_out, "--output", str(output), "--max-decode-length", "4"])
    answers = [json.loads(line)["prediction"] for line in output.read_text().splitlines()]
    assert answers == model.generate(prompts, max_length=4)

    plain = [str(run), str(write_jsonl(tmp_path / "plain.jsonl", [{"inputs": "q", "targets": "a"}])), "--dry_run"]
    with pytest.raises(SystemExit):
        eval_command.main(plain)
    assert "LOSS = 'cross_entropy'" in capsys.readouterr().err
    eval_command.main([*plain, "--loss", "cross_entropy"])
