"""Greedy decoding, and sampling with temperature, top-k and top-p. Shapes as in `search`."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp

from t5x_te.decoding.constraints import Constraints
from t5x_te.decoding.search import Ids, is_among


class Samples(NamedTuple):
    last: jax.Array  # [B, N]
    tokens: jax.Array  # [B, N, L]
    log_probs: jax.Array  # [B, N], under the model itself: before constraints, temperature, top-k and top-p
    ended: jax.Array  # [B, N]
    keys: jax.Array | None  # [B]; greedy decoding has none


@dataclasses.dataclass(frozen=True)
class Sampler:
    """A search that draws `count` independent hypotheses per input. Temperature 0 is greedy."""

    max_length: int
    eos_id: Ids
    count: int = 1
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 0.0
    start_id: int = 0
    constraints: Constraints = dataclasses.field(default_factory=Constraints)

    @property
    def hypotheses(self) -> int:
        return self.count

    @property
    def branches(self) -> bool:
        return False

    def start(self, real: jax.Array, keys: jax.Array) -> Samples:
        last = jnp.full((len(real), self.count), self.start_id, jnp.int32)
        tokens = jnp.zeros((*last.shape, self.max_length), jnp.int32)
        ended = jnp.broadcast_to(~real[:, None], last.shape)
        return Samples(last, tokens, jnp.zeros(last.shape), ended, keys if self.temperature else None)

    def extend(
        self, state: Samples, logits: jax.Array, step: jax.Array, guided: jax.Array | None = None
    ) -> tuple[Samples, None]:
        allowed = self.constraints.apply(logits, state.tokens, step, self.start_id, self.eos_id, guided)
        chosen = self._choose(allowed, state.keys, step)
        log_prob = jnp.take_along_axis(logits, chosen[..., None], -1)[..., 0] - jax.nn.logsumexp(logits, -1)
        last = jnp.where(state.ended, 0, chosen)
        tokens = jax.lax.dynamic_update_index_in_dim(state.tokens, last, step, axis=2)
        log_probs = state.log_probs + jnp.where(state.ended, 0, log_prob)
        return Samples(last, tokens, log_probs, state.ended | is_among(last, self.eos_id), state.keys), None

    def ended(self, state: Samples) -> jax.Array:
        return state.ended.all(axis=1)

    def result(self, state: Samples) -> tuple[jax.Array, jax.Array]:
        if self.count == 1:
            return state.tokens, state.log_probs
        scores, order = jax.lax.top_k(state.log_probs, self.count)
        return jnp.take_along_axis(state.tokens, order[..., None], axis=1), scores

    def _choose(self, logits: jax.Array, keys: jax.Array | None, step: jax.Array) -> jax.Array:
        if keys is None:
            return _argmax(logits)
        logits = logits / self.temperature
        if 0 < self.top_k < logits.shape[-1]:
            kth_largest = jax.lax.top_k(logits, self.top_k)[0].min(-1, keepdims=True)
            logits = jnp.where(logits >= kth_largest, logits, -jnp.inf)
        if 0 < self.top_p < 1:
            logits = jnp.where(_nucleus(jax.nn.softmax(logits), self.top_p), logits, -jnp.inf)
        # A key for each input makes its draws the same whichever batch it is in.
        noise = jax.vmap(lambda key: jax.random.gumbel(jax.random.fold_in(key, step), logits.shape[1:]))(keys)
        return _argmax(logits + noise)


def _argmax(x: jax.Array) -> jax.Array:
    """`argmax` as two plain reductions, which XLA vectorises on a CPU: its own takes a sixth of a step there."""
    ids = jnp.arange(x.shape[-1], dtype=jnp.float32)
    return jnp.where(x == x.max(-1, keepdims=True), ids, ids[-1]).min(-1).astype(jnp.int32)


def _nucleus(probabilities: jax.Array, mass: float) -> jax.Array:
    """True for the fewest likeliest tokens that hold `mass` between them, and for any that tie with the last.

    Positive floats order as their bits do, so the cut-off is found bit by bit: 30 sums in place of a sort.
    """
    bits = jax.lax.bitcast_convert_type(probabilities, jnp.int32)

    def try_bit(index: jax.Array, cut_off: jax.Array) -> jax.Array:
        higher = cut_off | (1 << (29 - index))
        kept = jnp.where(bits >= higher, probabilities, 0).sum(-1, keepdims=True)
        return jnp.where(kept >= mass, higher, cut_off)

    return bits >= jax.lax.fori_loop(0, 30, try_bit, jnp.zeros_like(bits[..., :1]))
