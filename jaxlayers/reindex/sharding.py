"""Spreads the gather and the segment-sum over a mesh.

The rows that a segment-sum adds never move. Each device sums its own, and the partial sums are
reduced before they are rounded. An Explicit mesh has the shardings in the types, and takes
`shard_map`; on an Auto mesh only the compiler knows them, and that takes `custom_partitioning`.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
from jax import lax
from jax.core import ShapedArray
from jax.experimental.custom_partitioning import custom_partitioning
from jax.experimental.xla_metadata import set_xla_metadata
from jax.sharding import AbstractMesh, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxlayers.reindex.implementations import local_sum, sum_dtype
from jaxlayers.reindex.layout import Dims, Layout

# The names of the mesh axes that one dimension is split over, major to minor.
Axes = tuple[Any, ...]


def spec_axes(spec: P, ndim: int) -> tuple[Axes, ...]:
    """Returns the mesh axes that `spec` gives to each of `ndim` dimensions."""
    entries = (*spec.partitions, *[None] * (ndim - len(spec.partitions)))
    return tuple(() if e is None else e if isinstance(e, tuple) else (e,) for e in entries)


def axes_of(x: Any) -> tuple[Axes, ...]:
    """Returns the mesh axes of each dimension of an abstract value."""
    return spec_axes(x.sharding.spec, x.ndim)


def _spec(dims: Iterable[Axes]) -> P:
    return P(*(axes or None for axes in dims))


def _without(dims: Sequence[Axes], taken: Iterable[Axes]) -> tuple[Axes, ...]:
    """Replicates each dimension that would share a mesh axis with one of `taken`."""
    names = set(itertools.chain(*taken))
    return tuple(axes if names.isdisjoint(axes) else () for axes in dims)


def _batch_axes(first: Sequence[Axes], second: Sequence[Axes], layout: Layout) -> tuple[Axes, ...]:
    spare = _without(second, first)
    return tuple(first[i] or spare[i] for i in range(layout.batch_dims))


def _result_sharding(dims: Iterable[Axes], *operands: ShapedArray) -> NamedSharding:
    mesh = next((x for x in operands if not x.sharding.mesh.empty), operands[0]).sharding.mesh
    return NamedSharding(mesh, _spec(dims))


def gather_sharding(table: ShapedArray, ids: ShapedArray, layout: Layout) -> NamedSharding:
    """Shards the rows as their indices, and further as the table where that is possible."""
    dims = layout.of_table(axes_of(table), axes_of(ids))
    dims = dims._replace(batch=_batch_axes(axes_of(ids), axes_of(table), layout))
    outer, inner = (_without(part, dims.ids()) for part in (dims.outer, dims.inner))
    return _result_sharding(dims._replace(outer=outer, inner=inner).rows(), table, ids)


def _plan(
    data: Sequence[Axes], ids: Sequence[Axes], segment_axes: Axes, layout: Layout
) -> tuple[Dims, Axes]:
    """Returns the axes of the data and of the segments, as the sum will run."""
    dims = layout.of_rows(data, len(ids))._replace(batch=_batch_axes(data, ids, layout))
    return dims, _without([segment_axes], dims.table(()))[0]


def sum_sharding(
    data: ShapedArray, ids: ShapedArray, segment_axes: Axes, layout: Layout
) -> NamedSharding:
    """Shards the sums as the data, and their segments over `segment_axes` if those are free."""
    dims, segment_axes = _plan(axes_of(data), axes_of(ids), segment_axes, layout)
    return _result_sharding(dims.table(segment_axes), data, ids)


def _device_sum(
    dims: Dims,
    segment_axes: Axes,
    *,
    layout: Layout,
    num_segments: int,
    out_dtype: Any,
    **options: Any,
) -> Callable[[jax.Array, jax.Array], jax.Array]:
    """Returns what each device does with its share of the data and the ids."""
    reduced = tuple(itertools.chain(*dims.indexed))
    # Devices that hold the same rows need only sum those of their own segments. Along the other
    # axes, they have to sum for every segment and keep their share after the reduction.
    own = tuple(itertools.takewhile(lambda axis: axis not in reduced, segment_axes))
    kept = segment_axes[len(own) :]

    def run(data: jax.Array, ids: jax.Array) -> jax.Array:
        count = num_segments
        if own:
            count //= lax.axis_size(own)
            ids -= lax.axis_index(own).astype(ids.dtype) * count
        dtype = sum_dtype(data.dtype) if reduced else out_dtype
        sums = local_sum(data, ids, layout=layout, num_segments=count, out_dtype=dtype, **options)
        sums = lax.psum(sums, reduced)
        if kept:
            count //= lax.axis_size(kept)
            sums = lax.dynamic_slice_in_dim(sums, lax.axis_index(kept) * count, count, layout.axis)
        return sums.astype(out_dtype)

    return run


def explicit_sum(
    data: jax.Array, ids: jax.Array, *, mesh: AbstractMesh, segment_axes: Axes, **options: Any
) -> jax.Array:
    """The segment-sum of arrays whose types hold their shardings."""
    axes = axes_of(jax.typeof(data)), axes_of(jax.typeof(ids))
    dims, segment_axes = _plan(*axes, segment_axes, options["layout"])
    specs = _spec(dims.rows()), _spec(dims.ids())
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.shard_map(
            _device_sum(dims, segment_axes, **options),
            out_specs=_spec(dims.table(segment_axes)),
            axis_names=set(mesh.explicit_axes),
            check_vma=False,
        )(*jax.reshard((data, ids), specs))


def auto_sum(data: jax.Array, ids: jax.Array, **options: Any) -> jax.Array:
    """The segment-sum of arrays whose shardings the compiler will choose."""
    layout = options["layout"]

    def partition(mesh: Mesh, operands: Any, result: jax.ShapeDtypeStruct) -> Any:
        def even_axes(x: jax.ShapeDtypeStruct) -> list[Axes]:
            # XLA pads an uneven split with arbitrary values, which would be summed.
            return [
                () if size % math.prod(mesh.shape[axis] for axis in axes) else axes
                for size, axes in zip(x.shape, axes_of(x), strict=True)
            ]

        data_axes, ids_axes = map(even_axes, operands)
        dims, segment_axes = _plan(data_axes, ids_axes, even_axes(result)[layout.axis], layout)
        out, *ins = (
            NamedSharding(mesh, _spec(axes))
            for axes in (dims.table(segment_axes), dims.rows(), dims.ids())
        )

        def run(data: jax.Array, ids: jax.Array) -> jax.Array:
            # This is traced during compilation, where the caller's mesh is still set.
            with jax.sharding.use_abstract_mesh(AbstractMesh((), ())):
                return _device_sum(dims, segment_axes, **options)(data, ids)

        return mesh, run, out, tuple(ins)

    names = layout.of_rows([f"d{i}" for i in range(data.ndim)], ids.ndim)
    rows, indices, table = map(" ".join, (names.rows(), names.ids(), names.table("segments")))
    call = custom_partitioning(lambda data, ids: local_sum(data, ids, **options))
    call.def_partition(
        partition, sharding_rule=f"{rows}, {indices} -> {table}", reduction_factors=names.indexed
    )
    # The persistent cache cannot see into `partition`, and would confuse the implementations.
    with set_xla_metadata(jaxlayers_implementation=options["implementation"]):
        return call(data, ids)


def vary_like(x: jax.Array, other: jax.Array) -> jax.Array:
    """Inside `shard_map`, marks `x` as varying over the axes that `other` varies over."""
    axes = varying_axes(other, beyond=jax.typeof(x))
    return lax.pcast(x, axes, to="varying") if axes else x


def varying_axes(x: jax.Array, beyond: ShapedArray) -> Axes:
    """Returns the manual axes that `x` varies over and `beyond` does not, in the mesh's order."""
    aval = jax.typeof(x)
    axes = aval.manual_axis_type.varying - beyond.manual_axis_type.varying
    return tuple(axis for axis in aval.sharding.mesh.axis_names if axis in axes)
