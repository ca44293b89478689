import collections

import h5py
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import scipy.sparse
from jax.experimental import sparse

import jaxlayers as jl
from tests.data.helpers import assert_same, joined

X = np.arange(60, dtype=np.float32).reshape(10, 3, 2)
Y = np.arange(10)
ORDER = next(iter(jl.DataLoader(Y, 10, workers=0)))
Pair = collections.namedtuple("Pair", ["x", "y"])


def epoch(source, **options):
    """Returns all rows, as a shuffled epoch gives them, back in their stored order."""
    batches = joined(jl.DataLoader(source, 4, last_batch="keep", **options))
    return jax.tree.map(lambda leaf: leaf[np.argsort(ORDER)], batches)


@pytest.mark.parametrize(
    "source", [X, (X, Y), Pair(X, Y), {"x": X, "more": {"y": Y, "pair": (Y, None)}}]
)
def test_batches_are_shaped_like_the_source(source):
    assert_same(epoch(source), source)


@pytest.mark.parametrize(
    "array",
    [
        X.astype(">f4"),
        np.asfortranarray(X),
        X[::-1, ::2],
        np.broadcast_to(X[:1], X.shape),
        np.frombuffer(b"\0" + X.tobytes(), np.float32, offset=1).reshape(X.shape),
        X.astype(jnp.bfloat16),
        X.astype(np.complex64),
        X[:, :0],
        Y.astype("datetime64[s]"),
        Y.astype(str),
        Y.astype(str).astype(object),
        np.rec.fromarrays([Y, Y / 2], dtype=[("a", ">i4"), ("b", ">f8")]),
        np.repeat(X, 20_000, axis=2).astype(jnp.bfloat16),
        np.ma.masked_array(X),
        jnp.asarray(X),
    ],
    ids=lambda array: f"{type(array).__name__}-{array.dtype}",
)
def test_any_layout_and_dtype(array):
    batch = next(iter(jl.DataLoader(array, 10)))
    assert type(batch) is np.ndarray
    assert batch.flags.c_contiguous
    assert batch.dtype == array.dtype.newbyteorder("=")
    assert (batch == np.asarray(array)[ORDER]).all()


def test_lists_as_columns():
    names = [f"{i}.png" for i in Y]
    expected = {"name": np.array(names, object), "y": Y, "x": X, "z": Y}
    assert_same(epoch({"name": names, "y": Y.tolist(), "x": list(X), "z": range(10)}), expected)


def test_npy_and_npz(tmp_path):
    np.save(tmp_path / "x.npy", X)
    assert_same(epoch(np.load(tmp_path / "x.npy", mmap_mode="r")), X)
    np.savez_compressed(tmp_path / "both.npz", x=X, y=Y)
    with np.load(tmp_path / "both.npz") as file:
        assert_same(epoch(file), {"x": X, "y": Y})


@pytest.mark.parametrize("options", [{}, {"chunks": (3, 1, 2), "compression": "gzip"}])
def test_a_small_hdf5_file_is_like_its_arrays(tmp_path, options):
    names = Y.astype(str).astype(object)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", data=X.astype(">f4"), **options)
        file["meta/name"] = names
        assert_same(epoch(file), {"x": X, "meta": {"name": names}})
        assert_same(epoch((file["x"], Y)), (X, Y))


def test_a_zarr_group_and_a_slice_of_a_tensorstore():
    zarr, tensorstore = pytest.importorskip("zarr"), pytest.importorskip("tensorstore")
    group = zarr.group()
    group["x"], group["meta/y"] = X, Y
    assert_same(epoch(group), {"x": X, "meta": {"y": Y}})
    assert_same(epoch(tensorstore.array(np.arange(30))[20:]), Y + 20)


def test_the_variables_of_an_xarray_dataset_need_one_first_dimension():
    xarray = pytest.importorskip("xarray")
    square = np.arange(100).reshape(10, 10)
    dataset = xarray.Dataset({"x": (("a", "b"), square), "y": (("b", "a"), square.T)})
    with pytest.raises(ValueError, match=r"different dimensions.*transpose"):
        jl.DataLoader(dataset, 4)
    assert_same(epoch(dataset.transpose("a", ...)), {"x": square, "y": square})


def test_torch_tensors_and_datasets():
    torch = pytest.importorskip("torch")
    x, y = torch.tensor(X, requires_grad=True), torch.tensor(Y)
    assert_same(epoch((x.bfloat16(), y)), (X.astype(jnp.bfloat16), Y))
    dataset = torch.utils.data.TensorDataset(x, y)
    assert_same(epoch(dataset), (X, Y))
    assert_same(epoch(torch.utils.data.Subset(dataset, range(10))), (X, Y))


def test_pandas_columns():
    times = pd.date_range("2020-01-01", periods=10, tz="Europe/Zurich", unit="s")
    frame = pd.DataFrame(
        {
            "int": pd.array(Y, "Int16"),
            "float": pd.array([None, *Y[1:]], "Float32"),
            "category": pd.Categorical(Y % 2 + 5),
            "text": Y.astype(str),
            "vector": list(X[:, 0]),
            "time": times,
        },
        index=Y[::-1],
    )
    expected = {
        "int": Y.astype(np.int16),
        "float": np.where(Y, Y, np.nan).astype(np.float32),
        "category": Y % 2 + 5,
        "text": Y.astype(str).astype(object),
        "vector": X[:, 0],
        "time": np.datetime64("2019-12-31T23:00:00") + Y.astype("timedelta64[D]"),
    }
    assert_same(epoch(frame), expected)
    assert_same(
        epoch((frame[["int"]], frame["text"])), ({"int": expected["int"]}, expected["text"])
    )


def test_arrow_tables():
    table = pa.table({"y": Y, "x": pa.array(X.tolist(), pa.list_(pa.list_(pa.float32())))})
    assert_same(epoch(pa.concat_tables([table[:3], table[3:]])), {"x": X, "y": Y})
    assert_same(epoch(table.to_batches()[0]), {"x": X, "y": Y})


def test_rows_of_python_values():
    rows = [
        {"ids": [i, i], "name": "a" * i, "score": i / 2 if i % 2 else i // 2} for i in range(10)
    ]
    names = np.array(["a" * i for i in range(10)], object)
    assert_same(epoch(rows), {"ids": np.stack([Y, Y], 1), "name": names, "score": Y / 2})


def test_lists_of_strings_keep_the_rows_first():
    rows = [{"words": ["a" * i, "b", "c"], "pair": [i, "text"]} for i in range(10)]
    words = np.array([row["words"] for row in rows], object)
    assert_same(epoch(rows), {"words": words, "pair": [Y, np.full(10, "text", object)]})
    assert_same(epoch({"words": words.tolist()}), {"words": words})


@pytest.mark.parametrize("batch_size", [1, 3, 10])
def test_none_among_floats_is_nan(batch_size):
    values = [None, 0.5, None, None, 1.5] * 2
    expected = np.array([np.nan, 0.5, np.nan, np.nan, 1.5] * 2)
    for source in (
        {"x": values},
        pd.DataFrame({"x": pd.Series(values, dtype=object)}),
        [{"x": value} for value in values],
    ):
        loader = jl.DataLoader(source, batch_size, shuffle=False, last_batch="keep")
        assert_same(joined(loader), {"x": expected})
    assert_same(epoch([values] * 10), np.stack([expected] * 10))
    assert_same(epoch([{"x": 0.5, "y": None}] * 10), {"x": np.full(10, 0.5), "y": None})


def test_a_missing_time_is_nat():
    times = np.array(["2020-01-01", "NaT"] * 5, "M8[us]")
    series = pd.Series(times)
    kinds = [series.dt.tz_localize("UTC"), series.astype("category"), pa.array(series)]
    for column in [series, series.astype("timestamp[us][pyarrow]"), *kinds]:
        assert_same(epoch({"time": column}), {"time": times})
    assert_same(epoch(series - series[0]), times - times[0])


@pytest.mark.parametrize("kind", ["csr_array", "csc_matrix", "coo_matrix", "dok_array"])
def test_a_sparse_matrix_gives_dense_rows(kind):
    dense = X.reshape(10, 6) % 3
    matrix = getattr(scipy.sparse, kind)(dense)
    assert_same(epoch(matrix), dense)
    assert_same(epoch({"x": matrix, "y": Y}), {"x": dense, "y": Y})


class NoArray:
    shape, dtype = (10, 2), np.dtype(float)

    def __getitem__(self, rows):
        return object()


def test_what_cannot_be_read_by_row_is_refused():
    with pytest.raises(TypeError, match=r"source\[0\] is a NoArray that cannot be read by row"):
        jl.DataLoader((NoArray(), Y), 2)
    with pytest.raises(TypeError, match="source is a BCOO"):
        jl.DataLoader(sparse.BCOO((Y, Y[:, None]), shape=(20,)), 2)


def test_a_dataset_may_refill_one_buffer():
    buffer = np.empty(X.shape[1:], np.float32)

    class Refilling:
        def __len__(self):
            return 10

        def __getitem__(self, row):
            buffer[...] = X[row]
            return buffer

    assert_same(epoch(Refilling()), X)


@pytest.mark.parametrize("stacked", [False, True])
def test_getitems_is_used(stacked):
    class Bulk:
        def __len__(self):
            return 10

        def __getitem__(self, row):
            raise AssertionError

        def __getitems__(self, rows):
            return (X[rows], Y[rows]) if stacked else [(X[row], Y[row]) for row in rows]

    assert_same(epoch(Bulk()), (X, Y))


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{"x": X[0]}, {"x": X[0, 0]}], r"source\[1\]\['x'\] is float32\[2\] but source\[0\]"),
        ([{"x": 1}, {"y": 1}], "one structure"),
        ([{"x": 1}, {"x": None}], r"source\[1\]\['x'\] holds a null, which int64"),
        ([{"x": 1}, {"x": "1"}], r"source\[1\]\['x'\] .* one kind"),
    ],
)
def test_rows_that_do_not_stack(rows, message):
    with pytest.raises(ValueError, match=message):
        list(jl.DataLoader(rows, 2, shuffle=False))


@pytest.mark.parametrize(
    ("source", "error", "message"),
    [
        ({"a": X, "b": Y[1:]}, ValueError, r"source\['b'\] has 9 rows but source\['a'\] has 10"),
        (X[:0], ValueError, "empty"),
        ({}, ValueError, "empty"),
        ([], ValueError, "empty"),
        ([X, Y], ValueError, "pass arrays in a tuple"),
        ((X, 3), ValueError, r"source\[1\] is a scalar"),
        ("train.parquet", TypeError, "from_parquet"),
        (iter(Y), TypeError, "use rebatch"),
        ((X, jl.concatenate([Y])), TypeError, r"source\[1\] is a"),
        (np.ma.masked_less(Y, 2), ValueError, "masked"),
        (pd.DataFrame({"n": pd.array([1, None])}), ValueError, r"source\['n'\] holds a null"),
        (pd.DataFrame(X[:, 0], columns=["a", "a"]), ValueError, "2 columns named 'a'"),
        (pa.table({"n": [1, None]}), ValueError, r"source\['n'\] holds a null"),
        (pa.table({"n": [[1], [2, 3]]}), ValueError, "lists of 1 to 2 values"),
    ],
)
def test_bad_sources_fail_at_once(source, error, message):
    with pytest.raises(error, match=message):
        jl.DataLoader(source, 4)


@pytest.mark.parametrize(
    "name", ["like", "opaque", "in_blocks", "blocks", "selection", "row_bytes"]
)
def test_a_source_of_ones_own_may_use_any_attribute_name(name):
    class Own(jl.Source):
        def __len__(self):
            return len(Y)

        def read(self, rows):
            return getattr(self, name)[rows]

    source = Own()
    setattr(source, name, Y)
    assert repr(source) == repr(jl.subset(Y, Y))
    for wrapped in (source, jl.concatenate([source]), jl.subset(source, Y)):
        np.testing.assert_array_equal(next(iter(jl.DataLoader(wrapped, 10))), ORDER)
