"""Transports: the ways in which a compiled program calls a function on the host.

A host function takes a list of NumPy inputs and fills a list of NumPy outputs. A transport takes
such a function, its output types, JAX inputs and whether the call is an effect, and returns JAX
outputs. `in_place` is the fast one for a CPU, and `portable` works on every platform.
"""

import atexit
import contextlib
import dataclasses
import traceback
from collections.abc import Callable, Sequence
from typing import Literal, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import io_callback
from jax.experimental.buffer_callback import Buffer, buffer_callback

from jaxlayers.compat import clear_failed_callbacks, device_for_callbacks

T = TypeVar("T")
_Array = TypeVar("_Array", np.ndarray, jax.Array)
Types = tuple[jax.ShapeDtypeStruct, ...]
HostFunction = Callable[[Sequence[np.ndarray], Sequence[np.ndarray]], None]
Transport = Callable[[HostFunction, Types, Sequence[jax.Array], bool], Sequence[jax.Array]]


class CallbackError(Exception):
    """Carries a whole traceback as its message, because XLA passes on nothing but text."""


@dataclasses.dataclass(frozen=True)
class HostContext:
    """The thread-local JAX settings that a callback needs, in a form that can be pickled.

    Attributes:
        x64: Whether the caller has enabled 64-bit types.
        device: The default device for JAX code in the callback, which must not be one that is
            waiting for the callback. "spare" is `device_for_callbacks()`, and None changes nothing.
    """

    x64: bool
    device: Literal["spare", "cpu"] | None

    @classmethod
    def current(cls) -> Self:
        """Returns the context of this thread, for an executor's threads or processes to adopt."""
        x64, device = jax.enable_x64.value, jax.default_device.value
        if getattr(device, "platform", device) != "cpu":
            return cls(x64, None)
        # JAX makes the CPU the default inside a callback from an accelerator, on that thread alone.
        return cls(x64, "spare" if device is device_for_callbacks() else "cpu")

    def run(self, function: Callable[..., T], *arguments: object) -> T:
        """Calls `function` with these settings, and with no mesh."""
        has_mesh = not jax.sharding.get_abstract_mesh().empty
        device = device_for_callbacks() if self.device == "spare" else self.device
        with (
            jax.enable_x64(self.x64),
            jax.set_mesh(None) if has_mesh else _NOTHING,
            _NOTHING if device is None else jax.default_device(device),
        ):
            return function(*arguments)


_NOTHING = contextlib.nullcontext()


def with_context(function: HostFunction, *, on_cpu: bool) -> HostFunction:
    """Wraps `function` to run with this thread's JAX settings, and to raise `CallbackError`."""
    context = HostContext(
        jax.enable_x64.value, "spare" if on_cpu and device_for_callbacks() else None
    )

    def run(inputs: Sequence[np.ndarray], outputs: Sequence[np.ndarray]) -> None:
        try:
            context.run(function, inputs, outputs)
        except BaseException:
            report = traceback.format_exc()
        else:
            return
        # Raising outside the `except` block frees the frames, which hold views of XLA's buffers.
        raise failure(f"A host callback failed.\n{report}")

    return run


def failure(report: str) -> CallbackError:
    """Returns the exception to raise into XLA, and stops JAX from reporting it again at exit."""
    # Exit handlers run last in, first out. Registering anew makes this one run before JAX's own.
    atexit.unregister(forget_failure)
    atexit.register(forget_failure)
    return CallbackError(report)


def forget_failure() -> None:
    """Stops JAX from raising a callback's exception again, as it would at exit."""
    try:
        jax.effects_barrier()
    except Exception as error:
        if CallbackError.__name__ not in repr(error):
            raise
        clear_failed_callbacks()


def in_place(
    function: HostFunction, types: Types, inputs: Sequence[jax.Array], effectful: bool
) -> Sequence[jax.Array]:
    """Calls `function` once for each CPU device, and lets it write straight into XLA's buffers."""

    def run(_: object, outputs: Sequence[Buffer], *buffers: Buffer) -> None:
        # Inputs are copied, since a callback may keep them and native code ignores read-only flags.
        function([np.asarray(x).copy() for x in buffers], [np.asarray(out) for out in outputs])

    return buffer_callback(run, types, has_side_effect=effectful)(*inputs)


def portable(
    function: HostFunction, types: Types, inputs: Sequence[jax.Array], effectful: bool
) -> Sequence[jax.Array]:
    """Calls `function` on any platform. Outside `shard_map`, it is called once for all devices."""
    # JAX narrows 64-bit values on a thread that has not enabled x64, so each is sent as uint32s.
    # Empty arrays are not sent, because inside shard_map they crash the compiler of JAX 0.11.2.
    # Results come back flat, because on a TPU they must all have the same rank.
    given = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in inputs]

    def run(*arrays: jax.Array) -> list[np.ndarray]:
        arrived = iter(arrays)
        whole = [
            _from_words(next(arrived), x.dtype) if x.size else np.empty(x.shape, x.dtype)
            for x in given
        ]
        outputs = [np.empty(like.shape, like.dtype) for like in types]
        function(whole, outputs)
        return [_words(out).reshape(-1) for out in outputs if out.size]

    sent = [_words(x) for x in inputs if x.size]
    expected = [
        jax.eval_shape(lambda x: _words(x).reshape(-1), like) for like in types if like.size
    ]
    received = iter((io_callback if effectful else jax.pure_callback)(run, expected, *sent))

    def receive(like: jax.ShapeDtypeStruct) -> jax.Array:
        if not like.size:
            return jnp.zeros(like.shape, like.dtype)
        flat = next(received)
        return (flat.view(like.dtype) if _is_wide(like.dtype) else flat).reshape(like.shape)

    return [receive(like) for like in types]


def _is_wide(dtype: np.dtype) -> bool:
    return dtype.name in ("float64", "int64", "uint64", "complex128")


def _words(x: _Array) -> _Array:
    return x[..., None].view(np.uint32) if _is_wide(x.dtype) else x


def _from_words(x: jax.Array, dtype: np.dtype) -> np.ndarray:
    array = np.array(x, order="C")
    return array.view(dtype)[..., 0] if _is_wide(dtype) else array
