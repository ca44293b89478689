"""Indices out of range, and the errors for bad arguments."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify

import jaxlayers as jl
from tests.subprocesses import run_python

X = np.array([10, 20, 30], np.float32)
IDS = np.array([[0, -1], [3, 2]], np.int32)
MESSAGE = r"indices\[0, 1\] is -1, outside \[0, 3\)"


@pytest.mark.parametrize(
    ("options", "rows", "gradient"),
    [
        ({}, [[10, np.nan], [np.nan, 30]], [1, 0, 8]),
        ({"mode": "fill"}, [[10, 0], [0, 30]], [1, 0, 8]),
        ({"mode": "fill", "fill_value": -np.inf}, [[10, -np.inf], [-np.inf, 30]], [1, 0, 8]),
        ({"mode": "fill", "fill_value": np.nan}, [[10, np.nan], [np.nan, 30]], [1, 0, 8]),
        ({"mode": "clip"}, [[10, 10], [30, 30]], [3, 0, 12]),
    ],
)
@pytest.mark.parametrize("forward_mode", [False, True])
def test_traced_indices(implementation, options, rows, gradient, forward_mode):
    cotangent = jnp.array([[1.0, 2], [4, 8]])
    shared = {"implementation": implementation, "mode": options.get("mode")}

    @jax.jit
    def run(x, ids):
        take = functools.partial(jl.batch_reindex, forward_mode=forward_mode, **shared | options)
        out, pull_back = jax.vjp(lambda x: take(x, ids), x)
        return out, pull_back(cotangent)[0], jl.segment_sum(cotangent, ids, 3, **shared)

    np.testing.assert_equal(jax.device_get(run(X, IDS)), (rows, gradient, gradient))


@pytest.mark.parametrize("dtype", [np.int32, np.uint8, np.bool_, np.complex64])
def test_default_fill_is_that_of_take(dtype):
    x, ids = X.astype(dtype), np.array([1, 7])
    np.testing.assert_array_equal(jax.jit(jl.batch_reindex)(x, ids), jnp.take(x, ids))


@pytest.mark.parametrize("mode", [None, "raise"])
@pytest.mark.parametrize("convert", [np.asarray, jnp.asarray, np.ndarray.tolist])
def test_known_indices_raise(mode, convert):
    ids = convert(IDS)
    with pytest.raises(IndexError, match=MESSAGE):
        jl.batch_reindex(X, ids, mode=mode)
    with pytest.raises(IndexError, match=MESSAGE):
        jax.jit(lambda x: jl.batch_reindex(x, ids, mode=mode))(X)
    with pytest.raises(IndexError, match=r"segment_ids\[0, 1\] is -1"):
        jl.segment_sum(jnp.ones((2, 2)), ids, 3, mode=mode)


@pytest.mark.parametrize("dtype", [f"{kind}{size}" for kind in "iu" for size in (1, 2, 4, 8)])
def test_ids_of_every_integer_dtype(dtype, x64):
    x, limits = np.arange(300.0), np.iinfo(dtype)
    ids = np.array([limits.max, 5, limits.min], dtype)
    wanted = {
        "fill": [i if 0 <= i < 300 else 0 for i in ids.tolist()],
        "clip": [min(max(i, 0), 299) for i in ids.tolist()],
        "wrap": [i % 300 for i in ids.tolist()],
    }

    def look_up(ids):
        edges = jl.Edges(ids, [0, 1, 2], 300, 3)
        return [
            {mode: jl.batch_reindex(x, ids, mode=mode) for mode in wanted},
            {mode: jl.gather_sum(x, edges, mode=mode) for mode in wanted},
        ]

    for rows in look_up(ids) + jax.jit(look_up)(ids):
        assert jax.tree.map(lambda row: row.tolist(), rows) == wanted
    assert jl.segment_sum(np.ones(1), ids[1:2]).tolist() == [0, 0, 0, 0, 0, 1]


def test_a_64_bit_index_is_reported_whole():
    with pytest.raises(IndexError, match=r"indices\[0\] is 4294967297"):
        jl.batch_reindex(X, np.array([2**32 + 1]))


def raising(x, ids):
    return jl.batch_reindex(x, ids, mode="raise")


@pytest.mark.parametrize(
    "function",
    [
        raising,
        jax.grad(lambda x, ids: raising(x, ids).sum()),
        jax.grad(jax.remat(lambda x, ids: (raising(x, ids) ** 2).sum())),
    ],
)
def test_raise_at_run_time(function):
    function = jax.jit(function)
    with pytest.raises(Exception, match=MESSAGE):
        function(X, IDS).block_until_ready()
    assert np.isfinite(function(X, IDS % 3)).all()


def test_raise_under_vmap_only_for_a_bad_index():
    mapped = jax.jit(jax.vmap(raising, (None, 0)))
    np.testing.assert_array_equal(mapped(X, IDS % 3), X[IDS % 3])
    with pytest.raises(Exception, match=r"indices\[1\] is -1"):
        mapped(X, IDS).block_until_ready()


@pytest.mark.slow
def test_raise_on_a_mesh_hangs_no_device():
    done = run_python("""
        import jax, jax.numpy as jnp, jaxlayers as jl
        from jax.sharding import AxisType, PartitionSpec as P
        jax.config.update("jax_platforms", "cpu")
        jax.config.update("jax_num_cpu_devices", 4)

        def total(ids):
            return jl.batch_reindex(jnp.arange(8.0), ids, mode="raise").sum()

        manual = jax.shard_map(lambda ids: jax.lax.psum(total(ids), "d"), out_specs=P())
        for kind, function in [("Auto", total), ("Explicit", total), ("Explicit", manual)]:
            with jax.set_mesh(jax.make_mesh((4,), ("d",), (AxisType[kind],))):
                ids = jax.device_put(jnp.arange(8), P("d"))
                try:
                    jax.jit(function)(ids + 1).block_until_ready()
                except Exception as error:
                    print("is 8, outside [0, 8)" in str(error), jax.jit(function)(ids))
    """)
    assert done.stdout.splitlines() == ["True 28.0"] * 3


@pytest.mark.slow
@pytest.mark.parametrize("bad", [-1, 3])
@pytest.mark.parametrize(("mode", "flagged"), [(None, True), ("fill", False), ("clip", False)])
def test_checkify(mode, flagged, bad):
    def take(x, ids):
        return jl.batch_reindex(x, ids, mode=mode).sum()

    def add(x, ids):
        return jl.segment_sum(x, ids, 3, mode=mode)

    for function in (take, jax.jit(take), jax.grad(take), add):
        checked = jax.jit(checkify.checkify(function, checkify.index_checks))
        assert checked(X, jnp.array([0, 1, 2]))[0].get() is None
        assert (checked(X, jnp.array([0, bad, 2]))[0].get() is not None) == flagged


@pytest.mark.parametrize(
    ("x", "ids", "options", "error", "message"),
    [
        (X, [0.0], {}, TypeError, "must be integers, got float64"),
        (X, [True], {}, TypeError, "got bool; use jnp.nonzero"),
        (X, [0], {"mode": "edge"}, ValueError, "mode must be .* got 'edge'"),
        (X, [0], {"axis": 1}, ValueError, r"x has shape \(3,\), and so no axis 1"),
        ([1.0, 2.0], [0], {}, ValueError, "A list counts as a pytree"),
        ({"a": X, "b": X[:2]}, [0], {}, ValueError, r"x\['b'\] has size 2 .* x\['a'\] has 3"),
        ({"a": np.array(["s"])}, [0], {}, TypeError, r"x\['a'\] must be an array"),
        (np.array([2**40]), [0], {}, OverflowError, "do not fit JAX's int32"),
        (X, [0], {"fill_value": 1}, ValueError, "fill_value needs mode='fill'"),
        (X, [0], {"mode": "fill", "fill_value": X}, TypeError, "constant scalar"),
        (IDS, [0], {"mode": "fill", "fill_value": np.nan}, ValueError, "nan does not fit x"),
        (IDS, [0], {"mode": "fill", "fill_value": 0.5}, ValueError, "0.5 does not fit x"),
        (X[:0], [0], {"mode": "clip"}, IndexError, "size 0"),
        (X, [0], {"implementation": "tpu"}, ValueError, "implementation must be"),
    ],
)
def test_bad_arguments_to_batch_reindex(x, ids, options, error, message):
    with pytest.raises(error, match=message):
        jl.batch_reindex(x, ids, **options)


@pytest.mark.parametrize(
    ("data", "ids", "count", "error", "message"),
    [
        (X, [0, 1], 2, ValueError, r"shape \(3,\), which does not hold the shape \(2,\)"),
        (X > 0, [0, 0, 0], 2, TypeError, "must be numbers, got bool"),
        (X, [0, 0, 0], 2.0, TypeError, "num_segments must be a Python int"),
        (X, [0, 0, 0], -1, ValueError, "0 or more"),
        (X, [0, 0, 0], 2**31, ValueError, "needs 64-bit indices"),
    ],
)
def test_bad_arguments_to_segment_sum(data, ids, count, error, message):
    with pytest.raises(error, match=message):
        jl.segment_sum(data, ids, count)


def test_traced_number_of_segments():
    with pytest.raises(TypeError, match="make it a static argument"):
        jax.jit(jl.segment_sum)(X, IDS[0], 3)
