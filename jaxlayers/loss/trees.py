"""Lines up the pytrees that describe a callback's inputs, and names their leaves."""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import PyTreeDef


def is_floating(array: Any) -> bool:
    """Whether `array` holds real floats, bfloat16 included."""
    return jnp.issubdtype(array.dtype, jnp.floating)


def loss_dtype(arrays: Iterable[Any]) -> np.dtype:
    """Returns float64 if any of `arrays` is, else float32."""
    return np.dtype("float64" if any(x.dtype == np.float64 for x in arrays) else "float32")


def leaf_name(tree: PyTreeDef, index: int, root: str = "inputs") -> str:
    """Returns a leaf as the user would index it, such as `inputs[0]['mass']`."""
    paths = jax.tree.leaves_with_path(tree.unflatten(range(tree.num_leaves)))
    return root + jax.tree_util.keystr(paths[index][0])


def for_each_leaf(values: Any, inputs: PyTreeDef, what: str) -> list[Any]:
    """Returns one entry of `values` for each leaf of the tuple of inputs.

    `values` is shaped like the only input, or has an entry for each of several. An entry that
    stands where the inputs have a subtree is repeated for all of that subtree's leaves.
    """
    prefix = (values,) if len(inputs.children()) == 1 else values
    if isinstance(prefix, list):
        prefix = tuple(prefix)
    try:
        return inputs.flatten_up_to(prefix)
    except ValueError:
        pass
    entries, outline = jax.tree.flatten(prefix, is_leaf=lambda entry: entry is None)
    try:
        subtrees = outline.flatten_up_to(inputs.unflatten(range(inputs.num_leaves)))
    except ValueError:
        raise structure_error(values, inputs, what) from None
    return [
        entry
        for entry, subtree in zip(entries, subtrees, strict=True)
        for _ in jax.tree.leaves(subtree)
    ]


def structure_error(values: Any, inputs: PyTreeDef, what: str) -> ValueError:
    """Returns the error for `values` that do not mirror the inputs."""
    each = inputs.children()
    expected, remedy = (
        (each[0], "it must be shaped like the input")
        if len(each) == 1
        else (inputs, f"it must be a tuple with an entry for each of the {len(each)} inputs")
    )
    return ValueError(
        f"{what} has the structure {jax.tree.structure(values)}, not {expected}; {remedy}."
    )
