"""Checks and converts the arguments that `memory_loss` and `host_call` share."""

import contextlib
from collections.abc import Hashable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jax.tree_util import PyTreeDef

from jaxlayers.host.estimators.options import Estimator, EvolutionStrategy
from jaxlayers.host.runtime.transport import Types
from jaxlayers.host.trees import PyTree, is_floating, leaf_name


def flatten_inputs(inputs: tuple[PyTree, ...]) -> tuple[list[jax.Array], PyTreeDef]:
    """Returns the leaves of `inputs` as JAX arrays, and their structure."""
    leaves, tree = jax.tree.flatten(inputs)
    return [_as_array(leaf, tree, index) for index, leaf in enumerate(leaves)], tree


def refuse_masked(leaf: object, tree: PyTreeDef, index: int) -> None:
    """Refuses a NumPy masked array, whose mask JAX would silently drop."""
    if isinstance(leaf, np.ma.MaskedArray):
        raise TypeError(
            f"{leaf_name(tree, index)} is a masked array, and JAX has no masks. Pass x.filled(0) "
            "and numpy.ma.getmaskarray(x) as two inputs."
        )


def _as_array(leaf: object, tree: PyTreeDef, index: int) -> jax.Array:
    if isinstance(leaf, jax.Array):
        return jnp.asarray(leaf)
    refuse_masked(leaf, tree, index)
    # A string goes straight to the error below, because `jnp.asarray` would read it as a dtype.
    if not isinstance(leaf, str):
        with contextlib.suppress(TypeError, ValueError):
            _check_range(np.asarray(leaf), tree, index)
            return jnp.asarray(leaf)
    raise TypeError(
        f"{leaf_name(tree, index)} is a {type(leaf).__name__}, not an array of numbers. Bind it "
        "with functools.partial, or pass it as user_state."
    )


def _check_range(x: np.ndarray, tree: PyTreeDef, index: int) -> None:
    """Refuses 64-bit values that JAX would wrap, or turn into infinities, when it narrows them."""
    if x.dtype.kind not in "iufc" or (dtype := jax.dtypes.canonicalize_dtype(x.dtype)) == x.dtype:
        return
    with np.errstate(over="ignore"):
        narrow = x.astype(dtype)
    lost = narrow != x if x.dtype.kind in "iu" else np.isinf(narrow) & np.isfinite(x)
    if lost.any():
        raise OverflowError(
            f"{leaf_name(tree, index)} holds {x[lost][0]}, which does not fit the {dtype} that JAX "
            f"makes of {x.dtype}. Enable x64, or bind the array with functools.partial."
        )


def for_host(leaves: Sequence[jax.Array], tree: PyTreeDef) -> list[jax.Array]:
    """Casts input leaves to the dtypes that the callback receives, and refuses random keys."""
    for index, leaf in enumerate(leaves):
        if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            raise TypeError(
                f"{leaf_name(tree, index)} is a random key, which NumPy cannot hold. Pass "
                "jax.random.key_data(key), and seed numpy.random.default_rng with it."
            )
    return [x if (dtype := host_dtype(x)) == x.dtype else x.astype(dtype) for x in leaves]


def host_dtype(like: jax.Array | jax.ShapeDtypeStruct) -> np.dtype:
    """Returns the dtype in which an array like `like` is passed to or from a callback.

    Floats narrower than float32 become float32, because NumPy sums them inaccurately and SciPy may
    refuse them. Other dtypes are unchanged.
    """
    return np.dtype("float32") if is_floating(like) and like.dtype.itemsize < 4 else like.dtype


def describe(like: PyTree) -> tuple[Types, PyTreeDef]:
    """Returns the shape and dtype of each leaf of the pytree `like`, and the pytree's structure.

    `like` is the user's description of a result: `out_like` of `host_call`, or `aux_like` of
    `memory_loss`.
    """
    leaves, tree = jax.tree.flatten(like)
    types = (jax.ShapeDtypeStruct(getattr(x, "shape", ()), jnp.result_type(x)) for x in leaves)
    return tuple(types), tree


def estimator_inputs(
    gradient: object, key: jax.Array | None, axis_name: Hashable | None, user_state: object
) -> list[jax.Array]:
    """Checks that `key` and `user_state` suit the gradient estimator, if `gradient` is one.

    Returns the extra inputs that the host call needs: `[seed]` for an `EvolutionStrategy`, and
    otherwise an empty list.
    """
    if not isinstance(gradient, Estimator):
        return []
    if gradient.executor is not None and user_state is not None and gradient.probe_state is None:
        raise ValueError(
            "An executor runs probes side by side, so they cannot take turns on user_state. Give "
            "the estimator probe_state=copy.deepcopy, or lambda state: state if they only read it."
        )
    if not isinstance(gradient, EvolutionStrategy):
        return []
    if key is None:
        raise ValueError(
            "EvolutionStrategy draws random numbers; pass key=, a new jax.random key at each step."
        )
    if axis_name is not None:
        key = jax.random.fold_in(key, jax.lax.axis_index(axis_name))
    return [jax.random.bits(key, (4,), jnp.uint32)]


def moving_tangents(
    tree: PyTreeDef, inputs: Sequence[jax.Array], tangents: Sequence[jax.Array]
) -> dict[int, jax.Array]:
    """Returns the tangents of the input leaves being differentiated, keyed by the leaf's index."""
    moving = {
        index: tangent
        for index, tangent in enumerate(tangents)
        if not isinstance(tangent, SymbolicZero) and tangent.dtype != jax.dtypes.float0
    }
    for index in moving:
        if not is_floating(inputs[index]):
            raise TypeError(
                f"Host code cannot be differentiated by {leaf_name(tree, index)}, of dtype "
                f"{inputs[index].dtype}. Pass its real and imaginary parts separately."
            )
    return moving
