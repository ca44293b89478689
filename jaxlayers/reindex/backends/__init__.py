"""The table of backends, each of which computes the sums and dots of one device."""

import functools
import warnings
from collections.abc import Callable
from typing import Literal, NamedTuple

import jax
from jax.typing import DTypeLike

from jaxlayers.reindex.backends import cpu, gpu, xla
from jaxlayers.reindex.backends.entries import Entries

Implementation = Literal["cpu", "gpu", "xla"]


def _sort_order(keys: jax.Array, size: int) -> jax.Array:
    return xla.sort_by_id(keys, jax.lax.iota(keys.dtype, keys.shape[0]), size)[1]


class Backend(NamedTuple):
    """Kernels for real floating arrays, none of whose sizes is 0.

    Attributes:
        platform: The only one that it can be lowered for, or None for any.
        unavailable: Returns why it cannot run on this host, or None if it can.
        gather_sum: Takes `x[outer, rows, heads, width]`, the entries, the number of segments, the
            dtype of the result, and whether a source out of range makes its target NaN.
        gather_dot: Takes two tables `[rows, heads, width]` that share a `sum_dtype`, and entries.
        sort_order: Takes keys in `[0, size]` and `size`, and gives their stable order.
    """

    platform: str | None
    unavailable: Callable[[], str | None]
    gather_sum: Callable[[jax.Array, Entries, int, DTypeLike, bool], jax.Array]
    gather_dot: Callable[[jax.Array, jax.Array, Entries], jax.Array] = xla.gather_dot
    sort_order: Callable[[jax.Array, int], jax.Array] = _sort_order


# In order of preference. "gpu" stays behind "xla" until it has passed its tests on real hardware.
BACKENDS: dict[str, Backend] = {
    "cpu": Backend("cpu", cpu.unavailable, cpu.gather_sum, cpu.gather_dot, cpu.sort_order),
    "xla": Backend(None, lambda: None, xla.gather_sum),
    "gpu": Backend("cuda", gpu.unavailable, gpu.gather_sum),
}


def available_implementations() -> tuple[str, ...]:
    """Returns the implementations that run on the default device, the default one first.

    Examples:
        >>> import jaxlayers as jl
        >>> "xla" in jl.available_implementations()
        True
    """
    on_a_cpu = _default_platform() == "cpu"
    return tuple(
        name
        for name, backend in BACKENDS.items()
        if not backend.unavailable() and (on_a_cpu or backend.platform != "cpu")
    )


def _default_platform() -> str:
    device = jax.default_device.value or jax.default_backend()
    return device if isinstance(device, str) else device.platform


def check_name(implementation: str | None) -> None:
    """Raises if there is no such implementation."""
    if implementation is not None and implementation not in tuple(BACKENDS):
        raise ValueError(
            f"implementation must be None or one of {tuple(BACKENDS)}, got {implementation!r}."
        )


def check(implementation: str | None) -> None:
    """Checks the name, or warns at the user's call if the default is not the best."""
    if implementation is None:
        _default(_default_platform())
    check_name(implementation)


def choose(implementation: str | None, platform: str | None, for_export: bool) -> str:
    """Returns the implementation to lower for `platform`, or raises if the named one cannot run."""
    if implementation is None:
        # An exported program must run where jaxlayers is not installed.
        return "xla" if for_export else _default(platform)
    backend = BACKENDS[implementation]
    if backend.platform not in (None, platform):
        why: str | None = (
            f"{implementation!r} runs only on the platform {backend.platform!r}, "
            f"but this computation is for {platform or 'another'}"
        )
    elif platform == "cuda" and _default_platform() == "cpu" and gpu.CAN_BE_LOWERED:
        why = None  # The program is compiled ahead of time, for a GPU that this host may lack.
    else:
        why = backend.unavailable()
    if why:
        raise RuntimeError(
            f"implementation={implementation!r} cannot run: {why}. "
            "implementation=None picks one that can."
        )
    return implementation


@functools.cache
def _default(platform: str | None) -> str:
    for name, backend in BACKENDS.items():
        if backend.platform in (platform, None):
            if not (why := backend.unavailable()):
                return name
            warnings.warn(f'Running the slower "xla" implementation: {why}.', RuntimeWarning, 4)
    raise AssertionError('"xla" runs everywhere.')
