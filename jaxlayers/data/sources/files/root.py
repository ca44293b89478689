"""The TTrees and RNTuples of ROOT files as a source."""

import contextlib
import itertools
from collections import Counter
from collections.abc import Generator, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from jaxlayers.data.core.padding import Padding
from jaxlayers.data.core.trees import null_error, row_bytes
from jaxlayers.data.sources.files import files
from jaxlayers.data.sources.source import Block, Source

_OPEN_FILES = 32


def from_root(
    paths: files.Paths,
    tree: str,
    branches: Sequence[str] | None = None,
    *,
    max_lengths: int | Mapping[str, int] | None = None,
    pad_value: Any = 0,
    truncate: bool = False,
) -> Source:
    """Opens a TTree or an RNTuple in ROOT files as a source whose batches are dicts.

    A `DataLoader` decodes each cluster about once an epoch, in bounded memory, and shuffles across
    clusters and files.

    Args:
        paths: A file, a folder, a glob, or a list of them.
        tree: The name of the TTree or RNTuple in each file.
        branches: The branches or fields to read. The default is all.
        max_lengths: The length to pad jagged branches to, for all or by name. Each also gives a
            column `<name>_length`.
        pad_value: What to pad with, for all branches or by name.
        truncate: Whether a longer row is cut short. Otherwise it is an error.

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
    files.require("uproot", "root")
    padding = Padding(max_lengths, pad_value, truncate)
    found = files.find(paths, (".root",))
    return files.Files([_File(path, tree, branches, padding) for path, _ in found])


class _File:
    def __init__(
        self, path: Path, tree: str, branches: Sequence[str] | None, padding: Padding
    ) -> None:
        self.path = path
        self._tree = tree
        self._padding = padding
        self.like: dict[str, np.ndarray] = {}
        self.blocks: list[Block] = []
        with contextlib.closing(self._opened()) as stream:
            table = next(stream)
            if not table.num_entries:
                return
            present, default = _names(table)
            self._names = files.choose(default if branches is None else branches, present, path)
            for name in self._names:
                files.add_columns(self.like, self._branch(table, name, 0, 0), path)
            padding.check([name for name in self.like if f"{name}_length" in self.like])
            self._cut_into_blocks(table)

    def _opened(self) -> Generator[Any, None, None]:
        """Yields the tree again and again, and closes the file when it is dropped."""
        import uproot

        with files.reading(self.path, "ROOT"):
            # No caches, no threads, and no memory map, whose pages would count as resident.
            directory = uproot.open(
                self.path,
                array_cache=None,
                object_cache=None,
                handler=uproot.MultithreadedFileSource,
                use_threads=False,
            )
        with directory:
            with files.reading(self.path, "ROOT"):
                if self.path.stat().st_size < directory.file.fEND:
                    raise EOFError(f"its header promises {directory.file.fEND:,} bytes.")
                table = directory.get(self._tree)
            if not isinstance(table, uproot.TTree | uproot.behaviors.RNTuple.RNTuple):
                raise ValueError(
                    f"{self.path} has no TTree or RNTuple named {self._tree!r}; it has "
                    f"{directory.classnames(cycle=False)}."
                )
            while True:
                yield table

    def _cut_into_blocks(self, table: Any) -> None:
        if hasattr(table, "cluster_summaries"):
            starts = [cluster.num_first_entry for cluster in table.cluster_summaries]
        else:
            chosen = {id(table[name]) for name in self._names}
            starts = table.common_entry_offsets(filter_branch=lambda branch: id(branch) in chosen)
        edges = sorted({0, *map(int, starts), int(table.num_entries)})
        size = row_bytes(list(self.like.values()))
        for span in files.merged([size * (b - a) for a, b in itertools.pairwise(edges)]):
            first, end = edges[span.start], edges[span.stop]
            step = files.piece_rows(end - first, size * (end - first))
            for start in range(first, end, step):
                stop = min(start + step, end)
                read = partial(self._read, start, stop)
                self.blocks.append(Block(stop - start, size * (stop - start), read, file=self.path))

    def _read(self, start: int, stop: int, streams: dict) -> Iterator[np.ndarray]:
        # Opening a tree can cost more than reading a cluster, so the latest ones stay open.
        idle = streams.setdefault("trees", {})
        stream = idle.pop(self, None) or self._opened()
        table = next(stream)
        columns = (self._branch(table, name, start, stop) for name in self._names)
        yield from files.in_key_order(self.like, columns)
        idle[self] = stream
        for file in list(idle)[:-_OPEN_FILES]:
            idle.pop(file, None)

    def _branch(self, table: Any, name: str, start: int, stop: int) -> dict[str, np.ndarray]:
        import uproot

        branch = table[name]
        with files.reading(self.path, "ROOT", f"branch {name!r} of "):
            # Plain numbers need no detour through Awkward Array.
            kind: Any = getattr(branch, "interpretation", None)
            if type(kind) is uproot.AsDtype and not kind.to_dtype.names:
                return {name: branch.array(entry_start=start, entry_stop=stop, library="np")}
            array = branch.array(entry_start=start, entry_stop=stop)
        return self._convert(name, array)

    def _convert(self, name: str, array: Any) -> dict[str, np.ndarray]:
        import awkward as ak

        where = f"Branch {name!r} of {self.path}"
        if array.fields:
            parts = (self._convert(f"{name}.{field}", array[field]) for field in array.fields)
            return {key: column for part in parts for key, column in part.items()}
        kind = array.type.content
        inner = kind.content if isinstance(kind, ak.types.OptionType) else kind
        if not isinstance(inner, ak.types.ListType) or _is_text(inner):
            return {name: _rectangular(array, where)}
        if ak.any(ak.is_none(array)):
            raise null_error(where, "a list")
        lengths = np.asarray(ak.num(ak.drop_none(array, axis=0)))
        return self._padding.pad(name, where, _rectangular(ak.flatten(array), where), lengths)


def _names(table: Any) -> tuple[list[str], list[str]]:
    """Returns the names that a user may ask for, and those that cover all the data once."""
    if hasattr(table, "cluster_summaries"):
        return table.keys(), table.keys(recursive=False)
    # A branch with sub-branches is only their container.
    paths = [path for path, branch in table.iteritems() if not branch.branches]
    counts = Counter(table.keys(full_paths=False))
    short = [name if counts[name := path.split("/")[-1]] == 1 else path for path in paths]
    return list(dict.fromkeys(short + paths)), short


def _is_text(kind: Any) -> bool:
    return kind.parameter("__array__") in ("string", "bytestring")


def _rectangular(array: Any, where: str) -> np.ndarray:
    import awkward as ak

    kind = array.type.content
    while isinstance(kind, ak.types.OptionType | ak.types.RegularType):
        kind = kind.content
    if _is_text(kind):
        if ak.any(ak.is_none(array)):
            raise null_error(where, "a string")
        return np.array(array.to_list(), object)
    if not isinstance(kind, ak.types.NumpyType):
        raise TypeError(
            f"{where} holds values of type {array.type.content}, which make no array; leave it out."
        )
    values = ak.to_numpy(array)
    if np.ma.is_masked(values):
        if values.dtype.kind != "f":
            raise null_error(where, values.dtype)
        return values.filled(np.nan)
    return np.asarray(values)
