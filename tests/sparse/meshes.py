"""A sharded training step, and what its compiled program sends between devices."""

import functools
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxlayers as jl
from tests.sparse.helpers import assert_close, sparse_step

ROWS, WIDTH, BATCH = 2**15, 16, 32
OPTIMIZER = jl.lazy(
    optax.chain(optax.clip_by_global_norm(1.0), optax.trace(0.5), jl.rowwise_adagrad(0.1, 0.1))
)
COLLECTIVE = r" = (.*?) (?:all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter)[(-]"


def loss(params, ids):
    rows = jl.batch_reindex(params["table"], ids[:, 0], mode="fill")
    rows += jl.gather_sum(params["table"], ids, mean=True, mode="fill")
    return jnp.sin((rows * params["w"]).sum(1)).mean()


STEP = sparse_step(loss, {"table": True, "w": False}, OPTIMIZER)


def inputs():
    rng = np.random.default_rng(0)
    params = {"table": rng.normal(size=(ROWS, WIDTH)).astype("f4"), "w": np.ones(WIDTH, "f4")}
    return params, (rng.integers(-1, 41, (2, BATCH, 3)) * (ROWS // 40)).astype(np.int32)


def two_steps(step, params, state, batches):
    for ids in batches:
        params, state, value = step(params, state, ids)
    return params, state, value


@functools.cache
def on_one_device():
    params, batches = inputs()
    return jax.device_get(two_steps(jax.jit(STEP), params, OPTIMIZER.init(params), batches))


def largest_message(program):
    """Returns the most values that one collective of a compiled program gives a device."""
    shapes = re.findall(r"\[([\d,]*)\]", " ".join(re.findall(COLLECTIVE, program.as_text())))
    return max(math.prod(map(int, re.findall(r"\d+", shape))) for shape in shapes)


def check(mesh, table_spec, batch_spec, step=STEP):
    """Checks the results, their shardings, the messages and the scratch."""

    def place(x, spec):
        return jax.make_array_from_callback(x.shape, jax.NamedSharding(mesh, spec), x.__getitem__)

    def as_table(x):
        return place(np.asarray(x), jax.P(*table_spec[: x.ndim]) if len(x) == ROWS else jax.P())

    params, batches = inputs()
    params, state = jax.tree.map(as_table, (params, OPTIMIZER.init(params)))
    batches = [place(ids, batch_spec) for ids in batches]
    # On an Auto mesh, the compiler would split the small leaves too. The large ones are left to it.
    kept = jax.tree.map(lambda x: None if len(x) == ROWS else x.sharding, (params, state))
    step = jax.jit(step, donate_argnums=(0, 1), out_shardings=(*kept, None))
    program = step.lower(params, state, batches[0]).compile()
    assert largest_message(program) <= 4 * BATCH * WIDTH, "a message is larger than the batch"
    part = params["table"].addressable_shards[0].data
    assert program.memory_analysis().temp_size_in_bytes < part.nbytes / 4

    shardings = [x.sharding for x in jax.tree.leaves((params, state))]
    actual = jax.tree.leaves(two_steps(program, params, state, batches))
    assert all(
        x.sharding.is_equivalent_to(s, x.ndim) for x, s in zip(actual, shardings, strict=False)
    )
    for x, expected in zip(actual, jax.tree.leaves(on_one_device()), strict=True):
        replicas = {}
        for shard in x.addressable_shards:
            assert_close(shard.data, expected[shard.index])
            bits = np.asarray(shard.data).tobytes()
            assert replicas.setdefault(str(shard.index), bits) == bits
