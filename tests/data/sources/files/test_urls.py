"""Files behind URLs, and files that change while they are open."""

import os
import pickle

import awkward as ak
import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import jaxlayers as jl
from tests.data.helpers import assert_same, by_id, first, write_root
from tests.data.sources.files.file_server import serving

ROWS = 8000
COLUMNS = {"id": np.arange(ROWS), "x": np.random.default_rng(0).random(ROWS)}
kinds = pytest.mark.parametrize("kind", ["Parquet", "TTree", "RNTuple"])


def write(folder, kind, columns=COLUMNS, group=1000):
    folder.mkdir(parents=True, exist_ok=True)
    if kind == "Parquet":
        pq.write_table(pa.table(columns), folder / "a.parquet", row_group_size=group)
        return folder / "a.parquet"
    starts = range(0, len(columns["id"]), group)
    clusters = [{name: x[i : i + group] for name, x in columns.items()} for i in starts]
    return write_root(folder / "a.root", clusters, kind)


def read(paths, kind, columns=None, **options):
    if kind == "Parquet":
        return jl.from_parquet(paths, columns, **options)
    return jl.from_root(paths, "events", columns, **options)


@pytest.fixture
def server(tmp_path):
    with serving(tmp_path) as running:
        yield running


@pytest.fixture
def memory():
    system = fsspec.filesystem("memory")
    yield system
    system.rm("/data", recursive=True)


@kinds
@pytest.mark.usefixtures("either_way")
def test_a_url_gives_the_batches_of_the_local_file(tmp_path, kind, server, memory):
    path = write(tmp_path / "data", kind)
    memory.pipe(f"/data/{path.name}", path.read_bytes())
    expected = list(jl.DataLoader(read(path, kind), 1000))
    for url in (f"{server.url}/data/{path.name}?key=1", "memory://data", path.as_uri()):
        source = pickle.loads(pickle.dumps(read(url, kind)))
        assert_same(list(jl.DataLoader(source, 1000)), expected)


def test_folders_globs_and_partitions_behind_a_url(tmp_path, server, memory):
    for label in (0, 1):
        path = write(tmp_path / "data" / f"label={label}", "Parquet", {"id": [label + 5]})
        memory.pipe(f"/data/label={label}/a.parquet", path.read_bytes())
    for root in ("memory://data", f"{server.url}/data"):
        for url in (root, f"{root}/", f"{root}/*/*.parquet"):
            expected = {"id": np.array([5, 6]), "label": np.array([0, 1])}
            assert_same(jl.from_parquet(url)[:], expected)
        with pytest.raises(FileNotFoundError, match=r"no .parquet file at '.*data/b.parquet'"):
            jl.from_parquet(f"{root}/b.parquet")


@kinds
def test_only_the_bytes_that_are_needed_are_fetched(tmp_path, kind, server):
    rng = np.random.default_rng(0)
    columns = {name: rng.random(60_000) for name in ("id", "x", "y", "z")}
    path = write(tmp_path, kind, columns, 20_000)
    source = read(f"{server.url}/{path.name}", kind, ["y"])
    assert server.sent < 0.05 * path.stat().st_size
    server.sent = 0
    assert source[30_000] == {"y": columns["y"][30_000]}
    assert 0.07 < server.sent / path.stat().st_size < 0.11  # A quarter of a third.


def test_opening_a_tree_fetches_no_basket(tmp_path, server):
    hits = ak.unflatten(np.random.default_rng(0).random(100_000), 50)
    path = write_root(tmp_path / "a.root", [{"id": np.arange(2000), "hits": hits}])
    jl.from_root(f"{server.url}/a.root", "events", max_lengths=50)
    assert server.sent < 0.05 * path.stat().st_size


@pytest.mark.parametrize("kind", ["Parquet", "TTree"])
@pytest.mark.parametrize("fault", ["refuse", "hang up"])
@pytest.mark.usefixtures("either_way")
def test_a_server_that_fails_in_mid_epoch(tmp_path, kind, fault, server):
    path = write(tmp_path, kind, group=500)
    expected = list(jl.DataLoader(read(path, kind), 200, shuffle=False))
    source = read(f"{server.url}/{path.name}?signature=secret", kind)
    source.opaque = True  # One batch at a time, as with large ones.
    batches = iter(jl.DataLoader(source, 200, shuffle=False))
    seen = first(3, batches)
    server.fault = fault
    with pytest.raises(OSError, match=rf"Could not fetch {server.url}/{path.name} \(") as raised:
        seen.extend(batches)
    assert "secret" not in str(raised.value)
    assert 3 <= batches.get_state()["batch"] == len(seen) < len(expected)
    server.fault = None
    batches.set_state(batches.get_state())
    assert_same(seen + list(batches), expected)


def test_storage_options_reach_the_server(tmp_path, server):
    write(tmp_path, "Parquet")
    server.token, url = "Bearer 1", f"{server.url}/a.parquet"
    with pytest.raises(FileNotFoundError, match="401"):
        jl.from_parquet(url)
    options = {"headers": {"Authorization": server.token}}
    assert_same(jl.from_parquet(url, storage_options=options)[:], COLUMNS)


def test_a_server_without_ranges_is_named(tmp_path, server):
    write(tmp_path, "Parquet")
    server.fault = "no ranges"
    with pytest.raises(OSError, match=r"a\.parquet.*must support range requests"):
        jl.from_parquet(f"{server.url}/a.parquet")


@kinds
@pytest.mark.parametrize("remote", [False, True])
@pytest.mark.usefixtures("either_way")
def test_a_file_that_is_replaced_is_named(tmp_path, kind, remote, server):
    path = write(tmp_path, kind)
    source = read(f"{server.url}/{path.name}" if remote else path, kind)
    new = write(tmp_path / "new", kind, dict(reversed(COLUMNS.items())))
    os.utime(new, ns=(0, path.stat().st_mtime_ns))
    new.replace(path)
    with pytest.raises(OSError, match=f"{path.name} has changed since it was opened"):
        by_id(source)


@kinds
@pytest.mark.usefixtures("in_blocks")
def test_a_file_that_is_overwritten_in_mid_epoch_gives_no_wrong_row(tmp_path, kind):
    path = write(tmp_path, kind)
    batches = iter(jl.DataLoader(read(path, kind), 100, workers=0, read_ahead=1))
    seen = first(2, batches)
    path.write_bytes(write(tmp_path / "new", kind, COLUMNS | {"x": -COLUMNS["x"]}).read_bytes())
    with pytest.raises(OSError, match=f"{path.name} has changed"):
        seen.extend(batches)
    assert all((batch["x"] >= 0).all() for batch in seen)
