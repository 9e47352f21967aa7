"""Defaults of a training run that depend on its other settings, or on the release that began it."""

import math
from pathlib import Path
from typing import Any

import gin

from t5x_te.checkpoints.upgrade import kept_defaults
from t5x_te.config.rebinding import rebind
from t5x_te.config.statements import Config, Key, Reference
from t5x_te.errors import require_number
from t5x_te.training.losses import CrossEntropy

_FINETUNING_RATE = 3e-4
_MUON_PRETRAINING_RATE = 2e-2
_MUON_FINETUNING_RATE = 1e-3
_LORA_RATE = 2e-3  # at this alpha
_LORA_ALPHA = 32
_REFERENCE_RATE_FACTOR = 0.1  # Such a loss is to adjust a model that is already trained.


def apply_run_defaults(config: Config) -> dict[str, Any]:
    """Rebinds the macros concerned, so that config.gin has them too. Returns the run's `kept_defaults`.

    Comes once gin has parsed `config`.
    """
    model_dir = config.macro_value("MODEL_DIR")
    kept = kept_defaults(Path(model_dir).expanduser()) if isinstance(model_dir, str) else {}
    restored = []
    for name, value in kept.items():
        binding = config.bindings.get(Key.macro(name))
        if binding and binding.shipped and not binding.typed and binding.value != value:
            rebind(config, name, value)
            restored.append(f"{name}={value!r}")
    if restored:
        config.notes.append(f"As when an earlier release began this run: {' '.join(restored)}")
    has_reference = _has_reference(config)
    if config.macro_value("LEARNING_RATE") == "auto":
        rate = _learning_rate(config) * (_REFERENCE_RATE_FACTOR if has_reference else 1)
        rebind(config, "LEARNING_RATE", float(f"{rate:.2g}"))
    dropout = config.bindings.get(Key.macro("DROPOUT_RATE"))
    if has_reference and dropout and dropout.shipped and not dropout.typed and dropout.value:
        rebind(config, "DROPOUT_RATE", 0.0)
        config.notes.append("Dropout: off, as the loss would take its noise for a difference from the reference")
    return kept


def _has_reference(config: Config) -> bool:
    """Whether the loss measures how far the model has moved from a reference, as DPO does."""
    if Key("", "trainer.LossChoice", "loss") not in config.bindings:
        return False
    choice = gin.get_configurable("trainer.LossChoice")()
    return choice.build(CrossEntropy()).compares_with == "reference"


def _learning_rate(config: Config) -> float:
    """An adapter is the product of two factors, each of which moves at the learning rate, and of its alpha."""
    if not config.macro_value("LORA_RANK"):
        return _rate_without_lora(config)
    alpha = config.macro_value("LORA_ALPHA")
    require_number("LORA_ALPHA", alpha, minimum=1e-6)
    return float(f"{_LORA_RATE * math.sqrt(_LORA_ALPHA / alpha):.2g}")


def _rate_without_lora(config: Config) -> float:
    """Muon's steps are relative to each weight's size, so its rates are higher than AdamW's."""
    optimizer = config.macro_value("OPTIMIZER")
    if not (isinstance(optimizer, Reference) and optimizer.name in ("optimizers.Muon", "Muon")):
        return _FINETUNING_RATE
    return _MUON_FINETUNING_RATE if config.macro_value("INITIAL_CHECKPOINT_PATH") else _MUON_PRETRAINING_RATE
