"""One file, on this machine or behind a URL: reading it, and knowing that it has not changed."""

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

# Errors during decoding that say nothing about a file's contents.
NOT_THE_FILES_FAULT = (FileNotFoundError, MemoryError, PermissionError, Stopped, TransferError)


class _Fingerprint(NamedTuple):
    """The size, hash and version tags that are compared to detect a change of a file.

    A clock ticks too slowly to show every rewrite, so a hash of the file's end is part of it.
    """

    size: int
    tail_hash: bytes
    versions: dict[str, str]

    def matches(self, other: "_Fingerprint") -> bool:
        # A proxy may leave out a header now and then, so only the most reliable of the
        # `_VERSION_KEYS` that both fingerprints have is compared.
        shared = [key for key in self.versions if key in other.versions][:1]
        same_version = all(self.versions[key] == other.versions[key] for key in shared)
        return same_version and (self.size, self.tail_hash) == (other.size, other.tail_hash)


class Location:
    """A file as it was when this object was made. `str` describes it for messages.

    Attributes:
        name: Its path or URL, without secrets. Saved states depend on which files share a name.
        local: Whether it is read from the local disk, as a cache's copy of a remote file is.
        size: Its length in bytes.
    """

    def __init__(self, store: Store, path: str) -> None:
        self._origin = store  # A temporary cache deletes its copies when it is dropped.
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
        # A proxy may mark the ETag of an unchanged file as weak, with W/, in some answers.
        versions = {
            key: str(info[key]).removeprefix("W/").strip('"')
            for key in _VERSION_KEYS
            if info.get(key)
        }
        return _Fingerprint(size, hashlib.blake2b(tail, digest_size=16).digest(), versions)

    def open(self) -> str | AbstractBufferedFile:
        """Returns what pyarrow or uproot should open. They are fastest on a local path."""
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
            # The transfer may have failed because the file changed. The retries are used up, so
            # that is checked with a single request.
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
    """A file object that fetches only the bytes that are read, where fsspec's would read ahead."""

    def __init__(self, store: Store, path: str, name: str, size: int) -> None:
        self._store, self._remote_path = store, path
        # Arrow reads in threads of its own, which must give up when the opening thread is stopped.
        self._stopped = stop_signal()
        # pyarrow and uproot print a file object's path in their errors, so the path given here is
        # the name without passwords or signatures.
        super().__init__(None, name, cache_type="none", size=size)

    def _fetch_range(self, start: int, end: int) -> bytes:
        return self._store.read(
            self._remote_path, start, min(end, self.size), stopped=self._stopped
        )
