"""Puts batches on devices, from the prefetcher's thread.

`jax.device_put` alone would not do, for three reasons:

- JAX may read a NumPy array long after the call, so an array that its source may overwrite is
  copied first.
- Without x64, JAX wraps an int64 that does not fit into int32. Here that is an error.
- With a sharding over several hosts, `device_put` starts a collective, which no background thread
  may do. Global arrays are built from each host's own rows instead. If this host has shard 1 of 2
  of a batch of 8 rows, its four rows become rows 4 to 7 of the global array.
"""

import contextlib
import functools
import itertools
from collections.abc import Iterator
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from jaxlayers.data.core import host_arrays, trees
from jaxlayers.data.core.host_arrays import MIB
from jaxlayers.data.core.settings import Settings
from jaxlayers.data.core.timing import timed
from jaxlayers.data.core.trees import Batch, Leaf, Structure, leaf_name

# Calling a jitted identity function puts NumPy arrays on the device through C++, in a third of the
# time that `device_put` spends in Python. But the function compiles for each shape and always
# copies. So it is used only for batches of up to `_SMALL_BYTES` whose shapes have already been seen
# `_REGULAR_AFTER` times. It is also used only on a CPU: an accelerator would run the function's
# copy between two training steps, whereas the copy of `device_put` overlaps with a step.
_identity = jax.jit(lambda arrays: arrays, donate_argnums=0)
_SMALL_BYTES = 2 * MIB
_REGULAR_AFTER = 16
# Batches that are ready together are sent to the device in one call, of at most this many batches
# and arrays. Fewer calls are faster, since each releases the GIL and must wait to get it back.
_GROUP_BATCHES = 8
_GROUP_ARRAYS = 64

Target: TypeAlias = "jax.Device | Sharding | None"
# A `Target` or a `PartitionSpec`, or a pytree of them.
Placement: TypeAlias = Any


@contextlib.contextmanager
def explicit_transfers() -> Iterator[None]:
    """Turns off JAX's debugging options while batches are sent to the device.

    Small batches are sent by calling `_identity`, a jitted function. The transfer guard,
    `disable_jit` and the checks for NaN and infinity would interfere with that call, although they
    leave `device_put` alone.
    """
    with (
        jax.transfer_guard_host_to_device("allow"),
        jax.disable_jit(False),
        jax.debug_nans(False),
        jax.debug_infs(False),
    ):
        yield


@functools.lru_cache(maxsize=64)
def _uses(signature: tuple) -> Iterator[int]:
    """Returns the one counter of batches whose arrays have the shapes and dtypes `signature`."""
    return itertools.count()


class Transfer:
    """Puts batches on devices, under the JAX settings of the thread that created this object.

    Args:
        sharding: Where batches go: a device, a `Sharding`, a `PartitionSpec` or a pytree of them.
            None means the default device.
        shard: `(index, count)` if this process has slice `index` of the `count` slices of each
            global batch, or None if the stream of batches does not say.
    """

    def __init__(self, sharding: Placement, shard: tuple[int, int] | None) -> None:
        self.settings = Settings.current()
        self._x64 = jax.config.jax_enable_x64
        self._mesh = self.settings.mesh
        alone = jax.process_count() == 1
        device = jax.config.jax_default_device or jax.default_backend()
        on_cpu = getattr(device, "platform", device) == "cpu"
        self._may_jit = on_cpu and alone and self._mesh is None
        self._shard = None if alone else shard
        self._sharding = jax.tree.map(self._resolve, sharding)
        if self._shard and self._shard[1] > 1 and sharding is None:
            raise ValueError(
                f"The loader gives this process slice {self._shard[0]} of {self._shard[1]} of each "
                "batch, which JAX would take for a replica of the whole. Pass a sharding over the "
                "batch axis for global arrays, or a local device to keep the slices apart."
            )
        targets = jax.tree.leaves(self._sharding)
        self.makes_global = not all(getattr(t, "is_fully_addressable", True) for t in targets)
        self._targets: dict[Structure, list[Target]] = {}
        self._dtypes: dict[np.dtype, np.dtype | None] = {}

    def _resolve(self, target: object) -> Target:
        if isinstance(target, PartitionSpec):
            if self._mesh is None:
                raise ValueError(
                    f"sharding={target} needs a mesh; call jax.set_mesh or pass a NamedSharding."
                )
            return NamedSharding(self._mesh, target)
        if not isinstance(target, jax.Device | Sharding):
            raise TypeError(
                "sharding must be a device, a Sharding, a PartitionSpec or a pytree of them, but "
                f"got {target!r}."
            )
        return target

    def __call__(self, batches: list[Batch]) -> Iterator[tuple[list[Batch], int]]:
        """Sends batches in groups, and yields each group with the size of one batch in bytes.

        JAX may read the arrays later, so nothing may write to them. They must come from a stream
        that never reuses its arrays (`Stream.fresh`), or have been copied by `Transfer.own`.
        """
        done = 0
        if self._sharding is None and len(batches) >= _GROUP_BATCHES:
            group = min(_GROUP_ARRAYS // max(len(trees.flatten(batches[0])[0]), 1), _GROUP_BATCHES)
            # Sending raises `OverflowError` if a batch holds an int64 that does not fit JAX's
            # int32. The remaining batches are then sent one by one, further down, so that those
            # before the faulty batch are delivered before the error is raised again.
            with contextlib.suppress(OverflowError):
                while 1 < group <= len(batches) - done:
                    with timed("transfer"):
                        sent, nbytes = self._send(batches[done : done + group])
                    yield sent, nbytes // group
                    done += group
        for batch in batches[done:]:
            with timed("transfer"):
                sent, nbytes = self._send(batch)
            yield [sent], nbytes

    def own(self, batch: Batch) -> Batch:
        """Returns a host copy of `batch`, so that its source may overwrite the original."""
        leaves, structure, _, _ = self._prepare_all(batch, private=False)
        return structure.unflatten(leaves)

    def _prepare_all(
        self, batch: Batch, private: bool
    ) -> tuple[list[Leaf], Structure, list[int], int]:
        """Flattens a batch, and converts each leaf to JAX's dtype with `_prepare`.

        Returns the leaves, their structure, the indices of the numeric leaves, which are the ones
        to send, and the leaves' total bytes. `private` means that nothing else will write to the
        batch's arrays, so that they need no protective copy.
        """
        leaves, structure = trees.flatten(batch)
        slots, nbytes = [], 0
        for slot, leaf in enumerate(leaves):
            try:
                leaves[slot], numeric = self._prepare(leaf, private)
            except OverflowError as error:
                raise OverflowError(f"{leaf_name('batch', structure, slot)} {error}") from None
            except ValueError as error:
                error.add_note(f"While reading {leaf_name('batch', structure, slot)}.")
                raise
            nbytes += getattr(leaves[slot], "nbytes", 0)
            if numeric:
                slots.append(slot)
        return leaves, structure, slots, nbytes

    def _send(self, batch: Batch) -> tuple[Batch, int]:
        leaves, structure, slots, nbytes = self._prepare_all(batch, private=True)
        if self._sharding is None:
            for slot, array in zip(
                slots, self._put([leaves[s] for s in slots], nbytes), strict=True
            ):
                leaves[slot] = array
        else:
            targets = self._targets_for(structure)
            for slot in slots:
                try:
                    leaves[slot] = self._put_on(leaves[slot], targets[slot])
                except ValueError as error:
                    error.add_note(f"While sending {leaf_name('batch', structure, slot)}.")
                    raise
        return structure.unflatten(leaves), nbytes

    def _prepare(self, leaf: Leaf, private: bool) -> tuple[Leaf, bool]:
        """Returns the leaf, safe from later writes and in JAX's dtype, and whether to send it.

        If `private` is true, nothing else will write to the array, and it is copied only to change
        its dtype. Otherwise it is always copied, because JAX may read a NumPy array long after
        `device_put` returns: on a CPU for the whole life of the result, and on an accelerator until
        an asynchronous copy ends.
        """
        array = leaf
        if type(leaf) is not np.ndarray:
            if isinstance(leaf, jax.Array | float | complex | bool):
                return leaf, True
            if isinstance(leaf, int):
                limits = np.iinfo(np.int64 if self._x64 else np.int32)
                if not limits.min <= leaf <= limits.max:
                    raise OverflowError(_too_large(leaf, limits.dtype))
                return int(leaf), True
            if isinstance(leaf, bytearray):
                return leaf.copy(), False
            if not (isinstance(leaf, np.number | np.bool_) or hasattr(leaf, "__dlpack__")):
                return leaf, False
            array, private = trees.to_numpy(leaf), False
        if array.dtype not in self._dtypes:
            native = host_arrays.native(array.dtype)
            numeric = native.kind != "m" and (
                native.kind == "b" or jnp.issubdtype(native, jnp.number)
            )
            self._dtypes[array.dtype] = jax.dtypes.canonicalize_dtype(native) if numeric else None
        dtype = self._dtypes[array.dtype]
        if private and (dtype is None or dtype == array.dtype):
            return array, dtype is not None
        result = host_arrays.copy(array, dtype)
        if result.itemsize < array.itemsize and result.dtype.kind in "iu":
            wrapped = result != array
            if np.count_nonzero(wrapped):
                raise OverflowError(_too_large(array[wrapped][0], result.dtype))
        return result, dtype is not None

    def _put(self, arrays: list[Leaf], nbytes: int) -> list[jax.Array]:
        if (
            nbytes <= _SMALL_BYTES
            and self._may_jit
            and all(type(array) is np.ndarray for array in arrays)
        ):
            signature = tuple((array.shape, array.dtype) for array in arrays)
            if next(_uses(signature)) >= _REGULAR_AFTER:
                return _identity(arrays)
        return jax.device_put(arrays)

    def _targets_for(self, structure: Structure) -> list[Target]:
        if structure not in self._targets:
            outline: Structure
            prefix, outline = jax.tree.flatten(self._sharding, is_leaf=lambda x: x is None)
            try:
                subtrees = outline.flatten_up_to(structure.unflatten(range(structure.num_leaves)))
            except ValueError as error:
                raise ValueError(
                    f"sharding must be a pytree prefix of the batch, but it is a {outline} and the "
                    f"batch is a {structure}."
                ) from error
            self._targets[structure] = [
                target
                for target, subtree in zip(prefix, subtrees, strict=True)
                for _ in jax.tree.leaves(subtree)
            ]
        return self._targets[structure]

    def _put_on(self, array: Leaf, target: Target) -> jax.Array:
        if isinstance(target, NamedSharding) and not np.ndim(array):
            target = target.update(spec=PartitionSpec())
        if not isinstance(target, Sharding):
            return jax.device_put(array, target)
        if not target.is_fully_addressable:
            return self._put_global(array, target)
        if type(array) is np.ndarray:
            return jax.make_array_from_callback(array.shape, target, array.__getitem__)
        return jax.device_put(array, target)

    def _put_global(self, array: Leaf, target: Sharding) -> jax.Array:
        # The global array is built from this host's own data, without `device_put`. `device_put`
        # would start a collective, and all hosts must start their collectives in the same order,
        # which a background thread cannot guarantee.
        if isinstance(array, jax.Array) and not array.is_fully_addressable:
            if array.sharding.is_equivalent_to(target, array.ndim):
                return array
            raise ValueError(
                f"Got a global array with {array.sharding} to put on {target}; moving it between "
                "hosts belongs in the transform or the step."
            )
        local = np.asarray(array)
        if self._shard is None:
            return jax.make_array_from_process_local_data(target, local)
        index, count = self._shard
        if count == 1:
            return jax.make_array_from_callback(local.shape, target, local.__getitem__)
        if not local.ndim:
            raise ValueError(
                "Each shard of the loader gives a scalar of its own, which JAX would take for "
                "replicas of one; give it a first axis."
            )
        shape = (len(local) * count, *local.shape[1:])
        first, end = index * len(local), (index + 1) * len(local)

        def rows_for(where: tuple[slice, ...] | Any) -> np.ndarray:
            start, stop, _ = where[0].indices(shape[0])
            if start < first or stop > end:
                raise ValueError(
                    f"The loader's shard={self._shard} gives this process rows {first} to {end} of "
                    f"each batch, but {target} puts rows {start} to {stop} on one of its devices. "
                    "Shard the batch axis over the processes in their order, or give the loader "
                    "the shard that matches; shard=(0, 1) suits any sharding."
                )
            return local[(slice(start - first, stop - first), *where[1:])]

        return jax.make_array_from_callback(shape, target, rows_for)


def _too_large(value: int, dtype: np.dtype) -> str:
    return (
        f"holds {value}, which does not fit {dtype}. Enable jax_enable_x64, or store it in a form "
        "that fits, or leave it out of the batch."
    )
