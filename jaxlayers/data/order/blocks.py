"""The order of an epoch over a source that is too large for memory and is read in blocks.

The source is cut into a few lanes of consecutive blocks, and only one block of each lane is open at
a time. The epoch is cut into windows of a few MiB, and each window takes rows from every lane in
proportion to the lane's size. So even a sorted file gives windows that hold all its parts.

Three things are shuffled: the blocks within a lane, short runs of consecutive rows within a block,
and the rows within a window. For example, six blocks in two lanes might be read like this:

    lane 0, blocks 0-2:    2 2 2 2 0 0 0 0 1 1 1 1
    lane 1, blocks 3-5:    4 4 4 4 5 5 5 5 3 3 3 3
    window:                0 0 0 1 1 1 2 2 2 3 3 3

Window 1 holds a quarter of blocks 2 and 4 and half of blocks 0 and 5, in a random order.

Saved states depend on this order, so neither it nor the constants below may change.
"""

import bisect
import dataclasses
import itertools
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jaxlayers.data.core.host_arrays import MIB
from jaxlayers.data.order.permutation import apportion, draw, make_key, permutation

# The default memory budget for the decoded blocks that are held at once, one for each lane.
_OPEN_BYTES = 128 * MIB
# The default limit on the number of lanes. More lanes shuffle better, but filling a window takes at
# least one NumPy copy for each lane and column.
_MOST_LANES = 32
# The limit on the number of lanes if the user passes `shuffle_memory`, and thereby asks for a
# better shuffle even if windows take longer to fill.
_MOST_LANES_ON_REQUEST = 1024
# The sources passed to `concatenate` are its parts. Each part gets lanes of its own, and so its
# exact share of every window, if the memory allows and there are at most this many parts.
_MOST_PARTS = 256
_WINDOW_BYTES = 8 * MIB
_MOST_WINDOW_ROWS = 1 << 16
# Rows are shuffled within a block in runs of consecutive rows. The runs are made short enough that
# a window holds at least this many (or else are single rows), so that few rows of a batch were
# neighbours in the file.
_RUNS_IN_WINDOW = 1024


class ShuffleMemory(NamedTuple):
    """The memory budget for the decoded blocks that the shuffle holds at once.

    Attributes:
        total: The loader's `shuffle_memory` in bytes, or None for the default.
        partitions: Into how many ranges of rows the loader's `partitions` cuts the source, or 1.
            Each range is shuffled by itself, with an equal share of the budget.
    """

    total: int | None = None
    partitions: int = 1


@dataclasses.dataclass(frozen=True)
class BlockInfo:
    """What the order needs to know about a block.

    Attributes:
        rows: How many rows the block gives.
        nbytes: About how much memory they take.
        part: The index of the argument of `concatenate` that the block comes from. Nested calls of
            `concatenate` each contribute an index.
        file: Which file it belongs to.
        continues: Whether the block is cheap to read only right after the previous block. This is
            true of every piece but the first of a huge Parquet row group.
    """

    rows: int
    nbytes: int
    _: dataclasses.KW_ONLY
    part: tuple[int, ...] = ()
    file: Hashable = None
    continues: bool = False


class BlockRead(NamedTuple):
    """One read of a block.

    Without sampling weights, an epoch reads each block once and takes all its rows, and
    `first_draw` is None. With sampling weights, the epoch draws a sequence of random rows from each
    block, and may need several reads to take them. One read takes `rows` of the draws, starting at
    `first_draw`.
    """

    block: int
    rows: int
    nbytes: int
    first_draw: int | None = None


class Window(NamedTuple):
    """Says which rows make up one window, and which blocks to start decoding for later windows.

    A `BlockRead` is identified here by a pair: the index of its lane, and its index within that
    lane.

    Attributes:
        rows: How many rows the window has.
        pieces: Each block read that the window takes rows from, with the slice of that read's
            shuffled rows to take.
        soon: The block reads that later windows need, and that are worth starting now.
        reached: How many rows each lane has given by the end of the window.
        shift: All windows of one size are shuffled by the same permutation. This number is added to
            its entries, modulo the size, to vary it from window to window.
    """

    rows: int
    pieces: list[tuple[tuple[int, int], slice]]
    soon: list[tuple[int, int]]
    reached: list[int]
    shift: int


@dataclasses.dataclass
class Lane:
    """The block reads of one lane, in the order in which an epoch makes them."""

    reads: list[BlockRead]

    def __post_init__(self) -> None:
        self.edges = list(itertools.accumulate((read.rows for read in self.reads), initial=0))

    def between(self, start: int, stop: int) -> Iterator[tuple[int, slice]]:
        """Finds the block reads that hold rows `start` to `stop` of the lane.

        Yields the index of each such read, and the slice of that read's own rows that lies in the
        range.
        """
        while start < stop:
            index = bisect.bisect_right(self.edges, start) - 1
            first, end = self.edges[index], min(self.edges[index + 1], stop)
            yield index, slice(start - first, end - first)
            start = end


class BlockOrder:
    """Lays out the lanes and windows of each epoch."""

    def __init__(
        self,
        blocks: Sequence[BlockInfo],
        seed: int,
        shuffle: bool,
        weights: np.ndarray | None,
        memory: ShuffleMemory,
    ) -> None:
        self._blocks = blocks
        self.memory = memory
        self._seed = seed
        self._shuffle = shuffle
        self._reads = [BlockRead(index, b.rows, b.nbytes) for index, b in enumerate(blocks)]
        edges = list(itertools.accumulate(block.rows for block in blocks))
        self._weights = None if weights is None else np.split(weights, edges[:-1])
        self.rows = edges[-1]
        self.row_bytes = max(sum(block.nbytes for block in blocks) // self.rows, 1)
        window_bytes = max(_WINDOW_BYTES // memory.partitions, MIB)
        self.window_rows = min(max(window_bytes // self.row_bytes, 1), _MOST_WINDOW_ROWS)
        self.run_rows = max(self.window_rows // _RUNS_IN_WINDOW, 1)
        lanes = _into_lanes(blocks, self._reads, memory)
        self.lane_count = len(lanes)
        shape = [[[read.rows for read in sequence] for sequence in lane] for lane in lanes]
        self.layout = f"blocks-{make_key(self.window_rows, str(shape)):016x}"
        if memory.total is not None:
            self.layout += f"-in-{memory.total}-bytes"
        longest = max((sequence for lane in lanes for sequence in lane), key=len)
        # The indices of the longest chain of blocks that must be read in their stored order (see
        # `BlockInfo.continues`). The loader warns if this chain is long, since it cannot be
        # shuffled.
        self.longest_sequence = [read.block for read in longest]

    def lanes(self, epoch: int) -> list[Lane]:
        """Returns the lanes of an epoch, which together hold all its rows."""
        if not self._shuffle:
            return [Lane(self._reads)]
        lanes = []
        reads = self._reads if self._weights is None else self._drawn(epoch, self._weights)
        for index, sequences in enumerate(_into_lanes(self._blocks, reads, self.memory)):
            order = permutation(make_key(self._seed, "lane", epoch, index), len(sequences))
            lanes.append(Lane([read for sequence in order for read in sequences[sequence]]))
        return lanes

    def _drawn(self, epoch: int, weights: list[np.ndarray]) -> list[BlockRead]:
        """Shares an epoch's weighted draws among the blocks, in proportion to their total weights.

        A block that gets more draws than it has rows is read several times.
        """
        # Each block's weights are totalled with `cumsum`, which adds in a fixed order. `sum` may
        # round differently in another version of NumPy, which would change the order of the rows.
        ends = np.cumsum([np.cumsum(each)[-1] for each in weights])
        # This is systematic sampling: the running totals are rounded down after adding one random
        # offset below 1. So a block whose exact share is 0.3 draws gets one draw in 30% of the
        # epochs, and none in the others.
        offset = make_key(self._seed, "offset", epoch) % MIB / MIB
        counts = np.diff(np.floor(ends / ends[-1] * self.rows + offset), prepend=0).astype(int)
        reads = []
        for index, (block, count) in enumerate(zip(self._blocks, counts.tolist(), strict=True)):
            for start in range(0, count, block.rows):
                rows = min(block.rows, count - start)
                reads.append(BlockRead(index, rows, block.nbytes * rows // block.rows, start))
        return reads

    def draws(self, epoch: int, read: BlockRead) -> np.ndarray:
        """Returns the row numbers, within its block, that `read` draws by sampling weight."""
        assert self._weights is not None and read.first_draw is not None  # noqa: PT018
        key = make_key(self._seed, "draws", epoch, read.block)
        cumulative = np.cumsum(self._weights[read.block])
        return draw(key, cumulative, read.first_draw, read.first_draw + read.rows)

    def runs_key(self, epoch: int, lane: int, place: int) -> int | None:
        """Returns the random key that shuffles the rows of the `place`-th block that a lane reads.

        The rows are shuffled in runs of `run_rows` consecutive rows. Without a shuffle, the key is
        None.
        """
        return make_key(self._seed, "block", epoch, lane, place) if self._shuffle else None

    def window(self, epoch: int, lanes: list[Lane], index: int, rows_ahead: int) -> Window:
        """Returns a window's plan, with the blocks to prefetch for the next `rows_ahead` rows."""
        start = index * self.window_rows
        stop = min(start + self.window_rows, self.rows)
        sizes = [lane.edges[-1] for lane in lanes]
        starts, stops, aheads = (
            apportion(position, sizes)
            for position in (start, stop, min(stop + rows_ahead, self.rows))
        )
        pieces, soon = [], []
        for i, lane in enumerate(lanes):
            pieces += [((i, place), rows) for place, rows in lane.between(starts[i], stops[i])]
            soon += [(i, place) for place, _ in lane.between(stops[i], aheads[i])]
        shift = make_key(self._seed, "turn", epoch, index) % (stop - start)
        return Window(stop - start, pieces, soon, stops, shift)

    def permutations(self, epoch: int) -> dict[int, np.ndarray]:
        """Returns the permutations for a full window and for the last one, by their sizes.

        All windows of one size share a permutation, since computing one for each window would be
        slow. Sharing does no harm to the shuffle, because every window holds different rows.
        """
        sizes = (self.window_rows, self.rows % self.window_rows) if self._shuffle else ()
        return {size: permutation(make_key(self._seed, "window", epoch), size) for size in sizes}


def _into_lanes(
    blocks: Sequence[BlockInfo], reads: list[BlockRead], memory: ShuffleMemory
) -> list[list[list[BlockRead]]]:
    """Cuts the reads into as many lanes as the memory allows.

    Each lane is a list of sequences, which the caller shuffles. A sequence is a list of reads that
    must stay in order: one read, followed by the reads of any later blocks that are cheap to read
    only right after their predecessor (`BlockInfo.continues`).
    """

    def origin(read: BlockRead) -> tuple[tuple[int, ...], Hashable]:
        return blocks[read.block].part, blocks[read.block].file

    sequences: list[list[BlockRead]] = []
    for read in reads:
        if sequences and blocks[read.block].continues and origin(sequences[-1][-1]) == origin(read):
            sequences[-1].append(read)
        else:
            sequences.append([read])

    def largest(sequences: list[list[BlockRead]]) -> int:
        return max(read.nbytes for sequence in sequences for read in sequence)

    open_bytes = (memory.total or _OPEN_BYTES) // memory.partitions
    most_lanes = -(-(_MOST_LANES_ON_REQUEST if memory.total else _MOST_LANES) // memory.partitions)
    fewest_lanes = 2 if memory.partitions == 1 else 1
    wanted = min(max(open_bytes // max(largest(sequences), 1), fewest_lanes), most_lanes)
    if memory.total and wanted > len(sequences):
        # A sequence is a chain of blocks that are read in order, such as the parts of one huge
        # Parquet row group. There are too few to give every lane one, so they are cut shorter. This
        # is done only if the user passed `shuffle_memory`, because it is slow: each shorter chain
        # must be decoded from the start of its row group.
        length = -(-len(reads) // wanted)
        sequences = [
            x[start : start + length] for x in sequences for start in range(0, len(x), length)
        ]

    # Give each argument of `concatenate`, and then each file, lanes of its own if the memory
    # allows. Every window takes rows from each lane in proportion, so an argument or file with its
    # own lanes has its exact share of every window.
    groups = [sequences]
    for key, most, most_bytes in (
        (lambda sequence: origin(sequence[0])[0], _MOST_PARTS, 3 * open_bytes),
        (lambda sequence: origin(sequence[0]), most_lanes, open_bytes),
    ):
        finer = [list(group) for _, group in itertools.groupby(sequences, key)]
        if len(finer) <= 2 or (len(finer) <= most and sum(map(largest, finer)) <= most_bytes):
            groups = finer

    spare = apportion(max(wanted - len(groups), 0), [len(group) for group in groups])
    lanes = []
    for group, extra in zip(groups, spare, strict=True):
        count = min(1 + extra, len(group))
        edges = [len(group) * lane // count for lane in range(count + 1)]
        lanes += [group[start:stop] for start, stop in itertools.pairwise(edges)]
    return lanes
