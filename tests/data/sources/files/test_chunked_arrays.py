"""Arrays on disk that Zarr, xarray and TensorStore open."""

import pickle

import numpy as np
import pytest

import jaxlayers as jl
from tests.data.helpers import assert_same, by_id

tensorstore = pytest.importorskip("tensorstore")
xarray = pytest.importorskip("xarray")
zarr = pytest.importorskip("zarr")

COLUMNS = {"id": np.arange(24), "x": np.arange(72, dtype=np.float32).reshape(24, 3)}


def with_zarr(folder):
    return dict(zarr.open_group(folder, mode="r").arrays())


def with_xarray(folder):
    return xarray.open_zarr(folder, chunks=None, consolidated=False)


def with_tensorstore(folder):
    specs = {name: {"driver": "zarr3", "kvstore": f"file://{folder}/{name}"} for name in COLUMNS}
    return {name: tensorstore.open(spec).result() for name, spec in specs.items()}


@pytest.mark.parametrize("open_arrays", [with_zarr, with_xarray, with_tensorstore])
@pytest.mark.usefixtures("either_way")
def test_an_epoch_gives_every_row_once(tmp_path, open_arrays):
    group = zarr.open_group(tmp_path, mode="w")
    for name, x in COLUMNS.items():
        axes = ("row", "feature")[: x.ndim]
        group.create_array(name, data=x, chunks=(5, *x.shape[1:]), dimension_names=axes)
    arrays = open_arrays(tmp_path)
    assert_same(by_id(arrays), COLUMNS)
    assert_same(jl.DataLoader(arrays["x"], 7, shuffle=False).peek(), COLUMNS["x"][:7])
    assert_same(pickle.loads(pickle.dumps(jl.concatenate([arrays])))[:], COLUMNS)
