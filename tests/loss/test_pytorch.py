import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxlayers as jl
from tests.loss.callbacks import assert_close, loss_of, normal

X = normal(4, 3)


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def test_pytrees_aux_state_and_unused_inputs(torch, run):
    layer = torch.nn.Linear(3, 1, bias=False)

    def fn(batch, unused, user_state):
        out = user_state(batch.pop("x"))
        return jl.LossResult(out, aux=out[:, 0].bfloat16(), count=torch.tensor(2))

    loss = loss_of(jl.torch_callback(fn), user_state=layer, aux_like=X[:, 0])
    with torch.no_grad():
        (value, aux), grads = run(jax.value_and_grad(loss, (0, 1), has_aux=True))({"x": X}, X)
    weight = layer.weight.detach().numpy()
    assert_close((value, grads), ((X @ weight.T).sum() / 2, ({"x": weight.repeat(4, 0) / 2}, 0)))
    assert_close(aux, X @ weight[0], rtol=1e-2)
    assert layer.weight.grad is None


def test_argnums_leaves_out_what_torch_cannot_differentiate(torch):
    callback = jl.torch_callback(torch.nn.functional.cross_entropy, argnums=0)
    jl.check_gradient(callback, X, np.int32([0, 1, 2, 0]), np.float32([1, 2, 3]))


def test_in_place_changes_stay_in_torch(torch):
    callback = jl.torch_callback(lambda x, y: x * y.mul_(2), argnums=[0])
    y = jnp.asarray(X, jnp.bfloat16)
    before = np.array(y, np.float32)
    assert_close(jax.jit(jax.grad(loss_of(callback)))(X, y), before / 6)
    np.testing.assert_array_equal(np.array(y, np.float32), before)


def test_a_detached_loss_has_a_value_but_no_gradient(torch):
    loss = loss_of(jl.torch_callback(lambda x: x.sum().item()))
    assert_close(loss(X), X.sum())
    with pytest.raises(TypeError, match="returned no gradient"):
        jax.grad(loss)(X)


def test_without_torch_the_error_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(ImportError, match=r"pip install 'jaxlayers\[torch\]'"):
        jl.torch_callback(sum)
