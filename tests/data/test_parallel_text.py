import gzip

import pytest

from t5x_te.data.prepared import write_shard
from t5x_te.errors import UserError
from t5x_te.tasks import SpanCorruption, TextToText
from t5x_te.tasks.dataset import Dataset
from tests.support.data import BYTES, pairs_in, run, targets_of, texts

ENGLISH = "[one] mill\ntwo mills\n"
GERMAN = "eine Mühle\nzwei Mühlen\n"
PAIRS = [("[one] mill", "eine Mühle"), ("two mills", "zwei Mühlen")]
LENGTHS = {"inputs": 32, "targets": 32}


def written(folder, files):
    folder.mkdir(exist_ok=True)
    for name, text in files.items():
        (folder / name).write_bytes(gzip.compress(text.encode()) if name.endswith(".gz") else text.encode())
    return folder


@pytest.mark.parametrize(
    ("source", "target", "columns"),
    [
        ("train.source", "train.target", None),
        ("train.src.gz", "train.tgt.gz", None),
        ("train.de-en.en", "train.de-en.de", {"inputs": "en", "targets": "de"}),
        ("news.eng_Latn", "news.deu_Latn", {"inputs": "eng_Latn", "targets": "deu_Latn"}),
    ],
)
def test_the_sides_are_paired_however_they_are_named(source, target, columns, tmp_path):
    written(tmp_path, {source: ENGLISH, target: GERMAN, "val.source": "a", "val.target": "b"})
    one, other = tmp_path / source, tmp_path / target
    for data_path in (tmp_path, tmp_path / "*", one, other, [one, other], {"train": one}):
        assert pairs_in(data_path, columns=columns) == PAIRS
    assert texts(TextToText(tmp_path), "validation") == [("a", "b")]


def test_the_direction_between_two_languages_is_not_guessed(tmp_path):
    with pytest.raises(UserError, match=r"the columns found are 'de', 'en' .set COLUMNS"):
        pairs_in(written(tmp_path, {"train.en": ENGLISH, "train.de": GERMAN}))


def test_line_counts_must_agree_before_any_record_is_given(tmp_path):
    written(tmp_path, {"train.source": ENGLISH + "three\n", "train.target": GERMAN})
    with pytest.raises(UserError, match=r"train\.source has 3 and .*train\.target has 2"):
        next(Dataset(TextToText(tmp_path, skip_bad_rows=True)).examples(BYTES, 1))
    (tmp_path / "train.target").unlink()
    with pytest.raises(UserError, match="one side of a parallel text"):
        pairs_in(tmp_path)
    assert len(texts(TextToText(tmp_path), targets_optional=True)) == 3


def test_blank_lines_shift_no_pair(tmp_path):
    written(tmp_path, {"a.src": "1\r\n\r\n\r\n4\u2028four\r\n\r\n\r\n", "a.tgt": "I \n\nIII\nIV"})
    with pytest.raises(UserError, match="line 3: inputs is empty"):
        pairs_in(tmp_path)
    assert pairs_in(tmp_path, skip_bad_rows=True) == [("1", "I"), ("4\u2028four", "IV")]


def test_one_side_is_plain_text_for_a_task_that_needs_no_more(tmp_path):
    written(tmp_path, {"test.en": ENGLISH, "test.de": GERMAN})
    assert texts(TextToText(tmp_path / "test.en"), targets_optional=True) == [(inputs, None) for inputs, _ in PAIRS]
    [source] = SpanCorruption(tmp_path / "test.de").find("train", None, False, False).sources
    assert [record.content for record in source.records()] == [{"text": GERMAN}]


@pytest.mark.parametrize("name", ["train.source", "train.target"])
def test_the_fingerprint_covers_each_side(name, tmp_path):
    def fingerprint():
        [source] = Dataset(TextToText(tmp_path / "data")).found.sources
        return source.fingerprint(tmp_path / "cache")

    written(tmp_path / "data", {"train.source": ENGLISH, "train.target": GERMAN})
    before = fingerprint()
    written(tmp_path / "data", {name: "a\nb\n"})
    assert fingerprint() != before


@pytest.mark.parametrize(
    ("files", "columns"),
    [
        ({"a.en": ENGLISH, "a.de": GERMAN}, {"inputs": "en", "targets": "de"}),
        ({"a.tsv": "".join(f"{inputs}\t{targets}\n" for inputs, targets in PAIRS)}, {"inputs": 0, "targets": 1}),
    ],
)
def test_a_prepared_folder_stands_in_for_files_with_no_header(files, columns, tmp_path):
    def dataset(folder, split="train"):
        return Dataset(TextToText(folder, columns=columns), split, LENGTHS, 2, shuffle=False)

    data = dataset(written(tmp_path / "data", files))
    output = written(tmp_path / "tokens", {})
    write_shard(output, data.tokens(BYTES).job(), "data", data.task.recipe(), {"validation": data.records()}, (0, 1))
    assert targets_of(run(dataset(output), 1)[0]) == GERMAN.splitlines()
    assert [(e.inputs_text, e.targets_text) for e in dataset(output, "validation").examples(BYTES)] == PAIRS
