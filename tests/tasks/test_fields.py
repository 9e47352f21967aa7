"""Examples with several answers, candidates, scalars or a weight, from the file to the batch."""

import collections
import csv
import dataclasses
import json
import math

import numpy as np
import pytest

from t5x_te.data.fields import PAIR, PREFERENCE, RANKING, Fields
from t5x_te.data.prepared import write_shard
from t5x_te.errors import UserError
from t5x_te.runs.train.sizing import BatchRules, fit_training_data
from t5x_te.tasks import CustomTask, Mixture, Mnli, SpanCorruption, TextToText, ranking
from t5x_te.tasks.dataset import Dataset
from t5x_te.tasks.text_to_text import fill_template
from tests.support.data import BYTES, assert_same_batches, run, write_jsonl

LENGTHS = {"inputs": 512, "targets": 64}
PREFERENCES = [
    {"inputs": f"q{n}" + "x" * (n % 9), "chosen": f"c{n}", "rejected": f"r{n}" + "y" * (n % 4), "w": n / 4}
    for n in range(60)
]
QUERIES = [{"query": f"q{n}", "positive": f"p{n}", "negatives": [f"n{k}" for k in range(1 + n % 5)]} for n in range(40)]


def dataset(path, fields, lengths=LENGTHS, pack=True, settings=None, **options):
    return Dataset(TextToText(path, **options), "train", lengths, 4, pack, **(settings or {})).for_loss(fields)


def unpacked(batches):
    """Each example as its (field, inputs, targets) segments and its scalars, found token by token."""
    examples = []
    for batch in batches:
        for row in ({name: x[n] for name, x in batch.items()} for n in range(len(batch["encoder_input_tokens"]))):
            ids = row["decoder_segment_ids"]
            attended = row.get("decoder_memory_segment_ids", ids)
            assert np.all(np.diff(attended[ids > 0]) >= 0)
            segments = collections.defaultdict(list)
            scalars = {}
            for segment in range(1, ids.max() + 1):
                first = np.argmax(ids == segment)
                assert row["decoder_input_tokens"][first] == row["decoder_positions"][first] == 0
                example = row.get("decoder_example_ids", ids)[first]
                inputs = row["encoder_input_tokens"][row["encoder_segment_ids"] == attended[first]]
                targets = row["decoder_target_tokens"][ids == segment]
                field = int(row["decoder_field_ids"][first]) if "decoder_field_ids" in row else 1
                segments[example].append((field, BYTES.decode(inputs), BYTES.decode(targets)))
                scalars[example] = [float(x[first]) for name, x in row.items() if "scalar" in name]
            examples += [(segments[example], scalars[example]) for example in segments]
    return examples


def read(path, fields, **options):
    return unpacked(dataset(path, fields, **options).held_out_batches(BYTES))


def one_epoch(data):
    steps = math.ceil(data.sequences_in_epochs(BYTES, 0, 1) / data.batch_size)
    return unpacked(run(data, steps)[0])


def candidates(query, positive, *negatives):
    prompt = f"Query: {query} Document: {{}} Relevant:".format
    return [(1, prompt(positive), "t"), *((2, prompt(negative), "f") for negative in negatives)]


def write_csv(path, rows, delimiter=","):
    with path.open("w", newline="") as file:
        csv.writer(file, delimiter=delimiter).writerows(rows)
    return path


@pytest.mark.parametrize("pack", [True, False])
def test_an_epoch_holds_every_weighted_pair_with_its_inputs_once(tmp_path, pack):
    data = dataset(write_jsonl(tmp_path / "a.jsonl", PREFERENCES), PREFERENCE, pack=pack, weight_column="w")
    expected = [([(1, r["inputs"], r["chosen"]), (2, r["inputs"], r["rejected"])], [r["w"]]) for r in PREFERENCES]
    assert sorted(one_epoch(data)[: len(expected)]) == sorted(expected)
    batches = list(data.held_out_batches(BYTES))
    assert sorted(unpacked(batches)) == sorted(expected)
    tokens = sum(np.count_nonzero(batch["encoder_input_tokens"]) for batch in batches)
    assert tokens == sum(len(row["inputs"]) + 1 for row in PREFERENCES)


def test_queries_with_any_number_of_negatives_train_alike_from_a_prepared_folder_and_resume(tmp_path):
    data = dataset(write_jsonl(tmp_path / "a.jsonl", QUERIES), RANKING)
    expected = [(candidates(row["query"], row["positive"], *row["negatives"]), []) for row in QUERIES]
    assert sorted(one_epoch(data)[: len(expected)]) == sorted(expected)
    (tmp_path / "out").mkdir()
    write_shard(tmp_path / "out", data.tokens(BYTES).job(), "data", data.task.recipe(), {}, (0, 1))
    whole, _ = run(data, 6)
    _, positions = run(data, 2)
    assert_same_batches(run(dataset(tmp_path / "out", RANKING), 4, positions=positions)[0], whole[2:])
    with pytest.raises(UserError, match="was prepared for"):
        dataset(tmp_path / "out", PAIR).tokenise(BYTES)


@pytest.mark.parametrize(("fields", "most"), [(PREFERENCE, 254), (RANKING, 255)])
def test_a_sequence_never_has_more_segments_than_the_kernel_takes(tmp_path, fields, most):
    row = {"inputs": "a", "chosen": "b", "rejected": "c", "query": "q", "positive": "p", "negatives": ["m", "n"]}
    data = dataset(write_jsonl(tmp_path / "a.jsonl", [row] * 400), fields, {"inputs": 16384, "targets": 1024})
    for batch in (run(data, 1)[0][0], next(data.held_out_batches(BYTES))):
        assert batch["decoder_segment_ids"].max() == most


def test_very_many_negatives_and_several_positives_make_several_lists(tmp_path):
    row = {"query": "q", "positive": ["a", "b"], "negatives": ["a", *map(str, range(300))]}
    found = read(write_jsonl(tmp_path / "a.jsonl", [row]), RANKING, lengths={"inputs": 16384, "targets": 256})
    expected = [candidates("q", p, *map(str, n)) for p in "ab" for n in (range(254), range(254, 300))]
    assert sorted(segments for segments, _ in found) == sorted(expected)


def test_the_longest_texts_are_cut_to_one_length_and_the_templates_end_survives(tmp_path):
    rows = [{"query": "q", "positive": "p" * 200, "negatives": ["n", "m" * 300]}]
    [(segments, _)] = read(write_jsonl(tmp_path / "a.jsonl", rows), RANKING, lengths={"inputs": 231, "targets": 8})
    assert segments == candidates("q", "p" * 70, "n", "m" * 70)  # The template and EOS take 30 of each 100.
    [(segments, _)] = read(tmp_path / "a.jsonl", RANKING, lengths={"inputs": 100, "targets": 8})
    assert segments == candidates("q", "p" * 39, "n")
    data = dataset(tmp_path / "a.jsonl", RANKING, {"inputs": 100, "targets": 8})
    [example] = data.examples(BYTES)
    assert [BYTES.decode(ids) for ids, _ in example.pairs] == [c[1] for c in candidates("q", "p" * 70, "n", "m" * 70)]
    with pytest.raises(UserError, match=r"for positive and negatives together\. Set INPUT_LENGTH = 592"):
        data.tokenise(BYTES)

    options = {"lengths": {"inputs": 200, "targets": 8}, "template": "{query}{document}" + "?" * 80}
    rows = [{"query": "q", "positive": "p" * 50, "negatives": ["n" * 50, "m" * 50]}]
    [(segments, _)] = read(write_jsonl(tmp_path / "long.jsonl", rows), RANKING, **options)
    assert [inputs for _, inputs, _ in segments] == ["q" + letter * 18 + "?" * 80 for letter in "pn"]

    rows = [{"inputs": "q", "chosen": "c" * 3, "rejected": "r" * 40}]
    [(segments, _)] = read(write_jsonl(tmp_path / "b.jsonl", rows), PREFERENCE, lengths={"inputs": 8, "targets": 16})
    assert segments == [(1, "q", "ccc"), (2, "q", "r" * 11)]


@pytest.mark.parametrize(
    ("header", "cells"),
    [
        (["negatives"], ['["it\'s, one", "two \\"2\\""]']),
        (["negatives"], [str(["it's, one", 'two "2"'])]),
        (["neg"], [str(np.array(["it's, one", 'two "2"'], object))]),
        (["neg"], [str(np.array(["it's, one", 'two "2"'], object)).replace('" ', '"\n ')]),
        (["neg"], [str(list(np.array(["it's, one", 'two "2"'])))]),
        (["neg"], [json.dumps([None, "it's, one", 'two "2"'])]),
        (["negative_passages"], [json.dumps([{"title": "it's,", "text": "one"}, {"title": "", "text": 'two "2"'}])]),
        (["Negative 1", "Negative 2", "Negative 3"], ["it's, one", 'two "2"', ""]),
    ],
)
def test_negatives_are_read_as_tables_hold_them(tmp_path, header, cells):
    path = write_csv(tmp_path / "a.csv", [["query", "positive", *header], ["q", "[1] p", *cells]])
    assert read(path, RANKING) == [(candidates("q", "[1] p", "it's, one", 'two "2"'), [])]


def test_preferences_are_read_as_trl_and_alpaca_have_them(tmp_path):
    def turns(*texts):
        return [{"content": text, "role": ("user", "assistant")[n % 2]} for n, text in enumerate(texts)]

    rows = [
        {"prompt": "q", "chosen": "c", "rejected": "r"},
        {"instruction": "q", "input": "", "chosen": "c", "rejected": "r"},
        {"prompt": turns("q"), "chosen": turns("q", "c")[1:], "rejected": turns("q", "r")[1:]},
        {"prompt": "q", "chosen": turns("q", "c"), "rejected": turns("q", "r")},
        {"chosen": turns("q", "c"), "rejected": turns("q", "r")},
        {"chosen": str(turns("q", "c")), "rejected": json.dumps(turns("q", "r"))},
    ]
    path = write_jsonl(tmp_path / "a.jsonl", rows)
    assert read(path, PREFERENCE) == [([(1, "q", "c"), (2, "q", "r")], [])] * len(rows)
    rows.append({"messages": turns("q")})
    asked = dataset(write_jsonl(tmp_path / "b.jsonl", rows), PREFERENCE, settings={"targets_optional": True})
    assert [example.inputs_text for example in asked.examples(BYTES)] == ["q"] * len(rows)
    assert [fill_template("{inputs}", None, row, fields=PREFERENCE) for row in rows] == ["q"] * len(rows)


def test_answers_that_only_look_like_chats_stay_text(tmp_path):
    row = {"inputs": "q", "chosen": '[{"role": "admin"}]', "rejected": '[{"role": ]'}
    found = read(write_jsonl(tmp_path / "a.jsonl", [row]), PREFERENCE)
    assert found == [([(1, "q", row["chosen"]), (2, "q", row["rejected"])], [])]


def test_weights_and_a_losss_own_columns_reach_the_batch_from_any_task(tmp_path):
    path = write_csv(tmp_path / "a.csv", [["inputs", "targets", "W", "r"], ["a", "b", "0,25", "TRUE"]], ";")
    found = read(path, Fields(scalars=("reward",)), columns={"reward": "r"}, weight_column="w")
    assert found == [([(1, "a", "b")], [1, 0.25])]

    chat = {"messages": [{"role": "user", "content": "u"}, {"role": "assistant", "content": "v"}], "w": 2}
    nli = {"premise": "p", "hypothesis": "h", "label": 1, "w": 3}
    tasks = [
        TextToText(write_jsonl(tmp_path / "chat.jsonl", [chat]), name="chat", weight_column="w"),
        Mnli(write_jsonl(tmp_path / "nli.jsonl", [nli]), weight_column="w"),
        CustomTask(path, preprocessor=lambda row: {"inputs": "x", "targets": "custom"}, weight_column="w"),
        TextToText(path),
    ]
    data = Dataset(Mixture(tasks), "train", LENGTHS, 4, pack=True)
    weights = {(segments[0][2], *scalars) for segments, scalars in unpacked(run(data, 4)[0])}
    assert weights == {("v", 2), ("neutral", 3), ("custom", 0.25), ("b", 1)}


def test_a_preprocessor_makes_the_fields_of_its_loss(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"text": "q"}])

    def made(fields, example):
        task = CustomTask(path, preprocessor=lambda row: example)
        return unpacked(Dataset(task, "train", LENGTHS).for_loss(fields).held_out_batches(BYTES))

    assert made(RANKING, {"query": "q", "positive": "p", "negatives": ("n",)}) == [(candidates("q", "p", "n"), [])]
    fields = Fields(("a", "b", "c"), ("gap",))
    answers = [(1, "q", "1"), (2, "q", "2"), (3, "q", "3")]
    assert made(fields, {"inputs": "q", "a": 1, "b": 2, "c": 3, "gap": -2}) == [(answers, [-2])]
    with pytest.raises(UserError, match=r"returned no 'rejected'\. Return {'inputs': \.\.\., 'chosen'"):
        made(PREFERENCE, {"inputs": "q", "chosen": "c"})


@pytest.mark.parametrize(
    ("fields", "change", "options", "message"),
    [
        (PAIR, {"w": -1}, {"weight_column": "w"}, r"a\.jsonl, line 2: the weight is -1, which is negative"),
        (PAIR, {"w": None}, {"weight_column": "w"}, "line 2: the weight is empty"),
        (PAIR, {"w": "1,000"}, {"weight_column": "w"}, "line 2: the weight is '1,000', not a number"),
        (PAIR, {"w": "nan"}, {"weight_column": "w"}, "line 2: the weight is 'nan', not a finite"),
        (PAIR, {}, {"weight_column": "wt"}, r"no column 'wt'.*\(correct WEIGHT_COLUMN\)"),
        (PREFERENCE, {"rejected": " "}, {}, "line 2: rejected is empty"),
        (PREFERENCE, {}, {"columns": {"chosen": "good"}}, "no column 'good'.*LOSS = 'cross_entropy'"),
        (PREFERENCE, {}, {"labels": ["no", "yes"]}, "LABELS is for the column 'targets'"),
        (PREFERENCE, {}, {"lengths": {"inputs": 8, "targets": 1}}, "TARGET_LENGTH is 1, which cannot hold"),
        (RANKING, {"negatives": ["p"]}, {}, "line 2: there is no negative"),
        (RANKING, {"negatives": "['a' 'b' ... 'z']"}, {}, "line 2: negatives begins as a list"),
        (RANKING, {"negatives": "[\u201ca\u201d, \u201cb\u201d]"}, {}, "line 2: negatives begins as a list"),
        (RANKING, {"negatives": '["a", "b", "cut sho'}, {}, "line 2: negatives begins as a list"),
        (RANKING, {}, {"template": "{document} for {query}"}, "as its last column"),
        (Fields(scalars=("reward",)), {}, {}, "no column 'reward'"),
    ],
)
def test_what_cannot_be_used_stops_with_its_place(tmp_path, fields, change, options, message):
    row = {"inputs": "i", "targets": "t", "chosen": "c", "rejected": "r", "w": 1, **QUERIES[0], "positive": "p"}
    with pytest.raises(UserError, match=message):
        dataset(write_jsonl(tmp_path / "a.jsonl", [row, row | change]), fields, **options).check(BYTES, "training")


def test_tasks_without_such_columns_refuse_the_loss():
    with pytest.raises(UserError, match="chosen and rejected, which the task mnli does not have"):
        Dataset(Mixture([TextToText("a"), Mnli("b")])).for_loss(PREFERENCE)
    with pytest.raises(UserError, match="WEIGHT_COLUMN is for"):
        SpanCorruption("a").weighted_by("w")


def test_a_query_is_held_out_whole_and_is_known_whatever_its_negatives(tmp_path):
    others = [row | {"negatives": "other"} for row in QUERIES]
    path = write_jsonl(tmp_path / "both.jsonl", QUERIES + others)
    training = dataset(path, RANKING, settings={"validation_fraction": 0.3})
    held_out = dataclasses.replace(training, held_out=True)
    counts = collections.Counter(example.inputs_text for example in held_out.examples(BYTES))
    assert set(counts.values()) == {2}
    training.require_held_out(held_out, BYTES)
    training = dataset(write_jsonl(tmp_path / "a.jsonl", [r | {"w": 2} for r in QUERIES]), RANKING, weight_column="w")
    with pytest.raises(UserError, match=r"is not held out: 100\.0%"):
        training.require_held_out(dataset(write_jsonl(tmp_path / "b.jsonl", others), RANKING), BYTES)


def test_auto_lengths_hold_all_the_candidates_of_a_query(tmp_path):
    rows = [{"query": "q", "positive": "p" * 470, "negatives": [letter * 470 for letter in "abc"]}] * 8
    settings = {"auto_lengths": ("inputs", "targets"), "auto_batch": True}
    data = dataset(write_jsonl(tmp_path / "a.jsonl", rows), RANKING, settings=settings)
    fitted = fit_training_data(data, BYTES, BatchRules(1, 1), None, whole=True)
    assert (fitted.lengths, fitted.batch_size) == ({"inputs": 2048, "targets": 8}, 8)
    fitted.tokenise(BYTES)
    assert "example 1 negatives: 'Query: q Document: aaa" in fitted.describe(BYTES, 2)


def test_ranking_metrics_equal_their_closed_forms():
    deep = [str(n) for n in range(12)]
    found = ranking.metrics(
        ["tie", "two", "two", "deep"],
        [["p", "n"], ["a", "x", "y"], ["b", "x", "z"], deep],
        [[1, 1], [9, 8, 1], [7, 8, 0], list(range(12))],
    )
    two = (1 + 1 / math.log2(4)) / (1 + 1 / math.log2(3))
    assert found == pytest.approx(
        {
            "mrr": 100 * (1 / 2 + 1 + 1 / 12) / 3,
            "mrr_at_10": 100 * (1 / 2 + 1) / 3,
            "ndcg": 100 * (1 / math.log2(3) + two + 1 / math.log2(13)) / 3,
            "ndcg_at_10": 100 * (1 / math.log2(3) + two) / 3,
            "queries": 3,
        }
    )
