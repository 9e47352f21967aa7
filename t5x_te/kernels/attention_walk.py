"""How a block of threads in the attention kernels finds its tiles and walks over the other side's."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from t5x_te.kernels.attention_inputs import BLOCK, AttentionConfig, near_blocks

_F32 = jnp.float32
_LAYOUT = plgpu.Layout.WGMMA  # of a matmul's result

WARPGROUP_AXIS = "warpgroup"

Ref = Any


@dataclasses.dataclass(frozen=True)
class Head:
    """The head of one sequence that this block of threads works on.

    Attributes:
      inputs: References to global memory.
      warpgroups: In the block of threads. Two own consecutive blocks of queries, and share every fetch.
    """

    config: AttentionConfig
    inputs: Any
    warpgroups: int = 1

    @property
    def warpgroup(self) -> Any:
        return lax.axis_index(WARPGROUP_AXIS) if self.warpgroups > 1 else 0

    def scoped(self, function: Callable[..., Any], *buffers: Any) -> Any:
        """Calls `function` with shared memory that all the warpgroups see, once all have left any earlier scope."""
        return pl.run_scoped(function, *buffers, collective_axes=WARPGROUP_AXIS if self.warpgroups > 1 else ())

    @property
    def to_base_2(self) -> float:
        """The factor that turns unscaled q.k into a logit for `exp2`."""
        return self.config.query_scale * math.log2(math.e)

    @property
    def dtype(self) -> Any:
        return self.inputs.arrays[0].dtype

    @property
    def keep_mask(self) -> Ref:
        return None if self.inputs.keep_mask is None else self.of(self.inputs.keep_mask)

    @property
    def near(self) -> range:
        """The blocks, counted from a query block, whose bias has a tile. Beyond them it is constant."""
        return near_blocks(self.inputs.bias.tiles.shape[1], self.config.causal)

    def is_near(self, offset: jax.Array) -> jax.Array:
        return (offset >= self.near.start) & (offset < self.near.stop)

    def of(self, array: Ref) -> Ref:
        """This head's entry of an array [B, H, ...]."""
        return array.at[lax.axis_index("sequence"), lax.axis_index("head")]

    def columns(self, part: int = 0) -> Any:
        """This head's columns in one part of an array [B, length, parts * H * D]."""
        width = self.config.head_dim
        return pl.ds((part * self.inputs.heads(self.config) + lax.axis_index("head")) * width, width)

    def tile(self, array: Ref, block: jax.Array, part: int = 0) -> Ref:
        """This head's tile of such an array. Past the end it is zeros."""
        return array.at[lax.axis_index("sequence"), span(block), self.columns(part)]

    def place(self, which: int) -> tuple[int, int]:
        """The index of the array that holds the queries, keys or values, and their part in it."""
        arrays = self.inputs.arrays
        joined = sum(x.shape[2] for x in arrays) // 3
        return [(index, part) for index, x in enumerate(arrays) for part in range(x.shape[2] // joined)][which]

    def part(self, which: int) -> Callable[[jax.Array], Ref]:
        """A function from a block to its tile of the queries, keys or values."""
        index, part = self.place(which)
        return functools.partial(self.tile, self.inputs.arrays[index], part=part)

    def walk(
        self,
        block: jax.Array,
        of_keys: bool,
        own: Sequence[Callable[[jax.Array], Ref]],
        others: Sequence[Callable[[jax.Array], Ref]],
        vectors: Sequence[Ref],
        step: Callable[..., Any],
        start: Any,
    ) -> Any:
        """`step` folded over those of the other side's blocks that this warpgroup's `block` visits.

        `step` gets the key block's offset from the query block, the bias with minus infinity where it is masked, then
        the tiles of `own` and `others` and the blocks of `vectors` in shared memory, and the carry.

        Of two warpgroups, the first fetches for both. The second needs the tile of the bias that the first needed a
        step earlier, so those tiles stay for two steps.
        """
        inputs = self.inputs
        sequence = lax.axis_index("sequence")
        head = lax.axis_index("head")
        warpgroup = self.warpgroup
        is_paired = self.warpgroups > 1
        own_ids = inputs.key_ids if of_keys else inputs.query_ids
        other_ids = inputs.query_ids if of_keys else inputs.key_ids
        vectors = [other_ids.at[sequence], *vectors]
        bias_tiles: Ref = None
        if inputs.bias is not None:
            bias_tiles = inputs.bias.transposed if of_keys else inputs.bias.tiles

        def offset_of(other: jax.Array) -> jax.Array:
            return block - other if of_keys else other - block

        def range_of(block: jax.Array) -> tuple[jax.Array, jax.Array]:
            row = block + inputs.query_blocks if of_keys else block
            return inputs.ranges[sequence, row, 0], inputs.ranges[sequence, row, 1]

        def run(all_own_tiles: Any, tiles: Any, vector_buffers: Any, bias_buffers: Ref, *barriers: Ref) -> Any:
            own_tiles = [buffers.at[warpgroup] for buffers in all_own_tiles]
            own_barriers, other_arrived, released = barriers
            own_arrived = own_barriers.at[warpgroup]

            def bias_buffer(other: jax.Array) -> Ref:
                return bias_buffers.at[lax.rem(other + warpgroup, self.warpgroups)]

            def fetch_bias(other: jax.Array, arrived: Ref, is_needed: Any = True) -> None:
                offset = offset_of(other)
                lax.cond(
                    self.is_near(offset) & is_needed,
                    lambda: plgpu.copy_gmem_to_smem(
                        bias_tiles.at[head, offset - self.near.start], bias_buffer(other), arrived
                    ),
                    lambda: plgpu.barrier_arrive(arrived),
                )

            def fetch(other: jax.Array) -> None:
                stage = lax.rem(other, 2)
                for source, buffer in zip(others, tiles, strict=True):
                    plgpu.copy_gmem_to_smem(source(other), buffer.at[stage], other_arrived)
                for vector, buffer in zip(vectors, vector_buffers, strict=True):
                    if vector is not None:
                        plgpu.copy_gmem_to_smem(vector.at[span(other)], buffer.at[stage], other_arrived)
                if bias_tiles is not None:
                    fetch_bias(other, other_arrived)

            def fetch_if_any(other: jax.Array) -> None:
                pl.when((other < end) & (warpgroup == 0))(lambda: fetch(other))

            def bias_of(other: jax.Array) -> jax.Array:
                if bias_tiles is None:
                    return full(0, BLOCK)
                offset = offset_of(other)
                return lax.cond(
                    self.is_near(offset),
                    lambda: plgpu.load(bias_buffer(other), layout=_LAYOUT).astype(_F32),
                    lambda: full(lax.select(offset < 0, *far_bias) * (1 / self.config.query_scale), BLOCK),
                )

            def move_on(other: jax.Array) -> None:
                """Starts the next fetch, once every thread has read the bias's oldest tile and left the other stage."""
                plgpu.commit_smem()
                if is_paired:
                    plgpu.barrier_arrive(released)
                    pl.when(warpgroup == 0)(lambda: plgpu.barrier_wait(released))
                fetch_if_any(other + 1)

            def visit(other: jax.Array, carry: Any) -> Any:
                stage = lax.rem(other, 2)
                ids, *staged = (None if buffer is None else buffer.at[stage] for buffer in vector_buffers)
                plgpu.barrier_wait(other_arrived)
                bias = jnp.where(segments == load_column_tile(ids), bias_of(other), -jnp.inf)
                move_on(other)
                return step(offset_of(other), bias, *own_tiles, *(tile.at[stage] for tile in tiles), *staged, carry)

            def let_pass(other: jax.Array, _: None) -> None:
                """A step at a block that only the other warpgroup visits."""
                plgpu.barrier_wait(other_arrived)
                move_on(other)

            for source, buffer in zip(own, own_tiles, strict=True):
                plgpu.copy_gmem_to_smem(source(block), buffer, own_arrived)
            first, end = own_first, own_end = range_of(block)
            if is_paired:
                partner_first, partner_end = range_of(block ^ 1)
                first = lax.min(own_first, partner_first)
                end = lax.max(own_end, partner_end)
                fetch_bias(first, own_arrived, is_needed=warpgroup == 1)
            fetch_if_any(first)
            segments = load_row_tile(own_ids.at[sequence, span(block)])
            if bias_tiles is not None:
                far_bias = [inputs.bias.diagonals[head, len(self.near), at] for at in (0, BLOCK)]
            plgpu.barrier_wait(own_arrived)
            if not is_paired:
                return lax.fori_loop(first, end, visit, start)
            own_first = lax.min(own_first, end)
            lax.fori_loop(first, own_first, let_pass, None)
            carry = lax.fori_loop(own_first, own_end, visit, start)
            lax.fori_loop(lax.max(own_first, own_end), end, let_pass, None)
            return carry

        shape = BLOCK, self.config.head_dim
        copies = len(others) + sum(x is not None for x in (*vectors, bias_tiles))
        return self.scoped(
            run,
            [smem_tiles((self.warpgroups, *shape), self.dtype) for _ in own],
            [smem_tiles((2, *shape), self.dtype) for _ in others],
            [None if vector is None else plgpu.SMEM((2, BLOCK), vector.dtype) for vector in vectors],
            None if bias_tiles is None else smem_tiles((self.warpgroups, BLOCK, BLOCK), bias_tiles.dtype),
            plgpu.Barrier(num_arrivals=len(own) + is_paired, num_barriers=self.warpgroups),
            plgpu.Barrier(num_arrivals=copies),
            plgpu.Barrier(num_arrivals=self.warpgroups) if is_paired else None,
        )


def matmuls(*terms: tuple[jax.Array, Any, Ref]) -> tuple[jax.Array, ...]:
    """`start + a @ b` for each (start, a, b), all in flight together. `b` is in shared memory."""

    def multiply(accumulators: Sequence[Ref]) -> None:
        for accumulator, (_, a, b) in zip(accumulators, terms, strict=True):
            plgpu.wgmma(accumulator, a, b)

    return tuple(pl.run_state(multiply)([plgpu.ACC.init(start) for start, _, _ in terms]))


def smem_tiles(shape: tuple[int, ...], dtype: Any) -> Any:
    """Shared memory, laid out so that a warp's accesses fall in different banks."""
    transforms = plgpu.TilingTransform((8, 64)), plgpu.SwizzleTransform(64 * jnp.dtype(dtype).itemsize)  # type: ignore[abstract]
    return plgpu.SMEM(shape, dtype, transforms=transforms)


def span(block: jax.Array) -> Any:
    return pl.ds(block * BLOCK, BLOCK)


def full(value: Any, width: int | None = None) -> jax.Array:
    """A tile, or without a width one number for each of its rows."""
    if width is None:
        return plgpu.layout_cast(jnp.full((BLOCK,), value, _F32), _LAYOUT.reduce(1))
    return plgpu.layout_cast(jnp.full((BLOCK, width), value, _F32), _LAYOUT)


def broadcast_rows(vector: jax.Array, width: int = BLOCK) -> jax.Array:
    """A tile whose row i is filled with `vector[i]`."""
    return plgpu.layout_cast(lax.broadcast_in_dim(vector, (BLOCK, width), [0]), _LAYOUT)


def load_row_vector(vector: Ref) -> jax.Array:
    return plgpu.load(vector, layout=_LAYOUT.reduce(1), optimized=False)


def load_row_tile(vector: Ref) -> jax.Array:
    """A tile whose row i is filled with `vector[i]`, loaded from memory."""
    return broadcast_rows(load_row_vector(vector))


def load_column_vector(vector: Ref) -> jax.Array:
    return plgpu.load(vector, layout=_LAYOUT.reduce(0), optimized=False)


def load_column_tile(vector: Ref) -> jax.Array:
    """A tile whose column j is filled with `vector[j]`, loaded from memory."""
    return plgpu.layout_cast(lax.broadcast_in_dim(load_column_vector(vector), (BLOCK, BLOCK), [1]), _LAYOUT)
