"""Earlier releases read `input` alone beside a column `instruction`. What they stored goes on meaning that."""

import pytest

import t5x_te
from t5x_te.checkpoints.task_record import task_record, with_task
from t5x_te.data.prepared import write_shard
from t5x_te.tasks import TextToText
from t5x_te.tasks.dataset import Dataset
from tests.support.configs import gin_flags, load
from tests.support.data import BYTES, texts, write_jsonl
from tests.support.prediction import save_lively_checkpoint

ROW = {"instruction": "Add.", "input": "1, 2", "target": "3"}
LENGTHS = {"inputs": 32, "targets": 8}


@pytest.fixture
def task(tmp_path):
    return TextToText(write_jsonl(tmp_path / "rows.jsonl", [ROW]))


def test_a_resumed_run_reads_its_records_as_it_began(task, tmp_path):
    assert texts(task) == [("Add.\n1, 2", "3")]
    assert texts(task, earlier_rules=True) == [("1, 2", "3")]
    listed = TextToText(write_jsonl(tmp_path / "lists.jsonl", [ROW | {"target": ["3", "three"]}]))
    assert texts(listed, earlier_rules=True) == [("1, 2", "3")]


def test_a_prepared_folders_copy_agrees_with_its_tokens(task, tmp_path):
    folder = tmp_path / "tokens"
    folder.mkdir()
    job = Dataset(task, "train", LENGTHS, earlier_rules=True).tokens(BYTES).job()
    write_shard(folder, job, "data", task.recipe(), {"validation": Dataset(task).records()}, (0, 1))
    [path] = folder.glob("prepared-*.json")
    path.write_text(path.read_text().replace('"earlier_rules": false, ', ""))
    assert texts(TextToText(folder), "validation") == [("1, 2", "3")]
    assert not task_record(Dataset(TextToText(folder)))["reads_instructions"]


@pytest.mark.parametrize(("saved_by", "inputs"), [("earlier", "1, 2"), ("resumed", "1, 2"), ("new", "Add.\n1, 2")])
def test_a_checkpoint_gets_its_inputs_as_it_was_trained(task, tmp_path, saved_by, inputs):
    record = task_record(Dataset(task, "train", LENGTHS, earlier_rules=saved_by == "resumed"))
    if saved_by == "earlier":
        record = {"kind": "TextToText", "macros": {"INPUT_LENGTH": 32, "TARGET_LENGTH": 8}}
    checkpoint = save_lively_checkpoint(tmp_path / "run", hf_settings=with_task({}, record))
    files = (f"gin_configs/{name}.gin" for name in ("models/from_checkpoint", "runs/infer", "tasks/text_to_text"))
    flags = gin_flags(*files, CHECKPOINT_PATH=checkpoint, DATA_PATH=task.data_path, INFER_OUTPUT_DIR=tmp_path / "out")
    assert [example.inputs_text for example in load("infer", *flags).data.examples(BYTES)] == [inputs]
    assert t5x_te.load(checkpoint)._as_trained(ROW) == inputs
