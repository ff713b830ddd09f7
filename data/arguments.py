"""Checks the counts and the settings that users pass."""

import numbers
from typing import Any

from offrl.data.errors import OffrlError

LARGEST = 2**31 - 1


def whole_number(name: str, value: Any, least: int = 1) -> int:
    if (
        isinstance(value, bool)
        or not isinstance(value, numbers.Real)
        or not least <= float(value) <= LARGEST
        or value % 1
    ):
        raise OffrlError(f"{name} must be a whole number from {least} to {LARGEST:,}, not {value!r}.")
    return int(float(value))


def settings_dict(config: Any) -> dict[str, Any]:
    """From a mapping, a ConfigDict or None."""
    if config is not None and not hasattr(config, "items"):
        raise OffrlError(f"config must be a dict of settings, like {{'name': value}}, not {config!r}.")
    return {} if config is None else dict(config.items())
