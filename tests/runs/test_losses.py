"""Runs with a teacher, a reference or a user's own loss."""

import dataclasses
import logging
import math
import shutil

import jax
import numpy as np
import pytest

import t5x_te
from t5x_te.checkpoints.conversion import convert
from t5x_te.checkpoints.layers import with_layers
from t5x_te.checkpoints.opening import open_checkpoint, peek_architecture
from t5x_te.checkpoints.writer import CheckpointWriter
from t5x_te.data.fields import PREFERENCE
from t5x_te.data.vocabulary import ByteVocabulary
from t5x_te.errors import UserError
from t5x_te.model.parameters import count_parameters, flatten
from t5x_te.runs.train import remat
from t5x_te.runs.train.engine import Engine
from t5x_te.runs.train.held_out import held_out_digest
from t5x_te.runs.train.loop import train
from t5x_te.runs.train.plan import plan_training
from t5x_te.tasks import TextToText
from t5x_te.tasks.dataset import Dataset
from t5x_te.training.losses import Fields, Loss, Sums
from tests.support.backends import tiny_params
from tests.support.checkpoints import save_weights
from tests.support.configs import gin_flags, load
from tests.support.data import write_jsonl
from tests.support.runs import assert_identical, rows_of, stored
from tests.support.tiny import TINY
from tests.support.toy import Toy

STUDENT = dataclasses.replace(TINY, vocab_size=384, num_encoder_layers=1, num_decoder_layers=1)
TEACHER = dataclasses.replace(STUDENT, emb_dim=48, num_encoder_layers=3)
FILES = "models/from_checkpoint", "runs/finetune", "tasks/text_to_text"
WORDS = {"train": ["river", "stone", "mill", "road", "field", "hill", "lake", "wood"], "validation": ["moor", "glen"]}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """Two students, a teacher in Hugging Face's format, and data with the columns of every loss."""
    folder = tmp_path_factory.mktemp("losses")
    weights = flatten(tiny_params(STUDENT))
    save_weights(folder / "student", STUDENT, weights)
    save_weights(folder / "other", STUDENT, {name: 0.9 * value for name, value in weights.items()})
    convert(save_weights(folder / "native", TEACHER, flatten(tiny_params(TEACHER))), folder / "teacher", "hf")
    (folder / "data").mkdir()
    for split, words in WORDS.items():
        rows = [f"say {word},{word},{word},{word[::-1]},{len(word)}\n" for word in words]
        (folder / "data" / f"{split}.csv").write_text("inputs,targets,chosen,rejected,reward\n" + "".join(rows))
    return folder


@pytest.fixture
def settings(files, tmp_path, caplog):
    caplog.set_level(logging.INFO, "t5x_te")

    def settings(name="run", **macros):
        usual = {"INITIAL_CHECKPOINT_PATH": files / "student", "DATA_PATH": files / "data", "TRACKERS": []}
        usual |= {"TRAIN_STEPS": 4, "CHECKPOINT_PERIOD": 2, "STATS_PERIOD": 1, "EVAL_PERIOD": 0}
        usual |= {"BATCH_SIZE": 4, "INPUT_LENGTH": 32, "TARGET_LENGTH": 32, "MODEL_DIR": tmp_path / name}
        return load("train", *gin_flags(*(f"gin_configs/{file}.gin" for file in FILES), **usual | macros))

    return settings


def assert_resumes_exactly(settings, folder, **macros):
    shutil.copytree(folder / "run" / "checkpoint_2", folder / "resumed" / "checkpoint_2")
    assert train(settings("resumed", **macros)) == "finished"
    assert_identical(stored(folder / "resumed"), stored(folder / "run"))


def held_parameters(run):
    return sum(x.size for x in jax.tree.leaves(plan_training(run).trainer.abstract_state.reference))


@pytest.mark.slow
def test_a_student_of_some_layers_resumes_exactly_and_saves_no_teacher(settings, files, tmp_path, monkeypatch):
    monkeypatch.setattr(remat, "usable_memory", lambda mesh: 0)  # So both models are rearranged for scanned layers.
    teacher = files / "teacher"
    macros = {"LOSS": "distillation", "TEACHER_CHECKPOINT_PATH": teacher, "ENABLE_FP8": True}
    macros |= {"INITIAL_CHECKPOINT_PATH": teacher, "INITIAL_LAYERS": 1, "LEARNING_RATE": 0.01}
    assert train(settings(**macros)) == "finished"
    rows = rows_of(tmp_path / "run" / "metrics.jsonl")
    assert rows[-1]["loss"] < rows[0]["loss"]
    assert rows[0]["loss"] == pytest.approx((rows[0]["cross_entropy"] + rows[0]["kl"]) / 2, rel=1e-2)
    saved = sum(value.size for value in stored(tmp_path / "run", "params/").values())
    assert saved == count_parameters(dataclasses.replace(TEACHER, num_encoder_layers=1))
    assert_resumes_exactly(settings, tmp_path, **macros)


@pytest.mark.slow
def test_dpo_under_lora_starts_at_its_reference_and_resumes_exactly(settings, tmp_path):
    macros = {"LOSS": "dpo", "LORA_RANK": 2, "LEARNING_RATE": 0.01}
    assert held_parameters(settings(**macros)) == 0
    assert train(settings(**macros)) == "finished"
    first, *_, last = rows_of(tmp_path / "run" / "metrics.jsonl")
    assert (first["loss"], first["margin"]) == pytest.approx((math.log(2), 0), abs=1e-6)
    assert last["margin"] > 0
    assert last["effective_batch_size/encoder"] <= 4 * 3  # Pairs are counted, and not answers.
    assert_resumes_exactly(settings, tmp_path, **macros, INITIAL_CHECKPOINT_PATH=None)

    # From that adapter, the reference has the adapter too, and still no copy of the base.
    onward = settings("onward", **macros, INITIAL_CHECKPOINT_PATH=tmp_path / "run", TRAIN_STEPS=1)
    plan = plan_training(onward)
    engine = Engine(plan)
    engine.restore(plan.start)
    state = engine.evaluation_state()
    assert not state.reference["frozen"]
    assert_identical(flatten(state.reference["factors"]), flatten(state.params))


@pytest.mark.slow
def test_weighted_ranking_resumes_exactly_and_evaluates_in_batches_that_are_mostly_empty(settings, tmp_path):
    (tmp_path / "data").mkdir()
    for split, count in (("train", 30), ("validation", 1)):
        rows = [
            {"query": f"{split[0]}{n}", "positive": f"p{n}", "negatives": list("abc"[: 1 + n % 3]), "w": n % 4}
            for n in range(count)
        ]
        write_jsonl(tmp_path / "data" / f"{split}.jsonl", rows)
    macros = {"LOSS": "ranking", "DATA_PATH": tmp_path / "data", "WEIGHT_COLUMN": "w", "INPUT_LENGTH": 160}
    assert train(settings(**macros, EVAL_PERIOD=4)) == "finished"
    held_out = rows_of(tmp_path / "run" / "training_eval" / "text_to_text-metrics.jsonl")[-1]
    scored = rows_of(tmp_path / "run" / "inference_eval" / "text_to_text-metrics.jsonl")[-1]
    is_first = held_out["loss"] < math.log(2)  # of two candidates
    assert 0 < held_out["loss"] < math.inf
    assert (held_out["accuracy"], scored["mrr"]) == ((1, 100) if is_first else (0, 50))
    assert_resumes_exactly(settings, tmp_path, **macros)


@dataclasses.dataclass(frozen=True)
class Anchored(Loss):
    """Negative throughout, with a scalar and a reference."""

    offset: float = -50.0

    fields = Fields(scalars=("reward",))
    metrics = ("reward", "drift")
    compares_with = "reference"

    def sums(self, batch, model, reference):
        drift = model.log_likelihoods() - reference.log_likelihoods()
        metrics = {"reward": batch.total(batch.scalar("reward")), "drift": batch.total(drift)}
        return Sums(batch.total(self.offset - drift), metrics)


@pytest.mark.slow
def test_fit_takes_a_users_own_loss_and_watches_its_metrics(files, tmp_path):
    def fit(loss):
        macros = {"train_steps": 2, "stats_period": 1, "eval_period": 2, "batch_size": 4, "trackers": []}
        macros |= {"watch_metric": "drift", "watch_mode": "max", "train.infer_eval_dataset_cfg": None}
        return t5x_te.fit(files / "student", files / "data", model_dir=tmp_path, loss=loss, **macros)

    first, last = fit(Anchored()).history
    assert first["loss"] == pytest.approx(-50, abs=1e-4)
    (held_out,) = rows_of(tmp_path / "training_eval" / "text_to_text-metrics.jsonl")
    assert held_out["reward"] == 4
    assert last["eval_loss"] == held_out["loss"] == pytest.approx(-50 - held_out["drift"])
    assert fit(Anchored()).history == [first, last]
    with pytest.raises(UserError, match="differs from this one in its loss"):
        fit(Anchored(-1.0))


class _Summing(Toy):
    """With the totals of the run's loss."""

    def engine(self, plan):
        engine = super().engine(plan)
        step = engine.step
        engine.step = lambda *x: step(*x) | {f"metrics/{name}": 1.0 for name in plan.run.loss.metrics}
        return engine


@dataclasses.dataclass(frozen=True)
class Bounded(Anchored):
    is_never_negative = True


@pytest.mark.parametrize(("loss", "spikes"), [(Anchored(), 0), (Bounded(), 1)])
def test_a_rise_is_a_spike_only_in_a_loss_that_is_never_negative(settings, loss, spikes):
    run = settings()
    plan = plan_training(dataclasses.replace(run, loss=loss, train_data=run.train_data.for_loss(loss.fields)))
    detector = plan.spike_detector(plan.start)
    for step, value in enumerate([0.1, 0.2, 30], 1):
        detector.observe(step, value)
    assert len(detector.spikes) == spikes


def test_a_resume_with_another_teacher_reference_or_loss_stops(settings, files, tmp_path):
    distil = {"LOSS": "distillation", "TEACHER_CHECKPOINT_PATH": files / "teacher"}
    for name, macros in (("plain", {}), ("distilled", distil), ("dpo", {"LOSS": "dpo"})):
        train(settings(name, **macros), _Summing().engine)
    changes = [
        ("plain", distil, "loss"),
        ("distilled", {}, "loss"),
        ("distilled", distil | {"DISTILLATION_WEIGHT": 0.9}, "loss"),
        ("distilled", distil | {"TEACHER_CHECKPOINT_PATH": files / "other"}, "teacher"),
        ("dpo", {"LOSS": "dpo", "REFERENCE_CHECKPOINT_PATH": files / "other"}, "reference"),
    ]
    for name, macros, part in changes:
        with pytest.raises(UserError, match=f"differs from this one in its {part}\\."):
            plan_training(settings(name, **macros))
        assert plan_training(settings(name, **macros, RESUME_WITH_CHANGES=True)).changes == [part]
    assert not plan_training(settings("distilled", **distil | {"TEACHER_CHECKPOINT_PATH": files / "native"})).changes
    assert not plan_training(settings("plain", Z_LOSS=0.1)).changes
    assert not plan_training(settings("dpo", LOSS="dpo", INITIAL_CHECKPOINT_PATH=tmp_path / "dpo")).changes
    again = load("train", f"--gin_file={tmp_path}/dpo/config.gin")
    assert train(again, _Summing().engine) == "finished"


@pytest.mark.parametrize(
    ("use", "fields", "column"),
    [
        ("held_out_data", Anchored.fields, "reward"),
        ("held_out_data", PREFERENCE, "rejected"),
        ("metrics_data", PREFERENCE, "rejected"),
    ],
)
def test_held_out_data_is_known_by_all_that_the_loss_reads(settings, tmp_path, use, fields, column):
    run = dataclasses.replace(settings(), held_out_data=None, metrics_data=None)

    def digest(name, value):
        row = {"inputs": "q", "targets": "a", "chosen": "a", column: value}
        task = TextToText(write_jsonl(tmp_path / f"{name}.jsonl", [row]))
        data = Dataset(task, lengths={"inputs": 8, "targets": 8}).for_loss(fields)
        return held_out_digest(dataclasses.replace(run, **{use: data}), ByteVocabulary())

    assert digest("first", 1) == digest("copy", 1) != digest("edited", 2)


def test_a_teacher_with_another_vocabulary_is_refused(settings, files, tmp_path):
    params = {f"params/{name}": value for name, value in flatten(tiny_params(STUDENT)).items()}
    with CheckpointWriter(tmp_path / "sentinels", STUDENT, ByteVocabulary(extra_ids=100)) as writer:
        writer.save(0, params)
    wider = dataclasses.replace(STUDENT, vocab_size=1024)
    convert(save_weights(tmp_path / "wider", wider, flatten(tiny_params(wider))), tmp_path / "unnamed", "hf")
    for tokenizer_file in (tmp_path / "unnamed").glob("*token*"):
        tokenizer_file.unlink()
    for teacher in (files / "student", tmp_path / "unnamed"):
        macros = {"INITIAL_CHECKPOINT_PATH": tmp_path / "sentinels", "TEACHER_CHECKPOINT_PATH": teacher}
        with pytest.raises(UserError, match="has another vocabulary"):
            plan_training(settings(LOSS="distillation", **macros))


@pytest.mark.parametrize(
    ("macros", "message"),
    [
        ({"LOSS": "distilation"}, "Did you mean 'distillation'"),
        ({"LOSS": "distillation"}, "Set TEACHER_CHECKPOINT_PATH"),
        ({"LOSS": "distillation", "TEACHER_CHECKPOINT_PATH": "/absent"}, "TEACHER_CHECKPOINT_PATH cannot be opened"),
        ({"LOSS": "distillation", "DISTILLATION_WEIGHT": 1.5}, "from 0 to 1"),
        ({"TEACHER_CHECKPOINT_PATH": "x"}, "TEACHER_CHECKPOINT_PATH has no effect"),
        ({"LOSS": "ranking", "REFERENCE_CHECKPOINT_PATH": "x"}, "REFERENCE_CHECKPOINT_PATH has no effect"),
        ({"DPO_BETA": 0.5}, "DPO_BETA has no effect"),
        ({"LOSS": "dpo", "DISTILLATION_TEMPERATURE": 2}, "DISTILLATION_TEMPERATURE has no effect"),
        ({"LOSS": "dpo", "LABEL_SMOOTHING": 0.1}, "LABEL_SMOOTHING has no effect"),
        ({"LOSS": "dpo", "EVAL_PERIOD": 2, "WATCH_METRIC": "margins"}, "give only loss, margin"),
        ({"INITIAL_LAYERS": 2}, "which has 1 layers"),
        ({"INITIAL_LAYERS": 1, "LORA_RANK": 2}, "Set LORA_RANK=0"),
    ],
)
def test_settings_that_cannot_apply_are_refused(settings, macros, message):
    with pytest.raises(UserError, match=message):
        plan_training(settings(**macros | ({"WATCH_MODE": "max"} if "WATCH_METRIC" in macros else {})))


def test_dpo_has_no_dropout_and_a_lower_learning_rate_unless_they_are_set(settings):
    def chosen(**macros):
        run = settings(**macros)
        return run.model.options.dropout_rate, run.schedule.base_learning_rate

    assert chosen() == (0.1, 3e-4)
    assert chosen(LOSS="dpo") == (0, 3e-5)
    assert chosen(LOSS="dpo", LORA_RANK=2) == (0, 4e-4)
    assert chosen(LOSS="dpo", DROPOUT_RATE=0.1, LEARNING_RATE=1e-3) == (0.1, 1e-3)


@pytest.mark.parametrize(("choice", "kept"), [({"encoder": 2}, [0, 2]), ({"encoder": [2, 1]}, [2, 1]), (1, [0])])
def test_a_student_has_the_chosen_layers(files, choice, kept):
    teacher = open_checkpoint(files / "teacher")
    student = with_layers(teacher, choice)
    assert student.architecture == dataclasses.replace(TEACHER, num_encoder_layers=len(kept))
    assert sum(math.prod(x.shape) for x in student.params.values()) == count_parameters(student.architecture)
    for ours, theirs in enumerate(kept):
        expected = tiny_params(TEACHER)["encoder"][f"layers_{theirs}"]["mlp"]["wo"]["kernel"]
        np.testing.assert_array_equal(student.params[f"encoder/layers_{ours}/mlp/wo/kernel"].read(), expected)


def test_a_plan_needs_only_the_teachers_config(files, tmp_path):
    shutil.copy(files / "teacher" / "config.json", tmp_path)
    assert peek_architecture(str(tmp_path)) == peek_architecture(str(files / "native")) == TEACHER
