"""Traces one step of an optimizer with whole tables, and compiles it to run on the touched rows.

The optimizer is traced at every call, so it sees the current Python values, and its extra arguments
may be of any type. Only its jaxpr is handed to `jit`. Equal jaxprs share a compiled program, so a
training loop outside `jit` compiles once.

The inputs of the jaxpr are of two kinds. A table, its gradient and the state that the optimizer
keeps for each of its rows form a *group*. All other inputs are *shared*. For example, take Adam, a
table of shape (1000, 8), a dense bias, and a gradient that touches rows 3 and 7:

    the table's group    its gradient, its moments `mu` and `nu`, and the table itself
    shared               Adam's count, and the bias with its gradient and its moments

`state_rows.py` finds that `mu` and `nu` belong to the table, and Adam is traced as if all four
arrays of the group were dense, with the shape (1000, 8). `inlining.py` flattens that jaxpr, and
`split_jaxpr.py` computes the new count and everything for the bias as usual. `writing.py` then runs
the remaining equations on rows 3 and 7 alone, and overwrites those rows of `mu`, `nu` and the
table.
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
    """One traced step of an optimizer, in a hashable form that `jit` takes as a static argument.

    An input is *shared* if it does not have the rows of a table, as with a step count.

    Attributes:
        jaxpr: Takes its constants, the shared inputs, and then each table's gradient, state and,
            if `has_params`, values. Returns the leaves of the new state, and then of the updates.
        fingerprint: A summary of `jaxpr` that is compared and hashed in its place.
        names: The name of each output, for error messages.
        with_rows: For each table, the indices of the outputs that are its update and its new state.
        carried: For each shared leaf of the state, the index of its old value among the shared
            inputs, and the index of its new value among the outputs.
        has_params: Whether the optimizer was given `params`, so that the tables are inputs too.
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
    # `written` lists, for each table, the names of its update and of the state that is kept for
    # each row, such as Adam's moments. A name is a path such as "state[0].mu['table']".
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
        # The jaxpr becomes part of a static argument of `_run`, which must hold no tracers. Its
        # constants may be tracers, so they are turned into ordinary inputs and passed separately.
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
    """Returns a hashable key for a jaxpr, or for a parameter of one of its equations.

    Two jaxprs have equal keys only if they compute the same function.
    """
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
    """Runs a traced optimizer step on the touched rows of each table.

    Returns the step's outputs, and a list of the tables with their updates added. That list is
    empty if the optimizer was not given the parameters.
    """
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
        # A table's rows are computed in float32 or wider, which can promote narrower leaves of the
        # state, such as a learning rate from `optax.inject_hyperparams`. Each such leaf is cast
        # back to the dtype that it had before the step.
        if all(jnp.issubdtype(x.dtype, jnp.floating) for x in (shared[old], results[new])):
            results[new] = results[new].astype(shared[old].dtype)

    # Reductions such as LAMB's norms read the old rows of a table or its state. If such a read
    # could come after the rows are overwritten, XLA would copy the whole array. So the ids that the
    # write uses are made to depend on `sums`, which holds a scalar from each of those reductions.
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

    Such a sum sees only the touched rows, so it differs from the dense optimizer's sum. That
    difference is accepted, and documented, if the sum is used within one step, as LAMB's norms are.
    If the sum goes into state that steers later updates, as in D-Adaptation, the error compounds.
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
