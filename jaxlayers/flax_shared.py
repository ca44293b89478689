"""What the NNX and the Linen modules have in common."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jaxlayers.reindex import batch_reindex


class Held:
    """Hides a value from Flax, which would trace its arrays or freeze its dicts and lists.

    Two are equal if they hold the same object, so changing that object compiles nothing anew.
    """

    def __init__(self, value: Any) -> None:
        self.value: Any = value.value if isinstance(value, Held) else value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Held) and other.value is self.value

    def __hash__(self) -> int:
        return id(self.value)

    def __repr__(self) -> str:
        if self.value is None:
            return "None"
        if hasattr(self.value, "shape"):
            return f"<array of shape {self.value.shape}>"
        return getattr(self.value, "__name__", f"<{type(self.value).__name__}>")


def keywords(function: Callable[..., Any]) -> list[str]:
    """Returns the names of the options of `function`: its keyword-only parameters."""
    return inspect.getfullargspec(function).kwonlyargs


def look_up(table: jax.Array, ids: jax.Array, dtype: Any, **options: Any) -> jax.Array:
    """Gathers embeddings before it casts them, so that the gradient is never rounded to `dtype`."""
    floating = dtype is not None and jnp.issubdtype(dtype, jnp.floating)
    return batch_reindex(table, ids, dtype=dtype if floating else None, **options)


def is_random(options: Mapping[str, Any]) -> bool:
    """Whether `transform_images` would use a key with these options."""
    ranges = (options.get(name) for name in ("crop", "contrast", "saturation", "gamma"))
    switches = (options.get(name) for name in ("mirror", "brightness"))
    return any(switches) or any(value is not None for value in ranges)
