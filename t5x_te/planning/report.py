"""A plan in words."""

from t5x_te.gpus import CARDS
from t5x_te.planning.compiling import Plan
from t5x_te.planning.estimate import Estimate, Seconds
from t5x_te.planning.planner import Layout
from t5x_te.planning.rates import RATES

_GEMMS = {"xla_fp8": "XLA's FP8 GEMMs", "te_fp8": "Transformer Engine's FP8 GEMMs", "te": "Transformer Engine"}


def describe(plan: Plan) -> str:
    heading = [f"Compiled for {plan.num_gpus} x {CARDS[plan.gpu].name}. Nothing was run."]
    if plan.fused_kernels or plan.attention == "t5":
        heading += ["This assumes that our kernels pass their kernel check on the GPU."]
    estimate = plan.estimate
    compiled = {
        "Model": _model(plan),
        "Batch": _batch(plan),
        "Memory": f"{_size(plan.memory_bytes)} a GPU ({_size(plan.state_bytes)} of state), which "
        f"{'fits' if plan.fits else 'DOES NOT FIT'} in the {_size(plan.usable_bytes)} that JAX may use",
        "FP8": f"{plan.fp8_share:.1%} of all GEMM FLOPs, and {plan.dense_fp8_share:.1%} of the layers' dense ones",
        "Recomputed": _recomputed(plan),
        "Attention": _attention(plan),
        "Collectives": _collectives(plan),
        "Kernels": f"{estimate.kernel_launches:,} launches a step, which move {_size(estimate.hbm_bytes)}",
    }
    speed = plan.estimated_range
    estimated = {
        "Speed": f"{speed['low']:,.1f} to {speed['high']:,.1f} sequences a second per GPU, "
        f"and likely {speed['likely']:,.1f}",
        "Likely rates": _likely_rates(plan.gpu),
    }
    lines = [*heading, *_labelled(compiled), "Estimated from those counts, not measured.", *_labelled(estimated)]
    return "\n".join([*lines, "", *_table(estimate), *(f"  {caveat}" for caveat in estimate.caveats)])


def describe_tries(tried: dict[Layout, Plan]) -> str:
    lines = ["Layouts tried, with compiled memory and estimated sequences a second per GPU:"]
    lines += [f"  {'FSDP_SIZE':>9}{'NUM_MICROBATCHES':>18}{'REMAT_POLICY':>14}{'SCAN_LAYERS':>13}{'memory':>12}  speed"]
    for layout, plan in tried.items():
        speed = f"{plan.estimated_seqs_per_second_per_gpu:,.1f}"
        outcome = speed if plan.fits_easily else f"{speed}, with XLA recomputing" if plan.fits else "does not fit"
        settings = f"{layout.fsdp_size:>9}{layout.microbatches:>18}{layout.remat_policy:>14}{layout.scan_layers!s:>13}"
        lines.append(f"  {settings}{_size(plan.memory_bytes):>12}  {outcome}")
    return "\n".join(lines)


def _labelled(lines: dict[str, str]) -> list[str]:
    return [f"  {name:<15}{text}" for name, text in lines.items()]


def _model(plan: Plan) -> str:
    precision = plan.dtype
    if plan.backend in _GEMMS:
        precision += f" with {_GEMMS[plan.backend]}"
    layers = "scanned" if plan.scan_layers else "unrolled"
    text = f"{plan.parameters / 1e6:,.1f}M parameters, {precision}, {layers}, remat {plan.remat_policy!r}"
    if plan.reference_parameters:
        text += f"; a frozen teacher or reference of {plan.reference_parameters / 1e6:,.1f}M"
    return text


def _batch(plan: Plan) -> str:
    mesh = " x ".join(f"{axis} {size}" for axis, size in plan.mesh.items())
    if plan.optimizer_shards > 1:
        mesh += f", optimizer sharded {plan.optimizer_shards} ways"
    rows = (
        f"{plan.batch_size:,} {'packed' if plan.packed else 'padded'} sequences of {plan.lengths[0]}/{plan.lengths[1]}"
    )
    return f"{rows} in {plan.microbatches} microbatch(es), on {mesh}"


def _recomputed(plan: Plan) -> str:
    text = f"{plan.recomputed_share:.1%} of the model's FLOPs"
    if plan.forced_share >= 0.001:
        text += f", {plan.forced_share:.1%} because XLA is short of memory"
    return text


def _likely_rates(gpu: str) -> str:
    rates = RATES[gpu].likely
    gemms = f"bf16 {rates.bf16.flops / rates.gemm_slowdown / 1e12:,.0f}"
    if rates.fp8:
        gemms += f", FP8 {rates.fp8.flops / rates.gemm_slowdown / 1e12:,.0f}"
    return (
        f"HBM {rates.hbm / 1e12:.1f} TB/s; largest GEMMs {gemms}, attention {rates.attention / 1e12:.0f} TFLOP/s; "
        f"NVLink {rates.nvlink / 1e9:.0f}, network {rates.network / 1e9:.0f} GB/s"
    )


def _table(estimate: Estimate) -> list[str]:
    def row(name: str, seconds: Seconds, launches: int = 0, moved: int = 0, flops: int = 0) -> str:
        counts = f"{launches:>10,}{moved / 1e9:>10,.2f}{flops / 1e12:>11,.2f}" if launches else ""
        times = "".join(f"{time * 1e3:>11,.2f}" for time in (seconds.low, seconds.likely, seconds.high))
        return f"  {name:<24}{counts:31}{times}"

    kinds = estimate.kinds
    lines = [f"  {'':24}{'compiled':>31}{'estimated ms, at the rates':>33}"]
    counted = f"{'launches':>10}{'GB moved':>10}{'TFLOP':>11}"
    lines += [f"  {'One GPU, one step':<24}{counted}{'low':>11}{'likely':>11}{'high':>11}"]
    lines += [row(kind, cost.seconds, cost.launches, cost.bytes, cost.flops) for kind, cost in kinds.items()]
    if estimate.collective_seconds.likely:
        lines += [row("lost to collectives", estimate.collective_seconds)]
    lines += [row("waiting for the host", estimate.host_seconds)]
    flops = sum(cost.flops for cost in kinds.values())
    return [*lines, row("total", estimate.seconds, estimate.kernel_launches, estimate.hbm_bytes, flops)]


def _attention(plan: Plan) -> str:
    if not plan.attention_calls:
        return "unfused"
    fused = sorted({name.rpartition(" ")[0] for name in plan.attention_calls})
    which = "all three attentions" if len(fused) == 3 else f"{' and '.join(fused)} only"
    if plan.attention == "t5":
        return f"our fused kernels for {which}"
    if plan.uses_te:
        return f"cuDNN's fused kernels for {which}, if Transformer Engine accepts them on the GPU"
    built = "cuDNN built its plans" if plan.cudnn_plans_built else "this JAX does not ask cuDNN whether it has them"
    return f"cuDNN's fused kernels for {which}; {built}"


def _collectives(plan: Plan) -> str:
    if not plan.collective_bytes:
        return "none"
    kinds = ", ".join(f"{kind} {_size(size)}" for kind, size in plan.collective_bytes.items())
    total = _size(sum(plan.collective_bytes.values()))
    return f"each GPU sends {total} a step ({kinds}), {plan.collective_ratio:.2f}x this layout's minimum"


def _size(count: int) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:,.1f} MB"
