"""T5's attention as two Mosaic GPU kernels for Hopper, one for each pass.

A warpgroup owns 64 queries, or in the backward pass 64 queries or 64 keys, of one head of one sequence. It walks the
blocks of the other side that it may share a segment with, and fetches each one's operands while it works on the one
before. Nothing is added up between blocks, so there are no atomics and every run gives the same bits. Each kernel
writes its results in bfloat16, or as the FP8 operands of the matmuls that take them.

Shapes: B sequences, Q queries, K keys, H heads, D head size. `attention_inputs` says what goes in and comes out.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from t5x_te.kernels.attention_inputs import (
    BLOCK,
    REMAINDER_DTYPE,
    AttentionConfig,
    AttentionInputs,
    AttentionOutputs,
    Fp8AttentionOutputs,
    forward_warpgroups,
    remainder_of,
)
from t5x_te.kernels.attention_stores import Store, Stores, operand_type, quantized, store
from t5x_te.kernels.attention_walk import (
    WARPGROUP_AXIS,
    Head,
    Ref,
    broadcast_rows,
    full,
    load_column_tile,
    load_row_tile,
    load_row_vector,
    matmuls,
    span,
)
from t5x_te.kernels.operands import Fp8Operand

_F32 = jnp.float32
_SLAB = 8  # rows of a tile that are read together when its diagonals are added up
_Q, _K, _V = range(3)
_INITIAL_MAX = -1e30  # Minus infinity would give NaN where a whole tile is masked.


# Each returns the stores of one block's tile. The second first takes which of the queries, keys and values it is of.
_OutputStores = Callable[[jax.Array, jax.Array], Stores]
_GradientStores = Callable[[int, jax.Array, jax.Array], Stores]


@functools.partial(jax.jit, static_argnums=(0, 1), static_argnames="interpret")
def forward(
    config: AttentionConfig, for_gradients: bool, inputs: AttentionInputs, interpret: bool = False
) -> AttentionOutputs:
    def kernel(head: Head, out: Ref, log_totals: Ref, remainder: Ref) -> None:
        def stores(block: jax.Array, tile: jax.Array) -> Stores:
            rounded = Store(head.tile(out, block), tile)
            if remainder is None:
                return [rounded]
            return [rounded, Store(head.tile(remainder, block), remainder_of(tile))]

        _forward_kernel(head, log_totals, stores)

    out, log_totals = _forward_types(config, inputs)
    results = AttentionOutputs(out)
    if for_gradients:
        results = AttentionOutputs(out, log_totals, out.update(dtype=REMAINDER_DTYPE))
    grid = _forward_grid(inputs)
    return AttentionOutputs(*_launch(kernel, "forward", config, grid, tuple(results), interpret, inputs))


@functools.partial(jax.jit, static_argnums=(0, 1), static_argnames="interpret")
def forward_fp8(
    config: AttentionConfig, dtype: str, inputs: AttentionInputs, scale_inv: jax.Array, interpret: bool = False
) -> Fp8AttentionOutputs:
    """`forward`, with the operand in the arrays of `operand_type`. `scale_inv` [1] is the FP8 scale's reciprocal."""

    def kernel(head: Head, scale_inv: Ref, operand: Any, log_totals: Ref, scaled: Ref) -> None:
        def stores(block: jax.Array, tile: jax.Array) -> Stores:
            precise = Store(head.tile(scaled, block), tile, scale=1 / scale_inv[0])
            return [precise, *quantized(head, operand, scale_inv, block, 0, tile)]

        _forward_kernel(head, log_totals, stores)

    out, log_totals = _forward_types(config, inputs)
    results = _operand_type(config, inputs, out, dtype), log_totals, out.update(dtype=jnp.float16)
    grid = _forward_grid(inputs)
    return Fp8AttentionOutputs(*_launch(kernel, "forward_fp8", config, grid, results, interpret, inputs, scale_inv))


@functools.partial(jax.jit, static_argnums=0, static_argnames="interpret")
def backward(
    config: AttentionConfig,
    inputs: AttentionInputs,
    log_totals: jax.Array,
    means: jax.Array,
    d_out: jax.Array,
    interpret: bool = False,
) -> tuple[tuple[jax.Array, ...], jax.Array | None]:
    """The gradients of `inputs.arrays`, and of the bias's diagonals as [B, H, query blocks, *their shape].

    `log_totals` come from the forward pass, and `means` are the `weighted_means`.
    """

    def kernel(head: Head, log_totals: Ref, means: Ref, d_out: Ref, d_arrays: Sequence[Ref], d_bias: Ref) -> None:
        def stores(which: int, block: jax.Array, tile: jax.Array) -> Stores:
            index, part = head.place(which)
            return [Store(head.tile(d_arrays[index], block, part), tile)]

        _backward_kernel(head, log_totals, means, d_out, d_bias, stores)

    results = tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in inputs.arrays), _d_bias_type(config, inputs)
    grid = _backward_grid(inputs)
    return _launch(kernel, "backward", config, grid, results, interpret, inputs, log_totals, means, d_out)


@functools.partial(jax.jit, static_argnums=(0, 1), static_argnames="interpret")
def backward_fp8(
    config: AttentionConfig,
    dtype: str,
    inputs: AttentionInputs,
    log_totals: jax.Array,
    means: jax.Array,
    d_out: jax.Array,
    scale_invs: tuple[jax.Array, ...],
    interpret: bool = False,
) -> tuple[tuple[Fp8Operand, ...], jax.Array | None]:
    """`backward`, with each array's gradient as an operand in the arrays of `operand_type`, at a scale of its own."""

    def kernel(
        head: Head, log_totals: Ref, means: Ref, d_out: Ref, scale_invs: Any, operands: Any, d_bias: Ref
    ) -> None:
        def stores(which: int, block: jax.Array, tile: jax.Array) -> Stores:
            index, part = head.place(which)
            return quantized(head, operands[index], scale_invs[index], block, part, tile)

        _backward_kernel(head, log_totals, means, d_out, d_bias, stores)

    results = tuple(_operand_type(config, inputs, x, dtype) for x in inputs.arrays), _d_bias_type(config, inputs)
    grid = _backward_grid(inputs)
    operands = inputs, log_totals, means, d_out, scale_invs
    return _launch(kernel, "backward_fp8", config, grid, results, interpret, *operands)


class _Grid(NamedTuple):
    """The blocks of threads for one head of one sequence, and the warpgroups in each."""

    walks: int
    warpgroups: int = 1


def _forward_grid(inputs: AttentionInputs) -> _Grid:
    warpgroups = forward_warpgroups(inputs.query_blocks, inputs.bias is not None)
    return _Grid(inputs.query_blocks // warpgroups, warpgroups)


def _backward_grid(inputs: AttentionInputs) -> _Grid:
    return _Grid(walks=inputs.ranges.shape[1])


def _forward_types(config: AttentionConfig, inputs: AttentionInputs) -> tuple[Any, Any]:
    """Those of the output and of `log_totals`."""
    queries = inputs.arrays[0]
    sequences, length, _ = queries.shape
    heads = inputs.heads(config)
    return (
        jax.ShapeDtypeStruct((sequences, length, heads * config.head_dim), queries.dtype),
        jax.ShapeDtypeStruct((sequences, heads, inputs.query_blocks * BLOCK), _F32),
    )


def _operand_type(config: AttentionConfig, inputs: AttentionInputs, like: Any, dtype: str) -> Fp8Operand:
    sequences, length, columns = like.shape
    heads = inputs.heads(config)
    return operand_type(sequences, length, columns // heads // config.head_dim, heads, config.head_dim, dtype)


def _d_bias_type(config: AttentionConfig, inputs: AttentionInputs) -> Any:
    if inputs.bias is None:
        return None
    walks = len(inputs.query_ids), inputs.heads(config), inputs.query_blocks
    return jax.ShapeDtypeStruct((*walks, *inputs.bias.diagonals.shape[1:]), _F32)


def _launch(
    kernel: Callable[..., None],
    name: str,
    config: AttentionConfig,
    grid: _Grid,
    results: Any,
    interpret: bool,
    inputs: AttentionInputs,
    *operands: Any,
) -> Any:
    threads: dict[str, Any] = {}
    if grid.warpgroups > 1:
        threads = {"num_threads": grid.warpgroups, "thread_name": WARPGROUP_AXIS}
    # The blocks of one head are neighbours in the grid, so they find its keys and values in the cache.
    return plgpu.kernel(
        lambda inputs, *refs: kernel(Head(config, inputs, grid.warpgroups), *refs),
        out_type=results,
        grid=(len(inputs.query_ids), inputs.heads(config), grid.walks),
        grid_names=("sequence", "head", "walk"),
        kernel_name=f"t5_attention_{name}_causal" if config.causal else f"t5_attention_{name}",
        compiler_params=plgpu.CompilerParams(
            approx_math=True, reduction_scratch_bytes=0, lowering_semantics=plgpu.LoweringSemantics.Lane
        ),
        interpret=plgpu.InterpretGPUParams(detect_races=True) if interpret else None,
        **threads,
    )(inputs, *operands)


def _forward_kernel(head: Head, log_totals: Ref, stores: _OutputStores) -> None:
    """Flash attention for one block of queries. The carry is the softmax's running sum, its maximum and the output."""
    config = head.config
    block = head.warpgroups * lax.axis_index("walk") + head.warpgroup
    width = config.head_dim

    def step(_: Any, bias: jax.Array, q: Ref, k: Ref, v: Ref, keep_mask: Ref, carry: Any) -> Any:
        total, row_max, result = carry
        (logits,) = matmuls((bias, q, k.T))
        new_max = jnp.maximum(row_max, logits.max(1) * head.to_base_2)
        weights = jnp.exp2(logits * head.to_base_2 - broadcast_rows(new_max))
        decay = jnp.exp2(row_max - new_max)
        total = total * decay + weights.sum(1)
        if keep_mask is not None:
            weights = weights * load_column_tile(keep_mask)
        (result,) = matmuls((result * broadcast_rows(decay, width), weights.astype(v.dtype), v))
        return total, new_max, result

    total, row_max, result = head.walk(
        block,
        of_keys=False,
        start=(full(0), full(_INITIAL_MAX), full(0, width)),
        own=[head.part(_Q)],
        others=[head.part(_K), head.part(_V)],
        vectors=[head.keep_mask],
        step=step,
    )
    total = jnp.where(total == 0, 1.0, total)  # A query that sees no key gives zeros.
    if log_totals is not None:
        head.of(log_totals)[span(block)] = row_max + jnp.log2(total)
    store(head, stores(block, result * broadcast_rows(1 / (total * config.keep_rate), width)))


def _backward_kernel(head: Head, log_totals: Ref, means: Ref, d_out: Ref, d_bias: Ref, stores: _GradientStores) -> None:
    """The gradients of one block: the grid has the query blocks, then the key blocks. Both recompute the weights."""
    walk = lax.axis_index("walk")
    query_blocks = head.inputs.query_blocks
    shared = head.of(log_totals), head.of(means), functools.partial(head.tile, d_out)
    lax.cond(
        walk < query_blocks,
        lambda: _query_gradient(head, walk, *shared, d_bias, stores),
        lambda: _key_gradients(head, walk - query_blocks, *shared, stores),
    )


def _logit_gradients(
    head: Head, tiles: Sequence[jax.Array], log_totals: jax.Array, means: jax.Array, keep_mask: jax.Array | None
) -> tuple[jax.Array, jax.Array]:
    """A tile's weights, and the gradient of its logits times the keep rate."""
    logits, d_weights = tiles
    weights = jnp.exp2(logits * head.to_base_2 - log_totals)
    if keep_mask is not None:
        means = means * head.config.keep_rate
        d_weights = d_weights * keep_mask
    return weights, weights * (d_weights - means)


def _query_gradient(
    head: Head, block: jax.Array, log_totals: Ref, means: Ref, d_out: Any, d_bias: Ref, stores: _GradientStores
) -> None:
    """Stores the gradient of one block of queries, and its part of the bias's gradient."""
    config = head.config
    log_total_tile = load_row_tile(log_totals.at[span(block)])
    mean_tile = load_row_tile(means.at[span(block)])

    def run(*buffers: Ref) -> None:
        sums = None if d_bias is None else _DiagonalSums(head, head.of(d_bias).at[block], *buffers)

        def step(offset: Any, bias: jax.Array, q: Ref, d_out: Ref, k: Ref, v: Ref, keep_mask: Ref, carry: Any) -> Any:
            d_q, far_sums = carry
            tiles = matmuls((bias, q, k.T), (full(0, BLOCK), d_out, v.T))
            keep_tile = None if keep_mask is None else load_column_tile(keep_mask)
            _, d_logits = _logit_gradients(head, tiles, log_total_tile, mean_tile, keep_tile)
            if sums is not None:
                far_sums = sums.add(offset, d_logits, far_sums)
            (d_q,) = matmuls((d_q, d_logits.astype(k.dtype), k))
            return d_q, far_sums

        d_q = full(0, config.head_dim)
        far_sums = None if sums is None else (full(0), full(0))
        d_q, far_sums = head.walk(
            block,
            of_keys=False,
            start=(d_q, far_sums),
            own=[head.part(_Q), d_out],
            others=[head.part(_K), head.part(_V)],
            vectors=[head.keep_mask],
            step=step,
        )
        if sums is not None:
            sums.store_far(far_sums)
        store(head, stores(_Q, block, d_q * (config.query_scale / config.keep_rate)))

    if d_bias is None:
        run()
    else:
        pl.run_scoped(run, *_DiagonalSums.buffers(head.dtype))


def _key_gradients(
    head: Head, block: jax.Array, log_totals: Ref, means: Ref, d_out: Any, stores: _GradientStores
) -> None:
    """Stores the gradients of one block of keys and values. Here a tile is [keys, queries]."""
    config = head.config
    keep_mask = None if head.keep_mask is None else load_row_vector(head.keep_mask.at[span(block)])

    def step(_: Any, bias: jax.Array, k: Ref, v: Ref, q: Ref, d_out: Ref, *vectors_and_carry: Any) -> Any:
        log_totals, means, (d_k, d_v) = vectors_and_carry
        tiles = matmuls((bias, k, q.T), (full(0, BLOCK), v, d_out.T))
        keep_tile = None if keep_mask is None else broadcast_rows(keep_mask)
        weights, d_logits = _logit_gradients(
            head, tiles, load_column_tile(log_totals), load_column_tile(means), keep_tile
        )
        return matmuls((d_k, d_logits.astype(q.dtype), q), (d_v, weights.astype(q.dtype), d_out))

    d_k, d_v = head.walk(
        block,
        of_keys=True,
        start=(full(0, config.head_dim), full(0, config.head_dim)),
        own=[head.part(_K), head.part(_V)],
        others=[head.part(_Q), d_out],
        vectors=[log_totals, means],
        step=step,
    )
    d_k = d_k * (config.query_scale / config.keep_rate)
    if keep_mask is not None:
        d_v = d_v * broadcast_rows(keep_mask * (1 / config.keep_rate), config.head_dim)
    store(head, stores(_K, block, d_k) + stores(_V, block, d_v))


class _DiagonalSums:
    """Adds up the logits' gradient along the diagonals of one query block's tiles, into `sums` [slots, 2 * BLOCK].

    With a tile padded by zeros, reading each row from one column further on turns its diagonals into columns. Slabs of
    rows are summed first, as their shifts keep wide loads aligned. A far tile has one bias, so its rows' sums suffice.
    """

    def __init__(self, head: Head, sums: Ref, padded: Ref, folded: Ref) -> None:
        self._head = head
        self._sums = sums
        self._padded = padded
        self._folded = folded
        self._by_diagonal = plgpu.Layout.WG_STRIDED((2 * BLOCK,), vec_size=1)
        padded[...] = jnp.zeros(padded.shape, padded.dtype)
        for ref in (folded, sums):  # Left to itself, JAX 0.11 stores pairs, even where a thread has an odd count.
            ref[...] = plgpu.layout_cast(jnp.zeros(ref.shape, _F32), plgpu.Layout.WG_STRIDED(ref.shape, vec_size=1))

    @staticmethod
    def buffers(dtype: Any) -> tuple[Any, Any]:
        return plgpu.SMEM((BLOCK, 3 * BLOCK - _SLAB), dtype), plgpu.SMEM((_SLAB, 2 * (BLOCK + _SLAB)), _F32)

    def add(self, offset: jax.Array, tile: jax.Array, far: Any) -> Any:
        """Adds a tile, and returns the new `far`: the running sums of the tiles before the near ones, and after."""

        def add_near() -> Any:
            self._padded[:, BLOCK : 2 * BLOCK] = tile.astype(self._padded.dtype)
            by_slab = plgpu.Layout.WG_STRIDED((_SLAB, 2 * BLOCK), vec_size=8)
            self._folded[:, : 2 * BLOCK] = _sum_of(
                [self._padded.at[at : at + _SLAB, at : at + 2 * BLOCK] for at in range(0, BLOCK, _SLAB)], by_slab
            )
            total = _sum_of([self._folded.at[at, at : at + 2 * BLOCK] for at in range(_SLAB)], self._by_diagonal)
            self._sums[offset - self._head.near.start] = total * (1 / self._head.config.keep_rate)
            return far

        def add_far() -> Any:
            sums = tile.sum(1) * (1 / self._head.config.keep_rate)
            before = (offset < 0).astype(_F32)
            return far[0] + sums * before, far[1] + sums * (1 - before)

        return lax.cond(self._head.is_near(offset), add_near, add_far)

    def store_far(self, far: Any) -> None:
        slot = len(self._head.near)
        self._sums[slot, :BLOCK], self._sums[slot, BLOCK:] = far


def _sum_of(pieces: Sequence[Ref], layout: Any) -> jax.Array:
    return functools.reduce(jnp.add, (plgpu.load(piece, layout=layout).astype(_F32) for piece in pieces))
