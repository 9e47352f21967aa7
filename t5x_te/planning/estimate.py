"""Estimates a compiled step's time on a GPU from its kernels, its collectives and a table of rates. Nothing is run."""

import collections
import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from t5x_te.errors import UserError
from t5x_te.gpus import CARDS
from t5x_te.planning import census, hlo
from t5x_te.planning.kernels import Kernel, is_opaque, kernels_of
from t5x_te.planning.rates import RATES, Rates
from t5x_te.planning.timing import collective_seconds, kernel_seconds


class Seconds(NamedTuple):
    """An estimated time at each of `rates.Cases`. The low rates give the longest."""

    low: float
    likely: float
    high: float
    best: float


@dataclasses.dataclass(frozen=True)
class Cost:
    """What the kernels of one kind add up to in a step. The counts are compiled and the time is estimated."""

    launches: int
    bytes: int
    reread_bytes: int
    flops: int
    seconds: Seconds

    def to_json(self) -> dict[str, Any]:
        return {
            "launches": self.launches,
            "bytes": self.bytes,
            "reread_bytes": self.reread_bytes,
            "flops": self.flops,
            "estimated_seconds": self.seconds._asdict(),
        }


@dataclasses.dataclass(frozen=True)
class Estimate:
    """One GPU's step.

    Attributes:
      gpu: A key of `RATES`.
      kinds: The kernels by kind, costliest first. Collectives are not among them.
      collective_seconds: Lost to collectives, by waiting for them or by sharing the GPU with them.
      caveats: A sentence for each thing in the program that could not be counted in full.
    """

    gpu: str
    kinds: dict[str, Cost]
    collective_seconds: Seconds
    caveats: tuple[str, ...]

    @property
    def hbm_bytes(self) -> int:
        return sum(cost.bytes for cost in self.kinds.values())

    @property
    def kernel_launches(self) -> int:
        return sum(cost.launches for cost in self.kinds.values())

    @property
    def host_seconds(self) -> Seconds:
        return Seconds(*(rates.host for rates in RATES[self.gpu]))

    @property
    def seconds(self) -> Seconds:
        parts = [self.collective_seconds, self.host_seconds, *(cost.seconds for cost in self.kinds.values())]
        return Seconds(*map(sum, zip(*parts, strict=True)))

    def to_json(self) -> dict[str, Any]:
        return {
            "hbm_bytes": self.hbm_bytes,
            "kernel_launches": self.kernel_launches,
            "estimated_step_seconds": self.seconds._asdict(),
            "estimated_seconds_lost_to_collectives": self.collective_seconds._asdict(),
            "kernels": {kind: cost.to_json() for kind, cost in self.kinds.items()},
            "assumed_rates": {case: dataclasses.asdict(rates) for case, rates in RATES[self.gpu]._asdict().items()},
            "caveats": list(self.caveats),
        }


def estimate_step(hlo_text: str, gpu: str) -> Estimate:
    """The counts and the range of seconds for `compiled.as_text()`.

    `gpu` is "h100", "a100" or the `device_kind` of either. Any other raises `UserError`, as there are no rates for it.
    """
    known = {name: key for key in RATES for name in (key, CARDS[key].name)}
    if gpu not in known:
        raise UserError(f"There are no rates to estimate {gpu!r} with, only for {', '.join(map(repr, known))}.")
    return estimate_program(hlo.instructions(hlo_text), known[gpu])


def estimate_program(program: hlo.Program, gpu: str) -> Estimate:
    step = _Step(program)
    lost = Seconds(*(step.timeline(program.entry, rates).lost for rates in RATES[gpu]))
    kinds = sorted(step.costs(RATES[gpu]).items(), key=lambda item: -item[1].seconds.likely)
    return Estimate(gpu, dict(kinds), lost, _caveats(program))


class _Timeline(NamedTuple):
    """The seconds of a stretch of the program: in its kernels, and lost to its collectives."""

    computing: float
    lost: float


class _Step:
    """A program's instructions, sorted into those that launch kernels and those that call collectives."""

    def __init__(self, program: hlo.Program) -> None:
        self._kernels: dict[hlo.Instruction, list[Kernel]] = {}
        self._collectives: dict[hlo.Instruction, census.Collective] = {}
        for instruction in program:
            if instruction.fused or (instruction.body and instruction.operation != "fusion"):
                continue
            # A fusion may wrap a collective to address slices of its operands.
            calls = (census.collective(inner, program.devices) for inner in (instruction, *instruction.body))
            if collective := next(filter(None, calls), None):
                self._collectives[instruction] = collective
            else:
                self._kernels[instruction] = kernels_of(instruction)

    def costs(self, cases: Iterable[Rates]) -> dict[str, Cost]:
        rows = collections.defaultdict(list)
        for instruction, kernels in self._kernels.items():
            for kernel in kernels:
                times = (_exposed_seconds(kernel, instruction, rates) for rates in cases)
                amounts = (kernel.launches, kernel.bytes, kernel.reread_bytes, kernel.flops, *times)
                rows[kernel.kind].append([instruction.runs * amount for amount in amounts])
        costs = {}
        for kind, columns in rows.items():
            launches, moved, reread, flops, *seconds = map(sum, zip(*columns, strict=True))
            costs[kind] = Cost(round(launches), round(moved), round(reread), round(flops), Seconds(*seconds))
        return costs

    def timeline(self, body: Sequence[hlo.Instruction], rates: Rates) -> _Timeline:
        """One pass over `body`.

        Collectives queue on a stream of their own, or on a second if XLA assigned them to the scale-up fabric. NCCL
        starts them in the schedule's order, whichever their stream, and kernels wait at each one's "-done".
        """
        computing = lost = waited = started = 0.0
        stream_free = {False: 0.0, True: 0.0}
        ends: dict[hlo.Instruction, float] = {}

        def compute(seconds: float, contention: float) -> None:
            nonlocal computing, lost
            stream_busy = max(max(stream_free.values()) - computing - waited, 0)
            lost += contention * min(seconds, stream_busy)
            computing += seconds

        for instruction in body:
            awaited = instruction.operands[0] if instruction.opcode.endswith("-done") else None
            if collective := self._collectives.get(instruction):
                started = max(started, stream_free[collective.scale_up], computing + waited)
                ends[instruction] = stream_free[collective.scale_up] = started + collective_seconds(collective, rates)
                if not instruction.asynchronous or '"is_sync":true' in instruction.attributes:
                    awaited = instruction
            elif instruction in self._kernels:
                for kernel in self._kernels[instruction]:
                    contention = rates.lost_wave if kernel.fills_one_wave else rates.contention
                    compute(_exposed_seconds(kernel, instruction, rates), contention)
            else:
                trips = 1 if instruction.trips is None else instruction.trips
                inside = self.timeline(instruction.body, rates)
                compute(trips * inside.computing, rates.contention)
                lost += trips * inside.lost
            if awaited in ends:
                waited += max(ends.pop(awaited) - computing - waited, 0)
        return _Timeline(computing, lost + waited)


def _exposed_seconds(kernel: Kernel, instruction: hlo.Instruction, rates: Rates) -> float:
    """The part of a kernel's time that does not hide behind other kernels."""
    hidden = rates.async_hidden if instruction.asynchronous else 0
    return kernel_seconds(kernel, rates) * (1 - hidden)


def _caveats(program: hlo.Program) -> tuple[str, ...]:
    found = []
    for instruction in program:
        if instruction.trips is None:
            found.append(f"The loop {instruction.name} has no known trip count, and is counted once.")
        elif instruction.opcode == "conditional":
            found.append(f"Of the conditional {instruction.name}, only the longest branch is counted.")
        elif is_opaque(instruction):
            found.append(f"Calls to {instruction.target} count as one launch each, with their bytes and no FLOPs.")
    return tuple(dict.fromkeys(found))
