"""Checks one of our kernels on this process's device, and times it against its fallback. A CPU interprets it."""

import logging
import math
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import jax

from t5x_te.backends.checks.attention import AttentionSubject
from t5x_te.backends.checks.attention_block import AttentionBlockSubject
from t5x_te.backends.checks.fp8 import Fp8Subject
from t5x_te.backends.checks.measure import first_error, median_seconds
from t5x_te.backends.checks.verdicts import AttentionBlockCheck, AttentionCheck, KernelCheck, Verdict
from t5x_te.parallel.workers import pause_the_others

logger = logging.getLogger(__name__)

Program = Callable[[], Any]

_REPEATS = 20
_REPEATS_ALONE = 5


class Subject(Protocol):
    """The kernel under check, with its inputs."""

    def errors(self) -> Iterator[str]:
        """Runs the kernel, and yields each way in which it differs from the reference."""

    def ours(self) -> Program: ...

    def fallback(self) -> Program | None:
        """The same work without our kernel, or None where nothing else can do it."""

    def kernels_alone(self) -> dict[str, tuple[int, list[Program]]]:
        """By name: a number of launches, and programs that make them with our kernel and with plain JAX."""


def run_check(check: KernelCheck) -> Verdict:
    interpreted = jax.default_backend() == "cpu"
    subject: Subject
    if isinstance(check, AttentionCheck):
        subject = AttentionSubject(check, interpreted)
    elif isinstance(check, AttentionBlockCheck):
        subject = AttentionBlockSubject(check, interpreted)
    else:
        subject = Fp8Subject(check, interpreted)
    if error := first_error(subject.errors()):
        return Verdict(error)

    ours = _compiled(subject.ours())
    is_final = True
    try:
        fallback = subject.fallback()
        fallback = fallback and _compiled(fallback)
    except Exception:  # JAX, XLA, cuDNN and TE each refuse a shape with an error of their own.
        logger.exception("There is nothing to time the kernel against.")
        fallback = None
        is_final = False
    alone = subject.kernels_alone()

    pause_the_others()
    repeats = 1 if interpreted else _REPEATS
    if fallback:
        seconds, fallback_seconds = median_seconds([ours, fallback], repeats)
    else:
        (seconds,) = median_seconds([ours], 1)
        fallback_seconds = math.inf
    kernel_seconds = {
        name: [total / launches for total in median_seconds(programs, min(repeats, _REPEATS_ALONE))]
        for name, (launches, programs) in alone.items()
    }
    return Verdict(None, seconds, fallback_seconds, kernel_seconds, is_final)


def _compiled(program: Program) -> Program:
    """Runs it once, so that the other checks are not kept waiting while it compiles."""
    jax.block_until_ready(program())
    return program
