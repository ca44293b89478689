"""The JAX primitives of `reindex`, the types of their results, and their rule for `vmap`.

The rule for `vmap` adds a dimension to the layout and binds the same primitive again. For example,
a gather of 5 ids from a table of shape (100, 8) gives (5, 8). Mapped over 3 sets of ids, it becomes
one gather with ids of shape (3, 5), which gives (3, 5, 8) and does not copy the table.

Each primitive except `order_p` takes its operands in the order of `Layout.roles`, and has the
parameters `layout` and `out_dtype`. `derivatives.py` differentiates the primitives, and
`lowering.py` says what they compile to.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir
from jax.typing import DTypeLike

from jaxlayers.common.eager import run_compiled
from jaxlayers.reindex import lowering, sharding
from jaxlayers.reindex.layout import IDS, KEYS, ROWS, SEGMENTS, TABLES, Dims, Layout, indexed
from jaxlayers.reindex.local import Arrays
from jaxlayers.reindex.mesh_axes import Axes

# Gathers rows. An id out of range gives the parameter `fill`, or `jnp.take`'s default fill if
# `fill` is None. The parameter `implementation` names the backend that sums the gradient. With
# `forward_mode`, the JVP rule does not wrap the gather in a `custom_vjp`, so `jax.jvp` works.
gather_p = Primitive("batch_reindex")
# Sums weighted source rows into target rows, with the backend `implementation`. An entry with an id
# out of range is left out, except that with `poison=True` a source id out of range makes the target
# row NaN. If there are target ids, the result has `num_segments` rows, which are split over the
# Explicit mesh axes `segment_axes`. `is_gradient` says that JAX may add the result to other
# gradients of the same table, an addition that `small_gradients.py` makes cheap.
sum_p = Primitive("gather_sum")
# Takes the dot product of each entry's source row and target row, with the backend
# `implementation`. An entry with an id out of range gives 0.
dot_p = Primitive("gather_dot")
# Finds each segment's maximum if `largest`, and otherwise its minimum. It takes no weights, and has
# the other parameters of `sum_p` except `is_gradient`.
extreme_p = Primitive("segment_extreme")
# The sum over ties, from which the derivative of a segment maximum or minimum is built. It sums an
# element of the source only if the operands "source_keys" (the data) and "target_keys" (the
# segments' extremes) are equal there. With `count=True`, it counts those elements instead.
tie_sum_p = Primitive("sum_ties")
# `order_p.bind(keys, size=size)` is a stable argsort of a vector of integers in [0, size].
order_p = Primitive("sort_order")

# The name in `Layout` of the array that each primitive computes: "weights" for the dot, which gives
# a number for each entry, and "target" for the gather and the reductions.
RESULT = dict.fromkeys((gather_p, sum_p, extreme_p, tie_sum_p), "target") | {dot_p: "weights"}


def bind(primitive: Primitive, layout: Layout, arrays: Arrays, **params: Any) -> jax.Array:
    """Applies a primitive to the operands that its layout calls for.

    `arrays` holds the operands under names such as "source". Other arrays in it are ignored.
    """
    operands = (arrays[role] for role in layout.roles(RESULT[primitive]))
    return primitive.bind(*operands, layout=layout, **params)


def bind_sum(
    layout: Layout,
    arrays: Arrays,
    *,
    out_dtype: DTypeLike,
    implementation: str | None,
    num_segments: int | None = None,
    segment_axes: Axes = (),
    poison: bool = False,
    is_gradient: bool = False,
) -> jax.Array:
    """Sums source rows into target rows by applying `sum_p`.

    If each target row is just one unweighted source row, `gather_p` is applied instead, because XLA
    can fuse a gather with the operations around it.
    """
    params: dict[str, object] = {
        "out_dtype": jnp.dtype(out_dtype),
        "implementation": implementation,
    }
    if layout.is_gather:
        return bind(
            gather_p, layout, arrays, fill=None if poison else 0, forward_mode=True, **params
        )
    params |= {"num_segments": num_segments, "segment_axes": segment_axes}
    return bind(sum_p, layout, arrays, poison=poison, is_gradient=is_gradient, **params)


def bind_tie_sum(
    layout: Layout,
    arrays: Arrays,
    *,
    out_dtype: DTypeLike,
    implementation: str | None,
    num_segments: int | None = None,
    segment_axes: Axes = (),
    count: bool = False,
) -> jax.Array:
    """Sums, or with `count` counts, the ties of each segment by applying `tie_sum_p`."""
    return bind(
        tie_sum_p,
        layout._replace(matched=True),
        arrays,
        out_dtype=jnp.dtype(out_dtype),
        implementation=implementation,
        num_segments=num_segments,
        segment_axes=segment_axes,
        count=count,
    )


def _result_type(
    primitive: Primitive,
    *operands: ShapedArray,
    layout: Layout,
    out_dtype: DTypeLike,
    **params: Any,
) -> ShapedArray:
    result, source = RESULT[primitive], operands[0]
    types = layout.by_role(operands, result)
    sizes = layout.sizes({role: x.shape for role, x in types.items()}, params.get("num_segments"))
    varying = frozenset().union(*(x.manual_axis_type.varying for x in operands))
    return source.update(
        shape=tuple(sizes[d] for d in layout.dims()[result]),
        dtype=out_dtype,
        weak_type=primitive is gather_p and source.weak_type and out_dtype == source.dtype,
        sharding=sharding.result_sharding(layout, result, types, params.get("segment_axes", ())),
        manual_axis_type=jax.sharding.ManualAxisType(varying=varying),
    )


def _batch(
    primitive: Primitive,
    axis_data: Any,
    operands: Sequence[jax.Array],
    mapped_dims: Sequence[int | None],
    *,
    layout: Layout,
    **params: Any,
) -> tuple[jax.Array, int | None]:
    """The rule for `vmap`: adds the mapped dimension to the layout, so one call serves a batch.

    A table that all examples of the `vmap` share is not broadcast, so its gradient is a single
    table and not one table for each example.
    """
    result, dims = RESULT[primitive], layout.dims()
    arrays, places = layout.by_role(operands, result), layout.by_role(mapped_dims, result)
    mapped = {role for role, place in places.items() if place is not None}
    if not mapped:
        return primitive.bind(*operands, layout=layout, **params), None

    def map_along(role: str, axis: int) -> None:
        x, place = arrays[role], places[role]
        if place is None:
            x, place = lax.broadcast(x, [axis_data.size]), 0
        arrays[role], places[role] = jnp.moveaxis(x, place, axis), axis

    # `matched` marks a sum over ties, which adds an element of "source" only where "source_keys"
    # equals its segment's extreme. The layout describes "source" and "source_keys" with one tuple
    # of dimensions. So if either is mapped, both must get the mapped axis, in the same place.
    if layout.matched and mapped & {"source", "source_keys"}:
        for role in ("source", "source_keys"):
            map_along(role, 0)
        mapped.add("source")

    name = f"m{len({d for role in (*TABLES, *IDS) for d in dims.get(role, ())})}"
    tables = arrays.keys() & set(TABLES)
    entries, presorted, ascending = layout.entries, layout.presorted, layout.ascending
    out_dim = len(entries) if primitive is dot_p else 0
    # If the examples of the `vmap` have their own tables but share the ids, the mapped axis just
    # makes each row wider, and the entries stay as they are. In every other case, which this branch
    # handles, the mapped axis becomes a new first dimension of the entries.
    if not tables <= mapped <= tables | {"weights", *KEYS}:
        entries, presorted = (name, *entries), False
        # If all examples read one shared table, their ids are laid end to end. That longer list
        # does not ascend even if each example's own ids do.
        ascending &= "source" in mapped or not indexed(layout.source)
        for role in arrays.keys() & {*IDS, "weights"}:
            map_along(role, 0)
        rows = (*entries, ROWS, SEGMENTS)
        out_dim = next((i for i, d in enumerate(dims[result]) if d in rows), 0)
    places[result] = out_dim
    if layout.matched:
        map_along("target_keys", out_dim)

    def grown(role: str) -> Dims:
        place = places[role]
        return dims[role] if place is None else (*dims[role][:place], name, *dims[role][place:])

    weights = grown("weights") if "weights" in dims else None
    layout = layout._replace(
        source=grown("source"),
        target=grown("target"),
        entries=entries,
        weights=weights,
        presorted=presorted,
        ascending=ascending,
    )
    return bind(primitive, layout, arrays, **params), out_dim


def _batch_order(
    _: object, operands: Sequence[jax.Array], dims: Sequence[int | None], *, size: int
) -> tuple[jax.Array, int | None]:
    (keys,), (dim,) = operands, dims
    if dim is None:
        return order_p.bind(keys, size=size), None
    return jnp.argsort(keys, axis=1 - dim, dtype=keys.dtype), dim


for _primitive in RESULT:
    _primitive.def_abstract_eval(functools.partial(_result_type, _primitive))
    batching.fancy_primitive_batchers[_primitive] = functools.partial(_batch, _primitive)
order_p.def_abstract_eval(lambda keys, size: keys)
batching.fancy_primitive_batchers[order_p] = _batch_order

_LOWERINGS: dict[Primitive, Callable[..., Sequence[lowering.Value]]] = {
    gather_p: lowering.lower_gather,
    sum_p: lowering.lower_sum,
    dot_p: lowering.lower_dot,
    extreme_p: lowering.lower_extreme,
    tie_sum_p: lowering.lower_tie_sum,
    order_p: lowering.lower_order,
}
for _primitive, _rule in _LOWERINGS.items():
    _primitive.def_impl(functools.partial(run_compiled, _primitive))
    for _platform in (None, *lowering.PLATFORMS):
        mlir.register_lowering(_primitive, functools.partial(_rule, _platform), _platform)
