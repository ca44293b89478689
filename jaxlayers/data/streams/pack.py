"""Packs rows of varying length into bins of one length, with no threads.

For each batch, the stream reads rows until the waiting ones would fill its bins twice over. It
places them by best fit: each row goes to the fullest bin that still has room for it. Rows that fit
nowhere wait for the next batch, in which they are the oldest and go first.

For example, take two bins of length 4, and rows A to F of lengths 3, 2, 3, 2, 1 and 4. The oldest
rows, A and B, open the bins. C fits in neither, D joins B, F fits in neither, and E joins A:

    bin 0: A A A E      bin 1: B B D D      waiting: C, F

A state holds the source's state from before the oldest waiting row, and one bit for each row read
since then, which is set if the row still waits. Resuming reads those rows again, and drops the ones
whose bit is clear. With `split=True`, each piece of a long row counts as a row throughout.
"""

import bisect
import itertools
import operator
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from jaxlayers.data.core import checks, host_arrays
from jaxlayers.data.core.padding import Padding, PadValue
from jaxlayers.data.core.row_lists import (
    by_name,
    end_to_end,
    is_sequence,
    refuse_scalars,
    without_padding,
)
from jaxlayers.data.core.stream import NO_STATE, State, Stream, saved, snapshot
from jaxlayers.data.core.trees import Batch, Row, to_array
from jaxlayers.data.streams.stage import Stage

# `pack` reads ahead until it has enough rows to fill this many batches, and fills the next batch
# from those rows. Changing this number would change the batches that follow a saved state.
_CANDIDATE_BATCHES = 2
# To see whether enough rows are waiting to be packed, `_candidates` sums their lengths this many
# rows at a time, and stops once there are enough. Summing all of them would be slow: with
# `split=True`, very long documents can leave millions of pieces waiting.
_MEASURED_AT_ONCE = 512
# The limit on `length * batch_size`. It is far above real use, and turns a mistyped argument into
# an error before memory runs out.
_MOST_VALUES_IN_BATCH = 1 << 31


def pack(
    batches: Iterable[list[Row]],
    length: int | Mapping[str, int],
    batch_size: int,
    *,
    pad_value: PadValue = 0,
    truncate: bool = False,
    split: bool = False,
    shard: tuple[int, int] | None = None,
) -> Stream:
    """Packs rows into batches of `batch_size` bins, each `length` long.

    Each leaf comes as `[batch_size, length, ...]`, with `<name>_segment_ids`, which number the rows
    of a bin from 0 and are -1 on padding, and `<name>_positions`, which count within a row. A
    scalar leaf counts as one value. No row is lost: the last batch may have empty bins.

    Args:
        batches: Lists of rows, as from `DataLoader(..., collate=list, last_batch="keep")`. Rows are
            dicts, whose nested names come dotted, or lone arrays, which are named `"values"`.
        length: The room in a bin: one number for every leaf, or a dict with one for each.
        batch_size: The number of bins in each batch. With sharding, it is the number for one shard.
        pad_value: What fills the unused end of a bin: one value, or a dict by leaf name.
        truncate: Whether to drop the end of a row that is longer than a bin.
        split: Whether to cut a row that is longer than a bin into pieces, so that no value is
            lost. Each piece is packed as a row of its own, with positions from 0 and a copy of the
            row's scalars. The other leaves are cut at the same places, and so need one length.
            With neither `split` nor `truncate`, such a row is an error.
        shard: `(index, count)`, for when every host reads all the rows. Each host then packs `count
            * batch_size` bins and keeps its slice of them, so all hosts get the same number of
            batches. If `batches` is already a shard, leave this out. `batches` must then be
            endless, since the shards' rows would fill different numbers of batches.

    Returns:
        A `Stream` of dicts of NumPy arrays. Its state can be saved if that of `batches` can.

    Examples:
        >>> import jaxlayers as jl
        >>> (batch,) = jl.pack([[{"x": [1, 2, 3]}, {"x": [4, 5]}, {"x": [6]}]], 4, 2)
        >>> batch["x"].tolist(), batch["x_segment_ids"].tolist()
        ([[1, 2, 3, 6], [4, 5, 0, 0]], [[0, 0, 0, 1], [0, 0, -1, -1]])
        >>> (batch,) = jl.pack([[{"x": [1, 2, 3, 4, 5, 6]}, {"x": [7]}]], 4, 2, split=True)
        >>> batch["x"].tolist()
        [[1, 2, 3, 4], [5, 6, 7, 0]]
    """
    length = checks.lengths("length", length)
    batch_size = checks.integer("batch_size", batch_size, 1, checks.MOST_PADDED_LENGTH)
    longest = max(length.values(), default=0) if isinstance(length, dict) else length
    checks.integer("length times batch_size", longest * batch_size, 0, _MOST_VALUES_IN_BATCH)
    if split and truncate:
        raise ValueError(
            "pack got both split=True and truncate=True. Pass split=True to keep all of a long "
            "row, or truncate=True to keep only its start."
        )
    shard = None if shard is None else checks.shard(shard)
    return _Pack(batches, Padding(length, pad_value, truncate), batch_size, bool(split), shard)


class _Row(NamedTuple):
    """An input row, or a piece of a split row, with the length and the values of each leaf."""

    # Rows are numbered in the order of reading, from 0 when the stream is made or its state is set.
    number: int
    sizes: tuple[int, ...]
    leaves: tuple[np.ndarray, ...]


class _Position(NamedTuple):
    """The rows read but not yet packed, and the source's states from which to read them again."""

    waiting: list[_Row]
    # For each input batch, the number of its first row and the source's state before it. The list
    # starts at the oldest batch that has a waiting row, and ends with the batch to be read next.
    marks: list[tuple[int, State]]


def _choose(rows: list[_Row], room: tuple[int, ...], count: int) -> list[list[_Row]]:
    """Fills `count` bins from these rows, each row going to the fullest bin that has room.

    A row that fits into none of the bins is left out of the result.
    """
    loads = np.array([row.sizes for row in rows]) / room
    # With several leaves, bins and rows are compared by their length in one leaf, `tightest`: the
    # leaf whose values would fill the most bins.
    tightest = int(loads.sum(axis=0).argmax())
    due = max(int(np.searchsorted(loads[:, tightest].cumsum(), count)), count)

    def size(row: _Row) -> int:
        return -row.sizes[tightest]

    # Rows are placed in three groups. The `count` oldest rows go first. They always fit, as there
    # are `count` bins, so no row waits for long and a saved state stays small. Next come the rest
    # of `rows[:due]`, longest first, where `due` is about how many rows it takes to fill the bins.
    # Last come the newer rows, longest first, which fill the remaining gaps.
    queue = [*rows[:count], *sorted(rows[count:due], key=size), *sorted(rows[due:], key=size)]
    bins: list[list[_Row]] = [[] for _ in range(count)]
    # A tuple for each bin, sorted with the fullest bin first: the room left in the leaf `tightest`
    # (the leaf that needs the most bins), the bin's index, and the room left in every leaf.
    free = [(room[tightest], index, room) for index in range(count)]
    for row in queue:
        for at in range(bisect.bisect_left(free, (row.sizes[tightest],)), count):
            _, index, left = free[at]
            left = tuple(map(operator.sub, left, row.sizes))
            if min(left) >= 0:
                del free[at]
                bisect.insort(free, (left[tightest], index, left))
                bins[index].append(row)
                break
    return bins


def _waiting_bits(waiting: list[_Row], first: int, count: int) -> int:
    """Returns a bit mask of the rows that have been read but not yet packed, for a saved state.

    For `i` below `count`, bit `i` is set if the row numbered `first + i` is in `waiting`.
    """
    # `waiting` is sorted by row number, and may end in millions of consecutive numbers, whose flags
    # are set with one slice. Bisection on a row's number minus its index finds where they start.
    # For the numbers [2, 5, 6, 7], that difference is [2, 4, 4, 4], so they start at index 1.
    scattered = bisect.bisect_left(
        range(len(waiting)), first + count - len(waiting), key=lambda i: waiting[i].number - i
    )
    flags = np.zeros(count, bool)
    flags[[row.number - first for row in waiting[:scattered]]] = True
    flags[count - (len(waiting) - scattered) :] = True
    return int.from_bytes(np.packbits(flags, bitorder="little").tobytes(), "little")


class _Pack(Stage):
    """The stream that `pack` returns."""

    def __init__(
        self,
        batches: Iterable[list[Row]],
        padding: Padding,
        size: int,
        split: bool,
        shard: tuple[int, int] | None,
    ) -> None:
        super().__init__(batches)
        own_rows = self.shard is not None and self.shard[1] > 1
        if own_rows and (shard is not None or not self.endless):
            raise ValueError(
                f"pack got shard {self.shard} of a stream"
                + (" and a shard of its own. " if shard else " that ends. ")
                + "Each shard's rows fill another number of batches, so at the end some hosts "
                "would wait for ever. Either give the loader epochs=None and stop after a number "
                "of steps, or give the loader shard=(0, 1) and pack shard=(index, count)."
            )
        index, count = shard or (0, 1)
        self._padding, self._size, self._split = padding, size, split
        self._bins, self._ours = size * count, slice(index * size, (index + 1) * size)
        length = padding.max_lengths
        self._settings = {
            "length": dict(length) if isinstance(length, Mapping) else length,
            "bins": self._bins,
            "shard": list(self.shard) if self.shard and own_rows else None,
        }
        self.shard = shard or self.shard
        self._names: list[str] = []
        self._room: tuple[int, ...] = ()
        self._start(0, 0)

    def _start(self, rows: int, waiting: int) -> None:
        self._now = _Position([], [(0, snapshot(self._source))])
        # After `set_state`, `rows` rows must be read from the source again. `waiting` has a bit for
        # each of them, which is set if the row had not been packed when the state was saved.
        self._again = (rows, waiting)
        self._handed_out: _Position | None = None
        self._first_state = self._now.marks[0][1]
        self._pending: list[list[Row]] = []
        self._ended = False

    def _set_leaves(self, names: list[str]) -> None:
        """Checks the rows' leaf names, and stores how many values of each leaf fit into a bin."""
        length = self._padding.max_lengths
        rooms = length if isinstance(length, Mapping) else dict.fromkeys(names, length or 0)
        if sorted(rooms) != names:
            raise ValueError(
                f"length names {sorted(rooms)} but the rows have {names}. Give each leaf a length, "
                "and drop those that you do not need in a row_transform."
            )
        self._padding.check(names)
        for name, suffix in itertools.product(names, ("_segment_ids", "_positions")):
            if name + suffix in names:
                raise ValueError(f"The rows have a leaf {name + suffix!r}, which pack adds itself.")
        self._names, self._room = names, tuple(rooms[name] for name in names)

    def _rows_of(self, batch: list[Row], first: int) -> list[_Row]:
        """Copies an input batch's rows, and numbers them from `first`.

        A row that is longer than a bin is truncated, split or refused, as the options say.
        """
        if type(batch) is not list:
            raise TypeError(
                f"pack takes batches that are lists of rows, but got a {type(batch).__name__}. "
                "Give the loader or jl.batch collate=list and last_batch='keep'."
            )
        if not batch:
            return []
        columns = without_padding(by_name(batch, "pack"))
        refuse_scalars(columns, "pack")
        if not self._names:
            self._set_leaves(list(columns))
        if list(columns) != self._names:
            raise ValueError(
                f"A batch's rows have {list(columns)} but earlier ones had {self._names}; pack "
                "needs the same leaves in all rows."
            )
        scalars = {name for name, column in columns.items() if not is_sequence(column[0])}
        leaves = []
        for (name, column), room in zip(columns.items(), self._room, strict=True):
            if name in scalars:
                values, lengths = to_array(column, repr(name)), np.ones(len(column), int)
            else:
                values, lengths = end_to_end(column, repr(name), self._padding.value_for(name))
            if lengths.max() > room and not (self._split or self._padding.truncate):
                raise ValueError(
                    f"A row's {name!r} has {lengths.max():,} values but a bin holds {room:,}; "
                    "raise length, or pass split=True or truncate=True."
                )
            starts = (np.cumsum(lengths) - lengths).tolist()
            sizes = (lengths if self._split else np.minimum(lengths, room)).tolist()
            leaves.append([values[i : i + n] for i, n in zip(starts, sizes, strict=True)])
        rows: Iterable[tuple[np.ndarray, ...]] = zip(*leaves, strict=True)
        if self._split:
            rows = (piece for row in rows for piece in self._pieces(row, scalars))
        return [_Row(number, tuple(map(len, row)), row) for number, row in enumerate(rows, first)]

    def _pieces(
        self, row: tuple[np.ndarray, ...], scalars: set[str]
    ) -> Iterator[tuple[np.ndarray, ...]]:
        """Yields a row whole if it fits a bin, and otherwise in pieces that do."""
        if all(map(operator.le, map(len, row), self._room)):
            yield row
            return
        leaves = dict(zip(self._names, row, strict=True))
        lengths = {name: len(leaf) for name, leaf in leaves.items() if name not in scalars}
        if len(set(lengths.values())) > 1:
            raise ValueError(
                f"A row that is longer than a bin has leaves of the lengths {lengths}. split=True "
                "cuts all leaves at the same places, so they need one length. Raise length, or "
                "drop the other leaves in a row_transform."
            )
        step = min(room for name, room in zip(leaves, self._room, strict=True) if name in lengths)
        for start in range(0, max(lengths.values()), step):
            yield tuple(
                x if name in scalars else x[start : start + step] for name, x in leaves.items()
            )

    def _read(self) -> None:
        """Reads the source's next batch, and adds its rows to those that wait to be packed."""
        waiting, marks = self._now
        (first, before), (again, bits) = marks[-1], self._again
        # The input batch is kept in `_pending` until its rows have been added to the waiting rows,
        # so that Ctrl-C in between does not lose it.
        self._pending = self._pending or list(itertools.islice(self._source, 1))
        self._ended = not self._pending
        rows = [] if self._ended else self._rows_of(self._pending[0], first)
        stop = first + len(rows)
        if first < again and (self._ended or stop > again):
            raise ValueError(
                f"The state was saved after batches of {again:,} rows, but those now have "
                f"{stop:,}. Resume with the same source and options. The source must give the same "
                "rows again, which one with a shuffle buffer, such as Hugging Face's, does not."
            )
        if first < again:
            flags = f"{bits:0{again}b}"[::-1]
            rows = [row for row in rows if flags[row.number] == "1"]
        if not self._ended:
            after = NO_STATE if before is NO_STATE else snapshot(self._source)
            self._now, self._pending = _Position(waiting + rows, [*marks, (stop, after)]), []

    def _candidates(self) -> list[_Row]:
        """Returns the oldest rows not yet packed, enough to fill `_CANDIDATE_BATCHES` batches.

        It reads from the source as needed, and returns fewer rows only once the source has ended.
        """
        counted, totals = 0, np.zeros(())
        while True:
            waiting, marks = self._now
            if marks[-1][0] >= self._again[0] and counted < len(waiting):
                # An empty row counts as having length 1. Otherwise an endless stream of empty rows
                # would never fill the bins, and this loop would read for ever.
                rows = waiting[counted : counted + _MEASURED_AT_ONCE]
                sizes = np.maximum([row.sizes for row in rows], 1)
                sums = totals + sizes.cumsum(axis=0)
                enough = (sums >= np.multiply(self._room, _CANDIDATE_BATCHES * self._bins)).any(
                    axis=1
                )
                if enough.any():
                    return waiting[: counted + int(enough.argmax()) + 1]
                counted, totals = counted + len(rows), sums[-1]
            elif self._ended:
                return waiting
            else:
                self._read()

    def _make(self) -> Batch:
        rows = self._candidates()
        if not rows or self._closed:
            raise StopIteration
        bins = _choose(rows, self._room, self._bins)
        batch = self._filled(bins[self._ours], rows)
        waiting, marks = self._now
        placed = {row.number for rows in bins for row in rows}
        waiting = [row for row in rows if row.number not in placed] + waiting[len(rows) :]
        oldest = waiting[0].number if waiting else marks[-1][0]
        marks = marks[bisect.bisect_right(marks, oldest, key=operator.itemgetter(0)) - 1 :]
        self._now = self._handed_out = _Position(waiting, marks)
        return batch

    def _filled(self, bins: list[list[_Row]], candidates: list[_Row]) -> dict[str, np.ndarray]:
        """Returns the batch in which each bin's rows lie end to end, followed by padding.

        Each leaf comes with `<name>_segment_ids`, which say which row of its bin a value is from,
        and `<name>_positions`, which give the value's index within that row.
        """
        rows = [row for rows in bins for row in rows]
        counts = np.array([len(rows) for rows in bins])
        edges = np.concatenate([[0], np.cumsum(counts)])
        segments = (np.arange(len(rows)) - np.repeat(edges[:-1], counts)).astype(np.int32)
        batch = {}
        for slot, (name, room) in enumerate(zip(self._names, self._room, strict=True)):
            # This shard's bins may hold no values of this leaf, so the empty array `blank` supplies
            # the dtype and trailing shape. It comes from `candidates`, the rows offered to the bins
            # of all shards. The longest row is used because an empty one may have the wrong dtype.
            blank = max((row.leaves[slot] for row in candidates), key=len)[:0]
            arrays = [row.leaves[slot] for row in rows if row.sizes[slot]]
            values, _ = end_to_end(arrays or [blank], repr(name))
            lengths = np.array([row.sizes[slot] for row in rows], np.int32)
            starts = np.concatenate([[0], np.cumsum(lengths)]).astype(np.int32)
            used = np.arange(room) < np.diff(starts[edges])[:, None]
            positions = np.arange(len(values), dtype=np.int32) - np.repeat(starts[:-1], lengths)
            for key, real, fill in (
                (name, values, self._padding.fill(name, f"The leaf {name!r}", values.dtype)),
                (f"{name}_positions", positions, 0),
                (f"{name}_segment_ids", np.repeat(segments, lengths), -1),
            ):
                batch[key] = host_arrays.empty((*used.shape, *real.shape[1:]), real.dtype)
                batch[key][...] = fill
                batch[key][used] = real
        return dict(sorted(batch.items()))

    def get_state(self) -> State:
        """Returns the state from which to resume after the last batch handed out."""
        source, (rows, bits) = self._first_state, self._again
        if (position := self._handed_out) is not None:
            first, source = position.marks[0]
            rows = position.marks[-1][0] - first
            bits = _waiting_bits(position.waiting, first, rows)
        return {
            "version": checks.STATE_VERSION,
            "source": saved(self._source, source),
            "rows": rows,
            "waiting": f"{bits:x}",
            **self._settings,
            **({"split": True} if self._split else {}),
        }

    def set_state(self, state: State) -> None:
        """Resumes from a saved state. Input batches with rows not yet packed are read again."""
        checks.state(state, set(self.get_state()) - {"split"}, "pack")
        if state["shard"] != self._settings["shard"]:
            raise ValueError(
                f"The state is that of shard {state['shard']} but this is shard "
                f"{self._settings['shard']}. Shards that pack their own rows each save and restore "
                "their own state; with pack's shard=, all share one."
            )
        checks.same_settings(
            {"split": False, **state}, self._settings | {"split": self._split}, "pack"
        )
        rows = checks.integer("The state's rows", state["rows"], 0)
        waiting = int(state["waiting"], 16)
        if waiting >> rows:
            raise ValueError(f"The state has {rows:,} rows, but marks later ones as waiting.")
        with self._next_lock:
            before = self._source.get_state()
            self._source.set_state(state["source"])
            if self._settings["shard"] and not self._source.endless:
                self._source.set_state(before)
                raise ValueError(
                    "The state is that of a run that ends, at which shards that pack their own "
                    "rows would leave a host waiting. Leave its 'end_epoch' at None."
                )
            self._start(rows, waiting)
            self._reopen()

    def __repr__(self) -> str:
        return self._describe(f"pack: {self._size:,} bins of length {self._padding.max_lengths}")
