"""Targets that cannot be learnt, inputs that cannot be read, cut examples, and rows that are skipped."""

import ast
import dataclasses
import json
import logging
import random
import re

import pytest

from t5x_te.data.prepared import write_shard
from t5x_te.data.tokenizer import vocabulary_from_name, with_tokens
from t5x_te.data.vocabulary import SentencePieceVocabulary
from t5x_te.errors import UserError
from t5x_te.tasks import Mnli, SpanCorruption, Squad, TextToText, tokens
from t5x_te.tasks.dataset import Dataset
from tests.support.data import BYTES, read_jsonl, texts, write_jsonl

LENGTHS = {"inputs": 512, "targets": 128}
T5 = SentencePieceVocabulary("google-t5/t5-small")
PLAIN = [f"number {number}" for number in range(200)]


@pytest.fixture(scope="module", params=["google/flan-t5-small", "google-t5/t5-small"])
def public(request):
    return vocabulary_from_name(request.param)


@pytest.fixture
def short_surveys(monkeypatch):
    """Only the first chunk of a file is surveyed, as of a large one."""
    monkeypatch.setattr(tokens, "_MIB", 4096)


def with_targets(tmp_path, targets, lengths=LENGTHS, labels=None, **settings):
    rows = [{"inputs": f"question {number}", "targets": target} for number, target in enumerate(targets)]
    return Dataset(TextToText(write_jsonl(tmp_path / "a.jsonl", rows), labels=labels), "train", lengths, **settings)


def refusal(action, *arguments):
    with pytest.raises(UserError) as caught:
        action(*arguments)
    return str(caught.value)


def printed_tokens(message):
    return ast.literal_eval(re.search(r"ADD_TOKENS = (\[.*\])\. ", message)[1])


def prepared(data, folder, vocabulary=T5):
    folder.mkdir()
    write_shard(folder, data.tokens(vocabulary).job(), "data", data.task.recipe(), {}, (0, 1))
    return dataclasses.replace(data, task=dataclasses.replace(data.task, data_path=folder))


@pytest.mark.slow
def test_the_printed_tokens_give_back_every_target_of_the_whole_file(public, tmp_path, short_surveys):
    rng = random.Random(0)
    words = ["<b>", "a\\b", "~x^2", "10⁶ m³", "Łódź", "plain", "`ls`", "…"]
    objects = [json.dumps({"k": rng.choices(words, k=2)}, indent=rng.choice([None, 2, 3, "\t"])) for _ in range(150)]
    late = [*objects, *(" ".join(rng.choices(words, k=3)) for _ in range(50)), "def f():\n    return 1"]
    data = with_targets(tmp_path, PLAIN * 10 + late, {"inputs": 64, "targets": 64}, added_tokens=["[NLU]"])
    data.check(with_tokens(public, ["[NLU]"]), "training")
    tokens = printed_tokens(refusal(data.tokenise, with_tokens(public, ["[NLU]"])))
    assert {"[NLU]", "{", "}", "\n", "  ", "⁶"} <= set(tokens)
    grown = with_tokens(public, tokens)
    assert [grown.decode(grown.encode(target)) for target in late] == late
    dataclasses.replace(data, strict=True).tokenise(grown)


@pytest.mark.parametrize(
    ("target", "shown"), [("10⁶ m³", "'10⁶ m³' becomes '106 m3'"), ("if a:\n  b", "becomes 'if a: b'"), ("{}", "⁇")]
)
def test_changed_targets_stop_training_above_one_in_twenty_unless_that_is_accepted(target, shown, tmp_path, caplog):
    with_targets(tmp_path, PLAIN[:190] + [target] * 10).tokenise(T5)
    data = with_targets(tmp_path, PLAIN[:189] + [target] * 11)
    assert re.search(rf"11 of 200 .*{shown}.*ADD_TOKENS.*ALLOW_DATA_LOSS", refusal(data.check, T5, "training"))
    data.check(T5, "loss")
    for way_on in ({"allow_data_loss": True}, {"resumed": True}):
        dataclasses.replace(data, **way_on).tokenise(T5)
    assert not [record for record in caplog.records if record.levelno > logging.INFO]


def test_spaces_that_mean_nothing_are_no_change(tmp_path):
    with_targets(tmp_path, ["a  b", " a\xa0b ", "<extra_id_0> a <extra_id_1>", "a\u3000b\r\n"], strict=True).tokenise(
        T5
    )


def test_rare_labels_that_collide_or_cannot_be_written_stop_training(tmp_path):
    message = refusal(with_targets(tmp_path, ["yes", "no"] * 200 + ["好", "坏"]).tokenise, T5)
    assert "the labels '坏' and '好' both become" in message
    assert printed_tokens(message) == ["坏", "好"]
    named = with_targets(tmp_path, [0] * 200 + [1], labels=["yes", "señor"])
    assert printed_tokens(refusal(named.tokenise, T5)) == ["ñ"]
    with_targets(tmp_path, [*PLAIN, "好", "坏"]).tokenise(T5)


def test_another_vocabulary_is_the_fix_where_tokens_are_none(tmp_path):
    chinese = ["".join(chr(0x4E00 + 5 * row + n) for n in range(5)) for row in range(50)]
    message = refusal(with_targets(tmp_path, chinese).tokenise, T5)
    assert "byt5" in message
    assert "ADD_TOKENS" not in message
    with_targets(tmp_path, chinese).tokenise(BYTES)


@pytest.mark.parametrize("use", ["training", "prediction"])
@pytest.mark.parametrize("template", [None, "Say whether the following review of a film is good or bad: {inputs}"])
def test_unknown_inputs_stop_every_use(template, use, tmp_path):
    rows = [{"inputs": chr(0x4E00 + number) * 3, "targets": "good"} for number in range(20)]
    data = Dataset(TextToText(write_jsonl(tmp_path / "a.jsonl", rows), template=template), lengths=LENGTHS)
    assert "largely unknown to the vocabulary" in refusal(data.check, T5, use)


def test_running_text_is_judged_by_all_of_it_and_not_by_its_start(tmp_path, short_surveys):
    def corpus(english):
        rows = [{"text": "你好世界" * 500}] * 20 + [{"text": "hello " * 300}] * english
        return Dataset(SpanCorruption(write_jsonl(tmp_path / "a.jsonl", rows)), lengths={"inputs": 64, "targets": 64})

    assert "largely unknown" in refusal(corpus(20).check, T5, "training")
    assert "20 of 40" in refusal(corpus(20).tokenise, T5)
    corpus(400).tokenise(T5)


def test_a_prepared_folder_is_judged_as_far_as_it_tells(tmp_path):
    data = prepared(with_targets(tmp_path, [f'{{"a": {number}}}' for number in range(20)]), tmp_path / "tokens")
    assert printed_tokens(refusal(data.tokenise, T5)) == ["{", "}"]
    [path] = (tmp_path / "tokens").glob("prepared-*.json")
    manifest = json.loads(path.read_text())
    del manifest["sources"][0]["round_trip"]
    path.write_text(json.dumps(manifest))
    assert re.search("20 of 20.*`prepare`", refusal(dataclasses.replace(data).tokenise, T5))
    dataclasses.replace(data, resumed=True).tokenise(T5)


def test_a_prepared_folder_holds_no_column_that_the_task_does_not_read(tmp_path):
    row = {"id": 7, "inputs": "a", "targets": 1.5, "email": "me@example.com"}
    data = Dataset(TextToText(write_jsonl(tmp_path / "a.jsonl", [row])), lengths=LENGTHS)
    (tmp_path / "out").mkdir()
    copies = {"validation": data.records()}
    write_shard(tmp_path / "out", data.tokens(BYTES).job(), "data", data.task.recipe(), copies, (0, 1))
    assert list(read_jsonl(tmp_path / "out/evaluation-0.jsonl.gz")[0]) == ["id", "inputs", "targets"]
    assert texts(TextToText(tmp_path / "out"), "validation") == [("a", "1.5")]


@pytest.mark.slow
def test_real_mnli_and_squad_pass_with_no_warning(public, mnli_data, squad_data, caplog):
    for task, lengths in ((Mnli(mnli_data), LENGTHS), (Squad(squad_data), {"inputs": 956, "targets": 256})):
        files = {"train": str(next(task.data_path.glob("train[.-]*")))}
        train = Dataset(dataclasses.replace(task, data_path=files), "train", lengths)
        held_out = Dataset(task, task.default_eval_split, lengths, auto_lengths=("inputs", "targets"))
        train.check(public, "training")
        train.tokenise(public)
        held_out.check(public, "loss")
        train.require_held_out(held_out, public)
    assert not [record for record in caplog.records if record.levelno > logging.INFO]


def test_a_length_left_to_us_must_fit_the_whole_file_and_one_that_is_set_may_cut_inputs(tmp_path, short_surveys):
    rows = [{"inputs": "a" * size, "targets": "b"} for size in [20] * 2000 + [99] * 500]
    data = Dataset(TextToText(write_jsonl(tmp_path / "a.jsonl", rows)), lengths={"inputs": 64, "targets": 8})
    data.check(BYTES)
    data.tokenise(BYTES)
    unset = dataclasses.replace(data, auto_lengths=("inputs",))
    assert "Set INPUT_LENGTH = 104." in refusal(unset.check, BYTES)
    assert "500 of 2,500" in refusal(unset.tokenise, BYTES)
    dataclasses.replace(unset, lengths={"inputs": 104, "targets": 8}, strict=True).tokenise(BYTES)


def test_cut_targets_stop_training_but_not_prediction(tmp_path):
    data = with_targets(tmp_path, PLAIN, {"inputs": 8, "targets": 8}, auto_lengths=("inputs",))
    assert "Set INPUT_LENGTH = 16 and TARGET_LENGTH = 16." in refusal(data.tokenise, BYTES)
    with_targets(tmp_path, PLAIN, {"inputs": 16, "targets": 8}, auto_lengths=("targets",)).check(BYTES)


def test_a_dry_run_stops_where_the_run_would(tmp_path):
    assert "ADD_TOKENS" in refusal(with_targets(tmp_path, ["{}"]).describe, T5, 1)


def mnli_rows(labels):
    return [{"premise": "p", "hypothesis": "h", "label": label} for label in labels]


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        (mnli_rows([0, 1] * 500 + ["contradictory"] * 8), "in 8 of 1,008 rows read the label is 'contradictory'"),
        (mnli_rows([0] * 100) + [{"premise": "p"}] * 10, "10 of 110 rows read are bad"),
    ],
)
def test_a_class_or_a_large_share_is_skipped_only_if_that_loss_is_accepted(rows, cause, tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", rows)
    skipping = Dataset(Mnli(path, skip_bad_rows=True), lengths=LENGTHS)
    for _ in ("tokenised", "cached"):
        assert cause in refusal(dataclasses.replace(skipping).tokenise, BYTES)
    dataclasses.replace(skipping, allow_data_loss=True).tokenise(BYTES)


def test_a_slip_in_a_label_is_skipped(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", mnli_rows([0, 1] * 50 + ["nuetral"]))
    assert len(texts(Mnli(path, skip_bad_rows=True))) == 100
