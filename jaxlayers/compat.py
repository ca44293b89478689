"""What differs between JAX versions, or leans on what JAX or XLA does not promise.

Each function here has a test in `tests/test_compat.py`, which fails if JAX or XLA changes the
behaviour that the function relies on.
"""

import atexit
import contextlib
import functools
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import io_callback
from jax.extend.core import Effect, JaxprEqn, Primitive, take_current_trace
from jax.interpreters import mlir, partial_eval

Tree = TypeVar("Tree")


@functools.cache
def device_for_callbacks() -> "jax.Device | None":
    """Returns the default device for JAX code inside a CPU callback, or None for the usual one.

    JAX 0.10 copies a large NumPy array to a device on the thread pool that runs the devices, and
    deadlocks when every thread of that pool is in a callback or waiting for one. So this function
    returns a device of a second CPU client, which has its own thread pool. JAX 0.12.2 is the first
    release known not to need the second client.
    """
    if jax.__version_info__ >= (0, 12, 2):
        return None
    from jaxlib import xla_client

    client: Any = xla_client.make_cpu_client(asynchronous=False, num_devices=1)
    return client.devices()[0]


@functools.cache
def io_effects(explanation: str) -> frozenset[Effect]:
    """Returns effects that make JAX neither drop nor repeat a call. JAX does not export them.

    The first effect equals that of `io_callback`, but prints as `explanation`. Under
    `jax.checkpoint`, JAX refuses this effect with an error that no primitive can intercept. The
    error prints the effect, and so shows `explanation` to the user.

    The second effect is that of `jax.debug.callback`. Without it, differentiating a `scan` would
    drop any call whose result is unused.
    """
    (original,) = jax.make_jaxpr(lambda: io_callback(print, None))().effects
    methods = {
        "__repr__": lambda _: explanation,
        "__eq__": lambda _, other: isinstance(other, type(original)),
        "__hash__": lambda _: hash(original),
    }
    kept = jax.make_jaxpr(lambda: jax.debug.callback(print))().effects
    return frozenset([type("HostEffect", (type(original),), methods)(), *kept])


def clear_failed_callbacks() -> None:
    """Makes JAX forget that a callback failed, so that it does not raise the error again at exit.

    JAX keeps the outcome of each device's last computation that had a callback, and has no API to
    clear that outcome. So this function overwrites it, by running on every device a callback that
    succeeds.
    """
    succeed = jax.jit(lambda x: io_callback(lambda _: None, None, x))
    with jax.set_mesh(None):
        for device in jax.local_devices():
            succeed(jax.device_put(0, device))


def run_at_exit_before_jax(handler: Callable[[], None]) -> None:
    """Has `handler` run once when Python exits, before JAX raises the errors of failed callbacks.

    JAX raises those errors from an exit handler that it registers on import. Exit handlers run in
    reverse order of registration, so one that is registered later runs first.
    """
    atexit.unregister(handler)
    atexit.register(handler)


def is_for_export(ctx: mlir.LoweringRuleContext) -> bool:
    """Returns whether `jax.export` is lowering the program, which may then run anywhere."""
    return ctx.module_context.lowering_parameters.for_export


def platforms(ctx: mlir.LoweringRuleContext) -> tuple[str, ...]:
    """Returns the platforms that the program is being lowered for, such as `("cpu",)`."""
    return tuple(ctx.module_context.platforms)


def axis_context(ctx: mlir.LoweringRuleContext) -> mlir.ShardingContext | mlir.SPMDAxisContext:
    """Returns an `SPMDAxisContext` inside `shard_map`, and a `ShardingContext` outside."""
    return ctx.module_context.axis_context


def sees_whole_arrays(ctx: mlir.LoweringRuleContext) -> bool:
    """Returns whether XLA will leave the operation being lowered unpartitioned.

    That is so if the program has one device, or inside a `shard_map` over all axes of the mesh.
    """
    context = axis_context(ctx)
    if isinstance(context, mlir.ShardingContext):
        return context.num_devices == 1
    return ctx.avals_out[0].sharding.mesh.are_all_axes_manual


def partitioning_context(ctx: mlir.LoweringRuleContext) -> mlir.LoweringRuleContext | None:
    """Returns `ctx` with a mesh for `custom_partitioning`, or None if none is needed or known.

    JAX puts a mesh in the lowering context only if it saw `custom_partitioning` while tracing. A
    caller that uses `custom_partitioning` only during lowering, once the number of devices is
    known, must therefore supply a mesh itself.

    The mesh serves only to express the compiler's shardings as `PartitionSpec`s, so its devices do
    not matter. Each axis of the real mesh is split into axes of prime size, because a reshape may
    shard a dimension over only a factor of a real axis. A 4 x 3 mesh becomes 2 x 2 x 3.
    """
    context = axis_context(ctx)
    if not isinstance(context, mlir.ShardingContext) or context.num_devices == 1:
        return None
    count, known = context.num_devices, ctx.avals_out[0].sharding.mesh
    if known.empty and len(set(_primes(count))) > 1:
        # Without the real mesh, the order of the axes is unknown: 6 devices may be 2 x 3 or 3 x 2.
        return None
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
    """Registers `rule` as the dead-code elimination rule of `primitive`.

    `rule(used, eqn)` simplifies the equation `eqn`, given which of its results are used. Newer
    versions of JAX pass further arguments between `used` and `eqn`, and those are dropped here.
    """
    partial_eval.dce_rules[primitive] = lambda used, *rest: rule(used, rest[-1])


def shard_like(result: jax.Array, x: jax.Array, ndim: int) -> jax.Array:
    """On an Auto mesh, has XLA shard the first `ndim` axes of `result` as it shards those of `x`.

    XLA propagates shardings through elementwise operations. So `result` is passed through a
    `select` whose condition depends on `x` but is always false, which leaves the values unchanged.
    A simpler dependency, such as `result + 0 * x`, would be optimized away before XLA propagates
    shardings.
    """
    mesh = jax.typeof(x).sharding.mesh
    if mesh.size <= 1 or not mesh.are_all_axes_auto or not x.size:
        return result
    corner = lax.stop_gradient(x)[(...,) + (0,) * (x.ndim - ndim)]
    never = (corner != corner).astype(jnp.int32) > 1
    never = lax.broadcast_in_dim(never, result.shape, range(ndim))
    return lax.select(never, jnp.zeros_like(result), result)


def zero_that_depends_on(x: jax.typing.ArrayLike) -> jax.Array:
    """Returns an int32 zero that XLA can compute only once it has the float32 scalar `x`.

    Adding this zero to an operand makes that operation wait for `x`. The zero is the number of set
    bits of `x`, which is at most 32, divided by 64. XLA does not work out that this is always zero.
    An `optimization_barrier` would express the same dependency, but JAX 0.10 removes the barrier
    before buffers are assigned.
    """
    return lax.population_count(lax.bitcast_convert_type(x, jnp.int32)) >> 6


def materialize(tree: Tree) -> Tree:
    """Returns `tree`, whose arrays XLA must compute whole and store before anything reads them.

    XLA promises only that it moves no operation across an `optimization_barrier`. In practice it
    also fuses none across the barrier, on a GPU and, from JAX 0.11 on, on a CPU. No caller's result
    depends on that, only its speed or its memory.
    """
    return lax.optimization_barrier(tree)


def scatter_into_zeros(
    shape: Sequence[int],
    indices: jax.Array,
    updates: jax.Array,
    numbers: lax.ScatterDimensionNumbers,
) -> jax.Array:
    """Adds `updates` to zeros at distinct `indices`, in a form that XLA can sum in one buffer.

    XLA rewrites `a + scatter(zeros)` as a scatter into `a`, provided that no operation, not even a
    reshape, comes between the scatter and the addition. Passing `unique_indices=True` stops XLA
    from merging two of these scatters into one. The merged scatter could have repeated indices,
    whose updates a GPU would add in an unpredictable order.
    """
    zeros = jnp.zeros_like(updates, shape=shape)
    return lax.scatter_add(zeros, indices, updates, numbers, unique_indices=True, mode="drop")


def scatter_repeats_into_zeros(
    shape: Sequence[int],
    indices: jax.Array,
    updates: jax.Array,
    numbers: lax.ScatterDimensionNumbers,
) -> jax.Array:
    """Adds `updates` to an array of zeros at `indices`, which may repeat.

    XLA promises no order for the updates of one index, and on a GPU the order varies. XLA's CPU
    backend adds them from first to last, so only a program for a CPU may rely on the bits of the
    result.
    """
    zeros = jnp.zeros_like(updates, shape=shape)
    return lax.scatter_add(zeros, indices, updates, numbers, mode="drop")


def reduce_groups_in_order(
    rows: jax.Array,
    size: int,
    combine: Callable[[jax.Array, jax.Array], jax.Array],
    identity: float,
) -> jax.Array:
    """Combines each group of `size` consecutive rows into one, in an order that a GPU keeps fixed.

    XLA promises no order for any reduction, and on a GPU, autotuning chooses the order of a
    `reduce`. But on a GPU XLA compiles a small `reduce_window` to a plain loop, in which one thread
    combines a whole window, as `tests/test_compiled_for_gpus.py` checks. A CPU may use another
    order.
    """
    window, initial = (size, *[1] * (rows.ndim - 1)), np.array(identity, rows.dtype)
    return lax.reduce_window(rows, initial, combine, window, window, "VALID")


def without_scan3() -> contextlib.AbstractContextManager[object]:
    """Makes `lax.scan` build its usual equation in this thread, even if `jax_scan3` is set.

    JAX cannot differentiate the loop that this flag selects: `jax.grad` raises an error, or under
    `jax.checkpoint` returns zeros. JAX exports no context manager for the flag.
    """
    flag: Any = jax.config._value_holders["jax_scan3"]
    return flag(False)


def operation_of(eqn: JaxprEqn) -> tuple[str, dict[str, Any]]:
    """Returns the name and the parameters of the operation that a jaxpr equation performs.

    Under flags such as `jax_remat3`, many operations share one primitive, which holds an object
    that describes the operation. The name is then that of the object's class.
    """
    if eqn.primitive.name != "call_hi_primitive":
        return eqn.primitive.name, eqn.params
    operation = eqn.params["_prim"]
    return type(operation).__name__, operation.params


class InterceptingTrace(jax.core.Trace):
    """A JAX trace that takes over the operations on chosen values, and passes all others on.

    JAX hands every operation to one of the current trace's `process_...` methods, whose names and
    arguments it does not document. This class has those methods, so that a subclass needs only
    `intercepts` and `interpret`.

    Attributes:
        parent_trace: The trace that was current when this one was created.
    """

    def __init__(self) -> None:
        super().__init__()
        with take_current_trace() as parent:
            self.parent_trace: Any = parent
        self.requires_low = self.parent_trace.requires_low

    def intercepts(self, x: object) -> bool:
        """Returns whether this trace takes over the operations that have `x` as an operand.

        A subclass decides this, and computes the results of those operations in `interpret`.
        """
        raise NotImplementedError

    def interpret(self, apply: Callable[[Any], Iterable[jax.Array]]) -> list[jax.Array]:
        """Computes the results of an operation that this trace has taken over.

        A subclass implements this. `apply(trace)` hands the original operation, with its operands,
        to the JAX trace `trace`, and returns the outputs.
        """
        raise NotImplementedError

    def process_primitive(
        self, primitive: Primitive, operands: Sequence[Any], params: Any, /
    ) -> Any:
        """Sends a primitive to `interpret` if `intercepts` is true of any of its operands.

        Any other primitive goes to the parent trace. Checking the operands is enough even for
        `jit`, `scan` and the like, because JAX passes the arrays that their bodies close over as
        operands too.
        """
        if not any(map(self.intercepts, operands)):
            return self.parent_trace.process_primitive(primitive, operands, params)
        if primitive.multiple_results:
            return self.interpret(lambda t: t.process_primitive(primitive, operands, params))
        return self.interpret(lambda t: [t.process_primitive(primitive, operands, params)])[0]

    def process_shard_map(self, *args: Any, **params: Any) -> Any:
        """Sends every `shard_map` to `interpret`, whatever its operands are.

        Other operations go there only if `intercepts` is true of an operand. But the mapped
        function may close over such a value, and only tracing the function reveals that.
        """
        traced = []

        def apply(trace: Any) -> Iterable[jax.Array]:
            traced.append(trace.process_shard_map(*args, **params))
            return traced[0]

        results = self.interpret(apply)
        # `traced[0]` is the container in which JAX returned the outputs while tracing. The caller
        # expects the same kind of container, so the computed results are put into it.
        return traced[0].update(results)

    def _process_call(self, method: str, position: int, /, *args: Any, **params: Any) -> Any:
        """Handles a call, a `custom_jvp` or a `custom_vjp`, which JAX sends to the named `method`.

        The call's operands are `args[position]`. The call goes to `interpret` if `intercepts` is
        true of one of them, and otherwise to the parent trace.
        """
        if not any(map(self.intercepts, args[position])):
            return getattr(self.parent_trace, method)(*args, **params)
        return self.interpret(lambda trace: getattr(trace, method)(*args, **params))

    process_call = functools.partialmethod(_process_call, "process_call", 2)
    process_custom_jvp_call = functools.partialmethod(_process_call, "process_custom_jvp_call", 3)
    process_custom_vjp_call = functools.partialmethod(_process_call, "process_custom_vjp_call", 4)

    def stage_value(self, x: Any) -> Any:
        """Converts a value to an array. JAX calls this method for `jnp.asarray`.

        A value whose operations this trace takes over (`intercepts`) is returned as the same
        object, so that the trace still recognizes it afterwards.
        """
        return x if self.intercepts(x) else self.parent_trace.stage_value(x)


def running_linen_modules() -> list[Any]:
    """Returns the Linen modules whose methods are running on this thread, outermost first.

    Flax keeps this stack in a private variable. If Linen has not been imported, the list is empty.
    """
    linen = sys.modules.get("flax.linen.module")
    return [module for module in linen._context.module_stack if module is not None] if linen else []


@functools.cache
def override_missing_key_methods(
    key_class: type, applies: Callable[[Any], bool], replacement: Callable[[], NoReturn]
) -> None:
    """Patches the unsupported array methods of `key_class`, JAX's class of random-key arrays.

    A key array inherits `sum`, `real` and the like as abstract methods, whose error names neither
    the array nor its dtype. After the patch, those methods call `replacement`, which raises a
    better error, on any key array for which `applies(array)` is true. Other key arrays raise the
    original error. The class itself is patched because a subclass could not pass through `jit`.
    Only methods that always raise are wrapped.
    """

    def wrap(original: Callable[..., Any]) -> Callable[..., Any]:
        def method(self: Any, *args: Any, **kwargs: Any) -> Any:
            return replacement() if applies(self) else original(self, *args, **kwargs)

        return method

    for name in dir(key_class):
        member: Any = getattr(key_class, name, None)
        if name == "__array__" or getattr(member, "__isabstractmethod__", False):
            is_property = isinstance(member, property)
            setattr(key_class, name, property(wrap(member.fget)) if is_property else wrap(member))
