"""Checks the arguments that the public functions share."""

import operator
from collections.abc import Mapping
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxlayers.reindex import backends
from jaxlayers.reindex.backends.entries import sum_dtype
from jaxlayers.reindex.indices import Ids, as_mode, is_known
from jaxlayers.reindex.mesh_axes import Placement

# An array, or any pytree of arrays.
Tree = Any
_LEAF = jax.tree.structure(0)


def check_options(options: Mapping[str, Any]) -> None:
    """Checks keyword arguments such as `mode` and `dtype`, as far as possible without arrays."""
    backends.check_name(options.get("implementation"))
    mode = as_mode(options.get("mode"))
    if options.get("fill_value") is not None:
        as_fill(options["fill_value"], np.dtype(complex), mode, "x")
    if options.get("axis") is not None:
        as_integer(options["axis"], "axis")
    check_dtype(options.get("dtype"))
    # A string is refused for these flags. PyTorch's `EmbeddingBag` takes the name of a reduction,
    # so a user might write `mean="sum"`, which would silently count as True.
    for name in ("mean", "max"):
        if isinstance(value := options.get(name), str):
            raise TypeError(f"{name} must be True or False, got {value!r}; a sum is {name}=False.")
    if options.get("mean") and options.get("max"):
        raise ValueError("mean and max are both True; a bag has one reduction, so choose one.")


def as_array(x: Any, name: str) -> jax.Array:
    """Returns a JAX array with the values of `x`."""
    if isinstance(x, jax.Array):
        return x
    if isinstance(x, Mapping):
        raise TypeError(f"{name} must be one array, got a {type(x).__name__}; use jax.tree.map.")
    try:
        array = jnp.asarray(x)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must be an array of a JAX dtype: {error}") from None
    for part in jax.tree.leaves(x) if jnp.issubdtype(array.dtype, jnp.integer) else ():
        narrowed = isinstance(part, np.ndarray | np.generic) and part.dtype != array.dtype
        if narrowed and not np.array_equal(part, part.astype(array.dtype)):
            raise OverflowError(
                f"{name} holds {part.dtype} values that do not fit JAX's {array.dtype}; "
                "call jax.config.update('jax_enable_x64', True)."
            )
    return array


def as_numbers(x: Any, name: str) -> jax.Array:
    """Returns an array that can be summed."""
    array = as_array(x, name)
    if not jnp.issubdtype(array.dtype, jnp.number):
        raise TypeError(f"{name} must be numbers, got {array.dtype}; to count, use .astype(int).")
    return array


def as_table(x: Any, name: str, ndim: int) -> jax.Array:
    """Returns an array of numbers that has at least `ndim` axes."""
    table = as_numbers(x, name)
    if table.ndim < ndim:
        raise ValueError(
            f"{name} has shape {table.shape}, but needs {ndim} or more axes; add [..., None]."
        )
    return table


def check_real(x: jax.Array, name: str) -> None:
    """Raises for complex numbers, which have no maximum."""
    if jnp.iscomplexobj(x):
        raise TypeError(
            f"{name} must be real to be compared, got {x.dtype}; take its .real or abs."
        )


def named_leaves(tree: Tree, name: str) -> tuple[dict[str, jax.Array], jax.tree_util.PyTreeDef]:
    """Returns a pytree's arrays by name, and its structure. Errors use the names, as in x['a']."""
    if isinstance(tree, jax.Array):
        return {name: tree}, _LEAF
    paths, structure = jax.tree.flatten_with_path(tree)
    leaves = ((f"{name}{jax.tree_util.keystr(path)}", leaf) for path, leaf in paths)
    return {name: as_array(leaf, name) for name, leaf in leaves}, structure


def placements(out_sharding: Any, structure: jax.tree_util.PyTreeDef) -> list[Placement]:
    """Returns a sharding for each leaf. `out_sharding` is one sharding, or a pytree prefix."""
    if out_sharding is None:
        return [None] * structure.num_leaves
    like = structure.unflatten(range(structure.num_leaves))
    whole = jax.tree.broadcast(out_sharding, like, is_leaf=lambda leaf: leaf is None)
    return structure.flatten_up_to(whole)


def as_integer(value: Any, name: str) -> int:
    """Returns `value` as a Python int, or raises if it is traced or is not an integer."""
    if isinstance(value, jax.core.Tracer) or not hasattr(value, "__index__"):
        raise TypeError(
            f"{name} must be a Python int, got {value!r}; it fixes the result's shape, so under "
            "jax.jit make it a static argument."
        )
    return operator.index(value)


def as_size(size: Any, name: str) -> int:
    """Returns the size of an axis, which under `jax.export` may be symbolic."""
    if jax.export.is_symbolic_dim(size):
        return cast(int, size)
    if (size := as_integer(size, name)) < 0:
        raise ValueError(f"{name} must be 0 or more, got {size}.")
    return size


def count_segments(num_segments: Any, ids: Ids) -> int:
    """Returns `num_segments` or, for None, one more than the largest id."""
    if num_segments is not None:
        return as_size(num_segments, "num_segments")
    if not is_known(ids):
        raise TypeError(
            "num_segments is None, but the segment_ids are traced or span several hosts, so their "
            "largest is unknown; pass num_segments as a Python int."
        )
    return max(int(np.asarray(ids).max()) + 1, 0) if ids.size else 0


def check_dtype(dtype: DTypeLike | None) -> None:
    """Raises unless a `dtype` keyword is floating."""
    if dtype is not None and not jnp.issubdtype(dtype, jnp.floating):
        raise TypeError(f"dtype must be floating, got {jnp.dtype(dtype)}; use .astype instead.")


def result_dtype(own: np.dtype, wanted: DTypeLike | None) -> np.dtype:
    """Returns the result's dtype: `wanted` if that is given and `own` is floating, else `own`."""
    if wanted is None or not jnp.issubdtype(own, jnp.floating):
        return own
    return jax.dtypes.canonicalize_dtype(wanted)


def summable_as(x: jax.Array, dtype: np.dtype) -> jax.Array:
    """Returns `x` in a dtype whose sums are at least as precise as `dtype`.

    Most floating arrays need no converted copy, because the kernels widen values as they read them.
    """
    floating = all(jnp.issubdtype(each, jnp.floating) for each in (x.dtype, dtype))
    if floating and sum_dtype(x.dtype).itemsize >= dtype.itemsize:
        return x
    # If `dtype` is half precision and `x` is an integer of 16 bits or more, `x` is converted to
    # float32 instead, because half precision would round its values.
    return x.astype(dtype if x.dtype.itemsize < dtype.itemsize else sum_dtype(dtype))


def as_fill(value: Any, dtype: np.dtype, mode: str | None, name: str) -> complex | None:
    """Returns `fill_value` as a parameter of the gather primitive, if `dtype` can hold it."""
    if mode != "fill":
        raise ValueError(f"fill_value needs mode='fill', got mode={mode!r}.")
    fill = as_constant(value, "fill_value", dtype, name)
    # A fill of NaN is returned as None, which the gather primitive also takes to mean NaN. NaN does
    # not equal itself, so as a primitive's parameter it would miss the compilation cache in every
    # call.
    return None if fill != fill else fill


def as_constant(value: Any, keyword: str, dtype: np.dtype, name: str) -> complex:
    """Returns the scalar `value` as a Python number, or raises if `dtype` cannot hold it.

    For error messages, `keyword` names the argument that gave `value`, and `name` the array whose
    dtype it must fit.
    """
    if isinstance(value, jax.core.Tracer) or np.ndim(value):
        raise TypeError(
            f"{keyword} must be a constant scalar, got {value!r}; for anything else, apply "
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
            f"{keyword} {value!r} does not fit {name}, which is {dtype}; "
            "pass that array by itself, with a value that fits."
        )
    return cast(complex, value)
