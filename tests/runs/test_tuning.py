"""What a run chooses for speed changes neither what it learns nor what it stores."""

import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest

from t5x_te.errors import UserError
from t5x_te.parallel.mesh import MeshSettings, make_mesh, optimizer_shards
from t5x_te.runs.train import remat
from t5x_te.runs.train import setup as train_setup
from t5x_te.runs.train.plan import plan_training
from tests.support.backends import assert_trees_close
from tests.support.configs import load
from tests.support.runs import pretraining_flags, rows_of, stored, toy_state

RELEASED = Path(__file__).with_name("first_release_run.zip")
# The run in that archive was saved at step 3 by commit 69b5f78, whose metrics for steps 4 to 6 are beside it.
AS_RELEASED = {
    "backend": "xla_fp8",
    "STATS_PERIOD": 1,
    "network.T5Config.emb_dim": 16,
    "network.T5Config.head_dim": 16,
    "network.T5Config.mlp_dim": 32,
    "TransformerEngineConfig.amax_history_len": 4,
}


def record(folder):
    return json.loads((folder / "run.json").read_text())


def losses(folder):
    return [row["loss"] for row in rows_of(folder / "metrics.jsonl")]


@pytest.mark.parametrize(
    "tuning",
    [
        pytest.param({"SHARD_OPTIMIZER": True}, id="sharded optimizer"),
        pytest.param({"FUSED_KERNELS": True}, id="fused kernels", marks=pytest.mark.slow),
    ],
)
def test_a_run_of_the_first_release_opens_whole_and_trains_on(run, tmp_path, caplog, tuning):
    shutil.unpack_archive(RELEASED, tmp_path)
    resumed = run("run", **AS_RELEASED, **tuning)
    assert "Restored: weights, optimizer state, FP8 scales, data position. New: nothing" in caplog.text
    for row, released in zip(rows_of(resumed / "metrics.jsonl"), rows_of(tmp_path / "went_on.jsonl"), strict=True):
        assert row["step"] == released["step"]
    assert "since the checkpoint, so a whole new epoch" not in caplog.text
    assert_trees_close(stored(resumed, "params/"), dict(np.load(tmp_path / "went_on.npz")), 0.1)  # On other batches.


@pytest.mark.parametrize(
    "macros",
    [
        pytest.param({}, id="adamw"),
        pytest.param({"FSDP_SIZE": 2, "NUM_MICROBATCHES": 2}, id="fsdp", marks=pytest.mark.slow),
        pytest.param({"TP_SIZE": 2, "OPTIMIZER": "@adafactor.Adafactor()"}, id="adafactor", marks=pytest.mark.slow),
    ],
)
def test_checkpoints_move_between_a_sharded_optimizer_and_a_whole_one(run, macros):
    folders = {
        split: run(f"split_{split}", SHARD_OPTIMIZER=split, CHECKPOINT_PERIOD=3, **macros) for split in (True, False)
    }
    assert [record(folder)["optimizer_shards"] for folder in folders.values()] == [4 // (1 + bool(macros)), 1]
    files = [sorted(p.relative_to(folder) for p in folder.glob("checkpoint_6/**/*")) for folder in folders.values()]
    assert files[0] == files[1]
    for split, folder in folders.items():
        shutil.copytree(folders[not split] / "checkpoint_3", folder.with_name(f"to_{split}") / "checkpoint_3")
        moved = run(f"to_{split}", SHARD_OPTIMIZER=split, **macros)
        assert losses(moved)[-1] == pytest.approx(losses(folders[False])[-1], rel=1e-5)
        assert_trees_close(stored(moved, "params/"), stored(folders[False], "params/"), 1e-4)


def test_each_device_holds_its_share_of_the_state(text):
    def bytes_on_a_device(split):
        plan = plan_training(load("train", *pretraining_flags("unused", text, SHARD_OPTIMIZER=split)))
        return sum(4 * np.prod(x.sharding.shard_shape(x.shape)) for x in jax.tree.leaves(plan.trainer.abstract_state))

    assert bytes_on_a_device("auto") == pytest.approx(bytes_on_a_device(False) / 4, rel=0.02)


def test_a_split_that_cannot_be_made_is_refused_only_if_it_was_asked_for():
    three = make_mesh(MeshSettings(), jax.devices()[:3])
    assert [optimizer_shards(MeshSettings(), three, width) for width in (768, 1024)] == [3, 1]
    with pytest.raises(UserError, match=r"SHARD_OPTIMIZER is on.* 3 devices.*1024"):
        optimizer_shards(MeshSettings(shard_optimizer=True), three, 1024)


@pytest.mark.slow
def test_checkpoints_move_between_fused_kernels_and_none(run, caplog):
    small = AS_RELEASED | {"DTYPE": "bfloat16", "TRAIN_STEPS": 2, "BATCH_SIZE": 4}
    xla, fused = run("xla", **small), run("fused", FUSED_KERNELS=True, **small)
    assert (
        record(fused)["backend"] | {"emulated": True, "fused_kernels": ["norm_mlp", "norm_dense", "dense", "mlp_gemm"]}
        == record(fused)["backend"]
    )
    for folder, kernels in ((xla, True), (fused, False)):
        run(folder.name, FUSED_KERNELS=kernels, **small | {"TRAIN_STEPS": 4})
        assert "FP8 scales, data position. New: nothing" in caplog.text
    assert losses(fused) == pytest.approx(losses(xla), rel=5e-3)


def test_a_run_steps_down_until_it_fits_and_keeps_that_choice(run, monkeypatch, caplog):
    longer = {"INPUT_LENGTH": 256, "TARGET_LENGTH": 64, "STATS_PERIOD": 1}
    needs, compiled_bytes = [], remat.compiled_bytes
    monkeypatch.setattr(remat, "compiled_bytes", lambda step: needs.append(compiled_bytes(step)) or needs[-1])
    roomy = run("roomy", **longer, TRAIN_STEPS=2)
    assert (record(roomy)["scan_layers"], record(roomy)["remat_policy"], len(needs)) == (False, "none", 1)

    with monkeypatch.context() as patch:
        patch.setattr(remat, "usable_memory", lambda mesh: (needs[0] - 1) / remat._COMFORTABLE)
        tight = run("tight", **longer, TRAIN_STEPS=1)
    chosen = record(tight)["remat_policy"]
    assert chosen != "none"
    assert "Layers unrolled with remat 'none' would need" in caplog.text

    run("tight", **longer, TRAIN_STEPS=2)
    assert f"with remat {chosen!r}, as before the resume" in caplog.text
    assert losses(tight)[-1] == pytest.approx(losses(roomy)[-1], rel=1e-5)


@pytest.mark.parametrize(
    ("macros", "compiled"),
    [
        ({}, [(True, "full")]),
        ({"REMAT_POLICY": "minimal"}, [(True, "minimal")]),
        ({"SCAN_LAYERS": False}, [(False, "full")]),
        ({"SCAN_LAYERS": False, "REMAT_POLICY": "none"}, [(False, "none")]),
    ],
)
def test_what_cannot_fit_is_not_compiled_and_the_users_settings_stand(text, macros, compiled):
    plan, seen = plan_training(load("train", *pretraining_flags("unused", text, **macros))), []

    def compile_step(trainer):
        seen.append((trainer.objective.model.options.scan_layers, trainer.objective.model.options.remat_policy))
        return None, 10**6

    batch = train_setup.abstract_batch(plan.trainer, plan.run.train_data)
    remat.first_that_fits(plan.trainer, plan.run.model.options, batch, 1000, compile_step)
    assert seen == compiled


def test_sequences_that_one_example_fills_are_not_packed_on_a_gpu_unless_the_run_began_so(toy_run, monkeypatch):
    began_packed = toy_run("began_packed", TRAIN_STEPS=3)
    with monkeypatch.context() as patch:
        patch.setattr(train_setup, "on_gpu", lambda mesh: True)
        assert record(toy_run("began_packed", NUM_MICROBATCHES=1))["pack"] is True
        assert record(toy_run("new", TRAIN_STEPS=3, NUM_MICROBATCHES=1))["pack"] is False
    assert toy_state(began_packed) == toy_state(toy_run("packed"))
    assert toy_state(toy_run("new")) == toy_state(toy_run("padded", PACK=False))
