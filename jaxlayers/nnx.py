"""Flax NNX modules over the functions of jaxlayers."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from flax import nnx
from flax.nnx.nn import dtypes

from jaxlayers.flax_shared import (
    Held,
    check_table_options,
    is_random,
    keywords,
    look_up,
    reduce_bags,
)
from jaxlayers.images import check_options as check_image_options
from jaxlayers.images import transform_images
from jaxlayers.loss import EvolutionStrategy, memory_loss
from jaxlayers.loss.memory_loss import check_options as check_loss_options
from jaxlayers.reindex import Edges, Implementation, Mode, batch_reindex, check_options
from jaxlayers.reindex.mesh_axes import Placement
from jaxlayers.sparse.nnx import Optimizer, sparse_value_and_grad

__all__ = [
    "BatchReindex",
    "Embed",
    "EmbedBag",
    "ImageTransform",
    "MemoryLoss",
    "Optimizer",
    "sparse_value_and_grad",
]

# Registering `Edges` as data lets an NNX module hold an `Edges` in an attribute, and NNX then
# treats the attribute as it treats an array, and not as static configuration.
nnx.register_data_type(Edges)


class _Options:
    """Holds the keyword arguments that a module passes to the function that it wraps.

    NNX treats this object as one static attribute, so it does not trace any arrays among the
    values.
    """

    def __init__(self, function: Callable[..., Any], values: dict[str, Any]) -> None:
        if unknown := values.keys() - keywords(function):
            raise TypeError(f"Unknown option {min(unknown)!r}; expected {keywords(function)}.")
        self.values = values
        self._key = {name: _comparable(value) for name, value in values.items()}

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Options) and other._key == self._key

    def __hash__(self) -> int:
        return hash(frozenset(self._key.items()))

    def __repr__(self) -> str:
        return repr(self._key)


def _comparable(value: Any) -> Any:
    # Hashable options are compared by value, so that modules with equal options share their
    # compiled steps. Others, such as arrays, are compared by identity.
    try:
        hash(value)
    except TypeError:
        return Held(value)
    return value


class BatchReindex(nnx.Module):
    """`batch_reindex` as a module with no state.

    Args:
        **options: The keywords of `batch_reindex`.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jaxlayers.nnx import BatchReindex
        >>> BatchReindex(mode="fill")(jnp.array([1.0, 2.0]), [1, -1])
        Array([2., 0.], dtype=float32)
    """

    def __init__(self, **options: Any) -> None:
        self.options = _Options(batch_reindex, options)
        check_options(options)

    def __call__(self, x: Any, indices: Any) -> Any:
        """Returns `x[indices]`."""
        return batch_reindex(x, indices, **self.options.values)


class _Table(nnx.Embed):
    """The base of `Embed` and `EmbedBag`: Flax's `Embed`, plus `mode` and `implementation`."""

    def __init__(
        self,
        num_embeddings: int,
        features: int,
        mode: Mode | None,
        implementation: Implementation | None,
        **options: Any,
    ) -> None:
        check_table_options(options | {"mode": mode, "implementation": implementation})
        super().__init__(num_embeddings, features, **options)
        self.mode = mode
        self.implementation = implementation

    def _look_up(
        self, function: Callable[..., jax.Array], out_sharding: Placement, **options: Any
    ) -> jax.Array:
        def hook(table: jax.Array) -> jax.Array:
            return self.promote_dtype((table,), dtype=self.dtype, inexact=False)[0]

        # A `PartitionSpec` is ignored when no mesh is set, as in Flax, so that a model that was
        # written for a mesh also runs without one.
        if not (isinstance(out_sharding, jax.P) and jax.sharding.get_abstract_mesh().empty):
            options["out_sharding"] = out_sharding
        options |= {"mode": self.mode, "implementation": self.implementation}
        own = None if self.promote_dtype is dtypes.promote_dtype else hook
        return look_up(functools.partial(function, **options), self.embedding[...], self.dtype, own)


class Embed(_Table):
    """Flax's `Embed` with an accurate, deterministic gradient.

    Its parameters are those of Flax's class, so either class can restore a checkpoint of the other.

    Args:
        num_embeddings: The number of rows in the table.
        features: The number of columns in the table.
        mode: How an id out of range is handled, as in `batch_reindex`. The id -1 is out of range,
            and does not mean the last row.
        implementation: As in `batch_reindex`.
        forward_mode: As in `batch_reindex`, but on by default, since Flax allows `jax.jvp`.
        **options: The keywords of `flax.nnx.Embed`: `rngs`, `dtype`, `param_dtype` and the rest.

    Examples:
        >>> import jax.numpy as jnp
        >>> from flax import nnx
        >>> from jaxlayers.nnx import Embed
        >>> embed = Embed(100, 8, dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
        >>> embed(jnp.array([[3, 7, 3]])).shape
        (1, 3, 8)
    """

    def __init__(
        self,
        num_embeddings: int,
        features: int,
        *,
        mode: Mode | None = None,
        implementation: Implementation | None = None,
        forward_mode: bool = True,
        **options: Any,
    ) -> None:
        super().__init__(num_embeddings, features, mode, implementation, **options)
        self.forward_mode = forward_mode

    def __call__(self, inputs: jax.Array, out_sharding: Placement = None) -> jax.Array:
        """Returns the row of each id, with the shape `inputs.shape + (features,)`."""
        return self._look_up(
            batch_reindex, indices=inputs, forward_mode=self.forward_mode, out_sharding=out_sharding
        )


class EmbedBag(_Table):
    """Reduces the embeddings of each bag of ids to one row. It stores its table as `Embed` does.

    Args:
        num_embeddings: The number of rows in the table.
        features: The number of columns in the table.
        mean: Whether to divide a bag's sum by its number of ids, not counting padding, or by the
            sum of their weights if there are weights.
        max: Whether to take the maximum of a bag, with `gather_max`. An empty bag gives 0.
        mode: How an id out of range is handled, as in `gather_sum`. With `"fill"`, -1 pads a bag.
        implementation: As in `gather_sum`.
        **options: The keywords of `flax.nnx.Embed`: `rngs`, `dtype`, `param_dtype` and the rest.

    Examples:
        >>> import jax.numpy as jnp
        >>> from flax import nnx
        >>> from jaxlayers.nnx import EmbedBag
        >>> embed = EmbedBag(100, 8, mean=True, mode="fill", rngs=nnx.Rngs(0))
        >>> embed(jnp.array([[3, 7, 3], [5, -1, -1]])).shape
        (2, 8)
    """

    def __init__(
        self,
        num_embeddings: int,
        features: int,
        *,
        mean: bool = False,
        max: bool = False,
        mode: Mode | None = None,
        implementation: Implementation | None = None,
        **options: Any,
    ) -> None:
        check_options({"mean": mean, "max": max})
        super().__init__(num_embeddings, features, mode, implementation, **options)
        self.mean = mean
        self.max = max

    def __call__(  # type: ignore[override]
        self,
        inputs: jax.Array | Edges,
        segment_ids: jax.Array | None = None,
        num_segments: int | None = None,
        *,
        weights: jax.Array | None = None,
        out_sharding: Placement = None,
    ) -> jax.Array:
        """Returns one row for each bag of ids.

        A bag is the ids along the last axis of `inputs`. With `segment_ids`, a bag is the ids that
        share a segment id, and with `Edges` it is the edges that share a target.
        """
        return self._look_up(
            reduce_bags,
            indices=inputs,
            segment_ids=segment_ids,
            num_segments=num_segments,
            weights=weights,
            mean=self.mean,
            max=self.max,
            out_sharding=out_sharding,
        )


class MemoryLoss(nnx.Module):
    """`memory_loss` as a module. The callback and `user_state` are no part of its Flax state.

    Args:
        callback: As in `memory_loss`. To train parameters that it uses, pass them as inputs.
        user_state: As in `memory_loss`. It stays the same object under every NNX transformation.
        rng_collection: The stream of `rngs` to draw from.
        rngs: Supplies random keys if the gradient is estimated by an `EvolutionStrategy`, and a
            call passes no `key`.
        **options: The other keywords of `memory_loss`.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jaxlayers.nnx import MemoryLoss
        >>> loss = MemoryLoss(lambda x: (x**2, 2 * x), weight=0.5)
        >>> print(loss(jnp.array([1.0, 3.0])))
        2.5
    """

    def __init__(
        self,
        callback: Callable[..., Any],
        *,
        user_state: Any = None,
        rng_collection: str = "dropout",
        rngs: nnx.Rngs | nnx.RngStream | None = None,
        **options: Any,
    ) -> None:
        self.callback = Held(callback)
        self.held_state = Held(user_state)
        self.options = _Options(memory_loss, options)
        check_loss_options(callback, user_state=user_state, **options)
        stream = rngs[rng_collection] if isinstance(rngs, nnx.Rngs) else rngs
        self.rngs = nnx.data(None if stream is None else stream.fork())

    @property
    def user_state(self) -> Any:
        """The `user_state` object that is passed to the callback, which may change it.

        Call `jax.effects_barrier()` before reading it, so that pending callbacks have finished.
        """
        return self.held_state.value

    def __call__(self, *inputs: Any, **overrides: Any) -> Any:
        """Returns the loss. Keywords, such as `key` or a traced `weight`, override the options."""
        options = {"user_state": self.user_state, **self.options.values, **overrides}
        random = isinstance(options.get("gradient"), EvolutionStrategy)
        if random and options.get("key") is None and self.rngs is not None:
            options["key"] = self.rngs()
        return memory_loss(self.callback.value, *inputs, **options)


class ImageTransform(nnx.Module):
    """`transform_images` as a module that, like `Dropout`, is random until `eval()`.

    Args:
        deterministic: Whether to take the central crop and distort nothing.
        rng_collection: The stream of `rngs` to draw from.
        rngs: Supplies the random key for each call that does not pass `rngs` of its own.
        **options: The keywords of `transform_images`.

    Examples:
        >>> import numpy as np
        >>> from flax import nnx
        >>> from jaxlayers.nnx import ImageTransform
        >>> augment = ImageTransform(scale=1 / 255, crop=28, mirror=True, rngs=nnx.Rngs(0))
        >>> augment(np.zeros((4, 32, 32, 3), np.uint8)).shape
        (4, 28, 28, 3)
    """

    def __init__(
        self,
        *,
        deterministic: bool | None = False,
        rng_collection: str = "dropout",
        rngs: nnx.Rngs | nnx.RngStream | None = None,
        **options: Any,
    ) -> None:
        self.options = _Options(transform_images, options)
        check_image_options(**options)
        self.deterministic = deterministic
        self.rng_collection = rng_collection
        self.rngs = nnx.data(None if rngs is None else self._stream(rngs).fork())

    def _stream(self, rngs: nnx.Rngs | nnx.RngStream) -> nnx.RngStream:
        return rngs[self.rng_collection] if isinstance(rngs, nnx.Rngs) else rngs

    def __call__(
        self,
        images: jax.Array,
        *,
        deterministic: bool | None = None,
        rngs: nnx.Rngs | nnx.RngStream | jax.Array | None = None,
    ) -> jax.Array:
        """Transforms a batch. `deterministic` and `rngs` (or a key) override the attributes."""
        deterministic = self.deterministic if deterministic is None else deterministic
        if deterministic is None:
            raise ValueError(
                "ImageTransform has deterministic=None; pass True or False, or call train() or "
                "eval() on the model."
            )
        if deterministic or not is_random(self.options.values):
            return transform_images(images, **self.options.values)
        rngs = self.rngs if rngs is None else rngs
        if rngs is None:
            raise ValueError(
                "ImageTransform is not deterministic and has no rngs; pass rngs= when you build or "
                "call it, or call eval() on the model."
            )
        key = rngs if isinstance(rngs, jax.Array) else self._stream(rngs)()
        return transform_images(images, key, **self.options.values)

    def set_view(self, deterministic: bool | None = None) -> None:
        """Lets `nnx.view` switch between training and evaluation.

        Args:
            deterministic: If True, nothing is random.
        """
        if deterministic is not None:
            self.deterministic = deterministic
