"""What a lookup adds to the gradient of its table.

With the table as the source of a `Layout`, every kind of lookup adds the same: for each entry, its
weight times its row of the target. The cotangent is the target of a gather or a sum, and the
weights of a dot.
"""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from jaxlayers import compat
from jaxlayers.reindex.backends.entries import in_range
from jaxlayers.reindex.indices import narrow
from jaxlayers.reindex.layout import IDS, Layout, indexed, reverse
from jaxlayers.reindex.mesh_axes import axes_of
from jaxlayers.reindex.primitives import RESULT, bind_sum, dot_p, gather_p, sum_p
from jaxlayers.sparse import kernels, sharding
from jaxlayers.sparse.jaxprs import bind, type_of
from jaxlayers.sparse.row_grad import Term

_STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Tap:
    """One lookup of one table. All its arrays may gain the same leading axes.

    Attributes:
        table: The name of the table.
        layout: The dimensions of the arrays, with the table as the source.
        role: The role of `result` there.
        shape: The shape of the part of the table that was read: all of it, outside `shard_map`.
        corner: Where that part starts.
        arrays: The lookup's other operands, by role.
        result: The lookup's result, and after the backward pass its cotangent.
        sample: A number that depends on what was read, for `zero_after`.
    """

    table: str = dataclasses.field(metadata=_STATIC)
    layout: Layout = dataclasses.field(metadata=_STATIC)
    role: str = dataclasses.field(metadata=_STATIC)
    shape: tuple[int, ...] = dataclasses.field(metadata=_STATIC)
    corner: jax.Array
    arrays: dict[str, jax.Array]
    result: jax.Array
    sample: jax.Array

    def padding(self) -> "Tap":
        """Given a tap of abstract values, returns one of their types that looks up nothing."""
        return jax.tree.map(lambda x: sharding.full(x, -1), self)


def is_lookup(eqn: JaxprEqn) -> bool:
    """Whether the equation is one that can read a table by the row."""
    return eqn.primitive in (gather_p, sum_p, dot_p)


def declines(eqn: JaxprEqn, operand: int) -> str | None:
    """Returns why a lookup's gradient for that operand is not one of rows, if it is not."""
    layout: Layout = eqn.params["layout"]
    dims = layout.dims()[layout.roles(RESULT[eqn.primitive])[operand]]
    if not indexed(dims):
        return f"is read whole by `{eqn.primitive.name}`"
    if indexed(dims) != dims[0] or set(dims) & set(layout.entries):
        return "is looked up along another axis than its first"
    return None


def forward(eqn: JaxprEqn, operands: Sequence[jax.Array]) -> jax.Array:
    """Returns the result of a lookup."""
    layout: Layout = eqn.params["layout"]
    # Under `vmap`, the result's axes may come in another order than that of `table[ids]`.
    plain = eqn.primitive is gather_p and layout.target == (*layout.entries, *layout.source[1:])
    if not plain or not type_of(eqn.outvars[0]).sharding.mesh.empty:
        return bind(eqn, operands)[0]
    # A table is far larger than the caches, and XLA's gather waits for each row in turn.
    table, ids = map(jnp.asarray, operands)
    rows = kernels.take(table, jnp.asarray(narrow(ids.ravel(), np.dtype(np.int32))))
    rows, fill = rows.reshape(*ids.shape, *table.shape[1:]), eqn.params["fill"]
    found = lax.broadcast_in_dim(in_range(ids, len(table)), rows.shape, range(ids.ndim))
    rows = jnp.where(found, rows, np.nan if fill is None else fill)
    return rows.astype(eqn.params["out_dtype"])


def taps(
    eqn: JaxprEqn, operands: Sequence[jax.Array], tables: Sequence[str | None], result: jax.Array
) -> dict[int, Tap]:
    """Returns a tap for each operand that has a name in `tables`."""
    layout, role = eqn.params["layout"], RESULT[eqn.primitive]
    arrays = layout.by_role(list(map(jnp.asarray, operands)), role)
    found, read = {}, [result]
    for operand, (own, table) in enumerate(zip(arrays, tables, strict=True)):
        if table is None:
            continue
        way, others = (layout, arrays) if own == "source" else (layout.reversed(), reverse(arrays))
        kept = {key: others[key] for key in ("target", "weights", *IDS) if key in others}
        if "target" in kept and _is_mostly_unread(way, kept):
            way, kept = _with_rows_of_entries(way, kept)
            read.append(kept["target"])
        found[operand] = table, way, others["source"].shape, kept
    sample = functools.reduce(jnp.add, map(_sample, read))
    return {
        operand: Tap(table, way, role, shape, jnp.zeros(len(shape), np.int32), kept, result, sample)
        for operand, (table, way, shape, kept) in found.items()
    }


def _is_mostly_unread(layout: Layout, arrays: Mapping[str, jax.Array]) -> bool:
    sizes = zip(layout.target, arrays["target"].shape, strict=True)
    rows = math.prod(size for dim, size in sizes if dim not in layout.source[1:])
    return "target_ids" in arrays and rows > arrays["target_ids"].size


def _with_rows_of_entries(
    layout: Layout, arrays: Mapping[str, jax.Array]
) -> tuple[Layout, dict[str, jax.Array]]:
    """Gathers the rows that a dot reads of its other table, which may be as large as any."""
    other, ids = arrays["target"], arrays["target_ids"]
    dims = (*layout.entries, *layout.source[1:])
    rows = bind_sum(
        Layout(layout.target, dims, layout.entries),
        {"source": lax.stop_gradient(other), "source_ids": ids},
        out_dtype=other.dtype,
        implementation=None,
    )
    length = other.shape[layout.target.index(str(indexed(layout.target)))]
    own_ids = jnp.where(in_range(ids, length), arrays["source_ids"], -1)
    return layout._replace(target=dims), {"target": rows, "source_ids": own_ids}


def _sample(x: jax.Array) -> jax.Array:
    # An axis that an Explicit mesh splits cannot be sliced.
    corner = tuple(slice(None if axes else 1) for axes in axes_of(jax.typeof(x)))
    return jnp.sum(lax.stop_gradient(x)[corner].astype(np.float32))


def zero_after(taps: Sequence[Tap]) -> jax.Array:
    """Returns a zero that XLA can compute only after the lookups.

    An update waits for it. Otherwise a lookup that the gradient does not need could run later, and
    XLA would copy the table for it.
    """
    total = sum((tap.sample.sum() for tap in taps), np.float32(0))
    return compat.zero_that_depends_on(total)


def term(tap: Tap, shape: tuple[int, ...]) -> Term:
    """Returns what a replicated tap adds to the gradient of a whole table of `shape`."""
    if tap.corner.ndim > 1:
        terms = jax.vmap(functools.partial(term, shape=shape))(tap)
        count, rows = terms.values.shape[:2]
        terms = terms._replace(sources=terms.sources + rows * lax.iota(np.int32, count)[:, None])
        return jax.tree.map(lambda x: lax.collapse(x, 0, 2), terms)

    def widened(x: jax.Array) -> jax.Array:
        if x.shape[1:] == shape[1 : x.ndim]:
            return x
        zeros = jnp.zeros_like(x, shape=(len(x), *shape[1 : x.ndim]))
        return lax.dynamic_update_slice(zeros, x, [np.int32(0), *tap.corner[1 : x.ndim]])

    ids, sources, weights, values = _term_of_part(tap)
    ids = jnp.where(in_range(ids, tap.shape[0]), ids.astype(np.int32) + tap.corner[0], -1)
    return Term(ids, sources, *jax.tree.map(widened, (weights, values)))


def _term_of_part(tap: Tap) -> Term:
    layout, arrays = tap.layout, tap.arrays | {tap.role: tap.result}
    ids, row = arrays["source_ids"], layout.source[1:]
    leading = [dim for dim in layout.target if dim not in row]
    values = arrays["target"].transpose([layout.target.index(dim) for dim in (*leading, *row)])
    lengths = values.shape[: len(leading)]

    sources = jnp.zeros_like(ids, np.int32)
    for dim, length in zip(leading, lengths, strict=True):
        if dim in layout.entries:
            index = lax.broadcasted_iota(np.int32, ids.shape, layout.entries.index(dim))
        else:
            index = arrays["target_ids"].astype(np.int32)
            ids = jnp.where(in_range(arrays["target_ids"], length), ids, -1)
        sources = sources * length + index

    weights = None
    if layout.weights is not None:
        heads = row[: max((row.index(dim) + 1 for dim in layout.heads), default=0)]
        dims, sizes = (*layout.entries, *heads), tap.shape[1 : 1 + len(heads)]
        present = [dim for dim in dims if dim in layout.weights]
        weights = arrays["weights"].transpose([layout.weights.index(dim) for dim in present])
        weights = lax.broadcast_in_dim(weights, ids.shape + sizes, list(map(dims.index, present)))
        weights = weights.reshape(ids.size, *sizes)
    values = values.reshape(math.prod(lengths), *tap.shape[1:])
    return Term(ids.ravel(), sources.ravel(), weights, values)
