"""What earlier releases stored goes on. tests/support/released_data.py made the archive with those releases."""

import importlib.util
import json
import shutil
from pathlib import Path

import pytest

from t5x_te.data import index, tokenising, upgrade
from t5x_te.data.prepared import write_shard
from t5x_te.errors import UserError
from tests.support.data import BYTES, assert_same_batches, run, stamps_in
from tests.support.released_data import BATCH_SIZE, INDEXED, SEED, STREAMED, dataset, digests_of, numbers_in

NEEDS_SEQIO = [pytest.mark.slow, pytest.mark.skipif(not importlib.util.find_spec("seqio"), reason="needs seqio")]


@pytest.fixture(autouse=True)
def released(tmp_path, monkeypatch, caplog):
    caplog.set_level("INFO", "t5x_te")
    shutil.unpack_archive(Path(__file__).with_name("released_data.zip"), tmp_path)
    monkeypatch.chdir(tmp_path)


def saved_by(release, name):
    return json.loads(Path(f"{release}.json").read_text())[name]


@pytest.mark.parametrize("name", INDEXED)
def test_an_indexed_run_goes_on_with_its_very_next_batches(name, caplog, monkeypatch):
    names, processes, _, settings = INDEXED[name]
    saved = saved_by("aa9a395", name)
    if name == "running text in several segments":
        monkeypatch.setattr(index, "SEGMENT_TOKENS", 25_000)
        monkeypatch.setattr(tokenising, "_CHUNK_CHARACTERS", 4000)
    data = dataset(names, **settings, cache_dir="cache")
    assert digests_of(run(data, 25, processes, saved["positions"], SEED)[0]) == saved["next_batches"]
    assert "since the checkpoint" not in caplog.text


@pytest.mark.parametrize("release", ["69b5f78", "aa9a395"])
@pytest.mark.parametrize("name", [pytest.param(n, marks=NEEDS_SEQIO if n == "seqio" else []) for n in STREAMED])
def test_a_streamed_run_finishes_its_epoch_with_no_record_lost(name, release, caplog):
    names, processes, steps, settings = STREAMED[name]
    saved = saved_by(release, name)
    data = dataset(names, **settings, resumed=True)
    records = 600 if name == "running text" else 3000
    seen = set(saved["seen"])
    after = set()
    with data.train_batches(BYTES, SEED) as batches:
        batches.seek(saved["positions"])
        while len(seen | after) < records:
            after |= numbers_in([next(batches)])
            assert batches.epochs() < steps * BATCH_SIZE // 3000 + 1.2
    # A window holds about 120 of these records, and a group of sequences that was under way is repeated too.
    assert len(seen & after) < processes * (120 + (500 if settings.get("pack") else 128)) + BATCH_SIZE
    assert 0.3 < len(seen) / records < 0.9
    assert "since the checkpoint" not in caplog.text


def test_the_rest_of_that_epoch_is_saved_and_resumed_exactly_and_whole_epochs_follow():
    data = dataset(["many"])
    positions = saved_by("69b5f78", "more files than are read at once")["positions"]
    unbroken, [last] = run(data, 250, 1, positions, SEED)
    assert_same_batches(run(data, 240, 1, run(data, 10, 3, positions, SEED)[1], SEED)[0], unbroken[10:])
    assert "remainder" not in last["states"][0]
    assert len(numbers_in(unbroken[50:])) == 3000


def test_a_streamed_run_that_stopped_at_a_bad_record_gives_the_corrected_file_a_whole_epoch(caplog):
    saved = saved_by("aa9a395", "with skipped records")
    Path("gaps.csv").write_text(Path("gaps.csv").read_text().replace("no target,", "no target,none"))
    assert numbers_in(run(dataset(["gaps.csv"]), 167, 1, saved["positions"], SEED)[0]) >= set(range(3000))
    assert "a whole new epoch starts" in caplog.text


def test_data_too_large_to_compare_keeps_its_place(monkeypatch):
    monkeypatch.setattr(upgrade, "_MOST_TOKENS_COMPARED", 10)
    saved = saved_by("aa9a395", "packed")
    assert digests_of(run(dataset(["many"], pack=True), 25, 2, saved["positions"], SEED)[0]) == saved["next_batches"]


def test_other_files_start_a_whole_epoch(caplog):
    positions = saved_by("69b5f78", "one file")["positions"]
    assert len(numbers_in(run(dataset(["many"]), 125, 1, positions, SEED)[0])) == 3000
    assert "a whole new epoch starts" in caplog.text


def test_preparing_again_leaves_an_earlier_folder_as_it_is_unless_its_source_has_changed(tmp_path):
    def prepare():
        data = dataset(["text"])
        write_shard(Path("prepared"), data.tokens(BYTES).job(), "text", data.task.recipe(), {}, (0, 2))

    before = stamps_in(tmp_path)
    prepare()
    Path("text/train-0.jsonl").write_text(Path("text/train-0.jsonl").read_text().replace("<0>", "<1>"))
    with pytest.raises(UserError, match="prepared with another source"):
        prepare()
    assert stamps_in(tmp_path) == before


def test_an_unfinished_earlier_folder_gets_one_message_from_training_and_from_prepare():
    Path("prepared/prepared-00001-of-00002.json").unlink()
    message = r"not completely prepared.* Run `prepare` with a new --output"
    with pytest.raises(UserError, match=message):
        dataset(["prepared"]).check(BYTES)
    data = dataset(["text"])
    with pytest.raises(UserError, match=message):
        write_shard(Path("prepared"), data.tokens(BYTES).job(), "text", data.task.recipe(), {}, (1, 2))


@pytest.mark.parametrize("change", ["edited", "reordered"])
def test_an_indexed_run_notices_other_data_of_the_same_size(change, caplog):
    first = Path("many/train-0.jsonl")
    if change == "edited":
        first.write_text(first.read_text().replace("<0>", "<1>"))
    else:
        first.rename("many/train-20.jsonl")
    run(dataset(["many"], pack=True), 1, 2, saved_by("aa9a395", "packed")["positions"], SEED)
    assert (
        "The data of text_to_text (train) has changed since the checkpoint, so a whole new epoch starts" in caplog.text
    )
