import datetime
import decimal
import sys

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxlayers as jl
from tests.data.helpers import assert_same, by_id, joined


def write(path, columns, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path, **options)
    return path


def objects(*values):
    return np.array(values, object)


TIMES = np.array(["2024-02-29T12:00", "1999-01-01", "2038-01-20"], "M8[us]")
GRID = np.arange(12, dtype=np.int16).reshape(3, 2, 2)
COLUMNS = {
    "uint64": (pa.array([2**64 - 1, 0, 1], pa.uint64()), np.uint64([2**64 - 1, 0, 1])),
    "float16": (np.float16([1, 2, 3]), np.float16([1, 2, 3])),
    "null float": (pa.array([1, None, 3], pa.float32()), np.float32([1, np.nan, 3])),
    "bool": ([True, False, True], np.array([True, False, True])),
    "string": (["a", "", "né"], objects("a", "", "né")),
    "binary": ([b"a\0", b"", b"c"], objects(b"a\0", b"", b"c")),
    "dictionary": (pa.array(["b", "a", "b"]).dictionary_encode(), objects("b", "a", "b")),
    "timestamp": (TIMES, TIMES),
    "zoned": (pa.array(TIMES).cast(pa.timestamp("us", "Asia/Tokyo")), TIMES),
    "date": (
        [datetime.date(2020, 1, d) for d in (1, 2, 3)],
        np.arange("2020-01-01", "2020-01-04", dtype="M8[D]"),
    ),
    "decimal": ([decimal.Decimal(x) for x in ("1.5", "2.25", "-3")], np.array([1.5, 2.25, -3])),
    "fixed.size": (pa.array(GRID.tolist(), pa.list_(pa.list_(pa.int16(), 2), 2)), GRID),
    "null in vector": (
        pa.array([[1, None], [3, 4], [5, 6]], pa.list_(pa.float32(), 2)),
        np.float32([[1, np.nan], [3, 4], [5, 6]]),
    ),
    "transposed": (pa.FixedShapeTensorArray.from_numpy_ndarray(GRID.mT), GRID.mT),
    "tensor": (pa.FixedShapeTensorArray.from_numpy_ndarray(GRID), GRID),
}


@pytest.mark.usefixtures("either_way")
def test_column_types(tmp_path):
    stored = {name: column for name, (column, _) in COLUMNS.items()}
    path = write(tmp_path / "a.parquet", {"id": [0, 1, 2], **stored}, row_group_size=2)
    expected = {name: values for name, (_, values) in COLUMNS.items()}
    assert_same(by_id(jl.from_parquet(path)), {"id": np.arange(3), **expected})


@pytest.mark.usefixtures("either_way")
def test_untidy_files_load_like_a_clean_one(tmp_path):
    frame = pd.DataFrame({"id": np.arange(40), "x": np.arange(40.0), "tag": [*"ab" * 20]})
    expected = {name: np.array(column) for name, column in frame.items()}
    table = pa.table(frame)
    frame.iloc[[3, 1, 0, 2, 4]].to_parquet(tmp_path / "with index.parquet")
    frame[5:10].astype({"tag": "category"}).to_parquet(tmp_path / "category.PARQUET", index=False)
    write(tmp_path / "sub[1]" / "reversed.snappy.parquet", table[10:20].select(["tag", "x", "id"]))
    with pq.ParquetWriter(tmp_path / "000000_0", table.schema, compression="zstd") as writer:
        for part in (table[:0], table[20:21], table[:0], table[21:]):
            writer.write_table(part)
    write(tmp_path / "empty.parquet", table[:0])
    pd.DataFrame({"id": []}).to_parquet(tmp_path / "untyped.parquet")
    for name in ("_SUCCESS", ".a.parquet.crc"):
        (tmp_path / name).touch()
    assert_same(by_id(jl.from_parquet(tmp_path)), expected)


def test_paths_globs_and_lists(tmp_path, monkeypatch):
    paths = [write(tmp_path / f"{i}.parquet", {"id": [i]}) for i in (2, 0, 1)]
    monkeypatch.chdir(tmp_path)
    for given_paths, ids in [
        (str(paths[0]), [2]),
        (paths, [2, 0, 1]),
        (tmp_path, [0, 1, 2]),
        ("[12].parquet", [1, 2]),
        ([tmp_path / "**" / "*.parquet", "0.parquet"], [0, 1, 2, 0]),
    ]:
        assert jl.from_parquet(given_paths)[:]["id"].tolist() == ids
    assert repr(jl.from_parquet(tmp_path)) == "<3 rows of {'id': int64} in 3 files>"
    (tmp_path / "README.md").touch()
    with pytest.warns(UserWarning, match="Left out 1 files .* README.md"):
        assert len(jl.from_parquet(tmp_path)) == 3
    with pytest.raises(FileNotFoundError, match=r"no \.parquet file at .*x\*"):
        jl.from_parquet([paths[0], "x*"])


@pytest.mark.usefixtures("either_way")
def test_partitioned_folders_keep_their_columns(tmp_path):
    columns = {
        "id": np.arange(3),
        "label": np.array([1, 0, 1]),
        "site": objects("a b", "07", "c/d"),
    }
    pq.write_to_dataset(pa.table(columns), tmp_path, partition_cols=["label", "site"])
    assert_same(by_id(jl.from_parquet(tmp_path)), columns)
    assert jl.from_parquet(tmp_path, ["label"])[:]["label"].tolist() == [0, 1, 1]


def test_a_named_index_is_a_column_and_others_can_be_left_out(tmp_path):
    frame = pd.DataFrame({"x": [1.0, 2.0], "odd": [{"a": 1}] * 2}, pd.Index([7, 3], name="id"))
    frame.to_parquet(tmp_path / "a.parquet")
    expected = {"id": np.array([7, 3]), "x": np.array([1.0, 2.0])}
    assert_same(jl.from_parquet(tmp_path, ["x", "id"])[:], expected)


@given(
    st.lists(st.lists(st.integers(0, 99), max_size=6), min_size=1, max_size=9), st.integers(1, 7)
)
def test_jagged_rows_are_padded_and_cut(tmp_path_factory, rows, most):
    column = pa.array(rows, pa.large_list(pa.int64()))
    path = write(tmp_path_factory.mktemp("jagged") / "a.parquet", {"j": column}, row_group_size=4)
    batch = jl.from_parquet(path, max_lengths=most, pad_value=-1, truncate=True)[:]
    assert batch["j"].tolist() == [(row + [-1] * most)[:most] for row in rows]
    assert batch["j_length"].tolist() == [min(len(row), most) for row in rows]


@pytest.mark.usefixtures("either_way")
def test_jagged_options_by_name(tmp_path):
    points = pa.array([[[1, 2]], []], pa.list_(pa.list_(pa.int64(), 2)))
    columns = {"id": [0, 1], "j": [[1.0, None], []], "j_b": points, "words": [[], ["a"]]}
    source = jl.from_parquet(
        write(tmp_path / "a.parquet", columns),
        max_lengths={"j": 3, "j_b": 1, "words": 2},
        pad_value={"j": -np.inf},
    )
    expected = {
        "id": np.arange(2),
        "j": np.array([[1, np.nan, -np.inf], [-np.inf] * 3]),
        "j_b": np.array([[[1, 2]], [[0, 0]]]),
        "words": objects(["", ""], ["a", ""]),
        "j_length": np.int32([2, 0]),
        "j_b_length": np.int32([1, 0]),
        "words_length": np.int32([0, 1]),
    }
    assert_same(by_id(source), expected)


@pytest.mark.usefixtures("either_way")
@pytest.mark.parametrize(
    "column",
    [
        [1, None],
        [True, None],
        ["a", None],
        pa.array(["a", None]).dictionary_encode(),
        [[1.0], None],
        [[1], [None]],
    ],
    ids=str,
)
def test_a_null_names_file_and_column(tmp_path, column):
    source = jl.from_parquet(write(tmp_path / "a.parquet", {"c": column}), max_lengths=1)
    with pytest.raises(ValueError, match=r"Column 'c' of .*a\.parquet holds a null"):
        joined(jl.DataLoader(source, 2))


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        (
            {"a": [1], "b": [1]},
            {"columns": ["c"]},
            r"a\.parquet has no column 'c'; it has \['a', 'b'\]",
        ),
        ({"a": [1]}, {"columns": []}, "No column is chosen"),
        ({"j": [[1]]}, {}, r"Column 'j' of .* Pass max_lengths=\{'j': n\}"),
        ({"j": [[1, 2, 3]]}, {"max_lengths": 2}, r"a\.parquet has a row of 3 values .* truncate"),
        ({"j": [[1]]}, {"max_lengths": 10**9}, "max_lengths for 'j' must be at most 16,777,216"),
        ({"j": [[1]]}, {"max_lengths": {"j": 1, "k": 1}}, "max_lengths names 'k'"),
        ({"j": [[1]]}, {"max_lengths": 1, "pad_value": np.nan}, "cannot hold pad_value=nan"),
        ({"j": [[True]]}, {"max_lengths": 1, "pad_value": -1}, "cannot hold pad_value=-1"),
        ({"j": [[1]], "j_length": [5]}, {"max_lengths": 1}, "has a column 'j_length'"),
        ({"j": [[[1]]]}, {"max_lengths": (1, 1, 1)}, "Column 'j' .* has 2 levels of lists"),
        ({"s": [{"a": datetime.time(1)}]}, {}, "Column 's.a' .* make no array"),
        ({"s": [{"a": 1}], "s.a": [1]}, {}, "several columns named 's.a'"),
        ({"a": pa.array([b"\xff"]).view("string")}, {}, "Column 'a' .* no valid string"),
        ({"a": [1]}, {"columns": ["b*"]}, r"has no column 'b\*'"),
        ({"a": [1], "b": [1]}, {"columns": ["a", "!b"]}, "'!b' leaves out none"),
        ({"a": [1]}, {"fill_values": {"b": 0}}, "fill_values names 'b'"),
        ({"a": [1, None]}, {"fill_values": 0.5}, "int64 cannot hold the fill value 0.5"),
        ({"a": ["x", None]}, {"fill_values": 0}, "a string cannot hold the fill value 0"),
        ({"a": [1.0, None]}, {"fill_values": {"a": "x"}}, "cannot hold the fill value 'x'"),
        ({"a": ["x"]}, {"categories": ["b"]}, "categories names 'b'"),
        ({"a": [0.5]}, {"categories": ["a"]}, "which is of float64"),
        ({"a": ["x"]}, {"categories": {"a": ["x", "x"]}}, "list of distinct values"),
        ({"a": ["x"]}, {"categories": {"a": ["y"]}}, r"a\.parquet holds 'x', which is not among"),
    ],
)
def test_errors_name_their_cause(tmp_path, columns, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jl.from_parquet(write(tmp_path / "a.parquet", columns), **options)[:]


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"x": [1.5]}, r"'x' is float64 in .*b\.parquet but int64 in .*a\.parquet"),
        ({"x": [1], "y": [1]}, r"b\.parquet and .*a\.parquet has the columns \['y'\]"),
    ],
)
def test_schemas_that_disagree(tmp_path, other, message):
    write(tmp_path / "a.parquet", {"x": [1]})
    write(tmp_path / "b.parquet", other)
    with pytest.raises(ValueError, match=message):
        jl.from_parquet(tmp_path)


@pytest.mark.parametrize("kept", [0, 100, -1])
def test_a_truncated_file(tmp_path, kept):
    path = write(tmp_path / "cut.parquet", {"x": np.arange(100)})
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(OSError, match=r"cut\.parquet, which may be truncated"):
        jl.from_parquet(tmp_path)


def test_a_damaged_page(tmp_path):
    options = {"write_page_checksum": True, "compression": None, "use_dictionary": False}
    path = write(tmp_path / "bad.parquet", {"x": np.arange(1000)}, **options)
    data = bytearray(path.read_bytes())
    data[4000] ^= 1
    path.write_bytes(data)
    with pytest.raises(OSError, match=r"bad\.parquet.*checksum"):
        jl.from_parquet(path)[:]


def test_a_missing_library_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    with pytest.raises(ModuleNotFoundError, match=r"pip install 'jaxlayers\[parquet\]'"):
        jl.from_parquet("a.parquet")
