"""Turns PyTorch code into a loss or a layer."""

import functools
from collections.abc import Callable, Hashable, Sequence
from types import ModuleType

import jax
import numpy as np
from jax.tree_util import PyTreeDef

from jaxlayers.host.host_call import host_call
from jaxlayers.host.result import LossResult, as_result
from jaxlayers.host.trees import PyTree

Argnums = int | Sequence[int] | None


def torch_callback(
    fn: Callable[..., PyTree], *, argnums: Argnums = None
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
        >>> import jax, jax.numpy as jnp, torch
        >>> import jaxlayers as jl
        >>> callback = jl.torch_callback(torch.nn.functional.cross_entropy)
        >>> print(jax.grad(lambda x: jl.memory_loss(callback, x, jnp.array([1])))(jnp.ones((1, 2))))
        [[ 0.5 -0.5]]
    """
    torch = _import_torch()

    def callback(*inputs: PyTree, **state: object) -> LossResult:
        tensors = _to_tensors(inputs, argnums)
        gradients = _gradients_for(tensors)
        with torch.enable_grad():
            result = as_result(fn(*tensors, **state), may_have_grads=False)
            has_gradient = getattr(result.loss, "requires_grad", False)
            grads = gradients([result.loss.sum()], None) if has_gradient else None
        return jax.tree.map(_to_numpy, result._replace(grads=grads))

    return callback


def torch_call(
    module: Callable[..., PyTree],
    *inputs: PyTree,
    out_like: PyTree,
    argnums: Argnums = None,
    axis_name: Hashable | None = None,
) -> PyTree:
    """Runs a frozen PyTorch module as a layer, through `host_call`, with autograd's `vjp`.

    Gradients flow through the module to its inputs. Its parameters and their `.grad` are left
    alone. The backward pass runs the module again, so it must give the same result twice.

    Args:
        module: A `torch.nn.Module` after `eval()`, or any function. It takes the inputs as
            `torch_callback`'s `fn` does, and returns a pytree of tensors like `out_like`.
        *inputs: Pytrees of arrays.
        out_like: As in `host_call`.
        argnums: As in `torch_callback`.
        axis_name: As in `host_call`.

    Returns:
        What the module returned, as JAX arrays.

    Examples:
        >>> import jax, jax.numpy as jnp, torch
        >>> import jaxlayers as jl
        >>> relu = torch.nn.ReLU().eval()
        >>> grad = jax.grad(lambda x: jl.torch_call(relu, x, out_like=x).sum())
        >>> print(grad(jnp.array([-1.0, 2.0])))
        [0. 1.]
    """
    torch = _import_torch()
    if isinstance(module, torch.nn.Module) and any(part.training for part in module.modules()):
        raise ValueError(
            f"torch_call needs a frozen module, but this {type(module).__name__} is in training "
            "mode, where dropout and batch statistics would differ in the backward pass. Call "
            "module.eval() first."
        )

    def forward(*inputs: PyTree) -> PyTree:
        with torch.no_grad():
            return jax.tree.map(_to_numpy, module(*_to_tensors(inputs, ())))

    out_tree: PyTreeDef = jax.tree.structure(out_like)

    def vjp(cotangent: PyTree, *inputs: PyTree) -> PyTree:
        tensors = _to_tensors(inputs, argnums)
        gradients = _gradients_for(tensors)
        with torch.enable_grad():
            outputs = out_tree.flatten_up_to(module(*tensors))
        pairs = [
            (out, torch.tensor(weight, dtype=out.dtype, device=out.device))
            for out, weight in zip(outputs, out_tree.flatten_up_to(cotangent), strict=True)
            if weight is not None and getattr(out, "requires_grad", False)
        ]
        grads = gradients(*zip(*pairs, strict=True)) if pairs else None
        if grads is None:
            raise TypeError(
                "No output of the module has a gradient in PyTorch: it detaches them, or argnums "
                "names no floating input. Put jax.lax.stop_gradient on the inputs if that is meant."
            )
        return jax.tree.map(_to_numpy, grads)

    return host_call(forward, *inputs, out_like=out_like, vjp=vjp, axis_name=axis_name)


def _import_torch() -> ModuleType:
    try:
        import torch
    except ImportError as error:
        raise ImportError("This needs PyTorch: pip install 'jaxlayers[torch]'") from error
    return torch


def _to_tensors(inputs: Sequence[PyTree], argnums: Argnums) -> tuple[PyTree, ...]:
    torch = _import_torch()

    def to_tensor(array: np.ndarray, differentiate: bool) -> object:
        tensor = torch.from_numpy(np.array(array, np.int64 if array.dtype == np.int32 else None))
        return tensor.requires_grad_(differentiate and tensor.is_floating_point())

    chosen = np.arange(len(inputs))
    if argnums is not None:
        chosen = chosen[np.array(argnums, int, ndmin=1)]
    return tuple(
        jax.tree.map(functools.partial(to_tensor, differentiate=number in chosen), tree)
        for number, tree in enumerate(inputs)
    )


def _to_numpy(value: object) -> object:
    torch = _import_torch()
    if not isinstance(value, torch.Tensor):
        return value
    return (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)


def _gradients_for(tensors: tuple[PyTree, ...]) -> Callable[..., PyTree]:
    """Returns a function from outputs and their cotangents to the `grads` of `tensors`, or None."""
    # Flattened now, because the user's code may change the containers that it is given.
    leaves, tree = jax.tree.flatten(tensors[0] if len(tensors) == 1 else tensors)
    sources = [leaf for leaf in leaves if leaf.requires_grad]

    def gradients(outputs: Sequence[object], cotangents: Sequence[object] | None) -> PyTree:
        if not sources:
            return None
        found = iter(_import_torch().autograd.grad(outputs, sources, cotangents, allow_unused=True))
        each = [next(found) if leaf.requires_grad else None for leaf in leaves]
        return jax.tree.unflatten(tree, each)

    return gradients
