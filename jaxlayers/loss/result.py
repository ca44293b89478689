"""What a callback returns, and the checks on it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import PyTreeDef

from jaxlayers.loss.trees import for_each_leaf, is_floating, leaf_name


class LossResult(NamedTuple):
    """What the callback of `memory_loss` returns. A plain tuple in this order does too.

    Attributes:
        loss: A scalar, or an array of per-example values.
        grads: The gradient of `sum(loss)`: shaped like the only input, or a tuple with an entry
            for each of several. An entry of `None` gives that input or subtree no gradient.
        aux: Further results, shaped like `memory_loss`'s `aux_like`.
        count: What `normalization="valid"` divides by, such as the number of unmasked labels.

    Examples:
        >>> import jax.numpy as jnp
        >>> import jaxlayers as jl
        >>> def masked(x, mask):
        ...     return jl.LossResult(mask * x**2, (2 * mask * x, None), count=mask.sum())
        >>> print(jl.memory_loss(masked, jnp.array([3.0, 100.0]), jnp.array([True, False])))
        9.0
    """

    loss: Any
    grads: Any = None
    aux: Any = None
    count: Any = None  # type: ignore[assignment]  # It shadows tuple.count.


def as_result(returned: Any, *, may_have_grads: bool) -> LossResult:
    """Reads a bare loss, a tuple or a `LossResult`."""
    if not isinstance(returned, tuple):
        returned = (returned,)
    if not 1 <= len(returned) <= len(LossResult._fields):
        raise TypeError(
            f"The callback returned a tuple of {len(returned)}; expected (loss, grads) or a "
            "LossResult(loss, grads, aux, count)."
        )
    result = LossResult(*returned)
    if result.loss is None:
        raise TypeError("The callback returned None as its loss; is a return statement missing?")
    if result.grads is not None and not may_have_grads:
        raise TypeError(
            "The callback returned grads, but only gradient='callback' uses them. Return a bare "
            "loss, or LossResult(loss, aux=..., count=...)."
        )
    return result


def real_array(value: Any, what: str) -> np.ndarray:
    """Returns `value` as a NumPy array of floats, integers or booleans."""
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise TypeError(f"The callback's {what} must be a number or one array: {error}") from None
    if array.dtype.kind not in "fiub" and not is_floating(array):
        raise TypeError(
            f"The callback's {what} must be real numbers, but it is a {type(value).__name__} "
            f"of dtype {array.dtype}."
        )
    return array


def check_count_shape(shape: tuple[int, ...]) -> None:
    """Refuses a count that is no scalar."""
    if shape:
        raise ValueError(f"The callback's count must be a scalar, but has shape {shape}; sum it.")


def gradient_leaves(
    grads: Any, tree: PyTreeDef, inputs: Sequence[np.ndarray]
) -> list[np.ndarray | None]:
    """Returns the checked gradient, or None, for each leaf of the inputs."""
    if grads is None:
        raise TypeError(
            "The callback returned no gradient. Return (loss, grads), or pass gradient='autodiff' "
            "for JAX code, or FiniteDifference() or EvolutionStrategy() for a black box."
        )
    entries = for_each_leaf(grads, tree, "The callback's gradient", repeat=False)
    return [
        None if entry is None else _gradient_leaf(entry, inputs[index], tree, index)
        for index, entry in enumerate(entries)
    ]


def _gradient_leaf(entry: Any, x: np.ndarray, tree: PyTreeDef, index: int) -> np.ndarray | None:
    if getattr(entry, "dtype", None) == jax.dtypes.float0:
        return None
    grad = real_array(entry, "gradient")
    if grad.shape != x.shape:
        raise ValueError(
            f"The callback's gradient for {leaf_name(tree, index)} has shape {grad.shape}, but "
            f"that input has shape {x.shape}. Return the gradient of sum(loss), shaped like it."
        )
    if not is_floating(x):
        if grad.any():
            raise TypeError(
                f"The callback gave a gradient for {leaf_name(tree, index)}, whose dtype "
                f"{x.dtype} can take none. Return None for it, or pass it as floats."
            )
        return None
    if not is_floating(grad):
        raise TypeError(
            f"The callback's gradient for {leaf_name(tree, index)} has dtype {grad.dtype}; it "
            "must be floating. Was it built in an integer array?"
        )
    return grad


def aux_leaves(aux: Any, tree: PyTreeDef, types: Sequence[Any], xp: Any) -> list[Any]:
    """Returns the leaves of `aux` as arrays of `xp`, checked against those of `aux_like`."""
    if aux is None:
        raise TypeError(
            "aux_like was given, but the callback returned no aux. Return "
            "LossResult(loss, grads, aux=...)."
        )
    try:
        entries = tree.flatten_up_to(aux)
    except ValueError:
        raise ValueError(
            f"The callback's aux has the structure {jax.tree.structure(aux)}, but aux_like has "
            f"{tree}."
        ) from None
    leaves = []
    for index, (entry, like) in enumerate(zip(entries, types, strict=True)):
        leaf = xp.asarray(entry)
        if leaf.shape != like.shape or _kind(leaf.dtype) > _kind(like.dtype):
            raise ValueError(
                f"The callback's {leaf_name(tree, index, 'aux')} is {leaf.dtype}{list(leaf.shape)}"
                f", but aux_like declares {like.dtype}{list(like.shape)}."
            )
        cast = leaf.astype(like.dtype)
        if xp is np and like.dtype.kind in "iu" and not np.array_equal(cast, leaf):
            raise OverflowError(
                f"The callback's {leaf_name(tree, index, 'aux')} holds values that do not fit "
                f"the {like.dtype} that aux_like declares."
            )
        leaves.append(cast)
    return leaves


_KINDS: tuple[Any, ...] = (jnp.bool_, jnp.integer, jnp.floating, jnp.complexfloating)


def _kind(dtype: np.dtype) -> int:
    """Ranks dtypes so that a cast to a lower rank loses information."""
    return next((i for i, kind in enumerate(_KINDS) if jnp.issubdtype(dtype, kind)), len(_KINDS))
