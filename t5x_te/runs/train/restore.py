"""The state that an attempt starts from, read from a checkpoint or drawn anew."""

import logging
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
import optax

from t5x_te.checkpoints.host_tensor import HostTensor
from t5x_te.checkpoints.opening import for_architecture
from t5x_te.checkpoints.source import Base, Checkpoint
from t5x_te.errors import UserError
from t5x_te.model.parameters import Tree, flatten, unflatten
from t5x_te.runs.train.plan import Start, TrainPlan
from t5x_te.runs.train.reference import read_reference
from t5x_te.runs.train.weights import base_of, starting_weights, unrounded_frozen
from t5x_te.training.state import TrainState, named_slots, slots_from_names
from t5x_te.training.step import Trainer

logger = logging.getLogger(__name__)


class Restored(NamedTuple):
    """A first state, whether its FP8 scales are the checkpoint's, and the model that its adapters belong to."""

    state: TrainState
    has_fp8_scales: bool = False
    base: Base | None = None
    unrounded: Mapping[str, HostTensor] = {}


def restore_state(plan: TrainPlan, trainer: Trainer, start: Start) -> Restored:
    """The state for `trainer`. Logs which of its parts were restored, and which are new."""
    reference = read_reference(trainer.objective.reference, plan.reference, plan.mesh)
    if start.checkpoint is None:
        logger.info("Start: new weights from seed %d, new optimizer state", plan.seed)
        params, frozen = starting_weights(trainer, None, plan.seed)
        return Restored(trainer.new_state(params, 0, plan.seed, frozen=frozen, reference=reference))

    abstract = trainer.abstract_state
    base = base_of(start.checkpoint) if plan.model.lora else None
    checkpoint = for_architecture(start.checkpoint, plan.model.architecture)
    resets = start.weights_only or _resets(plan.run.reset_state_after, start)
    slots = None if resets else _read_slots(checkpoint, abstract.optimizer, start.resuming)
    fp8 = None if resets else _read_fp8(checkpoint, abstract.fp8)
    params, frozen = starting_weights(trainer, checkpoint, plan.seed)

    found = {"weights": True}
    if base:
        found["adapters"] = bool(checkpoint.lora)
    found["optimizer state"] = slots is not None
    if abstract.fp8:
        found["FP8 scales"] = fp8 is not None
    found["data position"] = start.info.data_positions is not None
    restored = ", ".join(part for part in found if found[part])
    new = ", ".join(part for part in found if not found[part]) or "nothing"
    if resets and not start.weights_only:
        new += " (RESET_STATE_AFTER)"
    verb = "Resuming" if start.resuming else "Starting"
    step = f"{checkpoint.step:,}"
    logger.info("%s from %s (step %s). Restored: %s. New: %s.", verb, checkpoint.path, step, restored, new)
    state = trainer.new_state(params, start.step, plan.seed, slots, fp8, frozen, reference)
    return Restored(state, fp8 is not None, base, unrounded_frozen(plan.model, plan.mesh, checkpoint))


def _resets(reset_state_after: int | None, start: Start) -> bool:
    """Whether to restore only the weights, and reset the optimizer and the FP8 scales."""
    if reset_state_after is None:
        return False
    if start.resuming:
        return start.step == reset_state_after
    return start.step >= reset_state_after


def _holds(checkpoint: Checkpoint, wanted: Mapping[str, Any]) -> bool:
    return all(name in checkpoint.tensors and checkpoint.tensors[name].shape == x.shape for name, x in wanted.items())


def _read_slots(checkpoint: Checkpoint, abstract: optax.OptState, resuming: bool) -> optax.OptState | None:
    """The optimizer's state, or None where the checkpoint has none for this optimizer."""
    wanted = named_slots(abstract)
    # Chains differ in how many step counters they have; one that the checkpoint lacks takes the first one's value.
    counters = [name for name in wanted if name.startswith("optimizer/count") and name not in checkpoint.tensors]
    stored = {name: slot for name, slot in wanted.items() if name not in counters}
    if _holds(checkpoint, stored):
        tensors = checkpoint.read(stored)
        count = np.int32(jax.device_get(tensors.get("optimizer/count", checkpoint.step)))
        return slots_from_names(abstract, tensors | dict.fromkeys(counters, count))
    if any(name.startswith("optimizer/") for name in checkpoint.tensors):
        if resuming:
            raise UserError(
                f"{checkpoint.path} holds the state of another optimizer than this config's, or of other weights "
                f"than FREEZE leaves. Go back to those settings, or set RESET_STATE_AFTER={checkpoint.step} "
                "to keep only the weights."
            )
        logger.info("%s holds the state of another optimizer, which is left aside.", checkpoint.path)
    return None


def _read_fp8(checkpoint: Checkpoint, abstract: Tree) -> Tree | None:
    wanted = flatten({"fp8": abstract})
    if wanted and _holds(checkpoint, wanted):
        return unflatten(checkpoint.read(wanted))["fp8"]
    if any(name.startswith("fp8/") for name in checkpoint.tensors):
        logger.info("The FP8 scales in %s are for other FP8 or fusion settings, and are left aside.", checkpoint.path)
    return None
