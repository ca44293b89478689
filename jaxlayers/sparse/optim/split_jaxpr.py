"""Runs an optimizer on the touched rows a chunk at a time, even if it takes a norm of them all.

The optimizer is traced twice: with whole tables, and with a chunk of each. A value whose shape
differs between the two traces has rows. The rest is computed once. Each reduction over the rows
costs one more pass over the chunks, and what leads up to it is computed again later, not stored.
Constants come from the first trace, so that a mean divides by the size of the table.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var, jaxprs_in_params

from jaxlayers.common.varying import vary_alike, varying_axes
from jaxlayers.reindex.backends.entries import sum_dtype
from jaxlayers.sparse import sharding
from jaxlayers.sparse.jaxprs import Atom, bind, line_of, type_of
from jaxlayers.sparse.row_grad import Chunk, RowGrad, chunk_size, for_chunks

Arrays = list[jax.Array]
# From each table's rows of the gradient and of its arrays, to new rows and to all other results.
Step = Callable[[list[Arrays]], tuple[list[Arrays], Arrays]]
# From a chunk and the same rows of its table's arrays, to the new rows.
Finish = Callable[[Chunk, Arrays], Arrays]

# Where their operands and results keep the rows in front, these treat each row by itself.
_ROW_BY_ROW = frozenset(
    """abs add and atan2 broadcast_in_dim cbrt ceil clamp convert_element_type copy cos div eq erf
    exp exp2 expm1 floor ge gt integer_pow is_finite le log log1p logistic lt max min mul ne neg not
    or pow pvary reduce_and reduce_max reduce_min reduce_or reduce_precision reduce_sum rem reshape
    round rsqrt select_n sign sin sqrt square squeeze stop_gradient sub tanh xor""".split()  # noqa: SIM905
)
# The names of the primitives that tell rows apart by their positions start with these.
_BY_POSITION = ("arg", "cum", "dynamic_", "gather", "iota", "pad", "rev", "scatter", "slice")
_REDUCTIONS = {
    "reduce_sum": (jnp.add, 0),
    "reduce_max": (jnp.maximum, -np.inf),
    "reduce_min": (jnp.minimum, np.inf),
    "reduce_and": (jnp.logical_and, True),
    "reduce_or": (jnp.logical_or, False),
}


class Table(NamedTuple):
    """A gradient, and the arrays that have a row for each of its table's."""

    grad: RowGrad
    arrays: Arrays

    def types(self, length: int) -> list[ShapedArray]:
        """Returns the types of `length` rows of the gradient and of each array."""
        varying = jax.sharding.ManualAxisType(varying=varying_axes(self))
        everywhere = jax.NamedSharding(jax.sharding.get_abstract_mesh(), jax.P())
        typed = functools.partial(ShapedArray, sharding=everywhere, manual_axis_type=varying)
        leaves: list[RowGrad | jax.Array] = [self.grad, *self.arrays]
        return [typed((length, *x.shape[1:]), sum_dtype(x.dtype)) for x in leaves]


def _read(ids: jax.Array, rows: jax.Array, arrays: Arrays) -> Arrays:
    """Returns a gradient's `rows`, and the same of `arrays` in float32 or wider."""
    taken = [rows, *(sharding.take(x, ids).astype(sum_dtype(x.dtype)) for x in arrays)]
    return vary_alike(taken)


@jax.tree_util.register_pytree_node_class
@dataclasses.dataclass(eq=False)
class RowFunction:
    """Equations on the rows of one table. As a pytree, it holds the values that have no rows."""

    eqns: Sequence[JaxprEqn]
    inputs: Sequence[Var]
    outputs: Sequence[Atom]
    shared: dict[Var, Any]

    def __call__(self, chunk: Chunk, arrays: Arrays) -> Arrays:
        """Returns the outputs for a chunk of a gradient, and the same rows of `arrays`."""
        rows = dict(zip(self.inputs, _read(chunk.ids, chunk.rows, arrays), strict=True))
        for eqn in self.eqns:
            [rows[eqn.outvars[0]]] = bind(eqn, [self.value(atom, rows) for atom in eqn.invars])
        return [self.value(atom, rows) for atom in self.outputs]

    def value(self, atom: Atom, rows: dict[Var, jax.Array]) -> jax.Array:
        """Returns the value of `atom`, given those that have rows."""
        if isinstance(atom, Literal):
            return atom.val
        return rows[atom] if atom in rows else self.shared[atom]

    def tree_flatten(self) -> tuple[Arrays, "RowFunction"]:
        """For JAX."""
        return list(self.shared.values()), dataclasses.replace(
            self, shared=dict.fromkeys(self.shared)
        )

    @classmethod
    def tree_unflatten(cls, empty: "RowFunction", values: Arrays) -> "RowFunction":
        """For JAX."""
        return dataclasses.replace(empty, shared=dict(zip(empty.shared, values, strict=True)))


def plan(step: Step, tables: Sequence[Table]) -> tuple[list[Finish], Arrays]:
    """Returns how to compute each table's new rows, and the other results of `step`."""
    # Without `jit`, functions such as `jnp.where` leave their equations in line.
    with jax.disable_jit():
        trace = jax.make_jaxpr(step, return_shape=True)
        whole, results = trace([table.types(table.grad.shape[0]) for table in tables])
        try:
            chunked, _ = trace([table.types(chunk_size(table.grad)) for table in tables])
        except (TypeError, ValueError) as error:
            raise _needs_whole_tables(f"fails on fewer rows ({error})") from error
    program = _Program(whole, chunked, tables)
    outputs, others = jax.tree.unflatten(jax.tree.structure(results), chunked.jaxpr.outvars)
    if not program.is_separable(outputs):
        _check_any_rows_will_do(whole.jaxpr, chunked.jaxpr)
        return _all_at_once(step, tables)
    program.compute_shared()
    finishes: list[Finish] = [program.row_function(*each) for each in enumerate(outputs)]
    return finishes, [jnp.asarray(program.value(atom)) for atom in others]


def _needs_whole_tables(reason: str) -> ValueError:
    return ValueError(
        f"The optimizer is given only the touched rows of a table, but it {reason}. An array that "
        "has a row for each of a table's must be part of its state. Give masks and labels as "
        "pytrees or by path, not by size; or give the tables another optimizer with "
        "optax.partition."
    )


def _check_any_rows_will_do(whole: Jaxpr, chunked: Jaxpr) -> None:
    """Raises if the optimizer, run as it is on some rows, would mistake them for the table."""
    if _outline(whole) != _outline(chunked):
        raise _needs_whole_tables("takes other steps or constants for another number of rows")
    for big, small in zip(whole.eqns, chunked.eqns, strict=True):
        name = big.primitive.name
        for a, b in zip((*big.invars, *big.outvars), (*small.invars, *small.outvars), strict=True):
            if isinstance(a, Literal) and isinstance(b, Literal):
                if not np.array_equal(a.val, b.val, equal_nan=True):
                    raise _needs_whole_tables(f"uses their number, as in a mean, at {line_of(big)}")
            elif name.startswith(_BY_POSITION) and type_of(a).shape != type_of(b).shape:
                raise _needs_whole_tables(f"uses their positions, in `{name}` at {line_of(big)}")
        for pair in zip(jaxprs_in_params(big.params), jaxprs_in_params(small.params), strict=True):
            _check_any_rows_will_do(*pair)


def _outline(jaxpr: Jaxpr) -> object:
    """Returns what two traces share if only their sizes and constants differ."""
    made = (var for eqn in jaxpr.eqns for var in eqn.outvars)
    numbers = {var: i for i, var in enumerate((*jaxpr.constvars, *jaxpr.invars, *made))}

    def places(atoms: Sequence[Atom]) -> list[int | None]:
        return [None if isinstance(atom, Literal) else numbers[atom] for atom in atoms]

    steps = [(eqn.primitive, places(eqn.invars)) for eqn in jaxpr.eqns]
    return steps, places(jaxpr.outvars), [var.aval for var in jaxpr.constvars]


def _all_at_once(step: Step, tables: Sequence[Table]) -> tuple[list[Finish], Arrays]:
    outputs, others = step([_read(t.grad.ids, t.grad.rows, t.arrays) for t in tables])

    def finish(new: Arrays, chunk: Chunk, _: Arrays) -> Arrays:
        positions = chunk.first + lax.iota(np.int32, chunk.ids.size)
        return [sharding.take(sharding.replicate(rows), positions) for rows in new]

    return [functools.partial(finish, new) for new in outputs], others


class _Program:
    """The chunks' trace, with the constants of the whole tables' trace."""

    def __init__(self, whole: ClosedJaxpr, chunked: ClosedJaxpr, tables: Sequence[Table]) -> None:
        self.whole, self.chunked, self.tables = whole, chunked, tables
        variables = iter(chunked.jaxpr.invars)
        self.inputs = [[next(variables) for _ in range(1 + len(t.arrays))] for t in tables]
        # For each variable with rows, the tables that it depends on. Zeros depend on none.
        self.owners = {var: {i} for i, inputs in enumerate(self.inputs) for var in inputs}
        self.eqns: list[JaxprEqn] = []
        self.shared: dict[Var, jax.Array] = {}

    def is_separable(self, outputs: Sequence[Sequence[Atom]]) -> bool:
        """Sorts out the equations, and returns whether rows meet only in reductions."""
        whole, chunked = self.whole.jaxpr, self.chunked.jaxpr
        if _outline(whole) != _outline(chunked):
            return False
        lengths = {(table.grad.shape[0], chunk_size(table.grad)) for table in self.tables}
        for big, small in zip(whole.eqns, chunked.eqns, strict=True):
            pairs = zip((*big.invars, *big.outvars), (*small.invars, *small.outvars), strict=True)
            shapes = [(type_of(a).shape, type_of(b).shape) for a, b in pairs]
            has_rows = [a != b for a, b in shapes]
            if any(a != b and (a[1:] != b[1:] or (a[0], b[0]) not in lengths) for a, b in shapes):
                return False
            owners = self._owners(small.invars)
            if any(has_rows[len(small.invars) :]):
                if small.primitive.name not in _ROW_BY_ROW:
                    return False
                self.owners[small.outvars[0]] = owners
            elif any(has_rows) and (small.primitive.name not in _REDUCTIONS or len(owners) != 1):
                return False
            pairs = zip(big.invars, small.invars, strict=True)
            invars = [a if isinstance(a, Literal) else b for a, b in pairs]
            params = (small if any(has_rows) else big).params
            self.eqns.append(small.replace(invars=invars, params=params))
        return all(self._owners(wanted) <= {number} for number, wanted in enumerate(outputs))

    def compute_shared(self) -> None:
        """Computes every value that has no rows."""
        self.shared.update(zip(self.chunked.jaxpr.constvars, self.whole.consts, strict=True))
        for eqn in self.eqns:
            if any(var in self.owners for var in eqn.outvars):
                continue
            if owners := self._owners(eqn.invars):
                results = [self._reduce(eqn, *owners)]
            else:
                results = bind(eqn, [self.value(atom) for atom in eqn.invars])
            self.shared.update(zip(eqn.outvars, results, strict=True))

    def row_function(self, number: int, wanted: Sequence[Atom]) -> RowFunction:
        """Returns the function that computes the `wanted` values for a chunk of one table."""
        needed, eqns = dict.fromkeys(a for a in wanted if isinstance(a, Var)), []
        for eqn in reversed(self.eqns):
            if any(var in needed and var in self.owners for var in eqn.outvars):
                eqns.append(eqn)
                needed |= dict.fromkeys(a for a in eqn.invars if isinstance(a, Var))
        shared = {var: self.shared[var] for var in needed if var not in self.owners}
        return RowFunction(eqns[::-1], self.inputs[number], wanted, shared)

    def value(self, atom: Atom) -> jax.Array:
        """Returns a value that has no rows."""
        return atom.val if isinstance(atom, Literal) else self.shared[atom]

    def _owners(self, atoms: Sequence[Atom]) -> set[int]:
        return set().union(*(self.owners.get(a, ()) for a in atoms if isinstance(a, Var)))

    def _reduce(self, eqn: JaxprEqn, number: int) -> jax.Array:
        table, (combine, neutral) = self.tables[number], _REDUCTIONS[eqn.primitive.name]
        result = type_of(eqn.outvars[0])
        if jnp.issubdtype(result.dtype, jnp.integer):
            neutral = np.clip(neutral, jnp.iinfo(result.dtype).min, jnp.iinfo(result.dtype).max)

        def add_chunk(chunk: Chunk, total: jax.Array) -> jax.Array:
            [rows] = self.row_function(number, eqn.invars)(chunk, table.arrays)
            real = lax.broadcast_in_dim(chunk.ids < table.grad.shape[0], rows.shape, [0])
            rows = jnp.where(real, rows, jnp.array(neutral, rows.dtype))
            return combine(total, *bind(eqn, [rows]))

        return for_chunks(table.grad, add_chunk, sharding.full(result, neutral))
