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

# The next two sizes decide how files are cut into blocks. Saved states depend on the blocks, so the
# sizes must never change. Neighbouring row groups (or ROOT clusters) are joined into a block of up
# to this size, to spread the fixed cost of a read.
SMALLEST_BLOCK_BYTES = 4 * MIB
# A row group (or ROOT cluster) above this size is cut into several blocks, to bound the memory.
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
    """One Parquet or ROOT file. Only its metadata is kept in memory.

    A "group" is the unit in which the file stores rows: a Parquet row group or a ROOT cluster.
    """

    location: "Location"
    # The format's word for a column in error messages: "Column" for Parquet, "Branch" for ROOT.
    noun: str
    # Whether a row group can only be decoded from its first row on, as in Parquet.
    sequential: bool
    # The first row of each Parquet row group or ROOT cluster, followed by the number of rows in the
    # file. Groups of 3 and 5 rows give [0, 3, 8]. Groups with no rows are left out.
    edges: list[int]
    # For each column to be read, an empty array that shows the column's type. The dict itself is
    # empty for a file with no rows, because such a file often declares no types.
    columns: dict[str, Cells]

    @abc.abstractmethod
    def read(
        self, names: Sequence[str], start: int, stop: int, streams: dict
    ) -> Iterator[tuple[str, Cells]]:
        """Yields `(name, values)` pairs that hold rows `start` to `stop` of the columns `names`.

        A column may be spread over several pairs, in the order of its rows. `streams` is a dict
        that the caller passes to every call, in which a file may leave open handles to use again.
        """

    @abc.abstractmethod
    def sizes(self, like: Columns, earlier: bool) -> list[int]:
        """Returns the decoded size in bytes of each Parquet row group or ROOT cluster.

        `like` is a batch of zero rows. If `earlier`, the sizes are estimated by the rules of
        `OrderVersion.FIRST`, so that states saved under that version get the same blocks.
        """

    def ranges(self, groups: range) -> Ranges:
        """Returns the least and greatest value, in these row groups, of each label-like column.

        Those are the columns with few distinct values. `loader/shuffle_warning.py` uses the result
        to warn that a file sorted by label will be shuffled poorly. By default none is reported.
        """
        return {}

    def where(self, name: str) -> str:
        """Names a column in a message."""
        return f"{self.noun} {name!r} of {self.location}"


def open_files(files: Sequence[File], conversion: Conversion) -> "Files":
    """Returns a source of the rows of all `files`.

    If the user asked for a column as category codes without listing its values, that column is read
    from every file here, to collect its distinct values.
    """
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
    """A source of the rows of several files with the same columns, one file after the other."""

    def __init__(self, files: Sequence[File], conversion: Conversion, earlier: bool) -> None:
        self._arguments = (files, conversion, earlier)
        self._conversion = conversion
        self._files = [file for file in files if file.columns]
        self.like = _common_like(self._files, conversion)
        self._blocks: list[Block] = []
        # For each block, its file and the row of the source at which that file starts.
        self._block_files: list[tuple[File, int]] = []
        # The row of the source at which each row group (or ROOT cluster) starts, followed by the
        # number of rows in the source.
        self._groups = [0]
        for file in self._files:
            blocks = list(self._cut(file, file.sizes(self.like, earlier)))
            self._blocks += blocks
            self._block_files += [(file, start := self._groups[-1])] * len(blocks)
            self._groups += [start + edge for edge in file.edges[1:]]
        self._edges = list(itertools.accumulate((b.rows for b in self._blocks), initial=0))
        self.block_bytes = sum(block.nbytes for block in self._blocks)
        self.row_bytes = max(self.block_bytes // max(len(self), 1), 1)
        # A source that is small enough keeps its decoded columns in `_kept`. `_missing` is true for
        # each row group that has not been decoded into `_kept` yet.
        self._kept: Columns = {}
        self._missing = np.ones(len(self._groups) - 1, bool)
        self._complete = False
        self._loading = threading.Lock()

    def _cut(self, file: File, sizes: list[int]) -> Iterator[Block]:
        """Yields a file's blocks, by joining its small groups of rows and cutting its large ones.

        `sizes` holds the decoded bytes of each group: a Parquet row group or a ROOT cluster.
        """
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
        """For each column that is read as category codes, the value of each code.

        Pass this dict as `categories=` when opening other files, to give them the same codes.
        """
        return {name: list(codes) for name, codes in self._conversion.codes.items()}

    def earlier(self, version: OrderVersion) -> Loadable:
        """Returns the same source, cut into the blocks that an older `OrderVersion` used."""
        is_first = version == OrderVersion.FIRST
        return Files(self._files, self._conversion, earlier=True) if is_first else self

    def blocks(self) -> list[Block]:
        """Returns the blocks of all the files, in the order of their rows."""
        return self._blocks

    def read(self, rows: np.ndarray) -> Columns:
        """Returns these rows. A source that fits in memory caches the row groups it decodes."""
        if self.in_blocks or not len(rows):
            return self._decode(rows)
        if not self._complete:
            self._keep(int(rows.min()), int(rows.max()))
        return {name: host_arrays.take(column, rows) for name, column in self._kept.items()}

    def _empty(self, rows: int) -> Columns:
        return {k: host_arrays.empty((rows, *x.shape[1:]), x.dtype) for k, x in self.like.items()}

    def _keep(self, first: int, last: int) -> None:
        """Decodes and caches the row groups that hold the rows from `first` to `last`.

        The other row groups are left unread, because a loader with `partitions` gives each host
        only one range of the rows.
        """
        low, high = bisect.bisect(self._groups, first) - 1, bisect.bisect(self._groups, last)
        if not self._missing[low:high].any():
            return
        with self._loading:
            self._kept = self._kept or self._empty(len(self))
            streams: dict = {}
            # `changes` holds the start and the end of each range of row groups that are not decoded
            # yet. For example, `_missing = [1, 1, 0, 1]` gives [0, 2, 3, 4].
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
                    # Each row group is marked as cached as soon as it is complete, so that it need
                    # not be read again if a later read fails.
                    self._missing[begin : bisect.bisect(self._groups, stop) - 1] = False
                    start = stop
            self._complete = not self._missing.any()

    def _decode(self, rows: np.ndarray) -> Columns:
        """Returns these rows, decoding once each block that holds any of them. Caches nothing."""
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
    """Yields consecutive ranges of indices whose `sizes` add up to at most `most`.

    An item larger than `most` gets a range of its own. For example, the sizes `[1, 2, 3, 9]` with
    `most=4` give `range(0, 2)`, `range(2, 3)` and `range(3, 4)`.
    """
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
            # Finished columns are yielded at once, except for the last. That one waits until the
            # row counts are checked and the enclosing `with` has confirmed that the file was not
            # modified. The caller needs every column, so it cannot use rows that fail those checks.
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
    """Returns an empty batch with the files' columns, dtypes and shapes, which must all agree."""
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
