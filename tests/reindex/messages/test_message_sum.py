"""`message_sum`: its values, its memory, its errors, and Flax modules as the message function."""

import functools
import os
import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxlayers as jl
from jaxlayers.reindex.messages import loop, primitive
from tests import reference
from tests.reference import normal, uniform_ids
from tests.subprocesses import run_python

pytestmark = pytest.mark.usefixtures("unoptimized")

NODES, COUNT = 12, 30
SENDERS, RECEIVERS = uniform_ids(COUNT, 0, NODES, 1), uniform_ids(COUNT, 0, NODES, 2)
X, DATA, W = normal((NODES, 3)), normal((COUNT, 2), seed=1), normal((2, 3), seed=2)


@pytest.fixture(scope="module")
def edges():
    return jl.Edges(SENDERS, RECEIVERS, NODES, NODES)


def plain_sum(fn, edges, x, y=None, edge_data=None, **_):
    rows = (None if a is None else jnp.asarray(a)[i] for a, i in [(x, SENDERS), (y, RECEIVERS)])
    return jax.ops.segment_sum(fn(*rows, edge_data), RECEIVERS, NODES)


def first(sender, receiver, data):
    return sender


def assert_same_trees(actual, expected):
    close = functools.partial(np.testing.assert_allclose, rtol=2e-4, atol=2e-5, equal_nan=False)
    jax.tree.map(close, actual, expected)


def test_pytrees_go_in_and_come_out_in_batches_of_the_given_size():
    def fn(sender, receiver, data):
        assert receiver is None
        assert data.shape == (7, 2)
        return {"sum": sender["x"] * data[:, :1], "others": (sender["n"], sender["x"] * 1j)}

    shape, counts = (5, 6), np.arange(NODES, dtype=np.int32)
    edges = jl.Edges(SENDERS.reshape(shape), RECEIVERS.reshape(shape), NODES, NODES + 1)
    with jax.numpy_dtype_promotion("standard"):
        nodes, data = {"x": X, "n": counts}, DATA.reshape(*shape, 2)
        out = jax.jit(lambda: jl.message_sum(fn, edges, nodes, edge_data=data, batch_size=7))()
    rows = {"sum": X[SENDERS] * DATA[:, :1], "others": (counts[SENDERS], X[SENDERS] * 1j)}
    expected = jax.tree.map(lambda x: reference.segment_sum(x, RECEIVERS, NODES + 1), rows)
    assert_same_trees(out, expected)
    assert out["others"][0].dtype == np.int32


@pytest.mark.parametrize("nodes", [pytest.param(2, marks=pytest.mark.slow), 2000])
def test_half_precision_is_rounded_once_across_batches(nodes):
    ids, x = uniform_ids((2, 3000), 0, 2), np.abs(normal((nodes, 2))).astype(jnp.bfloat16)

    @jax.jit
    def both_ways(x):
        edges = jl.Edges(*ids, nodes, nodes)
        out, pull_back = jax.vjp(lambda x: jl.message_sum(first, edges, x, batch_size=8), x)
        return out, *pull_back(x)

    out, gradient = both_ways(x)
    reference.assert_is_sum(out, x[ids[0]], ids[1], nodes)
    reference.assert_is_sum(gradient, x[ids[1]], ids[0], nodes)


@pytest.mark.parametrize(
    ("nodes", "batch_size"), [pytest.param(2, 4, marks=pytest.mark.slow), (100_000, 30_000)]
)
def test_a_node_with_very_many_edges_gets_an_accurate_sum(nodes, batch_size):
    # Added one by one in float32, this many tenths are off by 5e-4.
    count = 60_000

    @jax.jit
    def both_ways(x, data):
        edges = jl.Edges(np.zeros(count, np.int32), np.ones(count, np.int32), nodes, nodes)

        def layer(x, data):
            return jl.message_sum(
                lambda a, _, b: a * b, edges, x, None, data, batch_size=batch_size
            )

        out, pull_back = jax.vjp(layer, x, data)
        return out, *pull_back(jnp.ones_like(out))

    tenths = np.full(count, 0.1, np.float32)
    out, x_gradient, data_gradient = both_ways(np.ones(nodes, np.float32), tenths)
    np.testing.assert_allclose([out[1], x_gradient[0]], count / 10, rtol=1e-5)
    np.testing.assert_array_equal(data_gradient, np.ones(count))


@pytest.mark.parametrize("dtype", [np.float32, pytest.param(np.float64, marks=pytest.mark.slow)])
def test_rows_of_any_width_are_added_into_a_long_table(dtype):
    nodes, ids = 1000, uniform_ids((2, 300), 0, 1000)
    ids[1, ::3] = 7
    with jax.enable_x64(dtype == np.float64):
        x = [normal((nodes, *row), dtype) for row in [(), (0,), (5, 11)]]
        edges = jl.Edges(*ids, nodes, nodes)
        out = jax.jit(lambda x: jl.message_sum(first, edges, x, None, ids[0], batch_size=128))(x)
    for got, table in zip(out, x, strict=True):
        reference.assert_is_sum(np.asarray(got), table[ids[0]], ids[1], nodes)


@pytest.mark.slow
def test_a_second_eager_gradient_compiles_nothing(edges, caplog):
    def gradient(summed, w, **options):
        def loss(w):
            return summed(lambda a, _, e: jax.nn.relu(a + e @ w), edges, X, None, DATA, **options)

        return jax.grad(lambda w: loss(w).sum())(w)

    with jax.log_compiles():
        gradient(jl.message_sum, W, batch_size=8)
        assert "Compiling" in caplog.text
        caplog.clear()
        again = gradient(jl.message_sum, W + 1, batch_size=8)
        assert "Compiling" not in caplog.text
    assert_same_trees(again, gradient(plain_sum, W + 1))


def test_a_graph_that_fits_one_batch_runs_fn_once(edges):
    def loss(w):
        return jl.message_sum(lambda a, _, e: jnp.tanh(a + e @ w), edges, X, None, DATA).sum()

    program = jax.jit(jax.value_and_grad(loss)).lower(W).compile().as_text()
    assert len(re.findall(r" tanh\(", program)) == 1


@pytest.mark.parametrize(
    "mix",
    [
        lambda x: x - x.mean(0, keepdims=True),
        lambda x: x / jnp.linalg.norm(x),
        lambda x: jax.nn.softmax(x, axis=0),
        lambda x: jax.nn.standardize(x.T).T,
        lambda x: x @ (x.T @ x),
        lambda x: jax.nn.relu(x.cumsum(0)),
        lambda x: jnp.sort(x, 0),
        jax.remat(lambda x: x[::-1]),
        lambda x: x / jax.ops.segment_sum(x, x[:, 0].astype(int), 5)[x[:, 0].astype(int)],
        lambda x: jl.segment_softmax(x, x[:, 0].astype(int), 5),
    ],
)
def test_a_function_that_combines_edges_is_refused(edges, mix):
    with pytest.raises(ValueError, match="must treat each edge by itself"):
        jax.eval_shape(lambda x: jl.message_sum(lambda a, *_: mix(a), edges, x), X)


@pytest.mark.parametrize("batch_size", [1, 3, 8])
def test_a_function_may_combine_the_features_of_an_edge(edges, batch_size):
    def fn(x, *_):
        jax.debug.print("{}", x.mean())
        x = jax.nn.softmax(x.T, axis=0).T.cumsum(1)[:, ::-1] * jnp.asarray(W).sum()
        x = jax.lax.map(lambda row: row / row.sum(), jnp.sort(x))
        x = jnp.zeros((len(x) + 5, 3)).at[: len(x)].set(x)[: len(x)]
        x = jax.lax.cond((x < 0).any(), jnp.abs, lambda x: x, x)
        return jnp.einsum("ei,ej->eij", x, x).reshape(-1, 3).sum(1).reshape(-1, 3)

    layer = functools.partial(jl.message_sum, fn, edges, batch_size=batch_size)
    assert jax.eval_shape(layer, X).shape == X.shape


def test_rows_of_a_large_table_reach_fn_bit_for_bit():
    x = np.zeros((20_000, 64), np.float32)
    x[:NODES, :3], x[:NODES, 3:7] = X, [-0.0, np.nan, -np.inf, 0.0]

    def bits(sender, *_):
        return jax.lax.bitcast_convert_type(sender, np.int32)

    edges = jl.Edges(SENDERS, np.arange(COUNT), len(x), COUNT)
    np.testing.assert_array_equal(jl.message_sum(bits, edges, x), x[SENDERS].view(np.int32))


def test_dropped_edges_read_no_nan_from_a_large_table():
    x = np.full((2, 100_000, 3), np.nan, np.float32)
    x[:, 5:7] = X[:4].reshape(2, 2, 3)
    senders, receivers = np.int32([[[0, 5, 6], [6, -1, 0]], [[-1, 0, 1], [0, 0, -1]]])

    def loss(w, x, senders, receivers):
        edges = jl.Edges(senders, receivers, len(x), 2)
        return jl.message_sum(lambda a, *_: a * w, edges, x, batch_size=2, mode="fill").sum()

    gradients = jax.jit(jax.vmap(jax.grad(loss), (None, 0, 0, 0)))(1.0, x, senders, receivers)
    assert_same_trees(gradients, np.float32([X[:2].sum(), X[3].sum()]))


@pytest.mark.slow
def test_a_third_derivative_with_custom_rules_and_loops_in_fn(edges):
    @jax.custom_vjp
    def damped(x):
        return x

    damped.defvjp(lambda x: (x, None), lambda _, cotangent: (cotangent / 2,))

    def third(summed, w):
        def fn(w, sender, receiver, data):
            gate = jax.lax.fori_loop(0, 2, lambda _, h: jnp.sin(h), data @ w)
            return damped(jax.nn.softplus(sender)) * jax.remat(jnp.multiply)(gate, receiver)

        def energy(w, x):
            return jnp.sin(summed(functools.partial(fn, w), edges, x, x, DATA, batch_size=8)).sum()

        second = jax.grad(lambda w: (jax.grad(energy, 1)(w, X) ** 2).mean())
        return jax.grad(lambda w: jnp.sin(second(w)).sum())(w)

    assert_same_trees(
        *(jax.jit(third, static_argnums=0)(f, W) for f in (jl.message_sum, plain_sum))
    )


def test_a_second_derivative_holds_nothing_for_each_edge_or_batch():
    nodes, width, count = 500, 8, 200_000

    def loss(w, x, edges):
        def energy(x):
            out = jl.message_sum(lambda a, b, _: jnp.tanh(a @ w) * b, edges, x, x, batch_size=256)
            return jnp.sin(out).sum()

        return (jax.grad(energy)(x) ** 2).sum()

    ids = jax.ShapeDtypeStruct((count,), np.int32)
    edges = jax.eval_shape(lambda ids: jl.Edges(ids, ids, nodes, nodes), ids)
    lowered = jax.jit(jax.grad(loss)).lower(normal((width, width)), normal((nodes, width)), edges)
    arrays = re.findall(r"tensor<([\dx]+)xf32>", lowered.as_text())
    assert 0 < max(np.prod([*map(int, shape.split("x"))]) for shape in arrays) < count / 10


def test_an_accelerator_gets_a_few_large_batches():
    nodes, count = 250_000, 4_000_000
    ids = jax.ShapeDtypeStruct((count,), np.int32)
    edges = jax.eval_shape(lambda ids: jl.Edges(ids, ids, nodes, nodes), ids)
    layer = jax.jit(lambda x, edges: jl.message_sum(lambda a, b, _: a * b, edges, x, x))
    traced = layer.trace(jax.ShapeDtypeStruct((nodes, 64), np.float32), edges)
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    largest = max(int(k) * int(n) for k, n in re.findall(r"tensor<(\d+)x(\d+)x64xf32>", text))
    assert count / 16 < largest < count / 2


@pytest.mark.slow
def test_the_program_for_an_accelerator_gives_the_same_gradient():
    # No public call runs an accelerator's loop on a CPU, so this test calls the loop itself.
    count, nodes = 70_000, 7
    senders, receivers = uniform_ids((2, count), -1, nodes)
    edges = jl.Edges(senders, receivers, nodes, nodes)

    def loss(w, x, data):
        fn = lambda a, b, e: jnp.sin(a + e @ w) * b  # noqa: E731
        return jl.message_sum(fn, edges, x, x, data, mode="fill").sum()

    arguments = W, X[:nodes], normal((count, 2))
    closed = jax.make_jaxpr(jax.grad(loss, (0, 1, 2)))(*arguments)
    (eqn,) = (e for e in closed.jaxpr.eqns if len(e.outvars) == 4)
    assert eqn.primitive is primitive.message_p
    floats = [normal(var.aval.shape, seed=i) for i, var in enumerate(eqn.invars[2:])]
    loops = (
        functools.partial(loop.run_loop, **eqn.params, backend=name, on_a_cpu=name == "cpu")
        for name in ("xla", "cpu")
    )
    grouped, single = (jax.jit(loop)(senders, receivers, *floats) for loop in loops)
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-2), grouped, single)


@pytest.mark.slow
@pytest.mark.one_stack
def test_the_result_and_gradients_do_not_depend_on_the_number_of_cores():
    if not hasattr(os, "sched_getaffinity") or len(os.sched_getaffinity(0)) < 2:
        pytest.skip("needs two cores and CPU affinity")
    code = """
        import os, sys, zlib
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: int(sys.argv[1])])
        import jax, jaxlayers as jl
        from benchmarks.messages import layer_inputs, layer_program
        results = layer_program("both ends", jl.message_sum)(*layer_inputs(20_000, 64, 40_000))
        print(*(zlib.crc32(x.tobytes()) for x in jax.tree.leaves(results)))
    """
    checksums = run_python(code, 1).stdout.split()
    assert len(checksums) == 4
    assert run_python(code, 2).stdout.split() == checksums


def test_a_graph_of_nothing_but_dropped_edges_has_zero_gradients():
    def loss(w, x, data):
        edges = jl.Edges(SENDERS, np.full(COUNT, -1), NODES, NODES)
        fn = lambda sender, _, data: sender * jnp.sqrt(data @ w)  # noqa: E731
        return jl.message_sum(fn, edges, x, None, data, mode="fill").sum()

    results = jax.jit(jax.value_and_grad(loss, (0, 1, 2)))(W, X, DATA * np.nan)
    assert all((x == 0).all() for x in jax.tree.leaves(results))


def test_no_edges_give_zeros():
    def layer(x):
        return jl.message_sum(first, jl.Edges([], [], NODES, 2), x)

    out, jacobian = jax.jit(lambda x: (layer(x), jax.jacrev(layer)(x)))(X)
    np.testing.assert_array_equal(out, np.zeros((2, 3)))
    assert not jacobian.any()


def test_an_id_out_of_range_raises_if_known_and_gives_nan_if_traced():
    edges, x = jl.Edges([0, 5, 1, 1], [0, 1, 2, 7], 2, 3), np.float32([1, 2])
    with pytest.raises(IndexError, match=r"indices\[1\] is 5"):
        jl.message_sum(first, edges, x)
    out = jax.jit(lambda edges: jl.message_sum(first, edges, x))(edges)
    np.testing.assert_array_equal(out, [1, np.nan, 2])


@pytest.mark.slow
def test_it_exports_for_any_number_of_edges():
    def layer(x, senders, receivers):
        return jl.message_sum(first, jl.Edges(senders, receivers, NODES, NODES), x)

    ids = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n"), np.int32)
    out = jax.export.export(jax.jit(layer))(X, ids, ids).call(X, SENDERS, RECEIVERS)
    reference.assert_is_sum(out, X[SENDERS], RECEIVERS, NODES)


@pytest.mark.parametrize(
    ("change", "error", "text"),
    [
        ({"fn": lambda x, y, e: x.sum(0)}, ValueError, r"shape \(3,\), but fn was given 8 edges"),
        ({"fn": lambda x, y, e: {"m": x.sum()}}, ValueError, r"result\['m'\] has shape \(\)"),
        ({"fn": lambda x, y, e: None}, ValueError, "must return an array"),
        ({"fn": lambda x, y, e: x > 0}, TypeError, "must be numbers, got bool"),
        ({"fn": lambda x: x}, TypeError, r"fn\(x_rows, y_rows, edge_rows\)"),
        ({"fn": lambda x, y, e: x * DATA[:, :1]}, TypeError, "must come in through edge_data"),
        ({"fn": X}, TypeError, "fn must be a function"),
        ({"edges": SENDERS}, TypeError, "edges must be Edges"),
        ({"x": {"h": X[1:]}}, ValueError, r"x\['h'\] has shape \(11, 3\).*num_rows=12"),
        ({"y": DATA}, ValueError, r"y has shape \(30, 2\).*num_segments=12"),
        ({"edge_data": X}, ValueError, r"edge_data has shape \(12, 3\).*\(30,\)"),
        ({"batch_size": 0}, ValueError, "batch_size must be 1 or more"),
        ({"batch_size": 2.5}, TypeError, "batch_size must be a Python int"),
        ({"mode": "ignore"}, ValueError, "mode must be"),
        ({"implementation": "fast"}, ValueError, "implementation must be"),
    ],
)
def test_bad_arguments_are_named(edges, change, error, text):
    with pytest.raises(error, match=text):
        jl.message_sum(**{"fn": first, "edges": edges, "x": X, "batch_size": 8} | change)


def test_a_key_that_all_edges_share_is_refused(edges):
    def noisy(key, sender, *_):
        return sender + jax.random.normal(key, sender.shape)

    for fn in (noisy, jax.jit(noisy)):
        with pytest.raises(ValueError, match="every batch of edges would get the same numbers"):
            jl.message_sum(functools.partial(fn, jax.random.key(0)), edges, X)


def test_a_mutable_array_is_refused(edges):
    calls = jax.new_ref(0)

    def counting(sender, *_):
        calls[...] += 1
        return sender

    with pytest.raises(ValueError, match="must not change state"):
        jl.message_sum(counting, edges, X)


def test_dropout_from_a_key_for_each_edge_has_the_same_mask_in_the_gradient(edges):
    def fn(sender, _, keys):
        return jnp.where(jax.vmap(lambda k: jax.random.bernoulli(k, 0.5, (3,)))(keys), sender, 0)

    @functools.partial(jax.jit, static_argnums=0)
    def run(summed):
        keys = jax.random.split(jax.random.key(0), COUNT)
        layer = functools.partial(summed, fn, edges, edge_data=keys, batch_size=7)
        return jax.value_and_grad(lambda x: (layer(x) ** 2).sum())(X)

    assert_same_trees(run(jl.message_sum), run(plain_sum))


class NnxMessage(nnx.Module):
    def __init__(self, rngs):
        self.linear, self.dropout = nnx.Linear(2, 3, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)
        self.norm = nnx.BatchNorm(3, rngs=rngs)

    def __call__(self, sender, receiver, data):
        return sender * self.norm(self.dropout(self.linear(data)))


@pytest.mark.usefixtures("default_promotion")
def test_an_nnx_module_trains_but_may_not_change_state(edges):
    module = NnxMessage(nnx.Rngs(0))
    for settings in ({"deterministic": False}, {"use_running_average": False}):
        module.eval()
        module.set_attributes(**settings)
        with pytest.raises(ValueError, match="updates an NNX variable"):
            jl.message_sum(module, edges, X, None, DATA)
    module.eval()
    assert module.dropout.rngs.count[...] == 0

    def gradient(summed):
        return nnx.jit(nnx.grad(lambda m: (summed(m, edges, X, None, DATA) ** 2).sum()))(module)

    assert_same_trees(
        gradient(functools.partial(jl.message_sum, batch_size=8)), gradient(plain_sum)
    )


class LinenMessage(nn.Module):
    @nn.compact
    def __call__(self, sender, receiver, data):
        return sender * nn.Dense(3)(data)


class LinenLayer(nn.Module):
    summed: object
    make_fn: object

    @nn.compact
    def __call__(self, edges, x):
        return self.summed(self.make_fn(), edges, x, None, DATA, batch_size=8)


@pytest.mark.usefixtures("default_promotion")
@pytest.mark.parametrize(
    "make_fn", [LinenMessage, lambda: lambda x, y, e: x * nn.Dense(3)(e)], ids=["module", "inline"]
)
def test_linen_creates_and_trains_parameters_inside_fn(edges, make_fn):
    @functools.partial(jax.jit, static_argnums=0)
    def run(summed):
        layer = LinenLayer(summed, make_fn)
        out, variables = layer.init_with_output(jax.random.key(0, impl="rbg"), edges, X)
        return out, jax.grad(lambda v: (layer.apply(v, edges, X) ** 2).sum())(variables)

    assert_same_trees(run(jl.message_sum), run(plain_sum))


@pytest.mark.usefixtures("default_promotion")
@pytest.mark.parametrize(
    ("module", "text"),
    [
        (lambda: nn.Dropout(0.5, deterministic=False), "would get the same numbers"),
        (lambda: nn.BatchNorm(use_running_average=False), "sets the Linen variable.*batch_stats"),
    ],
)
def test_linen_dropout_and_batch_statistics_are_refused(edges, module, text):
    def run(key):
        layer = LinenLayer(jl.message_sum, lambda: lambda x, y, e: module()(x))
        variables = layer.init(key, edges, X)
        layer.apply(variables, edges, X, rngs={"dropout": key}, mutable=["batch_stats"])

    with pytest.raises(ValueError, match=text):
        jax.eval_shape(run, jax.random.key(0))
