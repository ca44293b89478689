"""One file, on this machine or behind a URL: reading it, and knowing that it has not changed."""

import hashlib
import re
from collections.abc import Iterator
from contextlib import contextmanager

from fsspec import AbstractFileSystem
from fsspec.implementations.local import LocalFileSystem
from fsspec.spec import AbstractBufferedFile

# What file systems call a file's version, best first.
_VERSIONS = ("ETag", "etag", "generation", "mtime", "LastModified", "Last-Modified", "created")
# Clocks tick too slowly to tell every rewrite, so the end of the file counts too.
_TAIL_BYTES = 4096


class TransferError(OSError):
    """The bytes of a file did not arrive, which says nothing about what is in it."""


def shown(url: str) -> str:
    """Returns a URL without the password and the query, which may be a signature."""
    return re.sub(r"(?<=://)[^/@\s]*@|(?<=\w)\?[^\s'\"]*=[^\s'\"]*", "", url)


class Location:
    """A file as it was when this was made. `str` gives its name for messages."""

    def __init__(self, system: AbstractFileSystem, path: str) -> None:
        self._system = system
        self.path = path
        self.local = isinstance(system, LocalFileSystem)
        self._name = path if self.local else shown(system.unstrip_protocol(path))
        self._stamp = self._current_stamp()
        self.size = self._stamp[0]

    def __str__(self) -> str:
        return self._name

    def _current_stamp(self) -> tuple[int, object, bytes]:
        with self._transfer():
            self._system.invalidate_cache(self.path)
            info = self._system.info(self.path)
            if (size := info["size"]) is None:
                raise OSError("the server does not tell its size")
        tail = self.read(max(size - _TAIL_BYTES, 0), size)
        version = next((info[key] for key in _VERSIONS if key in info), None)
        return size, version, hashlib.blake2b(tail, digest_size=16).digest()

    @contextmanager
    def _transfer(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if self.local:
                raise
            # For HTTP, fsspec reports any failure as a missing file, caused by the true one.
            cause = error.__cause__ or error
            raise TransferError(
                f"Could not fetch {self} ({type(cause).__name__}: {shown(str(cause))}). Once it "
                "can be reached, set_state(get_state()) resumes a loader."
            ) from error

    def read(self, start: int, stop: int) -> bytes:
        """Fetches these bytes and no others."""
        with self._transfer():
            data = self._system.cat_file(self.path, start, stop) if start < stop else b""
            if len(data) != stop - start:
                raise OSError(
                    f"{len(data):,} bytes of {self} came for a range of {stop - start:,}; a "
                    "server must support range requests"
                )
        return data

    def open(self) -> str | AbstractBufferedFile:
        """Returns what pyarrow or uproot should open. They are fastest on a local path."""
        return self.path if self.local else _Ranges(self._system, self)

    @contextmanager
    def unchanged(self) -> Iterator[None]:
        """Raises at the end of the body, even a failed one, if the file is no longer the same."""
        try:
            yield
        except Exception:
            self._check()
            raise
        self._check()

    def _check(self) -> None:
        if self._current_stamp() != self._stamp:
            raise OSError(
                f"{self} has changed since it was opened, so its rows would be wrong. Open the "
                "source again, and write new data under new names while a job runs."
            )

    @contextmanager
    def decoding(self, kind: str, what: str = "") -> Iterator[None]:
        """Names the file in whatever a library raises over it."""
        try:
            yield
        except (MemoryError, PermissionError, FileNotFoundError, TransferError):
            raise
        except Exception as error:
            raise OSError(
                f"Cannot read {what}{self}, which may be truncated, damaged or no {kind} file: "
                f"{error}"
            ) from error


class _Ranges(AbstractBufferedFile):
    """Unlike a system's own files, it reads nothing ahead and takes no short answer for the end."""

    def __init__(self, system: AbstractFileSystem, location: Location) -> None:
        self._location = location
        super().__init__(system, location.path, cache_type="none", size=location.size)

    def _fetch_range(self, start: int, end: int) -> bytes:
        return self._location.read(start, min(end, self.size))
