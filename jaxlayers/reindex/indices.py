"""Checks indices, applies `mode`, and converts them to the one dtype that the primitives take."""

from collections.abc import Sequence
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.buffer_callback import buffer_callback
from jax.typing import ArrayLike

Mode = Literal["raise", "fill", "clip"]
Indices = ArrayLike | Sequence[Any]


def index_dtype(size: int) -> np.dtype:
    """Returns the signed dtype that holds every value from -1 to `size`."""
    if jax.export.is_symbolic_dim(size) or size < np.iinfo(np.int32).max:
        return np.dtype(np.int32)
    if not jax.enable_x64.value:
        raise ValueError(
            f"Indexing {size:,} rows needs 64-bit indices, which JAX has turned off; "
            "call jax.config.update('jax_enable_x64', True)."
        )
    return np.dtype(np.int64)


def as_indices(indices: Indices, name: str) -> jax.Array | np.ndarray:
    """Returns an integer array, in NumPy if it was on the host, where 64 bits survive."""
    if not isinstance(indices, jax.Array):
        if isinstance(indices, list | tuple | range) and not jax.tree.leaves(list(indices)):
            indices = np.asarray(indices, np.int32)
        elif any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(indices)):
            indices = jnp.asarray(indices)
        else:
            indices = np.asarray(indices)
    if not jnp.issubdtype(indices.dtype, jnp.integer):
        remedy = "use jnp.nonzero on a mask" if indices.dtype == bool else "cast with .astype(int)"
        raise TypeError(f"{name} must be integers, got {indices.dtype}; {remedy}.")
    return indices


def resolve(ids: jax.Array | np.ndarray, size: int, mode: Mode | None, name: str) -> jax.Array:
    """Returns ids of `index_dtype(size)` that are out of range only where a row is filled."""
    if mode is not None and mode not in get_args(Mode):
        raise ValueError(f"mode must be None or one of {get_args(Mode)}, got {mode!r}.")
    if mode == "clip" and size == 0 and ids.size:
        raise IndexError(f"mode='clip' found no row to clip {name} to: the axis has size 0.")
    known = _is_known(ids) and not jax.export.is_symbolic_dim(size)
    if known and mode in (None, "raise"):
        _check_now(np.asarray(ids), size, name)

    narrowed = _narrow(ids, index_dtype(size))
    if mode == "clip":
        return jnp.clip(narrowed, 0, size - 1)
    if known or mode == "fill" or ids.size == 0:
        return narrowed
    if mode == "raise":
        return narrowed + _check_at_run_time(jnp.asarray(ids), narrowed, size, name)
    if size != 0:
        # checkify cannot see into the primitives. It checks this gather, which XLA then removes.
        _unused_gather(narrowed, size)
    return narrowed


def _is_known(ids: jax.Array | np.ndarray) -> bool:
    if isinstance(ids, np.ndarray):
        return True
    return not isinstance(ids, jax.core.Tracer) and ids.is_fully_addressable


def _narrow(ids: jax.Array | np.ndarray, dtype: np.dtype) -> jax.Array:
    """Converts with saturation: an id that wrapped around could land in range."""
    have, want = jnp.iinfo(ids.dtype), jnp.iinfo(dtype)
    if have.max > want.max:
        ids = ids.clip(ids.dtype.type(max(have.min, want.min)), ids.dtype.type(want.max))
    return jnp.asarray(ids if ids.dtype == dtype else ids.astype(dtype))


def _unused_gather(ids: jax.Array, size: int) -> None:
    extremes = jnp.stack([ids.min(), ids.max()])
    jnp.zeros(size, bool).at[extremes].get(wrap_negative_indices=False)


def _check_now(ids: np.ndarray, size: int, name: str) -> None:
    if ids.size and not 0 <= int(ids.min()) <= int(ids.max()) < size:
        position = int(np.argmax((ids < 0) | (ids >= size)))
        raise _out_of_range(name, ids.shape, position, ids.flat[position], size)


def _out_of_range(
    name: str, shape: tuple[int, ...], position: int, value: Any, size: int
) -> IndexError:
    where = ", ".join(map(str, np.unravel_index(position, shape)))
    return IndexError(
        f"{name}{f'[{where}]' if shape else ''} is {value}, outside [0, {size}) for an axis of "
        f"size {size}. Negative indices do not wrap. Use mode='fill' for padding, or mode='clip'."
    )


def _check_at_run_time(ids: jax.Array, narrowed: jax.Array, size: int, name: str) -> jax.Array:
    """Returns a zero, which the ids must depend on for the check to be kept."""
    bad = (narrowed < 0) | (narrowed >= size)
    found = bad.any()
    position = _first(bad)
    value = jnp.where(position == _positions(bad), ids, 0).sum(dtype=ids.dtype)
    report = found, position, value
    # A device that failed alone would leave the others waiting in their next collective, so inside
    # shard_map they all learn of the fault, and all fail.
    if axes := jax.sharding.get_abstract_mesh().manual_axes:
        report = jax.tree.map(lambda x: lax.all_gather(x, axes), report)
        found = report[0].any()

    def fail(_: Any, out: Any, *report: Any) -> None:
        found, positions, values = (np.asarray(x).ravel() for x in report)
        # Under vmap the condition is gone, and this runs for good indices too.
        for i in np.flatnonzero(found):
            raise _out_of_range(name, ids.shape, positions[i], values[i], size)
        np.asarray(out)[...] = 0

    zero = jax.ShapeDtypeStruct((), narrowed.dtype)
    call = buffer_callback(fail, zero, vmap_method="broadcast_all")
    return lax.cond(found, call, lambda *_: jnp.zeros((), zero.dtype), *report)


def _positions(x: jax.Array) -> jax.Array:
    return lax.iota(index_dtype(x.size), x.size).reshape(x.shape)


def _first(mask: jax.Array) -> jax.Array:
    # Unlike ravel and argmax, this leaves a sharded mask where it is.
    return jnp.where(mask, _positions(mask), mask.size).min()
