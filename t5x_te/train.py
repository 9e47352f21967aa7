"""Pre-trains or fine-tunes T5. Run the same command again to resume."""

import argparse

from t5x_te.cli import run_command
from t5x_te.config.flags import gin_parser, parse_flags
from t5x_te.config.startup import join_job, log_to
from t5x_te.parallel.processes import EXIT_INTERRUPTED, EXIT_REQUEUE

_DESCRIPTION = f"""{__doc__}

  MODEL   a name on the Hugging Face hub, a model's folder, or the folder of an earlier run
  DATA    a file (CSV, JSON Lines, Parquet and others) with the columns `inputs` and `targets`,
          a folder of such files named train and validation, or a dataset on the hub
"""
_SETTINGS = {
    "EPOCHS N": "passes over the data; give this or --train-steps",
    "TRAIN_STEPS N": "the step to end at",
    "MODEL_DIR DIR": "the run's folder (default: runs/MODEL-DATA)",
    "LEARNING_RATE RATE": "the peak; auto is 3e-4, or 4e-3 with LoRA",
    "SCHEDULE NAME": "linear, cosine, wsd or T5X's factors",
    "WARMUP_STEPS N": "steps over which the learning rate rises",
    "BATCH_SIZE N": "packed sequences in a step, over all devices",
    "INPUT_LENGTH N": "input tokens in a sequence; auto fits the data",
    "TARGET_LENGTH N": "target tokens in a sequence; auto fits the data",
    "TEMPLATE TEXT": "makes the inputs from columns, as in 'summarize: {article}'",
    "TARGET_TEMPLATE TEXT": "makes the targets from columns, as in '{summary}'",
    "VALIDATION_FRACTION F": "the part of the training data to hold out for evaluation",
    "WATCH_METRIC NAME": "keep the checkpoint that is best by this metric, such as loss",
    "LOSS NAME": "also distillation, dpo or ranking",
    "LORA_RANK N": "above 0, train only LoRA adapters of this rank",
    "ENABLE_FP8": "multiply matrices in FP8",
}
_EXAMPLES = """
t5x-te train google/flan-t5-small my_data --epochs 3 --model-dir runs/mine
t5x-te train --gin_file=gin_configs/examples/quickstart.gin --train-steps 200
"""


def main(argv: list[str] | None = None) -> None:
    flags = parse_flags(gin_parser("train", _DESCRIPTION, _EXAMPLES, _SETTINGS), argv)
    run_command(lambda: _run(flags))


def _run(flags: argparse.Namespace) -> int:
    join_job(flags)

    from t5x_te.config.loading import load_train_run
    from t5x_te.runs.train.attempt import Status
    from t5x_te.runs.train.loop import dry_run, train

    run = load_train_run(flags)
    if flags.dry_run:
        dry_run(run)
        return 0
    log_to(run.model_dir)
    exit_codes = {Status.PREEMPTED: EXIT_REQUEUE, Status.INTERRUPTED: EXIT_INTERRUPTED}
    return exit_codes.get(train(run), 0)


if __name__ == "__main__":
    main()
