"""The ways in which a compiled computation reaches a function on the host."""

import atexit
import contextlib
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import io_callback
from jax.experimental.buffer_callback import buffer_callback

Types = tuple[jax.ShapeDtypeStruct, ...]
HostFunction = Callable[[Sequence[np.ndarray], Sequence[np.ndarray]], None]
Transport = Callable[[HostFunction, Types, Sequence[jax.Array], bool], Sequence[jax.Array]]


class CallbackError(Exception):
    """Carries a whole traceback as its message, because XLA passes on nothing but text."""


def with_context(function: HostFunction, device: Any) -> HostFunction:
    """Returns `function` made ready to be called by XLA, with `device` as JAX's default."""
    x64 = jax.enable_x64.value

    def run(inputs: Sequence[np.ndarray], outputs: Sequence[np.ndarray]) -> None:
        try:
            # JAX code in a callback gets the caller's precision and no mesh, on whichever thread.
            has_mesh = not jax.sharding.get_abstract_mesh().empty
            with (
                jax.enable_x64(x64),
                jax.set_mesh(None) if has_mesh else contextlib.nullcontext(),
                contextlib.nullcontext() if device is None else jax.default_device(device),
            ):
                function(inputs, outputs)
        except BaseException:
            report = traceback.format_exc()
        else:
            return
        # Raised out here to let go of the frames, which hold views of XLA's output buffers.
        raise failure(f"The callback of memory_loss failed.\n{report}")

    return run


def failure(report: str) -> CallbackError:
    """Returns the exception to raise into XLA, and sees that it is not reported twice."""
    # Exit handlers run in reverse, so this one precedes JAX's.
    atexit.unregister(forget_failure)
    atexit.register(forget_failure)
    return CallbackError(report)


def forget_failure() -> None:
    """Stops JAX from raising a callback's exception again, as it would at exit.

    JAX remembers the outcome of each device's last computation with a callback, so a harmless one
    takes its place.
    """
    try:
        jax.effects_barrier()
    except Exception as error:
        if CallbackError.__name__ not in repr(error):
            raise
        with jax.set_mesh(None):
            for device in jax.local_devices():
                jax.jit(_nothing)(jax.device_put(0, device))


def _nothing(x: jax.Array) -> None:
    io_callback(lambda _: None, None, x)


def on_buffers(
    function: HostFunction, types: Types, inputs: Sequence[jax.Array], effectful: bool
) -> Sequence[jax.Array]:
    """Calls `function` with writable views of XLA's buffers, which are valid until it returns."""

    def run(_: Any, outputs: Sequence[Any], *buffers: Any) -> None:
        function([np.asarray(x) for x in buffers], [np.asarray(out) for out in outputs])

    return buffer_callback(run, types, has_side_effect=effectful)(*inputs)


def in_place(
    function: HostFunction, types: Types, inputs: Sequence[jax.Array], effectful: bool
) -> Sequence[jax.Array]:
    """Writes straight into XLA's buffers. It needs a CPU, and runs on every device."""

    def run(buffers: Sequence[np.ndarray], outputs: Sequence[np.ndarray]) -> None:
        # A callback may well keep what it is given.
        function([x.copy() for x in buffers], outputs)

    return on_buffers(run, types, inputs, effectful)


def portable(
    function: HostFunction, types: Types, inputs: Sequence[jax.Array], effectful: bool
) -> Sequence[jax.Array]:
    """Works on any platform. Outside `shard_map` it runs once, however many devices there are."""
    # JAX narrows 64-bit values on a thread that has not enabled x64, so they travel as words.
    dtypes = [x.dtype for x in inputs]

    def run(*arrays: jax.Array) -> list[np.ndarray]:
        outputs = [np.empty(like.shape, like.dtype) for like in types]
        function([_from_words(x, dtype) for x, dtype in zip(arrays, dtypes, strict=True)], outputs)
        return [_words(out) for out in outputs]

    sent = [_words(x) for x in inputs]
    expected = [jax.eval_shape(_words, like) for like in types]
    received = (io_callback if effectful else jax.pure_callback)(run, expected, *sent)
    return [
        x.view(like.dtype)[..., 0] if _is_wide(like.dtype) else x
        for x, like in zip(received, types, strict=True)
    ]


def _is_wide(dtype: np.dtype) -> bool:
    return dtype.name in ("float64", "int64", "uint64", "complex128")


def _words(x: Any) -> Any:
    return x[..., None].view(np.uint32) if _is_wide(x.dtype) else x


def _from_words(x: jax.Array, dtype: np.dtype) -> np.ndarray:
    array = np.array(x, order="C")
    return array.view(dtype)[..., 0] if _is_wide(dtype) else array
