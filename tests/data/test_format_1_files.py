"""States that the first release saved over files whose columns or sizes are now read otherwise.

Never write format_1_files.json again. The sources are over the real memory limits once padded.
"""

import json
from pathlib import Path

import awkward as ak
import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import jaxlayers as jl
from tests.data.helpers import first, joined, write_root

FIXTURE = Path(__file__).with_name("format_1_files.json")
ROWS = 40_000
# Padded, a row takes 8 KB.
WIDE = {"max_lengths": 2000}


def table(start, stop, **columns):
    hits = pa.ListArray.from_arrays(np.zeros(stop - start + 1, np.int32), np.float32([]))
    return pa.table({"id": np.arange(start, stop), "hits": hits, **columns})


def texts(rows, length):
    return pa.array([f"{i:04d}".rjust(length, "x") for i in range(20)]).take(np.arange(rows) % 20)


def repeated_strings(folder, **options):
    """Small as stored, and 290 MB if each row has a string of its own."""
    columns = {"id": np.arange(2000), "text": texts(2000, 2048)}
    pq.write_table(pa.table(columns), folder / "a.parquet", **options)
    return jl.from_parquet([folder / "a.parquet"] * 70)


def strings_in_blocks(folder, **options):
    columns = table(0, ROWS, text=texts(ROWS, 300))
    pq.write_table(columns, folder / "a.parquet", row_group_size=255, **options)
    return jl.from_parquet(folder, **WIDE)


def range_index(folder, rows=ROWS, **options):
    frame = pd.DataFrame({"id": np.arange(rows), "hits": [np.float32([1])] * rows})
    frame.rename_axis("event").to_parquet(folder / "a.parquet", row_group_size=500)
    return jl.from_parquet(folder, **WIDE | options)


def partitioned(folder, pattern):
    # As whole strings, "a=1-2/..." would sort before "a=1/...".
    for index, name in enumerate(["a=1/b=0", "a=1/b=1", "a=1-2/b=0", "a=10/b=0"]):
        (folder / name).mkdir(parents=True)
        rows = table(index * ROWS // 4, (index + 1) * ROWS // 4)
        pq.write_table(rows, folder / name / "x.parquet", row_group_size=500)
    return jl.from_parquet(folder / pattern, **WIDE)


def images(folder):
    pixels = pa.FixedSizeListArray.from_arrays(np.zeros(100 * 12288, np.uint8), 12288)
    pq.write_table(pa.table({"id": np.arange(100), "image": pixels}), folder / "a.parquet")
    return jl.from_parquet([folder / "a.parquet"] * 230)


def root_strings(folder):
    hits = ak.unflatten(np.float32([]), np.zeros(500, int))
    text = ak.Array(["x" * 100] * 500)
    clusters = [{"id": i, "hits": hits, "text": text} for i in np.arange(ROWS).reshape(-1, 500)]
    return jl.from_root(write_root(folder / "a.root", clusters), "events", **WIDE)


def hdf5_array_type(folder):
    file = h5py.File(folder / "a.h5", "w")
    shapes = {"x": ((ROWS, 2000), "f4"), "y": ((ROWS,), np.dtype(("f4", (500,))))}
    return {"id": np.arange(ROWS)} | {k: file.create_dataset(k, *v) for k, v in shapes.items()}


DELTA = {"use_dictionary": False, "column_encoding": {"text": "DELTA_BYTE_ARRAY"}}
CASES = {
    "repeated strings": repeated_strings,
    "repeated strings, delta-encoded": lambda folder: repeated_strings(folder, **DELTA),
    "strings in blocks": strings_in_blocks,
    "strings in blocks, delta-encoded": lambda folder: strings_in_blocks(folder, **DELTA),
    "pandas index": range_index,
    # Just under 256 MiB without the index, and just over with it.
    "pandas index at the limit": lambda folder: range_index(folder, 33_500),
    "pandas index, concatenated and split": lambda folder: jl.split(
        jl.concatenate([range_index(folder)] * 2, labels=[0, 1]), [0.8, 0.2]
    )[0],
    "partitioned folder": lambda folder: partitioned(folder, ""),
    "partitioned, glob of folders": lambda folder: partitioned(folder, "a=*"),
    "partitioned, glob of files": lambda folder: partitioned(folder, "**/*.parquet"),
    "images": images,
    "ROOT with strings": root_strings,
    "HDF5 with an array type": hdf5_array_type,
}


def start(name, folder):
    return iter(jl.DataLoader(CASES[name](folder), 8, seed=3, epochs=3, workers=0))


def next_rows(batches):
    return joined(first(3, batches))["id"].tolist()


QUICK = ("strings in blocks", "partitioned, glob of files")


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in CASES]
)
def test_the_rows_that_follow_a_state(name, tmp_path):
    saved = json.loads(FIXTURE.read_text())[name]
    batches = start(name, tmp_path)
    batches.set_state(saved["state"])
    assert batches.get_state() == saved["state"]
    assert next_rows(batches) == saved["rows"]
