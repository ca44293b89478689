"""A primitive for a sum of a function over edges, whose derivatives are the same primitive.

The primitive takes the source and target of each edge, and operands that each have a `Role`. Its
body is a jaxpr for one batch of edges. The body gets a mask of the edges that are kept, the batch's
rows of each operand with a role `SOURCE`, `TARGET` or `EDGE`, and each `SHARED` operand whole. Each
of its outputs has a role too, which says where the output is added. An edge is *dropped* if it has
an id out of range or only pads the last batch, and is *kept* otherwise. An output for a dropped
edge must be zero. `loop.py` runs the batches.

Reading rows by some ids is the transpose of adding rows by those ids, so transposition only swaps
operands and results, and each keeps its role. For `out[t] = sum of x[s] * sin(w * d[e])`:

| | operands | results |
| --- | --- | --- |
| the sum | `x`: SOURCE, `d`: EDGE, `w`: SHARED | `out`: TARGET |
| its JVP | the same, and their tangents | the tangent of `out`: TARGET |
| the JVP's transpose | the same, and the cotangent of `out`: TARGET | SOURCE, EDGE and SHARED |

With 10 source nodes, 5 target nodes and 100 edges, the transpose reads a cotangent of 5 rows, and
returns 10 rows for `x`, 100 rows for `d` and one value for `w`.

Each derivative computes the body's intermediate values again from the operands. So at any order the
only residuals are the operands themselves, and JAX never differentiates the loop, which would store
an array for each of its steps.

The ids have the shape `[*graphs, edges]`. There are leading axes `graphs` only under `vmap` over
the ids, and every array that is not `SHARED` then starts with those axes too.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import Effects, Jaxpr, JaxprEqn, Primitive
from jax.interpreters import ad, batching, mlir, partial_eval

from jaxlayers import compat
from jaxlayers.reindex import backends
from jaxlayers.reindex.backends.entries import sum_dtype
from jaxlayers.reindex.lowering import PLATFORMS
from jaxlayers.reindex.mesh_axes import axes_of, to_spec
from jaxlayers.reindex.messages.loop import run_loop
from jaxlayers.reindex.messages.plan import Arrays, Plan, Role, mesh_of, types_of, whole_type

message_p = Primitive("message_sum")
message_p.multiple_results = True


def trace_body(
    function: Callable[..., Sequence[jax.Array]],
    ids: Sequence[jax.Array],
    operands: Sequence[jax.Array],
    roles: Sequence[Role],
    batch_size: int,
) -> tuple[Jaxpr, Arrays]:
    """Traces `function(mask, *inputs)` for one batch of edges.

    `mask` says which edges of the batch are valid. Each input has a row for each edge of the batch,
    except that an operand with the role `SHARED` is passed whole.

    Returns:
        The jaxpr, and the values that `function` closed over. The jaxpr takes those values as
        further inputs after its own, so that JAX can differentiate with respect to them.
    """
    ids_type, types = jax.typeof(ids[0]), [jax.typeof(x) for x in operands]
    mesh = mesh_of([ids_type, *types])
    taken = set(itertools.chain(*axes_of(ids_type)))

    def for_a_batch(aval: ShapedArray) -> ShapedArray:
        row = (axes if taken.isdisjoint(axes) else () for axes in axes_of(aval)[ids_type.ndim :])
        return aval.update(
            shape=(*ids_type.shape[:-1], batch_size, *aval.shape[ids_type.ndim :]),
            sharding=jax.NamedSharding(mesh, to_spec((*axes_of(ids_type), *row))),
        )

    inputs = [for_a_batch(ids_type).update(dtype=np.dtype(bool), weak_type=False)]
    inputs += [x if r is Role.SHARED else for_a_batch(x) for x, r in zip(types, roles, strict=True)]
    with jax.sharding.use_abstract_mesh(mesh):
        closed = jax.make_jaxpr(function)(*inputs)
        if not closed.consts:
            return closed.jaxpr, []

        def with_constants(inputs: Arrays, constants: Arrays) -> Arrays:
            return jax.core.eval_jaxpr(closed.jaxpr, constants, *inputs)

        constants = [jax.typeof(x) for x in closed.consts]
        return jax.make_jaxpr(with_constants)(inputs, constants).jaxpr, list(closed.consts)


def bind_body(
    body: Jaxpr, ids: Sequence[jax.Array], operands: Arrays, constants: Arrays, plan: Plan
) -> Arrays:
    """Applies `message_sum`'s primitive, which runs the jaxpr `body` on each batch of edges.

    `trace_body` returns `body` and `constants`, the values that the traced function closed over.
    Operands and constants that `body` does not use are left out.
    """
    body, plan, used = _prune(
        body,
        plan._replace(operands=(*plan.operands, *[Role.SHARED] * len(constants))),
        [True] * len(plan.results),
    )
    kept = itertools.compress((*operands, *constants), used)
    return message_p.bind(*ids, *kept, body=body, plan=plan)


def widened(x: jax.Array) -> jax.Array:
    """Casts half precision to float32, and leaves wider dtypes as they are.

    Call this before broadcasting `x`, so that the gradient's sum over the copies is in float32.
    """
    return x.astype(sum_dtype(x.dtype))


def _prune(body: Jaxpr, plan: Plan, wanted: Sequence[bool]) -> tuple[Jaxpr, Plan, list[bool]]:
    """Removes the equations and operands that the `wanted` results do not need.

    Returns:
        The pruned jaxpr, a `Plan` that lists only the remaining operands and results, and whether
        each of the original operands is still used.
    """
    keeps_the_mask = [True, *[False] * len(plan.operands)]
    body, (_, *used) = partial_eval.dce_jaxpr(body, wanted, instantiate=keeps_the_mask)
    operands = tuple(itertools.compress(plan.operands, used))
    results = tuple(itertools.compress(plan.results, wanted))
    return body, plan._replace(operands=operands, results=results), used


def _derive(
    function: Callable[..., Sequence[jax.Array]],
    original: Jaxpr,
    ids: Sequence[jax.Array],
    operands: Arrays,
    plan: Plan,
) -> Arrays:
    """Traces `function` for a batch of edges, and applies `message_p` to run it over all edges.

    The JVP, transpose and `vmap` rules call this with a transformed version of the jaxpr
    `original`, from which the batch size is taken.
    """
    batch_size = types_of(original.invars)[0].shape[-1]
    body, constants = trace_body(function, ids, operands, plan.operands, batch_size)
    return bind_body(body, ids, operands, constants, plan)


def _restricted(
    body: Jaxpr, mask: jax.Array, inputs: Sequence[Any], free: Sequence[int], outputs: Sequence[int]
) -> Callable[..., Arrays]:
    """Returns a function that evaluates the jaxpr `body` with only some inputs left free.

    The function's arguments replace the `inputs` at the positions `free`, and it returns the
    jaxpr's outputs at the positions `outputs`.
    """

    def function(*values: jax.Array) -> Arrays:
        given = dict(enumerate(inputs)) | dict(zip(free, values, strict=True))
        results = jax.core.eval_jaxpr(body, (), mask, *map(given.get, range(len(given))))
        return [results[i] for i in outputs]

    return function


def _result_types(
    sources: ShapedArray, *_: ShapedArray, body: Jaxpr, plan: Plan
) -> tuple[list[ShapedArray], Effects]:
    pairs = zip(types_of(body.outvars), plan.results, strict=True)
    types = (whole_type(aval, role, plan, sources.shape) for aval, role in pairs)
    return [aval.update(weak_type=False) for aval in types], body.effects


def _jvp(
    primals: Sequence[jax.Array], tangents: Sequence[Any], *, body: Jaxpr, plan: Plan
) -> tuple[Arrays, list[Any]]:
    # The results and their tangents come from two separate calls of `message_p`. Reverse mode can
    # then run the first call in the forward pass, and transpose the second for the backward pass.
    results = message_p.bind(*primals, body=body, plan=plan)
    ids, operands, tangents = primals[:2], primals[2:], tangents[2:]
    moving = [i for i, x in enumerate(tangents) if not _is_zero(x)]
    inexact = [i for i, x in enumerate(results) if jnp.issubdtype(x.dtype, jnp.inexact)]

    def tangent_body(mask: jax.Array, *inputs: jax.Array) -> Arrays:
        values, directions = inputs[: len(operands)], inputs[len(operands) :]
        function = _restricted(body, mask, values, moving, inexact)
        return jax.jvp(function, tuple(values[i] for i in moving), directions)[1]

    found = {}
    if moving and inexact:
        plan = plan._replace(
            operands=(*plan.operands, *(plan.operands[i] for i in moving)),
            results=tuple(plan.results[i] for i in inexact),
            poison=False,
        )
        arrays = [*operands, *(tangents[i] for i in moving)]
        found = dict(zip(inexact, _derive(tangent_body, body, ids, arrays, plan), strict=True))
    zeros = (ad.Zero(jax.typeof(x).to_tangent_aval()) for x in results)
    return results, [found.get(i, zero) for i, zero in enumerate(zeros)]


def _is_zero(tangent: Any) -> bool:
    return isinstance(tangent, ad.Zero) or jax.typeof(tangent).dtype == jax.dtypes.float0


def _transpose(
    cotangents: Sequence[Any], *arguments: Any, body: Jaxpr, plan: Plan
) -> list[jax.Array | None]:
    ids, operands = arguments[:2], arguments[2:]
    linear = [i for i, x in enumerate(operands) if ad.is_undefined_primal(x)]
    known = [i for i in range(len(operands)) if i not in linear]
    nonzero = [i for i, x in enumerate(cotangents) if not _is_zero(x)]
    if not nonzero:
        return [None] * len(arguments)

    def transposed_body(mask: jax.Array, *inputs: jax.Array) -> Arrays:
        values = dict(zip(known, inputs, strict=False))
        function = _restricted(
            body, mask, [*map(values.get, range(len(operands)))], linear, nonzero
        )
        types = (body.invars[1 + i].aval for i in linear)
        return list(jax.linear_transpose(function, *types)(list(inputs[len(known) :])))

    plan = plan._replace(
        operands=(*(plan.operands[i] for i in known), *(plan.results[i] for i in nonzero)),
        results=tuple(plan.operands[i] for i in linear),
        poison=False,
    )
    arrays = [*(operands[i] for i in known), *(cotangents[i] for i in nonzero)]
    gradients: list[jax.Array | None] = [None] * len(arguments)
    for i, x in zip(linear, _derive(transposed_body, body, ids, arrays, plan), strict=True):
        wanted = operands[i].aval.to_ct_aval()
        same = axes_of(jax.typeof(x)) == axes_of(wanted)
        gradients[2 + i] = (
            x
            if same
            else jax.reshard(
                x, jax.NamedSharding(jax.typeof(x).sharding.mesh, wanted.sharding.spec)
            )
        )
    return gradients


def _batch(
    axis_data: Any, arguments: Arrays, dims: Sequence[int | None], *, body: Jaxpr, plan: Plan
) -> tuple[Arrays, list[int | None]]:
    """The rule for `vmap`: applies `message_p` again, with `jax.vmap` of the jaxpr `body`.

    `body` computes the messages of one batch of edges.

    If the ids are mapped, each example is a graph of its own, and the mapped axis comes first.
    Otherwise all examples share one graph, and the mapped axis follows the axis of nodes or edges.
    """
    if all(dim is None for dim in dims) and not body.effects:
        return message_p.bind(*arguments, body=body, plan=plan), [None] * len(plan.results)
    more_graphs = dims[0] is not None or dims[1] is not None
    row_axis = 0 if more_graphs else arguments[0].ndim

    def arrange(x: jax.Array, dim: int | None, role: Role) -> tuple[jax.Array, int | None]:
        if dim is not None:
            axis = 0 if role is Role.SHARED else row_axis
            return jnp.moveaxis(x, dim, axis), axis
        if role is Role.SHARED or not more_graphs:
            return x, None
        x = x if role is Role.EDGE else widened(x)
        return batching.broadcast(x, axis_data.size, 0, axis_data.explicit_mesh_axis), 0

    roles = (Role.EDGE, Role.EDGE, *plan.operands)
    arrays, in_axes = zip(*map(arrange, arguments, dims, roles), strict=True)
    out_axes: list[int | None] = [0 if role is Role.SHARED else row_axis for role in plan.results]

    def one_example(*inputs: jax.Array) -> Arrays:
        # `arrange`, above, casts a half-precision table to float32 before broadcasting it over the
        # examples, so that its gradient is summed in float32. The jaxpr `body` was traced for the
        # original dtype, so that table's rows are cast back.
        pairs = zip(inputs, types_of(body.invars), strict=True)
        narrowed = (x if x.dtype == aval.dtype else x.astype(aval.dtype) for x, aval in pairs)
        return jax.core.eval_jaxpr(body, (), *narrowed)

    mapped = jax.vmap(
        one_example,
        in_axes[1:],
        out_axes,
        axis_name=axis_data.name,
        axis_size=axis_data.size,
        spmd_axis_name=axis_data.spmd_name,
    )
    return _derive(mapped, body, arrays[:2], list(arrays[2:]), plan), out_axes


def _drop_unused(wanted: list[bool], eqn: JaxprEqn) -> tuple[list[bool], JaxprEqn | None]:
    if not any(wanted) and not eqn.effects:
        return [False] * len(eqn.invars), None
    body, plan, used = _prune(eqn.params["body"], eqn.params["plan"], wanted)
    used = [True, True, *used]
    return used, eqn.replace(
        invars=list(itertools.compress(eqn.invars, used)),
        outvars=list(itertools.compress(eqn.outvars, wanted)),
        params={"body": body, "plan": plan},
        effects=body.effects,
    )


def _loop_for(platform: str | None, for_export: bool, body: Jaxpr, plan: Plan) -> Any:
    """Returns a function that runs the jaxpr `body` over all batches of edges on `platform`."""
    backend = backends.choose(plan.implementation, platform, for_export)
    on_a_cpu = platform == "cpu"
    return functools.partial(run_loop, body=body, plan=plan, backend=backend, on_a_cpu=on_a_cpu)


def _lower(
    platform: str | None, ctx: mlir.LoweringRuleContext, *operands: Any, **params: Any
) -> Sequence[Any]:
    loop = _loop_for(platform, compat.is_for_export(ctx), **params)
    return mlir.lower_fun(loop, multiple_results=True)(ctx, *operands)


def _run_eagerly(*arguments: jax.Array, **params: Any) -> Arrays:
    """Evaluates `message_p` outside `jit`, running the message function op by op.

    Every call of `message_sum` traces a new jaxpr, so compiling the loop would miss the cache and
    compile again in every call. Only a call on a mesh is compiled.
    """
    with jax.disable_jit(False):
        if not mesh_of([jax.typeof(x) for x in arguments]).empty:
            # On a mesh the loop must be jitted after all. The types in the traced message function
            # name an abstract mesh, and only `jit` finds the actual devices for that mesh.
            return jax.jit(functools.partial(message_p.bind, **params))(*arguments)
        arrays = [jnp.asarray(x) for x in arguments]
        # As in any JAX operation, an array that was committed to a device decides where it runs.
        (device,) = max(arrays, key=lambda x: x.committed).devices()
        platform = "cuda" if device.platform == "gpu" else device.platform
        with jax.default_device(device):
            return _loop_for(platform, False, **params)(*arrays, eagerly=True)


message_p.def_impl(_run_eagerly)
message_p.def_effectful_abstract_eval(_result_types)
ad.primitive_jvps[message_p] = _jvp
ad.primitive_transposes[message_p] = _transpose
batching.fancy_primitive_batchers[message_p] = _batch
compat.register_dce_rule(message_p, _drop_unused)
for _platform in (*PLATFORMS, None):
    mlir.register_lowering(message_p, functools.partial(_lower, _platform), _platform)
