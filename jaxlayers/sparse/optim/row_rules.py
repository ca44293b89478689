"""Lists the operations that give the same rows whether they run on a whole table or on a part.

An array *has rows* if its first axis runs over a table's rows. After a reshape, each row may take
several consecutive places of that axis. An equation is *row-wise* if each row of its results
depends only on the same row of its operands. Run on any selection of rows, in any order, it gives
the same selection of its results. For example, `jnp.sort(g, axis=1)` is row-wise, and
`jnp.sort(g, axis=0)` is not. What this module does not list is refused.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn

from jaxlayers.sparse.jaxprs import bind, type_of

ELEMENTWISE = frozenset(
    """abs acos acosh add add_any and asin asinh atan atan2 atanh bitcast_convert_type cbrt ceil
    clamp clz complex conj convert_element_type copy cos cosh digamma div eq eq_to erf erf_inv erfc
    exp exp2 expm1 floor ge gt imag integer_pow is_finite le le_to lgamma log log1p log2 logistic lt
    lt_to max min mul name ne neg nextafter not or population_count pow pvary real reduce_precision
    rem round rsqrt select_n sharding_constraint shift_left shift_right_arithmetic
    shift_right_logical sign sin sinh sqrt square stop_gradient sub tan tanh xor""".split()  # noqa: SIM905
)
# Maps each primitive that works along given axes to the name of the parameter that lists the axes.
# Such a primitive treats each row by itself unless that parameter includes axis 0.
_ALONG_AXES = {
    **dict.fromkeys(("argmax", "argmin", "reduce_and", "reduce_max", "reduce_min"), "axes"),
    **dict.fromkeys(("reduce_or", "reduce_prod", "reduce_sum"), "axes"),
    **dict.fromkeys(("cumlogsumexp", "cummax", "cummin", "cumprod", "cumsum"), "axis"),
    **dict.fromkeys(("split", "stack", "top_k", "unstack"), "axis"),
    **dict.fromkeys(("concatenate", "iota", "sort"), "dimension"),
    **dict.fromkeys(("rev", "squeeze"), "dimensions"),
}
# These parameters of primitives are tuples that start with a length along an array's first axis.
# `bind_to_rows` changes that length when it runs an equation on only some of a table's rows.
_SHAPE_PARAMETERS = ("shape", "new_sizes", "limit_indices", "slice_sizes")

# The reductions that an optimizer may take over a table's rows, which are reduced a few at a time.
# Each name maps to the function that combines two partial results, and to that function's identity
# element, which is used in place of padding rows. A `dot_general` counts as a reduction when it
# contracts the rows of both operands.
REDUCTIONS: dict[str, tuple[Callable[[jax.Array, jax.Array], jax.Array], float]] = {
    "reduce_sum": (jnp.add, 0),
    "dot_general": (jnp.add, 0),
    "reduce_max": (jnp.maximum, -np.inf),
    "reduce_min": (jnp.minimum, np.inf),
    "reduce_and": (jnp.logical_and, True),
    "reduce_or": (jnp.logical_or, False),
}


def reduces_rows(eqn: JaxprEqn) -> bool:
    """Returns whether the equation is one of `REDUCTIONS`, over the first axis of each operand."""
    if eqn.primitive.name == "dot_general":
        (left, right), _ = eqn.params["dimension_numbers"]
        return (0, 0) in zip(left, right, strict=True)
    return eqn.primitive.name in REDUCTIONS and 0 in eqn.params["axes"]


def takes_magnitude(eqn: JaxprEqn, have_rows: Sequence[bool]) -> bool:
    """Returns whether the equation could be the `abs(x)`, `x**2` or `x * x` inside a norm.

    That is an absolute value, a power, or a product of two arrays that both have a table's rows.
    `have_rows` says which of the equation's operands have those rows. `split_jaxpr.py` uses this to
    tell a norm of a table, which it allows, from a mean, which it refuses.
    """
    name = eqn.primitive.name
    is_product = name in ("mul", "dot_general") and all(have_rows)
    return is_product or name in ("abs", "square", "integer_pow", "pow")


def operands_with_rows(eqn: JaxprEqn, length: int) -> list[bool] | None:
    """Returns a flag for each operand: whether its first axis runs over the rows of a table.

    An operand whose flag is false is the same for every row. Returns None if the equation is not
    known to treat each row by itself. `length` is the number of rows in the table.
    """
    shapes = [getattr(atom.aval, "shape", ()) for atom in eqn.invars]
    results: list[tuple[int, ...]] = [getattr(var.aval, "shape", ()) for var in eqn.outvars]
    if not results or not all(results):
        return None
    flags = _rule(eqn.primitive.name, eqn.params, shapes, results[0][0])
    if flags is None:
        return None
    with_rows = [*results, *(shape for shape, flag in zip(shapes, flags, strict=True) if flag)]
    return flags if all(shape and shape[0] % length == 0 for shape in with_rows) else None


def _rule(
    name: str, params: dict[str, Any], shapes: Sequence[tuple[int, ...]], size: int
) -> list[bool] | None:
    """Returns which operands of the primitive `name` have a table's rows along their first axis.

    Returns None if, with these `params`, the primitive is not known to treat each row by itself.
    `shapes` are the operands' shapes, and `size` is the length of the result's first axis.
    """
    spans = [shape[:1] == (size,) for shape in shapes]
    only_first = [position == 0 for position in range(len(shapes))]
    if name in ELEMENTWISE:
        # An operand has the table's rows if its first axis is as long as the result's. Any other
        # operand is a scalar or has a first axis of 1, and is broadcast to all rows.
        return spans
    if name in _ALONG_AXES:
        return None if 0 in np.ravel(params[_ALONG_AXES[name]]) else [True] * len(shapes)
    match name:
        case "broadcast_in_dim":
            return [spans[0] and params["broadcast_dimensions"][0] == 0]
        case "reshape" if params["dimensions"] is None:
            return [True]
        case "transpose" if params["permutation"][0] == 0:
            return [True]
        case "pad" if not any(params["padding_config"][0]):
            return only_first
        case "slice" | "dynamic_slice" if spans[0]:
            return only_first
        case "dynamic_update_slice" if spans[1]:
            return spans
        case "random_bits" if not shapes[0]:
            return [False]
        case "dot_general":
            (contracted, _), (left, right) = params["dimension_numbers"]
            if left:
                return [True, True] if (left[0], right[0]) == (0, 0) else None
            return only_first if spans[0] and 0 not in contracted else None
        # A gather treats each row by itself if it only selects columns, as in `g[:, columns]`.
        case "gather":
            numbers = params["dimension_numbers"]
            whole = spans[0] and params["slice_sizes"][0] == size and 0 in numbers.offset_dims
            dropped = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
            return only_first if whole and 0 not in (*dropped, *numbers.start_index_map) else None
        # A scatter treats each row by itself if it only indexes columns, as in `g.at[:, 0].set(0)`.
        case "scatter" | "scatter-add" | "scatter-mul":
            numbers = params["dimension_numbers"]
            whole = spans[2] and 0 in numbers.update_window_dims
            dropped = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
            indexed = numbers.scatter_dims_to_operand_dims
            return [True, False, True] if whole and 0 not in (*dropped, *indexed) else None
    return None


def bind_to_rows(
    eqn: JaxprEqn, operands: Sequence[jax.Array], ids: jax.Array, length: int
) -> list[jax.Array]:
    """Runs an equation that was traced for a table of `length` rows on only the rows `ids`.

    The equation must treat each row by itself, and `operands` must hold only the rows `ids`.
    """
    result = type_of(eqn.outvars[0])
    per_row = result.shape[0] // length
    shape = (ids.size * per_row, *result.shape[1:])
    # A `with_sharding_constraint` in the optimizer was meant for the whole table. The rows `ids`
    # are always replicated on all devices, so the constraint is skipped.
    if eqn.primitive.name == "sharding_constraint":
        return list(operands)
    if eqn.primitive.name == "random_bits":
        # The optimizer draws random numbers, as for gradient noise. Each table row gets a key of
        # its own, so that its numbers do not depend on which other rows are being updated.
        def draw(row: jax.Array) -> jax.Array:
            key = jax.random.fold_in(operands[0], row)
            return jax.random.bits(key, (per_row, *shape[1:]), result.dtype)

        return [jax.vmap(draw)(ids).reshape(shape)]
    resized = {
        key: (shape[0], *eqn.params[key][1:]) for key in _SHAPE_PARAMETERS if key in eqn.params
    }
    return bind(eqn.replace(params=eqn.params | resized), operands)
