"""sparse_value_and_grad against jax.value_and_grad, wherever a lookup can stand."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxlayers as jl
from tests.sparse.grad.helpers import slow_except
from tests.sparse.helpers import assert_as_dense, assert_close, densified, integers, normal

pytestmark = pytest.mark.usefixtures("unoptimized")

ROWS = 23
TABLE = normal(0, ROWS, 6)
# With padding at both ends.
IDS = integers(1, -2, ROWS + 2, 3, 5)


def look_up(table, ids):
    return jnp.sin(jl.batch_reindex(table, ids, mode="fill")).sum()


def scanned(table, ids, body=look_up, **options):
    return lax.scan(lambda total, ids: (total / 2 + body(table, ids), None), 0.0, ids, **options)[0]


def carried(table, ids):
    def body(carry, ids):
        # Without the copy, JAX would make the table a constant of the loop.
        table = jnp.copy(carry)
        return table, look_up(table, ids)

    table, values = lax.scan(body, table, ids)
    return values.sum() + look_up(table, ids[0] + 1)


def branched(table, ids):
    branches = [look_up, lambda *_: 1.0, lambda table, ids: look_up(table, ids[:2] + 1) ** 2]
    return lax.switch(ids[0] % 3, branches, table, ids)


def chained(table, ids):
    following = jnp.argmax(jl.batch_reindex(table, ids, mode="clip"), axis=-1)
    return look_up(table, following) + look_up(table, ids)


def penalized(table, ids):
    inner = jax.grad(lambda scale: jnp.sin(scale * jl.batch_reindex(table, ids, mode="fill")).sum())
    return inner(0.5) ** 2


PLACES = {
    "plain": look_up,
    "one id": lambda table, ids: look_up(table, ids[0, 0] % ROWS),
    "ids from the model": chained,
    "jit": jax.jit(look_up),
    "remat": jax.checkpoint(look_up, policy=jax.checkpoint_policies.dots_saveable),
    "scan": scanned,
    "scan in reverse": functools.partial(scanned, reverse=True, unroll=2),
    "scan in scan": functools.partial(scanned, body=scanned),
    "carried by scan": carried,
    "fori_loop": lambda t, ids: lax.fori_loop(0, 3, lambda i, x: x + look_up(t, ids[i]), 0.0),
    "cond": lambda t, ids: lax.cond(ids.sum() > 0, look_up, scanned, t, ids),
    "switch in remat in scan": functools.partial(scanned, body=jax.checkpoint(branched)),
    "by platform": lambda t, ids: lax.platform_dependent(t, ids, cpu=look_up, default=scanned),
    "vmap": lambda t, ids: jax.vmap(jax.vmap(look_up, (None, 0)), (None, 1))(t, ids).sum(),
    "vmap of scan": lambda t, ids: jax.vmap(scanned, (None, 0))(t, ids).sum(),
    "grad": penalized,
    "stop_gradient": lambda t, ids: look_up(t, ids) * lax.stop_gradient(t).mean(),
    "no ids too": lambda t, ids: look_up(t, ids[:0]) + look_up(t, ids),
}


@pytest.mark.parametrize(
    "place", slow_except(PLACES, "plain", "carried by scan", "switch in remat in scan", "vmap")
)
def test_gradient_is_that_of_jax(place):
    assert_as_dense(PLACES[place], TABLE, IDS)


HEADS = {"a": normal(0, ROWS, 2, 3), "b": normal(1, 40, 2, 3), "w": normal(2, 3, 5, 2)}
OTHER = integers(2, -1, 42, 3, 5)
fused_sum = functools.partial(jl.gather_sum, mode="fill")
fused_dot = functools.partial(jl.gather_dot, mode="fill")
fused_max = functools.partial(jl.gather_max, mode="fill", empty=0)


def edges():
    return jl.Edges(IDS.ravel() % ROWS, OTHER.ravel() % 4, ROWS, 4)


FUSED = {
    "bags": lambda a, b, w: fused_sum(a, IDS, mean=True),
    "weighted bags": lambda a, b, w: fused_sum(a, IDS, weights=w[..., 0] ** 2, mean=True),
    "segments with heads": lambda a, b, w: fused_sum(a, IDS, OTHER % 6 - 1, 4, weights=w),
    "edges": lambda a, b, w: jl.gather_sum(a, edges(), weights=w.reshape(15, 2)),
    "gather by edges": lambda a, b, w: jl.batch_reindex(a, edges()),
    "weights for each column": lambda a, b, w: fused_sum(
        a, IDS, weights=jnp.tile(w[..., None, :1], (1, 1, 1, 3))
    ),
    "maximum bags": lambda a, b, w: fused_max(a, IDS),
    "maximum with ties": lambda a, b, w: fused_max(a, IDS % 3, OTHER % 7 - 1, 5),
    "maximum over edges": lambda a, b, w: fused_max(a, edges()),
    "maximum of no ids": lambda a, b, w: fused_max(a, IDS[:, :0]) + fused_max(a, IDS),
    "vmap of a maximum": lambda a, b, w: jax.vmap(lambda s: fused_max(a, IDS[0], s, 4))(OTHER % 5),
    "vmap over columns of a maximum": lambda a, b, w: jax.vmap(lambda a: fused_max(a, IDS), 2)(a),
    "maximum in a checkpointed scan": lambda a, b, w: lax.map(
        jax.checkpoint(lambda ids: fused_max(a, ids) * fused_max(b, ids)), IDS
    ),
    "messages between rows": lambda a, b, w: jl.message_sum(
        lambda x, y, _: jnp.tanh(x * y * w.sum()),
        edges(),
        jl.batch_reindex(b, np.arange(ROWS)[::-1]),
        jl.batch_reindex(a, [3, 3, 1, 9]),
        batch_size=4,
    ),
    "dot of two tables": lambda a, b, w: fused_dot(a, IDS, b, OTHER),
    "dot with itself": lambda a, b, w: fused_dot(a, IDS, a, OTHER),
    "dot with a few queries": lambda a, b, w: fused_dot(w.reshape(5, 2, 3), OTHER % 6, a, IDS),
    "vmap over segments": lambda a, b, w: jax.vmap(lambda s: fused_sum(a, IDS[0], s, 4))(OTHER % 5),
    "vmap over weights": lambda a, b, w: jax.vmap(lambda w: fused_sum(a, IDS[0], weights=w))(w),
    "vmap over queries": lambda a, b, w: jax.vmap(
        lambda y: fused_dot(a, IDS[0], y, OTHER[0] % 7), 3
    )(normal(0, 6, 2, 3, 4)),
    "vmap over columns": lambda a, b, w: jax.vmap(
        lambda a, w: fused_sum(a, IDS, weights=w), (2, 0)
    )(a, normal(0, 3, 3, 5)),
    "vmap over heads of a gather": lambda a, b, w: (
        jax.vmap(lambda a: jl.batch_reindex(a, IDS[:2, :2], mode="fill"), 1)(a)
        * normal(0, 2, 2, 2, 3)
    ),
    "vmap over columns of a gather": lambda a, b, w: (
        jax.vmap(lambda a: jl.batch_reindex(a, IDS, mode="fill"), 2)(a) * w
    ),
    "all in a scan": lambda a, b, w: lax.map(
        lambda x: (
            fused_sum(a, x[0], weights=x[2]).sum(-1)
            * fused_dot(a, x[0], b, x[1]).sum(0)
            * fused_sum(a, x[1]).sum(-1)
            * look_up(b, x[1])
        ),
        (IDS, OTHER, w),
    ),
}


@pytest.mark.parametrize(
    "name", slow_except(FUSED, "weighted bags", "maximum bags", "dot of two tables")
)
def test_fused_lookups(name):
    def loss(params):
        return jnp.sin(FUSED[name](**params)).sum()

    assert_as_dense(loss, HEADS, tables={"a": True, "b": True, "w": False})


def test_a_scan_in_shard_map_reads_a_part_of_the_table():
    mesh = jax.make_mesh((2, 2), ("x", "y"), (jax.sharding.AxisType.Auto,) * 2)

    def loss(table, ids):
        # Each device takes the ids as positions in its own part of the table.
        @jax.shard_map(mesh=mesh, in_specs=jax.P("x", "y"), out_specs=jax.P())
        def total(part):
            return lax.psum(lax.map(functools.partial(look_up, part), ids).sum(), ("x", "y"))

        return total(table)

    assert_as_dense(loss, TABLE[:22], IDS)


def test_a_maximum_touches_the_rows_of_its_segments_and_marks_a_bad_id():
    @jax.jit
    def differentiate(ids):
        def loss(table):
            maxima = jl.gather_max(table, ids, jnp.array([0, 0, -1, 1]), 2, mode=None)
            return maxima[0], maxima

        return jl.sparse_value_and_grad(loss, True, has_aux=True)(jnp.arange(8.0))

    (_, maxima), grad = differentiate(jnp.array([2, 5, 7, 99]))
    np.testing.assert_array_equal(maxima, [5, np.nan])
    assert (grad.ids.tolist(), grad.rows.tolist()) == ([2, 5, 8, 8], [0, 1, 0, 0])


@pytest.mark.slow
@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_maximum_bags_on_a_mesh(kind):
    with jax.set_mesh(jax.make_mesh((2,), ("x",), (kind,))):
        table, ids = jax.device_put((TABLE[:22], IDS[:2]), jax.P("x"))
        assert_as_dense(lambda t, ids: jnp.sin(fused_max(t, ids)).sum(), table, ids)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["Auto", "Explicit", "shard_map"])
def test_micro_batches_in_a_checkpoint_on_a_mesh(kind):
    def loss(params, ids):
        micro_loss = jax.checkpoint(lambda ids: look_up(params[0], ids) * params[1].sum())
        total = lax.map(micro_loss, ids).sum()
        return lax.psum(total, "x") if kind == "shard_map" else total

    def both(params, ids):
        value, grads = jl.sparse_value_and_grad(loss, (True, False))(params, ids)
        return (value, densified(grads)), jax.value_and_grad(loss)(params, ids)

    axis_type = jax.sharding.AxisType.Auto if kind == "Auto" else jax.sharding.AxisType.Explicit
    with jax.set_mesh(jax.make_mesh((2,), ("x",), (axis_type,))):
        spec = jax.P() if kind == "shard_map" else jax.P("x")
        params = jax.device_put((TABLE[:22], TABLE[0]), spec)
        run = jax.shard_map(both, out_specs=jax.P()) if kind == "shard_map" else both
        assert_close(*jax.jit(run)(params, jax.device_put(IDS[:, :4], jax.P(None, "x"))))


def test_a_bag_keeps_one_row_for_all_its_entries():
    differentiate = jl.sparse_value_and_grad(lambda t, ids: fused_sum(t, ids).sum(), True)
    table, ids = jax.ShapeDtypeStruct((10**6, 256), np.float32), np.zeros((1000, 50), np.int32)
    norm = jax.jit(lambda *args: jl.global_norm(differentiate(*args)[1])).lower(table, ids)
    assert norm.compile().memory_analysis().temp_size_in_bytes < ids.size * 256 * 4 / 10


@pytest.mark.slow
def test_several_tables_beside_dense_leaves():
    params = {
        "a": {"wide": normal(0, 9, 2, 3), "bias": normal(1, 9)},
        "b": TABLE,
        "w": normal(2, 6),
    }

    def loss(params, ids):
        rows = jl.batch_reindex(params["a"], ids, mode="clip")
        scores = jl.batch_reindex(params["b"], ids, mode="fill") @ params["w"] + rows["bias"]
        return jnp.sum(jnp.tanh(scores) * rows["wide"].sum((-1, -2))) + look_up(params["b"], ids[0])

    assert_as_dense(loss, params, IDS, tables=lambda params: {key: key != "w" for key in params})


@pytest.mark.slow
def test_ids_are_those_of_the_branch_taken():
    def loss(table, first):
        return lax.cond(first, lambda: look_up(table, [4, 2, 4]), lambda: look_up(table, [7]))

    differentiate = jax.jit(jl.sparse_value_and_grad(loss, True))
    assert differentiate(TABLE, True)[1].ids.tolist() == [2, 4, ROWS, ROWS]
    assert differentiate(TABLE, False)[1].ids.tolist() == [7, ROWS, ROWS, ROWS]


def test_a_table_that_is_not_used_has_no_rows():
    _, (grad, _) = jl.sparse_value_and_grad(lambda p: p[1] ** 2, (True, False))((TABLE, 2.0))
    assert grad.ids.tolist() == [ROWS]
    assert not grad.to_dense().any()


def test_aux_and_other_arguments_pass_as_they_are():
    def loss(table, ids, *, label):
        assert isinstance(ids, np.ndarray)
        return look_up(table, ids), {
            "label": label,
            "rows": jl.batch_reindex(table, ids),
            "t": table,
        }

    ids = np.array([3, 1])
    (value, aux), grad = jl.sparse_value_and_grad(loss, True, has_aux=True)(TABLE, ids, label="x")
    assert aux.pop("label") == "x"
    assert_close((value, aux), (look_up(TABLE, ids), {"rows": TABLE[ids], "t": TABLE}))
    assert_close(grad.rows[:2], jnp.cos(TABLE[ids[::-1]]))


@pytest.mark.slow
def test_the_whole_gradient_under_vmap():
    def dense(table, ids):
        return jl.sparse_value_and_grad(look_up, True)(table, ids)[1].to_dense()

    tables = normal(0, 3, ROWS, 6)
    assert_close(jax.jit(jax.vmap(dense))(tables, IDS), jax.vmap(jax.grad(look_up))(tables, IDS))


@pytest.mark.parametrize(
    "use", [lambda g: g.rows, lambda g: g + g, lambda g: jl.apply_updates(TABLE, g)]
)
def test_a_stack_of_gradients_is_refused(use):
    stacked = jax.vmap(lambda ids: jl.RowGrad(ids, TABLE[:1], ROWS))
    with pytest.raises(ValueError, match=r"one RowGrad, got a stack of shape \(3,\)"):
        jax.eval_shape(lambda: use(stacked(IDS[:, :1])))


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_narrow_rows_are_summed_in_float32(dtype):
    def loss(table):
        return jl.batch_reindex(table, np.ones(5001, int)).sum()

    _, grad = jax.jit(jl.sparse_value_and_grad(loss, True))(jnp.zeros((2, 1), dtype))
    assert (grad.rows.dtype, grad.rows.tolist()) == (np.float32, [[5001], [0]])
    assert grad.to_dense().dtype == dtype


@pytest.mark.slow
def test_float64(x64):
    assert_as_dense(scanned, TABLE.astype(np.float64), IDS.astype(np.int64))


@jax.custom_vjp
def own_rule(table):
    return look_up(table, IDS)


own_rule.defvjp(lambda table: (own_rule(table), None), lambda *_: (TABLE,))

MISUSES = {
    "used by `dot_general`": lambda t: (t @ jnp.ones(6)).sum(),
    "used by `gather`": lambda t: t[IDS].sum(),
    "used by `mul`": jax.jit(jax.checkpoint(lambda t: (t * t).sum())),
    "pass dtype=": lambda t: look_up(t.astype(jnp.bfloat16), IDS).astype(np.float32),
    "used by `reduce_sum`": lambda t: jax.jit(lambda t: jnp.copy(t))(t).sum(),
    "used by `custom_vjp_call`": own_rule,
    "used by `while`": lambda t: lax.while_loop(lambda x: x < 1, lambda x: look_up(t, IDS), 0.0),
    "another axis": lambda t: jl.batch_reindex(t, [0], axis=1).sum(),
    "use jnp.where": lambda t: jax.vmap(functools.partial(branched, t))(IDS).sum(),
    "read whole": lambda t: jl.segment_sum(t, np.zeros(ROWS, int), 1).sum(),
    "read whole by `segment_extreme`": lambda t: jl.segment_max(t, np.zeros(ROWS, int), 1).sum(),
    "used by `custom_jvp_call`": lambda t: jax.nn.relu(t).sum(),
    "nodes first": lambda t: jl.message_sum(lambda x, *_: x, edges(), t).sum(),
    "sliced by `scan`": lambda t: lax.map(jnp.sum, t).sum(),
    "stacked or replaced": lambda t: lax.scan(lambda *_: (t, None), TABLE, length=2)[0].sum(),
    "chosen by `cond`": lambda t: look_up(lax.cond(IDS[0, 0] > 2, lambda: t, lambda: TABLE), IDS),
}


@pytest.mark.parametrize("message", MISUSES)
def test_any_other_use_names_the_leaf(message):
    def loss(params):
        return look_up(params["good"], IDS) + MISUSES[message](params["bad"][0])

    with pytest.raises(ValueError, match=rf"table params\['bad'\]\[0\] .*{message}") as error:
        jl.sparse_value_and_grad(loss, True)({"good": TABLE, "bad": [TABLE]})
    assert "test_value_and_grad.py" in str(error.value)


@pytest.mark.parametrize(
    ("params", "tables", "error", "message"),
    [
        ({"t": TABLE}, {"u": True}, ValueError, "pytree prefix.*path_aware_map"),
        ({"t": TABLE}, {"t": "yes"}, TypeError, r"tables\['t'\] must be True or False"),
        ({"t": TABLE}, False, ValueError, "selects none"),
        ({"t": IDS}, True, TypeError, r"params\['t'\] is int32\[3, 5\]"),
        ({"t": 1.0}, True, TypeError, "needs rows"),
        ({"t": TABLE[:0]}, True, ValueError, "has 0 rows"),
    ],
)
def test_bad_tables(params, tables, error, message):
    with pytest.raises(error, match=message):
        jl.sparse_value_and_grad(lambda _: 0.0, tables)(params)


def test_has_aux_needs_a_pair():
    with pytest.raises(TypeError, match="must return a pair"):
        jl.sparse_value_and_grad(look_up, True, has_aux=True)(TABLE, IDS)
