"""Sources pickle, so that another process can read them."""

import pickle

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.sparse

import jaxlayers as jl
from tests.data.helpers import assert_same, write_root

X = np.arange(120_000.0).reshape(600, 200)
COLUMNS = {"id": np.arange(600), "x": X[:, 0]}


@pytest.fixture(params=["arrays", "rows", "sparse", "memmap", "HDF5", "Parquet", "ROOT"])
def source(request, tmp_path):
    path = tmp_path / "data"
    if request.param == "memmap":
        np.save(path, X)
        return np.load(f"{path}.npy", mmap_mode="r")[500:7:-1, 3::2]
    if request.param == "HDF5":
        with h5py.File(path, "w") as file:
            file["x"], file["name"] = X, X[:, 0].astype(str).astype(object)
        return h5py.File(path)
    if request.param == "Parquet":
        pq.write_table(pa.table(COLUMNS), path, row_group_size=100)
        return jl.from_parquet(path)
    if request.param == "ROOT":
        return jl.from_root(write_root(path, [COLUMNS] * 2), "events")
    in_memory = {"arrays": COLUMNS, "rows": list(range(600)), "sparse": scipy.sparse.eye(600)}
    return in_memory[request.param]


@pytest.mark.usefixtures("either_way")
def test_a_copy_gives_the_same_batches_and_holds_no_rows_of_a_file(source):
    part = jl.split(jl.concatenate([source, source], labels=[0, 1]), [0.7, 0.3])[0]
    part = jl.split(part, [0.5, 0.5])[0]
    expected = list(jl.DataLoader(part, 50))
    pickled = pickle.dumps(part)
    assert len(pickled) < X.nbytes / 10
    assert_same(list(jl.DataLoader(pickle.loads(pickled), 50)), expected)
    assert len(pickle.loads(pickle.dumps(part.blocks()))) == len(part.blocks())


def test_a_memmap_with_changes_of_its_own_keeps_them(tmp_path):
    np.save(tmp_path / "x.npy", X)
    array = np.load(tmp_path / "x.npy", mmap_mode="c")
    array[0] = -1
    assert (pickle.loads(pickle.dumps(jl.concatenate([array])))[0] == -1).all()


def test_a_memmap_whose_file_was_replaced_is_refused(tmp_path):
    np.save(tmp_path / "x.npy", X)
    source = jl.concatenate([np.load(tmp_path / "x.npy", mmap_mode="r")])
    np.save(tmp_path / "y.npy", X[1:])
    (tmp_path / "y.npy").replace(tmp_path / "x.npy")
    with pytest.raises(OSError, match=r"x\.npy was replaced"):
        pickle.dumps(source)
