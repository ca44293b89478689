"""`memory_loss`: checks the arguments, picks the source of the gradient and scales the result.

With `gradient="autodiff"`, the callback is traced as ordinary JAX code. Otherwise an `Evaluation`
from `on_host.py` runs it on the host, and `derivatives.py` hands JAX the gradient.

For example, a callback returns the per-example losses [1, 9] and the gradient [2, 6]. The default
normalization divides by the 2 values, so with `weight=3` the loss is 15 and its gradient is [3, 9].
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Literal

import jax
import jax.numpy as jnp
from jax.tree_util import PyTreeDef
from jax.typing import ArrayLike

from jaxlayers.host import arguments
from jaxlayers.host.callback import Callback
from jaxlayers.host.estimators.options import Gradient
from jaxlayers.host.pytorch import TorchCallback
from jaxlayers.host.result import as_result, aux_leaves, check_count_shape
from jaxlayers.host.runtime.transport import Types
from jaxlayers.host.trees import PyTree, loss_dtype
from jaxlayers.loss.derivatives import host_loss, scaled_input_loss
from jaxlayers.loss.normalization import NORMALIZATIONS, fixed_normalizer, normalize
from jaxlayers.loss.on_host import Evaluation

_NAMED_GRADIENTS = ("callback", "autodiff", "scaled_input")


def memory_loss(
    callback: Callable[..., PyTree],
    *inputs: PyTree,
    gradient: Literal["callback", "autodiff", "scaled_input"] | Gradient = "callback",
    normalization: Literal["valid", "full", "batch_size", "none"] = "valid",
    class_axis: int | None = -1,
    weight: ArrayLike = 1.0,
    user_state: object = None,
    aux_like: PyTree = None,
    key: jax.Array | None = None,
    axis_name: Hashable | None = None,
) -> PyTree:
    """Computes a differentiable loss with any Python function, also inside `jax.jit`.

    `value_and_grad` calls the callback once. JAX may drop a call whose result is unused, or repeat
    it under `jax.checkpoint`, unless the policy saves the name `"memory_loss"`.

    Args:
        callback: Called on the host as `callback(*inputs)`, with read-only NumPy arrays;
            floats narrower than float32 arrive as float32. It returns `(loss, grads)` or a
            `LossResult`. Unless `gradient` is `"callback"`, it must return no `grads`.
        *inputs: Pytrees of arrays.
        gradient: Where the gradient comes from. `"callback"`: its `grads`, which need not be the
            true derivative. `"autodiff"`: the callback is JAX code, and stays on the device.
            A `FiniteDifference` or an `EvolutionStrategy`: estimated from further calls.
            `"scaled_input"`: `weight * input * normalized loss`, as in MyCaffe, which is not the
            true derivative.
        normalization: What the summed loss is divided by; 0 counts as 1. `"valid"`: the callback's
            `count`, else the number of values in its loss. `"full"`: the size of the first
            floating input without its `class_axis`. `"batch_size"`: that input's length.
            `"none"`: 1.
        class_axis: The axis that `"full"` leaves out, or None to count every element.
        weight: A scalar factor, which may be traced and differentiated.
        user_state: Any object, never traced or copied, passed on as the keyword `user_state`. The
            callback may change it. The call is then an effect: never dropped or repeated, an error
            under `jax.checkpoint`, and visible after `jax.effects_barrier()`.
        aux_like: A pytree of arrays or `jax.ShapeDtypeStruct`s that describes the callback's `aux`.
            `aux` is differentiable only with `gradient="autodiff"`. To differentiate other results
            of host code, use `host_call`.
        key: The random key of an `EvolutionStrategy`.
        axis_name: An axis of the enclosing `shard_map` or `vmap`, or a tuple of them. The callback
            sees each device's rows; loss and normalizer are summed over the axis, `aux` is not.

    Returns:
        The scalar `weight * sum(loss) / normalizer`, in float32, or in float64 if an input is.
        With `aux_like`, the pair `(loss, aux)`.

    Examples:
        >>> import jax, jax.numpy as jnp
        >>> import jaxlayers as jl
        >>> def squared_error(x, y):
        ...     return (x - y) ** 2, (2 * (x - y), None)
        >>> step = jax.jit(jax.value_and_grad(lambda x, y: jl.memory_loss(squared_error, x, y)))
        >>> print(*step(jnp.array([1.0, 5.0]), jnp.array([0.0, 2.0])))
        5.0 [1. 3.]
    """
    check_options(callback, gradient, normalization, weight, user_state)
    seed = arguments.estimator_inputs(gradient, key, axis_name, user_state)
    leaves, tree = arguments.flatten_inputs(inputs)
    normalizer = fixed_normalizer(normalization, leaves, class_axis)
    aux_types, aux_tree = ((), None) if aux_like is None else arguments.describe(aux_like)

    if gradient == "autodiff":
        total, count, aux = _trace(callback, tree, leaves, normalizer, aux_tree, aux_types)
        loss = normalize(total, count, normalization, axis_name)
    else:
        if isinstance(callback, TorchCallback):
            callback = callback.for_inputs(leaves)
        leaves = arguments.for_host(leaves, tree)
        evaluation = Evaluation(
            callback=Callback(callback, user_state, tree),
            may_have_grads=gradient == "callback",
            estimator=gradient if isinstance(gradient, Gradient) else None,
            normalizer=normalizer,
            divide=axis_name is None,
            aux_tree=aux_tree,
            aux_types=aux_types,
        )
        rule = scaled_input_loss if gradient == "scaled_input" else host_loss
        loss, aux = rule(evaluation, normalization, axis_name, *leaves, *seed)

    loss = loss * jnp.asarray(weight).astype(loss.dtype)
    return loss if aux_tree is None else (loss, aux_tree.unflatten(aux))


def check_options(
    callback: object,
    gradient: object = "callback",
    normalization: object = "valid",
    weight: ArrayLike = 1.0,
    user_state: object = None,
    **_: object,
) -> None:
    """Checks the arguments of `memory_loss`, as far as that is possible without its inputs."""
    if normalization not in NORMALIZATIONS:
        raise ValueError(f"normalization must be one of {NORMALIZATIONS}, got {normalization!r}.")
    if not callable(callback):
        raise TypeError(
            f"memory_loss needs a callback as its first argument, got {type(callback).__name__}. "
            "Call it as memory_loss(callback, *inputs)."
        )
    named = isinstance(gradient, str) and gradient in _NAMED_GRADIENTS
    if not named and not isinstance(gradient, Gradient):
        raise ValueError(
            f"gradient must be one of {_NAMED_GRADIENTS}, FiniteDifference() or "
            f"EvolutionStrategy(), got {gradient!r}."
        )
    if gradient == "autodiff" and user_state is not None:
        raise ValueError(
            "gradient='autodiff' traces the callback, so it would see user_state once and not at "
            "each step. Bind constants with functools.partial, and return what changes as aux."
        )
    if jnp.shape(weight):
        raise ValueError(
            f"weight must be a scalar, but has shape {jnp.shape(weight)}. Pass per-example weights "
            "to the callback as an input."
        )


def _trace(
    callback: Callable[..., PyTree],
    tree: PyTreeDef,
    leaves: Sequence[jax.Array],
    normalizer: int | None,
    aux_tree: PyTreeDef | None,
    aux_types: Types,
) -> tuple[jax.Array, jax.Array, list[jax.Array]]:
    """Runs a JAX callback, and returns its summed loss, the loss's divisor and the aux leaves."""
    result = as_result(callback(*tree.unflatten(leaves)), may_have_grads=False)
    loss = jnp.asarray(result.loss)
    if jnp.iscomplexobj(loss):
        raise TypeError(f"The callback's loss must be real numbers, but has dtype {loss.dtype}.")
    dtype = loss_dtype([*leaves, loss])
    count: ArrayLike | None = normalizer
    if count is None:
        count = loss.size if result.count is None else result.count
        check_count_shape(jnp.shape(count))
    aux = [] if aux_tree is None else aux_leaves(result.aux, aux_tree, aux_types, jnp)
    # No gradient flows through `count`, the divisor of the loss. This matches callbacks that run on
    # the host, whose count is also treated as a constant.
    return loss.astype(dtype).sum(), jax.lax.stop_gradient(jnp.asarray(count, dtype)), aux
