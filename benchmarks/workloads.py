"""The six reindexing workloads, and the backward pass that the benchmarks time."""

import jax
import jax.numpy as jnp
import numpy as np

# The table's rows and columns, and the number of indices.
WORKLOADS = {
    "mining": (512, 128, 1536),
    "tokens": (32_000, 256, 32_768),
    "experts": (8192, 512, 16_384),
    "graph": (50_000, 64, 500_000),
    "hot": (8, 128, 131_072),
    "narrow": (100_000, 4, 1_000_000),
}


def draw_indices(name, rows, count):
    """Zipf(1.2) for tokens, each row equally often for experts, and uniform for the rest."""
    rng = np.random.default_rng(0)
    if name == "experts":
        ids = rng.permutation(count) % rows
    elif name == "tokens":
        ids = (rng.zipf(1.2, count) - 1) % rows
    else:
        ids = rng.integers(0, rows, count)
    return ids.astype(np.int32)


def backward(gather, rows, **compiler_options):
    """Returns the jitted pull-back of `gather(table, ids)`, as a function of cotangent and ids."""

    def pull_back(cotangent, ids):
        table = jnp.zeros((rows, cotangent.shape[1]), cotangent.dtype)
        return jax.vjp(lambda table: gather(table, ids), table)[1](cotangent)[0]

    return jax.jit(pull_back, compiler_options=compiler_options)
