"""Nested columns, nulls, codes and other things that files hold."""

import datetime
import decimal

import awkward as ak
import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxlayers as jl
from jaxlayers.data.sources.files import parquet_stats
from tests.data.helpers import assert_same, by_id, joined, write_root
from tests.data.sources.files.test_parquet import objects, write


@pytest.mark.usefixtures("either_way")
def test_structs_lists_of_structs_and_maps(tmp_path):
    columns = {
        "id": [0, 1],
        "image": [{"bytes": b"png", "path": None}, {"bytes": b"jpg", "path": "b"}],
        "jet": [[{"pt": 4.0, "tag": {"name": "b"}}, None], []],
        "m": pa.array([[("a", 1)], [("b", 2), ("c", 3)]], pa.map_(pa.string(), pa.int8())),
        "pair": pa.array([[{"v": [1]}, {"v": []}]] * 2, pa.list_(pa.struct({"v": INTS}), 2)),
    }
    path = write(tmp_path / "a.parquet", columns, row_group_size=1)
    fills = {"image.path": "", "jet.tag": "?"}
    expected = {
        "id": np.arange(2),
        "image.bytes": objects(b"png", b"jpg"),
        "image.path": objects("", "b"),
        "jet.pt": np.array([[4, np.nan], [0, 0]]),
        "jet.pt_length": np.int32([2, 0]),
        "jet.tag.name": objects(["b", "?"], ["", ""]),
        "jet.tag.name_length": np.int32([2, 0]),
        "m.key": objects(["a", ""], ["b", "c"]),
        "m.key_length": np.int32([1, 2]),
        "m.value": np.int8([[1, 0], [2, 3]]),
        "m.value_length": np.int32([1, 2]),
        "pair.v": np.array([[[1, 0], [0, 0]]] * 2),
        "pair.v_length": np.int32([[1, 0]] * 2),
    }
    assert_same(by_id(jl.from_parquet(path, max_lengths=2, fill_values=fills)), expected)
    for wanted, names in [
        (["image.bytes"], ["image.bytes"]),
        (["image", "!*.path"], ["image.bytes"]),
        (["m.value", "i?"], ["id", "m.value", "m.value_length"]),
        (["!image", "!jet.tag", "!m", "!pair"], ["id", "jet.pt", "jet.pt_length"]),
    ]:
        batch = jl.from_parquet(path, wanted, max_lengths=2)[:]
        assert_same(batch, {name: expected[name] for name in names})


INTS = pa.list_(pa.int64())


def maybe_lists(values):
    return st.none() | st.lists(values, max_size=4)


@settings(max_examples=30)
@given(
    st.lists(maybe_lists(maybe_lists(st.none() | st.integers(0, 9))), min_size=1, max_size=6),
    st.integers(1, 4),
    st.integers(1, 4),
)
def test_lists_of_lists_with_nulls_anywhere(tmp_path_factory, rows, outer, inner):
    expected = {
        "m": np.full((len(rows), outer, inner), -1),
        "m_length": np.zeros(len(rows), np.int32),
        "m_length2": np.zeros((len(rows), outer), np.int32),
    }
    for i, row in enumerate(rows):
        for j, values in enumerate((row or [])[:outer]):
            expected["m_length"][i] += 1
            for k, value in enumerate((values or [])[:inner]):
                expected["m_length2"][i, j] += 1
                expected["m"][i, j, k] = 77 if value is None else value
    folder, column = tmp_path_factory.mktemp("nested"), pa.array(rows, pa.list_(INTS))
    write(folder / "a.parquet", {"m": column}, row_group_size=4)
    options = {"max_lengths": (outer, inner), "pad_value": -1, "truncate": True, "fill_values": 77}
    assert_same(jl.from_parquet(folder, **options)[:], expected)


def test_vectors_of_vectors_and_nulls_in_an_rntuple(tmp_path):
    columns = {
        "id": ak.Array([None, 2]),
        "hits": ak.Array([[[1.0, 2.0], []], None]),
        "Jet_tag": ak.Array(["b", None]),
    }
    path = write_root(tmp_path / "a.root", [columns], "RNTuple")
    source = jl.from_root(path, "events", max_lengths=2, fill_values=-1, categories=["Jet_*"])
    expected = {
        "Jet_tag": np.int32([0, -1]),
        "hits": np.array([[[1.0, 2], [0, 0]], [[0, 0], [0, 0]]]),
        "hits_length": np.int32([2, 0]),
        "hits_length2": np.int32([[2, 0], [0, 0]]),
        "id": np.array([-1, 2]),
    }
    assert_same(source[:], expected)


@pytest.mark.parametrize("first", [0, 1])
def test_a_shard_with_no_values_takes_the_types_of_the_others(tmp_path, first):
    full = {"x": pa.array([1.5], pa.float32()), "j": [[{"n": 1}]], "s": [{"t": "a", "u": 1}]}
    write(tmp_path / f"{first}.parquet", full)
    write(tmp_path / f"{1 - first}.parquet", {"x": [None], "j": [[]], "s": [{"t": None, "u": 2}]})
    expected = {
        "x": np.float32([1.5, np.nan]),
        "j.n": np.array([[1], [0]]),
        "j.n_length": np.int32([1, 0]),
        "s.t": objects("a", ""),
        "s.u": np.array([1, 2]),
    }
    assert_same(
        jl.from_parquet(tmp_path, max_lengths=1, fill_values="")[[first, 1 - first]], expected
    )


@pytest.mark.usefixtures("either_way")
def test_fill_values(tmp_path):
    columns = {
        "id": [0, 1],
        "n_a": pa.array([None, 3], pa.uint8()),
        "n_b": [2**60 + 1, None],
        "flag": [None, False],
        "text": pa.array([None, "a"]).dictionary_encode(),
        "x": [np.nan, None],
        "day": [None, datetime.date(2020, 1, 1)],
        "never": [None, None],
        "nothing": [None, None],
    }
    fills = {"n_*": 9, "n_b": -1, "flag": True, "text": "?", "x": 5, "never": "-"}
    expected = {
        "id": np.arange(2),
        "n_a": np.uint8([9, 3]),
        "n_b": np.array([2**60 + 1, -1]),
        "flag": np.array([True, False]),
        "text": objects("?", "a"),
        "x": np.array([np.nan, 5]),
        "day": np.array(["NaT", "2020-01-01"], "M8[D]"),
        "never": objects("-", "-"),
        "nothing": np.full(2, np.nan),
    }
    path = write(tmp_path / "a.parquet", columns)
    assert_same(by_id(jl.from_parquet(path, fill_values=fills)), expected)


@pytest.mark.usefixtures("either_way")
def test_codes_agree_across_files(tmp_path):
    for site, ids, cities in [("y", [0, 1], ["Oslo", None]), ("x", [2, 3], ["Rome", "Bern"])]:
        frame = pd.DataFrame({"id": ids, "city": pd.Categorical(cities), "tags": [[site], []]})
        write(tmp_path / f"site={site}" / "a.parquet", frame)
    options = {"max_lengths": 1, "pad_value": -2, "fill_values": -1}
    source = jl.from_parquet(tmp_path, categories=["city", "site", "tags"], **options)
    assert source.categories == {"city": ["Bern", "Oslo", "Rome"], "site": [*"xy"], "tags": [*"xy"]}
    expected = {
        "id": np.arange(4),
        "city": np.int32([1, -1, 2, 0]),
        "site": np.int32([1, 1, 0, 0]),
        "tags": np.int32([[1], [-2], [0], [-2]]),
        "tags_length": np.int32([1, 0, 1, 0]),
    }
    assert_same(by_id(source), expected)
    one = jl.from_parquet(
        tmp_path / "site=y", ["city"], categories={"city": ["Rome", "Oslo"]}, fill_values=2
    )
    assert one[:]["city"].tolist() == [1, 2]


def test_nulls_among_string_views(tmp_path):
    columns = {"j": pa.array([["a", None], None], pa.list_(pa.string_view()))}
    path = write(tmp_path / "a.parquet", columns, use_dictionary=False)
    batch = jl.from_parquet(path, max_lengths=2, fill_values="?")[:]
    assert batch["j"].tolist() == [["a", "?"], ["", ""]]


def test_a_name_that_looks_like_a_struct_or_a_pattern_means_its_column(tmp_path):
    path = write(tmp_path / "a.parquet", dict.fromkeys(["a", "a.b", "c[0]", "c0"], pa.array([[1]])))
    assert jl.from_parquet(path, ["a", "c[0]"], max_lengths=1)[0].keys() >= {"a", "c[0]"}
    row = jl.from_parquet(path, max_lengths=2, pad_value={"a": 7, "c[0]": 8})[0]
    assert [row[name][1] for name in ("a", "a.b", "c[0]", "c0")] == [7, 0, 8, 0]


def test_row_groups_count_where_the_footer_says_0(tmp_path):
    path = write(tmp_path / "a.parquet", {"x": [1, 2, 3]})
    # In Thrift: num_rows = 3, and then the list of row groups.
    path.write_bytes(path.read_bytes().replace(b"\x16\x06\x19\x1c", b"\x16\x00\x19\x1c", 1))
    assert pq.read_metadata(path).num_rows == 0
    assert jl.from_parquet(path)[:]["x"].tolist() == [1, 2, 3]


@pytest.mark.usefixtures("either_way")
def test_an_evenly_spaced_index_is_a_column_like_any_other(tmp_path):
    frame = pd.DataFrame({"x": np.arange(5.0)}, pd.RangeIndex(8, -2, -2, name="id"))
    frame.to_parquet(tmp_path / "a.parquet", row_group_size=2)
    frame.set_axis(pd.Index([9, 11, 12, 13, 15], name="id")).to_parquet(tmp_path / "b.parquet")
    rows = by_id(jl.from_parquet(tmp_path))
    assert rows["id"].tolist() == [0, 2, 4, 6, 8, 9, 11, 12, 13, 15]
    assert rows["x"].tolist() == [4, 3, 2, 1, 0, 0, 1, 2, 3, 4]
    cut = write(tmp_path / "cut.parquet", pa.Table.from_pandas(frame)[2:])
    assert jl.from_parquet(cut)[:].keys() == {"x"}


@pytest.mark.parametrize("store_schema", [False, True])
@pytest.mark.parametrize("far", ["9999-12-31", "0001-01-01T00:00:00.000001", "2262-04-12"])
def test_sparks_timestamps_are_nanoseconds_unless_those_would_wrap(tmp_path, far, store_schema):
    options = {"use_deprecated_int96_timestamps": True, "store_schema": store_schema}
    near = np.array(["2020-01-01T00:00:00.000000001", "NaT", "2262-04-11", "1678"], "M8[ns]")
    until = np.array(["2020", "NaT", "2021", far], "M8[us]")
    for name, rows in {"a": slice(0, 1), "c": slice(2, 4)}.items():
        columns = {"from": near[rows], "until": until[rows], "when": near[rows]}
        write(tmp_path / f"{name}.parquet", columns, row_group_size=1, **options)
    write(tmp_path / "b.parquet", dict.fromkeys(columns, pa.nulls(1)))
    assert_same(jl.from_parquet(tmp_path)[:], {"from": near, "until": until, "when": near})
    assert_same(jl.from_parquet(tmp_path / "a.parquet")[:]["until"], until[:1].astype("M8[ns]"))


def test_concatenate_refuses_a_time_that_would_wrap():
    near, far = np.array(["2020", "NaT"], "M8[us]"), np.array(["9999"], "M8[us]")
    fine = near.astype("M8[ns]")
    assert_same(jl.concatenate([near, fine])[:], np.tile(fine, 2))
    with pytest.raises(ValueError, match=r"sources\[0\] has a time in datetime64\[us\]"):
        jl.concatenate([far, fine])[:]


def test_an_index_that_only_some_files_have_is_no_column(tmp_path):
    table = pa.table(pd.DataFrame({"x": [1, 2]}).rename_axis("event"))
    paths = [write(tmp_path / "a.parquet", table), write(tmp_path / "b.parquet", table[:1])]
    assert_same(jl.from_parquet(paths)[:], {"x": np.array([1, 2, 1])})


@pytest.mark.parametrize("compression", ["none", "snappy", "zstd"])
@pytest.mark.parametrize(
    ("rows", "distinct", "length"),
    [(2000, 2000, 16), (100, 100, 5000), (3000, 3000, 500), (2000, 100, 2000), (50, 1, 5000)],
)
def test_only_repeated_strings_go_through_a_dictionary(
    tmp_path, rows, distinct, length, compression
):
    rng = np.random.default_rng(0)
    # The least and the greatest may say nothing of the others' length.
    words = [rng.bytes(length // 2).hex() for _ in range(distinct)]
    for ends in ([], ["", "z"]):
        texts = [words[i % distinct] for i in range(rows)] + ends
        path = write(tmp_path / "a.parquet", {"t": texts}, compression=compression)
        if distinct < rows or not ends:
            chunk = pq.read_metadata(path).row_group(0).column(0)
            assert parquet_stats.may_repeat(chunk) == (distinct < rows)
        values = jl.from_parquet(path)[:]["t"]
        assert values.tolist() == texts
        assert len(set(map(id, values))) == distinct + len(ends)


def test_statistics_of_huge_decimals(tmp_path):
    columns = {"id": np.arange(400), "x": [decimal.Decimal(10**30)] * 400}
    source = jl.from_parquet(write(tmp_path / "a.parquet", columns, row_group_size=4))
    assert source.blocks()[0].ranges()["x"] == (1e30, 1e30)


@pytest.mark.parametrize("type_", [pa.string(), pa.large_binary()])
def test_a_source_knows_what_its_repeated_strings_take(tmp_path, type_):
    texts = pa.array(["a" * 1000, "a" * 999 + "b"] * 500).cast(type_)
    source = jl.from_parquet(write(tmp_path / "a.parquet", {"t": texts}))
    assert len(set(map(id, source[:]["t"]))) == 2
    delta = {"use_dictionary": False, "column_encoding": "DELTA_BYTE_ARRAY"}
    source = jl.from_parquet(write(tmp_path / "a.parquet", {"t": texts}, **delta))
    assert source[:]["t"].tolist() == texts.to_pylist()
    assert 1000 < source.row_bytes < 1100


@pytest.mark.filterwarnings("ignore:.*row group too large")
@pytest.mark.usefixtures("either_way")
@pytest.mark.parametrize("largest", [3000, 10**9])
def test_columns_that_are_decoded_a_few_rows_at_a_time(tmp_path, scale_down, largest):
    scale_down(_READ_BYTES=2000, LARGEST_BLOCK_BYTES=largest)
    ids = np.arange(200)
    pixels = np.random.default_rng(0).integers(256, size=(200, 9), dtype=np.uint8)
    columns = {
        "id": ids,
        "image": pa.FixedSizeListArray.from_arrays(pixels.ravel(), 9),
        "words": [[str(i % 7)] for i in ids],
    }
    path = write(tmp_path / "a.parquet", columns, row_group_size=90)
    expected = columns | {"image": pixels, "words": objects(*columns["words"])}
    expected["words_length"] = np.ones(200, np.int32)
    assert_same(by_id(jl.from_parquet(path, max_lengths=1)), expected)
    source = jl.from_parquet(path, max_lengths=1)
    for rows in ([100], [199, 3, 3, 91], slice(None), slice(None, None, -3), slice(0)):
        assert_same(source[rows], {name: column[rows] for name, column in expected.items()})


@pytest.mark.usefixtures("either_way")
def test_constants_by_source(tmp_path):
    parts = [jl.from_parquet(write(tmp_path / "a.parquet", {"id": [0, 1]})), {"id": np.array([2])}]
    constants = {"cross_section": np.float32([0.5, 800]), "name": ["tt", "qcd"]}
    expected = {
        "cross_section": np.float32([0.5, 0.5, 800]),
        "id": np.arange(3),
        "label": np.array([1, 1, 0]),
        "name": objects("tt", "tt", "qcd"),
    }
    assert_same(by_id(jl.concatenate(parts, labels=[1, 0], constants=constants)), expected)
    for sources, given_constants, message in [
        (parts, {"id": [1, 2]}, "have a 'id' column already"),
        (parts, {"w": [1]}, r"constants\['w'\] has shape \(1,\) but there are 2 sources"),
        (parts, [1, 2], "must be a dict"),
        ([np.ones(2)], {"w": [1]}, "adds columns to dicts"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            jl.concatenate(sources, constants=given_constants)


def test_datasets_of_ragged_rows_concatenate():
    parts = [[{"x": [1]}, {"x": [1, 2]}], [{"x": [1, 2, 3]}]]
    source = jl.concatenate(parts, labels=[0, 1], constants={"w": [0.5, 2.0]})
    batch = jl.DataLoader(source, 3, shuffle=False, collate=jl.pad_to({"x": 3})).peek()
    assert batch["x"].tolist() == [[1, 0, 0], [1, 2, 0], [1, 2, 3]]
    assert (batch["label"].tolist(), batch["w"].tolist()) == ([0, 0, 1], [0.5, 0.5, 2])
    lists = jl.concatenate([[[1], [2, 3]], [[4]]], labels=[7, 8])
    rows = jl.DataLoader(lists, 3, shuffle=False, collate=list).peek()
    assert [(list(x), label) for x, label in rows] == [([1], 7), ([2, 3], 7), ([4], 8)]


@pytest.mark.usefixtures("either_way")
def test_hdf5_array_types_and_strings_that_are_not_the_ascii_they_claim(tmp_path):
    x = np.arange(18, dtype=np.float32).reshape(3, 2, 3)
    names = ["né".encode(), b"a", "né".encode("latin-1")]
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", (3,), np.dtype(("f4", (2, 3))))[:] = x
        file.create_dataset("name", data=names, dtype=h5py.string_dtype("ascii"))
        source = jl.concatenate([file, {"x": x, "name": objects(*"abc")}])
        for rows in (source[:], joined(jl.DataLoader(source, 2, shuffle=False))):
            assert_same(rows["x"], np.concatenate([x, x]))
            assert [name.encode(errors="surrogateescape") for name in rows["name"][:3]] == names
            assert rows["name"][0] == "né"
