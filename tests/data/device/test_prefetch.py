import threading
import time
import traceback

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxlayers as jl
from tests.data.helpers import (
    PATIENCE,
    Gate,
    Rows,
    assert_same,
    first,
    joined,
    our_threads,
)

# Enough batches of one shape for the prefetcher to change to its faster way of sending them.
MANY = 200


@pytest.fixture
def mesh():
    return jax.make_mesh((8,), ("data",))


def test_gives_what_device_put_gives():
    batch = {
        "float64": np.ones(3),
        "int64": np.array([-(2**31), 2**31 - 1]),
        "uint64": np.uint64([2**32 - 1]),
        "bfloat16": np.ones(2, jnp.bfloat16),
        "strided": np.arange(12, dtype=np.int8).reshape(3, 4).T[::-2],
        "empty": np.ones((0, 2), bool),
        "scalars": (1, 2.5, True, np.float32(3), np.array(4)),
        "jax": jnp.ones(2),
    }
    expected = jax.device_put(batch)
    for result in jl.prefetch_to_device([batch] * 2):
        assert jax.tree.map(jax.typeof, result) == jax.tree.map(jax.typeof, expected)
        assert_same(result, expected)


def test_big_endian():
    (batch,) = jl.prefetch_to_device([(np.arange(3, dtype=">i8"), np.arange(3, dtype=">f4"))])
    assert_same(batch, (np.int32([0, 1, 2]), np.float32([0, 1, 2])))


def test_what_is_no_number_stays_on_the_host():
    host = [
        "a.png",
        np.array(["a"]),
        np.array([b"b"], object),
        np.zeros(1, "M8[s]"),
        np.zeros(1, "m8[s]"),
    ]
    ((x, nothing, rest),) = jl.prefetch_to_device([(np.ones(1), None, host)])
    assert isinstance(x, jax.Array)
    assert nothing is None
    assert list(map(type, rest)) == list(map(type, host))
    assert_same(rest, host)


@pytest.mark.parametrize("size", [None, 1, 3, 20])
def test_a_loaders_batches_arrive_unchanged_and_uncommitted(size):
    rows = np.arange(3 * MANY + 1, dtype=np.int32)
    source = {"id": rows, "name": rows.astype(str), "x": np.float32(rows)}
    options = {"batch_size": 3, "epochs": 2, "last_batch": "keep"}
    batches = list(jl.prefetch_to_device(jl.DataLoader(source, **options), size))
    assert_same(batches, list(jl.DataLoader(source, **options)))
    assert not any(batch["x"].committed for batch in batches)


@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.parametrize("length", [64, 1 << 20])
def test_a_source_may_refill_one_aligned_buffer(sharded, length, mesh):
    memory = np.empty(length + 64, np.uint8)
    buffer = memory[-memory.ctypes.data % 64 :][:length]

    def refill():
        for value in range(40):
            buffer[:] = value
            yield buffer

    sharding = NamedSharding(mesh, P("data")) if sharded else None
    kept = list(jl.prefetch_to_device(refill(), sharding=sharding))
    assert [(np.min(x), np.max(x)) for x in map(np.asarray, kept)] == [(i, i) for i in range(40)]


def test_arrays_that_use_a_loaders_memory_in_place_never_change():
    source = np.arange(64, dtype=np.int32)[:, None].repeat(50_000, axis=1)
    loader = jl.DataLoader(source, 2, shuffle=False, read_ahead=2)
    assert_same(joined(jl.prefetch_to_device(loader, sharding=jax.devices()[0])), source)


def test_batches_may_be_donated():
    step = jax.jit(lambda x: x + 1, donate_argnums=0)
    source = np.arange(MANY * 1024, dtype=np.int32)
    loader = jl.DataLoader(source, 1024, shuffle=False)
    assert_same(joined(map(step, jl.prefetch_to_device(loader))), source + 1)


@pytest.mark.parametrize("value", [2**31, -(2**31) - 1, np.int64(2**40), np.uint64([1, 2**32])])
def test_an_integer_is_never_wrapped(value):
    with pytest.raises(OverflowError, match=r"batch\['id'\] holds -?\d+, which does not fit"):
        next(jl.prefetch_to_device([{"id": value}]))


def test_an_overflow_comes_after_the_batches_before_it():
    ids = np.arange(MANY)
    ids[101] = 2**40
    batches = jl.prefetch_to_device(jl.DataLoader({"id": ids}, 1, shuffle=False))
    assert joined(first(101, batches))["id"].tolist() == list(range(101))
    with pytest.raises(OverflowError, match=r"^batch\['id'\]"):
        next(batches)


def test_follows_the_callers_x64_and_default_device():
    device = jax.devices()[3]
    with jax.enable_x64(), jax.default_device(device):
        batches = jl.prefetch_to_device([np.array([2**40])] * MANY, start=False)
    batches = list(batches)
    assert {(x.dtype.name, x.device, np.asarray(x)[0]) for x in batches} == {
        ("int64", device, 2**40)
    }


@pytest.mark.parametrize(
    ("flag", "value"),
    [
        ("jax_disable_jit", True),
        ("jax_debug_nans", True),
        ("jax_transfer_guard_host_to_device", "disallow"),
    ],
)
def test_debugging_flags_do_not_disturb_it(flag, value, mesh):
    before = getattr(jax.config, flag)
    jax.config.update(flag, value)
    try:
        for sharding in (None, NamedSharding(mesh, P())):
            batches = list(jl.prefetch_to_device([np.float32([np.nan])] * MANY, sharding=sharding))
            assert all(isinstance(batch, jax.Array) for batch in batches)
    finally:
        jax.config.update(flag, before)


def test_shardings(mesh):
    x = np.arange(16, dtype=np.int32)
    batch = {"a": (x, jnp.asarray(x), 3, "text"), "b": x, "c": x, "d": x}
    rows = NamedSharding(mesh, P("data"))
    device = jax.devices()[5]
    with jax.set_mesh(mesh):
        batches = jl.prefetch_to_device(
            [batch], sharding={"a": rows, "b": device, "c": P("data"), "d": None}
        )
    (result,) = batches
    assert result["a"][0].sharding == result["a"][1].sharding == result["c"].sharding == rows
    assert result["a"][2].sharding == NamedSharding(mesh, P())
    assert result["b"].device == device
    assert not result["d"].committed
    assert_same(result, {**batch, "a": (x, x, np.int32(3), "text")})


def test_a_batch_that_does_not_suit_its_sharding(mesh):
    rows = NamedSharding(mesh, P("data"))
    with pytest.raises(ValueError, match=r"While sending batch\['x'\]"):
        next(jl.prefetch_to_device([{"x": np.ones(9)}], sharding=rows))
    with pytest.raises(ValueError, match="pytree prefix of the batch"):
        next(jl.prefetch_to_device([{"x": np.ones(8)}], sharding={"y": rows}))


def test_takes_a_torch_loader_as_it_is():
    torch = pytest.importorskip("torch")
    rows = [(torch.full((2,), i, dtype=torch.bfloat16), i, f"{i}.png") for i in range(4)]
    batches = jl.prefetch_to_device(torch.utils.data.DataLoader(rows, 2))
    assert len(batches) == 2
    x, y, names = list(batches)[1]
    assert isinstance(x, jax.Array)
    assert_same((x, y), (np.array([[2, 2], [3, 3]], jnp.bfloat16), np.int32([2, 3])))
    assert names == ("2.png", "3.png")


def test_the_transform_runs_in_the_consumer_with_a_key_for_each_batch():
    def transform(batch, key):
        assert isinstance(batch, jax.Array)
        assert threading.current_thread() is threading.main_thread()
        return jax.random.key_data(key)

    key = jax.random.key(7)
    expected = [jax.random.key_data(jax.random.fold_in(key, number)) for number in range(4)]
    assert_same(list(jl.prefetch_to_device(range(4), transform=transform, key=key)), expected)
    loader = jl.DataLoader(np.ones(2), 1)
    epochs = [list(jl.prefetch_to_device(loader, transform=transform, key=key)) for _ in range(2)]
    assert_same(epochs, [expected[:2], expected[2:]])
    assert list(jl.prefetch_to_device(range(3), transform=jnp.negative)) == [0, -1, -2]


@pytest.mark.parametrize("size", [1, 2, 5])
def test_reads_as_far_ahead_as_asked(size):
    source = Rows(100)
    batches = jl.prefetch_to_device(source, size)
    for handed_out in range(10):
        source.wait_for_reads(handed_out + size)
        assert len(source.read) == handed_out + size
        next(batches)


def test_by_default_two_large_batches_or_many_small_ones_are_ahead():
    small, large = Rows(100), Rows(100)
    with (
        jl.prefetch_to_device(small),
        jl.prefetch_to_device(np.ones(5 << 20, "i1") for _ in large) as batches,
    ):
        small.wait_for_reads(32)
        for handed_out in range(5):
            large.wait_for_reads(handed_out + 2)
            assert len(large.read) == handed_out + 2
            next(batches)


def test_the_length_of_an_iterable_whose_iterator_has_none():
    class Regrouped:
        def __len__(self):
            return 3

        def __iter__(self):
            return jl.rebatch(jl.DataLoader(np.arange(6), 3), 2)

    with jl.prefetch_to_device(Regrouped()) as batches:
        next(batches)
        with pytest.raises(ValueError, match="of rebatch"):
            batches.set_state(batches.get_state() | {"source": {}})
        assert len(batches) == len(list(batches)) == 2


def test_a_delayed_start():
    source = Rows(3)
    batches = jl.prefetch_to_device(source, start=False)
    assert not our_threads()
    assert "not started" in repr(batches)
    assert list(batches) == source.read == [0, 1, 2]
    assert "closed, 3 batches handed out" in repr(batches)


@pytest.mark.parametrize(
    "wrap", [lambda rows: rows, lambda rows: jl.DataLoader(rows, 1, shuffle=False)]
)
def test_a_ready_batch_is_not_held_back(wrap):
    gate = Gate(3)
    with jl.prefetch_to_device(wrap(Rows(9, gate))) as batches:
        assert [batch.item() for batch in first(3, batches)] == [0, 1, 2]
        gate.opened.set()


def test_an_error_comes_with_its_traceback_after_the_batches_before_it():
    def broken_source():
        yield from range(3)
        raise IndexError("bad record")

    batches = jl.prefetch_to_device(broken_source(), 10)
    assert first(3, batches) == [0, 1, 2]
    with pytest.raises(IndexError, match="bad record") as caught:
        next(batches)
    assert traceback.extract_tb(caught.tb)[-1].name == "broken_source"
    assert not list(batches)


def test_stats_count_only_the_waiting(monkeypatch):
    spent, seen, asked = [100], [], threading.Event()

    def clock():
        now = sum(spent)
        if 9 in spent and threading.current_thread() is threading.main_thread():
            asked.set()  # The third `next` has begun to wait.
        return now

    def the_last_row_takes_4(row):
        if row == 2:
            assert asked.wait(PATIENCE)
            spent.append(4)

    monkeypatch.setattr(time, "perf_counter", clock)
    source = Rows(3, the_last_row_takes_4)
    batches = jl.prefetch_to_device(source, 3, transform=lambda _: spent.append(1))
    assert batches.stats == (0, 0, 0)
    spent.append(50)  # Such as compiling, before the first `next`.
    seen += first(2, batches)
    assert batches.stats == (2, 0, 0)
    spent.append(9)  # A training step.
    next(batches)
    assert batches.stats == (3, 4, 4 / (3 + 9 + 4))


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("stage", [iter, lambda x: jl.rebatch(x, 1), lambda x: (y for y in x)])
def test_stats_say_where_the_time_went(monkeypatch, stage, workers):
    here = threading.local()  # Each thread has a clock of its own, which only `spend` moves.

    def spend(seconds, result=None):
        here.now = getattr(here, "now", 0) + seconds
        return result

    put = jax.device_put
    monkeypatch.setattr(time, "perf_counter", lambda: spend(0) or here.now)
    monkeypatch.setattr(jax, "device_put", lambda x, device: spend(100, put(x, device)))
    source = Rows(3, lambda row: spend(1))
    loader = jl.DataLoader(source, 1, transform=lambda x, _: spend(10, x + 0j), workers=workers)
    options = {"sharding": jax.devices()[0], "transform": lambda x: spend(1000, x)}
    with jl.prefetch_to_device(stage(loader), **options) as batches:
        assert len(list(batches)) == 3
    stats = batches.stats
    assert (stats.read_seconds, stats.transform_seconds) == (3, 3030)
    assert stats.transfer_seconds == 300
    assert stats.startup_seconds >= 100
    assert "read_seconds=3, transform_seconds=3.03e+03, transfer_seconds=300" in repr(stats)


def test_a_loader_with_more_batches_than_len_can_count():
    with jl.prefetch_to_device(jl.DataLoader(np.arange(100), 10, epochs=2**63)) as batches:
        assert next(batches).shape == (10,)
        assert "DataLoader iterator at epoch 0, batch 1" in repr(batches)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"size": 0}, ValueError, "size must be at least 1"),
        ({"size": 10**9}, ValueError, "size must be at most 1,000,000"),
        ({"sharding": "cpu"}, TypeError, "sharding must be a device"),
        ({"sharding": P("data")}, ValueError, "needs a mesh"),
        ({"transform": 1}, TypeError, "must be a function"),
        ({"key": np.zeros(2, np.uint32)}, ValueError, "only used by transform"),
        ({"iterable": {"x": np.ones(2)}}, TypeError, "got a dict"),
    ],
)
def test_bad_options_fail_at_once(options, error, message):
    with pytest.raises(error, match=message):
        jl.prefetch_to_device(**{"iterable": [1], **options})
