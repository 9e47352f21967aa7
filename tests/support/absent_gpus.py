"""Trainers on devices that only compile."""

from t5x_te.backends.selection import select_backend
from t5x_te.backends.settings import BackendSettings
from t5x_te.backends.workload import Matmuls, Workload
from t5x_te.model.architecture import Architecture
from t5x_te.model.model import Model
from t5x_te.model.options import ModelOptions
from t5x_te.parallel.mesh import MeshSettings, make_mesh, with_optimizer_shards
from t5x_te.planning.gpus import compile_only_devices
from t5x_te.training.gradients import Objective
from t5x_te.training.losses import CrossEntropy
from t5x_te.training.optimizers import AdamW
from t5x_te.training.step import Trainer

# No two dimensions of an attention are alike, so that a shape tells what an array is.
MODEST = Architecture(
    vocab_size=2048, emb_dim=768, num_heads=6, head_dim=64, mlp_dim=2048, num_encoder_layers=2, num_decoder_layers=2
)
LENGTHS = (128, 48)


def gpu_mesh(gpu="h100", data=1, fsdp=1, model=1, optimizer_shards=1):
    mesh = make_mesh(MeshSettings(model=model, fsdp=fsdp), compile_only_devices(gpu, data * fsdp * model))
    return with_optimizer_shards(mesh, optimizer_shards)


def gpu_trainer(mesh, packed=False, microbatches=1, dropout_rate=0.0, tuned=False, dtype="auto", **backend):
    """Scanned with remat and without our kernels, which compiles soonest, unless it is `tuned` as a run is."""
    backend.setdefault("attention", "auto" if tuned else "cudnn")
    options = ModelOptions(dtype, dropout_rate=dropout_rate, scan_layers=not tuned).resolved(on_gpu=True)
    matmuls = Matmuls(1, LENGTHS, MODEST.emb_dim, MODEST.joined_kv, MODEST.mlp_dim, (), 0.0) if tuned else None
    workload = Workload(MODEST.num_heads, MODEST.head_dim, options.dtype, LENGTHS, packed, True, matmuls)
    model = Model(MODEST, options, select_backend(BackendSettings(amax_history_len=16, **backend), mesh, workload))
    return Trainer(Objective(model, CrossEntropy(), microbatches), AdamW(), mesh)
