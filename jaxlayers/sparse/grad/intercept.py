"""Runs a loss under `jax.grad`, and takes over each operation that receives a table.

JAX hands every operation to the current `Trace`. `TableTrace` passes most of them straight on to
the trace that differentiates, so the loss behaves as it does under `jax.grad`. (Tracing the whole
loss to a jaxpr first would break a custom derivative that closes over an array of the loss.) An
operation that receives a table is traced to a jaxpr by itself, and `interpreter.py` evaluates that.

For `jnp.sin(batch_reindex(table, ids)).sum()`:

1. `batch_reindex` receives the table. The interpreter computes `table[ids] + probe`, where the
   probe is an array of zeros, and keeps `ids` in a `LookupRecord`.
2. `sin` and `sum` receive no table, and JAX differentiates them as usual.
3. The backward pass reaches the probe. Its cotangent, `cos(table[ids])`, holds one row of the
   table's gradient for each of `ids`.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import jax
from jax.custom_derivatives import SymbolicZero
from jax.extend import source_info_util
from jax.extend.core import set_current_trace, take_current_trace

from jaxlayers import compat
from jaxlayers.sparse import sharding
from jaxlayers.sparse.grad import interpreter
from jaxlayers.sparse.grad.interpreter import Arrays, Records, Scope, Site
from jaxlayers.sparse.grad.lookups import Table
from jaxlayers.sparse.jaxprs import types_of

Tree = TypeVar("Tree")


class TableTrace(compat.InterceptingTrace):
    """A JAX trace that records each lookup in a table, and passes other operations to its parent.

    Create it inside the function that JAX differentiates, and run the loss under it. A lookup is
    identified by its *site*, a tuple of integers: the number of the operation that received the
    table, and then the index of an equation, or of a `cond`'s branch, at each level of nesting.

    Args:
        seed: Any scalar that JAX is differentiating with respect to. Probes are made to depend on
            this scalar, so that the backward pass computes their cotangents.
        cotangents: A dict that the backward pass fills with the cotangent of each lookup's result,
            by site.
        read_late: A set that collects the tables that pass through `stop_gradient` or
            `checkpoint`, and so may still be read after their gradients are known.

    Attributes:
        records: A record of each lookup so far, by its site.
    """

    def __init__(
        self, seed: jax.Array, cotangents: dict[Site, jax.Array], read_late: set[Table]
    ) -> None:
        super().__init__()
        self.records: Records = {}
        self._seed, self._cotangents, self._read_late = seed, cotangents, read_late
        # A stand-in is the tracer that the loss gets in place of a table's array. This dict maps
        # `id(stand_in)` to the `Table`, the real array, and the stand-in itself. Holding the
        # stand-in keeps Python from giving its id to another object.
        self._stand_ins: dict[int, tuple[Table, jax.Array, jax.Array]] = {}
        self._operations = 0

    def stand_in(self, table: Table, array: jax.Array) -> jax.Array:
        """Returns a *stand-in*: a tracer that the loss gets in place of a table's `array`.

        When this trace sees the stand-in among an operation's operands, it runs the operation on
        `array` instead. So a gradient reaches the stand-in only if an operation on it bypassed this
        trace. The table's gradient would then be incomplete, so the backward pass raises.
        """

        def refuse(cotangent: jax.Array | SymbolicZero) -> None:
            if not isinstance(cotangent, SymbolicZero):
                raise ValueError(
                    f"The table {table.name} is used by a transformation that jaxlayers cannot "
                    f"follow in JAX {jax.__version__}, so its gradient would be incomplete. Look "
                    "its rows up outside that transformation, or leave it out of `tables`."
                )

        stand_in = _report_cotangent(array, self._seed, refuse)
        self._stand_ins[id(stand_in)] = table, array, stand_in
        return stand_in

    def table_of(self, x: object) -> Table | None:
        """If `x` is the tracer that the loss got in place of a table, returns which table that is.

        For any other value it returns None. `self.stand_in` makes those tracers.
        """
        return self._stand_ins[id(x)][0] if self.intercepts(x) else None

    def intercepts(self, x: object) -> bool:
        """Returns whether `x` is a tracer that `self.stand_in` made to take a table's place."""
        return id(x) in self._stand_ins

    def interpret(self, apply: Callable[[Any], Iterable[jax.Array]]) -> Arrays:
        """Traces one operation to a jaxpr, and evaluates the jaxpr so as to record its lookups.

        `apply(trace)` must run the operation under the given JAX trace, and return its results.
        """
        # `make_jaxpr` would record only the stack frames inside its own call, none of which is the
        # user's. The current traceback is saved so that errors can name the user's line.
        traceback = source_info_util.current().traceback

        def operation() -> Arrays:
            with take_current_trace() as trace, source_info_util.user_context(traceback):
                return list(apply(trace))

        self._operations += 1
        scope = Scope((self._operations,), (), self._read_late)
        with set_current_trace(self.parent_trace):
            # `operation` takes no arguments and closes over its operands, so the operands, tables
            # included, become the jaxpr's constants.
            jaxpr = jax.make_jaxpr(operation)()
            tables = list(map(self.table_of, jaxpr.consts))
            inputs = [self._stand_ins[id(x)][1] if self.table_of(x) else x for x in jaxpr.consts]
            evaluate = functools.partial(interpreter.evaluate, jaxpr, inputs, tables, scope)
            with sharding.mesh_of(inputs):
                types = types_of(lambda: evaluate(None).records)
                # The probes are filled with -0.0, because adding -0.0 changes no bit of a lookup's
                # result. Adding 0.0 would turn a -0.0 in the result into 0.0.
                probes = {
                    site: sharding.full(record.result, -0.0) for site, record in types.items()
                }
                # Each cotangent starts as its probe, an array of zeros. It stays zero if the loss
                # does not use the lookup's result.
                self._cotangents |= probes
                keep = functools.partial(_keep_nonzero, self._cotangents)
                result = evaluate(_report_cotangent(probes, self._seed, keep))
            self.records |= result.records
            return [
                self.stand_in(table, x) if table else x
                for x, table in zip(result.values, result.tables, strict=True)
            ]


def _keep_nonzero(kept: dict[Site, jax.Array], cotangents: dict[Site, Any]) -> None:
    kept.update({site: x for site, x in cotangents.items() if not isinstance(x, SymbolicZero)})


def _report_cotangent(tree: Tree, seed: jax.Array, report: Callable[[Any], None]) -> Tree:
    """Returns `tree` unchanged, and makes the backward pass call `report` with its cotangent.

    This gives the gradient with respect to a value that is made while the loss runs, such as a
    probe, and that therefore cannot be an argument of `jax.grad`. `seed` is such an argument. The
    result is made to depend on `seed`, because JAX would otherwise treat it as a constant.
    """

    def backward(_: None, cotangent: Tree) -> tuple[None, None]:
        report(cotangent)
        return None, None

    def forward(tree: Any, _: object) -> tuple[Tree, None]:
        return jax.custom_derivatives.custom_vjp_primal_tree_values(tree), None

    identity = jax.custom_vjp(lambda tree, _: tree)
    identity.defvjp(forward, backward, symbolic_zeros=True)
    return identity(tree, seed)
