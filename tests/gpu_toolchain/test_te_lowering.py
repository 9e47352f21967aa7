"""The step that real Transformer Engine traces for an H100, with its custom calls on.

Only TE's questions to the device are answered here: its capability, the workspace sizes and the kernel selector.
"""

import collections
import importlib
import re

import jax
import pytest

from t5x_te.backends.te_loading import load_te
from tests.support.absent_gpus import LENGTHS, MODEST, gpu_mesh, gpu_trainer
from tests.support.te_kernels import forget_the_device

pytestmark = pytest.mark.gpu_toolchain

INPUTS, TARGETS = LENGTHS


@pytest.fixture
def selector(monkeypatch):
    """Set `selector.accepts` to a test of TE's `FusedAttnParams`."""
    load_te()
    extension = importlib.import_module("transformer_engine_jax")
    backends, workspace = extension.NVTE_Fused_Attn_Backend, ((1,), extension.DType.kByte)

    def select(params):
        return (backends.NVTE_F16_arbitrary_seqlen, "") if select.accepts(params) else (backends.NVTE_No_Backend, "no")

    select.accepts = lambda params: True
    monkeypatch.setenv("NVTE_JAX_CUSTOM_CALLS", "true")
    monkeypatch.setattr(extension, "get_fused_attn_backend", select)
    for module in (extension, importlib.import_module("transformer_engine.jax.cpp_extensions.gemm")):
        monkeypatch.setattr(module, "get_device_compute_capability", lambda gpu: 90)
    for side in ("fwd", "bwd"):
        monkeypatch.setattr(extension, f"get_norm_{side}_workspace_sizes", lambda *_: (workspace,))
        monkeypatch.setattr(extension, f"get_fused_attn_{side}_workspace_sizes", lambda *_: workspace)
    forget_the_device()
    yield select
    forget_the_device()


def traced(packed, mesh=None, **settings):
    trainer = gpu_trainer(mesh or gpu_mesh(), packed, use_te=True, **settings)
    assert not trainer.objective.model.backend.emulated
    return trainer.trace(trainer.abstract_batch(8, *LENGTHS, packed))


def equations(jaxpr):
    for equation in jaxpr.eqns:
        yield equation
        for inner in jax.extend.core.jaxprs_in_params(equation.params):
            yield from equations(inner)


def attentions(step, direction):
    """(queries, keys, head size, has a bias, mask) of each fused call."""
    calls = [e for e in equations(step.jaxpr) if e.primitive.name.startswith(f"te_fused_attn_{direction}")]
    shapes = [[operand.aval.shape for operand in call.invars[:4]] for call in calls]
    masks = [call.params["config"].attn_mask_type.name.removesuffix("_MASK") for call in calls]
    return sorted((q[1], k[1], q[3], bias != (0,), mask) for (q, k, _, bias), mask in zip(shapes, masks, strict=True))


FOLDED = [(TARGETS, TARGETS, 80, True, "CAUSAL"), (TARGETS, INPUTS, 80, False, "NO"), (INPUTS, INPUTS, 80, True, "NO")]
BY_LENGTHS = [
    (TARGETS, TARGETS, 64, True, "PADDING_CAUSAL"),
    (TARGETS, INPUTS, 64, False, "PADDING"),
    (INPUTS, INPUTS, 64, True, "PADDING"),
]


@pytest.mark.parametrize(("packed", "fp8"), [(True, "delayed"), (False, "current"), (False, None)])
def test_the_step_is_made_of_te_calls(selector, packed, fp8):
    step = traced(packed, enable_fp8=bool(fp8), scaling=fp8 or "delayed", dropout_rate=0.1 * packed)
    text = step.lower().as_text()
    calls = collections.Counter(re.findall(r"custom_call @(te_\w+)", text))

    assert attentions(step, "forward") == attentions(step, "backward") == (FOLDED if packed else BY_LENGTHS)
    assert calls["te_fused_attn_forward_ffi"] == calls["te_fused_attn_backward_ffi"] == 3
    assert {"te_gemm_v2_ffi", "te_norm_forward_ffi", "te_norm_backward_ffi", "te_act_lu_ffi"} <= calls.keys()
    assert ("te_dbias_quantize_ffi" in calls) == ("f8E5M2" in text) == bool(fp8)
    assert set(re.findall(r"use_split_accumulator = (\w+)", text)) == {"true"}
    primitives = collections.Counter(equation.primitive.name for equation in equations(step.jaxpr))
    assert primitives["te_gemm_v2_ffi_wrapper"] == 3 * (4 + 7)  # the products of an encoder and a decoder layer
    assert primitives["dot_general"] == 3  # the logits alone


def test_padding_is_folded_in_where_te_will_not_fuse_it_with_a_bias(selector):
    selector.accepts = lambda params: not (params.bias_num_heads and "PADDING" in params.attn_mask_type.name)
    assert attentions(traced(packed=False), "backward") == [FOLDED[0], BY_LENGTHS[1], FOLDED[2]]


def test_our_attention_lowers_between_tes_modules(selector):
    text = traced(True, gpu_mesh(data=2, model=2), enable_fp8=True, attention="t5").lower().as_text()
    calls = set(re.findall(r"custom_call @(\w+)", text))
    assert any(name.startswith("mosaic_gpu") for name in calls)
    assert not any("fused_attn" in name for name in calls)


def test_unfused_attention_stays_unfused_though_te_has_a_kernel(selector):
    """That kernel would read a packed mask as one example a row."""
    assert attentions(traced(packed=True, attention="unfused"), "forward") == []


@pytest.mark.parametrize(("mesh", "microbatches"), [({"data": 2, "fsdp": 2, "model": 2}, 1), ({"data": 2}, 2)])
def test_te_partitions_its_kernels_over_a_mesh(selector, mesh, microbatches):
    step = traced(True, gpu_mesh(**mesh), enable_fp8=True, microbatches=microbatches)
    lowered = step.lower()
    text = lowered.compile({"xla_early_exit_with_layouts": True}).as_text()
    rows, heads = 8 // mesh["data"] // mesh.get("fsdp", 1) // microbatches, MODEST.num_heads // mesh.get("model", 1)
    assert re.search(rf"bf16\[{rows},{INPUTS},{heads},80\].*te_fused_attn_backward_ffi", text)
    assert re.search(rf"bf16\[{rows},{INPUTS},3,{heads * 64}\].*te_gemm_v2_ffi", text)
    if microbatches == 1:  # Otherwise each shard runs alone, and its maxima are merged afterwards.
        # An amax for each operand, over all eight devices. XLA reduces both layers' at once, after their loop.
        amaxes = re.findall(r"f32\[2,1,1\]\S* all-reduce\(.*replica_groups=\{\{0,1,2,3,4,5,6,7\}\}", text)
        assert len(amaxes) == 3 * (4 + 7)
        meanings = re.findall(r'jax.te_call = "(.*?)"', lowered.as_text())
        assert any("ActLuPrimitive" in meaning for meaning in meanings)
        assert not [meaning for meaning in meanings if " at 0x" in meaning]  # An address would miss the cache.


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_float32_is_kept_from_tes_gemm_which_would_multiply_it_in_tf32(selector, monkeypatch, dtype):
    monkeypatch.delenv("NVTE_JAX_CUSTOM_CALLS")
    step = list(equations(traced(packed=False, dtype=dtype, attention="unfused").jaxpr))
    assert any(equation.primitive.name.startswith("te_norm") for equation in step)
    assert any(equation.primitive.name.startswith("te_gemm") for equation in step) == (dtype == "bfloat16")
    precisions = {equation.params["precision"] for equation in step if equation.primitive.name == "dot_general"}
    assert (precisions == {(jax.lax.Precision.HIGHEST,) * 2}) == (dtype == "float32")
