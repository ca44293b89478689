"""Tests PyTorch's steps in `benchmarks.gpu`. CI runs that command on a stack without PyTorch."""

import numpy as np
import pytest

from benchmarks import gpu_reindex, gpu_steps

torch = pytest.importorskip("torch")


@pytest.mark.usefixtures("default_promotion", "unoptimized")
@pytest.mark.parametrize("name", gpu_steps.STEPS)
def test_pytorch_computes_what_plain_jax_does(name):
    if why := gpu_reindex.why_no_torch():
        pytest.skip(why)
    make, _ = gpu_steps.STEPS[name]
    calls = make(gpu_steps.Setting("float32", implementations=(), torch=torch, small=True))
    theirs, plain = gpu_reindex.as_jax(calls["PyTorch"]()), calls["plain JAX"]()
    np.testing.assert_allclose(theirs, plain, rtol=1e-3, atol=1e-3)
