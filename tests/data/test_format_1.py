"""States of format version 1, and the rows that must follow them in every later release.

Never write format_1.json again: a change of order needs a new format version. The file sources are
over the real memory limits once padded, though small on disk.
"""

import itertools
import json
from pathlib import Path

import awkward as ak
import h5py
import jax
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import jaxlayers as jl
from tests.data.helpers import Rows, first, joined, write_root

ROWS = 1_100_000
FIXTURE = Path(__file__).with_name("format_1.json")


def parquet(folder, group=50_000, edges=(0, 300_000, ROWS)):
    for start, stop in itertools.pairwise(edges):
        hits = pa.ListArray.from_arrays(np.zeros(stop - start + 1, np.int32), np.float32([]))
        table = pa.table({"id": np.arange(start, stop), "hits": hits})
        pq.write_table(
            table, folder / f"{start}.parquet", row_group_size=group, use_dictionary=False
        )
    return jl.from_parquet(folder, max_lengths=64)


def root(folder):
    hits = ak.unflatten(np.float32([]), np.zeros(100_000, int))
    clusters = [{"id": ids, "hits": hits} for ids in np.arange(ROWS, dtype="i4").reshape(11, -1)]
    return jl.from_root(write_root(folder / "a.root", clusters), "events", max_lengths=64)


def hdf5(folder):
    file = h5py.File(folder / "a.h5", "w")
    return {
        "id": np.arange(ROWS),
        "x": file.create_dataset("x", (ROWS, 64), "f4", chunks=(999, 64)),
    }


def memmap(folder):
    return {"id": np.arange(ROWS), "x": np.memmap(folder / "x", "u1", "w+", shape=(ROWS, 4000))}


def split_concatenation(folder):
    return jl.split(jl.concatenate([parquet(folder)] * 2, labels=[0, 1]), [0.8, 0.2], seed=1)[0]


CASES = {
    "few rows": (lambda _: np.arange(100), {}),
    "many rows": (lambda _: np.arange(200_000), {}),
    "a billion rows": (lambda _: Rows(10**9), {}),
    "weights": (lambda _: np.arange(1000), {"sampling_weights": np.arange(1000) % 7}),
    "split": (lambda _: jl.split(np.arange(200_000), [0.7, 0.3], seed=2)[1], {}),
    "small split": (lambda _: jl.split(np.arange(100), [0.7, 0.3], seed=2)[0], {}),
    "Parquet": (parquet, {}),
    "Parquet, small row groups": (lambda folder: parquet(folder, 3000), {}),
    "Parquet, one row group": (lambda folder: parquet(folder, ROWS, (0, ROWS)), {}),
    "Parquet, weights": (parquet, {"sampling_weights": np.arange(ROWS) % 7}),
    "Parquet, concatenated and split": (split_concatenation, {}),
    "ROOT": (root, {}),
    "HDF5": (hdf5, {}),
    "memmap": (memmap, {}),
}


def make_loader(name, folder):
    make_source, options = CASES[name]
    return jl.DataLoader(make_source(folder), 4, seed=5, workers=0, **options)


def next_rows(batches):
    rows = joined(first(3, batches))
    return (rows["id"] if isinstance(rows, dict) else rows).tolist()


@pytest.mark.filterwarnings("ignore:.*row group too large")
@pytest.mark.parametrize("name", CASES)
def test_the_rows_that_follow_a_loaders_state(name, tmp_path):
    saved = json.loads(FIXTURE.read_text())[name]
    batches = iter(make_loader(name, tmp_path))
    batches.set_state(saved["state"])
    assert next_rows(batches) == saved["rows"]


def test_the_rows_and_keys_that_follow_a_prefetchers_state():
    saved = json.loads(FIXTURE.read_text())["few rows"]
    key = jax.random.key(0)
    batches = jl.prefetch_to_device(make_loader("few rows", None), transform=lambda *x: x, key=key)
    batches.set_state({"version": 1, "batch_number": 74, "source": saved["state"]})
    rows, batch_key = next(batches)
    assert rows.tolist() == saved["rows"][:4]
    assert batch_key == jax.random.fold_in(key, 74)
