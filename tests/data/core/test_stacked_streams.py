"""Stacks of streams: their state and shard, their threads, and what all of them take in."""

import itertools
import json
import threading
from collections import UserDict
from concurrent.futures import ThreadPoolExecutor
from types import MappingProxyType

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxlayers as jl
from tests.data.helpers import (
    PATIENCE,
    Rows,
    assert_same,
    assert_threads_end,
    first,
    joined,
    until,
)
from tests.subprocesses import run_python

SOURCE = np.arange(23, dtype=np.int32)


def stacked(batches, stages):
    """A stage is a size to rebatch to, or None for a prefetcher."""
    for size in stages:
        batches = jl.prefetch_to_device(batches) if size is None else jl.rebatch(batches, size)
    return iter(batches)


def drop_some(batch, rng):
    return batch[rng.random(len(batch)) < 0.6]


@given(st.lists(st.none() | st.integers(1, 12), max_size=3), st.integers(1, 9), st.booleans())
def test_any_stack_resumes_at_every_point(stages, batch_size, uneven):
    def loader():
        transform = drop_some if uneven else None
        return jl.DataLoader(SOURCE, batch_size, epochs=2, last_batch="keep", transform=transform)

    batches = stacked(loader(), stages)
    assert isinstance(batches, jl.Stream)
    states, expected = [batches.get_state()], []
    for batch in batches:
        expected.append(np.asarray(batch))
        states.append(batches.get_state())
    assert_same(joined(expected), joined(loader()))
    for done, state in list(enumerate(json.loads(json.dumps(states))))[:: len(states) // 8 + 1]:
        for resumed in (stacked(loader(), stages), batches):
            resumed.set_state(state)
            assert resumed.get_state() == state
            assert_same(list(resumed), expected[done:])


@pytest.mark.parametrize("last_batch", ["drop", "keep", "pad"])
def test_rebatch_resumes_at_its_end(last_batch):
    batches = jl.rebatch(jl.DataLoader(SOURCE, 10), 7, last_batch=last_batch)
    first(2, batches)
    state, rest = batches.get_state(), list(batches)
    assert len(rest) == (last_batch != "drop")
    batches.set_state(batches.get_state())
    assert not list(batches)
    batches.set_state(state)
    assert_same(list(batches), rest)


@pytest.mark.parametrize("stages", [[3], [3, None], [None, 3]])
def test_a_stack_keeps_the_shard_and_refuses_a_state_of_other_shards(stages):
    def stack(count, **options):
        return stacked(jl.DataLoader(SOURCE, 8, shard=(count - 1, count), **options), stages)

    two, four = stack(2), stack(4)
    assert two.shard == (1, 2)
    next(two)
    with pytest.raises(ValueError, match="shards=2 but this rebatch has shards=4"):
        four.set_state(two.get_state())
    with pytest.raises(ValueError, match="seed=1"):
        four.set_state(stack(4, seed=1).get_state())
    assert_same(list(four), list(stack(4)))


def test_a_state_from_a_shard_with_other_rows_is_refused():
    def shard(index):
        loader = jl.DataLoader(
            SOURCE, 10, shuffle=False, shard=(index, 2), transform=lambda x, _: x[x != 0]
        )
        return jl.rebatch(loader, 3)

    zero, one = shard(0), shard(1)
    next(zero)
    one.set_state(zero.get_state())
    with pytest.raises(ValueError, match="batch of 4 rows, but that batch now has 5"):
        next(one)


@pytest.mark.parametrize("stages", [[2], [2, None], [None, 2]])
def test_a_stack_with_no_state_names_the_reason_and_goes_on(stages):
    queue = jl.RebatchingQueue(30)
    queue.enqueue_many(SOURCE)
    queue.close()
    for source, reason in ((queue.batches(5), "A queue gives"), ([SOURCE], "list_iterator has no")):
        batches = stacked(source, stages)
        for call in (batches.get_state, lambda b=batches: b.set_state(b.get_state())):
            with pytest.raises(TypeError, match=reason):
                call()
        assert_same(joined(batches), SOURCE)


@pytest.mark.parametrize("stages", [[2], [None], [2, None]])
@pytest.mark.parametrize("base", [object, jl.Stream])
def test_an_iterator_need_not_implement_its_state(stages, base):
    class Once(base):
        def __init__(self):
            self.batches = iter([SOURCE])

        def __iter__(self):
            return self

        def __next__(self):
            return next(self.batches)

        def get_state(self, *_):
            raise NotImplementedError("no way back")

        set_state = close = get_state

    batches = stacked(Once(), stages)
    with pytest.raises(NotImplementedError, match="no way back"):
        batches.get_state()
    assert_same(joined(batches), SOURCE)


def test_a_state_that_came_too_late_is_not_passed_off_as_an_earlier_one():
    class Late(jl.Stream):
        started = False

        def __next__(self):
            self.started = True
            return SOURCE

        def get_state(self):
            if not self.started:
                raise NotImplementedError
            return "after the first batch"

        set_state = close = None

    batches = jl.rebatch(Late(), 2)
    next(batches)
    with pytest.raises(TypeError, match="gave no state when it was read"):
        batches.get_state()


@pytest.mark.parametrize("stages", [[2], [None], [2, None]])
@pytest.mark.parametrize("epochs", [1, None])
def test_a_stack_knows_whether_it_ends(stages, epochs):
    with stacked(jl.DataLoader(SOURCE, 4, epochs=epochs), stages) as batches:
        assert batches.endless == (epochs is None)


def test_closing_the_top_ends_all_threads_but_no_iterator_of_the_users():
    below = iter(jl.DataLoader(np.arange(10_000), 10))
    with jl.prefetch_to_device(jl.rebatch(below, 7), 1) as batches:
        next(batches)
    assert_threads_end()
    assert len(next(below)) == 10
    below.close()


def test_a_stream_of_the_users_may_refill_one_buffer():
    class Counting(jl.Stream):
        shard = (1, 2)

        def __init__(self):
            self.buffer, self.state = np.zeros(1, np.int32), {"next": 0}

        def __next__(self):
            self.buffer[:] = self.state["next"]
            self.state["next"] += 1
            return self.buffer

        def get_state(self):
            return self.state

        def set_state(self, state):
            self.state = dict(state)

        def close(self):
            pass

    with jl.prefetch_to_device(Counting(), 4) as batches:
        assert joined(first(3, batches)).tolist() == [0, 1, 2]
        assert (batches.get_state()["source"], batches.shard) == ({"next": 3}, (1, 2))


@pytest.mark.parametrize("stages", [[], [None], [7], [7, None]])
def test_threads_may_share_an_iterator(stages):
    batches = stacked(jl.DataLoader(Rows(2000), 10, workers=2), stages)
    with ThreadPoolExecutor(3) as pool:
        shares = [pool.submit(list, batches) for _ in range(3)]
        rows = joined([batch for share in shares for batch in share.result(PATIENCE)])
    assert sorted(rows) == list(range(2000))


def test_moving_an_iterator_under_its_prefetcher_is_an_error():
    below = iter(jl.DataLoader(SOURCE, 2))
    batches = jl.prefetch_to_device(below)
    next(below)
    with pytest.raises(RuntimeError, match="moved while it was being prefetched"):
        next(batches)


@pytest.mark.slow
def test_a_forked_child_gets_an_error_or_its_batches():
    done = run_python("""
        import os, signal, threading, warnings
        import numpy as np, jaxlayers as jl

        warnings.simplefilter("ignore")
        def loader(workers):
            return jl.DataLoader(np.arange(100_000), 10, workers=workers)

        queue, unstarted = jl.RebatchingQueue(4), iter(loader(2))
        started = [
            iter(loader(0)), iter(loader(2)), jl.rebatch(loader(2), 10),
            jl.prefetch_to_device(loader(2)),
        ]
        for batches in started:
            next(batches)
        inside = threading.Barrier(2)
        started.append(jl.rebatch(iter(lambda: (inside.wait(), inside.wait()), None), 1))
        threading.Thread(target=next, args=started[-1:], daemon=True).start()
        inside.wait()
        if not (child := os.fork()):
            signal.alarm(60)
            calls = [lambda b=b: len(list(b)) for b in [unstarted, *started]]
            for call in [*calls, lambda: queue.enqueue(1), lambda: queue.dequeue(1), queue.close]:
                try:
                    print(call(), flush=True)
                except RuntimeError as error:
                    print("fork" in str(error), flush=True)
            os._exit(0)
        print(os.waitpid(child, 0)[1], len(list(started[1])))
    """)
    assert done.stdout.split() == ["10000", "9999", *["True"] * 7, "0", "9999"]


@pytest.mark.parametrize("wrap", [iter, jl.prefetch_to_device, lambda x: jl.rebatch(x, 2)])
def test_workers_have_the_callers_settings(wrap):
    seen = set()

    def transform(batch, rng):
        device, precision = jnp.ones(1).device, jax.config.jax_default_matmul_precision
        seen.add((device, precision, np.geterr()["divide"]))
        return np.asarray(jnp.asarray(batch))

    ids, device = np.arange(4) + 2**40, jax.devices()[3]
    with (
        jax.enable_x64(),
        jax.default_device(device),
        jax.default_matmul_precision("highest"),
        np.errstate(divide="raise"),
    ):
        rows = joined(wrap(jl.DataLoader(ids, 2, shuffle=False, workers=2, transform=transform)))
    assert rows.tolist() == ids.tolist()
    assert seen == {(device, "highest", "raise")}


def test_workers_have_the_callers_mesh_and_may_start_while_it_traces():
    mesh = jax.make_mesh((2,), ("data",))
    loader = jl.DataLoader(SOURCE, 2, transform=lambda x, _: jax.device_put(x, jax.P("data")))
    with jax.set_mesh(mesh):
        assert {x.sharding for x in loader} == {jax.NamedSharding(mesh, jax.P("data"))}
    assert jax.jit(lambda: next(iter(jl.DataLoader(SOURCE, 23))).sum())() == SOURCE.sum()


def through_a_queue(batches):
    queue = jl.RebatchingQueue(100)
    for batch in batches:
        queue.enqueue_many(batch)
    queue.close()
    return queue.batches(1)


def through_a_transform(batches):
    batches = iter(batches)
    return jl.DataLoader(np.arange(3), 1, workers=1, transform=lambda *_: next(batches))


WAYS_IN = [jl.prefetch_to_device, lambda x: jl.rebatch(x, 1), through_a_queue, through_a_transform]


class Tokens(dict):
    pass


@pytest.mark.parametrize("kind", [UserDict, Tokens, MappingProxyType])
@pytest.mark.parametrize("way_in", WAYS_IN)
def test_any_mapping_is_opened_and_copied(way_in, kind):
    def refill():
        buffer = np.zeros(1, np.int32)
        for step in range(3):
            buffer[:] = step
            yield kind({"text": kind({"ids": buffer})})

    ids = [batch["text"]["ids"] for batch in list(way_in(refill()))]
    assert [x.tolist() for x in ids] == [[0], [1], [2]]
    assert isinstance(ids[0], jax.Array) == (way_in is jl.prefetch_to_device)


def test_a_mapping_keeps_its_class_in_the_loader_and_takes_a_sharding_by_key():
    loader = jl.DataLoader(SOURCE, 2, transform=lambda x, _: UserDict(ids=x))
    assert type(loader.peek()) is UserDict
    device = jax.devices()[2]
    assert next(jl.prefetch_to_device(loader, sharding={"ids": device}))["ids"].device == device


@pytest.mark.parametrize("way_in", WAYS_IN)
def test_masked_values_are_never_data(way_in):
    clean = np.ma.masked_equal(np.float32([1]), -999)
    assert [batch["x"].tolist() for batch in way_in([{"x": clean}] * 3)] == [[1]] * 3
    with pytest.raises(ValueError, match="masked array"):
        list(way_in([{"x": np.ma.masked_equal([-999.0], -999)}] * 3))


def test_a_masked_row_is_named():
    records = np.ma.masked_array(np.zeros(2, "i4,f4"), [(0, 0), (0, 1)])
    for value in (np.ma.masked, records):
        with pytest.raises(ValueError, match=r"example\['x'\] is a masked array"):
            jl.RebatchingQueue(1).enqueue({"x": value})


@pytest.mark.parametrize(
    "wrap",
    [lambda x: x, lambda x: jl.rebatch(x, 4), lambda x: (batch for batch in x)],
    ids=["itself", "rebatched", "in a generator"],
)
def test_by_default_one_batch_leaves_a_queue_ahead_of_time(wrap):
    queue = jl.RebatchingQueue(400)
    queue.enqueue_many(np.arange(400))
    with jl.prefetch_to_device(wrap(queue.batches(4))) as batches:
        for handed_out in range(20):
            until(lambda: "1 ready" in repr(batches))
            assert len(queue) == 400 - 4 * (handed_out + 1)
            next(batches)


@pytest.mark.parametrize(
    ("wrap", "ahead"),
    [(lambda x: itertools.chain([np.arange(4)] * 3, x), 1), (jl.prefetch_to_device, 2)],
    ids=["after other batches", "prefetched twice"],
)
def test_a_queue_is_noticed_late_or_further_down(wrap, ahead):
    queue = jl.RebatchingQueue(4000)
    queue.enqueue_many(np.arange(4000))
    with jl.prefetch_to_device(wrap(queue.batches(4))) as batches:
        first(10, batches)
        for _ in range(20):
            handed_out = int(next(batches)[-1]) + 1
            until(lambda end=handed_out + 4 * ahead: len(queue) == 4000 - end)


def test_a_queues_batch_goes_to_the_device_with_no_further_copy(monkeypatch):
    queue, left = jl.RebatchingQueue(4), []
    queue.enqueue_many(np.ones((4, 1 << 18), np.float32))
    queue.close()
    batches = queue.batches(4)
    take = type(batches).__next__
    monkeypatch.setattr(type(batches), "__next__", lambda s: left.append(take(s)) or left[-1])
    (batch,) = jl.prefetch_to_device(batches)
    assert batch.unsafe_buffer_pointer() == left[0].ctypes.data


def test_stop_iteration_in_the_prefetchers_transform_is_an_error():
    scales = iter([1, 2])
    with pytest.raises(RuntimeError, match="transform raised StopIteration"):
        list(jl.prefetch_to_device(range(5), transform=lambda batch: batch * next(scales)))


@pytest.mark.parametrize(("platform", "all_are_put"), [("cpu", False), ("gpu", True)])
def test_small_batches_go_through_jit_on_a_cpu_only(monkeypatch, platform, all_are_put):
    calls, device_put = [], jax.device_put

    def spy(*arguments):
        calls.append(threading.current_thread())
        return device_put(*arguments)

    monkeypatch.setattr(jax, "default_backend", lambda: platform)
    monkeypatch.setattr(jax, "device_put", spy)
    assert len(list(jl.prefetch_to_device([SOURCE] * 50))) == 50
    assert (len(calls) == 50) == all_are_put
