"""Gin files and command lines as T5X's users write them."""

import importlib.util
import sys
import textwrap
from pathlib import Path

import gin
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from t5x_te.config.includes import t5x_equivalents
from t5x_te.config.reader import read_config
from t5x_te.decoding.settings import DecodeSettings
from t5x_te.errors import UserError
from t5x_te.model.architecture import T5_1_1
from t5x_te.parallel.mesh import MeshSettings
from t5x_te.runs.settings import MetricWatch, SaveSettings
from t5x_te.training.losses import CrossEntropy
from t5x_te.training.optimizers import Adafactor
from tests.support.configs import gin_flags, load, tiny_pretraining

HEAD = """
from __gin__ import dynamic_registration

import __main__ as train_script
import optax
import seqio
from t5.data import mixtures
from t5x import adafactor
from t5x import checkpoints
from t5x import decoding
from t5x import gin_utils
from t5x import models
from t5x import optimizers
from t5x import partitioning
from t5x import trainer
from t5x import utils
"""
FINE_TUNING = """
include 't5x/examples/t5/t5_1_1/small.gin'
include 't5x/configs/runs/finetune.gin'

MIXTURE_OR_TASK_NAME = 'squad_v010_allanswers'
TASK_FEATURE_LENGTHS = {'inputs': 256, 'targets': 32}
TRAIN_STEPS = 1_020_000
INITIAL_CHECKPOINT_PATH = 'pretrained/checkpoint_1000000'
LOSS_NORMALIZING_FACTOR = 233472
"""
# The bindings of NVIDIA's launch scripts, as the shell hands them over.
NVIDIA_FLAGS = (
    '--gin.MODEL_DIR="out"',
    '--gin.network.T5Config.dtype="bfloat16"',
    '--gin.TASK_FEATURE_LENGTHS={"inputs": 512, "targets": 128}',
    "--gin.partitioning.PjitPartitioner.num_partitions=2",
    "--gin.trainer.Trainer.num_microbatches=0",
    "--gin.train/utils.DatasetConfig.batch_size=64",
    "--gin.train_eval/utils.DatasetConfig.batch_size=32",
    "--gin.train/utils.DatasetConfig.pack=0",
    "--gin.train_eval/utils.DatasetConfig.pack=0",
    "--gin.train.stats_period=500",
    "--gin.train.eval_period=1000",
    "--gin.train.gc_period=2000",
    "--gin.train.te_config_cls=@te_helper.TransformerEngineConfig",
    "--gin.te_helper.TransformerEngineConfig.enable_fp8=1",
    '--gin.te_helper.TransformerEngineConfig.fp8_format="hybrid"',
    "--gin.network.T5Config.transpose_batch_sequence=1",
    "--gin.network.T5Config.fuse_qkv_params=0",
    "--gin.utils.CheckpointConfig.save=None",
)


@pytest.fixture(autouse=True)
def _in_a_project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)


def load_file(text, *flags, command="train"):
    Path("mine.gin").write_text(HEAD + text)
    folder = {"train": "MODEL_DIR", "eval": "EVAL_OUTPUT_DIR", "infer": "INFER_OUTPUT_DIR"}[command]
    return load(command, "--gin_file=mine.gin", f'--gin.{folder}="out"', "--gin.DATA_PATH=data", *flags)


def fine_tuning(more="", *flags):
    return load_file(FINE_TUNING + textwrap.dedent(more), *flags)


def test_fine_tuning_has_t5xs_defaults(caplog):
    run = fine_tuning()
    assert run.model.architecture == T5_1_1["small"]
    assert (run.model.options.dtype, run.model.options.dropout_rate) == ("bfloat16", 0.1)
    assert (run.optimizer, run.loss) == (Adafactor(), CrossEntropy(1e-4, 0.0, 233472))
    assert run.schedule(1_000_001) == pytest.approx(1e-3)
    assert run.model.decoding == DecodeSettings("beam", num_beams=1, alpha=0.6)
    assert (run.total_steps, run.seed, run.save) == (1_020_000, None, SaveSettings(period=5000))
    assert (run.eval_period, run.eval_steps, run.stats_period) == (1000, 20, 1000)
    batches = [
        (d.split, d.batch_size, d.pack, d.shuffle) for d in (run.train_data, run.held_out_data, run.metrics_data)
    ]
    assert batches == [("train", 128, True, True), ("validation", 128, True, False), ("validation", 128, False, False)]
    assert run.metrics_data.lengths is None
    assert not caplog.records
    assert importlib.util.find_spec("t5x") is None
    assert "t5x" not in sys.modules


def test_pretraining_has_t5xs_defaults():
    text = """
include 't5x/examples/scalable_t5/t5_1_1/base.gin'
include 't5x/configs/runs/pretrain.gin'
MIXTURE_OR_TASK_MODULE = 't5.data.mixtures'
MIXTURE_OR_TASK_NAME = 'the_pile_span_corruption'
TASK_FEATURE_LENGTHS = {'inputs': 512, 'targets': 114}
TRAIN_STEPS = 100
partitioning.standard_logical_axis_rules.parameter_partitioning_dims = 2
partitioning.PjitPartitioner.model_parallel_submesh = (1, 1, 2, 2)
"""
    with pytest.raises(UserError, match="needs DROPOUT_RATE"):
        load_file(text)
    run = load_file(text, "--gin.DROPOUT_RATE=0.0")
    assert [run.schedule(step) for step in (0, 10_000, 1_000_000)] == pytest.approx([0.01, 0.01, 0.001])
    assert (run.model.options.scan_layers, run.model.options.remat_policy) == (True, "minimal")
    assert run.model.architecture.relative_bias_per_layer
    assert (run.metrics_data, run.initial_checkpoint, run.model.mesh) == (None, None, MeshSettings(model=4, fsdp=-1))


@pytest.mark.parametrize("command", ["eval", "infer"])
def test_eval_and_infer(command):
    text = f"""
import __main__ as script
include 't5x/examples/t5/byt5/small.gin'
include 't5x/configs/runs/{command}.gin'
MIXTURE_OR_TASK_NAME = 'glue_mnli_v2'
TASK_FEATURE_LENGTHS = {{'inputs': 64, 'targets': 8}}
CHECKPOINT_PATH = 'run/checkpoint_5'
DROPOUT_RATE = 0.0
script.{"evaluate" if command == "eval" else "infer"}.output_dir = %{command.upper()}_OUTPUT_DIR
utils.DatasetConfig.batch_size = 4
models.EncoderDecoderModel.decode_fn = @decoding.temperature_sample
models.EncoderDecoderModel.predict_batch_with_aux:
  num_decodes = 3
  return_all_decodes = True
decoding.temperature_sample.temperature = 0.5
"""
    run = load_file(text, command=command)
    assert (run.output_dir, run.data.split, run.data.batch_size) == (Path("out"), "test", 4)
    assert run.model.decoding == DecodeSettings("sample", num_beams=3, temperature=0.5, top_k=1, return_all=True)


@pytest.mark.parametrize("ours", [False, True])
def test_the_flags_of_nvidias_scripts(ours, caplog):
    example = gin_flags("t5x/contrib/gpu/t5/t5_1_1/examples/large_pile_pretrain.gin", DATA_PATH="pile")
    run = load("train", *(tiny_pretraining() if ours else example), *NVIDIA_FLAGS)
    assert (run.model.backend.enable_fp8, run.model.options.fuse_qkv_params, run.model.mesh.model) == (True, False, 2)
    assert (run.train_data.batch_size, run.held_out_data.batch_size, run.train_data.pack) == (64, 32, False)
    assert (run.num_microbatches, run.stats_period, run.save) == (None, 500, None)
    assert run.model.architecture.scale_attn_logits != ours
    [report] = [message for message in caplog.messages if "no effect" in message]
    assert report.count("gc_period") == report.count("transpose_batch_sequence") == 1


@pytest.mark.parametrize(("size", "rate"), [("small", 0.1), ("large", 0.0), ("xl", 0.0), ("xxl", 0.0)])
def test_the_dropout_of_nvidias_pile_examples(size, rate):
    example = f"t5x/contrib/gpu/t5/t5_1_1/examples/{size}_pile_pretrain.gin"
    assert load("train", *gin_flags(example, DATA_PATH="pile", MODEL_DIR="out")).model.options.dropout_rate == rate


CHAIN = """
    OPTIMIZER = @optimizers.chain()
    optimizers.chain.transformations = [@optax.clip(), @optax.adamw()]
    optax.clip.max_delta = 0.5
    optax.adamw.weight_decay = 0.1
"""


def test_an_optax_chain_keeps_its_own_rate_and_says_so(caplog):
    run = fine_tuning(
        CHAIN
        + """
    optax.adamw.learning_rate = @optax.warmup_cosine_decay_schedule()
    optax.warmup_cosine_decay_schedule:
      init_value = 0.002
      peak_value = 0.01
      warmup_steps = 4
      decay_steps = %TRAIN_STEPS
    """
    )
    schedule = optax.warmup_cosine_decay_schedule(0.002, 0.01, 4, 1_020_000)
    expected = optax.chain(optax.clip(0.5), optax.adamw(schedule, weight_decay=0.1))
    weights, gradients = jnp.array([1.0, -2.0]), jnp.array([0.1, 3.0])
    updates = [t.update(gradients, t.init(weights), weights)[0] for t in (run.optimizer.transformation(9.0), expected)]
    np.testing.assert_array_equal(*updates)
    assert run.optimizer.applied_rate(run.schedule(0), 0, expected.init(weights)) == pytest.approx(0.002)
    [message] = caplog.messages
    assert "Trainer.learning_rate_fn (and LEARNING_RATE) is ignored" in message


def test_no_warning_where_the_schedule_is_the_chains_rate(caplog):
    run = fine_tuning(CHAIN + "    optax.adamw.learning_rate = @utils.create_learning_rate_scheduler()\n")
    assert run.optimizer.learning_rate == run.schedule
    assert not caplog.records


def test_t5xs_wrapped_optimizers():
    run = fine_tuning("OPTIMIZER = @optimizers.sgd()\noptimizers.sgd.learning_rate = 0.25")
    descent = run.optimizer.transformation(9.0)
    assert descent.update(jnp.float32(2), descent.init(jnp.float32(0)))[0] == -0.5


def test_actions():
    run = fine_tuning("""
        train_script.train.actions = {
          'TRAIN': [@trainer.TerminateOnNanAction()], 'INFER_EVAL': [@trainer.EarlyStoppingAction()]}
        trainer.TerminateOnNanAction.task = 'train'
        trainer.EarlyStoppingAction:
          metric = ('squad_v010_allanswers', 'f1')
          mode = 'max'
          atol = 0.1
    """)
    assert run.watch == MetricWatch(
        "squad_v010_allanswers/f1", "max", keep_best=False, patience=3, min_delta=0.1, per_batch=True
    )


def test_bindings_without_effect_are_reported_once(caplog):
    fine_tuning(
        """
        USE_HARDWARE_RNG = True
        train_script.train:
          use_hardware_rng = %USE_HARDWARE_RNG
          summarize_config_fn = @gin_utils.summarize_gin_config
        adafactor.Adafactor.logical_factor_rules = @adafactor.standard_logical_factor_rules()
        utils.SaveCheckpointConfig.save_dataset = False
        utils.SaveCheckpointConfig.checkpointer_cls = @checkpoints.Checkpointer
        seqio.Evaluator.logger_cls = [@seqio.PyLoggingLogger, @seqio.TensorBoardLogger, @seqio.JSONLogger]
        """,
        "--gin.train.use_orbax=False",
    )
    [message] = caplog.messages
    for name in ("USE_HARDWARE_RNG", "summarize_config_fn", "logical_factor_rules", "save_dataset", "use_orbax"):
        assert message.count(name) == 1


@pytest.mark.parametrize(
    ("binding", "name"),
    [
        ("utils.RestoreCheckpointConfig.assignment_map = [('a', None)]", "assignment_map"),
        ("utils.SaveCheckpointConfig.checkpointer_cls = @checkpoints.SaveBestCheckpointer", "SaveBestCheckpointer"),
        ("utils.RestoreCheckpointConfig.path = ['a', 'b']", "list of 2 checkpoints"),
        ("MODEL = @models.DecoderOnlyModel()", "t5x.models.DecoderOnlyModel"),
        ("models.EncoderDecoderModel.predict_batch_with_aux.prompt_with_targets = True", "prompt_with_targets"),
        ("partitioning.PjitPartitioner.logical_axis_rules = [('batch', 'data')]", "logical_axis_rules"),
        ("train_script.train.trainer_cls = @optax.sgd", "train.trainer_cls"),
        ("from t5x.examples.decoder_only import network\nnetwork.TransformerConfig.emb_dim = 8", "decoder_only"),
        ("include 't5x/configs/runs/export.gin'", "export.gin .* has no equivalent"),
        (
            "models.EncoderDecoderModel.input_vocabulary = @seqio.ByteVocabulary()\n"
            "models.EncoderDecoderModel.output_vocabulary = @b/seqio.ByteVocabulary()\n"
            "b/seqio.ByteVocabulary.extra_ids = 9",
            "output_vocabulary",
        ),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(binding, name):
    with pytest.raises(UserError, match=name):
        fine_tuning(binding)


def test_the_users_copy_of_a_t5x_file_wins():
    copy = Path("checkout/t5x/examples/t5/t5_1_1/small.gin")
    copy.parent.mkdir(parents=True)
    copy.write_text("include 't5x/examples/t5/t5_1_1/base.gin'\nnetwork.T5Config.emb_dim = 48\n")
    architecture = fine_tuning("", "--gin_search_paths=checkout").model.architecture
    assert (architecture.emb_dim, architecture.mlp_dim) == (48, 2048)


def test_a_gin_file_inside_an_installed_package(monkeypatch):
    Path("site/my_configs").mkdir(parents=True)
    Path("site/my_configs/batch.gin").write_text("BATCH_SIZE = 24")
    monkeypatch.syspath_prepend("site")
    assert fine_tuning("include 'my_configs/batch.gin'").train_data.batch_size == 24


def test_a_model_file_of_the_users_own_has_t5xs_defaults():
    run = load_file("""
from t5x.examples.scalable_t5 import network
include 't5x/configs/runs/pretrain.gin'
MIXTURE_OR_TASK_NAME = 'glue_mnli_v2'
TASK_FEATURE_LENGTHS = {'inputs': 8, 'targets': 8}
TRAIN_STEPS = 1
MODEL = @models.EncoderDecoderModel()
models.EncoderDecoderModel:
  module = @network.Transformer()
  optimizer_def = @adafactor.Adafactor()
  input_vocabulary = @seqio.ByteVocabulary()
  output_vocabulary = @seqio.ByteVocabulary()
network.Transformer.config = @network.T5Config()
network.T5Config.vocab_size = 384
""")
    architecture, options = run.model.architecture, run.model.options
    assert (architecture.emb_dim, architecture.mlp_activations) == (512, ("relu",))
    assert (options.dtype, options.dropout_rate, run.loss.z_loss) == ("float32", 0.1, 0.0)
    assert architecture.relative_bias_per_layer
    assert run.model.decoding.algorithm == "beam"


def test_a_users_macro_with_the_name_of_one_of_ours_stays_theirs():
    uses = "infer_eval/utils.DatasetConfig.split = %EVAL_SPLIT\nadafactor.Adafactor.decay_rate = %LEARNING_RATE\n"
    run = load_file("LEARNING_RATE = 0.5\n" + FINE_TUNING + "EVAL_SPLIT = 'test'\n" + uses)
    assert (run.optimizer.decay_rate, run.schedule.base_learning_rate) == (0.5, 0.001)
    assert (run.metrics_data.split, run.held_out_data.split) == ("test", "validation")
    Path("config.gin").write_text(run.config_text)
    assert load("train", "--gin_file=config.gin") == run


def test_a_users_own_configurables(caplog):
    Path("my_rates.py").write_text(
        "import gin\n"
        "def halving(start):\n  return lambda step: start / 2**step\n"
        "@gin.configurable\ndef called_later(size=1):\n  return size\n"
    )
    text = "import my_rates as r\ntrainer.Trainer.learning_rate_fn = @r.halving()\nr.halving.start = 8.0"
    run = fine_tuning(text, "--gin.called_later.size=%BATCH_SIZE")
    Path("config.gin").write_text(run.config_text)
    assert run.schedule(2) == load("train", "--gin_file=config.gin").schedule(2) == 2.0
    assert gin.get_configurable("called_later")() == 128
    assert not caplog.records


def test_every_equivalent_of_a_t5x_file_reads():
    # Reading this one needs the real seqio, and an end-to-end test runs it.
    names = [name for name in t5x_equivalents() if "tfexample" not in name]
    assert len(names) > 80
    for name in names:
        assert any(binding.gin_file == name for binding in read_config([name], []).bindings.values())


def test_save_best_checkpointer():
    more = """
        utils.SaveCheckpointConfig.checkpointer_cls = @checkpoints.SaveBestCheckpointer
        checkpoints.SaveBestCheckpointer:
          metric_name_to_monitor = 'inference_eval/squad/eval/f1'
          force_keep_period = 50
        """
    run = fine_tuning(more)
    assert (run.watch, run.save.keep_period) == (MetricWatch("squad/f1", "max", keep_best=True), 50)
    with pytest.raises(UserError, match="Name a metric of an evaluation"):
        fine_tuning(more.replace("inference_eval/squad/eval/f1", "train/accuracy"))


def test_a_module_of_a_fork_that_is_not_there_is_named(caplog):
    fine_tuning("import t5x.my_tasks")
    assert "t5x.my_tasks (mine.gin" in caplog.text
    assert "no folder t5x on the Python path" in caplog.text


@pytest.mark.parametrize(
    ("file", "expected"),
    [
        ("t5/t5_1_1/examples/base_c4_pretrain", (768, 32128, 100_000, 256, 114, 2000)),
        ("t5/t5_1_1/examples/small_wmt_finetune", (512, 32128, 1_020_000, 128, 256, 1000)),
        ("t5/t5_1_1/examples/base_wmt19_ende_train", (768, 32128, 5000, 128, 512, 250)),
        ("scalable_t5/umt5/tydiqa_base", (768, 256384, 1_050_000, 32, 256, 1000)),
    ],
)
def test_googles_examples_have_the_values_of_t5xs_files(file, expected):
    macros = {"MODEL_DIR": "out", "DATA_PATH": "data", "MIXTURE_OR_TASK_NAME": "squad_v010_allanswers"}
    macros |= {"MIXTURE_OR_TASK_MODULE": None, "INITIAL_CHECKPOINT_PATH": "start"}
    run = load("train", *gin_flags(f"t5x/examples/{file}.gin", **macros))
    architecture, data = run.model.architecture, run.train_data
    sizes = architecture.emb_dim, architecture.vocab_size
    assert (*sizes, run.total_steps, data.batch_size, data.lengths["targets"], run.eval_period) == expected
