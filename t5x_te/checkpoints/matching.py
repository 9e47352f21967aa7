"""Fits a checkpoint to the model that is to use it."""

import dataclasses
import logging
import math
from typing import Any

import jax
import jax.numpy as jnp

from t5x_te.checkpoints.adapters import merged
from t5x_te.checkpoints.source import Checkpoint, check_shapes
from t5x_te.data.vocabulary import Vocabulary
from t5x_te.errors import UserError
from t5x_te.model.architecture import SPECIAL_IDS, Architecture
from t5x_te.model.lora import factor_specs
from t5x_te.model.parameters import Tree, flatten, parameter_specs, unflatten

logger = logging.getLogger(__name__)

# When a weight is multiplied by f its gradient is divided by f. The power of f that each kind of tensor takes:
_POWERS = {"params": 1, "ema": 1, "mu": -1, "trace": -1, "momentum": -1, "nu": -2, "v": -2, "v_row": -2, "v_col": -2}

_MOST_SPARE_ROWS = 256  # Embeddings are rounded up to a multiple of 128, and may have room for sentinels.
_FEWEST_PUBLIC_STEPS = 900_000  # Google's T5X checkpoints are of about step 1,000,000 or later.

_ADVICE = "Use the model file that matches it, or gin_configs/models/from_checkpoint.gin."


def check_architecture(checkpoint: Checkpoint, architecture: Architecture) -> None:
    """Raises unless the checkpoint holds exactly this model's weights. `scale_attn_logits` may differ."""
    theirs = checkpoint.architecture.to_json()
    ours = architecture.to_json()
    free = {"scale_attn_logits", *SPECIAL_IDS, *checkpoint.assumed}
    if len(theirs["mlp_activations"]) != len(ours["mlp_activations"]):
        free.discard("mlp_activations")
    differences = [
        f"{name} is {theirs[name]} there and {ours[name]} here"
        for name in ours
        if name not in free and theirs[name] != ours[name]
    ]
    if differences:
        raise UserError(
            f"The checkpoint {checkpoint.path} has another architecture: {'; '.join(differences)}. {_ADVICE}"
        )
    expected = parameter_specs(architecture) | factor_specs(checkpoint.lora, architecture)
    check_shapes(checkpoint.path, checkpoint.params, expected, _ADVICE)


def check_vocabulary(checkpoint: Checkpoint, vocabulary: Vocabulary, spare_rows_advice: str | None = "") -> None:
    """Raises if the weights show signs of having been trained with another vocabulary.

    Args:
      spare_rows_advice: How the user can say that the embedding has many rows to spare. None if they have said so.
    """
    rows = checkpoint.architecture.vocab_size
    eos_id = checkpoint.architecture.eos_id
    advice = ""
    if checkpoint.vocabulary is not None:
        if checkpoint.vocabulary.extends(vocabulary):
            return
        sign = "it has another of its own"
    elif checkpoint.kind == "hf" and vocabulary.eos_id != eos_id:
        sign = f"the model ends a text with id {eos_id}, and the vocabulary with {vocabulary.eos_id}"
    elif rows - vocabulary.size > _MOST_SPARE_ROWS and spare_rows_advice is not None:
        sign = f"it has {vocabulary.size:,} ids for {rows:,} rows"
        advice = spare_rows_advice
    else:
        return
    raise UserError(
        f"{vocabulary!r} does not belong to {checkpoint.path}: {sign}. Give the vocabulary that the weights were "
        f"trained with, as with any other they write nonsense. {advice}".rstrip()
    )


def trained_scaling(checkpoint: Checkpoint, stated: bool | None, is_inherited: bool = False) -> bool:
    """The `scale_attn_logits` to use the weights with. Raises where T5X's files leave it in doubt or contradict it.

    Args:
      stated: The config's. None takes the weights' own.
      is_inherited: It came with a config for T5X, and is not the user's word on these weights.
    """
    if "scale_attn_logits" not in checkpoint.assumed:
        return checkpoint.architecture.scale_attn_logits if stated is None else stated
    unrecorded = f"The T5X checkpoint {checkpoint.path} does not record scale_attn_logits, and the wrong value ruins it"
    if stated is None and checkpoint.doubts_scaling:
        raise UserError(
            f"{unrecorded}. Set SCALE_ATTN_LOGITS=True if it was trained by NVIDIA's AdamW recipe (adamw_opt.gin), as "
            "it seems to be, and else False. In `load` and `convert` the setting is scale_attn_logits."
        )
    if stated and not checkpoint.doubts_scaling:
        has_adafactor_state = any(name.startswith("optimizer/v_row/") for name in checkpoint.tensors)
        if has_adafactor_state and checkpoint.step >= _FEWEST_PUBLIC_STEPS:
            raise UserError(
                f"{unrecorded}. It is on here, but Adafactor has trained these weights for {checkpoint.step:,} steps, "
                "like the public ones, which have it off. Set T5Config.scale_attn_logits=False. If they do have it "
                "on, record that with `convert --to native --scale_attn_logits`."
            )
        if is_inherited:
            raise UserError(
                f"{unrecorded}. The gin files turn it on, but these weights do not seem to come from NVIDIA's AdamW "
                "recipe. Give --gin.T5Config.scale_attn_logits=False for public weights, or True if they were trained "
                "with it."
            )
    if stated is None:
        logger.info("T5X does not record scale_attn_logits. For %s it is off, as in public models.", checkpoint.path)
    return bool(stated)


def for_architecture(checkpoint: Checkpoint, architecture: Architecture) -> Checkpoint:
    """The same model and optimizer state as `architecture` needs them. What T5X does not record is taken from it."""
    check_architecture(checkpoint, architecture)
    wanted = architecture.scale_attn_logits
    if "scale_attn_logits" not in checkpoint.assumed and wanted != checkpoint.architecture.scale_attn_logits:
        _announce_folding(checkpoint, wanted)
        checkpoint = with_scaling(checkpoint, wanted)
    return dataclasses.replace(checkpoint, architecture=architecture, assumed=())


def with_scaling(checkpoint: Checkpoint, scale_attn_logits: bool) -> Checkpoint:
    """The same function under another `scale_attn_logits`: sqrt(head_dim) moves into or out of the query kernels."""
    if scale_attn_logits == checkpoint.architecture.scale_attn_logits:
        return checkpoint
    factor = math.sqrt(checkpoint.architecture.head_dim) ** (1 if scale_attn_logits else -1)
    stored = dict(checkpoint.stored)
    for name, tensor in checkpoint.stored.items():
        kind = name.removeprefix("optimizer/").split("/")[0]
        if name.endswith(("/query/kernel", "/query/lora_b")) and kind in _POWERS:
            stored[name] = tensor.scaled(factor ** _POWERS[kind])
    architecture = dataclasses.replace(checkpoint.architecture, scale_attn_logits=scale_attn_logits)
    return dataclasses.replace(checkpoint, architecture=architecture, stored=stored)


def _announce_folding(checkpoint: Checkpoint, wanted: bool) -> None:
    logger.info(
        "scale_attn_logits is %s, but %s was trained with it %s. Its query kernels are %s by sqrt(head_dim), so the "
        "model computes the same; training moves them at another relative rate.",
        *(("on", checkpoint.path, "off", "multiplied") if wanted else ("off", checkpoint.path, "on", "divided")),
    )


def load_params(
    checkpoint: Checkpoint, architecture: Architecture, shardings: Tree | None = None, dtype: Any = jnp.float32
) -> Tree:
    """The weights as a nested tree, with any adapters merged. `shardings` is a tree like it, or None for one device."""
    checkpoint = merged(for_architecture(checkpoint, architecture))
    placed = flatten(shardings) if shardings else {}
    targets = {
        f"params/{path}": jax.ShapeDtypeStruct(spec.shape, dtype, sharding=placed.get(path))
        for path, spec in parameter_specs(architecture).items()
    }
    return unflatten({name.removeprefix("params/"): value for name, value in checkpoint.read(targets).items()})
