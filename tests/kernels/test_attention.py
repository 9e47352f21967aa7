"""Our attention kernels in Mosaic's interpreter, where a race or a read out of bounds raises, against float32."""

import dataclasses
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from t5x_te.backends.attention import UnfusedAttention
from t5x_te.backends.checks.attention import (
    TOLERANCE,
    as_results,
    both_passes,
    distances_from_reference,
    example,
    segment_ids,
)
from t5x_te.backends.t5_attention import T5Attention
from t5x_te.backends.workload import Matmuls, Workload
from t5x_te.kernels.attention_inputs import BLOCK, segments_and_ranges
from tests.support.backends import relative_error

pytestmark = pytest.mark.skipif(jax.__version_info__[:2] != (0, 12), reason="only JAX 0.12 interprets them")

KERNEL = T5Attention(interpreted=True)
ENCODER, DECODER, CROSS = "encoder self-attention", "decoder self-attention", "cross-attention"


def workload_of(lengths, heads=1, head_dim=64, dropout=0.0, **more):
    return Workload(heads, head_dim, "bfloat16", lengths, True, True, Matmuls(1, lengths, 0, 0, 0, (), dropout), **more)


def by_definition(case):
    """The output and every gradient, from JAX's own attention and a bias gathered from its table."""
    (layer,), mask = case.layers, case.mask
    allowed = (mask.queries[:, :, None] == mask.keys[:, None]) & (mask.queries[:, :, None] > 0)

    def attend(arrays, table):
        parts = [x[:, :, part] for x in arrays for part in range(x.shape[2])]
        q, k, v = (x.reshape(*x.shape[:2], -1, layer.head_dim) for x in parts)
        v, bias = v if layer.keep_mask is None else v * layer.keep_mask / layer.keep_rate, None
        if table is not None:
            offsets, limit = np.arange(k.shape[1]) - np.arange(q.shape[1])[:, None], case.bias.limit
            bias = table[None, :, np.array(case.bias.buckets)[offsets.clip(-limit, limit) + limit]]
        out = jax.nn.dot_product_attention(
            q, k, v, bias, allowed[:, None], scale=layer.query_scale, is_causal=mask.causal
        )
        return out.reshape(*q.shape[:2], -1) * allowed.any(-1, keepdims=True)

    out, backward = jax.vjp(attend, [x.astype("f4") for x in layer.arrays], case.bias and case.bias.table)
    d_arrays, d_table = backward(case.d_out.astype("f4"))
    return as_results(([out], [d_arrays], d_table))


def assert_within_a_percent(workload, attention, rows, logit_size=1.0, seed=0):
    problem, rng = workload.attentions()[attention], np.random.default_rng(seed)
    keys = segment_ids(rng, problem.keys, rows)
    case = example(
        workload, problem, keys if problem.bias else segment_ids(rng, problem.queries, rows), keys, 1, logit_size
    )
    actual, expected = as_results(both_passes(KERNEL, "bfloat16", True, case)), by_definition(case)
    assert len(actual) == len(expected) == 4 + problem.bias
    assert max(map(relative_error, actual, expected)) < 0.01
    assert not actual[0][np.asarray(case.mask.queries) == 0].any()


def test_packed_and_empty_rows_with_dropout_and_logits_as_large_as_100():
    assert_within_a_percent(workload_of((75, 75), dropout=0.1), DECODER, [(3, 0.95), (0, 0.0)], logit_size=30.0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("workload", "attention", "rows"),
    [
        (workload_of((250, 8), bias_limit=20), ENCODER, [(1, 1.0)]),  # Tiles on both sides are beyond the limit.
        (workload_of((8, 190), bias_limit=40, query_scale=0.125), DECODER, [(1, 1.0)]),
        (workload_of((72, 8), heads=2, head_dim=128, fused_projections=False), ENCODER, [(2, 0.9)]),
        (workload_of((8, 256), bias_limit=70, dropout=0.1), DECODER, [(3, 0.7)]),  # The last block is empty.
        (workload_of((130, 70), heads=2, dropout=0.3), CROSS, [(4, 0.9), (0, 0.0)]),
    ],
    ids=["far", "far and causal", "heads of 128", "causal, in two warpgroups", "cross"],
)
def test_each_form(workload, attention, rows):
    assert_within_a_percent(workload, attention, rows)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_random_segment_layouts(seed):
    rng = np.random.default_rng(seed)
    rows = [(rng.integers(1, 12), rng.uniform(0.3, 1)) for _ in range(2)]
    assert_within_a_percent(workload_of((189, 101)), (ENCODER, DECODER, CROSS)[seed], rows, 1 + 14.0 * seed, seed)


@settings(max_examples=15)
@given(st.integers(0, 99), st.booleans(), st.booleans())
def test_every_tile_with_a_visible_key_is_visited_and_in_packed_rows_no_other(seed, causal, in_order):
    rng = np.random.default_rng(seed)
    ids = segment_ids(rng, 5 * BLOCK, [(rng.integers(0, 9), rng.uniform()) for _ in range(3)])
    ids = ids if in_order else rng.permutation(ids.reshape(3, 20, -1), axis=1).reshape(3, -1)
    allowed = (ids[:, :, None] == ids[:, None]) & (ids[:, :, None] > 0)
    needed = (np.tril(allowed) if causal else allowed).reshape(3, 5, BLOCK, 5, BLOCK).any((2, 4))
    ranges = np.asarray(segments_and_ranges(jnp.array(ids), jnp.array(ids), causal)[2])
    visited = (ranges[..., :1] <= np.arange(5)) & (np.arange(5) < ranges[..., 1:])
    both = np.concatenate([needed, needed.swapaxes(1, 2)], axis=1)
    assert (visited == both if in_order else visited >= both).all()


@dataclasses.dataclass(frozen=True)
class Faulty(UnfusedAttention):
    """Right but for one fault of the kind that a kernel could have."""

    fault: str = ""
    checked_logit_std = T5Attention.checked_logit_std

    def __call__(self, q, k, v, bias, mask):
        if self.fault == "no segments":
            mask = mask.replace(queries=mask.queries > 0, keys=mask.keys > 0)
        if self.fault == "not causal":
            mask = mask.replace(causal=False)
        if self.fault == "bias transposed" and bias is not None:
            bias = bias.swapaxes(2, 3)
        if self.fault == "one tile's bias gradient lost" and bias is not None:
            bias = bias.at[..., -BLOCK:, :BLOCK].set(jax.lax.stop_gradient(bias[..., -BLOCK:, :BLOCK]))
        if self.fault == "one tile's key gradient lost":
            k = k.at[0, -BLOCK:, 1].set(jax.lax.stop_gradient(k[0, -BLOCK:, 1]))
        sees_a_key = (mask.allowed().any(-1)[:, 0] & (mask.queries > 0))[..., None, None]
        return super().__call__(q, k, v, bias, mask) * sees_a_key


@pytest.mark.slow
@pytest.mark.parametrize(
    "fault",
    [
        "",
        "no segments",
        "not causal",
        "bias transposed",
        "one tile's bias gradient lost",
        "one tile's key gradient lost",
    ],
)
def test_the_check_catches_planted_faults(fault):
    worst = max(distances_from_reference(Faulty(fault=fault), workload_of((192, 64), heads=2)).values())
    assert (worst > TOLERANCE) == bool(fault)


@pytest.mark.slow
def test_the_interpreter_notices_a_tile_that_is_read_before_it_arrives():
    """Or it would show nothing that it passes the kernel. A fault leaves it unusable, hence the process."""
    code = """
import jax.numpy as jnp
from t5x_te.kernels import attention, attention_inputs as inputs
attention.plgpu.barrier_wait = lambda barrier: None
ids = jnp.ones((1, 64), jnp.int32)
qkv = jnp.ones((1, 64, 192), jnp.bfloat16)
given = inputs.AttentionInputs((qkv,), None, None, *inputs.segments_and_ranges(ids, ids, False))
print(attention.forward(inputs.AttentionConfig(64), False, given, interpret=True))
"""
    assert "RACE DETECTED" in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
