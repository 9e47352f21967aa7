"""Tensor parallelism across hosts, and Transformer Engine's FP8 state, as XLA's GPU compiler compiles them."""

import os
import subprocess
import sys

import pytest

from t5x_te.planning import census, hlo
from t5x_te.planning.compiling import make_plan
from tests.conftest import REPOSITORY
from tests.support.absent_gpus import LENGTHS, MODEST, gpu_mesh, gpu_trainer
from tests.support.configs import run_module

pytestmark = [pytest.mark.gpu_toolchain, pytest.mark.filterwarnings("ignore:Error reading persistent compilation")]

ROWS = 64
LAYERS = MODEST.num_encoder_layers + MODEST.num_decoder_layers


def on_two_hosts():
    mesh = gpu_mesh("a100", data=8, model=2, optimizer_shards=8)
    return make_plan(gpu_trainer(mesh, tuned=True), "a100", ROWS, LENGTHS, packed=False)


def collectives_in_flight(program):
    """For each collective in the order they start: it, those not yet done, and the GEMMs that run beside it."""
    found, flying = [], {}
    for instruction in program.entry:
        if collective := census.collective(instruction, program.devices):
            found.append((collective, [earlier for earlier, *_ in flying.values()], []))
            if instruction.asynchronous:
                flying[instruction] = found[-1]
        elif instruction.opcode.endswith("-done"):
            flying.pop(instruction.operands[0], None)
        elif census.is_gemm(instruction):
            for *_, gemms in flying.values():
                gemms.append(instruction)
    return found


def assert_paced_on_two_streams(plan):
    calls = collectives_in_flight(hlo.instructions(plan.hlo_text))
    for collective, others, _ in calls:
        assert collective.scale_up == (len(collective.groups[0]) == 2)
        if collective.kind != "all-reduce":  # Those few run on the kernels' stream.
            assert all(other.scale_up != collective.scale_up for other in others)
    for kind in ("all-gather", "reduce-scatter"):
        beside = [len(gemms) for collective, _, gemms in calls if collective.kind == kind and not collective.scale_up]
        # One for each layer and one for the logits. The embedding's gather, but not its reduction, joins a layer's.
        assert len(beside) == LAYERS + 1 + (kind == "reduce-scatter")
        # Four GEMMs are a layer's forward pass. Nothing can hide the first layer's collectives.
        assert sum(gemms >= 4 for gemms in beside) >= LAYERS


def test_each_layers_gather_and_reduction_run_beside_another_layer():
    plan = on_two_hosts()
    assert_paced_on_two_streams(plan)
    assert 0.99 <= plan.collective_ratio <= 1.1
    # Under sequence parallelism, no block's output is all-reduced. The ends of the two stacks are.
    inputs, targets = LENGTHS
    assert plan.collective_bytes["all-reduce"] < 3 * ROWS // 8 * (inputs + targets) * MODEST.emb_dim * 2


def test_the_oldest_jax_has_two_streams_too():
    code = f"import jax, {__name__} as t; t.assert_paced_on_two_streams(t.on_two_hosts()); print(jax.__version__)"
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join([os.path.join(sys.prefix, "oldest-jax"), str(REPOSITORY)])
    }
    done = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "0.11.2" in done.stdout


@pytest.mark.parametrize(
    ("data", "launch_order", "streams"), [(8, "1", 2), (8, "0", 1), (4, "1", 1)], ids=["safe", "unordered", "one host"]
)
def test_two_streams_need_two_hosts_and_nccls_launch_order(data, launch_order, streams, monkeypatch):
    monkeypatch.setenv("NCCL_LAUNCH_ORDER_IMPLICIT", launch_order)
    trainer = gpu_trainer(gpu_mesh("a100", data=data, model=2, optimizer_shards=data), tuned=True)
    assert ("xla_gpu_collective_domain_assignment" in trainer._collective_options()) == (streams == 2)


def test_tes_fp8_state_is_not_updated_tensor_by_tensor(tmp_path):
    sizes = {"emb_dim": 256, "num_heads": 4, "mlp_dim": 384, "vocab_size": 512}
    sizes |= {"num_encoder_layers": 1, "num_decoder_layers": 1}
    flags = ["--gin_file=gin_configs/baselines/large_pile.gin", "--gin.ENABLE_FP8=True", "--gin.BATCH_SIZE=16"]
    flags += [f"--gin.T5Config.{name}={size}" for name, size in sizes.items()]
    run_module("plan", *flags, "--gpu=h100", "--num_gpus=2", "--hlo=step.hlo", cwd=tmp_path, ENABLE_TE="1")

    program = hlo.instructions((tmp_path / "step.hlo").read_text())
    assert any(instruction.target == census.TE_GEMM for instruction in program)
    assert not [instruction for instruction in program if "_amax_history)" in instruction.origin]
