"""The loop over batches of edges that the primitive of `message_sum` compiles to.

Each step of the loop gathers the operands' rows for one batch, runs the body on them, and adds the
body's results into running totals. The totals are kept in float32 or wider, are updated in place,
and are rounded once after the loop.

The body was traced before the platform was known, for a batch that suits a CPU's cache. On an
accelerator, each step therefore runs a group of batches side by side under `vmap`. With batches of
8,192 and groups of 100, four million edges take five steps.

On an Explicit mesh, each device reads the batches from its own share of the edges and keeps totals
of its own, which are added across devices after the loop. The body sees a sharded batch.
"""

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
from jaxlayers.reindex.mesh_axes import axes_of
from jaxlayers.reindex.messages.plan import (
    Arrays,
    Plan,
    Role,
    mesh_of,
    resized,
    types_of,
    whole_type,
    without_shared,
)
from jaxlayers.reindex.messages.rows import DeviceEdges

# On an accelerator, one step of the loop works on about this many bytes for each device.
_BYTES_IN_A_LARGE_STEP = 1 << 29


def run_loop(
    sources: jax.Array,
    targets: jax.Array,
    *operands: jax.Array,
    body: Jaxpr,
    plan: Plan,
    on_a_cpu: bool,
) -> Arrays:
    """Computes the primitive's results. `primitive.py` describes the arguments."""
    types = [jax.typeof(x) for x in (sources, *operands)]
    with jax.sharding.use_abstract_mesh(mesh := mesh_of(types)):
        return _Loop(body, plan, sources.shape, mesh, on_a_cpu).run(sources, targets, operands)


class _Loop:
    """Arranges the steps of one loop, and spreads the work of each over the devices."""

    def __init__(
        self, body: Jaxpr, plan: Plan, ids_shape: Sequence[int], mesh: AbstractMesh, on_a_cpu: bool
    ) -> None:
        self.body, self.plan, self.ids_shape, self.mesh = body, plan, ids_shape, mesh
        self.mask, *self.operand_types = types_of(body.invars)
        self.result_types = types_of(body.outvars)
        self.edge_axes = axes_of(self.mask)[-1]
        self.devices = math.prod(mesh.shape[axis] for axis in self.edge_axes)
        self.on_a_cpu = on_a_cpu
        self.group = 1 if on_a_cpu or not plan.may_group else self._batches_in_a_large_step()

    def _batches_in_a_large_step(self) -> int:
        """Estimates a batch's memory as its inputs, its outputs and its largest array."""
        inner = types_of([var for eqn in self.body.eqns for var in eqn.outvars])
        rows = without_shared(self.operand_types, self.plan.operands)
        sizes = [_bytes(x) for x in (self.mask, *rows, *self.result_types, *inner)]
        if any(map(is_symbolic_dim, (*sizes, self.ids_shape[-1]))):
            return 1
        batch = sum(sizes[: len(sizes) - len(inner)]) + max(sizes)
        most = max(_BYTES_IN_A_LARGE_STEP * self.devices // max(batch, 1), 1)
        batches = max(_ceil_div(self.ids_shape[-1], self.mask.shape[-1]), 1)
        # Steps of equal size leave the last one with the fewest edges to drop.
        return _ceil_div(batches, _ceil_div(batches, most))

    def run(self, sources: jax.Array, targets: jax.Array, operands: Sequence[jax.Array]) -> Arrays:
        """Returns the results, summed over all steps and devices."""
        plan = self.plan
        results = self._whole_types(self.result_types, plan.results)
        if 0 in (*self.ids_shape, plan.num_rows, plan.num_segments):
            return [self._zeros(aval) for aval in results]
        ids = [self._sharded_as(x, self.mask) for x in (sources, targets)]
        operands = list(
            map(self._sharded_as, operands, self._whole_types(self.operand_types, plan.operands))
        )
        tables = without_shared(operands, plan.operands)
        row_types = without_shared(self.operand_types, plan.operands)
        total_types = list(map(self._total_type, self.result_types, plan.results))
        row_total_types = without_shared(total_types, plan.results)

        # The body adds a batch's rows together only for a shared result. Without one, a NaN in
        # the row of a dropped edge is discarded with that row, and needs no stand-in.
        stand_ins, any_kept = None, None
        if Role.SHARED in plan.results:
            stand_ins, any_kept = self._find_stand_ins(ids, tables, row_types)

        def step(number: jax.Array, totals: Arrays) -> Arrays:
            read = self._on_devices(DeviceEdges.read, [self.mask, *row_types], leading_axes=1)
            mask, *rows = read(ids, number, tables, stand_ins)
            outputs = self._run_body(mask, _merge(rows, operands, plan.operands))
            row_totals = self._on_devices(DeviceEdges.add, row_total_types)(
                ids,
                number,
                without_shared(totals, plan.results),
                without_shared(outputs, plan.results),
            )
            shared = [
                total + output.sum(0, total.dtype) if role is Role.SHARED else total
                for total, output, role in zip(totals, outputs, plan.results, strict=True)
            ]
            return _merge(row_totals, shared, plan.results)

        steps = _ceil_div(self.ids_shape[-1], self.group * self.mask.shape[-1])
        totals = lax.fori_loop(0, steps, step, list(map(self._zeros, total_types)))

        def finish(total: jax.Array, role: Role, aval: ShapedArray) -> jax.Array:
            if role is Role.SHARED:
                total = jnp.where(any_kept, total, jnp.zeros_like(total))  # type: ignore[arg-type]
            elif role is not Role.EDGE and self.edge_axes:
                add = self._on_devices(lambda _, x: [lax.psum(x, self.edge_axes)], [aval])
                (total,) = add(ids, total)
            return total.astype(aval.dtype)

        return list(map(finish, totals, plan.results, results))

    def _run_body(self, mask: jax.Array, inputs: Arrays) -> Arrays:
        """Runs the body on each batch of a step. The batches lie along the first axis."""

        def run(*inputs: jax.Array) -> Arrays:
            return jax.core.eval_jaxpr(self.body, (), *inputs)

        inputs = [mask, *inputs]
        axes = [0, *(None if role is Role.SHARED else 0 for role in self.plan.operands)]
        if self.group > 1:
            return jax.vmap(run, axes)(*inputs)
        only = (x if axis is None else x.squeeze(0) for x, axis in zip(inputs, axes, strict=True))
        return [jnp.expand_dims(output, 0) for output in run(*only)]

    def _find_stand_ins(
        self, ids: Arrays, tables: Arrays, row_types: Sequence[ShapedArray]
    ) -> tuple[Arrays, jax.Array]:
        """Returns the rows that dropped edges are given, and whether any edge is kept."""
        # A NaN on one device would spread along the mesh axes that a shared result is summed over.
        summed = {axis for axes in axes_of(self.mask) for axis in axes}
        for aval, role in zip(self.result_types, self.plan.results, strict=True):
            if role is Role.SHARED:
                summed |= _varying(self.mask) - _varying(aval)
        axes = tuple(axis for axis in self.mesh.axis_names if axis in summed)
        flag = ShapedArray((), np.dtype(bool))
        find = self._on_devices(lambda edges, x: edges.stand_ins(x, axes), [*row_types, flag])
        *rows, any_kept = find(ids, tables)
        return rows, any_kept

    def _whole_types(self, types: list[ShapedArray], roles: Sequence[Role]) -> list[ShapedArray]:
        pairs = zip(types, roles, strict=True)
        return [whole_type(aval, role, self.plan, self.ids_shape) for aval, role in pairs]

    def _total_type(self, rows: ShapedArray, role: Role) -> ShapedArray:
        """Returns the type of a running total. The devices' own tables lie end to end in it."""
        aval = whole_type(rows, role, self.plan, self.ids_shape)
        if role in (Role.SOURCE, Role.TARGET):
            axis = self.mask.ndim - 1
            aval = resized(aval, axis, self.devices * aval.shape[axis], self.edge_axes)
        return aval if role is Role.EDGE else aval.update(dtype=sum_dtype(aval.dtype))

    def _sharded_as(self, x: jax.Array, aval: ShapedArray) -> jax.Array:
        return jax.reshard(x, aval.sharding.spec) if self.mesh.explicit_axes else x

    def _zeros(self, aval: ShapedArray) -> jax.Array:
        return vary(self._sharded_as(jnp.zeros(aval.shape, aval.dtype), aval), _varying(aval))

    def _on_devices(
        self, method: Callable[..., Arrays], types: Sequence[ShapedArray], leading_axes: int = 0
    ) -> Callable[..., Arrays]:
        """Runs a method of `DeviceEdges` on each device. Its results are sharded as `types`."""

        def local(ids: Arrays, *arguments: Any) -> Arrays:
            edges = DeviceEdges(
                ids, self.plan, self.group, self.mask.shape[-1] // self.devices, self.on_a_cpu
            )
            return method(edges, *arguments)

        def everywhere(*arguments: Any) -> Arrays:
            specs = [P(*[None] * leading_axes, *aval.sharding.spec) for aval in types]
            axes = set(self.mesh.explicit_axes)
            run = jax.shard_map(local, out_specs=specs, axis_names=axes, check_vma=False)
            return list(map(vary, run(*arguments), map(_varying, types)))

        return everywhere if self.mesh.explicit_axes else local


def _merge(rows: Arrays, shared: Sequence[jax.Array], roles: Sequence[Role]) -> Arrays:
    """Returns `shared`, in which `rows` replace the arrays of every role but `SHARED` in turn."""
    remaining = iter(rows)
    pairs = zip(shared, roles, strict=True)
    return [x if role is Role.SHARED else next(remaining) for x, role in pairs]


def _varying(aval: ShapedArray) -> frozenset[Any]:
    return aval.manual_axis_type.varying


def _bytes(aval: ShapedArray) -> int:
    return aval.size * aval.dtype.itemsize


def _ceil_div(a: int, b: int) -> int:
    return (a + b - 1) // b
