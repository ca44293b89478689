"""What the primitives compile to, once the platform and the devices are known.

Each rule chooses a backend, and then traces an ordinary JAX function in place of the primitive. On
one device or inside `shard_map`, that is a function from `local.py`. On a mesh, `sharding.py` wraps
that function so that each device runs it on its own shard, and combines the results.

For example, a `segment_sum` of 1,000 rows into 10 segments on one CPU device lowers to one call of
the C++ kernel. If the rows are split over 4 devices, each device runs the kernel on its 250 rows,
and a `psum` adds the four results of 10 rows.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax
from jax.interpreters import mlir
from jax.typing import DTypeLike

from jaxlayers import compat
from jaxlayers.common.varying import vary_alike
from jaxlayers.reindex import backends, local, sharding
from jaxlayers.reindex.layout import Layout
from jaxlayers.reindex.local import Arrays
from jaxlayers.reindex.mesh_axes import Axes

# An MLIR value. It is typed as `Any` because its class has no type stubs.
Value: TypeAlias = Any
Compute: TypeAlias = Callable[[Arrays], jax.Array]

# The platforms that get lowering rules of their own, because their compilers can call back into
# Python for `custom_partitioning`. The TPU compiler cannot.
PLATFORMS = ("cpu", "cuda", "rocm")


def _extreme_of_devices(largest: bool, x: jax.Array, axes: Axes) -> jax.Array:
    extreme = (lax.pmax if largest else lax.pmin)(x, axes)
    if not jnp.issubdtype(x.dtype, jnp.floating):
        return extreme
    # On some platforms `pmax` and `pmin` ignore a NaN, so the result is set to NaN explicitly
    # wherever any device has one.
    return jnp.where(lax.pmax(jnp.isnan(x), axes), jnp.nan, extreme)


def lower_gather(
    platform: str | None,
    ctx: mlir.LoweringRuleContext,
    *operands: Value,
    layout: Layout,
    implementation: str | None,
    fill: complex | None,
    out_dtype: DTypeLike,
    **_: object,
) -> Sequence[Value]:
    """Lowers to XLA's gather, whichever backend `implementation` names.

    Only the gather's gradient uses that backend. If the backend is unavailable, `_choose` raises
    here anyway, so that the user learns of it before taking a gradient.
    """
    if implementation is not None and backends.BACKENDS[implementation].unavailable():
        _choose(implementation, platform, ctx)
    gather = functools.partial(local.local_gather, layout=layout, fill=fill, out_dtype=out_dtype)
    return _lower(_with_auto_axes(gather, ctx), ctx, layout.by_role(operands, "target"))


def lower_sum(
    platform: str | None, ctx: mlir.LoweringRuleContext, *args: Value, **params: Any
) -> Sequence[Value]:
    """Lowers the sum to a kernel call on each device, and a `psum` if the entries are sharded."""
    params["implementation"] = _choose(params["implementation"], platform, ctx)
    reduction = sharding.Reduction("target", local.local_sum, lax.psum)
    return _lower_reduction(reduction, platform, ctx, args, platform=platform, **params)


def lower_dot(
    platform: str | None, ctx: mlir.LoweringRuleContext, *args: Value, **params: Any
) -> Sequence[Value]:
    """Lowers the dot to a kernel call on each device, and a `psum` if the tables are sharded."""
    params["implementation"] = _choose(params["implementation"], platform, ctx)
    reduction = sharding.Reduction("weights", local.local_dot, lax.psum)
    return _lower_reduction(reduction, platform, ctx, args, segment_axes=(), **params)


def lower_extreme(
    platform: str | None, ctx: mlir.LoweringRuleContext, *args: Value, **params: Any
) -> Sequence[Value]:
    """Lowers the segment maximum or minimum to a kernel call on each device.

    If the entries are sharded, `pmax` or `pmin` then combines the devices' results.
    """
    params["implementation"] = _choose(params["implementation"], platform, ctx)
    combine = functools.partial(_extreme_of_devices, params["largest"])
    reduction = sharding.Reduction("target", local.local_extreme, combine)
    return _lower_reduction(reduction, platform, ctx, args, **params)


def lower_tie_sum(
    platform: str | None, ctx: mlir.LoweringRuleContext, *args: Value, **params: Any
) -> Sequence[Value]:
    """Lowers the sum over ties to a kernel call on each device.

    If the entries are sharded, `psum` then adds the devices' results.
    """
    params["implementation"] = _choose(params["implementation"], platform, ctx)
    reduction = sharding.Reduction("target", local.local_tie_sum, lax.psum)
    return _lower_reduction(reduction, platform, ctx, args, **params)


def lower_order(
    platform: str | None, ctx: mlir.LoweringRuleContext, keys: Value, *, size: int
) -> Sequence[Value]:
    """Lowers a stable argsort of `keys` to `sort_order` of the platform's default backend."""
    sort = backends.BACKENDS[_choose(None, platform, ctx)].sort_order
    return _lower(
        _with_auto_axes(lambda arrays: sort(arrays["keys"], size), ctx), ctx, {"keys": keys}
    )


def _choose(implementation: str | None, platform: str | None, ctx: mlir.LoweringRuleContext) -> str:
    return backends.choose(implementation, platform, compat.is_for_export(ctx))


def _lower_reduction(
    reduction: sharding.Reduction,
    platform: str | None,
    ctx: mlir.LoweringRuleContext,
    operands: Sequence[Value],
    /,
    *,
    segment_axes: Axes,
    **options: Any,
) -> Sequence[Value]:
    """Lowers a sum, dot or extreme primitive for an Auto or Explicit mesh, or for one device."""
    values = options["layout"].by_role(operands, reduction.result)
    out = ctx.avals_out[0].sharding
    # `custom_partitioning` puts the address of a Python callback into the program. Such a program
    # cannot be exported, and its key in the persistent compilation cache differs in each process.
    # So it is used only where it is needed: on a mesh that may have Auto axes, whose shardings only
    # the compiler knows.
    may_partition = platform in PLATFORMS and not compat.is_for_export(ctx)
    if (
        may_partition
        and not out.mesh.are_all_axes_explicit
        and (auto := compat.partitioning_context(ctx))
    ):
        function = functools.partial(sharding.on_auto_mesh, reduction, **options)
        return _lower(_with_auto_axes(function, ctx), auto, values)
    if out.mesh.explicit_axes:
        options |= {"out_sharding": out, "segment_axes": segment_axes}
        return _lower(
            functools.partial(sharding.on_explicit_mesh, reduction, **options), ctx, values
        )
    return _lower(functools.partial(reduction.local, **options), ctx, values)


def _with_auto_axes(function: Compute, ctx: mlir.LoweringRuleContext) -> Compute:
    """Treats Explicit axes as Auto inside `function`, and shards the result as its type says."""
    target = ctx.avals_out[0].sharding
    if not target.mesh.explicit_axes:
        return function

    def wrapped(arrays: Arrays) -> jax.Array:
        with jax.sharding.use_abstract_mesh(target.mesh):
            axes = target.mesh.explicit_axes
            return jax.sharding.auto_axes(function, axes=axes, out_sharding=target.spec)(arrays)

    return wrapped


def _lower(
    function: Compute, ctx: mlir.LoweringRuleContext, values: dict[str, Value]
) -> Sequence[Value]:
    """Lowers `function`, which takes one dict of arrays with the keys of `values`, to MLIR."""

    def flat(*operands: jax.Array) -> jax.Array:
        return function(dict(zip(values, vary_alike(operands), strict=True)))

    return mlir.lower_fun(flat, multiple_results=False)(ctx, *values.values())
