"""`DataLoader`, which checks the user's options and puts the parts of this package together.

`ordering.py` chooses the order of the rows, `schedule.py` says which positions make up each batch,
`workers.py` reads the batches ahead of time, `batches.py` applies the user's functions, and
`iterator.py` hands out the results. For example, with 10 rows and `batch_size=4`, the schedule
gives batch 1 the positions 4 to 7. A shuffled order might map them to rows 9, 0, 3 and 6, which a
worker then reads from the source.
"""

import dataclasses
import hashlib
import inspect
import warnings
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from numpy.typing import ArrayLike

from jaxlayers.data.core import checks
from jaxlayers.data.core.host_arrays import MIB
from jaxlayers.data.core.row_lists import RAGGED_REMEDY, RaggedRows, ragged
from jaxlayers.data.core.trees import Batch, to_numpy
from jaxlayers.data.loader.batches import BatchMaker, Collate, RowTransform, Transform
from jaxlayers.data.loader.grouping import group_order
from jaxlayers.data.loader.iterator import LoaderIterator, NextStart
from jaxlayers.data.loader.ordering import order_source
from jaxlayers.data.loader.schedule import Schedule
from jaxlayers.data.loader.shard_warning import starved_shard
from jaxlayers.data.loader.workers import LoaderWorkers
from jaxlayers.data.order.partitions import Partitions
from jaxlayers.data.sources.adapt import as_source
from jaxlayers.data.sources.mix import Mix


class DataLoader:
    """Shuffled batches of NumPy arrays, which worker threads make ahead of time.

    The order depends on `seed`, the epoch and the source alone. Each `iter(loader)` runs `epochs`
    epochs, and the next `iter(loader)` goes on with the following epoch. The iterator is a
    `Stream`. Several threads may call `next` on one iterator, and each batch goes to one of them.
    An iterator whose threads have started raises in a forked child; make a new one there.

    Args:
        source: An array (NumPy, memmap, h5py, JAX, torch or SciPy sparse), a tuple or dict of
            arrays with one length, a pandas or Arrow table, an object with `__len__` and
            `__getitem__`, or a `Source`, such as `subset`, `mix` and `from_parquet` return. A
            dataset's `__getitems__` is used if it has one. A leaf that is None in all rows of a
            batch becomes NaN if a sample of 64 rows has floats there, and else stays None.
        batch_size: Rows in a batch, over all shards together.
        shuffle: Whether each epoch has a new random order.
        seed: Fixes the order and the random numbers of `transform`.
        epochs: How many epochs one `iter` runs. `None` means for ever.
        last_batch: What becomes of the rows that fill no batch: `"drop"` them, `"keep"` them as a
            short batch, or `"pad"` them with repeated rows. With `"pad"`, every batch comes as
            `(batch, mask)`, and the mask is false for the padding. A padded batch has at most
            16,777,216 rows.
        sampling_weights: One weight a row. An epoch then draws `len(source)` rows with replacement.
        groups: One label a row. Each batch then consists of groups of `group_size` rows with one
            label. A label's rows that fill no group are dropped or padded, as `last_batch` says.
            This order depends on the batch size too, takes a few numbers of memory for each row,
            and is refused for a source that is read in blocks.
        group_size: The rows in such a group. It must divide `batch_size`.
        row_transform: `row_transform(row, rng)` returns a new row, before the rows are stacked. Its
            `rng` is fixed by the seed, the epoch and the row's position, on any number of shards.
        collate: `collate(rows)` makes the batch from a list of rows, in place of stacking them.
            `pad_to(...)` pads ragged rows, and `list` leaves them as they are, for `pack`.
        transform: `transform(batch, rng)` returns a new batch, and runs in the workers. `rng` is a
            NumPy `Generator` fixed by the seed, the epoch, the batch number and the shard. With
            `last_batch="pad"`, `transform` and `collate` must keep the rows and their order, since
            neither sees the mask. Returning a different number of rows is an error. Two mistakes
            cannot be detected: reordering the rows, and dropping rows from a renamed leaf while
            some other leaf keeps all of them.
        workers: The number of threads that make batches, at most 256; with 0, `next` makes them.
            The default is up to four, by the number of cores, but one for a source with its own
            `__getitem__`, which may not be safe in several threads. A source that is read in blocks
            gets the same number of threads again to decode the blocks, and again to shuffle their
            rows. All workers have the JAX settings that held at the first `next`: x64, matmul
            precision, promotion and the PRNG. Worker threads, unlike processes, also have the
            default device and the mesh.
        processes: Whether the workers are processes, which helps if the functions or the dataset
            spend their time in Python code that holds the GIL. The processes live as long as the
            loader, and each `iter` sends them the dataset anew. Before each batch, a process seeds
            the global generators of Python, NumPy and PyTorch, and those that the dataset holds,
            from the seed, the epoch, the batch and the shard. If the dataset creates a generator
            while it is read, and keeps it in an attribute or a global variable, the process seeds
            that one too and makes the batch again.

            Arrays, lists and files are read in the training process, which sends each batch's rows
            to a worker. A dataset or a subclass of `Source` is read in the workers, unless it is
            joined with a file that is read in blocks. The workers share one copy of the dataset's
            arrays and tensors, open its memmaps by name, and each copy its other objects. On Linux
            they also see changes to its arrays in shared memory; on other systems such arrays are
            refused. A pytree class that is defined in the main script must be a dataclass or have
            `tree_flatten`.

            Workers see no GPU, and have `OMP_NUM_THREADS=1` unless it is set. Python's `hash` of a
            string differs between them unless `PYTHONHASHSEED` is set. Ctrl-C in a waiting `next`
            ends the workers, and the following `next` starts new ones. If a worker dies, `next`
            raises `RuntimeError`.
        read_ahead: The most batches to make ahead, at most 10,000. The default is two for each
            thread or four for each process, or a few MiB of batches if they are small.
        shard: `(index, count)` takes one equal slice of each batch. The default, read at `iter`,
            is this process's place in `jax.distributed`.
        partitions: Cuts the source into this many contiguous parts, and fills an equal slice of
            each batch from each part, so that a shard reads only its own parts. It must divide
            `batch_size`, and be a multiple of the number of shards.
        shuffle_memory: The bytes of blocks to mix at once, for a source that is read in blocks. The
            default is 128 MiB. More mixes sorted files better.
        worker_init: `worker_init()` runs once in each worker process, before its first batch, to
            open files and connections. What it assigns, to a global variable or to an attribute of
            the dataset, stays for later epochs. Without worker processes, it runs once in the
            training process.

    Examples:
        >>> import numpy as np
        >>> import jaxlayers as jl
        >>> source = {"x": np.zeros((10, 3), np.float32), "y": np.arange(10)}
        >>> loader = jl.DataLoader(source, batch_size=4, shuffle=False, last_batch="pad")
        >>> for batch, mask in loader:
        ...     print(batch["x"].shape, batch["y"], mask.sum())
        (4, 3) [0 1 2 3] 4
        (4, 3) [4 5 6 7] 4
        (4, 3) [8 9 8 9] 2
    """

    def __init__(
        self,
        source: Any,
        batch_size: int,
        *,
        shuffle: bool = True,
        seed: int = 0,
        epochs: int | None = 1,
        last_batch: checks.LastBatch = "drop",
        sampling_weights: ArrayLike | None = None,
        groups: ArrayLike | None = None,
        group_size: int | None = None,
        row_transform: RowTransform | None = None,
        collate: Collate | None = None,
        transform: Transform | None = None,
        workers: int | None = None,
        processes: bool = False,
        read_ahead: int | None = None,
        shard: tuple[int, int] | None = None,
        partitions: int | None = None,
        shuffle_memory: int | None = None,
        worker_init: Callable[[], object] | None = None,
    ) -> None:
        self._source = source if isinstance(source, Mix) else as_source(source)
        rows = len(self._source)
        batch_size = checks.integer("batch_size", batch_size, 1)
        seed = checks.integer("seed", seed, 0)
        self._epochs = None if epochs is None else checks.integer("epochs", epochs, 1)
        if workers is not None:
            workers = checks.integer("workers", workers, 0, checks.MOST_WORKERS)
        if read_ahead is not None:
            read_ahead = checks.integer("read_ahead", read_ahead, 1, checks.MOST_BATCHES_AHEAD)
        if not isinstance(processes, bool | np.bool_):
            raise TypeError(
                f"processes is True or False, but got {processes!r}; pass workers=n too."
            )
        checks.last_batch(last_batch, batch_size)
        self._functions = (transform, row_transform, collate)
        for name, arguments, function in (
            ("transform", "(batch, rng)", transform),
            ("row_transform", "(row, rng)", row_transform),
            ("collate", "a list of rows", collate),
            ("worker_init", "no arguments", worker_init),
        ):
            if function is not None and not callable(function):
                raise TypeError(f"{name} must be a function of {arguments}, but got {function!r}.")
        self._workers = LoaderWorkers(workers, read_ahead, bool(processes), worker_init)
        if row_transform is None and collate is None and self._workers.may_read_here(self._source):
            for found in filter(None, map(ragged, jax.tree.leaves(self._source.like))):
                raise RaggedRows(f"{found}, but all rows need one shape. {RAGGED_REMEDY}")
        if not rows:
            raise ValueError("The source is empty; a loader needs at least one row.")
        if rows < batch_size and last_batch == "drop":
            hint = " (A list counts as rows: pass arrays in a tuple.)" * isinstance(source, list)
            raise ValueError(
                f"The source has {rows:,} rows, fewer than batch_size={batch_size}, so 'drop' "
                f"leaves no batch; use last_batch='keep' or 'pad', or smaller batches.{hint}"
            )
        weights = None if sampling_weights is None else _weights(sampling_weights, rows, shuffle)
        grouped = groups is not None or group_size is not None
        if grouped + (weights is not None) + isinstance(source, Mix) > 1:
            raise ValueError(
                "groups, sampling_weights and a mix each decide which rows an epoch holds, so a "
                "loader takes only one of them."
            )
        if partitions is not None:
            partitions = checks.integer("partitions", partitions, 1)
            if grouped or weights is not None:
                raise ValueError(
                    "partitions gives every partition an equal share of each batch, whereas groups "
                    "and sampling_weights choose among all rows. Drop partitions, or set the "
                    "proportions with a mix."
                )
        if shuffle_memory is not None:
            shuffle_memory = checks.integer("shuffle_memory, in bytes,", shuffle_memory, MIB)
        slices = Partitions(rows, batch_size, partitions) if partitions else None
        by_label = None
        if grouped:
            by_label = group_order(
                self._source, groups, group_size, batch_size, last_batch, seed, shuffle
            )
        epoch_rows = rows if by_label is None else by_label.rows
        self._schedule = Schedule(epoch_rows, batch_size, last_batch, seed, slices, by_label)
        ordered = order_source(self._source, self._schedule, shuffle, weights, shuffle_memory)
        self._next_start = NextStart(ordered)
        self._settings: dict[str, object] = {
            "rows": rows,
            "batch_size": batch_size,
            "seed": seed,
            "shuffle": bool(shuffle),
            "last_batch": last_batch,
            "sampling_weights": None if weights is None else _digest(weights),
        }
        self._shard = None if shard is None else self._sharded(shard)

    def __setattr__(self, name: str, value: object) -> None:
        # Only `DataLoader` itself refuses to assign to an option's name. A subclass may keep an
        # attribute such as `batch_size` for its own methods to read.
        if type(self) is DataLoader and name in _OPTIONS:
            raise AttributeError(
                f"A DataLoader's options are fixed when it is made, so assigning {name} would have "
                "no effect. Make a new loader, and call its set_epoch to go on from a later epoch."
            )
        super().__setattr__(name, value)

    def __iter__(self) -> LoaderIterator:
        maker = self._maker()
        options = self._workers.prepare(self._source, maker)
        return LoaderIterator(self._next_start, maker, options, self._settings, self._epochs)

    def peek(self) -> Batch:
        """Returns the first batch of the next epoch, and leaves the loader at that epoch.

        Use it to see shapes or to initialise a model. `next(iter(loader))` would move the loader
        on to the following epoch, and a host that did so alone would be ahead of the others. With
        `processes=True` a worker process makes the batch, and stays for the epochs that follow.
        """
        maker = self._maker()
        options = self._workers.prepare(self._source, maker)._replace(read_ahead=1, chunk=1)
        if options.processes is None:
            options = options._replace(workers=0)
        start = dataclasses.replace(self._next_start)
        try:
            with LoaderIterator(start, maker, options, self._settings, 1) as batches:
                return next(batches)
        finally:
            # A notebook keeps the last traceback, and with it this frame's variables. Deleting
            # `self` lets a dropped loader be garbage collected, which ends its worker processes.
            del self

    def close(self) -> None:
        """Ends the worker processes, and every iterator whose workers are running.

        Dropping the loader and its iterators does the same. A later `iter` starts new workers.
        """
        self._workers.close()

    def set_epoch(self, epoch: int) -> None:
        """Makes the next `iter` start at this epoch, counted from 0."""
        # `NextStart` holds the epoch at which the next `iter` starts, and running iterators update
        # it. A new one is made, so that they cannot overwrite the epoch that is set here.
        self._next_start = NextStart(self._next_start.ordered, checks.integer("epoch", epoch, 0))

    def _maker(self) -> BatchMaker:
        self._source.check_length()
        schedule = self._shard or self._schedule
        if self._shard is None and jax.distributed.is_initialized():
            schedule = self._sharded((jax.process_index(), jax.process_count()))
        return BatchMaker(schedule, *self._functions)

    def __len__(self) -> int:
        if self._epochs is None:
            raise TypeError("A loader with epochs=None runs for ever, so it has no length.")
        return self._epochs * self._schedule.per_epoch

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        shown = {
            key: self._settings[key] for key in ("batch_size", "shuffle", "seed", "last_batch")
        }
        shown["epochs"] = self._epochs
        shown["workers"], shown["processes"] = self._workers.workers, self._workers.processes
        if self._shard is not None:
            shown["shard"] = (self._shard.index, self._shard.count)
        options = ", ".join(f"{key}={value!r}" for key, value in shown.items())
        weighted = ", weighted" if self._settings["sampling_weights"] else ""
        return (
            f"DataLoader({self._source!r}, {options}; {self._schedule.per_epoch:,} batches an "
            f"epoch{weighted}, next epoch {self._next_start.epoch})"
        )

    def _sharded(self, shard: tuple[int, int]) -> Schedule:
        index, count = checks.shard(shard)
        schedule = dataclasses.replace(self._schedule, index=index, count=count)
        if not self._settings["shuffle"] and (message := starved_shard(self._source, schedule)):
            warnings.warn(message, stacklevel=3)
        return schedule


_OPTIONS = frozenset(inspect.signature(DataLoader).parameters)


def _weights(values: ArrayLike, rows: int, shuffle: bool) -> np.ndarray:
    if not shuffle:
        raise ValueError("sampling_weights draws rows at random, so it needs shuffle=True.")
    weights = to_numpy(values, "sampling_weights").astype("<f8")
    if weights.shape != (rows,):
        raise ValueError(
            f"sampling_weights has shape {weights.shape} but the source has {rows:,} rows; give "
            "one weight a row."
        )
    invalid = np.flatnonzero(~np.isfinite(weights) | (weights < 0))
    if invalid.size:
        raise ValueError(
            f"sampling_weights[{invalid[0]}] is {weights[invalid[0]]}, but weights must be finite "
            "and not negative. To use signed weights, draw by their size and keep the sign as data."
        )
    if not weights.any():
        raise ValueError("sampling_weights are all zero; at least one must be positive.")
    return weights / weights.max()  # With weights of at most 1, their sum cannot overflow.


def _digest(weights: np.ndarray) -> str:
    return hashlib.blake2b(weights.data, digest_size=8).hexdigest()
