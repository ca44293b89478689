"""Running a primitive outside `jit`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jaxlayers.common.eager import run_compiled


@pytest.mark.parametrize("disable_jit", [False, True])
def test_a_primitive_is_compiled_once_for_each_parameter(disable_jit):
    lowered = []

    def fill(x, value):
        lowered.append(value)
        return jnp.full_like(x, value)

    primitive = Primitive("fill")
    primitive.def_abstract_eval(lambda x, value: x)
    primitive.def_impl(functools.partial(run_compiled, primitive))
    mlir.register_lowering(primitive, mlir.lower_fun(fill, multiple_results=False))
    with jax.disable_jit(disable_jit):
        results = [primitive.bind(np.float32(1), value=value) for value in (0, -0.0, 0, -0.0)]
    assert np.signbit(results).tolist() == [False, True, False, True]
    assert len(lowered) == 2
