"""`batch_reindex`, which gathers rows like `jnp.take` but has an accurate gradient."""

import functools
from collections.abc import Callable
from typing import Any, cast

import jax
import numpy as np
from jax.typing import DTypeLike

from jaxlayers.common.eager import run_compiled
from jaxlayers.reindex import arguments, backends, bounds
from jaxlayers.reindex.arguments import Tree
from jaxlayers.reindex.backends import Implementation
from jaxlayers.reindex.edges import Edges, check_rows, usable_order
from jaxlayers.reindex.indices import Indices, Mode, apply_mode, as_indices, as_mode, is_known
from jaxlayers.reindex.layout import gather_layout
from jaxlayers.reindex.mesh_axes import place
from jaxlayers.reindex.primitives import gather_p

_gather_eagerly = functools.partial(run_compiled, gather_p)
_USUAL_DTYPES = (np.dtype(np.int32), np.dtype(np.int64))


def batch_reindex(
    x: Tree,
    indices: Indices | Edges,
    axis: int | None = 0,
    out: None = None,
    mode: Mode | None = None,
    unique_indices: bool = False,
    indices_are_sorted: bool = False,
    fill_value: complex | None = None,
    *,
    implementation: Implementation | None = None,
    forward_mode: bool = False,
    out_sharding: Any = None,
    dtype: DTypeLike | None = None,
) -> Tree:
    """Returns `x[indices]` along `axis`, with a gradient that is accurate and deterministic.

    The gradient is `segment_sum`: it sums bfloat16 and float16 in float32, rounds once, and gives
    the same bits on every run.

    Args:
        x: An array, or a pytree of arrays that have one size along `axis`.
        indices: Integers of any shape. An index outside `[0, size)` is out of range; -1 does not
            wrap. Given `Edges`, their `indices` are used, and the gradient then sorts nothing.
        axis: The axis of `x` that the shape of `indices` replaces. With None, `x` is flattened.
        out: Must be None. It exists so that the positional arguments match those of `jnp.take`.
        mode: What an index out of range does. `None` raises if the indices are known, and gives a
            row of NaN (or `jnp.take`'s fill for the dtype) if they are traced. `"raise"` also
            raises at run time. `"fill"` and `"drop"` give `fill_value`. `"clip"` takes the nearest
            row, and `"wrap"` the index modulo the size. `"promise_in_bounds"` checks nothing, and
            gives NaN. Filled rows pass on no gradient.
        unique_indices: Accepted as in `jnp.take`, and ignored, so a wrong value does no harm.
        indices_are_sorted: Says that the indices ascend, as in `segment_sum`. The gradient then
            sorts nothing, unless the lookup reads only a small part of a large table.
        fill_value: A constant for `mode="fill"`, 0 by default.
        implementation: What computes the gradient. `None` picks the best for the platform.
        forward_mode: Allows `jax.jvp` and `jax.jacfwd`, by leaving out the `custom_vjp`. Nothing
            else changes, and `jax.hessian` works either way.
        out_sharding: The result's `PartitionSpec` or `NamedSharding`, or a pytree of them. By
            default, on an Explicit mesh, the axes that come from `indices` are sharded like
            `indices`, and the others like `x`, unless `indices` already uses that mesh axis.
        dtype: A floating dtype for the rows of every floating leaf. Unlike with `.astype` on the
            result, the gradient is summed straight from the cotangent, with no converted copy.

    Returns:
        A pytree like `x`.

    Raises:
        IndexError: If a known index is out of range and `mode` is `None` or `"raise"`.

    Examples:
        >>> import jax, jax.numpy as jnp, jaxlayers as jl
        >>> x = jnp.array([10.0, 20.0, 30.0])
        >>> jl.batch_reindex(x, [2, 0, -1], mode="fill")
        Array([30., 10.,  0.], dtype=float32)
        >>> jax.grad(lambda x: jl.batch_reindex(x, [2, 2, 0]).sum())(x)
        Array([1., 0., 2.], dtype=float32)
    """
    backends.check(implementation)
    has_no_options = out is fill_value is implementation is out_sharding is dtype is None
    if has_no_options and (rows := _look_up_at_once(x, indices, axis, mode)) is not None:
        return rows
    arguments.check_dtype(dtype)
    ids = as_indices(indices.indices if isinstance(indices, Edges) else indices, "indices")
    mode = as_mode(mode)
    if out is not None:
        raise TypeError(f"out must be None, got {out!r}; JAX arrays cannot be written to.")
    tables, structure = arguments.named_leaves(x, "x")
    if not tables:
        return x
    if axis is None:
        tables, axis = {name: table.ravel() for name, table in tables.items()}, 0
    axes = {name: _axis(axis, table.shape, name) for name, table in tables.items()}
    (first, size), *others = ((name, table.shape[axes[name]]) for name, table in tables.items())
    for name, other in others:
        if other != size:
            raise ValueError(
                f"{name} has size {other} along axis {axis} but {first} has {size}; "
                "all leaves need one size there."
            )
    if isinstance(indices, Edges):
        check_rows(indices.num_rows, "num_rows", size, first)
    resolved = apply_mode(ids, size, mode, "indices")
    order = usable_order(indices, resolved)
    # The hint `indices_are_sorted` is ignored with `mode="wrap"`, because ascending indices may be
    # out of order after the modulo.
    hints: dict[str, Any] = {
        "presorted": bool(order),
        "ascending": bool(indices_are_sorted) and mode != "wrap",
    }

    def gather(name: str, table: jax.Array) -> jax.Array:
        keys = None if isinstance(table.dtype, np.dtype) else jax.random.key_impl(table)
        table = table if keys is None else jax.random.key_data(table)
        fill: complex | None = 0 if mode == "fill" else None
        if fill_value is not None:
            fill = arguments.as_fill(fill_value, table.dtype, mode, name)
        layout = gather_layout(table.ndim, axes[name], resolved.ndim)._replace(**hints)
        arrays = {"source": table, "source_ids": resolved, **order}
        operands = [arrays[role] for role in layout.roles("target")]
        traced = any(isinstance(operand, jax.core.Tracer) for operand in operands)
        rows = (gather_p.bind if traced else _gather_eagerly)(
            *operands,
            layout=layout,
            fill=fill,
            out_dtype=arguments.result_dtype(table.dtype, dtype),
            implementation=implementation,
            forward_mode=forward_mode,
        )
        return rows if keys is None else jax.random.wrap_key_data(rows, impl=keys)

    results = [gather(name, table) for name, table in tables.items()]
    return structure.unflatten(map(place, results, arguments.placements(out_sharding, structure)))


def _look_up_at_once(x: Any, indices: Any, axis: Any, mode: Any) -> jax.Array | None:
    """The fast path of `batch_reindex`, for an eager call on one array with few options.

    Returns the gathered rows, or None if the call must take the general path.

    On a small table, checking the arguments in Python takes several times as long as the gather. So
    this path calls a cached `jit` of `batch_reindex`, which repeats those checks only for new
    shapes. Only the range of the indices has to be checked in every call.
    """
    kinds: tuple[type, type] = type(x), type(indices)
    if not _are_plain_arrays(*kinds):
        return None
    if type(axis) is not int or not 0 <= axis < x.ndim or jax.config.jax_disable_jit:
        return None
    if mode is not None and mode != "raise":
        # In these modes the indices are not checked, so only int32 takes the fast path. `jit` would
        # truncate 64-bit NumPy indices to 32 bits, which could turn an index out of range into a
        # valid one.
        return _compiled(axis, as_mode(mode))(x, indices) if indices.dtype == np.int32 else None
    if indices.dtype not in _USUAL_DTYPES or not indices.size or not is_known(indices):
        return None
    bounds.check_now(np.asarray(indices), x.shape[axis], "indices")
    return _compiled(axis, "promise_in_bounds")(x, indices)


@functools.cache
def _are_plain_arrays(table: type, indices: type) -> bool:
    """Whether both types are untraced JAX arrays. The indices may also be a NumPy array."""
    kinds = (table,) if indices is np.ndarray else (table, indices)
    return all(issubclass(k, jax.Array) and not issubclass(k, jax.core.Tracer) for k in kinds)


@functools.cache
def _compiled(axis: int, mode: Mode | None) -> Callable[[Any, Any], jax.Array]:
    def gather(x: jax.Array, indices: jax.Array) -> jax.Array:
        return cast(jax.Array, batch_reindex(x, indices, axis, mode=mode))

    return jax.jit(gather)


def _axis(axis: int, shape: tuple[int, ...], name: str) -> int:
    if not -len(shape) <= arguments.as_integer(axis, "axis") < len(shape):
        hint = "" if shape else " A list counts as a pytree: make it one array with jnp.asarray."
        raise ValueError(f"{name} has shape {shape}, and so no axis {axis}.{hint}")
    return int(axis) % len(shape)
