"""Packs whole rows of varying length into bins of one length, with no threads."""

import bisect
import itertools
import operator
from collections.abc import Iterable, Mapping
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

# A batch chooses among so many batches' worth of rows. Saved states depend on it.
_CHOICE = 2


def pack(
    batches: Iterable[list[Row]],
    length: int | Mapping[str, int],
    batch_size: int,
    *,
    pad_value: PadValue = 0,
    truncate: bool = False,
    shard: tuple[int, int] | None = None,
) -> Stream:
    """Packs whole rows into batches of `batch_size` bins, each `length` long.

    Each leaf comes as `[batch_size, length, ...]`, with `<name>_segment_ids`, which number the rows
    of a bin from 0 and are -1 on padding, and `<name>_positions`, which count within a row. A
    scalar leaf counts as one value. No row is lost: the last batch may have empty bins.

    Args:
        batches: Lists of rows, as from `DataLoader(..., collate=list, last_batch="keep")`. Rows are
            dicts, whose nested names come dotted, or lone arrays, which are named `"values"`.
        length: The room in a bin: one number for every leaf, or a dict with one for each.
        batch_size: The bins in each result. Over a shard, it counts that shard's bins.
        pad_value: One value, or a dict by name.
        truncate: Whether to cut a row that is longer than a bin. Otherwise it is an error.
        shard: `(index, count)`, if every shard is given all the rows. Each then packs `count` times
            as many bins and keeps its slice, so all end together. A stream that is a shard itself
            must be endless, since the shards' rows would fill different numbers of batches.

    Returns:
        A `Stream` of dicts of NumPy arrays. It can be saved if the iterator of `batches` can.

    Examples:
        >>> import jaxlayers as jl
        >>> (batch,) = jl.pack([[{"x": [1, 2, 3]}, {"x": [4, 5]}, {"x": [6]}]], 4, 2)
        >>> batch["x"].tolist(), batch["x_segment_ids"].tolist()
        ([[1, 2, 3, 6], [4, 5, 0, 0]], [[0, 0, 0, 1], [0, 0, -1, -1]])
    """
    padding = Padding(checks.lengths("length", length), pad_value, truncate)
    batch_size = checks.integer("batch_size", batch_size, 1, checks.MOST_PADDED_LENGTH)
    return _Pack(batches, padding, batch_size, None if shard is None else checks.shard(shard))


class _Row(NamedTuple):
    # Counted from the first row that was read since the stream was made or its state set.
    number: int
    sizes: tuple[int, ...]
    leaves: tuple[np.ndarray, ...]


class _Position(NamedTuple):
    """The rows that wait for a bin, and what it takes to read them again."""

    waiting: list[_Row]
    # Each input batch's first row and the state before it, from the oldest with a waiting row on.
    # The last entry is for the batch that is to be read next.
    marks: list[tuple[int, State]]


def _choose(rows: list[_Row], room: tuple[int, ...], count: int) -> list[list[_Row]]:
    """Fills `count` bins from these rows, each row going to the fullest bin that has room."""
    loads = np.array([row.sizes for row in rows]) / room
    tightest = int(loads.sum(axis=0).argmax())
    due = max(int(np.searchsorted(loads[:, tightest].cumsum(), count)), count)

    def size(row: _Row) -> int:
        return -row.sizes[tightest]

    # The oldest rows always fit, so none waits for long and a state stays short. The next ones go
    # in from the largest down, and the newest fill the gaps.
    queue = [*rows[:count], *sorted(rows[count:due], key=size), *sorted(rows[due:], key=size)]
    bins: list[list[_Row]] = [[] for _ in range(count)]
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


class _Pack(Stage):
    def __init__(
        self,
        batches: Iterable[list[Row]],
        padding: Padding,
        size: int,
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
        self._padding, self._size = padding, size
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
        # How many rows a resumed run reads again, and a bit for each of those that still waits.
        self._again = (rows, waiting)
        self._handed_out: _Position | None = None
        self._first_state = self._now.marks[0][1]
        self._in_hand: list[list[Row]] = []
        self._ended = False

    def _learn(self, names: list[str]) -> None:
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
        if type(batch) is not list:
            raise TypeError(
                f"pack takes batches that are lists of rows, but got a {type(batch).__name__}. "
                "Give the loader collate=list and last_batch='keep'."
            )
        if not batch:
            return []
        columns = without_padding(by_name(batch, "pack"))
        refuse_scalars(columns, "pack")
        if not self._names:
            self._learn(list(columns))
        if list(columns) != self._names:
            raise ValueError(
                f"A batch's rows have {list(columns)} but earlier ones had {self._names}; pack "
                "needs the same leaves in all rows."
            )
        sizes, leaves = [], []
        for (name, column), room in zip(columns.items(), self._room, strict=True):
            if is_sequence(column[0]):
                values, lengths = end_to_end(column, repr(name), self._padding.value_for(name))
            else:
                values, lengths = to_array(column, repr(name)), np.ones(len(column), int)
            if lengths.max() > room and not self._padding.truncate:
                raise ValueError(
                    f"A row's {name!r} has {lengths.max():,} values but a bin holds {room:,}; "
                    "raise length, or pass truncate=True."
                )
            starts = (np.cumsum(lengths) - lengths).tolist()
            sizes.append(np.minimum(lengths, room).tolist())
            leaves.append([values[i : i + n] for i, n in zip(starts, sizes[-1], strict=True)])
        numbers = itertools.count(first)
        return list(map(_Row, numbers, zip(*sizes, strict=True), zip(*leaves, strict=True)))

    def _read(self) -> None:
        waiting, marks = self._now
        (first, before), (again, bits) = marks[-1], self._again
        # Kept until its rows are, so that Ctrl-C in between loses none.
        self._in_hand = self._in_hand or list(itertools.islice(self._source, 1))
        self._ended = not self._in_hand
        rows = [] if self._ended else self._rows_of(self._in_hand[0], first)
        stop = first + len(rows)
        if first < again and (self._ended or stop > again):
            raise ValueError(
                f"The state was saved after batches of {again:,} rows, but those now have "
                f"{stop:,}. Resume with the same source and options."
            )
        if first < again:
            rows = [row for row in rows if bits >> row.number & 1]
        if not self._ended:
            after = NO_STATE if before is NO_STATE else snapshot(self._source)
            self._now, self._in_hand = _Position(waiting + rows, [*marks, (stop, after)]), []

    def _candidates(self) -> list[_Row]:
        """Returns the oldest rows that together overfill the bins, and reads until it has them."""
        counted, totals = 0, np.zeros(())
        while True:
            waiting, marks = self._now
            if marks[-1][0] >= self._again[0] and counted < len(waiting):
                # An empty row counts too, or a run of them would never be enough.
                sizes = np.maximum([row.sizes for row in waiting[counted:]], 1)
                sums = totals + sizes.cumsum(axis=0)
                enough = (sums >= np.multiply(self._room, _CHOICE * self._bins)).any(axis=1)
                if enough.any():
                    return waiting[: counted + int(enough.argmax()) + 1]
                counted, totals = len(waiting), sums[-1]
            if self._ended:
                return waiting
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

    def _filled(self, bins: list[list[_Row]], models: list[_Row]) -> dict[str, np.ndarray]:
        rows = [row for rows in bins for row in rows]
        counts = np.array([len(rows) for rows in bins])
        edges = np.concatenate([[0], np.cumsum(counts)])
        segments = (np.arange(len(rows)) - np.repeat(edges[:-1], counts)).astype(np.int32)
        batch = {}
        for slot, (name, room) in enumerate(zip(self._names, self._room, strict=True)):
            # Rows that are not ours show the dtype and shape, should all our bins be empty.
            model = max((row.leaves[slot] for row in models), key=len)[:0]
            arrays = [row.leaves[slot] for row in rows if row.sizes[slot]]
            values, _ = end_to_end(arrays or [model], repr(name))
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
        """Returns the position after the last batch handed out."""
        source, (rows, bits) = self._first_state, self._again
        if (position := self._handed_out) is not None:
            first, source = position.marks[0]
            rows = position.marks[-1][0] - first
            flags = np.zeros(rows, bool)
            flags[[row.number - first for row in position.waiting]] = True
            bits = int.from_bytes(np.packbits(flags, bitorder="little").tobytes(), "little")
        return {
            "version": checks.STATE_VERSION,
            "source": saved(self._source, source),
            "rows": rows,
            "waiting": f"{bits:x}",
            **self._settings,
        }

    def set_state(self, state: State) -> None:
        """Goes to a saved position. The input batches that still had rows are read again."""
        checks.state(state, set(self.get_state()), "pack")
        if state["shard"] != self._settings["shard"]:
            raise ValueError(
                f"The state is that of shard {state['shard']} but this is shard "
                f"{self._settings['shard']}. Shards that pack their own rows each save and restore "
                "their own state; with pack's shard=, all share one."
            )
        checks.same_settings(state, self._settings, "pack")
        rows = checks.integer("The state's rows", state["rows"], 0)
        waiting = int(state["waiting"], 16)
        if waiting >> rows:
            raise ValueError(f"The state has {rows:,} rows, but marks later ones as waiting.")
        with self._turn:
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
