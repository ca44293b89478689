"""Which files a list of paths, folders, globs and URLs stands for."""

import fnmatch
import glob
import itertools
import math
import os
import posixpath
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple, TypeVar
from urllib.parse import unquote

import fsspec
from fsspec.implementations.local import LocalFileSystem
from fsspec.utils import glob_translate

from jaxlayers.data.sources.files.location import TransferError, shown

T = TypeVar("T")

# What may follow a format's own suffix: a codec, or the number of a grid job's attempt.
_TRAILERS = r"(\.(\d+|snappy|gz|gzip|zst|zstd|lz4|lzo|br|brotli))*"
_SPLITS = re.compile(r"(?<![a-z])(train|test|val|valid|validation|dev|eval)(?:ing)?(?![a-z])")
# What marks the folder of a table format: its name, and who can list its live files.
_TABLES = {
    "_delta_log": ("a Delta", "deltalake.DeltaTable(path).file_uris()"),
    "metadata/*.metadata.json": ("an Iceberg", "pyiceberg's table.scan().plan_files()"),
    ".hoodie": ("a Hudi", "Hudi's latest snapshot"),
}
_REQUESTS_AT_ONCE = 16


class Found(NamedTuple):
    """A file, and how it was reached.

    Attributes:
        system: Its file system.
        path: Its path there.
        depth: How many of its folders a search or a wildcard went through.
        searched: How many of them lie inside a folder that was named or matched.
    """

    system: fsspec.AbstractFileSystem
    path: str
    depth: int = 0
    searched: int = 0

    def folders(self, count: int | None = None) -> list[str]:
        """Returns the names of its last so many folders, or of all."""
        names = self.path.split("/")[:-1]
        if self.path.startswith(("http://", "https://")):
            names = [unquote(name) for name in names]
        return names if count is None else names[len(names) - count :]


class _Local(LocalFileSystem):
    """Follows symbolic links in listings too: Hugging Face's cache consists of them."""

    def info(self, path: str | os.DirEntry, **options: Any) -> dict[str, Any]:
        try:
            return super().info(os.fspath(path), **options)
        except FileNotFoundError:
            # A listing would drop a broken link, and its rows with it, in silence.
            if isinstance(path, os.DirEntry) and "." in path.name:
                return {"name": path.path, "type": "file"}
            raise


def find(
    paths: str | os.PathLike | Iterable[str | os.PathLike],
    suffixes: Sequence[str],
    storage_options: Mapping[str, Any] | None,
) -> list[Found]:
    """Returns the files in an order that hosts share, and warns of doubtful ones."""
    files = []
    for entry in [paths] if isinstance(paths, str | os.PathLike) else paths:
        if "://" in str(entry):
            system, path = fsspec.url_to_fs(str(entry), **storage_options or {})
        else:
            system, path = _Local(), Path(entry).expanduser().absolute().as_posix()
        search = _Search(_Local() if isinstance(system, LocalFileSystem) else system, suffixes)
        try:
            found = search.files(path)
        except Exception as error:
            if isinstance(system, LocalFileSystem):
                raise
            raise TransferError(
                f"Could not list {shown(str(entry))} ({type(error).__name__}: {shown(str(error))})."
            ) from error
        if not found:
            raise FileNotFoundError(
                f"Found no {suffixes[0]} file at {search.name(path)!r}{search.failure}."
            )
        for doubt in search.doubts:
            warnings.warn(doubt, stacklevel=3)
        files += found
    if not files:
        raise ValueError("Got an empty list of paths.")
    return files


def each(open_file: Callable[[Found], T], files: Sequence[Found]) -> list[T]:
    """Opens all files, and several at a time if that is mostly waiting."""
    if all(isinstance(file.system, LocalFileSystem) for file in files):
        return list(map(open_file, files))
    with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
        return list(pool.map(open_file, files))


class _Search:
    def __init__(self, system: fsspec.AbstractFileSystem, suffixes: Sequence[str]) -> None:
        self._system = system
        self._suffixes = suffixes
        self._ours = re.compile(f"({'|'.join(map(re.escape, suffixes))}){_TRAILERS}$", re.I)
        self.doubts: list[str] = []
        self.failure = ""

    def name(self, path: str) -> str:
        local = isinstance(self._system, LocalFileSystem)
        return path if local else shown(self._system.unstrip_protocol(path))

    def files(self, path: str) -> list[Found]:
        try:
            info = self._system.info(path)
        except (FileNotFoundError, NotADirectoryError) as error:
            if error.__cause__:
                self.failure = f" ({shown(str(error.__cause__))})"
            if not glob.has_magic(path if isinstance(self._system, _Local) else shown(path)):
                return []
            parts = path.rstrip("/").split("/")
            fixed = list(itertools.takewhile(lambda part: not glob.has_magic(part), parts))
            # As in a shell, only a `**` that stands alone goes through folders.
            patterns = [x if x == "**" else re.sub(r"\*+", "*", x) for x in parts[len(fixed) :]]
            base = "/".join(fixed)
            return self._among(self._matches(base, patterns), base, patterns)
        # A web server shows a folder as a page of links.
        if info["type"] == "directory" or info.get("mimetype") == "text/html":
            return self._among({path: {"type": "directory"}}, path.rstrip("/"), [])
        return [Found(self._system, path)]

    def _matches(self, base: str, patterns: list[str]) -> dict[str, dict]:
        regex = re.compile(glob_translate("/".join([base, *patterns])))
        listing = self._listing(f"{base}/", None if "**" in patterns else len(patterns))
        end = "/" if patterns[-1] == "**" else ""  # Which matches `base` too.
        return {
            path: info
            for path, info in listing.items()
            if regex.match(path.rstrip("/") + end * (info["type"] == "directory"))
        }

    def _listing(self, folder: str, depth: int | None = None) -> dict[str, dict]:
        """Returns the files and folders below a folder, down to some depth."""
        listing = self._system.find(folder, maxdepth=depth, withdirs=True, detail=True)
        # A web server's folder calls itself a file.
        top = folder.rstrip("/")
        listing |= {path: {"type": "directory"} for path in listing.keys() & {top, f"{top}/"}}
        paths = {path.rstrip("/") for path in listing}
        parents = {path[: slash.start()] for path in paths for slash in re.finditer("/", path)}
        limit = math.inf if depth is None else top.count("/") + depth
        # fsspec takes a folder that it failed to list for an empty one, so those are asked again.
        for path in [folder, *(x for x, info in listing.items() if info["type"] == "directory")]:
            if (bare := path.rstrip("/")) in parents or bare.count("/") >= limit:
                continue
            try:
                inside = self._system.ls(path, detail=False)
            except (FileNotFoundError, NotADirectoryError):
                continue
            except PermissionError:  # Such as `lost+found`.
                self.doubts.append(f"Left out {self.name(path)}, which you may not list.")
                continue
            if any(name.rstrip("/") != bare for name in inside):
                raise OSError(f"A listing of {self.name(path)} failed or changed; try again.")
        return listing

    def _among(self, matches: dict[str, dict], base: str, patterns: list[str]) -> list[Found]:
        """Returns the data files among and inside the matches of some patterns below `base`."""
        spelled = [pattern for pattern in patterns if pattern.startswith(("_", "."))]

        def hidden(path: str) -> bool:
            # Such as `_temporary`, `_SUCCESS` and `.part-0.crc`, which writers keep by the data.
            return any(
                (part.startswith(".") or (part.startswith("_") and "=" not in part))
                and not any(fnmatch.fnmatchcase(part, pattern) for pattern in spelled)
                for part in path[len(base) :].split("/")
            )

        searched: dict[str, int] = {}
        matched = set()
        roots = {base}
        for match, info in sorted(matches.items()):
            if info["type"] != "directory":
                matched.add(match)
                searched.setdefault(match, 0)
            elif not hidden(match):
                listing = self._listing(match)
                for path in (x for x in listing if listing[x]["type"] != "directory"):
                    searched.setdefault(path, path.count("/") - match.rstrip("/").count("/") - 1)
                    if marker := re.search(r"/(_delta_log/|metadata/.*\.metadata\.json$)", path):
                        roots.add(path[: marker.start()])
        visible = {path for path in searched if not hidden(path)}
        # Writers keep their own files in folders, or under other endings: `_a.parquet` is data.
        visible |= {
            path
            for path in matched
            if posixpath.basename(path).startswith("_")
            and self._ours.search(path)
            and not hidden(posixpath.dirname(path))
        }
        # A glob that spells out how names end, or matches none of the usual ones, means them all.
        if patterns and patterns[-1].endswith("*") and any(map(self._ours.search, visible)):
            matched = set()
        ours = {path for path in visible if path in matched or self._is_data(path, visible)}
        files = [
            Found(self._system, path, path.count("/") - base.count("/") - 1, searched[path])
            for path in sorted(ours, key=lambda path: path.split("/"))
        ]
        if files:
            self.doubts += self._tables(roots)
            self.doubts += self._splits(files, base)
        if others := sorted(visible - ours):
            self.doubts.append(
                f"Left out {len(others)} files in {self.name(base)} that do not end in "
                f"{self._suffixes[0]}, such as {posixpath.basename(others[0])}. To choose the "
                "files yourself, pass a glob with their ending, or a list."
            )
        return files

    def _is_data(self, path: str, neighbours: set[str]) -> bool:
        suffix = PurePosixPath(path).suffix
        is_copy = suffix[1:].isdigit() and path.removesuffix(suffix) in neighbours  # As wget's.
        return not suffix or (bool(self._ours.search(path)) and not is_copy)

    def _tables(self, folders: set[str]) -> Iterator[str]:
        # A path may lead into the table: to one partition, or to Iceberg's folder of data.
        outer = {re.sub(r"(/data)?(/[^/]*=[^/]*)*$", "", folder, count=1) for folder in folders}
        for root in sorted(folders | outer):
            for marker, (kind, remedy) in _TABLES.items():
                if self._has(root, marker):
                    yield (
                        f"{self.name(root)} is {kind} table, whose folder keeps the files of older "
                        "versions, so deleted and repeated rows may be read. Pass the list of "
                        f"its live files, from {remedy}; if it marks deleted rows apart from "
                        "them, export it to plain Parquet."
                    )

    def _has(self, root: str, marker: str) -> bool:
        folder, _, pattern = marker.partition("/")
        path = f"{root}/{folder}"
        try:
            return self._system.exists(path) and bool(
                not pattern or fnmatch.filter(self._system.ls(path, detail=False), pattern)
            )
        except OSError:  # One may be allowed to read the data and nothing around it.
            return False

    def _splits(self, files: list[Found], base: str) -> Iterator[str]:
        examples: dict[frozenset[str], str] = {}
        for file in files:
            relative = unquote(file.path[len(base) + 1 :])
            # A folder `split=train` gives a column, which tells the rows apart.
            words = _SPLITS.findall(re.sub(r"[^/]*=[^/]*/", "", relative.lower()))
            if words:
                examples.setdefault(frozenset(words), relative)
        if len(examples) > 1:
            one, other, *_ = examples.values()
            yield (
                f"{self.name(base)} seems to hold several splits, such as {one} and {other}, which "
                "are read as one. Choose one with a glob such as 'train-*', or pass a list with a "
                "glob for each."
            )
