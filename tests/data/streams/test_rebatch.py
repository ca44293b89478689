import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxlayers import RebatchingQueue, pack, rebatch
from tests.data.helpers import assert_same


def through_a_queue(batches, size, last_batch="keep"):
    queue = RebatchingQueue(10**9)
    try:
        for batch in batches:
            queue.enqueue_many(batch)
    except Exception as error:
        queue.close(error)
    queue.close()
    return queue.batches(size, last_batch)


@pytest.fixture(params=[rebatch, through_a_queue], scope="module")
def regroup(request):
    return request.param


@given(
    st.lists(st.integers(0, 12), max_size=8),
    st.integers(1, 9),
    st.sampled_from(["keep", "drop", "pad"]),
)
def test_matches_slicing_the_whole(regroup, sizes, size, last_batch):
    ids = np.arange(sum(sizes))

    def rows(ids):
        return {"id": ids, "more": (np.outer(ids, np.arange(300, dtype=np.float32)), None)}

    expected = []
    for start in range(0, len(ids), size):
        real = ids[start : start + size]
        if last_batch == "pad":
            expected.append((rows(np.resize(real, size)), np.arange(size) < len(real)))
        elif last_batch == "keep" or len(real) == size:
            expected.append(rows(real))
    batches = map(rows, np.split(ids, np.cumsum(sizes, dtype=int)))
    np.testing.assert_equal(list(regroup(batches, size, last_batch=last_batch)), expected)


VALUES = np.arange(5 * 600).reshape(5, 600) % 100


@pytest.mark.parametrize(
    "array",
    [
        VALUES.astype(">f4"),
        VALUES.astype(jnp.bfloat16),
        VALUES.astype(np.float16),
        VALUES.astype("datetime64[s]"),
        VALUES.astype([("a", "<i2"), ("b", "<f8")]),
        VALUES > 50,
        VALUES[::-1, ::2],
        np.asfortranarray(VALUES),
        np.broadcast_to(VALUES[0], VALUES.shape),
        VALUES[:, :0],
    ],
    ids=lambda array: f"{array.dtype}{array.strides}",
)
def test_any_dtype_and_layout(regroup, array):
    batches = list(regroup([array, array], 4))
    assert all(b.dtype == array.dtype.newbyteorder("=") and b.flags.c_contiguous for b in batches)
    np.testing.assert_array_equal(np.concatenate(batches), np.concatenate([array, array]))


def test_jax_arrays_and_either_byte_order_mix(regroup):
    (batch,) = regroup([np.array([1], ">i4"), jnp.array([2]), np.int32([3])], 3)
    np.testing.assert_array_equal(batch, np.int32([1, 2, 3]), strict=True)
    assert jax.device_put(batch).sum() == 6


def test_longer_strings_are_not_cut_off(regroup):
    (batch,) = regroup([np.array(["a"]), np.array(["longer"])], 2)
    assert batch.tolist() == ["a", "longer"]


TABLES = [pd.DataFrame, pl.DataFrame, pa.table, pa.record_batch]
HASHES = np.uint64([2**63 + 1, 2**60 + 1, 3, 2**64 - 1])


@pytest.mark.parametrize("table", TABLES)
def test_a_table_gives_a_dict_of_exact_columns(regroup, table):
    columns = {"hash": HASHES, "text": np.array(["a", "bc", "", "def"], object), "x": np.ones(4)}
    chunks = [table({name: x[i : i + 2] for name, x in columns.items()}) for i in (0, 2)]
    assert_same(list(regroup(chunks, 4)), [columns])


@pytest.mark.parametrize("table", TABLES)
def test_one_table_is_no_iterable_of_batches(table):
    with pytest.raises(TypeError, match="whose items are its columns"):
        rebatch(table({"x": [1, 2], "y": [3, 4]}), 2)


@pytest.mark.parametrize("series", [pl.Series, pa.array, lambda x: pd.Series(x, dtype="Int64")])
def test_a_null_among_integers_is_no_number(regroup, series):
    with pytest.raises(ValueError, match="holds a null"):
        list(regroup([{"x": series([2**60 + 1, None])}], 2))


def test_hashes_as_python_integers_stay_exact(regroup):
    hashes = HASHES.tolist()
    assert_same(
        list(regroup([{"x": hashes[:2]}, {"x": hashes[2:3]}, {"x": hashes[3:]}], 4)),
        [{"x": HASHES}],
    )


@pytest.mark.parametrize("sequence", [list, pl.Series, pd.Series, pa.array])
def test_pack_keeps_hashes_exact(sequence):
    def row(hashes):
        exact = hashes.tolist() if sequence is list else hashes
        return {"x": sequence(exact), "id": int(hashes[0])}

    (batch,) = pack([[row(HASHES[:1])], [row(HASHES[1:3])], [row(HASHES[3:])]], 4, 1)
    assert sorted(batch["x"][0].tolist()) == sorted(HASHES.tolist())
    assert sorted(batch["id"][0].tolist()) == [0, 2**60 + 1, 2**63 + 1, 2**64 - 1]


def test_an_empty_batch_fixes_no_dtype(regroup):
    np.testing.assert_equal(list(regroup([np.array([]), np.arange(2)], 2)), [np.arange(2)])


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ([[None, 0.5], [], [None, None], [1, 2]], [np.nan, 0.5, np.nan, np.nan, 1, 2]),
        ([[None], [pd.NA, 0.5]], [np.nan, np.nan, 0.5]),
        ([[np.float32(1)], [None]], np.float32([1, np.nan])),
        ([[[1.0, None]], [None]], [[1, np.nan], [np.nan, np.nan]]),
        ([[np.datetime64(0, "s"), None], [pd.NaT]], np.array([0, "NaT", "NaT"], "M8[s]")),
        ([[["a", "bc"]], [["d", "e"]]], np.array([["a", "bc"], ["d", "e"]], object)),
    ],
)
@pytest.mark.parametrize("alone", [False, True])
def test_a_list_of_values_is_a_column(regroup, columns, expected, alone):
    batches = [{"x": x, "y": None if alone else np.zeros(len(x))} for x in columns]
    (batch,) = regroup(batches, 9)
    assert_same(batch["x"], np.asarray(expected))


def test_any_other_list_is_a_pytree(regroup):
    batch = {"empty": [], "nothing": [None, None], "some": [None, np.arange(3), None]}
    assert_same(list(regroup([batch] * 2, 3)), [batch] * 2)


@pytest.mark.parametrize(
    ("column", "message"),
    [
        ([1, "a", 2], "mixes strings and numbers"),
        (["a", None], "holds a null"),
        ([1, None], "holds a null, which int64"),
        ([[1], [1, 2]], "holds lists that differ in length"),
    ],
)
def test_a_list_that_is_no_array_is_named(regroup, column, message):
    with pytest.raises(ValueError, match=rf"batch\['x'\] {message}"):
        list(regroup([{"x": column}], 2))


def test_ctrl_c_while_a_batch_is_fetched_from_its_device_loses_no_row():
    class Fetched:
        interrupted = False

        def __array__(self, dtype=None, copy=None):
            if not self.interrupted:
                self.interrupted = True
                raise KeyboardInterrupt
            return np.arange(1, 3)

    batches = rebatch([np.arange(1), Fetched(), np.arange(3, 4)], 4)
    with pytest.raises(KeyboardInterrupt):
        next(batches)
    assert next(batches).tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("size", [2, 3, 7])
def test_a_source_that_refills_one_buffer(regroup, size):
    def source():
        buffer = np.empty(3, int)
        for start in range(0, 12, 3):
            buffer[:] = range(start, start + 3)
            yield buffer

    np.testing.assert_array_equal(np.concatenate(list(regroup(source(), size))), np.arange(12))


def test_an_exception_follows_the_rows_before_it(regroup):
    def source():
        yield np.arange(3)
        raise OSError("disk gone")

    batches = regroup(source(), 2)
    np.testing.assert_equal([next(batches), next(batches)], [[0, 1], [2]])
    with pytest.raises(OSError, match="disk gone"):
        next(batches)


def test_rebatch_reads_no_further_than_it_must():
    source = iter([np.arange(4)] * 3)
    batches = rebatch(source, 2)
    next(batches), next(batches)
    assert len(list(source)) == 2


@pytest.mark.parametrize(
    ("size", "last_batch", "error", "message"),
    [
        (0, "keep", ValueError, "at least 1, but got 0"),
        (2.0, "keep", TypeError, "must be an integer, but got 2.0"),
        (2, "short", ValueError, "last_batch must be"),
    ],
)
def test_bad_options_fail_before_the_first_batch(regroup, size, last_batch, error, message):
    with pytest.raises(error, match=message):
        regroup([], size, last_batch=last_batch)
