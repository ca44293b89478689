"""Checks of arguments, of saved states, and of the user's functions."""

import operator
from collections.abc import Callable, Mapping
from typing import Any, Literal, TypeVar, get_args

import numpy as np

STATE_VERSION = 1

# These limits are far above real use. They turn a typo into an error before it exhausts memory.
MOST_WORKERS = 256
MOST_BATCHES_AHEAD = 10_000
MOST_BATCHES_SENT = 1_000_000
MOST_PADDED_LENGTH = 1 << 24

LastBatch = Literal["drop", "keep", "pad"]
T = TypeVar("T")


def integer(name: str, value: Any, minimum: int, maximum: int | None = None) -> int:
    """Returns `value` as a Python integer, which must lie within the limits."""
    if type(value) is not int and (
        isinstance(value, bool) or not hasattr(value, "__index__") or np.ndim(value)
    ):
        raise TypeError(f"{name} must be an integer, but got {value!r}.")
    if value < minimum:
        raise ValueError(f"{name} must be at least {minimum}, but got {value}.")
    if maximum is not None and value > maximum:
        raise ValueError(f"{name} must be at most {maximum:,}, but got {value:,}.")
    return operator.index(value)


def lengths(name: str, value: int | Mapping[str, int]) -> int | dict[str, int]:
    """Checks and returns a length to pad to, or a dict of such lengths."""
    if not isinstance(value, Mapping):
        return integer(name, value, 1, MOST_PADDED_LENGTH)
    return {key: integer(f"{name}[{key!r}]", n, 1, MOST_PADDED_LENGTH) for key, n in value.items()}


def shard(value: tuple[int, int]) -> tuple[int, int]:
    """Checks `shard=(index, count)`, and returns it as Python integers."""
    if not isinstance(value, tuple | list) or len(value) != 2:
        raise TypeError(f"shard must be a pair (index, count), but got {value!r}.")
    index = integer("The shard's index", value[0], 0)
    count = integer("The shard's count", value[1], 1)
    if index >= count:
        raise ValueError(f"shard=(index, count) needs index < count, but got {value!r}.")
    return index, count


def last_batch(value: str, batch_size: int) -> None:
    """Checks the option `last_batch`, and that a batch is not too large to pad."""
    if value not in get_args(LastBatch):
        raise ValueError(f"last_batch must be 'drop', 'keep' or 'pad', but got {value!r}.")
    if value == "pad":
        integer("The size of a padded batch", batch_size, 1, MOST_PADDED_LENGTH)


def call(name: str, function: Callable[..., T], *arguments: object) -> T:
    """Calls a user's function, and turns any `StopIteration` from it into a `RuntimeError`.

    The calling loop would otherwise mistake the `StopIteration` for the end of the data.
    """
    try:
        return function(*arguments)
    except StopIteration as error:
        raise RuntimeError(f"{name} raised StopIteration.") from error


def same_settings(state: Mapping[str, object], settings: Mapping[str, object], owner: str) -> None:
    """Refuses a state that was saved with other settings."""
    for name, value in settings.items():
        if state[name] != value:
            raise ValueError(
                f"The state was saved with {name}={state[name]!r} but this {owner} has "
                f"{name}={value!r}, so other batches would follow. Resume with the same source "
                "and options."
            )


def state(value: object, keys: set[str], owner: str) -> None:
    """Checks that `value` is a saved state with the supported format version and all of `keys`.

    `owner` names, in the error, the kind of iterator whose state was expected.
    """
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
