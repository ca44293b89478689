"""Runs a primitive outside `jit`, by compiling a program that holds only that primitive."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.typing import ArrayLike


def run_compiled(primitive: Primitive, *operands: ArrayLike, **params: Any) -> Any:
    """Applies `primitive` through a cached `jit`, even under `jax.disable_jit`.

    This function can be registered as a primitive's eager implementation (`def_impl`). A public
    function may also call it in place of `primitive.bind` when no operand is traced, which saves
    the time that `bind` takes.
    """
    compiled = _compiled(primitive, **params)
    if not jax.config.jax_disable_jit:
        return compiled(*operands)
    with jax.disable_jit(False):
        return compiled(*operands)


# `typed=True` keeps the parameters -0.0 and 0 apart in the cache. They compare equal, but as fill
# values they give arrays with different bits.
@functools.lru_cache(maxsize=1024, typed=True)
def _compiled(primitive: Primitive, **params: Any) -> Callable[..., Any]:
    def run(*operands: jax.Array) -> Any:
        return primitive.bind(*operands, **params)

    run.__name__ = primitive.name
    return jax.jit(run)
