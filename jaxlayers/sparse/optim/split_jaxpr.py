"""Runs an optimizer on the touched rows a chunk at a time, even if it takes a norm of them all.

The optimizer is traced with whole tables, as in dense training, so its constants are right: a mean
divides by the size of the table. Each equation then falls into one of three kinds, or the optimizer
is refused. For `g / sqrt(sum(g * g))`, with `g` the gradient of a table:

    a = mul g g         row-wise: computed for each chunk of rows, and never stored
    b = reduce_sum a    a reduction: one pass over the chunks, which computes `a` on the way
    c = sqrt b          shared: has no rows, and is computed once
    d = div g c         row-wise: computed by the last pass, which also writes the table

`row_rules.py` lists the equations that are row-wise or reductions. A reduction skips the rows that
only pad the sparse gradient to a static size. It counts each untouched row as a row of zeros, so a
statistic of the gradient equals that of the dense gradient. The untouched rows of the table and its
state are not really zero, so a numeric reduction over those arrays alone is refused. A norm is the
exception: it is allowed, and gives the norm of the touched rows.
"""

import dataclasses
import functools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, Var

from jaxlayers.common.varying import vary_alike, varying_axes
from jaxlayers.reindex.backends.entries import sum_dtype
from jaxlayers.sparse import sharding
from jaxlayers.sparse.jaxprs import Atom, bind, line_of, type_of
from jaxlayers.sparse.optim import row_rules
from jaxlayers.sparse.sorted_grad import Chunk, SortedGrad, for_chunks

Arrays = list[jax.Array]


class Table(NamedTuple):
    """One table's gradient, with the arrays that have a row for each row of that table.

    `arrays` holds leaves of the optimizer's state, followed by the table itself if the optimizer
    was given the parameters.
    """

    grad: SortedGrad
    arrays: Arrays

    def types(self, length: int) -> list[ShapedArray]:
        """Returns abstract values for the gradient and each of `arrays`, with `length` rows each.

        They are replicated, and float32 or wider, like the rows that the optimizer computes on.
        """
        varying = jax.sharding.ManualAxisType(varying=varying_axes(self))
        everywhere = jax.NamedSharding(jax.sharding.get_abstract_mesh(), jax.P())
        typed = functools.partial(ShapedArray, sharding=everywhere, manual_axis_type=varying)
        leaves: list[SortedGrad | jax.Array] = [self.grad, *self.arrays]
        return [typed((length, *x.shape[1:]), sum_dtype(x.dtype)) for x in leaves]


def read(chunk: Chunk, arrays: Arrays) -> Arrays:
    """Returns the gradient's rows in `chunk`, then the rows of `arrays` with the same ids.

    `chunk` is a slice of a sparse gradient's sorted ids and rows. `arrays` are leaves of the
    optimizer's state, or the table itself, and their rows are cast to float32 or wider.
    """
    taken = (sharding.take(x, chunk.ids).astype(sum_dtype(x.dtype)) for x in arrays)
    return vary_alike([chunk.rows, *taken])


def refusal(reason: str) -> ValueError:
    """Returns the error for an optimizer that cannot be run on the touched rows alone."""
    return ValueError(
        f"lazy gives the optimizer only the touched rows of a table, but the optimizer {reason}. "
        "Give the tables another optimizer with optax.partition, or train them densely."
    )


@jax.tree_util.register_pytree_node_class
@dataclasses.dataclass(eq=False)
class RowFunction:
    """The equations of an optimizer that treat each row of one table by itself.

    Its pytree leaves are the operands that are the same for all rows, such as the learning rate.

    Attributes:
        eqns: Pairs of an equation and a flag for each of its operands, which is true if the operand
            has a row for each row of the table.
        inputs: The variables for the table's gradient, for the optimizer's state, and for the table
            itself if the optimizer was given the parameters.
        outputs: The variables to compute.
        shared: The values of the operands that have no rows.
        length: The number of rows in the table.
    """

    eqns: Sequence[tuple[JaxprEqn, Sequence[bool]]]
    inputs: Sequence[Var]
    outputs: Sequence[Atom]
    shared: dict[Var, Any]
    length: int

    def __call__(self, ids: jax.Array, inputs: Arrays, untouched: bool = False) -> Arrays:
        """Returns the rows `ids` of the outputs, given the same rows of the inputs.

        `untouched` means that each input is one row of zeros, which a reduction uses in place of
        the rows that the step did not touch. Every `isfinite` is then forced to be true, because
        the zeros may turn into NaN, as when a row is divided by its norm. That NaN is never
        written, so it must not make a check such as `optax.apply_if_finite` skip the step.
        """
        rows: dict[Atom, jax.Array] = dict(zip(self.inputs, inputs, strict=True))

        def rows_of(atom: Atom) -> jax.Array:
            if isinstance(atom, Var) and atom in rows:
                return rows[atom]
            # This line is reached only for a table with a single row. `Program.row_function` then
            # treats an array of length 1 that does not depend on the table as a constant, so the
            # array is not in `rows`. Its one row is repeated for each id.
            return jnp.repeat(self.value(atom), ids.size, axis=0)

        for eqn, flags in self.eqns:
            pairs = zip(eqn.invars, flags, strict=True)
            operands = [rows_of(atom) if flag else self.value(atom) for atom, flag in pairs]
            if untouched and eqn.primitive is lax.is_finite_p:
                operands = [jnp.zeros_like(operands[0])]
            results = row_rules.bind_to_rows(eqn, operands, ids, self.length)
            rows.update(zip(eqn.outvars, results, strict=True))
        return list(map(rows_of, self.outputs))

    def value(self, atom: Atom) -> jax.Array:
        """Returns an operand that is the same for all rows, such as the learning rate."""
        return atom.val if isinstance(atom, Literal) else self.shared[atom]

    def tree_flatten(self) -> tuple[Arrays, "RowFunction"]:
        """Flattens this pytree. Its leaves are the operands that are the same for all rows."""
        empty = dataclasses.replace(self, shared=dict.fromkeys(self.shared))
        return list(self.shared.values()), empty

    @classmethod
    def tree_unflatten(cls, empty: "RowFunction", values: Arrays) -> "RowFunction":
        """Rebuilds the function from its leaves: the operands that are the same for all rows."""
        return dataclasses.replace(empty, shared=dict(zip(empty.shared, values, strict=True)))


class Program:
    """Splits an optimizer's flattened jaxpr into shared values and work on the rows of tables.

    A value is *shared* if it does not have the rows of a table, as with a step count or a norm. The
    constructor computes all shared values, and `row_function` extracts the equations for the rows.
    The jaxpr's inputs are the `shared` arrays, and then each table's gradient and arrays.

    Attributes:
        shared_inputs: The jaxpr's variables for the `shared` arrays.
        stored_sums: The reductions over rows that read a table's state or the table itself. Each
            key is the result of a reduction, and its value is that reduction's equation.
    """

    def __init__(self, closed: ClosedJaxpr, shared: Arrays, tables: Sequence[Table]) -> None:
        self._eqns, self._tables = closed.jaxpr.eqns, tables
        variables = iter(closed.jaxpr.invars)
        self.shared_inputs = [next(variables) for _ in shared]
        self._inputs = [[next(variables) for _ in range(1 + len(t.arrays))] for t in tables]
        self._shared = dict(zip(closed.jaxpr.constvars, closed.consts, strict=True))
        self._shared.update(zip(self.shared_inputs, shared, strict=True))
        # For each variable that depends on the rows of a table, the number of that table.
        self._owners = {var: i for i, inputs in enumerate(self._inputs) for var in inputs}
        self._positions = {var: i for i, eqn in enumerate(self._eqns) for var in eqn.outvars}
        self.stored_sums: dict[Var, JaxprEqn] = {}
        for eqn in self._eqns:
            self._visit(eqn)

    def value(self, atom: Atom, name: str = "a result") -> jax.Array:
        """Returns the computed value of `atom`, which must not have the rows of a table.

        If `atom` does have such rows, the optimizer is refused with an error that calls it `name`.
        """
        if self._owner(atom) is not None:
            raise refusal(f"puts those rows into {name}, where init made no room for that table")
        return atom.val if isinstance(atom, Literal) else self._shared[atom]

    def row_function(self, number: int, wanted: Sequence[Atom]) -> RowFunction:
        """Returns the function that computes rows of the `wanted` values, for table `number`.

        Some values, such as `zeros_like(gradient)` or random noise, have as many rows as the table
        but do not depend on its contents. They too are computed only for the rows that are needed,
        so each equation that produces them must treat each row by itself.
        """
        length, inputs = self._tables[number].grad.shape[0], self._inputs[number]
        eqns: dict[int, tuple[JaxprEqn, list[bool]]] = {}
        shared: dict[Var, jax.Array] = {}
        pending: list[tuple[Atom, JaxprEqn | None]] = [(atom, None) for atom in wanted]
        while pending:
            atom, reader = pending.pop()
            owner, position = self._owner(atom), self._position(atom)
            if owner not in (None, number):
                raise refusal(f"mixes the rows of two tables{_at(reader)}")
            if position in eqns or any(atom is var for var in inputs):
                continue
            if owner is None and type_of(atom).shape[0] == length == 1:
                shared.update({atom: self._shared[atom]} if isinstance(atom, Var) else {})
                continue
            if position is None:
                raise refusal(
                    f"combines them{_at(reader)} with an array that is as long as the table. Such "
                    "an array must be part of its state, and made by init from the table's shape"
                )
            eqn = self._eqns[position]
            eqns[position] = eqn, self._flags(eqn, length)
            for operand, has_rows in zip(eqn.invars, eqns[position][1], strict=True):
                if has_rows:
                    pending.append((operand, eqn))
                elif isinstance(operand, Var):
                    shared[operand] = self._shared[operand]
        return RowFunction([eqns[i] for i in sorted(eqns)], inputs, wanted, shared, length)

    def numeric_sources(self, atoms: Iterable[Atom]) -> set[Var]:
        """Returns `atoms` and the variables that they depend on, stopping at any boolean.

        The inputs of a boolean, such as the operands of a comparison, are not followed. So a value
        that only decides a yes or no, such as whether to skip a step, does not count as a source.
        """
        found = {atom for atom in atoms if isinstance(atom, Var)}
        for eqn in reversed(self._eqns):
            if any(var in found and type_of(var).dtype != np.bool_ for var in eqn.outvars):
                found.update(atom for atom in eqn.invars if isinstance(atom, Var))
        return found

    def _owner(self, atom: Atom) -> int | None:
        return self._owners.get(atom) if isinstance(atom, Var) else None

    def _position(self, atom: Atom) -> int | None:
        return self._positions.get(atom) if isinstance(atom, Var) else None

    def _flags(self, eqn: JaxprEqn, length: int) -> list[bool]:
        """Returns, for each operand of `eqn`, whether its first axis runs over a table's rows.

        Raises a ValueError if the equation is not known to treat each row by itself.
        """
        flags = row_rules.operands_with_rows(eqn, length)
        if flags is None or any(
            self._owner(atom) is not None and not flag
            for atom, flag in zip(eqn.invars, flags, strict=True)
        ):
            raise refusal(
                f"uses `{eqn.primitive.name}`{_at(eqn)} in a way that is not known to treat each "
                "row by itself"
            )
        return flags

    def _visit(self, eqn: JaxprEqn) -> None:
        owners = {owner for owner in map(self._owner, eqn.invars) if owner is not None}
        if not owners:
            results = bind(eqn, [self.value(atom) for atom in eqn.invars])
            self._shared.update(zip(eqn.outvars, results, strict=True))
        elif len(owners) > 1:
            raise refusal(f"mixes the rows of two tables in `{eqn.primitive.name}`{_at(eqn)}")
        elif row_rules.reduces_rows(eqn):
            self._shared[eqn.outvars[0]] = self._reduce(eqn, *owners)
        else:
            [number] = owners
            self._flags(eqn, self._tables[number].grad.shape[0])
            self._owners.update(dict.fromkeys(eqn.outvars, number))

    def _reduce(self, eqn: JaxprEqn, number: int) -> jax.Array:
        table, function = self._tables[number], self.row_function(number, eqn.invars)
        length, name, result = function.length, eqn.primitive.name, type_of(eqn.outvars[0])
        join, neutral = row_rules.REDUCTIONS[name]
        if jnp.issubdtype(result.dtype, jnp.integer):
            neutral = np.clip(neutral, jnp.iinfo(result.dtype).min, jnp.iinfo(result.dtype).max)
        elif result.dtype == np.bool_:
            neutral = neutral > 0
        operands = [*eqn.invars, *(atom for each, _ in function.eqns for atom in each.invars)]
        if any(atom is var for atom in operands for var in function.inputs[1:]):
            if name == "reduce_min":
                raise refusal(f"takes a minimum over its state or the whole table{_at(eqn)}")
            # This reduction reads the table or its state, but sees zeros in place of their
            # untouched rows. A norm, which the LAMB optimizer needs, is allowed: it gives the norm
            # of the touched rows. A mean or a variance is refused, because it would divide a sum
            # over the touched rows by the size of the whole table.
            steps = [*function.eqns, (eqn, [True] * len(eqn.invars))]
            is_norm = any(row_rules.takes_magnitude(*step) for step in steps)
            reads_gradient = any(atom is function.inputs[0] for atom in operands)
            if not (is_norm or reads_gradient or result.dtype == np.bool_):
                raise refusal(
                    f"takes a `{name}` of its state or the whole table{_at(eqn)}, as a mean or a "
                    "variance does"
                )
            self.stored_sums[eqn.outvars[0]] = eqn

        def only(kept: jax.Array, x: jax.Array) -> jax.Array:
            return jnp.where(kept, x, jnp.array(neutral, x.dtype))

        def add_chunk(chunk: Chunk, total: jax.Array) -> jax.Array:
            def without_padding(rows: jax.Array) -> jax.Array:
                ids = jnp.repeat(chunk.ids, len(rows) // chunk.ids.size)
                return only(table.grad.is_touched(ids, rows), rows)

            rows = function(chunk.ids, read(chunk, table.arrays))
            return join(total, *bind(eqn, list(map(without_padding, rows))))

        total = for_chunks(table.grad, add_chunk, sharding.full(result, neutral))
        if any(each.primitive.name == "random_bits" for each, _ in function.eqns):
            # The optimizer reduces values that include random noise, as when it takes the norm of a
            # noisy gradient. Only the rows in the sparse gradient get noise, so the code below,
            # which accounts for the table's other rows, is skipped.
            return total
        zeros = [sharding.full(row, 0) for row in table.types(1)]
        rows = function(jnp.zeros(1, np.int32), zeros, untouched=True)
        [rest] = bind(eqn, [only(x == x, x) for x in rows])
        untouched = length - jnp.sum(table.grad.ids < length, dtype=np.int32)
        if join is jnp.add:
            rest *= untouched.astype(rest.dtype)
        return join(total, only(untouched > 0, rest))


def _at(eqn: JaxprEqn | None) -> str:
    return f" at {line_of(eqn)}" if eqn else ""
