"""The choice of implementation, exported programs and the persistent compilation cache."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxlayers as jl
from tests.reference import normal, uniform_ids
from tests.subprocesses import run_python

X, IDS = normal((5, 3)), uniform_ids(8, 0, 5)
GRADIENT = 2 * np.bincount(IDS, minlength=5)[:, None] * X
on_a_cpu = pytest.mark.skipif(jax.default_backend() != "cpu", reason="needs a CPU as the default")


def squares(implementation):
    return lambda x, ids: (jl.batch_reindex(x, ids, implementation=implementation) ** 2).sum()


def lowered(implementation, platform):
    traced = jax.jit(jax.grad(squares(implementation))).trace(X, IDS)
    return traced.lower(lowering_platforms=(platform,)).as_text()


@on_a_cpu
def test_the_native_kernel_is_the_default_on_a_cpu():
    assert jl.available_implementations() == ("cpu", "xla", "atomic")
    assert "jaxlayers_segment_sum" in lowered(None, "cpu")


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_accelerators_get_xla(platform):
    assert lowered(None, platform) == lowered("xla", platform)
    with pytest.raises(RuntimeError, match="'cpu' runs only on the platform 'cpu'"):
        lowered("cpu", platform)


@on_a_cpu
def test_a_named_implementation_that_cannot_run_raises():
    with pytest.raises(RuntimeError, match="'gpu' cannot run"):
        jl.batch_reindex(X, IDS, implementation="gpu")


@pytest.mark.slow
def test_without_the_kernel_it_warns_once_and_works():
    done = run_python(
        """
        import sys, warnings
        sys.modules["_jaxlayers_cpu"] = None
        import jax, jax.numpy as jnp, jaxlayers as jl
        warnings.simplefilter("always", RuntimeWarning)
        for n in (2, 3):
            print(jax.grad(lambda x: jl.batch_reindex(x, [1, 1]).sum())(jnp.ones(n)))
        print(jl.available_implementations())
        """,
        env={"JAX_PLATFORMS": "cpu"},
    )
    assert done.stdout.splitlines() == ["[0. 2.]", "[0. 2. 0.]", "('xla', 'atomic')"]
    assert done.stderr.count('slower "xla"') == 1
    assert "<string>:7" in done.stderr
    assert "Install GCC or Clang" in done.stderr


@pytest.mark.parametrize("implementation", ["xla", None])
def test_export_with_its_gradient(implementation):
    export = jax.export.export(jax.jit(squares(implementation)), platforms=["cpu", "cuda", "tpu"])
    restored = jax.export.deserialize(export(X, IDS).serialize(vjp_order=1))
    np.testing.assert_allclose(jax.grad(restored.call)(X, IDS), GRADIENT, 1e-5)


def test_export_with_a_symbolic_number_of_indices():
    ids = jax.ShapeDtypeStruct(jax.export.symbolic_shape("count"), jnp.int32)
    exported = jax.export.export(jax.jit(jl.batch_reindex))(X, ids)
    np.testing.assert_array_equal(exported.call(X, IDS), X[IDS])


@on_a_cpu
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_export_on_a_mesh(kind):
    mesh = jax.make_mesh((8,), ("d",), (kind,))
    args = jax.device_put((X, IDS), (NamedSharding(mesh, P()), NamedSharding(mesh, P("d"))))
    with jax.set_mesh(mesh):
        exported = jax.export.export(jax.jit(jax.grad(squares("xla"))))(*args)
        np.testing.assert_allclose(exported.call(*args), GRADIENT, 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("mesh", ["none", "Explicit", "Auto"])
def test_persistent_compilation_cache(mesh, tmp_path):
    code = """
        import sys, jax, numpy as np, jaxlayers as jl
        from jax.sharding import AxisType, NamedSharding, PartitionSpec as P
        ids = np.array([0, 2, 2, 2], np.int32)
        if sys.argv[1] != "none":
            mesh = jax.make_mesh((2,), ("d",), (AxisType[sys.argv[1]],))
            ids = jax.device_put(ids, NamedSharding(mesh, P("d")))
        events = []
        jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
        for implementation in sys.argv[2:]:
            options = {"implementation": implementation or None}
            step = jax.jit(jax.grad(lambda x, ids: jl.batch_reindex(x, ids, **options).sum()))
            result = np.asarray(step(np.ones(3, np.float32), ids))
            print(result, sum("cache_hits" in event for event in events))
    """
    env = {
        "JAX_PLATFORMS": "cpu",
        "JAX_NUM_CPU_DEVICES": "2",
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        "JAX_REMOVE_CUSTOM_PARTITIONING_PTR_FROM_CACHE_KEY": str(mesh == "Auto"),
    }
    assert run_python(code, mesh, "", env=env).stdout == "[1. 0. 3.] 0\n"
    assert run_python(code, mesh, "xla", "", env=env).stdout == "[1. 0. 3.] 0\n[1. 0. 3.] 1\n"
