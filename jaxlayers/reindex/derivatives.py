"""Differentiates the gather, the sum, the dot and the sum over ties.

Each of these primitives is linear in every table and in the weights, and its transposes are again
these primitives. So derivatives of every order, under any nesting of `vmap`, keep the accuracy and
the fixed order of the sums. `gather_sum(x, ids, segments, weights=w)` with the cotangent `g` gives:

- for `x`, the same sum over the reversed entries, `gather_sum(g, segments, ids, weights=w)`;
- for `w`, the dot `gather_dot(x, ids, g, segments)`.

For example, `x = [1, 2]`, `ids = [1, 1]`, `segments = [0, 1]` and `w = [3, 4]` give the sums
[6, 8]. With `g = [1, 10]`, the gradient of `x` is [0, 3 * 1 + 4 * 10], and that of `w` is
[2 * 1, 2 * 10].
"""

import functools
import operator
from collections.abc import Sequence
from typing import Any, NoReturn

import jax
from jax import lax
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxlayers.reindex.backends.entries import sum_dtype
from jaxlayers.reindex.layout import Layout, indexed, reverse
from jaxlayers.reindex.local import Arrays
from jaxlayers.reindex.mesh_axes import axes_of, extra_varying_axes
from jaxlayers.reindex.primitives import (
    RESULT,
    bind,
    bind_sum,
    bind_tie_sum,
    dot_p,
    gather_p,
    sum_p,
    tie_sum_p,
)


def gradient(
    role: str, primal: ShapedArray, layout: Layout, arrays: Arrays, implementation: str | None
) -> jax.Array:
    """Returns the cotangent of the operand named `role`: "source", "target" or "weights".

    `primal` is that operand's type. `arrays` holds the other operands and the result's cotangent.
    """
    # Inside `shard_map`, the gradient of an operand that is replicated over some mesh axes must be
    # summed over those axes (`shared`). This function does that `psum` itself, in float32 or wider,
    # because JAX would do it only after each device's part had been rounded to the operand's dtype.
    shared = max((extra_varying_axes(x, beyond=primal) for x in arrays.values()), key=len)
    dtype = sum_dtype(primal.dtype) if shared else primal.dtype
    params: dict[str, Any] = {"out_dtype": dtype, "implementation": implementation}
    if role == "weights":
        out = bind(dot_p, layout, arrays, **params)
    else:
        if role == "source":
            layout, arrays = layout.reversed(), reverse(arrays)
        if rows := indexed(layout.target):
            axis = layout.target.index(rows)
            params |= {"num_segments": primal.shape[axis], "segment_axes": axes_of(primal)[axis]}
        if layout.matched:
            out = bind_tie_sum(layout, arrays, **params)
        else:
            out = bind_sum(layout, arrays, is_gradient=True, **params)
    if shared:
        out = lax.psum(out, shared).astype(primal.dtype)
    sharding = primal.to_ct_aval().sharding
    return out if jax.typeof(out).sharding.spec == sharding.spec else jax.reshard(out, sharding)


def _transpose(
    primitive: Primitive, cotangent: Any, *operands: Any, layout: Layout, **params: Any
) -> list[jax.Array | None]:
    if isinstance(cotangent, ad.Zero):
        return [None] * len(operands)
    arrays = layout.by_role(operands, RESULT[primitive])
    known = {role: x for role, x in arrays.items() if not ad.is_undefined_primal(x)}
    others = known | {RESULT[primitive]: cotangent}
    return [
        None if role in known else gradient(role, x.aval, layout, others, params["implementation"])
        for role, x in arrays.items()
    ]


def _product_jvp(
    primitive: Primitive, primals: Sequence[jax.Array], tangents: Sequence[Any], **params: Any
) -> tuple[jax.Array, jax.Array]:
    linear = params | {"poison": False} if primitive is sum_p else params
    terms = (
        primitive.bind(*primals[:i], tangent, *primals[i + 1 :], **linear)
        for i, tangent in enumerate(tangents)
        if not isinstance(tangent, ad.Zero) and tangent.dtype != jax.dtypes.float0
    )
    return primitive.bind(*primals, **params), functools.reduce(operator.add, terms)


def _tie_sum_jvp(
    primals: Sequence[jax.Array], tangents: Sequence[Any], **params: Any
) -> tuple[jax.Array, Any]:
    # A sum over ties adds up the elements of its first operand at which the data equals its
    # segment's maximum or minimum. The data and those extremes are operands too, but they only
    # select elements, so the first operand alone has a derivative.
    sums = tie_sum_p.bind(*primals, **params)
    if params["count"] or isinstance(tangents[0], ad.Zero):
        return sums, ad.Zero(jax.typeof(sums).to_tangent_aval())
    return sums, tie_sum_p.bind(tangents[0], *primals[1:], **params)


def _gather_jvp(
    primals: Sequence[jax.Array], tangents: Sequence[jax.Array], **params: Any
) -> tuple[jax.Array, jax.Array]:
    # The gather's operands are the table, then the ids and, if the user passed `Edges`, the sorted
    # arrays that the gradient needs. `ids` collects everything after the table.
    (table, *ids), tangent = primals, tangents[0]
    if params["forward_mode"]:
        rows = gather_p.bind(table, *ids, **params)
        return rows, gather_p.bind(tangent, *ids, **(params | {"fill": 0}))

    # The `custom_vjp` is applied inside this JVP rule, and not around `batch_reindex`. By this
    # point any inner `vmap` has merged its examples into one gather. If `vmap` saw the
    # `custom_vjp`, it would build and round a gradient of the whole table for each example.
    table_type, layout = jax.typeof(table), params["layout"]

    def gather(table: jax.Array, ids: list[jax.Array]) -> jax.Array:
        return gather_p.bind(table, *ids, **(params | {"forward_mode": True}))

    def backward(ids: list[jax.Array], cotangent: jax.Array) -> tuple[jax.Array, None]:
        arrays = dict(zip(layout.roles("source"), (cotangent, *ids), strict=True))
        return gradient("source", table_type, layout, arrays, params["implementation"]), None

    reindex = jax.custom_vjp(gather)
    reindex.defvjp(lambda table, ids: (gather(table, ids), ids), backward)
    return jax.jvp(lambda table: reindex(table, ids), (table,), (_reverse_only_p.bind(tangent),))


def _refuse_forward_mode(*_: object) -> NoReturn:
    raise TypeError(
        "batch_reindex is a custom_vjp, so it has no forward-mode derivative (jax.jvp, jax.jacfwd, "
        "jax.linearize). Pass forward_mode=True, which changes nothing else."
    )


# This primitive exists to give a helpful error for forward mode through `batch_reindex`. It is
# applied to the gather's tangent. Reverse mode only transposes it, as an identity. Forward mode
# runs it, and it then raises an error that suggests `forward_mode=True`, which JAX's own error
# about a `custom_vjp` would not do.
_reverse_only_p = Primitive("reverse_only")
_reverse_only_p.def_abstract_eval(lambda tangent: tangent)
_reverse_only_p.def_impl(_refuse_forward_mode)
mlir.register_lowering(_reverse_only_p, _refuse_forward_mode)
ad.deflinear2(_reverse_only_p, lambda cotangent, _: [cotangent])
batching.fancy_primitive_batchers[_reverse_only_p] = lambda _, operands, dims: (
    (_reverse_only_p.bind(*operands), None) if dims[0] is None else _refuse_forward_mode()
)

ad.primitive_jvps[gather_p] = _gather_jvp
ad.primitive_jvps[tie_sum_p] = _tie_sum_jvp
for _primitive in (sum_p, dot_p):
    ad.primitive_jvps[_primitive] = functools.partial(_product_jvp, _primitive)
for _primitive in (gather_p, sum_p, dot_p, tie_sum_p):
    ad.primitive_transposes[_primitive] = functools.partial(_transpose, _primitive)
