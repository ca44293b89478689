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
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import jax
from jax.custom_derivatives import SymbolicZero
from jax.extend import source_info_util
from jax.extend.core import Primitive, set_current_trace, take_current_trace

from jaxlayers.sparse import sharding
from jaxlayers.sparse.grad import interpreter
from jaxlayers.sparse.grad.interpreter import Arrays, Records, Scope, Site
from jaxlayers.sparse.grad.lookups import Table
from jaxlayers.sparse.jaxprs import types_of

Tree = TypeVar("Tree")


class TableTrace(jax.core.Trace):
    """The trace that a loss runs under. Create it inside the function that JAX differentiates.

    Args:
        seed: Any scalar that JAX is differentiating with respect to.
        cotangents: Receives the cotangent of each lookup's result, by site, in the backward pass.
        read_late: Receives the tables that may still be read after their gradients are known.

    Attributes:
        records: A record of each lookup so far, by its site.
    """

    def __init__(
        self, seed: jax.Array, cotangents: dict[Site, jax.Array], read_late: set[Table]
    ) -> None:
        super().__init__()
        with take_current_trace() as parent:
            self.parent_trace: Any = parent
        self.requires_low = self.parent_trace.requires_low
        self.records: Records = {}
        self._seed, self._cotangents, self._read_late = seed, cotangents, read_late
        # By the id of a stand-in: its table, the array that it stands for, and the stand-in itself,
        # which is kept so that Python cannot give its id to another object.
        self._stand_ins: dict[int, tuple[Table, jax.Array, jax.Array]] = {}
        self._operations = 0

    def stand_in(self, table: Table, array: jax.Array) -> jax.Array:
        """Returns the value that the loss gets in place of a table's `array`.

        The operations that this trace takes over read `array` itself. So a gradient reaches the
        stand-in only if JAX ran an operation on it without asking this trace, which is an error.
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
        """Returns the table that `x` stands in for, if there is one."""
        return self._stand_ins[id(x)][0] if id(x) in self._stand_ins else None

    def process_primitive(
        self, primitive: Primitive, operands: Sequence[Any], params: Any, /
    ) -> Any:
        """Handles a primitive. `jit`, `scan` and the like list what they close over as operands."""
        if not any(map(self.table_of, operands)):
            return self.parent_trace.process_primitive(primitive, operands, params)
        if primitive.multiple_results:
            return self._interpret(lambda t: t.process_primitive(primitive, operands, params))
        return self._interpret(lambda t: [t.process_primitive(primitive, operands, params)])[0]

    def process_shard_map(self, *args: Any, **params: Any) -> Any:
        """Handles `shard_map`. Only tracing its function shows whether that closes over a table."""
        traced = []

        def apply(trace: Any) -> Iterable[jax.Array]:
            traced.append(trace.process_shard_map(*args, **params))
            return traced[0]

        results = self._interpret(apply)
        return traced[0].update(results)  # JAX expects its own container, with our results in it.

    def _process_call(self, method: str, position: int, /, *args: Any, **params: Any) -> Any:
        """Handles the call of a Python function, whose operands are `args[position]`."""
        if not any(map(self.table_of, args[position])):
            return getattr(self.parent_trace, method)(*args, **params)
        return self._interpret(lambda trace: getattr(trace, method)(*args, **params))

    process_call = functools.partialmethod(_process_call, "process_call", 2)
    process_custom_jvp_call = functools.partialmethod(_process_call, "process_custom_jvp_call", 3)
    process_custom_vjp_call = functools.partialmethod(_process_call, "process_custom_vjp_call", 4)

    def stage_value(self, x: Any) -> Any:
        """Converts a value to an array, for `jnp.asarray`. A table must keep its identity."""
        return x if self.table_of(x) else self.parent_trace.stage_value(x)

    def _interpret(self, apply: Callable[[Any], Iterable[jax.Array]]) -> Arrays:
        """Traces one operation, which `apply` hands to a given trace, and evaluates its jaxpr."""
        # `make_jaxpr` would record only the frames inside itself, and errors need the user's line.
        traceback = source_info_util.current().traceback

        def operation() -> Arrays:
            with take_current_trace() as trace, source_info_util.user_context(traceback):
                return list(apply(trace))

        self._operations += 1
        scope = Scope((self._operations,), (), self._read_late)
        with set_current_trace(self.parent_trace):
            # The function takes no arguments, so the operands become the jaxpr's constants.
            jaxpr = jax.make_jaxpr(operation)()
            tables = list(map(self.table_of, jaxpr.consts))
            inputs = [self._stand_ins[id(x)][1] if self.table_of(x) else x for x in jaxpr.consts]
            evaluate = functools.partial(interpreter.evaluate, jaxpr, inputs, tables, scope)
            with sharding.mesh_of(inputs):
                types = types_of(lambda: evaluate(None).records)
                # Adding -0.0 changes no bit, where 0.0 would change those of -0.0.
                probes = {
                    site: sharding.full(record.result, -0.0) for site, record in types.items()
                }
                self._cotangents |= probes  # An unused lookup's cotangent stays zero.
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
    """Returns `tree` as if it depended on `seed`, and has the backward pass `report` its cotangent.

    The arguments of `jax.grad` are fixed before the loss runs, so a probe cannot be one of them.
    """

    def backward(_: None, cotangent: Tree) -> tuple[None, None]:
        report(cotangent)
        return None, None

    def forward(tree: Any, _: object) -> tuple[Tree, None]:
        return jax.custom_derivatives.custom_vjp_primal_tree_values(tree), None

    identity = jax.custom_vjp(lambda tree, _: tree)
    identity.defvjp(forward, backward, symbolic_zeros=True)
    return identity(tree, seed)
