"""The keys and values that decoding keeps, and attention over them.

Shapes: R sequences of K packed inputs each, B = R * K inputs, N hypotheses per input, S input positions,
C cached positions, H heads, D head size. The cache has G groups of M hypotheses: an input's beams, or else one each.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from t5x_te.backends.attention import MASKED_OUT
from t5x_te.decoding.search import pick
from t5x_te.parallel.mesh import constrain

KeysAndValues = tuple[jax.Array, jax.Array]

# Masking does M times the arithmetic. With more beams than this, gathering each one's past costs less.
_MOST_MASKED_BEAMS = 16


class EncoderMemory(NamedTuple):
    """Each decoder layer's cross-attention keys and values. All hypotheses of a sequence's inputs share one copy."""

    layers: list[KeysAndValues]  # [R, H, S, D]
    input_mask: jax.Array  # [R, K, S], True on each input's own positions

    @classmethod
    def of(cls, projections: list[KeysAndValues], input_mask: jax.Array) -> "EncoderMemory":
        """The memory of keys and values [R, S, H, D], transposed here once so that no step has to."""
        return cls(jax.tree.map(lambda x: constrain(x.swapaxes(1, 2), "batch", "heads"), projections), input_mask)

    @property
    def present(self) -> jax.Array:
        """[B], True for an input and False for an empty slot."""
        return self.input_mask.any(-1).reshape(-1)

    def attend(self, layer: int, q: jax.Array) -> jax.Array:
        """One layer's cross-attention [B, N, H, D] for queries of that shape."""
        k, v = self.layers[layer]
        by_sequence = q.reshape(len(k), -1, *q.shape[2:])
        allowed = jnp.repeat(self.input_mask, q.shape[1], axis=1)[:, None]
        return _attention(by_sequence, k, v, allowed).reshape(q.shape)


class Cache(NamedTuple):
    """Each decoder layer's self-attention keys and values. An entry stays where it was written.

    Beams branch from one another, so each finds its past among its group's entries by its `ancestry`.
    """

    layers: list[KeysAndValues]  # [G, H, C * M, D]. Given another shape, XLA copies the cache at every step.
    ancestry: jax.Array  # [G, M, C]: which of its group wrote a hypothesis's entry for each position

    @classmethod
    def empty(cls, memory: EncoderMemory, hypotheses: int, branching: bool) -> "Cache":
        """A cache of no positions."""
        members = hypotheses if branching else 1
        groups = len(memory.present) * hypotheses // members
        layers = jax.tree.map(lambda x: jnp.zeros((groups, x.shape[1], 0, x.shape[3]), x.dtype), memory.layers)
        return cls(layers, jnp.zeros((groups, members, 0), jnp.int32))

    def grown(self, positions: int) -> "Cache":
        """The cache with room for so many positions."""
        groups, members, held = self.ancestry.shape

        def padded(x: jax.Array) -> jax.Array:
            return constrain(jnp.pad(x, [(0, 0), (0, 0), (0, (positions - held) * members), (0, 0)]), "batch", "heads")

        own = jnp.broadcast_to(jnp.arange(members)[:, None], (groups, members, positions - held))
        ancestry = constrain(jnp.concatenate([self.ancestry, own], axis=2), "batch")
        return Cache(jax.tree.map(padded, self.layers), ancestry)

    def branched(self, parents: jax.Array, step: jax.Array) -> "Cache":
        """The cache in which each beam has the past of its parent [B, N], up to and including `step`."""
        is_past = jnp.arange(self.ancestry.shape[2]) <= step
        return self._replace(ancestry=jnp.where(is_past, pick(self.ancestry, parents), self.ancestry))

    def attend(
        self, layer: int, q: jax.Array, new: KeysAndValues, step: jax.Array, bias: jax.Array
    ) -> tuple[jax.Array, KeysAndValues]:
        """One layer's self-attention under its bias [H, C], and its cache with `new` [B, N, H, D] stored at `step`."""
        groups, members, positions = self.ancestry.shape

        def stored(past: jax.Array, x: jax.Array) -> jax.Array:
            entries = x.reshape(groups, members, *x.shape[2:]).swapaxes(1, 2)
            return jax.lax.dynamic_update_slice_in_dim(past, entries, step * members, axis=2)

        k, v = map(stored, self.layers[layer], new)
        is_past = jnp.arange(positions) <= step
        if 1 < members <= _MOST_MASKED_BEAMS:
            is_ancestor = (self.ancestry[..., None] == jnp.arange(members)) & is_past[:, None]
            allowed = is_ancestor.reshape(groups, 1, members, -1)
            context = _attention(q, k, v, allowed, jnp.repeat(bias, members, axis=1)[:, None])
        else:
            each_alone = q.reshape(-1, 1, *q.shape[2:])
            context = _attention(each_alone, self._own_entries(k), self._own_entries(v), is_past, bias[:, None])
        return context.reshape(q.shape), (k, v)

    def _own_entries(self, entries: jax.Array) -> jax.Array:
        """Each hypothesis's own past [G * M, H, C, D]."""
        _, members, positions = self.ancestry.shape
        if members == 1:
            return entries
        slots = jnp.arange(positions) * members + self.ancestry
        own = jax.vmap(lambda x, indices: x.at[:, indices].get(mode="promise_in_bounds"))(entries, slots)
        return jax.lax.collapse(own.swapaxes(1, 2), 0, 2)


def _attention(q: jax.Array, k: jax.Array, v: jax.Array, allowed: jax.Array, bias: jax.Array | float = 0) -> jax.Array:
    """softmax(q.k + bias) v over the `allowed` keys, for queries [G, Q, H, D], and keys and values [G, H, S, D]."""
    logits = jnp.einsum("gqhd,ghsd->ghqs", q, k, preferred_element_type=jnp.float32)
    # The mask comes first, or XLA would write the bias out at the logits' size for the GEMM to add.
    weights = jax.nn.softmax(jnp.where(allowed, logits, MASKED_OUT) + bias).astype(v.dtype)
    queries = q.shape[1]
    if v.dtype == jnp.bfloat16 and queries > 1 and queries % 8:
        # With its batch axes first, a GEMM's operand is copied to pad Q to a multiple of 8. This order costs no copy.
        return jnp.einsum("gqhs,ghsd->gqhd", jax.lax.optimization_barrier(weights.swapaxes(1, 2)), v)
    return jnp.einsum("ghqs,ghsd->gqhd", weights, v)
