"""Gives `eval` and `infer` the loss, template, columns, labels and lengths that their checkpoint was trained with."""

from collections.abc import Mapping
from typing import Any

import gin

from t5x_te.checkpoints.opening import peek_hf_settings
from t5x_te.checkpoints.task_record import as_gin, ignores_instructions, recorded_fields, recorded_macros, recorded_task
from t5x_te.config.configurables.checkpoints import RestoreCheckpointConfig
from t5x_te.config.configurables.losses import fields_of
from t5x_te.config.rebinding import rebind
from t5x_te.config.statements import Config, Key, Reference
from t5x_te.data.fields import PAIR, Fields
from t5x_te.tasks import ranking


def apply_trained_task(config: Config) -> list[str]:
    """Binds each recorded macro that the user has not set, so that config.gin has it too. Returns summary lines.

    Comes once gin has parsed `config`, as the checkpoint's path may be any expression.
    """
    _decode_to_the_users_target_length(config)
    restore: RestoreCheckpointConfig = gin.get_configurable("utils.RestoreCheckpointConfig")()
    path = restore.optional_path("CHECKPOINT_PATH")
    hf_settings = peek_hf_settings(path) if path else {}
    ignore_instruction = Key("", "tasks.TextToText", "ignore_instruction")
    if ignores_instructions(hf_settings) and ignore_instruction not in config.bindings:
        gin.bind_parameter(str(ignore_instruction), True)
    record = recorded_task(hf_settings)
    task = config.macro_value("MIXTURE_OR_TASK_NAME")
    kind = task.name.rpartition(".")[2] if isinstance(task, Reference) else ""
    macros = recorded_macros(hf_settings)
    if (kind, record.get("kind")) == ("TextToText", "Mixture"):
        macros = {"LOSS": macros["LOSS"]} if "LOSS" in macros else {}
    elif kind != record.get("kind"):
        return []
    trained = recorded_fields(hf_settings)
    fields = _fields_read(config, trained)
    macros = _usable_with(fields, trained, macros)
    applied = {}
    for name, value in sorted(macros.items(), key=lambda macro: macro[0] == "COLUMNS"):
        if name == "COLUMNS" and record["kind"] == "TextToText":
            value = _columns_read(config, fields, value) or None
        if _bind_unless_set(config, name, value):
            applied[name] = value
    return [f"As the checkpoint was trained: {as_gin(applied)}"] if applied else []


def _fields_read(config: Config, trained: Fields) -> Fields:
    """Those of the LOSS that the user has named, or else the checkpoint's."""
    binding = config.bindings.get(Key.macro("LOSS"))
    if binding and binding.shipped:
        return trained
    loss = config.macro_value("LOSS")
    return fields_of(loss) if isinstance(loss, str) else PAIR


def _usable_with(fields: Fields, trained: Fields, macros: Mapping[str, Any]) -> dict[str, Any]:
    """The recorded macros less those that are only for the data of another loss."""
    unusable = [] if fields.has_usual_targets else ["TARGET_TEMPLATE", "LABELS", "LIST_TARGETS"]
    has_document = f"{{{ranking.DOCUMENT}}}" in macros.get("TEMPLATE", "")
    template_suits = has_document if fields.are_candidates else not trained.are_candidates
    if not template_suits:
        unusable.append("TEMPLATE")
    return {name: value for name, value in macros.items() if name not in unusable}


def _columns_read(config: Config, fields: Fields, columns: Mapping[str, Any]) -> dict[str, Any]:
    """The user's own template or loss may have other fields than those that the recorded columns were for."""
    template = config.macro_value("TEMPLATE") or (ranking.TEMPLATE if fields.are_candidates else "{inputs}")
    targets = config.macro_value("TARGET_TEMPLATE") or "".join(f"{{{field}}}" for field in fields.targets)
    return {field: column for field, column in columns.items() if f"{{{field}}}" in f"{template}{targets}"}


def _decode_to_the_users_target_length(config: Config) -> None:
    """A target length that the user has set comes before the length in the model's generation config."""
    macros = [config.bindings.get(Key.macro(name)) for name in ("TARGET_LENGTH", "TASK_FEATURE_LENGTHS")]
    lengths = config.macro_value("TASK_FEATURE_LENGTHS")
    is_the_users = any(binding and not binding.shipped for binding in macros)
    if is_the_users and isinstance(lengths, dict) and config.macro_value("USE_GENERATION_CONFIG"):
        length = config.expand(lengths.get("targets"))
        if isinstance(length, int) and length > 0:
            _bind_unless_set(config, "MAX_DECODE_LENGTH", length)


def _bind_unless_set(config: Config, macro: str, value: Any) -> bool:
    """Whether the macro has changed, which it does only if the run uses it and the user has not set it."""
    binding = config.bindings.get(Key.macro(macro))
    if not binding or not binding.shipped or binding.value == value:
        return False
    rebind(config, macro, value)
    return True
