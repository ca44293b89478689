"""What a dataset holds reaches the worker processes unchanged, or is refused by name."""

import dataclasses
import functools
import gc
import mmap
import multiprocessing
import os
import sys
import threading
import time
from multiprocessing.shared_memory import SharedMemory

import h5py
import jax
import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import jaxlayers as jl
from tests.data.helpers import (
    our_threads,
    until,
)
from tests.data.loader.processes.helpers import dataset_of, on_linux, shared_bytes


def test_pytorch_is_seeded_and_its_tensors_stay_views_and_shared(shared):
    torch = pytest.importorskip("torch")
    held = torch.Generator().manual_seed(0)
    windows = torch.arange(100_000).unfold(0, 256, 1)

    def read(row):
        assert windows[row, 5] == row + 5
        assert windows.stride() == (1, 1)
        return [torch.rand(()).item(), torch.rand((), generator=held).item()]

    epochs = [shared.rows(read, epoch) for epoch in (0, 1, 0)]
    assert epochs[0] == epochs[2]
    assert len(np.unique(epochs[:2])) == 16
    with pytest.raises(TypeError, match=r"(?s)Rows.stage, a .*shared memory.*worker_init"):
        send_holding(torch.nn.Parameter(torch.zeros(1)).share_memory_())
    if sys.platform == "linux":
        assert_workers_see_a_change(shared, torch.zeros(3, dtype=torch.int64).share_memory_()[1:])


def assert_workers_see_a_change(shared, stage):
    def read(row):
        while row == 2 and stage[0] != 5:
            time.sleep(0.01)
        return int(stage[0])

    batches = iter(shared.reading(read))
    assert next(batches).tolist() == [0, 0]
    stage[0] = 5
    assert next(batches).tolist() == [5, 5]


def send_holding(stage):
    dataset = dataset_of(int)
    dataset.stage = stage
    list(jl.DataLoader(dataset, 2, processes=True))


def test_what_cannot_be_copied_is_refused_by_name(tmp_path):
    (tmp_path / "a.txt").write_text("café\n", encoding="utf-8")
    for mode in ("r", "rb"):
        with (
            open(tmp_path / "a.txt", mode) as file,
            pytest.raises(
                TypeError, match=r"Rows.stage\['lines'\]\[0\], a .*open file.*worker_init"
            ),
        ):
            send_holding({"lines": [file]})
    with h5py.File(tmp_path / "a.h5", "w") as file, pytest.raises(TypeError, match="stage, a File"):
        send_holding(file)
    lock = threading.Lock()
    loader = jl.DataLoader(np.arange(4), 2, transform=lambda x, rng: lock and x, processes=True)
    with pytest.raises(TypeError, match=r"processes=True sends.* but lock, a lock, cannot"):
        list(loader)


@on_linux
def test_shared_memory_shows_the_workers_its_changes_or_is_refused(shared):
    memory = SharedMemory(create=True, size=8)
    memory.unlink()
    for buffer in (memory.buf, multiprocessing.RawArray("b", 8)):
        assert_workers_see_a_change(shared, np.frombuffer(buffer, np.uint8)[3:])
    shared.reading(int)
    until(lambda: not our_threads())
    gc.collect()  # `close` fails while anything holds an array of its buffer.
    memory.close()
    with pytest.raises(TypeError, match=r"Rows.stage, a ndarray,.*shared memory"):
        send_holding(np.frombuffer(mmap.mmap(-1, 8), np.uint8))


@pytest.mark.parametrize("view", [np.asanyarray, np.asarray, lambda x: sliding_window_view(x, 3)])
def test_a_memmap_whose_file_was_replaced_is_refused(tmp_path, view):
    np.save(tmp_path / "a.npy", np.arange(100))
    array = view(np.load(tmp_path / "a.npy", mmap_mode="r"))
    np.save(tmp_path / "b.npy", np.zeros(100 if sys.platform == "linux" else 99, int))
    os.replace(tmp_path / "b.npy", tmp_path / "a.npy")
    with pytest.raises(OSError, match=r"a\.npy was replaced"):
        send_holding(array)


def test_a_memmap_shows_the_workers_its_changes(shared, tmp_path):
    stage = np.memmap(tmp_path / "stage", np.int64, "w+", shape=3)
    assert shared.rows(lambda row: isinstance(stage, np.memmap)) == [True] * 4
    assert_workers_see_a_change(shared, stage[1:])
    assert_workers_see_a_change(shared, np.asarray(stage)[2:])
    private = np.memmap(tmp_path / "stage", np.int64, "c")
    private[0] = 7
    assert shared.rows(lambda row: private[0]) == [7] * 4


def test_cached_functions_and_lazy_handles_work_after_peek(shared, tmp_path):
    (tmp_path / "a.txt").write_text("0123")

    @functools.cache
    def factorial(n):
        return n * factorial(n - 1) if n else 1

    class Lazy:
        @functools.cached_property
        def file(self):
            return open(tmp_path / "a.txt", "rb")

        def __call__(self, row):
            return factorial(int(os.pread(self.file.fileno(), 1, row)))

    assert shared.reading(lazy := Lazy()).peek().tolist() == [1, 1]
    assert shared.rows(lazy) == [1, 1, 2, 6]


@on_linux
def test_arrays_are_sent_once_and_shared_between_the_workers(shared):
    series = np.arange(100_000, dtype=np.float32)
    large = np.arange(4_000_000)
    views = [
        sliding_window_view(series, 256),
        sliding_window_view(series[::-1], 256)[::3],
        np.broadcast_to(series, (500, 100_000)),
        np.asfortranarray(series.reshape(100, -1)).astype("M8[s]").view(np.int64),
        large[5:3000:2].reshape(-1, 2),
        *(series[i : i + 90_000].reshape(-1, 2) for i in range(50)),
    ]

    def read(row):
        with open("/proc/self/maps") as maps:
            spans = [line.split()[0].split("-") for line in maps if "memfd:jaxlayers" in line]
        assert any(int(low, 16) <= views[0].ctypes.data < int(high, 16) for low, high in spans)
        assert jax.config.jax_platforms + os.environ["CUDA_VISIBLE_DEVICES"] == "cpu"
        return [view[row, -1] for view in views]

    batches = iter(shared.reading(read))
    got = [next(batches)]
    assert series.nbytes <= max(shared_bytes()) < 5 * series.nbytes
    got.extend(batches)
    assert np.concatenate(got).tolist() == [[view[row, -1] for view in views] for row in range(4)]


FACTOR = 1


def test_a_class_of_a_script_stays_a_pytree_and_keeps_its_globals(shared, monkeypatch):
    @jax.tree_util.register_dataclass
    @dataclasses.dataclass
    class Example:
        x: np.ndarray
        unit: str = dataclasses.field(default="m", metadata={"static": True})

        def scaled(self):
            return FACTOR * self.x

    batch, _ = shared.reading(lambda row: Example(row + 1, "cm"))
    monkeypatch.setitem(globals(), "FACTOR", 10)
    assert type(batch) is Example
    assert (batch.scaled().tolist(), batch.unit) == ([10, 20], "cm")
