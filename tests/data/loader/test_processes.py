"""Workers that are processes. Each start imports JAX, so one run checks several things."""

import contextlib
import dataclasses
import glob
import os
import signal
import subprocess
import sys
import textwrap
import threading
import time

import jax
import jax.numpy as jnp
import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import jaxlayers as jl
from tests.data.helpers import assert_same, first, interrupted, main_waits_in_next, until
from tests.subprocesses import ROOT


def workers():
    found = []
    for child in psutil.Process().children():
        with contextlib.suppress(psutil.Error):
            found += [child] * ("--process-name" in child.cmdline())
    return found


def shared_files(pid):
    return glob.glob(f"/dev/shm/jaxlayers-{pid}-*") + glob.glob(f"/dev/shm/sem.loky-{pid}-*")


@pytest.fixture(autouse=True)
def nothing_is_left():
    yield
    until(lambda: not workers() and not glob.glob(f"/dev/shm/jaxlayers-{os.getpid()}-*"))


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
    batches, got = iter(run(transform=fail_at_last, processes=True, workers=2)), []
    batches.set_state(state)
    with pytest.raises(RuntimeError, match=r"(?s)Awkward: no good.*in fail_at_last"):
        got.extend(batches)
    assert_same(got, expected[1:-1])
    assert got[0][0]["wide"].flags.writeable


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_dataset_is_shared_and_a_killed_worker_is_an_error(tmp_path):
    np.save(tmp_path / "x.npy", np.ones((64, 1000)))

    class Dataset:
        def __init__(self):
            self.table = np.arange(64 * 2000).reshape(64, 2000)[:, ::2]
            self.mapped = np.load(tmp_path / "x.npy", mmap_mode="r")

        def __len__(self):
            return 64

        def __getitem__(self, row):
            with open("/proc/self/maps") as maps:
                spans = [line.split()[0].split("-") for line in maps if "/jaxlayers-" in line]
            address = self.table.ctypes.data
            return {
                "x": self.table[row] + self.mapped[row],
                "pid": os.getpid(),
                "shared": any(int(low, 16) <= address < int(high, 16) for low, high in spans),
                "mapped": isinstance(self.mapped, np.memmap),
                "platforms": jax.config.jax_platforms + os.environ["CUDA_VISIBLE_DEVICES"],
            }

    dataset = Dataset()
    loader = jl.DataLoader(dataset, 8, shuffle=False, epochs=None, processes=True, workers=1)
    with jl.prefetch_to_device(loader, 1) as batches:
        batch = next(batches)
        np.testing.assert_array_equal(batch["x"], dataset.table[:8] + 1)
        assert batch["shared"].all()
        assert batch["mapped"].all()
        assert set(batch["platforms"]) == {"cpu"}
        (worker,) = workers()
        assert worker.pid == batch["pid"][0]
        worker.kill()
        with pytest.raises(RuntimeError, match="worker process died"):
            first(100, batches)


def test_ctrl_c_ends_the_workers_and_the_run_can_go_on_to_an_exception(tmp_path):
    def divide(x, rng):
        while not (tmp_path / "interrupted").exists():  # Or the batch might come before Ctrl-C.
            time.sleep(0.01)
        return 2 // x

    loader = jl.DataLoader(
        [2, 1, 0], 1, shuffle=False, row_transform=divide, processes=True, workers=1
    )
    batches = iter(loader)
    with interrupted(lambda: until(lambda: workers() and main_waits_in_next())):
        next(batches)
    until(lambda: not workers())
    (tmp_path / "interrupted").touch()
    assert first(2, batches) == [1, 2]
    with pytest.raises(ZeroDivisionError, match=r"(?s)row 0 of batch 2.*2 // x"):
        next(batches)


FACTOR = 1


def test_a_class_of_a_script_stays_a_pytree_and_keeps_its_globals(monkeypatch):
    @jax.tree_util.register_dataclass
    @dataclasses.dataclass
    class Example:
        x: np.ndarray
        unit: str = dataclasses.field(default="m", metadata={"static": True})

        def scaled(self):
            return FACTOR * self.x

    options = {
        "row_transform": lambda x, rng: Example(x + 1, "cm"),
        "processes": True,
        "workers": 1,
    }
    (batch,) = jl.DataLoader(np.arange(2), 2, shuffle=False, **options)
    monkeypatch.setitem(globals(), "FACTOR", 10)
    assert (batch.scaled().tolist(), batch.unit) == ([10, 20], "cm")


def test_closing_a_prefetcher_ends_workers_that_a_stage_below_waits_for():
    def stuck(row, rng):
        time.sleep(1000)

    options = {"row_transform": stuck, "collate": list, "processes": True, "workers": 1}
    packed = jl.pack(jl.DataLoader([[1], [2]], 1, **options), 4, 1)
    before = packed.get_state()
    with jl.prefetch_to_device(packed):
        until(workers)
    until(lambda: not workers())
    assert packed.get_state() == before


def test_what_cannot_be_sent_is_named():
    lock = threading.Lock()
    loader = jl.DataLoader(np.arange(4), 2, transform=lambda x, rng: lock and x, processes=True)
    with pytest.raises(TypeError, match=r"processes=True sends.*lock"):
        list(loader)


SCRIPT = """
    import os, sys, threading, time
    import numpy as np
    import jaxlayers as jl

    def work(batch, rng):
        time.sleep(1000 * batch[0])
        return os.getpid()

    options = dict(shuffle=False, transform=work, workers=1, read_ahead=1, processes=True)
    batches = iter(jl.DataLoader(np.arange(9), 1, **options))
    print(next(batches), flush=True)
    if sys.argv[1] == "outlived by a thread":
        sys.stdin.read()
        threading.Thread(target=list, args=[batches]).start()
    else:
        time.sleep(1000)
"""


@pytest.mark.parametrize("how", ["Ctrl-C", "killed", "outlived by a thread"])
def test_a_script_that_is_stopped_leaves_nothing_behind(tmp_path, how):
    # It has no `__main__` guard, and its worker is in the middle of a batch.
    (tmp_path / "train.py").write_text(textwrap.dedent(SCRIPT))
    with subprocess.Popen(
        [sys.executable, tmp_path / "train.py", how],
        env=os.environ | {"PYTHONPATH": str(ROOT)},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as script:
        try:
            worker = int(script.stdout.readline())
            children = psutil.Process(script.pid).children()
            assert worker in [child.pid for child in children]
            assert shared_files(script.pid) or sys.platform != "linux"
            if how == "killed":
                script.kill()
            elif how == "Ctrl-C":
                os.killpg(script.pid, signal.SIGINT)
            # The children hold the pipes too, so these close only when all have ended.
            _, errors = script.communicate(timeout=60)
        except BaseException:
            os.killpg(script.pid, signal.SIGKILL)
            raise
    assert not shared_files(script.pid)
    if how == "Ctrl-C":
        assert errors.count("Traceback") == 1
        assert errors.endswith("KeyboardInterrupt\n")
    elif how != "killed":  # The thread must not take the run for finished.
        assert "RuntimeError: The main thread has ended" in errors
