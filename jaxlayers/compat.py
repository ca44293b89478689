"""What differs between JAX versions, or leans on what JAX does not promise.

Each item has a test in `tests/test_compat.py` that fails when JAX changes under it.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.experimental import io_callback
from jax.extend.core import Effect, JaxprEqn, Primitive
from jax.interpreters import mlir, partial_eval


@functools.cache
def device_for_callbacks() -> "jax.Device | None":
    """Returns the default device for JAX code inside a CPU callback, or None for the usual one.

    JAX 0.10 copies a large NumPy array on the thread pool that runs the devices, and deadlocks when
    every thread is in a callback or waiting for one. A second client has a pool of its own. The
    first release known not to need it is 0.12.2.
    """
    if jax.__version_info__ >= (0, 12, 2):
        return None
    from jaxlib import xla_client

    client: Any = xla_client.make_cpu_client(asynchronous=False, num_devices=1)
    return client.devices()[0]


@functools.cache
def io_effects(explanation: str) -> frozenset[Effect]:
    """Returns the effect of `io_callback`, which JAX's transformations know but do not export.

    JAX refuses the effect under `jax.checkpoint` with an error that no primitive can intercept, but
    that prints the effect. This one equals JAX's own, and prints as `explanation`.
    """
    (original,) = jax.make_jaxpr(lambda: io_callback(print, None))().effects
    methods = {
        "__repr__": lambda _: explanation,
        "__eq__": lambda _, other: isinstance(other, type(original)),
        "__hash__": lambda _: hash(original),
    }
    return frozenset([type("HostEffect", (type(original),), methods)()])


def partitioning_context(ctx: mlir.LoweringRuleContext) -> mlir.LoweringRuleContext | None:
    """Returns `ctx` with the mesh that `custom_partitioning` needs, if there is work for it.

    JAX supplies a mesh only if it saw that primitive while tracing, when the number of devices is
    not known yet. The mesh serves only to spell out the compiler's shardings, so any device will
    do, and axes of prime sizes can spell the most: a reshape may split an axis of the real mesh.
    """
    context = ctx.module_context.axis_context
    if not isinstance(context, mlir.ShardingContext) or context.num_devices == 1:
        return None
    count, known = context.num_devices, ctx.avals_out[0].sharding.mesh
    if known.empty and len(set(_primes(count))) > 1:
        return None  # Six devices could be 2 x 3 or 3 x 2.
    sizes = tuple(prime for size in known.axis_sizes or [count] for prime in _primes(size))
    mesh = jax.sharding.AbstractMesh(sizes, tuple(f"prime{i}" for i in range(len(sizes))))
    context = mlir.ShardingContext(count, (jax.devices()[0],) * count, mesh)
    return ctx.replace(module_context=ctx.module_context.replace(axis_context=context))


def _primes(number: int) -> list[int]:
    factor = next((i for i in range(2, number + 1) if number % i == 0), None)
    return [factor, *_primes(number // factor)] if factor else []


def scan_arity(eqn: JaxprEqn) -> tuple[int, int]:
    """Returns how many of a `scan` equation's operands are constants, and how many the carry."""
    if "num_consts" in eqn.params:
        return eqn.params["num_consts"], eqn.params["num_carry"]
    consts, carry, _ = eqn.params["ft_in"].unpack()
    return len(consts), len(carry)


def register_dce_rule(
    primitive: Primitive,
    rule: Callable[[list[bool], JaxprEqn], tuple[list[bool], JaxprEqn | None]],
) -> None:
    """Lets `rule` simplify an equation, given which of its results are used.

    Newer versions pass more between those two arguments.
    """
    partial_eval.dce_rules[primitive] = lambda used, *rest: rule(used, rest[-1])
