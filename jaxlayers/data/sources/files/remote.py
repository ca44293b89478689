"""The stores behind URLs: servers, archives, and fsspec's caches. Importing this imports tenacity.

A URL may be a chain of links joined by `::`. fsspec builds one file system for the whole chain, and
the first link decides which kind of store wraps it. Every request goes through `Retrying`.

For example, `zip://*.parquet::https://host/all.zip` gives a `_Remote` store over the archive, and
`filecache::s3://bucket/a.parquet` gives a `_FileCache`, which downloads the file first. A `_Remote`
store reads a range of 20 MiB with three requests, of 8, 8 and 4 MiB, and retries each separately.
"""

import contextlib
import dataclasses
import math
import os
import threading
import weakref
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypeVar
from urllib.parse import quote

import fsspec
from fsspec.archive import AbstractArchiveFileSystem
from fsspec.implementations.cached import CachingFileSystem, WholeFileCacheFileSystem
from fsspec.implementations.local import LocalFileSystem
from fsspec.utils import infer_compression

from jaxlayers.data.core.host_arrays import MIB
from jaxlayers.data.core.threads import stop_signal
from jaxlayers.data.sources.files.retrying import Retrying
from jaxlayers.data.sources.files.store import TAIL_BYTES, Info, Store, is_web, without_secrets

T = TypeVar("T")

# The most bytes to fetch in one request. A longer range is fetched in pieces, so that one time-out
# suits row groups of any size, and a failure repeats only one piece.
_REQUEST_BYTES = 8 * MIB
# The fsspec protocols that several threads may use at once, in addition to all asynchronous file
# systems. Any other file system gets a lock, because it may have a single connection or file
# position, as FTP and archives do.
_THREAD_SAFE = frozenset({"memory", "hf", "hdfs", "webhdfs"})

# The lock of each file system that is not thread-safe, by its `id`. fsspec hands out the same file
# system for many URLs, so their stores must share the lock.
_locks: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()


def connect(url: str, options: Mapping[str, Any], retrying: Retrying) -> tuple[Store, str]:
    """Returns the store that a URL names, and the path in it."""
    links, options = url.split("::"), dict(options)
    for index, link in enumerate(links):
        protocol, found, _ = link.partition("://")
        if found:
            # This call is made only for its error, which names the package to install if the
            # protocol needs one.
            fsspec.get_filesystem_class(protocol)
        if is_web(link):
            # In a chained URL (links joined by "::"), fsspec takes each link's options from a
            # nested dict under the name of its protocol, as in `options["https"]`.
            given = options.pop(protocol, {})
            if index:
                links[index], options[protocol] = _for_the_web(link, given, retrying.timeout)
            else:
                links[index], options = _for_the_web(link, given | options, retrying.timeout)
    if links[0].startswith("tar://") and is_web(links[-1]) and "compression" not in options:
        # fsspec infers a tar file's compression from the end of the URL, which fails for a signed
        # URL, since that ends in a query string. So it is inferred here, without the query.
        compression = infer_compression(links[-1].partition("?")[0])
        options["tar"] = {"compression": compression} | options.get("tar", {})
    # Opening the file system is retried but has no time-out, because for an archive it reads the
    # whole index, which may take arbitrarily long.
    action = f"open {'::'.join(map(without_secrets, links))}"
    call = partial(fsspec.url_to_fs, "::".join(links), **options)
    system, path = retrying.repeat(action, call, stop_signal())
    if isinstance(system, LocalFileSystem):
        return Store(), path
    if isinstance(system, WholeFileCacheFileSystem):
        return _FileCache(system, retrying), path
    if isinstance(system, CachingFileSystem):
        return _BlockCache(system, retrying), path
    if not isinstance(system, AbstractArchiveFileSystem):
        return _Remote(system, retrying), path
    # An archive made with `tar -cf all.tar .` stores every name with a leading "./", so the path
    # needs that prefix too.
    if system.ls("", detail=False) == ["."] and path.split("/")[0] != ".":
        path = f"./{path}".rstrip("/")
    return _Remote(system, retrying, "".join(f"::{without_secrets(x)}" for x in links[1:])), path


def _for_the_web(url: str, options: Mapping[str, Any], timeout: float) -> tuple[str, dict]:
    """Returns an HTTP URL and the fsspec options with which to open it.

    The options set a time-out, and stop aiohttp from re-encoding the URL, which would invalidate
    the signature of a signed URL.
    """
    import aiohttp

    seconds = None if timeout == math.inf else timeout
    client = {
        "timeout": aiohttp.ClientTimeout(total=None, sock_connect=seconds, sock_read=seconds),
        # aiohttp rewrites escapes such as %2F by default, and the server then refuses a signed URL.
        # This option keeps the escapes in the target of a redirect. The option `encoded`, set
        # below, keeps them in the URL itself.
        "requote_redirect_url": False,
    }
    options = {**options, "client_kwargs": client | dict(options.get("client_kwargs") or {})}
    if "?" not in url:
        return url, options
    return quote(url, safe="%!#$&'()*+,/:;=?@[]"), {"encoded": True, **options}


class _Remote(Store):
    """A store over an fsspec file system, whose requests get a time-out and retries."""

    local = False

    def __init__(self, system: Any, retrying: Retrying, archive: str = "") -> None:
        self._arguments = (system, retrying, archive)
        self._system, self._retrying, self.archive = system, retrying, archive
        self._lock: contextlib.AbstractContextManager = contextlib.nullcontext()
        protocols = [system.protocol] if isinstance(system.protocol, str) else system.protocol
        # fsspec's `async_impl` marks an asynchronous file system, which needs no lock. It is read
        # from the class, because an instance of a caching file system would give the value of the
        # file system that it wraps.
        if not type(system).async_impl and _THREAD_SAFE.isdisjoint(protocols):
            self._lock = _locks.setdefault(id(system), threading.Lock())
            # On a file system with a lock, a request may wait long for the lock, or download a
            # whole file. So the time-out for each attempt is turned off, and only the network
            # connection's own time-out applies.
            self._retrying = dataclasses.replace(retrying, timeout=math.inf)

    def __reduce__(self) -> tuple[type, tuple]:
        return type(self), self._arguments

    def _request(
        self,
        verb: str,
        path: str,
        call: Callable[[], T],
        retry: bool = True,
        stopped: Callable[[], bool] | None = None,
    ) -> T:
        def locked() -> T:
            with self._lock:
                return call()

        retrying = self._retrying if retry else dataclasses.replace(self._retrying, retries=0)
        return retrying.request(f"{verb} {self.name(path)}{self.archive}", locked, stopped)

    def name(self, path: str) -> str:
        return without_secrets(self._system.unstrip_protocol(path))

    def info(self, path: str, retry: bool = True) -> Info:
        def call() -> Info:
            self._system.invalidate_cache(path)
            return self._system.info(path)

        return self._request("fetch", path, call, retry)

    def children(self, folder: str) -> list[Info]:
        def call() -> list[Info]:
            self._system.invalidate_cache(folder)
            # A web folder is listed with a trailing slash, because the links on its index page are
            # relative to the URL with that slash.
            return self._system.ls(folder + "/" * is_web(folder), detail=True)

        return self._request("list", folder, call)

    def read(
        self,
        path: str,
        start: int,
        stop: int,
        retry: bool = True,
        stopped: Callable[[], bool] | None = None,
    ) -> bytes:
        def call(first: int) -> bytes:
            count = min(_REQUEST_BYTES, stop - first)
            data = self._fetch(path, first, first + count)
            if len(data) > count:
                raise NotImplementedError(
                    f"{len(data):,} bytes came for a range of {count:,}; a server must support "
                    "range requests, unless the URL starts with filecache::"
                )
            if len(data) < count:
                raise OSError(f"{len(data):,} bytes came for a range of {count:,}")
            return data

        return b"".join(
            self._request("fetch", path, partial(call, first), retry, stopped)
            for first in range(start, stop, _REQUEST_BYTES)
        )

    def _fetch(self, path: str, start: int, stop: int) -> bytes:
        """Makes one attempt to get a range of bytes."""
        # `start` and `end` must be passed by keyword, because in s3fs the second positional
        # argument of `cat_file` is a version id.
        return self._system.cat_file(path, start=start, end=stop)


class _Cache(_Remote):
    """A store that caches remote files on disk. Metadata and listings bypass the cache."""

    def __init__(self, system: Any, retrying: Retrying, archive: str = "") -> None:
        super().__init__(system, retrying, archive)
        self._cache, self._system = system, system.fs


class _FileCache(_Cache):
    """The store for `filecache::` and `simplecache::` URLs, which downloads each file whole."""

    def prepare(self, path: str) -> tuple[Store, str]:
        size = self.info(path)["size"]
        return Store(), self._request("download", path, partial(self._download, path, size))

    def _download(self, path: str, size: int | None) -> str:
        """Returns the path of a whole copy of a file, which is downloaded if need be."""
        # fsspec keeps the partial file of a broken download, and from then on treats it as
        # complete. So a copy of the wrong size is removed, and the loop's second pass downloads the
        # file again.
        for _ in range(2):
            try:
                with self._cache.open(path) as file:
                    copy = file.name
            except FileNotFoundError as error:
                # The caller has just got this file's size from the server, so the file exists. A
                # "not found" here therefore means that the request failed.
                raise OSError("the server did not confirm that the file exists") from error
            if size in (None, os.path.getsize(copy)) or self._cache.compression:
                return copy
            os.remove(copy)
        raise OSError(f"the download did not have the file's {size:,} bytes")


class _BlockCache(_Cache):
    """The store for `blockcache::` URLs, which caches on disk the byte ranges that are read."""

    def prepare(self, path: str) -> tuple[Store, str]:
        # If the file has changed on the server, fsspec would mix cached bytes of the old version
        # with fresh bytes of the new version. To detect a change, the end of the file is read both
        # from the server and through the cache, and the two are compared.
        size = self.info(path)["size"] or 0
        tail = (path, max(size - TAIL_BYTES, 0), size)
        current = self._request("fetch", path, partial(super()._fetch, *tail))
        if self._request("fetch", path, partial(self._fetch, *tail)) != current:
            raise OSError(
                f"The cache holds blocks of another version of {self.name(path)}, or the server "
                f"has no range requests. Delete {self._cache.storage[-1]}, or use filecache::."
            )
        return self, path

    def _fetch(self, path: str, start: int, stop: int) -> bytes:
        with self._cache.open(path) as file:
            file.seek(start)
            # Once the whole file is cached, fsspec opens it as a local file, which has no `cache`.
            if not hasattr(file, "cache"):
                return file.read(stop - start)
            # fsspec's fetcher of several ranges at once does not raise when one of them fails, so
            # it is turned off, and the missing bytes are fetched one range at a time.
            file.cache.multi_fetcher = None
            cached = set(file.cache.blocks)
            try:
                return file.read(stop - start)
            except BaseException:
                # fsspec marks a byte range as cached before it arrives, and after a failed fetch
                # would return zeros for that range. So the marks that this read added are removed.
                file.cache.blocks &= cached
                raise
