"""Pre-trains one small T5 with each optimizer, and counts the steps that each needs to reach tuned AdamW's loss.

    python baselines/optimizers.py ../shared/data/text baselines/optimizers.json

The data is a folder of `*_train.jsonl.gz` and `*_validation.jsonl.gz`, with the column `text`. Each run is saved as it
ends, and the same command goes on from there.
"""

import argparse
import contextlib
import dataclasses
import functools
import gzip
import itertools
import json
import math
import statistics
import textwrap
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import sentencepiece

from t5x_te.benchmarks.steps import shipped_run
from t5x_te.model.network import Features
from t5x_te.model.parameters import Tree, count_parameters, initial_parameters
from t5x_te.parallel.mesh import put_batch
from t5x_te.runs.train.plan import TrainPlan, plan_training
from t5x_te.runs.train.setup import abstract_batch
from t5x_te.training.schedules import FactorSchedule, LearningRates, spanning
from t5x_te.training.step import Trainer, TrainStep

# Each optimizer's file in gin_configs/optimizers, and the rate at which its search begins.
OPTIMIZERS = {
    "AdamW": ("adamw.gin", 0.008),
    "AdamWScale": ("nanot5.gin", 0.04),
    "Adafactor": ("adafactor.gin", 0.04),
    "Muon": ("muon.gin", 0.04),
}
SEEDS = (0, 1, 2)
WARMUP_FRACTION = 0.1
HEAD_DIM = 32


@dataclasses.dataclass(frozen=True)
class Size:
    """Each field is a flag."""

    width: int = 96
    layers: int = 2
    vocabulary: int = 2048
    rows: int = 16
    input_length: int = 64
    target_length: int = 14
    steps: int = 800
    held_out_batches: int = 128


class Study:
    """Trains on demand, and remembers every run. Runs with one seed have the same first weights and batches."""

    def __init__(self, size: Size, data: Path, results: Path, work_dir: Path) -> None:
        self.size = size
        self._data = data
        self._results = results
        self._work_dir = work_dir
        self.record: dict[str, Any] = {"size": dataclasses.asdict(size), "runs": []}
        if results.exists():
            self.record = json.loads(results.read_text())
        if self.record["size"] != dataclasses.asdict(size):
            raise SystemExit(f"{results} holds a study of another size: {self.record['size']}")
        self._plan = functools.cache(self._make_plan)
        self._step = functools.cache(self._compile_step)
        self._batches = functools.cache(self._read_batches)

    def loss(self, optimizer: str, rate: float, seed: int = 0, steps: int | None = None) -> float:
        """The held-out cross-entropy per target token at the end of a run. It is infinite if the run diverges."""
        settings: dict[str, Any] = {
            "optimizer": optimizer,
            "rate": rate,
            "seed": seed,
            "steps": steps or self.size.steps,
        }
        run = next((run for run in self.record["runs"] if settings.items() <= run.items()), None)
        if run is None:
            run = settings | {"held_out_loss": self._train(**settings)}
            print(json.dumps(run), flush=True)
            self.record["runs"].append(run)
            self.save()
        return math.inf if run["held_out_loss"] is None else run["held_out_loss"]

    def save(self) -> None:
        self._results.write_text(json.dumps(self.record, indent=1) + "\n")

    def _train(self, optimizer: str, rate: float, seed: int, steps: int) -> float | None:
        trainer, step = self._step(optimizer)
        batches = self._batches(seed)
        architecture = trainer.objective.model.architecture
        self.record["parameters"] = count_parameters(architecture)
        state = trainer.new_state(initial_parameters(architecture, seed))
        schedule = FactorSchedule("linear", rate, warmup_steps=round(WARMUP_FRACTION * steps))
        rates = LearningRates(spanning(schedule, 0, steps))
        for taken in range(steps):
            state, _ = jax.block_until_ready(step(state, batches[taken], rates.after(taken)))
        loss = self._held_out_loss(state.params)
        return round(loss, 4) if math.isfinite(loss) else None

    def _make_plan(self, optimizer: str) -> TrainPlan:
        size = self.size
        bindings = {
            "network.T5Config.emb_dim": size.width,
            "network.T5Config.num_heads": size.width // HEAD_DIM,
            "network.T5Config.head_dim": HEAD_DIM,
            "network.T5Config.mlp_dim": size.width * 8 // 3,
            "network.T5Config.num_encoder_layers": size.layers,
            "network.T5Config.num_decoder_layers": size.layers,
        }
        if optimizer == "Adafactor":  # It factors the matrices of any real model, so it does here too.
            bindings["adafactor.Adafactor.min_dim_size_to_factor"] = min(size.width, 128)
        run = shipped_run(
            "models/t5_1_1/tiny.gin",
            "runs/pretrain.gin",
            "tasks/span_corruption.gin",
            f"optimizers/{OPTIMIZERS[optimizer][0]}",
            VOCABULARY=str(train_vocabulary(self._data, size.vocabulary, self._work_dir)),
            DATA_PATH=str(self._data),
            DATA_CACHE_DIR=str(self._work_dir / "tokens"),
            BATCH_SIZE=size.rows,
            INPUT_LENGTH=size.input_length,
            TARGET_LENGTH=size.target_length,
            TRAIN_STEPS=size.steps,
            PACK=False,
            NUM_WORKERS=0,
            **bindings,
        )
        return plan_training(run)

    def _compile_step(self, optimizer: str) -> tuple[Trainer, TrainStep]:
        plan = self._plan(optimizer)
        return plan.trainer, plan.trainer.compile(abstract_batch(plan.trainer, plan.run.train_data))

    def _read_batches(self, seed: int) -> list[Features]:
        plan = self._plan("AdamW")
        with contextlib.closing(plan.run.train_data.train_batches(plan.vocabulary, seed)) as batches:
            return [put_batch(plan.mesh, batch) for batch in itertools.islice(batches, self.size.steps)]

    @functools.cached_property
    def _held_out_loss(self) -> Callable[[Tree], float]:
        plan = self._plan("AdamW")
        assert plan.held_out_data is not None
        batches = list(plan.held_out_data.held_out_batches(plan.vocabulary, self.size.held_out_batches))
        tokens = sum(int(batch["decoder_loss_weights"].sum()) for batch in batches)

        @jax.jit
        def cross_entropy(params: Tree, batch: Features) -> jax.Array:
            sums = plan.trainer.objective.sums(plan.model.weights(params), {}, batch)
            return sums.loss - sums.metrics["z_loss"]

        return lambda params: sum(float(cross_entropy(params, batch)) for batch in batches) / tokens


def train_vocabulary(data: Path, pieces: int, work_dir: Path) -> Path:
    """A SentencePiece model of every fourth line of the training text, with T5's special ids and 100 sentinels."""
    path = work_dir / f"vocabulary_{pieces}.model"
    if path.exists():
        return path
    lines = []
    for file in sorted(data.glob("*_train.jsonl.gz")):
        with gzip.open(file, "rt", encoding="utf-8") as records:
            lines += [line for record in records for line in textwrap.wrap(json.loads(record)["text"], 1000)]
    work_dir.mkdir(parents=True, exist_ok=True)
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines[::4]),
        model_prefix=str(path.with_suffix("")),
        vocab_size=pieces - 100,
        character_coverage=1.0,
        pad_id=0,
        eos_id=1,
        unk_id=2,
        bos_id=-1,
        num_threads=1,
        minloglevel=2,
    )
    return path


def tuned_rate(study: Study, optimizer: str) -> float:
    """A rate that beats its neighbours, on a grid of factors of 2 and then on one of factors of 1.4."""

    def rate_at(doublings: float) -> float:
        return float(f"{OPTIMIZERS[optimizer][1] * 2**doublings:.2g}")

    best = 0.0
    for move in (1, -1, 0.5, -0.5):
        while study.loss(optimizer, rate_at(best)) > study.loss(optimizer, rate_at(best + move)):
            best += move
    return rate_at(best)


def steps_to_reach(study: Study, optimizer: str, rate: float, target: float) -> int:
    """The length of a whole run, decay included, that ends at the loss `target`, which the longest run beats.

    Runs are halved until one falls short, and the loss between two is taken as linear in the logarithm of the steps.
    """
    steps = study.size.steps
    loss = study.loss(optimizer, rate)
    while (shorter_loss := study.loss(optimizer, rate, steps=steps // 2)) <= target:
        steps //= 2
        loss = shorter_loss
    return round(steps * 0.5 ** ((target - loss) / (shorter_loss - loss)))


def compare(study: Study) -> dict[str, dict[str, Any]]:
    """Each optimizer's tuned rate and losses, and at the first seed the steps in which it matches those it beats."""
    rates = {name: tuned_rate(study, name) for name in OPTIMIZERS}
    losses = {name: [study.loss(name, rate, seed) for seed in SEEDS] for name, rate in rates.items()}
    summary = {}
    for name, rate in rates.items():
        beaten = {other: losses[other][0] for other in OPTIMIZERS if losses[other][0] > losses[name][0]}
        summary[name] = {
            "rate": rate,
            "held_out_losses": losses[name],
            "mean": round(statistics.mean(losses[name]), 4),
            "steps_to_match": {other: steps_to_reach(study, name, rate, loss) for other, loss in beaten.items()},
        }
    return summary


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("results", type=Path)
    parser.add_argument("--work_dir", type=Path, default=Path("runs/optimizers"), help="for the vocabulary and tokens")
    for field in dataclasses.fields(Size):
        parser.add_argument(f"--{field.name}", type=int, default=field.default, help="default: %(default)s")
    args = parser.parse_args()
    size = Size(**{field.name: getattr(args, field.name) for field in dataclasses.fields(Size)})
    study = Study(size, args.data, args.results, args.work_dir)
    study.record["summary"] = compare(study)
    study.save()
    print(json.dumps(study.record["summary"], indent=1))


if __name__ == "__main__":
    main()
