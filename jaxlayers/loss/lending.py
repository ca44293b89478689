"""Spares a callback the copy of its large inputs, where that is safe."""

import gc
import weakref
from collections.abc import Sequence

import jax
import numpy as np
from numpy.lib.stride_tricks import as_strided

from jaxlayers.loss.transport import CallbackError, HostFunction, Types, failure, on_buffers

# Below this a copy takes a fraction of a millisecond, and is not worth any risk.
_LARGE_BYTES = 4 * 2**20


def in_place_lending(
    function: HostFunction, types: Types, inputs: Sequence[jax.Array], effectful: bool
) -> Sequence[jax.Array]:
    """Is `transport.in_place`, but lends large inputs to a callback that has no state."""
    large = [not effectful and x.size * x.dtype.itemsize >= _LARGE_BYTES for x in inputs]
    return on_buffers(_Lender(function, large), types, inputs, effectful)


class _Lender:
    """Gives `function` copies at first, and views once it has neither kept nor changed them."""

    def __init__(self, function: HostFunction, large: Sequence[bool]) -> None:
        self._function = function
        self._large = [index for index, is_large in enumerate(large) if is_large]
        self._trusted: bool | None = None if self._large else False

    def __call__(self, buffers: Sequence[np.ndarray], outputs: Sequence[np.ndarray]) -> None:
        if self._trusted:
            self._lend(buffers, outputs)
            return
        copies = [x.copy() for x in buffers]
        self._function(copies, outputs)
        if self._trusted is None:
            # C code and torch.from_numpy can write through the read-only flag.
            intact = all(copies[i].tobytes() == buffers[i].tobytes() for i in self._large)
            loans = [weakref.ref(copies[i]) for i in self._large]
            del copies
            self._trusted = intact and not _any_alive(loans)

    def _lend(self, buffers: Sequence[np.ndarray], outputs: Sequence[np.ndarray]) -> None:
        # Unlike a plain view, as_strided's is the base of all that is derived from it.
        inputs = [as_strided(x) if i in self._large else x.copy() for i, x in enumerate(buffers)]
        loans = [weakref.ref(inputs[i]) for i in self._large]
        report = ""
        try:
            self._function(inputs, outputs)
        except CallbackError as error:
            report = str(error)
        del inputs
        if _any_alive(loans):
            self._trusted = False
            gc.collect()  # A dead reference cycle is no offence.
            if _any_alive(loans):
                report += (
                    "The callback of memory_loss kept a large input, which it had not done at its "
                    "first call. That array's memory is JAX's again: do not read it. Keep x.copy() "
                    "instead, or pass user_state, whose callbacks always get copies."
                )
        if report:
            raise failure(report)


def _any_alive(references: Sequence[weakref.ref]) -> bool:
    return any(reference() is not None for reference in references)
