"""Flax Linen modules over the functions of jaxlayers."""

import functools
from collections.abc import Callable
from typing import Any, cast

import jax
import jax.numpy as jnp
from flax import linen as nn
from flax.linen import dtypes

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
from jaxlayers.sparse.linen import TrainState

__all__ = ["BatchReindex", "Embed", "EmbedBag", "ImageTransform", "MemoryLoss", "TrainState"]


def _options(module: nn.Module, function: Callable[..., Any]) -> dict[str, Any]:
    """Returns the fields of `module` that are keywords of `function`."""
    values = {name: getattr(module, name) for name in keywords(function) if hasattr(module, name)}
    return {name: v.value if isinstance(v, Held) else v for name, v in values.items()}


class BatchReindex(nn.Module):
    """`batch_reindex` as a module with no variables. Its fields are that function's keywords.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jaxlayers.linen import BatchReindex
        >>> BatchReindex(mode="fill").apply({}, jnp.array([1.0, 2.0]), [1, -1])
        Array([2., 0.], dtype=float32)
    """

    axis: int | None = 0
    mode: Mode | None = None
    fill_value: complex | None = None
    implementation: Implementation | None = None
    forward_mode: bool = False
    out_sharding: Any = None
    dtype: Any = None
    unique_indices: bool = False
    indices_are_sorted: bool = False

    def __post_init__(self) -> None:
        check_options(_options(self, batch_reindex))
        self.out_sharding = Held(self.out_sharding)
        super().__post_init__()

    def __call__(self, x: Any, indices: Any) -> Any:
        """Returns `x[indices]`."""
        return batch_reindex(x, indices, **_options(self, batch_reindex))


class _Table(nn.Embed):
    """The base of `Embed` and `EmbedBag`: Flax's `Embed`, plus `mode` and `implementation`."""

    mode: Mode | None = None
    implementation: Implementation | None = None

    def __post_init__(self) -> None:
        check_table_options(vars(self))
        super().__post_init__()

    @nn.nowrap
    def _look_up(self, function: Callable[..., jax.Array], **options: Any) -> jax.Array:
        def hook(table: jax.Array) -> jax.Array:
            return cast(jax.Array, self.promote_dtype(table, dtype=self.dtype, inexact=False)[0])

        options |= {"mode": self.mode, "implementation": self.implementation}
        own = None if self.promote_dtype is dtypes.promote_dtype else hook
        return look_up(functools.partial(function, **options), self.embedding, self.dtype, own)


class Embed(_Table):
    """Flax's `Embed` with an accurate, deterministic gradient.

    Its parameters are those of Flax's class, so either class can restore a checkpoint of the other.
    It has the fields of `flax.linen.Embed`, and also the attributes below.

    Attributes:
        mode: How an id out of range is handled, as in `batch_reindex`. The id -1 is out of range,
            and does not mean the last row.
        implementation: As in `batch_reindex`.
        forward_mode: As in `batch_reindex`, but on by default, since Flax allows `jax.jvp`.

    Examples:
        >>> import jax, jax.numpy as jnp
        >>> from jaxlayers.linen import Embed
        >>> embed, ids = Embed(100, 8), jnp.array([[3, 7, 3]])
        >>> embed.apply(embed.init(jax.random.key(0), ids), ids).shape
        (1, 3, 8)
    """

    forward_mode: bool = True

    def __call__(self, inputs: jax.Array) -> jax.Array:
        """Returns the row of each id, with the shape `inputs.shape + (features,)`."""
        return self._look_up(batch_reindex, indices=inputs, forward_mode=self.forward_mode)


class EmbedBag(_Table):
    """Reduces the embeddings of each bag of ids to one row. It has `Embed`'s parameters.

    It has the fields of `flax.linen.Embed`, and also the attributes below.

    Attributes:
        mode: How an id out of range is handled, as in `gather_sum`. With `"fill"`, -1 pads a bag.
        implementation: As in `gather_sum`.
        mean: Whether to divide a bag's sum by its number of ids, not counting padding, or by the
            sum of their weights if there are weights.
        max: Whether to take the maximum of a bag, with `gather_max`. An empty bag gives 0.

    Examples:
        >>> import jax, jax.numpy as jnp
        >>> from jaxlayers.linen import EmbedBag
        >>> embed, ids = EmbedBag(100, 8, mode="fill"), jnp.array([[3, 7, 3], [5, -1, -1]])
        >>> embed.apply(embed.init(jax.random.key(0), ids), ids).shape
        (2, 8)
    """

    mean: bool = False
    max: bool = False

    def __call__(
        self,
        inputs: jax.Array | Edges,
        segment_ids: jax.Array | None = None,
        num_segments: int | None = None,
        *,
        weights: jax.Array | None = None,
        out_sharding: Any = None,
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


class MemoryLoss(nn.Module):
    """`memory_loss` as a module. Its fields are the callback and that function's keywords.

    During `init`, the module returns zeros and does not call the callback. The callback gets the
    very object that was given as `user_state`, although Linen normally freezes a field that is a
    dict or a list. If `gradient` is an `EvolutionStrategy` and no `key` is given, a key is drawn
    from the collection `rng_collection`.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jaxlayers.linen import MemoryLoss
        >>> loss = MemoryLoss(lambda x: (x**2, 2 * x), weight=0.5)
        >>> print(loss.apply({}, jnp.array([1.0, 3.0])))
        2.5
    """

    callback: Callable[..., Any]
    gradient: Any = "callback"
    normalization: str = "valid"
    class_axis: int | None = -1
    weight: Any = 1.0
    user_state: Any = None
    aux_like: Any = None
    key: Any = None
    axis_name: Any = None
    rng_collection: str = "dropout"

    def __post_init__(self) -> None:
        check_loss_options(self.callback, **_options(self, memory_loss))
        self.user_state, self.aux_like = Held(self.user_state), Held(self.aux_like)
        super().__post_init__()

    def __call__(self, *inputs: Any, **overrides: Any) -> Any:
        """Returns the loss. Keywords, such as `key` or a traced `weight`, override the fields."""
        options = _options(self, memory_loss) | overrides
        if not self.is_initializing():
            if isinstance(options["gradient"], EvolutionStrategy) and options["key"] is None:
                options["key"] = self.make_rng(self.rng_collection)
            return memory_loss(self.callback, *inputs, **options)
        loss, aux_like = jnp.zeros((), jnp.float32), options["aux_like"]
        return loss if aux_like is None else (loss, jax.tree.map(jnp.zeros_like, aux_like))


class ImageTransform(nn.Module):
    """`transform_images` as a module that, like `Dropout`, is random unless `deterministic`.

    Its fields are the keywords of `transform_images`, and also the attributes below.

    Attributes:
        deterministic: Whether to take the central crop and distort nothing. Give it either here or
            in the call.
        rng_collection: The collection that `make_rng` draws from.

    Examples:
        >>> import jax, numpy as np
        >>> from jaxlayers.linen import ImageTransform
        >>> augment = ImageTransform(scale=1 / 255, crop=28, mirror=True, deterministic=False)
        >>> images = np.zeros((4, 32, 32, 3), np.uint8)
        >>> augment.apply({}, images, rngs={"dropout": jax.random.key(0)}).shape
        (4, 28, 28, 3)
    """

    scale: Any = 1.0
    mean: Any = None
    crop: int | tuple[int, int] | None = None
    mirror: bool = False
    brightness: float = 0.0
    contrast: tuple[float, float] | None = None
    saturation: tuple[float, float] | None = None
    gamma: tuple[float, float] | None = None
    value_range: tuple[float, float] | None = None
    deterministic: bool | None = None
    rng_collection: str = "dropout"
    resize: int | tuple[int, int] | None = None
    pad: int | tuple[int, int] = 0
    pad_mode: str = "constant"
    crop_area: tuple[float, float] | None = None
    crop_ratio: tuple[float, float] = (3 / 4, 4 / 3)

    def __post_init__(self) -> None:
        check_image_options(**_options(self, transform_images))
        super().__post_init__()

    def __call__(
        self, images: jax.Array, deterministic: bool | None = None, rng: jax.Array | None = None
    ) -> jax.Array:
        """Transforms a batch of images. The random key is `rng`, or else comes from `make_rng`."""
        options = _options(self, transform_images)
        deterministic = nn.merge_param("deterministic", self.deterministic, deterministic)
        if deterministic or not is_random(options):
            return transform_images(images, **options)
        key = self.make_rng(self.rng_collection) if rng is None else rng
        return transform_images(images, key, **options)
