"""Finds the files that a list of paths, folders, globs and URLs stands for.

A path that names a file is taken as it is. A folder is searched with its subfolders. A path that
does not exist is tried as a glob, and the folders among its matches are searched in turn. A search
leaves out the marker, checksum and temporary files that tools such as Spark write beside the data.
For example:

    data/_SUCCESS                  left out: it starts with "_"
    data/year=2024/a.parquet       found, with the folder `year=2024` as a column
    data/year=2024/a.parquet.bak   left out with a warning: it has another ending
"""

import fnmatch
import glob
import itertools
import math
import numbers
import os
import posixpath
import re
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple, TypeVar
from urllib.parse import unquote

from fsspec.utils import glob_translate

from jaxlayers.data.core import checks
from jaxlayers.data.core.threads import Pool, Threads
from jaxlayers.data.sources.files import base
from jaxlayers.data.sources.files.store import Store, is_web, without_secrets

T = TypeVar("T")
Item = TypeVar("Item")

# What may follow a format's own suffix: a codec, as in `a.parquet.gz`, or the attempt number that
# batch systems append, as in `a.root.1`.
_TRAILERS = r"(\.(\d+|snappy|gz|gzip|zst|zstd|lz4|lzo|br|brotli))*"
_SPLITS = re.compile(r"(?<![a-z])(train|test|val|valid|validation|dev|eval)(?:ing)?(?![a-z])")
# Table formats whose folders also keep outdated data files, which deserves a warning. The key is a
# path that marks such a folder. The value is the format's name, and how to list its current files.
_TABLES = {
    "_delta_log": ("a Delta", "deltalake.DeltaTable(path).file_uris()"),
    "metadata/*.metadata.json": ("an Iceberg", "pyiceberg's table.scan().plan_files()"),
    ".hoodie": ("a Hudi", "Hudi's latest snapshot"),
}
# Entries of a folder's listing to ignore: the folder itself and its parent, the links that sort the
# columns of a web server's index page, and Hadoop's marker for a folder on S3.
_NO_FILE = re.compile(r"\.{0,2}|\?.*=.*|.*_\$folder\$")
_REQUESTS_AT_ONCE = 16
_MOST_RETRIES = 100


class Found(NamedTuple):
    """A data file that `find` found, and how far below the user's path it lies.

    Attributes:
        store: The file system that holds the file.
        path: The file's path in `store`.
        depth: How many of the file's folders lie below the part of the user's path that has no
            wildcard. It is 2 for `data/a/b/x.parquet`, found through `data` or `data/*`.
        searched: How many of the file's folders lie inside a folder that the user named or that a
            glob matched. For the same file, it is 2 through `data`, and 1 through `data/*`.
    """

    store: Store
    path: str
    depth: int = 0
    searched: int = 0

    def folders(self, count: int | None = None) -> list[str]:
        """Returns the names of the innermost `count` folders of the path, or of all."""
        names = _without_query(self.path).split("/")[:-1]
        if is_web(self.path):
            names = [unquote(name) for name in names]
        return names if count is None else names[len(names) - count :]


def find(
    paths: base.Paths,
    suffixes: Sequence[str],
    storage_options: Mapping[str, Any] | None,
    retries: int,
    timeout: float | None,
) -> list[Found]:
    """Returns the data files that `paths` stands for, in the same order on every host.

    It warns if the result may not be what the user meant, as when files are left out for their
    ending, or a folder seems to hold both training and test data.
    """
    retries = checks.integer("retries", retries, 0, _MOST_RETRIES)
    if timeout is not None and not (isinstance(timeout, numbers.Real) and float(timeout) > 0):
        raise ValueError(f"timeout must be None or a positive number of seconds, got {timeout!r}.")

    def search(entry: str) -> tuple[list[Found], list[str]]:
        if "://" not in entry:
            return _Search(Store(), suffixes).run(Path(entry).expanduser().absolute().as_posix())
        base.require(suffixes[0].lstrip("."), "tenacity")
        from jaxlayers.data.sources.files import remote, retrying

        policy = retrying.Retrying(retries, math.inf if timeout is None else float(timeout))
        store, path = remote.connect(entry, storage_options or {}, policy)
        return _Search(store, suffixes).run(path)

    files = []
    for entry in map(_text, [paths] if isinstance(paths, str | os.PathLike) else paths):
        try:
            found, doubts = search(entry)
        except FileNotFoundError:
            if _unescaped(entry) == entry:
                raise
            found, doubts = search(_unescaped(entry))
        for doubt in doubts:
            warnings.warn(doubt, stacklevel=3)
        files += found
    if not files:
        raise ValueError("Got an empty list of paths.")
    return files


def _text(path: str | os.PathLike) -> str:
    """Returns a path as a string.

    A URL is converted with `str`, because `os.fspath` makes a cloudpathlib path download its file.
    """
    return str(path) if "://" in str(path) else os.fspath(path)


def _unescaped(entry: str) -> str:
    """Decodes a URL's escapes such as %20, which `Path.as_uri` writes and fsspec takes literally.

    Each link of an fsspec chain, as in `zip://a::file:///b%20c.zip`, is decoded by itself. Plain
    paths, web URLs and URLs that hold a password or signature are left alone.
    """
    return "::".join(
        unquote(link)
        if "://" in link and not is_web(link) and without_secrets(link) == link
        else link
        for link in entry.split("::")
    )


def _without_query(path: str) -> str:
    """Cuts the query, such as `?token=abc`, off a web URL.

    A "?" with no "=" after it, as in `part-?.parquet`, is a glob's wildcard and stays.
    """
    return re.sub(r"\?[^/]*=.*", "", path) if is_web(path) else path


def each(open_file: Callable[[Found], T], files: Sequence[Found]) -> list[T]:
    """Opens all files, several at a time if any is remote."""
    return _map(open_file, files, local=all(file.store.local for file in files))


def _map(function: Callable[[Item], T], items: Sequence[Item], local: bool) -> list[T]:
    """Calls a function on each item, in threads if the calls mostly wait for a server."""
    if local or len(items) == 1:
        return list(map(function, items))
    threads = Threads()
    try:
        pool = Pool(threads, _REQUESTS_AT_ONCE, "opener")
        tasks = [pool.submit(partial(function, item)) for item in items]
        return [task.result() for task in tasks]
    finally:
        # After an error or Ctrl-C, closing the threads also makes the calls that are still running
        # stop waiting for the server.
        threads.close()


def _below(folder: str, path: str) -> str:
    """Returns `path` relative to `folder`, which holds it. The root folder is passed as ""."""
    return path[len(folder) :].lstrip("/")


class _Search:
    """Finds the data files of one path, folder or glob. Its folder paths have no final slash."""

    def __init__(self, store: Store, suffixes: Sequence[str]) -> None:
        self._store = store
        self._suffixes = suffixes
        self._usual_ending = re.compile(f"({'|'.join(map(re.escape, suffixes))}){_TRAILERS}$", re.I)
        self._listings: dict[str, dict[str, bool]] = {}
        self._warnings: list[str] = []

    def _name(self, path: str) -> str:
        return self._store.name(path) + self._store.archive

    def run(self, path: str) -> tuple[list[Found], list[str]]:
        """Returns the data files at `path`, and the warnings to give. Raises if it finds none."""
        reason = ""
        try:
            info = self._store.info(path)
        except (FileNotFoundError, NotADirectoryError) as error:
            reason = "" if self._store.local else f" {error}"
            files = self._glob(path) if glob.has_magic(_without_query(path)) else []
        else:
            # An HTML page counts as a folder, because a web server shows a folder as a page of
            # links.
            if info["type"] == "directory" or info.get("mimetype") == "text/html":
                files = self._data_files({path.rstrip("/"): True}, path.rstrip("/"), [])
            else:
                files = [Found(self._store, path)]
        if not files:
            raise FileNotFoundError(
                f"Found no {self._suffixes[0]} file at {self._name(path)!r}.{reason}"
            )
        return files, self._warnings

    def _glob(self, path: str) -> list[Found]:
        parts = path.rstrip("/").split("/")
        fixed = list(itertools.takewhile(lambda part: not glob.has_magic(part), parts))
        # As in a shell, `**` matches across folders only if it is a whole component of the path.
        # Anywhere else it is reduced to `*`.
        patterns = [x if x == "**" else re.sub(r"\*+", "*", x) for x in parts[len(fixed) :]]
        top = "/".join(fixed)
        regex = re.compile(glob_translate("/".join(patterns)))
        listing = {top: True} | self._walk(top, math.inf if "**" in patterns else len(patterns))
        # If the glob ends in `**`, folders are matched with a slash appended. That way `a/**`
        # matches the folder `a` itself, and not only its contents.
        slash = "/" if patterns[-1] == "**" else ""
        matches = {
            path: is_folder
            for path, is_folder in listing.items()
            if regex.match(_below(top, path) + slash * is_folder)
        }
        return self._data_files(matches, top, patterns)

    def _walk(self, top: str, depth: float = math.inf) -> dict[str, bool]:
        """Returns the paths down to some depth below a folder, and whether each is a folder.

        fsspec's own `find` is not used, because it treats a folder that it fails to list as empty,
        and files would be missing with no error.
        """
        found: dict[str, bool] = {}
        folders = [top]
        while folders and depth > 0:
            listings = _map(self._children, folders, self._store.local)
            level = {path: kind for listing in listings for path, kind in listing.items()}
            folders = [path for path, is_folder in level.items() if is_folder]
            found |= level
            depth -= 1
        return found

    def _children(self, folder: str) -> dict[str, bool]:
        """Returns the paths in a folder, and whether each is a folder."""
        if folder not in self._listings:
            entries = []
            try:
                entries = self._store.children(folder)
            except (FileNotFoundError, NotADirectoryError):
                pass  # A glob may start in a folder that does not exist.
            except PermissionError:
                if not self._listings:
                    # No folder has been listed yet, so this is the folder that the user named, and
                    # it must be readable. An unreadable subfolder, such as `lost+found`, only gets
                    # a warning.
                    raise
                self._warnings.append(f"Left out {self._name(folder)}, which you may not list.")
            # A name that ends in a slash counts as a folder, because S3 lists the placeholder
            # object of a folder as a file with such a name.
            self._listings[folder] = {
                path: entry["type"] == "directory" or entry["name"].endswith("/")
                for entry in entries
                if not _NO_FILE.fullmatch(_below(folder, path := entry["name"].rstrip("/")))
            }
        return self._listings[folder]

    def _data_files(self, matches: dict[str, bool], top: str, patterns: list[str]) -> list[Found]:
        """Returns the data files among `matches`, and those inside the folders in `matches`.

        Args:
            matches: The paths that matched, and whether each is a folder.
            top: The folder that was named, or the part of a glob before its first wildcard.
            patterns: The parts of the glob from its first wildcard on.
        """
        spelled_out = [pattern for pattern in patterns if pattern.startswith(("_", "."))]

        def hidden(path: str) -> bool:
            # Names that start with "." or "_" are not data: tools such as Spark write `_temporary`,
            # `_SUCCESS` and `.part-0.crc` beside the data files. The exceptions are `_key=value`
            # folders, and names that match a part of the glob that itself starts with "." or "_".
            return any(
                (part.startswith(".") or (part.startswith("_") and "=" not in part))
                and not any(fnmatch.fnmatchcase(part, pattern) for pattern in spelled_out)
                for part in _below(top, path).split("/")
            )

        # For each file, how many folders lie between it and the outermost folder that the user
        # named or the glob matched. It is 2 for `data/a/b/x.parquet` if `data` matched.
        searched: dict[str, int] = {}
        matched_files = set()
        possible_tables = {top}
        for match, is_folder in sorted(matches.items()):
            if not is_folder:
                matched_files.add(match)
                searched.setdefault(match, 0)
            elif not hidden(match):
                for path in (x for x, is_folder in self._walk(match).items() if not is_folder):
                    searched.setdefault(path, _below(match, path).count("/"))
                    if marker := re.search(r"/(_delta_log/|metadata/.*\.metadata\.json$)", path):
                        possible_tables.add(path[: marker.start()])
        visible = {path for path in searched if not hidden(path)}
        # A file that the glob matched, such as `_a.parquet`, counts as data despite its underscore
        # if it has the format's ending, which marker files such as `_SUCCESS` never have.
        visible |= {
            path
            for path in matched_files
            if posixpath.basename(path).startswith("_")
            and self._usual_ending.search(path)
            and not hidden(posixpath.dirname(path))
        }
        # A glob such as `*.dat` chooses its files, so they count as data whatever their ending. But
        # a glob such as `data/*` also catches copies like `a.parquet.bak`. So if a glob ends in `*`
        # and finds a file with the format's usual ending, `matched_files` is emptied, and every
        # file must pass the check of its ending in `_is_data`.
        if patterns and patterns[-1].endswith("*") and any(map(self._usual_ending.search, visible)):
            matched_files = set()
        data = {path for path in visible if path in matched_files or self._is_data(path, visible)}
        files = [
            Found(self._store, path, _below(top, path).count("/"), searched[path])
            for path in sorted(data, key=lambda path: path.split("/"))
        ]
        if files:
            self._warnings += self._table_warnings(possible_tables)
            self._warnings += self._split_warnings(files, top)
        if others := sorted(visible - data):
            self._warnings.append(
                f"Left out {len(others)} files in {self._name(top)} that do not end in "
                f"{self._suffixes[0]}, such as {posixpath.basename(self._store.name(others[0]))}. "
                "To choose the files yourself, pass a glob with their ending, or a list."
            )
        return files

    def _is_data(self, path: str, neighbours: set[str]) -> bool:
        suffix = PurePosixPath(path).suffix
        # A numbered file beside its original is a copy, whose rows would be read twice: wget saves
        # a second download of `a.parquet` as `a.parquet.1`.
        is_copy = suffix[1:].isdigit() and path.removesuffix(suffix) in neighbours
        return not suffix or (bool(self._usual_ending.search(path)) and not is_copy)

    def _table_warnings(self, folders: set[str]) -> Iterator[str]:
        # The user's path may point inside a Delta, Iceberg or Hudi table: at a `key=value` folder,
        # or at Iceberg's `data` folder. Those endings are stripped to find the table's root.
        outer = {re.sub(r"(/data)?(/[^/]*=[^/]*)*$", "", folder, count=1) for folder in folders}
        for root in sorted(folders | outer):
            for marker, (kind, remedy) in _TABLES.items():
                if self._has(root, marker):
                    yield (
                        f"{self._name(root)} is {kind} table, whose folder keeps the files of "
                        "older versions, so deleted and repeated rows may be read. Pass the list "
                        f"of its live files, from {remedy}; if it marks deleted rows apart from "
                        "them, export it to plain Parquet."
                    )

    def _has(self, root: str, marker: str) -> bool:
        """Whether the folder `root` holds `marker`, a path such as a Delta table's `_delta_log`."""
        folder, _, pattern = marker.partition("/")
        try:
            self._store.info(path := f"{root}/{folder}")
            names = (entry["name"] for entry in self._store.children(path)) if pattern else ()
            return not pattern or bool(fnmatch.filter(names, pattern))
        except OSError:  # `root` has no such subfolder, or the user may not read it.
            return False

    def _split_warnings(self, files: list[Found], top: str) -> Iterator[str]:
        examples: dict[frozenset[str], str] = {}
        for file in files:
            relative = unquote(_below(top, _without_query(file.path)))
            # Words such as "train" and "test" are ignored in `key=value` folders. A folder such as
            # `split=train` becomes a column, so the user can still tell the splits apart.
            words = _SPLITS.findall(re.sub(r"[^/]*=[^/]*/", "", relative.lower()))
            if words:
                examples.setdefault(frozenset(words), relative)
        if len(examples) > 1:
            one, other, *_ = examples.values()
            yield (
                f"{self._name(top)} seems to hold several splits, such as {one} and {other}, which "
                "are read as one. Choose one with a glob such as 'train-*', or pass a list with a "
                "glob for each."
            )
