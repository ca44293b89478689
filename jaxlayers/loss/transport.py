"""The ways in which a compiled computation reaches a function on the host."""

import atexit
import contextlib
import traceback
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import io_callback
from jax.experimental.buffer_callback import buffer_callback

Types = tuple[jax.ShapeDtypeStruct, ...]
HostFunction = Callable[[Sequence[np.ndarray], Sequence[np.ndarray]], None]
Transport = Callable[[HostFunction, Types, Sequence[jax.Array], bool], Sequence[jax.Array]]


class CallbackError(Exception):
    """Carries a whole traceback as its message, because XLA passes on nothing but text."""


@contextlib.contextmanager
def host_context(x64: bool) -> Iterator[None]:
    """Gives JAX code in a callback the caller's precision and no mesh, on whichever thread."""
    with jax.enable_x64(x64), jax.set_mesh(None):
        yield


def with_context(function: HostFunction, x64: bool) -> HostFunction:
    """Returns `function` made ready to be called by XLA."""

    def run(inputs: Sequence[np.ndarray], outputs: Sequence[np.ndarray]) -> None:
        try:
            with host_context(x64):
                function(inputs, outputs)
        except BaseException:
            report = traceback.format_exc()
        else:
            return
        # Raised out here to let go of the frames, which hold views of XLA's output buffers.
        raise _failure(f"The callback of memory_loss failed.\n{report}")

    return run


def _failure(report: str) -> CallbackError:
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


def in_place(
    function: HostFunction, types: Types, inputs: Sequence[jax.Array], effectful: bool
) -> Sequence[jax.Array]:
    """Writes straight into XLA's buffers. It needs a CPU, and runs on every device."""

    def run(_: Any, outputs: Sequence[Any], *buffers: Any) -> None:
        # XLA reuses the input buffers, and a callback may well keep what it is given.
        function([np.asarray(x).copy() for x in buffers], [np.asarray(out) for out in outputs])

    return buffer_callback(run, types, has_side_effect=effectful)(*inputs)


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


def failing_together(send: Transport, alarm: Transport, axes: tuple[Hashable, ...]) -> Transport:
    """Returns `send`, changed to raise an exception on every device instead of on one.

    A device that fails alone leaves the others waiting for it in their next collective, until XLA
    aborts the process. So the exception becomes a flag that all devices see, summed over `axes`,
    and then each raises it by way of `alarm`.
    """

    def call(
        function: HostFunction, types: Types, inputs: Sequence[jax.Array], effectful: bool
    ) -> Sequence[jax.Array]:
        elsewhere = "The callback of memory_loss failed in another process, which has the cause."
        report = elsewhere

        def attempt(inputs: Sequence[np.ndarray], outputs: Sequence[np.ndarray]) -> None:
            nonlocal report
            try:
                function(inputs, outputs[1:])
                outputs[0][...] = 0
            except CallbackError as error:
                report = str(error)
                outputs[0][...] = 1

        def fail(*_: Any) -> None:
            raise _failure(report)

        flag = jax.ShapeDtypeStruct((), jnp.int32)
        failures, *outputs = send(attempt, (flag, *types), inputs, effectful)
        outputs = jax.lax.cond(
            jax.lax.psum(failures, axes) > 0,
            lambda: list(alarm(fail, types, [failures], False)),
            lambda: outputs,
        )
        if effectful:
            # Keeps XLA from dropping the check when nothing reads the results.
            send(lambda *_: None, (), outputs[:1], True)
        return outputs

    return call
