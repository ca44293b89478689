"""A primitive that runs a NumPy function on the host, under any of JAX's transformations.

JAX's own callbacks each suit one situation, and which one applies is known only when the
computation is lowered. The primitive defers the choice until then; see `transport`.
"""

import dataclasses
import functools
from collections.abc import Hashable, Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import io_callback
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.sharding import ManualAxisType

from jaxlayers.compat import device_for_callbacks
from jaxlayers.loss import transport
from jaxlayers.loss.collectives import failing_together, from_first_device
from jaxlayers.loss.lending import in_place_lending
from jaxlayers.loss.transport import HostFunction, Types

_host_call_p = Primitive("memory_loss_callback")
_host_call_p.multiple_results = True


def host_call(
    function: HostFunction,
    types: Types,
    inputs: Sequence[jax.Array],
    *,
    effectful: bool,
    axis_name: Hashable | None,
) -> list[jax.Array]:
    """Returns the arrays that `function(inputs, outputs)` fills on the host.

    Args:
        function: A hashable function. It must not keep its outputs.
        types: The outputs' shapes and dtypes.
        inputs: Arrays.
        effectful: Whether the call must be neither dropped nor repeated.
        axis_name: The axes whose devices all fail when the function raises on one.
    """
    axes = axis_name if isinstance(axis_name, tuple) else () if axis_name is None else (axis_name,)
    return _host_call_p.bind(
        *inputs, function=function, types=types, effectful=effectful, axes=axes
    )


@_host_call_p.def_impl
def _run_eagerly(*inputs: Any, function: HostFunction, types: Types, **params: Any) -> Any:
    if not all(getattr(x, "is_fully_addressable", True) for x in inputs):
        with jax.disable_jit(False):
            return _run_compiled(*inputs, function=function, types=types, **params)
    # Nothing is compiled, so a new lambda at each step is free and exceptions stay themselves.
    outputs = [np.empty(like.shape, like.dtype) for like in types]
    function([np.array(x) for x in inputs], outputs)
    return [jnp.asarray(out) for out in outputs]


_run_compiled = jax.jit(
    _host_call_p.bind, static_argnames=("function", "types", "effectful", "axes")
)


@functools.cache
def _io_effects() -> Any:
    """Returns the effects of `io_callback`, which JAX's transformations know but do not export."""
    return jax.make_jaxpr(lambda: io_callback(print, None))().effects


@_host_call_p.def_effectful_abstract_eval
def _abstract_eval(*inputs: Any, types: Types, effectful: bool, **_: Any) -> Any:
    # Inside shard_map, the results differ between devices wherever any input does.
    varying = frozenset().union(*(x.manual_axis_type.varying for x in inputs))
    meshes = [x.sharding.mesh for x in inputs if not x.sharding.mesh.empty]
    mesh = meshes[0] if meshes else jax.sharding.get_abstract_mesh()
    outputs = [
        jax.core.ShapedArray(
            like.shape,
            like.dtype,
            sharding=jax.NamedSharding(mesh, jax.P()),
            manual_axis_type=ManualAxisType(varying=varying),
        )
        for like in types
    ]
    return outputs, _io_effects() if effectful else frozenset()


def _refuse_derivative(*_: Any, **__: Any) -> NoReturn:
    raise TypeError(
        "memory_loss cannot take a second derivative through a host callback, which gives only "
        "the first. Write the callback in JAX and pass gradient='autodiff', or put "
        "jax.lax.stop_gradient on its inputs."
    )


@dataclasses.dataclass(frozen=True)
class _Mapped:
    """Calls `function` for each row of the `mapped` inputs, in one visit to the host."""

    function: HostFunction
    mapped: tuple[bool, ...]

    def __call__(self, inputs: Sequence[np.ndarray], outputs: Sequence[np.ndarray]) -> None:
        for row in range(len(outputs[0])):
            self.function(
                [x[row, ...] if m else x for x, m in zip(inputs, self.mapped, strict=True)],
                [out[row, ...] for out in outputs],
            )


def _batch(
    inputs: Sequence[jax.Array],
    axes: Sequence[int | None],
    /,
    *,
    function: HostFunction,
    types: Types,
    **params: Any,
) -> Any:
    mapped = tuple(axis is not None for axis in axes)
    inputs = [x if a is None else jnp.moveaxis(x, a, 0) for x, a in zip(inputs, axes, strict=True)]
    rows = len(inputs[mapped.index(True)])
    outputs = _host_call_p.bind(
        *inputs,
        function=_Mapped(function, mapped),
        types=tuple(jax.ShapeDtypeStruct((rows, *like.shape), like.dtype) for like in types),
        **params,
    )
    return outputs, [0] * len(outputs)


def _lower(
    ctx: Any,
    *inputs: Any,
    function: HostFunction,
    types: Types,
    effectful: bool,
    axes: tuple[Hashable, ...],
) -> Any:
    context = ctx.module_context.axis_context
    on_cpu = tuple(ctx.module_context.platforms) == ("cpu",)
    call: Any
    if isinstance(context, mlir.SPMDAxisContext):
        whole_mesh = context.manual_axes == frozenset(context.mesh.axis_names)
        send = transport.in_place if on_cpu and whole_mesh else transport.portable
        # An axis of vmap has no devices to warn.
        axes = tuple(axis for axis in axes if axis in context.manual_axes)
        call = failing_together(send, send, axes) if axes else send
    elif not on_cpu:
        call = transport.portable
    elif context.num_devices == 1:
        call = in_place_lending
    else:
        call = from_first_device(context.num_devices)
        # It may bring a mesh of its own, so the types must not name another.
        ctx = ctx.replace(avals_in=[jax.core.ShapedArray(x.shape, x.dtype) for x in ctx.avals_in])
    guarded = transport.with_context(function, device_for_callbacks() if on_cpu else None)
    rule = mlir.lower_fun(lambda *xs: call(guarded, types, xs, effectful), multiple_results=True)
    return rule(ctx, *inputs)


ad.primitive_jvps[_host_call_p] = _refuse_derivative
batching.primitive_batchers[_host_call_p] = _batch
# A TPU gives each callback a channel of its own, so two calls cannot share one lowering.
mlir.register_lowering(_host_call_p, _lower, cacheable=False)
