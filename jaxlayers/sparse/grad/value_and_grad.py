"""`jax.value_and_grad` that gives each table a `RowGrad`.

JAX differentiates only the dense parameters. Meanwhile, `intercept.py` and `interpreter.py` record
the ids and the cotangent of each lookup in a table. `lookups.py` turns each record into a `Term`,
which is one lookup's contribution to the table's gradient, and this module sums each table's terms
into a `RowGrad`.

For example, take a table of 10 numbers, and the loss
`2 * batch_reindex(table, [7, 3]).sum() + batch_reindex(table, [7]).sum()`:

    first lookup     ids [7, 3]        cotangent [2, 2]
    second lookup    ids [7]           cotangent [1]
    RowGrad          ids [3, 7, 10]    rows [2, 3, 0], where the id 10 is padding
"""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import set_current_trace

from jaxlayers import compat
from jaxlayers.common.varying import varying_axes
from jaxlayers.sparse import sharding
from jaxlayers.sparse.grad import lookups
from jaxlayers.sparse.grad.intercept import TableTrace
from jaxlayers.sparse.grad.interpreter import Arrays, Records, Site
from jaxlayers.sparse.grad.lookups import LookupRecord, Table
from jaxlayers.sparse.row_grad import RowGrad, check_table, from_terms

PyTree = Any
Tree = TypeVar("Tree")

_BY_PATH = (
    "To choose by path, pass lambda params: "
    "flax.traverse_util.path_aware_map(lambda path, _: 'embedding' in path, params)."
)


def sparse_value_and_grad(
    fun: Callable[..., PyTree],
    tables: PyTree | Callable[[PyTree], PyTree],
    *,
    has_aux: bool = False,
) -> Callable[..., tuple[PyTree, PyTree]]:
    """`jax.value_and_grad` for the first argument, with a `RowGrad` for each table in it.

    `fun` may read a table through `batch_reindex`, `gather_sum`, `gather_max`, `gather_dot`,
    `Embed` and `EmbedBag`, along its first axis, any number of times and inside `jit`, `remat`,
    `scan`, `cond`, `vmap` and `shard_map`. The gradient of a sum over bags stores one row for each
    bag, and the gradient of a maximum stores one row for each id. The result of
    `jax.lax.stop_gradient(table)` may be used in any way.

    Args:
        fun: A function of the parameters and any other arguments, which returns a scalar.
        tables: Which leaves are tables: a pytree prefix of booleans, or a function of the
            parameters that returns one, as for `optax.masked`.
        has_aux: Whether `fun` returns a pair of the scalar and anything else.

    Raises:
        ValueError: From the returned function, if `fun` uses a table in any other way.

    Examples:
        >>> import jax.numpy as jnp, jaxlayers as jl
        >>> def loss(params, ids):
        ...     return params["scale"] * jl.batch_reindex(params["table"], ids).sum()
        >>> params = {"table": jnp.ones(1000), "scale": jnp.array(2.0)}
        >>> differentiate = jl.sparse_value_and_grad(loss, {"table": True, "scale": False})
        >>> value, grads = differentiate(params, jnp.array([7, 3, 7]))
        >>> print(grads["table"].ids, grads["table"].rows, grads["scale"])
        [   3    7 1000] [2. 4. 0.] 3.0
    """
    if callable(tables) and jax.tree_util.all_leaves([tables]):
        _check_takes_parameters(tables)

    @functools.wraps(fun)
    def differentiated(params: PyTree, /, *args: object, **kwargs: object) -> tuple[PyTree, PyTree]:
        # `tables` is either a pytree of booleans or a function that returns such a pytree. If the
        # model is a callable pytree, as in Equinox, a pytree of booleans of the model's class is
        # callable too, but must not be called.
        is_function = callable(tables) and type(tables) is not type(params)
        names = _names(params, tables(params) if is_function else tables)
        return differentiate(lambda params: fun(params, *args, **kwargs), params, names, has_aux)

    return differentiated


def _check_takes_parameters(tables: Callable[..., PyTree]) -> None:
    try:
        with contextlib.suppress(ValueError):  # Some builtins have no signature.
            inspect.signature(tables).bind(None)
    except TypeError:
        raise TypeError(
            f"As a function, tables must take the parameters alone, got {tables!r}. For an NNX "
            f"filter, use jaxlayers.nnx.sparse_value_and_grad. {_BY_PATH}"
        ) from None


def _names(params: PyTree, mask: PyTree) -> list[str | None]:
    """Returns a list with, for each leaf of `params`, its path if it is a table, or else None.

    `mask` is a pytree prefix of `params`, with True for the tables.
    """
    for path, flag in jax.tree.leaves_with_path(mask):
        if not isinstance(flag, bool | np.bool_):
            raise TypeError(
                f"tables{jax.tree_util.keystr(path)} must be True or False, got {flag!r}; "
                "tables is a pytree prefix of the parameters, or a function that returns one."
            )
    try:
        flags = jax.tree.leaves(jax.tree.broadcast(mask, params))
    except ValueError as error:
        raise ValueError(
            "tables must be a pytree prefix of the parameters, with False for the keys that are "
            f"not tables. {_BY_PATH}\n{error}"
        ) from None
    paths = (f"params{jax.tree_util.keystr(path)}" for path, _ in jax.tree.leaves_with_path(params))
    return [path if flag else None for path, flag in zip(paths, flags, strict=True)]


def differentiate(
    fun: Callable[[PyTree], PyTree], params: PyTree, names: list[str | None], has_aux: bool
) -> tuple[PyTree, PyTree]:
    """Returns the result of `fun` and its gradient.

    `names` has an item for each leaf of `params`. For a table, it is the name to use in error
    messages. For any other leaf, it is None.
    """
    leaves, tree = jax.tree.flatten(params)
    if not any(names):
        raise ValueError(
            "`tables` selects none of the parameters; select one, or use the dense value_and_grad."
        )
    tables = [Table(position, name) if name else None for position, name in enumerate(names)]
    arrays = {table: jnp.asarray(leaves[table.position]) for table in filter(None, tables)}
    for table, array in arrays.items():
        check_table(table.name, array.shape, array.dtype)
    dense = [None if table else leaf for table, leaf in zip(tables, leaves, strict=True)]
    cotangents: dict[Site, jax.Array] = {}
    read_late: set[Table] = set()

    def traced(dense: PyTree, seed: jax.Array) -> tuple[jax.Array, tuple[PyTree, Records]]:
        trace = TableTrace(seed, cotangents, read_late)
        inputs = [
            trace.stand_in(table, arrays[table]) if table else leaf
            for table, leaf in zip(tables, dense, strict=True)
        ]
        with set_current_trace(trace):
            result = fun(jax.tree.unflatten(tree, inputs))
        value, aux = split_aux(result, has_aux)
        # Flax's transforms return the model's state, tables included, in `aux`. But `fun` was given
        # a tracer in place of each table, to record the lookups. Such a tracer must not escape, so
        # it is replaced by the caller's original array.
        aux = jax.tree.map(lambda x: arrays[t] if (t := trace.table_of(x)) else x, aux)
        return value, (aux, trace.records)

    with compat.without_scan3():
        value_and_grad = jax.value_and_grad(traced, (0, 1), has_aux=True)
        (value, (aux, records)), (grads, _) = value_and_grad(dense, np.float32(0))

    with sharding.mesh_of(leaves):
        records = {
            k: dataclasses.replace(record, result=cotangents[k]) for k, record in records.items()
        }
        # The optimizer must not overwrite a table while the program can still read it. The tables
        # in `read_late` passed through `stop_gradient` or `checkpoint`, so computing any of
        # `results` may read them, and their updates wait for all of `results`. The update of any
        # other table waits only for that table's own lookups.
        results = value, aux, grads, [(record.result, record.arrays) for record in records.values()]
        end = [_sample_of_all(results, arrays.values())] if read_late else []
        for table, array in arrays.items():
            own = [record for record in records.values() if record.table == table]
            reads = end if table in read_late else [record.sample for record in own]
            grads[table.position] = _row_grad(array, own, reads)
    return (value, aux) if has_aux else value, jax.tree.unflatten(tree, grads)


def split_aux(result: PyTree, has_aux: bool) -> tuple[jax.Array, PyTree]:
    """Returns the value of a loss and its auxiliary results, which are None without `has_aux`."""
    if not has_aux:
        return result, None
    if not (isinstance(result, tuple | list) and len(result) == 2):
        raise TypeError(f"With has_aux, fun must return a pair, got {jax.tree.structure(result)}.")
    return result[0], result[1]


def _sample_of_all(results: PyTree, tables: Iterable[jax.Array]) -> jax.Array:
    """Returns a scalar that XLA can compute only after it has computed the arrays in `results`.

    The in-place update of a table is made to depend on this scalar, so that the update runs after
    every read of the table. Leaves of `results` that are in `tables` are not waited for.
    """
    skipped = set(map(id, tables))
    computed = [
        x
        for x in jax.tree.leaves(results)
        if isinstance(x, jax.core.Tracer)
        and id(x) not in skipped
        and not jax.dtypes.issubdtype(x.dtype, jax.dtypes.extended)
    ]
    # `sample_of` reads one element of an array. Without `materialize`, XLA could compute just that
    # element, and the returned scalar would not have to wait for the rest of the array.
    samples = (lookups.sample_of(compat.materialize(x).real) for x in computed)
    return sum(samples, jnp.float32(0))


def _row_grad(table: jax.Array, records: list[LookupRecord], reads: Arrays) -> RowGrad:
    """Returns the gradient of `table`, from the records of its lookups and their cotangents.

    The optimizer overwrites the table in place. If any read of the table could come after that
    write, XLA would first copy the whole table. `reads` holds values that XLA can compute only
    after the table has been read. The gradient's ids are made to depend on `reads`, and the write
    needs those ids, so the write comes last.
    """

    def on_every_device(tree: Tree) -> Tree:
        # Inside `shard_map`, `jax.grad` would sum a dense gradient over the devices that hold
        # replicas of the table. To get the same sum, each of those devices gathers the lookups that
        # all of them made.
        if shared := varying_axes(tree) - varying_axes(table):
            tree = sharding.collect(tree, shared)
        return jax.tree.map(sharding.replicate, tree)

    total = sum((on_every_device(x).sum() for x in reads), np.float32(0))
    zero = compat.zero_that_depends_on(total)
    terms = [lookups.term(on_every_device(record), table.shape) for record in records]
    return from_terms(terms, table.shape, table.dtype, zero)
