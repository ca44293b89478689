"""Spreads the primitives over a mesh.

The largest table that a primitive reads through ids stays where it is, and the other operands are
resharded to match it. Each device works on the entries whose rows it holds, and the devices'
partial results are reduced before they are rounded.

For example, take `gather_sum` of a table of 8 rows that is split by row over two devices. Both
devices get all the ids. The second subtracts 4 from them, so that on each device the ids of the
other's rows are out of range and are dropped. A `psum` then adds the two float32 results.

`_Plan` decides what each device computes, from the operands' shardings. On an Explicit mesh the
shardings are in the types, and the plan runs in `shard_map`. On an Auto mesh only the compiler
knows them, so the plan is made in a callback of `custom_partitioning`.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import jax
from jax import lax
from jax.core import ShapedArray
from jax.experimental.custom_partitioning import custom_partitioning
from jax.experimental.xla_metadata import set_xla_metadata
from jax.sharding import AbstractMesh, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxlayers.reindex.backends.entries import in_range, sum_dtype
from jaxlayers.reindex.layout import IDS, ROWS, SEGMENTS, SORTED_DIMS, TABLES, Dims, Layout, indexed
from jaxlayers.reindex.local import Arrays
from jaxlayers.reindex.mesh_axes import Axes, axes_of, to_spec


class Reduction(NamedTuple):
    """What a primitive does on each device, and how the devices' results are combined.

    Attributes:
        result: The name in `Layout` of the array that is computed: "target" or "weights".
        local: The function of `local.py` that computes one device's partial result.
        combine: The collective that combines partial results over mesh axes, such as `lax.psum`.
    """

    result: str
    local: Callable[..., jax.Array]
    combine: Callable[[jax.Array, Axes], jax.Array]


def _assign(claims: Iterable[tuple[str, Axes]]) -> dict[str, Axes]:
    """Decides which mesh axes split each array dimension, from requests `(dimension, axes)`.

    Requests are granted in order. A request is skipped if its dimension already has mesh axes, or
    if another dimension has taken any of its axes.
    """
    granted: dict[str, Axes] = {}
    for dim, axes in claims:
        if axes and dim not in granted and set(axes).isdisjoint(itertools.chain(*granted.values())):
            granted[dim] = axes
    return granted


def _of_result(layout: Layout, result: str, axes: Mapping[str, Axes], segments: Axes) -> list[Axes]:
    """Returns the mesh axes of each dimension of the result.

    The result's dimension of segments, if it has one, gets the mesh axes `segments`, unless another
    dimension of the result already uses one of those axes.
    """
    dims = layout.dims()[result]
    claims = [(d, axes.get(d, ())) for d in dims]
    granted = _assign([*claims, (indexed(dims) or "", segments)])
    return [granted.get(d, ()) for d in dims]


def result_sharding(
    layout: Layout, result: str, operands: Mapping[str, ShapedArray], segment_axes: Axes
) -> NamedSharding:
    """Returns the sharding of a primitive's result on an Explicit mesh.

    Each dimension of the result is sharded like the same dimension of an operand. If two dimensions
    want one mesh axis, the operands with a value for each entry, such as the ids, win over the
    tables that are read through ids.
    """
    dims = layout.dims()
    roles = [role for role in (*TABLES, *IDS, "weights") if role in operands]
    claims = (
        (dim, axes)
        for role in sorted(roles, key=lambda role: indexed(dims[role]) is not None)
        for dim, axes in zip(dims[role], axes_of(operands[role]), strict=True)
        if dim in dims[result]
    )
    meshes = [x.sharding.mesh for x in operands.values()]
    mesh = next((mesh for mesh in meshes if not mesh.empty), meshes[0])
    if mesh.empty and segment_axes:
        mesh = jax.sharding.get_abstract_mesh()
        # No operand is on a mesh. If there is no current mesh (`jax.set_mesh`) either, the sum is
        # computed on one device, and the caller applies the user's `out_sharding` afterwards.
        segment_axes = () if mesh.empty else segment_axes
    return NamedSharding(mesh, to_spec(_of_result(layout, result, _assign(claims), segment_axes)))


class _Plan:
    """Which mesh axes split which dimensions while a primitive runs."""

    def __init__(
        self,
        reduction: Reduction,
        layout: Layout,
        operands: Mapping[str, ShapedArray | jax.ShapeDtypeStruct],
        operand_axes: Callable[[Any], Iterable[Axes]],
        segment_axes: Axes,
    ) -> None:
        dims = layout.dims()
        # `_assign` lets earlier operands keep their sharding, and later operands are resharded to
        # match. So the largest table that is read through ids is listed first, and the ids and
        # weights, which are cheap to move, are listed last.
        tables = [role for role in TABLES if role in operands]
        tables.sort(
            key=lambda role: (not indexed(dims[role]), -_comparable_size(operands[role].size))
        )
        self.axes = _assign(
            claim
            for role in (*tables, *IDS, "weights")
            if role in operands
            for claim in zip(dims[role], operand_axes(operands[role]), strict=True)
        )
        self.reduction, self.out = reduction, dims[reduction.result]
        self.out_axes = _of_result(layout, reduction.result, self.axes, segment_axes)
        self.segment_axes = dict(zip(self.out, self.out_axes, strict=True)).get(
            indexed(self.out) or "", ()
        )
        # `presorted` means that the kernels get the sort order that an `Edges` object computed in
        # advance. That order describes all entries and all rows, so it is not used if the entries,
        # the rows or the segments are split over devices.
        split = self.segment_axes or self.axes.keys() & {*layout.entries, ROWS, SEGMENTS}
        self.layout = layout._replace(presorted=False) if split else layout
        self.roles = self.layout.roles(reduction.result)

    def spec(self, role: str) -> P:
        return to_spec(self.axes.get(d, ()) for d in self.layout.dims()[role])

    def run(self, arrays: Arrays, *, out_dtype: Any, **options: Any) -> jax.Array:
        """Computes one device's share of the result from its share of the arrays."""
        arrays = {role: arrays[role] for role in self.roles}
        reduced = tuple(a for d, axes in self.axes.items() if d not in self.out for a in axes)
        for role, ids in zip(TABLES, IDS, strict=True):
            dims: Dims = self.layout.dims()[role]
            if axes := self.axes.get(rows := indexed(dims) or ""):
                count, everywhere = arrays[role].shape[dims.index(rows)], arrays[ids]
                arrays[ids] = _from_own_start(everywhere, axes, count)
                if options.get("poison"):
                    valid = in_range(everywhere, count * lax.axis_size(axes))
                    options["foreign"] = valid & ~in_range(arrays[ids], count)

        # `segment_axes` are the mesh axes that split the result's segments. Along the leading ones,
        # `own`, the devices hold the same entries and need not combine their results, so each
        # device computes only its own segments. Along the rest, `kept`, each device computes all
        # the segments, and slices out its share after the devices' results have been combined.
        own = tuple(itertools.takewhile(lambda axis: axis not in reduced, self.segment_axes))
        kept = self.segment_axes[len(own) :]
        if own:
            options["num_segments"] //= lax.axis_size(own)
            ids_of_all = arrays["target_ids"]
            arrays["target_ids"] = _from_own_start(ids_of_all, own, options["num_segments"])
            if "target_keys" in arrays:
                arrays["target_keys"] = self._own_segments(arrays["target_keys"], own)
        dtype = sum_dtype(arrays["source"].dtype) if reduced else out_dtype
        if reduced and sum_dtype(out_dtype).itemsize > dtype.itemsize:
            dtype = sum_dtype(out_dtype)
        out = self.reduction.local(arrays, layout=self.layout, out_dtype=dtype, **options)
        if reduced:
            out = self.reduction.combine(out, reduced)
        if kept:
            out = self._own_segments(out, kept)
        return out.astype(out_dtype)

    def _own_segments(self, table: jax.Array, axes: Axes) -> jax.Array:
        """Slices this device's segments out of `table`, which has the result's dimensions."""
        axis = self.out.index(indexed(self.out))
        count = table.shape[axis] // lax.axis_size(axes)
        return lax.dynamic_slice_in_dim(table, lax.axis_index(axes) * count, count, axis)


def _comparable_size(size: int) -> float:
    return math.inf if jax.export.is_symbolic_dim(size) else size


def _from_own_start(ids: jax.Array, axes: Axes, count: int) -> jax.Array:
    """Makes ids count from this device's first row, where each device has `count` rows."""
    return ids - lax.axis_index(axes).astype(ids.dtype) * count


def on_explicit_mesh(
    reduction: Reduction,
    arrays: Arrays,
    *,
    layout: Layout,
    out_sharding: NamedSharding,
    segment_axes: Axes,
    **options: Any,
) -> jax.Array:
    """Runs a primitive on arrays whose types hold their shardings."""
    types = {role: jax.typeof(x) for role, x in arrays.items()}
    plan = _Plan(reduction, layout, types, axes_of, segment_axes)
    with jax.sharding.use_abstract_mesh(out_sharding.mesh.abstract_mesh):
        out = jax.shard_map(
            lambda arrays: plan.run(arrays, **options),
            out_specs=to_spec(plan.out_axes),
            axis_names=set(out_sharding.mesh.explicit_axes),
            check_vma=False,
        )({role: jax.reshard(arrays[role], plan.spec(role)) for role in plan.roles})
        return jax.reshard(out, out_sharding.spec)


def on_auto_mesh(
    reduction: Reduction, arrays: Arrays, *, layout: Layout, **options: Any
) -> jax.Array:
    """Runs a primitive on arrays whose shardings the compiler will choose."""
    roles, dims = list(arrays), layout.dims()
    out = dims[reduction.result]

    def partition(mesh: Mesh, operands: Any, result: jax.ShapeDtypeStruct) -> Any:
        def even_axes(x: jax.ShapeDtypeStruct) -> list[Axes]:
            # A dimension that the devices do not divide evenly is replicated instead of split. XLA
            # would pad its shards with arbitrary values, and those would end up in the sums.
            return [
                () if size % math.prod(mesh.shape[axis] for axis in axes) else axes
                for size, axes in zip(x.shape, axes_of(x), strict=True)
            ]

        def run(*operands: jax.Array) -> jax.Array:
            # `custom_partitioning` traces this function on one device's shards, but with the
            # caller's mesh still set as the current mesh. The shards are local arrays, so the
            # current mesh is replaced by an empty one.
            with jax.sharding.use_abstract_mesh(AbstractMesh((), ())):
                return plan.run(dict(zip(roles, operands, strict=True)), **options)

        types = dict(zip(roles, operands, strict=True))
        segments = dict(zip(out, even_axes(result), strict=True)).get(indexed(out) or "", ())
        plan = _Plan(reduction, layout, types, even_axes, segments)
        specs = (plan.spec(r) if r in plan.roles else to_spec(even_axes(types[r])) for r in roles)
        shardings = tuple(NamedSharding(mesh, spec) for spec in specs)
        return mesh, run, NamedSharding(mesh, to_spec(plan.out_axes)), shardings

    def whole(*operands: jax.Array) -> jax.Array:
        return reduction.local(dict(zip(roles, operands, strict=True)), layout=layout, **options)

    in_order = dict.fromkeys(d for role in roles for d in dims[role])
    call = custom_partitioning(whole)
    call.def_partition(
        partition,
        sharding_rule=f"{', '.join(' '.join(dims[role]) for role in roles)} -> {' '.join(out)}",
        reduction_factors=tuple(d for d in in_order if d not in (*out, *SORTED_DIMS)),
    )
    # The key of JAX's persistent compilation cache does not cover what the `partition` callback
    # does. So the reduction's name, layout and options go into the program as metadata. Otherwise
    # two programs that differ only in those would share a cache entry.
    with set_xla_metadata(jaxlayers=str((reduction.local.__name__, layout, options))):
        return call(*arrays.values())
