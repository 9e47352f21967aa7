"""Counts what one GPU does in a compiled step: matmuls, attention calls and collectives."""

import collections
import dataclasses
import itertools
import math
import re
from collections.abc import Sequence

from t5x_te.planning.hlo import Array, Groups, Instruction, Program, device_groups, numbers

_COLLECTIVES = ("all-reduce", "all-gather", "reduce-scatter", "all-to-all", "collective-permute")
TE_GEMM = "te_gemm_v2_ffi"
TE_ATTENTION = "te_fused_attn_"
_TE_CAUSAL_MASKS = ("2", "3")  # "causal" and "padding_causal" in TE's NVTE_Mask_Type


@dataclasses.dataclass(frozen=True)
class Matmul:
    """The FLOPs of one instruction over a step.

    Attributes:
      kind: "dense" (a layer's projection or MLP), "attention", "logits" or "optimizer".
      recomputed: By the remat policy.
    """

    kind: str
    flops: int
    fp8: bool
    recomputed: bool


def matmuls(program: Program) -> list[Matmul]:
    found = []
    for instruction in program:
        attention = is_attention(instruction)
        if not (attention or is_gemm(instruction)):
            continue
        path = instruction.origin
        flops = _attention_flops(instruction) if attention else Gemm.of(instruction).flops
        fp8 = not attention and Gemm.of(instruction).fp8
        found.append(Matmul(_matmul_kind(instruction), flops * instruction.runs, fp8, "rematted_computation" in path))
    return found


def _matmul_kind(instruction: Instruction) -> str:
    path = instruction.origin
    if "/optimizer/" in path:
        return "optimizer"
    if is_attention(instruction) or re.search(r"\bbh[qk][dk],", path):
        return "attention"
    return "dense" if re.search(r"/layers(_\d+)?/", path) else "logits"


def is_gemm(instruction: Instruction) -> bool:
    is_library_call = instruction.target.startswith(("__cublas", TE_GEMM))
    return instruction.operation == "dot" or is_library_call or is_own_gemm(instruction)


def is_own_gemm(instruction: Instruction) -> bool:
    return instruction.target.startswith("mosaic_gpu") and "/mlp_gemm_" in instruction.origin


def is_attention(instruction: Instruction) -> bool:
    return instruction.target.startswith(("__cudnn$fmha", TE_ATTENTION)) or is_own_attention(instruction)


def is_own_attention(instruction: Instruction) -> bool:
    return instruction.target.startswith("mosaic_gpu") and "/t5_attention_" in instruction.origin


@dataclasses.dataclass(frozen=True)
class Gemm:
    """One GEMM of XLA's, of Transformer Engine's or of ours, or a batch of them. Ours need not store its `result`.

    Attributes:
      k: The length of the sum behind each result.
      precise: In FP8, it does without fast accumulation. In float32, it does without TF32.
      accumulates: It adds to what its result's buffer holds.
    """

    lhs: Array
    rhs: Array
    result: Array
    k: int
    precise: bool
    accumulates: bool

    @classmethod
    def of(cls, call: Instruction) -> "Gemm":
        lhs = call.operands[0].result
        if is_own_gemm(call):
            rhs = call.operands[1].result
            (rows, k), (columns, _) = lhs.shape, rhs.shape
            return cls(lhs, rhs, Array("bf16", (rows, columns)), k, "_gradient/" in call.origin, False)
        if call.target == TE_GEMM:
            rhs = call.operands[2].result  # Each operand is followed by its scale.
            k = math.isqrt(lhs.size * rhs.size // call.size)  # M K x K N / M N, as TE's GEMM has no batch
            return cls(lhs, rhs, call.result, k, "use_split_accumulator = true" in call.attributes, False)
        axes = call.find(r'"lhs_contracting_dimensions":\[([^\]]*)') or call.find(r"lhs_contracting_dims=\{([^}]*)")
        k = math.prod(lhs.shape[axis] for axis in numbers(axes))
        precise = "highest" in call.find(r"operand_precision\W+(\w+)").lower()
        accumulates = bool(float(call.find(r'"beta":([\d.]+)') or 0))
        return cls(lhs, call.operands[1].result, call.result, k, precise, accumulates)

    @property
    def fp8(self) -> bool:
        return self.lhs.dtype.startswith("f8") and self.rhs.dtype.startswith("f8")

    @property
    def flops(self) -> int:
        return 2 * self.result.size * self.k


@dataclasses.dataclass(frozen=True)
class Attention:
    """One call of our kernel, or of cuDNN's through JAX or TE. `width` is that of all its heads together."""

    rows: int
    queries: int
    keys: int
    width: int
    bias: bool
    causal: bool
    backward: bool

    @classmethod
    def of(cls, call: Instruction) -> "Attention":
        return cls._of_ours(call) if is_own_attention(call) else cls._of_cudnn(call)

    @classmethod
    def _of_ours(cls, call: Instruction) -> "Attention":
        operands = [operand.result for operand in call.operands]
        arrays = [x.shape for x in itertools.takewhile(lambda x: x.dtype == "bf16", operands)]
        rows, queries, _ = arrays[0]
        width = sum(shape[2] for shape in arrays) // 3
        bias = any(x.dtype == "f16" for x in operands)
        backward = "attention_backward" in call.origin
        return cls(rows, queries, arrays[-1][1], width, bias, "_causal/" in call.origin, backward)

    @classmethod
    def _of_cudnn(cls, call: Instruction) -> "Attention":
        rows, queries, heads, head_dim = call.operands[0].result.shape
        keys = call.operands[1].result.shape[1]
        if call.target.startswith(TE_ATTENTION):
            bias = call.operands[3].size > 0
            causal = call.find(r"mask_type = (\d+)") in _TE_CAUSAL_MASKS
        else:
            bias = "Bias" in call.target
            causal = "CAUSAL" in call.find(r'"mask_type": ?"(\w+)"')
        return cls(rows, queries, keys, heads * head_dim, bias, causal, "backward" in call.target.lower())

    @property
    def product_flops(self) -> int:
        """Of one matmul over all queries and keys."""
        return 2 * self.rows * self.queries * self.keys * self.width


def _attention_flops(call: Instruction) -> int:
    """Two matmuls forward and four backward, in full whether causal or not, as in `model.flops`."""
    attention = Attention.of(call)
    return (4 if attention.backward else 2) * attention.product_flops


def attention_calls(program: Program) -> dict[str, int]:
    """The fused attention calls in a step, under names such as "decoder self-attention backward"."""
    calls: collections.Counter[str] = collections.Counter()
    for call in program:
        if is_attention(call):
            attention = Attention.of(call)
            own = "decoder self-attention" if attention.causal else "encoder self-attention"
            name = own if attention.bias else "cross-attention"
            calls[f"{name} {'backward' if attention.backward else 'forward'}"] += call.runs
    return dict(sorted(calls.items()))


def score_tensors(program: Program, rows: int, heads: int, lengths: Sequence[int]) -> int:
    """How many arrays in memory have the dimensions [rows, heads, length, length], stacked by layer or not."""
    inputs, targets = lengths
    pairs = {(inputs, inputs), (targets, targets), (targets, inputs), (inputs, targets)}
    # With one row, the shape is that of the relative bias.
    shapes = {shape for pair in pairs for shape in ((rows, heads, *pair), (rows * heads, *pair)) if rows > 1}
    stored = (array.shape for made in program if not made.fused for array in made.results)
    return sum(shape in shapes or shape[1:] in shapes for shape in stored)


@dataclasses.dataclass(frozen=True)
class Collective:
    """A collective that a step calls `runs` times.

    Attributes:
      bytes: What each GPU sends in one call, in a ring.
      scale_up: XLA assigned it to the scale-up fabric (NVLink), whose collectives have a stream of their own.
    """

    kind: str
    groups: Groups
    runs: int
    bytes: float
    scale_up: bool = False


def collectives(program: Program) -> list[Collective]:
    return [found for instruction in program if (found := collective(instruction, program.devices))]


def collective(instruction: Instruction, devices: int) -> Collective | None:
    kind = instruction.operation
    if kind not in _COLLECTIVES:
        return None
    groups = device_groups(instruction, devices)
    n = len(groups[0])
    share = {"all-reduce": 2 * (n - 1) / n, "all-gather": n - 1, "collective-permute": 1}.get(kind, (n - 1) / n)
    sent = share * sum(operand.bytes for operand in instruction.operands)
    return Collective(kind, groups, instruction.runs, sent, "SCALE_UP_FABRIC" in instruction.attributes)
