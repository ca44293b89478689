"""Virtual columns, which are computed from a Parquet file's path or metadata and not stored in it.

For example, `year=2024/a.parquet` gains a column `year` that is 2024 in every row. And for a frame
with a named `RangeIndex`, pandas stores only the start, stop and step, from which the rows follow.
"""

import re
from collections.abc import Collection, Sequence
from typing import NamedTuple
from urllib.parse import unquote

import numpy as np
import pyarrow as pa

from jaxlayers.data.sources.files.conversion import Cells, Nulls
from jaxlayers.data.sources.files.finding import Found


class VirtualColumn(NamedTuple):
    """A column whose values are computed and not read.

    Attributes:
        value: One value for all rows, which may be None, or a range with one for each.
        dtype: The type of the values.
        default: Whether the column is read when the user does not ask for it by name.
        counted: Whether the column comes from a `key=value` folder below the folder that the user
            named. If the user names `site=a/`, the file `site=a/year=2024/0.parquet` has a counted
            `year`, but its `site` is not counted. A counted column is read by default even if
            some files lack it. It is also the only virtual column that `OrderVersion.FIRST`
            includes in a row's size, which decides the blocks, and so the order of old states.
    """

    value: int | str | range | None
    dtype: type
    default: bool = True
    counted: bool = False

    def cells(self, start: int, stop: int) -> Cells:
        """Returns the column's values for the file's rows from `start` to `stop`."""
        if isinstance(self.value, range):
            rows = self.value[start:stop]
            return Cells(np.arange(rows.start, rows.stop, rows.step, dtype=np.int64))
        if self.value is None and start < stop:
            return Cells(np.empty(0, self.dtype), [Nulls(np.ones(stop - start, bool))])
        values: np.ndarray = np.empty(stop - start, self.dtype)
        values.fill(0 if self.value is None else self.value)
        return Cells(values)


def _keys(folders: Sequence[str]) -> set[str]:
    return {name.partition("=")[0] for name in folders if "=" in name}


def partitions(files: Sequence[Found]) -> list[dict[str, VirtualColumn]]:
    """Returns each file's columns from its folders named `key=value`."""
    keys = {key for file in files for key in _keys(file.folders())}
    if not keys:
        return [{} for _ in files]
    import pyarrow.dataset as ds

    # pyarrow is told to give each folder's value as a string, with its %-escapes left in. By
    # default it would turn a code such as "07" into a number, and would refuse an escape that is
    # not UTF-8, even in a folder far above the data.
    hive = ds.HivePartitioning(pa.schema(dict.fromkeys(keys, pa.string())), segment_encoding="none")
    # If two folders of a path have the same key, pyarrow takes the first. The folders are passed in
    # reverse, so that the innermost folder wins.
    paths = ("".join(f"{name}/" for name in reversed(file.folders())) for file in files)
    texts = [ds.get_partition_keys(hive.parse(path)) for path in paths]
    # Folders named `key=value` add the column `key`. `words` collects the keys whose column holds
    # strings rather than int64, because some value is not a plain integer, such as "a" or "07".
    words = {
        key
        for text in texts
        for key, value in text.items()
        if value is not None and not re.fullmatch(r"0|-?[1-9][0-9]{0,17}", unquote(value))
    }
    return [
        {
            unquote(key): VirtualColumn(
                None if value is None else unquote(value) if key in words else int(unquote(value)),
                object if key in words else np.int64,
                default=key in _keys(file.folders(file.depth)),
                counted=key in _keys(file.folders(file.searched)),
            )
            for key, value in text.items()
        }
        for file, text in zip(files, texts, strict=True)
    ]


def shared(
    files: Sequence[dict[str, VirtualColumn]], stored: Sequence[Collection[str]]
) -> list[dict[str, VirtualColumn]]:
    """Stops a virtual column from being read by default unless all files have that column.

    A virtual column is computed from a file's path or metadata, such as `year` from the folder
    `year=2024`. `files` holds each file's virtual columns, and an updated copy is returned.
    `stored` holds the names of each file's stored columns, which also count as having a column.

    The exception is a column marked `counted`, whose `key=value` folder lies below the folder that
    the user named. It stays a default column, so a file that lacks it raises an error.
    """
    everywhere = {name for columns in files for name in columns}
    for columns, names in zip(files, stored, strict=True):
        everywhere &= {*names, *(name for name, column in columns.items() if column.default)}
    return [
        {
            name: column if column.counted or name in everywhere else column._replace(default=False)
            for name, column in columns.items()
        }
        for columns in files
    ]


def pandas_index(schema: pa.Schema, rows: int) -> dict[str, VirtualColumn]:
    """Returns a column computed from the file's named pandas `RangeIndex`, or {} if it has none.

    pandas stores such an index only as a start, a stop and a step in the schema's metadata.
    """
    for index in (schema.pandas_metadata or {}).get("index_columns", ()):
        if isinstance(index, dict) and index.get("name") is not None:
            values = range(index["start"], index["stop"], index["step"])
            # A slice of a table keeps the whole table's metadata, so a range of another
            # length does not describe this file's rows.
            if len(values) == rows:
                return {str(index["name"]): VirtualColumn(values, np.int64)}
    return {}
