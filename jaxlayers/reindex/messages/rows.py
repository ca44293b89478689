"""Reads the rows for one step of `message_sum`'s loop on one device, and adds up its results.

Take 10 edges and a batch size of 4. The steps cover edges 0-3, 4-7 and 8-11. Edges 10 and 11 do not
exist, so they are dropped, as an edge with an id out of range is. A dropped edge reads some row
that exists, and no total receives its result. Nothing is padded or copied to fill the last batch.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.export import is_symbolic_dim

from jaxlayers.reindex.backends import BACKENDS, Implementation
from jaxlayers.reindex.backends.entries import in_range
from jaxlayers.reindex.gather_max import gather_max
from jaxlayers.reindex.gather_sum import gather_sum
from jaxlayers.reindex.indices import index_dtype
from jaxlayers.reindex.mesh_axes import Axes
from jaxlayers.reindex.messages.plan import Arrays, Plan, Role, without_shared
from jaxlayers.reindex.primitives import order_p
from jaxlayers.reindex.segments import segment_sum

# Prefetching pays on a CPU for a table larger than the cache whose rows fill a cache line.
_CACHE_BYTES, _CACHE_LINE_BYTES = 4 << 20, 64
# A batch is summed into a whole table only if that table has at most this many rows for each edge
# of the batch. For a longer table, sorting the batch costs less than a pass over the table.
_MOST_ROWS_PER_EDGE = 2


class DeviceEdges:
    """Reads and sums the rows of one device's edges.

    Under `vmap` the ids have leading axes, with one graph at each position. The graphs are treated
    as one larger graph, whose tables are those of the separate graphs laid end to end.
    """

    def __init__(
        self, ids: Arrays, plan: Plan, group: int, batch_size: int, on_a_cpu: bool
    ) -> None:
        self.sources, self.targets = ids
        *self.graphs, self.num_edges = self.sources.shape
        self.plan, self.step_shape = plan, (group, *self.graphs, batch_size)
        self.roles = without_shared(plan.operands, plan.operands)
        self.on_a_cpu = on_a_cpu
        self.num_graphs = math.prod(self.graphs)
        self.dtype = index_dtype(
            *(self.num_graphs * n for n in (plan.num_rows, plan.num_segments)),
            self.num_graphs * (self.num_edges + group * batch_size),
        )

    def _flat(self, table: jax.Array) -> jax.Array:
        return lax.collapse(table, 0, self.sources.ndim)

    def _take(self, table: jax.Array, rows: jax.Array) -> jax.Array:
        return self._flat(table).at[rows].get(mode="clip", wrap_negative_indices=False)

    def _gather(self, table: jax.Array, rows: jax.Array, role: Role) -> jax.Array:
        """Reads a batch of rows in the way that is quickest on the platform."""
        flat, implementation = self._flat(table), self.plan.implementation
        native = self.on_a_cpu and implementation in (None, "cpu")
        if not native or role is Role.EDGE or not _is_worth_prefetching(flat):
            return self._take(table, rows)
        # XLA's gather waits for each row that is not in the cache, where the native kernel
        # prefetches. The maximum of a bag of one row is that row, where a sum would lose -0.0.
        bags = rows.clip(0, flat.shape[0] - 1)[..., None]
        return gather_max(flat, bags, mode="fill", implementation=implementation)

    def _locate(self, positions: jax.Array) -> tuple[dict[Role, jax.Array], jax.Array, jax.Array]:
        """Looks up the edges at `positions[..., *graphs, count]`.

        Returns:
            Their rows in the flat tables of each role, which of them exist and have a target in
            range, and which of those also have a source in range and so are kept.
        """
        graph = lax.iota(self.dtype, self.num_graphs).reshape(*self.graphs, 1)
        graph = jnp.broadcast_to(graph, positions.shape)
        edges = graph * self.num_edges + positions
        sources, targets = (self._take(x, edges) for x in (self.sources, self.targets))
        arrives = (positions < self.num_edges) & in_range(targets, self.plan.num_segments)
        rows = {
            Role.SOURCE: graph * self.plan.num_rows + sources.astype(self.dtype),
            Role.TARGET: graph * self.plan.num_segments + targets.astype(self.dtype),
            Role.EDGE: edges,
        }
        return rows, arrives, arrives & in_range(sources, self.plan.num_rows)

    def _positions(self, step: jax.Array) -> jax.Array:
        shape = self.step_shape
        batch = step.astype(self.dtype) * shape[0] + lax.broadcasted_iota(self.dtype, shape, 0)
        return batch * shape[-1] + lax.broadcasted_iota(self.dtype, shape, len(shape) - 1)

    def read(self, step: jax.Array, tables: Arrays, stand_ins: Arrays | None) -> Arrays:
        """Returns which edges of a step are kept, and then each table's rows for those edges."""
        rows, _, kept = self._locate(self._positions(step))
        batch = [
            self._gather(x, rows[role], role) for x, role in zip(tables, self.roles, strict=True)
        ]
        if stand_ins is not None:
            batch = [
                _where(kept, x, other[None]) for x, other in zip(batch, stand_ins, strict=True)
            ]
        return [kept, *batch]

    def stand_ins(self, tables: Arrays, mesh_axes: Axes) -> Arrays:
        """Returns each table's row for one kept edge of each graph, and whether any edge is kept.

        A dropped edge has a cotangent of zero, but a parameter's gradient multiplies that zero by
        the edge's activations, and zero times NaN is NaN. So a dropped edge is given the inputs of
        a kept edge. A graph with no kept edge borrows one from another graph, which may be on
        another device along `mesh_axes`.
        """
        kept = in_range(self.sources, self.plan.num_rows)
        kept &= in_range(self.targets, self.plan.num_segments)
        rows, _, found = self._locate(lax.argmax(kept, kept.ndim - 1, self.dtype)[..., None])

        def of_all_graphs(x: jax.Array) -> jax.Array:
            x = self._flat(x)
            return lax.all_gather(x, mesh_axes, tiled=True) if mesh_axes else x

        lender = of_all_graphs(found).argmax()
        own = [self._take(x, rows[role]) for x, role in zip(tables, self.roles, strict=True)]
        filled = [
            _where(found, x, jnp.broadcast_to(of_all_graphs(x)[lender], x.shape)) for x in own
        ]
        return [*filled, lax.pmax(found.any(), mesh_axes)]

    def add(self, step: jax.Array, totals: Arrays, outputs: Arrays) -> Arrays:
        """Returns the totals with the body's outputs for one step added to them."""
        rows, arrives, kept = self._locate(self._positions(step))

        def add_one(total: jax.Array, output: jax.Array, role: Role) -> jax.Array:
            if self.plan.poison:
                output = _where(kept, output, _bad_value(output.dtype))
            ids = jnp.where(arrives if self.plan.poison else kept, rows[role], -1).ravel()
            table, output = self._flat(total), lax.collapse(output, 0, kept.ndim)
            if role is Role.EDGE:
                return _distinct_rows(table, ids).set(output, **_DISTINCT).reshape(total.shape)
            return _add_rows(table, ids, output, self.plan.implementation).reshape(total.shape)

        roles = without_shared(self.plan.results, self.plan.results)
        return list(map(add_one, totals, outputs, roles))


_DISTINCT: dict[str, Any] = {"mode": "drop", "unique_indices": True, "wrap_negative_indices": False}


def _distinct_rows(table: jax.Array, ids: jax.Array) -> Any:
    """Returns `table.at[ids]`, in which each -1 becomes a negative id that no other shares."""
    return table.at[jnp.where(ids >= 0, ids, ~lax.iota(ids.dtype, ids.shape[0]))]


def _add_rows(
    table: jax.Array, ids: jax.Array, rows: jax.Array, implementation: Implementation | None
) -> jax.Array:
    """Adds each row to `table[id]`, and drops those whose id is -1."""
    if implementation is not None and not BACKENDS[implementation].deterministic:
        # A backend that promises no order of additions can scatter straight into the total.
        return table.at[ids].add(rows.astype(table.dtype), mode="drop", wrap_negative_indices=False)
    size, count = table.shape[0], ids.shape[0]
    dtype = table.dtype if jnp.issubdtype(table.dtype, jnp.floating) else None
    options: dict[str, Any] = {"mode": "fill", "implementation": implementation, "dtype": dtype}
    if is_symbolic_dim(size) or is_symbolic_dim(count) or size <= _MOST_ROWS_PER_EDGE * count:
        return table + segment_sum(rows, ids, size, **options)
    # The backend sums the rows that share an id into the slot of the first of them in sorted order.
    # XLA's scatter then meets no id twice, so it has no order of additions to choose.
    order = order_p.bind(jnp.where(ids >= 0, ids, size), size=size)
    ids = ids[order]
    is_first = ids != jnp.pad(ids[:-1], (1, 0), constant_values=-2)
    slots = lax.cummax(jnp.where(is_first, lax.iota(ids.dtype, count), 0))
    sums = gather_sum(rows, order, slots, count, **options)
    return _distinct_rows(table, jnp.where(is_first, ids, -1)).add(sums, **_DISTINCT)


def _is_worth_prefetching(table: jax.Array) -> bool:
    if is_symbolic_dim(table.size) or not jnp.issubdtype(table.dtype, jnp.floating):
        return False
    size = table.size * table.dtype.itemsize
    return size > _CACHE_BYTES and size >= _CACHE_LINE_BYTES * table.shape[0]


def _where(condition: jax.Array, rows: jax.Array, other: jax.Array | np.ndarray) -> jax.Array:
    return jnp.where(lax.expand_dims(condition, range(condition.ndim, rows.ndim)), rows, other)


def _bad_value(dtype: np.dtype) -> np.ndarray:
    """Returns what `jnp.take` gives for an index out of range."""
    if jnp.issubdtype(dtype, jnp.inexact):
        return np.array(np.nan, dtype)
    return np.array(jnp.iinfo(dtype).min or jnp.iinfo(dtype).max, dtype)
