"""Predictions against transformers' `generate`: greedy for MNLI and SQuAD, and summaries by beam search.

Each timing has a process of its own. It runs from text to text and includes compilation, with no cache of compiled
programs. Loading the weights is left out.
"""

import argparse
import dataclasses
import importlib.util
import os
import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from t5x_te.benchmarks.harness import Figure, Report, Timing, in_new_process, peak_bytes
from t5x_te.data.vocabulary import ByteVocabulary
from t5x_te.errors import UserError, require_count
from t5x_te.tasks.dataset import Dataset
from t5x_te.tasks.mnli import Mnli
from t5x_te.tasks.squad import Squad
from t5x_te.tasks.task import Task

OURS = "t5x_te"
PADDED = "t5x_te, padded"
IN_ORDER = "transformers, file order"
SORTED = "transformers, sorted"

_CASES = ("mnli", "squad", "beam")
_BEAMS = 4


@dataclasses.dataclass(frozen=True)
class Work:
    """The texts to predict for. `padded_length` is the published recipe's input length."""

    name: str
    texts: list[str]
    padded_length: int
    max_length: int
    beams: int = 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    data = Path(os.environ.get("T5X_TE_TEST_DATA", "../shared")) / "data"
    parser.add_argument("--mnli", default=str(data / "mnli"), metavar="PATH", help="a DATA_PATH (default: %(default)s)")
    parser.add_argument("--squad", default=str(data / "squad"), metavar="PATH", help="the same (default: %(default)s)")
    parser.add_argument("--checkpoint", default="google-t5/t5-small", help="in Hugging Face's format")
    parser.add_argument("--mnli_examples", type=int, default=1024, metavar="N", help="0 leaves the task out")
    parser.add_argument("--squad_examples", type=int, default=256, metavar="N", help="0 leaves the task out")
    parser.add_argument("--beam_examples", type=int, default=128, metavar="N", help="paragraphs of SQuAD to summarise")
    parser.add_argument("--cases", nargs="+", choices=_CASES, default=_CASES, help="by default all")
    parser.add_argument("--batch_size", type=int, default=32, metavar="N")
    parser.add_argument("--repeats", type=int, default=3, metavar="N")


def run(args: argparse.Namespace) -> Report:
    require_count("--repeats", args.repeats)
    require_count("--batch_size", args.batch_size)
    works = _works(args)
    has_peer = all(importlib.util.find_spec(name) for name in ("torch", "transformers"))

    timings = []
    figures = []
    details = {}
    for work in works:
        contenders = [OURS, SORTED] if work.beams > 1 else [OURS, IN_ORDER, SORTED, PADDED]
        runs = _take_turns(work, [name for name in contenders if has_peer or name in (OURS, PADDED)], args)
        timings += [_timing(work, name, results) for name, results in runs.items()]
        figures += _figures(work, runs)
        details[work.name] = {
            "cpu_seconds": {name: [r["cpu_seconds"] for r in results] for name, results in runs.items()}
        }
    sizes = "; ".join(f"{work.name}, {len(work.texts):,} validation examples" for work in works)
    summary = f"{args.checkpoint}, float32, batches of {args.batch_size}, greedy unless said: {sizes}"
    notes = ["Compilation and tokenising are included; loading the weights is not."]
    if not has_peer:
        notes.append("transformers was skipped. It is in the extra `benchmark`: pip install '.[benchmark]' in a clone.")
    return Report(summary, timings, figures, notes, details)


def _works(args: argparse.Namespace) -> list[Work]:
    counts = {case: getattr(args, f"{case}_examples") for case in args.cases}
    for case, count in counts.items():
        require_count(f"--{case}_examples", count, minimum=0)
    works = []
    if counts.get("mnli"):
        works.append(Work("MNLI", _spread(_texts(Mnli(args.mnli), "validation_matched"), counts["mnli"]), 512, 16))
    if counts.get("squad"):
        works.append(Work("SQuAD", _spread(_texts(Squad(args.squad), "validation"), counts["squad"]), 956, 64))
    if counts.get("beam"):
        paragraphs = dict.fromkeys(text.partition(" context: ")[2] for text in _texts(Squad(args.squad), "validation"))
        prompts = [f"summarize: {paragraph}" for paragraph in paragraphs]
        works.append(Work(f"Summaries with {_BEAMS} beams", _spread(prompts, counts["beam"]), 956, 64, _BEAMS))
    if not works:
        raise UserError("Every case has 0 examples, so there is nothing to time. Give one of --cases some.")
    return works


def _texts(task: Task, split: str) -> list[str]:
    return [example.inputs_text for example in Dataset(task, split).examples(ByteVocabulary())]


def _spread(texts: list[str], count: int) -> list[str]:
    """Texts taken evenly from the whole split, since SQuAD's first questions are all about one article."""
    return texts[:: max(len(texts) // count, 1)][:count]


def _take_turns(work: Work, contenders: Sequence[str], args: argparse.Namespace) -> dict[str, list[dict[str, Any]]]:
    env = {"JAX_ENABLE_COMPILATION_CACHE": "false"}
    common = {"work": work, "checkpoint": args.checkpoint, "batch_size": args.batch_size}
    runs: dict[str, list[dict[str, Any]]] = {name: [] for name in contenders}
    for name in list(contenders) * args.repeats:
        runs[name].append(in_new_process(time_contender, env, name=name, **common))
    return runs


def _timing(work: Work, name: str, results: Sequence[dict[str, Any]]) -> Timing:
    seconds = [result["seconds"] for result in results]
    rate = f"{len(work.texts) / statistics.median(seconds):,.1f} examples/s"
    return Timing(f"{work.name}: {name}", seconds, max(result["peak_bytes"] for result in results), rate)


def _figures(work: Work, runs: dict[str, list[dict[str, Any]]]) -> list[Figure]:
    median = {name: statistics.median(result["seconds"] for result in results) for name, results in runs.items()}
    others = [name for name in runs if name != OURS]
    if not others:
        return []
    ours = runs[OURS][0]["predictions"]
    figures = [Figure(f"{work.name}: against {n}", median[n] / median[OURS]) for n in others]
    same = min(np.mean([a == b for a, b in zip(ours, runs[n][0]["predictions"], strict=True)]) for n in others)
    return [*figures, Figure(f"{work.name}: predictions equal to the others'", 100 * float(same), "%")]


def time_contender(name: str, work: Work, checkpoint: str, batch_size: int) -> dict[str, Any]:
    ready = _ours if name in (OURS, PADDED) else _transformers
    predict = ready(work, checkpoint, batch_size, by_length=name in (OURS, SORTED))
    started = time.perf_counter()
    cpu_started = time.process_time()
    predictions = predict()
    seconds = time.perf_counter() - started
    cpu_seconds = time.process_time() - cpu_started
    return {"seconds": seconds, "cpu_seconds": cpu_seconds, "peak_bytes": peak_bytes(), "predictions": predictions}


def _ours(work: Work, checkpoint: str, batch_size: int, by_length: bool) -> Callable[[], list[str]]:
    from t5x_te.checkpoints.opening import open_checkpoint
    from t5x_te.decoding.predictor import Predictor
    from t5x_te.decoding.settings import DecodeSettings, GenerationRules
    from t5x_te.model.options import ModelOptions
    from t5x_te.runs.predict.setup import set_up_prediction
    from t5x_te.runs.settings import ModelSettings

    float32 = ModelSettings(options=ModelOptions(dtype="float32"))
    setup = set_up_prediction(float32, open_checkpoint(checkpoint)).verified()
    model, weights = setup.load()
    vocabulary = setup.vocabulary
    predictor = Predictor(model, setup.mesh, vocabulary.eos_id, batch_size, {"inputs": work.padded_length})
    as_peer: dict[str, Any] = {"alpha": 1.0, "rules": GenerationRules(ranking="transformers")}
    settings = DecodeSettings(max_length=work.max_length, num_beams=work.beams, fast_path=by_length, **as_peer)

    def predict() -> list[str]:
        inputs = vocabulary.encode_marked(work.texts)
        # The peer leaves unknown tokens out of its text.
        found = (
            best.tokens[best.tokens != vocabulary.unk_id] for (best,) in predictor.predict(weights, inputs, settings)
        )
        return [vocabulary.decode(tokens).strip() for tokens in found]

    return predict


def _transformers(work: Work, checkpoint: str, batch_size: int, by_length: bool) -> Callable[[], list[str]]:
    import torch
    import transformers

    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint)
    model: Any = transformers.T5ForConditionalGeneration.from_pretrained(checkpoint, dtype=torch.float32)
    model = model.to(device).eval()

    @torch.inference_mode()
    def predict() -> list[str]:
        ids = tokenizer(work.texts).input_ids
        predictions = [""] * len(work.texts)
        order = sorted(range(len(ids)), key=lambda index: -len(ids[index]) if by_length else index)
        for start in range(0, len(order), batch_size):
            members = order[start : start + batch_size]
            batch = tokenizer.pad({"input_ids": [ids[index] for index in members]}, return_tensors="pt").to(device)
            tokens = model.generate(**batch, max_new_tokens=work.max_length, do_sample=False, num_beams=work.beams)
            texts = tokenizer.batch_decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)
            for index, text in zip(members, texts, strict=True):
                predictions[index] = text.strip()
        return predictions

    return predict
