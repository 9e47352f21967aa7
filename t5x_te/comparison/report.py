"""Words a comparison for the terminal, or gives it as JSON."""

import dataclasses
import textwrap
from collections.abc import Sequence
from typing import Any

from t5x_te.comparison.differences import model_name
from t5x_te.comparison.fp8_effect import fp8_effects
from t5x_te.comparison.results import MEASURES, THROUGHPUT, Result, compare_run
from t5x_te.comparison.run_folder import RunFolder, loss_curve, metric_curves
from t5x_te.reporting.tables import aligned

_WIDTH = 110
_INDENT = "  "
_HEADER = ("", "Measured", "95% interval", "Published", "Gap", "Published row")
_KEY = (
    "Published: NVIDIA's figures for T5 1.1 pre-trained on the Pile. Intervals cover the sampling of validation "
    "examples or timing windows, not the spread between seeds."
)


def report_text(runs: Sequence[RunFolder]) -> str:
    blocks = [_run_text(run) for run in runs]
    blocks += [_task_text(task, scores) for task, scores in _scores_by_task(runs).items()]
    if effects := fp8_effects(runs):
        table: list[tuple[str, ...]] = [("", "Backend", "Measure", "Step", "With FP8", "Without", "Gap", "Against")]
        for effect in effects:
            digits = 4 if effect.measure.endswith("loss") else 2
            values = f"{effect.value:.{digits}f}", f"{effect.reference_value:.{digits}f}"
            table.append(
                (
                    effect.run,
                    effect.backend,
                    effect.measure,
                    str(effect.step),
                    *values,
                    effect.gap_text,
                    effect.reference,
                )
            )
        blocks.append("\n".join(["FP8 against the same run without it", *aligned(table, _INDENT)]))
    return "\n\n".join([*blocks, textwrap.fill(_KEY, _WIDTH)])


def report_json(runs: Sequence[RunFolder]) -> dict[str, Any]:
    results = [
        {**dataclasses.asdict(result), "published": result.published, "gap": result.gap, "verdict": result.verdict}
        for run in runs
        for result in compare_run(run)
    ]
    fp8 = [dataclasses.asdict(effect) for effect in fp8_effects(runs)]
    return {"results": results, "fp8": fp8, "tasks": _scores_by_task(runs)}


def figure_text(value: float, measure: str) -> str:
    if measure != THROUGHPUT:
        return f"{value:.2f}"
    return f"{value:,.1f}" if value >= 10 else f"{value:.3g}"


def _scores_by_task(runs: Sequence[RunFolder]) -> dict[str, list[dict[str, Any]]]:
    """Each run's metrics at its last evaluation, and at the step that its watch found best."""
    tasks: dict[str, list[dict[str, Any]]] = {}
    for run in runs:
        best = run.section("best").get("step")
        for task, rows in run.task_metrics.items():
            curves = metric_curves(rows)
            for row in (row for row in rows if row["step"] in (best, rows[-1]["step"])):
                step = row["step"]
                where = {"run": run.name, "split": run.record.get("split"), "step": step, "best": step == best}
                metrics = {name: values[step] for name, values in curves.items() if step in values}
                tasks.setdefault(task, []).append(where | {"examples": row.get("examples"), "metrics": metrics})
    return tasks


def _task_text(task: str, scores: Sequence[dict[str, Any]]) -> str:
    def cell(value: Any) -> str:
        return "-" if value is None else f"{value:.2f}" if isinstance(value, float) else str(value)

    names = list(dict.fromkeys(name for score in scores for name in score["metrics"]))
    table = [("", "Split", "Step", "Examples", *names)]
    for score in scores:
        where = score["run"], score["split"], f"{score['step']}{' (best)' * score['best']}", score["examples"]
        table.append(tuple(map(cell, (*where, *map(score["metrics"].get, names)))))
    return "\n".join([f"Metrics on {task}", *aligned(table, _INDENT)])


def _run_text(run: RunFolder) -> str:
    lines = _wrapped(f"{run.name}: {_description(run)}", indent=0)
    for task, rows in run.held_out.items():
        if losses := loss_curve(rows):
            ends = (f"{losses[step]:.4f} at step {step}" for step in sorted({min(losses), max(losses)}))
            lines.append(f"  Held-out loss on {task}: {', '.join(ends)}")
    results = compare_run(run)
    if not results:
        return "\n".join([*lines, "  Nothing to set beside a published figure."])
    header, *rows_text = aligned([_HEADER, *(_cells(result) for result in results)], _INDENT)
    lines.append(header)
    for result, text, following in zip(results, rows_text, [*results[1:], None], strict=True):
        lines.append(text)
        if following is None or _remark(following) != _remark(result):  # EM and F1 usually share theirs.
            lines += _wrapped(_remark(result), indent=6)
    return "\n".join(lines)


def _description(run: RunFolder) -> str:
    model = model_name(run.architecture) + (f" from {run.origin}" if run.origin else "")
    parts = [
        f"{'training' if run.is_training else 'evaluation'} of {model}",
        f"{run.record.get('dtype')}, {run.backend_label}",
        f"{run.device_count} x {run.device_kind}",
    ]
    if run.other_loss:
        parts.insert(1, f"{run.other_loss} loss")
    if (status := run.record.get("status", "finished")) != "finished":
        parts.append(status.replace("running", "not finished").replace("_", " "))
    return "; ".join(parts)


def _cells(result: Result) -> tuple[str, ...]:
    measure = result.measure
    ours = figure_text(result.value, measure)
    interval = " to ".join(figure_text(end, measure) for end in result.interval) if result.interval else "-"
    if result.row is None or result.published is None:
        return MEASURES[measure], ours, interval, "-", "-", "none"
    gap = f"{result.gap:+.1f}%" if measure == THROUGHPUT else f"{result.gap:+.2f}"
    return MEASURES[measure], ours, interval, figure_text(result.published, measure), gap, result.row.label


def _remark(result: Result) -> str:
    remark = result.verdict + (f": {'; '.join(result.reasons)}" if result.reasons else "")
    return remark + (f". Note: {'; '.join(result.notes)}" if result.notes else "")


def _wrapped(text: str, indent: int) -> list[str]:
    first, rest = " " * indent, " " * (indent + 2)
    return textwrap.TextWrapper(_WIDTH, first, rest, break_long_words=False, break_on_hyphens=False).wrap(text)
