import gc
import itertools
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import jaxlayers as jl
from tests.data.helpers import (
    PATIENCE,
    Gate,
    Rows,
    assert_threads_end,
    first,
    interrupted,
    main_waits_in_next,
    our_threads,
    until,
)
from tests.subprocesses import run_python


def loader(rows, **options):
    return jl.DataLoader(rows, 1, shuffle=False, **options)


@pytest.fixture(
    params=[
        lambda rows: iter(loader(rows)),
        lambda rows: jl.prefetch_to_device(loader(rows)),
        lambda rows: jl.prefetch_to_device(iter(rows), 2),
        lambda rows: jl.prefetch_to_device(batch for batch in loader(rows)),
        lambda rows: jl.prefetch_to_device(jl.rebatch(loader(rows), 1)),
        lambda rows: jl.rebatch(loader(rows), 1),
    ],
    ids=[
        "loader",
        "prefetched loader",
        "prefetched iterator",
        "prefetched wrapped loader",
        "prefetched rebatch",
        "rebatch",
    ],
)
def iterate(request):
    return request.param


@pytest.fixture
def no_collector():
    """Turns off the garbage collector, so that a reference cycle shows as a leak."""
    gc.disable()
    yield
    gc.enable()


@pytest.mark.usefixtures("no_collector")
def test_abandoned_iterators_leave_no_thread_and_no_memory(iterate):
    sources = weakref.WeakSet()
    for _ in range(200):
        source = Rows(1000)
        sources.add(source)
        for _ in iterate(source):
            break
    del source
    assert_threads_end()
    assert not sources


def test_no_thread_outlasts_the_last_batch(iterate):
    batches = iterate(Rows(5))
    assert len(list(batches)) == 5
    assert_threads_end()


@pytest.mark.usefixtures("no_collector")
def test_no_thread_outlasts_an_error(iterate):
    batches = iterate(Rows(50, lambda row: 1 / (row - 2)))
    with pytest.raises(ZeroDivisionError):
        list(batches)
    assert_threads_end()


@pytest.mark.usefixtures("no_collector")
@pytest.mark.parametrize("wrap", [iter, jl.prefetch_to_device])
def test_close_frees_the_read_ahead(wrap):
    made = []

    class Payload:
        def __init__(self, batch, rng):
            made.append(weakref.ref(self))

    source = Rows(100)
    batches = wrap(loader(source, transform=Payload, read_ahead=5))
    next(batches)
    source.wait_for_reads(5)
    batches.close()
    assert_threads_end()
    assert not list(batches)
    assert len(made) >= 5
    assert not any(reference() for reference in made)


def test_close_wakes_a_waiting_next_and_abandons_a_blocked_source(iterate):
    gate = Gate(0)
    batches = iterate(Rows(5, gate))
    with ThreadPoolExecutor(1) as consumer:
        result = consumer.submit(list, batches)
        assert gate.reached.wait(PATIENCE)
        batches.close()
        assert result.result(PATIENCE) == []
    assert our_threads()
    gate.opened.set()


def test_close_from_another_thread_in_full_flight(iterate):
    for count in range(1, 30):
        source = Rows(10**6)
        batches = iterate(source)
        with ThreadPoolExecutor(1) as consumer:
            result = consumer.submit(list, batches)
            source.wait_for_reads(count)
            batches.close()
            seen = [batch.item() for batch in result.result(PATIENCE)]
        assert seen == list(range(len(seen)))


def interrupted_in_next(gate, seen):
    """Sends Ctrl-C once the main thread has seen all rows before the gate, and waits for more."""
    return interrupted(
        lambda: until(
            lambda: gate.reached.is_set() and len(seen) == gate.row and main_waits_in_next()
        )
    )


def test_it_still_works_after_ctrl_c(iterate):
    gate = Gate(2)
    batches = iterate(Rows(5, gate))
    seen = first(2, batches)
    with interrupted_in_next(gate, seen):
        next(batches)
    gate.opened.set()
    assert [batch.item() for batch in itertools.chain(seen, batches)] == list(range(5))


@pytest.mark.usefixtures("no_collector")
def test_the_traceback_that_a_notebook_keeps_holds_no_thread(iterate):
    gate, seen = Gate(2), []
    with interrupted_in_next(gate, seen) as kept:
        seen.extend(iterate(Rows(1000, gate)))
    gate.opened.set()
    assert_threads_end()
    assert kept.tb


def test_ctrl_c_in_the_consumers_own_work_loses_no_batch():
    def interrupt_once(batch, *_):
        if batch.item() == 1 and next(calls) == 0:
            raise KeyboardInterrupt
        return batch

    for make in (
        lambda: iter(loader(np.arange(3), workers=0, transform=interrupt_once)),
        lambda: jl.prefetch_to_device(range(3), transform=interrupt_once),
    ):
        calls = itertools.count()
        batches = make()
        next(batches)
        with pytest.raises(KeyboardInterrupt):
            next(batches)
        assert [batch.item() for batch in batches] == [1, 2]


LIVE_AT_EXIT = """
    import itertools, sys, threading
    import jax, numpy as np
    import jaxlayers as jl

    def blocked(*_):
        reached.release()
        threading.Event().wait()

    def busy_in_jax():
        square = jax.jit(lambda x: x @ x)
        for value in itertools.count():
            yield square(np.full((300, 300), value, np.float32)).block_until_ready()

    def main():
        global live
        rows = np.ones((4096, 1000))
        live = [
            iter(jl.DataLoader(rows, 8, epochs=None)),
            jl.prefetch_to_device(jl.DataLoader(rows, 8, epochs=None), 10**6),
            jl.prefetch_to_device(busy_in_jax(), 10**6),
        ]
        for batches in live:
            next(batches)
        live.append(jl.prefetch_to_device(map(blocked, [1])))
        live.append(jl.prefetch_to_device(jl.DataLoader(rows, 8, transform=blocked, workers=1)))
        reached.acquire(), reached.acquire()
        full, empty = jl.RebatchingQueue(2), jl.RebatchingQueue(2)
        threading.Thread(target=empty.dequeue, args=(1,), daemon=True).start()
        threading.Thread(target=full.enqueue_many, args=(np.arange(9),), daemon=True).start()
        print(len(live), "are live", full.dequeue(3))
        if sys.argv[1] == "raise":
            raise RuntimeError("in main")

    reached = threading.Semaphore(0)
    main()
"""


@pytest.mark.slow
def test_a_plain_exit_is_quiet():
    done = run_python(LIVE_AT_EXIT, "return", timeout=60)
    assert (done.stdout, done.stderr) == ("5 are live [0 1 2]\n", "")


@pytest.mark.slow
def test_an_exception_in_main_is_all_that_is_heard():
    done = run_python(LIVE_AT_EXIT, "raise", timeout=60, check=False)
    assert done.returncode == 1
    assert done.stderr.startswith("Traceback")
    assert done.stderr.count("Traceback") == 1
    assert done.stderr.endswith("RuntimeError: in main\n")
