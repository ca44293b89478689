"""Turns PyTorch code into a loss or a layer.

The code runs as it would in the middle of a PyTorch model that is being trained: autograd is on,
and each floating input is an intermediate result that requires a gradient. So the code may change
its inputs in place, and may itself differentiate with respect to them, as a force field does.

The NumPy inputs are copied into tensors, and `torch.autograd.grad` gives the gradients, which go
back as NumPy arrays. For example, `torch_callback(lambda x: (x**2).sum())`, called on the NumPy
array [1.0, 3.0], returns a `LossResult` with the loss 10 and the gradient [2, 6].
"""

import contextlib
import dataclasses
import threading
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from types import ModuleType
from typing import Any, Self

import jax
import numpy as np
from jax.tree_util import PyTreeDef

from jaxlayers.host import arguments
from jaxlayers.host.host_call import host_call
from jaxlayers.host.result import LossResult, as_result
from jaxlayers.host.trees import PyTree, flatten_like

Argnums = int | Sequence[int] | None
# This alias stands for `torch.Tensor`, which cannot be imported here because PyTorch is optional.
Tensor = Any


def torch_callback(
    fn: Callable[..., PyTree], *, argnums: Argnums = None
) -> Callable[..., LossResult]:
    """Makes a callback for `memory_loss` from a PyTorch function, with autograd's gradient.

    Args:
        fn: Takes the inputs as pytrees of CPU tensors, with int32 widened to the int64 that
            PyTorch wants of labels. It returns a loss tensor, or a `LossResult` with no `grads`.
            The `.grad` of any parameters that it holds is left alone. Inputs in bfloat16 or
            float16 arrive as float32, and are cast back when they are passed to a module whose
            parameters all have that dtype. To use them with a bare 16-bit tensor, cast them.
        argnums: The inputs to differentiate; the others get no gradient. By default, all floating
            inputs. Set it to leave out an input, such as a target or a weight, for which PyTorch
            has no derivative.

    Returns:
        The callback.

    Examples:
        >>> import jax, jax.numpy as jnp, torch
        >>> import jaxlayers as jl
        >>> callback = jl.torch_callback(torch.nn.functional.cross_entropy)
        >>> print(jax.grad(lambda x: jl.memory_loss(callback, x, jnp.array([1])))(jnp.ones((1, 2))))
        [[ 0.5 -0.5]]
    """
    _import_torch()
    return TorchCallback(_TorchFunction(fn, argnums))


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
            `torch_callback`'s `fn` does, and returns a pytree of tensors like `out_like`. An
            `OrderedDict` fits a dict there, and a named result such as `x.max(1)` fits a tuple.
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

    function = _TorchFunction(module, argnums).for_inputs(arguments.flatten_inputs(inputs)[0])
    out_tree: PyTreeDef = jax.tree.structure(out_like)

    def forward(*inputs: PyTree) -> PyTree:
        try:
            result, _ = function(inputs, {})
        except RuntimeError:
            # Some code, such as `x.numpy()`, fails only while autograd is on, so the call is
            # retried with autograd off. The module is frozen, so running it again changes nothing,
            # and an error with any other cause is simply raised again.
            result, _ = function(inputs, {}, autograd=False)
        return _to_numpy(result)

    def vjp(cotangent: PyTree, *inputs: PyTree) -> PyTree:
        result, sources = function(inputs, {})
        outputs = flatten_like(result, out_tree)
        pairs = [
            (out, torch.tensor(weight, dtype=out.dtype, device=out.device))
            for out, weight in zip(outputs, out_tree.flatten_up_to(cotangent), strict=True)
            if weight is not None and getattr(out, "requires_grad", False)
        ]
        grads = _gradients(sources, *zip(*pairs, strict=True)) if pairs else None
        if grads is None:
            raise TypeError(
                "No output of the module has a gradient in PyTorch: it detaches them, calls "
                "autograd without create_graph=True, or argnums names no floating input. Put "
                "jax.lax.stop_gradient on the inputs if that is meant."
            )
        return grads

    return host_call(forward, *inputs, out_like=out_like, vjp=vjp, axis_name=axis_name)


@dataclasses.dataclass(frozen=True, eq=False)
class _TorchFunction:
    """Calls the user's PyTorch code on NumPy inputs.

    Attributes:
        fn: The user's function or module.
        argnums: The inputs to differentiate, or None for all.
        half_dtypes: The names of the 16-bit float dtypes that the inputs have in JAX. Such inputs
            reach the host as float32.
    """

    fn: Callable[..., PyTree]
    argnums: Argnums
    half_dtypes: frozenset[str] = frozenset()

    def for_inputs(self, leaves: Sequence[jax.Array]) -> Self:
        """Returns a copy whose `half_dtypes` are the 16-bit float dtypes found among `leaves`."""
        halves = frozenset(leaf.dtype.name for leaf in leaves) & {"bfloat16", "float16"}
        return dataclasses.replace(self, half_dtypes=halves)

    def __call__(
        self, inputs: tuple[PyTree, ...], state: Mapping[str, object], *, autograd: bool = True
    ) -> tuple[PyTree, PyTree]:
        """Calls `fn` on tensors made from `inputs`, and returns its result and the leaf tensors.

        The leaf tensors are the inputs as autograd tracks them, and the caller takes gradients with
        respect to them. They are arranged like the only input, or as a tuple with an item for each
        of several inputs. `state` holds keyword arguments for `fn`.
        """
        torch = _import_torch()
        chosen = np.arange(len(inputs))
        if self.argnums is not None:
            chosen = chosen[np.array(self.argnums, int, ndmin=1)]
        sources, tensors = [], []
        with torch.inference_mode(False), torch.set_grad_enabled(autograd):
            for path, array in jax.tree.leaves_with_path(inputs):
                wide = np.int64 if array.dtype == np.int32 else None
                source = torch.from_numpy(np.array(array, wide))
                source.requires_grad_(source.is_floating_point() and path[0].idx in chosen)
                sources.append(source)
                # Autograd forbids changing a leaf tensor in place, but allows it for a copy.
                tensors.append(source.clone() if source.requires_grad else source)
            tree: PyTreeDef = jax.tree.structure(inputs)
            with _casting_for_modules(self.half_dtypes):
                result = self.fn(*tree.unflatten(tensors), **state)
        arranged = tree.unflatten(sources)
        return result, arranged[0] if len(inputs) == 1 else arranged


@dataclasses.dataclass(frozen=True, eq=False)
class TorchCallback:
    """The callback that `torch_callback` returns."""

    function: _TorchFunction

    def for_inputs(self, leaves: Sequence[jax.Array]) -> Self:
        """Returns a copy of this callback that records which 16-bit float dtypes `leaves` have.

        Such inputs reach the host as float32, and must be cast back for a 16-bit PyTorch module.
        """
        return type(self)(self.function.for_inputs(leaves))

    def __call__(self, *inputs: PyTree, **state: object) -> LossResult:
        """Returns the loss, with its gradient if autograd has one."""
        returned, sources = self.function(inputs, state)
        loss, _, aux, count = as_result(returned, may_have_grads=False)
        grads = None
        if getattr(loss, "requires_grad", False):
            grads = _gradients(sources, [loss], [loss.new_ones(loss.shape)])
        return LossResult(_to_numpy(loss), grads, _to_numpy(aux), _to_numpy(count))


@contextlib.contextmanager
def _casting_for_modules(half_dtypes: frozenset[str]) -> Iterator[None]:
    """Within this context, casts the float32 arguments of 16-bit PyTorch modules to their dtype.

    The cast applies to a module whose floating parameters all have the same dtype, if that dtype is
    one of `half_dtypes`. The modules that the user's function calls cannot be known in advance, so
    a global forward hook inspects each module as it is called.
    """
    if not half_dtypes:
        yield
        return
    torch, thread = _import_torch(), threading.get_ident()
    halves = {getattr(torch, name) for name in half_dtypes}

    def has_float32(value: Any) -> bool:
        if type(value) in (tuple, list, dict):
            return any(map(has_float32, value.values() if isinstance(value, dict) else value))
        return isinstance(value, torch.Tensor) and value.dtype == torch.float32

    def narrow(value: Any, dtype: object) -> PyTree:
        # Containers are traversed by hand. `jax.tree.map` would sort a dict's keys, and would copy
        # even a container with nothing to cast, which the module may expect to fill in place.
        if not has_float32(value):
            return value
        if isinstance(value, dict):
            return {key: narrow(x, dtype) for key, x in value.items()}
        if isinstance(value, tuple | list):
            return type(value)(narrow(x, dtype) for x in value)
        return value.to(dtype)

    def cast(module: Any, args: tuple[Any, ...]) -> PyTree:
        # This is a global hook, which PyTorch runs before any module's call in any thread. Only the
        # calls in `thread`, which runs the user's function, may have their arguments cast.
        if threading.get_ident() != thread or not has_float32(args):
            return None
        dtypes = {weight.dtype for weight in module.parameters() if weight.is_floating_point()}
        if len(dtypes) != 1 or (dtype := dtypes.pop()) not in halves:
            return None
        return narrow(args, dtype)

    with torch.nn.modules.module.register_module_forward_pre_hook(cast):
        try:
            yield
        except (RuntimeError, ValueError) as error:
            error.add_note(
                "16-bit inputs arrive as float32, and are cast back only as positional arguments "
                "of a 16-bit module. If that is the cause, cast them, as in x.bfloat16()."
            )
            raise


def _import_torch() -> ModuleType:
    try:
        import torch
    except ImportError as error:
        raise ImportError("This needs PyTorch: pip install 'jaxlayers[torch]'") from error
    return torch


def _to_numpy(tree: PyTree) -> PyTree:
    """Replaces each tensor by a dense NumPy array, also in containers that JAX does not know."""
    torch = _import_torch()

    def convert(value: Any) -> PyTree:
        # `jax.tree.map` treats a subclass of OrderedDict as a leaf, and would miss the tensors in
        # it. So mappings become plain dicts.
        if isinstance(value, Mapping):
            return _to_numpy(dict(value))
        if type(value).__module__ == "torch.return_types":
            return type(value)(_to_numpy(tuple(value)))
        if not isinstance(value, torch.Tensor):
            return value
        dense = value.detach().to_dense()
        return (dense.float() if dense.dtype == torch.bfloat16 else dense).numpy(force=True)

    return jax.tree.map(convert, tree)


def _gradients(sources: PyTree, outputs: Sequence[Tensor], cotangents: Sequence[Tensor]) -> PyTree:
    """Backpropagates `cotangents` from `outputs` to the pytree of tensors `sources`.

    Returns a pytree like `sources`, with a NumPy gradient or None for each tensor. If no tensor in
    `sources` requires a gradient, returns None.
    """
    wanted = [source for source in jax.tree.leaves(sources) if source.requires_grad]
    if not wanted:
        return None
    grads = iter(_import_torch().autograd.grad(outputs, wanted, cotangents, allow_unused=True))
    return jax.tree.map(lambda x: _to_numpy(next(grads)) if x.requires_grad else None, sources)
