"""What the NNX and the Linen modules have in common."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxlayers.reindex import batch_reindex, check_options, gather_max, gather_sum
from jaxlayers.reindex.mesh_axes import Placement, place


class Held:
    """Hides a value from Flax, which would trace its arrays or freeze its dicts and lists.

    Two holders are equal if they hold the same object, so mutating that object causes no new
    compilation.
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
    """Returns the names of the arguments of `function` that a Flax module takes as options.

    These are its keyword-only arguments. `batch_reindex` also has options that may be passed by
    position, after `x` and `indices`. Its `out` is left out, because it can only be None.
    """
    spec = inspect.getfullargspec(function)
    positional = spec.args[2:] if function is batch_reindex else []
    return [name for name in positional + spec.kwonlyargs if name != "out"]


def check_table_options(options: Mapping[str, Any]) -> None:
    """Checks the options of `Embed` or `EmbedBag`, as far as that is possible without inputs."""
    if options.get("mode") in ("sum", "mean", "max"):
        raise ValueError(
            f"mode says what an id out of range does, got {options['mode']!r}, which is PyTorch's "
            "name of a reduction. An EmbedBag sums, unless you pass mean=True or max=True."
        )
    check_options({name: options.get(name) for name in ("mode", "implementation", "mean", "max")})
    for name in ("dtype", "param_dtype"):
        try:
            jnp.dtype(options.get(name))
        except TypeError:
            raise TypeError(
                f"{name} must be a dtype, such as jnp.bfloat16, got {options[name]!r}."
            ) from None


def look_up(
    function: Callable[..., jax.Array],
    table: jax.Array,
    dtype: DTypeLike | None,
    hook: Callable[[jax.Array], jax.Array] | None,
) -> jax.Array:
    """Applies a lookup `function` to a module's table, and gives a result in the module's `dtype`.

    `hook` applies the `promote_dtype` function that the user gave the module, or is None if the
    user gave none. As in Flax, the hook gets the whole table. Without a hook, only the rows that
    were read are cast to a floating `dtype`. That gives the same values as casting the table first,
    but the table's gradient is never rounded to `dtype`.
    """
    floating = dtype is not None and jnp.issubdtype(dtype, jnp.floating)
    if hook is not None:
        table = hook(table)
        # If the hook cast the table to `dtype`, the lookup is asked for a result in `dtype` too.
        # Otherwise an `EmbedBag`'s float32 weights would promote the result to float32.
        return function(table, dtype=dtype if floating and table.dtype == dtype else None)
    if dtype is None or floating:
        rows = function(table, dtype=dtype)
        return rows if dtype is None else rows.astype(dtype)
    return function(table.astype(dtype))


def reduce_bags(
    table: jax.Array,
    *,
    mean: bool,
    max: bool,
    weights: jax.Array | None,
    dtype: DTypeLike | None = None,
    out_sharding: Placement = None,
    **entries: Any,
) -> jax.Array:
    """Computes an `EmbedBag`. As in PyTorch, the maximum of an empty bag is 0."""
    if not max:
        options: dict[str, Any] = {"dtype": dtype, "out_sharding": out_sharding}
        return gather_sum(table, weights=weights, mean=mean, **options, **entries)
    if weights is not None:
        raise ValueError("EmbedBag has max=True, which takes no weights; leave them out.")
    maxima = gather_max(table, empty=0, **entries)
    return place(maxima if dtype is None else maxima.astype(dtype), out_sharding)


def is_random(options: Mapping[str, Any]) -> bool:
    """Whether these options make `transform_images` random, so that it needs a random key."""
    ranges = (options.get(name) for name in ("crop", "contrast", "saturation", "gamma"))
    switches = (options.get(name) for name in ("mirror", "brightness"))
    return any(switches) or any(value is not None for value in ranges)
