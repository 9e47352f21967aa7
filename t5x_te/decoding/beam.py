"""Beam search, as T5X does it and as transformers does. Shapes as in `search`, with N beams."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from t5x_te.decoding.constraints import Constraints
from t5x_te.decoding.search import Ids, is_among, pick


class Beams(NamedTuple):
    """The state of a beam search: live and finished hypotheses, both best first, with -inf in empty slots."""

    last: jax.Array  # [B, N]
    live: jax.Array  # [B, N, L]
    log_probs: jax.Array  # [B, N]
    finished: jax.Array  # [B, N, L]
    scores: jax.Array  # [B, N], with the length penalty


@dataclasses.dataclass(frozen=True)
class BeamSearch:
    """T5X's. Of a step's 2N likeliest continuations, those that end compete for N finished slots; N others go on.

    Attributes:
      wanted: How many of the best must be certain before an input is done. The best is often certain long before all.
    """

    max_length: int
    eos_id: Ids
    beams: int
    alpha: float
    wanted: int = 1
    start_id: int = 0
    constraints: Constraints = dataclasses.field(default_factory=Constraints)

    @property
    def hypotheses(self) -> int:
        return self.beams

    @property
    def branches(self) -> bool:
        return self.beams > 1

    def start(self, real: jax.Array, keys: jax.Array) -> Beams:
        last = jnp.full((len(real), self.beams), self.start_id, jnp.int32)
        tokens = jnp.zeros((*last.shape, self.max_length), jnp.int32)
        is_first_beam = real[:, None] & (jnp.arange(self.beams) == 0)
        log_probs = jnp.where(is_first_beam, 0, -jnp.inf).astype(jnp.float32)
        return Beams(last, tokens, log_probs, tokens, jnp.full_like(log_probs, -jnp.inf))

    def extend(
        self, state: Beams, logits: jax.Array, step: jax.Array, guided: jax.Array | None = None
    ) -> tuple[Beams, jax.Array | None]:
        next_log_probs = jax.nn.log_softmax(logits)
        allowed = self.constraints.apply(next_log_probs, state.live, step, self.start_id, self.eos_id, guided)
        totals = state.log_probs[..., None] + allowed
        # So many that N go on even if every beam ends in every way.
        count = (1 + np.size(self.eos_id)) * self.beams
        log_probs, choices = jax.lax.top_k(totals.reshape(len(totals), -1), count)
        parents, last = jnp.divmod(choices, logits.shape[-1])
        candidates = jax.lax.dynamic_update_index_in_dim(pick(state.live, parents), last, step, axis=2)
        ends = is_among(last, self.eos_id)

        new_scores = jnp.where(self._finishing(ends, step), log_probs / self._length_penalty(step + 1), -jnp.inf)
        scores, best = jax.lax.top_k(jnp.concatenate([state.scores, new_scores], axis=1), self.beams)
        finished = pick(jnp.concatenate([state.finished, candidates], axis=1), best)

        log_probs, kept = jax.lax.top_k(jnp.where(ends, -jnp.inf, log_probs), self.beams)
        state = Beams(pick(last, kept), pick(candidates, kept), log_probs, finished, scores)
        if not self.branches:
            return state, None
        return state, pick(parents, kept)

    def ended(self, state: Beams) -> jax.Array:
        # A log-probability only falls, so the most a live beam can score is its present one at the greatest length.
        worst_wanted = state.scores[:, self.wanted - 1]
        best_possible = state.log_probs[:, 0] / self._length_penalty(self.max_length)
        return worst_wanted >= best_possible

    def result(self, state: Beams) -> tuple[jax.Array, jax.Array]:
        """The finished hypotheses. An input with none gives its live beams, with their plain log-probabilities."""
        any_finished = state.scores[:, :1] > -jnp.inf
        tokens = jnp.where(any_finished[..., None], state.finished, state.live)
        return tokens, jnp.where(any_finished, state.scores, state.log_probs)

    def _finishing(self, ends: jax.Array, step: jax.Array) -> jax.Array:
        """Which of a step's continuations, best first, compete for the finished slots."""
        return ends

    def _length_penalty(self, length: jax.Array | int) -> jax.Array | float:
        return ((5 + length) / 6) ** self.alpha


@dataclasses.dataclass(frozen=True)
class TransformersBeamSearch(BeamSearch):
    """transformers'. It has another length penalty, finishes only among the N likeliest, and gives up earlier.

    An input is given up by emptying its live slots, so that nothing more can finish while its batch goes on.
    """

    def extend(
        self, state: Beams, logits: jax.Array, step: jax.Array, guided: jax.Array | None = None
    ) -> tuple[Beams, jax.Array | None]:
        state, parents = super().extend(state, logits, step, guided)
        early_stopping = self.constraints.rules.early_stopping
        worst_finished = state.scores[:, -1:]
        if early_stopping is True:
            goes_on = worst_finished == -jnp.inf
        else:
            hoped_length = self.max_length if early_stopping == "never" and self.alpha > 0 else step + 1
            goes_on = state.log_probs[:, :1] / self._length_penalty(hoped_length) > worst_finished
        return state._replace(log_probs=jnp.where(goes_on, state.log_probs, -jnp.inf)), parents

    def ended(self, state: Beams) -> jax.Array:
        if self.alpha < 0:
            return state.log_probs[:, 0] == -jnp.inf
        return super().ended(state)

    def _finishing(self, ends: jax.Array, step: jax.Array) -> jax.Array:
        is_likely = jnp.arange(ends.shape[1]) < self.beams
        return is_likely & (ends | (step + 1 == self.max_length))

    def _length_penalty(self, length: jax.Array | int) -> jax.Array | float:
        return length ** float(self.alpha)
