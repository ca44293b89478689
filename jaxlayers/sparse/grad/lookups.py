"""Computes a lookup, and turns its cotangent into rows of the table's gradient.

A lookup is a gather, a sum or a dot of `reindex/`. Each works through *entries* that link a row of
a source array to a row of a target array, perhaps with a weight (see `reindex/layout.py`). With the
table as the source, all three have a gradient of the same form: each entry multiplies its row of
the target by its weight, and adds the product to its row of the table's gradient. In that formula,
the lookup's cotangent serves as the target for a gather or a sum, and as the weights for a dot.

For example, `gather_sum(table, [[3, 7], [7, 9]])` has four entries and two rows of cotangent. Its
contribution to the gradient, a `Term`, adds the cotangent's rows `sources=[0, 0, 1, 1]` to the
gradient's rows `ids=[3, 7, 7, 9]`. So row 7 of the gradient is the sum of both rows of cotangent.
"""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from jaxlayers.reindex import batch_reindex, reductions
from jaxlayers.reindex.backends.entries import in_range
from jaxlayers.reindex.indices import narrow
from jaxlayers.reindex.layout import IDS, Layout, indexed, reverse
from jaxlayers.reindex.mesh_axes import axes_of
from jaxlayers.reindex.primitives import RESULT, bind_sum, dot_p, gather_p, sum_p
from jaxlayers.sparse import kernels, sharding
from jaxlayers.sparse.jaxprs import bind, type_of
from jaxlayers.sparse.row_grad import Term

_STATIC = {"static": True}


class Table(NamedTuple):
    """Identifies a table by its position among the parameters' leaves. Errors show its name."""

    position: int
    name: str


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LookupRecord:
    """The record of one lookup of one table.

    Each `scan` or `shard_map` around the lookup adds a leading axis to all of the record's arrays.

    Attributes:
        table: The table that was read.
        layout: Names the dimensions of the lookup's arrays, with the table as the source.
        role: Which array of the layout `result` is: "target" for a gather or a sum, and "weights"
            for a dot.
        shape: The shape of the table or, inside `shard_map`, of one device's shard of the table.
        corner: The index in the table at which that shard starts, or None outside `shard_map`.
        arrays: The lookup's other operands, under their names in the layout, such as "source_ids".
        result: The lookup's result. After the backward pass, it is replaced by its cotangent.
        sample: A scalar that XLA can compute only after the lookup. The table's in-place update is
            made to depend on this scalar, so that the update comes after the lookup.
    """

    table: Table = dataclasses.field(metadata=_STATIC)
    layout: Layout = dataclasses.field(metadata=_STATIC)
    role: str = dataclasses.field(metadata=_STATIC)
    shape: tuple[int, ...] = dataclasses.field(metadata=_STATIC)
    corner: jax.Array | None
    arrays: dict[str, jax.Array]
    result: jax.Array
    sample: jax.Array

    def padding(self) -> "LookupRecord":
        """Returns a record whose arrays are filled with -1, so that its ids touch no row.

        All branches of a `cond` must return the same records, so a branch that lacks this lookup
        returns this padding. `self` must hold abstract values, which give the shapes and dtypes.
        """
        return jax.tree.map(lambda x: sharding.full(x, -1), self)


def is_lookup(eqn: JaxprEqn) -> bool:
    """Returns whether the equation is one of the `reindex/` primitives that read rows by id."""
    return eqn.primitive in (gather_p, sum_p, dot_p)


def why_dense(eqn: JaxprEqn, operand: int) -> str | None:
    """Returns why a lookup gives `operand` a dense gradient, or None if it gives a sparse one."""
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
    # `plain` says that the equation computes exactly `table[ids]`. Even a gather may not, because
    # `vmap` can put the axes of its result in another order.
    plain = eqn.primitive is gather_p and layout.target == (*layout.entries, *layout.source[1:])
    if not plain or not type_of(eqn.outvars[0]).sharding.mesh.empty:
        return bind(eqn, operands)[0]
    # The rows are read with `kernels.take` and not with XLA's gather. A table is far larger than a
    # CPU's caches, and the C++ kernel prefetches rows, whereas XLA's gather waits for each in turn.
    table, ids = map(jnp.asarray, operands[:2])
    rows = kernels.take(table, jnp.asarray(narrow(ids.ravel(), np.dtype(np.int32))))
    rows, fill = rows.reshape(*ids.shape, *table.shape[1:]), eqn.params["fill"]
    found = lax.broadcast_in_dim(in_range(ids, len(table)), rows.shape, range(ids.ndim))
    rows = jnp.where(found, rows, np.nan if fill is None else fill)
    return rows.astype(eqn.params["out_dtype"])


def unfused_maximum(eqn: JaxprEqn, operands: Sequence[jax.Array]) -> jax.Array:
    """Computes `gather_max` as a gather, followed by a maximum that reads only the gathered rows.

    Each column of a maximum may come from a different entry, so the gradient takes a row of memory
    for each entry anyway. Gathering a row for each entry therefore adds little cost. The maximum
    treats the gathered rows as a small table, in which entry `e` reads row `e`.
    """
    params = eqn.params
    layout: Layout = params["layout"]
    arrays = layout.by_role(operands, "target")
    table, ids = arrays["source"], arrays["source_ids"]
    found = in_range(ids, len(table))
    # An entry whose segment id is out of range contributes to no maximum. Its row id becomes -1, so
    # that the optimizer does not count that row of the table as touched.
    if "target_ids" in arrays:
        ids = jnp.where(in_range(arrays["target_ids"], params["num_segments"]), ids, -1)
    rows = batch_reindex(table, ids.ravel(), mode="fill", forward_mode=True)
    positions = jnp.where(found, lax.iota(np.int32, ids.size).reshape(ids.shape), -1)
    own_ids = {role: arrays[role] for role in IDS if role in arrays} | {"source_ids": positions}
    segments = reductions.Segments(
        layout._replace(presorted=False),
        params["num_segments"],
        params["segment_axes"],
        params["implementation"],
        params["poison"],
    )
    reduce = reductions.segment_max if params["largest"] else reductions.segment_min
    return reduce(segments, rows, own_ids, params["out_dtype"])


def records(
    eqn: JaxprEqn, operands: Sequence[jax.Array], tables: Sequence[Table | None], result: jax.Array
) -> dict[int, LookupRecord]:
    """Returns a record for each operand of a lookup that is a table, by the operand's position."""
    layout, role = eqn.params["layout"], RESULT[eqn.primitive]
    arrays = layout.by_role(list(map(jnp.asarray, operands)), role)
    found, read = {}, [result]
    for operand, (own, table) in enumerate(zip(arrays, tables, strict=True)):
        if table is None:
            continue
        # A record always has the table as the layout's source, so that one formula gives every
        # gradient. In `gather_dot(x, i, table, j)` the table is the target, so the layout and the
        # arrays swap their sources and targets.
        oriented, others = (
            (layout, arrays) if own == "source" else (layout.reversed(), reverse(arrays))
        )
        kept = {key: others[key] for key in ("target", "weights", *IDS) if key in others}
        if "target" in kept and _is_mostly_unread(oriented, kept):
            oriented, kept = _with_rows_of_entries(oriented, kept)
            read.append(kept["target"])
        found[operand] = table, oriented, others["source"].shape, kept
    sample = functools.reduce(jnp.add, map(sample_of, read))
    return {
        operand: LookupRecord(table, oriented, role, shape, None, kept, result, sample)
        for operand, (table, oriented, shape, kept) in found.items()
    }


def _is_mostly_unread(layout: Layout, arrays: Mapping[str, jax.Array]) -> bool:
    """Returns whether the array that `gather_dot` pairs with a table has more rows than are read.

    That array is `arrays["target"]`, and each entry reads one row of it. If the array has more rows
    than there are entries, a copy of the rows that were read takes less memory than the array.
    """
    sizes = zip(layout.target, arrays["target"].shape, strict=True)
    rows = math.prod(size for dim, size in sizes if dim not in layout.source[1:])
    return "target_ids" in arrays and rows > arrays["target_ids"].size


def _with_rows_of_entries(
    layout: Layout, arrays: Mapping[str, jax.Array]
) -> tuple[Layout, dict[str, jax.Array]]:
    """Replaces a `gather_dot`'s target array by the rows that were read from it, one per entry.

    The gradient of the source table needs only those rows, and the whole target array may be too
    large to keep. Returns the new layout and the new arrays.
    """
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


def sample_of(x: jax.Array) -> jax.Array:
    """Returns a float32 scalar that depends on `x` and costs almost nothing to compute.

    A table's in-place update is made to depend on this scalar. XLA then finishes the lookup that
    gave `x` before it overwrites the table, and so need not copy the table.
    """
    # The scalar is taken from the first element along each axis. JAX refuses to slice an axis that
    # is sharded over an Explicit mesh axis, so such an axis is kept whole and summed.
    corner = tuple(slice(None if axes else 1) for axes in axes_of(jax.typeof(x)))
    return jnp.sum(lax.stop_gradient(x)[corner].astype(np.float32))


def term(record: LookupRecord, shape: tuple[int, ...]) -> Term:
    """Returns one lookup's contribution to the gradient of a table of `shape`.

    The arrays of `record` must be replicated on all devices.
    """
    # A `scan` or a `shard_map` around the lookup gives every array of the record a leading axis,
    # for its steps or its devices. That shows in `record.sample`, which is otherwise a scalar. The
    # gradient's entries are then found for each index along that axis, and concatenated.
    if record.sample.ndim:
        terms = jax.vmap(functools.partial(term, shape=shape))(record)
        count, rows = terms.values.shape[:2]
        terms = terms._replace(sources=terms.sources + rows * lax.iota(np.int32, count)[:, None])
        return jax.tree.map(lambda x: lax.collapse(x, 0, 2), terms)

    ids, sources, weights, values = _term_of_part(record)
    ids, corner = jnp.asarray(narrow(ids, np.dtype(np.int32))), record.corner
    if corner is None:
        return Term(ids, sources, weights, values)

    def widened(x: jax.Array) -> jax.Array:
        """Pads `x`, which has only one device's columns, with zeros to the table's full width."""
        if x.shape[1:] == shape[1 : x.ndim]:
            return x
        zeros = jnp.zeros_like(x, shape=(len(x), *shape[1 : x.ndim]))
        return lax.dynamic_update_slice(zeros, x, [np.int32(0), *corner[1 : x.ndim]])

    ids = jnp.where(in_range(ids, record.shape[0]), ids + corner[0], -1)
    return Term(ids, sources, *jax.tree.map(widened, (weights, values)))


def _term_of_part(record: LookupRecord) -> Term:
    """Returns a lookup's contribution to the gradient of the table, or shard, that it read."""
    layout, arrays = record.layout, record.arrays | {record.role: record.result}
    ids, row = arrays["source_ids"], layout.source[1:]
    leading = [dim for dim in layout.target if dim not in row]
    values = arrays["target"].transpose([layout.target.index(dim) for dim in (*leading, *row)])
    lengths = values.shape[: len(leading)]

    # `sources[e]` will be the row of `values` that entry `e` reads, once the leading axes of
    # `values` have been flattened into one axis of rows.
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
        # The weights may vary along some axes of a row (`layout.heads`), as with attention heads.
        # The returned `Term` (see `row_grad.py`) needs weights that have all of a row's axes up to
        # the last such axis. So for rows of shape [A, B, C] and weights that vary only along B, the
        # weights are broadcast to [entries, A, B].
        heads = row[: max((row.index(dim) + 1 for dim in layout.heads), default=0)]
        dims, sizes = (*layout.entries, *heads), record.shape[1 : 1 + len(heads)]
        present = [dim for dim in dims if dim in layout.weights]
        weights = arrays["weights"].transpose([layout.weights.index(dim) for dim in present])
        weights = lax.broadcast_in_dim(weights, ids.shape + sizes, list(map(dims.index, present)))
        weights = weights.reshape(ids.size, *sizes)
    values = values.reshape(math.prod(lengths), *record.shape[1:])
    return Term(ids.ravel(), sources.ravel(), weights, values)
