"""Opens one file, on the local disk or behind a URL, and detects whether it has changed since.

A source reads a file's metadata once, and its rows much later. If the file were replaced in
between, the rows would be wrong. So `Location` takes a fingerprint of the file at the start, and
compares it after each read. For example, the fingerprint of a local file of 10,000 bytes is that
size, its modification time, and a hash of its last 4,096 bytes.
"""

import contextlib
import hashlib
from collections.abc import Iterator
from typing import NamedTuple

from fsspec.spec import AbstractBufferedFile

from jaxlayers.data.core.threads import Stopped, stop_signal
from jaxlayers.data.sources.files.store import TAIL_BYTES, Store, TransferError

# The keys under which file systems report a file's version, from the most reliable to the least.
_VERSION_KEYS = (
    *("ETag", "etag", "generation", "CRC"),
    *("mtime", "LastModified", "Last-Modified", "created"),
)

# Errors that can occur while a file is decoded, but do not mean that the file is damaged. They are
# passed on unchanged.
NOT_THE_FILES_FAULT = (FileNotFoundError, MemoryError, PermissionError, Stopped, TransferError)


class _Fingerprint(NamedTuple):
    """The size, hash and version tags that are compared to detect a change of a file.

    It includes a hash of the file's last bytes, because modification times are too coarse to show
    every rewrite.
    """

    size: int
    tail_hash: bytes
    versions: dict[str, str]

    def matches(self, other: "_Fingerprint") -> bool:
        # `versions` holds a file's ETag, modification time and the like, most reliable first. A
        # proxy may leave out such a header now and then, so only the first that both sides have is
        # compared.
        shared = [key for key in self.versions if key in other.versions][:1]
        same_version = all(self.versions[key] == other.versions[key] for key in shared)
        return same_version and (self.size, self.tail_hash) == (other.size, other.tail_hash)


class Location:
    """A file's path and store, with a fingerprint that shows whether the file changes later.

    `str` of a location describes the file for messages.

    Attributes:
        name: The file's path or URL, without secrets. The shuffled order groups blocks by this
            name, so saved states depend on which files share a name.
        local: Whether it is read from the local disk, as a cache's copy of a remote file is.
        size: Its length in bytes.
    """

    def __init__(self, store: Store, path: str) -> None:
        # If `store` is a cache, `prepare` below downloads the file and returns another store, for
        # the local copy. `store` is kept alive too, because a temporary cache deletes its copies
        # when it is garbage collected.
        self._origin = store
        self.name = store.name(path)
        self._store, self._path = store.prepare(path)
        self.local = self._store.local
        self._opened_as = self._fingerprint()
        self.size = self._opened_as.size

    def __str__(self) -> str:
        return self.name + self._origin.archive

    def _fingerprint(self, retry: bool = True) -> _Fingerprint:
        info = self._store.info(self._path, retry)
        if (size := info["size"]) is None:
            raise TransferError(
                f"The server does not tell the size of {self}. Start the URL with filecache:: to "
                "download the whole file."
            )
        tail = self._store.read(self._path, max(size - TAIL_BYTES, 0), size, retry)
        # The prefix W/ (a "weak" ETag) is removed, because a proxy may add it in only some of its
        # responses, and an unchanged file would then look changed.
        versions = {
            key: str(info[key]).removeprefix("W/").strip('"')
            for key in _VERSION_KEYS
            if info.get(key)
        }
        return _Fingerprint(size, hashlib.blake2b(tail, digest_size=16).digest(), versions)

    def open(self) -> str | AbstractBufferedFile:
        """Returns a path for a local file, and a file object for a remote file.

        pyarrow and uproot accept either, but are fastest when given a path.
        """
        if self.local:
            return self._path
        return _RemoteFile(self._store, self._path, str(self), self.size)

    @contextlib.contextmanager
    def unchanged(self) -> Iterator[None]:
        """Raises after the `with` block if the file has changed, even if the block failed."""
        try:
            yield
        except Stopped:
            raise
        except TransferError:
            # The transfer may have failed because the file changed, which is the more useful error
            # to report. The transfer has used up its retries already, so the check makes no
            # retries.
            with contextlib.suppress(TransferError, FileNotFoundError):
                self._check(retry=False)
            raise
        except Exception:
            self._check()
            raise
        self._check()

    def _check(self, retry: bool = True) -> None:
        if not self._opened_as.matches(self._fingerprint(retry)):
            raise OSError(
                f"{self} has changed since it was opened, so its rows would be wrong. Open the "
                "source again, and write new data under new names while a job runs."
            )

    @contextlib.contextmanager
    def decoding(self, kind: str, what: str = "") -> Iterator[None]:
        """Turns a decoder's error in the `with` block into an error that names the file."""
        try:
            yield
        except NOT_THE_FILES_FAULT:
            raise
        except Exception as error:
            raise OSError(
                f"Cannot read {what}{self}, which may be truncated, damaged or no {kind} file: "
                f"{error}"
            ) from error


class _RemoteFile(AbstractBufferedFile):
    """A remote file object that fetches only the bytes asked for, without fsspec's read-ahead."""

    def __init__(self, store: Store, path: str, name: str, size: int) -> None:
        self._store, self._remote_path = store, path
        # Arrow reads this file from its own threads, which the loader cannot stop. So every read
        # watches `_stopped`, and gives up once the thread that opened the file is told to end.
        self._stopped = stop_signal()
        # pyarrow and uproot print a file object's path in their errors, so the path given here is
        # the name without passwords or signatures.
        super().__init__(None, name, cache_type="none", size=size)

    def _fetch_range(self, start: int, end: int) -> bytes:
        return self._store.read(
            self._remote_path, start, min(end, self.size), stopped=self._stopped
        )
