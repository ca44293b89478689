"""Helpers for running a jaxpr's equations one by one, and for naming their lines in errors."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, cast

import jax
from jax.core import ShapedArray
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn, Literal, Var

Atom = Var | Literal

_PACKAGE = f"{Path(__file__).parents[1]}{os.sep}"
_FLAX = f"{os.sep}flax{os.sep}"


def bind(eqn: JaxprEqn, operands: Sequence[jax.Array]) -> list[jax.Array]:
    """Applies an equation to `operands`. Profiles and errors show its original scope and line."""
    names = source_info_util.current_name_stack() + eqn.source_info.name_stack
    with (
        source_info_util.user_context(eqn.source_info.traceback, name_stack=names),
        eqn.ctx.manager,
    ):
        results = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(eqn.params))
    return list(results) if eqn.primitive.multiple_results else [results]


def line_of(*nested: JaxprEqn) -> str:
    """Returns the user's source line for the equation `nested[0]`.

    The rest of `nested` are the equations that enclose it, innermost first. Their tracebacks are
    searched too, because an equation may record only the stack frames inside its own `jit`, and in
    a function such as `jnp.take` none of those frames is the user's.
    """
    stacks = (source_info_util.summarize(eqn.source_info, num_frames=32) for eqn in nested)
    lines = [line for stack in stacks for line in reversed(stack.splitlines())]
    outside = (line for line in lines if not line.startswith(_PACKAGE))
    return min(outside, key=lambda line: _FLAX in line, default="an unknown line")


def type_of(atom: Atom) -> ShapedArray:
    """Returns the type of an equation's operand or result."""
    return cast(ShapedArray, atom.aval)


def types_of(function: Callable[[], object]) -> Any:
    """Returns the types of the results of `function()`, without computing those results.

    This is like `jax.eval_shape`, but each type is JAX's full abstract value. It includes the
    sharding and, inside `shard_map`, the mesh axes over which the value differs between devices.
    """
    jaxpr, shapes = jax.make_jaxpr(function, return_shape=True)()
    return jax.tree.unflatten(jax.tree.structure(shapes), jaxpr.out_avals)
