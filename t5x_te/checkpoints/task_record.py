"""What a checkpoint records of the task that it was trained on, and the model card that gives it to readers.

The record is `{"kind": "TextToText", "macros": {"TEMPLATE": ..., "INPUT_LENGTH": ...}}`. It is kept among the settings
for Hugging Face's config.json, and so passes through every format and conversion. Whatever reads one from a
file passes it through `checked_record`.

`auto_lengths` lists the lengths that were only fitted to the training data. `ranking` says whose beam search the run
evaluated with, and that the checkpoint's generation config is the run's own. `reads_instructions` says that a column
`instruction` would have opened the inputs, as it did not in earlier releases.
"""

import dataclasses
import json
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NotRequired, TypedDict

from t5x_te import __version__
from t5x_te.checkpoints.source import Checkpoint, some
from t5x_te.data.fields import PAIR, PREFERENCE, RANKING, Fields
from t5x_te.model.parameters import count_parameters
from t5x_te.schema import fits_schema, require_schema
from t5x_te.tasks.dataset import Dataset

logger = logging.getLogger(__name__)

TASK_KEY = "t5x_te_task"
TASK_FILE = f"{TASK_KEY}.json"  # Beside a PEFT adapter, which has no config.json.
# The macros that decide a task's texts, with the task's argument and the words for each.
TEXT_MACROS = {
    "TEMPLATE": ("template", "Inputs, with `{column}` for a column's value"),
    "TARGET_TEMPLATE": ("target_template", "Targets"),
    "LIST_TARGETS": ("list_targets", "What a list of targets means"),
    "LABELS": ("labels", "Labels"),
    "COLUMNS": ("columns", "Columns"),
}
_FIELDS_BY_LOSS = {"dpo": PREFERENCE, "ranking": RANKING}
_LOSS_MACRO = {"LOSS": ("fields", "The loss, which decides the columns")}
_LENGTH_MACROS = {"INPUT_LENGTH": ("inputs", "Most input tokens"), "TARGET_LENGTH": ("targets", "Most target tokens")}
# All that a record may set. Other macros name modules to import, and files to read and write.
_MACRO_TYPES = {
    "LOSS": str,
    "LIST_TARGETS": str,
    "TEMPLATE": str,
    "TARGET_TEMPLATE": str,
    "LABELS": list | dict,
    "COLUMNS": dict[str, str | int],
    "INPUT_LENGTH": int,
    "TARGET_LENGTH": int,
}


class _Record(TypedDict):
    kind: str
    macros: dict
    auto_lengths: NotRequired[list[str]]
    ranking: NotRequired[str]
    reads_instructions: NotRequired[bool]


def task_record(data: Dataset) -> dict[str, Any]:
    texts = {macro: getattr(data.task, argument, None) for macro, (argument, _) in TEXT_MACROS.items()}
    lengths = {macro: (data.lengths or {}).get(feature) for macro, (feature, _) in _LENGTH_MACROS.items()}
    macros = json.loads(json.dumps(texts | lengths | {"LOSS": _loss_of(data.fields)}, default=str))
    auto_lengths = [macro for macro, (feature, _) in _LENGTH_MACROS.items() if feature in data.auto_lengths]
    return {
        "kind": type(data.task).__name__,
        "macros": _well_typed(macros),
        "auto_lengths": auto_lengths,
        "reads_instructions": not data.ignores_instructions,
    }


def _loss_of(fields: Fields) -> str | None:
    """The LOSS under which `eval` and `infer` read such data. None for pairs of texts."""
    texts = dataclasses.replace(fields, scalars=())
    return next((loss for loss, its_fields in _FIELDS_BY_LOSS.items() if its_fields == texts), None)


def checked_record(record: Any, file: str) -> dict[str, Any]:
    """A record that was read from `file`, with only the macros that a record may set."""
    require_schema(file, record, _Record, TASK_KEY)
    macros = record["macros"]
    if others := macros.keys() - _MACRO_TYPES.keys():
        allowed = ", ".join(_MACRO_TYPES)
        logger.warning("%s records %s, which is ignored. A checkpoint can set only %s.", file, some(others), allowed)
    # A user's own task may have had an attribute such as `labels` with another meaning, which is just left out.
    if record["kind"] == "TextToText":
        for name in sorted(macros.keys() & _MACRO_TYPES.keys()):
            require_schema(file, macros[name], _MACRO_TYPES[name], f"{TASK_KEY}.macros.{name}")
    known = {key: record[key] for key in _Record.__annotations__ if key in record}
    return known | {"macros": _well_typed(macros)}


def _well_typed(macros: Mapping[str, Any]) -> dict[str, Any]:
    return {name: macros[name] for name, expected in _MACRO_TYPES.items() if fits_schema(macros.get(name), expected)}


def with_task(hf_settings: Mapping[str, Any], record: Mapping[str, Any]) -> dict[str, Any]:
    return {**hf_settings, "config.json": hf_settings.get("config.json", {}) | {TASK_KEY: record}}


def recorded_task(hf_settings: Mapping[str, Any]) -> dict[str, Any]:
    """The task that the weights were trained on. Empty if they have no record of it."""
    return hf_settings.get("config.json", {}).get(TASK_KEY, {})


def recorded_macros(hf_settings: Mapping[str, Any]) -> dict[str, Any]:
    """The macros for a later use of the weights. A length that was fitted to the training data does not bind it."""
    record = recorded_task(hf_settings)
    fitted = [macro for macro in _LENGTH_MACROS if macro in record.get("auto_lengths", ())]
    return record.get("macros", {}) | dict.fromkeys(fitted, "auto")


def recorded_fields(hf_settings: Mapping[str, Any]) -> Fields:
    """The texts that the weights were trained on, beside the inputs."""
    return _FIELDS_BY_LOSS.get(recorded_macros(hf_settings).get("LOSS", ""), PAIR)


def ignores_instructions(hf_settings: Mapping[str, Any]) -> bool:
    """Whether the weights were trained on pairs of texts for which a column `instruction` was not read."""
    record = recorded_task(hf_settings)
    return record.get("kind") in ("TextToText", "Mixture") and not record.get("reads_instructions")


def as_gin(macros: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={value!r}" for name, value in macros.items())


def write_model_card(checkpoint: Checkpoint, folder: Path) -> None:
    arch = checkpoint.architecture
    macros = recorded_macros(checkpoint.hf_settings)
    library, kind = ("peft", "A LoRA adapter for a") if checkpoint.lora else ("transformers", "A")
    lines = [
        *("---", f"library_name: {library}", "tags: [t5, t5x_te]", "---", ""),
        f"{kind} T5 of {count_parameters(arch) / 1e6:,.1f}M parameters, with {arch.num_encoder_layers}+"
        f"{arch.num_decoder_layers} layers of width {arch.emb_dim}, exported by t5x_te {__version__} from step "
        f"{checkpoint.step:,}.",
    ]
    if macros:
        lines += ["", "## Trained with", "", "Give it inputs in the same form.", "", "```python"]
        for macro, (_, words) in (_LOSS_MACRO | TEXT_MACROS | _LENGTH_MACROS).items():
            lines += [f"{macro} = {macros[macro]!r}  # {words}"] if macro in macros else []
        lines.append("```")
    if checkpoint.lora:
        lines += ["", "PEFT decodes as the base does. To decode as this adapter was evaluated, give `generate` the"]
        lines.append("argument `generation_config=GenerationConfig.from_pretrained(THIS_ADAPTER)`.")
    (folder / "README.md").write_text("\n".join(lines) + "\n", encoding="utf-8")
