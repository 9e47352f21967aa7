"""The MLP's GEMM in Mosaic's interpreter, where a race or a read out of bounds raises, against plain JAX."""

import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from t5x_te.kernels.checks import GemmCase
from t5x_te.kernels.interpreter import interpreted
from t5x_te.kernels.mlp_gemm import _Plan, mlp_gemm
from t5x_te.kernels.operands import ElementwiseOp, reference_gemm
from t5x_te.parallel.xla_flags import is_tuned_jax

pytestmark = pytest.mark.skipif(not is_tuned_jax() or jax.__version_info__ < (0, 12), reason="needs JAX 0.12")

E4M3, E5M2 = "float8_e4m3fn", "float8_e5m2"
GATED, RELU = ("gelu", "linear"), ("relu",)


def run(case, inputs, scale_inv, blocks=2):
    return interpreted(mlp_gemm, case.op, case.dtype, blocks=blocks)(inputs, scale_inv)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "blocks"),
    [
        # A block takes two tiles, and so goes round its stages. A chunk spans the dropout masks of two sequences.
        (GemmCase(ElementwiseOp(GATED), E4M3, rows=240, depth=272, width=144, row_groups=5), 2),
        (GemmCase(ElementwiseOp(GATED, gradient=True), E5M2, rows=272, depth=272, width=80, row_groups=17), 2),
        # Two clusters have a tile each, and more slots for the amax than they need.
        (GemmCase(ElementwiseOp(RELU), E4M3, rows=272, depth=48, width=208, row_groups=2), 7),
        (GemmCase(ElementwiseOp(RELU, gradient=True), E4M3, rows=208, depth=128, width=144), 4),
    ],
    ids=lambda x: getattr(x, "name", x),
)
def test_each_kernel_equals_plain_jax_and_saturates(case, blocks):
    inputs, scale_inv = case.example()
    actual = run(case, inputs, scale_inv, blocks)
    expected = reference_gemm(case.op, case.dtype, inputs, scale_inv)
    values, wanted = (np.asarray(x.operand.values, np.float32) for x in (actual, expected))
    assert (values != wanted).mean() < 1e-3  # A fused multiply-add can tip a rounding.
    assert np.abs(values).max() == jnp.finfo(case.dtype).max
    assert actual.operand.amax.max() == expected.operand.amax[0]
    assert case.error(inputs, scale_inv, actual) is None


@pytest.mark.slow
def test_a_relu_passes_the_gradient_of_units_too_small_for_fp8_and_a_nan_shows_in_the_amax():
    forward = GemmCase(ElementwiseOp(RELU), E4M3, 32, 64, 64)
    inputs, _ = forward.example()
    hidden, gates = run(forward, inputs._replace(x=inputs.x.at[-1, 0].set(jnp.nan)), jnp.full(1, 1e6))
    assert gates is None
    assert np.isnan(np.max(np.asarray(hidden.amax)))
    assert not np.asarray(hidden.values[:-1], np.float32).any()

    backward = GemmCase(ElementwiseOp(RELU, gradient=True), E5M2, 32, 64, 64)
    ones = inputs._replace(x=jnp.ones((32, 64), E5M2), kernel=jnp.ones((1, 64, 64), E4M3), saved=hidden.transposed)
    d_gates = np.asarray(run(backward, ones, jnp.ones(1)).operand.values[:-1, 0], np.float32)
    is_active = np.asarray(inputs.x[:-1], np.float32) @ np.asarray(inputs.kernel[0], np.float32).T > 0
    np.testing.assert_array_equal(d_gates, is_active * 64 * float(inputs.factor[0]))


@pytest.mark.parametrize(("rows", "width", "depth"), [(9216, 2816, 1024), (2304, 5120, 2048), (4096, 10240, 4096)])
def test_the_blocks_take_each_tile_once_at_sizes_too_large_to_interpret(rows, width, depth):
    """The last two have several bands of weights, of which xl's last is narrower."""
    plan = _Plan(ElementwiseOp(GATED), rows, width, depth, group_rows=rows, most_blocks=132)

    def tiles_of_block():
        turns = jnp.arange(2 + rows * width // 128**2 // 132)
        return jnp.stack(jax.vmap(plan.tile)(turns), 1), turns < plan.turns()

    cluster = jax.vmap(tiles_of_block, axis_name="block", axis_size=2)
    tiles, is_taken = jax.device_get(jax.jit(jax.vmap(cluster, axis_name="cluster", axis_size=plan.clusters))())
    assert sorted(map(tuple, tiles[is_taken])) == list(np.ndindex(rows // 128, width // 128))
    assert (tiles[:, 0, :, 1] == tiles[:, 1, :, 1]).all()  # A cluster shares one fetch of the weights.


@pytest.mark.parametrize(
    ("activations", "spoil", "fault"),
    [
        (GATED, lambda x: x._replace(gates=x.gates.at[200, 1, 3].add(0.125)), "a gate is wrong"),
        (
            RELU,
            lambda x: x._replace(operand=x.operand._replace(transposed=jnp.abs(x.operand.transposed))),
            "the sign of a zero",
        ),
    ],
)
def test_the_check_finds_a_small_fault(activations, spoil, fault):
    case = GemmCase(ElementwiseOp(activations), E4M3, 256, 128, 128)
    inputs, scale_inv = case.example()
    right = reference_gemm(case.op, case.dtype, inputs, scale_inv)
    assert case.error(inputs, scale_inv, right) is None
    assert fault in case.error(inputs, scale_inv, spoil(right))


@pytest.mark.slow
def test_the_interpreter_notices_a_product_that_is_overwritten_before_its_gates_are_stored():
    """A fault leaves the interpreter unusable, hence the process."""
    code = """
from t5x_te.kernels import checks, mlp_gemm as kernels
wait = kernels.plgpu.wait_smem_to_gmem
kernels.plgpu.wait_smem_to_gmem = lambda n, wait_read_only=False: None if wait_read_only and not n else wait(n)
case = checks.GemmCase(kernels.ElementwiseOp(("gelu", "linear")), "float8_e4m3fn", 256, 128, 256)
print(kernels.mlp_gemm(case.op, case.dtype, *case.example(), blocks=2, interpret=True))
"""
    environment = os.environ | {"PJRT_NPROC": "16"}
    done = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True, timeout=600)
    assert "RACE DETECTED" in done.stderr
