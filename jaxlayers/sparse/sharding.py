"""Reads and writes rows of a sharded table without moving the table.

Every device gets all of a gradient's ids and cotangents, and computes the same new rows. It reads
and writes those that its part of the table holds. So what crosses between devices grows with the
batch, and the replicas of a table stay equal wherever XLA compiles the same reductions for them.
"""

import contextlib
import itertools
from collections.abc import Collection, Hashable, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import ShapedArray

from jaxlayers.common.varying import vary
from jaxlayers.sparse import kernels

Tree = TypeVar("Tree")


def mesh_of(tree: object) -> contextlib.AbstractContextManager[object]:
    """Sets the Explicit mesh of the arrays in `tree`, so that new arrays belong to it too."""
    for leaf in jax.tree.leaves(tree):
        mesh = jax.typeof(leaf).sharding.mesh
        if mesh.explicit_axes and jax.sharding.get_abstract_mesh().empty:
            return jax.sharding.use_abstract_mesh(mesh)
    return contextlib.nullcontext()


def replicate(x: jax.Array) -> jax.Array:
    """Returns `x` replicated on every device of its mesh."""
    mesh = jax.typeof(x).sharding.mesh
    if mesh.explicit_axes:
        x = jax.reshard(x, jax.NamedSharding(mesh, jax.P()))
    if mesh.auto_axes and isinstance(x, jax.core.Tracer):
        x = lax.with_sharding_constraint(x, jax.NamedSharding(mesh, jax.P()))
    return x


def full(like: ShapedArray, value: float) -> jax.Array:
    """Returns an array of one value, with the sharding of `like` and its varying axes."""
    sharding = like.sharding if like.sharding.mesh.explicit_axes else None
    filled = jnp.broadcast_to(jnp.array(value, like.dtype), like.shape, out_sharding=sharding)
    return vary(filled, like.manual_axis_type.varying)


def corner(shape: Sequence[int], spec: jax.P, manual: Collection[Hashable]) -> jax.Array:
    """Inside `shard_map`, returns where a device's part, of `shape`, starts in the whole array."""
    starts = []
    for size, entry in itertools.zip_longest(shape, spec):
        axes = tuple(axis for axis in jax.tree.leaves(entry) if axis in manual)
        starts.append(lax.axis_index(axes) * size if axes else np.int32(0))
    return jnp.stack(starts)


def collect(tree: Tree, axes: Collection[Hashable]) -> Tree:
    """Inside `shard_map`, stacks the leaves of all the devices along `axes`, on each of them."""
    ordered = tuple(axis for axis in jax.sharding.get_abstract_mesh().axis_names if axis in axes)
    return jax.tree.map(lambda x: lax.all_gather(x, ordered, to="invarying"), vary(tree, ordered))


def take(table: jax.Array, ids: jax.Array) -> jax.Array:
    """Returns `table[ids]` on every device, with zeros for padding."""
    sharding = jax.typeof(table).sharding
    if not sharding.mesh.explicit_axes:
        return kernels.take(table, ids)
    row_axes, *columns = sharding.spec

    def take_own(part: jax.Array, ids: jax.Array) -> jax.Array:
        rows = kernels.take(part, _local(ids, part, row_axes))
        return lax.psum(rows, row_axes) if row_axes else rows

    axes = set(sharding.mesh.explicit_axes)
    rows = jax.shard_map(take_own, out_specs=jax.P(None, *columns), axis_names=axes)(table, ids)
    return replicate(rows)


def put(table: jax.Array, ids: jax.Array, rows: jax.Array) -> jax.Array:
    """Sets `table[ids] = rows`, each on the devices that hold it, and skips padding."""
    sharding, rows = jax.typeof(table).sharding, rows.astype(table.dtype)
    if not sharding.mesh.explicit_axes:
        return kernels.put(table, ids, rows)
    row_axes, *columns = sharding.spec

    def put_own(part: jax.Array, ids: jax.Array, rows: jax.Array) -> jax.Array:
        return kernels.put(part, _local(ids, part, row_axes), rows)

    rows, axes = jax.reshard(rows, jax.P(None, *columns)), set(sharding.mesh.explicit_axes)
    return jax.shard_map(put_own, out_specs=sharding.spec, axis_names=axes)(table, ids, rows)


def _local(ids: jax.Array, part: jax.Array, row_axes: Hashable) -> jax.Array:
    """Counts `ids` from this device's first row, which puts other devices' ids out of range."""
    return ids - lax.axis_index(row_axes) * part.shape[0] if row_axes else ids
