"""A run's teacher or reference: opened, checked against the model that trains, and read onto the devices."""

import dataclasses
import os

from jax.sharding import Mesh

from t5x_te.checkpoints.adapters import merged
from t5x_te.checkpoints.info import RunInfo
from t5x_te.checkpoints.matching import check_vocabulary, for_architecture, trained_scaling
from t5x_te.checkpoints.opening import open_checkpoint, peek_architecture
from t5x_te.checkpoints.source import Checkpoint, DamagedCheckpointError
from t5x_te.data.vocabulary import Vocabulary
from t5x_te.errors import UserError
from t5x_te.model.architecture import Architecture
from t5x_te.model.model import Model
from t5x_te.model.parameters import Tree, count_parameters, unflatten
from t5x_te.runs.resolving import resolve
from t5x_te.runs.settings import TrainRun
from t5x_te.runs.train.setup import ReferenceShape, is_same_path, open_as_initial
from t5x_te.training.freezing import arrange_frozen, frozen_targets
from t5x_te.training.reference import factor_targets, shares_base


def open_reference(
    run: TrainRun, start: Checkpoint | None, saved: RunInfo | None, architecture: Architecture, vocabulary: Vocabulary
) -> Checkpoint | None:
    """The checkpoint that the loss compares with, if it has one.

    Args:
      start: The checkpoint that the run starts from, with any tokens added.
      saved: Its info, if it is the run's own.
    """
    if run.loss.compares_with is None:
        return None
    if run.reference_checkpoint:
        return _open_named(run, run.reference_checkpoint, vocabulary)
    if saved is not None:
        return _reopen_initial(run, saved)
    if start is None:
        raise UserError(
            "The loss compares with a reference model, by default the initial checkpoint, and this run starts from "
            "none. Set INITIAL_CHECKPOINT_PATH or REFERENCE_CHECKPOINT_PATH."
        )
    return for_architecture(start, architecture)


def _open_named(run: TrainRun, path: str, vocabulary: Vocabulary) -> Checkpoint:
    role = run.loss.compares_with
    try:
        checkpoint = open_checkpoint(path)
    except UserError as error:
        raise UserError(f"{run.reference_macro} cannot be opened. {error}") from error
    theirs = checkpoint.architecture
    if not theirs.num_decoder_layers:
        raise UserError(f"The {role} {path} is an encoder alone. Give {run.reference_macro} a model with a decoder.")
    if not _has_vocabulary(checkpoint, vocabulary):
        added = " and the same ADD_TOKENS" if run.model.add_tokens else ""
        raise UserError(
            f"The {role} {path} has another vocabulary than the model that trains, so their token ids mean different "
            f"text. Give {run.reference_macro} a model with the same tokenizer{added}."
            + (" Any teacher can write targets with `infer`, to train on as usual." if role == "teacher" else "")
        )
    if checkpoint.doubts_scaling:
        raise UserError(
            f"The {role} {path} is a T5X checkpoint, which does not record scale_attn_logits. Record it with "
            f"`convert --to native`, and give {run.reference_macro} the result."
        )
    architecture = dataclasses.replace(theirs, scale_attn_logits=trained_scaling(checkpoint, None))
    return for_architecture(checkpoint, architecture.with_special_ids(vocabulary.special_ids))


def _has_vocabulary(checkpoint: Checkpoint, vocabulary: Vocabulary) -> bool:
    """Of a checkpoint with no tokenizer, only the size of the embedding can tell."""
    architecture = checkpoint.architecture
    if architecture.vocab_size < vocabulary.size:
        return False
    if checkpoint.kind != "t5x" and architecture.special_ids != vocabulary.special_ids:
        return False
    try:
        check_vocabulary(checkpoint, vocabulary)
    except UserError:
        return False
    return True


def _reopen_initial(run: TrainRun, saved: RunInfo) -> Checkpoint:
    """The reference of a resumed run is still the model that it began from, even if its own folder is given."""
    path = run.initial_checkpoint
    if not path or is_same_path(path, run.model_dir):
        path = saved.initial_checkpoint
    advice = "Give INITIAL_CHECKPOINT_PATH or REFERENCE_CHECKPOINT_PATH the model that the run began from."
    if path is None:
        raise UserError(f"The run in {run.model_dir} needs its reference model to go on. {advice}")
    try:
        opened = open_as_initial(run, path)
    except UserError as error:
        raise UserError(f"The run in {run.model_dir} needs its reference model to go on. {advice} {error}") from error
    architecture, _, checkpoint = resolve(run.model, opened, run.train_data, may_grow=True)
    assert checkpoint is not None
    return for_architecture(checkpoint, architecture)


def shape_of(
    reference: Checkpoint, start: Checkpoint | None, run: TrainRun, architecture: Architecture
) -> ReferenceShape:
    """Under LoRA, a reference with the same base holds only its own adapters, and the tables that the run trains."""
    is_on_same_base = start is not None and _base_path(reference) == _base_path(start)
    replaces_a_frozen_table = run.tuning != run.tuning.also_saving(reference.base.replaced if reference.base else ())
    can_share = is_on_same_base and reference.architecture == architecture and not replaces_a_frozen_table
    if run.tuning.lora_rank and can_share:
        return ReferenceShape(architecture, shares_base=True, lora=reference.lora)
    return ReferenceShape(reference.architecture)


def planned_shape(run: TrainRun) -> ReferenceShape | None:
    """`shape_of` without reading weights. None where the reference is the initial checkpoint."""
    if run.reference_checkpoint is None:
        return None
    if run.reference_checkpoint == run.initial_checkpoint and run.initial_layers is None:
        return None
    return ReferenceShape(peek_architecture(run.reference_checkpoint))


def _base_path(checkpoint: Checkpoint) -> str:
    return os.path.realpath(checkpoint.base.name if checkpoint.base else checkpoint.path)


def read_reference(reference: Model | None, checkpoint: Checkpoint | None, mesh: Mesh) -> Tree:
    """`TrainState.reference`."""
    if reference is None or checkpoint is None:
        return {}
    if not reference.lora:
        checkpoint = merged(checkpoint)
    targets = frozen_targets(reference, mesh) | factor_targets(reference, mesh)
    try:
        tensors = checkpoint.read({f"params/{name}": target for name, target in targets.items()})
    except DamagedCheckpointError as error:  # It must not pass for damage to the run's own checkpoint.
        raise UserError(str(error)) from error
    params = {name: tensors.pop(f"params/{name}") for name in targets}
    frozen = arrange_frozen(reference, mesh, params)
    return {"frozen": frozen, "factors": unflatten(params)}


def describe_reference(role: str, reference: Model, checkpoint: Checkpoint) -> str:
    """A line of the start-up summary."""
    if shares_base(reference):
        return f"{role.capitalize()}: {checkpoint.path}, which shares its weights with the base of LoRA"
    size = count_parameters(reference.architecture) / 1e6
    return f"{role.capitalize()}: {checkpoint.path}, {size:,.1f}M parameters, frozen in {reference.options.dtype}"
