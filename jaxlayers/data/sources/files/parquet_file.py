"""One Parquet file. Importing this imports pyarrow.

Files are opened in three steps, because the columns of one file can depend on the others. First
each file reads its footer. Then `open_all` settles what all must agree on: the type of a field that
is all null in some files, and which folder names become columns. Last, each file chooses its
columns, and estimates from the footer how much memory each takes once decoded.

Those estimates bound the memory of a read. For example, ten columns that each take 4 MiB in a row
group are decoded four at a time, and a column of 100 MiB is decoded alone, in steps of 16 MiB.
"""

import bisect
import contextlib
import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Generator, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import types

from jaxlayers.data.core.host_arrays import MIB
from jaxlayers.data.core.trees import row_bytes
from jaxlayers.data.sources.files import base, finding, nesting, parquet_stats, virtual_columns
from jaxlayers.data.sources.files.conversion import Cells, Conversion, choose
from jaxlayers.data.sources.files.location import Location
from jaxlayers.data.sources.loadable import Ranges

# About this many bytes of columns are decoded at a time, which bounds the memory needed to convert
# them to NumPy.
_READ_BYTES = 16 * MIB
# The least memory that pyarrow needs to decode one value inside a list: four or eight bytes for the
# value, and the two integers with which Parquet encodes its nesting (the definition and repetition
# levels).
_LISTED_VALUE_BYTES = 16
# How many rows of a column of strings are decoded as a sample, if the sizes in the file's footer
# are not enough to estimate how much memory the strings take.
_SAMPLE_ROWS = 256
# The greatest distance from 1970, in microseconds, that a timestamp in int64 nanoseconds can
# express. It covers the years 1677 to 2262.
_NANOSECONDS_REACH = np.iinfo(np.int64).max // 1000


class _Column(NamedTuple):
    """Where one column of a batch is stored in a Parquet file.

    For example, the column "jets.pt" may come from a field `jets` of type `list<struct<pt, id>>`.
    `field` is then "jets", and `part` describes `pt`. Parquet stores each innermost field, such as
    `pt`, as a column of its own, and `indices` says which of those columns must be read.
    """

    field: str
    part: nesting.Part
    indices: range


def open_all(
    found: Sequence[finding.Found], wanted: Sequence[str] | None, conversion: Conversion
) -> list["ParquetFile"]:
    """Opens all files. A field that is all null in one file takes its type from the other files."""
    opened = finding.each(lambda file: ParquetFile(Location(file.store, file.path)), found)
    filled = [file for file in opened if file.edges[-1]]
    untyped = {name for file in filled for name in file.untyped}
    known: dict[str, pa.Schema] = {}
    for file in filled if untyped else ():
        for field in file.schema:
            if field.name in untyped:
                schemas = [known.get(field.name, pa.schema([])), pa.schema([field])]
                # If the types conflict, `Files` raises an error later that names both files.
                with contextlib.suppress(pa.ArrowException):
                    known[field.name] = pa.unify_schemas(schemas, promote_options="permissive")
    known_types = {name: schema.types[0] for name, schema in known.items()}
    empties: dict[tuple, Cells] = {}
    keys = dict(zip(opened, virtual_columns.partitions(found), strict=True))
    unstored = [file.index | keys[file] for file in filled]
    shared = virtual_columns.shared(unstored, [file.schema.names for file in filled])
    for file, others in zip(filled, shared, strict=True):
        file.choose(wanted, others, known_types, conversion, empties)
    # Timestamps of Parquet's legacy type INT96 are read as nanoseconds, which only cover the years
    # 1677 to 2262. If any file has a date outside that range, the column is read as microseconds in
    # all files, so that they agree on its dtype.
    far: set[str] = set()
    for file in filled:
        far |= file.beyond_nanoseconds(skip=far)
    for file in filled:
        file.count_microseconds(far)
    return opened


class ParquetFile(base.File):
    """A Parquet file whose footer has been read. It has no columns until `choose` is called."""

    noun = "Column"
    sequential = True

    def __init__(self, location: Location) -> None:
        self.location = location
        self.columns = {}
        with location.decoding("Parquet"):
            with pq.ParquetFile(location.open()) as file:
                self._metadata, self.schema = file.metadata, file.schema_arrow
            # The rows are counted row group by row group, because some programs that write Parquet
            # leave the total in the file's footer at 0.
            rows = [
                self._metadata.row_group(i).num_rows for i in range(self._metadata.num_row_groups)
            ]
            self._groups = [group for group, count in enumerate(rows) if count]
            self.edges = list(itertools.accumulate(filter(None, rows), initial=0))
            self.index = virtual_columns.pandas_index(self.schema, self.edges[-1])
        self.untyped = {
            field.name
            for field in self.schema
            if any(types.is_null(part.type) for part in nesting.parts(field.type))
        }

    def choose(
        self,
        wanted: Sequence[str] | None,
        unstored: Mapping[str, virtual_columns.VirtualColumn],
        known_types: Mapping[str, pa.DataType],
        conversion: Conversion,
        empties: dict[tuple, Cells],
    ) -> None:
        """Chooses the columns to read, and records the type and the estimated size of each.

        Args:
            wanted: The column names and patterns that the user passed, or None for the default.
            unstored: The columns that are computed and not stored in the file, from its `key=value`
                folders or its pandas index.
            known_types: The types that other files give to fields that are all null in this one.
            conversion: The user's options for turning columns into arrays, such as their dtypes.
            empties: A cache, shared by all files, of an empty column for each type.
        """
        self._casts = {name: known_types[name] for name in self.untyped & known_types.keys()}
        stored = list(self._all_columns())
        known = defaultdict(list)
        for name, column, _ in stored:
            for prefix in itertools.accumulate((column.field, *column.part.names), "{}.{}".format):
                known[prefix].append(name)
        default = [name for name, *_ in stored if not re.fullmatch(r"__index_level_\d+__", name)]
        counts = Counter(name for name, *_ in stored)
        others = {k: v for k, v in unstored.items() if k not in known}
        default += [name for name, column in others.items() if column.default]
        names = choose(wanted, default, known | {k: [k] for k in others}, str(self.location))
        self._virtual = {name: others[name] for name in names if name in others}
        self._stored: dict[str, _Column] = {}
        self._nulls: dict[str, np.dtype] = {}
        self._microseconds: set[str] = set()
        by_name = {name: rest for name, *rest in stored}
        for name in names:
            if name in others:
                self.columns[name] = others[name].cells(0, 0)
                continue
            if counts[name] > 1:
                raise ValueError(
                    f"{self.location} has several columns named {name!r}; leave them out."
                )
            column, type_ = by_name[name]
            self._stored[name] = column
            if types.is_null(column.part.type):
                self._nulls[name] = _dtype_for(conversion.fill(name))
            kind = (type_, column.part.steps, self._nulls.get(name))
            if kind not in empties:
                empties[kind] = self._cells(name, pa.nulls(0, type_))
            self.columns[name] = empties[kind]
        self._estimate_sizes()

    def _all_columns(self) -> Iterator[tuple[str, _Column, pa.DataType]]:
        first = 0
        for field in self.schema:
            whole = range(first, first := first + len(list(nesting.parts(field.type))))
            type_ = self._casts.get(field.name, field.type)
            for index, part in enumerate(nesting.parts(type_)):
                # Parquet stores a nested field as several columns, and pyarrow gives the field
                # another type if only some are read. So all are read if the field is cast to the
                # type it has in other files, or if `part` lies inside a map. (In the path
                # `part.steps`, 0 stands for a map's key and 1 for its value.)
                together = field.name in self._casts or {0, 1} & {*part.steps}
                indices = whole if together else whole[index : index + 1]
                yield ".".join((field.name, *part.names)), _Column(field.name, part, indices), type_

    def _is_int96(self, name: str) -> bool:
        types_ = (self._metadata.schema.column(i).physical_type for i in self._stored[name].indices)
        return self.columns[name].values.dtype.kind == "M" and "INT96" in types_

    def beyond_nanoseconds(self, skip: Collection[str]) -> set[str]:
        """Returns the INT96 timestamp columns whose dates do not fit into int64 nanoseconds.

        INT96 is Parquet's legacy timestamp type. The footer holds no minimum or maximum for it, so
        all values are read. The columns in `skip` are not checked.
        """
        names = [name for name in self._stored if name not in skip and self._is_int96(name)]
        self._microseconds = set(names)
        far = set()
        for start, stop in itertools.pairwise(self.edges) if names else ():
            for name, (times, _) in self.read(names, start, stop, {}):
                if (abs(times[~np.isnat(times)].view(np.int64)) >= _NANOSECONDS_REACH).any():
                    far.add(name)
        return far

    def count_microseconds(self, names: set[str]) -> None:
        """Makes the timestamp columns in `names` decode to microseconds, and not nanoseconds.

        This applies to a column that this file stores as INT96, Parquet's legacy timestamp type, or
        that is all null in this file and takes its type from the other files.
        """
        self._microseconds = {
            name
            for name in names & self._stored.keys()
            if self._is_int96(name) or self._stored[name].field in self._casts
        }
        for name in self._microseconds:
            self.columns[name] = _in_microseconds(self.columns[name])

    def _chunks(self, index: int) -> list[pq.ColumnChunkMetaData]:
        return [self._metadata.row_group(group).column(index) for group in self._groups]

    def _estimate_sizes(self) -> None:
        """Estimates each column's decoded bytes for one row.

        It also finds the row groups in which a column's strings may repeat often. To save memory,
        those are read as Arrow dictionary arrays, which hold each distinct string once.
        """
        rows = np.diff(self.edges)
        self._row_bytes: dict[str, int] = {}
        self._text_bytes: dict[str, np.ndarray] = {}
        # Maps the index of a Parquet column of strings to the row groups in which its strings may
        # repeat often. Those are read as Arrow dictionary arrays, which hold each string once.
        self._dictionaries: dict[int, set[int]] = {}
        for name, (field, part, indices) in self._stored.items():
            values, levels = self.columns[name]
            weight = row_bytes([values])
            if levels or values.ndim > 1 or values.dtype.hasobject:
                pieces = [chunk for index in indices for chunk in self._chunks(index)]
                count = sum(chunk.num_values for chunk in pieces)
                each = max(_LISTED_VALUE_BYTES, row_bytes([values.ravel()]))
                weight = max(count * each // self.edges[-1], weight)
            if values.dtype.hasobject:
                stored = [chunk.total_uncompressed_size for chunk in pieces]
                sizes = np.reshape(stored, (len(indices), -1)).sum(axis=0)
                repeats = list(map(parquet_stats.may_repeat, pieces))
                fixed = types.is_fixed_size_binary(part.type)
                alone = len(indices) == 1 and field not in self._casts
                if (
                    any(repeats)
                    and alone
                    and not fixed
                    and all(map(parquet_stats.fits_a_dictionary, pieces))
                ):
                    self._dictionaries[indices[0]] = set(itertools.compress(self._groups, repeats))
                elif any(repeats) or any("DELTA_BYTE_ARRAY" in x.encodings for x in pieces):
                    # Dictionary and delta encodings store repeated text once, so the decoded
                    # strings may be far larger than the stored bytes. A sample is decoded to
                    # measure them.
                    sizes = np.maximum(sizes, rows * self._sampled_row_bytes(name))
                self._text_bytes[name] = sizes
                weight += int((sizes // rows).max())
            self._row_bytes[name] = weight

    def _sampled_row_bytes(self, name: str) -> int:
        batches = self._batches([name], self._groups[:1], _SAMPLE_ROWS, whole=False)
        with self.location.decoding("Parquet"), contextlib.closing(batches):
            sample = next(batches)
        return sample.nbytes // len(sample)

    def sizes(self, like: base.Columns, earlier: bool) -> list[int]:
        """Returns the decoded bytes of each row group. The size of strings is an estimate.

        `like` is a batch of zero rows. If `earlier`, the estimate follows the rules of
        `OrderVersion.FIRST`, so that states saved under that version get the same blocks.
        """
        texts = [name for name in self._text_bytes if like[name].dtype.hasobject]
        extras = [self._text_bytes[name] for name in texts]
        if earlier:
            unknown = {name for name, column in self._virtual.items() if not column.counted}
            like = {name: array for name, array in like.items() if name not in unknown}
            prefixes = tuple(f"{name}." for name in texts)
            extras = [
                np.array([chunk.total_uncompressed_size for chunk in self._chunks(index)])
                for index, column in enumerate(self._metadata.schema)
                if f"{column.path}.".startswith(prefixes)
            ]
        return sum(extras, np.diff(self.edges) * row_bytes(list(like.values()))).tolist()

    def ranges(self, groups: range) -> Ranges:
        """Returns the least and greatest value, in these row groups, of each column of labels.

        Any column that seems to have few distinct values is taken for class labels. The result lets
        `loader/shuffle_warning.py` notice data that is stored sorted by label.
        """
        found: Ranges = {
            name: (column.value, column.value)
            for name, column in self._virtual.items()
            if isinstance(column.value, int | str)
        }
        metadata = [self._metadata.row_group(self._groups[group]) for group in groups]
        rows = self.edges[groups.stop] - self.edges[groups.start]
        for name, column in self._stored.items():
            values, levels = self.columns[name]
            if levels or values.ndim > 1 or values.dtype.kind not in "Obiuf":
                continue
            pieces = (group.column(column.indices[0]) for group in metadata)
            ends = [
                parquet_stats.class_ends(chunk, values.dtype.hasobject, rows) for chunk in pieces
            ]
            if all(ends):
                found[name] = (min(low for low, _ in ends), max(high for _, high in ends))
        return found

    def read(
        self, names: Sequence[str], start: int, stop: int, streams: dict
    ) -> Iterator[tuple[str, Cells]]:
        """Yields rows `start` to `stop` of the columns `names`, a few MiB at a time.

        Each item is a column's name and its next rows. `streams` is a dict of the caller's, in
        which a read that stops inside a row group leaves its open readers for the next read.
        """
        for name in names:
            if name in self._virtual:
                yield name, self._virtual[name].cells(start, stop)
        first, end = bisect.bisect(self.edges, start) - 1, bisect.bisect_left(self.edges, stop)
        whole = (start, stop) == (self.edges[first], self.edges[end])
        stored = [name for name in names if name in self._stored]
        for bundle in self._bundles(stored, self.edges[end] - self.edges[first]):
            # Parquet can only be decoded from the start of a row group. So a call that stops inside
            # a row group leaves its pyarrow reader open in the dict `streams`, where the call for
            # the following rows finds it.
            position, batches = start, streams.pop((self, bundle, start, end), None)
            if batches is None:
                position = self.edges[first]
                step = min(
                    _READ_BYTES // sum(map(self._row_bytes.__getitem__, bundle)), stop - start
                )
                batches = self._batches(bundle, self._groups[first:end], max(step, 1), whole)
            while position < stop:
                with self.location.decoding("Parquet"):
                    batch = next(batches, None)
                    if batch is None:
                        raise EOFError(f"its row groups end before row {position + 1:,}.")
                wanted = batch[max(start - position, 0) : stop - position]
                rest = batch[min(stop - position, len(batch)) :]
                position += len(batch)
                for name in bundle if len(wanted) else ():
                    yield name, self._cells(name, wanted.column(self._stored[name].field))
            if stop < self.edges[end]:
                streams[self, bundle, stop, end] = (
                    itertools.chain([rest], batches) if len(rest) else batches
                )

    def _bundles(self, names: list[str], rows: int) -> Iterator[tuple[str, ...]]:
        """Yields the sets of columns to decode together, each of about `_READ_BYTES` at most.

        `rows` is the whole length of the row groups being read, even if only some rows are wanted.
        So all calls of `read` within one large row group get the same sets of columns, and each
        call can reuse the pyarrow readers that the previous one left open.
        """
        weight = sum(self._row_bytes[name] for name in names)
        rows = min(rows, base.LARGEST_BLOCK_BYTES // max(weight, 1) + 1)
        # pyarrow gives all INT96 timestamps of a read the same time unit. So the columns that need
        # microseconds are read separately from the columns in nanoseconds.
        for _, group in itertools.groupby(names, self._microseconds.__contains__):
            alike = tuple(group)
            for span in base.merged([self._row_bytes[name] * rows for name in alike], _READ_BYTES):
                yield alike[span.start : span.stop]

    def _batches(
        self, names: Sequence[str], groups: list[int], step: int, whole: bool
    ) -> Generator[pa.RecordBatch, None, None]:
        indices = sorted({index for name in names for index in self._stored[name].indices})
        paths = [self._metadata.schema.column(index).path for index in indices]
        local = self.location.local
        coded = [i for i in indices if not self._dictionaries.get(i, set()).isdisjoint(groups)]
        with pq.ParquetFile(
            self.location.open(),
            metadata=self._metadata,
            read_dictionary=coded,
            buffer_size=0 if whole else 1 << 16 if local else MIB,
            pre_buffer=whole and not local,  # This fetches neighbouring columns in one request.
            coerce_int96_timestamp_unit="us" if names[0] in self._microseconds else "ns",
            page_checksum_verification=True,
        ) as file:
            # If a column is read as a dictionary array, each row group is read separately. pyarrow
            # cannot join the dictionaries of several row groups inside a list or struct.
            apart = coded or any(
                types.is_dictionary(part.type)
                for name in names
                for part in nesting.parts(self.schema.field(self._stored[name].field).type)
            )
            for some in [[group] for group in groups] if apart else [groups]:
                yield from file.iter_batches(step, some, paths, use_threads=False)

    def _cells(self, name: str, array: pa.Array) -> Cells:
        field, part, _ = self._stored[name]
        if field in self._casts:
            array = array.cast(self._casts[field])
        null = self._nulls.get(name, np.dtype(float))
        try:
            cells = nesting.cells(array, part.steps, null, self.where(name))
        except (pa.ArrowException, UnicodeError) as error:
            raise ValueError(
                f"{self.where(name)} holds a value that is no valid {part.type} ({error!r:.200}); "
                "leave it out."
            ) from error
        return _in_microseconds(cells) if name in self._microseconds else cells


def _in_microseconds(cells: Cells) -> Cells:
    return cells._replace(values=cells.values.astype("datetime64[us]", copy=False))


def _dtype_for(fill: object) -> np.dtype:
    """Returns the dtype for a column that is null in every file, from the user's fill value."""
    if isinstance(fill, str | bytes):
        return np.dtype(object)
    return np.dtype(float) if fill is None else np.asarray(fill).dtype
