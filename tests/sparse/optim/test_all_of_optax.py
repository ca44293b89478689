"""What `lazy` does with each transformation in optax and optax.contrib."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from optax import contrib

import jaxlayers as jl
from tests.sparse.helpers import assert_close, normal

pytestmark = [
    pytest.mark.usefixtures("unoptimized"),
    pytest.mark.filterwarnings("ignore::DeprecationWarning"),
]

# On batches that miss rows, these give the dense optimizer's weights.
EQUAL = """adagrad apply_if_finite centralize chain clip clip_by_block_rms clip_by_global_norm
    conditionally_mask conditionally_transform flatten freeze identity inject_hyperparams masked
    measure_with_ema monitor named_chain normalize normalize_by_update_norm partition polyak_sgd
    reduce_on_plateau scale scale_by_schedule selective_transform set_to_zero sgd sign_sgd snapshot
    split_real_and_imaginary stateless stateless_with_tree_map with_extra_args_support
    zero_nans""".split()  # noqa: SIM905
# These give what the dense optimizer would if the untouched rows of the table and of its state were
# zeros, and were then put back.
AS_DOCUMENTED = """acprop adabelief adadelta adam adamax adamaxw adamw adan adaptive_grad_clip
    add_decayed_weights ademamix adopt amsgrad cocob ema fromage keep_params_nonnegative lamb lars
    lion madgrad nadam nadamw novograd optimistic_adam optimistic_adam_v2
    optimistic_gradient_descent radam rmsprop rprop scale_by_param_block_norm
    scale_by_param_block_rms schedule_free schedule_free_adamw schedule_free_sgd signum
    simplified_ademamix trace yogi""".split()  # noqa: SIM905
# Only touched rows get noise, and each row's is drawn from a key of its own.
NOISY = ["add_noise", "noisy_sgd"]
REFUSED = {
    **dict.fromkeys(["adafactor", "galore", "lbfgs", "sm3"], "does not mirror its rows"),
    **dict.fromkeys(["MultiSteps", "apply_every", "sam"], "lose the others"),
    **dict.fromkeys(["dadapt_adamw", "dog", "dowg", "mechanize", "momo"], "tunes state"),
    **dict.fromkeys(["momo_adam", "prodigy", "scale_by_distance_over_gradients"], "tunes state"),
    **dict.fromkeys(["differentially_private_aggregate", "dpsgd"], "does not return updates"),
    **dict.fromkeys(["hutchinson_estimator_diag_hessian", "sophia"], "lazy gives the optimizer"),
    **dict.fromkeys(["muon", "scale_by_backtracking_linesearch"], "lazy gives the optimizer"),
    "scale_by_zoom_linesearch": "lazy gives the optimizer",
    "lookahead": "LookaheadParams",
}
# Each of these is another name for one above, or the part of one that comes before its rate.
PARTS = """inject_stateful_hyperparams multi_transform scale_by_acprop scale_by_adadelta
    scale_by_adam scale_by_adamax scale_by_adan scale_by_ademamix scale_by_adopt scale_by_amsgrad
    scale_by_belief scale_by_cocob scale_by_factored_rms scale_by_galore scale_by_lbfgs
    scale_by_learning_rate scale_by_lion scale_by_madgrad scale_by_muon scale_by_novograd
    scale_by_optimistic_gradient scale_by_polyak scale_by_radam scale_by_rms scale_by_rprop
    scale_by_rss scale_by_sign scale_by_simplified_ademamix scale_by_sm3 scale_by_stddev
    scale_by_trust_ratio scale_by_yogi""".split()  # noqa: SIM905

SGD = optax.sgd(0.1)
ARGUMENTS = {
    "MultiSteps": (SGD, 2),
    "adaptive_grad_clip": (0.1,),
    "add_decayed_weights": (0.1,),
    "add_noise": (0.1, 0.5, 0),
    "apply_if_finite": (optax.chain(optax.clip_by_block_rms(0.1), optax.adagrad(0.1)), 2),
    "chain": (optax.clip(0.5), SGD),
    "clip": (0.5,),
    "clip_by_block_rms": (0.1,),
    "clip_by_global_norm": (0.1,),
    "conditionally_mask": (SGD, lambda step: step % 2 == 0),
    "conditionally_transform": (SGD, lambda step: step % 2 == 0),
    "differentially_private_aggregate": (1.0, 0.1, 0),
    "dpsgd": (0.1, 1.0, 0.1, 0),
    "ema": (0.9,),
    "flatten": (optax.chain(optax.clip_by_global_norm(0.1), SGD),),
    "freeze": ({"table": False, "dense": True},),
    "lookahead": (SGD, 2, 0.5),
    "masked": (SGD, {"table": True, "dense": False}),
    "mechanize": (SGD,),
    "monitor": ({"norm": optax.tree.norm},),
    "named_chain": (("sgd", SGD),),
    "noisy_sgd": (0.1, 0.1, 0.5, 0),
    "partition": ({"a": SGD, "b": optax.adam(0.1)}, {"table": "a", "dense": "b"}),
    "sam": (SGD, SGD),
    "scale": (2.0,),
    "scale_by_backtracking_linesearch": (3,),
    "scale_by_schedule": (optax.linear_schedule(1.0, 0.1, 4),),
    "scale_by_zoom_linesearch": (3,),
    "schedule_free": (SGD, 0.1),
    "selective_transform": (SGD,),
    "snapshot": ("norm", optax.tree.norm),
    "split_real_and_imaginary": (SGD,),
    "stateless": (lambda grads, _: grads,),
    "stateless_with_tree_map": (lambda grad, _: -grad,),
    "trace": (0.9,),
    "with_extra_args_support": (SGD,),
}
PARAMS = {"table": normal(0, 7, 3), "dense": normal(1, 2)}
BATCHES = jnp.array([[0, 1, 1, -1], [2, 3, 0, 5], [5, 1, -1, -1], [3, 3, 3, 2]])


def make(name):
    function = getattr(optax, name, None) or getattr(contrib, name)
    if name == "inject_hyperparams":
        return function(optax.sgd)(optax.linear_schedule(1.0, 0.1, 4))
    if name == "measure_with_ema":
        return optax.monitor({"norm": function(optax.tree.norm, 0.9)})
    if name == "selective_transform":
        return function(SGD, freeze_mask={"table": False, "dense": True})
    has_rate = "learning_rate" in inspect.signature(function).parameters
    return function(*ARGUMENTS.get(name, (0.1,) * has_rate))


def gradients(params, ids):
    rows = jnp.sin(params["table"][ids]) + 0.5
    return {"table": jl.RowGrad(ids, rows, 7), "dense": jnp.cos(params["dense"])}


def lazy_step(optimizer, params, state, ids, **extra):
    updates, state = jl.lazy(optimizer).update(gradients(params, ids), state, params, **extra)
    return jl.apply_updates(params, updates), state


def dense_step(optimizer, params, state, ids, only_touched):
    kept = (jnp.isin(jnp.arange(7), ids) | ~only_touched)[:, None]

    def merged(new, old):
        return jnp.where(kept, new, old) if jnp.shape(new) == (7, 3) else new

    grads = gradients(params, ids)
    grads["table"] = grads["table"].to_dense()
    seen_params, seen_state = jax.tree.map(lambda x: merged(x, 0), (params, state))
    update = optax.with_extra_args_support(optimizer).update
    updates, new_state = update(grads, seen_state, seen_params, value=1.0)
    if jax.tree.structure(new_state) == jax.tree.structure(state):
        new_state = jax.tree.map(merged, new_state, state)
    return jax.tree.map(merged, optax.apply_updates(params, updates), params), new_state


def test_the_table_lists_every_transformation():
    functions = {
        n: f for m in (optax, contrib) for n, f in vars(m).items() if inspect.isfunction(f)
    }
    returns = {n: str(inspect.signature(f).return_annotation) for n, f in functions.items()}
    found = {name for name, kind in returns.items() if "GradientTransformation" in kind}
    found = {name for name in found if not name.startswith("_")}
    assert len(found) > 100
    assert not found - {*EQUAL, *AS_DOCUMENTED, *NOISY, *REFUSED, *PARTS}


QUICK = ("adamw", "apply_if_finite", "flatten", "monitor")


@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=() if n in QUICK else pytest.mark.slow) for n in EQUAL + AS_DOCUMENTED],
)
def test_equals_the_dense_optimizer_or_differs_as_documented(name):
    optimizer = make(name)

    @jax.jit
    def step(lazy, dense, ids):
        only_touched = np.bool_(name in AS_DOCUMENTED)
        return (
            lazy_step(optimizer, *lazy, ids, value=1.0),
            dense_step(optimizer, *dense, ids, only_touched),
        )

    lazy = dense = jax.tree.map(np.asarray, (PARAMS, jax.jit(optimizer.init)(PARAMS)))
    for ids in np.asarray(BATCHES):
        lazy, dense = jax.device_get(step(lazy, dense, ids))
    assert np.isfinite(lazy[0]["table"]).all()
    assert_close(lazy[0], dense[0], 1e-4)
    assert np.array_equal(lazy[0]["table"][4], PARAMS["table"][4])


@pytest.mark.slow
@pytest.mark.parametrize("name", NOISY)
def test_noise_depends_on_the_row_and_not_on_the_batch(name):
    optimizer, table = jl.lazy(make(name)), jnp.zeros((9, 4000))

    @jax.jit
    def noise(ids):
        grad = jl.RowGrad(ids, jnp.zeros((3, 4000)), 9)
        return optimizer.update(grad, optimizer.init(table), table)[0].to_dense()

    first, second = np.array(noise(jnp.array([5, 2, 1]))), np.array(noise(jnp.array([5, -1, 5])))
    assert np.array_equal(first[5], second[5])
    assert np.flatnonzero(first.any(1)).tolist() == [1, 2, 5]
    scale = 0.1 if name == "noisy_sgd" else 1
    np.testing.assert_allclose(first[[1, 2, 5]].std(1), scale * np.sqrt(0.1), rtol=0.05)
    assert abs(np.corrcoef(first[1], first[2])[0, 1]) < 0.06


@pytest.mark.parametrize("name", REFUSED)
def test_is_refused(name):
    optimizer = make(name)

    def loss(params):
        return jnp.sin(params["table"][BATCHES[0]]).sum()

    def step(params):
        extra = {"value": 1.0, "value_fn": loss, "grad": params} if "search" in name else {}
        extra |= {"value": 1.0} if "momo" in name else {}
        extra |= {"obj_fn": loss} if name[:4] in ("soph", "hutc") else {}
        grads = gradients(params, BATCHES[0])
        params = optax.LookaheadParams.init_synced(params) if name == "lookahead" else params
        return jl.lazy(optimizer).update(grads, optimizer.init(params), params, **extra)

    with pytest.raises(ValueError, match=REFUSED[name]):
        jax.eval_shape(step, {"table": PARAMS["table"], "dense": normal(2, 7)})
