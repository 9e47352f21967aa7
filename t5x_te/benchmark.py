"""Times this package against its peers, side by side in one run."""

import argparse
import importlib
import sys
from pathlib import Path

from t5x_te.cli import EXIT_FAILURE, run_command

SUITES = {
    "train": "a T5-1.1-small step against the machine's matmul rate and against transformers",
    "packing": "MNLI examples a second, packed against padded",
    "lora": "LoRA on MNLI against transformers with PEFT",
    "losses": "DPO and distillation on MNLI against the same losses in transformers",
    "finetune": "a whole run with only its epochs set, and its score, against transformers' Trainer",
    "predict": "t5-small's predictions against transformers' generate",
    "guided": "decoding that is held to choices or a pattern, against the same without",
    "optimizer": "the update alone against a copy of its bytes and against stock optax",
    "input": "tokenising and batching, for one process and a large job, against bare SentencePiece and seqio",
    "checkpoint": "saves and restores against Orbax, with and without its compression",
    "kernels": "checks each fused FP8 kernel on the GPU at hand, and times it against XLA's path",
    "gpu": "training and prediction on the GPU at hand, beside estimates, transformers and the published rows",
    "quickstart": "trains the quickstart in bfloat16 and in FP8, kills it and resumes it",
}


def main(argv: list[str] | None = None) -> None:
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser(
        prog="t5x-te benchmark",
        description=f"{__doc__} `t5x-te benchmark SUITE --help` lists a suite's options.",
        epilog="suites:\n" + "\n".join(f"  {name:<12}{summary}" for name, summary in SUITES.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("suite", choices=SUITES, metavar="SUITE", help="one of those below")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the raw results here")
    if not argv or argv[0] not in SUITES:
        parser.parse_args(argv or ["--help"])
        parser.error("the suite's name comes first")
    run_command(lambda: _run(parser, argv))


def _run(parser: argparse.ArgumentParser, argv: list[str]) -> int:
    from t5x_te.parallel.xla_flags import apply_gpu_flags

    apply_gpu_flags()
    suite = importlib.import_module(f"t5x_te.benchmarks.{argv[0]}")
    suite.add_arguments(parser)
    arguments = parser.parse_args(argv)

    from t5x_te.benchmarks import output

    output.check_destination(arguments.json)
    results = output.results(arguments.suite, suite.run(arguments))
    print(output.as_text(results))
    output.save(arguments.json, results)
    return EXIT_FAILURE if results["failures"] else 0


if __name__ == "__main__":
    main()
