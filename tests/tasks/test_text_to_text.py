import json

import numpy as np
import pytest

from t5x_te.data.vocabulary import SentencePieceVocabulary
from t5x_te.errors import UserError
from t5x_te.tasks import Mixture, TextToText, task_by_name
from t5x_te.tasks.dataset import Dataset
from t5x_te.tasks.text_to_text import fill_template
from tests.support.data import BYTES, pairs_in, texts, write_jsonl


def test_columns_are_mapped_by_name_and_through_templates(tmp_path):
    record = {"News Text": "a {b}", "note": None, "translation": {"en": "one", "de": "eins"}}
    path = write_jsonl(tmp_path / "a.jsonl", [record])
    assert pairs_in(path, columns={"inputs": "news_text", "targets": "translation.de"}) == [("a {b}", "eins")]
    templates = {
        "template": "{{{News Text}}}{note} to German: {translation.en}",
        "target_template": "{translation.de}!",
    }
    assert pairs_in(path, **templates) == [("{a {b}} to German: one", "eins!")]


def test_class_labels_become_words(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"inputs": "a", "targets": label} for label in (0, "1.0", "GOOD")])
    task = TextToText(path, labels=["bad", "good"], metric_names=["exact_match"])
    examples = list(Dataset(task).examples(BYTES))
    assert [example.targets_text for example in examples] == ["bad", "good", "good"]
    assert task.metrics(examples, ["bad", "bad", "so-so"]) == pytest.approx(
        {"exact_match": 100 / 3, "accuracy": 100 / 3, "macro_f1": 100 / 3, "unparseable": 1}
    )


def test_metrics_have_their_closed_forms_and_see_whole_references(tmp_path):
    task = TextToText(write_jsonl(tmp_path / "a.jsonl", [{"inputs": "a", "targets": "a b c d e f"}]))
    examples = list(Dataset(task, lengths={"inputs": 4, "targets": 4}).examples(BYTES))
    assert len(examples[0].targets) == 12
    assert task.metrics(examples, ["a b c d e x"]) == pytest.approx(
        {
            "exact_match": 0,
            "bleu": 100 * (5 / 6 * 4 / 5 * 3 / 4 * 2 / 3) ** 0.25,
            "chrf": 100 * (5 / 6 + 4 / 5 + 3 / 4 + 2 / 3 + 1 / 2 + 0) / 6,
            "rouge1": 500 / 6,
            "rouge2": 80,
            "rougeL": 500 / 6,
            "rougeLsum": 500 / 6,
        }
    )
    assert task.metrics(examples, ["a b c d e f\n"])["exact_match"] == 100


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: TextToText("d", template="summarize:"), "Put column names in braces"),
        (lambda: TextToText("d", template="{a} }"), "double any other brace"),
        (lambda: Dataset(TextToText("d", columns={"input": "a"})).found, "Did you mean 'inputs'"),
        (lambda: TextToText("d", metric_names=["blue"]), "Did you mean 'bleu'"),
        (lambda: TextToText("d", encoding="ansi"), "encoding is 'ansi'"),
        (lambda: Mixture([TextToText("a"), TextToText("b")]), "name of its own"),
        (lambda: Mixture([TextToText("a")], [1, 2]), "a number for each"),
        (lambda: Dataset(TextToText("a"), lengths={"inputs": 5}), "TASK_FEATURE_LENGTHS"),
        (lambda: task_by_name("glue_mnli_v2", tfds_data_dir="/no/such/folder"), "needs its data"),
    ],
)
def test_bad_settings_are_refused_at_once(make, message):
    with pytest.raises(UserError, match=message):
        make()


def test_list_indices_reach_into_chats_and_choices(tmp_path):
    messages = [{"role": "user", "content": "2+2?"}, {"role": "assistant", "content": "4"}]
    path = write_jsonl(tmp_path / "a.jsonl", [{"messages": messages, "choices": ["red", "blue"]}])
    assert pairs_in(path, columns={"inputs": "messages.0.content", "targets": "messages.-1.content"}) == [("2+2?", "4")]
    assert pairs_in(path, template="{messages.0.role}: {choices.0}", target_template="{choices.-1}") == [
        ("user: red", "blue")
    ]
    with pytest.raises(UserError, match=r"line 1: .*choices is a list of 2, with no entry '2'"):
        pairs_in(path, template="{choices.2}", target_template="{choices.0}")


def test_a_key_that_no_row_has_is_an_error_and_one_that_some_lack_is_empty(tmp_path):
    rows = [{"doc": doc, "q": "Q", "targets": "x"} for doc in ({"body": "B"}, {"body": "C", "title": "T"})]
    path = write_jsonl(tmp_path / "a.jsonl", rows)
    assert pairs_in(path, template="{q}{doc.title}") == [("Q", "x"), ("QT", "x")]
    with pytest.raises(UserError, match=r"none of the 2 row.s. has 'doc.bdoy': doc has no key 'bdoy', only 'body'"):
        Dataset(TextToText(path, template="{q} {doc.bdoy}")).check(BYTES)


def test_a_large_split_is_read_beyond_its_start_to_tell_a_misspelt_key_from_a_rare_one(tmp_path):
    rows = [{"doc": {"body": "B" * 100_000}, "targets": "x"}] * 100 + [{"doc": {"title": "T"}, "targets": "x"}]
    path = write_jsonl(tmp_path / "a.jsonl", rows)
    Dataset(TextToText(path, template="{doc.title} {doc.body}")).check(BYTES)
    with pytest.raises(UserError, match=r"none of the 101 row.s. has 'doc.titel'"):
        Dataset(TextToText(path, template="{doc.titel} {doc.body}{targets}")).check(BYTES)


def test_a_list_of_targets_trains_on_the_first_and_accepts_any(tmp_path):
    rows = [{"inputs": "a", "targets": ["one", "uno"]}, {"inputs": "b", "targets": "two"}]
    task = TextToText(write_jsonl(tmp_path / "a.jsonl", rows), list_targets="references", metric_names=["exact_match"])
    assert task.recipe() == "TextToText()"
    examples = list(Dataset(task).examples(BYTES))
    assert [example.targets_text for example in examples] == ["one", "two"]
    assert task.metrics(examples, ["uno", "dos"]) == {"exact_match": 50}


def test_a_list_of_tags_is_a_stop_until_it_is_called_a_sequence(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"inputs": ["in", "Oslo"], "targets": [0, 1]}])
    with pytest.raises(UserError, match="Set LIST_TARGETS"):
        pairs_in(path, template="{inputs.0}", skip_bad_rows=True)
    assert texts(TextToText(path, template="{inputs.0}"), targets_optional=True) == [("in", None)]
    task = TextToText(path, labels=["O", "LOC"], list_targets="sequence", metric_names=["exact_match"])
    [example] = Dataset(task).examples(BYTES)
    assert (example.inputs_text, example.targets_text) == ("in Oslo", "O LOC")
    assert task.metrics([example], ["O"]) == {"exact_match": 0}


def test_indentation_counts_in_exact_match_where_the_vocabulary_can_write_it(tmp_path):
    code = "if a:\n    b()\nc()"
    task = TextToText(write_jsonl(tmp_path / "a.jsonl", [{"inputs": "a", "targets": code}]))

    def score(vocabulary, prediction):
        return task.metrics(list(Dataset(task).examples(vocabulary)), [prediction])["exact_match"]

    assert score(BYTES, code) == 100
    assert score(BYTES, "if a:\n    b()\n    c()") == 0
    assert score(SentencePieceVocabulary("google-t5/t5-small"), "if a: b() c()") == 100


@pytest.mark.parametrize("row", [{"targets": "neutral"}, {"targets": None}, {"label": "good"}, {"targets": {"a": 1}}])
def test_skipping_is_not_advised_where_it_could_drop_a_class(row, tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"inputs": "a", "targets": 0}, {"inputs": "b"} | row])
    with pytest.raises(UserError, match=r"line 2.*(LABELS|COLUMNS)") as stopped:
        pairs_in(path, labels=["bad", "good"])
    assert "skip_bad_rows" not in str(stopped.value).lower()


TALK = [("system", "Be brief."), ("user", "A bird?"), ("assistant", "Wren."), ("user", "More?"), ("assistant", "Tit.")]
EXCHANGES = [
    ("system: Be brief.\nuser: A bird?", "Wren."),
    ("system: Be brief.\nuser: A bird?\nassistant: Wren.\nuser: More?", "Tit."),
]
MESSAGES = [{"role": role, "content": text} for role, text in TALK]
SHARE_GPT = {"system": "system", "user": "human", "assistant": "gpt"}


@pytest.mark.parametrize(
    "record",
    [
        {"messages": MESSAGES},
        {"Messages": json.dumps(MESSAGES)},
        {"system": "Be brief.", "messages": MESSAGES[1:]},
        {"messages": [{"role": role, "content": [{"type": "text", "text": text}]} for role, text in TALK]},
        {"conversations": [{"from": SHARE_GPT[role], "value": text} for role, text in TALK]},
    ],
)
def test_each_turn_of_the_assistant_follows_the_turns_before_it(record, tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [record])
    assert pairs_in(path) == EXCHANGES
    assert texts(TextToText(path), targets_optional=True) == EXCHANGES[-1:]
    assert fill_template("{inputs}", None, record) == EXCHANGES[-1][0]


def test_a_lone_question_is_plain_text_and_an_open_chat_can_be_continued(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"messages": MESSAGES[1:3]}])
    assert pairs_in(path, template="chat: {inputs}") == [("chat: A bird?", "Wren.")]
    assert fill_template("{inputs}", None, {"messages": MESSAGES[:4]}) == EXCHANGES[1][0]
    write_jsonl(path, [{"messages": [*MESSAGES[:2], MESSAGES[2] | {"weight": 0}, *MESSAGES[3:]]}])
    assert pairs_in(path) == EXCHANGES[1:]


@pytest.mark.parametrize(
    ("chat", "columns", "message"),
    [
        ("Hello", None, "not a list of turns"),
        ([{"speaker": "a", "text": "b"}], None, "turn 1 needs 'role'"),
        (MESSAGES[:2], None, "no answer from the assistant"),
        ([*MESSAGES, {"role": "asistant", "content": "a"}], None, "role of turn 6 is 'asistant'"),
        (MESSAGES, {"inputs": "messages.0.content", "targets": "messages.-1.content"}, "Set COLUMNS = None"),
    ],
)
def test_a_chat_that_would_be_mispaired_is_refused(chat, columns, message, tmp_path):
    with pytest.raises(UserError, match=message):
        pairs_in(write_jsonl(tmp_path / "a.jsonl", [{"messages": chat}]), columns=columns)


@pytest.mark.parametrize("columns", [None, {"targets": "output"}])
def test_alpacas_instruction_is_followed_by_its_input_if_it_has_one(columns, tmp_path):
    inputs = [{"input": "1, 2"}, {"input": ""}, {"input": None}, {}]
    rows = [{"instruction": "Add.", "output": "3"} | entry for entry in inputs]
    expected = ["Add.\n1, 2", "Add.", "Add.", "Add."]
    assert pairs_in(write_jsonl(tmp_path / "a.jsonl", rows), columns=columns) == [(text, "3") for text in expected]
    assert [fill_template("{inputs}", columns, row) for row in rows] == expected


def test_an_instruction_is_not_added_to_inputs_that_are_named(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"instruction": "Add.", "inputs": "1, 2", "targets": "3"}])
    assert pairs_in(path) == [("1, 2", "3")]
    path = write_jsonl(tmp_path / "b.jsonl", [{"instruction": "Add.", "input": "1, 2", "targets": "3"}])
    assert pairs_in(path, template="{inputs} {instruction}") == [("1, 2 Add.", "3")]


@pytest.mark.parametrize(
    ("template", "columns", "row"),
    [
        ("the {translation.en}", None, {"translation": {"en": "mill", "de": "Muehle"}}),
        ("the {inputs}", {"inputs": "translation.en", "targets": "x"}, {"translation": {"en": "mill"}}),
        ("the {text}", {"text": "review", "stars": "x"}, {"text": "mill"}),
        ("the {text}", {"text": "review"}, {"Review": "mill", "text": "other"}),
        ("the {inputs}", {"inputs": 1}, {0: "other", 1: "mill"}),
        ("the {words.-1}", None, {"words": np.array(["a", "mill"])}),
        ("{inputs}", None, {"inputs": ["the", "mill"], "targets": {"not": "text"}}),
    ],
)
def test_a_record_in_python_is_read_as_one_in_a_file(template, columns, row):
    assert fill_template(template, columns, row) == "the mill"


@pytest.mark.parametrize(("row", "message"), [({"b": 1}, "no column 'a.en'"), ({"a": {"de": "x"}}, "no key 'en'")])
def test_a_record_in_python_that_lacks_a_field_is_refused(row, message):
    with pytest.raises(UserError, match=message):
        fill_template("{a.en}", None, row)
