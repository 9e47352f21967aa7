"""Compiles a training run or `infer` for GPUs that need not be here, says whether it fits and estimates its speed."""

import argparse
import json
import os
import shlex
import sys
from pathlib import Path
from typing import Any

from t5x_te.cli import run_command
from t5x_te.config.flags import Placeholder, add_gin_flags, parse_flags
from t5x_te.config.forms import FORMS
from t5x_te.errors import UserError
from t5x_te.gpus import CARDS

_EXAMPLES = """examples:
  t5x-te plan --gin_file=gin_configs/baselines/large_pile.gin --gpu h100 --num_gpus 64
  t5x-te plan infer runs/mine --num-beams 4 --input-length 1024"""
_ALTERNATIVES = {"TRAIN_STEPS": "TRAIN_STEPS_RELATIVE", "INFER_OUTPUT_DIR": "INFER_OUTPUT_FILE"}
_OF_EACH_TRY = ("memory_bytes", "fits", "forced_share", "estimated_seqs_per_second_per_gpu")


def main(argv: list[str] | None = None) -> None:
    arguments = sys.argv[1:] if argv is None else argv
    is_infer = arguments[:1] == ["infer"]
    flags = parse_flags(_parser("infer" if is_infer else "train"), arguments[is_infer:])
    run_command(lambda: _run(flags, arguments))


def _parser(command: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="t5x-te plan",
        usage="%(prog)s ARGUMENTS_OF_TRAIN --gpu {h100,a100} --num_gpus N [options]\n"
        "       %(prog)s infer ARGUMENTS_OF_INFER --gpu {h100,a100} --num_gpus N [options]",
        description=__doc__,
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    add_gin_flags(parser, command)
    parser.add_argument("--gpu", type=str.lower, choices=CARDS, default="h100", help="80 GB; default h100")
    parser.add_argument("--num_gpus", type=int, default=1, metavar="N", help="in the whole job; default 1")
    parser.add_argument(
        "--search",
        nargs="?",
        choices=("layout", "batch", "both"),
        const="both",
        help="also look for the fastest layout that fits, for the largest batch that fits, or (the default) both",
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the plan to this file")
    parser.add_argument("--hlo", type=Path, metavar="FILE", help="also write the optimised HLO that was counted")
    return parser


def _run(flags: argparse.Namespace, arguments: list[str]) -> None:
    for flag, path in (("--json", flags.json), ("--hlo", flags.hlo)):
        if path and (path.is_dir() or not os.access(path.parent, os.W_OK)):
            raise UserError(f"{flag} {path} cannot be written. Name a file in a folder that exists.")
    os.environ["JAX_PLATFORMS"] = "cpu"  # a GPU that is here may be busy, or of another kind
    os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"  # programs for absent devices cannot be read back

    from t5x_te.reporting.files import write_atomically

    if flags.form == "train" and _has_infers_gin_files(flags):
        flags = parse_flags(_parser("infer"), arguments)
    plan_command = _plan_infer if flags.form == "infer" else _plan_train
    uses_te, result = plan_command(flags)
    command = f"ENABLE_TE={int(uses_te)} python -m t5x_te.plan {shlex.join(arguments)}"
    if flags.json:
        write_atomically(flags.json, json.dumps({"command": command, **result}, indent=2) + "\n")


def _has_infers_gin_files(flags: argparse.Namespace) -> bool:
    from t5x_te.config.reader import read_config
    from t5x_te.config.statements import Key

    bindings = read_config(flags.gin_file, flags.gin_bindings, flags.gin_search_paths).bindings
    trains, infers = (Key("", FORMS[command].function, "model") in bindings for command in ("train", "infer"))
    return infers and not trains


def _plan_infer(flags: argparse.Namespace) -> tuple[bool, dict[str, Any]]:
    """Prints the plan. Returns whether the run uses Transformer Engine, and the plan as JSON."""
    from t5x_te.config.loading import load_infer_run
    from t5x_te.planning.prediction import NO_CHECKPOINT, plan_prediction
    from t5x_te.planning.report import describe_prediction
    from t5x_te.reporting.files import write_atomically

    if flags.search:
        raise UserError("--search is for training. Leave it out; BATCH_SIZE='auto' fits `infer`'s batch to the GPU.")
    needless = {"CHECKPOINT_PATH": NO_CHECKPOINT, "DATA_PATH": "unused", "INFER_OUTPUT_DIR": "unused"}
    flags.gin_bindings += _placeholders(flags, needless)
    run = load_infer_run(flags)
    plan = plan_prediction(run, flags.gpu, flags.num_gpus)
    print(describe_prediction(plan))
    if flags.hlo:
        write_atomically(flags.hlo, plan.hlo_text)
    return run.model.backend.use_te, plan.to_json()


def _plan_train(flags: argparse.Namespace) -> tuple[bool, dict[str, Any]]:
    """As `_plan_infer`."""
    from t5x_te.config.loading import load_train_run
    from t5x_te.planning.planner import Layout, Planner
    from t5x_te.planning.report import describe, describe_tries
    from t5x_te.planning.search import fastest_layout, largest_batch
    from t5x_te.reporting.files import write_atomically

    needless = {"MODEL_DIR": "unused", "DATA_PATH": "unused", "INITIAL_CHECKPOINT_PATH": None, "TRAIN_STEPS": 1}
    flags.gin_bindings += _placeholders(flags, needless)
    run = load_train_run(flags)
    planner = Planner(run, flags.gpu, flags.num_gpus)
    layout = planner.configured()
    plan = planner.plan(layout)
    print(describe(plan), flush=True)
    if flags.hlo:
        write_atomically(flags.hlo, plan.hlo_text)
    result = plan.to_json()
    if not plan.fits_easily and not flags.search:
        print(f"Add --search to look for a layout that fits{' without that recomputation' * plan.fits}.")

    def announce(title: str, found: Layout | None) -> dict[str, Any] | None:
        print(f"\n{title}: {found.bindings() if found else 'none; use more GPUs, or raise TP_SIZE'}", flush=True)
        if found and found != layout:
            print(describe(planner.plan(found)), flush=True)
        return {"bindings": found.bindings(), **planner.plan(found).to_json()} if found else None

    if flags.search in ("layout", "both"):
        fastest, tried = fastest_layout(planner, layout)
        print(f"\n{describe_tries(tried)}")
        result["layout_search"] = announce("The fastest layout found to fit this batch", fastest)
        result["layouts_tried"] = [
            {"bindings": option.bindings(), **{key: getattr(outcome, key) for key in _OF_EACH_TRY}}
            for option, outcome in tried.items()
        ]
        layout = fastest or layout
    if flags.search in ("batch", "both"):
        result["batch_search"] = announce("The largest batch found to fit", largest_batch(planner, layout))
    return run.model.backend.use_te, result


def _placeholders(flags: argparse.Namespace, needless: dict[str, Any]) -> list[str]:
    """Bindings for the macros that the command requires, a plan does not need and the user has left unset."""
    from t5x_te.config.reader import read_config
    from t5x_te.config.short_form import gin_files_of
    from t5x_te.config.statements import REQUIRED, Key

    bindings = read_config(gin_files_of(flags, flags.form), flags.gin_bindings, flags.gin_search_paths).bindings

    def unset(name: str) -> bool:
        return Key.macro(name) in bindings and bindings[Key.macro(name)].value in (REQUIRED, None)

    wanted = [name for name in needless if unset(name) and unset(_ALTERNATIVES.get(name, name))]
    return [Placeholder(f"{name} = {needless[name]!r}") for name in wanted]


if __name__ == "__main__":
    main()
