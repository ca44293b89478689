"""The gather and the segment-sum as two linear primitives, each the transpose of the other.

Derivatives of every order, under any nesting of `vmap`, are again these two, so none of them falls
back on XLA's scatter. `lowering.py` says what they compile to.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxlayers.reindex import lowering, sharding
from jaxlayers.reindex.implementations import sum_dtype
from jaxlayers.reindex.layout import Layout

# gather_p(table, ids, *, layout, fill, out_dtype, implementation, forward_mode). An id out of range
# gives `fill`, or jnp.take's for None. `implementation` is for the transpose.
gather_p = Primitive("batch_reindex")
# segment_sum_p(data, ids, *, layout, num_segments, segment_axes, out_dtype, implementation). An id
# out of range drops its row. `segment_axes` are the Explicit mesh axes to split the segments over.
segment_sum_p = Primitive("segment_sum")


def _run_eagerly(primitive: Primitive, *operands: jax.Array, **params: Any) -> jax.Array:
    with jax.disable_jit(False):
        return _compiled(primitive, tuple(params.items()), *operands)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _compiled(primitive: Primitive, params: Any, *operands: jax.Array) -> jax.Array:
    return primitive.bind(*operands, **dict(params))


def _result_type(x: ShapedArray, ids: ShapedArray, **changes: Any) -> ShapedArray:
    varying = x.manual_axis_type.varying | ids.manual_axis_type.varying
    return x.update(manual_axis_type=jax.sharding.ManualAxisType(varying=varying), **changes)


def _gather_type(
    table: ShapedArray, ids: ShapedArray, *, layout: Layout, out_dtype: Any, **_: Any
) -> ShapedArray:
    return _result_type(
        table,
        ids,
        shape=layout.of_table(table.shape, ids.shape).rows(),
        dtype=out_dtype,
        weak_type=table.weak_type and out_dtype == table.dtype,
        sharding=sharding.gather_sharding(table, ids, layout),
    )


def _sum_type(data: ShapedArray, ids: ShapedArray, *, layout: Layout, **params: Any) -> ShapedArray:
    return _result_type(
        data,
        ids,
        shape=layout.of_rows(data.shape, ids.ndim).table(params["num_segments"]),
        dtype=params["out_dtype"],
        weak_type=False,
        sharding=sharding.sum_sharding(data, ids, params["segment_axes"], layout),
    )


def _as_cotangent_of(x: jax.Array, primal: ShapedArray) -> jax.Array:
    target = primal.to_ct_aval().sharding
    return x if jax.typeof(x).sharding.spec == target.spec else jax.reshard(x, target)


def _table_gradient(
    cotangent: jax.Array, ids: jax.Array, table: ShapedArray, params: dict[str, Any]
) -> jax.Array:
    # Inside shard_map, devices that share a table share its gradient too. Their sums are reduced
    # here, because JAX would do it only after they have been rounded.
    shared = sharding.varying_axes(cotangent, beyond=table)
    layout = params["layout"]
    sums = segment_sum_p.bind(
        cotangent,
        ids,
        layout=layout,
        num_segments=table.shape[layout.axis],
        segment_axes=sharding.axes_of(table)[layout.axis],
        out_dtype=sum_dtype(cotangent.dtype) if shared else table.dtype,
        implementation=params["implementation"],
    )
    if shared:
        sums = lax.psum(sums, shared).astype(table.dtype)
    return _as_cotangent_of(sums, table)


def _gather_jvp(primals: Any, tangents: Any, **params: Any) -> tuple[jax.Array, jax.Array]:
    (table, ids), (tangent, _) = primals, tangents
    if params["forward_mode"]:
        rows = gather_p.bind(table, ids, **params)
        return rows, gather_p.bind(tangent, ids, **(params | {"fill": 0}))

    # The custom_vjp goes on here, after any inner vmap has joined the indices. Batched itself, it
    # would build a rounded gradient of the whole table for each example and then add those up.
    table_type = jax.typeof(table)

    def gather(table: jax.Array, ids: jax.Array) -> jax.Array:
        return gather_p.bind(table, ids, **(params | {"forward_mode": True}))

    reindex = jax.custom_vjp(gather)
    reindex.defvjp(
        lambda table, ids: (gather(table, ids), ids),
        lambda ids, cotangent: (_table_gradient(cotangent, ids, table_type, params), None),
    )
    return jax.jvp(lambda table: reindex(table, ids), (table,), (tangent,))


def _gather_transpose(cotangent: Any, table: Any, ids: jax.Array, **params: Any) -> list[Any]:
    if isinstance(cotangent, ad.Zero):
        return [None, None]
    return [_table_gradient(cotangent, ids, table.aval, params), None]


def _sum_transpose(
    cotangent: Any, data: Any, ids: jax.Array, *, layout: Layout, implementation: Any, **_: Any
) -> list[Any]:
    if isinstance(cotangent, ad.Zero):
        return [None, None]
    rows = gather_p.bind(
        cotangent,
        ids,
        layout=layout,
        fill=0,
        out_dtype=data.aval.dtype,
        implementation=implementation,
        forward_mode=True,
    )
    return [_as_cotangent_of(rows, data.aval), None]


def _batch(
    primitive: Primitive, operands: Any, dims: Any, *, layout: Layout, **params: Any
) -> tuple[jax.Array, int]:
    """Gives the mapped dimension one of the layout's roles, so that one call does it all."""
    (x, ids), (x_dim, ids_dim) = operands, dims
    if ids_dim is None:
        x, out_dim = jnp.moveaxis(x, x_dim, layout.batch_dims), layout.batch_dims
        layout = Layout(layout.batch_dims, layout.axis + 1)
    elif x_dim is None and primitive is gather_p:
        ids, out_dim = jnp.moveaxis(ids, ids_dim, layout.batch_dims), layout.axis
    else:
        ids, out_dim = jnp.moveaxis(ids, ids_dim, 0), 0
        x = lax.broadcast(x, ids.shape[:1]) if x_dim is None else jnp.moveaxis(x, x_dim, 0)
        layout = Layout(layout.batch_dims + 1, layout.axis + 1)
    return primitive.bind(x, ids, layout=layout, **params), out_dim


for _primitive in (gather_p, segment_sum_p):
    _primitive.def_impl(functools.partial(_run_eagerly, _primitive))
    batching.primitive_batchers[_primitive] = functools.partial(_batch, _primitive)

gather_p.def_abstract_eval(_gather_type)
ad.primitive_jvps[gather_p] = _gather_jvp
ad.primitive_transposes[gather_p] = _gather_transpose
mlir.register_lowering(gather_p, lowering.lower_gather)

segment_sum_p.def_abstract_eval(_sum_type)
ad.defjvp(segment_sum_p, lambda tangent, _, ids, **p: segment_sum_p.bind(tangent, ids, **p), None)
ad.primitive_transposes[segment_sum_p] = _sum_transpose
for _platform in (None, "cpu", "cuda"):
    mlir.register_lowering(
        segment_sum_p, functools.partial(lowering.lower_sum, _platform), _platform
    )
