"""Worker processes last as long as their loader, and leave nothing behind however they end."""

import contextlib
import gc
import os
import signal
import subprocess
import sys
import textwrap
import time

import jax
import jax.numpy as jnp
import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import jaxlayers as jl
from tests.data.helpers import (
    PATIENCE,
    assert_same,
    first,
    interrupted,
    main_waits_in_next,
    until,
)
from tests.data.loader.processes.helpers import dataset_of, workers
from tests.subprocesses import ROOT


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


@pytest.mark.slow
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


def test_stats_count_the_time_in_the_workers(shared):
    with jl.prefetch_to_device(shared.reading(lambda row: time.sleep(0.01) or row)) as batches:
        assert len(list(batches)) == 2
    assert batches.stats.read_seconds >= 0.04
    assert batches.stats._asdict()["startup_seconds"] == batches.stats.startup_seconds >= 0.02
    assert batches.stats.transfer_seconds > 0 == batches.stats.transform_seconds


@pytest.mark.slow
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

    marker = __file__ + ".stuck"

    def work(batch, rng):
        if batch[0] == 8:
            os.mkdir(marker)
            time.sleep(1000)
        return os.getpid()

    def read_until_stuck(count):
        pids = [next(batches) for _ in range(count)]
        while not os.path.exists(marker):
            time.sleep(0.01)
        return pids

    def read_on():
        threading.main_thread().join()
        print(len(read_until_stuck(7)))

    # With more read-ahead, the worker could be given batch 8 before an earlier one.
    options = dict(shuffle=False, transform=work, workers=1, read_ahead=1, processes=True)
    loader = jl.DataLoader(np.arange(9), 1, **options)
    batches = iter(loader)
    if sys.argv[1] == "outlived by a thread":
        print(next(batches), flush=True)
        sys.stdin.read()
        threading.Thread(target=read_on).start()
    else:
        print(read_until_stuck(8)[0], flush=True)
        time.sleep(1000)
"""


@pytest.mark.slow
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
