"""Counts and times of short programs, against sums worked out beside them and against published measurements."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from t5x_te.errors import UserError
from t5x_te.planning.estimate import estimate_step
from t5x_te.planning.rates import RATES

LIKELY = RATES["h100"].likely
N = 8192
MATRIX = f"bf16[{N},{N}]{{1,0}}"
BYTES = 2 * N * N
X = f"%x = {MATRIX} parameter(0)"


def estimated(*lines, gpu="h100", devices=16, **computations):
    def computation(name, body):
        return "\n".join([f"{name} () -> f32[] {{", *(f"  {line}" for line in body), "}"])

    callees = [computation(f"%{name}", body) for name, body in computations.items()]
    header = f"HloModule step, num_partitions={devices}"
    return estimate_step("\n".join([header, *callees, computation("ENTRY %main", lines)]), gpu)


def in_kernels(step):
    return sum(cost.seconds.likely for cost in step.kinds.values())


def gemm(name, beta=0):
    call = f'%{name} = ({MATRIX}, s8[4194304]{{0}}) custom-call(%x, %x), custom_call_target="__cublas$lt"'
    return f'{call}, backend_config={{"beta":{beta},"lhs_contracting_dimensions":["1"]}}'


def one_gemm(m, n, k, dtype="bf16", precision="DEFAULT", gpu="h100"):
    return estimated(
        f"%a = {dtype}[{m},{k}]{{1,0}} parameter(0)",
        f"%b = {dtype}[{n},{k}]{{1,0}} parameter(1)",
        f'%y = (bf16[{m},{n}]{{1,0}}, s8[4194304]{{0}}) custom-call(%a, %b), custom_call_target="__cublas$lt", '
        f'backend_config={{"lhs_contracting_dimensions":["1"],"operand_precision":["{precision}","{precision}"]}}',
        gpu=gpu,
    )


@pytest.mark.parametrize(
    ("dtype", "beta", "kind", "moved"),
    [
        ("bf16", 0, "GEMMs", 3 * BYTES),
        ("bf16", 1, "GEMMs", 4 * BYTES),
        ("f32", 0, "GEMMs", 5 * BYTES),
        ("f8e4m3fn", 0, "FP8 GEMMs", 2 * BYTES),
    ],
)
def test_a_gemm_moves_its_operands_and_its_result(dtype, beta, kind, moved):
    step = estimated(f"%x = {dtype}[{N},{N}]{{1,0}} parameter(0)", gemm("y", beta=beta))
    assert (list(step.kinds), step.kernel_launches, step.hbm_bytes) == ([kind], 1, moved)
    assert step.kinds[kind].flops == 2 * N**3


# Microseconds by M, N and K, from NVIDIA's aiconfigurator-core 0.12.0. The FP8 times are net of the input's cast.
SHAPES = [(16384, 1024, 1024), (16384, 3072, 1024), (16384, 1024, 3072), (4096, 3072, 1024), (1024, 3072, 16384)]


@pytest.mark.parametrize(
    ("gpu", "dtype", "published"),
    [
        ("h100", "f8e4m3fn", dict(zip(SHAPES, [43.6, 99.4, 79.2, 32.4, 72.2], strict=True))),
        ("h100", "bf16", dict(zip(SHAPES, [50.9, 146.4, 134.7, 40.4, 135.2], strict=True))),
        ("a100", "bf16", {(4096, 3072, 1024): 118.7, (1024, 3072, 16384): 391.1, (1024, 1024, 16384): 152.6}),
    ],
)
def test_gemms_at_the_high_rates_take_their_published_times(gpu, dtype, published):
    times = {}
    for shape in published:
        (cost,) = one_gemm(*shape, dtype, gpu=gpu).kinds.values()
        times[shape] = cost.seconds.high * 1e6
    assert times == pytest.approx(published, rel=0.2)
    assert sum(times.values()) == pytest.approx(sum(published.values()), rel=0.05)


def test_precise_accumulation_slows_only_an_fp8_gemm():
    def slowdown(dtype):
        return in_kernels(one_gemm(N, N, N, dtype, "HIGHEST")) / in_kernels(one_gemm(N, N, N, dtype))

    assert slowdown("f8e4m3fn") == pytest.approx(1.15, rel=0.01)
    assert slowdown("bf16") == 1


def test_float32_runs_at_half_of_bfloat16s_rate_in_tf32_and_otherwise_off_the_tensor_cores():
    assert in_kernels(one_gemm(N, N, N, "f32")) == pytest.approx(2 * in_kernels(one_gemm(N, N, N)), rel=0.01)
    assert 40e12 < 2 * N**3 / in_kernels(one_gemm(N, N, N, "f32", "HIGHEST")) < 66.9e12  # the published peak


@pytest.mark.parametrize("precise", ["true", "false"])
def test_tes_gemm_costs_what_xlas_does(precise):
    """The gradient of a fused projection's weights, as TE 2.21 calls it."""
    step = estimated(
        "%a = f8e4m3fn[1024,32,512]{2,1,0} parameter(0)",
        "%b = f8e5m2[3,1024,32,512]{3,2,1,0} parameter(1)",
        "%s = f32[1]{0} parameter(2)",
        "%y = (bf16[1024,3,1024]{2,1,0}, u8[33554688]{0}) custom-call(%a, %s, %b, %s), "
        f'custom_call_target="te_gemm_v2_ffi", backend_config={{config = {{use_split_accumulator = {precise}}}}}',
    )
    assert step == one_gemm(1024, 3072, 16384, "f8e4m3fn", {"true": "HIGHEST", "false": "DEFAULT"}[precise])


def test_a_kernel_takes_the_time_of_its_bytes_or_of_its_arithmetic():
    assert estimated(X, f"%y = {MATRIX} negate(%x)").seconds == pytest.approx(
        [rates.host + rates.launch + 2 * BYTES / rates.hbm for rates in RATES["h100"]]
    )
    small = estimated("%x = f32[1000000]{0} parameter(0)", "%y = f32[1000000]{0} negate(%x)")
    assert in_kernels(small) == pytest.approx(LIKELY.launch + 8e6 / LIKELY.cache)
    chain = [f"%t0 = {MATRIX} parameter(0)", *(f"%t{n + 1} = {MATRIX} tanh(%t{n})" for n in range(10))]
    heavy = estimated(X, f"%y = {MATRIX} fusion(%x), kind=kLoop, calls=%chain", chain=chain)
    assert heavy.hbm_bytes == 2 * BYTES
    assert in_kernels(heavy) == pytest.approx(LIKELY.launch + 10 * 8 * N * N / LIKELY.scalar)


def test_a_slice_reads_only_its_part_and_an_update_writes_only_its():
    inputs = ["%stack = f32[24,1000]{1,0} parameter(0)", "%i = s32[] constant(3)"]
    body = [
        *inputs,
        "%layer = f32[1,1000]{1,0} dynamic-slice(%stack, %i, %i), dynamic_slice_sizes={1,1000}",
        "%square = f32[1,1000]{1,0} multiply(%layer, %layer)",
        "ROOT %new = f32[24,1000]{1,0} dynamic-update-slice(%stack, %square, %i, %i)",
    ]
    step = estimated(inputs[0], "%y = f32[24,1000]{1,0} fusion(%stack), kind=kLoop, calls=%update", update=body)
    assert step.hbm_bytes == 2 * 4000


def test_a_loop_counts_once_for_each_trip_and_an_unknown_count_is_said():
    loop, body = f"%loop = {MATRIX} while(%x), condition=%test, body=%layer", [X, f"%y = {MATRIX} negate(%x)"]
    known = estimated(X, loop + ', backend_config={"known_trip_count":{"n":"24"}}', layer=body)
    assert (known.kernel_launches, known.hbm_bytes, known.caveats) == (24, 48 * BYTES, ())
    unknown = estimated(X, loop, layer=body)
    assert unknown.kernel_launches == 1
    assert unknown.caveats == ("The loop loop has no known trip count, and is counted once.",)


def test_a_conditional_counts_as_its_longest_branch_and_says_so():
    choice = f"%choice = {MATRIX} conditional(%x, %x, %x), branch_computations={{%idle, %busy}}"
    step = estimated(X, choice, idle=[X], busy=[X, f"%y = {MATRIX} negate(%x)"])
    assert step.kernel_launches == 1
    assert "only the longest branch" in step.caveats[0]


def test_attentions_backward_pass_and_its_scratch():
    head, bias, scores = "bf16[4,512,16,64]{3,2,1,0}", "bf16[1,16,512,512]{3,2,1,0}", 2 * 4 * 16 * 512 * 512
    step = estimated(
        f"%q = {head} parameter(0)",
        f"%b = {bias} parameter(1)",
        f"%y = ({head}, {head}, {head}, {bias}, u8[{scores}]{{0}}) custom-call(%q, %q, %q, %b), "
        'custom_call_target="__cudnn$fmhaScaleBiasSoftmaxBackward", backend_config={"mask_type":"NO_MASK"}',
    )
    assert step.kinds["attention"].flops == 5 * 2 * 4 * 16 * 512 * 512 * 64
    assert step.hbm_bytes == 6 * (2 * 4 * 512 * 16 * 64) + 2 * (2 * 16 * 512 * 512) + 3 * scores


@pytest.mark.parametrize("name", ["forward", "backward", "forward_causal", "backward_causal"])
def test_our_attention_fetches_its_operands_from_l2_at_every_step(name):
    """Against a walk over the tiles of 32 sequences of 512 tokens, with 16 heads of 64."""
    causal = name.endswith("causal")
    near = (-2, -1, 0) if causal else (-2, -1, 0, 1, 2)
    step = estimated(
        "%qkv = bf16[32,512,3072]{2,1,0} parameter(0)",
        f"%bias = f16[16,{len(near)},64,64]{{3,2,1,0}} parameter(1)",
        '%y = bf16[32,512,1024]{2,1,0} custom-call(%qkv, %bias), custom_call_target="mosaic_gpu_v2", '
        f'metadata={{op_name="jit(step)/t5_attention_{name}/mpmd_map"}}',
    )
    visited = [(query, key) for query in range(8) for key in range(8) if key <= query or not causal]
    sharing = 2 if name.startswith("forward") else 1  # blocks of queries
    keys_fetched = {(query // sharing, key) for query, key in visited}
    bias_fetched = {(query // sharing, key - query) for query, key in visited if key - query in near}
    walk = 2 * len(keys_fetched) + len(bias_fetched)
    # In blocks of 64 x 64. The owner of a walk reads its own blocks once, and the first read of each is from HBM.
    fetched, operands = (8 + walk, 3 * 8) if name.startswith("forward") else (2 * (2 * 8 + walk), 4 * 8)
    cost = step.kinds["attention"]
    assert cost.reread_bytes == (fetched - operands) * 32 * 16 * (2 * 64 * 64)
    limit = max((cost.bytes + cost.reread_bytes) / LIKELY.l2, cost.flops / LIKELY.attention)
    assert cost.seconds.likely == pytest.approx(LIKELY.launch + limit)


def test_a_mosaic_kernel_does_not_read_the_buffer_that_it_is_given_to_fill():
    step = estimated(
        X,
        f'%empty = f8e4m3fn[{N},{N}]{{1,0}} custom-call(), custom_call_target="AllocateBuffer"',
        f'%y = f8e4m3fn[{N},{N}]{{1,0}} custom-call(%x, %empty), custom_call_target="mosaic_gpu_v2", '
        'metadata={op_name="jit(step)/weights/cast/mpmd_map"}, backend_config={module = "%z = ("}',
    )
    assert (list(step.kinds), step.kernel_launches, step.caveats) == (["fused kernels"], 1, ())
    assert step.hbm_bytes == BYTES + BYTES // 2


def test_another_librarys_kernel_is_said_to_be_counted_in_part():
    step = estimated(X, f'%y = {MATRIX} custom-call(%x), custom_call_target="te_grouped_gemm_ffi"')
    assert "te_grouped_gemm_ffi" in step.caveats[0]


@pytest.mark.parametrize(
    ("dtype", "opcode", "origin", "kind"),
    [
        ("f32", "sqrt", "jit(_step)/optimizer/sqrt", "optimizer"),
        ("f32", "exponential", "jit(_step)/transpose(jvp(loss))/exp", "loss"),
        ("bf16", "transpose", "jit(_step)/jvp(weights)/transpose", "weights"),
        ("f8e5m2", "convert", "jit(_step)/jvp(T5)/encoder/layers_0/mlp/convert", "FP8 casts"),
        ("bf16", "transpose", "jit(_step)/jvp(T5)/encoder/layers_0/mlp/transpose", "copies"),
        ("bf16", "tanh", "jit(_step)/jvp(T5)/encoder/layers_0/mlp/tanh", "norms, activations"),
        ("f32", "sqrt", "jit(_step)/jit(loss_weights)/sqrt", "other"),
    ],
)
def test_kinds(dtype, opcode, origin, kind):
    step = estimated(X, f'%y = {dtype}[{N},{N}]{{1,0}} {opcode}(%x), metadata={{op_name="{origin}"}}')
    assert list(step.kinds) == [kind]


def all_reduce(groups="{}", sync="false"):
    start = f"%start = (({MATRIX}), {MATRIX}) all-reduce-start(%x), replica_groups={groups}, to_apply=%add"
    return f'{start}, backend_config={{"is_sync":{sync}}}', f"%done = {MATRIX} all-reduce-done(%start)"


def test_a_collective_costs_the_time_that_kernels_wait_for_it():
    start, done = all_reduce()

    def lost(*lines):
        return estimated(X, *lines).collective_seconds.likely

    alone = lost(start, done)
    brief = LIKELY.launch + 2 * BYTES / LIKELY.hbm
    long = in_kernels(estimated(X, gemm("y")))
    assert brief < alone < long < 2 * alone
    assert lost(start, done, gemm("y")) == pytest.approx(alone)
    assert lost(start, gemm("y"), done) == pytest.approx(LIKELY.contention * alone)
    assert lost(start, f"%y = {MATRIX} negate(%x)", done) == pytest.approx(alone - brief + LIKELY.contention * brief)
    assert lost(all_reduce(sync="true")[0], gemm("y"), done) == pytest.approx(alone)
    # Two collectives share one stream, so the GEMM hides only a part of the second.
    second = [line.replace("%start", "%start2").replace("%done", "%done2") for line in (start, done)]
    queued = 2 * alone - long + LIKELY.contention * long
    assert lost(start, second[0], gemm("y"), done, second[1]) == pytest.approx(queued)


def our_kernel(name, results, operands="%x"):
    call = f'%z = ({results}) custom-call({operands}), custom_call_target="mosaic_gpu_v2"'
    return f'{call}, metadata={{op_name="jit(step)/jit(kernel)/{name}/mpmd_map"}}'


def fp8_operand(rows, columns, slots=3168):
    return f"f8e4m3fn[{rows},{columns}]{{1,0}}, f8e4m3fn[{columns},{rows}]{{1,0}}, f32[{slots}]{{0}}"


# An H100 holds 792 blocks of a cast kernel, which take two tiles or more each, and 396 of the norm's.
@pytest.mark.parametrize(
    ("name", "results", "share"),
    [
        ("fp8_cast", fp8_operand(N, N, slots=792), LIKELY.lost_wave),
        ("fp8_cast", fp8_operand(N, N), LIKELY.contention),
        ("fp8_norm", fp8_operand(64 * 48, 64 * 66), LIKELY.lost_wave / 2),
        ("fp8_cast", fp8_operand(64, 64), LIKELY.lost_wave),
        ("norm_gradient", f"{MATRIX}, f32[792,{N}]{{1,0}}", LIKELY.lost_wave / 2),
    ],
)
def test_beside_a_collective_our_kernels_lose_one_of_the_waves_that_they_launch(name, results, share):
    start, done = all_reduce()
    kernel = our_kernel(name, results)
    before = estimated(X, kernel, start, gemm("y"), done).collective_seconds.likely
    beside = estimated(X, start, kernel, gemm("y"), done).collective_seconds.likely
    assert beside - before == pytest.approx((share - LIKELY.contention) * in_kernels(estimated(X, kernel)), abs=1e-12)


@pytest.mark.parametrize(("name", "tile_columns"), [("mlp_gemm_relu", 256), ("mlp_gemm_relu_gradient", 128)])
def test_our_gemm_counts_its_flops_and_each_tiles_fetches(name, tile_columns):
    m, n, k = 4096, 2048, 1024
    operands = f"%a = f8e4m3fn[{m},{k}]{{1,0}} parameter(0)", f"%b = f8e4m3fn[{n},{k}]{{1,0}} parameter(1)"
    cost = estimated(*operands, our_kernel(name, fp8_operand(m, n), "%a, %b")).kinds["fused FP8 GEMMs"]
    # A tile fetches its own 128 rows, and half of the columns that it shares with the tile below.
    fetched = (m // 128) * (n // tile_columns) * (128 + tile_columns // 2) * k
    written = 2 * m * n + 4 * 3168
    assert (cost.flops, cost.bytes) == (2 * m * n * k, (m + n) * k + written)
    assert cost.bytes + cost.reread_bytes == fetched + written
    library = one_gemm(m, n, k, "f8e4m3fn", "HIGHEST" if name.endswith("gradient") else "DEFAULT")
    in_l2 = LIKELY.fp8.startup + (fetched + written) / LIKELY.l2
    assert cost.seconds.likely == pytest.approx(max(in_kernels(library), in_l2))


def test_collectives_in_a_loop_are_paid_for_on_each_trip():
    loop = f'%loop = {MATRIX} while(%x), body=%layer, backend_config={{"known_trip_count":{{"n":"24"}}}}'
    once = estimated(X, *all_reduce()).collective_seconds.likely
    assert estimated(X, loop, layer=[X, *all_reduce()]).collective_seconds.likely == pytest.approx(24 * once)


def one_collective(kind, elements, devices, gpu="h100"):
    """The estimated seconds, where the whole array has `elements` bfloat16 numbers."""
    whole, part = (f"bf16[{size}]{{0}}" for size in (elements, elements // devices))
    operand, result = {"all-gather": (part, whole), "reduce-scatter": (whole, part)}.get(kind, (whole, whole))
    lines = f"%x = {operand} parameter(0)", f"%y = {result} {kind}(%x), replica_groups={{}}"
    return estimated(*lines, devices=devices, gpu=gpu).collective_seconds


# Microseconds for 32 MiB and 512 MiB on the eight GPUs of a host, from the same package. No rate was fitted to them.
@pytest.mark.parametrize(
    ("gpu", "kind", "published"),
    [
        ("h100", "all-gather", [125, 1402]),
        ("h100", "reduce-scatter", [111, 1399]),
        ("h100", "all-reduce", [200, 2111]),
        ("a100", "all-gather", [218, 2288]),
        ("a100", "reduce-scatter", [210, 2207]),
        ("a100", "all-reduce", [367, 4226]),
    ],
)
def test_collectives_in_a_host_take_about_their_published_times(gpu, kind, published):
    times = [one_collective(kind, elements, 8, gpu).likely * 1e6 for elements in (2**24, 2**28)]
    switch_can_add = (gpu, kind) == ("h100", "all-reduce")  # NVLink SHARP, which the estimate leaves out
    assert times == pytest.approx(published, rel=0.4 if switch_can_add else 0.25)


@pytest.mark.parametrize("hosts", [8, 32])
def test_a_ring_pays_for_each_hop(hosts):
    """A layer's weights, which NCCL sends in its LL128 protocol."""
    ranks = 8 * hosts
    latency = (14 + 1.9 * (ranks - hosts) + 4 * (hosts - 1)) * 1e-6
    sending = 2**25 * (1 - 1 / ranks) / (0.92 * LIKELY.network)
    assert one_collective("all-gather", 2**24, ranks).likely == pytest.approx(latency + sending)


def test_a_small_all_reduce_across_hosts_takes_a_tree():
    assert one_collective("all-reduce", 1, 512).likely == pytest.approx((6.8 + 2 * (7 * 0.6 + 6 * 5)) * 1e-6, rel=1e-3)


@given(st.sampled_from(["h100", "a100"]), st.integers(10, 30), st.integers(1, 9), *[st.integers(1, 2**15)] * 3)
def test_the_range_is_in_order(gpu, log_elements, log_devices, m, n, k):
    collective = one_collective("all-reduce", 2**log_elements, 2**log_devices, gpu)
    for seconds in (collective, one_gemm(m, n, k, gpu=gpu).kinds["GEMMs"].seconds):
        assert seconds.low >= seconds.likely >= seconds.high >= seconds.best > 0


@pytest.mark.parametrize(
    ("groups", "microseconds", "sending"),
    [
        ("[8,2]<=[16]", 8.4 + 2 * 3.4, BYTES / LIKELY.nvlink),
        ("[8,2]<=[2,8]T(1,0)", 8.4 + 2 * 14, BYTES / (LIKELY.network / 8)),
        ("mesh['data'=16] {'data':(1)2}", 8.4 + 2 * 14, BYTES / (LIKELY.network / 8)),
        ("mesh['data'=8,'model'=2] {'data'}", 8.4 + 12 * 3.4 + 2 * 14, 2 * 7 / 8 * BYTES / (LIKELY.network / 2)),
    ],
)
def test_a_group_across_hosts_has_a_network_card_for_each_of_its_gpus(groups, microseconds, sending):
    assert estimated(X, *all_reduce(groups)).collective_seconds.likely == pytest.approx(microseconds * 1e-6 + sending)


@pytest.mark.parametrize("wrapper", ["async-start", "fusion-start", "reduce-scatter-start"])
def test_a_reduce_scatter_is_found_in_each_of_its_wrappers(wrapper):
    part, groups = f"bf16[{N // 8},{N}]{{1,0}}", "replica_groups=[2,8]<=[16], to_apply=%add"
    attributes = groups if wrapper == "reduce-scatter-start" else "calls=%wrapped"
    step = estimated(
        X,
        f"%start = (({MATRIX}), {part}) {wrapper}(%x), {attributes}",
        f"%done = {part} {wrapper.replace('start', 'done')}(%start)",
        wrapped=[X, f"ROOT %y = {part} reduce-scatter(%x), {groups}"],
    )
    assert step.kernel_launches == 0
    assert step.collective_seconds == one_collective("reduce-scatter", N * N, 8)


def test_an_asynchronous_copy_writes_its_result_and_not_its_whole_tuple():
    step = estimated(
        X,
        f"%start = (({MATRIX}), {MATRIX}, u32[]) async-start(%x), calls=%wrapped",
        f"%done = {MATRIX} async-done(%start)",
        wrapped=[X, f"ROOT %y = {MATRIX} copy(%x)"],
    )
    assert (list(step.kinds), step.hbm_bytes) == (["copies"], 2 * BYTES)
    assert in_kernels(step) == pytest.approx((LIKELY.launch + 2 * BYTES / LIKELY.hbm) / 2)


def test_an_a100_is_known_by_its_device_kind_and_has_no_fp8():
    assert estimated(X, gemm("y"), gpu="NVIDIA A100-SXM4-80GB") == estimated(X, gemm("y"), gpu="a100")
    with pytest.raises(UserError, match="FP8 GEMMs"):
        estimated(f"%x = f8e4m3fn[{N},{N}]{{1,0}} parameter(0)", gemm("y"), gpu="a100")


def test_a_gpu_without_rates_gets_no_estimate():
    with pytest.raises(UserError, match="no rates"):
        estimated(X, gpu="NVIDIA H100 PCIe")
