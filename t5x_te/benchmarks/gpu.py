"""Training steps and prediction on the GPU at hand, beside their estimates, transformers and the published rows.

Needs no network, TE or TensorFlow. This process never starts JAX's devices; its workers do.
"""

import argparse
import concurrent.futures
import dataclasses
import importlib.util
import logging
import os
import statistics
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

from t5x_te.backends.te_loading import te_installed
from t5x_te.benchmarks import output
from t5x_te.benchmarks.gpu_cases import (
    BEAM_COUNTS,
    CASES,
    PEER,
    PREDICTION_CASES,
    PREDICTION_PEER,
    SIZES,
    Recipe,
    by_importance,
    title,
    uses_fp8,
)
from t5x_te.benchmarks.harness import Figure, Report, Timing
from t5x_te.benchmarks.workers import at_once, look_at_machine
from t5x_te.comparison.published import gpu_family, published_rows
from t5x_te.errors import UserError, require_count, require_number
from t5x_te.gpus import bf16_peak
from t5x_te.model.flops import training_flops
from t5x_te.model.parameters import count_parameters
from t5x_te.parallel.workers import NO_PREALLOCATION, WorkerError, Workers

logger = logging.getLogger(__name__)

Result = dict[str, Any]
Key = tuple[str, str]  # size and case

_STEPS = "t5x_te.benchmarks.gpu_steps"
# JAX's own allocator never gives back what the autotuner once took.
_COMPILING = NO_PREALLOCATION | {"XLA_PYTHON_CLIENT_ALLOCATOR": "platform"}
_MOST_TIME_FOR_ONE = 0.4  # of --minutes, so that a case that hangs leaves time for the others
_MOST_PREDICTION_REPEATS = 3  # Each is already over a hundred decoding steps.
_AS_IN_TRAINING = {"predict_bf16": "bf16", "predict_fp8": "fp8", PREDICTION_PEER: PEER}  # cases with the same needs


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=["large", "xl", "small"], help="tiny needs no GPU")
    cases = [*CASES, *PREDICTION_CASES]
    parser.add_argument("--cases", nargs="+", choices=cases, default=cases, help="by default all that can run")
    parser.add_argument("--num_gpus", type=int, default=1, help="of this machine, data parallel")
    parser.add_argument("--rows", type=int, help="for each GPU; by default as published")
    parser.add_argument("--inputs", type=int, default=32, help="in the batch that is predicted, on one GPU")
    parser.add_argument("--repeats", type=int, default=10)
    parser.add_argument("--minutes", type=float, default=9, help="what is not timed by then is left out")


def run(args: argparse.Namespace) -> Report:
    require_count("--num_gpus", args.num_gpus)
    require_count("--inputs", args.inputs)
    require_count("--repeats", args.repeats)
    require_count("--rows", 1 if args.rows is None else args.rows)
    require_number("--minutes", args.minutes)
    with (
        tempfile.TemporaryDirectory() as folder,
        concurrent.futures.ThreadPoolExecutor(at_once()) as pool,
        Workers(args.minutes) as workers,
    ):
        suite = _Suite(args, workers, look_at_machine(workers), folder)
        for (size, case), result in suite.outcomes(pool):
            suite.results[size, case] = result
            output.save_so_far(args, suite.report())
            said = f"{_rate(result):,.1f} seq/s a device" if "seconds" in result else f"skipped: {result['skipped']}"
            logger.info("%s, %s: %s.", size, suite.title(case), said)
        for key, result in suite.prediction_outcomes():
            suite.predictions[key] = result
            output.save_so_far(args, suite.report())
    report = suite.report()
    if not report.timings:
        raise UserError("Nothing could be timed. " + " ".join(note for note in report.notes if "skipped" in note))
    return report


class _Suite:
    def __init__(self, args: argparse.Namespace, workers: Workers, machine: Result, folder: str) -> None:
        if not machine["on_gpu"] and set(args.sizes) != {"tiny"}:
            raise UserError("JAX sees no GPU. Run pip install '.[cuda]' in a clone, or try --sizes tiny on this CPU.")
        if args.num_gpus > machine["devices"]:
            raise UserError(f"--num_gpus is {args.num_gpus}, but JAX sees {machine['devices']} device(s).")
        self._args, self._workers, self._machine, self._folder = args, workers, machine, folder
        self._recipes = {s: Recipe.published(s, machine["device"], args.rows, args.num_gpus) for s in args.sizes}
        self._order = by_importance(args.sizes, args.cases)
        self._checked: dict[str, Result] = {size: {"fused": [], "notes": []} for size in args.sizes}
        self.results: dict[Key, Result] = {}
        predicted = [case for case in PREDICTION_CASES if case in args.cases]
        self.predictions = {(size, case): {"skipped": "not reached"} for size in args.sizes for case in predicted}

    def title(self, case: str) -> str:
        return title(case, self._machine["has_fp8"])

    def outcomes(self, pool: concurrent.futures.Executor) -> Iterator[tuple[Key, Result]]:
        """Each case's result as it comes: whenever the GPU is free, of the most important one that is ready."""
        self._check_kernels()
        unsupported = {key: self._unsupported_reason(*key) for key in self._order}
        yield from ((key, {"skipped": reason}) for key, reason in unsupported.items() if reason)
        waiting = [key for key, reason in unsupported.items() if not reason]
        if waiting:
            logger.info("Compiling %d case(s), %d at a time. A large one takes minutes.", len(waiting), at_once())
        compiled = {key: pool.submit(self._compile, key) for key in waiting if key[1] != PEER}
        crowded_out = []
        while waiting:
            busy = [future for future in compiled.values() if not future.done()]
            # The peer compiles with the GPU's memory in hand. The first does so while none of ours is ready anyway.
            peers = [key for key in waiting if key[1] == PEER and (not busy or key[0] == self._args.sizes[0])]
            ready = [key for key in waiting if key in peers or (key in compiled and compiled[key] not in busy)]
            if not ready:
                concurrent.futures.wait(busy, return_when=concurrent.futures.FIRST_COMPLETED)
                continue
            waiting.remove(key := ready[0])
            compilation = compiled[key].result if key in compiled else dict
            result = self._time(key, compilation, alone=not busy)
            if any(words in result.get("skipped", "").lower() for words in ("resource_exhausted", "memory")):
                crowded_out += [key] if busy or (key in compiled and compiled[key].exception()) else []
            yield key, result
        for key in crowded_out:
            if self._workers.seconds_left:
                logger.info("Trying %s, %s again, with the GPU to itself.", key[0], self.title(key[1]))
                yield key, self._time(key, self._compilation_again(key, compiled.get(key)), alone=True)

    def prediction_outcomes(self) -> Iterator[tuple[Key, Result]]:
        """One at a time, each with the GPU to itself."""
        for size, case in list(self.predictions):
            logger.info("Timing %s's prediction in %s.", size, PREDICTION_CASES[case])
            try:
                yield (size, case), self._time_prediction(self._recipes[size], case)
            except WorkerError as error:
                yield (size, case), {"skipped": str(error).rstrip(".")}

    def _time_prediction(self, recipe: Recipe, case: str) -> Result:
        if reason := self._unsupported_reason(recipe.size, _AS_IN_TRAINING[case]):
            return {"skipped": reason}
        inputs = self._args.inputs
        repeats = min(self._args.repeats, _MOST_PREDICTION_REPEATS)
        if case == PREDICTION_PEER:
            arch = recipe.architecture
            function = "t5x_te.benchmarks.train_peer.time_generate"
            shape = inputs, *recipe.lengths
            work: tuple[Any, ...] = arch.to_json(), count_parameters(arch), shape, BEAM_COUNTS, self._machine["on_gpu"]
        else:
            function = "t5x_te.benchmarks.gpu_predict.time_prediction"
            work = recipe.size, inputs, case == "predict_fp8"
        return self._workers.call(function, *work, repeats, limit=self._limit)

    def _compilation_again(self, key: Key, first: concurrent.futures.Future[Result] | None) -> Callable[[], Result]:
        if first is None:
            return dict
        return (lambda: self._compile(key)) if first.exception() else first.result

    def _check_kernels(self) -> None:
        """Before anything compiles, as the checks' timings decide what is compiled."""
        if not (set(self._args.cases) - {PEER, "unfused_attention", *PREDICTION_CASES} and self._machine["has_fp8"]):
            return
        logger.info("Finding which fused kernels a run would use on this %s.", self._machine["device"])
        recipes = [dataclasses.asdict(recipe) for recipe in self._recipes.values()]
        try:
            minutes = self._limit / 60  # A check that is not done by then fails alone.
            self._checked = self._workers.call(f"{_STEPS}.check_kernels", recipes, minutes, env=NO_PREALLOCATION)
        except WorkerError as error:
            for checked in self._checked.values():
                checked["notes"].append(f"Our fused kernels are not used, as their check gave no result: {error}.")

    def _unsupported_reason(self, size: str, case: str) -> str | None:
        machine, absent = self._machine, [name for name in ("torch", PEER) if not importlib.util.find_spec(name)]
        same_as_fp8 = "fp8" in self._args.cases and not self._checked[size]["fused"]
        unsupported = {
            f"the {machine['device']} has no FP8": uses_fp8(case, machine["has_fp8"]) and not machine["has_fp8"],
            "Transformer Engine is not installed": case.startswith("te_") and not te_installed(),
            f"this Python lacks {' and '.join(absent)}": case == PEER and absent,
            "the FP8 case has none either": case == "no_fused_kernels" and same_as_fp8,
        }
        return next((reason for reason, applies in unsupported.items() if applies), None)

    @property
    def _limit(self) -> float:
        return _MOST_TIME_FOR_ONE * 60 * self._args.minutes

    def _job(self, key: Key) -> Result:
        size, case = key
        return dataclasses.asdict(self._recipes[size]) | {
            "case": case,
            "fp8": uses_fp8(case, self._machine["has_fp8"]),
            "fused": self._checked[size]["fused"],
            "usable_bytes": self._machine["usable_bytes"],
            "program": os.path.join(self._folder, f"{size}-{case}"),
        }

    def _compile(self, key: Key) -> Result:
        return self._workers.call(f"{_STEPS}.compile_case", self._job(key), env=_COMPILING)

    def _time(self, key: Key, compilation: Callable[[], Result], alone: bool) -> Result:
        recipe, repeats, result = self._recipes[key[0]], self._args.repeats, {}
        try:
            if key[1] == PEER:
                arch, shape = recipe.architecture, (recipe.rows, *recipe.lengths)
                work = arch.to_json(), count_parameters(arch), shape, recipe.dropout_rate, self._machine["on_gpu"]
                return self._workers.call(
                    "t5x_te.benchmarks.train_peer.time_compiled", *work, repeats, limit=self._limit
                )
            result = compilation() | {"rows": recipe.rows, "gpus": recipe.gpus}
            env = {} if alone else memory_share(result["bytes"], self._machine["usable_bytes"])
            arguments = self._job(key), result, repeats
            return result | self._workers.call(f"{_STEPS}.time_case", *arguments, env=env, limit=self._limit)
        except WorkerError as error:
            return result | {"skipped": str(error).rstrip(".")}

    def report(self) -> Report:
        machine, timings, figures, notes, details = self._machine, [], [], [], {}
        for size, recipe in self._recipes.items():
            results = {
                case: self.results.get((s, case), {"skipped": "not reached"}) for s, case in self._order if s == size
            }
            timed = {case: result for case, result in results.items() if "seconds" in result}
            flops = training_flops(recipe.architecture, *recipe.lengths).total
            timings += [_timing(f"{size}, {self.title(case)}", result) for case, result in timed.items()]
            figures += size_figures(size, machine, flops, timed)
            notes += [f"{size}: {note}" for note in self._checked[size]["notes"]]
            for case, result in results.items():
                name = f"{size}, {self.title(case)}"
                notes += [f"{name} was skipped: {result['skipped']}."] if "skipped" in result else []
                notes += [f"{name}: {warning}" for warning in result.get("warnings", ())]
                notes += [result["no_estimate"]] if "no_estimate" in result else []
            notes += [
                f"Published for {r.label}: {r.seqs_per_second_per_gpu:g} seq/s/GPU." for r in published_rows(size)
            ]
            cases = [{"case": case, **result} for case, result in results.items()]
            work = {"flops": flops, "dropout_rate": recipe.dropout_rate, "fused": self._checked[size]["fused"]}
            details[size] = dataclasses.asdict(recipe) | work | {"cases": cases}
            predictions = {case: result for (s, case), result in self.predictions.items() if s == size}
            details[size]["prediction"] = predictions
            prediction = prediction_report(recipe, predictions)
            timings += prediction.timings
            figures += prediction.figures
            notes += prediction.notes
        notes += [] if machine["on_gpu"] else ["This was a CPU, with FP8 emulated. It says nothing of any GPU's speed."]
        notes += ["Published rows include communication across many GPUs."]
        notes += ["Memory is for one GPU: the compiled step's for us, and the measured peak for transformers."]
        work_line = "T5 1.1 pre-training steps on random tokens: AdamW, and as published dropout 0.1 only below large"
        return Report(work_line, timings, figures, list(dict.fromkeys(notes)), details, (), machine["environment"])


def prediction_report(recipe: Recipe, results: dict[str, Result]) -> Report:
    """One size's part of the report, from its results by case."""
    input_length, new_tokens = recipe.lengths
    timed = {case: result for case, result in results.items() if "skipped" not in result}
    timings = []
    figures = []
    for beams in BEAM_COUNTS:
        prefix = f"{recipe.size}, " + ("greedy decoding" if beams == 1 else f"{beams} beams")
        rates = {}
        for case, result in timed.items():
            name = f"{prefix}, {PREDICTION_CASES[case]}"
            note = f"{result['inputs']} inputs of {input_length} tokens, {new_tokens} new each, {result['how']}"
            timings.append(Timing(name, result["seconds_by_beams"][str(beams)], note=note))
            rates[case] = result["inputs"] * new_tokens / timings[-1].median
            figures.append(Figure(f"{name}, measured", rates[case], "tokens/s"))
        if peer_rate := rates.pop(PREDICTION_PEER, None):
            figures += [
                Figure(f"{prefix}, {PREDICTION_CASES[case]} over transformers", rate / peer_rate)
                for case, rate in rates.items()
            ]
    notes = [
        f"{recipe.size}, prediction in {PREDICTION_CASES[case]} was skipped: {result['skipped']}."
        for case, result in results.items()
        if case not in timed
    ]
    if timed:
        notes.append("Prediction is timed on random weights, with the encoder and without compilation.")
    return Report("", timings, figures, notes)


def memory_share(needed: int, usable: int | None) -> dict[str, str]:
    """The environment in which a timing takes what its step needs, and leaves the rest to those that still compile."""
    if usable is None:
        return {}
    name = "XLA_CLIENT_MEM_FRACTION" if "XLA_CLIENT_MEM_FRACTION" in os.environ else "XLA_PYTHON_CLIENT_MEM_FRACTION"
    # Beyond the step's own: the gaps between the state's arrays, and what drawing the weights leaves behind.
    return {name: f"{float(os.environ[name]) * min((1.1 * needed + 2e9) / usable, 1):.4f}"}


def _rate(result: Result) -> float:
    return result["rows"] / statistics.median(result["seconds"])


def _timing(name: str, result: Result) -> Timing:
    how = [f"{result['rows']} rows on each of {result['gpus']} device(s)"]
    if "how" in result:
        return Timing(name, result["seconds"], result["bytes"], f"{how[0]}, {result['how']}")
    backend, shards = result["backend"], result["optimizer_shards"]
    how += ["scanned" if result["scan_layers"] else "unrolled", f"remat {result['remat_policy']}"]
    how += [f"{backend['attention']} attention", *[f"optimizer sharded {shards} ways"] * (shards > 1)]
    how += [f"fused {' '.join(backend['fused_kernels'])}"] if backend.get("fused_kernels") else []
    return Timing(name, result["seconds"], result["bytes"], ", ".join(how))


def size_figures(size: str, machine: Result, flops: float, timed: dict[str, Result]) -> list[Figure]:
    """Rates, their estimates, shares of peak and ratios from one size's timings, which are by case."""
    rates, figures = {case: _rate(result) for case, result in timed.items()}, []
    unit, default = "seq/s/GPU" if machine["on_gpu"] else "seq/s", "fp8" if machine["has_fp8"] else "bf16"
    for case, rate in rates.items():
        figures.append(Figure(f"{size}, {title(case, machine['has_fp8'])}, measured", rate, unit))
        for kind, seconds in timed[case].get("estimate", {}).get("estimated_step_seconds", {}).items():
            figures.append(Figure(f"  estimated at the {kind} rates", timed[case]["rows"] / seconds, unit))
        if peak := bf16_peak(machine["device"]):
            figures.append(Figure("  model FLOPs, of the bf16 peak", 100 * rate * flops / peak, "%"))
    ours = timed.get(default, {})
    any_fused = ours and (ours["backend"].get("fused_kernels") or ours["backend"]["attention"] == "t5")
    fused_attention = "bf16" in timed and timed["bf16"]["backend"]["attention"] != "unfused"
    # A default that stepped down, or whose kernel failed its check, is the same as what it would be set against.
    ratios = [
        ("FP8 over bf16", "fp8", "bf16", True),
        ("bf16 over transformers", "bf16", PEER, True),
        ("FP8 over transformers", "fp8", PEER, True),
        ("fused kernels over none", "fp8", "no_fused_kernels", any_fused),
        ("unrolled over scanned", default, "scanned", not ours.get("scan_layers")),
        ("packed over unpacked sequences", "packed", default, True),
        ("fused over unfused attention", "bf16", "unfused_attention", fused_attention),
    ]
    for name, above, below, differ in ratios:
        if differ and {above, below} <= rates.keys():
            figures.append(Figure(f"{size}, {name}", rates[above] / rates[below]))
    family = gpu_family(machine["device"])
    if default in rates and family and (published := published_rows(size, family)):
        theirs = max(row.seqs_per_second_per_gpu for row in published)
        figures.append(Figure(f"{size}, {CASES[default]} over the published {theirs:g}", rates[default] / theirs))
    return figures
