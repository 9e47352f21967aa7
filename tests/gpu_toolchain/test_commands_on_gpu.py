"""The commands take their GPU branches on the stand-in GPU. Only what they launch, and where, means anything."""

import concurrent.futures
import json
import re
import socket
from pathlib import Path

import pytest

from tests import stand_in_gpu
from tests.stand_in_gpu import StandIn

pytestmark = pytest.mark.gpu_toolchain

PATCHED = {"STAND_IN_PATCHES": Path(stand_in_gpu.__file__).with_name("patches.py")}
DATES = "gin_configs/examples/dates"
# The least model that every kernel of ours takes.
MODEL = {
    "emb_dim": 256,
    "num_heads": 2,
    "head_dim": 64,
    "mlp_dim": 256,
    "num_encoder_layers": 1,
    "num_decoder_layers": 1,
}
BRIEF = {
    "TRAIN_STEPS": 2,
    "EVAL_PERIOD": 0,
    "BATCH_SIZE": 4,
    "EVAL_BATCH_SIZE": 4,
    "INPUT_LENGTH": 64,
    "TARGET_LENGTH": 64,
    "EVAL_STEPS": 1,
    "EVALUATOR_NUM_EXAMPLES": 4,
    "MAX_DECODE_LENGTH": 8,
}
OUR_FP8 = {"fp8_cast", "fp8_norm", "mlp_gemm_gelu_linear", "mlp_gemm_gelu_linear_gradient", "norm_gradient"}
GEMMS_FALLBACK = {"fp8_gelu_linear", "fp8_gelu_linear_gradient"}
OUR_FORWARD = {"t5_attention_forward", "t5_attention_forward_causal"}
OUR_BACKWARD = {"t5_attention_backward", "t5_attention_backward_causal"}
OUR_FP8_ATTENTION = {f"t5_attention_{way}_fp8{mask}" for way in ("forward", "backward") for mask in ("", "_causal")}
ALL_OUR_ATTENTION = OUR_FORWARD | OUR_BACKWARD | OUR_FP8_ATTENTION


def gin(settings):
    return [f"--gin.{name}={value}" for name, value in settings.items()]


def train(gpu, env=(), **settings):
    """Returns the log."""
    model = {f"T5Config.{name}": value for name, value in MODEL.items()}
    flags = gin(model | BRIEF | {"MODEL_DIR": gpu.folder / "run"} | settings)
    done = gpu.run(
        "-m", "t5x_te.train", "--gin_file=gin_configs/examples/quickstart.gin", *flags, env=PATCHED | dict(env)
    )
    assert not gpu.invalid()
    return done.stdout + done.stderr


def is_check(event):
    return "t5x_te.parallel.workers" in str(event["command"])


def of_command(gpu, kind):
    return [event for event in gpu.events(kind) if not is_check(event)]


def ours(launches):
    names = (re.match(r"(fp8_|mlp_gemm|norm_gradient|t5_attention)\w*", launch["kernel"]) for launch in launches)
    return {name[0].removesuffix("_mosaic_gpu_kernel") for name in names if name}


def backend_of(gpu):
    return json.loads((gpu.folder / "run/run.json").read_text())["backend"]


def forget(gpu):
    gpu.log.write_text("")


class TestOurKernels:
    def test_fp8_training_then_a_resume_then_eval_and_infer(self, tmp_path):
        gpu = StandIn(tmp_path)
        train(gpu, ENABLE_FP8=True, EVAL_PERIOD=2)
        assert ours(of_command(gpu, "launch")) == OUR_FP8 | OUR_FP8_ATTENTION | OUR_FORWARD
        assert ours(filter(is_check, gpu.launches())) == OUR_FP8 | GEMMS_FALLBACK | ALL_OUR_ATTENTION
        assert {gemm["fast_accumulation"] for gemm in of_command(gpu, "gemm") if gemm["fp8"]} == {True, False}
        assert not of_command(gpu, "cudnn_graph")
        assert not gpu.events("out_of_memory")

        forget(gpu)
        assert "Steps: 3 to 4" in train(gpu, ENABLE_FP8=True, EVAL_PERIOD=2, TRAIN_STEPS=4)
        assert not any(map(is_check, gpu.events()))
        assert ours(gpu.launches()) == OUR_FP8 | OUR_FP8_ATTENTION | OUR_FORWARD

        settings = {"CHECKPOINT_PATH": gpu.folder / "run", "BATCH_SIZE": 4, "MAX_DECODE_LENGTH": 8}
        (tmp_path / "dates.csv").write_text("inputs,targets\n3 March 2021,2021-03-03\n")
        for command, output in (("eval", "EVAL_OUTPUT_DIR"), ("infer", "INFER_OUTPUT_DIR")):
            forget(gpu)
            files = ["models/from_checkpoint", f"runs/{command}", "tasks/text_to_text"]
            flags = gin(settings | {"DATA_PATH": tmp_path / "dates.csv", output: tmp_path / command})
            gpu.run("-m", f"t5x_te.{command}", *(f"--gin_file=gin_configs/{f}.gin" for f in files), *flags, env=PATCHED)
            assert "t5_attention_forward" in ours(of_command(gpu, "launch")) <= OUR_FORWARD
            assert json.loads((tmp_path / command / "run.json").read_text())["status"] == "finished"
            assert not gpu.invalid()

    def test_a_lost_timing_in_evaluation_leaves_trainings_kernel_alone(self, tmp_path):
        gpu = StandIn(tmp_path)
        slower = {"STAND_IN_SLOWER": "attention in the held-out loss,attention in prediction"}
        log = train(gpu, slower, EVAL_PERIOD=2)
        assert (backend_of(gpu)["name"], backend_of(gpu)["attention"]) == ("plain", "t5")
        assert ours(of_command(gpu, "launch")) == OUR_FORWARD | OUR_BACKWARD
        assert of_command(gpu, "cudnn_graph")
        assert re.findall("cuDNN's kernel for attention in (.*) is right", log) == ["the held-out loss", "prediction"]

    def test_each_rank_of_srun_checks_and_uses_its_own_card(self, tmp_path):
        gpu = StandIn(tmp_path, count=4)
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        step = {
            "CUDA_VISIBLE_DEVICES": "1,3",
            "JAX_COORDINATOR_PORT": port,
            "SLURM_JOB_ID": 7,
            "SLURM_STEP_NODELIST": "localhost",
            "SLURM_STEP_NUM_TASKS": 2,
            "SLURM_STEP_TASKS_PER_NODE": 2,
        }

        def rank(index):
            return train(gpu, step | {"SLURM_PROCID": index, "SLURM_LOCALID": index}, BATCH_SIZE=8)

        with concurrent.futures.ThreadPoolExecutor() as pool:
            list(pool.map(rank, range(2)))
        card_of_rank = {context["pid"]: context["gpu"] for context in of_command(gpu, "context")}
        assert sorted(context["gpu"] for context in of_command(gpu, "context")) == [1, 3]
        checks = [(context["parent_pid"], context["gpu"]) for context in gpu.contexts() if is_check(context)]
        assert sorted(checks) == sorted(card_of_rank.items())
        for card in (1, 3):
            on_card = [launch for launch in gpu.launches() if launch["gpu"] == card]
            assert ours(filter(is_check, on_card)) == OUR_FORWARD | OUR_BACKWARD
            assert ours(launch for launch in on_card if not is_check(launch)) == OUR_FORWARD | OUR_BACKWARD
        assert {communicator["ranks"] for communicator in gpu.events("communicator")} == {2}

    def test_unpatched_the_checks_find_that_the_kernels_compute_nothing(self, tmp_path):
        """The first card's failure decides at once. The next start finds its verdict, and checks the other card."""
        gpu = StandIn(tmp_path, count=2)
        code = """
from t5x_te.backends.checks.verify import verify_backends
from t5x_te.backends.selection import select_backend
from t5x_te.backends.settings import BackendSettings
from t5x_te.backends.workload import Workload
from t5x_te.parallel.mesh import MeshSettings, make_mesh
mesh = make_mesh(MeshSettings())
workload = Workload(2, 64, "bfloat16", (64, 64), packed=True)
backend = select_backend(BackendSettings(), mesh, workload)
print(backend.attention.name, verify_backends([(backend, workload)], mesh)[0].attention.name)
verify_backends([(backend, workload)], mesh)
"""
        done = gpu.run("-c", code)
        assert done.stdout.split()[0] == "t5"
        assert done.stdout.split()[1] != "t5"
        assert [context["gpu"] for context in gpu.contexts() if is_check(context)] == [0, 1]


class TestLibraries:
    @pytest.mark.parametrize("fp8", [False, True], ids=["te", "te_fp8"])
    def test_transformer_engine_trains_with_our_attention(self, tmp_path, fp8):
        gpu = StandIn(tmp_path)
        train(gpu, {"ENABLE_TE": 1}, ENABLE_FP8=fp8)
        launches = of_command(gpu, "launch")
        assert backend_of(gpu)["name"] == ("te_fp8" if fp8 else "te")
        assert ours(launches) == OUR_FORWARD | OUR_BACKWARD
        assert any("transformer_engine" in launch["kernel"] for launch in launches)
        assert {gemm["fast_accumulation"] for gemm in gpu.fp8_gemms()} == ({False} if fp8 else set())

    @pytest.mark.parametrize(
        ("card", "env", "settings"),
        [
            ("a100", {}, {}),
            ("l40s", {}, {"ENABLE_FP8": True}),
            ("b200", {"ENABLE_TE": 1}, {"ENABLE_FP8": True, "TransformerEngineConfig.scaling": "mxfp8"}),
        ],
    )
    def test_other_cards_take_cudnn_and_none_of_our_kernels(self, tmp_path, card, env, settings):
        gpu = StandIn(tmp_path, card)
        log = train(gpu, env, **settings)
        assert "our kernels are for Hopper" in log
        assert not ours(gpu.launches())
        assert gpu.events("cudnn_graph")
        assert bool(gpu.fp8_gemms()) == (card != "a100")

    def test_float32_asks_cublas_for_no_tf32(self, tmp_path):
        gpu = StandIn(tmp_path)
        train(gpu, DTYPE="float32")
        assert {gemm["compute_type"] for gemm in gpu.events("gemm")} == {"float32"}

    def test_doctor_launches_every_kernel_of_ours(self, tmp_path):
        gpu = StandIn(tmp_path)
        printed = gpu.run("-m", "t5x_te.doctor", env=PATCHED).stdout
        passed = re.findall(r"^  ok +(.*?)  ", printed, re.MULTILINE)
        assert passed[:4] == ["attention in training", "FP8 norm_mlp", "FP8 norm_dense", "FP8 dense"]
        assert {"plain", "xla_fp8, delayed scaling", "te", "te_fp8, delayed scaling"} <= set(passed)
        assert ours(filter(is_check, gpu.launches())) == OUR_FP8 | GEMMS_FALLBACK | ALL_OUR_ATTENTION
        assert ours(of_command(gpu, "launch")) == OUR_FP8 | ALL_OUR_ATTENTION
        assert not gpu.invalid()
