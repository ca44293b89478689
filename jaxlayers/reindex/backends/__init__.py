"""The table of backends. A backend computes the reductions and the dots of one device.

`implementation=` names a row of `BACKENDS`. The choice is made when a program is lowered, because
only then is its platform known. To add a backend, write its `gather_sum` and add a row: every other
kernel defaults to the plain JAX version in `xla.py`.

For example, `implementation=None` gives "cpu" in a program for a CPU, and "xla" in a program for a
GPU or in an exported program.
"""

import functools
import warnings
from collections.abc import Callable
from typing import Literal, NamedTuple

import jax

from jaxlayers.reindex.backends import atomic, cpu, gpu, xla
from jaxlayers.reindex.backends.entries import Entries, GatherSum, Keys

Implementation = Literal["atomic", "cpu", "gpu", "xla"]


def _sort_order(keys: jax.Array, size: int) -> jax.Array:
    return xla.sort_by_id(keys, jax.lax.iota(keys.dtype, keys.shape[0]), size)[1]


class Backend(NamedTuple):
    """One backend's kernels and traits. The kernels take real floating arrays, never empty.

    The functions of the same names in `xla.py` document the arguments of the kernels.

    Attributes:
        platform: The only platform that the backend can be lowered for, or None for any.
        unavailable: Returns why the backend cannot run on this host, or None if it can.
        gather_sum: Sums the weighted rows of each segment.
        gather_dot: Takes the dot product of the two rows of each entry.
        sort_order: Takes integer keys in `[0, size]` and `size`, and returns a stable argsort.
        gather_extreme: Finds the maximum or the minimum of each segment.
        sum_ties: Sums each segment's terms at the elements that equal the segment's extreme.
        wants_order: Takes the bytes of a row, the number of entries and the number of targets.
            Returns whether the kernels should get the entries of `Edges` sorted by target, and not
            in their original order.
        sorts: Whether `gather_sum` sorts the entries even if their ids already ascend, unless it is
            given their sorted order. If so, a call with `indices_are_sorted=True` goes through
            `xla.sum_ascending`, which avoids that sort.
        merge_repeats: Prepares rows with repeated ids for XLA's scatter-add, as `cpu.merge_repeats`
            describes. It is None for a deterministic backend that may run on a GPU, where a
            scatter-add with repeated ids is not deterministic.
        deterministic: Whether a sum has the same bits in every run.
    """

    platform: str | None
    unavailable: Callable[[], str | None]
    gather_sum: GatherSum
    gather_dot: Callable[[jax.Array, jax.Array, Entries], jax.Array] = xla.gather_dot
    sort_order: Callable[[jax.Array, int], jax.Array] = _sort_order
    gather_extreme: Callable[[jax.Array, Entries, int, bool, bool], jax.Array] = xla.gather_extreme
    sum_ties: Callable[[jax.Array | None, Keys, Entries], jax.Array] = xla.sum_ties
    wants_order: Callable[[int, int, int], bool] = lambda *_: True
    sorts: bool = True
    merge_repeats: Callable[[jax.Array, jax.Array], jax.Array] | None = None
    deterministic: bool = True


# The backends in order of preference: the default is the first that can run. "xla" runs everywhere,
# so the backends after it are never a default. "gpu" is listed after "xla" because it has not
# passed its tests on real hardware, and "atomic" because it is not deterministic.
BACKENDS: dict[str, Backend] = {
    "cpu": Backend(
        "cpu",
        cpu.unavailable,
        cpu.gather_sum,
        cpu.gather_dot,
        cpu.sort_order,
        cpu.gather_extreme,
        cpu.sum_ties,
        cpu.wants_order,
        sorts=False,
        merge_repeats=cpu.merge_repeats,
    ),
    "xla": Backend(None, lambda: None, xla.gather_sum),
    "gpu": Backend("cuda", gpu.unavailable, gpu.gather_sum),
    "atomic": Backend(
        None,
        lambda: None,
        atomic.gather_sum,
        atomic.gather_dot,
        sum_ties=atomic.sum_ties,
        wants_order=lambda *_: False,
        sorts=False,
        merge_repeats=lambda rows, _: rows,
        deterministic=False,
    ),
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
    """Raises unless `implementation` is None or the name of a backend.

    With None, it also warns once if the C++ kernels are missing and the default device is a CPU.
    The warning's `stacklevel` points at the user's line only if a public function calls `check`
    directly.
    """
    if implementation is None and cpu.unavailable():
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
