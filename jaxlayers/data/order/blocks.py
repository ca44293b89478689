"""The order of an epoch over a source that is too large for memory and is read in blocks.

The blocks are put into a few lanes, each a stretch of the source. All lanes advance together, at
speeds in proportion to their sizes, and only one block of each is open at a time. The shuffle has
three levels: a lane takes its blocks in a random order, a block gives short runs of its rows in a
random order, and a window of a few MiB takes its share from every lane and permutes the rows. So
every window holds each stretch of the source in its true proportion.

Saved states stand for this order, so neither it nor the constants below may ever change.
"""

import bisect
import dataclasses
import itertools
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jaxlayers.data.core.host_arrays import MIB
from jaxlayers.data.order.permutation import apportion, draw, make_key, permutation

# The memory for the lanes' open blocks.
_OPEN_BYTES = 128 * MIB
# Each lane costs a slice for each column of each window.
_MOST_LANES = 32
# For one who asks for more memory, the mixing matters more than that cost.
_MOST_LANES_ON_REQUEST = 1024
_MOST_PARTS = 256
_WINDOW_BYTES = 8 * MIB
_MOST_WINDOW_ROWS = 1 << 16
# A window draws on at least this many runs, so that few rows of a batch were stored side by side.
_RUNS_IN_WINDOW = 1024


class Budget(NamedTuple):
    """The user's memory for open blocks, if any, and how many orders share it or the default."""

    memory: int | None = None
    partitions: int = 1


@dataclasses.dataclass(frozen=True)
class Extent:
    """All that the order knows of a block.

    Attributes:
        rows: How many rows it gives.
        nbytes: About how much memory they take.
        part: The same for the blocks of one argument of `concatenate`.
        file: The same for the blocks of one file in a part.
        continues: Whether it is only cheap to read right after the block before it.
    """

    rows: int
    nbytes: int
    _: dataclasses.KW_ONLY
    part: tuple[int, ...] = ()
    file: Hashable = None
    continues: bool = False


class Visit(NamedTuple):
    """One read of a block: of all its rows, or of so many draws from `first_draw` on."""

    block: int
    rows: int
    nbytes: int
    first_draw: int | None = None


class Window(NamedTuple):
    """The plan of a window. A visit is named by its lane and its place in the lane.

    Attributes:
        rows: How many rows it has.
        pieces: Each visit that it takes rows from, and which.
        soon: The visits that later windows need, and that are worth starting now.
        reached: How many rows each lane has given by its end.
        shift: How far it rotates the permutation that the windows of its size share.
    """

    rows: int
    pieces: list[tuple[tuple[int, int], slice]]
    soon: list[tuple[int, int]]
    reached: list[int]
    shift: int


@dataclasses.dataclass
class Lane:
    """Visits in the order in which an epoch makes them."""

    visits: list[Visit]

    def __post_init__(self) -> None:
        self.edges = list(itertools.accumulate((visit.rows for visit in self.visits), initial=0))

    def between(self, start: int, stop: int) -> Iterator[tuple[int, slice]]:
        """Yields each visit that holds some of these rows of the lane, and where it holds them."""
        while start < stop:
            index = bisect.bisect_right(self.edges, start) - 1
            first, end = self.edges[index], min(self.edges[index + 1], stop)
            yield index, slice(start - first, end - first)
            start = end


class BlockOrder:
    """Lays out the lanes and windows of each epoch."""

    def __init__(
        self,
        blocks: Sequence[Extent],
        seed: int,
        shuffle: bool,
        weights: np.ndarray | None,
        budget: Budget,
    ) -> None:
        self._blocks = blocks
        self.budget = budget
        self._seed = seed
        self._shuffle = shuffle
        self._visits = [Visit(index, b.rows, b.nbytes) for index, b in enumerate(blocks)]
        edges = list(itertools.accumulate(block.rows for block in blocks))
        self._weights = None if weights is None else np.split(weights, edges[:-1])
        self.rows = edges[-1]
        self.row_bytes = max(sum(block.nbytes for block in blocks) // self.rows, 1)
        window_bytes = max(_WINDOW_BYTES // budget.partitions, MIB)
        self.window_rows = min(max(window_bytes // self.row_bytes, 1), _MOST_WINDOW_ROWS)
        self.run_rows = max(self.window_rows // _RUNS_IN_WINDOW, 1)
        lanes = _into_lanes(blocks, self._visits, budget)
        self.lane_count = len(lanes)
        shape = [[[visit.rows for visit in chain] for chain in lane] for lane in lanes]
        self.layout = f"blocks-{make_key(self.window_rows, str(shape)):016x}"
        if budget.memory is not None:
            self.layout += f"-in-{budget.memory}-bytes"
        longest = max((chain for lane in lanes for chain in lane), key=len)
        # The most blocks that must be read one after the other.
        self.longest_chain = [visit.block for visit in longest]

    def lanes(self, epoch: int) -> list[Lane]:
        """Returns the lanes of an epoch, which together hold all its rows."""
        if not self._shuffle:
            return [Lane(self._visits)]
        lanes = []
        visits = self._visits if self._weights is None else self._drawn(epoch, self._weights)
        for index, chains in enumerate(_into_lanes(self._blocks, visits, self.budget)):
            order = permutation(make_key(self._seed, "lane", epoch, index), len(chains))
            lanes.append(Lane([visit for chain in order for visit in chains[chain]]))
        return lanes

    def _drawn(self, epoch: int, weights: list[np.ndarray]) -> list[Visit]:
        """Gives each block its share of the epoch's draws, in visits no larger than itself."""
        # A running sum adds in one order, whereas that of `sum` depends on the NumPy build.
        ends = np.cumsum([np.cumsum(each)[-1] for each in weights])
        # Rounding at a random offset gives every block its due on average, however small that is.
        offset = make_key(self._seed, "offset", epoch) % MIB / MIB
        counts = np.diff(np.floor(ends / ends[-1] * self.rows + offset), prepend=0).astype(int)
        visits = []
        for index, (block, count) in enumerate(zip(self._blocks, counts.tolist(), strict=True)):
            for start in range(0, count, block.rows):
                rows = min(block.rows, count - start)
                visits.append(Visit(index, rows, block.nbytes * rows // block.rows, start))
        return visits

    def draws(self, epoch: int, visit: Visit) -> np.ndarray:
        """Returns the rows of its block that a weighted visit draws."""
        assert self._weights is not None and visit.first_draw is not None  # noqa: PT018
        key = make_key(self._seed, "draws", epoch, visit.block)
        cumulative = np.cumsum(self._weights[visit.block])
        return draw(key, cumulative, visit.first_draw, visit.first_draw + visit.rows)

    def runs_key(self, epoch: int, lane: int, place: int) -> int | None:
        """Returns the key for the order of a visit's runs of rows, if they are shuffled."""
        return make_key(self._seed, "block", epoch, lane, place) if self._shuffle else None

    def window(self, epoch: int, lanes: list[Lane], index: int, rows_ahead: int) -> Window:
        """Returns the plan of a window, which looks so many rows past its end."""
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
        """Returns one for each size of window. Windows hold different rows, so they can share."""
        sizes = (self.window_rows, self.rows % self.window_rows) if self._shuffle else ()
        return {size: permutation(make_key(self._seed, "window", epoch), size) for size in sizes}


def _into_lanes(
    blocks: Sequence[Extent], visits: list[Visit], budget: Budget
) -> list[list[list[Visit]]]:
    """Returns lanes of chains, a chain being visits that must come one after the other."""

    def home(visit: Visit) -> tuple[tuple[int, ...], Hashable]:
        return blocks[visit.block].part, blocks[visit.block].file

    chains: list[list[Visit]] = []
    for visit in visits:
        if chains and blocks[visit.block].continues and home(chains[-1][-1]) == home(visit):
            chains[-1].append(visit)
        else:
            chains.append([visit])

    def largest(chains: list[list[Visit]]) -> int:
        return max(visit.nbytes for chain in chains for visit in chain)

    open_bytes = (budget.memory or _OPEN_BYTES) // budget.partitions
    most_lanes = -(-(_MOST_LANES_ON_REQUEST if budget.memory else _MOST_LANES) // budget.partitions)
    fewest_lanes = 2 if budget.partitions == 1 else 1
    wanted = min(max(open_bytes // max(largest(chains), 1), fewest_lanes), most_lanes)
    if budget.memory and wanted > len(chains):
        # Each piece of a chain is decoded from the chain's start, so this costs time too.
        length = -(-len(visits) // wanted)
        chains = [x[start : start + length] for x in chains for start in range(0, len(x), length)]

    # A file or a part that has lanes to itself keeps its exact share of every window.
    groups = [chains]
    for key, most, memory in (
        (lambda chain: home(chain[0])[0], _MOST_PARTS, 3 * open_bytes),
        (lambda chain: home(chain[0]), most_lanes, open_bytes),
    ):
        finer = [list(group) for _, group in itertools.groupby(chains, key)]
        if len(finer) <= 2 or (len(finer) <= most and sum(map(largest, finer)) <= memory):
            groups = finer

    spare = apportion(max(wanted - len(groups), 0), [len(group) for group in groups])
    lanes = []
    for group, extra in zip(groups, spare, strict=True):
        count = min(1 + extra, len(group))
        edges = [len(group) * lane // count for lane in range(count + 1)]
        lanes += [group[start:stop] for start, stop in itertools.pairwise(edges)]
    return lanes
