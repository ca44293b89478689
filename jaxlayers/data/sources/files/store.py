"""The few things that a file source asks of a file system, and how the local disk does them."""

import os
import re
from collections.abc import Callable
from typing import Any, TypeAlias

from fsspec.implementations.local import LocalFileSystem

# What fsspec says of a file or a folder: its "name", its "type", and more.
Info: TypeAlias = dict[str, Any]

# This many bytes at the end of a file, where Parquet and ROOT keep metadata, identify its contents.
TAIL_BYTES = 4096

_SECRETS = re.compile(
    r"(?<=://)[^\s/:@]*:(?!\d+/)[^\s@]*@(?:[^\s/]*@)?"  # A user and a password, even with a slash.
    r"|(?<=://)[^\s/]*@"  # A token in place of the user.
    r"|\?\S*=\S*"  # A query, which may hold a signature.
)


class TransferError(OSError):
    """A request for a remote file failed. The file itself may be sound."""


def without_secrets(text: str) -> str:
    """Removes the password and the query from every URL in a text."""
    return re.sub(r"(https?://[^\s?]*)\?\S*", r"\1", _SECRETS.sub("", text))


def is_web(path: str) -> bool:
    """Whether this is an HTTP URL, in which case fsspec keeps the escapes and the query in it."""
    return path.startswith(("http://", "https://"))


class _FollowingLinks(LocalFileSystem):
    """Follows symbolic links in listings too, since Hugging Face's cache consists of them."""

    def info(self, path: str | os.DirEntry, **options: Any) -> Info:
        try:
            return super().info(os.fspath(path), **options)
        except FileNotFoundError:
            # fsspec would leave a broken link out of a listing, and rows would be missing with no
            # error. Listed as a file, it fails when it is opened.
            if isinstance(path, os.DirEntry) and "." in path.name:
                return {"name": path.path, "type": "file"}
            raise


class Store:
    """The local disk. The subclasses in `remote.py` read from servers, archives and caches.

    Any number of threads may use a store at once, and it pickles.
    """

    local = True
    # For a file inside an archive, the archive's URL, which messages append to the file's name.
    archive = ""

    def __init__(self) -> None:
        self._system = _FollowingLinks()

    def name(self, path: str) -> str:
        """Returns a path as messages may show it."""
        return path

    def info(self, path: str, retry: bool = True) -> Info:
        """Returns the current metadata of a file or a folder."""
        return self._system.info(path)

    def children(self, folder: str) -> list[Info]:
        """Returns the metadata of the files and folders that lie directly in a folder."""
        return self._system.ls(folder or "/", detail=True)

    def read(
        self,
        path: str,
        start: int,
        stop: int,
        retry: bool = True,
        stopped: Callable[[], bool] | None = None,
    ) -> bytes:
        """Returns a range of a file's bytes.

        Args:
            path: The file.
            start: The first byte.
            stop: The byte after the last.
            retry: Whether a request that fails may be made again.
            stopped: Says when to stop waiting. The default is the caller's `stop_signal()`.
        """
        return self._system.cat_file(path, start=start, end=stop)

    def prepare(self, path: str) -> tuple["Store", str]:
        """Returns the store and the path to read a file from. A cache returns its local copy."""
        return self, path
