"""Refuses a message function that combines the rows of different edges.

A mean or a softmax over the edges would see only one batch, and so give a wrong result with no
error. This module looks for such operations in the traced function, by following the axis of edges
through it. With batches of 100, that axis is recognized by its length:

| operation | shapes | verdict |
| --- | --- | --- |
| `x @ w` | `[100, 8]` to `[100, 4]` | The axis is still there. |
| `x.mean(0)` | `[100, 8]` to `[8]` | The axis is gone, so the edges were combined. |
| `x.cumsum(0)` | `[100, 8]` to `[100, 8]` | The operation runs along the axis. |

The search is not complete. It does not follow indexing such as `x[0]`, it does not enter loops, and
it cannot tell the axis of edges from another axis of the same length.
"""

from collections.abc import Sequence

from jax.extend.core import Jaxpr, JaxprEqn, Var, jaxprs_in_params

# The user's `fn` runs on one batch of edges at a time, so it must not combine different edges, as
# `x.mean(0)` would. These primitives only move elements, so they are always allowed. They may split
# or pad the axis of edges harmlessly, so the check follows their result only if its first axis
# still has the length of the batch.
_MOVES = {"concatenate", "dynamic_slice", "gather", "pad", "reshape", "slice", "split", "unstack"}
_MOVES |= {"dynamic_update_slice", "scatter"}
# The user's `fn` may not reduce over a batch of edges, except with the primitives below: `all`,
# `any`, and Equinox's reductions over the axis of a `vmap`. Code typically uses them to skip work
# or to check its inputs, and not to compute an edge's result.
_GUARDS = {"reduce_and", "reduce_or", "unvmap_all", "unvmap_any", "unvmap_max"}
_CALLS = {"checkpoint", "closed_call", "custom_jvp_call", "custom_vjp_call", "jit", "remat2"}
# These primitives combine or reorder elements along an axis but keep the shape, so the shape cannot
# show whether they mixed edges. Each is mapped to its parameter that names that axis.
_AXIS_PARAMETERS = {
    **dict.fromkeys(("cumlogsumexp", "cummax", "cummin", "cumprod", "cumsum"), "axis"),
    "rev": "dimensions",
    "sort": "dimension",
}

# The status of a value in the jaxpr: True if the value has an axis that runs over the batch's
# edges, and False if it has none. If an earlier primitive combined different edges to compute the
# value, the status is that primitive's name.
_Status = bool | str


def check_edges_stay_apart(body: Jaxpr, num_constants: int, batch_size: int) -> None:
    """Raises if a result of `body`, the user's traced `fn`, combines different edges of a batch.

    For example, `x.mean(0)` would average over one batch of edges, and not over all of them.
    """
    inputs = [True] * (len(body.invars) - num_constants) + [False] * num_constants
    for status in _follow(body, inputs, batch_size):
        if isinstance(status, str):
            raise ValueError(
                f"fn must treat each edge by itself, but its result depends on a `{status}` over "
                f"the axis of edges, which would see only one batch of {batch_size}. If that was "
                "meant for the features, give it axis=-1. Otherwise compute it outside fn, for "
                "example with jl.segment_softmax, and pass the result in through edge_data."
            )


def _follow(jaxpr: Jaxpr, inputs: Sequence[_Status], size: int) -> list[_Status]:
    """Tracks the axis of edges through `jaxpr`, and returns a `_Status` for each output.

    A status says whether a value has that axis, or names the primitive that combined edges.
    `inputs` has the status of each input, and `size` is the number of edges in a batch.
    """
    known = dict(zip(jaxpr.invars, inputs, strict=True))

    def look_up(variables: Sequence[object]) -> list[_Status]:
        return [isinstance(var, Var) and known.get(var, False) for var in variables]

    for eqn in jaxpr.eqns:
        known.update(zip(eqn.outvars, _apply(eqn, look_up(eqn.invars), size), strict=True))
    return look_up(jaxpr.outvars)


def _apply(eqn: JaxprEqn, inputs: list[_Status], size: int) -> list[_Status]:
    """Tracks the axis of edges, of length `size`, through one equation.

    Each output gets True if it has that axis and False if not, or else the name of the primitive,
    this one or an earlier one, that combined different edges.
    """
    name = eqn.primitive.name
    inner = list(jaxprs_in_params(eqn.params))
    if name in _CALLS and len(inner) == 1 and len(inner[0].invars) == len(inputs):
        return _follow(inner[0], inputs, size)
    earlier = [status for status in inputs if isinstance(status, str)]
    if earlier:
        return [earlier[0]] * len(eqn.outvars)
    # The outputs count as having no axis of edges in three cases: no input has that axis, the
    # equation is an allowed reduction such as `any`, or it is a loop or branch with several
    # results. In the last case a result that never depended on the edges, such as a loop counter,
    # would otherwise be reported as combining them.
    if True not in inputs or name in _GUARDS or (inner and len(eqn.outvars) > 1):
        return [False] * len(eqn.outvars)
    shapes = [getattr(var.aval, "shape", ()) for var in eqn.outvars]
    if name in _MOVES:
        return [shape[:1] == (size,) for shape in shapes]
    has_edges = [size in shape for shape in shapes]
    if name in _AXIS_PARAMETERS:
        axes, shape = eqn.params[_AXIS_PARAMETERS[name]], shapes[0]
        axes = axes if isinstance(axes, tuple) else (axes,)
        combines = size not in (n for axis, n in enumerate(shape) if axis not in axes)
    else:
        combines = name == "segment_softmax" or not any(has_edges)
    # Returning `name` reports that this primitive combined different edges. The axis of edges is
    # recognized by its length, `size`. So nothing is reported for a batch of one edge, where any
    # axis of length 1 could be mistaken for it.
    return [name if combines and size > 1 else found for found in has_edges]
