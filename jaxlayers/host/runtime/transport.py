"""Transports: the ways in which a compiled program calls a function on the host.

A host function takes a list of NumPy inputs and fills a list of NumPy outputs. A transport takes
such a function, its output types, JAX inputs and whether the call is an effect, and returns JAX
outputs. `in_place` is the fast one for a CPU, and `portable` works on every platform.

For example, if `double` sets `outputs[0][...] = 2 * inputs[0]`, and `x` is the JAX array [1, 3]:

    in_place(double, (jax.ShapeDtypeStruct((2,), x.dtype),), [x], False)

returns one JAX array, [2, 6], which `double` wrote straight into XLA's buffer.
"""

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

from jaxlayers import compat

T = TypeVar("T")
_Array = TypeVar("_Array", np.ndarray, jax.Array)
Types = tuple[jax.ShapeDtypeStruct, ...]
HostFunction = Callable[[Sequence[np.ndarray], Sequence[np.ndarray]], None]
Transport = Callable[[HostFunction, Types, Sequence[jax.Array], bool], Sequence[jax.Array]]


class CallbackError(Exception):
    """A callback's failure. The message holds the traceback, because XLA passes on only text."""


@dataclasses.dataclass(frozen=True)
class HostContext:
    """The thread-local JAX settings that a callback needs, in a form that can be pickled.

    Attributes:
        x64: Whether the caller has enabled 64-bit types.
        device: The default device for JAX code in the callback. "cpu" means the usual CPU, and None
            changes nothing. "spare" means `compat.device_for_callbacks()`, a CPU device with its
            own threads, which avoids a deadlock when all the usual ones are waiting for callbacks.
    """

    x64: bool
    device: Literal["spare", "cpu"] | None

    @classmethod
    def current(cls) -> Self:
        """Returns this thread's x64 flag and default device, for an executor's workers to adopt."""
        x64, device = jax.enable_x64.value, jax.default_device.value
        if getattr(device, "platform", device) != "cpu":
            return cls(x64, None)
        # Inside a callback from an accelerator, JAX makes the CPU the default device, but only on
        # the callback's own thread. The setting is recorded so that other threads can adopt it.
        return cls(x64, "spare" if device is compat.device_for_callbacks() else "cpu")

    def run(self, function: Callable[..., T], *arguments: object) -> T:
        """Calls `function` with this object's x64 flag and default device, and no JAX mesh set."""
        has_mesh = not jax.sharding.get_abstract_mesh().empty
        device = compat.device_for_callbacks() if self.device == "spare" else self.device
        with (
            jax.enable_x64(self.x64),
            jax.set_mesh(None) if has_mesh else _NOTHING,
            _NOTHING if device is None else jax.default_device(device),
        ):
            return function(*arguments)


_NOTHING = contextlib.nullcontext()


def with_context(function: HostFunction, *, on_cpu: bool) -> HostFunction:
    """Wraps a callback so that it keeps the caller's x64 setting on whichever thread runs it.

    Any exception in the callback is raised as a `CallbackError` that holds its traceback.
    """
    context = HostContext(
        jax.enable_x64.value, "spare" if on_cpu and compat.device_for_callbacks() else None
    )

    def run(inputs: Sequence[np.ndarray], outputs: Sequence[np.ndarray]) -> None:
        try:
            context.run(function, inputs, outputs)
        except BaseException:
            report = traceback.format_exc()
        else:
            return
        # The error is raised outside the `except` block, so that it does not keep the original
        # exception alive. That exception's stack frames hold views of XLA's buffers.
        raise failure(f"A host callback failed.\n{report}")

    return run


def failure(report: str) -> CallbackError:
    """Returns the exception to raise into XLA, and stops JAX from reporting it again at exit."""
    compat.run_at_exit_before_jax(forget_failure)
    return CallbackError(report)


def forget_failure() -> None:
    """Stops JAX from raising a callback's exception again, as it would at exit."""
    try:
        jax.effects_barrier()
    except Exception as error:
        if CallbackError.__name__ not in repr(error):
            raise
        compat.clear_failed_callbacks()


def in_place(
    function: HostFunction, types: Types, inputs: Sequence[jax.Array], effectful: bool
) -> Sequence[jax.Array]:
    """Calls `function` once for each CPU device, and lets it write straight into XLA's buffers."""

    def run(_: object, outputs: Sequence[Buffer], *buffers: Buffer) -> None:
        # The inputs are copied out of XLA's buffers, because a callback may keep them after it
        # returns, and native code may write to them in spite of a read-only flag.
        function([np.asarray(x).copy() for x in buffers], [np.asarray(out) for out in outputs])

    return buffer_callback(run, types, has_side_effect=effectful)(*inputs)


def portable(
    function: HostFunction, types: Types, inputs: Sequence[jax.Array], effectful: bool
) -> Sequence[jax.Array]:
    """Calls the NumPy `function` from compiled code on any platform, through a JAX callback.

    Outside `shard_map`, `function` runs only once, however many devices the program uses.
    """
    # Three workarounds change the arrays on their way to and from the host:
    # - A 64-bit array is sent as uint32 words, because JAX would narrow it to 32 bits on a thread
    #   that has not enabled x64.
    # - Empty arrays are not sent, because inside shard_map they crash the compiler of JAX 0.11.2.
    # - Results are flattened, because on a TPU they must all have the same rank.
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
