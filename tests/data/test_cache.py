"""The cache into which `train` tokenises."""

import collections
import dataclasses
import errno
import fcntl
import logging
import os
import shutil
import signal
import socket
import stat
import threading

import filelock
import pytest
import tokenizers

from t5x_te.data import cache, fingerprint, index, tokenising
from t5x_te.data.readers import DataFile
from t5x_te.data.tokenizer import from_files, from_folder
from t5x_te.data.vocabulary import ByteVocabulary
from t5x_te.errors import UserError
from t5x_te.parallel.preemption import StoppedBeforeTraining, StopSignals
from t5x_te.parallel.watchdog import Watchdog
from t5x_te.tasks import CustomTask, SpanCorruption, TextToText
from t5x_te.tasks.dataset import Dataset
from tests.support.data import BYTES, assert_same_batches, numbered, run, stamps_in, targets_of, write_jsonl
from tests.support.launching import run_ranks

LENGTHS = {"inputs": 64, "targets": 16}


@pytest.fixture
def data(tmp_path):
    for file in range(3):
        write_jsonl(tmp_path / f"data/train-{file}.jsonl", numbered(range(100 * file + 100, 100 * file + 200)))
    task = TextToText(tmp_path / "data")
    return Dataset(task, "train", LENGTHS, 300, shuffle=False, cache_dir=str(tmp_path / "cache"))


def first_targets(data, **changes):
    """As a new start would find them."""
    return targets_of(run(dataclasses.replace(data, **changes), 1)[0])


def test_long_tokenising_says_what_it_costs_and_how_to_do_it_ahead(data, caplog, monkeypatch):
    caplog.set_level(logging.INFO, "t5x_te")
    monkeypatch.setattr(tokenising, "_BRIEF_SECONDS", 0)
    first_targets(data)
    assert "1 MB of disk. It is done once. `t5x-te prepare` with the same flags" in caplog.text


def test_a_second_start_tokenises_nothing_even_if_the_data_has_moved(data, tmp_path, caplog):
    caplog.set_level(logging.INFO, "t5x_te")
    assert first_targets(data) == list(map(str, range(100, 400)))
    assert "Tokenising 3 file(s) of text_to_text (train)" in caplog.messages
    before = stamps_in(tmp_path)
    caplog.clear()
    moved = TextToText((tmp_path / "data").rename(tmp_path / "moved"))
    assert first_targets(data, task=moved, lengths={"inputs": 32, "targets": 8}) == list(map(str, range(100, 400)))
    assert stamps_in(tmp_path) == before
    assert not caplog.text


def test_an_edit_or_damage_costs_only_its_own_file(data, tmp_path):
    first_targets(data)
    before = stamps_in(tmp_path)
    path = tmp_path / "data/train-1.jsonl"
    path.write_text(path.read_text().replace('"200"', '"999"'))
    assert first_targets(data)[100] == "999"
    [(name, _)] = stamps_in(tmp_path).items() - before.items()
    [file] = tmp_path.rglob(name)
    file.write_bytes(file.read_bytes().replace(b"<\0<\0<\0", b";\0;\0;\0"))
    assert first_targets(data)[100] == "999"
    assert stamps_in(tmp_path).items() >= before.items()


def test_other_settings_get_other_tokens(data):
    first_targets(data)
    assert first_targets(data, task=TextToText(data.task.data_path, target_template="n{targets}"))[0] == "n100"
    assert len(set(first_targets(data, validation_fraction=0.5))) < 300


def test_each_vocabulary_has_its_own_tokens(data, tmp_path):
    data.tokenise(BYTES)
    data.tokenise(ByteVocabulary(extra_ids=7))
    assert len(stamps_in(tmp_path)) == 6


def test_a_change_that_the_users_function_does_not_show_is_noticed(data):
    renamed = {}

    def preprocess(row):
        return row | {"targets": renamed.get(row["targets"], row["targets"])}

    task = CustomTask(data.task.data_path, preprocessor=preprocess)
    assert first_targets(data, task=task)[-1] == "399"
    renamed["399"] = "last"
    assert first_targets(data, task=task)[-1] == "last"


def test_skipped_records_are_reported_at_every_start_and_never_by_a_run_that_does_not_skip(data, tmp_path, caplog):
    write_jsonl(tmp_path / "data/train-3.jsonl", [{"inputs": "a", "targets": ""}])
    for _ in range(2):
        caplog.clear()
        first_targets(data, task=TextToText(data.task.data_path, skip_bad_rows=True))
        assert "skipped 1 bad row(s)" in caplog.text
        assert "train-3.jsonl, line 1" in caplog.text
    with pytest.raises(UserError, match=r"train-3\.jsonl, line 1: targets is empty"):
        first_targets(data)


def test_a_file_is_hashed_once_and_again_when_it_changes(tmp_path):
    path, hashed = tmp_path / "a", []

    def compute(path):
        hashed.append(path.read_text())
        return hashed[-1]

    for text in ("one", "two"):
        path.write_text(text)
        os.utime(path, (len(hashed), len(hashed)))
        assert [fingerprint.file_hash(path, tmp_path, compute) for _ in range(2)] == [text] * 2
    assert hashed == ["one", "two"]


def test_the_cache_is_private_and_is_not_taken_for_data(data, tmp_path):
    inside = tmp_path / "data/scratch"
    inside.mkdir(mode=0o755)
    assert first_targets(data, cache_dir=str(inside)) == first_targets(data, cache_dir=str(inside))
    assert stat.S_IMODE((inside / "t5x-te-data").stat().st_mode) == 0o700
    assert len(dataclasses.replace(data).found.sources) == 3


def test_auto_is_in_the_users_cache_folder(tmp_path, monkeypatch):
    monkeypatch.delenv("T5X_TE_DATA_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert cache.open_cache("auto") == tmp_path / "t5x-te/data"


def test_a_cache_that_cannot_be_written_or_is_too_small_stops_the_run_first(data, tmp_path, monkeypatch):
    with pytest.raises(UserError, match=r"Not a directory\). Set DATA_CACHE_DIR"):
        first_targets(data, cache_dir=str(tmp_path / "data/train-0.jsonl"))
    usage = shutil.disk_usage(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=10_000))
    with pytest.raises(UserError, match="Free some space, or set DATA_CACHE_DIR"):
        first_targets(data)
    assert not stamps_in(tmp_path)


def test_files_that_are_still_to_be_downloaded_count_against_the_disk(data, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    usage = shutil.disk_usage(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=3_010_000))
    monkeypatch.setattr(DataFile, "bytes_to_download", lambda _: 10**6)
    with pytest.raises(UserError, match=r"The downloads and tokens of .* set HF_HOME or DATA_CACHE_DIR"):
        first_targets(data)


def test_the_estimate_of_the_disk_is_near_what_is_written(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl.gz", [{"text": f"text {n} " * 100} for n in range(3000)])
    data = Dataset(SpanCorruption(path), "train", LENGTHS, cache_dir=str(tmp_path))
    data.tokenise(BYTES)
    written = sum(file.stat().st_size for file in tmp_path.rglob("*.arrow"))
    estimate = data.tokens(BYTES).job().estimate_cost(0).disk_bytes * path.stat().st_size
    assert estimate == pytest.approx(written, rel=0.2)


def test_a_file_that_another_process_is_at_is_left_to_it_until_that_lets_go(data, tmp_path):
    first_targets(data)
    record = sorted(tmp_path.rglob("tokens-*.json"))[0]
    record.unlink()
    other = filelock.SoftFileLease(record.with_suffix(".lease"), lease_duration=cache._LEASE_SECONDS)
    other.acquire()

    def beat(what):
        if "waiting for 1 file(s)" in what:
            assert not record.exists()
            other.release()

    with Watchdog(0) as watchdog:
        watchdog.beat = beat
        assert first_targets(data) == list(map(str, range(100, 400)))
    assert not other.is_locked


def test_the_lease_of_a_process_that_died_on_another_node_runs_out(data, tmp_path, monkeypatch):
    first_targets(data)
    record = sorted(tmp_path.rglob("tokens-*.json"))[0]
    record.unlink()
    monkeypatch.setattr(cache, "_LEASE_SECONDS", 0.2)
    lease = record.with_suffix(".lease")
    with filelock.SoftFileLease(lease, lease_duration=0.2):
        left = lease.read_text()
    assert socket.gethostname() in left
    lease.write_text(left.replace(socket.gethostname(), "another-node"))
    assert first_targets(data) == list(map(str, range(100, 400)))
    assert not lease.exists()


def test_a_file_system_without_locks_will_do(data, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", refuse)
    assert first_targets(data) == list(map(str, range(100, 400)))


@pytest.mark.parametrize("is_custom", [False, True])
@pytest.mark.parametrize("moment", ["announce", "_write"])
def test_a_file_that_changes_after_it_was_hashed_is_not_cached_as_what_it_was(data, monkeypatch, moment, is_custom):
    path = data.task.data_path / "train-0.jsonl"
    original = path.read_text()
    task = CustomTask(path, preprocessor=lambda row: row) if is_custom else TextToText(path)
    method = getattr(tokenising.TokenisingJob, moment)

    def then_edit(*arguments):
        method(*arguments)
        path.write_text(original.replace('"199"', '"999"'))

    with monkeypatch.context() as patch:
        patch.setattr(tokenising, "FILE_TOKENS", 500)
        patch.setattr(tokenising, "_CHUNK_CHARACTERS", 500)
        patch.setattr(tokenising.TokenisingJob, moment, then_edit)
        with pytest.raises(UserError, match=r"train-0\.jsonl has changed since this command began"):
            first_targets(data, task=task)
    assert not list(path.parents[1].rglob("tokens-*.json"))
    path.write_text(original)
    assert first_targets(data, task=task)[99] == "199"


def test_running_text_is_not_tokenised_again_for_another_length(tmp_path):
    task = SpanCorruption(write_jsonl(tmp_path / "a.jsonl", [{"text": "some words " * 99}]))
    for length in (128, 2048):
        Dataset(task, "train", {"inputs": length, "targets": 512}, cache_dir=str(tmp_path)).tokenise(BYTES)
    assert len(list(tmp_path.rglob("*.arrow"))) == 1


def test_a_signal_ends_hashing_and_the_users_preprocessing(data, tmp_path):
    path = write_jsonl(tmp_path / "long.jsonl", numbered(range(2000)))
    seen = []

    def preprocess(row):
        seen.append(row)
        signal.raise_signal(signal.SIGTERM)
        return row

    with StopSignals():
        with pytest.raises(StoppedBeforeTraining, match="preemption"):
            dataclasses.replace(data, task=CustomTask(path, preprocessor=preprocess)).tokenise(BYTES)
        with pytest.raises(StoppedBeforeTraining):
            fingerprint.hash_bytes(path)
    assert 0 < len(seen) < 1000


# Each process has a cache of its own, and takes a minute to fill it. Only the second is signalled.
SIGNALLED = """
import signal, sys, time
import jax
address, path, rank = sys.argv[1:]
jax.distributed.initialize(address, 2, int(rank), cluster_detection_method="deactivate")
from t5x_te.data import cache, tokenising
from t5x_te.data.vocabulary import ByteVocabulary
from t5x_te.parallel.preemption import StoppedBeforeTraining, StopSignals
from t5x_te.tasks import TextToText
from t5x_te.tasks.dataset import Dataset

def after_chunk(_):
    if rank == "1":
        signal.raise_signal(signal.SIGTERM)
    time.sleep(0.2)

tokenising.feed_watchdog = after_chunk
tokenising._CHUNK_CHARACTERS = 1
tokenising.TokenisingJob.announce = lambda job, *_: print(job.workers, "threads")
cache.available_cores = lambda: 7
data = Dataset(TextToText(path), "train", {"inputs": 64, "targets": 16}, cache_dir=f"{path}-{rank}")
with StopSignals():
    try:
        data.tokenise(ByteVocabulary())
    except StoppedBeforeTraining as stop:
        print(stop)
"""


@pytest.mark.slow
def test_one_file_gets_all_the_cores_of_a_process_and_a_signal_to_one_process_stops_all(tmp_path):
    codes, outputs, errors = run_ranks(SIGNALLED, 2, write_jsonl(tmp_path / "a.jsonl", numbered(range(300))))
    assert codes == [0, 0], errors
    assert all("7 threads\npreemption" in output for output in outputs)
    assert not stamps_in(tmp_path)


def test_runs_that_start_together_tokenise_each_file_once(data, monkeypatch):
    written, write = collections.Counter(), tokenising.TokenFile.write
    monkeypatch.setattr(tokenising.TokenFile, "write", lambda path, table: written.update([path]) or write(path, table))
    runs = [threading.Thread(target=dataclasses.replace(data).tokenise, args=[BYTES]) for _ in range(3)]
    for thread in runs:
        thread.start()
    for thread in runs:
        thread.join()
    assert list(written.values()) == [1, 1, 1]


def test_examples_of_running_text_do_not_depend_on_how_the_tokens_are_stored(tmp_path, monkeypatch):
    for file in range(3):
        write_jsonl(tmp_path / f"text/{file}.jsonl", [{"text": f"{file} and {n} " * 20} for n in range(100)])
    monkeypatch.setattr(tokenising, "_CHUNK_CHARACTERS", 2000)
    monkeypatch.setattr(index, "SEGMENT_TOKENS", 7000)
    batches = []
    for tokens in (1 << 24, 3000):
        monkeypatch.setattr(tokenising, "FILE_TOKENS", tokens)
        data = Dataset(SpanCorruption(tmp_path / "text"), "train", LENGTHS, 900, cache_dir=str(tmp_path / str(tokens)))
        batches.append(run(data, 1)[0])
    assert_same_batches(*batches)


def test_two_readings_of_one_tokenizers_files_do_not_share_tokens(tmp_path):
    """An earlier release's checkpoint holds the files as they stand; a folder gets the tokens that it names."""
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<pad>": 0, "</s>": 1, "<unk>": 2, "a": 3}, "<unk>"))
    files = {"tokenizer.json": words.to_str().encode(), "tokenizer_config.json": b'{"mask_token": "<mask>"}'}
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    stored, opened = from_files(files, "words"), from_folder(tmp_path, "words", {})
    assert stored.digest == opened.digest
    task = TextToText(write_jsonl(tmp_path / "rows.jsonl", [{"inputs": "<mask>", "targets": "a"}]))
    for vocabulary, expected in ((stored, 2), (opened, 4)):
        data = Dataset(task, "train", LENGTHS, allow_data_loss=True, cache_dir=str(tmp_path / "cache"))
        with data.train_batches(vocabulary, 0) as batches:
            assert next(batches)["encoder_input_tokens"][0, 0] == expected
