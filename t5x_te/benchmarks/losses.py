"""DPO and distillation on real MNLI, against transformers on the same examples. We pack them, and it sorts them."""

import argparse
import contextlib
import dataclasses
import functools
import itertools
import json
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax

from t5x_te.benchmarks.harness import Contender, Figure, Report, Timing, alternate, require_peers
from t5x_te.benchmarks.lora_peer import Pair, by_length, peer_versions, unpacked
from t5x_te.benchmarks.losses_peer import PeerDistillation, PeerDpo, Step, peer_rounds
from t5x_te.benchmarks.steps import shipped_run, training_rounds
from t5x_te.data.split import Scan
from t5x_te.errors import UserError, require_count
from t5x_te.runs.settings import TrainRun
from t5x_te.runs.train.plan import plan_training
from t5x_te.runs.train.setup import lengths_of
from t5x_te.tasks.dataset import Dataset
from t5x_te.tasks.mnli import LABELS, Mnli
from t5x_te.training.losses import Distillation, Dpo

_OURS = "t5x_te"
_PEER = "transformers"
_PEER_PACKAGES = "torch", "transformers"
_EXAMPLES = 4096  # For so many, 'auto' chooses steps of about 32.
_LEARNING_RATE = 3e-5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--data", help="MNLI, as for DATA_PATH")
    parser.add_argument("--model", default="google/flan-t5-small", help="a Hugging Face folder or hub name")
    parser.add_argument("--losses", nargs="+", choices=("dpo", "distillation"), default=["dpo", "distillation"])
    parser.add_argument("--student_layers", type=int, default=4, help="in each stack")
    parser.add_argument("--dropout_rate", type=float, default=0.1, help="the student's, on both sides")
    parser.add_argument("--peer_batch", type=int, default=16, help="examples in each of the peer's microbatches")
    parser.add_argument("--steps", type=int, default=1, help="in a round, each of about 32 examples")
    parser.add_argument("--repeats", type=int, default=6, help="rounds")


def run(args: argparse.Namespace) -> Report:
    for name in ("student_layers", "peer_batch", "steps", "repeats"):
        require_count(f"--{name}", getattr(args, name))
    if not args.data:
        raise UserError("The losses suite needs real MNLI. Give --data a folder with its train split.")
    if jax.default_backend() != "cpu":
        raise UserError("The losses suite times a CPU. Set JAX_PLATFORMS=cpu.")
    require_peers(*_PEER_PACKAGES)
    timings: list[Timing] = []
    figures: list[Figure] = []
    with tempfile.TemporaryDirectory() as folder:
        macros = {"DATA_PATH": _write_examples(args.data, Path(folder)), "DATA_CACHE_DIR": f"{folder}/tokens"}
        for loss in args.losses:
            settings, peers = _dpo(args) if loss == "dpo" else _distillation(args)
            its_timings, its_figures = _compare(args, macros | settings, peers)
            timings += [dataclasses.replace(timing, name=f"{loss}: {timing.name}") for timing in its_timings]
            figures += [dataclasses.replace(figure, name=f"{loss}: {figure.name}") for figure in its_figures]
    work = (
        f"{args.model} in float32 on MNLI, with all weights trained: by DPO, and as the teacher of its first "
        f"{args.student_layers} layers, with dropout {args.dropout_rate:g}. {args.repeats} rounds of {args.steps} "
        "step(s), after a round that is not timed."
    )
    return Report(work, timings, figures, details={"peer_versions": peer_versions(_PEER_PACKAGES)})


def _dpo(args: argparse.Namespace) -> tuple[dict[str, Any], dict[str, Callable[[], Any]]]:
    """Our macros, and what makes each peer."""
    once = functools.partial(PeerDpo, args.model, Dpo.beta, encodes_once=True)
    twice = functools.partial(PeerDpo, args.model, Dpo.beta, encodes_once=False)
    return {"LOSS": "dpo", "COLUMNS": {"chosen": "targets"}}, {_PEER: once, f"{_PEER} encoding twice": twice}


def _distillation(args: argparse.Namespace) -> tuple[dict[str, Any], dict[str, Callable[[], Any]]]:
    macros = {"LOSS": "distillation", "TEACHER_CHECKPOINT_PATH": args.model, "DROPOUT_RATE": args.dropout_rate}
    peer = functools.partial(PeerDistillation, args.model, args.student_layers, Distillation.weight, args.dropout_rate)
    return macros | {"INITIAL_LAYERS": list(range(args.student_layers))}, {_PEER: peer}


def _write_examples(mnli: str, folder: Path) -> str:
    """MNLI's first examples, each with another label to be rejected."""
    path = folder / "train.jsonl"
    with path.open("w", encoding="utf-8") as file:
        for item in itertools.chain.from_iterable(Scan(Dataset(Mnli(mnli)).records()).chunks(_EXAMPLES)):
            rejected = LABELS[LABELS.index(item.targets) - 1]
            file.write(json.dumps({"inputs": item.inputs, "targets": item.targets, "rejected": rejected}) + "\n")
    return str(path)


def _compare(
    args: argparse.Namespace, macros: Mapping[str, Any], peers: Mapping[str, Callable[[], Any]]
) -> tuple[list[Timing], list[Figure]]:
    make_run = functools.partial(_run, args.model, args.steps * (1 + args.repeats), macros)
    plan = plan_training(make_run())
    data = plan.run.train_data
    with data.train_batches(plan.vocabulary, plan.seed) as batches:
        steps = [unpacked(next(batches)) for _ in range(plan.start.step, plan.last_step)]
    warm_up = [by_length(examples, args.peer_batch) for examples in steps[: args.steps]]
    examples = list(itertools.chain.from_iterable(steps[args.steps :]))
    microbatches = by_length(examples, args.peer_batch)
    rounds = [warm_up, *_dealt(microbatches, args.repeats, args.steps)]

    with contextlib.ExitStack() as stack:
        contenders = {_OURS: stack.enter_context(Contender(training_rounds, make_run, args.steps))}
        for name, make_loss in peers.items():
            contenders[name] = stack.enter_context(Contender(peer_rounds, make_loss, _LEARNING_RATE, rounds))
        timings = alternate(contenders, args.repeats)
        peaks = {name: contender.peak_bytes() for name, contender in contenders.items()}
        cpu_seconds = {name: sum(contender.cpu_seconds()[1:]) for name, contender in contenders.items()}

    rates = {name: len(examples) / sum(timing.seconds) for name, timing in timings.items()}
    figures = [Figure(name, rate, "examples/s") for name, rate in rates.items()]
    for name in peers:
        figures += [
            Figure(f"speed against {name}", rates[_OURS] / rates[name]),
            Figure(f"by CPU time against {name}", cpu_seconds[name] / cpu_seconds[_OURS]),
            Figure(f"peak memory against {name}", peaks[_OURS] / peaks[name]),
        ]
    padded_tokens = sum(len(batch) * len(batch[-1][0]) for batch in microbatches)
    figures.append(Figure("the peer's input rows filled", 100 * sum(len(e[0]) for e in examples) / padded_tokens, "%"))
    notes = dict.fromkeys(peers, f"microbatches of {args.peer_batch}, sorted by length")
    notes[_OURS] = "{} packed sequences of {}/{}".format(data.batch_size, *lengths_of(data))
    return [dataclasses.replace(timings[name], peak_bytes=peaks[name], note=notes[name]) for name in timings], figures


def _dealt(microbatches: Sequence[Sequence[Pair]], rounds: int, steps: int) -> list[list[Step]]:
    """As many steps as ours, each with its share of the long microbatches."""
    return [[microbatches[first::rounds][step::steps] for step in range(steps)] for first in range(rounds)]


def _run(model: str, steps: int, macros: Mapping[str, Any]) -> TrainRun:
    files = "models/from_checkpoint.gin", "runs/finetune.gin", "tasks/text_to_text.gin"
    common = {"INITIAL_CHECKPOINT_PATH": model, "TRAIN_STEPS": steps, "LEARNING_RATE": _LEARNING_RATE}
    return shipped_run(*files, **common, **macros, EVAL_PERIOD=0, RANDOM_SEED=0)
