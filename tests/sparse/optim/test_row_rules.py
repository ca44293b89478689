"""An optimizer that a user wrote is refused, or gives the touched rows what the dense one does."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax
from jax.flatten_util import ravel_pytree

import jaxlayers as jl
from tests.sparse.helpers import assert_close, normal

pytestmark = pytest.mark.usefixtures("unoptimized")

SAFE = {
    "shift": lambda g: g + 1,
    "zeros": lambda g: jnp.where(g > 0, g, jnp.zeros_like(g)),
    "std": lambda g: g / (1 + g.std()),
    "min": lambda g: g - jnp.abs(g).min(),
    "max": lambda g: g + (-jnp.abs(g)).max(),
    "share of zeros": lambda g: g + (g == 0).mean(),
    "all": lambda g: g + jnp.all(g != 0),
    "column means": lambda g: g - g.mean(0),
    "flat norm": lambda g: g / (1 + jnp.linalg.norm(g.ravel())),
    "vdot": lambda g: g / (1 + jnp.vdot(g, g + 1) ** 2),
    "row norms": lambda g: g / (1 + jnp.linalg.norm(g, axis=1, keepdims=True)),
    "matrix": lambda g: g @ jnp.tri(4),
    "row dots": lambda g: g + jnp.einsum("ij,ij->i", g, g)[:, None] / 9,
    "sort columns": lambda g: jnp.sort(g, axis=1)[:, ::-1].cumsum(1),
    "top columns": lambda g: g * (g >= lax.top_k(g, 2)[0][:, 1:]),
    "join columns": lambda g: jnp.concatenate(jnp.split(g, [1], axis=1)[::-1], axis=1),
    "index columns": lambda g: g[:, jnp.array([1, 1, 0, 3])].at[:, 2].set(0),
    "cond": lambda g: lax.cond(g.sum() > 0, lambda: g / (1 + g.var()), lambda: -g),
    "loop": lambda g: lax.fori_loop(0, 2, lambda _, x: jax.nn.relu(x) - x.mean(), g),
}
UNSAFE = {
    "scatter": lambda g: g.at[0].set(0),
    "iota": lambda g: g * jnp.arange(len(g))[:, None],
    "concatenate": lambda g: g * jnp.concatenate([jnp.zeros((1, 4)), jnp.ones((len(g) - 1, 4))]),
    "split": lambda g: jnp.concatenate([k * x for k, x in enumerate(jnp.split(g, [2]))]),
    "top_k": lambda g: g * (g >= lax.top_k(g.ravel(), 3)[0].min()),
    "sort": lambda g: jnp.sort(g, axis=0),
    "cumsum": lambda g: g.cumsum(0),
    "rev": lambda g: g[::-1],
    "transpose": lambda g: g.T.reshape(g.shape),
    "reshape": lambda g: g.reshape(4, -1).cumsum(1).reshape(g.shape),
    "dot_general": lambda g: jnp.ones((len(g), len(g))) @ g,
    "argmax": lambda g: g * g.argmax(),
    "while": lambda g: lax.while_loop(lambda x: x.max() > 1, lambda x: x / 2, g),
}


def on_each(*functions):
    return optax.chain(*(optax.stateless_with_tree_map(lambda g, _, f=f: f(g)) for f in functions))


def lazy_update(optimizer, ids, rows, length=6):
    table = jnp.ones((length, 4))
    grad = jl.RowGrad(ids, rows, length)
    return jl.lazy(optimizer).update(grad, optimizer.init(table), table)[0].to_dense()


def dense_update(optimizer, ids, rows, length=6):
    grad = jnp.zeros((length, 4)).at[ids].add(rows, wrap_negative_indices=False, mode="drop")
    touched = jnp.isin(jnp.arange(length), ids)[:, None]
    return jnp.where(touched, optimizer.update(grad, optimizer.init(grad), grad)[0], 0)


@pytest.mark.parametrize("length", [6, pytest.param(4, marks=pytest.mark.slow)])
def test_safe_operations_equal_the_dense_ones(length):
    optimizer = optax.stateless(lambda g, _: {name: SAFE[name](g[name]) for name in SAFE})

    @jax.jit
    def both(ids, rows):
        grads = dict.fromkeys(SAFE, jl.RowGrad(ids, rows, length))
        updates, _ = jl.lazy(optimizer).update(grads, optax.EmptyState())
        expected = {name: dense_update(on_each(SAFE[name]), ids, rows, length) for name in SAFE}
        return {name: update.to_dense() for name, update in updates.items()}, expected

    for ids in ([3, 1, 3, -1], [0, 1, 2, 3], [-1] * 4):
        assert_close(*both(np.array(ids), normal(0, 4, 4)))


def test_a_table_of_one_row():
    optimizer = optax.chain(on_each(SAFE["column means"], SAFE["shift"], SAFE["zeros"]))
    both = jax.jit(lambda *xs: (lazy_update(optimizer, *xs, 1), dense_update(optimizer, *xs, 1)))
    assert_close(*both(np.array([0, 0]), normal(0, 2, 4)))


@pytest.mark.parametrize("name", UNSAFE)
def test_other_operations_are_refused_by_name_and_line(name):
    with pytest.raises(ValueError, match=rf"`{name}` at .*test_row_rules\.py:\d+"):
        jax.eval_shape(lambda: lazy_update(on_each(UNSAFE[name]), [3, 1], jnp.ones((2, 4))))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda g, p: [g[0] + g[1], g[1]], "mixes the rows of two tables in `add` at"),
        (lambda g, p: g[::-1], "mixes the rows of two tables"),
        (lambda g, p: [g[0] * np.arange(6)[:, None], g[1]], "must be part of its state"),
        (lambda g, p: [g[0] * p[0].min(), g[1]], "takes a minimum"),
        (lambda g, p: [g[0] * p[0].std(), g[1]], "`reduce_sum` of its state or the whole table at"),
        (lambda g, p: [g[0] - (2 * p[0]).mean(0), g[1]], "as a mean or a variance does"),
        (lambda g, p: [g[0] * p[0].max(), g[1]], "`reduce_max` of its state"),
        (lambda g, p: [x * ravel_pytree(g)[0].argmax() for x in g], "`concatenate` at .*row_rules"),
        (lambda g, p: [g[0] * jnp.split(ravel_pytree(g)[0], [6])[0].sum(), g[1]], "`concatenate`"),
    ],
)
def test_other_mistakes_about_rows_are_refused(function, message):
    def update():
        grads = [jl.RowGrad(ids, jnp.ones((2, 4)), 6) for ids in ([3, 1], [1, 2])]
        return jl.lazy(optax.stateless(function)).update(grads, (), [jnp.ones((6, 4))] * 2)

    with pytest.raises(ValueError, match=message):
        jax.eval_shape(update)


@pytest.mark.parametrize("others", [0, 2, pytest.param(17, marks=pytest.mark.slow)])
def test_gradients_may_be_joined_into_one_vector(others):
    def normalize(grads, _):
        vector, unravel = ravel_pytree(grads)
        return unravel((vector - vector.mean()) / jnp.linalg.norm(vector) + vector @ vector / 99)

    optimizer = optax.chain(optax.stateless(normalize), optax.flatten(optax.clip(0.4)))

    @jax.jit
    def both():
        tables = [jl.RowGrad([3, -1, 3, 0], normal(0, 4, 2), 5)]
        tables += [jl.RowGrad([1, 1], normal(1, 2), 7)] * bool(others)
        dense = [normal(2, 3)] * others
        state = optimizer.init(dense + [jnp.zeros(x.shape) for x in tables])
        actual, _ = jl.lazy(optimizer).update(tables + dense, state)
        expected, _ = optimizer.update([x.to_dense() for x in tables] + dense, state)
        rows = np.array([0, 3])
        return [[actual[0].to_dense()[rows], *actual[2:]], [expected[0][rows], *expected[2:]]]

    assert_close(*both())


def test_labels_chosen_by_size_see_the_whole_table():
    def labels(params):
        return jax.tree.map(lambda x: "large" if len(x) > 5 else "small", params)

    optimizer = optax.partition({"large": optax.sgd(1.0), "small": optax.sgd(0.1)}, labels)
    update = jax.jit(lambda: lazy_update(optimizer, [3], jnp.ones((1, 4))))()
    assert update[:, 0].tolist() == [0, 0, 0, -1, 0, 0]


UNIT_ROWS = on_each(lambda g: g / jnp.linalg.norm(g, axis=1, keepdims=True))


@pytest.mark.parametrize("first", [optax.add_noise(0.01, 0.0, key=0), UNIT_ROWS])
def test_padding_enters_no_norm_and_no_test_of_finiteness(first):
    clipped = optax.apply_if_finite(optax.clip_by_global_norm(0.5), 9)
    step = jax.jit(lambda *xs: lazy_update(optax.chain(first, clipped), *xs, length=1000))
    update = step(np.r_[1, 2, 2, np.full(500, -1)], jnp.ones((503, 4)))
    np.testing.assert_allclose(np.linalg.norm(update), 0.5, rtol=1e-5)


def test_a_branch_that_is_not_taken_has_no_effect():
    seen = []

    def report(g):
        jax.debug.callback(seen.append, g.sum())
        return g

    optimizer = optax.apply_if_finite(on_each(report), 9)
    step = jax.jit(lambda value: lazy_update(optimizer, [1], jnp.full((1, 4), value)))
    assert not step(np.nan).any()
    assert step(1.0).sum() == 4
    jax.effects_barrier()
    assert seen == [4]


@pytest.mark.slow
@settings(max_examples=15)
@given(
    names=st.lists(st.sampled_from([*SAFE, *SAFE, *UNSAFE]), min_size=1, max_size=3),
    last=st.sampled_from([optax.identity(), optax.adagrad(1.0), optax.lamb(1.0, eps=0.1)]),
    ids=st.lists(st.integers(0, 5), min_size=3, max_size=3),
    numbering=st.permutations(range(6)),
)
def test_the_result_ignores_padding_repeats_and_numbering(names, last, ids, numbering):
    optimizer = optax.chain(on_each(*((SAFE | UNSAFE)[name] for name in names)), last)
    ids, numbering, rows = np.array(ids), np.array(numbering), np.array(normal(0, 3, 4))
    # Each row comes as two halves, beside padding that holds NaN.
    other_ids = np.r_[-1, numbering[ids], 6, numbering[ids]]
    other_rows = np.r_[rows[:1] * np.nan, rows / 2, rows[:1] * np.nan, rows / 2]

    @jax.jit
    def both(*batches):
        return [lazy_update(optimizer, *batch) for batch in batches]

    try:
        plain, other = jax.device_get(both((ids, rows), (other_ids, other_rows)))
    except ValueError as error:
        assert "lazy gives" in str(error) and set(names) & set(UNSAFE)  # noqa: PT017, PT018
    else:
        assert_close(other[numbering], plain, 1e-4)
