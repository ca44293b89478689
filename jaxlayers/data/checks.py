"""Checks of arguments and saved states."""

import operator
from collections.abc import Mapping
from typing import Any, Literal, get_args

import numpy as np

STATE_VERSION = 1

LastBatch = Literal["drop", "keep", "pad"]


def integer(name: str, value: Any, minimum: int) -> int:
    """Returns `value` as a Python integer, which must not be below `minimum`."""
    if isinstance(value, bool) or not hasattr(value, "__index__") or np.ndim(value):
        raise TypeError(f"{name} must be an integer, but got {value!r}.")
    if value < minimum:
        raise ValueError(f"{name} must be at least {minimum}, but got {value}.")
    return operator.index(value)


def last_batch(value: str) -> None:
    """Refuses an unknown way to end."""
    if value not in get_args(LastBatch):
        raise ValueError(f"last_batch must be 'drop', 'keep' or 'pad', but got {value!r}.")


def state(value: Any, keys: set[str], owner: str) -> None:
    """Checks that `value` is a state in a known format, as `owner` writes it."""
    if isinstance(value, Mapping) and value.get("version", STATE_VERSION) != STATE_VERSION:
        raise ValueError(
            f"The state has format version {value['version']!r} but this release reads version "
            f"{STATE_VERSION}; upgrade jaxlayers."
        )
    if not isinstance(value, Mapping) or not keys <= value.keys():
        raise ValueError(
            f"Expected what get_state() of {owner} returns, a dict with the keys {sorted(keys)}, "
            f"but got {value!r}."
        )
