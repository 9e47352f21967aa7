"""The `prepare` command, and the folders that it writes."""

import dataclasses
import json
import math
import os
import shutil
import signal
import subprocess
import sys

import pyarrow
import pytest

from t5x_te.data import tokenising
from t5x_te.data.prepared import PreparedFolder, write_shard
from t5x_te.data.vocabulary import ByteVocabulary
from t5x_te.errors import UserError
from t5x_te.tasks import SpanCorruption, TextToText
from t5x_te.tasks.dataset import Dataset
from t5x_te.tasks.inventory import inventory
from tests.support.configs import TINY, gin_flags
from tests.support.data import (
    BYTES,
    assert_same_batches,
    joined,
    numbered,
    read_jsonl,
    run,
    stamps_in,
    targets_of,
    texts,
    write_jsonl,
)

LENGTHS = {"inputs": 64, "targets": 16}

# The real command, but with small files and chunks. It is killed as it is about to finish the token file that is named,
# or a worker is, half-way through sending a result.
PREPARE = """
import os, signal, sys
from multiprocessing.connection import Connection
from t5x_te import prepare
from t5x_te.data import tokenising

tokenising.FILE_TOKENS, tokenising._CHUNK_CHARACTERS = 20_000, 8000
write, send, parent = tokenising.TokenFile.write, Connection._send, os.getpid()

def write_or_die(path, table):
    file = write(path, table)
    if path.name == sys.argv[1]:
        os.truncate(path, 100)
        os.kill(os.getpid(), signal.SIGKILL)
    return file

def send_or_die(connection, data):
    if sys.argv[1] == "worker" and os.getpid() != parent:
        send(connection, data[: len(data) // 2])
        os.kill(os.getpid(), signal.SIGKILL)
    send(connection, data)

tokenising.TokenFile.write, Connection._send = write_or_die, send_or_die
prepare.main(sys.argv[2:])
"""


def prepare(task, data, output, *more, dies_at="", **macros):
    flags = gin_flags(TINY, "gin_configs/runs/pretrain.gin", f"gin_configs/tasks/{task}.gin", DATA_PATH=data, **macros)
    command = [sys.executable, "-c", PREPARE, dies_at, *flags, *([f"--output={output}"] if output else []), *more]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


def write_here(source, output, shard=(0, 1), splits=()):
    """What the command does, in this process."""
    task = TextToText(source)
    output.mkdir(exist_ok=True)
    job = Dataset(task, "train", LENGTHS).tokens(BYTES).job()
    copies = {split: Dataset(task, split).records() for split in splits}
    write_shard(output, job, source.name, task.recipe(), copies, shard)


@pytest.fixture
def folders(tmp_path):
    """Three source files, and the folder that two shards have prepared of them."""
    for file in range(3):
        write_jsonl(tmp_path / f"data/train-{file}.jsonl", numbered(range(100 * file + 100, 100 * file + 200)))
    for index in range(2):
        write_here(tmp_path / "data", tmp_path / "out", (index, 2))
    return tmp_path / "data", tmp_path / "out"


def all_targets(folder):
    return targets_of(run(Dataset(TextToText(folder), "train", LENGTHS, 300, shuffle=False), 1)[0])


def test_an_edit_of_the_same_size_costs_only_its_own_file(folders):
    source, output = folders
    before, status = stamps_in(output), (source / "train-2.jsonl").stat()
    (source / "train-2.jsonl").write_text((source / "train-2.jsonl").read_text().replace('"399"', '"999"'))
    os.utime(source / "train-2.jsonl", ns=(status.st_atime_ns, status.st_mtime_ns))
    write_here(source, output, (0, 2))
    assert dict(stamps_in(output).items() - before.items()).keys() == {"tokens-00002-00000.arrow"}
    assert all_targets(output) == [*map(str, range(100, 399)), "999"]


def test_a_damaged_token_file_is_refused_by_training_and_made_again_by_prepare(folders):
    source, output = folders
    file = output / "tokens-00001-00000.arrow"
    file.write_bytes(file.read_bytes().replace(b"{\0{\0", b"{\0|\0", 1))
    with pytest.raises(UserError, match=r"tokens-00001-00000\.arrow is cut off or damaged"):
        all_targets(output)
    write_here(source, output, (1, 2))
    assert all_targets(output) == all_targets(source)


def test_a_copied_folder_is_checked_and_accepted(folders, tmp_path):
    assert all_targets(shutil.copytree(folders[1], tmp_path / "copy")) == all_targets(folders[0])


def test_other_files_do_not_replace_a_prepared_folder(folders):
    source, output = folders
    (source / "train-2.jsonl").rename(source / "train-7.jsonl")
    with pytest.raises(UserError, match="prepared with another source"):
        write_here(source, output, (0, 2))


def test_an_unfinished_folder_keeps_its_tokens_from_other_files_but_takes_a_correction(tmp_path, monkeypatch):
    monkeypatch.setattr(tokenising, "_CHUNK_CHARACTERS", 500)
    write_jsonl(tmp_path / "a/train-0.jsonl", numbered(range(200)))
    write_jsonl(tmp_path / "a/train-1.jsonl", [*numbered(range(200, 299)), {"inputs": "x"}])
    write_jsonl(tmp_path / "b/train.jsonl", numbered(range(9)))
    with pytest.raises(UserError, match="line 100"):
        write_here(tmp_path / "a", tmp_path / "out")
    before = stamps_in(tmp_path / "out")
    with pytest.raises(UserError, match="prepared with another source"):
        write_here(tmp_path / "b", tmp_path / "out")
    write_jsonl(tmp_path / "a/train-1.jsonl", numbered(range(200, 300)))
    write_here(tmp_path / "a", tmp_path / "out")
    assert stamps_in(tmp_path / "out").items() > before.items()


@pytest.mark.parametrize("name", ["train.jsonl", "train-0.jsonl"])
def test_a_failed_attempt_leaves_no_split_to_other_data_and_none_that_is_taken_for_data(tmp_path, name):
    write_jsonl(tmp_path / "a/train.jsonl", numbered(range(9)))
    write_jsonl(tmp_path / "a/validation.jsonl", numbered(range(9)))
    write_jsonl(tmp_path / "a/test.jsonl", [{"inputs": "x"}])
    output = tmp_path / "a/tokens"
    with pytest.raises(UserError, match=r"test\.jsonl"):
        write_here(tmp_path / "a", output, splits=["validation", "test"])
    assert (output / "evaluation-0.jsonl.gz").exists()
    assert not any("evaluation" in other for other in Dataset(TextToText(tmp_path / "a")).found.others)
    write_here(write_jsonl(tmp_path / "b" / name, numbered(range(5))).parent, output)
    assert not PreparedFolder.open(output).manifest.copies


def test_a_folder_keeps_its_splits_through_a_correction_but_not_for_other_data_in_files_of_the_same_names(tmp_path):
    output = tmp_path / "out"
    write_jsonl(tmp_path / "a/validation.jsonl", numbered(range(9)))
    for source, rows, splits, kept in [("a", 5, ["validation"], 1), ("a", 6, [], 1), ("b", 7, [], 0)]:
        write_here(write_jsonl(tmp_path / source / "train.jsonl", numbered(range(rows))).parent, output, splits=splits)
        assert len(PreparedFolder.open(output).manifest.copies) == kept


@pytest.mark.parametrize(
    ("sound", "changed"),
    [
        ('"tokens-00000-00000.arrow"', '"../out/tokens-00000-00000.arrow"'),
        ('"tokens-00000-00000.arrow"', '"/tokens-00000-00000.arrow"'),
        ('"copies": {}', '"copies": {"validation": "../data/train-0.jsonl"}'),
        ('"copies": {}', '"copies": []'),
        ('"entries": 100', '"entries": "100"'),
        ('"entries": 100', '"entries": -100'),
        ('"num_shards": 2', '"num_shards": 1000000000000'),
        ('"name": "data"', '"name": {"MODEL_DIR": "elsewhere"}'),
    ],
)
def test_a_manifest_gives_only_its_own_fields_and_files(folders, sound, changed):
    path = folders[1] / "prepared-00000-of-00002.json"
    assert sound in path.read_text()
    path.write_text(path.read_text().replace(sound, changed))
    with pytest.raises(UserError, match=r"prepared-00000-of-00002\.json( is cut off, damaged|, .* and must be)"):
        PreparedFolder.open(folders[1])


def test_a_field_that_a_manifest_adds_reaches_nothing(folders):
    path = folders[1] / "prepared-00000-of-00002.json"
    path.write_text(path.read_text().replace('"name": "data"', '"name": "data", "extra": "planted"'))
    assert "planted" not in repr(inventory([Dataset(TextToText(folders[1]))]))


def test_a_strict_run_refuses_stored_examples_that_are_too_long_before_its_first_batch(folders):
    data = Dataset(TextToText(folders[1]), "train", {"inputs": 27, "targets": 16}, strict=True)
    with pytest.raises(UserError, match=r"truncated at 27 tokens.*STRICT_DATA"):
        data.tokenise(BYTES)


@pytest.mark.slow
def test_a_killed_worker_ends_the_command_and_without_an_output_it_fills_the_cache(tmp_path):
    path = write_jsonl(tmp_path / "train.jsonl", numbered(range(900)))
    killed = prepare("text_to_text", path, None, dies_at="worker", DATA_CACHE_DIR=tmp_path / "cache")
    assert killed.returncode == 2
    assert "A tokenising process was killed" in killed.stderr
    done = prepare("text_to_text", path, None, DATA_CACHE_DIR=tmp_path / "cache")
    assert done.returncode == 0, done.stderr
    before = stamps_in(tmp_path)
    Dataset(TextToText(path), "train", LENGTHS, cache_dir=str(tmp_path / "cache")).tokenise(BYTES)
    assert stamps_in(tmp_path) == before != {}


@pytest.mark.slow
def test_an_output_that_holds_the_source_is_refused_untouched(tmp_path):
    path = write_jsonl(tmp_path / "data/train.jsonl", numbered(range(9)))
    assert f"holds {path}, which is to be read" in prepare("text_to_text", path, tmp_path).stderr
    assert list(tmp_path.rglob("*")) == [path.parent, path]


def stored_text(folder):
    files = sorted(folder.glob("*.arrow"))
    return [BYTES.decode(ids) for file in files for ids in pyarrow.ipc.open_file(file).read_all()["text"].to_pylist()]


@pytest.mark.slow
def test_a_corpus_is_prepared_in_shards_through_a_kill_and_then_trained_on(tmp_path):
    documents = [[f"file {file} text {n} " * (1 + n % 20) for n in range(400)] for file in range(3)]
    for file, own in enumerate(documents):
        write_jsonl(tmp_path / f"text/train-{file}.jsonl.gz", [{"text": text} for text in own])
    write_jsonl(tmp_path / "text/dev.jsonl", [{"text": "held out"}])
    output, shard = tmp_path / "tokens", ("span_corruption", tmp_path / "text", tmp_path / "tokens", "--num_shards=2")
    data = Dataset(SpanCorruption(output), "train", LENGTHS, 8)

    assert prepare(*shard, "--shard_id=0", dies_at="tokens-00000-00002.arrow").returncode == -signal.SIGKILL
    with pytest.raises(UserError, match=r"not completely prepared.*--shard_id 0, 1 of 2"):
        data.check(BYTES)
    first = (output / "tokens-00000-00001.arrow").stat().st_mtime_ns
    for index in range(2):
        done = prepare(*shard, f"--shard_id={index}")
        assert done.returncode == 0, done.stderr
    assert (output / "tokens-00000-00001.arrow").stat().st_mtime_ns == first
    assert stored_text(output) == documents[0] + documents[1] + documents[2]

    data.check(BYTES)
    unbroken = run(dataclasses.replace(data, task=SpanCorruption(tmp_path / "text")), 6)[0]
    assert_same_batches(joined(run(data, 3, 2, run(data, 3)[1])[0], 2), unbroken[3:])
    inputs = " ".join(BYTES.decode(row) for batch in unbroken for row in batch["encoder_input_tokens"])
    assert all(f"file {file}" in inputs for file in range(3))
    assert texts(data.task, "validation") == texts(SpanCorruption(tmp_path / "text"), "validation")
    with pytest.raises(UserError, match="another vocabulary"):
        data.check(ByteVocabulary(extra_ids=7))
    (output / "tokens-00001-00000.arrow").write_bytes(b"ARROW1")
    with pytest.raises(UserError, match=r"tokens-00001-00000\.arrow is cut off"):
        run(dataclasses.replace(data), 1)


@pytest.mark.slow
def test_preparing_again_takes_up_corrections_to_either_split(tmp_path):
    def attempt(train, validation):
        for name, target in (("train", train), ("dev", validation)):
            (tmp_path / f"{name}.json").write_text(json.dumps([{"inputs": 0.5, "targets": target}]))
        return prepare("text_to_text", tmp_path, tmp_path / "tokens")

    assert "dev.json, record 1: targets is empty" in attempt("first", "").stderr
    for validation in ("old", "new"):
        done = attempt("second", validation)
        assert done.returncode == 0, done.stderr
    assert read_jsonl(tmp_path / "tokens/evaluation-0.jsonl.gz") == [{"inputs": 0.5, "targets": "new"}]
    assert targets_of(run(Dataset(TextToText(tmp_path / "tokens"), "train", LENGTHS), 1)[0]) == ["second"]


@pytest.mark.slow
def test_prepared_examples_are_those_of_their_files_and_keep_their_settings(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"inputs": f"q{n}", "targets": str(n)} for n in range(900)])
    done = prepare("text_to_text", path, tmp_path / "out", TEMPLATE="say {inputs}", VALIDATION_FRACTION=0.1)
    assert done.returncode == 0, done.stderr
    plain, ready = (
        Dataset(TextToText(source, template="say {inputs}"), "train", LENGTHS, 16, True, validation_fraction=0.1)
        for source in (path, tmp_path / "out")
    )
    assert_same_batches(run(ready, 4, positions=run(plain, 5)[1])[0], run(plain, 9)[0][5:])
    held = [texts(data.task, validation_fraction=0.1, held_out=True) for data in (plain, ready)]
    assert held[0] == held[1]
    assert len(held[0]) + sum(file.entries for file in ready.prepared.files) == 900
    assert math.isclose(len(held[0]), 90, abs_tol=30)
    with pytest.raises(UserError, match=r"prepared for TextToText\(template='say \{inputs\}'\)"):
        dataclasses.replace(ready, task=TextToText(tmp_path / "out")).check(BYTES)
    with pytest.raises(UserError, match="has no split 'train', only 'train less the 10% held out'"):
        dataclasses.replace(ready, validation_fraction=0).check(BYTES)
