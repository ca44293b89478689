"""`Store`, which lists and reads local files, and is the base class of the remote stores."""

import os
import re
from collections.abc import Callable
from typing import Any, TypeAlias

from fsspec.implementations.local import LocalFileSystem

# The metadata that fsspec returns for a file or a folder: its "name", its "type", and more.
Info: TypeAlias = dict[str, Any]

# This many bytes at the end of a file are compared to detect that the file has changed. Parquet and
# ROOT keep their metadata at the end, so a rewrite almost always alters these bytes.
TAIL_BYTES = 4096

_SECRETS = re.compile(
    # "user:password@" in a URL, even if the password contains "/". "host:8080/" is not matched.
    r"(?<=://)[^\s/:@]*:(?!\d+/)[^\s@]*@(?:[^\s/]*@)?"
    r"|(?<=://)[^\s/]*@"  # A token before the host, as in https://token@host.
    r"|\?\S*=\S*"  # A URL's query, which may hold the signature that grants access.
)


class TransferError(OSError):
    """A request for a remote file failed. The file itself may be sound."""


def without_secrets(text: str) -> str:
    """Removes the password and the query from every URL in a text."""
    return re.sub(r"(https?://[^\s?]*)\?\S*", r"\1", _SECRETS.sub("", text))


def is_web(path: str) -> bool:
    """Whether `path` is an HTTP URL. fsspec leaves %-escapes and the query in such paths."""
    return path.startswith(("http://", "https://"))


class _FollowingLinks(LocalFileSystem):
    """The local file system, with symbolic links followed in folder listings too.

    Hugging Face's download cache needs this, because its data files are all symbolic links.
    """

    def info(self, path: str | os.DirEntry, **options: Any) -> Info:
        try:
            return super().info(os.fspath(path), **options)
        except FileNotFoundError:
            # fsspec would leave a broken symbolic link out of a listing, and its rows would be
            # missing with no error. So a broken link that may be a data file, because its name has
            # a dot as in `a.parquet`, is listed as a file. Opening it then raises an error.
            if isinstance(path, os.DirEntry) and "." in path.name:
                return {"name": path.path, "type": "file"}
            raise


class Store:
    """Lists and reads files on the local disk. Subclasses in `remote.py` do so for URLs.

    Any number of threads may use a store at once, and it pickles.
    """

    local = True
    # If this store reads the files inside an archive, the archive's URL, and otherwise empty. Error
    # messages append it to a file's name.
    archive = ""

    def __init__(self) -> None:
        self._system = _FollowingLinks()

    def name(self, path: str) -> str:
        """Returns a path for use in messages. Remote stores remove passwords and signatures."""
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
            stopped: Returns true when the wait for a server should be abandoned. By default, that
                is when the calling thread is told to end, as when its iterator is closed.
        """
        return self._system.cat_file(path, start=start, end=stop)

    def prepare(self, path: str) -> tuple["Store", str]:
        """Returns the store and the path from which to read a file.

        A store that caches whole files downloads the file, and returns the path of the local copy.
        """
        return self, path
