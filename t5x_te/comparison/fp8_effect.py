"""Sets runs with FP8 beside the same run without it."""

import dataclasses
import json
from collections.abc import Sequence

from t5x_te.comparison.run_folder import RunFolder, curve, loss_curve

_RECIPE = ("architecture", "task", "data", "split", "batch_size", "lengths", "pack", "last_step", "dtype")
_SCORES = ("accuracy", "em", "f1", "likelihood_accuracy", "mrr", "ndcg")
_LOSS_DIGESTS = ("loss", "teacher", "reference")


@dataclasses.dataclass(frozen=True)
class Fp8Effect:
    """One measure at the last step that both runs have it for."""

    run: str
    backend: str
    reference: str
    measure: str
    step: int
    value: float
    reference_value: float

    @property
    def gap_text(self) -> str:
        gap = self.value - self.reference_value
        if self.measure.endswith("loss") and self.reference_value:
            return f"{gap / abs(self.reference_value):+.2%}"
        return f"{gap:+.2f} points"


def group_by_recipe(runs: Sequence[RunFolder]) -> list[list[RunFolder]]:
    """Runs of one model, starting point, loss, data and length go together, those without FP8 first.

    The optimizer's settings are not in the record, so runs that differ only in those are grouped too.
    """
    groups: dict[str, list[RunFolder]] = {}
    for run in runs:
        recipe: list[object] = [
            run.origin,
            [[ancestor.record.get(name) for name in _RECIPE] for ancestor in run.lineage],
        ]
        recipe += [ancestor.trains_a_part and ancestor.record["trained_parameters"] for ancestor in run.lineage]
        recipe += [ancestor.section("fingerprint").get(part) for ancestor in run.lineage for part in _LOSS_DIGESTS]
        groups.setdefault(json.dumps(recipe, sort_keys=True), []).append(run)
    return [sorted(group, key=_used_fp8) for group in groups.values()]


def fp8_effects(runs: Sequence[RunFolder]) -> list[Fp8Effect]:
    effects = []
    for reference, *others in group_by_recipe(runs):
        for run in others:
            if _used_fp8(run) and not _used_fp8(reference):
                effects += _effects(run, reference)
    return effects


def _used_fp8(run: RunFolder) -> bool:
    return any(ancestor.fp8 for ancestor in run.lineage)


def _effects(run: RunFolder, reference: RunFolder) -> list[Fp8Effect]:
    backend = next(ancestor.backend_label for ancestor in run.lineage if ancestor.fp8)
    theirs, effects = _curves(reference), []
    for measure, ours in _curves(run).items():
        if steps := ours.keys() & theirs.get(measure, {}).keys():
            step = max(steps)
            effects.append(
                Fp8Effect(run.name, backend, reference.name, measure, step, ours[step], theirs[measure][step])
            )
    return effects


def _curves(run: RunFolder) -> dict[str, dict[int, float]]:
    losses = {f"{task} held-out loss": loss_curve(rows) for task, rows in run.held_out.items()}
    scores = {f"{task} {name}": curve(rows, name) for task, rows in run.task_metrics.items() for name in _SCORES}
    return losses | scores
