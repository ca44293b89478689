"""Reports an index out of range: at once, at run time, or to `checkify`.

Concrete ids are checked in NumPy. Traced ids with `mode="raise"` are checked by the compiled
program, which calls back to the host only if it finds an id out of range. Other traced ids are not
checked, but `checkify.index_checks` can still report them.

For example, the indices [0, 5] into a table of 3 rows raise an IndexError that begins "indices[1]
is 5, outside [0, 3)".
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_batching import custom_vmap
from jax.experimental.buffer_callback import buffer_callback
from jax.sharding import NamedSharding, PartitionSpec

from jaxlayers.reindex.backends.entries import in_range

_UNSIGNED = {np.dtype(np.int32): np.uint32, np.dtype(np.int64): np.uint64}


def check_now(ids: np.ndarray, size: int, name: str) -> None:
    """Raises if an id is out of range. `ids` must not be empty."""
    # This is a fast path for valid ids. Viewed as unsigned, a negative int32 or int64 is at least
    # 2**31. So if the id with the largest unsigned value is in range, all ids are. `argmax` is used
    # because, on short arrays, a call of it takes much less time than a call of `max`.
    unsigned = _UNSIGNED.get(ids.dtype)
    if unsigned and size <= 2**31 and 0 <= ids.item(ids.view(unsigned).argmax()) < size:
        return
    if not 0 <= int(ids.min()) <= int(ids.max()) < size:
        position = int(np.argmax((ids < 0) | (ids >= size)))
        raise _out_of_range(name, ids.shape, position, ids.flat[position], size)


def _out_of_range(
    name: str, shape: tuple[int, ...], position: int, value: Any, size: int
) -> IndexError:
    where = ", ".join(map(str, np.unravel_index(position, shape)))
    return IndexError(
        f"{name}{f'[{where}]' if shape else ''} is {value}, outside [0, {size}) for an axis of "
        f"size {size}. Negative indices do not wrap. Use mode='fill' for padding, or mode='clip' "
        "or 'wrap'."
    )


@functools.partial(jax.jit, static_argnums=1)
def show_to_checkify(ids: jax.Array, size: int) -> None:
    """Gathers at the smallest and the largest id, so that `checkify` can report either.

    `checkify` checks JAX's own gather, but cannot see into jaxlayers' primitives. The result of
    this extra gather is not used, so without `checkify` XLA removes it.
    """
    extremes = jnp.stack([ids.min(), ids.max()])
    mesh = jax.typeof(extremes).sharding.mesh
    replicated = NamedSharding(mesh, PartitionSpec()) if mesh.explicit_axes else None
    jnp.zeros(size, bool).at[extremes].get(wrap_negative_indices=False, out_sharding=replicated)


@functools.partial(jax.jit, static_argnums=(2, 3))
def check_at_run_time(ids: jax.Array, narrowed: jax.Array, size: int, name: str) -> jax.Array:
    """Checks the ids in the compiled program, and returns a zero.

    The caller must add the zero to the ids, or XLA would remove the check as unused.
    """
    shape, zero = ids.shape, jax.ShapeDtypeStruct((), narrowed.dtype)

    def fail(position: Any, value: Any) -> None:
        raise _out_of_range(
            name, shape, np.asarray(position).item(), np.asarray(value).item(), size
        )

    # On a CPU the error is raised from a `buffer_callback`, which runs on every device, so all
    # devices fail and none is left waiting for the others. Accelerators use `pure_callback`,
    # because a `buffer_callback` would get buffers in device memory, which NumPy cannot read.
    on_a_cpu = buffer_callback(lambda _, __, *fault: fail(*fault), zero)

    def call_back(*fault: jax.Array) -> jax.Array:
        elsewhere = functools.partial(jax.pure_callback, fail, zero)
        return lax.platform_dependent(*fault, cpu=on_a_cpu, default=elsewhere)

    @custom_vmap
    def report(*fault: jax.Array) -> jax.Array:
        # `fault` is (whether any id is out of range, its position, its value). Inside `shard_map`
        # it is gathered from all devices, so that all of them raise and none is left waiting for a
        # failed device.
        if axes := jax.sharding.get_abstract_mesh().manual_axes:
            fault = _first(*(lax.all_gather(x, axes) for x in fault))
        return lax.cond(fault[0], call_back, lambda *_: jnp.zeros((), zero.dtype), *fault[1:])

    # Under `vmap`, this rule picks the first example with an id out of range and calls `report`
    # once, unbatched. JAX's default rule would turn the `cond` in `report` into a `select`, which
    # would call the host even when all ids are valid.
    report.def_vmap(lambda _, __, *faults: (report(*_first(*faults)), False))
    bad = ~in_range(narrowed, size)
    return report(*_first(bad, _positions(bad), ids))


def _positions(x: jax.Array) -> jax.Array:
    return lax.iota(jax.dtypes.canonicalize_dtype(np.int64), x.size).reshape(x.shape)


def _first(bad: jax.Array, *values: jax.Array) -> tuple[jax.Array, ...]:
    """Returns whether the mask `bad` has a True, and each of `values` at the first True."""
    # The first True is found with `min` and `sum`, which work shard by shard. `ravel` and `argmax`
    # would copy the whole of a sharded mask to one device.
    first = jnp.where(bad, _positions(bad), bad.size).min() == _positions(bad)
    return bad.any(), *(jnp.where(first, x, 0).sum(dtype=x.dtype) for x in values)
