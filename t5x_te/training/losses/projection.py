"""The output projection, fused with what is computed from the logits so that a batch's logits are never held at once.

Shapes: B sequences, T target positions, E width, V vocabulary, S batch shards, N tokens of a shard's chunk.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from t5x_te.parallel.mesh import automatic_batch_shards, constrain, stored_axes

# Tokens whose logits a device holds at a time: enough for a GEMM to run at full speed, at 0.25 GB for T5's vocabulary.
CHUNK_TOKENS = 2048
_RECOMPUTED = "rematted_computation"  # JAX's name for work that is done a second time, by which `plan` counts it.

# From logits [S, N, V] and a chunk's other operands, to its results and the gradient of those logits.
ChunkFunction = Callable[..., tuple[Any, Any]]


class Sums(NamedTuple):
    """Weighted sums over a batch's tokens or examples: the loss, which is differentiated, and what is only logged."""

    loss: jax.Array
    metrics: dict[str, jax.Array]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def projected_sums(
    function: ChunkFunction,
    hidden: jax.Array,
    kernel: jax.Array,
    per_token: Sequence[jax.Array],
    whole: Sequence[jax.Array] = (),
) -> Sums:
    """The `Sums` that `function` gives for the logits `hidden [B, T, E] @ kernel [E, V]`.

    Args:
      function: Is called with a chunk of the logits, that chunk of each of `per_token`, and `whole`.
      per_token: Arrays [B, T] or [B, T, X]. Their chunks are [S, N, 1] or [S, N, X], padded with zeros.
    """
    sums, _ = _by_chunks(function, hidden, kernel, per_token, whole, with_gradients=False)
    return jax.tree.map(jnp.sum, sums)


def _sums_forward(function: ChunkFunction, *operands: Any) -> tuple[Sums, tuple[jax.Array, ...]]:
    # The loss is the last thing computed, so its gradient can be taken while each chunk's logits are still there.
    sums, gradients = _by_chunks(function, *operands, with_gradients=True)
    return jax.tree.map(jnp.sum, sums), gradients


def _sums_backward(function: ChunkFunction, gradients: tuple[jax.Array, ...], d: Sums) -> tuple[jax.Array | None, ...]:
    d_hidden, d_kernel = (gradient * d.loss.astype(gradient.dtype) for gradient in gradients)
    return d_hidden, d_kernel, None, None


projected_sums.defvjp(_sums_forward, _sums_backward)


@jax.custom_vjp
def projected_log_likelihoods(hidden: jax.Array, kernel: jax.Array, targets: jax.Array) -> jax.Array:
    """The log-probability [B, T] of each target token. The backward pass computes each chunk's logits again."""
    return _likelihoods_forward(hidden, kernel, targets)[0]


def _likelihoods_forward(hidden: jax.Array, kernel: jax.Array, targets: jax.Array) -> tuple[jax.Array, tuple]:
    def of_chunk(logits: jax.Array, targets: jax.Array) -> tuple[tuple[jax.Array, jax.Array], None]:
        target_logit = jnp.where(is_target(logits, targets), logits, 0).sum(-1, keepdims=True)
        return (target_logit, jax.nn.logsumexp(logits, -1, keepdims=True)), None

    results, _ = _by_chunks(of_chunk, hidden, kernel, [targets], (), with_gradients=False)
    target_logit, log_z = (_from_chunks(x, targets.shape) for x in results)
    return target_logit - log_z, (hidden, kernel, targets, log_z)


def _likelihoods_backward(saved: tuple, d: jax.Array) -> tuple[jax.Array | None, ...]:
    def of_chunk(logits: jax.Array, targets: jax.Array, log_z: jax.Array, d: jax.Array) -> tuple[None, jax.Array]:
        return None, d * (is_target(logits, targets) - jnp.exp(logits - log_z))

    hidden, kernel, targets, log_z = saved
    _, gradients = _by_chunks(of_chunk, hidden, kernel, [targets, log_z, d], (), with_gradients=True, scope=_RECOMPUTED)
    return *gradients, None


projected_log_likelihoods.defvjp(_likelihoods_forward, _likelihoods_backward)


def project(hidden: jax.Array, kernel: jax.Array) -> jax.Array:
    """Float32 logits, for an array with three axes of which the first is the batch's."""
    return constrain(jnp.matmul(hidden, kernel, preferred_element_type=jnp.float32), "batch", None, "vocab")


def is_target(logits: jax.Array, targets: jax.Array) -> jax.Array:
    return targets == jnp.arange(logits.shape[-1])


def _by_chunks(
    function: ChunkFunction,
    hidden: jax.Array,
    kernel: jax.Array,
    per_token: Sequence[jax.Array],
    whole: Sequence[jax.Array],
    with_gradients: bool,
    scope: str = "logits",
) -> tuple[Any, tuple[jax.Array, ...]]:
    """The function's results, stacked by chunk, and `with_gradients` the gradients of `hidden` and `kernel`."""
    kernel = constrain(kernel, None, "vocab")

    def one_chunk(total: jax.Array | None, chunk: tuple[jax.Array, ...]) -> tuple[jax.Array | None, tuple]:
        x, *operands = chunk
        with jax.named_scope(scope):
            logits = project(x, kernel)
        results, d_logits = function(logits, *operands, *whole)
        if not with_gradients:
            return None, (results, None)
        d_logits = d_logits.astype(x.dtype)
        d_kernel = jnp.einsum("sne,snv->sev", x, d_logits, preferred_element_type=jnp.float32)
        total = d_kernel if total is None else total + d_kernel
        total = constrain(total, "batch", None, "vocab")
        return total, (results, jnp.einsum("snv,ev->sne", d_logits, kernel))

    chunked = tuple(_into_chunks(x) for x in (hidden, *per_token))
    chunks, shards = chunked[0].shape[:2]
    if chunks == 1:
        d_kernel, outputs = one_chunk(None, tuple(x[0] for x in chunked))
        results, d_hidden = jax.tree.map(lambda x: x[None], outputs)
    else:
        start = jnp.zeros((shards, *kernel.shape)) if with_gradients else None
        d_kernel, (results, d_hidden) = jax.lax.scan(one_chunk, start, chunked)
    if d_kernel is None:
        return results, ()
    stored = stored_axes(jax.sharding.get_abstract_mesh(), kernel.shape, ("embed", "vocab"))
    d_kernel = d_kernel.astype(kernel.dtype).sum(0, dtype=kernel.dtype)
    return results, (_from_chunks(d_hidden, hidden.shape), constrain(d_kernel, *stored))


def _into_chunks(x: jax.Array) -> jax.Array:
    """[chunks, S, N, X] from [B, T, X] or [B, T].

    Each batch shard gets an axis entry of its own, so that nothing crosses devices until the loop has ended.
    """
    shards = automatic_batch_shards()
    tokens = x.shape[0] * x.shape[1] // shards
    chunks = math.ceil(tokens / CHUNK_TOKENS)
    chunk_size = math.ceil(tokens / chunks)
    x = x.reshape(shards, tokens, -1)
    x = jnp.pad(x, [(0, 0), (0, chunks * chunk_size - tokens), (0, 0)]).reshape(shards, chunks, chunk_size, -1)
    return constrain(x.swapaxes(0, 1), None, "batch")


def _from_chunks(x: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    chunks, shards, chunk_size, _ = x.shape
    tokens = shape[0] * shape[1] // shards
    return x.swapaxes(0, 1).reshape(shards, chunks * chunk_size, -1)[:, :tokens].reshape(shape)
