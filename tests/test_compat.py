"""What compat.py relies on. A failure here means that JAX has changed, and compat.py must."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import io_callback
from jax.experimental.custom_partitioning import custom_partitioning
from jax.extend.core import Primitive, set_current_trace
from jax.interpreters import mlir
from jax.sharding import AxisType, NamedSharding

import jaxlayers as jl
from jaxlayers import compat
from tests.subprocesses import run_python


def test_the_device_for_callbacks_belongs_to_a_client_of_its_own():
    device = compat.device_for_callbacks()
    if device is None:
        pytest.skip("This JAX needs no second client.")
    assert device.client is not jax.devices("cpu")[0].client, "It would share XLA's thread pool."
    with jax.default_device(device):
        doubled = jnp.asarray(np.arange(3)) * 2
    assert doubled.devices() == {device}, "JAX no longer runs code on another client's device."
    assert doubled.tolist() == [0, 2, 4]


def test_the_borrowed_effects_are_those_of_the_io_and_debug_callbacks():
    own = jax.make_jaxpr(lambda: (io_callback(print, None), jax.debug.callback(print)))().effects
    assert set(own) == compat.io_effects("why"), "A callback's effect has changed."


def test_transformations_treat_the_borrowed_effect_as_their_own():
    primitive = Primitive("effectful")
    primitive.def_effectful_abstract_eval(lambda x: (x, compat.io_effects("the explanation")))

    def function(x):
        primitive.bind(jax.lax.stop_gradient(x))
        return x * x

    def loop(x):
        return jax.lax.scan(lambda x, _: (function(x), None), x, length=2)[0]

    assert jax.make_jaxpr(loop)(1.0).effects, "scan has lost the effect."
    assert "effectful" in str(jax.make_jaxpr(jax.grad(loop))(1.0)), "grad has dropped the call."
    with pytest.raises(NotImplementedError, match="the explanation"):
        jax.make_jaxpr(jax.grad(jax.checkpoint(function)))(1.0)


@pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices")
def test_the_forged_context_lets_a_lowering_rule_use_custom_partitioning():
    sizes = []

    def partition(mesh, operands, result):
        sizes.append(operands[0].sharding.shard_shape(operands[0].shape))
        return mesh, jnp.negative, result.sharding, (operands[0].sharding,)

    negative = custom_partitioning(lambda x: -x)
    negative.def_partition(partition, sharding_rule="i -> i")

    def lower(ctx, x):
        forged = compat.partitioning_context(ctx)
        assert forged, "A program for several devices no longer has a ShardingContext."
        return mlir.lower_fun(negative, multiple_results=False)(forged, x)

    primitive = Primitive("partitioned")
    primitive.def_abstract_eval(lambda x: x)
    mlir.register_lowering(primitive, lower)
    split = NamedSharding(jax.make_mesh((4,), ("d",), (AxisType.Auto,)), jax.P("d"))
    assert jax.jit(primitive.bind, in_shardings=split)(np.arange(8)).tolist() == list(
        range(0, -8, -1)
    )
    assert sizes == [(2,)], "The forged mesh no longer spells out the compiler's shardings."


def test_scan_arity():
    def scanned(const, xs):
        return jax.lax.scan(lambda c, x: ((c[1] + const, c[0] + x), x), (const, const), xs)

    eqns = jax.make_jaxpr(scanned)(np.float32(0), np.ones(3, np.float32)).eqns
    assert compat.scan_arity(eqns[-1]) == (1, 2)


def test_a_dce_rule_is_told_which_results_are_used():
    pair, seen = Primitive("pair"), []
    pair.multiple_results = True
    pair.def_abstract_eval(lambda x: [x, x])
    mlir.register_lowering(pair, lambda _, x: [x, x])

    def rule(used, eqn):
        seen.append((list(used), eqn.primitive))
        return [True], eqn

    compat.register_dce_rule(pair, rule)
    jax.jit(lambda x: pair.bind(x)[1]).lower(0.0)
    assert seen[0] == ([False, True], pair)


@pytest.mark.slow
@pytest.mark.parametrize("forgets", [False, True])
def test_a_failed_callback_is_raised_again_at_exit_unless_it_is_forgotten(forgets):
    # On a single CPU device a callback runs synchronously, and JAX keeps no record of its failure.
    code = """
        import contextlib, sys
        import jax, numpy as np
        from jax.experimental import io_callback
        from jaxlayers import compat

        def handler():
            print("the handler runs", file=sys.stderr)
            if sys.argv[1] == "True":
                compat.clear_failed_callbacks()

        jax.config.update("jax_num_cpu_devices", 2)
        mesh = jax.make_mesh((2,), ("d",), (jax.sharding.AxisType.Auto,))
        specs = {"in_specs": jax.P("d"), "out_specs": jax.P("d"), "check_vma": False}
        fail = jax.shard_map(lambda x: io_callback(lambda _: 1 / 0, x, x), mesh=mesh, **specs)
        with contextlib.suppress(Exception):
            jax.block_until_ready(jax.jit(fail)(np.ones(2, np.float32)))
        compat.run_at_exit_before_jax(handler)
        compat.run_at_exit_before_jax(handler)
    """
    _, afterwards = run_python(code, forgets).stderr.split("the handler runs")
    assert ("Exception ignored in atexit callback" in afterwards) != forgets, afterwards


@pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices")
def test_a_lowering_rule_can_tell_where_its_program_will_run():
    seen = []

    def lower(ctx, x):
        seen.append(
            (compat.platforms(ctx), compat.is_for_export(ctx), compat.sees_whole_arrays(ctx))
        )
        return [x]

    primitive = Primitive("observer")
    primitive.def_abstract_eval(lambda x: x)
    mlir.register_lowering(primitive, lower)
    mesh, x = jax.make_mesh((4,), ("d",), (AxisType.Auto,)), np.arange(8)
    split = jax.device_put(x, NamedSharding(mesh, jax.P("d")))
    manual = jax.shard_map(primitive.bind, mesh=mesh, in_specs=jax.P("d"), out_specs=jax.P("d"))
    jax.export.export(jax.jit(primitive.bind), platforms=["tpu"])(x)
    for function, argument in [(primitive.bind, x), (primitive.bind, split), (manual, split)]:
        jax.jit(function).trace(argument).lower(lowering_platforms=("cpu",))
    on_cpu = [(("cpu",), False, whole) for whole in (True, False, True)]
    assert seen == [(("tpu",), True, True), *on_cpu]


@pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices")
def test_xla_propagates_a_sharding_through_shard_like():
    split = NamedSharding(jax.make_mesh((4,), ("d",), (AxisType.Auto,)), jax.P("d"))
    x, values = jax.device_put(np.ones((8, 3), np.float32), split), np.arange(8, dtype=np.float32)
    result = jax.jit(lambda x: compat.shard_like(jnp.asarray(values), x, 1))(x)
    assert result.sharding.shard_shape((8,)) == (2,), "XLA now removes the select too early."
    assert result.tolist() == values.tolist()


def test_xla_keeps_the_dependence_of_the_zero():
    compiled = jax.jit(compat.zero_that_depends_on).lower(np.float32(0)).compile()
    assert "popcnt" in compiled.as_text(), "XLA now knows that the result is zero."
    all_bits_set = np.int32(-1).view(np.float32)
    assert compiled(all_bits_set) == 0


@pytest.mark.skipif(jax.__version_info__ < (0, 11), reason="JAX 0.10 fuses through the barrier")
def test_xla_stores_what_is_materialized():
    def scratch(hint):
        first = jax.jit(lambda x: hint(jnp.sin(x))[0])
        return first.lower(np.ones(1000, np.float32)).compile().memory_analysis().temp_size_in_bytes

    assert scratch(lambda x: x) < 4000 <= scratch(compat.materialize)


def test_xla_sums_scatters_into_zeros_in_one_buffer_without_merging_them():
    numbers = jax.lax.ScatterDimensionNumbers((1,), (0,), (0,))

    def total(*parts):
        first, *rest = (compat.scatter_into_zeros((1000, 8), *part, numbers) for part in parts)
        return sum(rest, first)

    parts = [(np.int32([[0], [i]]), np.ones((2, 8), np.float32)) for i in (1, 2, 3)]
    compiled = jax.jit(total).lower(*parts).compile()
    assert compiled(*parts)[:5, 0].tolist() == [3, 1, 1, 1, 0]
    assert compiled.memory_analysis().temp_size_in_bytes < 1000 * 8 * 4, "Each has its own table."
    assert "s32[6" not in compiled.as_text(), "XLA has merged the scatters' indices."


@pytest.mark.parametrize("width", [1, 32])
def test_xla_scatters_repeats_in_order_on_a_cpu(width):
    # There are enough updates for XLA to spread them over threads, if it ever does that.
    rng, numbers = np.random.default_rng(0), jax.lax.ScatterDimensionNumbers((1,), (0,), (0,))
    ids = rng.integers(1000, size=(2**21 // width, 1), dtype=np.int32)
    updates = rng.standard_normal((len(ids), width), np.float32)
    in_order = np.zeros((1000, width), np.float32)
    np.add.at(in_order, ids[:, 0], updates)
    scatter = jax.jit(lambda *x: compat.scatter_repeats_into_zeros(in_order.shape, *x, numbers))
    with jax.default_device(jax.devices("cpu")[0]):
        np.testing.assert_array_equal(scatter(ids, updates), in_order, "XLA changed the order.")


def test_groups_of_rows_are_reduced_as_windows():
    # test_compiled_for_gpus.py checks the code that a GPU gets for a window.
    rows = np.arange(24, dtype=np.float32).reshape(12, 2)
    add = jax.jit(lambda x: compat.reduce_groups_in_order(x, 3, jax.lax.add, 0))
    np.testing.assert_array_equal(add(rows), rows.reshape(4, 3, 2).sum(1))
    assert (
        "stablehlo.reduce_window" in jax.export.export(add, platforms=["cuda"])(rows).mlir_module()
    )


def test_scan_is_differentiable_without_scan3():
    def total(x):
        return jax.lax.scan(lambda c, x: (c + x * x, None), 0.0, x)[0]

    with jax.config._value_holders["jax_scan3"](True):
        # Once JAX can differentiate that loop, the sparse interpreter needs a rule for it.
        with pytest.raises(NotImplementedError):
            jax.grad(total)(jnp.ones(2))
        with compat.without_scan3():
            assert jax.grad(total)(jnp.ones(2)).tolist() == [2, 2]


@pytest.mark.parametrize(("remat3", "expected"), [(False, "remat2"), (True, "RematTraced")])
def test_operation_of_a_checkpoint(remat3, expected):
    with jax.config._value_holders["jax_remat3"](remat3):
        (eqn,) = jax.make_jaxpr(jax.checkpoint(jnp.sin))(1.0).eqns
    name, params = compat.operation_of(eqn)
    assert name == expected
    assert {"jaxpr", "policy"} <= params.keys()


@pytest.mark.parametrize(
    "operation",
    [
        jnp.sin,
        jax.jit(jnp.sin),
        jax.checkpoint(jnp.sin),
        jax.nn.relu,  # A custom_jvp.
        jax.custom_gradient(lambda x: (2 * x, lambda g: 2 * g)),  # A custom_vjp.
        lambda x: jnp.sin(jnp.asarray(x)),
    ],
)
def test_an_intercepting_trace_gets_just_the_operations_on_chosen_values(operation):
    class Negating(compat.InterceptingTrace):
        def intercepts(self, x):
            return x is self.chosen

        def interpret(self, apply):
            with set_current_trace(self.parent_trace):
                return [-x for x in apply(self.parent_trace)]

    @jax.jit
    def run(chosen, other):
        trace = Negating()
        trace.chosen = chosen
        with set_current_trace(trace):
            return operation(chosen), operation(other)

    expected = pytest.approx(float(operation(jnp.float32(1))))
    intercepted, passed_on = map(float, run(np.float32(1), np.float32(1)))
    assert -intercepted == expected
    assert passed_on == expected


def test_linen_keeps_a_stack_of_running_modules():
    class Outer(nn.Module):
        def __call__(self):
            return [type(module) for module in compat.running_linen_modules()]

    assert Outer().apply({}) == [Outer]
    assert compat.running_linen_modules() == []


def test_concrete_keys_inherit_abstract_methods():
    with pytest.raises(TypeError, match="ids of a RowGrad"):
        jax.tree.leaves(jl.RowGrad([0], jnp.ones(1), 2))[0].sum()
    with pytest.raises(NotImplementedError, match="abstract method sum"):
        jax.random.key(0).sum()
