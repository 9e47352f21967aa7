"""What the GPU suites time: the published recipe at each size, and the ways of running it."""

import dataclasses
from collections.abc import Sequence

from t5x_te.backends.workload import Matmuls
from t5x_te.comparison.published import gpu_family, published_rows
from t5x_te.model.architecture import T5_1_1, Architecture

SIZES = ("tiny", "small", "large", "xl")
PEER = "transformers"

# By name, most important first. Those without a precision in their name use FP8 where the GPU has it.
CASES = {
    "fp8": "FP8",
    "bf16": "bf16",
    PEER: PEER,
    "no_fused_kernels": "FP8, no fused kernels",
    "scanned": "{}, scanned",
    "packed": "{}, packed sequences",
    "unfused_attention": "bf16, unfused attention",
    "te_fp8": "TE FP8",
    "te_bf16": "TE bf16",
}

# These come after the training steps. Each decodes one batch with each of `BEAM_COUNTS`.
PREDICTION_PEER = "predict_transformers"
PREDICTION_CASES = {"predict_bf16": "bf16", PREDICTION_PEER: PEER, "predict_fp8": "FP8"}
BEAM_COUNTS = (1, 4)

_DEFAULTS = ("fp8", "bf16")
# Its head is of a size that our attention kernel takes.
_TINY = Architecture(64, 32, 1, 64, 64, num_encoder_layers=1, num_decoder_layers=1)


@dataclasses.dataclass(frozen=True)
class Recipe:
    """Pre-training at one size, with `rows` on each of `gpus`."""

    size: str
    rows: int
    gpus: int = 1

    @classmethod
    def published(cls, size: str, device: str, rows: int | None = None, gpus: int = 1) -> "Recipe":
        """With the rows that were published for this GPU, or else for an H100, or else for any."""
        table = published_rows(size, gpu_family(device) or "h100") or published_rows(size)
        return cls(size, rows or max((row.batch_per_gpu for row in table), default=2), gpus)

    @property
    def architecture(self) -> Architecture:
        return dataclasses.replace(_TINY if self.size == "tiny" else T5_1_1[self.size], scale_attn_logits=True)

    @property
    def lengths(self) -> tuple[int, int]:
        return (32, 16) if self.size == "tiny" else (512, 128)

    @property
    def dropout_rate(self) -> float:
        return 0.1 if self.size in ("tiny", "small") else 0.0

    @property
    def matmuls(self) -> Matmuls:
        arch = self.architecture
        widths = arch.emb_dim, arch.joined_kv, arch.mlp_dim
        return Matmuls(self.rows, self.lengths, *widths, arch.mlp_activations, self.dropout_rate)


def uses_fp8(case: str, has_fp8: bool) -> bool:
    return "FP8" in title(case, has_fp8)


def title(case: str, has_fp8: bool) -> str:
    return CASES[case].format("FP8" if has_fp8 else "bf16")


def by_importance(sizes: Sequence[str], cases: Sequence[str]) -> list[tuple[str, str]]:
    """(size, case): what a user gets by default at every size, and then the comparisons, a size at a time."""
    pairs = [(size, case) for size in dict.fromkeys(sizes) for case in CASES if case in cases]
    return sorted(pairs, key=lambda pair: pair[1] not in _DEFAULTS)
