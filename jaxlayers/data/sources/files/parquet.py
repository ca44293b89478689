"""Parquet files as a source."""

import re
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np

from jaxlayers.data.core.host_arrays import MIB
from jaxlayers.data.core.padding import Padding
from jaxlayers.data.core.trees import null_error, row_bytes
from jaxlayers.data.sources.files import files
from jaxlayers.data.sources.source import Block, Source

# Columns are decoded this much at a time, which bounds the memory for their conversion.
_READ_BYTES = 16 * MIB


def from_parquet(
    paths: files.Paths,
    columns: Sequence[str] | None = None,
    *,
    max_lengths: int | Mapping[str, int] | None = None,
    pad_value: Any = 0,
    truncate: bool = False,
) -> Source:
    """Opens Parquet files as a source whose batches are dicts, reading only their metadata.

    A `DataLoader` decodes each row group about once an epoch, in bounded memory, and shuffles
    across row groups and files. A null is NaN among floats, NaT among times, and else an error.

    Args:
        paths: A file, a folder, a glob, or a list of them. Inside a folder, subfolders named
            `key=value` add the column `key`.
        columns: The columns to read. The default is all but an unnamed pandas index.
        max_lengths: The length to pad list columns to, for all or by name. Each also gives a column
            `<name>_length`.
        pad_value: What to pad with, for all columns or by name.
        truncate: Whether a longer list is cut short. Otherwise it is an error.

    Examples:
        >>> import tempfile
        >>> import pyarrow as pa, pyarrow.parquet as pq
        >>> import jaxlayers as jl
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     pq.write_table(pa.table({"hits": [[4, 5], [6]]}), f"{folder}/a.parquet")
        ...     batch = jl.from_parquet(folder, max_lengths=3)[:]
        >>> batch["hits"].tolist(), batch["hits_length"].tolist()
        ([[4, 5, 0], [6, 0, 0]], [2, 1])
    """
    files.require("pyarrow.parquet", "parquet")
    padding = Padding(max_lengths, pad_value, truncate)
    found = files.find(paths, (".parquet", ".parq", ".pq", ".pqt"))
    keys = _partitions([folders for _, folders in found])
    return files.Files(
        [_File(path, columns, padding, keys[i]) for i, (path, _) in enumerate(found)]
    )


def _partitions(folders: list[tuple[str, ...]]) -> list[dict[str, np.ndarray]]:
    """Returns the values that partitioned data keeps in the names of each file's folders."""
    splits = [[name.split("=", 1) for name in names if "=" in name] for names in folders]
    texts = [{unquote(key): unquote(value) for key, value in split} for split in splits]
    pairs = [pair for text in texts for pair in text.items()]
    words = {key for key, value in pairs if not re.fullmatch(r"0|-?[1-9][0-9]{0,17}", value)}
    return [
        {k: np.array(v, object) if k in words else np.array(int(v)) for k, v in text.items()}
        for text in texts
    ]


class _File:
    def __init__(
        self,
        path: Path,
        columns: Sequence[str] | None,
        padding: Padding,
        partition: dict[str, np.ndarray],
    ) -> None:
        import pyarrow as pa
        import pyarrow.parquet as pq

        from jaxlayers.data.sources import arrow

        self.path = path
        self._padding = padding
        with files.reading(path, "Parquet"), pq.ParquetFile(path) as file:
            self._metadata, schema = file.metadata, file.schema_arrow
        self.like: dict[str, np.ndarray] = {}
        self.blocks: list[Block] = []
        if not self._metadata.num_rows:
            return
        present = [*schema.names, *(key for key in partition if key not in schema.names)]
        if columns is None:
            columns = [name for name in present if not re.fullmatch(r"__index_level_\d+__", name)]
        names = files.choose(columns, present, path)
        self._stored = [name for name in names if name in schema.names]
        self._constants = {name: partition[name] for name in names if name not in schema.names}
        self._jagged = {name for name in self._stored if arrow.is_jagged(schema.field(name).type)}
        padding.check(self._jagged)
        self.like = self._repeated_constants(0)
        for name in self._stored:
            nothing = pa.chunked_array([pa.nulls(0, schema.field(name).type)])
            files.add_columns(self.like, self._convert(name, nothing), path)
        self._cut_into_blocks()

    def _cut_into_blocks(self) -> None:
        metadata = self._metadata
        groups = [g for g in range(metadata.num_row_groups) if metadata.row_group(g).num_rows]
        rows = [metadata.row_group(group).num_rows for group in groups]
        # The type tells the size of all but strings, for which the stored size has to do.
        texts = [name for name in self._stored if self.like[name].dtype.hasobject]
        stored_texts = [
            index
            for index in range(metadata.num_columns)
            if any(f"{metadata.schema.column(index).path}.".startswith(f"{n}.") for n in texts)
        ]
        fixed = row_bytes(list(self.like.values()))
        sizes = [
            count * fixed
            + sum(metadata.row_group(group).column(i).total_uncompressed_size for i in stored_texts)
            for group, count in zip(groups, rows, strict=True)
        ]
        for span in files.merged(sizes):
            total, nbytes = sum(rows[i] for i in span), sum(sizes[i] for i in span)
            step = files.piece_rows(total, nbytes)
            for start in range(0, total, step):
                count = min(step, total - start)
                read = partial(self._read, [groups[i] for i in span], total, start, step)
                block = Block(
                    count, nbytes * count // total, read, file=self.path, continues=start > 0
                )
                self.blocks.append(block)

    def _read(
        self, groups: list[int], total: int, start: int, step: int, streams: dict
    ) -> Iterator[np.ndarray]:
        return files.in_key_order(self.like, self._columns(groups, total, start, step, streams))

    def _columns(
        self, groups: list[int], total: int, start: int, step: int, streams: dict
    ) -> Iterator[dict[str, np.ndarray]]:
        yield self._repeated_constants(min(step, total - start))
        together = max(_READ_BYTES * len(self.like) // (step * row_bytes([*self.like.values()])), 1)
        for first in range(0, len(self._stored), together):
            names = self._stored[first : first + together]
            with files.reading(self.path, "Parquet"):
                # Parquet can only be decoded from the start of a row group, so one piece of a large
                # group leaves its stream open for the next.
                stream = streams.pop((self, groups[0], first, start), None)
                if stream is None:
                    stream = self._stream(groups, names, start, step, total)
                table = next(stream)
                if start + step < total:
                    streams[self, groups[0], first, start + step] = stream
            for name in names:
                yield self._convert(name, table.column(name))

    def _stream(
        self, groups: list[int], names: list[str], start: int, step: int, total: int
    ) -> Iterator[Any]:
        """Yields tables of `step` rows, from row `start` of these groups."""
        import pyarrow as pa
        import pyarrow.parquet as pq

        with pq.ParquetFile(
            self.path,
            metadata=self._metadata,
            buffer_size=0 if step == total else 1 << 16,
            pre_buffer=False,
            page_checksum_verification=True,
        ) as file:
            if step == total:
                yield file.read_row_groups(groups, names, use_threads=False)
                return
            # A batch of strings may come shorter than was asked for.
            pending, held, position = [], 0, 0
            for batch in file.iter_batches(step, groups, names, use_threads=False):
                pending.append(batch)
                held += len(batch)
                if held >= min(step, total - position):
                    table = pa.Table.from_batches(pending)
                    if position >= start:
                        yield table.slice(0, step)
                    pending = table.slice(step).to_batches() if held > step else []
                    held, position = held - step, position + step

    def _repeated_constants(self, rows: int) -> dict[str, np.ndarray]:
        for name, value in self._constants.items():
            if value == "__HIVE_DEFAULT_PARTITION__":
                raise null_error(f"Column {name!r} of {self.path}", "a folder's name")
        return {name: np.full(rows, value, value.dtype) for name, value in self._constants.items()}

    def _convert(self, name: str, column: Any) -> dict[str, np.ndarray]:
        from jaxlayers.data.sources import arrow

        where = f"Column {name!r} of {self.path}"
        if name in self._jagged:
            return self._padding.pad(name, where, *arrow.jagged(column, where))
        return {name: arrow.rectangular(column, where)}
