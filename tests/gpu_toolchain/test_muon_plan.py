"""What Muon adds to a step, by the counts of XLA's GPU compiler."""

import dataclasses

import pytest

from t5x_te.planning import hlo
from t5x_te.planning.compiling import make_plan
from t5x_te.training.muon import Muon
from tests.support.absent_gpus import LENGTHS, MODEST, gpu_mesh, gpu_trainer

pytestmark = [pytest.mark.gpu_toolchain, pytest.mark.filterwarnings("ignore:Error reading persistent compilation")]


def test_each_gpu_orthogonalises_its_share_of_the_matrices():
    trainer = dataclasses.replace(gpu_trainer(gpu_mesh(data=4, optimizer_shards=4)), optimizer=Muon())
    plan = make_plan(trainer, "h100", 16, LENGTHS, packed=False)

    # The sides of attention's matrices and of the MLP's, and one GPU's share of 18 + 6 and of 8 + 4 of them.
    shares = {(MODEST.joined_kv, MODEST.emb_dim): 5 + 2, (MODEST.emb_dim, MODEST.mlp_dim): 2 + 1}
    flops = sum(count * 5 * 2 * short**2 * (2 * long + short) for (short, long), count in shares.items())
    assert plan.flops["optimizer"] == flops
    assert plan.forced_share < 0.001

    # In bfloat16, there and back, less the quarter that stays.
    elements = sum(count * short * long for (short, long), count in shares.items())
    assert plan.collective_bytes["all-to-all"] == elements * 2 * 2 * 3 / 4
    assert (
        sum(plan.collective_bytes.values()) - plan.collective_bytes["all-to-all"] < 1.02 * plan.minimum_collective_bytes
    )

    # Unstacking takes no kernel for each matrix, and no weight is copied before it is overwritten.
    program = hlo.instructions(plan.hlo_text)
    assert not [x for x in program.entry if x.opcode == "copy" and x.operands[0].opcode == "parameter" and x.size > 1e4]
    assert sum("/optimizer/" in x.origin and x.opcode == "fusion" for x in program.entry) < 130
