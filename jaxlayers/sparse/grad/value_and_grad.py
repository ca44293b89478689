"""`jax.value_and_grad` that gives each table a `RowGrad`."""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxlayers.common.varying import varying_axes
from jaxlayers.sparse import sharding
from jaxlayers.sparse.grad import interpreter, lookups
from jaxlayers.sparse.grad.interpreter import Arrays, Probes, Taps
from jaxlayers.sparse.grad.lookups import Tap
from jaxlayers.sparse.jaxprs import types_of
from jaxlayers.sparse.row_grad import RowGrad, check_table, from_terms

PyTree = Any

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

    `fun` may read a table through `batch_reindex`, `gather_sum`, `gather_dot`, `Embed` and
    `EmbedBag`, along its first axis, any number of times and inside `jit`, `remat`, `scan`, `cond`,
    `vmap` and `shard_map`. The parameters are traced as under `jit`.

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
    if callable(tables):
        _check_takes_parameters(tables)

    @functools.wraps(fun)
    def differentiated(params: PyTree, /, *args: object, **kwargs: object) -> tuple[PyTree, PyTree]:
        names = _names(params, tables(params) if callable(tables) else tables)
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
    """Returns, for each leaf of `params`, its name if it is a table."""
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
            f"no tables. {_BY_PATH}\n{error}"
        ) from None
    paths = (f"params{jax.tree_util.keystr(path)}" for path, _ in jax.tree.leaves_with_path(params))
    return [path if flag else None for path, flag in zip(paths, flags, strict=True)]


def differentiate(
    fun: Callable[[PyTree], PyTree], params: PyTree, names: list[str | None], has_aux: bool
) -> tuple[PyTree, PyTree]:
    """Returns the result of `fun` and its gradient. The leaves that have `names` are tables."""
    leaves, tree = jax.tree.flatten(params)
    if not any(names):
        raise ValueError(
            "`tables` selects none of the parameters; select one, or use the dense value_and_grad."
        )
    tables = {name: jnp.asarray(leaf) for name, leaf in zip(names, leaves, strict=True) if name}
    for key, table in tables.items():
        check_table(key, table.shape, table.dtype)
    dense: PyTree = [None if name else leaf for name, leaf in zip(names, leaves, strict=True)]
    # Only arrays pass through a jaxpr. The rest of the result, such as a string, goes around it.
    outputs: list[object] = []
    structure: list[jax.tree_util.PyTreeDef] = []

    def flat(*leaves: jax.Array) -> Arrays:
        outputs[:], out_tree = jax.tree.flatten(fun(jax.tree.unflatten(tree, leaves)))
        structure.append(out_tree)
        return [x for x in outputs if isinstance(x, jax.core.Tracer)]

    jaxpr = jax.make_jaxpr(flat)(*leaves)

    def tapped(dense: PyTree, probes: Probes | None) -> tuple[jax.Array, tuple[PyTree, Taps]]:
        operands = [tables[name] if name else x for name, x in zip(names, dense, strict=True)]
        values, returned, taps = interpreter.run(jaxpr, operands, names, probes)
        # A table that is returned as it came need not pass through the derivative.
        computed = iter(
            tables[name] if name else x for name, x in zip(returned, values, strict=True)
        )
        result = jax.tree.unflatten(
            structure[0], (next(computed) if isinstance(x, jax.core.Tracer) else x for x in outputs)
        )
        if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
            raise TypeError(f"With has_aux, fun must return a pair, got {structure[0]}.")
        value, aux = result if has_aux else (result, None)
        return value, (aux, taps)

    with sharding.mesh_of(leaves):
        types = types_of(lambda: tapped(dense, None)[1][1])
        # Adding -0.0 changes no bit, where 0.0 would change those of -0.0.
        probes = {site: sharding.full(tap.result, -0.0) for site, tap in types.items()}
        value_and_grad = jax.value_and_grad(tapped, (0, 1), has_aux=True)
        (value, (aux, taps)), (grads, cotangents) = value_and_grad(dense, probes)
        taps = {
            site: dataclasses.replace(tap, result=cotangents[site]) for site, tap in taps.items()
        }
        for position, name in enumerate(names):
            if name:
                own = [tap for tap in taps.values() if tap.table == name]
                grads[position] = _row_grad(tables[name], own)
    return (value, aux) if has_aux else value, jax.tree.unflatten(tree, grads)


def _row_grad(table: jax.Array, taps: list[Tap]) -> RowGrad:
    """Returns the gradient from taps that hold their cotangents as their results."""

    def everywhere(tap: Tap) -> Tap:
        # Inside shard_map, devices that share a table share its gradient, as with jax.grad.
        if shared := varying_axes(tap) - varying_axes(table):
            tap = sharding.collect(tap, shared)
        return jax.tree.map(sharding.replicate, tap)

    taps = list(map(everywhere, taps))
    terms = [lookups.term(tap, table.shape) for tap in taps]
    return from_terms(terms, table.shape, table.dtype, lookups.zero_after(taps))
