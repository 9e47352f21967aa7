"""The least that each GPU must send in a step under a given layout, with ring collectives."""

import math

import jax.numpy as jnp

from t5x_te.model.architecture import Architecture
from t5x_te.model.flops import training_flops
from t5x_te.model.lora import adaptable
from t5x_te.model.parameters import count_parameters
from t5x_te.parallel.mesh import axis_sizes, batch_shards
from t5x_te.training.freezing import count_trained
from t5x_te.training.step import Trainer


def minimum_bytes(trainer: Trainer, batch_size: int, lengths: tuple[int, int]) -> int:
    """With everything sent in the compute dtype, or in FP8 where the layers' weights are used in FP8."""
    model, microbatches = trainer.objective.model, trainer.objective.microbatches
    arch, width = model.architecture, jnp.dtype(model.options.dtype).itemsize
    data, fsdp, split = axis_sizes(trainer.mesh).values()
    weights, trained = count_parameters(arch) / split, count_trained(model) / split
    in_layers = training_flops(arch, 1, 1).dense / 6 / split

    reduced = 2 * _ring(data) * trained * width / fsdp
    if model.backend.settings.enable_fp8:  # The second half of that is a sharded optimizer's gather of the weights.
        specs = model.trained_specs
        in_fp8 = sum(math.prod(specs[name].shape) for name in adaptable(arch) if name in specs) / split
        reduced -= _ring(trainer.mesh.shape["optimizer"]) * in_fp8 * (width - 1) / fsdp
    # Weights that stay split are gathered for each pass over a microbatch, and its gradients are scattered at once.
    gathered = 2 * in_layers * (1 if model.backend.settings.enable_fp8 else width) + (weights - in_layers) * width
    sharded = microbatches * _ring(fsdp) * (gathered + trained * width)
    rows = batch_size // batch_shards(trainer.mesh)
    activations = 2 * _ring(split) * rows * _vectors_reduced(arch, *lengths) * arch.emb_dim * width
    return round(reduced + sharded + activations + _reference_bytes(trainer, rows, lengths))


def _reference_bytes(trainer: Trainer, rows: int, lengths: tuple[int, int]) -> float:
    """For the forward pass of a teacher or reference."""
    reference = trainer.objective.reference
    if reference is None:
        return 0
    arch = reference.architecture
    _, fsdp, split = axis_sizes(trainer.mesh).values()
    gathered = trainer.objective.microbatches * _ring(fsdp) * count_parameters(arch) / split
    activations = _ring(split) * rows * _vectors_reduced(arch, *lengths) * arch.emb_dim
    return (gathered + activations) * jnp.dtype(reference.options.dtype).itemsize


def _ring(gpus: int) -> float:
    return (gpus - 1) / gpus


def _vectors_reduced(arch: Architecture, inputs: int, targets: int) -> int:
    """Under tensor parallelism, for one row: each block's output going forward and its input's gradient going back."""
    blocks = 2 * (2 * arch.num_encoder_layers * inputs + 3 * arch.num_decoder_layers * targets)
    embeddings, encoder_output, decoder_output = inputs + targets, inputs, targets
    return blocks + embeddings + encoder_output + decoder_output
