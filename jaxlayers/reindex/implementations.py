"""Chooses an implementation of the segment-sum, and fits one device's arrays to it."""

import functools
import math
import warnings
from collections.abc import Callable
from typing import Literal, get_args

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from jaxlayers.reindex.backends import cpu, gpu, xla
from jaxlayers.reindex.indices import index_dtype
from jaxlayers.reindex.layout import Layout

Implementation = Literal["cpu", "gpu", "xla"]

_PLATFORMS = {"cpu": "cpu", "gpu": "cuda"}


def available_implementations() -> tuple[str, ...]:
    """Returns the implementations that run on the default device, the default one first.

    Examples:
        >>> import jaxlayers as jl
        >>> "xla" in jl.available_implementations()
        True
    """
    native = _default_platform() == "cpu" and not cpu.unavailable()
    return ("cpu",) * native + ("xla",) + ("gpu",) * (not gpu.unavailable())


def _default_platform() -> str:
    device = jax.default_device.value or jax.default_backend()
    return device if isinstance(device, str) else device.platform


def check(implementation: str | None) -> None:
    """Raises if a named implementation cannot run, and warns if the default is not the best."""
    if implementation is None:
        _default(_default_platform())
    elif implementation not in get_args(Implementation):
        raise ValueError(
            f"implementation must be None or one of {get_args(Implementation)}, "
            f"got {implementation!r}."
        )
    elif implementation != "xla" and (
        why := {"cpu": cpu, "gpu": gpu}[implementation].unavailable()
    ):
        raise RuntimeError(
            f"implementation={implementation!r} cannot run: {why}. "
            "implementation=None picks one that can."
        )


def choose(implementation: str | None, platform: str | None, for_export: bool) -> str:
    """Returns the implementation to lower for `platform`, where None is any without a kernel."""
    if implementation is None:
        # An exported program must run where jaxlayers is not installed.
        return "xla" if for_export else _default(platform)
    anywhere = implementation == "xla" or (implementation == "gpu" and gpu.is_interpreted())
    if not anywhere and platform != _PLATFORMS[implementation]:
        raise RuntimeError(
            f"implementation={implementation!r} runs only on the platform "
            f"{_PLATFORMS[implementation]!r}, but this computation is for {platform or 'another'}. "
            "implementation=None picks one that can run."
        )
    return implementation


@functools.cache
def _default(platform: str | None) -> str:
    # "gpu" is never the default until it has passed its tests on real hardware.
    if platform != "cpu":
        return "xla"
    if why := cpu.unavailable():
        warnings.warn(f'Running the slower "xla" implementation: {why}.', RuntimeWarning, 4)
        return "xla"
    return "cpu"


def sum_dtype(dtype: DTypeLike) -> jnp.dtype:
    """Returns the dtype that sums of `dtype` are kept in until they are complete."""
    dtype = jnp.dtype(dtype)
    narrow = jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4
    return jnp.dtype(jnp.float32) if narrow else dtype


def local_sum(
    data: jax.Array,
    ids: jax.Array,
    *,
    layout: Layout,
    num_segments: int,
    out_dtype: DTypeLike,
    implementation: str,
) -> jax.Array:
    """Sums one device's rows in one call of `implementation`, dropping ids out of range."""
    dims = layout.of_rows(data.shape, ids.ndim)
    shape = dims.table(num_segments)
    if 0 in (*data.shape, num_segments):
        return jnp.zeros(shape, out_dtype)
    batch, outer, count, width = map(math.prod, dims)
    data, ids = data.reshape(batch, outer, count, width), ids.reshape(batch, count)
    # A kernel gives either the data's dtype or the one that it sums in.
    dtype = data.dtype if out_dtype == data.dtype else sum_dtype(data.dtype)

    if jnp.issubdtype(data.dtype, jnp.integer):
        sums = _as_matrix(_sum_integers, data, ids, num_segments, dtype)
    elif implementation != "cpu":
        kernel = xla.segment_sum if implementation == "xla" else _sum_on_gpu
        sums = _as_matrix(kernel, data, ids, num_segments, dtype)
    elif data.dtype.itemsize < 2:
        # bfloat16 holds every 8-bit float exactly.
        sums = cpu.segment_sum(data.astype(jnp.bfloat16), ids, num_segments, jnp.float32)
    else:
        sums = cpu.segment_sum(data, ids, num_segments, dtype)
    return sums.reshape(shape).astype(out_dtype)


def _as_matrix(
    kernel: Callable[[jax.Array, jax.Array, int, DTypeLike], jax.Array],
    data: jax.Array,
    ids: jax.Array,
    num_segments: int,
    out_dtype: DTypeLike,
) -> jax.Array:
    """Runs a kernel that takes one real matrix, and drops the rows whose id is its last plus 1."""
    batch, outer, count, width = data.shape
    total = batch * num_segments
    ids = ids.astype(index_dtype(total))
    offsets = lax.broadcasted_iota(ids.dtype, ids.shape, 0) * num_segments
    ids = jnp.where((ids >= 0) & (ids < num_segments), ids + offsets, total).ravel()
    matrix = data.swapaxes(1, 2).reshape(batch * count, outer * width)
    if jnp.iscomplexobj(matrix):
        real, imag = (kernel(part, ids, total, part.dtype) for part in (matrix.real, matrix.imag))
        sums = lax.complex(real, imag)
    else:
        sums = kernel(matrix, ids, total, out_dtype)
    return sums.reshape(batch, num_segments, outer, width).swapaxes(1, 2)


def _sum_integers(
    data: jax.Array, ids: jax.Array, num_segments: int, out_dtype: DTypeLike
) -> jax.Array:
    # Integer addition gives the same bits in any order, so XLA's scatter serves everywhere.
    return jnp.zeros((num_segments, data.shape[1]), out_dtype).at[ids].add(data, mode="drop")


def _sum_on_gpu(
    data: jax.Array, ids: jax.Array, num_segments: int, out_dtype: DTypeLike
) -> jax.Array:
    count, width = data.shape
    if why := gpu.declines(count, width, num_segments, data.dtype):
        raise ValueError(
            f"implementation='gpu' cannot sum {data.dtype}{list(data.shape)} into {num_segments} "
            f"segments: {why}. implementation=None takes any shape."
        )
    return gpu.segment_sum(data, ids, num_segments, out_dtype)
