"""Workers that are processes. Each start imports JAX, so most checks share one loader's workers.

Classes and functions are defined inside the tests, so that they travel by value as a script's do.
"""

import contextlib
import dataclasses
import functools
import gc
import mmap
import multiprocessing
import os
import random
import signal
import subprocess
import sys
import textwrap
import threading
import time
import weakref
from multiprocessing.shared_memory import SharedMemory
from pathlib import Path

import h5py
import jax
import jax.numpy as jnp
import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import jaxlayers as jl
from tests.data.helpers import (
    PATIENCE,
    assert_same,
    first,
    interrupted,
    main_waits_in_next,
    our_threads,
    until,
)
from tests.subprocesses import ROOT

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def workers():
    found = set()
    for child in psutil.Process().children():
        with contextlib.suppress(psutil.Error):
            if "processes.worker" in " ".join(child.cmdline()):
                found.add(child.pid)
    return found


def shared_bytes():
    """Returns the size of each file in memory that this process has open."""
    sizes = []
    for link in Path("/proc/self/fd").glob("*"):
        with contextlib.suppress(OSError):
            if "memfd:jaxlayers" in os.readlink(link):
                sizes.append(link.stat().st_size)
    return sizes


def dataset_of(read, length=4):
    class Rows:
        def __len__(self):
            return length

        def __getitem__(self, row):
            return self.read(row)

    rows = Rows()
    rows.read = read
    return rows


class Shared:
    """One loader with two workers, whose dataset each test replaces by assigning to it."""

    def __init__(self):
        self._dataset = dataset_of(None)
        self.loader = jl.DataLoader(self._dataset, 2, shuffle=False, processes=True, workers=2)
        self.pids = set()

    def reading(self, read, epoch=0):
        self._dataset.read = read
        self.loader.set_epoch(epoch)
        return self.loader

    def rows(self, read, epoch=0):
        return np.concatenate(list(self.reading(read, epoch))).tolist()


@pytest.fixture(scope="module")
def shared():
    shared = Shared()
    shared.rows(int)
    shared.pids = workers()
    yield shared
    shared.loader.close()
    assert not workers() & shared.pids


@pytest.fixture(autouse=True)
def nothing_is_left(request):
    before = workers()
    yield
    if "shared" not in request.fixturenames:
        if workers() != before:
            gc.collect()
        until(lambda: workers() == before)
    until(lambda: not shared_bytes())


def test_workers_last_through_epochs_and_errors_and_see_each_change(shared):
    class Corrupt(Exception):
        pass

    def corrupt(row):
        raise Corrupt("no good")

    assert len(shared.pids) == 2
    for factor in (2, 3):
        assert shared.rows(lambda row, by=factor: by * row) == [0, factor, 2 * factor, 3 * factor]
    with pytest.raises(Corrupt, match=r"(?s)no good.*source\[0\].*raise Corrupt"):
        shared.rows(corrupt)
    for _ in shared.reading(int):
        break
    assert set(shared.rows(lambda row: os.getpid())) <= shared.pids == workers()
    assert "workers=2, processes=True" in repr(shared.loader)
    assert "workers=2, processes=True" in repr(iter(shared.loader))


def test_two_iterators_keep_the_datasets_that_they_started_with(shared):
    plain = iter(shared.reading(int))
    assert next(plain).tolist() == [0, 1]
    assert shared.rows(lambda row: -row) == [0, -1, -2, -3]
    assert next(plain).tolist() == [2, 3]


def test_large_batches_travel_through_the_temporary_folder_outside_linux(shared, monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    got = np.concatenate(list(shared.reading(lambda row: np.arange(100_001) + row)))
    assert_same(got, np.arange(100_001) + np.arange(4)[:, None])


def test_each_iterator_gives_the_workers_its_jax_settings(shared):
    for x64 in (True, False):
        with jax.enable_x64(x64):
            assert shared.rows(lambda row: jax.config.jax_enable_x64) == [x64] * 4


def test_generators_are_seeded_from_the_epoch_and_the_batch(shared, tmp_path, monkeypatch):
    (tmp_path / "noisy_rows.py").write_text(
        "import numpy as np\n"
        "rng = np.random.default_rng(0)\n"
        "def draw(): return rng.random()\n"
        "class Noise:\n"
        "    rng = np.random.default_rng(0)\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    from noisy_rows import Noise, draw

    parent = np.random.default_rng(0)
    draws = [
        lambda: random.random(),
        lambda: np.random.rand(),  # noqa: NPY002
        random.random,
        random.Random(0).random,
        np.random.default_rng(0).random,
        np.random.default_rng(0).random,
        np.random.Generator(np.random.Philox(0)).random,
        np.random.RandomState(0).normal,
        lambda: parent.spawn(1)[0].random(),
        draw,
        lambda: Noise.rng.random(),
    ]
    epochs = [shared.rows(lambda row: [draw() for draw in draws], epoch) for epoch in (0, 1, 0)]
    assert epochs[0] == epochs[2]
    assert len(np.unique(epochs[:2])) == 2 * 4 * len(draws)
    shared.loader.set_epoch(1)
    assert shared.loader.peek().tolist() == epochs[1][:2]


def test_generators_that_a_dataset_creates_are_seeded_too(shared, tmp_path, monkeypatch):
    (tmp_path / "lazy_noise.py").write_text(
        "import numpy as np\n"
        "rng = None\n"
        "def draw():\n"
        "    global rng\n"
        "    return (rng := rng or np.random.default_rng(0)).random()\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    from lazy_noise import draw

    class Lazy:
        rng = None

        def __call__(self, row):
            if self.rng is None:
                self.rng, self.nested = np.random.default_rng(0), {"a": [random.Random(0)]}
                self.dead = weakref.proxy(set())
            self.own = np.random.default_rng(row)
            return [self.rng.random(), self.nested["a"][0].random(), draw(), self.own.random()]

    epochs = np.array([shared.rows(Lazy(), epoch) for epoch in (0, 1, 0)])
    assert_same(epochs[0], epochs[2])
    assert len(np.unique(epochs[:2, :, :3])) == 2 * 4 * 3
    # A generator that is seeded anew for each row keeps the user's seed.
    assert epochs[1, :, 3].tolist() == [np.random.default_rng(row).random() for row in range(4)]


@pytest.mark.slow
@pytest.mark.one_stack
def test_an_object_that_holds_its_own_loader_is_collected_with_the_workers():
    class Module:
        rng = None

        def __init__(self):
            options = {"shuffle": False, "processes": True, "workers": 1, "worker_init": self.open}
            self.loader = jl.DataLoader(np.zeros((1, 4096)), 1, transform=self.add, **options)

        def open(self):
            self.held = [[np.random.default_rng(0)]]

        def add(self, batch, rng):
            self.rng = self.rng or np.random.default_rng(0)  # So the batch is made twice.
            batch += 1
            return batch.max(), self.held[0][0].random()

    before, module = workers(), Module()
    (ones, noise), again = module.loader.peek(), list(module.loader)
    assert [(1, noise)] == [(ones, noise)] == again != list(module.loader)
    del module
    until(lambda: gc.collect() >= 0 and workers() == before)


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


def test_stats_count_the_time_in_the_workers(shared):
    with jl.prefetch_to_device(shared.reading(lambda row: time.sleep(0.01) or row)) as batches:
        assert len(list(batches)) == 2
    assert batches.stats.read_seconds >= 0.04
    assert batches.stats._asdict()["startup_seconds"] == batches.stats.startup_seconds >= 0.02
    assert batches.stats.transfer_seconds > 0 == batches.stats.transform_seconds


@pytest.mark.slow
@pytest.mark.one_stack
def test_a_worker_that_is_stuck_in_an_unwanted_batch_is_replaced(tmp_path):
    def stuck(row):
        (tmp_path / "stuck").touch()
        time.sleep(1000)

    dataset = dataset_of(stuck)
    loader = jl.DataLoader(dataset, 4, shuffle=False, processes=True, workers=1)
    with jl.prefetch_to_device(loader):
        until((tmp_path / "stuck").exists)
    dataset.read = int
    assert next(iter(loader)).tolist() == [0, 1, 2, 3]


HANDLE = None


@pytest.mark.parametrize("processes", [True, False])
def test_worker_init_runs_once_and_what_it_assigns_stays(tmp_path, monkeypatch, processes):
    monkeypatch.setitem(globals(), "HANDLE", None)
    in_cell, in_list, in_dict = None, [], {}

    class Rows(jl.Source):
        offset = 0
        file = on_class = None

        def __len__(self):
            return 2

        def read(self, rows):
            held = [HANDLE, in_cell, *in_list, in_dict["file"], self.file, self.on_class]
            assert [file.name for file in held] == [str(tmp_path / "calls")] * 6
            return rows + self.offset

        def open(self):
            global HANDLE
            nonlocal in_cell
            with open(tmp_path / "calls", "a") as file:
                file.write("x")
            HANDLE = in_cell = in_dict["file"] = self.file = Rows.on_class = file
            in_list.append(file)

    source = Rows()
    options = {"shuffle": False, "workers": 1, "processes": processes, "worker_init": source.open}
    before = workers()
    loader = jl.DataLoader(source, 2, **options)
    assert loader.peek().tolist() == [0, 1]
    for source.offset in (10, 20):
        assert next(iter(loader)).tolist() == [source.offset, source.offset + 1]
    assert (tmp_path / "calls").read_text() == "x"
    assert len(workers() - before) == processes
    source.offset = None
    with pytest.raises(TypeError) as kept_as_in_a_notebook:
        loader.peek()
    del loader
    until(lambda: workers() == before)  # With no help from the garbage collector.
    assert "NoneType" in str(kept_as_in_a_notebook.value)


@pytest.mark.usefixtures("in_blocks", "x64")
def test_batches_are_those_of_threads_until_a_worker_raises(tmp_path):
    pq.write_table(pa.table({"id": range(50)}), tmp_path / "x", row_group_size=9)
    source = jl.mix([jl.from_parquet(tmp_path / "x"), {"id": np.arange(50, 60)}], [3, 1])

    class Awkward(Exception):
        def __init__(self, what, why):  # Unpickling calls it with one argument.
            super().__init__(f"{what} {why}")

    def finish(batch, rng):
        batch["wide"] = rng.random((len(batch["id"]), 4000)).astype(jnp.bfloat16)[:, ::-1]
        return batch | {"x64": np.full(len(batch["id"]), jax.config.jax_enable_x64)}

    def run(**options):
        return jl.DataLoader(
            source,
            16,
            epochs=2,
            last_batch="pad",
            shard=(1, 2),
            row_transform=lambda row, rng: row | {"x": rng.random(row["id"] % 4), "s": "text"},
            collate=jl.pad_to(3),
            **options,
        )

    expected = list(run(transform=finish))
    last = expected[-1][0]["wide"]

    def fail_at_last(batch, rng):
        if np.array_equal((batch := finish(batch, rng))["wide"], last):
            raise Awkward("no", "good")
        return batch

    with iter(run()) as batches:
        next(batches)
        state = batches.get_state()
    batches, got = iter(run(transform=fail_at_last, processes=True, workers=1)), []
    batches.set_state(state)
    with pytest.raises(RuntimeError, match=r"(?s)Awkward: no good.*in fail_at_last"):
        got.extend(batches)
    assert_same(got, expected[1:-1])
    assert got[0][0]["wide"].flags.writeable


@pytest.mark.slow
@pytest.mark.one_stack
def test_a_killed_worker_is_an_error_and_the_next_epoch_replaces_it():
    dataset = dataset_of(lambda row: os.getpid(), 64)
    loader = jl.DataLoader(dataset, 8, epochs=None, processes=True, workers=1)
    with jl.prefetch_to_device(loader, 1) as batches:
        os.kill(killed := int(next(batches)[0]), signal.SIGKILL)
        with pytest.raises(RuntimeError, match=r"worker process died.*signal 9"):
            first(100, batches)
    batches = iter(loader)
    replacement = next(batches)[0]
    assert replacement in workers() - {killed}
    loader.close()
    assert replacement not in workers()
    assert not list(batches)


@pytest.mark.slow
@pytest.mark.one_stack
def test_ctrl_c_during_start_up_ends_the_workers_and_the_iterator_can_go_on(tmp_path):
    def divide(x, rng):
        while not (tmp_path / "interrupted").exists():  # Or the batch might come before Ctrl-C.
            time.sleep(0.01)
        return 2 // x

    before = workers()
    loader = jl.DataLoader(
        [2, 1, 0], 1, shuffle=False, row_transform=divide, processes=True, workers=1
    )
    batches = iter(loader)
    with interrupted(lambda: until(lambda: workers() - before and main_waits_in_next())):
        next(batches)
    assert workers() == before
    (tmp_path / "interrupted").touch()
    assert first(2, batches) == [1, 2]
    with pytest.raises(ZeroDivisionError, match=r"(?s)row 0 of batch 2.*2 // x"):
        next(batches)
    loader.close()
    assert workers() == before


def test_closing_a_prefetcher_ends_workers_that_a_stage_below_waits_for():
    def stuck(row, rng):
        time.sleep(1000)

    others = workers()
    options = {"row_transform": stuck, "collate": list, "processes": True, "workers": 1}
    packed = jl.pack(jl.DataLoader([[1], [2]], 1, **options), 4, 1)
    before = packed.get_state()
    with jl.prefetch_to_device(packed):
        until(lambda: workers() - others)
    until(lambda: workers() == others)
    assert packed.get_state() == before


SCRIPT = """
    import os, sys, threading, time
    import numpy as np
    import jaxlayers as jl

    def work(batch, rng):
        time.sleep(1000 * (batch[0] == 8))
        return os.getpid()

    def read_on():
        threading.main_thread().join()
        print(len([next(batches) for _ in range(7)]))

    options = dict(shuffle=False, transform=work, workers=1, processes=True)
    loader = jl.DataLoader(np.arange(9), 1, **options)
    batches = iter(loader)
    if sys.argv[1] == "outlived by a thread":
        print(next(batches), flush=True)
        sys.stdin.read()
        threading.Thread(target=read_on).start()
    else:
        print([next(batches) for _ in range(8)][0], flush=True)
        time.sleep(1000)
"""


@pytest.mark.slow
@pytest.mark.one_stack
@pytest.mark.parametrize("how", ["SIGHUP", "SIGINT", "SIGKILL", "outlived by a thread"])
def test_a_script_that_is_stopped_leaves_nothing_behind(tmp_path, how):
    # The script has no `__main__` guard, and its worker is left with a batch that never ends.
    (tmp_path / "train.py").write_text(
        "import signal; signal.signal(signal.SIGHUP, signal.SIG_DFL)" + textwrap.dedent(SCRIPT)
    )
    (tmp_path / "temporary").mkdir()
    with subprocess.Popen(
        [sys.executable, tmp_path / "train.py", how],
        env=os.environ | {"PYTHONPATH": str(ROOT), "TMPDIR": str(tmp_path / "temporary")},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as script:
        children = []
        try:
            worker = int(script.stdout.readline())
            children = psutil.Process(script.pid).children(recursive=True)
            assert [child.pid for child in children] == [worker]
            files = [file.path for file in psutil.Process(script.pid).open_files()]
            assert not [path for path in files if path.startswith("/dev/shm")]
            if how.startswith("SIG"):
                os.killpg(script.pid, getattr(signal, how))
            # The worker holds the pipes too, so these close only when both processes have ended.
            output, errors = script.communicate(timeout=2 * PATIENCE)
        except BaseException:
            for process in (script, *children):
                with contextlib.suppress(psutil.Error):
                    process.kill()
            raise
    assert not list((tmp_path / "temporary").iterdir())
    if how == "SIGINT":
        assert errors.count("Traceback") == 1
        assert errors.endswith("KeyboardInterrupt\n")
    else:
        assert (output, errors) == ("" if how.startswith("SIG") else "7\n", "")
