"""Lines up the pytrees that describe a callback's inputs, and names their leaves."""

import contextlib
from collections.abc import Iterable
from typing import Any, Protocol, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import PyTreeDef

# The user's own values, whose types only the user knows.
PyTree: TypeAlias = Any
UserState: TypeAlias = Any


class HasDtype(Protocol):
    """An array of NumPy or JAX, or the description of one."""

    @property
    def dtype(self) -> np.dtype: ...  # noqa: D102


def is_floating(array: HasDtype) -> bool:
    """Whether `array` holds real floats, bfloat16 included."""
    # The first test is the quick one, and this runs at each call of a callback.
    return getattr(array.dtype, "kind", None) == "f" or jnp.issubdtype(array.dtype, jnp.floating)


def loss_dtype(arrays: Iterable[HasDtype]) -> np.dtype:
    """Returns float64 if any of `arrays` is, else float32."""
    return np.dtype("float64" if any(x.dtype == np.float64 for x in arrays) else "float32")


def leaf_name(tree: PyTreeDef, index: int, root: str = "inputs") -> str:
    """Returns a leaf as the user would index it, such as `inputs[0]['mass']`."""
    paths = jax.tree.leaves_with_path(tree.unflatten(range(tree.num_leaves)))
    return root + jax.tree_util.keystr(paths[index][0])


def for_each_leaf(values: PyTree, inputs: PyTreeDef, what: str, *, repeat: bool) -> list[PyTree]:
    """Returns one entry of `values` for each leaf of the tuple of inputs.

    `values` is shaped like the only input, or has an entry for each of several. None may stand for
    a whole subtree of the inputs, and with `repeat` any entry may.
    """
    each = inputs.children()
    prefix = (values,) if len(each) == 1 else tuple(values) if isinstance(values, list) else values
    with contextlib.suppress(ValueError):
        return inputs.flatten_up_to(prefix)
    with contextlib.suppress(ValueError):
        outline: PyTreeDef
        entries, outline = jax.tree.flatten(prefix, is_leaf=lambda entry: entry is None)
        subtrees = outline.flatten_up_to(inputs.unflatten(range(inputs.num_leaves)))
        pairs = list(zip(entries, subtrees, strict=True))
        if repeat or all(entry is None or isinstance(subtree, int) for entry, subtree in pairs):
            return [entry for entry, subtree in pairs for _ in jax.tree.leaves(subtree)]
    expected, remedy = (
        (each[0], "it must be shaped like the input")
        if len(each) == 1
        else (inputs, f"it must be a tuple with an entry for each of the {len(each)} inputs")
    )
    raise ValueError(
        f"{what} has the structure {jax.tree.structure(values)}, not {expected}; {remedy}."
    )
