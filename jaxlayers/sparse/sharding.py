"""Reads and writes rows of a sharded table without moving the table.

Every device gets all of a gradient's ids and cotangents, and computes the same new rows. Each
device reads and writes only the rows that its own shard of the table holds. So the communication
between devices grows with the batch and not with the table. The replicas of a table stay equal as
long as XLA compiles the same reductions for each of them.

For example, two devices hold rows 0 to 3 and rows 4 to 7 of a table, and the ids are [1, 6]. Each
device subtracts the index of its first row from the ids:

    device 0    local ids [1, 6]     reads [row 1, zeros], since 6 is outside its 4 rows
    device 1    local ids [-3, 2]    reads [zeros, row 6]

`take` sums the two results, so both devices get [row 1, row 6]. `put` needs no communication: each
device skips the ids that are outside its shard.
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
    """Returns a context in which new arrays belong to the same mesh as the arrays in `tree`.

    The context does nothing if a mesh is already set, or if no array's mesh has Explicit axes.
    """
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
    """Returns an array filled with `value`, with the shape, dtype and sharding of `like`.

    Inside `shard_map`, the array is also marked as varying over the same mesh axes as `like`.
    """
    sharding = like.sharding if like.sharding.mesh.explicit_axes else None
    filled = jnp.broadcast_to(jnp.array(value, like.dtype), like.shape, out_sharding=sharding)
    return vary(filled, like.manual_axis_type.varying)


def corner(shape: Sequence[int], spec: jax.P, manual: Collection[Hashable]) -> jax.Array:
    """Inside `shard_map`, returns the index in the whole array at which this device's shard starts.

    The shard has the shape `shape`. `spec` says how the whole array is split, and `manual` holds
    the mesh axes that the `shard_map` maps over.
    """
    starts = []
    for size, entry in itertools.zip_longest(shape, spec):
        axes = tuple(axis for axis in jax.tree.leaves(entry) if axis in manual)
        starts.append(lax.axis_index(axes) * size if axes else np.int32(0))
    return jnp.stack(starts)


def collect(tree: Tree, axes: Collection[Hashable]) -> Tree:
    """Inside `shard_map`, all-gathers each leaf over the mesh `axes`, into a new first axis."""
    ordered = tuple(axis for axis in jax.sharding.get_abstract_mesh().axis_names if axis in axes)
    return jax.tree.map(lambda x: lax.all_gather(x, ordered, to="invarying"), vary(tree, ordered))


def take(table: jax.Array, ids: jax.Array) -> jax.Array:
    """Returns `table[ids]` on every device, with zeros for an id that is out of range."""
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
    """Sets `table[ids] = rows`, and skips ids out of range. Each device writes its own shard."""
    sharding, rows = jax.typeof(table).sharding, rows.astype(table.dtype)
    if not sharding.mesh.explicit_axes:
        return kernels.put(table, ids, rows)
    row_axes, *columns = sharding.spec

    def put_own(part: jax.Array, ids: jax.Array, rows: jax.Array) -> jax.Array:
        return kernels.put(part, _local(ids, part, row_axes), rows)

    rows, axes = jax.reshard(rows, jax.P(None, *columns)), set(sharding.mesh.explicit_axes)
    return jax.shard_map(put_own, out_specs=sharding.spec, axis_names=axes)(table, ids, rows)


def _local(ids: jax.Array, part: jax.Array, row_axes: Hashable) -> jax.Array:
    """Converts `ids` to row indices in `part`, which is this device's shard of the table.

    The id of a row that another device holds ends up out of range.
    """
    return ids - lax.axis_index(row_axes) * part.shape[0] if row_axes else ids
