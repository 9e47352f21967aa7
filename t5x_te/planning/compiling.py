"""Compiles a training step for absent GPUs and reads off what it will need."""

import collections
import dataclasses
from collections.abc import Iterable
from typing import Any

import jax

from t5x_te.backends.devices import compute_capability
from t5x_te.data.fields import Fields
from t5x_te.errors import UserError, first_line
from t5x_te.model.flops import arranged_dense_flops
from t5x_te.model.parameters import count_parameters
from t5x_te.parallel.mesh import axis_sizes, batch_shards
from t5x_te.parallel.xla_flags import Flags, compiler_options
from t5x_te.planning import census, hlo
from t5x_te.planning.estimate import Estimate, estimate_program
from t5x_te.planning.gpus import INSTALL, builds_cudnn_plans, toolchain, tracing_for, usable_memory
from t5x_te.planning.traffic import minimum_bytes
from t5x_te.training.step import Trainer

# Nothing will run, so machine code need not be good. These act after memory and schedule are settled.
_QUICK_KERNELS: Flags = {"xla_gpu_disable_gpuasm_optimizations": True, "xla_backend_optimization_level": 0}
_SINCE_JAX_0_12: Flags = {
    "xla_gpu_cudnn_deviceless_compilation_mode": "CUDNN_DEVICELESS_COMPILATION_AUTO",
    "xla_gpu_experimental_enable_fusion_autotuner": False,  # it would build each kernel twice and could time neither
}
_NEGLIGIBLE = 0.01  # of the model's FLOPs


@dataclasses.dataclass(frozen=True)
class Plan:
    """What XLA compiled. Bytes and FLOPs are for one GPU and one step.

    Attributes:
      reference_parameters: Those that a teacher or reference holds beside the model's.
      state_bytes: Weights, optimizer state and the batch; `temporary_bytes` is everything else.
      usable_bytes: The share of the GPU that JAX's allocator is given.
      model_flops: What the step needs, by `model.flops`; `flops` is what it does, by kind of matmul.
      fp8_share: Of `flops`; `dense_fp8_share` is of the layers' projections and MLPs alone.
      recomputed_share: FLOPs done a second time, as a share of `model_flops`.
      forced_share: The part of that which XLA adds to the remat policy's, because memory is short.
      score_tensors: Arrays in memory of shape [rows, heads, length, length].
      collective_bytes: Sent, by kind of collective.
      estimate: The kernels' counts, and the time that they suggest.
      hlo_text: The optimised program in which all this was counted.
    """

    gpu: str
    num_gpus: int
    parameters: int
    reference_parameters: int
    mesh: dict[str, int]
    optimizer_shards: int
    batch_size: int
    lengths: tuple[int, int]
    packed: bool
    microbatches: int
    remat_policy: str
    scan_layers: bool
    dtype: str
    backend: str
    fused_kernels: tuple[str, ...]
    state_bytes: int
    temporary_bytes: int
    usable_bytes: int
    model_flops: int
    flops: dict[str, int]
    fp8_share: float
    dense_fp8_share: float
    recomputed_share: float
    forced_share: float
    attention: str
    attention_calls: dict[str, int]
    cudnn_plans_built: bool
    score_tensors: int
    collective_bytes: dict[str, int]
    collective_calls: int
    minimum_collective_bytes: int
    estimate: Estimate
    hlo_text: str = dataclasses.field(repr=False)

    @property
    def memory_bytes(self) -> int:
        return self.state_bytes + self.temporary_bytes

    @property
    def fits(self) -> bool:
        return self.memory_bytes <= self.usable_bytes

    @property
    def fits_easily(self) -> bool:
        return self.fits and self.forced_share < _NEGLIGIBLE

    @property
    def collective_ratio(self) -> float:
        """Bytes sent over the least that this layout could send."""
        least = self.minimum_collective_bytes
        return sum(self.collective_bytes.values()) / least if least else 1.0

    @property
    def estimated_seqs_per_second_per_gpu(self) -> float:
        return self.batch_size / self.num_gpus / self.estimate.seconds.likely

    @property
    def estimated_range(self) -> dict[str, float]:
        """Sequences a second per GPU, at the low, likely and high rates."""
        seconds = self.estimate.seconds
        return {case: self.batch_size / self.num_gpus / getattr(seconds, case) for case in ("low", "likely", "high")}

    @property
    def uses_te(self) -> bool:
        return self.backend in ("te", "te_fp8")

    @property
    def best_case_seqs_per_second_per_gpu(self) -> float:
        return self.batch_size / self.num_gpus / self.estimate.seconds.best

    def to_json(self) -> dict[str, Any]:
        names = [field.name for field in dataclasses.fields(self) if field.name not in ("estimate", "hlo_text")]
        names += ["memory_bytes", "fits", "collective_ratio"]
        names += [f"{case}_seqs_per_second_per_gpu" for case in ("estimated", "best_case")]
        metadata = {name: getattr(self, name) for name in names}
        metadata["estimated_seqs_per_second_per_gpu_range"] = self.estimated_range
        return {
            "kind": "compiled, not run",
            **metadata,
            **self.estimate.to_json(),
            "toolchain": toolchain(self.uses_te),
        }


def plan_options() -> Flags:
    """The flags that a real run gets, and those that let XLA compile quickly without its GPU."""
    return compiler_options() | _QUICK_KERNELS | (_SINCE_JAX_0_12 if builds_cudnn_plans() else {})


def compile_step(
    trainer: Trainer, batch_size: int, lengths: tuple[int, int], packed: bool, fields: Fields | None = None
) -> jax.stages.Compiled:
    try:
        with tracing_for(compute_capability(trainer.mesh)):
            return trainer.compile(trainer.abstract_batch(batch_size, *lengths, packed, fields), plan_options())
    except jax.errors.JaxRuntimeError as error:
        if "cudnn" not in str(error).lower():
            raise
        raise UserError(
            f"cuDNN could not build the fused attention without its GPU ({first_line(error)[:200]}). "
            f"{INSTALL}; or plan with --gin.TransformerEngineConfig.attention=unfused, which needs more memory."
        ) from error


def make_plan(
    trainer: Trainer, gpu: str, batch_size: int, lengths: tuple[int, int], packed: bool, fields: Fields | None = None
) -> Plan:
    """The trainer's mesh is of `gpus.compile_only_devices(gpu, ...)`. `fields` are the data's, with any weight."""
    compiled = compile_step(trainer, batch_size, lengths, packed, fields)
    text = compiled.as_text() or ""
    program = hlo.instructions(text)
    memory: Any = compiled.memory_analysis()
    model, mesh, microbatches = trainer.objective.model, trainer.mesh, trainer.objective.microbatches
    rows = batch_size // batch_shards(mesh) // microbatches
    needed = trainer.objective.flops(*lengths)
    in_gemms = arranged_dense_flops(model, *lengths) + trainer.objective.reference_flops(*lengths).dense + needed.logits
    model_flops, gemm_flops = (n * batch_size // mesh.size for n in (needed.total, in_gemms))
    calls, sent = census.attention_calls(program), census.collectives(program)
    return Plan(
        gpu=gpu,
        num_gpus=mesh.size,
        parameters=count_parameters(model.architecture),
        reference_parameters=sum(x.size for x in jax.tree.leaves(trainer.abstract_state.reference)),
        mesh=axis_sizes(mesh),
        optimizer_shards=mesh.shape["optimizer"],
        batch_size=batch_size,
        lengths=lengths,
        packed=packed,
        microbatches=microbatches,
        remat_policy=model.options.remat_policy,
        scan_layers=bool(model.options.scan_layers),
        dtype=model.options.dtype,
        backend=model.backend.name,
        fused_kernels=model.backend.fused,
        state_bytes=memory.argument_size_in_bytes,
        temporary_bytes=memory.temp_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes,
        usable_bytes=usable_memory(gpu),
        model_flops=model_flops,
        **_arithmetic(census.matmuls(program), model_flops, gemm_flops),
        attention=model.backend.attention.name,
        attention_calls=calls,
        cudnn_plans_built=model.backend.attention.name == "cudnn" and bool(calls) and builds_cudnn_plans(),
        score_tensors=census.score_tensors(program, rows, model.architecture.num_heads // mesh.shape["model"], lengths),
        collective_bytes=_totals((collective.kind, round(collective.bytes) * collective.runs) for collective in sent),
        collective_calls=sum(collective.runs for collective in sent),
        minimum_collective_bytes=minimum_bytes(trainer, batch_size, lengths),
        estimate=estimate_program(program, gpu),
        hlo_text=text,
    )


def _arithmetic(matmuls: list[census.Matmul], model_flops: int, gemm_flops: int) -> dict[str, Any]:
    """`gemm_flops` is what the step does outside attention if nothing is recomputed."""
    flops = _totals((matmul.kind, matmul.flops) for matmul in matmuls)
    fp8 = sum(matmul.flops for matmul in matmuls if matmul.fp8)
    by_policy = sum(matmul.flops for matmul in matmuls if matmul.recomputed)
    # XLA's own copies of a matmul carry no mark, and show only as more FLOPs than the model has.
    forced = max(sum(p.flops for p in matmuls if p.kind in ("dense", "logits") and not p.recomputed) - gemm_flops, 0)
    return {
        "flops": flops,
        "fp8_share": fp8 / sum(flops.values()),
        "dense_fp8_share": fp8 / flops["dense"],
        "recomputed_share": (by_policy + forced) / model_flops,
        "forced_share": forced / model_flops,
    }


def _totals(amounts: Iterable[tuple[str, int]]) -> dict[str, int]:
    totals: collections.Counter[str] = collections.Counter()
    for name, amount in amounts:
        totals[name] += amount
    return dict(sorted(totals.items()))
