"""Groups the single examples of an iterable into batches, with no threads.

Each call reads just enough examples for one batch, so the stream's state is the iterable's own
state, and whether the iterable has ended. For example, five examples with `batch_size=2` give
batches of 2, 2 and 1. A state saved after the first batch holds the iterable's state after two
examples.
"""

import contextlib
import copy
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from jaxlayers.data.core import checks, tables
from jaxlayers.data.core.checks import LastBatch
from jaxlayers.data.core.row_lists import copied
from jaxlayers.data.core.stream import NotResumable, State, Stream, saved, snapshot
from jaxlayers.data.core.trees import Batch, Row
from jaxlayers.data.sources.items import stack
from jaxlayers.data.streams.stage import Stage

# The pairs of methods that save and restore a position: Grain's, and PyTorch's.
_STATE_METHODS = (("get_state", "set_state"), ("state_dict", "load_state_dict"))


def batch(
    examples: Iterable[Row],
    batch_size: int,
    *,
    collate: Callable[[list[Row]], Batch] | None = None,
    last_batch: LastBatch = "keep",
) -> Stream:
    """Groups single examples, such as those of an `IterableDataset`, into batches.

    The stream reads no further ahead than the next batch needs. Each example is copied as it
    arrives, so the iterable may reuse its arrays for the next example.

    Args:
        examples: Any iterable of examples. An example is a pytree of arrays, numbers and strings.
        batch_size: The number of examples in a batch.
        collate: Makes a batch of a list of examples, as `pad_to(n)` does. `collate=list` gives
            the lists that `pack` takes. By default, the examples are stacked along a new first
            axis, and a None among floats becomes NaN. If a leaf has been None in every example so
            far, it is None in the batch too.
        last_batch: What becomes of the examples left at the end. `"keep"`: a short batch.
            `"drop"`: nothing. `"pad"`: they are repeated to a full batch, and every batch comes as
            `(batch, mask)`, with the mask false on the padding.

    Returns:
        A `Stream` of batches. It can be saved if `examples` or its iterator has `get_state` and
        `set_state`, or `state_dict` and `load_state_dict`. Resuming is only as exact as those
        methods are: a Hugging Face dataset skips the examples that were in its shuffle buffer. All
        iterators of such a dataset share one position, so use one iterator at a time.

    Examples:
        >>> import numpy as np
        >>> import jaxlayers as jl
        >>> examples = ({"image": np.zeros((8, 8)), "label": n} for n in range(5))
        >>> [batch["image"].shape for batch in jl.batch(examples, 2)]
        [(2, 8, 8), (2, 8, 8), (1, 8, 8)]
    """
    batch_size = checks.integer("batch_size", batch_size, 1)
    checks.last_batch(last_batch, batch_size)
    if collate is not None and not callable(collate):
        raise TypeError(f"collate must be a function of a list of examples, but got {collate!r}.")
    return _Batch(examples, batch_size, collate, last_batch)


class _Examples(Stream):
    """A user's iterable of examples as a `Stream`.

    The position is saved and restored with the iterator's methods, or else with the iterable's.
    """

    def __init__(self, iterable: Iterable[Row], iterator: Iterator[Row]) -> None:
        self._iterable, self._iterator = iterable, iterator

    def __next__(self) -> Row:
        return next(self._iterator)

    def _methods(self) -> tuple[object, Callable[[], State], Callable[[State], object]]:
        """Returns the object that knows the position, and its methods that save and restore it."""
        owners = (self._iterator, self._iterable)
        for owner, (save, restore) in itertools.product(owners, _STATE_METHODS):
            if hasattr(owner, save) and hasattr(owner, restore):
                return owner, getattr(owner, save), getattr(owner, restore)
        raise NotResumable(
            f"A {type(self._iterable).__name__} has neither get_state and set_state nor state_dict "
            "and load_state_dict, so its position cannot be saved. Give it one of these pairs, or "
            "use a DataLoader if it can be indexed."
        )

    def get_state(self) -> State:
        _, save, _ = self._methods()
        return save()

    def set_state(self, state: State) -> None:
        owner, _, restore = self._methods()
        restore(copy.deepcopy(state))
        # A position restored on the iterable only applies to iterators made afterwards, so a new
        # iterator is made.
        if owner is self._iterable:
            self._iterator = iter(self._iterable)

    def close(self) -> None:
        """Does nothing, because the iterable belongs to the user."""

    def __repr__(self) -> str:
        return f"<{type(self._iterable).__name__}>"


class _HuggingFaceExamples(_Examples):
    """An iterator over a Hugging Face `IterableDataset`.

    The dataset's own methods would resume in the wrong place, with no error, in three ways:

    - Until an iterator has given its first example, `state_dict` describes the previous iterator.
    - A loaded state is ignored unless the dataset is in the epoch of that state.
    - A loaded state stays loaded, so every later pass over the data would start from it.
    """

    def __init__(self, dataset: Any) -> None:
        self._iterable = self._dataset = dataset
        # The user may have called `load_state_dict` on the dataset already. Our `get_state` must
        # return that state until the first example is read, or a resumed job would go back to the
        # start of the data. Only a private attribute of the dataset exposes the state.
        self._users_start = getattr(dataset, "_starting_state_dict", None)
        self.set_state({"epoch": dataset.epoch, "state_dict": self._users_start})

    def _iterate(self, start: Mapping[str, Any]) -> Iterator[Row]:
        self._dataset.set_epoch(start["epoch"])
        self._dataset.load_state_dict(copy.deepcopy(start["state_dict"]))
        try:
            examples = iter(self._dataset)
            first = list(itertools.islice(examples, 1))
        finally:
            self._dataset.load_state_dict(self._users_start)
        self._started = True
        yield from itertools.chain(first, examples)

    def get_state(self) -> State:
        if not self._started:
            return self._start
        return {"epoch": self._start["epoch"], "state_dict": self._dataset.state_dict()}

    def set_state(self, state: State) -> None:
        checks.state(state, {"epoch", "state_dict"}, "batch over a Hugging Face stream")
        self._start, self._started = copy.deepcopy(state), False
        self._iterator = self._iterate(self._start)


def _stream_of(examples: Iterable[Row]) -> Stream:
    if tables.is_instance(examples, "datasets", "IterableDataset"):
        return _HuggingFaceExamples(examples)
    iterator = iter(examples)
    return iterator if isinstance(iterator, Stream) else _Examples(examples, iterator)


class _Batch(Stage):
    """The stream that `batch` returns.

    It never reads examples ahead, so after each batch the iterable's own state says where to
    resume.
    """

    def __init__(
        self,
        examples: Iterable[Row],
        size: int,
        collate: Callable[[list[Row]], Batch] | None,
        last_batch: LastBatch,
    ) -> None:
        super().__init__(examples, _stream_of)
        self._size, self._collate, self._last_batch = size, collate, last_batch
        self.lists_rows = collate is list
        # `fresh` promises later stages that a batch never changes once it is returned. A user's
        # `collate` cannot promise that, since it may refill the same arrays for every batch.
        self.fresh = collate is None or collate is list
        # The previous batch, sliced to zero rows. It supplies a leaf's dtype when the current
        # examples do not show it: when the values are all None, or are 64-bit hashes that needed
        # uint64 in the previous batch but all happen to fit int64 in this one.
        self._previous: Batch = None
        self._start(snapshot(self._source), ended=False)

    def _start(self, source_state: State, ended: bool) -> None:
        # The iterable's state after the last batch handed out, and whether it was exhausted. The
        # flag is stored separately because many iterables reset their state to the start when they
        # run out.
        self._position = (source_state, ended)
        self._examples: list[Row] = []
        self._ended = ended
        self._interrupted = False

    def _gather(self) -> None:
        """Reads examples until there are enough for a batch, or no more."""
        if self._interrupted:
            # The previous call was interrupted, as by Ctrl-C. An exception ends a generator for
            # good, which would look like the end of the data. So the iterable is rewound to the end
            # of the last batch, if its position can be saved.
            with contextlib.suppress(NotResumable, NotImplementedError):
                self.set_state(self.get_state())
        self._interrupted = True
        while len(self._examples) < self._size and not (self._ended or self._closed):
            try:
                example = next(self._source)
            except StopIteration:
                self._ended = True
            else:
                self._examples.append(copied(example))
        self._interrupted = False

    def _make(self) -> Batch:
        self._gather()
        examples, count = self._examples, len(self._examples)
        if self._closed or not count or (count < self._size and self._last_batch == "drop"):
            raise StopIteration
        if self._last_batch == "pad":
            repeats = [copied(examples[slot % count]) for slot in range(count, self._size)]
            result = self._collated(examples + repeats), np.arange(self._size) < count
        else:
            result = self._collated(examples)
        self._position, self._examples = (snapshot(self._source), self._ended), []
        return result

    def _collated(self, examples: list[Row]) -> Batch:
        if self._collate is None:
            result = stack(examples, range(len(examples)), "examples", self._earlier_value)
            self._previous = jax.tree.map(lambda leaf: leaf[:0].copy(), result)
            return result
        result = checks.call("The collate of batch", self._collate, examples)
        if result is None:
            raise TypeError("The collate of batch returned None; it must return the batch.")
        return result

    def _earlier_value(self, path: str) -> np.ndarray | None:
        """Returns zeros like one row of the leaf at `path` in the previous batch, or else None.

        `stack` needs this when the current examples do not show the leaf's shape or dtype, as when
        the leaf is None in all of them.
        """
        for keys, leaf in jax.tree.leaves_with_path(self._previous):
            if jax.tree_util.keystr(keys) == path:
                return np.zeros(leaf.shape[1:], leaf.dtype)
        return None

    def get_state(self) -> State:
        """Returns the position after the last batch handed out."""
        source_state, ended = self._position
        return {
            "version": checks.STATE_VERSION,
            "source": saved(self._source, source_state),
            "ended": ended,
        }

    def set_state(self, state: State) -> None:
        """Goes to a saved position."""
        checks.state(state, set(self.get_state()), "batch")
        with self._next_lock:
            self._source.set_state(state["source"])
            # The given state is stored, instead of asking the source for its state, because some
            # iterables report a restored position only after their next example.
            self._start(copy.deepcopy(state["source"]), bool(state["ended"]))
            self._reopen()

    def __repr__(self) -> str:
        return self._describe(f"batch: {self._size:,} examples at a time")
