"""What a decoding step does on an H100, read from the compiled program. Nothing is run."""

import re

import jax
import numpy as np
import pytest

from t5x_te.decoding import fp8 as decoding_fp8
from t5x_te.decoding import programs
from t5x_te.decoding.beam import BeamSearch
from t5x_te.decoding.weights import weights_from_params
from t5x_te.parallel.mesh import sharding
from t5x_te.parallel.xla_flags import compiler_options
from t5x_te.planning import census, compiling, hlo
from t5x_te.planning.gpus import tracing_for
from tests.support.absent_gpus import MODEST, gpu_mesh, gpu_trainer

pytestmark = pytest.mark.gpu_toolchain

ROWS, BEAMS, LENGTH = 32, 4, 40


def test_a_sharded_fp8_step_has_fp8_gemms_and_gathers_only_its_own_logits():
    mesh = gpu_mesh(data=2, model=2)
    trainer = gpu_trainer(mesh, enable_fp8=True, attention="t5")
    model, state = trainer.objective.model.for_inference(has_fp8_scales=True), trainer.abstract_state

    def predict(params, fp8, tokens, indices):
        weights = jax.lax.optimization_barrier(weights_from_params(model, params, fp8))
        memory = programs.encode(model, weights, tokens, (tokens > 0).sum(1, keepdims=True))
        search, weights = BeamSearch(LENGTH, 1, BEAMS, 0.6), decoding_fp8.quantized(model, weights)
        return programs.begin(decoding_fp8.for_decoding(model), search, LENGTH, weights, memory, 0, indices)

    batch = (
        jax.ShapeDtypeStruct(shape, np.int32, sharding=sharding(mesh, "batch")) for shape in ((ROWS, 128), (ROWS,))
    )
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh), tracing_for((9, 0)):
        lowered = jax.jit(predict).trace(state.params, state.fp8, *batch).lower()
    text = lowered.compile(compiler_options() | compiling._QUICK_KERNELS | compiling._SINCE_JAX_0_12).as_text()
    assert sum(map(census.is_own_attention, hlo.instructions(text))) == MODEST.num_encoder_layers

    body = re.search(r" while\(.*body=%([^\s,]+)", text)[1]
    step = hlo.instructions(text.replace("ENTRY ", "").replace(f"\n%{body} (", f"\nENTRY %{body} ("))
    assert sum(i.target.endswith("matmul$f8") for i in step) == 6 * MODEST.num_decoder_layers
    gathered = [i.results[-1].size for i in step if i.opcode in ("all-gather", "all-gather-start")]
    assert gathered == [ROWS // 2 * BEAMS * MODEST.vocab_size]
