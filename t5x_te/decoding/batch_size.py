"""The automatic batch size: on a GPU, as many inputs as its free memory safely holds.

A token reads all the decoder's weights however few inputs share it, so a GPU is much faster on a large batch.
"""

import dataclasses
from typing import Literal

import jax.numpy as jnp
from jax.sharding import Mesh

from t5x_te.backends.t5_attention import T5Attention
from t5x_te.decoding.batching import MOST_PACKED, padded_length
from t5x_te.model.model import Model
from t5x_te.model.parameters import count_parameters
from t5x_te.parallel.mesh import batch_shards
from t5x_te.parallel.processes import gather_json

BatchSize = int | Literal["auto"]

USUAL = 32  # What is fast on a CPU, and the least that is tried on a GPU.
_MOST_PER_SHARD = 256  # Beyond this, a token's time grows nearly in proportion.
_FEWEST_BATCHES = 4  # of a larger size, so that the last one's empty slots add at most a quarter
_SAFE_SHARE = 0.6  # of the free memory. The rest is for fragmentation, workspaces and errors in the estimate.

_SCORE_BYTES = 12  # of one attention score: the logit, the weight and a copy
_LONGEST_UNBLOCKED = 1024  # Plain attention over more keys runs in blocks.
_LOGIT_BYTES = 32  # of one logit, with the float32 copies that constraints, sampling and top-k make


@dataclasses.dataclass(frozen=True)
class Work:
    """The most that a batch is asked to do for each input. Scoring has one hypothesis, and encoding none.

    Attributes:
      logit_rows: How many positions' logits are held at a time.
    """

    input_length: int
    target_length: int = 0
    hypotheses: int = 0
    logit_rows: int = 0


def has_memory_limit(mesh: Mesh) -> bool:
    return _own_free_memory(mesh) is not None


def free_memory(mesh: Mesh) -> int:
    """The bytes free on the job's fullest device, so that all processes choose alike. All must call it."""
    return min(gather_json(_own_free_memory(mesh)))


def _own_free_memory(mesh: Mesh) -> int | None:
    stats = [device.memory_stats() or {} for device in mesh.local_devices]
    if not all(one.get("bytes_limit") for one in stats):
        return None
    return min(one["bytes_limit"] - one["bytes_in_use"] for one in stats)


def largest(mesh: Mesh) -> int:
    """The most that is ever chosen on these devices."""
    return _MOST_PER_SHARD * batch_shards(mesh) if has_memory_limit(mesh) else USUAL


def that_fits(model: Model, mesh: Mesh, work: Work, free_bytes: int, wanted: int | None = None) -> int:
    """The largest size up to `wanted` that fits, with a power of two on each shard. It is at least `USUAL`."""
    shards = batch_shards(mesh)
    if mesh.shape["fsdp"] > 1:  # XLA may hold all the gathered weights at once.
        free_bytes -= count_parameters(model.architecture) * _item_size(model) // mesh.shape["model"]
    room = _SAFE_SHARE * free_bytes / bytes_per_input(model, mesh, work)
    per_shard = int(min(room, _MOST_PER_SHARD, room if wanted is None else wanted / shards))
    if per_shard < 1:
        return USUAL
    return max(shards * 2 ** (per_shard.bit_length() - 1), USUAL)


def worth_compiling(inputs: int, compiled: int) -> int:
    """The largest batch size that suits so many inputs, or that of the largest batch `compiled` before."""
    return max(inputs // _FEWEST_BATCHES, compiled)


def bytes_per_input(model: Model, mesh: Mesh, work: Work) -> int:
    """A generous estimate of the memory that one input takes on each device that computes it."""
    arch = model.architecture
    item = _item_size(model)
    heads = arch.num_heads // mesh.shape["model"]
    inputs = padded_length(work.input_length)
    targets = work.target_length * work.hypotheses
    packed_inputs = MOST_PACKED * inputs

    # The widest step of one layer, in float32.
    activations = 4 * (4 * arch.emb_dim + (4 * arch.joined_kv + 2 * arch.mlp_dim) // mesh.shape["model"])
    if not isinstance(model.backend.attention, T5Attention):
        activations += _SCORE_BYTES * heads * min(max(packed_inputs, work.target_length), _LONGEST_UNBLOCKED)
    keys_and_values = 2 * arch.num_decoder_layers * heads * arch.head_dim * item if work.hypotheses else 0
    cached_tokens = inputs + 2 * targets  # While the cache grows, there are two.
    scores = _SCORE_BYTES * heads * work.hypotheses * (packed_inputs + targets)
    logits = _LOGIT_BYTES * arch.vocab_size * work.logit_rows
    return activations * max(inputs, work.target_length) + keys_and_values * cached_tokens + scores + logits


def _item_size(model: Model) -> int:
    return jnp.dtype(model.options.dtype).itemsize
