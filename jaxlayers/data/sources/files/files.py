"""What the sources over Parquet and ROOT files have in common."""

import glob
import importlib
import itertools
import os
import threading
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any, Protocol, TypeAlias

import jax
import numpy as np

from jaxlayers.data.core import host_arrays
from jaxlayers.data.core.host_arrays import MIB
from jaxlayers.data.core.trees import describe
from jaxlayers.data.sources.source import Block, Source

Paths: TypeAlias = str | os.PathLike | Iterable[str | os.PathLike]

# These two decide the blocks, and so the order: like it, they may never change.
# Smaller row groups or clusters are read together, to spread the cost of each read.
SMALLEST_BLOCK_BYTES = 4 * MIB
# Larger ones are read in pieces, to bound the memory.
LARGEST_BLOCK_BYTES = 128 * MIB


def require(module: str, extra: str) -> ModuleType:
    """Imports an optional library."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"Reading these files needs {error.name}; run: pip install 'jaxlayers[{extra}]'"
        ) from error


def find(paths: Paths, suffixes: Sequence[str]) -> list[tuple[Path, tuple[str, ...]]]:
    """Returns the files that paths, globs and folders stand for, in an order that hosts share.

    Each comes with the subfolders that lead to it from the folder that was named, if any.
    """
    files = []
    for entry in [paths] if isinstance(paths, str | os.PathLike) else paths:
        path = Path(entry).expanduser().absolute()
        found: dict[Path, tuple[str, ...]] = {}
        for match in [path] if path.exists() else map(Path, glob.glob(str(path), recursive=True)):
            for file in _in_folder(match, suffixes) if match.is_dir() else [match]:
                found.setdefault(file, file.relative_to(match).parts[:-1])
        if not found:
            raise FileNotFoundError(f"Found no {suffixes[0]} file at {str(path)!r}.")
        files += sorted(found.items())
    if not files:
        raise ValueError("Got an empty list of paths.")
    return files


def _in_folder(folder: Path, suffixes: Sequence[str]) -> list[Path]:
    # Names such as `_SUCCESS` and `.part-0.crc` are what Spark and others keep beside the data.
    files = [
        Path(name)
        for name in glob.glob(os.path.join(glob.escape(str(folder)), "**"), recursive=True)
        if os.path.isfile(name)
        and not any(
            p.startswith("_") and "=" not in p for p in Path(name).relative_to(folder).parts
        )
    ]
    ours = [f for f in files if not f.suffix or {*map(str.lower, f.suffixes)} & {*suffixes}]
    if others := sorted({*files} - {*ours}):
        warnings.warn(
            f"Left out {len(others)} files in {folder} that do not end in {suffixes[0]}, such as "
            f"{others[0].name}. To choose the files yourself, pass a glob.",
            stacklevel=4,
        )
    return ours


def choose(wanted: Sequence[str] | None, present: Sequence[str], path: Path) -> list[str]:
    """Returns the names to read from a file, sorted as the keys of a batch are."""
    names = present if wanted is None else [wanted] if isinstance(wanted, str) else wanted
    for name in names:
        if name not in present:
            raise ValueError(f"{path} has no column {name!r}; it has {list(present)}.")
        if present.count(name) > 1:
            raise ValueError(f"{path} has several columns named {name!r}; leave them out.")
    if not names:
        raise ValueError(f"No column is chosen from {path}; it has {list(present)}.")
    return sorted(set(names))


@contextmanager
def reading(path: Path, kind: str, what: str = "") -> Iterator[None]:
    """Names the file in whatever a library raises over it."""
    try:
        yield
    except (MemoryError, PermissionError, FileNotFoundError):
        raise
    except Exception as error:
        raise OSError(
            f"Cannot read {what}{path}, which may be truncated, damaged or no {kind} file: {error}"
        ) from error


def merged(sizes: Sequence[int]) -> Iterator[range]:
    """Groups consecutive row groups or clusters, given their bytes, until they are worth a read."""
    start = total = 0
    for index, size in enumerate(sizes):
        if index > start and total + size > SMALLEST_BLOCK_BYTES:
            yield range(start, index)
            start, total = index, 0
        total += size
    if sizes:
        yield range(start, len(sizes))


def piece_rows(rows: int, nbytes: int) -> int:
    """Returns the length of the fewest equal pieces that are small enough to be blocks."""
    return -(-rows // max(-(-nbytes // LARGEST_BLOCK_BYTES), 1))


def in_key_order(keys: Iterable[str], columns: Iterable[dict[str, Any]]) -> Iterator[np.ndarray]:
    """Yields the arrays of some dicts in the order of the sorted keys, each as soon as it can."""
    waiting: dict[str, np.ndarray] = {}
    columns = iter(columns)
    for key in sorted(keys):
        while key not in waiting:
            waiting |= next(columns)
        yield waiting.pop(key)


def add_columns(batch: dict[str, Any], columns: dict[str, Any], path: Path) -> None:
    """Adds columns to a batch, unless that would replace one."""
    for name in batch.keys() & columns.keys():
        raise ValueError(
            f"{path} has a column {name!r}, which is also the name for the lengths of a jagged "
            "column; leave one of the two out."
        )
    batch |= columns


class File(Protocol):
    """One file, of which only the metadata is kept."""

    path: Path
    # A batch of no rows.
    like: dict[str, np.ndarray]
    blocks: list[Block]


class Files(Source):
    """Files with the same columns, one after the other."""

    def __init__(self, files: Sequence[File]) -> None:
        self._files = files
        # A file with no rows often has no types either.
        first, *others = [file for file in files if file.blocks] or files[:1]
        for file in others:
            _check_agreement(file, first)
        self.like = dict(sorted(first.like.items()))
        self._blocks = [block for file in files for block in file.blocks]
        self._edges = list(itertools.accumulate((b.rows for b in self._blocks), initial=0))
        self.block_bytes = sum(block.nbytes for block in self._blocks)
        self.row_bytes = max(self.block_bytes // max(len(self), 1), 1)
        self._whole: dict[str, np.ndarray] | None = None
        self._loading = threading.Lock()

    def __reduce__(self) -> tuple[type, tuple[Sequence[File]]]:
        return Files, (self._files,)

    def __len__(self) -> int:
        return self._edges[-1]

    def blocks(self) -> list[Block]:
        """Returns the row groups or clusters of all files."""
        return self._blocks

    def read(self, rows: np.ndarray) -> Any:
        """Returns these rows. A small source is decoded once and kept."""
        if self.in_blocks:
            return self._decode(rows)
        with self._loading:
            if self._whole is None:
                self._whole = self._decode(None)
        return {name: host_arrays.take(column, rows) for name, column in self._whole.items()}

    def _decode(self, rows: np.ndarray | None) -> dict[str, np.ndarray]:
        size = len(self) if rows is None else len(rows)
        batch = jax.tree.map(lambda x: host_arrays.empty((size, *x.shape[1:]), x.dtype), self.like)
        streams: dict = {}
        for block, (start, stop) in zip(self._blocks, itertools.pairwise(self._edges), strict=True):
            places: slice | np.ndarray = slice(start, stop)
            if rows is not None:
                places = np.flatnonzero((start <= rows) & (rows < stop))
                if not places.size:
                    continue
            for column, leaf in zip(batch.values(), block.read(streams), strict=True):
                column[places] = leaf if rows is None else leaf[rows[places] - start]
        return batch

    def __repr__(self) -> str:
        count = len(self._files)
        return f"{super().__repr__()[:-1]} in {count:,} file{'s' * (count > 1)}>"


def _check_agreement(file: File, first: File) -> None:
    if names := sorted(file.like.keys() ^ first.like.keys()):
        raise ValueError(
            f"Only one of {file.path} and {first.path} has the columns {names}; name the columns "
            "to read, from those that all files have."
        )
    for name, ours in file.like.items():
        theirs = first.like[name]
        if (ours.dtype, ours.shape) != (theirs.dtype, theirs.shape):
            raise ValueError(
                f"Column {name!r} is {describe(ours)} in {file.path} but {describe(theirs)} in "
                f"{first.path}. Leave it out, or open the files apart and `concatenate` them."
            )
