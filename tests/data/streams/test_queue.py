import collections
import contextlib
import copy
import pickle
import threading
import traceback
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxlayers import QueueClosed, RebatchingQueue, prefetch_to_device, rebatch
from tests.data.helpers import (
    PATIENCE,
    assert_same,
    assert_threads_end,
    interrupted,
    until,
    waiting_in_next,
)


def until_a_producer_waits(queue):
    """For a producer that fills the queue and has rows left."""
    until(lambda: len(queue) == queue.capacity)
    queue.enqueue_many([])  # It gets its turn only once that producer waits.


@contextlib.contextmanager
def threads_for(queue):
    with ThreadPoolExecutor(16) as pool:
        try:
            yield pool
        finally:
            queue.close()


@settings(max_examples=100)
@given(st.integers(1, 8), st.lists(st.tuples(st.booleans(), st.integers(1, 12)), max_size=30))
def test_behaves_like_a_bounded_deque(capacity, calls):
    queue, model = RebatchingQueue(capacity), collections.deque()
    limit, made = capacity, 0
    for is_put, n in calls:
        if is_put:
            fits = max(0, min(n, limit - len(model)))
            with contextlib.nullcontext() if fits == n else pytest.raises(TimeoutError) as raised:
                queue.enqueue_many(np.arange(made, made + n), timeout=0)
            assert fits == n or raised.value.enqueued == fits
            model.extend(range(made, made + fits))
            made += n
        elif n <= len(model):
            assert queue.dequeue(n, timeout=0).tolist() == [model.popleft() for _ in range(n)]
            limit = capacity
        else:
            with pytest.raises(TimeoutError, match=f"Only {len(model)} of {n} rows"):
                queue.dequeue(n, timeout=0)
            limit = max(limit, n)
        assert len(queue) == len(model)


def test_rows_are_copied_on_the_way_in_and_out():
    queue, row = RebatchingQueue(2), np.zeros(3)
    kept = []
    for i in range(5):
        row[:] = i
        queue.enqueue({"x": row})
        row[:] = -1
        kept.append(queue.dequeue(1)["x"])
    np.testing.assert_array_equal(np.concatenate(kept), np.arange(5.0).repeat(3).reshape(5, 3))


def test_python_numbers_take_the_declared_dtype():
    like = (jax.ShapeDtypeStruct((), jnp.bfloat16), np.float32(0), np.uint8(0), False, "")
    queue = RebatchingQueue(2, example_like=like)
    queue.enqueue((0.5, 2, 255, True, "text"))
    batch = queue.dequeue(1)
    assert [str(x.dtype) for x in batch] == ["bfloat16", "float32", "uint8", "bool", "object"]
    assert [x.item() for x in batch] == [0.5, 2, 255, True, "text"]


def test_lists_of_python_numbers_take_the_declared_dtype():
    queue = RebatchingQueue(4, example_like=(np.float32(0), np.zeros(1, np.uint8)))
    queue.enqueue_many(([1, 2], [[0], [255]]))
    for rows in (([1e39], [[0]]), ([0], [[256]]), ([0], [[0.5]]), (["1"], [[0]])):
        with pytest.raises(TypeError, match="has dtype"):
            queue.enqueue_many(rows)
    queue.close()
    assert_same(queue.dequeue(4), (np.float32([1, 2]), np.uint8([[0], [255]])))


def test_a_none_in_a_row_is_a_missing_value():
    like = {"x": np.zeros(2, jnp.bfloat16), "t": np.datetime64(0, "s"), "n": 0, "unused": None}
    queue = RebatchingQueue(4, example_like=like)
    queue.enqueue(like | {"x": None, "t": None})
    with pytest.raises(ValueError, match=r"example\['n'\] holds a null, which int64"):
        queue.enqueue(like | {"n": None})
    with pytest.raises(ValueError, match="structure"):
        queue.enqueue(like | {"x": None, "n": (1, 2)})
    with pytest.raises(ValueError, match="at least one array"):
        RebatchingQueue(1, example_like=0.0).enqueue(None)
    queue.close()
    batch = queue.dequeue(4)
    assert (batch["x"].dtype, np.isnan(batch["x"]).tolist()) == (jnp.bfloat16, [[True, True]])
    assert np.isnat(batch["t"]).tolist() == [True]


X = np.zeros(2, np.float16)


@pytest.mark.parametrize("declared", [False, True])
@pytest.mark.parametrize(
    ("method", "rows", "error", "message"),
    [
        ("enqueue", {"x": X}, ValueError, "structure"),
        ("enqueue", {"x": X[:1], "y": 1}, ValueError, r"row\['x'\] has shape \(1,\).*\(2,\)"),
        ("enqueue", {"x": np.zeros(2), "y": 1}, TypeError, r"\['x'\] has dtype float64.*float16"),
        ("enqueue", {"x": X, "y": 1.5}, TypeError, r"row\['y'\] has dtype float64"),
        ("enqueue", {"x": X, "y": 256}, TypeError, r"row\['y'\] has dtype int64.*uint8"),
        ("enqueue", {}, ValueError, "at least one array"),
        ("enqueue_many", {"x": X[None], "y": 1}, ValueError, r"batch\['y'\] is a scalar"),
        ("enqueue_many", {"x": X[None], "y": X}, ValueError, r"\['y'\] has 2 rows but .* has 1"),
    ],
)
def test_a_mismatch_names_the_leaf_and_harms_nothing(declared, method, rows, error, message):
    good = {"x": X + 1, "y": np.uint8(1)}
    queue = RebatchingQueue(4, example_like=good if declared else None)
    if not declared:
        queue.enqueue(good)
    with pytest.raises(error, match=message):
        getattr(queue, method)(rows)
    queue.enqueue(good)
    queue.close()
    np.testing.assert_array_equal(queue.dequeue(4)["x"], np.ones((2 - declared, 2)))


def test_bad_arguments():
    with pytest.raises(ValueError, match="capacity must be at least 1"):
        RebatchingQueue(0)
    queue = RebatchingQueue(1, example_like=np.float16(0))
    with pytest.raises(TypeError, match="has dtype float64"):
        queue.enqueue(1e6)
    with pytest.raises(ValueError, match="n must be at least 1"):
        queue.dequeue(-1)
    with pytest.raises(ValueError, match="timeout must be"):
        queue.dequeue(1, timeout=-1)
    with pytest.raises(TypeError, match="exception instance"):
        queue.close(ValueError)
    assert not queue.closed


def test_both_sides_may_exceed_the_capacity():
    queue = RebatchingQueue(3)
    with threads_for(queue) as pool:
        producer = pool.submit(queue.enqueue_many, np.arange(100))
        batches = [queue.dequeue(n, PATIENCE) for n in (40, 1, 2, 57)]
        producer.result(PATIENCE)
    np.testing.assert_array_equal(np.concatenate(batches), np.arange(100))


def test_one_free_row_releases_a_producer_of_one_row():
    queue = RebatchingQueue(100)
    with threads_for(queue) as pool:
        producer = pool.submit(queue.enqueue_many, np.arange(101))
        until_a_producer_waits(queue)
        queue.dequeue(1)
        producer.result(PATIENCE)
    assert len(queue) == queue.capacity == 100


def test_a_small_dequeue_does_not_strand_a_large_one():
    queue = RebatchingQueue(2)
    with threads_for(queue) as pool:
        large = pool.submit(queue.dequeue, 10)
        queue.enqueue_many(np.arange(3), PATIENCE)  # The third fits only once `large` waits.
        assert queue.dequeue(1) == 0
        queue.enqueue_many(np.arange(3, 11), PATIENCE)
        np.testing.assert_array_equal(large.result(PATIENCE), np.arange(1, 11))


def test_close_turns_a_waiting_producer_away_and_lets_consumers_drain():
    queue = RebatchingQueue(3)
    with threads_for(queue) as pool:
        producer = pool.submit(queue.enqueue_many, np.arange(5))
        until_a_producer_waits(queue)
        queue.close()
        error = producer.exception(PATIENCE)
    assert (type(error), error.enqueued) == (QueueClosed, 3)
    queue.close(ValueError("too late"))
    assert [queue.dequeue(2).tolist() for _ in range(2)] == [[0, 1], [2]]
    for call in (lambda: queue.dequeue(1), lambda: queue.enqueue(1)):
        with pytest.raises(QueueClosed):
            call()


@pytest.mark.parametrize("error", [OSError("disk gone"), QueueClosed("another queue")], ids=repr)
def test_every_waiting_consumer_gets_the_error_and_its_traceback(error):
    queue = RebatchingQueue(4)

    def produce():
        raise error

    with threads_for(queue) as pool:
        consumers = [pool.submit(list, queue.batches(2)) for _ in range(2)]
        until(lambda: len(waiting_in_next()) == 2)
        queue.close(pool.submit(produce).exception())
        assert [consumer.exception(PATIENCE) for consumer in consumers] == [error, error]
    assert "in produce" in "".join(traceback.format_exception(error))
    with pytest.raises(QueueClosed) as raised:
        queue.enqueue(1)
    assert raised.value.__cause__ is error


@pytest.mark.parametrize("declared", [False, True])
def test_a_list_of_strings_in_one_row_is_a_pytree_and_says_so_once(declared):
    row = {"id": 1, "words": ["a", "b"]}

    def queue_of(row):
        queue = RebatchingQueue(3, example_like=row if declared else None)
        for _ in range(3):
            queue.enqueue(row)
        return queue

    with pytest.warns(UserWarning, match=r"\['words'\] is a list of strings.*np\.array") as told:
        queue = queue_of(row)
    assert [warning.filename for warning in told] == [__file__]
    assert [x.tolist() for x in queue.dequeue(3)["words"]] == [["a"] * 3, ["b"] * 3]
    assert [x.tolist() for x in queue_of(("a", "b")).dequeue(3)] == [["a"] * 3, ["b"] * 3]
    queue = queue_of(row | {"words": np.array(row["words"])})
    with pytest.raises(ValueError, match="structure"):
        queue.enqueue(row)
    assert queue.dequeue(3)["words"].tolist() == [["a", "b"]] * 3


def test_a_stop_iteration_does_not_pass_for_the_end():
    queue = RebatchingQueue(1)
    queue.close(StopIteration())
    with pytest.raises(RuntimeError, match="closed with a StopIteration"):
        list(queue.batches(1))


def test_ctrl_c_loses_no_row_and_leaves_the_iterator_working():
    queue = RebatchingQueue(3)
    with interrupted(lambda: until_a_producer_waits(queue)) as raised:
        queue.enqueue_many(np.arange(5))
    assert raised.value.enqueued == 3
    batches = queue.batches(5)
    with interrupted(lambda: queue.enqueue(3, PATIENCE)):  # It fits only once `next` waits.
        next(batches)
    queue.enqueue(4, timeout=0)
    np.testing.assert_array_equal(next(batches), np.arange(5))


@pytest.mark.parametrize("patient", [False, True], ids=["time-outs", "no time-outs"])
@pytest.mark.parametrize("capacity", [1, 7, 64])
def test_every_accepted_row_comes_out_once_in_its_producers_order(capacity, patient):
    queue, enough = RebatchingQueue(capacity), threading.Event()

    def timeout(rng):
        return None if patient else rng.choice([0, 1e-4, 1e-3])

    def produce(who):
        rng, sent = np.random.default_rng(who), 0
        while True:
            n = int(rng.integers(1, 40))
            numbers = np.arange(sent, sent + n)
            rows = {"who": np.full(n, who), "number": np.outer(numbers, np.ones(600, int))}
            try:
                if n < 5:
                    queue.enqueue(jax.tree.map(lambda leaf: leaf[0], rows), timeout(rng))
                else:
                    queue.enqueue_many(rows, timeout(rng))
                sent += 1 if n < 5 else n
            except TimeoutError as error:
                sent += error.enqueued
            except QueueClosed as error:
                return sent + error.enqueued
            if sent > 1000:
                enough.set()

    def consume(seed):
        rng, batches = np.random.default_rng(seed), []
        with contextlib.suppress(QueueClosed):
            while True:
                n = int(rng.integers(1, 90))
                with contextlib.suppress(TimeoutError):
                    batches.append(queue.dequeue(n, timeout(rng)))
                    assert len(batches[-1]["who"]) == n or queue.closed
        return batches

    with threads_for(queue) as pool:
        producers = [pool.submit(produce, who) for who in range(4)]
        consumers = [pool.submit(consume, seed) for seed in range(10, 13)]
        assert enough.wait(PATIENCE)
    seen = collections.defaultdict(list)
    for batches in filter(None, (consumer.result() for consumer in consumers)):
        rows = jax.tree.map(lambda *leaves: np.concatenate(leaves), *batches)
        assert (rows["number"] == rows["number"][:, :1]).all()
        for who in range(4):
            numbers = rows["number"][rows["who"] == who, 0]
            assert (np.diff(numbers) > 0).all()
            seen[who].extend(numbers)
    for who, producer in enumerate(producers):
        assert sorted(seen[who]) == list(range(producer.result()))


def test_memory_follows_the_rows_held_not_the_capacity():
    queue, block = RebatchingQueue(10**12), np.zeros((100, 1000), np.uint8)
    tracemalloc.start()
    try:
        for _ in range(200):
            queue.enqueue_many(block)
            queue.dequeue(60), queue.dequeue(40)
        assert tracemalloc.get_traced_memory()[1] < 5 * block.nbytes
    finally:
        tracemalloc.stop()


def test_repr():
    queue = RebatchingQueue(2000)
    assert repr(queue) == "<RebatchingQueue: 0 of 2,000 rows, open>"
    queue.enqueue((X, 1))
    queue.close(OSError("gone"))
    assert repr(queue) == (
        "<RebatchingQueue: 1 of 2,000 rows of (float16[2], int64[]), closed by OSError('gone')>"
    )


def test_a_closed_prefetcher_takes_no_rows_from_its_successor():
    queue, waiting = RebatchingQueue(8), threading.Event()

    def batches():
        waiting.set()
        yield from queue.batches(2)

    with prefetch_to_device(batches()):
        assert waiting.wait(PATIENCE)
    assert_threads_end()
    queue.enqueue_many(np.arange(2))
    assert queue.dequeue(2, timeout=0).tolist() == [0, 1]


@pytest.mark.parametrize("held", [0, 3])
def test_a_closed_prefetcher_leaves_a_rebatch_with_its_rows(held):
    queue = RebatchingQueue(1)
    batches = rebatch(queue.batches(3), 6)
    with prefetch_to_device(batches):
        # Two rows fit only while a consumer waits for more.
        queue.enqueue_many(np.arange(held + 2), PATIENCE)
    assert_threads_end()
    queue.enqueue(held + 2, PATIENCE)
    queue.close()
    assert [batch.tolist() for batch in batches] == [list(range(held + 3))]


def test_batches_time_out_and_then_go_on_with_every_row():
    queue = RebatchingQueue(2)
    batches = queue.batches(3, timeout=0.01)
    queue.enqueue_many(np.arange(2))
    with pytest.raises(TimeoutError, match="Only 2 of 3 rows"):
        next(batches)
    queue.enqueue(2)
    assert next(batches).tolist() == [0, 1, 2]
    with pytest.raises(ValueError, match="timeout must be"):
        queue.batches(3, timeout=-1)


@pytest.mark.parametrize("duplicate", [pickle.dumps, copy.copy])
def test_a_queue_that_is_pickled_names_the_remedy(duplicate):
    with pytest.raises(TypeError, match=r"cannot be pickled.*multiprocessing\.Queue"):
        duplicate(RebatchingQueue(2))
