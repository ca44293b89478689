"""NNX and Linen steps against Flax's own, and checkpoints between the two."""

import jax
import jax.numpy as jnp
import optax
import orbax.checkpoint as ocp
import pytest
from flax import linen as nn
from flax import nnx
from flax.training import train_state

import jaxlayers as jl
from jaxlayers import linen as jl_linen
from jaxlayers import nnx as jl_nnx
from tests.sparse.helpers import assert_close, assert_same_bits, densified, integers

pytestmark = pytest.mark.usefixtures("unoptimized")

BATCHES = integers(0, 0, 30, 4, 6, 2)
TABLES = nnx.PathContains("embedding")


class Model(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.embed = jl_nnx.Embed(30, 4, rngs=rngs)
        self.shared = self.embed
        self.norm = nnx.BatchNorm(4, rngs=rngs)
        self.dropout = nnx.Dropout(0.3, rngs=rngs)

    def __call__(self, ids, rngs):
        first = nnx.remat(lambda model, ids: model.embed(ids))(self, ids[:, 0])

        @nnx.scan(in_axes=(None, 1), out_axes=0)
        def each(embed, ids):
            return embed(ids)

        x = self.dropout(self.norm(first + each(self.shared, ids).sum(0)))
        return jnp.sin(x + rngs.normal(x.shape)).sum(), x


def test_nnx_follows_flax_in_parameters_statistics_and_random_streams():
    def run(differentiate, make_optimizer):
        @nnx.jit
        def step(model, optimizer, ids, rngs):
            result, grads = differentiate(model, ids, rngs=rngs)
            optimizer.update(model, grads)
            return result

        model, rngs = Model(), nnx.Rngs(1)
        optimizer = make_optimizer(model, optax.adagrad(0.1), wrt=nnx.Param)
        results = [step(model, optimizer, ids, rngs) for ids in BATCHES]
        return results, nnx.state([model, optimizer, rngs], nnx.Not(nnx.RngKey))

    dense = nnx.value_and_grad(Model.__call__, has_aux=True)
    assert_close(
        run(jl_nnx.sparse_value_and_grad(Model.__call__, TABLES, has_aux=True), jl_nnx.Optimizer),
        run(lambda model, ids, rngs: dense(model, ids, rngs), nnx.Optimizer),
    )


@pytest.mark.slow
def test_nnx_differentiates_only_wrt():
    def loss(model):
        return jnp.sum(model.embed(BATCHES[0]) * model.norm.scale[...])

    _, grads = nnx.jit(jl_nnx.sparse_value_and_grad(loss, TABLES, wrt=TABLES))(Model())
    expected = nnx.jit(nnx.grad(loss, argnums=nnx.DiffState(0, TABLES)))(Model())
    assert_close(densified(grads), expected)


def test_a_maximum_bag_gets_a_row_gradient():
    def loss(model):
        return jnp.sin(model(jnp.array([[3, 7, 7], [9, -1, 3], [-1, -1, -1]]))).sum()

    model = jl_nnx.EmbedBag(30, 4, max=True, mode="fill", rngs=nnx.Rngs(0))
    _, grads = nnx.jit(jl_nnx.sparse_value_and_grad(loss, TABLES))(model)
    assert grads["embedding"].get_value().ids[:4].tolist() == [3, 7, 9, 30]
    assert_close(densified(grads), nnx.jit(nnx.grad(loss))(model))


class TwoTablesInOneParam(nnx.Module):
    def __init__(self):
        self.embedding = nnx.Param({"item": jnp.ones((4, 2)), "user": jnp.full((4, 2), 10.0)})

    def tables(self):
        return self.embedding.get_value().values()


class TwoTablesWithOneDottedName(nnx.Module):
    def __init__(self):
        first, second = nnx.Param(jnp.ones((4, 2))), nnx.Param(jnp.full((4, 2), 10.0))
        self.embedding = nnx.data({"a.b": first, "a": {"b": second}})

    def tables(self):
        return self.embedding["a.b"][...], self.embedding["a"]["b"][...]


@pytest.mark.parametrize("make", [TwoTablesInOneParam, TwoTablesWithOneDottedName])
def test_tables_with_one_name_stay_apart(make):
    def loss(model):
        first, second = model.tables()
        return jl.batch_reindex(first, [1]).sum() + jl.batch_reindex(second, [2]).prod()

    value, grads = nnx.jit(jl_nnx.sparse_value_and_grad(loss, TABLES))(make())
    assert value == 102
    assert_close(densified(grads), nnx.jit(nnx.grad(loss))(make()))


def test_an_error_names_the_table_within_its_variable():
    differentiate = jl_nnx.sparse_value_and_grad(lambda m: [*m.tables()][1].sum(), TABLES)
    with pytest.raises(ValueError, match=r"table model\.embedding\['user'\] is used"):
        differentiate(TwoTablesInOneParam())


def test_attend_names_the_table_and_the_line():
    with pytest.raises(ValueError, match=r"model\.embed\.embedding is used by .*test_flax\.py"):
        jl_nnx.sparse_value_and_grad(lambda m: m.embed.attend(jnp.ones(4)).sum(), TABLES)(Model())


def test_flaxs_own_embed_is_refused_at_the_line_that_calls_it():
    def in_nnx(model):
        return model(BATCHES[0]).sum()

    def in_linen(params):
        return nn.remat(nn.Embed)(30, 4).apply({"params": params}, BATCHES[0]).sum()

    with pytest.raises(ValueError, match=r"`gather` at \S*test_flax\.py\S* \S*in_nnx"):
        jl_nnx.sparse_value_and_grad(in_nnx, TABLES)(nnx.Embed(30, 4, rngs=nnx.Rngs(0)))
    with pytest.raises(ValueError, match=r"`gather` at \S*test_flax\.py\S* \S*in_linen"):
        jl.sparse_value_and_grad(in_linen, True)({"embedding": jnp.ones((30, 4))})


@pytest.mark.parametrize(
    ("library", "tables", "error", "message"),
    [
        (jl_nnx, "embedding", ValueError, r"PathContains.* are model\.embed\.embedding, "),
        (jl_nnx, jl_nnx.Embed, ValueError, "a class against variables"),
        (jl_nnx, {"embed": True}, TypeError, "must be a filter"),
        (jl, TABLES, TypeError, r"use jaxlayers\.nnx\.sparse_value_and_grad"),
    ],
)
def test_tables_in_the_wrong_form_name_the_right_one(library, tables, error, message):
    with pytest.raises(error, match=message):
        library.sparse_value_and_grad(lambda _: 0.0, tables)(Model())


class LinenModel(nn.Module):
    param_dtype: type = jnp.float32

    @nn.compact
    def __call__(self, ids):
        embed = nn.remat(jl_linen.Embed)(30, 4, param_dtype=self.param_dtype, name="embed")
        return jnp.sin(nn.Dense(1, name="out")(embed(ids))).sum()


def create(kind, tx, dtype=jnp.float32):
    model = LinenModel(dtype)
    return kind.create(
        apply_fn=model.apply, params=model.init(jax.random.key(0), BATCHES[0])["params"], tx=tx
    )


@jax.jit
def linen_step(state, ids):
    def loss(params):
        return state.apply_fn({"params": params}, ids)

    if not isinstance(state, jl_linen.TrainState):
        return state.apply_gradients(grads=jax.grad(loss)(state.params))
    _, grads = jl.sparse_value_and_grad(loss, {"embed": True, "out": False})(state.params)
    return state.apply_gradients(grads=grads, rounding_key=jax.random.key(state.step))


def trained(state, batches):
    for ids in batches:
        state = linen_step(state, ids)
    return state


def through_orbax(state, like, folder):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder, state)
        checkpointer.wait_until_finished()
        return checkpointer.restore(folder, like)


@pytest.mark.slow
def test_a_checkpoint_resumes_bit_for_bit(tmp_path):
    tx = jl.lazy(optax.adam(0.01), state_dtype=jnp.float32)
    start = create(jl_linen.TrainState, tx, jnp.bfloat16)
    halfway = trained(start, BATCHES[:2])
    resumed = trained(through_orbax(halfway, start, tmp_path / "a"), BATCHES[2:])
    assert_same_bits(resumed, trained(halfway, BATCHES[2:]))


@pytest.mark.slow
def test_a_checkpoint_moves_between_lazy_and_dense(tmp_path):
    lazy, dense = (
        create(kind, optax.adagrad(0.1)) for kind in (jl_linen.TrainState, train_state.TrainState)
    )
    state = through_orbax(trained(lazy, BATCHES[:1]), dense, tmp_path / "a")
    state = through_orbax(trained(state, BATCHES[1:2]), lazy, tmp_path / "b")
    assert_close(*map(jax.tree.leaves, (trained(state, BATCHES[2:]), trained(dense, BATCHES))))


def test_float8_scales_are_replaced_as_in_flax():
    params = {"params": jnp.zeros(2), "_overwrite_with_gradient": jnp.zeros(1)}
    state = jl_linen.TrainState.create(apply_fn=None, params=params, tx=optax.sgd(1.0))
    grads = {"params": jl.RowGrad([1], jnp.ones(1), 2), "_overwrite_with_gradient": jnp.ones(1)}
    new = jax.tree.map(lambda x: x.tolist(), state.apply_gradients(grads=grads).params)
    assert new == {"params": [0, -1], "_overwrite_with_gradient": [1]}
