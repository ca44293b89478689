"""Chained URLs: files inside archives, and fsspec's caches on the local disk."""

import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest

import jaxlayers as jl
from tests.data.helpers import assert_same, by_id
from tests.data.sources.files.test_urls import COLUMNS, block_cache, read, write

pytestmark = block_cache
CACHES = ["filecache", "simplecache", "blockcache"]


def archive(folder, form):
    """Archives a folder, and returns the protocol and the file. A tar's names start with "./"."""
    return form[-3:], shutil.make_archive(folder, form, folder)


@pytest.mark.parametrize("form", ["zip", "tar", "gztar"])
@pytest.mark.parametrize("pattern", ["", "*", "**", "**/*.parquet", "n=*/a.parquet"])
def test_folders_and_globs_in_an_archive(tmp_path, form, pattern):
    for n in (0, 1):
        write(tmp_path / "my data" / f"n={n}", "Parquet", {"id": [n + 5]})
    (tmp_path / "my data" / "_SUCCESS").touch()
    protocol, path = archive(tmp_path / "my data", form)
    source = jl.from_parquet(f"{protocol}://{pattern}::file://{path.replace(' ', '%20')}")
    assert_same(source[:], {"id": np.array([5, 6]), "n": np.array([0, 1])})


@pytest.mark.parametrize(("form", "kind"), [("tar", "Parquet"), ("zip", "TTree")])
@pytest.mark.parametrize("remote", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.usefixtures("in_blocks")
def test_many_threads_read_one_archive(tmp_path, server, form, kind, remote):
    ids = np.arange(60_000).reshape(12, -1)
    for index, part in enumerate(ids):
        write(tmp_path / "all" / f"{index:02}", kind, {"id": part}, group=2500)
    protocol, path = archive(tmp_path / "all", form)
    source = read(f"{protocol}://::{f'{server.url}/all.{form}' if remote else path}", kind)
    for copy in (source, pickle.loads(pickle.dumps(source))):
        batches = jl.DataLoader(copy, 5000, workers=4)
        assert_same(np.sort(np.concatenate([batch["id"] for batch in batches])), ids.ravel())


def test_an_error_names_the_archive(tmp_path):
    write(tmp_path / "all", "Parquet").write_bytes(b"text")
    _, path = archive(tmp_path / "all", "zip")
    with pytest.raises(OSError, match=r"zip://a\.parquet::.*all\.zip, which may be truncated"):
        jl.from_parquet(f"zip://*.parquet::{path}")
    with pytest.raises(FileNotFoundError, match=r"no \.parquet file at 'zip://b.*all\.zip'"):
        jl.from_parquet(f"zip://b*::{path}")


@pytest.fixture
def cached(tmp_path, server):
    def open_source(cache, kind="Parquet", **options):
        storage = {"cache_storage": str(tmp_path / "cache"), "skip_instance_cache": True}
        url = f"{cache}::{server.url}/data/*"
        return read(url, kind, storage_options={cache: storage}, **options)

    return open_source


@pytest.mark.parametrize("kind", ["Parquet", "TTree"])
@pytest.mark.parametrize("cache", CACHES)
def test_a_cache_fetches_a_file_once(tmp_path, server, cached, cache, kind):
    path = write(tmp_path / "data", kind)
    assert_same(by_id(pickle.loads(pickle.dumps(cached(cache, kind)))), COLUMNS)
    server.sent = 0
    assert_same(cached(cache, kind)[:], COLUMNS)
    assert server.sent < 0.1 * path.stat().st_size


@pytest.mark.parametrize("cache", CACHES)
def test_a_broken_download_does_not_spoil_the_cache(tmp_path, server, cached, cache):
    write(tmp_path / "data", "Parquet")

    def hang_up(request):
        from_the_start = (request.headers["Range"] or "bytes=0-").startswith("bytes=0-")
        return "hang up" if from_the_start else None

    server.fault = hang_up
    with pytest.raises(OSError, match=r"Could not .*a\.parquet"):
        cached(cache, retries=0)
    server.fault = lambda request: None
    assert_same(cached(cache, retries=0)[:], COLUMNS)


@pytest.mark.parametrize("cache", CACHES)
@pytest.mark.slow
def test_a_cache_of_an_older_file_is_renewed_or_refused(tmp_path, cached, cache):
    write(tmp_path / "data", "Parquet")
    cached(cache)[:]
    write(tmp_path / "data", "Parquet", {"id": [7]})
    if cache == "blockcache":
        with pytest.raises(OSError, match=r"another version of .*a\.parquet.* Delete .*cache"):
            cached(cache)
    else:
        assert cached(cache)[:]["id"].tolist() == [7]


def test_a_file_cache_needs_no_range_requests(tmp_path, server, cached):
    write(tmp_path / "data", "Parquet")
    server.fault = lambda request: "no ranges"
    assert_same(cached("filecache")[:], COLUMNS)


@pytest.mark.parametrize("form", ["zip", "tar", "gztar"])
@pytest.mark.parametrize(
    "fault", [503, *(pytest.param(x, marks=pytest.mark.slow) for x in ("hang up", "stall"))]
)
def test_an_archive_behind_a_signed_url_survives_failures(tmp_path, server, form, fault):
    write(tmp_path / "all", "Parquet")
    protocol, path = archive(tmp_path / "all", form)
    seen = set()

    def fail_at_first(request):
        key = (request.command, request.headers["Range"])
        return None if key in seen else seen.add(key) or fault

    server.fault = fail_at_first
    url = f"{protocol}://*.parquet::{server.url}/{Path(path).name}?signature=a%2Fb"
    assert_same(jl.from_parquet(url, timeout=0.3 if fault == "stall" else 60)[:], COLUMNS)
