"""The ways in which a compiled computation reaches a function on the host."""

import atexit
import contextlib
import dataclasses
import traceback
from collections.abc import Callable, Sequence
from typing import Self, TypeVar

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
    """What JAX code in a callback needs of its thread: the caller's precision, and no mesh."""

    x64: bool
    own_device: bool

    @classmethod
    def current(cls) -> Self:
        """Returns the context of this thread, for another that works on its behalf."""
        device = jax.default_device.value
        return cls(jax.enable_x64.value, device is not None and device is device_for_callbacks())

    def run(self, function: Callable[..., T], *arguments: object) -> T:
        """Calls `function` in this context."""
        has_mesh = not jax.sharding.get_abstract_mesh().empty
        with (
            jax.enable_x64(self.x64),
            jax.set_mesh(None) if has_mesh else _NOTHING,
            jax.default_device(device_for_callbacks()) if self.own_device else _NOTHING,
        ):
            return function(*arguments)


_NOTHING = contextlib.nullcontext()


def with_context(function: HostFunction, *, on_cpu: bool) -> HostFunction:
    """Returns `function` made ready to be called by XLA, on whichever thread."""
    context = HostContext(jax.enable_x64.value, on_cpu and device_for_callbacks() is not None)

    def run(inputs: Sequence[np.ndarray], outputs: Sequence[np.ndarray]) -> None:
        try:
            context.run(function, inputs, outputs)
        except BaseException:
            report = traceback.format_exc()
        else:
            return
        # Raised out here to let go of the frames, which hold views of XLA's output buffers.
        raise failure(f"A host callback failed.\n{report}")

    return run


def failure(report: str) -> CallbackError:
    """Returns the exception to raise into XLA, and sees that it is not reported twice."""
    # Exit handlers run in reverse, so this one precedes JAX's.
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
    """Writes straight into XLA's buffers. It needs a CPU, and runs on every device."""

    def run(_: object, outputs: Sequence[Buffer], *buffers: Buffer) -> None:
        # Copies, since a callback may keep its inputs, and native code ignores the read-only flag.
        function([np.asarray(x).copy() for x in buffers], [np.asarray(out) for out in outputs])

    return buffer_callback(run, types, has_side_effect=effectful)(*inputs)


def portable(
    function: HostFunction, types: Types, inputs: Sequence[jax.Array], effectful: bool
) -> Sequence[jax.Array]:
    """Works on any platform. Outside `shard_map` it runs once, however many devices there are."""
    # JAX narrows 64-bit values on a thread that has not enabled x64, so they travel as words.
    # Inside shard_map, an empty array crashes the compiler of JAX 0.11.2, so none travels; and a
    # TPU's results must all have the rank of the first, so they travel flat.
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
