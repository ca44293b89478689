"""Evaluates a jaxpr that receives tables, and records each lookup in a table.

A cotangent must have the shape of its primal, so the cotangent of a table would be dense. Instead,
the table stays a constant, and the interpreter changes each lookup in two ways:

- It adds a *probe*, an array of zeros, to the result. The gradient with respect to the probe is the
  cotangent of the lookup, which holds the rows of the table's gradient.
- It returns a *record* beside the jaxpr's results, with the lookup's ids and weights, which
  say where those rows belong.

Probes and records are kept in dicts. The key of a lookup is its *site*: the positions of the nested
equations that lead to it. The interpreter rebuilds each `scan`, `cond`, `checkpoint` and
`shard_map` around a lookup, so that probes can enter and records can leave. Any other use of a
table is an error.

For example, if a `scan` of 4 steps looks up 8 ids a step in a table of 16 columns, the new `scan`
takes a probe of shape `(4, 8, 16)` as one more of its `xs`, and returns ids of shape `(4, 8)` as
one more of its `ys`. `shard_map` adds a leading axis in the same way, for its devices.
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
from jaxlayers.reindex.primitives import extreme_p
from jaxlayers.sparse import sharding
from jaxlayers.sparse.grad import lookups
from jaxlayers.sparse.grad.lookups import LookupRecord, Table
from jaxlayers.sparse.jaxprs import Atom, bind, line_of, type_of, types_of

Arrays = list[jax.Array]
Site = tuple[int, ...]
Probes = Mapping[Site, jax.Array]
Records = dict[Site, LookupRecord]
# Describes a list of arrays, item by item: a `Table` where the array is an embedding table, and
# None where it is an ordinary array.
Tables = Sequence[Table | None]

# These operations return their operand unchanged, perhaps on other devices. When the operand is a
# table, the interpreter therefore treats the result as the same table.
_IDENTITIES = {
    "copy",
    "device_put",
    "name",
    "CheckpointName",
    "pvary",
    "reshard",
    "sharding_constraint",
}
_HINTS = {
    "convert_element_type": " To look up rows in another dtype, pass dtype= to the lookup.",
    "broadcast_in_dim": " A `cond` under `vmap` copies its operands; use jnp.where on its results.",
    "message_sum": " Look up the rows of the batch's nodes first, and give message_sum those.",
}


class Scope(NamedTuple):
    """Says where a jaxpr or an equation is nested within the loss function.

    Attributes:
        site: The path to the jaxpr or equation: the index of an equation, or of a `cond`'s
            branch, at each level of nesting.
        eqns: The equations on that path, innermost first. Errors take their line from them.
        read_late: A set that all scopes of one loss share. It collects the tables that pass
            through `stop_gradient` or `checkpoint`, because the program may still read such a
            table after its gradient is known.
    """

    site: Site
    eqns: tuple[JaxprEqn, ...]
    read_late: set[Table]


class Result(NamedTuple):
    """What the evaluation of a jaxpr or an equation returns.

    Attributes:
        values: The output arrays.
        tables: For each output, its `Table` if the output is a table, and otherwise None.
        records: The `LookupRecord` of each lookup that was made. Its key is the lookup's path in
            the loss's jaxpr, which has an equation's index for each level of nesting.
    """

    values: Arrays
    tables: Tables
    records: Records


class _Call(NamedTuple):
    """An equation that has a table among its operands, with all that is needed to evaluate it.

    `tables` says which operands are tables. `probes` holds the zeros to add to the result of each
    lookup inside the equation, or is None while only the shapes of those results are wanted.
    """

    eqn: JaxprEqn
    operands: Arrays
    tables: Tables
    scope: Scope
    probes: Probes | None


def evaluate(
    jaxpr: Jaxpr | ClosedJaxpr, inputs: Arrays, tables: Tables, scope: Scope, probes: Probes | None
) -> Result:
    """Evaluates `jaxpr`, records each lookup in a table, and adds a probe to the lookup's result.

    `inputs` holds the jaxpr's constants followed by its arguments, and `tables` says which of them
    are tables. To learn which probes to make, first call this function with `probes=None`: each
    returned record needs a probe with the shape and dtype of its `result`.
    """
    jaxpr = getattr(jaxpr, "jaxpr", jaxpr)
    variables = [*jaxpr.constvars, *jaxpr.invars]
    values = dict(zip(variables, inputs, strict=True))
    table_of: dict[Var, Table | None] = dict(zip(variables, tables, strict=True))
    records: Records = {}

    def read(atoms: Sequence[Atom]) -> tuple[Arrays, Tables]:
        return (
            [atom.val if isinstance(atom, Literal) else values[atom] for atom in atoms],
            [None if isinstance(atom, Literal) else table_of.get(atom) for atom in atoms],
        )

    for position, eqn in enumerate(jaxpr.eqns):
        operands, received = read(eqn.invars)
        if any(received):
            inner = scope._replace(site=(*scope.site, position), eqns=(eqn, *scope.eqns))
            call = _Call(eqn, operands, received, inner, _probes_within(inner.site, probes))
            with eqn.ctx.manager:
                results, returned, found = _rule(call)(call)
            table_of.update(zip(eqn.outvars, returned, strict=True))
            records |= found
        else:
            results = bind(eqn, operands)
        values.update(zip(eqn.outvars, results, strict=True))
    return Result(*read(jaxpr.outvars), records)


def _evaluate_body(
    body: Jaxpr | ClosedJaxpr, operands: Arrays, tables: Tables, scope: Scope, probes: Probes | None
) -> Result:
    """Evaluates a nested jaxpr, such as a `scan`'s body, whose constants are never tables."""
    consts = getattr(body, "consts", ())
    return evaluate(body, [*consts, *operands], [*[None] * len(consts), *tables], scope, probes)


def _probes_within(site: Site, probes: Probes | None) -> Probes | None:
    if probes is None:
        return None
    return {key: probe for key, probe in probes.items() if key[: len(site)] == site}


def _rule(call: _Call) -> Callable[[_Call], Result]:
    """Returns the function that evaluates the equation in `call`, which receives a table.

    Raises a ValueError if the equation uses the table in a way that makes its gradient dense.
    """
    eqn = call.eqn
    name, params = compat.operation_of(eqn)
    if lookups.is_lookup(eqn):
        return _lookup
    if eqn.primitive is extreme_p:
        return _maximum
    if _wraps_maximum(eqn):
        return _inline_custom_jvp
    same_dtype = (
        name == "convert_element_type" and params["new_dtype"] == type_of(eqn.invars[0]).dtype
    )
    if name in _IDENTITIES or same_dtype:
        return lambda call: Result(bind(eqn, call.operands), call.tables, {})
    if name not in _RULES:
        raise _refusal(call, call.tables, f"is used by `{name}`", _HINTS.get(name, ""))
    return _RULES[name]


def _refusal(call: _Call, tables: Tables, what: str, hint: str = "") -> ValueError:
    """Returns the error which says that the first table in `tables` has a dense gradient."""
    table = next(filter(None, tables))
    return ValueError(
        f"The table {table.name} {what} at {line_of(*call.scope.eqns)}, so its gradient is "
        "not sparse. Read it only through batch_reindex, gather_sum, gather_max, gather_dot, Embed "
        f"or EmbedBag, or after jax.lax.stop_gradient; or else leave it out of `tables`.{hint}"
    )


def _reuse_operands(call: _Call, result: Result) -> Result:
    """Where an equation returns a table that it was given, returns the operand in its place.

    JAX does not know that such an output equals the operand. Inside a `scan`, JAX would save the
    output for the backward pass, and so keep a copy of the table for every step.
    """
    given = zip(call.tables, call.operands, strict=True)
    operands = {(table, jax.typeof(x)): x for table, x in given}
    pairs = zip(result.tables, result.values, strict=True)
    values = [operands.get((table, jax.typeof(x)), x) if table else x for table, x in pairs]
    return result._replace(values=values)


def _check_reads_rows(call: _Call) -> None:
    for position, table in enumerate(call.tables):
        if table and (reason := lookups.why_dense(call.eqn, position)):
            raise _refusal(call, [table], reason)


def _lookup(call: _Call) -> Result:
    _check_reads_rows(call)
    result = lookups.forward(call.eqn, call.operands)
    found = lookups.records(call.eqn, call.operands, call.tables, result)
    records = {(*call.scope.site, position): record for position, record in found.items()}
    for probe in (call.probes or {}).values():
        result += probe
    return Result([result], [None], records)


def _maximum(call: _Call) -> Result:
    _check_reads_rows(call)
    unfused = jax.make_jaxpr(functools.partial(lookups.unfused_maximum, call.eqn))(call.operands)
    return _evaluate_body(unfused, call.operands, call.tables, call.scope, call.probes)


def _custom_jvp_body(eqn: JaxprEqn) -> Any:
    """Returns the jaxpr of a function that has a `custom_jvp`, or None for any other equation."""
    name, params = compat.operation_of(eqn)
    if name == "CustomJVPTraced":
        return params["traced"].jaxpr
    return params["call_jaxpr"] if name == "custom_jvp_call" else None


def _wraps_maximum(eqn: JaxprEqn) -> bool:
    """Returns whether `eqn` is the `custom_jvp` that `gather_max` puts around its primitive."""
    body = _custom_jvp_body(eqn)
    return body is not None and any(inner.primitive is extreme_p for inner in body.eqns)


def _inline_custom_jvp(call: _Call) -> Result:
    # The equation is the `custom_jvp` around `gather_max`'s primitive, and evaluating only its body
    # discards the custom derivative. Nothing is lost: when the interpreter meets that primitive,
    # `_maximum` replaces it by a gather and a `segment_max` or `segment_min`, which have the same
    # custom derivative.
    body = _custom_jvp_body(call.eqn)
    return _evaluate_body(body, call.operands, call.tables, call.scope, call.probes)


def _stop_gradient(call: _Call) -> Result:
    call.scope.read_late.update(filter(None, call.tables))
    return Result(bind(call.eqn, call.operands), [None], {})


def _jit(call: _Call) -> Result:
    """Inlines a jitted function, and keeps its shardings as constraints."""

    def constrain(x: jax.Array, to: object) -> jax.Array:
        if not isinstance(to, jax.NamedSharding):
            return x
        return jax.reshard(x, to) if to.mesh.explicit_axes else lax.with_sharding_constraint(x, to)

    params = call.eqn.params
    operands = list(map(constrain, call.operands, params["in_shardings"]))
    with jax.named_scope(params["name"]):
        result = _evaluate_body(params["jaxpr"], operands, call.tables, call.scope, call.probes)
    return result._replace(values=list(map(constrain, result.values, params["out_shardings"])))


def _checkpoint(call: _Call) -> Result:
    _, params = compat.operation_of(call.eqn)
    tables: list[Table | None] = []
    # Under `checkpoint`, the backward pass repeats the lookups, perhaps only for the gradient of a
    # dense parameter. A table may thus be read after its own gradient is known. Adding the table to
    # `read_late` makes its in-place update wait for all the gradients.
    call.scope.read_late.update(filter(None, call.tables))

    def body(operands: Arrays, probes: Probes | None) -> tuple[Arrays, Records]:
        result = _evaluate_body(params["jaxpr"], operands, call.tables, call.scope, probes)
        tables[:] = result.tables
        return result.values, result.records

    # `prevent_cse` may be a tuple with a flag for each operand. The new checkpoint also takes the
    # probes, which the tuple does not cover. So the new checkpoint gets a single flag, which is
    # true if any flag in the tuple is true.
    prevent_cse = any(jax.tree.leaves(params.get("prevent_cse", True)))
    checkpointed = jax.checkpoint(body, prevent_cse=prevent_cse, policy=params["policy"])
    values, records = checkpointed(call.operands, call.probes)
    return _reuse_operands(call, Result(values, tables, records))


def _scan(call: _Call) -> Result:
    params = call.eqn.params
    num_consts, num_carry = compat.scan_arity(call.eqn)
    first_x = num_consts + num_carry
    if any(call.tables[first_x:]):
        raise _refusal(call, call.tables[first_x:], "is sliced by `scan`")
    initial, carried = call.operands[num_consts:first_x], call.tables[num_consts:first_x]

    # A body that changes a carried table is refused. So the new loop can leave the table out of the
    # carry and close over it. If the table stayed in the carry, JAX would save a copy of it at
    # every step for the backward pass.
    def without_tables(carry: Arrays) -> list[jax.Array | None]:
        return [None if table else x for table, x in zip(carried, carry, strict=True)]

    def with_tables(carry: list[jax.Array | None]) -> Arrays:
        return [first if x is None else x for first, x in zip(initial, carry, strict=True)]

    def body(carry: list[jax.Array | None], xs: tuple[Arrays, Probes | None]) -> tuple[Any, Any]:
        operands = [*call.operands[:num_consts], *with_tables(carry), *xs[0]]
        result = _evaluate_body(params["jaxpr"], operands, call.tables, call.scope, xs[1])
        expected = [*carried, *[None] * (len(result.tables) - num_carry)]
        if moved := [a or b for a, b in zip(result.tables, expected, strict=True) if a != b]:
            raise _refusal(call, moved, "is stacked or replaced by `scan`")
        return without_tables(result.values[:num_carry]), (
            result.values[num_carry:],
            result.records,
        )

    carry, (ys, records) = lax.scan(
        body,
        without_tables(initial),
        (call.operands[first_x:], call.probes),
        length=params["length"],
        reverse=params["reverse"],
        unroll=params["unroll"],
    )
    return Result([*with_tables(carry), *ys], [*carried, *[None] * len(ys)], records)


def _cond(call: _Call) -> Result:
    index, *operands = call.operands
    branches, tables = call.eqn.params["branches"], {}

    def branch(number: int, probes: Probes | None) -> tuple[Arrays, Records]:
        scope = call.scope._replace(site=(*call.scope.site, number))
        result = _evaluate_body(branches[number], operands, call.tables[1:], scope, probes)
        tables[number] = result.tables
        return result.values, result.records

    # All branches of a `cond` must return the same types. So each branch returns a record for every
    # lookup in any branch. For a lookup that belongs to another branch, the record's ids are all
    # -1, which touches no row.
    types: Records = {}
    for number in range(len(branches)):
        types |= types_of(functools.partial(branch, number, None))[1]
    for choices in zip(*tables.values(), strict=True):
        if len(set(choices)) > 1:
            raise _refusal(call, choices, "is chosen by `cond`")

    def padded(number: int, probes: Probes | None) -> tuple[Arrays, Records]:
        values, records = branch(number, probes)
        records = {
            site: records[site] if site in records else record.padding()
            for site, record in types.items()
        }
        return values, vary(records, varying_axes(index))

    functions = [functools.partial(padded, number) for number in range(len(branches))]
    if platforms := call.eqn.params.get("branches_platforms"):
        named = {
            name: f
            for f, names in zip(functions, platforms, strict=True)
            for name in names or ["default"]
        }
        values, records = lax.platform_dependent(call.probes, **named)
    else:
        values, records = lax.switch(index, functions, call.probes)
    return _reuse_operands(call, Result(values, tables[0], records))


def _shard_map(call: _Call) -> Result:
    """Rebuilds a `shard_map` that receives a table, so that probes enter it and records leave it.

    Each record also gets a `corner`: the index in the table at which its device's shard starts.
    """
    params = call.eqn.params
    mesh, checked = params["mesh"], params["check_vma"]
    axes = tuple(axis for axis in mesh.axis_names if axis in params["newly_manual_axes"])
    specs: dict[Table, jax.P] = {}
    for table, spec in zip(call.tables, params["in_specs"], strict=True):
        if table is not None and specs.setdefault(table, spec) != spec:
            raise _refusal(call, [table], "is split in two ways by `shard_map`")
    jaxpr = params["jaxpr"]
    tables: list[Table | None] = []
    # For each lookup in the body, the mesh axes along which devices may get different results.
    # `body` fills this dict in when it is traced.
    spread: dict[Site, tuple[Hashable, ...]] = {}

    def body(operands: Arrays, probes: Probes | None) -> tuple[Arrays, Records]:
        probes = jax.tree.map(lambda x: x[0], probes)
        result = _evaluate_body(jaxpr, operands, call.tables, call.scope, probes)
        tables[:], records = result.tables, {}
        for site, record in result.records.items():
            varying = varying_axes(record.result)
            spread[site] = tuple(axis for axis in axes if axis in varying or not checked)
            part = jaxpr.invars[call.tables.index(record.table)].aval
            corner = sharding.corner(part.shape, specs[record.table], axes)
            # `corner` is the index at which this device's shard of the table starts. It goes into
            # the lookup's record, whose arrays have a leading axis for each `scan` around the
            # lookup. `corner` needs those axes too. `record.sample` began as a scalar, so its shape
            # consists of exactly those axes.
            corner = lax.broadcast(corner, record.sample.shape)
            corner = corner if record.corner is None else corner + record.corner
            record = vary(dataclasses.replace(record, corner=corner), varying)
            records[site] = jax.tree.map(lambda x: x[None], record)
        return result.values, records

    mapped = functools.partial(jax.shard_map, mesh=mesh, axis_names=set(axes), check_vma=checked)
    in_specs, out_specs = list(params["in_specs"]), list(params["out_specs"])
    # The new `shard_map` also returns a `LookupRecord` for each lookup. A record's `out_specs` must
    # name the mesh axes over which the lookup varies, which are known only after tracing. So `body`
    # is first traced without returning the records, and stores those axes in `spread`.
    without_records = mapped(lambda x: body(x, None)[0], in_specs=(in_specs,), out_specs=out_specs)
    jax.eval_shape(lambda: without_records(call.operands))
    for table, spec in zip(tables, out_specs, strict=True):
        if table is not None and spec != specs[table]:
            raise _refusal(call, [table], "is rearranged by `shard_map`")
    stacked = {site: jax.P(over or None) for site, over in spread.items()}
    with_probes = (in_specs, None if call.probes is None else stacked)
    values, records = mapped(body, in_specs=with_probes, out_specs=(out_specs, stacked))(
        call.operands, call.probes
    )
    return Result(values, tables, records)


_RULES: dict[str, Callable[[_Call], Result]] = {
    "jit": _jit,
    "remat2": _checkpoint,
    "RematTraced": _checkpoint,
    "stop_gradient": _stop_gradient,
    "scan": _scan,
    "cond": _cond,
    "shard_map": _shard_map,
}
