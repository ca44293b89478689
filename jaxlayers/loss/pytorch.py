"""Turns a PyTorch loss into a callback."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jaxlayers.loss.result import LossResult, as_result


def torch_callback(
    fn: Callable[..., Any], *, argnums: int | Sequence[int] | None = None
) -> Callable[..., LossResult]:
    """Makes a callback for `memory_loss` from a PyTorch function, with autograd's gradient.

    Args:
        fn: Takes the inputs as pytrees of CPU tensors, with int32 widened to the int64 that
            PyTorch wants of labels. It returns a loss tensor, or a `LossResult` with no `grads`.
            The `.grad` of any parameters that it holds is left alone.
        argnums: The inputs to differentiate; the others get no gradient. By default, all floating
            ones. Name them where PyTorch has no derivative for a target or a weight.

    Returns:
        The callback.

    Examples:
        >>> import jax, jax.numpy as jnp
        >>> import jaxlayers as jl
        >>> torch = __import__("pytest").importorskip("torch")  # That is, import torch.
        >>> callback = jl.torch_callback(torch.nn.functional.cross_entropy)
        >>> print(jax.grad(lambda x: jl.memory_loss(callback, x, jnp.array([1])))(jnp.ones((1, 2))))
        [[ 0.5 -0.5]]
    """
    try:
        import torch
    except ImportError as error:
        raise ImportError("torch_callback needs PyTorch: pip install 'jaxlayers[torch]'") from error

    def to_tensor(array: np.ndarray, differentiate: bool) -> Any:
        tensor = torch.from_numpy(np.array(array, np.int64 if array.dtype == np.int32 else None))
        return tensor.requires_grad_(differentiate and tensor.is_floating_point())

    def to_numpy(value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        return (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)

    def callback(*inputs: Any, **state: Any) -> LossResult:
        chosen = np.arange(len(inputs))
        if argnums is not None:
            chosen = chosen[np.atleast_1d(argnums)]
        tensors = tuple(
            jax.tree.map(functools.partial(to_tensor, differentiate=number in chosen), tree)
            for number, tree in enumerate(inputs)
        )
        # Flattened first, because fn may change the containers that it is given.
        leaves, tree = jax.tree.flatten(tensors[0] if len(tensors) == 1 else tensors)
        grads = None
        with torch.enable_grad():
            result = as_result(fn(*tensors, **state), may_have_grads=False)
            sources = [leaf for leaf in leaves if leaf.requires_grad]
            if sources and getattr(result.loss, "requires_grad", False):
                found = iter(torch.autograd.grad(result.loss.sum(), sources, allow_unused=True))
                each = [next(found) if leaf.requires_grad else None for leaf in leaves]
                grads = jax.tree.unflatten(tree, each)
        return jax.tree.map(to_numpy, result._replace(grads=grads))

    return callback
