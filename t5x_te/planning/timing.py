"""The estimated time of one kernel or one collective, at given rates."""

import collections
import dataclasses
import functools
import math
from typing import NamedTuple

from t5x_te.errors import UserError
from t5x_te.gpus import GemmRate
from t5x_te.planning.census import Collective, Gemm
from t5x_te.planning.gpus import GPUS_PER_HOST
from t5x_te.planning.hlo import Groups
from t5x_te.planning.kernels import Kernel
from t5x_te.planning.rates import Rates


def kernel_seconds(kernel: Kernel, rates: Rates) -> float:
    """Its launches, and then whichever of HBM, L2, the tensor cores and scalar arithmetic takes longest."""
    bandwidth = rates.cache if kernel.bytes < rates.cache_bytes else rates.hbm
    in_memory = kernel.bytes / bandwidth
    in_l2 = (kernel.bytes + kernel.reread_bytes) / rates.l2
    if kernel.gemm:
        return _gemm_seconds(kernel.gemm, max(in_memory, in_l2), rates)
    work = max(in_memory, in_l2, kernel.flops / rates.attention, kernel.operations / rates.scalar)
    return kernel.launches * rates.launch + work


def _gemm_seconds(gemm: Gemm, in_memory: float, rates: Rates) -> float:
    rate = _gemm_rate(gemm, rates)
    arithmetic = 2 * gemm.result.size * (gemm.k + rate.extra_k) / rate.flops * rates.gemm_slowdown
    if gemm.fp8 and gemm.precise:
        arithmetic *= rates.precise_accumulation
    return max(rate.startup, rates.launch) + max(in_memory, arithmetic)


def _gemm_rate(gemm: Gemm, rates: Rates) -> GemmRate:
    if gemm.fp8:
        if rates.fp8 is None:
            raise UserError("The step has FP8 GEMMs, which this GPU does not. Name the GPU that it was compiled for.")
        return rates.fp8
    if gemm.lhs.dtype != "f32":
        return rates.bf16
    if gemm.precise:  # No tensor core multiplies in float32. A scalar multiply-add is two FLOPs.
        return GemmRate(2 * rates.scalar)
    return dataclasses.replace(rates.bf16, flops=rates.bf16.flops / 2)  # TF32


class _Protocol(NamedTuple):
    """One of NCCL's ways to send, as its tuning model has it. Latencies are in microseconds.

    Attributes:
      efficiency: The share of a link's bandwidth that carries data.
      network_limit: The most bytes a second that it sends across hosts.
    """

    base_latency: float
    nvlink_hop: float
    network_hop: float
    efficiency: float
    network_limit: float = math.inf


_LL = _Protocol(6.6, nvlink_hop=0.6, network_hop=2.7, efficiency=0.5, network_limit=20e9)
_LL128 = _Protocol(14.0, nvlink_hop=1.9, network_hop=4.0, efficiency=0.92)
_SIMPLE = _Protocol(8.4, nvlink_hop=3.4, network_hop=14.0, efficiency=1.0)
_TREE_LL = _Protocol(6.8, nvlink_hop=0.6, network_hop=5.0, efficiency=1 / 3.8, network_limit=20e9)


class _Span(NamedTuple):
    """Where a collective's slowest group lies. `per_host` is the fewest GPUs, and so network cards, on one host."""

    hosts: int
    per_host: int
    ranks: int


def collective_seconds(collective: Collective, rates: Rates) -> float:
    """The time with the fastest protocol, as NCCL chooses it: a latency for each hop, and then the bytes."""
    span = _slowest_span(collective.groups)
    bandwidth = rates.nvlink if span.hosts == 1 else rates.network * span.per_host / GPUS_PER_HOST

    def seconds(protocol: _Protocol, nvlink_hops: int, network_hops: int) -> float:
        microseconds = protocol.base_latency + nvlink_hops * protocol.nvlink_hop + network_hops * protocol.network_hop
        speed = bandwidth * protocol.efficiency
        if network_hops:
            speed = min(speed, protocol.network_limit)
        return microseconds * 1e-6 * rates.nccl_latency + collective.bytes / speed

    hops = _ring_hops(collective.kind, span)
    options = [seconds(protocol, *hops) for protocol in (_LL, _LL128, _SIMPLE)]
    if collective.kind == "all-reduce" and span.hosts > 1:  # A small one goes up a tree and down again.
        options.append(seconds(_TREE_LL, 2 * (span.per_host - 1), 2 * int(math.log2(span.hosts))))
    return min(options)


def _ring_hops(kind: str, span: _Span) -> tuple[int, int]:
    """How many of a collective's steps cross NVLink, and how many the network."""
    if kind in ("all-to-all", "collective-permute"):  # Each GPU sends straight to its peers.
        return (1, 0) if span.hosts == 1 else (0, 1)
    laps = 2 if kind == "all-reduce" else 1
    return laps * (span.ranks - span.hosts), laps * (span.hosts - 1)


@functools.lru_cache(maxsize=64)
def _slowest_span(groups: Groups) -> _Span:
    spans = []
    for group in groups:
        by_host = collections.Counter(device // GPUS_PER_HOST for device in group)
        spans.append(_Span(len(by_host), min(by_host.values()), len(group)))
    across_hosts = [span for span in spans if span.hosts > 1]
    return min(across_hosts or spans, key=lambda span: span.per_host)
