"""Performance regression tests: counts from XLA's GPU compiler, which need no GPU and no clock."""

import dataclasses
import functools
import json
import os
import re
import shlex
import subprocess
import sys
from typing import NamedTuple

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import PartitionSpec

from t5x_te.backends.attention import Bias, Mask, Projections
from t5x_te.backends.t5_attention import T5Attention
from t5x_te.model.flops import step_flops, training_flops
from t5x_te.model.parameters import parameter_specs
from t5x_te.parallel.mesh import sharding
from t5x_te.parallel.xla_flags import compiler_options
from t5x_te.planning import hlo
from t5x_te.planning.compiling import make_plan
from t5x_te.planning.estimate import estimate_step
from t5x_te.planning.rates import RATES
from t5x_te.training.freezing import Tuning
from tests.conftest import REPOSITORY
from tests.support.absent_gpus import LENGTHS, MODEST, gpu_mesh, gpu_trainer
from tests.support.configs import run_module
from tests.support.manual import commands, write_shown_files

pytestmark = [pytest.mark.gpu_toolchain, pytest.mark.filterwarnings("ignore:Error reading persistent compilation")]

ROWS = 256
ATTENTIONS = ("encoder self-attention", "decoder self-attention", "cross-attention")
# name: (gpu, (data, fsdp, model, optimizer shards), microbatches, tuned, FP8)
CASES = {
    "fp8": ("h100", (2, 1, 1), 1, False, True),
    "fp8 in microbatches": ("h100", (2, 1, 1, 2), 4, False, True),
    "every axis": ("a100", (2, 2, 2), 2, False, False),
    "tuned": ("h100", (4, 1, 1, 2), 1, True, True),
    "tuned on every axis": ("h100", (2, 2, 2, 2), 2, True, True),
}


class Counts(NamedTuple):
    temporary_bytes: float
    hbm_bytes: float
    kernel_launches: int
    seconds_lost_to_collectives: float


# About a tenth above what JAX 0.12.1 compiles.
MOST = {
    "fp8": Counts(1.32e9, 19.1e9, 1310, 46e-6),
    "fp8 in microbatches": Counts(0.55e9, 21.6e9, 3790, 122e-6),
    "every axis": Counts(0.28e9, 6.6e9, 1450, 1.15e-3),
    "tuned": Counts(0.68e9, 5.2e9, 475, 195e-6),
    "tuned on every axis": Counts(0.31e9, 4.46e9, 1200, 1.12e-3),
}


@functools.cache
def planned(case):
    gpu, mesh, microbatches, tuned, fp8 = CASES[case]
    trainer = gpu_trainer(gpu_mesh(gpu, *mesh), True, microbatches, 0.1 * tuned, tuned, enable_fp8=fp8)
    return make_plan(trainer, gpu, ROWS, LENGTHS, packed=True)


# Cases that are compared share a test, so that parallel workers do not compile them twice.
@pytest.mark.parametrize(
    "cases",
    [("fp8", "fp8 in microbatches"), ("every axis",), ("tuned",), ("tuned on every axis",)],
    ids=lambda cases: cases[0],
)
def test_the_step_does_no_more_than_it_must(cases):
    for case in cases:
        plan, (*_, tuned, fp8) = planned(case), CASES[case]
        needed = training_flops(MODEST, *LENGTHS)

        assert plan.flops["dense"] == needed.dense * ROWS // plan.num_gpus
        assert plan.flops["logits"] == needed.logits * ROWS // plan.num_gpus
        assert plan.recomputed_share == 0
        assert plan.dense_fp8_share >= 0.95 if fp8 else plan.fp8_share == 0
        calls = MODEST.num_encoder_layers * plan.microbatches
        assert plan.attention_calls == {
            f"{name} {way}": calls for name in ATTENTIONS for way in ("forward", "backward")
        }
        assert plan.attention == "t5" if tuned else plan.cudnn_plans_built
        assert plan.score_tensors == 0
        assert 0.99 <= plan.collective_ratio <= 1.1
        step = plan.estimate
        counts = Counts(plan.temporary_bytes, step.hbm_bytes, step.kernel_launches, step.collective_seconds.likely)
        assert all(count <= most for count, most in zip(counts, MOST[case], strict=True)), (case, counts)
        in_gemms = sum(cost.flops for kind, cost in step.kinds.items() if "GEMM" in kind)
        assert in_gemms == (needed.dense + needed.logits) * ROWS // plan.num_gpus
        assert step.caveats == ()
        if tuned:
            assert_kernels_are_gathered_in_fp8_and_no_weight_has_launches_of_its_own(plan)
            assert_one_pass_over_each_share(plan)
            assert_attention_counts_its_products_and_moves_no_scores(plan)
    if len(cases) == 2:
        whole, in_parts = map(planned, cases)
        assert in_parts.temporary_bytes < whole.temporary_bytes / 2
        assert sum(in_parts.collective_bytes.values()) <= 1.02 * sum(whole.collective_bytes.values())


def test_under_lora_the_fused_step_has_no_gemm_for_a_frozen_weights_gradient():
    whole = gpu_trainer(gpu_mesh("h100", 2), True, tuned=True, enable_fp8=True)
    model = Tuning(8).applied_to(whole.objective.model)
    plan, needed = make_plan(whole.with_model(model), "h100", ROWS, LENGTHS, True), step_flops(model, *LENGTHS)
    assert plan.fused_kernels
    assert needed.dense < 0.7 * training_flops(MODEST, *LENGTHS).dense
    assert plan.flops["dense"] == pytest.approx(needed.dense * ROWS / 2, rel=0.02)
    assert plan.flops["logits"] == needed.logits * ROWS // 2
    assert plan.recomputed_share == 0
    assert plan.dense_fp8_share > 0.95
    assert sum(plan.collective_bytes.values()) < 1e6  # the adapters' gradients, where the weights' are 70 MB


@pytest.mark.parametrize("activations", [("gelu", "linear"), ("relu",)], ids="-".join)
def test_minimal_remat_does_not_run_our_gemm_again(activations):
    trainer = gpu_trainer(gpu_mesh("h100"), True, tuned=True, enable_fp8=True)
    model = trainer.objective.model
    options = dataclasses.replace(model.options, scan_layers=True, remat_policy="minimal")
    architecture = dataclasses.replace(MODEST, mlp_activations=activations)
    model = dataclasses.replace(model, architecture=architecture, options=options)
    plan = make_plan(trainer.with_model(model), "h100", ROWS, LENGTHS, True)
    assert plan.estimate.kinds["fused FP8 GEMMs"].launches == 4 * MODEST.num_encoder_layers
    assert plan.flops["dense"] == training_flops(architecture, *LENGTHS).dense * ROWS


def assert_kernels_are_gathered_in_fp8_and_no_weight_has_launches_of_its_own(plan):
    program = list(hlo.instructions(plan.hlo_text))
    gathered = [array for call in program if call.operation == "all-gather" for array in call.results]
    in_layers = training_flops(MODEST, 1, 1).dense // 6 // plan.mesh["model"]
    assert sum(array.size for array in gathered if array.dtype == "f8e4m3fn") >= in_layers
    assert plan.estimate.kinds["optimizer"].launches < len(parameter_specs(MODEST)) * 0.75
    if plan.mesh["model"] == 1:
        kernels = [call for call in program if call.opcode == "fusion" and not call.fused]
        # Only the two stacks' final norms have a kernel for their root, and none scales a GEMM's result.
        assert sum(call.body[-1].opcode == "rsqrt" for call in kernels) <= 2
        assert not [call for call in kernels if call.origin.endswith("shard_map/mul") and call.size > MODEST.emb_dim]
        # One collective takes each layer's gradients, and one each of the embedding's and the output layer's.
        layers = MODEST.num_encoder_layers + MODEST.num_decoder_layers
        assert sum(call.operation == "reduce-scatter" for call in program) == layers + 2


def assert_one_pass_over_each_share(plan):
    """Each operand of each product comes from one kernel, which writes no more than this GPU's part of it."""
    data, fsdp, split = plan.mesh.values()
    width, joined, hidden = MODEST.emb_dim, MODEST.joined_kv // split, MODEST.mlp_dim // split
    own = [(width, 3 * joined), (joined, width), (width, 2 * hidden), (hidden, width)]
    inputs, targets = (ROWS // data // fsdp * length for length in LENGTHS)
    products = [(inputs, *shape) for shape in [*own, (width, 2 * joined)]]
    products += [(targets, *shape) for shape in [*own, (width, joined), (joined, width)]]
    numbers = sum(tokens * (i + o) for tokens, i, o in products)  # The step has quantised the kernels already.
    # Our GEMMs write the operands of the hidden units and of the gates' gradient, and write and read the gates.
    hidden_units = hidden * (inputs + targets)
    numbers -= 3 * hidden_units
    numbers -= 6 * joined * (inputs + targets)  # Attention writes those of its output and of its inputs' gradients.
    kernels, layers = plan.estimate.kinds["fused kernels"], MODEST.num_encoder_layers
    # Each norm's backward pass reads three tensors and writes one, and some sums for its gain.
    norms, normed = (5, width * (2 * inputs + 3 * targets)) if split == 1 else (0, 0)
    spared = layers - 1  # casts of the encoder's output
    assert kernels.launches == ((2 * len(products) - 4 - 7 + norms) * layers - spared) * plan.microbatches
    assert kernels.bytes == pytest.approx(layers * (4 * numbers + 8 * normed) - spared * 4 * inputs * width, rel=0.04)
    gemms = plan.estimate.kinds["fused FP8 GEMMs"]
    operands = 2 * width * (inputs + targets) + plan.microbatches * 2 * 3 * width * hidden
    assert gemms.launches == 4 * layers * plan.microbatches
    assert gemms.bytes == pytest.approx(layers * (operands + (2 * 3 + 2 * 4) * hidden_units), rel=0.02)


def assert_attention_counts_its_products_and_moves_no_scores(plan):
    """Nine products on each tile of 64 x 64: the encoder has four, the decoder one, and cross-attention two."""
    width = ROWS * MODEST.joined_kv // plan.num_gpus * MODEST.num_encoder_layers  # over all rows and layers
    attention = plan.estimate.kinds["attention"]
    assert attention.flops == 9 * 2 * 64 * 64 * (4 + 1 + 2) * width
    # Bytes for each number: q, k and v are read twice and their gradients written, and the output's side takes ten.
    inputs, targets = LENGTHS
    least = width * ((6 + 10) * (inputs + 2 * targets) + 2 * 6 * (2 * inputs + targets))
    assert least < attention.bytes < 1.15 * least


def test_packing_is_free_and_memory_is_linear_in_the_length():
    """The encoder's attention alone, both passes."""

    def compiled(length, packed):
        kernel, where = T5Attention(), sharding(gpu_mesh())
        shapes = ((1, length, 3, 128), "bfloat16"), ((2, 32), "float32"), ((1, length), "int32")

        def total(qkv, table, ids):
            bias = kernel.format_bias(Bias(table, tuple(n % 32 for n in range(257))), length, False, 1.0)
            return kernel.attend(Projections((qkv,), 64), bias, Mask(ids, ids, packed=packed)).sum()

        arguments = (jax.ShapeDtypeStruct(*shape, sharding=where) for shape in shapes)
        return jax.jit(jax.grad(total, (0, 1))).lower(*arguments).compile(compiler_options())

    programs = compiled(4096, False), compiled(4096, True), compiled(32768, True)
    unpacked, packed, long = (estimate_step(program.as_text(), "h100").hbm_bytes for program in programs)
    assert packed == unpacked
    assert long < 8 * packed
    assert programs[2].memory_analysis().temp_size_in_bytes < 32768**2 / 16


@pytest.mark.parametrize("oldest", [False, True], ids=["installed JAX", "oldest JAX"])
def test_no_kernel_spills_registers(oldest):
    code = """
import jax
import numpy as np
from t5x_te.backends.checks.attention import both_passes, example
from t5x_te.backends.t5_attention import Fp8Kernels, T5Attention, kernel_arguments
from t5x_te.backends.workload import Matmuls, Workload
from t5x_te.kernels import norm_gradient
from t5x_te.kernels.checks import GemmCase, QuantizeCase
from t5x_te.kernels.mlp_gemm import mlp_gemm
from t5x_te.kernels.operands import ElementwiseOp
from t5x_te.kernels.quantize import quantize
from t5x_te.planning.gpus import compile_only_devices
where = jax.sharding.SingleDeviceSharding(compile_only_devices("h100", 1)[0])
cases = [QuantizeCase(ElementwiseOp(), "float8_e4m3fn", (4096, 1, 1024), norm, int(norm)) for norm in (False, True)]
for activations in [("relu",), ("gelu", "linear"), ("gelu_exact", "silu")]:
    for gradient, dtype in [(False, "float8_e4m3fn"), (True, "float8_e5m2")]:
        op = ElementwiseOp(activations, gradient)
        cases += [QuantizeCase(op, dtype, (32 * 48, len(activations), 2816), row_groups=32)]
        cases += [GemmCase(op, dtype, 32 * 120, 1024, 2816, row_groups=32)]
for case in cases:
    shapes = jax.tree.map(lambda x: x.update(sharding=where), jax.eval_shape(case.example))
    (mlp_gemm if isinstance(case, GemmCase) else quantize).lower(case.op, case.dtype, *shapes).compile()
there = lambda tree: jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=where), tree)
for width in (768, 4096):
    norm_gradient.norm_gradient.lower(*there(jax.eval_shape(lambda: norm_gradient.example(4096, width)))).compile()
def in_fp8(given):
    (layer,), mask, one = given.layers, given.mask, jax.numpy.ones(1)
    bias = given.bias and T5Attention().format_bias(given.bias, mask.keys.shape[1], mask.causal, 1.0)
    config, inputs = kernel_arguments(layer, bias, mask)
    kernels = Fp8Kernels(False, config, ("float8_e4m3fn", "float8_e5m2"), tuple(x.shape[1] for x in layer.arrays), 8)
    operand, *saved = kernels.forward(inputs, one)
    return operand, kernels.backward(inputs, *saved, given.d_out, one, (one,) * len(layer.arrays))
for head_dim, attention in [(64, "encoder self-attention"), (128, "decoder self-attention"), (128, "cross-attention")]:
    workload = Workload(2, head_dim, "bfloat16", (512, 256), True, True, Matmuls(1, (), 0, 0, 0, (), 0.1))
    problem = workload.attentions()[attention]
    given = example(workload, problem, *(np.ones((1, n), np.int32) for n in (problem.queries, problem.keys)))
    both_passes.lower(T5Attention(), "bfloat16", True, there(given)).compile()
    jax.jit(in_fp8).lower(there(given)).compile()
print(jax.__version__)
"""
    environment = os.environ | {"MOSAIC_GPU_DUMP_PTXAS": "1", "JAX_ENABLE_COMPILATION_CACHE": "false"}
    if oldest:  # `make test-gpu-toolchain` puts it there.
        environment["PYTHONPATH"] = os.path.join(sys.prefix, "oldest-jax")
    done = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert ("0.11.2" if oldest else jax.__version__) in done.stdout.splitlines()
    assert re.findall(r"(\d+) bytes spill stores", done.stdout + done.stderr) == ["0"] * (8 + 6 + 2 + 12)
    assert "serialized" not in done.stdout + done.stderr  # ptxas would wait for each tensor-core instruction in turn.
    # With any fewer, the GEMM's warpgroups would wait for ever for the registers that they ask for.
    registers = re.findall(r"properties for mlp_gemm.*\n.*\n.*Used (\d+) registers", done.stdout + done.stderr)
    assert registers == ["128"] * 6


def estimated(function, mesh, *shapes):
    arguments = (jax.ShapeDtypeStruct(shape, jnp.bfloat16, sharding=sharding(mesh)) for shape in shapes)
    return estimate_step(jax.jit(function).lower(*arguments).compile(compiler_options()).as_text(), "h100")


def test_a_layer_is_one_gemm_and_one_fused_pass_over_its_result():
    def layer(x, w):
        with jax.named_scope("loss"):
            return jnp.exp(jnp.tanh(x @ w) + 1)

    step = estimated(layer, gpu_mesh(), (512, 256), (256, 1024))
    x, w, y = 2 * 512 * 256, 2 * 256 * 1024, 2 * 512 * 1024
    counts = {kind: (cost.launches, cost.bytes, cost.flops) for kind, cost in step.kinds.items()}
    assert counts == {"GEMMs": (1, x + w + y, 2 * 512 * 256 * 1024), "loss": (1, 2 * y, 0)}


def test_a_scan_reads_one_layer_of_its_stack_on_each_trip():
    def stack(x, layers):
        return jax.lax.scan(lambda x, layer: (jnp.tanh(x * layer), None), x, layers)[0]

    step, layer = estimated(stack, gpu_mesh(), (1024, 1024), (24, 1024, 1024)), 2 * 1024 * 1024
    # Each trip reads x and a layer and writes x. Before the loop, x is copied once.
    assert step.hbm_bytes == pytest.approx((24 * 3 + 2) * layer, rel=1e-3)


@pytest.mark.parametrize(("axis", "across_hosts"), [("fsdp", False), ("data", True)])
def test_a_reduce_scatter_and_an_all_gather_with_nothing_beside_them_are_waited_for(axis, across_hosts):
    def there_and_back(x):
        return jax.lax.all_gather(jnp.tanh(jax.lax.psum_scatter(x, axis, tiled=True)), axis, tiled=True)

    mesh, whole, rates = gpu_mesh(data=2, fsdp=8), PartitionSpec(), RATES["h100"].likely
    each = jax.shard_map(there_and_back, mesh=mesh, in_specs=whole, out_specs=whole, check_vma=False)
    sent = 2 * 4096 * 1024 * (1 - 1 / mesh.shape[axis])
    # NCCL's Simple protocol for the one hop across hosts, and LL128 for the seven within one.
    latency, rate = (8.4e-6 + 14e-6, rates.network / 8) if across_hosts else (14e-6 + 7 * 1.9e-6, 0.92 * rates.nvlink)
    assert estimated(each, mesh, (4096, 1024)).collective_seconds.likely == pytest.approx(2 * (latency + sent / rate))


def test_products_that_the_compiler_repeats_for_want_of_memory_are_counted():
    plan = make_plan(gpu_trainer(gpu_mesh("a100"), packed=False), "a100", 64 * ROWS, LENGTHS, packed=False)
    assert 0.01 < plan.forced_share == plan.recomputed_share < 1
    assert not plan.fits_easily


def test_the_cluster_guides_command(tmp_path):
    guide = REPOSITORY / "docs/guides/cluster.md"
    write_shown_files(guide, tmp_path)
    flags = dict(commands(guide))["plan"]
    shallow = [f"--gin.T5Config.num_{stack}_layers=1" for stack in ("encoder", "decoder")]
    printed = run_module("plan", *flags, *shallow, cwd=tmp_path)
    for words in (
        "Compiled for 64 x NVIDIA H100",
        "XLA's FP8 GEMMs",
        "which fits",
        "pass their kernel check",
        "sharded 64 ways",
    ):
        assert words in printed


@pytest.mark.parametrize(("gpu", "fp8", "attention"), [("h100", True, "t5"), ("a100", False, "te_fused")])
def test_with_enable_te_the_command_counts_tes_own_step(gpu, fp8, attention, tmp_path):
    width, heads, hidden, vocabulary = 256, 4, 384, 512
    sizes = {"emb_dim": width, "num_heads": heads, "mlp_dim": hidden, "vocab_size": vocabulary}
    sizes |= {"num_encoder_layers": 1, "num_decoder_layers": 1}
    flags = ["--gin_file=gin_configs/baselines/large_pile.gin", f"--gin.ENABLE_FP8={fp8}", "--gin.BATCH_SIZE=16"]
    flags += [f"--gin.T5Config.{name}={size}" for name, size in sizes.items()]
    printed = run_module(
        "plan", *flags, f"--gpu={gpu}", "--num_gpus=2", "--json=plan.json", cwd=tmp_path, ENABLE_TE="1"
    )

    assert "bfloat16 with Transformer Engine" in printed
    plan = json.loads((tmp_path / "plan.json").read_text())
    assert (plan["backend"], plan["attention"], plan["caveats"]) == ("te_fp8" if fp8 else "te", attention, [])
    # Six FLOPs for each weight that a token meets. Cross-attention's keys and values are made from the inputs.
    inputs, targets = 8 * 512, 8 * 128
    dense = 6 * (inputs + targets) * (6 * width * width + 3 * width * hidden)
    logits = 6 * targets * width * vocabulary
    in_attention = 12 * 8 * width * (512 * 512 + 128 * 128 + 128 * 512)
    assert plan["flops"] == {"attention": in_attention, "dense": dense, "logits": logits}
    assert plan["fp8_share"] == pytest.approx(dense / (dense + logits + in_attention) if fp8 else 0)
    assert plan["attention_calls"] == {f"{name} {way}": 1 for name in ATTENTIONS for way in ("forward", "backward")}
    launches = {kind: cost["launches"] for kind, cost in plan["kernels"].items()}
    # Eleven projections, five norms and two MLPs. Each projection's weights and gradient are cast, as is the input of
    # those four that follow no norm or activation. An MLP's first gradient is cast by its activation's kernel.
    assert (launches["TE's norms"], launches["TE's activations"]) == (2 * 5, 2 * 2)
    assert (launches.get("FP8 GEMMs"), launches.get("TE's casts")) == (
        (3 * 11, 2 * 11 + 4 - 2) if fp8 else (None, None)
    )


def test_the_command_plans_a_shipped_config_without_its_data(tmp_path):
    flags = ["--gin_file=gin_configs/models/t5_1_1/tiny.gin", "--gin_file=gin_configs/baselines/recipes/mnli.gin"]
    flags += ["--gin.REMAT_POLICY=full", "--gin.DROPOUT_RATE=0.0", "--gpu=h100", "--num_gpus=1", "--json=plan.json"]
    flags += ["--search=layout", "--hlo=step.hlo", "--gin.SCAN_LAYERS=False"]
    flags += [f"--gin.T5Config.num_{stack}_layers=1" for stack in ("encoder", "decoder")]
    command = [sys.executable, "-m", "t5x_te.plan", *flags]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    assert done.returncode == 0, done.stderr
    for words in ("Nothing was run", "which fits", "all three attentions", "not measured"):
        assert words in done.stdout
    assert sorted(path.name for path in tmp_path.iterdir()) == ["plan.json", "step.hlo"]
    plan = json.loads((tmp_path / "plan.json").read_text())
    assert (plan["fits"], plan["packed"], plan["backend"], plan["collective_bytes"]) == (True, False, "plain", {})
    step = estimate_step((tmp_path / "step.hlo").read_text(), "h100")
    assert (plan["hbm_bytes"], plan["kernel_launches"]) == (step.hbm_bytes, step.kernel_launches)
    assert plan["estimated_seqs_per_second_per_gpu"] == pytest.approx(256 / step.seconds.likely)
    low, likely, high = plan["estimated_seqs_per_second_per_gpu_range"].values()
    assert likely == plan["estimated_seqs_per_second_per_gpu"]
    assert low < likely < high < plan["best_case_seqs_per_second_per_gpu"]
    assert f"{low:,.1f} to {high:,.1f} sequences a second" in done.stdout
    assert shlex.split(plan["command"]) == ["ENABLE_TE=0", "python", *command[1:]]
    # There is room to spare, so the search gives up the remat that was asked for.
    found = plan["layout_search"]
    assert [tried["bindings"].split()[-2:] for tried in plan["layouts_tried"]] == [
        [f"--gin.REMAT_POLICY={remat}", "--gin.SCAN_LAYERS=False"] for remat in ("full", "none")
    ]
    assert (found["batch_size"], found["remat_policy"], found["recomputed_share"]) == (256, "none", 0)
    assert found["estimated_seqs_per_second_per_gpu"] > plan["estimated_seqs_per_second_per_gpu"]
    assert 0.2 < plan["recomputed_share"] < 1 / 3  # at most the forward pass, which is a third of a step


def test_the_gpu_compiler_accepts_our_flags():
    """XLA aborts on one that it does not know. A GEMM left to cuBLAS shows that they took effect."""
    code = """
from t5x_te.parallel.xla_flags import apply_gpu_flags
apply_gpu_flags()
import jax
from t5x_te.planning.gpus import compile_only_devices
where = jax.sharding.SingleDeviceSharding(compile_only_devices("h100", 1)[0])
x = jax.ShapeDtypeStruct((512, 512), "bfloat16", sharding=where)
print(jax.jit(lambda x: (x + 1) @ x).lower(x).compile().as_text())
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "__cublas" in done.stdout
    assert "triton_gemm" not in done.stdout
