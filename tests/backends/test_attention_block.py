"""Attention that writes FP8 operands, in Mosaic's interpreter with race detection."""

import dataclasses
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from t5x_te.backends import t5_attention
from t5x_te.backends.base import ATTENTION_BLOCK, MODULES
from t5x_te.backends.checks.attention import both_passes, example, segment_ids
from t5x_te.backends.checks.attention_block import kernel_errors
from t5x_te.backends.checks.verify import checks_of, without_kernels
from t5x_te.backends.fused_fp8 import FusedFp8Backend
from t5x_te.backends.selection import select_backend
from t5x_te.backends.settings import BackendSettings
from t5x_te.backends.t5_attention import T5Attention
from t5x_te.training.freezing import Tuning
from tests.kernels.test_attention import CROSS, DECODER, ENCODER, workload_of
from tests.support.backends import assert_trees_close, gradients_of, relative_error
from tests.support.tiny import TINY, features_of, make_model, mesh_of, random_examples

pytestmark = pytest.mark.skipif(jax.__version_info__[:2] != (0, 12), reason="only JAX 0.12 interprets them")

SETTINGS = BackendSettings(use_te=False, enable_fp8=True, fused_kernels=True)
PROJECTIONS = ("norm_dense", "dense")
BLOCK = FusedFp8Backend(SETTINGS, T5Attention(interpreted=True), True, (*PROJECTIONS, ATTENTION_BLOCK))
SMALL = dataclasses.replace(TINY, num_heads=1, head_dim=64, num_encoder_layers=1, num_decoder_layers=1)


def case_of(workload, attention, rows):
    shape = workload.attentions()[attention]
    rng = np.random.default_rng(0)
    keys = segment_ids(rng, shape.keys, rows)
    return example(workload, shape, keys if shape.bias else segment_ids(rng, shape.queries, rows), keys)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("workload", "attention", "rows"),
    [
        (workload_of((200, 8), dropout=0.1), ENCODER, [(3, 0.9)]),
        (workload_of((8, 24), heads=2, head_dim=128, query_scale=0.125), DECODER, [(2, 1.0)]),
        (workload_of((72, 40), dropout=0.3), CROSS, [(4, 0.9), (0, 0.0)]),
    ],
    ids=["two warpgroups", "heads of 128", "cross"],
)
def test_the_operands_are_plain_casts_of_the_bfloat16_results_overflow_included(workload, attention, rows):
    assert list(kernel_errors(BLOCK, case_of(workload, attention, rows))) == []


@pytest.mark.slow
def test_the_operands_leave_out_the_padding_of_odd_lengths():
    given = case_of(workload_of((21, 13)), CROSS, [(1, 1.0), (2, 1.0)])
    (out,), (d_arrays,), _ = both_passes(BLOCK.attention, "bfloat16", True, given)
    config, inputs = t5_attention.kernel_arguments(*given.layers, None, given.mask)
    kernels = t5_attention.Fp8Kernels(True, config, ("float8_e4m3fn",) * 2, (13, 21), amax_slots=2)
    one = jnp.ones(1)
    operand, *saved = kernels.forward(inputs, one)
    d_operands, _ = kernels.backward(inputs, *saved, given.d_out, one, (one, one))
    for (values, transposed, amax), x in zip((operand, *d_operands), (out, *d_arrays), strict=True):
        assert relative_error(values.astype("f4"), x.reshape(values.shape).astype("f4")) < 0.05
        assert (transposed == values.transpose(1, 2, 0)).all()
        assert float(amax.max()) == pytest.approx(float(abs(x).max()), rel=0.01)


@pytest.mark.slow
def test_the_interpreter_notices_an_operand_that_is_copied_out_without_a_fence():
    """A fault leaves the interpreter unusable, hence the process."""
    code = """
import types
import jax.numpy as jnp
from t5x_te.kernels import attention, attention_inputs as inputs, attention_stores as stores
stores.plgpu = types.SimpleNamespace(**vars(stores.plgpu) | {"commit_smem": lambda: None})
ids = jnp.ones((1, 64), jnp.int32)
qkv = jnp.ones((1, 64, 192), jnp.bfloat16)
given = inputs.AttentionInputs((qkv,), None, None, *inputs.segments_and_ranges(ids, ids, False))
print(attention.forward_fp8(inputs.AttentionConfig(64), "float8_e4m3fn", given, jnp.ones(1), interpret=True))
"""
    assert "RACE DETECTED" in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr


FAULTS = {
    "the transposed copy differs": lambda operand: operand._replace(transposed=operand.transposed[..., ::-1]),
    "more than one rounding": lambda operand: operand._replace(values=operand.values.at[3, -1, :8].set(0)),
    "the amax is wrong": lambda operand: operand._replace(amax=0.9 * operand.amax),
}


@pytest.mark.slow
@pytest.mark.parametrize("found", FAULTS)
def test_the_check_catches_planted_faults(found, monkeypatch):
    class Faulty(t5_attention.Fp8Kernels):
        def _operand(self, written, length):
            operand = super()._operand(written, length)
            faulty = FAULTS[found](operand)
            if faulty.values is not operand.values:
                faulty = faulty._replace(transposed=faulty.values.transpose(1, 2, 0))
            return faulty

    monkeypatch.setattr(t5_attention, "Fp8Kernels", Faulty)
    errors = list(kernel_errors(BLOCK, case_of(workload_of((16, 16)), DECODER, [(1, 1.0)])))
    assert len(errors) == 2  # one for each pass
    assert all(found in error for error in errors)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("changes", "mesh_shape", "microbatches", "options"),
    [
        ({"emb_dim": 256}, (1, 1, 1), 2, {"scan_layers": True, "remat_policy": "minimal"}),
        ({"num_heads": 2}, (1, 2, 2), 1, {}),
    ],
    ids=["microbatches, scan and remat", "mesh"],
)
def test_the_network_gets_what_separate_casts_give(changes, mesh_shape, microbatches, options):
    """Its forward pass has the same bits. Other dropout masks would move the gradients by over 0.7."""
    architecture = dataclasses.replace(SMALL, **changes)
    mesh = mesh_of(*mesh_shape)
    examples = random_examples(4)
    features = features_of([examples[:2], examples[2:]])
    xla = make_model("xla_fp8", architecture, mesh, dtype="bfloat16", dropout_rate=0.2, **options)
    key = jax.random.key(0)
    fp8 = jax.tree.map(lambda x: 3 * x, xla.initial_fp8())

    def gradients(fused):
        backend = dataclasses.replace(BLOCK, settings=xla.backend.settings, fused=fused)
        return gradients_of(dataclasses.replace(xla, backend=backend), features, None, fp8, mesh, microbatches, key)

    block, separate = gradients(BLOCK.fused), gradients(PROJECTIONS)
    assert relative_error(block.sums.loss, separate.sums.loss) < 1e-6
    assert_trees_close(block.grads, separate.grads, 0.1)
    assert_trees_close(block.fp8, separate.fp8, 0.1)


def test_it_is_chosen_only_with_our_attention_fused_projections_and_no_adapters():
    workload = workload_of((64, 64))
    backend = select_backend(SETTINGS, mesh_of(), workload)
    assert backend.fused == (*MODULES, ATTENTION_BLOCK)
    assert select_backend(dataclasses.replace(SETTINGS, attention="unfused"), mesh_of(), workload).fused == MODULES
    for change in ({"fused_projections": False}, {"head_dim": 32}):
        assert select_backend(SETTINGS, mesh_of(), dataclasses.replace(workload, **change)).fused == MODULES
    model = dataclasses.replace(make_model("xla_fp8", SMALL, dtype="bfloat16"), backend=backend)
    assert Tuning(4).applied_to(model).backend.fused == MODULES


@pytest.mark.parametrize("failed", [ATTENTION_BLOCK, "attention", *PROJECTIONS, "norm_mlp"])
def test_it_runs_only_if_it_and_the_kernels_around_it_pass_their_checks(failed):
    workload = workload_of((61, 20))
    backend = FusedFp8Backend(BackendSettings(enable_fp8=True), T5Attention(), fused=(*MODULES, ATTENTION_BLOCK))
    checks = {check.name: check for check in checks_of(backend, mesh_of(), workload)}
    assert checks[ATTENTION_BLOCK].workload.lengths == (64, 24)
    remaining = without_kernels(backend, [failed], mesh_of(), workload).fused
    assert (ATTENTION_BLOCK in remaining) == (failed == "norm_mlp")
