"""The notebooks, and what re-running or interrupting a cell does, in a real kernel."""

import textwrap

import pytest
from jupyter_client import KernelManager
from nbclient import NotebookClient
from nbformat import read

from tests.subprocesses import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.one_stack]


@pytest.fixture(autouse=True)
def _kernel_imports_the_checkout(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_notebook_runs_and_draws(path, tmp_path):
    def pictures(notebook):
        outputs = (output for cell in notebook.cells for output in cell.get("outputs", []))
        return sum("image/png" in output.get("data", {}) for output in outputs)

    notebook = read(path, as_version=4)
    committed = pictures(notebook)
    NotebookClient(notebook).execute(cwd=tmp_path)
    assert pictures(notebook) == committed > 0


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
        import threading
        import jax, numpy as np, jaxlayers as jl

        step = jax.jit(jax.grad(lambda x: jl.memory_loss(lambda x: (x**2, 2 * x), x)))
        loader = jl.DataLoader(np.ones(64, "f4"), 8, epochs=None, workers=2)
        before = set(threading.enumerate())

        def new_threads():
            # A thread that XLA owns shows as a dummy once it has called back.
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
        # One that lands in the callback comes wrapped in an error of JAX's.
        assert "KeyboardInterrupt" in kernel.run(cell)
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
