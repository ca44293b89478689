"""Defines `LossResult`, and checks a callback's results against its inputs and declared types.

For example, a callback of the inputs `(x, labels)` may return `(loss, (dx, None))`. `as_result`
turns that tuple into a `LossResult`. `gradient_leaves` then checks that `dx` is floating and has
the shape of `x`, and returns `[dx, None]`, with one entry for each leaf of the inputs.
"""

from collections.abc import Sequence
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import PyTreeDef
from jax.typing import ArrayLike, DTypeLike

from jaxlayers.host.runtime.transport import Types
from jaxlayers.host.trees import PyTree, flatten_like, for_each_leaf, is_floating, leaf_name


class LossResult(NamedTuple):
    """The result of a `memory_loss` callback. A plain tuple in this order is accepted too.

    Attributes:
        loss: A scalar, or an array of per-example values. In a NumPy masked array, the masked
            values are left out of the sum, and `normalization="valid"` does not count them.
        grads: The gradient of `sum(loss)`: shaped like the only input, or a tuple with an entry
            for each of several inputs. An entry of `None` gives that input or subtree no gradient.
        aux: Further results, shaped like `memory_loss`'s `aux_like`.
        count: What `normalization="valid"` divides by, such as the number of unmasked labels.
            It must not be negative. If it sums weights of either sign, sum their absolute values.

    Examples:
        >>> import jax.numpy as jnp
        >>> import jaxlayers as jl
        >>> def masked(x, mask):
        ...     return jl.LossResult(mask * x**2, (2 * mask * x, None), count=mask.sum())
        >>> print(jl.memory_loss(masked, jnp.array([3.0, 100.0]), jnp.array([True, False])))
        9.0
    """

    loss: PyTree
    grads: PyTree = None
    aux: PyTree = None
    count: ArrayLike | None = None  # type: ignore[assignment]  # It shadows tuple.count.


def as_result(returned: PyTree, *, may_have_grads: bool) -> LossResult:
    """Converts what a callback returned, which may be a bare loss or a tuple, to a `LossResult`."""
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


def host_result(returned: PyTree, *, may_have_grads: bool) -> LossResult:
    """Converts what a callback returned to a `LossResult` whose loss is a NumPy array.

    If the loss is a masked array, its masked values become 0, and `count` defaults to the number of
    unmasked values.
    """
    loss, grads, aux, count = as_result(returned, may_have_grads=may_have_grads)
    array = real_array(loss, "loss")
    if count is None and _has_mask(loss):
        count = np.ma.count(_masked(loss))
    return LossResult(array, grads, aux, count)


def read_loss(returned: PyTree, lead: tuple[int, ...]) -> list[np.ndarray]:
    """Extracts the loss from what the callback returned for a probe, as a list of one array.

    `lead` is the shape that the loss must start with: `(number of probes,)` if the callback is
    vectorized over probes, and otherwise `()`.
    """
    loss = real_array(as_result(returned, may_have_grads=False).loss, "loss")
    if loss.shape[: len(lead)] != lead:
        raise ValueError(
            f"vectorized=True needs a loss for each of the {lead[0]} probes along the first axis, "
            f"but the callback's loss has shape {loss.shape}. Sum over the other axes alone."
        )
    return [loss]


def _has_mask(value: object) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_has_mask, value))
    return isinstance(value, np.ma.MaskedArray)


def _masked(value: PyTree) -> np.ma.MaskedArray:
    """Like `np.ma.asarray`, but also keeps the masks of arrays inside nested lists."""
    if isinstance(value, list | tuple) and _has_mask(value):
        return np.ma.stack([_masked(item) for item in value])
    return np.ma.asarray(value)


def unmasked(value: PyTree, name: str) -> PyTree:
    """Returns `value` unchanged, but refuses masked values, which JAX cannot represent."""
    if _has_mask(value) and np.ma.is_masked(_masked(value)):
        raise ValueError(
            f"The callback's {name} has masked values, and JAX has no masks. Return x.filled(0), "
            "and numpy.ma.getmaskarray(x) beside it if you need the mask."
        )
    return value


def real_array(value: object, what: str) -> np.ndarray:
    """Returns `value` as a NumPy array of floats, integers or booleans, with 0 where masked."""
    try:
        array = np.asarray(_masked(value).filled(0) if _has_mask(value) else value)
    except ValueError as error:
        raise TypeError(f"The callback's {what} must be a number or one array: {error}") from None
    if array.dtype.kind not in "fiub" and not is_floating(array):
        raise TypeError(
            f"The callback's {what} must be real numbers, but it is a {type(value).__name__} "
            f"of dtype {array.dtype}."
        )
    return array


def check_count_shape(shape: tuple[int, ...]) -> None:
    """Refuses a count that is not a scalar."""
    if shape:
        raise ValueError(f"The callback's count must be a scalar, but has shape {shape}; sum it.")


def gradient_leaves(
    grads: PyTree, tree: PyTreeDef, inputs: Sequence[np.ndarray], source: str = "callback"
) -> list[np.ndarray | None]:
    """Checks the user's `grads` against the inputs, and returns the gradient of each input leaf.

    A leaf for which the user gave no gradient, such as an array of integer labels, gets None.
    """
    if grads is None and source == "vjp":
        raise TypeError("The vjp returned None; is a return statement missing?")
    if grads is None:
        raise TypeError(
            "The callback returned no gradient. Return (loss, grads), or pass gradient='autodiff' "
            "for JAX code, or FiniteDifference() or EvolutionStrategy() for a black box."
        )
    entries = for_each_leaf(grads, tree, f"The {source}'s gradient", repeat=False)
    return [
        None if entry is None else _gradient_leaf(entry, inputs[index], tree, index, source)
        for index, entry in enumerate(entries)
    ]


def _gradient_leaf(
    entry: object, x: np.ndarray, tree: PyTreeDef, index: int, source: str
) -> np.ndarray | None:
    if (
        type(entry) is np.ndarray
        and entry.shape == x.shape
        and entry.dtype.kind == x.dtype.kind == "f"
    ):
        return entry
    if getattr(entry, "dtype", None) == jax.dtypes.float0:
        return None
    grad = real_array(entry, "gradient")
    if grad.shape != x.shape:
        raise ValueError(
            f"The {source}'s gradient for {leaf_name(tree, index)} has shape {grad.shape}, but "
            f"that input has shape {x.shape}. Return a gradient that is shaped like it."
        )
    if not is_floating(x):
        if grad.any():
            raise TypeError(
                f"The {source} gave a gradient for {leaf_name(tree, index)}, whose dtype "
                f"{x.dtype} can take none. Return None for it, or pass it as floats."
            )
        return None
    if not is_floating(grad):
        raise TypeError(
            f"The {source}'s gradient for {leaf_name(tree, index)} has dtype {grad.dtype}; it "
            "must be floating. Was it built in an integer array?"
        )
    return grad


def aux_leaves(aux: PyTree, tree: PyTreeDef, types: Types, xp: ModuleType) -> list[Any]:
    """Returns the leaves of a callback's `aux`, checked against the declared `tree` and `types`.

    The leaves are converted by `xp`, which is NumPy on the host and `jax.numpy` while tracing.
    """
    if aux is None:
        raise TypeError(
            "aux_like was given, but the callback returned no aux. Return "
            "LossResult(loss, grads, aux=...)."
        )
    leaves = declared_leaves(aux, tree, types, xp, "aux")
    return [leaf.astype(like.dtype) for leaf, like in zip(leaves, types, strict=True)]


def declared_leaves(
    value: PyTree,
    tree: PyTreeDef,
    types: Types,
    xp: ModuleType,
    name: str,
    lead: tuple[int, ...] = (),
) -> list[Any]:
    """Returns the leaves of `value`, checked against the `tree` and `types` that were declared.

    `xp` is NumPy on the host and `jax.numpy` while tracing. `name` is "out" or "aux", for messages.
    `lead` is the extra shape in front of each leaf: `(number of probes,)` if one call evaluates
    many probes (`vectorized=True`), and otherwise `()`.
    """
    try:
        entries = flatten_like(value, tree)
    except ValueError:
        raise ValueError(
            f"The callback's {name} has the structure {jax.tree.structure(value)}, but {name}_like "
            f"has {tree}."
        ) from None
    leaves = []
    for index, (leaf, like) in enumerate(zip(entries, types, strict=True)):
        if _has_mask(leaf):
            leaf = np.asarray(unmasked(leaf, leaf_name(tree, index, name)))
        try:
            leaf = xp.asarray(leaf)
        except ValueError as error:
            where = leaf_name(tree, index, name)
            raise TypeError(f"The callback's {where} must be one array: {error}") from None
        is_cast = leaf.dtype != like.dtype
        if leaf.shape != lead + like.shape or (is_cast and _kind(leaf.dtype) > _kind(like.dtype)):
            raise ValueError(
                f"The callback's {leaf_name(tree, index, name)} is {leaf.dtype}{list(leaf.shape)}"
                f", but {name}_like declares {like.dtype}{list(like.shape)}"
                + (f", and vectorized=True puts an axis of {lead[0]} in front." if lead else ".")
            )
        is_integer = is_cast and xp is np and like.dtype.kind in "iu"
        if is_integer and not np.array_equal(leaf.astype(like.dtype), leaf):
            raise OverflowError(
                f"The callback's {leaf_name(tree, index, name)} holds values that do not fit "
                f"the {like.dtype} that {name}_like declares."
            )
        leaves.append(leaf)
    return leaves


_KINDS: tuple[DTypeLike, ...] = (jnp.bool_, jnp.integer, jnp.floating, jnp.complexfloating)


def _kind(dtype: np.dtype) -> int:
    """Ranks bool, integer, float and complex as 0 to 3. Casting down a rank loses information."""
    return next((i for i, kind in enumerate(_KINDS) if jnp.issubdtype(dtype, kind)), len(_KINDS))
