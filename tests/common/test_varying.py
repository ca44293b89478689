"""The mesh axes that values vary over inside `shard_map`."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxlayers.common.varying import vary, vary_alike, varying_axes


def on_a_mesh(function):
    """Calls `function` on one array that varies over the axis "a", and one that varies over "b"."""
    mesh = jax.make_mesh((2, 2), ("a", "b"), (jax.sharding.AxisType.Auto,) * 2)
    mapped = jax.shard_map(
        function, mesh=mesh, in_specs=(jax.P("a"), jax.P("b")), out_specs=jax.P(("a", "b"))
    )
    return jax.jit(mapped)(np.float32([1, 2]), np.float32([10, 20])).tolist()


def test_every_leaf_comes_to_vary_over_the_axes_of_all():
    def total(x, y):
        leaves = [x, y, jnp.zeros(1)]
        assert list(map(varying_axes, leaves)) == [{"a"}, {"b"}, set()]
        assert list(map(varying_axes, vary_alike(leaves))) == [{"a", "b"}] * 3
        return sum(vary_alike(leaves))

    assert on_a_mesh(total) == [11, 21, 12, 22]


def test_the_gradient_is_summed_over_the_newly_marked_axes():
    def gradient(x, y):
        both = {"a", "b"}
        return vary(jax.vjp(lambda x: vary(x, both), x)[1](x * y)[0], both)

    assert on_a_mesh(gradient) == [30, 30, 60, 60]
