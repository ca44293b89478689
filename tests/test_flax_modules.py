"""The NNX and Linen modules, beside Flax's own and the functions that they wrap."""

import dataclasses
import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import linen as nn
from flax import nnx, serialization

import jaxlayers as jl
from jaxlayers import linen as jl_linen
from jaxlayers import nnx as jl_nnx
from jaxlayers.flax_shared import keywords
from tests import reference
from tests.reference import normal, uniform_ids

pytestmark = pytest.mark.usefixtures("default_promotion")

KEY = jax.random.key(0)
X, IDS = normal((5, 3)), uniform_ids((2, 4), 0, 5)
IMAGES = uniform_ids((6, 8, 8, 3), 0, 256).astype(np.uint8)
AUGMENT = {"mean": normal((8, 8, 3)), "scale": [1, 2, 3], "crop": 5, "mirror": True}


def test_batch_reindex():
    options = {"axis": 1, "mode": "fill", "fill_value": 9}
    expected = reference.take(X, IDS, axis=1, fill=9)
    call = nnx.jit(lambda module, *args: module(*args))
    np.testing.assert_array_equal(call(jl_nnx.BatchReindex(**options), X, IDS), expected)
    np.testing.assert_array_equal(jl_linen.BatchReindex(**options).apply({}, X, IDS), expected)


@pytest.mark.parametrize(
    ("module", "function"),
    [
        (jl_linen.BatchReindex, jl.batch_reindex),
        (jl_linen.MemoryLoss, jl.memory_loss),
        (jl_linen.ImageTransform, jl.transform_images),
    ],
)
def test_linen_fields_are_the_keywords(module, function):
    defaults = {field.name: field.default for field in dataclasses.fields(module)}
    parameters = inspect.signature(function).parameters
    assert all(defaults[name] == parameters[name].default for name in keywords(function))


def test_a_misspelt_option_fails_at_once():
    with pytest.raises(TypeError, match=r"Unknown option 'axes'; expected \['axis'"):
        jl_nnx.BatchReindex(axes=1)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [None, jnp.bfloat16])
def test_nnx_embed_trades_checkpoints_with_flax(dtype, tmp_path):
    for number, (saver, loader) in enumerate(
        [(nnx.Embed, jl_nnx.Embed), (jl_nnx.Embed, nnx.Embed)]
    ):
        saved = saver(5, 3, dtype=dtype, rngs=nnx.Rngs(0))
        loaded = loader(5, 3, dtype=dtype, rngs=nnx.Rngs(1))
        with ocp.StandardCheckpointer() as checkpointer:
            checkpointer.save(tmp_path / str(number), nnx.state(saved))
            checkpointer.wait_until_finished()
            nnx.update(loaded, checkpointer.restore(tmp_path / str(number), nnx.state(loaded)))
        np.testing.assert_array_equal(loaded(IDS), saved(IDS), strict=True)
        np.testing.assert_array_equal(loaded.attend(X), saved.attend(X), strict=True)


@pytest.mark.parametrize("dtype", [None, jnp.bfloat16])
def test_linen_embed_has_the_variables_of_flax(dtype):
    ours, theirs = jl_linen.Embed(5, 3, dtype), nn.Embed(5, 3, dtype)
    variables = theirs.init(KEY, IDS)
    assert serialization.to_bytes(ours.init(KEY, IDS)) == serialization.to_bytes(variables)
    for method, argument in [("__call__", IDS), ("attend", X)]:
        results = (module.apply(variables, argument, method=method) for module in (ours, theirs))
        np.testing.assert_array_equal(*results, strict=True)


def test_embed_gradient_is_not_rounded_and_skips_padding():
    ids = np.repeat([1, -1], 1001)
    options = {"dtype": jnp.bfloat16, "mode": "fill"}
    gradient = nnx.grad(lambda m: m(ids).sum())(jl_nnx.Embed(2, 1, rngs=nnx.Rngs(0), **options))
    np.testing.assert_array_equal(gradient["embedding"][...], [[0], [1001]])
    embed = jl_linen.Embed(2, 1, **options)
    gradient = jax.grad(lambda v: embed.apply(v, ids).sum())(embed.init(KEY, ids))
    np.testing.assert_array_equal(gradient["params"]["embedding"], [[0], [1001]])


def recording(x, user_state):
    user_state["seen"].append(float(x.sum()))
    user_state["calls"] += 1
    return jl.LossResult(x**2, 2 * x, aux={"top": x.max()})


def new_state():
    return {"seen": [], "calls": np.zeros(1)}


AUX = {"top": jax.ShapeDtypeStruct((), jnp.float32)}


@pytest.mark.parametrize("transform", ["nnx.jit", "jax.jit"])
def test_nnx_memory_loss_keeps_user_state_and_compiles_once(transform):
    state, traces = new_state(), []
    module = jl_nnx.MemoryLoss(recording, user_state=state, aux_like=AUX, normalization="none")

    @{"nnx.jit": nnx.jit, "jax.jit": jax.jit}[transform]
    def step(module, x, weight):
        traces.append(None)
        return jax.grad(lambda x: module(x, weight=weight), has_aux=True)(x)

    for weight in (1.0, 2.0, 3.0):
        gradient, aux = step(nnx.clone(module), jnp.array([1.0, 2.0]), weight)
    jax.effects_barrier()
    np.testing.assert_equal(jax.device_get((gradient, aux)), ([6, 12], {"top": 2}))
    assert module.user_state is state
    assert (state["seen"], state["calls"], len(traces)) == ([3.0] * 3, 3, 1)
    assert not jax.tree.leaves(nnx.state(module))


def test_linen_memory_loss_keeps_user_state_and_is_silent_in_init():
    state = new_state()

    class Model(nn.Module):
        loss: nn.Module

        @nn.compact
        def __call__(self, x):
            return self.loss(x * self.param("scale", nn.initializers.ones, ()))

    model = Model(jl_linen.MemoryLoss(recording, user_state=state, aux_like=AUX))
    x = jnp.array([1.0, 2.0])
    output, variables = model.init_with_output(KEY, x)
    jax.effects_barrier()
    assert (output, state["seen"]) == ((0, {"top": 0}), [])
    step = jax.jit(lambda model, v: jax.grad(model.apply, has_aux=True)(v, x), static_argnums=0)
    assert step(model, variables) == ({"params": {"scale": 5}}, {"top": 2})
    jax.effects_barrier()
    assert state["seen"] == [3.0]


def test_memory_loss_takes_a_key_in_the_call():
    def loss(x):
        return (x**2).sum()

    options = {"gradient": jl.EvolutionStrategy(samples=8)}
    expected = jax.grad(lambda x: jl.memory_loss(loss, x, key=KEY, **options))(X)
    for call in (jl_nnx.MemoryLoss(loss, **options), jl_linen.MemoryLoss(loss, **options).bind({})):
        np.testing.assert_array_equal(jax.grad(lambda x, f=call: f(x, key=KEY))(X), expected)


def test_nnx_image_transform_follows_dropout():
    module = jl_nnx.ImageTransform(rngs=nnx.Rngs(0), **AUGMENT)
    call = nnx.jit(lambda module: module(IMAGES))
    central = jl.transform_images(IMAGES, **AUGMENT)
    assert not np.array_equal(call(module), call(module))
    keyed = jl.transform_images(IMAGES, KEY, **AUGMENT)
    np.testing.assert_array_equal(module(IMAGES, rngs=KEY), keyed)
    np.testing.assert_array_equal(module(IMAGES, deterministic=True), central)
    np.testing.assert_array_equal(nnx.view(module, deterministic=True)(IMAGES), central)
    module.eval()
    np.testing.assert_allclose(call(module), central, 1e-6)
    stored = nnx.to_flat_state(nnx.state(module)).paths
    assert list(stored) == [("rngs", "count"), ("rngs", "key")]


def test_nnx_image_transform_needs_rngs_only_to_be_random():
    np.testing.assert_array_equal(jl_nnx.ImageTransform(scale=2)(IMAGES), IMAGES * 2.0)
    with pytest.raises(ValueError, match="has no rngs"):
        jl_nnx.ImageTransform(mirror=True)(IMAGES)
    with pytest.raises(ValueError, match="deterministic=None"):
        jl_nnx.ImageTransform(deterministic=None)(IMAGES)


def test_linen_image_transform_follows_dropout():
    module = jl_linen.ImageTransform(**AUGMENT)
    central = jl.transform_images(IMAGES, **AUGMENT)
    np.testing.assert_array_equal(module.apply({}, IMAGES, deterministic=True), central)
    keyed = jl.transform_images(IMAGES, KEY, **AUGMENT)
    np.testing.assert_array_equal(module.apply({}, IMAGES, False, rng=KEY), keyed)
    draws = [module.apply({}, IMAGES, False, rngs={"dropout": k}) for k in jax.random.split(KEY)]
    assert not np.array_equal(*draws)
    with pytest.raises(ValueError, match="deterministic"):
        module.apply({}, IMAGES)


def test_nnx_modules_built_alike_share_a_compiled_step():
    graphs = [nnx.graphdef(jl_nnx.ImageTransform(crop=(crop, crop))) for crop in (4, 4, 5)]
    assert graphs[0] == graphs[1] != graphs[2]


def test_modules_show_their_options():
    for module in (jl_nnx.MemoryLoss, jl_linen.MemoryLoss):
        text = repr(module(recording, user_state=new_state(), normalization="full"))
        assert all(word in text for word in ("recording", "<dict>", "'full'"))
    assert "<array of shape (8, 8, 3)>" in repr(jl_nnx.ImageTransform(**AUGMENT))


def embed_function(kind, **options):
    """Returns a table module of NNX or Linen as a function of its table and its inputs."""
    if issubclass(kind, nn.Module):
        module = kind(5, 3, **options)
        return lambda x, *args, **kw: module.apply({"params": {"embedding": x}}, *args, **kw)
    graph, state = nnx.split(kind(5, 3, rngs=nnx.Rngs(0), **options))
    return lambda x, *args, **kw: nnx.merge(graph, jax.tree.map(lambda _: x, state))(*args, **kw)


@pytest.mark.parametrize(("ours", "flax"), [(jl_nnx, nnx), (jl_linen, nn)])
def test_promote_dtype_gets_the_table_and_forward_mode_works(ours, flax):
    def scale(*arrays, dtype, inexact):
        return [x / abs(x).max() for x in jax.tree.leaves(arrays)]

    def with_tangent(kind, then, **options):
        function = embed_function(kind, **options)
        return jax.jvp(lambda x: then(function(x, IDS[:1, :2])), (jnp.asarray(X),), (X * X,))

    for options in ({}, {"promote_dtype": scale}):
        expected = with_tangent(flax.Embed, lambda rows: rows.sum(-2), **options)
        np.testing.assert_allclose(
            with_tangent(ours.Embed, lambda rows: rows.sum(-2), **options), expected, 1e-5
        )
        np.testing.assert_allclose(
            with_tangent(ours.EmbedBag, lambda rows: rows, **options), expected, 1e-5
        )


@pytest.mark.parametrize("ours", [jl_nnx, jl_linen])
def test_embed_bag(ours):
    bag = embed_function(ours.EmbedBag, mean=True, mode="fill", dtype=jnp.bfloat16)
    ids, weights, bags = IDS - 1, np.abs(normal(IDS.shape)), np.indices(IDS.shape)[0]
    expected = reference.gather_sum(X, ids, bags, 2, weights, mean=True)
    reference.assert_close(bag(X, ids, weights=weights), expected, jnp.bfloat16)
    reference.assert_close(bag(X, ids, bags, 2, weights=weights), expected, jnp.bfloat16)

    def cast(*arrays, dtype, inexact):
        return [x.astype(dtype) for x in jax.tree.leaves(arrays)]

    hooked = embed_function(ours.EmbedBag, dtype=jnp.bfloat16, promote_dtype=cast)
    assert hooked(X, IDS, weights=weights).dtype == jnp.bfloat16


@pytest.mark.parametrize("ours", [jl_nnx, jl_linen])
def test_embed_bag_with_a_maximum(ours):
    bag = embed_function(ours.EmbedBag, max=True, mode="fill", dtype=jnp.bfloat16)
    ids, cotangent = np.int32([[3, 0, -1], [-1, -1, -1]]), np.ones((2, 3), jnp.bfloat16)
    maxima, pull_back = jax.vjp(lambda x: bag(x, ids), jnp.asarray(X))
    expected, gradient = reference.gather_max(X, ids, np.indices(ids.shape)[0], 2, cotangent)
    reference.assert_close(maxima, [expected[0], np.zeros(3)], jnp.bfloat16)
    reference.assert_close(pull_back(cotangent)[0], gradient, np.float32)
    with pytest.raises(ValueError, match="max=True, which takes no weights"):
        bag(X, ids, weights=np.ones(ids.shape))


@pytest.mark.slow
def test_an_nnx_module_keeps_edges_as_an_attribute():
    bag = jl_nnx.EmbedBag(3, 2, rngs=nnx.Rngs(0))
    bag.edges = jl.Edges([2, 0], [0, 1], 3, 2)
    rows = nnx.jit(lambda bag: bag(bag.edges))(bag)
    np.testing.assert_array_equal(rows, bag.embedding[...][::-2])


@pytest.mark.slow
@pytest.mark.skipif(jax.device_count() < 2, reason="needs two devices")
def test_embed_takes_out_sharding_on_an_auto_mesh():
    with jax.set_mesh(jax.make_mesh((2,), ("d",), (jax.sharding.AxisType.Auto,))):
        rows = embed_function(jl_nnx.Embed)(X, IDS, out_sharding=jax.P("d"))
        uneven = embed_function(jl_nnx.Embed)(X, IDS[:1], out_sharding=jax.P("d"))
    assert rows.sharding.spec[0] == "d"
    np.testing.assert_array_equal(rows, X[IDS])
    np.testing.assert_array_equal(uneven, X[IDS[:1]])


def test_embed_takes_out_sharding_with_no_mesh_as_flax_does():
    ours, flax = (
        embed_function(module.Embed)(X, IDS, out_sharding=jax.P("d")) for module in (jl_nnx, nnx)
    )
    np.testing.assert_array_equal(ours, flax)


@pytest.mark.parametrize("ours", [jl_nnx, jl_linen])
@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("Embed", {"mode": "pad"}, "mode must be"),
        ("EmbedBag", {"mode": "max"}, "unless you pass mean=True or max=True"),
        ("EmbedBag", {"mean": "sum"}, "mean must be True or False"),
        ("EmbedBag", {"mean": True, "max": True}, "mean and max are both True"),
        ("EmbedBag", {"implementation": "tpu"}, "implementation must be"),
        ("BatchReindex", {"fill_value": 1}, "fill_value needs mode='fill'"),
        ("BatchReindex", {"dtype": int}, "dtype must be floating"),
        ("BatchReindex", {"axis": 0.5}, "axis must be a Python int"),
        ("MemoryLoss", {"callback": abs, "gradient": "auto"}, "gradient must be"),
        ("MemoryLoss", {"callback": abs, "normalization": "mean"}, "normalization must be"),
        ("ImageTransform", {"crop": 0}, "must be at least 1"),
        ("ImageTransform", {"gamma": 2.0}, "gamma must be a pair"),
        ("Embed", {"dtype": "bfloat"}, "dtype must be a dtype"),
        ("EmbedBag", {"param_dtype": 16}, "param_dtype must be a dtype"),
    ],
)
def test_options_are_checked_when_a_module_is_built(ours, name, options, message):
    kind = getattr(ours, name)
    build = functools.partial(embed_function, kind) if "Embed" in name else kind
    with pytest.raises((TypeError, ValueError), match=message):
        build(**options)
