"""The programs of prediction. Shapes: B inputs, N hypotheses for each, S input positions, T target positions.

Each function takes a model made by `Model.for_inference`, and is traced with the mesh in use.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from t5x_te.decoding.cache import EncoderMemory, KeysAndValues, attend_cached, empty_cache, grow_cache, reorder_cache
from t5x_te.decoding.guide import Guide
from t5x_te.decoding.search import Search, pick
from t5x_te.decoding.token_graph import START
from t5x_te.decoding.weights import Weights
from t5x_te.model.model import Model
from t5x_te.model.network import T5, Features
from t5x_te.parallel.mesh import constrain, partition_spec

_SCORED_POSITIONS = 16  # whose logits are held at a time
PATIENCE = 8  # Steps before an input counts as a straggler. A label is over by then.


class DecodingState(NamedTuple):
    """The state of a batch's decoding loop after `step` tokens. `guide_states` [B, N] is None without a guide."""

    step: jax.Array
    state: Any
    cache: list[KeysAndValues]
    guide_states: jax.Array | None = None


class SearchResult(NamedTuple):
    """`Search.result` so far, replicated on every device, and whether it is final for each input."""

    tokens: jax.Array
    scores: jax.Array
    final: jax.Array


def encode(model: Model, weights: Weights, tokens: jax.Array, lengths: jax.Array) -> EncoderMemory:
    """Every decoder layer's keys and values for the inputs.

    Each of the R sequences of `tokens` [R, S] holds K inputs of the `lengths` [R, K], from the left. B is R * K.
    """
    per_sequence = lengths.shape[1]
    ends = lengths.cumsum(1)[..., None]
    positions = jnp.arange(tokens.shape[1])
    input_mask = (positions < ends) & (positions >= ends - lengths[..., None])
    segments = (input_mask * jnp.arange(1, per_sequence + 1)[:, None]).sum(1)

    def keys_and_values(t5: T5) -> list[KeysAndValues]:
        return t5.memories(t5.encode(tokens, segments, packed=per_sequence > 1))

    return EncoderMemory.of(model.apply(*weights, keys_and_values), input_mask)


def begin(
    model: Model,
    search: Search,
    positions: int,
    weights: Weights,
    memory: EncoderMemory,
    seed: jax.Array,
    indices: jax.Array,
    stragglers: int | jax.Array = 0,
    guide: Guide | None = None,
) -> tuple[DecodingState, SearchResult]:
    """`decode` from the start. `indices` [B] number the inputs within the whole job, and give their random keys."""
    keys = jax.vmap(jax.random.fold_in, in_axes=(None, 0))(jax.random.key(seed), indices)
    state = search.start(memory.present, keys)
    guide_states = None if guide is None else jnp.full_like(state.last, START)
    start = DecodingState(jnp.int32(0), state, empty_cache(memory, state.last.shape[1]), guide_states)
    return decode(model, search, positions, weights, memory, start, stragglers, guide)


def decode(
    model: Model,
    search: Search,
    positions: int,
    weights: Weights,
    memory: EncoderMemory,
    start: DecodingState,
    stragglers: int | jax.Array = 0,
    guide: Guide | None = None,
) -> tuple[DecodingState, SearchResult]:
    """Decodes until the inputs have `positions` tokens, or all but so many `stragglers` have ended."""
    biases = [bias.at(np.arange(1 - positions, positions)) for bias in model.apply(*weights, T5.decoder_biases)]

    def should_continue(now: DecodingState) -> jax.Array:
        unfinished_inputs = (~search.ended(now.state)).sum()
        return (now.step < positions) & (unfinished_inputs > jnp.where(now.step < PATIENCE, 0, stragglers))

    def one_token(now: DecodingState) -> DecodingState:
        logits, cache = next_logits(model, weights, memory, now.cache, now.state.last, now.step, biases)
        extend = _per_shard(functools.partial(_extend, search))
        state, guide_states, parents = extend(now.state, now.guide_states, logits, now.step, guide)
        step = now.step + 1
        if parents is not None:
            cache = reorder_cache(cache, parents)
        return DecodingState(step, state, cache, guide_states)

    end = jax.lax.while_loop(should_continue, one_token, start._replace(cache=grow_cache(start.cache, positions)))
    final = search.ended(end.state) | (end.step == search.max_length)
    return end, jax.tree.map(constrain, SearchResult(*search.result(end.state), final))


def narrow(memory: EncoderMemory, decoding: DecodingState, kept: jax.Array) -> tuple[EncoderMemory, DecodingState]:
    """A smaller batch of the inputs `kept`, each in a sequence of its own."""
    _, per_sequence, length = memory.input_mask.shape
    count = len(memory.present)
    layers = jax.tree.map(lambda x: x[kept // per_sequence], memory.layers)
    state, guide_states = jax.tree.map(lambda x: x[kept], (decoding.state, decoding.guide_states))
    cache = jax.tree.map(lambda x: x.reshape(count, -1, *x.shape[1:])[kept].reshape(-1, *x.shape[1:]), decoding.cache)
    input_mask = memory.input_mask.reshape(count, 1, length)[kept]
    return EncoderMemory(layers, input_mask), DecodingState(decoding.step, state, cache, guide_states)


def _extend(
    search: Search, state: Any, guide_states: Any, logits: jax.Array, step: jax.Array, guide: Guide | None
) -> tuple[Any, jax.Array | None, jax.Array | None]:
    """`Search.extend` under the guide: the search's state, the guide's states, and the parents."""
    if guide is None:
        state, parents = search.extend(state, logits, step)
        return state, None, parents
    state, parents = search.extend(state, logits, step, guide.allowed(guide_states, step))
    if parents is not None:
        guide_states = pick(guide_states, parents)
    return state, guide.advance(guide_states, state.last), parents


def _per_shard(extend: Callable[..., Any]) -> Callable[..., Any]:
    """`_extend` on each device's shard. XLA cannot shard a top-k, and would gather all logits everywhere."""
    if jax.sharding.get_abstract_mesh().size <= 1:
        return extend
    sharded = partition_spec(("batch",))
    replicated = partition_spec(())
    in_specs = sharded, sharded, sharded, replicated, replicated
    return jax.shard_map(extend, in_specs=in_specs, out_specs=sharded, check_vma=False)


def next_logits(
    model: Model,
    weights: Weights,
    memory: EncoderMemory,
    cache: list[KeysAndValues],
    tokens: jax.Array,
    step: jax.Array,
    biases: list[jax.Array],
) -> tuple[jax.Array, list[KeysAndValues]]:
    """The logits [B, N, V] after `tokens` [B, N] at position `step`, and the cache with that position filled.

    For a cache of C positions, each layer's bias [H, 2 C - 1] is that of the offsets from 1 - C on.
    """
    cache = list(cache)
    positions = cache[0][0].shape[2]

    def attend_self(layer: int, q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
        bias = jax.lax.dynamic_slice_in_dim(biases[layer], positions - 1 - step, positions, axis=1)
        context, cache[layer] = attend_cached(cache[layer], (k, v), q, step, bias)
        return context

    logits = model.apply(*weights, lambda t5: t5.logits(t5.decode_step(tokens, attend_self, memory.attend)))
    return constrain(logits, "batch", None, "vocab"), cache


def hidden_states(model: Model, weights: Weights, tokens: jax.Array, lengths: jax.Array) -> jax.Array:
    """The encoder's output [B, S, E], replicated, for left-aligned inputs [B, S] of the `lengths` [B, 1]."""
    return constrain(model.apply(*weights, T5.encode, tokens, _segment_ids(tokens, lengths)).astype(jnp.float32))


def _segment_ids(tokens: jax.Array, lengths: jax.Array) -> jax.Array:
    """Segment ids by length: the padding id may also stand in a text, as Pile-T5's does for an unknown token."""
    return (jnp.arange(tokens.shape[1]) < lengths).astype(jnp.int32)


def log_likelihoods(
    model: Model,
    weights: Weights,
    inputs: jax.Array,
    input_lengths: jax.Array,
    targets: jax.Array,
    target_lengths: jax.Array,
    rival: jax.Array | None = None,
) -> jax.Array:
    """The targets' log-likelihoods [B], replicated. Inputs [B, S] and targets [B, T] are left-aligned.

    Their lengths are [B, 1]. With the id of a `rival`, they are log-odds against that token.
    """
    input_segments = _segment_ids(inputs, input_lengths)
    target_segments = _segment_ids(targets, target_lengths)
    shifted = jnp.pad(targets[:, :-1], [(0, 0), (1, 0)], constant_values=model.architecture.start_id)

    def decoder_output(t5: T5) -> jax.Array:
        encoded = t5.encode(inputs, input_segments)
        return t5.decode(shifted, target_segments, encoded, input_segments)

    hidden = model.apply(*weights, decoder_output)

    def at_position(position: tuple[jax.Array, jax.Array]) -> jax.Array:
        x, target = position
        log_probs = jax.nn.log_softmax(model.apply(*weights, T5.logits, x))
        if rival is not None:
            log_probs -= log_probs[:, rival, None]
        return jnp.take_along_axis(log_probs, target[:, None], axis=1)[:, 0]

    by_position = jax.lax.map(at_position, (hidden.swapaxes(0, 1), targets.T), batch_size=_SCORED_POSITIONS)
    return constrain(jnp.where(target_segments.T, by_position, 0).sum(axis=0))


def all_logits(model: Model, weights: Weights, features: Features) -> jax.Array:
    """The logits [B, T, V] of seqio's features, replicated on every device."""
    return constrain(model.apply(*weights, lambda t5: t5.logits(t5(features))))
