import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxlayers as jl
from tests.host.callbacks import assert_close, loss_of, normal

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


def test_a_frozen_module_between_two_layers(torch, run):
    module = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.Dropout(), torch.nn.Tanh())
    with pytest.raises(ValueError, match=r"Sequential is in training mode.*eval\(\)"):
        jl.torch_call(module, X, out_like=X[:, :2])
    module.eval()
    weight, bias = (parameter.detach().numpy() for parameter in module.parameters())

    def step(layer):
        return run(jax.value_and_grad(lambda x: (layer(jnp.sin(x)) ** 2).sum()))(X)

    actual = step(lambda x: jl.torch_call(module, x, out_like=X[:, :2]))
    assert_close(actual, step(lambda x: jnp.tanh(x @ weight.T + bias[None])))
    assert all(parameter.grad is None for parameter in module.parameters())


def test_a_torch_layer_with_several_inputs_and_outputs(torch):
    def fn(x, rows, scale):
        return {"y": x[rows] * scale, "top": x.argmax(), "constant": torch.ones(())}

    def loss(x, scale):
        like = {"y": X[:2], "top": 0, "constant": 0.0}
        out = jl.torch_call(fn, x, np.array([1, 1]), scale, out_like=like, argnums=0)
        return out["y"].sum() + out["constant"], out["top"]

    grads, top = jax.grad(loss, (0, 1), has_aux=True)(X, 3.0)
    assert_close((grads, top), ((np.outer([0, 6, 0, 0], np.ones(3)), 0), X.argmax()))
    with pytest.raises(TypeError, match="No output of the module has a gradient"):
        jax.grad(lambda x: jl.torch_call(torch.Tensor.detach, x, out_like=x))(1.0)


def test_without_torch_the_error_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(ImportError, match=r"pip install 'jaxlayers\[torch\]'"):
        jl.torch_callback(sum)
