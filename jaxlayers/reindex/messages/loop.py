"""The loop over batches of edges that the primitive of `message_sum` compiles to.

Each step of the loop gathers the operands' rows for one batch, runs the *body* (the traced message
function, or a derivative of it) on them, and adds the body's results into running totals. The
totals are kept in float32 or wider, are updated in place, and are rounded once after the loop. Each
step adds a little rounding error to a total, so a loop of very many steps sums each *block* of
consecutive steps separately, and then adds up the blocks' sums.

The body was traced before the platform was known, for a batch that suits a CPU's cache. On an
accelerator, each step therefore runs a group of batches side by side under `vmap`. With batches of
16,384 and groups of 50, four million edges take five steps.

On an Explicit mesh, each device reads the batches from its own share of the edges and keeps totals
of its own, which are added across devices after the loop. The body sees a sharded batch.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import ShapedArray
from jax.export import is_symbolic_dim
from jax.extend.core import Jaxpr
from jax.sharding import AbstractMesh
from jax.sharding import PartitionSpec as P

from jaxlayers.common.varying import vary
from jaxlayers.reindex.backends.entries import sum_dtype
from jaxlayers.reindex.mesh_axes import Axes, axes_of
from jaxlayers.reindex.messages.plan import (
    Arrays,
    Plan,
    Role,
    ceil_div,
    mesh_of,
    resized,
    types_of,
    whole_type,
    without_shared,
)
from jaxlayers.reindex.messages.rows import DeviceEdges

# To keep an accelerator busy, one step of `message_sum`'s loop runs several batches of edges side
# by side. It takes as many batches as fit into about this many bytes on each device.
_BYTES_IN_A_LARGE_STEP = 1 << 29
# Up to this many steps of the loop add into one running total. The rounding error of that many
# float32 additions is under 1e-4 of the sum of the terms' magnitudes. `_sum_steps` splits a longer
# loop into blocks of steps, each with a total of its own.
_MOST_STEPS_IN_A_BLOCK = 1024


def run_loop(
    sources: jax.Array,
    targets: jax.Array,
    *operands: jax.Array,
    body: Jaxpr,
    plan: Plan,
    backend: str,
    on_a_cpu: bool,
    eagerly: bool = False,
) -> Arrays:
    """Runs the jaxpr `body` on each batch of edges, and returns the accumulated results.

    The docstring of `messages/primitive.py` describes the operands, `body` and `plan`. With
    `eagerly`, the loop runs in Python, and `body` runs one operation at a time.
    """
    types = [jax.typeof(x) for x in (sources, *operands)]
    with jax.sharding.use_abstract_mesh(mesh := mesh_of(types)):
        mask, *inputs = types_of(body.invars)
        outputs = tuple(types_of(body.outvars))
        stages = _Stages(plan, sources.shape, mesh, mask, tuple(inputs), outputs, backend)
        if plan.may_group and not on_a_cpu:
            stages = dataclasses.replace(stages, group=_batches_in_a_large_step(body, stages))
        if 0 in (*sources.shape, plan.num_rows, plan.num_segments):
            return list(map(stages.zeros, stages.whole_types(outputs, plan.results)))
        ids, arrays = stages.shard([sources, targets], operands)
        tables = without_shared(arrays, plan.operands)
        *stand_ins, any_kept = stages.find_stand_ins(ids, tables)

        def step(number: jax.Array, totals: Arrays) -> Arrays:
            mask, *rows = stages.read(ids, number, tables, stand_ins)
            outputs = _run_body(body, stages, mask, _with_shared(rows, arrays, plan.operands))
            return stages.add(ids, number, totals, outputs)

        count = ceil_div(sources.shape[-1], stages.group * mask.shape[-1])
        totals = _sum_steps(step, count, stages, eagerly)
        return stages.finish(ids, totals, any_kept)


def _sum_steps(step: Callable[..., Arrays], count: int, stages: "_Stages", eagerly: bool) -> Arrays:
    """Runs the `count` steps of the loop over edges, and returns the sums of their results.

    `step(number, totals)` returns the running totals with that step's results added to them.
    """

    def repeat(times: int, function: Callable[..., Arrays], totals: Arrays) -> Arrays:
        # A single step is traced without a `fori_loop`. XLA can then see that the backward pass
        # recomputes values of the forward pass, and computes those values only once.
        if eagerly or times == 1:
            return functools.reduce(lambda totals, i: function(i, totals), range(times), totals)
        return lax.fori_loop(0, times, function, totals)

    if is_symbolic_dim(count) or count <= _MOST_STEPS_IN_A_BLOCK:
        return repeat(count, step, stages.start())
    blocks = math.isqrt(count)
    length = ceil_div(count, blocks)

    def add_block(block: jax.Array, totals: Arrays) -> Arrays:
        # Each block of steps sums into fresh zeros, and its sums are then added to the totals. A
        # result with a row for each edge is the exception: each of its rows is written once and
        # never summed, so the block writes straight into its total.
        is_summed = [role is not Role.EDGE for role in stages.plan.results]
        start = [z if s else x for z, x, s in zip(stages.start(), totals, is_summed, strict=True)]
        sums = repeat(length, lambda i, sums: step(block * length + i, sums), start)
        return [x + y if s else y for x, y, s in zip(totals, sums, is_summed, strict=True)]

    return repeat(blocks, add_block, stages.start())


def _run_body(body: Jaxpr, stages: "_Stages", mask: jax.Array, inputs: Arrays) -> Arrays:
    """Runs the traced message function `body` on the batches of edges of one step of the loop.

    The first axis of `mask`, of the inputs and of the results counts those batches. An input that
    all edges share, such as a parameter, has no such axis.
    """

    def run(*inputs: jax.Array) -> Arrays:
        return jax.core.eval_jaxpr(body, (), *inputs)

    inputs = [mask, *inputs]
    axes = [0, *(None if role is Role.SHARED else 0 for role in stages.plan.operands)]
    if stages.group > 1:
        return jax.vmap(run, axes)(*inputs)
    only = (x if axis is None else x.squeeze(0) for x, axis in zip(inputs, axes, strict=True))
    return [jnp.expand_dims(output, 0) for output in run(*only)]


def _batches_in_a_large_step(body: Jaxpr, stages: "_Stages") -> int:
    """Returns how many batches of edges an accelerator runs side by side in one loop step."""
    arguments = [_bytes(x) for x in (stages.mask, *stages.row_types, *stages.result_types)]
    inner = [_bytes(x) for x in types_of([var for eqn in body.eqns for var in eqn.outvars])]
    if any(map(is_symbolic_dim, (*arguments, *inner, stages.ids_shape[-1]))):
        return 1
    # The memory of one batch is estimated as its inputs, its outputs and its largest array.
    batch = sum(arguments) + max(arguments + inner)
    most = max(_BYTES_IN_A_LARGE_STEP * stages.devices // max(batch, 1), 1)
    batches = max(ceil_div(stages.ids_shape[-1], stages.mask.shape[-1]), 1)
    # One step of the loop can run at most `most` batches of edges. The batches are spread evenly
    # over the fewest steps, so that the last step needs little padding. With 10 batches and
    # `most=8`, each of two steps runs 5.
    return ceil_div(batches, ceil_div(batches, most))


_stage = functools.partial(jax.jit, static_argnums=0, inline=True)


@dataclasses.dataclass(frozen=True)
class _Stages:
    """The parts of the loop that gather the message function's inputs and sum its outputs.

    The methods marked `@_stage` are jitted with this object as a static argument. Outside `jit`,
    every call of `message_sum` traces the message function to a new jaxpr. This object holds only
    the types of that jaxpr's inputs and outputs, so such calls still reuse the compiled methods.
    """

    plan: Plan
    ids_shape: tuple[int, ...]
    mesh: AbstractMesh
    mask: ShapedArray
    operand_types: tuple[ShapedArray, ...]
    result_types: tuple[ShapedArray, ...]
    backend: str
    group: int = 1

    @property
    def edge_axes(self) -> Axes:
        """The mesh axes that the edges are split over."""
        return axes_of(self.mask)[-1]

    @property
    def devices(self) -> int:
        """The number of parts that the edges are split into."""
        return math.prod(self.mesh.shape[axis] for axis in self.edge_axes)

    @property
    def row_types(self) -> list[ShapedArray]:
        """The types of the message function's inputs that have a row for each edge of a batch."""
        return without_shared(self.operand_types, self.plan.operands)

    @property
    def total_types(self) -> list[ShapedArray]:
        """The types of the arrays in which the loop accumulates the message function's results."""
        return list(map(self._total_type, self.result_types, self.plan.results))

    def shard(self, ids: Arrays, operands: Sequence[jax.Array]) -> tuple[Arrays, Arrays]:
        """Shards the edges' ids and the message function's operands as the loop will read them."""
        types = self.whole_types(self.operand_types, self.plan.operands)
        ids = [self._sharded_as(x, self.mask) for x in ids]
        return ids, list(map(self._sharded_as, operands, types))

    @_stage
    def find_stand_ins(self, ids: Arrays, tables: Arrays) -> Arrays:
        """Returns one valid edge's row from each of `tables`, and then whether any edge is valid.

        Padding edges and edges with an id out of range are invalid, and read these *stand-in* rows.
        On made-up rows such as zeros, the message function could give NaN, which would reach the
        gradients of parameters (see `rows.py`).
        """
        # A parameter's gradient is summed across devices, where one device's NaN would spoil the
        # sum. So a device that has no valid edge runs the message function on the rows of another
        # device's valid edge. `summed` collects the mesh axes of those sums.
        summed = set()
        for aval, role in zip(self.result_types, self.plan.results, strict=True):
            if role is Role.SHARED:
                summed |= {axis for axes in axes_of(self.mask) for axis in axes}
                summed |= _varying(self.mask) - _varying(aval)
        axes = tuple(axis for axis in self.mesh.axis_names if axis in summed)
        types = [*self.row_types, ShapedArray((), np.dtype(bool))]
        return self._on_devices(lambda edges, x: edges.stand_ins(x, axes), types)(ids, tables)

    @_stage
    def start(self) -> Arrays:
        """Returns zeros, into which the loop accumulates the message function's results."""
        return list(map(self.zeros, self.total_types))

    @_stage
    def read(self, ids: Arrays, step: jax.Array, tables: Arrays, stand_ins: Arrays) -> Arrays:
        """Gathers the message function's inputs for the edges that step `step` of the loop handles.

        Returns a mask of the valid edges, followed by each table's rows for the edges. Padding
        edges and edges with an id out of range get the rows `stand_ins`, which are those of a valid
        edge.
        """
        read = self._on_devices(DeviceEdges.read, [self.mask, *self.row_types], leading_axes=1)
        return read(ids, step, tables, stand_ins)

    @functools.partial(_stage, donate_argnames="totals")
    def add(self, ids: Arrays, step: jax.Array, totals: Arrays, outputs: Arrays) -> Arrays:
        """Adds `outputs`, one loop step's messages or their derivatives, to the sums so far."""
        roles = self.plan.results
        add = self._on_devices(DeviceEdges.add, without_shared(self.total_types, roles))
        tables = add(ids, step, without_shared(totals, roles), without_shared(outputs, roles))
        shared = [
            total + output.sum(0, total.dtype) if role is Role.SHARED else total
            for total, output, role in zip(totals, outputs, roles, strict=True)
        ]
        return _with_shared(tables, shared, roles)

    @_stage
    def finish(self, ids: Arrays, totals: Arrays, any_kept: jax.Array) -> Arrays:
        """After the loop, adds the devices' partial sums and rounds them to the result dtypes."""

        def finish_one(total: jax.Array, role: Role, aval: ShapedArray) -> jax.Array:
            if role is Role.SHARED:
                # A `SHARED` result is one sum over all edges, such as a parameter's gradient. If no
                # edge has its ids in range (`any_kept` is false), that sum must be zero. But the
                # loop has run on arbitrary rows in that case, and may have produced NaN.
                total = jnp.where(any_kept, total, jnp.zeros_like(total))
            elif role is not Role.EDGE and self.edge_axes:
                add = self._on_devices(lambda _, x: [lax.psum(x, self.edge_axes)], [aval])
                (total,) = add(ids, total)
            return total.astype(aval.dtype)

        roles = self.plan.results
        return list(map(finish_one, totals, roles, self.whole_types(self.result_types, roles)))

    def whole_types(self, types: Sequence[ShapedArray], roles: Sequence[Role]) -> list[ShapedArray]:
        """Returns the types of the loop's operands or results, given those for one batch of edges.

        `roles` says what each array has a row for. For example, `TARGET` means a row for each
        target node, so the type `[edges in a batch, 8]` gives `[target nodes, 8]`.
        """
        pairs = zip(types, roles, strict=True)
        return [whole_type(aval, role, self.plan, self.ids_shape) for aval, role in pairs]

    def _total_type(self, rows: ShapedArray, role: Role) -> ShapedArray:
        """Returns the type of a running total, given the type of one batch's result.

        Each device sums its own edges into its own table of nodes. With 4 devices and 10 nodes, the
        total is therefore an array of 40 rows, of which each device holds 10.
        """
        aval = whole_type(rows, role, self.plan, self.ids_shape)
        if role in (Role.SOURCE, Role.TARGET):
            axis = self.mask.ndim - 1
            aval = resized(aval, axis, self.devices * aval.shape[axis], self.edge_axes)
        return aval if role is Role.EDGE else aval.update(dtype=sum_dtype(aval.dtype))

    def _sharded_as(self, x: jax.Array, aval: ShapedArray) -> jax.Array:
        return jax.reshard(x, aval.sharding.spec) if self.mesh.explicit_axes else x

    def zeros(self, aval: ShapedArray) -> jax.Array:
        """Returns zeros that are sharded, and vary inside `shard_map`, as `aval` says."""
        return vary(self._sharded_as(jnp.zeros(aval.shape, aval.dtype), aval), _varying(aval))

    def _on_devices(
        self, method: Callable[..., Arrays], types: Sequence[ShapedArray], leading_axes: int = 0
    ) -> Callable[..., Arrays]:
        """Wraps a method of `rows.DeviceEdges` so that each device runs it on its own edges.

        The results are sharded as `types` says, after `leading_axes` axes that are not sharded.
        """

        def local(ids: Arrays, *arguments: Any) -> Arrays:
            edges = DeviceEdges(
                ids, self.plan, self.group, self.mask.shape[-1] // self.devices, self.backend
            )
            return method(edges, *arguments)

        def everywhere(*arguments: Any) -> Arrays:
            specs = [P(*[None] * leading_axes, *aval.sharding.spec) for aval in types]
            axes = set(self.mesh.explicit_axes)
            run = jax.shard_map(local, out_specs=specs, axis_names=axes, check_vma=False)
            return list(map(vary, run(*arguments), map(_varying, types)))

        return everywhere if self.mesh.explicit_axes else local


def _with_shared(rows: Arrays, shared: Sequence[jax.Array], roles: Sequence[Role]) -> Arrays:
    """Merges two lists of the message function's inputs or outputs into one, ordered as `roles`.

    An array with the role `SHARED` is one value for all edges, such as a parameter, and is taken
    from `shared` at its own index. The others come from `rows` in turn. For example, the roles
    `[SOURCE, SHARED, EDGE]` give `[rows[0], shared[1], rows[1]]`.
    """
    remaining = iter(rows)
    pairs = zip(shared, roles, strict=True)
    return [x if role is Role.SHARED else next(remaining) for x, role in pairs]


def _varying(aval: ShapedArray) -> frozenset[Any]:
    return aval.manual_axis_type.varying


def _bytes(aval: ShapedArray) -> int:
    return aval.size * aval.dtype.itemsize
