"""What the decoding loop asks of an algorithm. Shapes: B inputs, N hypotheses per input, L the maximum length."""

import functools
import operator
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np

Ids = int | tuple[int, ...]


class Search(Protocol):
    """An algorithm that chooses tokens from logits. It is hashable, so that `jit` can specialise on it.

    Its state is a tree of arrays that all have B first, among them `last` [B, N], the tokens to feed the model next.
    """

    @property
    def max_length(self) -> int: ...

    @property
    def hypotheses(self) -> int:
        """N."""

    @property
    def branches(self) -> bool:
        """Whether a hypothesis may continue another, so that `extend` gives parents."""

    def start(self, real: jax.Array, keys: jax.Array) -> Any:
        """The first state. `real` [B] is False for slots that only pad the batch; `keys` [B] are random keys."""

    def extend(
        self, state: Any, logits: jax.Array, step: jax.Array, guided: jax.Array | None = None
    ) -> tuple[Any, jax.Array | None]:
        """The state after logits [B, N, V], and each hypothesis's parent [B, N], or None if each continues itself.

        `guided` [B, N, V] is True for the tokens that a `Guide` allows.
        """

    def ended(self, state: Any) -> jax.Array:
        """[B], True where further steps would not change the result."""

    def result(self, state: Any) -> tuple[jax.Array, jax.Array]:
        """Tokens [B, N, L], zero after the end mark, and scores [B, N], best first. An empty slot scores -inf."""


def is_among(tokens: jax.Array, ids: Ids) -> jax.Array:
    """True for each token that is one of a few ids."""
    return functools.reduce(operator.or_, (tokens == int(one) for one in np.atleast_1d(ids)))


def occurring(ids: jax.Array, counted: jax.Array, size: int) -> jax.Array:
    """[B, N, size], True for the `ids` [B, N, K] at the `counted` positions."""

    def mark(own_ids: jax.Array) -> jax.Array:
        return jnp.zeros(size, bool).at[own_ids].set(True, mode="drop")

    return jax.vmap(jax.vmap(mark))(jnp.where(counted, ids, size))  # An id past the end is dropped.


def pick(x: jax.Array, hypotheses: jax.Array) -> jax.Array:
    """The entries [B, M, ...] of x [B, N, ...] at `hypotheses` [B, M]."""
    return jax.vmap(lambda entries, indices: entries.at[indices].get(mode="promise_in_bounds"))(x, hypotheses)
