"""A primitive that runs a NumPy function on the host, under any of JAX's transformations.

Which of JAX's own callback mechanisms is best depends on the platform and the number of devices,
and those are known only when the program is lowered. So this primitive stands for the call until
lowering, when `_lower` picks a mechanism from `transport.py` or `collectives.py`. Outside `jit` the
function is called directly, and under `vmap` it is called for each row. For example, this doubles
`x` on the host:

    def double(inputs, outputs):
        outputs[0][...] = 2 * inputs[0]

    types = (jax.ShapeDtypeStruct(x.shape, x.dtype),)
    (y,) = on_host(double, types, [x], effectful=False, axis_name=None)
"""

import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple, NoReturn, Protocol, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Effect, Primitive
from jax.extend.mlir import ir
from jax.interpreters import ad, batching, mlir
from jax.sharding import ManualAxisType

from jaxlayers import compat
from jaxlayers.common.eager import run_compiled
from jaxlayers.host.runtime import placement, transport
from jaxlayers.host.runtime.collectives import failing_together, from_first_device
from jaxlayers.host.runtime.transport import HostFunction, Transport, Types

_host_call_p = Primitive("host_callback")
_host_call_p.multiple_results = True

_EFFECT = (
    "memory_loss or host_call with user_state. jax.checkpoint would repeat the call, and change "
    "the state twice. Move the call out of the checkpointed function, or bind a state that it only "
    "reads with functools.partial"
)


class _Transpose(NamedTuple):
    """The transpose of a host call that is linear in all but its first `fixed` inputs.

    `function` computes the transpose on the host. `effectful` says that JAX must neither drop nor
    repeat the call of `function`.
    """

    function: HostFunction
    fixed: int
    effectful: bool


def on_host(
    function: HostFunction,
    types: Types,
    inputs: Sequence[jax.Array],
    *,
    effectful: bool,
    axis_name: Hashable | None,
) -> list[jax.Array]:
    """Returns the arrays that `function(inputs, outputs)` fills on the host.

    Args:
        function: A hashable function that writes into the NumPy arrays `outputs`. It must not keep
            references to them, because they may be views of XLA's buffers.
        types: The outputs' shapes and dtypes.
        inputs: Arrays.
        effectful: Whether the call must be neither dropped nor repeated.
        axis_name: The mesh axes whose devices must all fail if the function raises on any of them.
    """
    return _host_call_p.bind(
        *inputs,
        function=function,
        types=types,
        effectful=effectful,
        axes=_as_tuple(axis_name),
        transpose=None,
    )


def linear_on_host(
    function: HostFunction,
    transpose: HostFunction,
    types: Types,
    inputs: Sequence[jax.Array],
    tangents: Sequence[jax.Array],
    *,
    effectful: bool,
    axis_name: Hashable | None,
) -> list[jax.Array]:
    """Runs on the host a NumPy function of `(*inputs, *tangents)` that is linear in the tangents.

    Reverse mode calls `transpose` instead, on the inputs and the cotangents. `effectful` says that
    JAX must neither drop nor repeat that call of `transpose`. `on_host` describes the other
    arguments.
    """
    return _host_call_p.bind(
        *inputs,
        *tangents,
        function=function,
        types=types,
        effectful=False,
        axes=_as_tuple(axis_name),
        transpose=_Transpose(transpose, len(inputs), effectful),
    )


def _as_tuple(axis_name: Hashable | None) -> tuple[Hashable, ...]:
    return axis_name if isinstance(axis_name, tuple) else () if axis_name is None else (axis_name,)


@_host_call_p.def_impl
def _run_eagerly(
    *inputs: jax.Array, function: HostFunction, types: Types, **params: object
) -> list[jax.Array]:
    if not all(getattr(x, "is_fully_addressable", True) for x in inputs):
        return run_compiled(_host_call_p, *inputs, function=function, types=types, **params)
    # Outside `jit`, the function is called directly. So a user who passes a new lambda at each step
    # causes no compilation, and an exception keeps its Python type.
    outputs = [np.empty(like.shape, like.dtype) for like in types]
    function([np.array(x) for x in inputs], outputs)
    return [jnp.asarray(out) for out in outputs]


@_host_call_p.def_effectful_abstract_eval
def _abstract_eval(
    *inputs: jax.core.ShapedArray, types: Types, effectful: bool, **_: object
) -> tuple[list[jax.core.ShapedArray], frozenset[Effect]]:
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
    return outputs, compat.io_effects(_EFFECT) if effectful else frozenset()


def _refuse_derivative(*_: object, **__: object) -> NoReturn:
    raise TypeError(
        "JAX cannot take a second derivative through a host callback, which gives only the first. "
        "Write the callback in JAX (for memory_loss, pass gradient='autodiff'), or put "
        "jax.lax.stop_gradient on its inputs."
    )


def _transpose(
    cotangents: Sequence[jax.Array | ad.Zero],
    *operands: Any,
    transpose: _Transpose,
    axes: tuple[Hashable, ...],
    **_: object,
) -> list[jax.Array | None]:
    inputs, tangents = operands[: transpose.fixed], operands[transpose.fixed :]
    if all(isinstance(cotangent, ad.Zero) for cotangent in cotangents):
        return [None] * len(operands)
    avals = [x.aval if ad.is_undefined_primal(x) else jax.typeof(x) for x in tangents]
    grads = on_host(
        transpose.function,
        tuple(jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in avals),
        [*inputs, *map(ad.instantiate_zeros, cotangents)],
        effectful=transpose.effectful,
        axis_name=axes,
    )
    return [None] * len(inputs) + [
        placement.like(grad, tangent.aval) if ad.is_undefined_primal(tangent) else None
        for grad, tangent in zip(grads, tangents, strict=True)
    ]


@dataclasses.dataclass(frozen=True)
class _Mapped:
    """The `vmap` of a host function: one host call that loops over `rows` rows.

    `mapped` says which inputs have a leading axis of rows. Each row gets the other inputs whole.
    """

    function: HostFunction
    mapped: tuple[bool, ...]
    rows: int

    def __call__(self, inputs: Sequence[np.ndarray], outputs: Sequence[np.ndarray]) -> None:
        for row in range(self.rows):
            self.function(
                [x[row, ...] if m else x for x, m in zip(inputs, self.mapped, strict=True)],
                [out[row, ...] for out in outputs],
            )


class _VmapAxis(Protocol):
    """What JAX tells a batching rule about the mapped axis."""

    size: int
    explicit_mesh_axis: Hashable | None


def _batch(
    axis: _VmapAxis,
    inputs: Sequence[jax.Array],
    dims: Sequence[int | None],
    /,
    *,
    function: HostFunction,
    types: Types,
    transpose: _Transpose | None,
    **params: object,
) -> tuple[list[jax.Array], list[int | None]]:
    if all(dim is None for dim in dims):
        outputs = _host_call_p.bind(
            *inputs, function=function, types=types, transpose=transpose, **params
        )
        return outputs, [None] * len(outputs)
    fixed = len(inputs) if transpose is None else transpose.fixed
    # The inputs from index `fixed` on are tangents, in which the call is linear. A tangent that
    # `vmap` does not map is broadcast along the mapped axis anyway, because every example
    # contributes to its gradient. The transpose of the broadcast then sums those contributions.
    mapped = tuple(dim is not None or i >= fixed for i, dim in enumerate(dims))
    inputs = [
        batching.bdim_at_front(x, dim, axis.size, axis.explicit_mesh_axis) if is_mapped else x
        for x, dim, is_mapped in zip(inputs, dims, mapped, strict=True)
    ]
    if transpose is not None:
        backward = _Mapped(transpose.function, mapped[:fixed] + (True,) * len(types), axis.size)
        transpose = transpose._replace(function=backward)
    outputs = _host_call_p.bind(
        *inputs,
        function=_Mapped(function, mapped, axis.size),
        types=tuple(jax.ShapeDtypeStruct((axis.size, *like.shape), like.dtype) for like in types),
        transpose=transpose,
        **params,
    )
    first = inputs[mapped.index(True)]
    if axis.explicit_mesh_axis is not None:
        rows = jax.typeof(first).sharding.update(spec=jax.P(axis.explicit_mesh_axis))
        outputs = [placement.reshard(out, rows) for out in outputs]
    elif transpose is None:
        outputs = [compat.shard_like(out, first, 1) for out in outputs]
    return outputs, [0] * len(outputs)


def _lower(
    ctx: mlir.LoweringRuleContext,
    *inputs: ir.Value,
    function: HostFunction,
    types: Types,
    effectful: bool,
    axes: tuple[Hashable, ...],
    transpose: _Transpose | None,
) -> Sequence[ir.Value]:
    context = compat.axis_context(ctx)
    on_cpu = compat.platforms(ctx) == ("cpu",)
    call: Transport
    if isinstance(context, mlir.SPMDAxisContext):
        whole_mesh = context.manual_axes == frozenset(context.mesh.axis_names)
        send = transport.in_place if on_cpu and whole_mesh else transport.portable
        # A callback's exception must be raised on all devices along each mesh axis in `axes`. Names
        # of `vmap` axes are removed from `axes`, since such an axis involves no other device.
        axes = tuple(axis for axis in axes if axis in context.manual_axes)
        call = failing_together(send, send, axes) if axes else send
    elif not on_cpu:
        call = transport.portable
    elif context.num_devices == 1:
        call = transport.in_place
    else:
        call = from_first_device(context.num_devices)
        # `from_first_device` runs the callback on the first of several CPU devices, in a
        # `shard_map` over a mesh that it may create itself. The inputs' types could name a
        # different mesh, which would conflict, so only their shapes and dtypes are kept.
        avals = cast(Sequence[jax.core.ShapedArray], ctx.avals_in)
        ctx = ctx.replace(avals_in=[jax.core.ShapedArray(x.shape, x.dtype) for x in avals])
    guarded = transport.with_context(function, on_cpu=on_cpu)
    rule = mlir.lower_fun(lambda *xs: call(guarded, types, xs, effectful), multiple_results=True)
    return rule(ctx, *inputs)


ad.primitive_jvps[_host_call_p] = _refuse_derivative
ad.primitive_transposes[_host_call_p] = _transpose
batching.fancy_primitive_batchers[_host_call_p] = _batch
# The lowering is not cached, because on a TPU each callback needs its own channel to the host, so
# two calls cannot share one lowering.
mlir.register_lowering(_host_call_p, _lower, cacheable=False)
