"""Reads the rows for one step of `message_sum`'s loop on one device, and adds up its results.

Take 10 edges and a batch size of 4. The steps cover edges 0-3, 4-7 and 8-11. Edges 10 and 11 do not
exist, so they are *dropped*, as an edge with an id out of range is. No total receives the result of
a dropped edge, and no input is padded or copied to fill the last batch.

Discarding its result is not enough to keep a dropped edge out of a parameter's gradient. The edge's
cotangent is zero, but the gradient multiplies that zero by the edge's activations, and zero times
NaN is NaN. So a dropped edge reads the inputs of a *stand-in*, which is the first edge that is
*kept* (not dropped).
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxlayers.reindex.backends.entries import in_range
from jaxlayers.reindex.indices import index_dtype
from jaxlayers.reindex.mesh_axes import Axes
from jaxlayers.reindex.messages import kernels
from jaxlayers.reindex.messages.kernels import where_rows
from jaxlayers.reindex.messages.plan import Arrays, Plan, Role, without_shared


class DeviceEdges:
    """Reads and sums the rows of one device's edges.

    Under `vmap` the ids have leading axes, with one graph at each position. The graphs are treated
    as one larger graph, whose tables are those of the separate graphs laid end to end.
    """

    def __init__(self, ids: Arrays, plan: Plan, group: int, batch_size: int, backend: str) -> None:
        self.sources, self.targets = ids
        *self.graphs, self.num_edges = self.sources.shape
        self.plan, self.step_shape = plan, (group, *self.graphs, batch_size)
        self.roles = without_shared(plan.operands, plan.operands)
        self.backend = backend
        self.num_graphs = math.prod(self.graphs)
        # The index dtype must also hold edge numbers past the last edge. Each step of the loop over
        # edges covers `group * batch_size` of them, so the last step can overshoot by that many.
        # `loop._sum_steps` also splits a long loop into inner loops of equal length, and the extra
        # steps that this takes add less than a sixteenth of the edges.
        self.dtype = index_dtype(
            *(self.num_graphs * n for n in (plan.num_rows, plan.num_segments)),
            self.num_graphs * (self.num_edges * 17 // 16 + group * batch_size),
        )

    def _flat(self, table: jax.Array) -> jax.Array:
        return lax.collapse(table, 0, self.sources.ndim)

    def _take(self, table: jax.Array, rows: jax.Array) -> jax.Array:
        return kernels.take(self._flat(table), rows)

    def _graph_numbers(self, shape: tuple[int, ...]) -> jax.Array:
        """Returns an array of `shape` that says which graph of a `vmap` each element belongs to.

        `shape` is `[..., *graphs, count]`, where `graphs` are the leading axes that `vmap` gave the
        ids. The graphs are numbered from 0. Without `vmap` there is only graph 0.
        """
        numbers = lax.iota(self.dtype, self.num_graphs).reshape(*self.graphs, 1)
        return jnp.broadcast_to(numbers, shape)

    def _locate(self, positions: jax.Array) -> tuple[dict[Role, jax.Array], jax.Array, jax.Array]:
        """Looks up the edges at `positions[..., *graphs, count]`.

        Returns:
            `(rows, arrives, kept)`. A table's `Role` says whether it has a row for each source
            node, target node or edge. `rows[role]` is each edge's row in such a table, with the
            tables of all graphs of a `vmap` laid end to end. `arrives` marks the edges that exist
            and have a target in range. `kept` marks those of them that also have a source in range.
        """
        graph = self._graph_numbers(positions.shape)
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

    def read(self, step: jax.Array, tables: Arrays, stand_ins: Arrays) -> Arrays:
        """Returns a mask of one loop step's valid edges, then each table's rows for the step.

        An edge is invalid if it lies past the last edge or has an id out of range. It gets the rows
        in `stand_ins`, which are those of a valid edge. Rows of zeros would not do: they could turn
        its message into NaN, which reaches the parameters' gradients even if it is discarded.
        """
        rows, _, kept = self._locate(self._positions(step))
        stand_in_ids = ~self._graph_numbers(kept.shape)

        def read_one(table: jax.Array, stand_in: jax.Array, role: Role) -> jax.Array:
            ids = jnp.where(kept, rows[role], stand_in_ids)
            return kernels.take_or_spare(self._flat(table), self._flat(stand_in), ids, self.backend)

        return [kept, *map(read_one, tables, stand_ins, self.roles)]

    def stand_ins(self, tables: Arrays, mesh_axes: Axes) -> Arrays:
        """Returns each table's row for the first valid edge, then whether any edge is valid.

        An edge is valid if both its ids are in range. Invalid edges read these rows in place of
        their own, so that the message function sees only real inputs and puts no spurious NaN into
        a gradient. Under `vmap`, each graph has its own such rows. A graph with no valid edge
        borrows those of another graph, which may be on another device along `mesh_axes`.
        """
        kept = in_range(self.sources, self.plan.num_rows)
        kept &= in_range(self.targets, self.plan.num_segments)
        positions = lax.broadcasted_iota(self.dtype, kept.shape, kept.ndim - 1)
        first_kept = jnp.where(kept, positions, self.num_edges - 1).min(-1, keepdims=True)
        rows, _, found = self._locate(first_kept)

        def of_all_graphs(x: jax.Array) -> jax.Array:
            x = self._flat(x)
            return lax.all_gather(x, mesh_axes, tiled=True) if mesh_axes else x

        lender = of_all_graphs(found).argmax()
        own = [self._take(x, rows[role]) for x, role in zip(tables, self.roles, strict=True)]
        filled = [
            where_rows(found, x, jnp.broadcast_to(of_all_graphs(x)[lender], x.shape)) for x in own
        ]
        return [*filled, lax.pmax(found.any(), mesh_axes) if mesh_axes else found.any()]

    def add(self, step: jax.Array, totals: Arrays, outputs: Arrays) -> Arrays:
        """Adds the results for one step of the loop over edges to `totals`, and returns those.

        Each array of `outputs` has a row for each edge of the step: the edge's message or, in a
        derivative, its share of a gradient. Each array is added to its own table in `totals`.
        `plan.results` says whether that table is indexed by target node, by source node or by edge.
        """
        rows, arrives, kept = self._locate(self._positions(step))

        def add_one(total: jax.Array, output: jax.Array, role: Role) -> jax.Array:
            if self.plan.poison:
                output = where_rows(kept, output, _bad_value(output.dtype))
            ids = jnp.where(arrives if self.plan.poison else kept, rows[role], -1).ravel()
            table, output = self._flat(total), lax.collapse(output, 0, kept.ndim)
            if role is Role.EDGE:
                return kernels.set_rows(table, ids, output).reshape(total.shape)
            return kernels.add_rows(table, ids, output, self.backend).reshape(total.shape)

        roles = without_shared(self.plan.results, self.plan.results)
        return list(map(add_one, totals, outputs, roles))


def _bad_value(dtype: np.dtype) -> np.ndarray:
    """Returns what `jnp.take` gives for an index out of range."""
    if jnp.issubdtype(dtype, jnp.inexact):
        return np.array(np.nan, dtype)
    return np.array(jnp.iinfo(dtype).min or jnp.iinfo(dtype).max, dtype)
