"""Checks our attention and FP8 kernels on the GPU at hand, and times them against cuDNN and XLA's path."""

import argparse
import concurrent.futures
import dataclasses
import logging
import math
from typing import Any

from t5x_te.backends.base import ATTENTION_BLOCK, MLP_GEMM, MODULES
from t5x_te.backends.checks import runner
from t5x_te.backends.checks.verdicts import AttentionBlockCheck, AttentionCheck, Fp8Check, KernelCheck, Verdict
from t5x_te.backends.workload import Workload
from t5x_te.benchmarks import output
from t5x_te.benchmarks.gpu_cases import SIZES, Recipe
from t5x_te.benchmarks.harness import Figure, Report
from t5x_te.benchmarks.workers import look_at_machine
from t5x_te.errors import UserError, require_number
from t5x_te.parallel.cuda import only_this_gpu
from t5x_te.parallel.workers import Workers, workers_that_fit
from t5x_te.parallel.xla_flags import unsupported_jax_reason

logger = logging.getLogger(__name__)

_ACTIVATIONS = {"gated": ("gelu", "linear"), "relu": ("relu",)}
_MLP_CHECKS = {"": "norm_mlp", "_gemm": MLP_GEMM}  # by the ending of a part's name
_MLPS = {kind + ending: (kind, name) for ending, name in _MLP_CHECKS.items() for kind in _ACTIVATIONS}
# Input and target lengths, and examples a sequence: as many as those tasks' real examples give.
_BATCHES = {"full": ((512, 128), 1), "mnli": ((512, 64), 10), "squad": ((956, 256), 5)}
# The MLPs have the most to compile, so they start first.
_PARTS = (
    *_MLPS,
    ATTENTION_BLOCK,
    *(f"attention_{batch}" for batch in _BATCHES),
    *(module for module in MODULES if module not in _MLP_CHECKS.values()),
)
_GPU_MINUTES = 6
_CPU_MINUTES = 15
_GPU_BYTES_PER_CHECK = 8e9


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=["large", "xl"], help="tiny needs no GPU")
    parser.add_argument("--modules", nargs="+", choices=_PARTS, default=_PARTS, help="gated and relu are the MLPs")
    parser.add_argument(
        "--minutes", type=float, help=f"the time limit; by default {_GPU_MINUTES} on a GPU and {_CPU_MINUTES} on a CPU"
    )


def run(args: argparse.Namespace) -> Report:
    require_number("--minutes", args.minutes or 0)
    workers = Workers(_GPU_MINUTES if args.minutes is None else args.minutes)
    machine = look_at_machine(workers)
    _require_suitable(machine, args.sizes)
    if args.minutes is None and not machine["on_gpu"]:
        workers = Workers(_CPU_MINUTES)

    checks = dict(_named_check(size, part, machine["device"]) for part in args.modules for size in args.sizes)
    verdicts: dict[str, Verdict] = {}
    slots = workers_that_fit(runner.HOST_BYTES_PER_CHECK)
    if machine["on_gpu"]:
        slots = min(slots, max(int(machine["usable_bytes"] / _GPU_BYTES_PER_CHECK), 1))
    logger.info("Checking %d module(s), %d at a time.", len(checks), slots)
    environment = only_this_gpu(0) if machine["on_gpu"] else {}

    def run_check(name: str) -> Verdict:
        log = runner.temporary_folder() / f"{name.replace(', ', '-').replace(' ', '_')}.log"
        return runner.run_in_worker(workers, checks[name], environment, limit=math.inf, log=log)

    with concurrent.futures.ThreadPoolExecutor(slots) as pool, workers:
        running = {pool.submit(run_check, name): name for name in checks}
        for future in concurrent.futures.as_completed(running):
            name = running[future]
            verdicts[name] = future.result()
            output.save_so_far(args, report(checks, verdicts, machine))
            logger.info("%s: %s.", name, verdicts[name].error or "right")
    return report(checks, verdicts, machine)


def _require_suitable(machine: dict[str, Any], sizes: list[str]) -> None:
    if not machine["on_gpu"] and set(sizes) != {"tiny"}:
        raise UserError("JAX sees no GPU. Run pip install '.[cuda]' in a clone, or try --sizes tiny on this CPU.")
    if machine["on_gpu"] and not machine["runs_our_kernels"]:
        raise UserError(f"The kernels are for Hopper (H100, H200). On this {machine['device']}, runs take XLA's path.")
    if reason := unsupported_jax_reason():
        raise UserError(f"Nothing can be checked, as {reason}.")


def _named_check(size: str, part: str, device: str) -> tuple[str, KernelCheck]:
    """With dropout, as in fine-tuning. A ReLU MLP is four times the model's width, as in T5 1.0."""
    recipe = Recipe.published(size, device)
    matmuls = dataclasses.replace(recipe.matmuls, dropout_rate=0.1)
    if part in _MLPS:
        kind, name = _MLPS[part]
        hidden = 4 * matmuls.width if kind == "relu" else matmuls.hidden
        matmuls = dataclasses.replace(matmuls, activations=_ACTIVATIONS[kind], hidden=hidden)
        return f"{size}, {kind} {name}", Fp8Check(name, matmuls, time_kernels=True)
    if part in MODULES:
        return f"{size}, {part}", Fp8Check(part, matmuls, time_kernels=True)
    batch = "full" if part == ATTENTION_BLOCK else part.removeprefix("attention_")
    lengths, examples = _BATCHES[batch]
    workload = Workload(
        num_heads=1 if size == "tiny" else recipe.architecture.num_heads,
        head_dim=64,
        dtype="bfloat16",
        lengths=recipe.lengths if size == "tiny" else lengths,
        packed=examples > 1,
        training=True,
        matmuls=matmuls,
        examples_per_sequence=examples,
    )
    if part == ATTENTION_BLOCK:
        return f"{size}, {part}", AttentionBlockCheck(workload)
    return f"{size}, attention on {batch} sequences", AttentionCheck(workload)


def report(checks: dict[str, KernelCheck], verdicts: dict[str, Verdict], machine: dict[str, Any]) -> Report:
    """Both are by name. A check that is still running has no verdict."""
    figures: list[Figure] = []
    failures = []
    details: dict[str, Any] = {"emulated": not machine["on_gpu"]}
    for name, check in sorted(checks.items()):
        verdict = verdicts.get(name, Verdict("it has not ended"))
        if verdict.error:
            failures.append(f"{name}: {verdict.error}.")
            continue
        if math.isinf(verdict.fallback_seconds):
            failures.append(f"{name}: it is right, but its fallback did not run.")
            continue
        details[name] = dataclasses.asdict(verdict) | {"check": dataclasses.asdict(check)}
        if isinstance(check, AttentionCheck):
            fallback = "cuDNN's" if machine["on_gpu"] else "unfused attention's"
            figures.append(_speed_up(f"{name}: right; both passes of all three", verdict, fallback))
        elif isinstance(check, AttentionBlockCheck):
            figures.append(_speed_up(f"{name}: right; both passes of all three", verdict, "separate casts'"))
        else:
            figures += _fp8_figures(name, check, verdict, details[name])
    notes = [
        "Each ratio is the fallback's time over ours. For both, GB/s counts each source and each result once.",
        "A tensor that fits in the GPU's cache can pass the memory's rate, and a small one is bound by its launch.",
    ]
    work = "Our kernels against cuDNN and XLA's path, with dropout 0.1"
    if not machine["on_gpu"]:
        work += " (emulated)"
        notes.append("Emulated: a CPU interpreted the kernels. It says nothing of any GPU's speed.")
    return Report(work, [], figures, notes, details, failures, machine["environment"])


def _fp8_figures(name: str, check: Fp8Check, verdict: Verdict, details: dict[str, Any]) -> list[Figure]:
    """The module's, and then each kernel's, which are also added to `details`."""
    from t5x_te.backends.checks import fp8  # Mosaic's names differ in other versions of JAX.

    details["sequences"] = fp8.within_memory(check.matmuls).sequences
    fallback = "XLA's GEMM and our cast's" if check.name == MLP_GEMM else "XLA's"
    figures = [_speed_up(f"{name}, {details['sequences']} sequences: right; both passes", verdict, fallback)]
    moved = {case.name: case.least_bytes for case in fp8.kernel_cases(check)}
    details["kernels"] = {}
    for kernel, (ours, xla) in verdict.kernel_seconds.items():
        gigabytes = moved[kernel] / 1e9
        rates = f"{_rate(gigabytes / ours)} GB/s against XLA's {_rate(gigabytes / xla)}"
        figures.append(Figure(f"  {kernel}: {rates}", xla / ours))
        details["kernels"][kernel] = {
            "bytes": moved[kernel],
            "seconds": ours,
            "xla_seconds": xla,
            "gb_per_second": gigabytes / ours,
        }
    return figures


def _speed_up(what: str, verdict: Verdict, fallback: str) -> Figure:
    times = f"{1e3 * verdict.seconds:.3g} ms against {fallback} {1e3 * verdict.fallback_seconds:.3g}"
    return Figure(f"{what} in {times}", verdict.fallback_seconds / verdict.seconds)


def _rate(gb_per_second: float) -> str:
    return f"{gb_per_second:,.0f}" if gb_per_second >= 100 else f"{gb_per_second:.2g}"
