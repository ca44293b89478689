"""Traces one step of an optimizer with whole tables, and compiles it to run on the touched rows.

The optimizer is traced at every call, so it sees the current Python values, and extra arguments may
be anything. Only its jaxpr is handed to `jit`. Equal jaxprs share a compiled program, so a training
loop outside `jit` compiles once.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal
from jax.tree_util import keystr

from jaxlayers import compat
from jaxlayers.common.varying import varying_axes
from jaxlayers.sparse import sharding
from jaxlayers.sparse.jaxprs import Atom, line_of, type_of
from jaxlayers.sparse.optim.inlining import inline
from jaxlayers.sparse.optim.split_jaxpr import Arrays, Program, Table, refusal
from jaxlayers.sparse.optim.state_rows import paths_with_rows
from jaxlayers.sparse.optim.writing import write
from jaxlayers.sparse.row_grad import from_sorted, is_row_grad, sorted_form

if TYPE_CHECKING:
    import optax


@dataclasses.dataclass(frozen=True)
class _Step:
    """A traced step. Its outputs are the leaves of the updates, and then of the new state.

    Attributes:
        jaxpr: Takes its constants, the shared inputs, and then each table's gradient and arrays.
        fingerprint: Stands for the jaxpr in comparisons.
        names: What errors call each output.
        with_rows: For each table, the outputs that are its update and its new state.
        carried: For each shared leaf of the state, its place among the inputs and the outputs.
        has_params: Whether each table's last array is the parameter.
    """

    jaxpr: Jaxpr = dataclasses.field(compare=False)
    fingerprint: Hashable
    names: tuple[str, ...]
    with_rows: tuple[tuple[int, ...], ...]
    carried: tuple[tuple[int, int], ...]
    has_params: bool


def update_by_rows(
    init: Callable[[optax.Params], optax.OptState],
    update: Callable[..., tuple[optax.Updates, optax.OptState]],
    grads: optax.Updates,
    state: optax.OptState,
    params: optax.Params | None,
    rounding_key: jax.Array | None,
) -> tuple[optax.Updates, optax.OptState]:
    """Returns what `update(grads, state, params)` does, computed for the touched rows alone."""
    trees = {"updates": grads, "state": state, "params": params}
    given, structure = _by_name(trees)
    # For each table, the names of its update and of the leaves of its state.
    tables_at = [path for path, x in _leaves(grads) if is_row_grad(x)]
    written = [
        [f"updates{keystr(path)}", *(f"state{keystr(leaf)}" for leaf in leaves)]
        for path, leaves in zip(tables_at, paths_with_rows(init, grads, state), strict=True)
    ]
    parameters = [[] if params is None else [f"params{keystr(path)}"] for path in tables_at]
    groups = [names + parameter for names, parameter in zip(written, parameters, strict=True)]
    in_tables = list(itertools.chain(*groups))
    others = [name for name in given if name not in in_tables]

    def step(*inputs: jax.Array) -> dict[str, Any]:
        values = dict(zip([*others, *in_tables], inputs, strict=True))
        old = jax.tree.unflatten(structure, [values[name] for name in given])
        updates, new_state = update(old["updates"], old["state"], old["params"])
        return {"updates": updates, "state": new_state}

    with sharding.mesh_of(trees):
        shared = [given[name] for name in others]
        tables = [
            Table(sorted_form(given[grad]), [jnp.asarray(given[name]) for name in arrays])
            for grad, *arrays in groups
        ]
        closed, shapes = jax.make_jaxpr(step, return_shape=True)(*shared, *_whole_types(tables))
        new, new_structure = _by_name(shapes)
        for name in itertools.chain(*written):
            if name not in new or new[name].shape != given[name].shape:
                raise refusal(f"does not return {name} in the table's shape {given[name].shape}")
        place = {name: i for i, name in enumerate(new)}
        carried = [name for name in others if name.startswith("state") and name in new]
        # The constants may be tracers, which a static argument must not hold.
        variables = [*closed.jaxpr.constvars, *closed.jaxpr.invars]
        jaxpr = Jaxpr(
            (),
            variables,
            closed.jaxpr.outvars,
            closed.jaxpr.eqns,
            debug_info=closed.jaxpr.debug_info.with_unknown_names(),
        )
        traced = _Step(
            jaxpr,
            _fingerprint(jaxpr),
            tuple(new),
            tuple(tuple(place[name] for name in names) for names in written),
            tuple((others.index(name), place[name]) for name in carried),
            params is not None,
        )
        results, new_tables = _run(traced, closed.consts, shared, tables, rounding_key)
        for number, (position, *_) in enumerate(traced.with_rows):
            results[position] = from_sorted(results[position])
            if params is not None and isinstance(given[groups[number][-1]], jax.Array):
                results[position]._applied = given[groups[number][-1]], new_tables[number]
    result = jax.tree.unflatten(new_structure, results)
    return result["updates"], result["state"]


def _leaves(tree: object) -> list[tuple[jax.tree_util.KeyPath, Any]]:
    return jax.tree.leaves_with_path(tree, is_leaf=is_row_grad)


def _by_name(trees: dict[str, Any]) -> tuple[dict[str, Any], jax.tree_util.PyTreeDef]:
    """Flattens a dict of trees to leaves that have names such as `state[0].mu['table']`."""
    leaves, structure = jax.tree.flatten_with_path(trees, is_leaf=is_row_grad)
    return {f"{path[0].key}{keystr(path[1:])}": leaf for path, leaf in leaves}, structure


def _whole_types(tables: Sequence[Table]) -> list[jax.core.ShapedArray]:
    return [each for table in tables for each in table.types(table.grad.shape[0])]


def _fingerprint(x: Any) -> Hashable:
    """Returns a value that is equal for two jaxprs, or parameters, only if they do the same."""
    if isinstance(x, tuple):
        return tuple(map(_fingerprint, x))
    if not isinstance(x, Jaxpr | ClosedJaxpr):
        return x if isinstance(x, Hashable) else id(x)
    jaxpr: Any = getattr(x, "jaxpr", x)
    made = (var for eqn in jaxpr.eqns for var in eqn.outvars)
    numbers = {var: i for i, var in enumerate((*jaxpr.constvars, *jaxpr.invars, *made))}

    def key(atom: Atom) -> Hashable:
        is_literal = isinstance(atom, Literal)
        return atom.aval, np.asarray(atom.val).tobytes() if is_literal else numbers[atom]  # type: ignore[union-attr]

    eqns = tuple(
        (eqn.primitive, *map(key, eqn.invars), _fingerprint(tuple(eqn.params.items())))
        for eqn in jaxpr.eqns
    )
    return eqns, tuple(map(key, jaxpr.outvars)), tuple(map(id, getattr(x, "consts", ())))


@functools.partial(jax.jit, static_argnums=0)
def _run(
    step: _Step, consts: Arrays, shared: Arrays, tables: Sequence[Table], key: jax.Array | None
) -> tuple[list[Any], Arrays]:
    """Returns the step's outputs and, if it has the parameters, the tables with their updates."""
    lengths = {table.grad.shape[0] for table in tables}
    flat = jax.make_jaxpr(lambda *inputs: inline(step.jaxpr, [*consts, *inputs], lengths))
    closed = flat(*shared, *_whole_types(tables))
    program, outputs = Program(closed, shared, tables), closed.jaxpr.outvars
    _check_carries_no_partial_sum(step, program, outputs)
    by_rows = set(itertools.chain(*step.with_rows))
    results: list[Any] = [
        None if i in by_rows else jnp.asarray(program.value(atom, step.names[i]))
        for i, atom in enumerate(outputs)
    ]
    for old, new in step.carried:
        # The rows are computed in float32, which can promote other leaves of the state, such as an
        # injected learning rate. Those leaves are cast back to their own dtype.
        if all(jnp.issubdtype(x.dtype, jnp.floating) for x in (shared[old], results[new])):
            results[new] = results[new].astype(shared[old].dtype)

    # Rows are overwritten only after every pass that reads them, or XLA would copy the table.
    sums = [program.value(var).astype(np.float32).sum() for var in program.stored_sums]
    seeds = None if key is None else jax.random.bits(key, (len(tables), 2), np.uint32)
    new_tables = []
    for number, (table, places) in enumerate(zip(tables, step.with_rows, strict=True)):
        grad = table.grad
        if sums and not varying_axes(sums) - varying_axes(grad):
            grad = dataclasses.replace(grad, ids=grad.ids + compat.zero_that_depends_on(sum(sums)))
        function = program.row_function(number, [outputs[i] for i in places])
        own_seeds = None if seeds is None else seeds[number]
        rows, *arrays = write(Table(grad, table.arrays), function, step.has_params, own_seeds)
        new_tables += [arrays.pop()] if step.has_params else []
        for place, value in zip(places, [table.grad.with_rows(rows), *arrays], strict=True):
            results[place] = value
    return results, new_tables


def _check_carries_no_partial_sum(step: _Step, program: Program, outputs: Sequence[Atom]) -> None:
    """Refuses an optimizer that tunes itself from a sum over a table's state or parameters.

    Such a sum sees only the touched rows. Used within a step, as LAMB's norms are, it is a
    documented difference. Carried from step to step, as by D-Adaptation, its error compounds.
    """
    if not program.stored_sums:
        return
    steering = program.numeric_sources(outputs[places[0]] for places in step.with_rows)
    for old, new in step.carried:
        if program.shared_inputs[old] not in steering:
            continue
        sources = program.numeric_sources([outputs[new]])
        for var, eqn in program.stored_sums.items():
            if var in sources and type_of(var).dtype != np.bool_:
                raise refusal(
                    f"tunes {step.names[new]} from a `{eqn.primitive.name}` over the whole table "
                    f"or its state, at {line_of(eqn)}"
                )
