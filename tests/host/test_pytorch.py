import collections
import sys
from concurrent.futures import ThreadPoolExecutor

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


def modules(torch):
    """Returns, by name, functions that make a module for inputs of shape [2, 4, 6]."""
    nn = torch.nn

    class Apply(nn.Module):
        def __init__(self, function, inner=None):
            super().__init__()
            self.function, self.inner = function, inner

        def forward(self, x):
            return self.function(self.inner, x)

    def forces(energy, x):
        return -torch.autograd.grad(energy(x).sum(), x, create_graph=True)[0]

    def sparse_table(_, x):
        return torch.gather(x, 1, torch.tensor([[[0, 2, 2]]]), sparse_grad=True)

    def padded(encoder, x):
        return encoder(x, src_key_padding_mask=torch.arange(4) >= torch.tensor([[4], [2]]))

    def encoder():
        return nn.TransformerEncoder(nn.TransformerEncoderLayer(6, 2, 8, batch_first=True), 1)

    return {
        "in place": lambda: nn.Sequential(nn.ReLU(inplace=True), nn.Linear(6, 3)),
        "convolution": lambda: nn.Sequential(nn.Conv1d(4, 3, 3), nn.BatchNorm1d(3), nn.SiLU(True)),
        "transposed convolution": lambda: nn.ConvTranspose2d(2, 1, 2),
        "norms": lambda: nn.Sequential(nn.GroupNorm(2, 4), nn.LayerNorm(6), nn.Linear(6, 2)),
        "spectral norm": lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(6, 2)),
        "pool with indices": lambda: nn.MaxPool1d(2, return_indices=True),
        "upsampling": lambda: nn.Upsample(scale_factor=2, mode="linear"),
        "identity": nn.Identity,
        "LSTM": lambda: nn.LSTM(6, 3),
        "GRU": lambda: nn.GRU(6, 3, bidirectional=True),
        "attention": lambda: Apply(lambda m, x: m(x, x, x), nn.MultiheadAttention(6, 2)),
        "transformer with padding": lambda: Apply(padded, encoder()),
        "force field": lambda: Apply(forces, nn.Sequential(nn.Linear(6, 3), nn.Tanh())),
        "sparse gather": lambda: Apply(sparse_table),
        "named result": lambda: Apply(lambda _, x: x.max(1)),
        "bfloat16": lambda: nn.Sequential(nn.LayerNorm(6), nn.Linear(6, 2)).bfloat16(),
        "bfloat16 LSTM": lambda: nn.LSTM(6, 3).bfloat16(),
        "float16": lambda: nn.Sequential(nn.ReLU(inplace=True), nn.Linear(6, 2)).half(),
    }


def tensors_in(result):
    return (
        [x for part in result for x in tensors_in(part)] if isinstance(result, tuple) else [result]
    )


def plain(result):
    if isinstance(result, tuple):
        return tuple(map(plain, result))
    return (result.float() if result.is_floating_point() else result.int()).numpy(force=True)


@pytest.mark.usefixtures("unoptimized")
def test_modules_agree_with_pytorchs_own_values_and_gradients(torch, subtests):
    def squares(result):
        return sum(x.float().square().sum() for x in tensors_in(result) if x.is_floating_point())

    for name, make in modules(torch).items():
        with subtests.test(name):
            torch.manual_seed(0)
            module, dtype = make().eval(), name.split()[0] if "float" in name else "float32"
            leaf = torch.tensor(normal(2, 4, 6), dtype=getattr(torch, dtype), requires_grad=True)
            result = module(leaf.clone())
            (grad,) = torch.autograd.grad(squares(result), leaf)
            expected, grad = plain(result), plain(grad.to_dense())

            def layer(x, module=module, like=expected):
                out = jl.torch_call(module, x, out_like=like)
                return sum((y**2).sum() for y in jax.tree.leaves(out) if y.dtype == "f"), out

            loss = loss_of(jl.torch_callback(lambda x, module=module: squares(module(x))))
            step = jax.jit(
                lambda x, f=layer, g=loss: (jax.grad(f, has_aux=True)(x), jax.grad(g)(x))
            )
            (through_layer, out), through_loss = step(jnp.asarray(plain(leaf), dtype))
            assert_close(out, expected)
            assert_close(np.float32([through_layer, through_loss]), np.stack([grad, grad]))
            assert all(parameter.grad is None for parameter in module.parameters())


def test_results_are_matched_by_key_in_any_kind_of_container(torch):
    class Output(collections.OrderedDict):
        """As the models of Hugging Face return."""

    def fn(x):
        return Output(z=2 * x, top=x.max(1), nested=collections.OrderedDict(b=[3 * x], a=5 * x))

    Top = collections.namedtuple("Top", ["indices", "values"])
    top = Top(X.argmax(1), X.max(1))
    like = collections.OrderedDict(top=top, nested={"a": 5 * X, "b": (3 * X,)}, z=2 * X)
    assert_close(jl.torch_call(fn, X, out_like=like), like)
    grad = jax.grad(lambda x: jl.torch_call(fn, x, out_like=like)["nested"]["b"][0].sum())(X)
    assert_close(grad, 3)
    callback = jl.torch_callback(lambda x: jl.LossResult(x, aux=fn(x)))
    assert_close(jl.memory_loss(callback, X, aux_like=like)[1], like)
    for wrong in ({"z": X, "top": top}, {**like, "top": (X,)}, {"y": X, "top": X, "nested": X}):
        with pytest.raises(ValueError, match="out has the structure"):
            jl.torch_call(fn, X, out_like=wrong)


def test_an_input_that_serves_as_a_sparse_embedding_table(torch):
    def lookup(table):
        return torch.nn.functional.embedding(torch.tensor([0, 2, 2, 3]), table, sparse=True)

    grad = jax.grad(lambda x: jl.torch_call(lookup, x, out_like=x).sum())(X)
    assert_close(grad, np.outer([1, 0, 2, 1], np.ones(3)))


def test_a_float32_module_takes_16_bit_inputs(torch):
    module, x = torch.nn.Linear(3, 3).eval(), jnp.asarray(X, jnp.bfloat16)
    expected = plain(module(torch.tensor(np.float32(x))))
    assert_close(jl.torch_call(module, x, out_like=X), expected)


def test_a_16_bit_module_in_training_mode_runs_once(torch):
    norm, calls = torch.nn.BatchNorm1d(3).bfloat16(), []

    def fn(x, user_state):
        user_state.append(x.dtype)
        return norm(x)

    jl.memory_loss(jl.torch_callback(fn), jnp.asarray(X, jnp.bfloat16), user_state=calls)
    assert calls == [torch.float32]
    assert norm.num_batches_tracked == 1
    assert_close(plain(norm.running_mean), 0.1 * X.mean(0), 2e-2, 1e-3)


def test_a_16_bit_module_takes_a_dict_of_inputs(torch):
    class Model(torch.nn.Linear):
        def forward(self, batch):
            return super().forward(batch["x"][0])[batch["rows"]]

    module, rows = Model(3, 3).bfloat16().eval(), np.array([3, 2, 1, 0])
    expected = module({"x": [torch.tensor(X).bfloat16()], "rows": rows})
    batch = {"x": [jnp.asarray(X, jnp.bfloat16)], "rows": rows}
    assert_close(jl.torch_call(module, batch, out_like=X), plain(expected))


def test_only_the_callbacks_own_modules_get_16_bit_arguments(torch):
    module, x = torch.nn.Linear(3, 3).bfloat16(), jnp.asarray(X, jnp.bfloat16)
    with pytest.raises(RuntimeError, match=r"x\.bfloat16\(\)"):
        jl.memory_loss(jl.torch_callback(lambda x: x @ module.weight), x)
    with ThreadPoolExecutor(1) as pool, pytest.raises(RuntimeError, match="dtype"):
        jl.memory_loss(jl.torch_callback(lambda x: pool.submit(module, x).result()), x)
    with pytest.raises(RuntimeError, match="dtype"):
        module(torch.tensor(X))


def test_code_that_autograd_cannot_follow_has_a_value(torch):
    assert_close(jl.torch_call(lambda x: np.sin(x.numpy()), X, out_like=X), np.sin(X))


def test_the_callers_inference_mode_does_not_reach_the_module(torch):
    with torch.inference_mode():
        assert_close(jax.grad(lambda x: jl.torch_call(torch.sin, x, out_like=x))(1.0), np.cos(1))
        assert_close(jax.grad(loss_of(jl.torch_callback(torch.sin)))(1.0), np.cos(1))


def test_without_torch_the_error_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(ImportError, match=r"pip install 'jaxlayers\[torch\]'"):
        jl.torch_callback(sum)
