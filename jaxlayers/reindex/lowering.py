"""What the two primitives compile to, once the platform and the devices are known."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.interpreters import mlir

from jaxlayers.reindex import implementations, sharding
from jaxlayers.reindex.layout import Layout


def lower_gather(
    ctx: mlir.LoweringRuleContext, *operands: Any, layout: Layout, fill: Any, **params: Any
) -> Any:
    """Lowers to XLA's own gather, which fuses with what follows and which XLA can partition."""
    gather = functools.partial(_gather, layout=layout, fill=fill, dtype=params["out_dtype"])
    return _lower(_untyped(gather, ctx), ctx, operands)


def _gather(
    table: jax.Array, ids: jax.Array, *, layout: Layout, fill: Any, dtype: Any
) -> jax.Array:
    table, ids = sharding.vary_like(table, ids), sharding.vary_like(ids, table)
    if table.shape[layout.axis] == 0:
        # XLA cannot slice an empty axis. Give it one row, and no id that points there.
        table = jnp.zeros_like(table, shape=layout.of_table(table.shape, ids.shape).table(1))
        ids = jnp.full_like(ids, -1)
    out = layout.of_rows(range(table.ndim - 1 + ids.ndim - layout.batch_dims), ids.ndim)
    sizes = layout.of_table(table.shape, ids.shape)
    numbers = lax.GatherDimensionNumbers(
        offset_dims=out.outer + out.inner,
        collapsed_slice_dims=(layout.axis,),
        start_index_map=(layout.axis,),
        operand_batching_dims=out.batch,
        start_indices_batching_dims=out.batch,
    )
    slice_sizes = sizes._replace(batch=tuple(int(n != 0) for n in sizes.batch)).table(1)
    rows = lax.gather(table, ids[..., None], numbers, slice_sizes, mode="fill", fill_value=fill)
    return rows.astype(dtype)


def lower_sum(
    platform: str | None,
    ctx: mlir.LoweringRuleContext,
    *operands: Any,
    implementation: str | None,
    segment_axes: sharding.Axes,
    **options: Any,
) -> Any:
    """Lowers to one kernel call on each device, and a reduction where the data is split."""
    module = ctx.module_context
    for_export = module.lowering_parameters.for_export
    options["implementation"] = implementations.choose(implementation, platform, for_export)

    mesh = ctx.avals_out[0].sharding.mesh
    # custom_partitioning puts a pointer into the program, which cannot be exported and which
    # changes its key in the persistent cache, so it is used only where nothing else will do.
    if not (mesh.are_all_axes_explicit or for_export) and (auto := _partitioning_context(ctx)):
        return _lower(
            _untyped(functools.partial(sharding.auto_sum, **options), ctx), auto, operands
        )
    if mesh.explicit_axes:
        options |= {"mesh": mesh, "segment_axes": segment_axes}
        return _lower(functools.partial(sharding.explicit_sum, **options), ctx, operands)
    return _lower(functools.partial(implementations.local_sum, **options), ctx, operands)


def _partitioning_context(ctx: mlir.LoweringRuleContext) -> mlir.LoweringRuleContext | None:
    """Returns `ctx` with the mesh that `custom_partitioning` needs, if there is work for it.

    JAX supplies a mesh only if it saw that primitive while tracing, when the number of devices is
    not known yet. The mesh serves only to spell out the compiler's shardings, so any device will
    do, and axes of prime sizes can spell the most: a reshape may split an axis of the real mesh.
    """
    context = ctx.module_context.axis_context
    if not isinstance(context, mlir.ShardingContext) or context.num_devices == 1:
        return None
    count, known = context.num_devices, ctx.avals_out[0].sharding.mesh
    if known.empty and len(set(_primes(count))) > 1:
        return None  # Six devices could be 2 x 3 or 3 x 2.
    sizes = tuple(prime for size in known.axis_sizes or [count] for prime in _primes(size))
    mesh = jax.sharding.AbstractMesh(sizes, tuple(f"prime{i}" for i in range(len(sizes))))
    context = mlir.ShardingContext(count, (jax.devices()[0],) * count, mesh)
    return ctx.replace(module_context=ctx.module_context.replace(axis_context=context))


def _primes(number: int) -> list[int]:
    factor = next((i for i in range(2, number + 1) if number % i == 0), None)
    return [factor, *_primes(number // factor)] if factor else []


def _untyped(function: Callable[..., Any], ctx: mlir.LoweringRuleContext) -> Callable[..., Any]:
    """Leaves Explicit axes to the compiler inside `function`, and shards its result as typed."""
    target = ctx.avals_out[0].sharding
    if not target.mesh.explicit_axes:
        return function

    def wrapped(*operands: jax.Array) -> jax.Array:
        with jax.sharding.use_abstract_mesh(target.mesh):
            axes = target.mesh.explicit_axes
            return jax.sharding.auto_axes(function, axes=axes, out_sharding=target.spec)(*operands)

    return wrapped


def _lower(function: Callable[..., Any], ctx: mlir.LoweringRuleContext, operands: Any) -> Any:
    return mlir.lower_fun(function, multiple_results=False)(ctx, *operands)
