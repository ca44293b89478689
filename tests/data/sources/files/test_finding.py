"""Folders as Spark, Delta Lake, Iceberg, Hugging Face and people leave them."""

import numpy as np
import pytest
from fsspec.implementations.local import LocalFileSystem

import jaxlayers as jl
from tests.data.helpers import assert_same
from tests.data.sources.files.test_parquet import objects, write


def fill(folder, *names):
    for index, name in enumerate(names):
        write(folder / name, {"id": [index]})


def ids(paths):
    return jl.from_parquet(paths)[:]["id"].tolist()


@pytest.mark.parametrize("pattern", ["", "*", "**", "**/*.parquet"])
def test_bookkeeping_is_passed_over(tmp_path, pattern):
    folder = tmp_path / "_a" / ".b"
    fill(folder, "a.parquet", "_temporary/0/a.parquet", ".hidden/a.parquet", "._a.parquet")
    (folder / "_SUCCESS").touch()
    assert ids(folder / pattern) == [0]
    assert ids(folder / "_temp*" / "*" / "*.parquet") == [1]


@pytest.mark.parametrize("pattern", ["", "*", "*.parquet*"])
@pytest.mark.parametrize("copy", ["a.parquet.bak", "a.parquet.1", "a.parquet~", "a.parquet.tmp"])
def test_copies_are_left_out(tmp_path, pattern, copy):
    fill(tmp_path, "a.parquet", "b.parquet.gzip", "c.parquet.2", copy)
    with pytest.warns(UserWarning, match=f"Left out 1 files .* {copy}"):
        assert ids(tmp_path / pattern) == [0, 1, 2]


def test_a_glob_may_choose_any_ending(tmp_path):
    fill(tmp_path, "a.dat", "b.dat")
    assert ids(tmp_path / "*.dat") == ids(tmp_path / "*") == [0, 1]


@pytest.mark.parametrize("pattern", ["*.parquet", "**.parquet", "*", "**/*.parquet"])
def test_a_glob_takes_data_whose_name_starts_with_an_underscore(tmp_path, pattern):
    fill(tmp_path, "_a.parquet", "b.parquet", "_metadata", "_temporary/_c.parquet")
    assert ids(tmp_path / pattern) == [0, 1]


@pytest.mark.parametrize("pattern", ["", "*.parquet"])
def test_a_broken_link_is_an_error(tmp_path, pattern):
    fill(tmp_path, "a.parquet")
    (tmp_path / "b.parquet").symlink_to(tmp_path / "gone")
    with pytest.raises(FileNotFoundError, match=r"b\.parquet"):
        ids(tmp_path / pattern)


@pytest.mark.parametrize("pattern", ["", "*/*/*.parquet", "**/*.parquet"])
def test_a_folder_that_fails_to_list_is_not_taken_for_empty(tmp_path, monkeypatch, pattern):
    fill(tmp_path, "a/x/a.parquet", "b/y/a.parquet")
    (tmp_path / "empty").mkdir()
    errors, ls = [], LocalFileSystem.ls

    def failing(self, path, **options):
        if path.endswith("/b/y") and errors:
            raise errors.pop()
        return ls(self, path, **options)

    monkeypatch.setattr(LocalFileSystem, "ls", failing)
    assert ids(tmp_path / pattern) == [0, 1]
    errors[:] = [TimeoutError("timed out")]
    with pytest.raises(OSError, match="timed out"):
        ids(tmp_path / pattern)
    errors[:] = [PermissionError()]
    with pytest.warns(UserWarning, match="/b/y, which you may not list"):
        assert ids(tmp_path / pattern) == [0]


def test_a_key_that_only_some_matches_have_is_no_column(tmp_path):
    fill(tmp_path, "base/n=1/a.parquet", "rate=2/n=3/a.parquet")
    expected = {"id": np.arange(2), "n": np.array([1, 3])}
    assert_same(jl.from_parquet(tmp_path / "**" / "*.parquet")[:], expected)


def test_escapes_in_folder_names(tmp_path):
    fill(tmp_path, "above=%ff/a%20b=%2D1/c=50%/a.parquet")
    expected = {"a b": np.array([-1]), "c": objects("50%"), "id": np.arange(1)}
    assert_same(jl.from_parquet(tmp_path / "above=%ff")[:], expected)


def test_symbolic_links_are_followed(tmp_path):
    fill(tmp_path, "blobs/0f", "more/b.parquet")
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "a.parquet").symlink_to(tmp_path / "blobs" / "0f")
    (tmp_path / "data" / "sub").symlink_to(tmp_path / "more")
    assert ids(tmp_path / "data") == ids(tmp_path / "data" / "**" / "*.parquet") == [0, 1]


@pytest.mark.parametrize("pattern", ["", "*", "n=*", "*/*/*.parquet", "**/*.parquet"])
def test_a_glob_keeps_partition_columns(tmp_path, pattern):
    fill(tmp_path / "outer=1", "n=-1/code=07/a.parquet", "n=5/code=1/a.parquet")
    expected = {"id": np.arange(2), "n": np.array([-1, 5]), "code": objects("07", "1")}
    assert_same(jl.from_parquet(tmp_path / "outer=1" / pattern)[:], expected)


def test_listed_files_have_their_partition_columns_by_name(tmp_path):
    fill(tmp_path, "n=3/a.parquet", "n=__HIVE_DEFAULT_PARTITION__/a.parquet")
    paths = sorted(tmp_path.glob("*/*"))
    assert jl.from_parquet(paths)[:].keys() == {"id"}
    source = jl.from_parquet(paths, ["*", "n"], fill_values=-1)
    assert_same(source[:], {"id": np.arange(2), "n": np.array([3, -1])})
    with pytest.raises(ValueError, match=r"Column 'n' of .* holds a null"):
        jl.from_parquet(tmp_path)[:]


@pytest.mark.parametrize(
    ("marker", "kind", "data"),
    [("_delta_log/0.json", "a Delta", ""), ("metadata/v1.metadata.json", "an Iceberg", "data/")],
)
@pytest.mark.parametrize("pattern", ["", "t", "t/{}n=1", "t/{}*/*.parquet"])
def test_a_table_with_a_history_is_warned_of(tmp_path, marker, kind, data, pattern):
    fill(tmp_path / "t", f"{data}n=1/a.parquet", marker)
    with pytest.warns(UserWarning) as caught:  # noqa: PT030
        assert ids(tmp_path / pattern.format(data)) == [0]
    assert f"{tmp_path}/t is {kind} table" in str(caught[0].message)
    assert caught[0].filename == __file__
    assert ids([tmp_path / "t" / data / "n=1" / "a.parquet"]) == [0]  # The remedy.


@pytest.mark.parametrize("name", ["{}-00000-of-00001.parquet", "{}/0.parquet", "x_{}.parquet"])
def test_several_splits_are_warned_of(tmp_path, name):
    fill(tmp_path, name.format("train"), name.format("test"))
    with pytest.warns(UserWarning, match="several splits, such as .*test.* and .*train"):
        assert ids(tmp_path) == [1, 0]
    assert ids([tmp_path / "*train*", tmp_path / "*test*"]) == [0, 1]


def test_what_only_looks_like_splits(tmp_path):
    fill(tmp_path, "split=test/latest.parquet", "split=train/constraint.parquet")
    assert ids(tmp_path) == [0, 1]
