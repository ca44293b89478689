"""Checks indices, applies `mode`, and converts them to the one dtype that the primitives take.

The primitives take int32 ids, or int64 for a table of about 2**31 rows or more, and they fill or
drop any id out of range. Every other mode is applied here first. For a table of 4 rows, the ids
[1, -1, 6] become:

    "clip"           [1, 0, 3]
    "wrap"           [1, 3, 2]
    "fill"           [1, -1, 6], unchanged
    None, "raise"    an IndexError from `bounds.py` (with None, only if the ids are not traced)
"""

import functools
from collections.abc import Sequence
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxlayers.reindex import bounds

Mode = Literal["raise", "fill", "drop", "clip", "wrap", "promise_in_bounds"]
Indices = ArrayLike | Sequence[Any]
Ids = jax.Array | np.ndarray

_MODES: dict[object, Mode | None] = {
    None: None,
    **{mode: mode for mode in get_args(Mode)},
    "drop": "fill",
    lax.GatherScatterMode.FILL_OR_DROP: "fill",
    lax.GatherScatterMode.CLIP: "clip",
    lax.GatherScatterMode.PROMISE_IN_BOUNDS: "promise_in_bounds",
}
_INT32, _INT64 = np.dtype(np.int32), np.dtype(np.int64)


def as_mode(mode: object) -> Mode | None:
    """Returns the canonical name of a mode: "drop" and JAX's enum values are aliases."""
    try:
        return _MODES[mode]
    except (KeyError, TypeError):
        raise ValueError(f"mode must be None or one of {get_args(Mode)}, got {mode!r}.") from None


def marks_bad_rows(mode: Mode | None) -> bool:
    """Whether, in this mode, an index out of range gives a row of NaN instead of being ignored."""
    return mode in (None, "promise_in_bounds")


def index_dtype(*sizes: int) -> np.dtype:
    """Returns the dtype of ids for tables of these lengths: int32, or int64 if one is too long."""
    for size in sizes:
        if not jax.export.is_symbolic_dim(size) and size >= 2**31 - 1:
            if jax.enable_x64.value:
                return _INT64
            raise ValueError(
                f"Indexing {size:,} rows needs 64-bit indices, which JAX has turned off; "
                "call jax.config.update('jax_enable_x64', True)."
            )
    return _INT32


def as_indices(indices: Indices, name: str) -> Ids:
    """Returns `indices` as an array of integers, or raises a TypeError.

    Data on the host stays in NumPy, because converting it to JAX could truncate 64-bit ids.
    """
    if not isinstance(indices, np.ndarray | jax.Array):
        if hasattr(type(indices), "segment_ids"):
            raise TypeError(
                f"{name} must be integers, got {indices!r}, which cannot stand in for this "
                "argument; pass its .indices or .segment_ids."
            )
        if isinstance(indices, list | tuple | range) and not jax.tree.leaves(list(indices)):
            indices = np.asarray(indices, np.int32)
        elif any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(indices)):
            indices = jnp.asarray(indices)
        else:
            indices = np.asarray(indices)
    if isinstance(indices, np.ndarray):
        if np.ma.is_masked(indices):
            raise TypeError(f"{name} has masked values; use .filled(-1) and mode='fill'.")
        indices = np.asarray(indices)
    if indices.dtype != _INT32 and not jnp.issubdtype(indices.dtype, jnp.integer):
        remedy = "use jnp.nonzero on a mask" if indices.dtype == bool else "cast with .astype(int)"
        raise TypeError(f"{name} must be integers, got {indices.dtype}; {remedy}.")
    return indices


def is_known(ids: Ids) -> bool:
    """Whether the values can be read now: they are not traced, and all are on this host."""
    if isinstance(ids, np.ndarray):
        return True
    return not isinstance(ids, jax.core.Tracer) and ids.is_fully_addressable


def resolve(ids: Ids, size: int, mode: Mode | None, name: str) -> jax.Array:
    """Checks, clips or wraps the ids with `apply_mode`, and returns them as a JAX array."""
    ids = apply_mode(ids, size, mode, name)
    return ids if isinstance(ids, jax.Array) else jnp.asarray(ids)


def apply_mode(ids: Ids, size: int, mode: Mode | None, name: str) -> Ids:
    """Checks, clips or wraps the ids as `mode` says, and converts them to `index_dtype(size)`.

    If an id is still out of range afterwards, a gather returns its fill value and a sum skips the
    entry. If the mode changes nothing and the dtype is already right, `ids` itself is returned.
    `edges.usable_order` relies on that to tell whether the sort order stored in an `Edges` object
    still matches the ids.
    """
    dtype = index_dtype(size)
    if mode in ("clip", "wrap"):
        if size == 0 and ids.size:
            raise IndexError(
                f"mode={mode!r} found no row to {mode} {name} to: the axis has size 0."
            )
        return jnp.clip(narrow(ids, dtype), 0, size - 1) if mode == "clip" else _wrap(ids, size)
    narrowed = narrow(ids, dtype)
    if mode not in (None, "raise") or ids.size == 0:
        return narrowed
    if is_known(ids) and not jax.export.is_symbolic_dim(size):
        bounds.check_now(np.asarray(ids), size, name)
    elif mode == "raise":
        return narrowed + bounds.check_at_run_time(jnp.asarray(ids), narrowed, size, name)
    elif size != 0:
        bounds.show_to_checkify(narrowed, size)
    return narrowed


def narrow(ids: Ids, dtype: np.dtype) -> Ids:
    """Converts ids to `dtype`, clipping any that do not fit to the limits of `dtype`.

    A plain cast would wrap around, and could turn an id that is out of range into a valid id.
    """
    if ids.dtype != dtype:
        if limits := _limits(ids.dtype, dtype):
            ids = ids.clip(limits[0], limits[1])
        ids = ids.astype(dtype)
    return ids


@functools.cache
def _limits(have: np.dtype, want: np.dtype) -> tuple[np.integer, ...]:
    """Returns the range that the two dtypes have in common, or () if `want` holds all of `have`."""
    own, other = jnp.iinfo(have), jnp.iinfo(want)
    if own.max <= other.max:
        return ()
    return have.type(max(own.min, other.min)), have.type(other.max)


def narrow_for_any_mode(ids: Ids, size: int, dtype: np.dtype) -> Ids:
    """Converts ids to `dtype` before the mode is known, as `Edges` must.

    An id that `dtype` cannot hold is replaced by an id that is also outside `[0, size)` and has the
    same remainder modulo `size`. So `"wrap"` still finds the right row, and the other modes still
    see an id out of range.
    """
    narrowed, limits = narrow(ids, dtype), _limits(ids.dtype, dtype)
    if not limits:
        return narrowed
    remainder, where = _wrap(ids, size).astype(dtype), ids.__array_namespace__().where
    # An id that `dtype` cannot hold must stay outside `[0, size)` and keep its remainder modulo
    # `size`, for `mode="wrap"`. A positive one becomes `remainder + size`. A negative one, or one
    # for which that sum would overflow, becomes `remainder - size`.
    above = (ids > 0) & (remainder <= np.iinfo(dtype).max - size)
    fits = (limits[0] <= ids) & (ids <= limits[1])
    return where(fits, narrowed, where(above, remainder + size, remainder - size))


def _wrap(ids: Ids, size: int) -> Ids:
    dtype = index_dtype(size)
    if jnp.iinfo(ids.dtype).max < jnp.iinfo(dtype).max:
        ids = ids.astype(dtype)
    if jax.export.is_symbolic_dim(size):
        return narrow(jnp.asarray(ids) % size, dtype)
    return narrow(ids % ids.dtype.type(max(size, 1)), dtype)
