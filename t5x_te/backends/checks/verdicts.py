"""A check of one of our kernels, and its verdict on one GPU."""

import dataclasses

from t5x_te.backends.base import ATTENTION_BLOCK, MLP_GEMM
from t5x_te.backends.workload import Matmuls, Workload


@dataclasses.dataclass(frozen=True)
class AttentionCheck:
    """Attributes:
    workload: One device's shard.
    use_te: Whether the fallback is reached through Transformer Engine.
    """

    workload: Workload
    use_te: bool = False

    name = "attention"
    fallback = "the library's attention"

    @property
    def title(self) -> str:
        if self.workload.training:
            return "attention in training"
        return "attention in the held-out loss" if self.workload.lengths else "attention in prediction"


@dataclasses.dataclass(frozen=True)
class Fp8Check:
    """Attributes:
    name: One of `base.MODULES`.
    time_kernels: Whether to time each kernel alone too.
    """

    name: str
    matmuls: Matmuls
    fp8_format: str = "hybrid"
    time_kernels: bool = False

    @property
    def fallback(self) -> str:
        return "XLA's GEMM with our cast" if self.name == MLP_GEMM else "XLA's path"

    @property
    def title(self) -> str:
        return f"FP8 {self.name}"


@dataclasses.dataclass(frozen=True)
class AttentionBlockCheck:
    """Attributes:
    workload: One device's shard of a training step, at lengths that our attention need not pad.
    """

    workload: Workload
    fp8_format: str = "hybrid"

    name = ATTENTION_BLOCK
    title = "attention with FP8 results"
    fallback = "our attention with separate casts"


KernelCheck = AttentionCheck | Fp8Check | AttentionBlockCheck


@dataclasses.dataclass(frozen=True)
class Verdict:
    """Attributes:
    error: Why the kernel must not be used, if it must not.
    seconds, fallback_seconds: With our kernel and without. The second is infinite where there is no fallback.
    kernel_seconds: The same two for each kernel alone, by its name, if they were timed.
    is_final: False after a crash, a time-out or a lack of memory, none of which need happen again.
    timed_out: Whether it was the time-out.
    """

    error: str | None = None
    seconds: float = 0.0
    fallback_seconds: float = 0.0
    kernel_seconds: dict[str, list[float]] = dataclasses.field(default_factory=dict)
    is_final: bool = True
    timed_out: bool = False
