"""One loss, written in NumPy, PyTorch and JAX, against optax."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxlayers as jl
from tests.host.callbacks import assert_close, make_mesh, normal, shard

pytestmark = pytest.mark.usefixtures("default_promotion")

BATCH, STEPS, CLASSES = 16, 3, 5
NORMALIZATIONS = ("valid", "full", "batch_size", "none")


def in_numpy(logits, labels):
    valid = labels >= 0
    shifted = logits - logits.max(-1, keepdims=True)
    log_p = shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))
    one_hot = labels[..., None] == np.arange(CLASSES)
    grad = (np.exp(log_p) - one_hot) * valid[..., None]
    return jl.LossResult(-(log_p * one_hot).sum(-1), (grad, None), count=valid.sum())


def in_jax(logits, labels):
    losses = -(jax.nn.log_softmax(logits) * jax.nn.one_hot(labels, CLASSES)).sum(-1)
    return jl.LossResult(losses, count=(labels >= 0).sum())


def in_torch(logits, labels):
    from torch.nn.functional import cross_entropy

    losses = cross_entropy(logits.movedim(-1, 1), labels, ignore_index=-1, reduction="none")
    return jl.LossResult(losses, count=(labels >= 0).sum())


@pytest.fixture(params=["numpy", "torch", "jax"])
def loss(request):
    if request.param == "jax":
        return functools.partial(jl.memory_loss, in_jax, gradient="autodiff")
    if request.param == "torch":
        pytest.importorskip("torch")
        return functools.partial(jl.memory_loss, jl.torch_callback(in_torch))
    return functools.partial(jl.memory_loss, in_numpy)


@jax.jit
def in_optax(logits, labels):
    def total(logits):
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, jnp.maximum(labels, 0))
        return jnp.where(labels >= 0, losses, 0).sum()

    return jax.value_and_grad(total)(logits)


@pytest.mark.parametrize("layout", ["eager", "jit", "Auto", "Explicit", "shard_map"])
def test_matches_optax_under_each_normalization(loss, layout):
    mesh = make_mesh("Auto" if layout == "Auto" else "Explicit")

    def step(logits, labels):
        results = {}
        for name in NORMALIZATIONS:
            function = functools.partial(loss, normalization=name, weight=0.5)
            if layout == "shard_map":
                function = functools.partial(function, axis_name="data")
                function = jax.shard_map(
                    function, mesh=mesh, in_specs=jax.P("data"), out_specs=jax.P()
                )
            results[name] = jax.value_and_grad(function)(logits, labels)
        return results

    if layout != "eager":
        step = jax.jit(step)
    logits = normal(BATCH, STEPS, CLASSES)
    rng = np.random.default_rng(0)
    whole = rng.integers(CLASSES, size=(BATCH, STEPS), dtype=np.int32)
    masked = np.where(rng.random(whole.shape) < 0.3, -1, whole)
    masked[:2] = -1  # The first device has no valid label at all.
    for labels in (whole, masked, np.full_like(whole, -1)):
        if layout in ("eager", "jit"):
            results = step(logits, labels)
        else:
            with jax.set_mesh(mesh):
                results = step(*shard((logits, labels), mesh, "data"))
        total, grad = in_optax(logits, labels)
        divisors = (max((labels >= 0).sum(), 1), BATCH * STEPS, BATCH, 1)
        for name, divisor in zip(NORMALIZATIONS, divisors, strict=True):
            assert_close(results[name], (0.5 * total / divisor, 0.5 * grad / divisor))
