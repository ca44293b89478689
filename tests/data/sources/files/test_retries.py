"""Servers that fail now and then, or stall."""

import collections
import itertools
import random
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import jaxlayers as jl
from tests.data.helpers import PATIENCE, assert_same, interrupted, joined
from tests.data.sources.files.test_urls import COLUMNS, read, write


def write_many(folder, count, kind="Parquet"):
    for index in range(count):
        write(folder / f"{index:02}", kind, {"id": np.arange(10) + 10 * index})


@pytest.mark.parametrize(
    ("kind", "fault"),
    [
        pytest.param("Parquet", 503, marks=pytest.mark.slow),
        pytest.param("Parquet", 429, marks=pytest.mark.slow),
        ("Parquet", "hang up"),
        ("TTree", "disconnect"),
    ],
)
def test_every_kind_of_request_is_tried_again(tmp_path, server, kind, fault):
    write_many(tmp_path / "data", 2, kind)
    seen = collections.Counter()

    def fail_at_first(request):
        key = (request.command, request.path, request.headers["Range"])
        seen[key] += 1
        return fault if seen[key] == 1 else None

    server.fault, before = fail_at_first, random.getstate()
    assert read(f"{server.url}/data/", kind)[:]["id"].tolist() == list(range(20))
    assert random.getstate() == before


@pytest.mark.parametrize(("status", "attempts"), [(503, 3), (403, 1)])
@pytest.mark.slow
def test_only_a_temporary_failure_is_tried_again(tmp_path, server, status, attempts):
    write(tmp_path, "Parquet")
    ranges = []

    def fail_ranges(request):
        if request.headers["Range"]:
            ranges.append(request.headers["Range"])
            return status
        return None

    server.fault = fail_ranges
    with pytest.raises(OSError, match=rf"Could not fetch .*a\.parquet \(.*{status}"):
        jl.from_parquet(f"{server.url}/a.parquet", retries=2)
    assert len(ranges) == attempts


@pytest.mark.parametrize("path", ["/01/", "/01/a.parquet"])
def test_a_failing_server_is_not_taken_for_missing_files(tmp_path, server, path):
    write_many(tmp_path, 2)
    server.fault = lambda request: 503 if request.path == path else None
    with pytest.raises(OSError, match=r"503.* in 1 attempt\. Raise retries") as raised:
        jl.from_parquet(f"{server.url}/*/*.parquet", retries=0)
    assert not isinstance(raised.value, FileNotFoundError)


def test_resuming_keeps_what_was_fetched(tmp_path, server):
    write_many(tmp_path, 10)
    batches = iter(jl.DataLoader(jl.from_parquet(f"{server.url}/", retries=0), 20, workers=0))
    count, seen = itertools.count(1), []
    server.fault = lambda request: (
        503 if request.headers["Range"] and next(count) % 9 == 0 else None
    )
    for _ in range(10):  # No attempt can fetch all files without a failure.
        try:
            seen.extend(batches)
        except OSError:
            batches.set_state(batches.get_state())
    assert sorted(joined(seen)["id"]) == list(range(100))


@pytest.mark.slow
def test_a_stalled_request_times_out_and_is_reported(tmp_path, server, caplog):
    write(tmp_path, "Parquet")
    stalls = iter(["stall"])
    server.fault = lambda request: next(stalls, None) if request.headers["Range"] else None
    assert_same(jl.from_parquet(f"{server.url}/a.parquet", timeout=0.5)[:], COLUMNS)
    assert "TimeoutError" in caplog.text
    server.fault = lambda request: "stall"
    for link in ("", "zip://*::", "filecache::"):
        with pytest.raises(OSError, match=r"a\.parquet.*TimeoutError"):
            jl.from_parquet(f"{link}{server.url}/a.parquet", retries=0, timeout=0.05)


def stall_ranges(server):
    """Makes all range requests stall, and returns an event that the first one sets."""
    stalled = threading.Event()
    server.fault = lambda request: request.headers["Range"] and (stalled.set() or "stall")
    return stalled


@pytest.mark.parametrize("kind", ["Parquet", "TTree"])
@pytest.mark.usefixtures("either_way")
def test_set_state_does_not_wait_for_a_stalled_request(tmp_path, server, kind):
    path = write(tmp_path, kind)
    source = read(f"{server.url}/{path.name}", kind, timeout=None)
    stalled = stall_ranges(server)
    with (
        jl.prefetch_to_device(jl.DataLoader(source, 1000)) as batches,
        ThreadPoolExecutor() as pool,
    ):
        assert stalled.wait(PATIENCE)
        pool.submit(batches.set_state, batches.get_state()).result(PATIENCE / 2)
        server.released.set()
        assert sorted(joined(batches)["id"]) == COLUMNS["id"].tolist()


def test_ctrl_c_ends_the_opening_of_files_on_a_stalled_server(tmp_path, server):
    write_many(tmp_path, 3)
    stalled = stall_ranges(server)
    with interrupted(lambda: stalled.wait(PATIENCE)):
        jl.from_parquet(f"{server.url}/", timeout=None)
    assert not [thread for thread in threading.enumerate() if thread.name == "jaxlayers-opener"]


@pytest.mark.slow
def test_a_long_range_comes_in_pieces_so_that_a_failure_costs_one(tmp_path, server):
    columns = {"id": np.random.default_rng(0).random(1_100_000)}
    path = write(tmp_path, "Parquet", columns, group=len(columns["id"]))
    source = jl.from_parquet(f"{server.url}/a.parquet")
    faults = iter([None, "hang up"])
    server.fault = lambda request: next(faults, None)
    assert_same(source[:], columns)
    assert 1 < server.sent / path.stat().st_size < 1.2


@pytest.mark.parametrize(
    "options", [{"retries": -1}, {"retries": 101}, {"timeout": 0}, {"timeout": "60"}]
)
def test_bad_options(tmp_path, options):
    with pytest.raises(ValueError, match=f"{next(iter(options))} must be"):
        jl.from_parquet(tmp_path, **options)


@pytest.mark.parametrize(("kind", "extra"), [("Parquet", "parquet"), ("TTree", "root")])
def test_only_a_url_needs_tenacity(tmp_path, server, monkeypatch, kind, extra):
    path = write(tmp_path, kind)
    monkeypatch.setitem(sys.modules, "tenacity", None)
    assert_same(read(path, kind)[:], COLUMNS)
    with pytest.raises(ModuleNotFoundError, match=rf"needs tenacity.*jaxlayers\[{extra}\]"):
        read(f"{server.url}/{path.name}", kind)
