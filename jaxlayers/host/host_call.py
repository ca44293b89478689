"""`host_call`: checks the arguments, and tells JAX the derivative of a layer on the host.

The derivative is a `custom_jvp`, so that forward and reverse mode both work. With a `vjp`, the
tangent comes from a linear host call whose transpose calls that `vjp`. With an estimator, the
forward call also returns the Jacobian, and the tangent is a product with it in plain JAX.

For example, take `fn(x) = x**2` at `x = [1, 3]`, with `vjp(cotangent, x) = 2 * x * cotangent`:

    Reverse mode, for the sum of the result: `fn` gives [1, 9], and one call of `vjp` with the
    cotangent [1, 1] gives the gradient [2, 6].

    Forward mode, for the tangent [1, 1]: `vjp` is called with [1, 0] and with [0, 1], which gives
    the Jacobian's rows [2, 0] and [0, 6]. Their products with the tangent are [2, 6].

    With `gradient=FiniteDifference()` in place of `vjp`: one host call returns [1, 9] and an
    estimate of the Jacobian [[2, 0], [0, 6]], which JAX multiplies by a tangent or a cotangent.
"""

import functools
import math
from collections.abc import Callable, Hashable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name
from jax.custom_derivatives import zero_from_primal

from jaxlayers import compat
from jaxlayers.common.varying import vary_alike
from jaxlayers.host import arguments
from jaxlayers.host.callback import Callback
from jaxlayers.host.estimators.options import Gradient, check_estimator
from jaxlayers.host.on_host import Forward, Linearize, Pullback, Pushforward
from jaxlayers.host.runtime import placement
from jaxlayers.host.runtime.primitive import linear_on_host, on_host
from jaxlayers.host.trees import PyTree, leaf_name, loss_dtype

Arrays = list[jax.Array]

# The largest number of elements allowed in an estimated Jacobian, which stays in memory until the
# backward pass. In float32 this is 1 GiB.
_MAX_JACOBIAN = 2**28


def host_call(
    fn: Callable[..., PyTree],
    *inputs: PyTree,
    out_like: PyTree,
    vjp: Callable[..., PyTree] | None = None,
    gradient: Gradient | None = None,
    key: jax.Array | None = None,
    user_state: object = None,
    axis_name: Hashable | None = None,
) -> PyTree:
    """Runs any Python function as a differentiable layer, also inside `jax.jit`.

    JAX may drop a call whose result is unused. Under `jax.checkpoint` it may repeat the call,
    unless the checkpoint's policy saves the name `"host_call"`. With JAX's flag `jax_remat3` on, no
    policy prevents the repeat of a call that estimates its derivative with `gradient=`.

    Args:
        fn: Called on the host as `fn(*inputs)`, with read-only NumPy arrays; floats narrower than
            float32 arrive as float32. It returns a pytree like `out_like`.
        *inputs: Pytrees of arrays.
        out_like: A pytree of arrays or `jax.ShapeDtypeStruct`s, which gives the shapes and dtypes
            of the result, and its sharding on an explicit mesh.
        vjp: Called in the backward pass as `vjp(cotangent, *inputs)`. The cotangent is like the
            result, with None for integers and booleans. It returns gradients as a `memory_loss`
            callback does: shaped like the only input, or a tuple with an entry or None for each.
        gradient: A `FiniteDifference` or an `EvolutionStrategy`, in place of `vjp`. With neither,
            differentiating a floating result is an error. The estimated Jacobian may hold up to
            2**28 numbers. With `n` differentiated input elements and `m` floating result elements,
            finite differences store `n * m` numbers, divided by the number of rows if
            `independent`. An evolution strategy stores `samples * (n + m)`.
        key: The random key of an `EvolutionStrategy`.
        user_state: Any object, passed on to `fn` and `vjp` as a keyword, as in `memory_loss`.
            `vjp` sees it after the forward calls have changed it.
        axis_name: An axis of the enclosing `shard_map` or `vmap`, or a tuple of them. Its devices
            all fail when `fn` raises on any of them, and each draws its own noise for an
            `EvolutionStrategy`. Nothing is summed over the axis.

    Returns:
        What `fn` returned, as JAX arrays.

    Examples:
        >>> import jax, jax.numpy as jnp, numpy as np
        >>> import jaxlayers as jl
        >>> def running_total(x):
        ...     def vjp(cotangent, x):
        ...         return np.cumsum(cotangent[::-1])[::-1]
        ...     return jl.host_call(np.cumsum, x, out_like=x, vjp=vjp)
        >>> print(jax.jit(jax.grad(lambda x: running_total(x).sum()))(jnp.ones(3)))
        [3. 2. 1.]
    """
    _check_options(fn, vjp, gradient)
    seed = arguments.estimator_inputs(gradient, key, axis_name, user_state)
    leaves, tree = arguments.flatten_inputs(inputs)
    declared, out_tree = arguments.describe(out_like)
    types = tuple(jax.ShapeDtypeStruct(x.shape, arguments.host_dtype(x)) for x in declared)
    forward = Forward(Callback(fn, user_state, tree), out_tree, types, gradient)
    backward = None if vjp is None else Callback(vjp, user_state, tree)
    operands = vary_alike([*arguments.for_host(leaves, tree), *seed])
    # The outputs get their checkpoint name outside `_layer`, which is a `custom_jvp`. Under the
    # flag `jax_remat3`, a checkpoint policy cannot see names that are given inside a `custom_jvp`.
    outputs = checkpoint_name(_layer(forward, backward, axis_name, *operands), "host_call")
    return out_tree.unflatten(
        placement.like(out.astype(wanted.dtype), like)
        for out, wanted, like in zip(outputs, declared, jax.tree.leaves(out_like), strict=True)
    )


def _check_options(fn: object, vjp: object, gradient: object) -> None:
    if not callable(fn):
        raise TypeError(
            f"host_call needs a function as its first argument, got {type(fn).__name__}. Call it "
            "as host_call(fn, *inputs, out_like=...)."
        )
    if vjp is not None and not callable(vjp):
        raise TypeError(f"vjp must be a function, vjp(cotangent, *inputs), got {vjp!r}.")
    if gradient is not None and not isinstance(gradient, Gradient):
        raise ValueError(
            f"gradient must be FiniteDifference() or EvolutionStrategy(), got {gradient!r}. Pass a "
            "derivative of your own as vjp."
        )
    if vjp is not None and gradient is not None:
        raise ValueError("host_call got both vjp and gradient; pass one source of the derivative.")


def _outputs(
    forward: Forward, vjp: Callback | None, axis_name: Hashable | None, *inputs: jax.Array
) -> Arrays:
    effectful = forward.callback.state is not None
    return on_host(forward, forward.types, inputs, effectful=effectful, axis_name=axis_name)


_layer = jax.custom_jvp(_outputs, nondiff_argnums=(0, 1, 2))


@functools.partial(_layer.defjvp, symbolic_zeros=True)
def _layer_jvp(
    forward: Forward,
    vjp: Callback | None,
    axis_name: Hashable | None,
    inputs: Sequence[jax.Array],
    tangents: Sequence[jax.Array],
) -> tuple[Arrays, Arrays]:
    tree = forward.callback.tree
    moving = arguments.moving_tangents(tree, inputs, tangents)
    moving = {i: compat.shard_like(t, inputs[i], t.ndim) for i, t in moving.items() if t.size}
    for index, like in enumerate(forward.types):
        if moving and jnp.issubdtype(like.dtype, jnp.complexfloating):
            raise TypeError(
                f"host_call cannot differentiate {leaf_name(forward.tree, index, 'out')}, of dtype "
                f"{like.dtype}. Return its real and imaginary parts separately."
            )
    found: dict[int, jax.Array] = {}
    if not moving or not any(forward.types[index].size for index in forward.floats):
        outputs = _outputs(forward, vjp, axis_name, *inputs)
    elif forward.estimator is not None:
        check_estimator(forward.estimator, tree, inputs, tuple(moving))
        linearize = Linearize(forward, forward.estimator, tuple(moving))
        outputs, slopes = _estimate(linearize, axis_name, inputs, list(moving.values()))
        found = dict(zip(forward.floats, slopes, strict=True))
    elif vjp is not None:
        outputs = _outputs(forward, vjp, axis_name, *inputs)
        pullback = Pullback(forward, vjp, tuple(moving))
        slopes = linear_on_host(
            Pushforward(pullback),
            pullback,
            tuple(forward.types[index] for index in forward.floats),
            inputs,
            list(moving.values()),
            effectful=vjp.state is not None,
            axis_name=axis_name,
        )
        found = dict(zip(forward.floats, slopes, strict=True))
    else:
        raise TypeError(
            f"host_call has no derivative for {leaf_name(tree, min(moving))}. Pass vjp=, or "
            "gradient=FiniteDifference() for a black box, or put jax.lax.stop_gradient on it."
        )
    zeros = zero_from_primal(outputs, symbolic_zeros=True)
    return outputs, [found.get(index, zero) for index, zero in enumerate(zeros)]


def _estimate(
    linearize: Linearize, axis_name: Hashable | None, inputs: Sequence[jax.Array], tangents: Arrays
) -> tuple[Arrays, Arrays]:
    """Runs the layer and estimates its Jacobian in one host call, then applies the Jacobian in JAX.

    Returns the layer's outputs, and the tangents of the floating outputs for the input `tangents`.
    """
    forward = linearize.forward
    shapes = linearize.factor_shapes([tangent.shape for tangent in tangents])
    if (size := sum(map(math.prod, shapes))) > _MAX_JACOBIAN:
        raise ValueError(
            f"The estimated Jacobian of this host_call would hold {size:,} numbers, above the "
            f"limit of {_MAX_JACOBIAN:,}. Pass vjp=, return less, or reduce the result on the host "
            "with memory_loss."
        )
    dtype = loss_dtype([*inputs, *forward.types])
    results = on_host(
        linearize,
        (*forward.types, *(jax.ShapeDtypeStruct(shape, dtype) for shape in shapes)),
        inputs,
        effectful=forward.callback.state is not None,
        axis_name=axis_name,
    )
    results = checkpoint_name(results, "host_call")
    outputs, (changes, *directions) = results[: len(forward.types)], results[len(forward.types) :]

    rows = changes.shape[1]
    flat = [placement.whole(t).astype(dtype).reshape(rows, -1) for t in tangents]
    weights = jnp.concatenate(flat, axis=1)
    if directions:
        weights = jnp.einsum("krc,rc->rk", directions[0], weights, precision="highest")
    slope = jnp.einsum("kre,rk->re", changes, weights, precision="highest")
    types = [forward.types[index] for index in forward.floats]
    parts = jnp.split(slope, np.cumsum([like.size // rows for like in types])[:-1], axis=1)
    return outputs, [x.reshape(t.shape).astype(t.dtype) for x, t in zip(parts, types, strict=True)]
