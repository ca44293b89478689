"""What is particular to `implementation="atomic"`; the shared suite covers the rest."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxlayers as jl
from jaxlayers.reindex.backends import atomic
from tests.reference import assert_close, normal, uniform_ids
from tests.reindex.backends import cases

pytestmark = pytest.mark.usefixtures("unoptimized")


@pytest.mark.parametrize("poison", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_sums_and_dots_every_form_of_entries_with_any_indices(poison):
    forms = [form for form in cases.FORMS if not form.startswith("sorted")]
    inputs = [cases.case(form, 45, 9, dtype=jnp.bfloat16) for form in forms]
    y = jnp.asarray(cases.whole_numbers((9, 3, 2), seed=5))

    def both(x, entries, _):
        sums = atomic.gather_sum(x, entries, 9, np.float32, poison)
        return sums, atomic.gather_dot(x[0], y, entries)

    results = jax.jit(lambda inputs: [both(*each) for each in inputs])(inputs)
    for (x, _, plain), (sums, dots) in zip(inputs, results, strict=True):
        np.testing.assert_array_equal(sums, cases.gather_sum(x, plain, 9, poison))
        np.testing.assert_array_equal(dots, cases.gather_dot(x[0], y, plain))


@pytest.mark.slow
def test_every_function_and_its_gradient_agree_with_the_default_and_sort_nothing():
    # The table is long enough for the lookup to count as small, which the default would sort.
    x, ids, segments = normal((3000, 8)), uniform_ids(40, -1, 9), uniform_ids(40, -1, 5, 2)

    def step(implementation):
        options = {"mode": "fill", "implementation": implementation}

        def results(x):
            rows = jl.batch_reindex(x, ids, **options)
            names = ["sum", "mean", "max", "softmax", "logsumexp"]
            return [
                *(getattr(jl, f"segment_{name}")(rows, segments, 5, **options) for name in names),
                jl.gather_sum(x, ids, segments, 5, weights=rows[:, 0], **options),
                jl.gather_max(x, ids, segments, 5, **options),
                jl.gather_max(x, ids.reshape(5, 8), **options),
            ]

        def run(x):
            values, pull_back = jax.vjp(results, x)
            return values, pull_back([jnp.ones_like(value) for value in values])

        return jax.jit(run)

    program = step("atomic").trace(x).lower(lowering_platforms=("cuda",)).as_text()
    assert "stablehlo.sort" not in program
    assert "stablehlo.while" not in program
    jax.tree.map(assert_close, step("atomic")(x), step(None)(x))


@pytest.mark.parametrize("rows", [2, 100_000])
def test_a_half_precision_gradient_is_rounded_once(rows):
    def total(table):
        return jl.batch_reindex(table, np.ones(1000, np.int32), implementation="atomic").sum()

    gradient = jax.jit(jax.grad(total))(np.zeros((rows, 16), jnp.bfloat16))
    np.testing.assert_array_equal(gradient[:2].astype(np.float32), [[0] * 16, [1000] * 16])
