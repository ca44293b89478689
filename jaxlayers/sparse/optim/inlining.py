"""Flattens an optimizer's jaxpr, so that every operation on a table's rows is a plain equation.

Calls are inlined and short loops unrolled. A `cond`, as in `optax.apply_if_finite`, becomes all of
its branches and a `select_n` between their results. A concatenated vector is kept as its separate
pieces (`concatenations.py`). None of these rewrites changes a result beyond rounding, so they are
applied to every equation that might work on a table's rows: any equation with an array whose first
axis is a multiple of a table's length. Other equations are left as they are.

For example, if `g` is the gradient of a table of 1000 rows, then
`lax.cond(ok, lambda: 2 * g, lambda: -g)` becomes, in outline:

    a = neg g
    b = mul 2 g
    c = select_n ok a b

Each of these equations can run on just the touched rows. A `cond` on scalars alone stays a `cond`.
"""

import functools
from collections.abc import Collection, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal

from jaxlayers import compat
from jaxlayers.common.varying import vary_alike
from jaxlayers.sparse import sharding
from jaxlayers.sparse.jaxprs import Atom, bind, type_of
from jaxlayers.sparse.optim import concatenations
from jaxlayers.sparse.optim.concatenations import Pieces, joined

# The primitives that only call a jaxpr, and the parameter that holds it.
_CALLS = {
    "jit": "jaxpr",
    "remat2": "jaxpr",
    "closed_call": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
}
_LONGEST_UNROLLED_LOOP = 64


def inline(
    jaxpr: Any,
    operands: Sequence[jax.Array],
    lengths: Collection[int],
    taken: jax.Array | None = None,
) -> list[jax.Array]:
    """Evaluates `jaxpr`, while inlining the calls, `cond`s and short loops that work on tables.

    Call it under `jax.make_jaxpr`, which then records the flattened equations.

    Args:
        jaxpr: An open or closed jaxpr.
        operands: The jaxpr's inputs.
        lengths: The number of rows in each table.
        taken: If `jaxpr` is inside a branch of a `cond`, whether that branch is the chosen one.
    """
    return list(map(joined, _inline(jaxpr, operands, lengths, taken)))


def _inline(
    jaxpr: Any,
    operands: Sequence[Any],
    lengths: Collection[int],
    taken: jax.Array | None = None,
    caller: JaxprEqn | None = None,
) -> list[Any]:
    """Does the work of `inline`, but an operand or a result may be the `Pieces` of a vector.

    `Pieces` stand for a concatenated vector that has not been built.

    `caller` is the equation that calls `jaxpr`. The inlined equations get the caller's source line,
    for error messages to name. Their own lines may point at an earlier call, because JAX caches the
    jaxpr of a function such as `jnp.sort`.
    """
    consts, jaxpr = getattr(jaxpr, "consts", ()), getattr(jaxpr, "jaxpr", jaxpr)
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *operands], strict=True))

    def read(atoms: Sequence[Atom]) -> list[jax.Array]:
        return [atom.val if isinstance(atom, Literal) else values[atom] for atom in atoms]

    # Maps each variable that is a vector filled with one value, as from `jnp.zeros_like`, to that
    # value. `optax.flatten` concatenates all gradients, but they are kept here as separate pieces
    # (see `concatenations.py`). When an equation combines those pieces with a filled vector, the
    # value is used to make filled pieces of the same sizes.
    scalars: dict[Atom, jax.Array] = {}
    for eqn in jaxpr.eqns:
        located = eqn.replace(source_info=caller.source_info) if caller else eqn
        fills = [None if isinstance(atom, Literal) else scalars.get(atom) for atom in eqn.invars]
        given = concatenations.cut_constants(read(eqn.invars), fills)
        if (scalar := concatenations.scalar_of(eqn, given, fills)) is not None:
            scalars[eqn.outvars[0]] = scalar
        results = _evaluate(located, given, lengths, taken)
        values.update(zip(eqn.outvars, results, strict=True))
    return read(jaxpr.outvars)


def _evaluate(
    eqn: JaxprEqn, operands: list[Any], lengths: Collection[int], taken: jax.Array | None
) -> list[Any]:
    name, params = eqn.primitive.name, eqn.params
    shapes = [getattr(atom.aval, "shape", ()) for atom in (*eqn.invars, *eqn.outvars)]
    may_have_rows = any(shape and shape[0] % length == 0 for shape in shapes for length in lengths)
    if name in _CALLS and (may_have_rows or any(isinstance(x, Pieces) for x in operands)):
        return _inline(params[_CALLS[name]], operands, lengths, taken, eqn)
    if (results := concatenations.evaluate(eqn, operands, may_have_rows)) is not None:
        return results
    operands = list(map(joined, operands))
    if may_have_rows:
        if name == "cond" and params.get("branches_platforms") is None:
            return _all_branches(params["branches"], operands, lengths, taken)
        if name == "scan" and params["length"] <= _LONGEST_UNROLLED_LOOP:
            num_consts, num_carry = compat.scan_arity(eqn)
            if num_consts + num_carry == len(operands) and num_carry == len(eqn.outvars):
                consts, carry = operands[:num_consts], operands[num_consts:]
                for _ in range(params["length"]):
                    carry = inline(params["jaxpr"], consts + carry, lengths, taken)
                return carry
    if taken is not None and (eqn.effects or name == "while"):
        # This equation comes from a branch of an inlined `cond`, all of whose branches are run. A
        # branch that is not chosen must not have side effects, such as printing, or run a loop that
        # might never end. So this equation is put back under a `cond` of its own.
        zeros = [sharding.full(type_of(var), 0) for var in eqn.outvars]
        return lax.cond(taken, functools.partial(bind, eqn, operands), lambda: zeros)
    return bind(eqn, operands)


def _all_branches(
    branches: Sequence[ClosedJaxpr],
    operands: list[jax.Array],
    lengths: Collection[int],
    taken: jax.Array | None,
) -> list[jax.Array]:
    index, *operands = operands
    results: list[jax.Array] = []
    for number, branch in enumerate(branches):
        chosen = lax.eq(index, np.int32(number))
        own = inline(branch, operands, lengths, chosen if taken is None else chosen & taken)
        pairs = zip(results, own, strict=True)
        results = [lax.select_n(*vary_alike((chosen, *pair))) for pair in pairs] if number else own
    return results
