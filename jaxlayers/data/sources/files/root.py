"""The TTrees and RNTuples of ROOT files as a source."""

from collections.abc import Mapping, Sequence
from typing import Any

from jaxlayers.data.sources.files import base
from jaxlayers.data.sources.files.conversion import Categories, Conversion, MaxLengths


def from_root(
    paths: base.Paths,
    tree: str,
    branches: Sequence[str] | None = None,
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
    """Opens a TTree or an RNTuple in ROOT files as a source whose batches are dicts.

    A `DataLoader` decodes each cluster (a group of entries that ROOT stores together) about once an
    epoch, in bounded memory, and shuffles across clusters and files. The members of an object are
    columns such as `jet.fP.fX`.

    To set an option by column, pass a dict whose keys are column names or patterns. A key may also
    name a branch that holds an object, such as `jet`, and then applies to all the object's members.

    Args:
        paths: A file, a folder, a glob, a URL that fsspec opens, or a list of them.
        tree: The name of the TTree or RNTuple in each file.
        branches: The branches to read, as names or patterns such as `"Jet_*"`. One that starts
            with `!` leaves out the branches that it matches. The default is all branches.
        max_lengths: The length to pad jagged branches to, for all columns or by column. For vectors
            of vectors it is one length, or a tuple with the outermost first. Each padded column
            also gives a column `<name>_length`.
        pad_value: What to pad with, for all columns or by column.
        truncate: Whether a longer row is cut short. Otherwise it is an error.
        fill_values: What a missing value becomes, as in `from_parquet`.
        categories: The columns to convert to int32 category codes, as in `from_parquet`.
        storage_options: Options for the fsspec file system of a URL, such as credentials.
        retries: How often to repeat a request to a URL whose failure may be temporary, at most 100.
        timeout: The most seconds to wait for one request, of up to 8 MiB, or None for no limit.

    Examples:
        >>> import tempfile
        >>> import numpy as np, uproot
        >>> import jaxlayers as jl
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     with uproot.recreate(f"{folder}/a.root") as file:
        ...         file["events"] = {"pt": np.array([20.0, 35.5])}
        ...     jl.from_root(folder, "events")[:]
        {'pt': array([20. , 35.5])}
    """
    base.require("root", "uproot")
    from jaxlayers.data.sources.files import finding, root_file

    conversion = Conversion(max_lengths, pad_value, truncate, fill_values, categories)
    found = finding.find(paths, (".root",), storage_options, retries, timeout)
    opened = finding.each(lambda file: root_file.RootFile(file, tree, branches), found)
    return base.open_files(opened, conversion)
