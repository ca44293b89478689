"""Matches pytrees of gradients or options to the leaves of a callback's inputs, and names leaves.

For example, the inputs `({"a": x, "b": y}, z)` have three leaves. `for_each_leaf` expands the step
sizes `(0.1, 0.5)` to `[0.1, 0.1, 0.5]`, and `leaf_name` calls leaf 1 `inputs[0]['b']`.
"""

import contextlib
from collections.abc import Iterable, Mapping
from typing import Any, Protocol, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import PyTreeDef

# These aliases stand for the user's own values, which may have any type.
PyTree: TypeAlias = Any
UserState: TypeAlias = Any


class HasDtype(Protocol):
    """A NumPy array, a JAX array or a `jax.ShapeDtypeStruct`."""

    @property
    def dtype(self) -> np.dtype: ...  # noqa: D102


def is_floating(array: HasDtype) -> bool:
    """Whether `array` holds real floats, bfloat16 included."""
    # `issubdtype` is slow and this runs at each call of a callback, so `kind` is tested first.
    return getattr(array.dtype, "kind", None) == "f" or jnp.issubdtype(array.dtype, jnp.floating)


def loss_dtype(arrays: Iterable[HasDtype]) -> np.dtype:
    """Returns the dtype of a loss: float64 if any of `arrays` is float64, and otherwise float32."""
    return np.dtype("float64" if any(x.dtype == np.float64 for x in arrays) else "float32")


def leaf_name(tree: PyTreeDef, index: int, root: str = "inputs") -> str:
    """Returns the name of leaf `index` of `tree` for messages, such as `inputs[0]['mass']`."""
    paths = jax.tree.leaves_with_path(tree.unflatten(range(tree.num_leaves)))
    return root + jax.tree_util.keystr(paths[index][0])


def flatten_like(value: PyTree, tree: PyTreeDef) -> list[PyTree]:
    """Returns the part of `value` at each leaf of `tree`. A mismatch raises `ValueError`.

    The types of the containers may differ, as long as their keys, indices or field names match. For
    example, `value` may have any mapping where `tree` has a dict, or the named result of
    `torch.max` where `tree` has a tuple, a list or a named tuple with the same fields.
    """
    with contextlib.suppress(ValueError):
        return tree.flatten_up_to(value)
    outline = tree.unflatten(range(tree.num_leaves))
    children = jax.tree.leaves_with_path(outline, is_leaf=lambda node: node is not outline)
    if isinstance(value, Mapping | tuple | list) and len(value) == len(children):
        with contextlib.suppress(LookupError, AttributeError, TypeError):
            parts = [_child(value, key) for (key,), _ in children]
            pairs = zip(parts, tree.children(), strict=True)
            return [leaf for part, subtree in pairs for leaf in flatten_like(part, subtree)]
    raise ValueError(f"Expected the structure {tree}, got {jax.tree.structure(value)}.")


def _child(container: PyTree, key: Any) -> PyTree:
    if isinstance(key, jax.tree_util.GetAttrKey):
        return getattr(container, key.name)
    return container[key.idx if isinstance(key, jax.tree_util.SequenceKey) else key.key]


def for_each_leaf(values: PyTree, inputs: PyTreeDef, what: str, *, repeat: bool) -> list[PyTree]:
    """Returns one entry of `values` for each leaf of the tuple of inputs.

    `inputs` is the structure of that tuple. If there is one input, `values` has that input's
    structure. If there are several, `values` is a tuple or list with an entry for each input. A
    None in `values` may stand for a whole subtree of the inputs, and is repeated for each leaf of
    the subtree. With `repeat=True`, any other value may stand for a subtree too. `what` names
    `values` in the error message.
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
