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
    """Runs one equation as it was traced, under its own name and line in profiles and errors."""
    names = source_info_util.current_name_stack() + eqn.source_info.name_stack
    with (
        source_info_util.user_context(eqn.source_info.traceback, name_stack=names),
        eqn.ctx.manager,
    ):
        results = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(eqn.params))
    return list(results) if eqn.primitive.multiple_results else [results]


def line_of(*nested: JaxprEqn) -> str:
    """Returns the user's source line for `nested[0]`, given the equations that enclose it.

    An equation may know only the frames inside its own `jit`, which in `jnp.take` are all JAX's.
    """
    stacks = (source_info_util.summarize(eqn.source_info, num_frames=32) for eqn in nested)
    lines = [line for stack in stacks for line in reversed(stack.splitlines())]
    outside = (line for line in lines if not line.startswith(_PACKAGE))
    return min(outside, key=lambda line: _FLAX in line, default="an unknown line")


def type_of(atom: Atom) -> ShapedArray:
    """Returns the type of an equation's operand or result."""
    return cast(ShapedArray, atom.aval)


def types_of(function: Callable[[], object]) -> Any:
    """`jax.eval_shape` with whole abstract values, which hold shardings and varying axes."""
    jaxpr, shapes = jax.make_jaxpr(function, return_shape=True)()
    return jax.tree.unflatten(jax.tree.structure(shapes), jaxpr.out_avals)
