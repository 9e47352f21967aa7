"""Where a resumed run goes on in its data, given what has changed since its checkpoint."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from t5x_te.data.groups import GROUP_SEQUENCES, Grouper
from t5x_te.data.sampler import Sampler, State
from t5x_te.data.split import Split
from t5x_te.data.upgrade import upgrade_positions

FORMAT = 3

Position = Mapping[str, Any]  # A `Place`, with the "digests" of the tasks' data and `BatchSettings.to_json`.


class Place(NamedTuple):
    """A place between two batches.

    Attributes:
      states: Of the tasks' samplers, before the group.
      group, sequence: The number of the group, and of the next sequence within it.
    """

    states: list[State]
    group: int
    sequence: int


def has_other_data(positions: Sequence[Position], splits: Sequence[Split], samplers: Sequence[Sampler]) -> bool:
    """Whether the positions were saved in other tasks' data, or in other data of these tasks."""
    if not _are_readable(positions):
        return False
    saved = upgrade_positions(positions, splits, samplers)[0]
    if [name for name, _ in saved["layout"]["tasks"]] != [split.task for split in splits]:
        return True
    return not all(_is_same_data(saved, task, sampler) for task, sampler in enumerate(samplers))


def _are_readable(positions: Sequence[Position]) -> bool:
    return bool(positions) and all(position.get("format") in range(1, FORMAT + 1) for position in positions)


def _is_same_data(saved: Position, task: int, sampler: Sampler) -> bool:
    return saved["digests"][task] in (None, sampler.digest) and sampler.accepts(saved["states"][task])


def resume(
    positions: Sequence[Position] | None,
    settings: Mapping[str, Any],
    splits: Sequence[Split],
    samplers: Sequence[Sampler],
    grouper: Grouper,
) -> tuple[Place, list[str]]:
    """The saved place if it still holds, else the nearest before it; and what has changed, for the log."""
    changes = []
    if positions is not None and not _are_readable(positions):
        changes.append("The checkpoint has no data position that this version can read. The data starts anew.")
        positions = None
    if positions is None:
        return Place([sampler.epoch_state(0) for sampler in samplers], 0, 0), changes
    positions = upgrade_positions(positions, splits, samplers)
    saved = positions[0]
    names = [name for name, _ in saved["layout"]["tasks"]]
    # The position from which this process could go on with its very next batch.
    own = next((p for p in positions if grouper.is_global or p["shard"] == settings["shard"]), None)
    if saved["sequence"] is None:
        own = None
    elif saved["layout"] != settings["layout"]:
        changes.append("The tasks, lengths, packing or shuffle buffer have changed since the checkpoint.")
        own = None

    states = []
    continued = []
    for split, sampler in zip(splits, samplers, strict=True):
        if split.task not in names:
            changes.append(
                f"The data has changed since the checkpoint: {split.name} is new, and starts from its beginning."
            )
            states.append(sampler.epoch_state(0))
            continue
        task = names.index(split.task)
        saved_states = [position["states"][task] for position in positions]
        same_order = saved["order"] == settings["order"]
        if not (same_order and _is_same_data(saved, task, sampler)):
            what = "The data" if same_order else "The seed or the shuffling"
            changes.append(f"{what} of {split.name} has changed since the checkpoint, so a whole new epoch starts.")
            states.append(sampler.restarted_state(saved_states))
            own = None
            continue
        states.append(sampler.merged_state(saved_states))
        continued.append(split.name)

    if own:
        return Place(own["states"], own["group"], own["sequence"]), changes
    changes += [
        f"{name} goes on with nothing lost. About {GROUP_SEQUENCES} sequences, and a shuffle buffer if it had one, "
        "may repeat."
        for name in continued
    ]
    return Place(states, max(position["group"] for position in positions) + 1, 0), changes
