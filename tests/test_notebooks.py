"""Runs the notebooks in a real Jupyter kernel, and reruns and interrupts cells as a user would."""

import os
import re
import sys
import textwrap
import zipfile

import pytest
from jupyter_client import KernelManager
from nbclient import NotebookClient
from nbformat import read
from nbformat.v4 import new_code_cell

from tests.subprocesses import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.one_stack]

FOR_A_GPU = ROOT / "notebooks/8_check_your_gpu.ipynb"
OFFLINE = sorted(set(ROOT.glob("notebooks/*.ipynb")) - {FOR_A_GPU})


@pytest.fixture(autouse=True)
def _kernel_imports_the_checkout(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))


def outputs(notebook):
    return [output for cell in notebook.cells for output in cell.get("outputs", [])]


def pictures(notebook):
    return sum("image/png" in output.get("data", {}) for output in outputs(notebook))


@pytest.mark.parametrize("path", OFFLINE, ids=lambda path: path.stem)
def test_notebook_runs_and_draws(path, tmp_path):
    notebook = read(path, as_version=4)
    committed = pictures(notebook)
    NotebookClient(notebook).execute(cwd=tmp_path)
    assert pictures(notebook) == committed > 0


# The GPU notebook runs this in place of Python. It only prints a pip command, and it runs the real
# benchmark command with one small step and no tests. CI runs the whole command separately.
STAND_IN_FOR_PYTHON = """
import sys

if sys.argv[1:3] == ["-m", "pip"]:
    print("would run pip", *sys.argv[3:])
    sys.exit()
assert sys.argv[1:3] == ["-m", "benchmarks.gpu"]
from benchmarks import gpu, gpu_reindex, gpu_steps

gpu.run_tests = lambda *_: ([{"test": "a test", "outcome": "failure", "why": "a reason"}], False)
gpu_reindex.why_no_torch = lambda: "it is slow to import"
setting = gpu_steps.Setting("float32", ("atomic",), None, small=True)
gpu.plan = lambda *_: [("Steps", "bag", lambda: gpu_steps.measure("bag", setting))]
sys.argv[1:] = [*sys.argv[3:], "--small"]
gpu.main()
"""


def test_the_gpu_notebook_unpacks_a_checkout_and_draws_what_the_command_measured(tmp_path):
    notebook = read(FOR_A_GPU, as_version=4)
    assert not outputs(notebook), "Stored output would pass for the results of a GPU."
    python, archive = tmp_path / "python", tmp_path / "source.zip"
    python.write_text(f"#!{sys.executable}{STAND_IN_FOR_PYTHON}")
    python.chmod(0o755)
    with zipfile.ZipFile(archive, "w") as file:
        file.writestr("top/benchmarks/gpu.py", "")

    settings = f"SOURCE = {str(archive)!r}; import sys; sys.executable = {str(python)!r}"
    other_sources = f"""
        import pytest
        assert fetch({str(ROOT)!r}) == Path({str(ROOT)!r}).resolve()
        pytest.raises(ValueError, fetch, "").match("Set SOURCE")
        pytest.raises(ValueError, fetch, {str(ROOT / "docs")!r}).match("no checkout")
    """
    notebook.cells.insert(2, new_code_cell(settings))
    notebook.cells.append(new_code_cell(textwrap.dedent(other_sources)))
    NotebookClient(notebook).execute(cwd=tmp_path, env=os.environ | {"TMPDIR": str(tmp_path)})

    printed = "".join(output.get("text", "") for output in outputs(notebook))
    assert re.search(r"would run pip install .*/top\[cuda1\d\] jax\[cuda1\d\]>=", printed)
    assert "| bag | float32 | atomic |" in printed
    assert "FAILED a test: a reason" in printed
    assert pictures(notebook) == 1


class Kernel:
    def __init__(self):
        self.manager = KernelManager(ip="127.0.0.1")
        self.manager.start_kernel()
        self.client = self.manager.client()
        self.client.start_channels()
        self.client.wait_for_ready(timeout=120)

    def run(self, cell):
        """Returns the cell's error, if any. Printing "now" interrupts the cell."""

        def watch(message):
            if "now" in message["content"].get("text", ""):
                self.manager.interrupt_kernel()

        code = textwrap.dedent(cell)
        reply = self.client.execute_interactive(
            code, timeout=120, output_hook=watch, stop_on_error=False
        )
        content = reply["content"]
        return f"{content['ename']}: {content['evalue']}" if "ename" in content else None


@pytest.fixture
def kernel():
    kernel = Kernel()
    setup = """
        import threading, time
        import jax, numpy as np, jaxlayers as jl

        step = jax.jit(jax.grad(lambda x: jl.memory_loss(lambda x: (x**2, 2 * x), x)))
        loader = jl.DataLoader(np.ones(64, "f4"), 8, epochs=None, workers=2)
        before = set(threading.enumerate())

        def new_threads():
            # Python lists a thread of XLA's as a dummy thread once it has run a callback.
            threads = set(threading.enumerate()) - before
            return [t for t in threads if not isinstance(t, threading._DummyThread)]

        def assert_none_left():
            for thread in new_threads():
                thread.join(10)
            assert not new_threads()
    """
    assert kernel.run(setup) is None
    yield kernel
    kernel.client.stop_channels()
    kernel.manager.shutdown_kernel(now=True)


def test_rerunning_a_cell_leaves_no_thread(kernel):
    for _ in range(5):
        assert kernel.run("batches = jl.prefetch_to_device(loader); step(next(batches))") is None
    assert kernel.run("assert new_threads(); del batches; assert_none_left()") is None


def test_interrupting_training_leaves_no_thread(kernel):
    cell = """
        for number, batch in enumerate(jl.prefetch_to_device(loader)):
            step(batch).block_until_ready()
            if number % 50_000 == 3:  # Python drops an interrupt that lands in a finalizer.
                print("now", flush=True)
    """
    for _ in range(5):
        # An interrupt that arrives during the callback is wrapped in one of JAX's errors.
        assert "KeyboardInterrupt" in kernel.run(cell)
    # A notebook keeps the last traceback, with its frames. `next` clears its own frame, unless the
    # interrupt lands on its very first line, so the last interrupt is aimed further inside.
    cell = """
        def stall(batch):
            print("now", flush=True)
            while True:
                time.sleep(0.01)

        for batch in jl.prefetch_to_device(loader, transform=stall):
            pass
    """
    assert kernel.run(cell).startswith("KeyboardInterrupt")
    assert kernel.run("assert_none_left(); assert step(np.ones(8, 'f4')).sum() == 2") is None


def test_interrupting_a_wait_loses_nothing(kernel):
    cell = """
        queue = jl.RebatchingQueue(8)
        queue.enqueue(0)
        batches = jl.prefetch_to_device(queue.batches(2))
        print("now", flush=True)
        next(batches)
    """
    assert kernel.run(cell).startswith("KeyboardInterrupt")
    assert kernel.run("queue.enqueue(1); assert next(batches).tolist() == [0, 1]") is None
    assert kernel.run("queue.close(); del batches; assert_none_left()") is None


def test_dropping_a_prefetcher_that_waits_on_a_queue_leaves_no_thread(kernel):
    cell = "queue = jl.RebatchingQueue(8); batches = jl.prefetch_to_device(queue.batches(2))"
    for _ in range(3):
        assert kernel.run(cell) is None
    assert kernel.run("del batches; assert_none_left()") is None
