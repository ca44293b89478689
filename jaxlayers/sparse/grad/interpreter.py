"""Follows tables through a jaxpr, and taps each lookup of one.

A cotangent must have its primal's shape, so a table's own would be dense. Instead the table stays a
constant, and zeros (a probe) are added to the result of each lookup. The gradient of a probe is the
cotangent of its lookup, and the lookup's ids leave beside the function's results.

Probes and taps are dicts with a key for each site: the positions of the equations that lead to it.
Under `scan` both gain a leading axis, and under `shard_map` one for the devices.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
from jax import lax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var

from jaxlayers import compat
from jaxlayers.common.varying import vary, varying_axes
from jaxlayers.sparse import sharding
from jaxlayers.sparse.grad import lookups
from jaxlayers.sparse.grad.lookups import Tap
from jaxlayers.sparse.jaxprs import Atom, bind, line_of, type_of, types_of

Arrays = list[jax.Array]
Site = tuple[int, ...]
Probes = Mapping[Site, jax.Array]
Taps = dict[Site, Tap]

# These give their operand back, at most on other devices.
_IDENTITIES = {"copy", "device_put", "name", "pvary", "reshard", "sharding_constraint"}
_HINTS = {
    "convert_element_type": " To look up rows in another dtype, pass dtype= to the lookup.",
    "broadcast_in_dim": " A `cond` under `vmap` copies its operands; use jnp.where on its results.",
}


class _Call(NamedTuple):
    """An equation that is given a table, and those that it lies inside, innermost first."""

    eqn: JaxprEqn
    operands: Arrays
    tables: list[str | None]
    site: Site
    probes: Probes | None
    around: tuple[JaxprEqn, ...]

    def own(self) -> Probes | None:
        """Returns the probes of the sites inside this equation."""
        if self.probes is None:
            return None
        return {key: x for key, x in self.probes.items() if key[: len(self.site)] == self.site}


class _Result(NamedTuple):
    values: Arrays
    tables: list[str | None]
    taps: Taps


def run(
    jaxpr: Jaxpr | ClosedJaxpr,
    operands: Sequence[jax.Array],
    tables: Sequence[str | None],
    probes: Probes | None,
    outer: _Call | None = None,
) -> _Result:
    """Evaluates `jaxpr`, in which the operands that have a name in `tables` may only be looked up.

    Without `probes`, it serves to find their types: those of each tap's `result`.
    """
    consts = getattr(jaxpr, "consts", ())
    jaxpr = getattr(jaxpr, "jaxpr", jaxpr)
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *operands], strict=True))
    names: dict[Var, str | None] = dict(zip(jaxpr.invars, tables, strict=True))
    taps: Taps = {}
    site, around = (outer.site, (outer.eqn, *outer.around)) if outer else ((), ())

    def read(atoms: Sequence[Atom]) -> tuple[Arrays, list[str | None]]:
        return (
            [atom.val if isinstance(atom, Literal) else values[atom] for atom in atoms],
            [None if isinstance(atom, Literal) else names.get(atom) for atom in atoms],
        )

    for position, eqn in enumerate(jaxpr.eqns):
        call = _Call(eqn, *read(eqn.invars), (*site, position), probes, around)
        if any(call.tables):
            with eqn.ctx.manager:
                result = _rule(call)(call)
            names.update(zip(eqn.outvars, result.tables, strict=True))
            taps |= result.taps
        results = result.values if any(call.tables) else bind(eqn, call.operands)
        values.update(zip(eqn.outvars, results, strict=True))
    return _Result(*read(jaxpr.outvars), taps)


def _rule(call: _Call) -> Callable[[_Call], _Result]:
    eqn = call.eqn
    name = eqn.primitive.name
    if lookups.is_lookup(eqn):
        return _lookup
    same_dtype = (
        name == "convert_element_type" and eqn.params["new_dtype"] == type_of(eqn.invars[0]).dtype
    )
    if name in _IDENTITIES or same_dtype:
        return lambda call: _Result(bind(eqn, call.operands), call.tables, {})
    if name == "stop_gradient":
        return lambda call: _Result(bind(eqn, call.operands), [None], {})
    if name not in _RULES:
        raise _refusal(call, call.tables, f"is used by `{name}`", _HINTS.get(name, ""))
    return _RULES[name]


def _refusal(call: _Call, tables: Sequence[str | None], what: str, hint: str = "") -> ValueError:
    line = line_of(call.eqn, *call.around)
    return ValueError(
        f"The table {next(filter(None, tables))} {what} at {line}, so its gradient is "
        "not sparse. Read it only through batch_reindex, gather_sum, gather_dot, Embed or "
        f"EmbedBag, or after jax.lax.stop_gradient; or else leave it out of `tables`.{hint}"
    )


def _lookup(call: _Call) -> _Result:
    for operand, table in enumerate(call.tables):
        if table and (why := lookups.declines(call.eqn, operand)):
            raise _refusal(call, [table], why)
    result = lookups.forward(call.eqn, call.operands)
    found = lookups.taps(call.eqn, call.operands, call.tables, result)
    taps = {(*call.site, operand): tap for operand, tap in found.items()}
    for probe in (call.own() or {}).values():
        result += probe
    return _Result([result], [None], taps)


def _jit(call: _Call) -> _Result:
    def constrain(x: jax.Array, to: object) -> jax.Array:
        if not isinstance(to, jax.NamedSharding):
            return x
        return jax.reshard(x, to) if to.mesh.explicit_axes else lax.with_sharding_constraint(x, to)

    params = call.eqn.params
    operands = list(map(constrain, call.operands, params["in_shardings"]))
    with jax.named_scope(params["name"]):
        result = run(params["jaxpr"], operands, call.tables, call.probes, call)
    return result._replace(values=list(map(constrain, result.values, params["out_shardings"])))


def _remat(call: _Call) -> _Result:
    params = call.eqn.params
    tables: list[str | None] = []

    def body(operands: Arrays, probes: Probes | None) -> tuple[Arrays, Taps]:
        values, tables[:], taps = run(params["jaxpr"], operands, call.tables, probes, call)
        return values, taps

    # A flag for each operand would not fit the probes.
    prevent_cse = any(jax.tree.leaves(params["prevent_cse"]))
    remat = jax.checkpoint(body, prevent_cse=prevent_cse, policy=params["policy"])
    values, taps = remat(call.operands, call.own())
    return _Result(values, tables, taps)


def _scan(call: _Call) -> _Result:
    params = call.eqn.params
    num_consts, num_carry = compat.scan_arity(call.eqn)
    first_x = num_consts + num_carry
    if any(call.tables[first_x:]):
        raise _refusal(call, call.tables[first_x:], "is sliced by `scan`")
    carried = call.tables[num_consts:first_x]

    def body(carry: Arrays, xs: tuple[Arrays, Probes | None]) -> tuple[Arrays, Any]:
        operands = [*call.operands[:num_consts], *carry, *xs[0]]
        result = run(params["jaxpr"], operands, call.tables, xs[1], call)
        expected = [*carried, *[None] * (len(result.tables) - num_carry)]
        if moved := [a or b for a, b in zip(result.tables, expected, strict=True) if a != b]:
            raise _refusal(call, moved, "is stacked or replaced by `scan`")
        return result.values[:num_carry], (result.values[num_carry:], result.taps)

    carry, (ys, taps) = lax.scan(
        body,
        call.operands[num_consts:first_x],
        (call.operands[first_x:], call.own()),
        length=params["length"],
        reverse=params["reverse"],
        unroll=params["unroll"],
    )
    return _Result([*carry, *ys], [*carried, *[None] * len(ys)], taps)


def _cond(call: _Call) -> _Result:
    index, *operands = call.operands
    branches, tables = call.eqn.params["branches"], {}

    def branch(number: int, probes: Probes | None) -> tuple[Arrays, Taps]:
        outer = call._replace(site=(*call.site, number))
        result = run(branches[number], operands, call.tables[1:], probes, outer)
        tables[number] = result.tables
        return result.values, result.taps

    # Each branch gives the taps of all, and for those of the others nothing but padding.
    types: Taps = {}
    for number in range(len(branches)):
        types |= types_of(functools.partial(branch, number, None))[1]
    for names in zip(*tables.values(), strict=True):
        if len(set(names)) > 1:
            raise _refusal(call, names, "is chosen by `cond`")

    def padded(number: int, probes: Probes | None) -> tuple[Arrays, Taps]:
        values, taps = branch(number, probes)
        taps = {site: taps[site] if site in taps else tap.padding() for site, tap in types.items()}
        return values, vary(taps, varying_axes(index))

    functions = [functools.partial(padded, number) for number in range(len(branches))]
    if platforms := call.eqn.params.get("branches_platforms"):
        named = {
            name: f
            for f, names in zip(functions, platforms, strict=True)
            for name in names or ["default"]
        }
        values, taps = lax.platform_dependent(call.own(), **named)
    else:
        values, taps = lax.switch(index, functions, call.own())
    return _Result(values, tables[0], taps)


def _shard_map(call: _Call) -> _Result:
    params = call.eqn.params
    mesh, checked = params["mesh"], params["check_vma"]
    axes = tuple(axis for axis in mesh.axis_names if axis in params["newly_manual_axes"])
    specs: dict[str, jax.P] = {}
    for table, spec in zip(call.tables, params["in_specs"], strict=True):
        if table is not None and specs.setdefault(table, spec) != spec:
            raise _refusal(call, [table], "is split in two ways by `shard_map`")
    jaxpr = params["jaxpr"]
    tables: list[str | None] = []
    # The axes over which each site's devices have lookups of their own.
    spread: dict[Site, tuple[Hashable, ...]] = {}

    def body(operands: Arrays, probes: Probes | None) -> tuple[Arrays, Taps]:
        result = run(jaxpr, operands, call.tables, jax.tree.map(lambda x: x[0], probes), call)
        tables[:], taps = result.tables, {}
        for site, tap in result.taps.items():
            varying = varying_axes(tap.result)
            spread[site] = tuple(axis for axis in axes if axis in varying or not checked)
            part = jaxpr.invars[call.tables.index(tap.table)].aval
            corner = tap.corner + sharding.corner(part.shape, specs[tap.table], axes)
            tap = vary(dataclasses.replace(tap, corner=corner), varying)
            taps[site] = jax.tree.map(lambda x: x[None], tap)
        return result.values, taps

    mapped = functools.partial(jax.shard_map, mesh=mesh, axis_names=set(axes), check_vma=checked)
    in_specs, out_specs = list(params["in_specs"]), list(params["out_specs"])
    survey = mapped(lambda x: body(x, None)[0], in_specs=(in_specs,), out_specs=out_specs)
    jax.eval_shape(lambda: survey(call.operands))
    for table, spec in zip(tables, out_specs, strict=True):
        if table is not None and spec != specs[table]:
            raise _refusal(call, [table], "is rearranged by `shard_map`")
    stacked = {site: jax.P(over or None) for site, over in spread.items()}
    with_probes = (in_specs, None if call.probes is None else stacked)
    values, taps = mapped(body, in_specs=with_probes, out_specs=(out_specs, stacked))(
        call.operands, call.own()
    )
    return _Result(values, tables, taps)


_RULES: dict[str, Callable[[_Call], _Result]] = {
    "jit": _jit,
    "remat2": _remat,
    "scan": _scan,
    "cond": _cond,
    "shard_map": _shard_map,
}
