"""LoRA on real MNLI, against transformers with PEFT on the same examples. We pack them, and it sorts them by length."""

import argparse
import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Mapping
from typing import Any

import jax

from t5x_te.benchmarks.harness import Contender, Figure, Report, alternate, require_peers
from t5x_te.benchmarks.lora_peer import PEER_PACKAGES, Pair, by_length, peer_versions, peft_rounds, unpacked
from t5x_te.benchmarks.steps import shipped_run, training_rounds
from t5x_te.errors import UserError, require_count
from t5x_te.runs.settings import TrainRun
from t5x_te.runs.train.plan import TrainPlan, plan_training
from t5x_te.runs.train.setup import lengths_of

_OURS = "t5x_te"
_PEER = "transformers with PEFT"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--data", help="MNLI, as for DATA_PATH")
    parser.add_argument("--model", default="google/flan-t5-small", help="a Hugging Face folder or hub name")
    parser.add_argument("--rank", type=int, default=8)
    parser.add_argument("--dropout_rate", type=float, default=0.1, help="on both sides")
    parser.add_argument("--peer_batch", type=int, default=16, help="examples in each of the peer's steps")
    parser.add_argument("--steps", type=int, default=4, help="of ours in a round, each of about 32 examples")
    parser.add_argument("--repeats", type=int, default=6, help="rounds")


def run(args: argparse.Namespace) -> Report:
    for name in ("rank", "peer_batch", "steps", "repeats"):
        require_count(f"--{name}", getattr(args, name))
    if not args.data:
        raise UserError("The lora suite needs real MNLI. Give --data a folder with its train split.")
    if jax.default_backend() != "cpu":
        raise UserError("The lora suite times a CPU. Set JAX_PLATFORMS=cpu.")
    require_peers(*PEER_PACKAGES)
    macros = {"DATA_PATH": args.data, "INITIAL_CHECKPOINT_PATH": args.model}
    macros |= {"LORA_RANK": args.rank, "LORA_TARGETS": ["q", "v"], "DROPOUT_RATE": args.dropout_rate}
    macros |= {"TRAIN_STEPS": None, "TRAIN_STEPS_RELATIVE": args.steps * (1 + args.repeats), "SCHEDULE": "constant"}
    plan = plan_training(_run(macros))
    steps = examples_by_step(plan)
    first, timed = (list(itertools.chain(*part)) for part in (steps[: args.steps], steps[args.steps :]))
    # Sorted over the whole run, and dealt out so that every round has its share of the long ones.
    batches = by_length(timed, args.peer_batch)
    rounds = [by_length(first, args.peer_batch), *(batches[i :: args.repeats] for i in range(args.repeats))]
    peer = peer_settings(plan, sum(map(len, rounds)))

    with contextlib.ExitStack() as stack:
        contenders = {
            _OURS: stack.enter_context(Contender(training_rounds, functools.partial(_run, macros), args.steps)),
            _PEER: stack.enter_context(Contender(peft_rounds, peer, rounds)),
        }
        timings = alternate(contenders, args.repeats)
        peaks = {name: contenders[name].peak_bytes() for name in contenders}
        cpu_seconds = {name: contenders[name].cpu_seconds()[1:] for name in contenders}

    data = plan.run.train_data
    notes = {
        _OURS: "{} packed sequences of {}/{}".format(data.batch_size, *lengths_of(data)),
        _PEER: f"batches of {args.peer_batch}, sorted by length",
    }
    rates = {name: len(timed) / sum(timing.seconds) for name, timing in timings.items()}
    filled = sum(len(inputs) for inputs, _ in timed) / sum(len(batch) * len(batch[-1][0]) for batch in batches)
    figures = [
        *(Figure(name, rate, "examples/s") for name, rate in rates.items()),
        *(Figure(f"{name}: CPU time", sum(seconds), "CPU-seconds") for name, seconds in cpu_seconds.items()),
        Figure("speed against PEFT", rates[_OURS] / rates[_PEER]),
        Figure("the same by CPU time", sum(cpu_seconds[_PEER]) / sum(cpu_seconds[_OURS])),
        Figure("peak memory against PEFT's", peaks[_OURS] / peaks[_PEER]),
        Figure("the peer's input rows filled", 100 * filled, "%"),
    ]
    work = (
        f"LoRA of rank {args.rank} on q and v of {args.model}, float32, dropout {args.dropout_rate:g}: "
        f"{len(timed):,} MNLI examples in {args.repeats} rounds, after a round that is not timed."
    )
    rows = [dataclasses.replace(timings[name], peak_bytes=peaks[name], note=notes[name]) for name in timings]
    return Report(
        work,
        rows,
        figures,
        details={"examples": len(timed), "cpu_seconds": cpu_seconds, "peer_versions": peer_versions()},
    )


def examples_by_step(plan: TrainPlan) -> list[list[Pair]]:
    """What each step of a run with a seed trains on."""
    assert plan.run.seed is not None
    with contextlib.closing(plan.run.train_data.train_batches(plan.vocabulary, plan.run.seed)) as batches:
        return [unpacked(next(batches)) for _ in range(plan.start.step, plan.last_step)]


def peer_settings(plan: TrainPlan, steps: int) -> dict[str, Any]:
    """The arguments of a `PeftTrainer` that trains as the run does."""
    run = plan.run
    tuning = plan.run.tuning
    return {
        "name": run.initial_checkpoint,
        "lora": {"r": tuning.lora_rank, "lora_alpha": tuning.lora_alpha, "target_modules": tuning.lora_targets},
        "dropout_rate": run.model.options.dropout_rate,
        "rates": [float(plan.schedule(jax.numpy.int32(plan.start.step + n))) for n in range(steps)],
    }


def _run(macros: Mapping[str, Any]) -> TrainRun:
    return shipped_run("examples/mnli_lora.gin", **macros, EVAL_PERIOD=0, WATCH_METRIC=None)
