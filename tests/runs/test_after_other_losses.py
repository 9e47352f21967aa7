"""`eval` and `infer` on checkpoints that were trained to rank, or on preferences."""

import csv
import json

import numpy as np
import pytest

import t5x_te
from t5x_te.checkpoints.task_record import with_task
from t5x_te.errors import UserError
from t5x_te.runs.predict import evaluate
from t5x_te.runs.predict.infer import infer
from t5x_te.tasks import ranking
from tests.support.configs import load
from tests.support.data import BYTES, write_jsonl
from tests.support.prediction import save_lively_checkpoint

pytestmark = pytest.mark.slow

SETTINGS = {"train_steps_relative": 2, "eval_period": 2, "trackers": []}


def last_metrics(folder):
    return json.loads((folder / "inference_eval/text_to_text-metrics.jsonl").read_text().splitlines()[-1])


def trained_with(folder, **macros):
    record = {"kind": "TextToText", "macros": macros, "auto_lengths": [], "reads_instructions": True}
    return str(save_lively_checkpoint(folder, hf_settings=with_task({}, record)))


RERANKER = {"LOSS": "ranking", "TEMPLATE": ranking.TEMPLATE, "COLUMNS": {"positive": "good"}}
CLASSIFIER = {"TEMPLATE": "rate: {text}", "LABELS": ["no", "yes"], "COLUMNS": {"text": "body", "targets": "label"}}


@pytest.mark.parametrize(
    ("macros", "loss", "inputs"),
    [
        (RERANKER, "cross_entropy", "i"),
        (CLASSIFIER, "dpo", "rate: b"),
        (CLASSIFIER, "ranking", "Query: q Document:  Relevant:"),
        (CLASSIFIER | {"TEMPLATE": "{query}|{document}?"}, "ranking", "q|?"),
    ],
)
def test_another_loss_takes_only_what_it_can_use_from_the_checkpoint(tmp_path, macros, loss, inputs):
    row = {"inputs": "i", "targets": "t", "body": "b", "chosen": "c", "rejected": "r"}
    data = write_jsonl(tmp_path / "test.jsonl", [row | {"query": "q", "positive": "p", "negatives": ["n"]}])
    run = load("eval", trained_with(tmp_path / "run", **macros), str(data), "--loss", loss)
    assert [example.inputs_text for example in run.data.examples(BYTES)] == [inputs]


@pytest.mark.parametrize("flag", ["--num-beams=4", "--max-decode-length=8", "--temperature=1", "--infer-mode=predict"])
def test_a_reranker_refuses_settings_for_decoding(tmp_path, flag):
    data = write_jsonl(tmp_path / "test.jsonl", [{"query": "q", "document": "d"}])
    arguments = trained_with(tmp_path / "run", **RERANKER), str(data), "--output", str(tmp_path / "scores.csv")
    assert load("infer", *arguments, "--infer-mode=score").mode == "score"
    with pytest.raises(UserError, match="nothing is decoded"):
        load("infer", *arguments, flag)


def test_a_reranker_is_evaluated_and_scores_documents_as_monot5_does(tmp_path):
    rows = [{"ask": f"q{n}", "good": f"p{n}", "negatives": ["a" * n + "b", "c", "dd"], "w": n} for n in range(16)]
    settings = {"loss": "ranking", "columns": {"query": "ask", "positive": "good"}, "weight_column": "w", **SETTINGS}
    run = tmp_path / "run"
    model = t5x_te.fit(
        save_lively_checkpoint(tmp_path / "base"), rows[:10], rows[10:], run, watch_metric="mrr", **settings
    )

    def score(query, document):
        [inputs] = model.vocabulary.encode_marked([f"Query: {query} Document: {document} Relevant:"])
        true, false = model.score([inputs] * 2, [model.vocabulary.encode(word)[:1] for word in ("true", "false")])
        return true - false

    scores = np.array([[score(row["ask"], text) for text in [row["good"], *row["negatives"]]] for row in rows[10:]])
    mrr = 100 * np.mean(1 / (scores >= scores[:, :1]).sum(axis=1))
    assert last_metrics(run)["mrr"] == pytest.approx(mrr)
    held_out = write_jsonl(tmp_path / "test.jsonl", rows[10:])
    evaluate.evaluate(load("eval", str(run), str(held_out), "--eval-output-dir", str(tmp_path / "eval")))
    assert last_metrics(tmp_path / "eval")["mrr"] == pytest.approx(mrr)

    false, true = model.classify([{"ask": "q10", "document": "c"}])[0]
    assert np.log(true / false) == pytest.approx(scores[0, 2], abs=1e-3)

    asked = [{"ask": "q10", "document": "c"}, {"ask": "", "document": "c"}, {"ask": "q10", "document": ["c", "p10"]}]
    output = tmp_path / "scores.csv"
    infer(load("infer", str(run), str(write_jsonl(tmp_path / "new.jsonl", asked)), "--output", str(output)))
    with output.open() as file:
        one, blank, both = (row["score"] for row in csv.DictReader(file))
    assert blank == ""
    np.testing.assert_allclose([float(one), *json.loads(both)], scores[0, [2, 2, 0]], atol=1e-3)


def test_a_preference_tuned_model_is_evaluated_on_pairs_and_answers_prompts(tmp_path):
    rows = [{"prompt": f"q{n}", "chosen": "abc"[n % 3], "rejected": "xyzw"[n % 4]} for n in range(20)]
    run = tmp_path / "run"
    model = t5x_te.fit(save_lively_checkpoint(tmp_path / "base"), rows[:8], rows[8:], run, loss="dpo", **SETTINGS)
    prompts = [row["prompt"] for row in rows[8:]]
    chosen, rejected = (np.array(model.score(prompts, [row[f] for row in rows[8:]])) for f in ("chosen", "rejected"))
    held_out = str(write_jsonl(tmp_path / "test.jsonl", rows[8:]))
    evaluate.evaluate(load("eval", str(run), held_out, "--eval-output-dir", str(tmp_path / "eval")))
    assert last_metrics(tmp_path / "eval")["likelihood_accuracy"] == pytest.approx(100 * np.mean(chosen > rejected))

    output = tmp_path / "answers.jsonl"
    infer(load("infer", str(run), held_out, "--output", str(output), "--max-decode-length", "4"))
    answers = [json.loads(line)["prediction"] for line in output.read_text().splitlines()]
    assert answers == model.generate(prompts, max_length=4) == model.generate(rows[8:], max_length=4)

    plain = [str(run), str(write_jsonl(tmp_path / "plain.jsonl", [{"inputs": "q", "targets": "a"}]))]
    with pytest.raises(UserError, match="LOSS = 'cross_entropy'"):
        evaluate.dry_run(load("eval", *plain))
    evaluate.dry_run(load("eval", *plain, "--loss", "cross_entropy"))
