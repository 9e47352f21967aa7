"""Changes a macro once gin has parsed the config, so that both the run and its config.gin have the new value."""

from typing import Any

import gin

from t5x_te.config.statements import Config, Key


def rebind(config: Config, macro: str, value: Any) -> None:
    key = Key.macro(macro)
    config.bindings[key] = config.bindings[key]._replace(value=value)
    gin.parse_config(f"{macro} = {value!r}")
