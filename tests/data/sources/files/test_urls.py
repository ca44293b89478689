"""Files behind URLs, and files that change while they are open."""

import itertools
import os
import pickle
import traceback

import awkward as ak
import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import jaxlayers as jl
from tests.data.helpers import assert_same, by_id, first, write_root

ROWS = 8000
COLUMNS = {"id": np.arange(ROWS), "x": np.random.default_rng(0).random(ROWS)}
kinds = pytest.mark.parametrize(
    "kind", ["Parquet", "TTree", pytest.param("RNTuple", marks=pytest.mark.slow)]
)
# fsspec's block cache never closes the file behind its memory map.
block_cache = pytest.mark.filterwarnings("ignore:unclosed file:ResourceWarning:fsspec.caching")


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
@pytest.mark.parametrize("fault", [503, "hang up"])
@pytest.mark.usefixtures("either_way")
@pytest.mark.slow
def test_a_server_that_fails_in_mid_epoch(tmp_path, kind, fault, server):
    path = write(tmp_path, kind, group=500)
    expected = list(jl.DataLoader(read(path, kind), 200, shuffle=False))
    source = read(f"{server.url}/{path.name}?signature=secret", kind, retries=0)
    source.opaque = True  # One batch at a time, as with large ones.
    batches = iter(jl.DataLoader(source, 200, shuffle=False))
    seen = first(3, batches)
    server.fault = lambda request: fault
    with pytest.raises(OSError, match=rf"Could not fetch {server.url}/{path.name} \(") as raised:
        seen.extend(batches)
    assert "secret" not in str(raised.value)
    assert 3 <= batches.get_state()["batch"] == len(seen) < len(expected)
    server.fault = lambda request: None
    batches.set_state(batches.get_state())
    assert_same(seen + list(batches), expected)


def test_storage_options_reach_the_server(tmp_path, server):
    write(tmp_path, "Parquet")
    server.fault = lambda request: None if request.headers["Authorization"] == "Bearer 1" else 401
    url = f"{server.url}/a.parquet"
    with pytest.raises(FileNotFoundError, match="401"):
        jl.from_parquet(url)
    options = {"headers": {"Authorization": "Bearer 1"}}
    assert_same(jl.from_parquet(url, storage_options=options)[:], COLUMNS)


SIGNED = "/a.parquet?type=a%2Fb&name=it%27s&key=ID/SECRET=1/s3&signature=SECRET"


@pytest.mark.parametrize("link", ["", "filecache::"])
@pytest.mark.parametrize("path", [SIGNED, "/moved.parquet"])
def test_a_signed_url_reaches_the_server_as_it_was_written(tmp_path, server, path, link):
    def verify(request):
        if request.path == "/moved.parquet":
            request.extra_headers["Location"] = SIGNED
            return 302
        return None if request.path == SIGNED else 403

    write(tmp_path, "Parquet")
    server.fault = verify
    assert_same(jl.from_parquet(link + server.url + path)[:], COLUMNS)


@pytest.mark.parametrize("kind", ["Parquet", pytest.param("TTree", marks=pytest.mark.slow)])
@pytest.mark.parametrize("link", ["", "blockcache::", "zip://*::"])
@pytest.mark.parametrize("fault", [403, 404, 503, "disconnect", "no ranges", "damage", "column"])
@block_cache
def test_no_error_or_log_shows_a_secret(tmp_path, server, caplog, kind, link, fault):
    path = write(tmp_path, kind).rename(tmp_path / "a.parquet")
    if fault == "damage":
        path.write_bytes(path.read_bytes()[100:-100])
    server.fault = lambda request: fault
    url = link + server.url.replace("://", "://user:SECRET@") + SIGNED + "'SECRET"
    caplog.set_level("INFO", "jaxlayers")
    with pytest.raises((OSError, ValueError), match=r"127.0.0.1:\d+/a.parquet") as raised:
        read(url, kind, ["absent"], retries=int(fault == 503 and kind == "Parquet"))
    assert "SECRET" not in "".join(traceback.format_exception(raised.value)) + caplog.text


@pytest.mark.parametrize("tags", [['"1"', 'W/"1"'], ['"1"', ""]])
def test_a_proxy_may_weaken_or_drop_the_etag_but_a_new_one_is_a_change(tmp_path, server, tags):
    write(tmp_path, "Parquet")
    turns = itertools.cycle(tags)

    def tag(request):
        if request.command == "HEAD":
            request.extra_headers["ETag"] = next(turns)

    server.fault = tag
    assert_same(jl.from_parquet(f"{server.url}/a.parquet")[:], COLUMNS)
    turns = itertools.repeat('W/"1"')
    source = jl.from_parquet(f"{server.url}/a.parquet")
    turns = itertools.repeat('W/"2"')
    with pytest.raises(OSError, match="has changed"):
        source[:]


def test_escapes_in_a_url_are_decoded_unless_they_are_part_of_the_name(tmp_path, server):
    path = write(tmp_path / "my données", "Parquet")
    for url in (path.as_uri(), path.parent.as_uri() + "/*", f"{server.url}/my données/"):
        assert len(jl.from_parquet(url)) == ROWS
    assert len(jl.from_parquet(f"{server.url}/my données/a.parquet?key=1")) == ROWS
    write(tmp_path / "my%20données", "Parquet", {"id": [1]})
    assert len(jl.from_parquet(f"file://{tmp_path}/my%20données")) == 1


def test_links_that_sort_a_web_servers_page_are_no_files(tmp_path, server):
    write(tmp_path, "Parquet")
    links = ["?C=N;O=D", "./", "../", "a.parquet"]
    (tmp_path / "index.html").write_text("".join(f'<a href="{link}">x</a>' for link in links))
    assert len(jl.from_parquet(f"{server.url}/")) == ROWS


def test_a_server_without_ranges_is_named(tmp_path, server):
    write(tmp_path, "Parquet")
    server.fault = lambda request: "no ranges"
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
