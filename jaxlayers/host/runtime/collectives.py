"""Host calls for programs on several devices, which must all fail if a callback fails on one.

The functions here build transports. A transport, defined in `transport.py`, is a function that
calls a NumPy function from a compiled program. Each device catches its callback's exception and
returns a flag, and the flags are summed over the devices. For example, if the callback raises on
the third of four devices, the flags are [0, 0, 1, 0]. Every device sees the sum 1, and raises.
"""

from collections.abc import Hashable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxlayers.host.runtime.transport import (
    CallbackError,
    HostFunction,
    Transport,
    Types,
    failure,
    in_place,
)


def failing_together(send: Transport, alarm: Transport, axes: tuple[Hashable, ...]) -> Transport:
    """Wraps the host call `send`, so that an exception on one device is raised on all of `axes`.

    A device that fails alone leaves the others waiting for it in their next collective, until XLA
    aborts the process. So the exception becomes a flag that is summed over the devices. If the flag
    is set, each device makes a second host call, through `alarm`, that raises the exception.
    """

    def call(
        function: HostFunction, types: Types, inputs: Sequence[jax.Array], effectful: bool
    ) -> Sequence[jax.Array]:
        report = "A host callback failed in another process, which has the cause."

        def attempt(inputs: Sequence[np.ndarray], outputs: Sequence[np.ndarray]) -> None:
            nonlocal report
            try:
                function(inputs, outputs[1:])
                outputs[0][...] = 0
            except CallbackError as error:
                report = str(error)
                outputs[0][...] = 1

        def fail(*_: object) -> None:
            raise failure(report)

        flag = jax.ShapeDtypeStruct((), jnp.int32)
        failures, *outputs = send(attempt, (flag, *types), inputs, effectful)
        return jax.lax.cond(
            jax.lax.psum(failures, axes) > 0,
            lambda: list(alarm(fail, types, [failures], effectful)),
            lambda: outputs,
        )

    return call


def from_first_device(devices: int) -> Transport:
    """Returns a way to call a host function that runs on only the first of several CPU devices.

    The host function gets unsharded arrays, and its results are broadcast to all devices.
    `jax.pure_callback` does the same, but with it the other devices hang if the callback raises. In
    JAX 0.10, `pure_callback` also deadlocks on large inputs, because it copies them on a thread
    pool whose threads are all taken by the waiting devices.
    """
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.empty:
        mesh = jax.sharding.AbstractMesh((devices,), ("devices",), (jax.sharding.AxisType.Auto,))

    def call(
        function: HostFunction, types: Types, inputs: Sequence[jax.Array], effectful: bool
    ) -> Sequence[jax.Array]:
        def on_each(*whole: jax.Array) -> Sequence[jax.Array]:
            send = failing_together(_broadcast_from_first, in_place, mesh.axis_names)
            return send(function, types, whole, effectful)

        mapped = jax.shard_map(
            on_each, mesh=mesh, in_specs=jax.P(), out_specs=jax.P(), check_vma=False
        )
        return mapped(*inputs)

    return call


def _broadcast_from_first(
    function: HostFunction, types: Types, inputs: Sequence[jax.Array], effectful: bool
) -> Sequence[jax.Array]:
    axes = jax.sharding.get_abstract_mesh().axis_names
    outputs = jax.lax.cond(
        jax.lax.axis_index(axes) == 0,
        lambda: list(in_place(function, types, inputs, effectful)),
        lambda: [jnp.zeros(like.shape, like.dtype) for like in types],
    )
    sums = jax.lax.psum(outputs, axes)
    return [total.astype(like.dtype) for total, like in zip(sums, types, strict=True)]
