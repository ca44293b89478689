"""The public functions: they check their arguments and bind the primitives."""

import functools
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike, DTypeLike

from jaxlayers.reindex import implementations, sharding
from jaxlayers.reindex.implementations import Implementation
from jaxlayers.reindex.indices import Indices, Mode, as_indices, resolve
from jaxlayers.reindex.layout import Layout
from jaxlayers.reindex.primitives import gather_p, segment_sum_p


def batch_reindex(
    x: Any,
    indices: Indices,
    *,
    axis: int = 0,
    mode: Mode | None = None,
    fill_value: complex | None = None,
    implementation: Implementation | None = None,
    forward_mode: bool = False,
    out_sharding: Any = None,
    dtype: DTypeLike | None = None,
) -> Any:
    """Returns `x[indices]` along `axis`, with a gradient that is accurate and deterministic.

    The gradient is `segment_sum`: it sums bfloat16 and float16 in float32, rounds once, and gives
    the same bits on every run.

    Args:
        x: An array, or a pytree of arrays that have one size along `axis`.
        indices: Integers of any shape. One outside `[0, size)` is out of range; -1 does not wrap.
        axis: The axis of `x` that the shape of `indices` replaces.
        mode: What an index out of range does. `None` raises if the indices are known, and gives a
            row of NaN (or `jnp.take`'s fill for the dtype) if they are traced. `"raise"` also
            raises at run time. `"fill"` gives `fill_value`. `"clip"` takes the nearest row.
            Filled rows pass on no gradient.
        fill_value: A constant for `mode="fill"`, 0 by default.
        implementation: What computes the gradient. `None` picks the best for the platform.
        forward_mode: Skips the `custom_vjp`, which rules out `jax.jvp` and `jax.jacfwd`. Nothing
            else changes, and `jax.hessian` works either way.
        out_sharding: On an Explicit mesh, the result's `PartitionSpec` or `NamedSharding`, or a
            pytree of them. By default it is sharded as the indices, and further as `x`.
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
    implementations.check(implementation)
    ids = as_indices(indices, "indices")
    if fill_value is not None and mode != "fill":
        raise ValueError(f"fill_value needs mode='fill', got mode={mode!r}.")
    if dtype is not None and not jnp.issubdtype(dtype, jnp.floating):
        raise TypeError(f"dtype must be floating, got {jnp.dtype(dtype)}; use .astype instead.")
    paths, tree = jax.tree.flatten_with_path(x)
    if not paths:
        return x
    leaves = {f"x{jax.tree_util.keystr(path)}": leaf for path, leaf in paths}
    tables = [_as_array(leaf, name) for name, leaf in leaves.items()]
    axes = [_axis(axis, table.shape, name) for name, table in zip(leaves, tables, strict=True)]
    sizes = [table.shape[dim] for table, dim in zip(tables, axes, strict=True)]
    for name, size in zip(leaves, sizes, strict=True):
        if size != sizes[0]:
            raise ValueError(
                f"{name} has size {size} along axis {axis} but {next(iter(leaves))} has "
                f"{sizes[0]}; all leaves need one size there."
            )

    gather = functools.partial(
        _gather,
        ids=resolve(ids, sizes[0], mode, "indices"),
        fill_value=0 if mode == "fill" and fill_value is None else fill_value,
        dtype=dtype,
        implementation=implementation,
        forward_mode=forward_mode,
    )
    rows = jax.tree.unflatten(tree, map(gather, leaves, tables, axes))
    return rows if out_sharding is None else jax.reshard(rows, out_sharding)


def _gather(
    name: str,
    table: jax.Array,
    axis: int,
    *,
    ids: jax.Array,
    fill_value: Any,
    dtype: DTypeLike | None,
    **params: Any,
) -> jax.Array:
    if jnp.issubdtype(table.dtype, jax.dtypes.prng_key):
        words = jax.random.key_data(table)
        words = _gather(name, words, axis, ids=ids, fill_value=fill_value, dtype=None, **params)
        return jax.random.wrap_key_data(words, impl=jax.random.key_impl(table))
    fill = None if fill_value is None else _fill(fill_value, table.dtype, name)
    if dtype is None or not jnp.issubdtype(table.dtype, jnp.floating):
        dtype = table.dtype
    params["out_dtype"] = jax.dtypes.canonicalize_dtype(dtype)
    return gather_p.bind(table, ids, layout=Layout(0, axis), fill=fill, **params)


def segment_sum(
    data: ArrayLike,
    segment_ids: Indices,
    num_segments: int,
    *,
    axis: int = 0,
    mode: Mode | None = None,
    implementation: Implementation | None = None,
    out_sharding: NamedSharding | PartitionSpec | None = None,
) -> jax.Array:
    """Sums the rows of `data` that share an id: the transpose of `batch_reindex`.

    bfloat16 and float16 are summed in float32 and rounded once. The same input gives the same bits
    on every run, and a NaN or inf reaches only its own segment.

    Args:
        data: An array of numbers. From `axis` on, its shape starts with that of `segment_ids`.
        segment_ids: Integers of any shape, in any order.
        num_segments: The size of the result along `axis`. It must not be traced.
        axis: The axis of the result that holds the segments.
        mode: As in `batch_reindex`. A row is dropped wherever that would fill one.
        implementation: What computes the sum. `None` picks the best for the platform.
        out_sharding: On an Explicit mesh, the result's sharding. By default the segments are
            replicated, and the other axes are sharded as in `data`.

    Returns:
        The sums, in the dtype of `data`. An empty segment is 0.

    Raises:
        IndexError: If a known id is out of range and `mode` is `None` or `"raise"`.

    Examples:
        >>> import jax.numpy as jnp, jaxlayers as jl
        >>> jl.segment_sum(jnp.array([1.0, 2.0, 4.0]), [2, 0, 2], 3)
        Array([2., 0., 5.], dtype=float32)
    """
    implementations.check(implementation)
    data, ids = _as_array(data, "data"), as_indices(segment_ids, "segment_ids")
    if not jnp.issubdtype(data.dtype, jnp.number):
        raise TypeError(f"data must be numbers, got {data.dtype}; to count, use .astype(int).")
    num_segments = _size(num_segments)
    ndim = data.ndim - ids.ndim + 1
    start = operator.index(axis) + (ndim if axis < 0 else 0)
    if not 0 <= start < ndim or data.shape[start : start + ids.ndim] != ids.shape:
        raise ValueError(
            f"data has shape {data.shape}, which does not hold the shape {ids.shape} of "
            f"segment_ids at axis {axis}; give one id for each row."
        )
    layout = Layout(0, start)
    resolved = resolve(ids, num_segments, mode, "segment_ids")

    def bind(segment_axes: sharding.Axes) -> jax.Array:
        return segment_sum_p.bind(
            sharding.vary_like(data, resolved),
            resolved,
            layout=layout,
            num_segments=num_segments,
            segment_axes=segment_axes,
            out_dtype=data.dtype,
            implementation=implementation,
        )

    if out_sharding is None:
        return bind(())
    spec = out_sharding.spec if isinstance(out_sharding, NamedSharding) else out_sharding
    return jax.reshard(bind(sharding.spec_axes(spec, ndim)[start]), out_sharding)


def _as_array(x: Any, name: str) -> jax.Array:
    if isinstance(x, jax.Array):
        return x
    try:
        array = jnp.asarray(x)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must be an array of a JAX dtype: {error}") from None
    narrowed = isinstance(x, np.ndarray) and x.dtype.kind in "iu" and array.dtype != x.dtype
    if narrowed and not np.array_equal(x, x.astype(array.dtype)):
        raise OverflowError(
            f"{name} holds {x.dtype} values that do not fit JAX's {array.dtype}; "
            "call jax.config.update('jax_enable_x64', True)."
        )
    return array


def _axis(axis: int, shape: tuple[int, ...], name: str) -> int:
    if not -len(shape) <= operator.index(axis) < len(shape):
        hint = "" if shape else " A list counts as a pytree: make it one array with jnp.asarray."
        raise ValueError(f"{name} has shape {shape}, and so no axis {axis}.{hint}")
    return int(axis) % len(shape)


def _size(num_segments: Any) -> Any:
    if jax.export.is_symbolic_dim(num_segments):
        return num_segments
    if isinstance(num_segments, jax.core.Tracer) or not hasattr(num_segments, "__index__"):
        raise TypeError(
            f"num_segments must be a Python int, got {num_segments!r}; it fixes the result's "
            "shape, so under jax.jit make it a static argument."
        )
    if num_segments < 0:
        raise ValueError(f"num_segments must be 0 or more, got {num_segments}.")
    return operator.index(num_segments)


def _fill(value: Any, dtype: np.dtype, name: str) -> complex | None:
    """Returns `value` as a parameter of the primitive, if `dtype` can hold it."""
    if isinstance(value, jax.core.Tracer) or np.ndim(value):
        raise TypeError(
            f"fill_value must be a constant scalar, got {value!r}; for anything else, apply "
            "jnp.where to the result."
        )
    value = np.asarray(value).item()
    if jnp.issubdtype(dtype, jnp.inexact):
        fits = jnp.issubdtype(dtype, jnp.complexfloating) or not isinstance(value, complex)
    else:
        low, high = (0, 1) if dtype == np.bool_ else (jnp.iinfo(dtype).min, jnp.iinfo(dtype).max)
        fits = not isinstance(value, complex) and low <= value <= high and value == int(value)
    if not fits:
        raise ValueError(
            f"fill_value {value!r} does not fit {name}, which is {dtype}; "
            "gather that leaf by itself with a value that does."
        )
    # NaN is the default, and as a parameter it would equal nothing, and so compile for every call.
    return None if value != value else value
