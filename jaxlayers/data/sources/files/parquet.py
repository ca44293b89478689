"""Parquet files as a source."""

from collections.abc import Mapping, Sequence
from typing import Any

from jaxlayers.data.sources.files import base
from jaxlayers.data.sources.files.conversion import Categories, Conversion, MaxLengths


def from_parquet(
    paths: base.Paths,
    columns: Sequence[str] | None = None,
    *,
    max_lengths: MaxLengths = None,
    pad_value: Any = 0,
    truncate: bool = False,
    fill_values: Any = None,
    categories: Categories = None,
    storage_options: Mapping[str, Any] | None = None,
    retries: int = 5,
    timeout: float | None = 60,
) -> base.Files:
    """Opens Parquet files as a source whose batches are dicts.

    A `DataLoader` decodes each row group about once an epoch, in bounded memory, and shuffles
    across row groups and files. The fields of a struct are columns such as `image.bytes`.

    To set an option by column, pass a dict. Its keys are column names, patterns, or names of
    structs, which stand for all their fields. A column takes the entry with its own name, or else
    the first entry that matches it.

    Args:
        paths: A file, a folder, a glob, a URL that fsspec opens, or a list of them. Subfolders
            named `key=value` add the column `key`.
        columns: The columns to read, as names or patterns such as `"jet_*"`. An entry that starts
            with `!` leaves out the columns that it matches. The default is all columns except an
            unnamed pandas index.
        max_lengths: The length to pad lists to, at most 16,777,216, for all columns or by column.
            For lists of lists it is one length, or a tuple with the outermost first. Each padded
            column also gives a column `<name>_length`, which holds the length after truncation.
        pad_value: What to pad with, for all columns or by column. Strings default to `""`.
        truncate: Whether a longer list is cut short. Otherwise it is an error.
        fill_values: What a null becomes, for all columns or by column. With a fill value, a null
            list becomes an empty list. Without a fill value, a null is NaN among floats, NaT among
            times, and otherwise an error. A stored NaN is never replaced.
        categories: The columns of strings, bytes, integers or booleans to convert to int32 codes. A
            dict maps each column to its values, in the order of their codes, and any other value is
            an error. With a list of names, those columns are read during this call, and their
            distinct values are numbered in sorted order. Either way, the source's `categories`
            attribute is the dict of each column's values. For these columns, `fill_values` and
            `pad_value` are codes.
        storage_options: Options for the fsspec file system of a URL, such as credentials.
        retries: How often to repeat a request to a URL whose failure may be temporary, at most 100.
        timeout: The most seconds to wait for one request, of up to 8 MiB, or None for no limit.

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
    base.require("parquet", "pyarrow.parquet", "fsspec")
    from jaxlayers.data.sources.files import finding, parquet_file

    conversion = Conversion(max_lengths, pad_value, truncate, fill_values, categories)
    found = finding.find(
        paths, (".parquet", ".parq", ".pq", ".pqt"), storage_options, retries, timeout
    )
    return base.open_files(parquet_file.open_all(found, columns, conversion), conversion)
