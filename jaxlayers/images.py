"""Preprocessing and augmentation of image batches, after MyCaffe's DataTransformer.

`transform_images` checks its options, and then calls one jitted function that maps over the batch.
Each image is resized, padded, cropped and mirrored, then its colours are distorted, and finally it
is normalized as `(x - mean) * scale`.

For example, take 32 x 32 images with `pad=4, crop=32, mean=128, scale=1 / 128`. Each is padded to
40 x 40, and cropped at offsets drawn from 0 to 8, or at (4, 4) if there is no key. A pixel of 192
becomes 0.5, and a pixel of the zero padding becomes -1.
"""

import functools
import math
import numbers
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

__all__ = ["transform_images"]

Range = tuple[float, float]

# The shares of red and blue in a pixel's luma (ITU-R BT.601). Green has the rest.
_RED_SHARE, _BLUE_SHARE = 0.299, 0.114
# A random resized crop draws this many candidate regions, and takes the first that fits the image.
_ATTEMPTS = 10


class _Geometry(NamedTuple):
    """The checked options of `transform_images` for resizing, padding, cropping and mirroring."""

    resize: tuple[int, int] | None
    pad: tuple[int, int]
    pad_mode: str
    size: tuple[int, int]
    area: Range | None
    ratio: Range
    mirror: bool


def transform_images(
    images: ArrayLike,
    key: jax.Array | None = None,
    *,
    scale: ArrayLike = 1.0,
    mean: Any = None,
    resize: int | tuple[int, int] | None = None,
    pad: int | tuple[int, int] = 0,
    pad_mode: Literal["constant", "edge", "reflect"] = "constant",
    crop: int | tuple[int, int] | None = None,
    crop_area: Range | None = None,
    crop_ratio: Range = (3 / 4, 4 / 3),
    mirror: bool = False,
    brightness: float = 0.0,
    contrast: Range | None = None,
    saturation: Range | None = None,
    gamma: Range | None = None,
    value_range: Range | None = None,
) -> jax.Array:
    """Resizes, crops, mirrors and distorts a batch of images, and returns `(x - mean) * scale`.

    With a key, each image draws its own crop, mirror and colours. Without one, the crop is central
    and nothing is random. Colours are distorted after cropping and before `mean` and `scale` apply,
    in the order of the arguments and in the units of `images`. White is the largest value of an 8-
    or 16-bit integer dtype, and distorted colours are clipped to that dtype's range. For other
    dtypes white is 1, and nothing is clipped.

    Args:
        images: An array of shape `[batch, height, width, channels]`, of any real dtype.
        key: A random key, or None for evaluation.
        scale: A scalar, or one factor a channel, such as `1 / std`.
        mean: A scalar, one value a channel, or a whole `[height, width, channels]` image, which is
            resized, cropped and mirrored along with each image.
        resize: First resizes to `(height, width)`, or the shorter side to one number. It is
            bilinear, with antialiasing. Resizing, here or for `crop_area`, spreads a NaN or an
            infinity over that channel of the whole image, so apply `jnp.nan_to_num` first.
        pad: The pixels to add on each side after resizing: one number, or `(vertical, horizontal)`.
        pad_mode: Fills the padding with zeros, the nearest pixel or a reflection, as `numpy.pad`
            does.
        crop: The result's `(height, width)`, or one number for both.
        crop_area: Selects a random resized crop: a region whose share of the image's area lies in
            this range, such as `(0.08, 1.0)`, is resized to `crop`. `resize` then applies only when
            there is no key. With no key and no `resize`, the largest central region is taken.
        crop_ratio: The range of that region's width over its height. The area and the logarithm of
            the ratio are drawn uniformly, and corners need not lie on whole pixels. If ten draws
            all overhang the image, the largest central region within this range is taken.
        mirror: Whether to flip half of the images left to right.
        brightness: Adds a value drawn from `[-brightness, brightness]`.
        contrast: The range of a factor on each pixel's distance from its image's mean grey.
        saturation: The range of a factor on each RGB pixel's distance from its own grey.
        gamma: The range of the exponent in `white * (x / white) ** gamma`.
        value_range: Last of all, stretches the whole batch's minimum and maximum to this
            `(low, high)`. A constant batch gives `low`.

    Returns:
        The images, in their own dtype if that is floating, else in float32.

    Examples:
        >>> import jax, numpy as np
        >>> import jaxlayers as jl
        >>> images = np.full((8, 32, 32, 3), 192, np.uint8)
        >>> out = jl.transform_images(images, jax.random.key(0), mean=128, scale=1 / 128, crop=28)
        >>> print(out.shape, out.dtype, out.max())
        (8, 28, 28, 3) float32 0.5
    """
    if np.ndim(images) != 4:
        raise ValueError(
            f"images must have the shape [batch, height, width, channels], got {np.shape(images)}. "
            "Add a missing batch axis with images[None], or channel axis with images[..., None]."
        )
    if jnp.iscomplexobj(images):
        raise TypeError(f"images must be real, got dtype {jnp.result_type(images)}.")
    _, height, width, channels = np.shape(images)
    if saturation is not None and channels not in (1, 3):
        raise ValueError(
            f"saturation needs RGB or grey images, but these have {channels} channels."
        )
    per_channel = [(), (1,), (channels,)]
    return _transform(
        images,
        key,
        _checked_shape(scale, "scale", per_channel),
        _checked_shape(
            0.0 if mean is None else mean, "mean", [*per_channel, (height, width, channels)]
        ),
        geometry=_geometry(
            (height, width), resize, pad, pad_mode, crop, crop_area, crop_ratio, bool(mirror)
        ),
        brightness=_brightness_range(brightness),
        contrast=_factors(contrast, "contrast"),
        saturation=_factors(saturation, "saturation"),
        gamma=_factors(gamma, "gamma"),
        value_range=None if value_range is None else _pair(value_range, "value_range"),
    )


def check_options(**options: Any) -> None:
    """Checks the keywords of `transform_images`, as far as that is possible without images."""
    given = (transform_images.__kwdefaults__ or {}) | options
    if given["resize"] is not None:
        _sides(given["resize"], "resize", 1)
    geometry = [
        given[name] for name in ("pad", "pad_mode", "crop", "crop_area", "crop_ratio", "mirror")
    ]
    _geometry((2**31, 2**31), None, *geometry)
    _brightness_range(given["brightness"])
    for name in ("contrast", "saturation", "gamma"):
        _factors(given[name], name)
    if given["value_range"] is not None:
        _pair(given["value_range"], "value_range")


def _brightness_range(brightness: float) -> Range | None:
    if not brightness >= 0:
        raise ValueError(f"brightness is the largest change, so not negative; got {brightness}.")
    return (-float(brightness), float(brightness)) if brightness else None


def _checked_shape(value: Any, name: str, shapes: list[tuple[int, ...]]) -> Any:
    if isinstance(value, list | tuple):
        value = jnp.asarray(value)
    if np.shape(value) not in shapes:
        raise ValueError(
            f"{name} has shape {np.shape(value)}, but for these images it must be one of "
            f"{list(dict.fromkeys(shapes))}. Channels come last."
        )
    return value


def _sides(value: Any, name: str, least: int) -> tuple[int, int]:
    size = tuple(value) if np.ndim(value) else (value, value)
    if len(size) != 2 or not all(isinstance(n, numbers.Integral) for n in size):
        raise TypeError(
            f"{name} must be an integer or a (height, width) of integers, got {value!r}."
        )
    if min(size) < least:
        raise ValueError(f"{name}={value} does not fit any image: it must be at least {least}.")
    return int(size[0]), int(size[1])


def _geometry(
    shape: tuple[int, int],
    resize: int | tuple[int, int] | None,
    pad: int | tuple[int, int],
    pad_mode: str,
    crop: int | tuple[int, int] | None,
    area: Range | None,
    ratio: Range,
    mirror: bool,
) -> _Geometry:
    resized = None
    if resize is not None:
        resized = _sides(resize, "resize", 1)
        if not np.ndim(resize):
            resized = (resized[0] * shape[0] // min(shape), resized[1] * shape[1] // min(shape))
    pad = _sides(pad, "pad", 0)
    if pad_mode not in ("constant", "edge", "reflect"):
        raise ValueError(f"pad_mode must be 'constant', 'edge' or 'reflect', got {pad_mode!r}.")
    height, width = (side + 2 * extra for side, extra in zip(resized or shape, pad, strict=True))
    size = (height, width) if crop is None else _sides(crop, "crop", 1)
    if (area is None or resized is not None) and (size[0] > height or size[1] > width):
        raise ValueError(
            f"crop={crop} does not fit in images of height {height} and width {width}. Images are "
            "[batch, height, width, channels]; pass pad or resize for a larger crop."
        )
    ratio = _pair(ratio, "crop_ratio")
    if ratio[0] <= 0:
        raise ValueError(f"crop_ratio is a range of widths over heights, so above 0; got {ratio}.")
    if area is not None:
        area = _pair(area, "crop_area")
        if crop is None or not 0 < area[0] <= area[1] <= 1:
            raise ValueError(
                "crop_area is a range of shares of the image, such as (0.08, 1.0), and needs crop "
                f"for the result's size; got crop_area={area} and crop={crop}."
            )
    return _Geometry(resized, pad, pad_mode, size, area, ratio, mirror)


def _pair(value: Any, name: str) -> Range:
    if np.shape(value) != (2,) or not -np.inf < value[0] <= value[1] < np.inf:
        raise ValueError(f"{name} must be a pair (low, high) with low <= high, got {value!r}.")
    return float(value[0]), float(value[1])


def _factors(value: Any, name: str) -> Range | None:
    if value is None:
        return None
    low, high = _pair(value, name)
    if low < 0:
        raise ValueError(f"{name} is a range of factors around 1, such as (0.8, 1.2); got {value}.")
    return low, high


@functools.partial(
    jax.jit,
    static_argnames=(
        *("geometry", "value_range"),
        *("brightness", "contrast", "saturation", "gamma"),
    ),
)
def _transform(
    images: jax.Array,
    key: jax.Array | None,
    scale: jax.Array,
    mean: jax.Array,
    *,
    geometry: _Geometry,
    brightness: Range | None,
    contrast: Range | None,
    saturation: Range | None,
    gamma: Range | None,
    value_range: Range | None,
) -> jax.Array:
    result_dtype = images.dtype if jnp.issubdtype(images.dtype, jnp.floating) else jnp.float32
    dtype = jnp.float64 if result_dtype == jnp.float64 else jnp.float32
    scale, mean = scale.astype(dtype), mean.astype(dtype)

    def transform_one(image: jax.Array, key: jax.Array | None) -> jax.Array:
        # The crop, the mirror and the colours each get a key of their own, so that enabling one
        # does not change the random numbers of the others.
        keys = [None] * 3 if key is None else list(jax.random.split(key, 3))
        flip = keys[1] if geometry.mirror else None
        window = functools.partial(
            _apply_geometry, geometry=geometry, key=keys[0], flip=flip, dtype=dtype
        )
        # `window` crops before the cast to floats, so that uint8 images move fewer bytes.
        x = window(image).astype(dtype)
        if keys[2] is not None and any((brightness, contrast, saturation, gamma)):
            x = _distort(x, keys[2], image.dtype, brightness, contrast, saturation, gamma)
        offset = mean.reshape(1, 1, -1)
        if mean.ndim == 3:
            # Where the images are padded with zeros, the mean image is padded with its edge pixels.
            # The black padding then has the same mean subtracted as the pixels next to it.
            mode = geometry.pad_mode.replace("constant", "edge")
            offset = window(mean, geometry=geometry._replace(pad_mode=mode))
        return (x - offset) * scale.reshape(1, 1, -1)

    transform_all = jax.vmap(transform_one)
    sharding = jax.typeof(images).sharding
    if any(sharding.spec):
        # The mean image is shared by the batch, but is cropped at offsets that are sharded with the
        # batch. On a mesh with Explicit axes, JAX has no sharding rule for that slice. So the axes
        # are switched to Auto, where XLA chooses the sharding.
        transform_all = jax.sharding.auto_axes(transform_all, out_sharding=sharding)
    x = transform_all(images, None if key is None else jax.random.split(key, len(images)))
    if value_range is not None and x.size:
        low, high = value_range
        least, span = x.min(), x.max() - x.min()
        x = jnp.clip(low + (x - least) / jnp.where(span == 0, 1, span) * (high - low), low, high)
    return x.astype(result_dtype)


def _apply_geometry(
    image: jax.Array,
    geometry: _Geometry,
    key: jax.Array | None,
    flip: jax.Array | None,
    dtype: DTypeLike,
) -> jax.Array:
    """Resizes, pads, crops and mirrors one image."""
    resized_crop = geometry.area is not None and (key is not None or geometry.resize is None)
    if geometry.resize is not None and not resized_crop:
        image = image.astype(dtype)
        resized = jax.image.resize(image, (*geometry.resize, image.shape[2]), "linear")
        image = _clip_average(resized, image, axis=(0, 1))
    if any(geometry.pad):
        image = jnp.pad(image, [(n, n) for n in (*geometry.pad, 0)], geometry.pad_mode)
    if resized_crop:
        corner, sides = (x.astype(dtype) for x in _region(image.shape[:2], geometry, key))
        zoom = jnp.asarray(geometry.size, dtype) / sides
        shape = (*geometry.size, image.shape[2])
        image = image.astype(dtype)
        resized = jax.image.scale_and_translate(
            image, shape, (0, 1), zoom, -corner * zoom, "linear"
        )
        image = _clip_average(resized, image, axis=(0, 1))
    return _crop_and_mirror(image, geometry.size, key, flip)


def _clip_average(average: jax.Array, values: jax.Array, axis: tuple[int, ...]) -> jax.Array:
    """Clips a weighted average of `values` to their range, and leaves its gradient unchanged.

    The rounded weights of a resize or a mean do not sum to exactly 1. Without the clip, a constant
    image would come out with noise in its last bits, and the `value_range` option of
    `transform_images` would stretch that noise over the whole output range.
    """
    clipped = jnp.clip(average, values.min(axis, keepdims=True), values.max(axis, keepdims=True))
    return average + jax.lax.stop_gradient(jnp.where(clipped == average, 0, clipped - average))


def _region(
    shape: tuple[int, ...], geometry: _Geometry, key: jax.Array | None
) -> tuple[jax.Array, jax.Array]:
    """Returns the top left corner and the sides of the region that a resized crop takes."""
    assert geometry.area is not None
    height, width = shape
    whole = jnp.asarray(shape, "float32")

    def largest(ratio: float) -> jax.Array:
        return jnp.asarray([min(height, width / ratio), min(width, height * ratio)], "float32")

    if key is None:
        sides = largest(geometry.size[1] / geometry.size[0])
        return (whole - sides) / 2, sides
    keys = jax.random.split(key, 3)
    area = height * width * jax.random.uniform(keys[0], (_ATTEMPTS,), "float32", *geometry.area)
    logs = (math.log(ratio) for ratio in geometry.ratio)
    ratio = jnp.exp(jax.random.uniform(keys[1], (_ATTEMPTS,), "float32", *logs))
    drawn = jnp.sqrt(jnp.stack([area / ratio, area * ratio], axis=1))
    fits = (drawn <= whole[None]).all(axis=1)
    nearest_ratio = min(max(width / height, geometry.ratio[0]), geometry.ratio[1])
    sides = jnp.where(fits.any(), drawn[fits.argmax()], largest(nearest_ratio))
    place = jnp.where(fits.any(), jax.random.uniform(keys[2], (2,), "float32"), 0.5)
    return (whole - sides) * place, sides


def _crop_and_mirror(
    image: jax.Array, size: tuple[int, int], key: jax.Array | None, flip: jax.Array | None
) -> jax.Array:
    """Crops an image to `size`, and may mirror it left to right.

    The crop is at a random place drawn from `key`, or central if `key` is None. `flip` is a second
    random key: if it is given, the image is mirrored with probability 1/2.
    """
    if image.shape[:2] != size:
        room = np.subtract(image.shape[:2], size)
        top, left = (
            room // 2 if key is None else jax.random.randint(key, (2,), 0, room + 1, "int32")
        )
        image = jax.lax.dynamic_slice(
            image,
            (jnp.int32(top), jnp.int32(left), jnp.int32(0)),
            (*size, image.shape[2]),
            allow_negative_indices=False,
        )
    if flip is not None:
        image = jnp.where(jax.random.uniform(flip, dtype="float32") < 0.5, image[:, ::-1], image)
    return image


def _distort(
    x: jax.Array,
    key: jax.Array,
    stored_as: np.dtype,
    brightness: Range | None,
    contrast: Range | None,
    saturation: Range | None,
    gamma: Range | None,
) -> jax.Array:
    """Changes the colours of one image."""
    keys = jax.random.split(key, 4)
    bounded = stored_as.kind in "iu" and stored_as.itemsize <= 2
    black, white = (np.iinfo(stored_as).min, np.iinfo(stored_as).max) if bounded else (0, 1)

    def draw(number: int, bounds: Range) -> jax.Array:
        return jax.random.uniform(keys[number], (), "float32", *bounds).astype(x.dtype)

    def clip(x: jax.Array) -> jax.Array:
        return jnp.clip(x, black, white) if bounded else x

    if brightness:
        x = clip(x + draw(0, brightness))
    if contrast:
        greys = _grey(x)
        grey = _clip_average(greys.mean(keepdims=True), greys, axis=(0, 1, 2))
        x = clip(grey + (x - grey) * draw(1, contrast))
    if saturation:
        grey = _grey(x)
        x = clip(grey + (x - grey) * draw(2, saturation))
    if gamma:
        # The power is taken of abs(x), so that a negative value gives no NaN. Zeros are replaced
        # first, because the power's gradient there can be infinite.
        level = jnp.where(x == 0, 1, jnp.abs(x) / white)
        x = jnp.sign(x) * white * level ** draw(3, gamma)
    return x


def _grey(x: jax.Array) -> jax.Array:
    if x.shape[-1] != 3:
        return _clip_average(x.mean(-1, keepdims=True), x, axis=(2,))
    # This is the luma, a weighted sum of red, green and blue whose weights sum to 1. It is written
    # with differences from green, so that a grey pixel keeps its value exactly.
    red, green, blue = jnp.split(x, 3, axis=-1)
    return green + _RED_SHARE * (red - green) + _BLUE_SHARE * (blue - green)
