"""The network through the interpreted kernels, against XLA's FP8 path from the same scales and dropout masks.

Both compute in bfloat16, and round to it at different points, which moves some values to the next FP8 level.
"""

import dataclasses
import functools

import jax
import pytest

from t5x_te.backends.base import MLP_GEMM, MODULES
from t5x_te.backends.checks.fp8 import Fp8Subject
from t5x_te.backends.checks.verdicts import Fp8Check
from t5x_te.backends.fused_fp8 import FusedFp8Backend
from t5x_te.backends.workload import Matmuls
from t5x_te.parallel.xla_flags import is_tuned_jax
from t5x_te.training.freezing import Tuning
from tests.support.backends import assert_trees_close, gradients_of, relative_error
from tests.support.lora import tuned_gradients
from tests.support.tiny import TINY, features_of, make_model, mesh_of, random_examples

pytestmark = pytest.mark.skipif(not is_tuned_jax(), reason="the kernels are for JAX 0.11.2 to 0.12")

SHALLOW = dataclasses.replace(TINY, num_encoder_layers=1, num_decoder_layers=1)
RELU = dataclasses.replace(SHALLOW, mlp_activations=("relu",), logits_via_embedding=True)
WIDE = dataclasses.replace(SHALLOW, emb_dim=256)  # for the norms' backward kernel
WITHOUT_GEMM = tuple(name for name in MODULES if name != MLP_GEMM)
INTERPRETABLE = MODULES if jax.__version_info__ >= (0, 12) else WITHOUT_GEMM
EXAMPLES = random_examples(16)
PACKED = features_of([EXAMPLES[i : i + 2] for i in range(0, 16, 2)])


@functools.cache
def learnt_scales(architecture, **settings):
    return gradients_of(make_model("xla_fp8", architecture, None, settings, dtype="bfloat16"), PACKED).fp8


def both_ways(architecture=SHALLOW, mesh=None, microbatches=1, settings=None, modules=INTERPRETABLE, **options):
    xla = make_model("xla_fp8", architecture, mesh, settings, dtype="bfloat16", dropout_rate=0.2, **options)
    fused = dataclasses.replace(xla, backend=FusedFp8Backend(xla.backend.settings, emulated=True, fused=modules))
    fp8, key = learnt_scales(architecture, **settings or {}), jax.random.key(0)
    return (gradients_of(model, PACKED, None, fp8, mesh, microbatches, key) for model in (fused, xla))


def assert_alike(fused, xla):
    """Other dropout masks would move the gradients by over 0.7, and a lost shard or factor by over 0.5."""
    assert relative_error(fused.sums.loss, xla.sums.loss) < 5e-3
    assert_trees_close(fused.grads, xla.grads, 0.25)
    assert_trees_close(fused.fp8, xla.fp8, 0.25)


def test_packed_rows_with_dropout():
    assert_alike(*both_ways(modules=WITHOUT_GEMM))


@pytest.mark.slow
@pytest.mark.skipif(MLP_GEMM not in INTERPRETABLE, reason="this JAX cannot interpret a GEMM")
def test_our_gemm_gives_the_mlp_what_xlas_does():
    """The module's own check, whose fallback rounds at the same points."""
    matmuls = Matmuls(3, (16, 16), 64, 64, 64, ("gelu", "linear"), 0.2)
    subject = Fp8Subject(Fp8Check(MLP_GEMM, matmuls), interpreted=True)
    assert list(subject.errors()) == []
    ours, separate = (jax.tree.leaves(program()) for program in (subject.ours(), subject.fallback()))
    assert max(map(relative_error, ours, separate)) < 0.01


@pytest.mark.slow
def test_a_relu_mlp_with_a_margin_in_e4m3_scanned_and_rematerialised():
    """And with one kind of module left to XLA, as after a check that it failed."""
    settings = {"margin": 2, "fp8_format": "e4m3"}
    modules = tuple(name for name in INTERPRETABLE if name != "dense")
    assert_alike(*both_ways(RELU, settings=settings, modules=modules, scan_layers=True, remat_policy="minimal"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("architecture", "shape", "microbatches"),
    [(SHALLOW, (1, 2, 2), 1), (WIDE, (2, 1, 1, 2), 2), (WIDE, (4, 1, 1, 2), 1)],
)
def test_every_mesh_axis(architecture, shape, microbatches):
    fused, xla = both_ways(architecture, mesh_of(*shape), microbatches)
    assert_alike(fused, xla)
    assert all(leaf.is_fully_replicated for leaf in jax.tree.leaves(fused.fp8))


@pytest.mark.slow
def test_adapters_beside_frozen_kernels():
    xla = Tuning(4).applied_to(make_model("xla_fp8", SHALLOW, dtype="bfloat16", dropout_rate=0.2))
    fused = dataclasses.replace(xla, backend=FusedFp8Backend(xla.backend.settings, emulated=True, fused=INTERPRETABLE))
    fp8, key = learnt_scales(SHALLOW), jax.random.key(0)
    assert_alike(*(tuned_gradients(model, PACKED, fp8, key=key) for model in (fused, xla)))
