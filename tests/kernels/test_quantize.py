"""The FP8 kernel in Mosaic's interpreter, where a race or a read out of bounds raises, against plain JAX."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from t5x_te.kernels.checks import QuantizeCase
from t5x_te.kernels.operands import ElementwiseOp, QuantizeInputs, reference_operand
from t5x_te.kernels.quantize import quantize
from t5x_te.parallel.xla_flags import is_tuned_jax

pytestmark = pytest.mark.skipif(not is_tuned_jax(), reason="the kernels are for JAX 0.11.2 to 0.12")

E4M3, E5M2 = "float8_e4m3fn", "float8_e5m2"
CAST, GATED = ElementwiseOp(), ("gelu", "linear")
FLAX = {"gelu": jax.nn.gelu, "relu": jax.nn.relu, "silu": jax.nn.silu, "linear": lambda x: x}
FLAX["gelu_exact"] = lambda x: jax.nn.gelu(x, approximate=False)


def interpreted(case, sources, unit, blocks=2):
    return quantize(case.op, case.dtype, sources, unit, blocks=blocks, interpret=True)


def assert_equals_plain_jax(case, blocks=2):
    sources, unit = case.example()
    actual, expected = (
        interpreted(case, sources, unit, blocks),
        reference_operand(case.op, case.dtype, sources, unit),
    )
    values, wanted = (np.asarray(x.values, np.float32) for x in (actual, expected))
    assert (values != wanted).mean() < 1e-3  # A fused multiply-add can tip a rounding.
    np.testing.assert_array_equal(np.asarray(actual.transposed, np.float32), values.transpose(1, 2, 0))
    assert actual.amax.max() == expected.amax[0]
    assert case.error(sources, unit, actual) is None
    return values


@pytest.mark.parametrize(
    "case",
    [
        QuantizeCase(CAST, E4M3, (128, 3, 64)),
        QuantizeCase(CAST, E4M3, (80, 1, 112), has_row_factors=True, row_groups=1),
        # A tile spans the dropout masks of two or three sequences.
        QuantizeCase(ElementwiseOp(GATED), E4M3, (240, 2, 80), row_groups=5),
        QuantizeCase(ElementwiseOp(GATED, gradient=True), E5M2, (192, 2, 64), row_groups=12),
        QuantizeCase(ElementwiseOp(("relu",)), E4M3, (128, 1, 128), row_groups=2),
        QuantizeCase(ElementwiseOp(("relu",), gradient=True), E4M3, (112, 1, 144)),
    ],
    ids=lambda case: case.name,
)
def test_each_kernel_equals_plain_jax_and_saturates(case):
    values = assert_equals_plain_jax(case)
    assert np.abs(values).max() == jnp.finfo(case.dtype).max


@pytest.mark.slow
@settings(max_examples=8)
@given(
    activations=st.sampled_from([(), ("silu", "linear"), ("linear", "gelu"), ("gelu", "relu"), ("gelu",)]),
    gradient=st.booleans(),
    row_groups=st.integers(1, 5),
    length=st.integers(1, 70),
    width=st.integers(1, 9),
    blocks=st.sampled_from([1, 3, 20]),  # more than there are tiles, too
)
def test_any_shape(activations, gradient, row_groups, length, width, blocks):
    op, shape = (
        ElementwiseOp(activations, gradient and bool(activations)),
        (row_groups * length, len(activations) or 2, 16 * width),
    )
    assert_equals_plain_jax(QuantizeCase(op, E5M2, shape, row_groups=row_groups), blocks)


@pytest.mark.parametrize("bad", [np.inf, np.nan])
def test_a_value_that_is_not_finite_shows_in_the_maximum(bad):
    x = jnp.ones((128, 3, 64), jnp.bfloat16).at[70, 1, 5].set(bad)
    operand = quantize(CAST, E4M3, QuantizeInputs((x,)), jnp.ones(1), blocks=2, interpret=True)
    np.testing.assert_equal(np.max(np.asarray(operand.amax)), np.float32(bad))
    np.testing.assert_equal(float(operand.transposed[1, 5, 70]), min(bad, 448.0))


@pytest.mark.parametrize("activations", [("relu",), GATED, ("silu", "linear"), ("gelu_exact", "relu")], ids="-".join)
def test_the_formulas_equal_jaxs_activations_and_their_autodiff(activations):
    *parts, d_out = np.random.default_rng(0).normal(0, 2, (len(activations) + 1, 500)).astype(np.float32)
    out, backward = jax.vjp(
        lambda *xs: jnp.prod(jnp.stack([FLAX[n](x) for n, x in zip(activations, xs, strict=True)]), 0), *parts
    )
    np.testing.assert_allclose(ElementwiseOp(activations)(parts), [out], atol=1e-5)
    np.testing.assert_allclose(ElementwiseOp(activations, gradient=True)([*parts, d_out]), backward(d_out), atol=5e-5)


@pytest.mark.parametrize(
    ("spoil", "fault"),
    [
        (lambda x: x._replace(values=x.values.at[500, 0, 3].set(jnp.nan)), "off by more than one rounding"),
        (lambda x: x._replace(values=x.values.at[64:65, :, :64].set(x.values[:1, :, :64])), "off by more"),
        (lambda x: x._replace(transposed=x.transposed.at[0, 9, :64].set(0)), "transposed copy differs"),
        (lambda x: x._replace(amax=x.amax * 0.95), "amax is wrong"),
        (
            lambda x: x._replace(
                values=(v := (x.values.astype("float32") * 0.95).astype(E4M3)), transposed=v.transpose(1, 2, 0)
            ),
            "rounded differently",
        ),
    ],
)
def test_the_check_finds_a_small_fault(spoil, fault):
    case = QuantizeCase(CAST, E4M3, (1024, 1, 256))
    sources, unit = case.example()
    assert fault in case.error(sources, unit, spoil(reference_operand(CAST, E4M3, sources, unit)))


def test_the_interpreter_notices_a_buffer_that_is_reused_too_soon():
    """Or it would show nothing that it passes the kernel. A fault leaves it unusable, hence the process."""
    code = """
import jax.numpy as jnp
from t5x_te.kernels import quantize as kernels
wait = kernels.plgpu.wait_smem_to_gmem
kernels.plgpu.wait_smem_to_gmem = lambda n, wait_read_only=False: None if wait_read_only else wait(n)
sources = kernels.QuantizeInputs((jnp.ones((256, 1, 64), jnp.bfloat16),))
print(kernels.quantize(kernels.ElementwiseOp(), "float8_e5m2", sources, jnp.ones(1), blocks=1, interpret=True))
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "RACE DETECTED" in done.stderr
