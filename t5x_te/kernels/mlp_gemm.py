"""A Mosaic GPU kernel for Hopper: an FP8 GEMM that applies an MLP's activation, or its gradient, and quantises.

Each multiprocessor runs one block, which takes tiles of the product in turn. Its four warpgroups form a pipeline: one
fetches the operands, two multiply them and leave the product in shared memory, and one runs the epilogue on it while
the next tile is multiplied. The epilogue works in chunks of 64 x 64. Shapes: T rows, K depth, P parts, W width.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from t5x_te.kernels import tiles
from t5x_te.kernels.grids import AMAX_SLOTS, GEMM_CLUSTER, GEMM_ROWS, MULTIPROCESSORS, TILE, gemm_columns
from t5x_te.kernels.operands import ElementwiseOp, Fp8Operand, GemmInputs, GemmResults, relu_gate
from t5x_te.kernels.tiles import LAYOUT, span

_DEPTH = 128  # of one step's operands. Precise accumulation adds each step's sum in float32, as CUTLASS does.
_MULTIPLIERS = GEMM_ROWS // TILE  # warpgroups 0 and 1
_EPILOGUE = _MULTIPLIERS
_FETCHER = _EPILOGUE + 1
# Registers for each thread. A block starts with 128 for each of its four warpgroups.
_MULTIPLIER_REGISTERS = 160
_EPILOGUE_REGISTERS = 168
_FETCHER_REGISTERS = 24
_ACCUMULATOR_COLUMNS = 128  # ptxas refuses an instruction on 256, whose operands exceed a thread's first 128 registers
_SAVED_STAGES = 2
_BAND_BYTES = 8 << 20  # of the weights, which stay in L2 while all rows pass


@functools.partial(jax.jit, static_argnums=(0, 1), static_argnames=("blocks", "interpret"))
def mlp_gemm(
    op: ElementwiseOp,
    dtype: str,
    inputs: GemmInputs,
    scale_inv: jax.Array,
    blocks: int = AMAX_SLOTS,
    interpret: bool = False,
) -> GemmResults:
    """`reference_gemm` on one device, in at most so many blocks, with as many slots for the amax.

    Partial tiles cost a padded copy.
    """
    rows, depth = inputs.x.shape
    parts, width, _ = inputs.kernel.shape
    group_rows = rows if inputs.column_factors is None else rows // len(inputs.column_factors)
    plan = _Plan(
        op,
        rows=_round_up(rows, GEMM_CLUSTER * GEMM_ROWS),
        width=_round_up(width, gemm_columns(op.gradient) // parts),
        depth=_round_up(depth, _DEPTH),
        group_rows=group_rows,
        most_blocks=min(blocks, MULTIPROCESSORS),
    )
    values, transposed, amax, *gates = _launch(plan, dtype, _padded(plan, inputs), scale_inv, blocks, interpret)

    def unpadded(matrix: jax.Array) -> jax.Array:
        return matrix.reshape(plan.rows, -1, plan.width)[:rows, :, :width]

    transposed = transposed.reshape(-1, plan.width, plan.rows)[:, :width, :rows]
    return GemmResults(Fp8Operand(unpadded(values), transposed, amax), unpadded(gates[0]) if gates else None)


def _round_up(size: int, multiple: int) -> int:
    return size + -size % multiple


@dataclasses.dataclass(frozen=True)
class _Plan:
    """One launch's sizes, in whole tiles, and the order of its work."""

    op: ElementwiseOp
    rows: int
    width: int
    depth: int
    group_rows: int
    most_blocks: int

    @property
    def parts(self) -> int:
        """Of the product. A tile has the same columns of each."""
        return 1 if self.op.gradient else len(self.op.activations)

    @property
    def tile_columns(self) -> int:
        return gemm_columns(self.op.gradient)

    @property
    def tile_width(self) -> int:
        """The columns of one part in a tile."""
        return self.tile_columns // self.parts

    @property
    def stages(self) -> int:
        """As many steps' operands as shared memory has room for."""
        return 4 if self.op.gradient else 3

    @property
    def steps(self) -> int:
        return self.depth // _DEPTH

    @property
    def chunks_across(self) -> int:
        return self.tile_width // TILE

    @property
    def chunks(self) -> int:
        return _MULTIPLIERS * self.chunks_across

    @property
    def writes_gates(self) -> bool:
        return self.op.needs_gates and not self.op.gradient

    @property
    def cluster_tiles(self) -> tuple[int, int]:
        return self.rows // (GEMM_CLUSTER * GEMM_ROWS), self.width // self.tile_width

    @property
    def clusters(self) -> int:
        down, across = self.cluster_tiles
        return min(self.most_blocks // GEMM_CLUSTER, down * across)

    def turns(self) -> jax.Array:
        """How many tiles this block takes."""
        down, across = self.cluster_tiles
        return tiles.share(down * across, lax.axis_index("cluster"), self.clusters)

    def tile(self, turn: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The row and column of the tile that this block takes. The clusters go down one band of columns at a time."""
        _, across = self.cluster_tiles
        bands = pl.cdiv(self.parts * self.width * self.depth, _BAND_BYTES)
        index = lax.axis_index("cluster") + turn * self.clusters
        i, j = plgpu.planar_snake(index, self.cluster_tiles, 1, pl.cdiv(across, bands))
        return i * GEMM_CLUSTER + lax.axis_index("block"), j

    def chunk(self, count: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The row and column, among all chunks, of the one that this block takes after so many others."""
        i, j = self.tile(lax.div(count, self.chunks))
        down, across = self.place_in_tile(count)
        return i * _MULTIPLIERS + down, j * self.chunks_across + across

    def place_in_tile(self, count: jax.Array) -> tuple[jax.Array, jax.Array]:
        return lax.div(lax.rem(count, self.chunks), self.chunks_across), lax.rem(count, self.chunks_across)


def _padded(plan: _Plan, inputs: GemmInputs) -> GemmInputs:
    """The inputs in whole tiles, as matrices. The padding's product is zero, which every operation maps to zero."""

    def pad(x: jax.Array | None, *shape: int) -> Any:
        if x is None:
            return None
        return jnp.pad(x, [(0, size - old if size else 0) for size, old in zip(shape, x.shape, strict=True)])

    saved = inputs.saved
    if saved is not None and plan.op.needs_gates:
        saved = pad(saved, plan.rows, 0, plan.width).reshape(plan.rows, -1)
    elif saved is not None:
        saved = pad(saved[0], plan.width, plan.rows)
    return GemmInputs(
        x=pad(inputs.x, plan.rows, plan.depth),
        kernel=pad(inputs.kernel, 0, plan.width, plan.depth).reshape(-1, plan.depth),
        factor=inputs.factor,
        column_factors=pad(inputs.column_factors, 0, plan.width),
        saved=saved,
    )


class _Operands(NamedTuple):
    """The stages in shared memory from the fetcher to the multipliers, with barriers for each."""

    x: Any
    kernel: Any
    full: Any
    free: Any  # in both blocks of the cluster, as each writes half of the other's `kernel`


class _Product(NamedTuple):
    """One tile in shared memory from the multipliers to the epilogue, as [down, across all parts] chunks."""

    chunks: Any
    full: Any
    free: Any


class _Saved(NamedTuple):
    """Stages in shared memory for the chunks of `GemmInputs.saved`, which the epilogue fetches for itself."""

    chunks: Any
    full: Any


def _launch(
    plan: _Plan, dtype: str, inputs: GemmInputs, scale_inv: jax.Array, slots: int, interpret: bool
) -> tuple[jax.Array, ...]:
    """The values, the transposed values, the amax and any gates."""

    def kernel(inputs: Any, scale_inv: Any, *outputs: Any, operands: Any, product: Any, saved: Any, out: Any) -> None:
        values, transposed, amax, *gates = outputs
        warpgroup = lax.axis_index("warpgroup")

        @pl.when(warpgroup == _FETCHER)
        def _() -> None:
            plgpu.set_max_registers(_FETCHER_REGISTERS, action="decrease")
            _fetch(plan, inputs, operands)

        @pl.when(warpgroup < _MULTIPLIERS)
        def _() -> None:
            plgpu.set_max_registers(_MULTIPLIER_REGISTERS, action="increase")
            _multiply(plan, inputs.factor[0], operands, product)

        @pl.when(warpgroup == _EPILOGUE)
        def _() -> None:
            plgpu.set_max_registers(_EPILOGUE_REGISTERS, action="increase")
            writer = tiles.OperandWriter(values, transposed, amax, out, 1 / scale_inv[0], interpret)
            _epilogue(plan, inputs, product, saved, writer, *gates)

    out_type = tiles.operand_type(plan.rows, plan.op.num_outputs * plan.width, dtype, slots)
    if plan.writes_gates:
        out_type += (jax.ShapeDtypeStruct((plan.rows, plan.parts * plan.width), jnp.bfloat16),)
    return plgpu.kernel(
        kernel,
        out_type=out_type,
        scratch_types=_shared_memory(plan, dtype, inputs),
        grid=(plan.clusters,),
        grid_names=("cluster",),
        cluster=(GEMM_CLUSTER,),
        cluster_names=("block",),
        num_threads=_FETCHER + 1,
        thread_name="warpgroup",
        kernel_name=f"mlp_gemm_{plan.op.name}",
        **tiles.launch_options(interpret),
    )(inputs, scale_inv)


def _shared_memory(plan: _Plan, dtype: str, inputs: GemmInputs) -> dict[str, Any]:
    """At most 224 KiB, of the 227 that a block may have."""

    def buffer(dtype: Any, *shape: int) -> Any:
        return plgpu.SMEM(shape, dtype, transforms=tiles.tiling(dtype, shape[-1]))

    operands = _Operands(
        x=buffer(inputs.x.dtype, plan.stages, GEMM_ROWS, _DEPTH),
        kernel=buffer(inputs.kernel.dtype, plan.stages, plan.tile_columns, _DEPTH),
        full=plgpu.Barrier(num_arrivals=1 + plan.parts, num_barriers=plan.stages),
        free=plgpu.ClusterBarrier(collective_axes=("block",), num_arrivals=_MULTIPLIERS, num_barriers=plan.stages),
    )
    product = _Product(
        chunks=buffer(jnp.bfloat16, _MULTIPLIERS, plan.tile_columns // TILE, TILE, TILE),
        full=plgpu.Barrier(num_arrivals=_MULTIPLIERS),
        free=plgpu.Barrier(),
    )
    saved = None
    if inputs.saved is not None:
        parts = len(plan.op.activations)
        saved = _Saved(
            chunks=buffer(inputs.saved.dtype, _SAVED_STAGES, parts, TILE, TILE),
            full=plgpu.Barrier(num_arrivals=parts, num_barriers=_SAVED_STAGES),
        )
    out = tiles.operand_buffers(dtype, plan.op.num_outputs)
    return {"operands": operands, "product": product, "saved": saved, "out": out}


def _fetch(plan: _Plan, inputs: Any, operands: _Operands) -> None:
    """`inputs` refers to the `GemmInputs` in global memory."""
    all_steps = plan.turns() * plan.steps

    # LLVM would unroll an inner loop over one tile's steps, whose addresses would then not fit in the registers.
    @pl.loop(0, all_steps)
    def _(count: jax.Array) -> None:
        i, j = plan.tile(lax.div(count, plan.steps))
        depth = span(lax.rem(count, plan.steps), _DEPTH)
        stage = lax.rem(count, plan.stages)
        full = operands.full.at[stage]
        pl.when(count >= plan.stages)(lambda: plgpu.barrier_wait(operands.free.at[stage]))
        plgpu.copy_gmem_to_smem(inputs.x.at[span(i, GEMM_ROWS), depth], operands.x.at[stage], full)
        for part in range(plan.parts):
            source = inputs.kernel.at[pl.ds(part * plan.width + j * plan.tile_width, plan.tile_width), depth]
            target = operands.kernel.at[stage, pl.ds(part * plan.tile_width, plan.tile_width)]
            plgpu.copy_gmem_to_smem(source, target, full, collective_axes="block")

    # A block must not end while the other may still arrive at its barriers.
    @pl.loop(0, lax.min(all_steps, plan.stages))
    def _(stage: jax.Array) -> None:
        plgpu.barrier_wait(operands.free.at[stage])


def _multiply(plan: _Plan, factor: jax.Array, operands: _Operands, product: _Product) -> None:
    """One warpgroup's 64 rows of each tile."""
    down = lax.axis_index("warpgroup")
    shape = TILE, _ACCUMULATOR_COLUMNS
    accumulator_types = [plgpu.ACC(shape, jnp.float32)] * (plan.tile_columns // _ACCUMULATOR_COLUMNS)

    def start(accumulators: Sequence[Any], count: jax.Array) -> None:
        stage = lax.rem(count, plan.stages)
        plgpu.barrier_wait(operands.full.at[stage])
        for index, accumulator in enumerate(accumulators):
            kernel = operands.kernel.at[stage, span(index, _ACCUMULATOR_COLUMNS)]
            plgpu.wgmma(accumulator, operands.x.at[stage, span(down)], kernel.T)

    def release(count: jax.Array) -> None:
        plgpu.barrier_arrive(operands.free.at[lax.rem(count, plan.stages)])

    def fast_sums(first: jax.Array, steps: int) -> list[jax.Array]:
        """Of so many steps, in the tensor cores' own accumulators, which drop low bits."""

        def accumulate(*accumulators: Any) -> list[jax.Array]:
            def next_step(step: jax.Array) -> None:
                start(accumulators, first + step)
                plgpu.wgmma_wait(len(accumulators))  # for the step before
                release(first + step - 1)

            start(accumulators, first)
            if steps > 1:
                pl.loop(1, steps)(next_step)
            sums = [accumulator[...] for accumulator in accumulators]
            release(first + steps - 1)
            return sums

        return pl.run_scoped(accumulate, *accumulator_types)

    def precise_sums(first: jax.Array, steps: int) -> list[jax.Array]:
        """While one multiplier adds a step to its totals, the other has the tensor cores."""

        def add_step(step: jax.Array, totals: list[jax.Array]) -> list[jax.Array]:
            return jax.tree.map(jnp.add, totals, fast_sums(first + step, 1))

        zeros = [plgpu.layout_cast(jnp.zeros(shape, jnp.float32), LAYOUT) for _ in accumulator_types]
        return lax.fori_loop(0, steps, add_step, zeros)

    @pl.loop(0, plan.turns())
    def _(turn: jax.Array) -> None:
        sums = (precise_sums if plan.op.gradient else fast_sums)(turn * plan.steps, plan.steps)
        chunks = [x[:, column : column + TILE] for x in sums for column in range(0, _ACCUMULATOR_COLUMNS, TILE)]
        pl.when(turn > 0)(lambda: plgpu.barrier_wait(product.free))
        for across, chunk in enumerate(chunks):
            product.chunks[down, across] = (chunk * factor).astype(jnp.bfloat16)
        plgpu.commit_smem()
        plgpu.barrier_arrive(product.full)

    plgpu.barrier_wait(product.free)


def _epilogue(
    plan: _Plan,
    inputs: GemmInputs,
    product: _Product,
    saved: _Saved | None,
    writer: tiles.OperandWriter,
    gates: Any = None,
) -> None:
    all_chunks = plan.turns() * plan.chunks

    def one_chunk(count: jax.Array, running_amax: jax.Array) -> jax.Array:
        i, j = plan.chunk(count)
        down, across = plan.place_in_tile(count)
        chunks = [product.chunks.at[down, part * plan.chunks_across + across] for part in range(plan.parts)]
        factors = []
        if inputs.column_factors is not None:
            factors.append(tiles.column_factors(inputs.column_factors, i, j, plan.group_rows))
        parts = [] if saved is None else _saved_gates(plan, saved, count)
        parts += [plgpu.load(chunk, layout=LAYOUT).astype(jnp.float32) for chunk in chunks]
        results = [functools.reduce(jnp.multiply, factors, x).astype(jnp.bfloat16) for x in plan.op(parts)]
        if gates is not None:
            for part, chunk in enumerate(chunks):
                target = gates.at[span(i), span(part * plan.width // TILE + j)]
                plgpu.copy_smem_to_gmem(chunk, target, commit_group=False)  # The writer counts its own groups.
        running_amax = writer.write(count, results, i, j, running_amax)
        if saved is not None:
            later = count + _SAVED_STAGES
            pl.when(later < all_chunks)(lambda: _fetch_saved(plan, inputs.saved, saved, later))
        return running_amax

    def one_tile(turn: jax.Array, running_amax: jax.Array) -> jax.Array:
        plgpu.barrier_wait(product.full)
        first = turn * plan.chunks
        running_amax = lax.fori_loop(0, plan.chunks, lambda n, amax: one_chunk(first + n, amax), running_amax)
        if gates is not None:
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)  # They are stored straight from the product.
        plgpu.barrier_arrive(product.free)
        return running_amax

    if saved is not None:  # A tile has more chunks than there are stages.
        pl.loop(0, _SAVED_STAGES)(lambda count: _fetch_saved(plan, inputs.saved, saved, count))
    running_amax = lax.fori_loop(0, plan.turns(), one_tile, writer.initial_amax())
    block = lax.axis_index("cluster") * GEMM_CLUSTER + lax.axis_index("block")
    writer.finish(running_amax, block, plan.clusters * GEMM_CLUSTER)


def _fetch_saved(plan: _Plan, source: Any, saved: _Saved, count: jax.Array) -> None:
    i, j = plan.chunk(count)
    stage = lax.rem(count, _SAVED_STAGES)
    for part in range(len(plan.op.activations)):
        rows, columns = span(i), span(part * plan.width // TILE + j)
        chunk = source.at[rows, columns] if plan.op.needs_gates else source.at[columns, rows]
        plgpu.copy_gmem_to_smem(chunk, saved.chunks.at[stage, part], saved.full.at[stage])


def _saved_gates(plan: _Plan, saved: _Saved, count: jax.Array) -> list[jax.Array]:
    """One chunk of each gate, in float32."""
    stage = lax.rem(count, _SAVED_STAGES)
    plgpu.barrier_wait(saved.full.at[stage])
    chunks = [saved.chunks.at[stage, part] for part in range(len(plan.op.activations))]
    if plan.op.needs_gates:
        return [plgpu.load(chunk, layout=LAYOUT).astype(jnp.float32) for chunk in chunks]
    hidden = plgpu.load(chunks[0].T, layout=plgpu.Layout.WGMMA_TRANSPOSED).astype(jnp.float16)
    return [relu_gate(plgpu.layout_cast(hidden, LAYOUT))]
