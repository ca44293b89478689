"""Tells JAX the derivative of a loss that was computed on the host.

One host call returns both the loss and its gradient. The rules are `custom_jvp`s whose tangent is
`sum(gradient * input_tangent)`. That sum is plain JAX, so forward and reverse mode both follow with
no further call. A second derivative reaches the host primitive, which refuses it.

For example, the mean of `x**2` at `x = [1, 3]` comes back from the host as the loss 5 with the
gradient [1, 3]. For the input tangent [1, 0], the tangent of the loss is 1 * 1 + 3 * 0 = 1. Reverse
mode transposes the sum, and so recovers the gradient [1, 3].
"""

import dataclasses
import functools
from collections.abc import Hashable, Mapping, Sequence

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.custom_derivatives import zero_from_primal

from jaxlayers import compat
from jaxlayers.host.arguments import moving_tangents
from jaxlayers.host.estimators.options import check_estimator
from jaxlayers.host.runtime.primitive import on_host
from jaxlayers.host.trees import loss_dtype
from jaxlayers.loss.normalization import normalize
from jaxlayers.loss.on_host import Evaluation

Arrays = list[jax.Array]
_LossAndAux = tuple[jax.Array, Arrays]


def _evaluate(
    evaluation: Evaluation, axis_name: Hashable | None, inputs: Sequence[jax.Array]
) -> tuple[jax.Array, jax.Array, Arrays, Arrays]:
    """Makes the host call, and returns the loss, its divisor, the aux leaves and the gradients."""
    scalar = jax.ShapeDtypeStruct((), loss_dtype(inputs))
    grads = (jax.ShapeDtypeStruct(inputs[i].shape, inputs[i].dtype) for i in evaluation.wanted)
    outputs = on_host(
        evaluation,
        (scalar, scalar, *evaluation.aux_types, *grads),
        inputs,
        effectful=evaluation.callback.state is not None,
        axis_name=axis_name,
    )
    loss, normalizer, *rest = checkpoint_name(outputs, "memory_loss")
    return loss, normalizer, rest[: len(evaluation.aux_types)], rest[len(evaluation.aux_types) :]


def _loss(
    evaluation: Evaluation, normalization: str, axis_name: Hashable | None, *inputs: jax.Array
) -> _LossAndAux:
    """Returns the loss, divided as `normalization` says, and the leaves of the callback's aux."""
    loss, normalizer, aux, _ = _evaluate(evaluation, axis_name, inputs)
    if not evaluation.divide:
        loss = normalize(loss, normalizer, normalization, axis_name)
    return loss, aux


host_loss = jax.custom_jvp(_loss, nondiff_argnums=(0, 1, 2))
scaled_input_loss = jax.custom_jvp(_loss, nondiff_argnums=(0, 1, 2))


@functools.partial(host_loss.defjvp, symbolic_zeros=True)
def _host_loss_jvp(
    evaluation: Evaluation,
    normalization: str,
    axis_name: Hashable | None,
    inputs: Sequence[jax.Array],
    tangents: Sequence[jax.Array],
) -> tuple[_LossAndAux, _LossAndAux]:
    moving = moving_tangents(evaluation.callback.tree, inputs, tangents)
    evaluation = dataclasses.replace(evaluation, wanted=tuple(moving))
    if evaluation.estimator is not None:
        check_estimator(evaluation.estimator, evaluation.callback.tree, inputs, evaluation.wanted)
    loss, normalizer, aux, grads = _evaluate(evaluation, axis_name, inputs)
    grads = [compat.shard_like(g, inputs[i], g.ndim) for g, i in zip(grads, moving, strict=True)]
    slope = _dot(grads, moving, loss)
    if not evaluation.divide:
        loss, slope = (normalize(x, normalizer, normalization, axis_name) for x in (loss, slope))
    return (loss, aux), (slope, zero_from_primal(aux, symbolic_zeros=True))


@functools.partial(scaled_input_loss.defjvp, symbolic_zeros=True)
def _scaled_input_jvp(
    evaluation: Evaluation,
    normalization: str,
    axis_name: Hashable | None,
    inputs: Sequence[jax.Array],
    tangents: Sequence[jax.Array],
) -> tuple[_LossAndAux, _LossAndAux]:
    moving = moving_tangents(evaluation.callback.tree, inputs, tangents)
    loss, aux = _loss(evaluation, normalization, axis_name, *inputs)
    slope = jnp.zeros_like(loss)
    for index, tangent in moving.items():
        term = jnp.sum(inputs[index] * tangent).astype(loss.dtype)
        slope += loss * (term if axis_name is None else _sum_over_shards(term, axis_name))
    return (loss, aux), (slope, zero_from_primal(aux, symbolic_zeros=True))


def _sum_over_shards(term: jax.Array, axis_name: Hashable) -> jax.Array:
    """Like `psum`, but a term that is replicated along an axis is counted once."""
    # `tracked` holds the axes for which JAX's types record whether a value is replicated. It is
    # empty under vmap or check_vma=False, and `term` is then summed over every axis.
    tracked = jax.typeof(jax.lax.axis_index(axis_name)).manual_axis_type.varying
    alike = tracked - jax.typeof(term).manual_axis_type.varying
    axes = axis_name if isinstance(axis_name, tuple) else (axis_name,)
    return jax.lax.psum(term, tuple(axis for axis in axes if axis not in alike))


def _dot(grads: Arrays, tangents: Mapping[int, jax.Array], like: jax.Array) -> jax.Array:
    terms = (jnp.sum(g * t) for g, t in zip(grads, tangents.values(), strict=True))
    return sum((term.astype(like.dtype) for term in terms), jnp.zeros_like(like))
