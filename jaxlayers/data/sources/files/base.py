"""The source over Parquet or ROOT files, and what it needs from each format.

A format implements `File`, which reads metadata when it is opened and decodes rows on demand. A
file is stored in groups of rows: Parquet's row groups, or ROOT's clusters. `Files` puts the files
end to end, and cuts them into the blocks that the loader reads and shuffles. Small neighbouring
groups are joined into one block, and a large group is cut into several. For example, groups of 1,
2, 3 and 200 MiB give blocks of 3, 3, 100 and 100 MiB.

A source that is small enough is not read in blocks. It keeps the groups that it has decoded, and
serves rows from memory.
"""

import abc
import bisect
import dataclasses
import importlib
import itertools
import os
import threading
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from jaxlayers.data.core import host_arrays
from jaxlayers.data.core.host_arrays import MIB
from jaxlayers.data.core.trees import describe
from jaxlayers.data.order.versions import OrderVersion
from jaxlayers.data.sources.files.conversion import Cells, Conversion
from jaxlayers.data.sources.loadable import Block, Loadable, Ranges

if TYPE_CHECKING:
    from jaxlayers.data.sources.files.location import Location

Paths: TypeAlias = str | os.PathLike | Iterable[str | os.PathLike]
Columns: TypeAlias = dict[str, np.ndarray]

# These two sizes decide the blocks, on which saved states depend, so they must never change.
# Neighbouring groups are joined up to this size, to spread the fixed cost of a read.
SMALLEST_BLOCK_BYTES = 4 * MIB
# A group above this size is read in pieces, to bound the memory.
LARGEST_BLOCK_BYTES = 128 * MIB


def require(extra: str, *modules: str) -> None:
    """Imports optional libraries, or raises an error that names the extra to install."""
    try:
        for module in modules:
            importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"Reading these files needs {error.name}; run: pip install 'jaxlayers[{extra}]'"
        ) from error


class File(abc.ABC):
    """One file, of which only the metadata is kept. Its groups are row groups or clusters."""

    location: "Location"
    # What the format calls a column, for messages.
    noun: str
    # Whether a group can only be decoded from its start.
    sequential: bool
    # The first row of each group, followed by the number of rows. No group is empty.
    edges: list[int]
    # Zero rows of each chosen column, which show its type. This is empty for a file with no rows,
    # because such a file often declares no types.
    columns: dict[str, Cells]

    @abc.abstractmethod
    def read(
        self, names: Sequence[str], start: int, stop: int, streams: dict
    ) -> Iterator[tuple[str, Cells]]:
        """Yields the rows from `start` to `stop` of some columns, each in one or more pieces.

        `streams` is a dict of the caller's, in which a file may leave open readers for later calls.
        """

    @abc.abstractmethod
    def sizes(self, like: Columns, earlier: bool) -> list[int]:
        """Returns each group's decoded bytes; if `earlier`, as `OrderVersion.FIRST` counts them."""

    def ranges(self, groups: range) -> Ranges:
        """Returns the least and greatest value of each column that may hold class labels."""
        return {}

    def where(self, name: str) -> str:
        """Names a column in a message."""
        return f"{self.noun} {name!r} of {self.location}"


def open_files(files: Sequence[File], conversion: Conversion) -> "Files":
    """Returns the source over some files. It reads any categories that the user did not list."""
    filled = [file for file in files if file.columns]
    if not filled:
        return Files(files, conversion, earlier=False)
    conversion = dataclasses.replace(conversion, names=frozenset(filled[0].columns))
    conversion.check(filled[0].columns)
    given = dict(conversion.coded(filled[0].columns))
    found: dict[str, set] = {name: set() for name, values in given.items() if values is None}
    if found:
        _common_like(filled, conversion)
        for file in filled:
            streams: dict = {}
            with file.location.unchanged():
                for start, stop in itertools.pairwise(file.edges):
                    for name, cells in file.read(list(found), start, stop, streams):
                        found[name].update(cells.values.ravel().tolist())
    lists = {name: sorted(found[name]) if x is None else x for name, x in given.items()}
    codes = {name: dict(zip(values, itertools.count())) for name, values in lists.items()}
    return Files(files, dataclasses.replace(conversion, codes=codes), earlier=False)


class Files(Loadable):
    """Files with the same columns, one after the other."""

    def __init__(self, files: Sequence[File], conversion: Conversion, earlier: bool) -> None:
        self._arguments = (files, conversion, earlier)
        self._conversion = conversion
        self._files = [file for file in files if file.columns]
        self.like = _common_like(self._files, conversion)
        self._blocks: list[Block] = []
        # For each block, its file and the row of the source at which that file starts.
        self._block_files: list[tuple[File, int]] = []
        # The row of the source at which each group starts, followed by the number of rows.
        self._groups = [0]
        for file in self._files:
            blocks = list(self._cut(file, file.sizes(self.like, earlier)))
            self._blocks += blocks
            self._block_files += [(file, start := self._groups[-1])] * len(blocks)
            self._groups += [start + edge for edge in file.edges[1:]]
        self._edges = list(itertools.accumulate((b.rows for b in self._blocks), initial=0))
        self.block_bytes = sum(block.nbytes for block in self._blocks)
        self.row_bytes = max(self.block_bytes // max(len(self), 1), 1)
        # The decoded columns of a small source, and which of its groups they still lack.
        self._kept: Columns = {}
        self._missing = np.ones(len(self._groups) - 1, bool)
        self._complete = False
        self._loading = threading.Lock()

    def _cut(self, file: File, sizes: list[int]) -> Iterator[Block]:
        """Yields the blocks of a file whose groups take these numbers of bytes."""
        for span in merged(sizes, SMALLEST_BLOCK_BYTES):
            first, end = file.edges[span.start], file.edges[span.stop]
            nbytes = sum(sizes[span.start : span.stop])
            step = -(-(end - first) // max(-(-nbytes // LARGEST_BLOCK_BYTES), 1))
            for start in range(first, end, step):
                stop = min(start + step, end)
                yield Block(
                    stop - start,
                    nbytes * (stop - start) // (end - first),
                    partial(_leaves, file, self._conversion, self.like, start, stop),
                    ranges=partial(file.ranges, span),
                    file=file.location.name,
                    continues=file.sequential and start > first,
                )

    def __reduce__(self) -> tuple[type, tuple[Sequence[File], Conversion, bool]]:
        return Files, self._arguments

    def __len__(self) -> int:
        return self._edges[-1]

    @property
    def categories(self) -> dict[str, list]:
        """For each coded column, the value of each code. Pass it on to code other files alike."""
        return {name: list(codes) for name, codes in self._conversion.codes.items()}

    def earlier(self, version: OrderVersion) -> Loadable:
        """Returns the same rows in the blocks of an earlier version of the order."""
        is_first = version == OrderVersion.FIRST
        return Files(self._files, self._conversion, earlier=True) if is_first else self

    def blocks(self) -> list[Block]:
        """Returns the row groups or clusters of all files."""
        return self._blocks

    def read(self, rows: np.ndarray) -> Columns:
        """Returns these rows. A small source keeps the groups that it decodes."""
        if self.in_blocks or not len(rows):
            return self._decode(rows)
        if not self._complete:
            self._keep(int(rows.min()), int(rows.max()))
        return {name: host_arrays.take(column, rows) for name, column in self._kept.items()}

    def _empty(self, rows: int) -> Columns:
        return {k: host_arrays.empty((rows, *x.shape[1:]), x.dtype) for k, x in self.like.items()}

    def _keep(self, first: int, last: int) -> None:
        """Decodes and keeps the groups that hold the rows from `first` to `last`.

        With `partitions`, a host needs only one range of rows, and so decodes only that range.
        """
        low, high = bisect.bisect(self._groups, first) - 1, bisect.bisect(self._groups, last)
        if not self._missing[low:high].any():
            return
        with self._loading:
            self._kept = self._kept or self._empty(len(self))
            streams: dict = {}
            # The start and the end of each range of groups that are missing.
            changes = np.flatnonzero(np.diff(self._missing[low:high], prepend=0, append=0)) + low
            for begin, end in changes.reshape(-1, 2).tolist():
                start = self._groups[begin]
                while start < self._groups[end]:
                    block = bisect.bisect(self._edges, start) - 1
                    stop = min(self._edges[block + 1], self._groups[end])
                    file, offset = self._block_files[block]
                    span = (start - offset, stop - offset)
                    leaves = _leaves(file, self._conversion, self.like, *span, streams)
                    for column, leaf in zip(self._kept.values(), leaves, strict=True):
                        column[start:stop] = leaf
                    # Groups are marked as they arrive, so that a later failure loses none of them.
                    self._missing[begin : bisect.bisect(self._groups, stop) - 1] = False
                    start = stop
            self._complete = not self._missing.any()

    def _decode(self, rows: np.ndarray) -> Columns:
        """Decodes each block that holds one of these rows, once, and keeps only these rows."""
        batch = self._empty(len(rows))
        order = None if (rows[1:] > rows[:-1]).all() else np.argsort(rows)
        rows = rows if order is None else rows[order]
        cuts = np.searchsorted(rows, self._edges)
        streams: dict = {}
        for index in np.flatnonzero(np.diff(cuts)).tolist():
            block, span = self._blocks[index], slice(cuts[index], cuts[index + 1])
            whole = order is None and span.stop - span.start == block.rows
            picks = ... if whole else rows[span] - self._edges[index]
            for column, leaf in zip(batch.values(), block.read(streams), strict=True):
                column[span if order is None else order[span]] = leaf[picks]
        return batch

    def __repr__(self) -> str:
        count = len(self._arguments[0])
        return f"{super().__repr__()[:-1]} in {count:,} file{'s' * (count > 1)}>"


def merged(sizes: Sequence[int], most: int) -> Iterator[range]:
    """Groups consecutive `sizes` into ranges that sum to at most `most`, or hold one item."""
    start = total = 0
    for index, size in enumerate(sizes):
        if index > start and total + size > most:
            yield range(start, index)
            start, total = index, 0
        total += size
    yield range(start, len(sizes))


def _leaves(
    file: File, conversion: Conversion, like: Columns, start: int, stop: int, streams: dict
) -> Iterator[np.ndarray]:
    """Yields rows `start` to `stop` of each column in turn, as soon as that column is decoded."""
    rows, keys = stop - start, list(reversed(like))
    arrays: Columns = {}
    filled = dict.fromkeys(like, 0)
    with file.location.unchanged():
        for name, cells in file.read(list(file.columns), start, stop, streams):
            for key, piece in conversion(name, file.where(name), cells).items():
                if key not in like or piece.shape[1:] != like[key].shape[1:]:
                    raise ValueError(f"{file.where(name)} changes its type; leave it out.")
                if len(piece) == rows:
                    arrays[key] = piece
                else:
                    if key not in arrays:
                        arrays[key] = np.empty((rows, *piece.shape[1:]), piece.dtype)
                    arrays[key][filled[key] : filled[key] + len(piece)] = piece
                filled[key] += len(piece)
            # The last column is held back until the checks below have passed. The caller cannot
            # use a row without it, so no row of a changed or damaged file is ever handed out.
            while len(keys) > 1 and filled[keys[-1]] == rows:
                yield arrays.pop(keys.pop())
        for key in keys:
            if filled[key] != rows:
                raise ValueError(
                    f"{file.where(key)} gave {filled[key]:,} values for the {rows:,} rows from "
                    f"{start:,} on; leave it out."
                )
    yield arrays.pop(keys.pop())


def _common_like(files: Sequence[File], conversion: Conversion) -> Columns:
    """Returns a batch of no rows, on which all files must agree."""
    first: Columns = {}
    for file in files:
        like: Columns = {}
        for name, cells in file.columns.items():
            for key, array in conversion(name, file.where(name), cells).items():
                if key in like:
                    raise ValueError(
                        f"{file.location} has a column {key!r}, which is also the name for the "
                        "lengths of a jagged column; leave one of the two out."
                    )
                like[key] = array
        first = first or dict(sorted(like.items()))
        if names := sorted(like.keys() ^ first.keys()):
            raise ValueError(
                f"Only one of {file.location} and {files[0].location} has the columns {names}; "
                "name the columns to read, from those that all files have."
            )
        for name, ours in like.items():
            if (ours.dtype, ours.shape) != (first[name].dtype, first[name].shape):
                raise ValueError(
                    f"Column {name!r} is {describe(ours)} in {file.location} but "
                    f"{describe(first[name])} in {files[0].location}. Leave it out, or open the "
                    "files apart and `concatenate` them."
                )
    return first
