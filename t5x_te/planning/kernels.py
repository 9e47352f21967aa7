"""The kernels that an instruction launches on a GPU: their kind, the bytes they move and the arithmetic they do."""

import collections
import dataclasses
import math
import re
from collections.abc import Iterator, Sequence

from t5x_te.kernels import grids
from t5x_te.kernels.attention_inputs import BLOCK, forward_warpgroups, near_blocks
from t5x_te.planning import census
from t5x_te.planning.hlo import Instruction, numbers

GEMM, FP8_GEMM, ATTENTION, FUSED = "GEMMs", "FP8 GEMMs", "attention", "fused kernels"
FUSED_GEMM = "fused FP8 GEMMs"
FP8_CASTS, ELEMENTWISE, COPIES, OTHER = "FP8 casts", "norms, activations", "copies", "other"
# A kernel made under `jax.named_scope` of one of these is of that kind.
SCOPES = ("optimizer", "loss", "weights")
# Transformer Engine's calls, other than its GEMMs and attention.
_TE_KINDS = {
    "te_dbias_quantize_ffi": "TE's casts",
    "te_norm_forward_ffi": "TE's norms",
    "te_norm_backward_ffi": "TE's norms",
    "te_act_lu_ffi": "TE's activations",
    "te_dact_dbias_quantize_ffi": "TE's activations",
}

_FREE = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "after-all", "opt-barrier"}
_FREE |= {"partition-id", "replica-id", "add-dependency"}
_FREE_TARGETS = ("AllocateBuffer", "NopReturnToken")
_SLICES = {"slice", "dynamic-slice", "gather"}
_MOVES = _FREE | _SLICES | {"copy", "dynamic-update-slice", "broadcast", "concatenate", "transpose", "pad"}
_MOVES |= {"reshape", "iota"}
# Scalar operations for one element, where not 1. Two shifts and an `or` are one rotation, which runs at half rate.
_ALU_COST = dict.fromkeys(("tanh", "exponential", "log", "rsqrt", "sqrt", "divide"), 8)
_ALU_COST |= {"power": 24, "shift-left": 0, "shift-right-logical": 0, "or": 2, "xor": 2}
_VECTOR = 4  # elements that one thread handles
_LARGE = 1 / 8  # of a kernel's largest array; smaller ones do not decide its kind


@dataclasses.dataclass(frozen=True)
class Kernel:
    """The work of one run of a kernel, or of a library call that launches several.

    Attributes:
      bytes: Read and written, each operand and result once.
      reread_bytes: Read again, from L2. Counted only in our kernels, as a library's measured rate includes its own.
      flops: Of `gemm`, or else of attention's matmuls.
      operations: Scalar ones, outside matmuls.
      waves: How many times over its blocks fill the GPU, where each has a fixed share of the work. If NCCL holds a
        multiprocessor, it needs one more.
    """

    kind: str
    bytes: float
    flops: float = 0
    reread_bytes: float = 0
    operations: float = 0
    launches: int = 1
    gemm: census.Gemm | None = None
    waves: float = math.inf


def kernels_of(instruction: Instruction) -> list[Kernel]:
    """For anything but a collective, a loop or a call."""
    if instruction.opcode in _FREE or instruction.opcode.endswith("-done") or instruction.target in _FREE_TARGETS:
        return []
    for call in (instruction, *instruction.body):  # A fusion may wrap a call to address slices of its operands.
        if census.is_gemm(call):
            return [_own_gemm(call) if census.is_own_gemm(call) else _gemm(census.Gemm.of(call))]
        if census.is_attention(call):
            return [_own_attention(call)] if census.is_own_attention(call) else _cudnn_attention(call)
        if call.target in _TE_KINDS:
            return [Kernel(_TE_KINDS[call.target], _operand_and_result_bytes(call))]
    body = instruction.body or _as_fusion(instruction)
    moved, operations = _traffic(body)
    return [Kernel(_kind(instruction, body), moved, operations=operations, waves=_waves(instruction))]


def is_opaque(instruction: Instruction) -> bool:
    """Whether it calls a library's kernel of which only the operands and results are known."""
    known = ("__cublas", "__cudnn$fmha", "mosaic_gpu", census.TE_GEMM, census.TE_ATTENTION, *_TE_KINDS, *_FREE_TARGETS)
    return bool(instruction.target) and not instruction.target.startswith(known)


def _as_fusion(instruction: Instruction) -> list[Instruction]:
    inputs = tuple(
        Instruction(operand.name, "constant" if _is_uninitialised(operand) else "parameter", operand.results)
        for operand in instruction.operands
    )
    return [*inputs, dataclasses.replace(instruction, opcode=instruction.operation, operands=inputs)]


def _is_uninitialised(instruction: Instruction) -> bool:
    """Such a buffer is handed to a kernel only to be written."""
    return _before_bitcasts(instruction).target == "AllocateBuffer"


def _before_bitcasts(instruction: Instruction) -> Instruction:
    while instruction.opcode == "bitcast":
        instruction = instruction.operands[0]
    return instruction


def _operand_and_result_bytes(call: Instruction) -> int:
    return call.bytes + sum(operand.bytes for operand in call.operands)


def _gemm(gemm: census.Gemm) -> Kernel:
    """cuBLAS's workspace is not counted."""
    moved = gemm.lhs.bytes + gemm.rhs.bytes + gemm.result.bytes * (1 + gemm.accumulates)
    return Kernel(FP8_GEMM if gemm.fp8 else GEMM, moved, gemm.flops, gemm=gemm)


def _own_gemm(call: Instruction) -> Kernel:
    """Each tile fetches its rows of the left operand, and each cluster of tiles its columns of the right."""
    gemm = census.Gemm.of(call)
    rows, columns = gemm.result.shape
    lhs_fetches = columns // grids.gemm_columns(gemm.precise)
    rhs_fetches = rows // (grids.GEMM_CLUSTER * grids.GEMM_ROWS)
    reread = (lhs_fetches - 1) * gemm.lhs.bytes + (rhs_fetches - 1) * gemm.rhs.bytes
    moved, _ = _traffic(_as_fusion(call))
    return Kernel(FUSED_GEMM, moved, gemm.flops, reread, gemm=gemm, waves=1)


def _waves(call: Instruction) -> float:
    """Of our cast and norm kernels, whose results show their grids. A grid that leaves room still counts as a wave."""
    name = re.search(r"/(fp8_\w+|norm_gradient)/mpmd_map", call.origin)
    if not name or not call.target.startswith("mosaic_gpu"):
        return math.inf
    if name[1] == "norm_gradient":
        _, block_sums = call.results
        return max(block_sums.shape[0] / grids.RESIDENT_NORM_BLOCKS, 1)
    values, _, amax = call.results
    # One tile of an activation's gradient, the second operand, gives a tile of each gate's.
    parts = values.size // call.operands[1].size if name[1].endswith("_gradient") else 1
    blocks = grids.cast_blocks(values.size // parts // grids.TILE**2, amax.size)
    return max(blocks / grids.RESIDENT_CAST_BLOCKS, 1)


def _own_attention(call: Instruction) -> Kernel:
    """Two matmuls forward and seven backward, on whole tiles. Rows are taken to be full, so only causality skips."""
    attention = census.Attention.of(call)
    down, across = (-(-length // BLOCK) for length in (attention.queries, attention.keys))
    tiles = down * (down + 1) // 2 if attention.causal else down * across
    matmul = 2 * attention.rows * tiles * BLOCK**2 * attention.width
    # A walk, of one block of queries or two, fetches keys and values at each step. Only the first fetch is in `bytes`.
    sharing = 1 if attention.backward else forward_warpgroups(down, attention.bias)
    walks = [range(first, first + sharing) for first in range(0, down, sharing)]
    steps = sum(walk.stop if attention.causal else across for walk in walks)
    two_blocks = 2 * attention.rows * BLOCK * attention.width * 2  # in bfloat16
    bias = _bias_bytes_fetched(call, attention, walks)
    reread = (steps - across) * two_blocks + bias
    if not attention.backward:
        return Kernel(ATTENTION, _operand_and_result_bytes(call), 2 * matmul, reread)
    # Each block of keys walks the tiles too: it reads itself again, and fetches queries and the output's gradient.
    reread += (steps + across) * two_blocks + bias
    return Kernel(ATTENTION, _operand_and_result_bytes(call), 7 * matmul, reread)


def _bias_bytes_fetched(call: Instruction, attention: census.Attention, walks: Sequence[range]) -> int:
    """For every sequence, each walk fetches once each tile of the bias that one of its blocks of queries meets."""
    if not attention.bias:
        return 0
    stored = next(operand.result for operand in call.operands if operand.result.dtype == "f16")
    count = stored.shape[1]
    blocks = walks[-1].stop
    offsets = near_blocks(count, attention.causal)
    fetched = sum(any(0 <= block + offset < blocks for block in walk) for walk in walks for offset in offsets)
    return attention.rows * fetched * stored.bytes // count


def _cudnn_attention(call: Instruction) -> list[Kernel]:
    """Two matmuls forward and five backward, as the scores are computed again. A causal kernel skips a quarter."""
    attention = census.Attention.of(call)
    heads = call.operands[0].result.shape[2]
    scratch = call.results[-1].bytes
    moved = _operand_and_result_bytes(call) - scratch
    matmul = attention.product_flops * (0.75 if attention.causal else 1)
    if not attention.backward:
        return [Kernel(ATTENTION, moved, 2 * matmul)]
    backward = Kernel(ATTENTION, moved, 5 * matmul, launches=3)
    if attention.bias and scratch >= 2 * attention.rows * heads * attention.queries * attention.keys:
        # To judge by its size, it holds the scores' gradient: written, read for dQ, and read for the bias's gradient.
        return [backward, Kernel(ATTENTION, 3 * scratch)]
    return [dataclasses.replace(backward, bytes=moved + 2 * scratch)]


def _traffic(body: Sequence[Instruction]) -> tuple[float, float]:
    """A fusion's bytes and scalar operations, found by following what its results need back to its parameters."""
    # For each instruction, the share of its result that each chain of slices needs, and how many elements are computed.
    shares: dict[Instruction, dict[tuple[str, ...], float]] = collections.defaultdict(dict)
    elements: dict[Instruction, float] = collections.defaultdict(float)
    moved = operations = 0.0
    for output, passes in _outputs(body[-1]):
        moved += passes * output.bytes
        shares[output][()], elements[output] = 1, output.size
    for inner in reversed(body):
        if not (size := inner.size) or not shares[inner]:
            continue
        needed = shares[inner] if sum(shares[inner].values()) < 1 else {(): 1.0}
        if inner.opcode == "parameter":
            moved += inner.bytes * sum(needed.values())
        computed = size if inner.opcode == "reduce" else elements[inner]  # XLA never repeats a reduction.
        if inner.opcode not in _MOVES and size > 1:
            inputs = inner.operands[0].size / size if inner.opcode == "reduce" else 1
            operations += computed * inputs * _ALU_COST.get(inner.opcode, 1)
        for index, operand in enumerate(inner.operands):
            sliced = inner.opcode in _SLICES and index == 0
            cut = (inner.find(r"slice=\{([^}]*)") or inner.name,) if sliced else ()
            for chain, share in needed.items():
                shares[operand][cut + chain] = share * (min(size / operand.size, 1) if sliced else 1)
            elements[operand] = max(elements[operand], computed * _operand_elements(inner, operand))
    return moved, operations


def _outputs(root: Instruction) -> Iterator[tuple[Instruction, int]]:
    """What a fusion stores, and how often that crosses the memory bus. An update in place stores only its part."""
    inner = _before_bitcasts(root)
    if inner.opcode == "tuple":
        for operand in inner.operands:
            yield from _outputs(operand)
    elif inner.opcode == "dynamic-update-slice":
        yield from _outputs(inner.operands[1])
    elif inner.opcode == "scatter":
        yield inner.operands[-1], 2  # read, added to and written
    else:
        yield root, 1


def _operand_elements(user: Instruction, operand: Instruction) -> float:
    """How many elements of the operand are computed for one of its user's."""
    if user.opcode in ("reduce", "concatenate", "pad"):
        return operand.size / user.size
    if user.opcode == "broadcast" and len(user.result.shape) - 1 not in numbers(user.find(r"dimensions=\{([^}]*)")):
        return 1 / _VECTOR  # Every thread computes it again, once for all its elements.
    return 1


def _kind(instruction: Instruction, body: Sequence[Instruction]) -> str:
    """A kernel that does several jobs goes to the first that matches."""
    if instruction.target.startswith("mosaic_gpu"):
        return FUSED
    sizes = {inner: _elements_touched(inner) for inner in body if inner.opcode not in _FREE}
    least = _LARGE * max(sizes.values(), default=0)
    large = [inner for inner, size in sizes.items() if size >= least]
    names = set(re.findall(r"\w+", " ".join({inner.origin for inner in large})))
    own = set(re.findall(r"\w+", instruction.origin))
    if "t5_attention_means" in own:
        return ATTENTION
    if "T5" not in own and (scope := next((scope for scope in SCOPES if scope in own | names), None)):
        return scope
    arrays = (array for inner in body for array in inner.results)
    if any(array.dtype.startswith("f8") and array.size >= least for array in arrays):
        return FP8_CASTS
    if all(inner.opcode in _MOVES for inner in large):
        return COPIES
    return ELEMENTWISE if "T5" in own | names else OTHER


def _elements_touched(instruction: Instruction) -> int:
    index = {"reduce": 0, "dynamic-update-slice": 1}.get(instruction.opcode)
    return instruction.size if index is None else instruction.operands[index].size
