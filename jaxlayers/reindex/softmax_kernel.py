"""Runs a segment softmax, or its derivative, as one native kernel where that is possible.

Built from the primitives, a softmax stores several arrays with a row for each entry. With a few
columns, as in graph attention, writing those arrays takes most of the time. The C++ kernel stores
no such arrays, but it takes only unsharded float32 arrays on a CPU, and the platform is not known
until lowering.

So the primitive `softmax_p` carries the portable implementation, from `reductions.py`, as its
parameter `general`. The primitive lowers to the kernel if it can, and to `general` otherwise.
`vmap` and higher derivatives always go through `general`.

For example, float32 logits of shape (10000, 8) on one CPU device use the kernel. The same call on a
GPU uses `general`, and so do logits of shape (10000, 128), since the kernel takes up to 64 columns.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxlayers import compat
from jaxlayers.common.eager import run_compiled
from jaxlayers.reindex.backends import cpu
from jaxlayers.reindex.layout import Layout
from jaxlayers.reindex.local import Arrays

# The portable implementation of the softmax or of its derivative, from `reductions.py`. It is
# called as `general(segments, logits, ids)` for the softmax, and as
# `general(segments, tangent, ids, softmax)` for the derivative. `ids` is a dict of arrays of ids.
General = Callable[..., jax.Array]

# Computes a segment softmax from the operands `(logits, *ids)`, or its derivative from
# `(tangent, softmax, *ids)`. The parameter `roles` names each array of ids, such as "target_ids".
softmax_p = Primitive("segment_softmax")


def apply(
    general: General, segments: Any, values: jax.Array, ids: Arrays, *shares: jax.Array
) -> jax.Array:
    """Computes a segment softmax or its derivative, with the C++ kernel if possible.

    `general` does the same in portable JAX, and is the fallback. For the softmax, `values` are the
    logits and `shares` is empty. For the derivative, `values` are the logits' tangent and `shares`
    holds the softmax.
    """
    operands = (values, *shares, *ids.values())
    on_a_mesh = any(not jax.typeof(x).sharding.mesh.empty for x in operands)
    wanted = segments.implementation in (None, "cpu") and not on_a_mesh
    if not wanted or not _fits(segments.layout, segments.size, values, ids["target_ids"]):
        return general(segments, values, ids, *shares)
    return softmax_p.bind(*operands, general=general, segments=segments, roles=tuple(ids))


def _fits(layout: Layout, size: int, values: jax.Array, ids: jax.Array) -> bool:
    if any(map(jax.export.is_symbolic_dim, (*values.shape, size))) or not values.size:
        return False
    rows_come_first = layout.source[: ids.ndim] == layout.entries
    is_narrow = math.prod(values.shape[ids.ndim :]) <= cpu.WIDEST_SOFTMAX
    return rows_come_first and is_narrow and (values.dtype, ids.dtype) == (np.float32, np.int32)


def _split(operands: Sequence[Any], roles: tuple[str, ...]) -> tuple[Any, ...]:
    """Unpacks the flat operands of `softmax_p`, which end with one array of ids for each role.

    The result is `(logits, ids)` for a softmax, and `(tangent, ids, softmax)` for its derivative.
    `ids` is a dict whose keys are `roles`, names such as "target_ids".
    """
    values, *shares = operands[: -len(roles)]
    return values, dict(zip(roles, operands[-len(roles) :], strict=True)), *shares


def _run_general(
    *operands: jax.Array, general: General, segments: Any, roles: tuple[str, ...]
) -> jax.Array:
    return general(segments, *_split(operands, roles))


def _run_kernel(*operands: jax.Array, segments: Any, roles: tuple[str, ...], **_: Any) -> jax.Array:
    values, ids, *shares = _split(operands, roles)
    return cpu.softmax(values, ids["target_ids"], segments.size, *shares)


def _lower_for_a_cpu(ctx: mlir.LoweringRuleContext, *operands: Any, **params: Any) -> Any:
    is_native = compat.sees_whole_arrays(ctx) and not (
        compat.is_for_export(ctx) or cpu.unavailable()
    )
    run = _run_kernel if is_native else _run_general
    return mlir.lower_fun(run, multiple_results=False)(ctx, *operands, **params)


def _jvp(primals: Sequence[jax.Array], tangents: Sequence[Any], **params: Any) -> Any:
    count = len(primals) - len(params["roles"])

    def of_floats(*floats: jax.Array) -> jax.Array:
        return _run_general(*floats, *primals[count:], **params)

    return jax.jvp(of_floats, [*primals[:count]], [*map(ad.instantiate_zeros, tangents[:count])])


def _transpose(cotangent: Any, _: Any, *others: jax.Array, **params: Any) -> list[Any]:
    # The Jacobian of a softmax is symmetric, so the derivative is its own transpose.
    transposed = softmax_p.bind(ad.instantiate_zeros(cotangent), *others, **params)
    return [transposed, *[None] * len(others)]


def _batch(
    axis_data: Any, operands: Sequence[jax.Array], dims: Sequence[int | None], **params: Any
) -> tuple[jax.Array, int | None]:
    if all(dim is None for dim in dims):
        return softmax_p.bind(*operands, **params), None
    return jax.vmap(functools.partial(_run_general, **params), tuple(dims))(*operands), 0


softmax_p.def_abstract_eval(lambda values, *_, **__: values.update(weak_type=False))
softmax_p.def_impl(functools.partial(run_compiled, softmax_p))
mlir.register_lowering(softmax_p, mlir.lower_fun(_run_general, multiple_results=False))
mlir.register_lowering(softmax_p, _lower_for_a_cpu, "cpu")
ad.primitive_jvps[softmax_p] = _jvp
ad.primitive_transposes[softmax_p] = _transpose
batching.fancy_primitive_batchers[softmax_p] = _batch
