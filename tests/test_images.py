import colorsys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.sharding import AxisType
from PIL import Image

from jaxlayers.images import transform_images

KEY = jax.random.key(0)
EVERYTHING = {
    "scale": (0.1, 0.2, 0.3),
    "mean": np.linspace(0, 99, 6 * 7 * 3).reshape(6, 7, 3),
    "crop": (4, 5),
    "mirror": True,
    "brightness": 20,
    "contrast": (0.5, 1.5),
    "saturation": (0.5, 1.5),
    "gamma": (0.8, 1.2),
    "value_range": (-1, 1),
}


def pixels(*shape):
    return np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)


def luma(images):
    return np.vectorize(lambda *rgb: colorsys.rgb_to_yiq(*rgb)[0])(*np.moveaxis(images, -1, 0))


@settings(max_examples=12)
@given(st.data(), st.integers(1, 6), st.integers(1, 6), st.sampled_from([0, 1, 3]))
def test_without_a_key_is_a_central_crop_of_the_normalized_image(data, height, width, mean_rank):
    images = pixels(2, height, width, 3)
    rows, columns = data.draw(st.integers(1, height)), data.draw(st.integers(1, width))
    mean = np.random.default_rng(1).uniform(0, 255, images.shape[4 - mean_rank :])
    options = {**EVERYTHING, "mean": mean, "crop": (rows, columns), "value_range": None}
    top, left = (height - rows) // 2, (width - columns) // 2
    expected = ((images - mean) * options["scale"])[:, top : top + rows, left : left + columns]
    np.testing.assert_allclose(transform_images(images, **options), expected, atol=1e-4)


def test_each_image_draws_its_own_crop_and_mirror_evenly():
    image = np.arange(20, dtype=np.uint8).reshape(4, 5, 1)
    out = transform_images(np.stack([image] * 2400), KEY, crop=3, mirror=True)
    windows, counts = np.unique(out, axis=0, return_counts=True)
    expected = [
        image[top : top + 3, left : left + 3][:, ::step]
        for top in range(2)
        for left in range(3)
        for step in (1, -1)
    ]
    np.testing.assert_array_equal(windows, np.unique(expected, axis=0))
    assert np.abs(counts - 200).max() < 55  # Four standard deviations.


@pytest.mark.slow
def test_a_mean_image_is_taken_off_before_the_crop_and_mirror():
    images, mean = pixels(16, 6, 7, 3), EVERYTHING["mean"].astype(np.float32)
    np.testing.assert_array_equal(
        transform_images(images, KEY, mean=mean, crop=4, mirror=True),
        transform_images(images - mean, KEY, crop=4, mirror=True),
    )


@pytest.mark.usefixtures("unoptimized")
@pytest.mark.slow
def test_the_key_alone_decides_the_draws():
    images = pixels(8, 6, 7, 3)
    first = transform_images(images, KEY, **EVERYTHING)
    np.testing.assert_array_equal(transform_images(images, KEY, **EVERYTHING), first)
    np.testing.assert_array_equal(
        transform_images(images, jax.random.PRNGKey(0), **EVERYTHING), first
    )
    assert not np.allclose(transform_images(images, jax.random.key(1), **EVERYTHING), first)


@pytest.mark.slow
def test_brightness_adds_one_value_an_image_and_clips_integers_only():
    images = np.broadcast_to(np.uint8([0, 100, 255]).reshape(3, 1, 1), (500, 3, 1, 1))
    out = np.asarray(transform_images(images, KEY, brightness=30)).squeeze()
    shift = out[:, 1] - 100
    assert -30 <= shift.min() < -28
    assert 28 < shift.max() <= 30
    unclipped = np.squeeze(images) + shift[:, None]
    np.testing.assert_allclose(out, np.clip(unclipped, 0, 255), atol=1e-4)
    floats = transform_images(images.astype(np.float32), KEY, brightness=30)
    np.testing.assert_allclose(np.squeeze(floats), unclipped, atol=1e-4)


@pytest.mark.slow
def test_contrast_and_saturation_of_zero_give_grey():
    images = pixels(2, 4, 4, 3)
    grey = luma(images.astype(float))[..., None] * np.ones(3)
    # colorsys rounds the luma's weights to two digits.
    np.testing.assert_allclose(transform_images(images, KEY, saturation=(0, 0)), grey, atol=1.1)
    np.testing.assert_allclose(
        transform_images(images, KEY, contrast=(0, 0)),
        np.broadcast_to(grey.mean((1, 2), keepdims=True), images.shape),
        atol=1.1,
    )


@pytest.mark.parametrize("name", ["contrast", "saturation"])
@pytest.mark.usefixtures("unoptimized")
@pytest.mark.slow
def test_factors_fill_their_range(name):
    images = np.broadcast_to(np.float32([0.2, 0.4, 0.7]), (500, 1, 1, 3))
    out = np.squeeze(transform_images(images, KEY, **{name: (0.5, 2.0)}))
    factors = (out[:, 2] - out[:, 0]) / 0.5
    np.testing.assert_allclose([factors.min(), factors.max()], [0.5, 2.0], atol=0.03)


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (np.uint8([0, 51, 255]), [0, 10.2, 255]),
        (np.uint16([0, 13107, 65535]), [0, 2621.4, 65535]),
        (np.float32([-0.5, 0, 0.2]), [-0.25, 0, 0.04]),
    ],
)
@pytest.mark.slow
def test_gamma_keeps_black_and_white(values, expected):
    out = transform_images(values.reshape(1, 1, 3, 1), KEY, gamma=(2, 2))
    np.testing.assert_allclose(out.ravel(), expected, rtol=1e-5)


@pytest.mark.slow
def test_gradient_is_finite_at_black():
    def total(x):
        return transform_images(x, KEY, gamma=(0.5, 0.5)).sum()

    grad = jax.grad(total)(jnp.array([0.0, 0.25]).reshape(1, 1, 2, 1))
    np.testing.assert_allclose(grad.ravel(), [0, 1], rtol=1e-5)


def test_value_range_stretches_the_whole_batch():
    images = np.uint8([10, 20, 30, 50]).reshape(2, 1, 2, 1)
    out = transform_images(images, value_range=(-1, 1))
    np.testing.assert_allclose(out.ravel(), [-1, -0.5, 0, 1], atol=1e-6)
    np.testing.assert_array_equal(transform_images(images * 0 + 7, value_range=(-1, 1)), -1)


@pytest.mark.parametrize(
    "options",
    [
        {"resize": 16, "mean": np.full((37, 41, 3), 200.0)},
        {"crop": 16, "crop_area": (0.2, 1)},
        {"contrast": (0, 4), "saturation": (0, 4)},
    ],
    ids=["resize", "resized crop", "colours"],
)
def test_a_constant_batch_stays_constant(options):
    images = np.full((4, 37, 41, 3), 201, np.uint8)
    np.testing.assert_array_equal(transform_images(images, KEY, value_range=(2, 3), **options), 2)


@pytest.mark.usefixtures("unoptimized")
def test_resizing_a_constant_image_has_the_gradient_of_an_average():
    grad = jax.grad(lambda x: transform_images(x, resize=2).sum())(jnp.full((1, 6, 6, 1), 0.7))
    expected = jax.grad(lambda x: jax.image.resize(x, (2, 2), "linear").sum())(jnp.ones((6, 6)))
    np.testing.assert_allclose(grad[0, ..., 0], expected, rtol=1e-5)


@pytest.mark.usefixtures("unoptimized")
def test_a_nan_stays_in_its_image_and_channel():
    images = jnp.ones((2, 6, 6, 3)).at[1, 0, 0, 2].set(jnp.nan)
    spoiled = np.isnan(transform_images(images, resize=3)).any((1, 2))
    assert spoiled.tolist() == [[False] * 3, [False, False, True]]


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int32", "bfloat16", "float16", "float32"])
@pytest.mark.slow
def test_floats_keep_their_dtype_and_round_once(dtype):
    images = pixels(2, 6, 7, 3).astype(jnp.dtype(dtype))
    options = {**EVERYTHING, "brightness": 0, "contrast": None, "saturation": None, "gamma": None}
    out = transform_images(images, KEY, **options)
    assert out.dtype == (dtype if "float" in dtype else "float32")
    wide = transform_images(images.astype(np.float32), KEY, **options)
    np.testing.assert_array_equal(out, wide.astype(out.dtype))


@pytest.mark.usefixtures("unoptimized")
@pytest.mark.slow
def test_x64_draws_the_same():
    images = pixels(4, 6, 7, 3)
    expected = transform_images(images, KEY, **EVERYTHING)
    with jax.enable_x64():
        out = transform_images(images, KEY, **EVERYTHING)
        assert transform_images(images / 255, KEY, **EVERYTHING).dtype == np.float64
    assert out.dtype == np.float32
    np.testing.assert_allclose(out, expected, atol=1e-5)


def test_empty_batch():
    assert transform_images(pixels(0, 6, 7, 3), KEY, **EVERYTHING).shape == (0, 4, 5, 3)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("key", [None, KEY, jax.random.PRNGKey(0)], ids=["none", "typed", "raw"])
@pytest.mark.usefixtures("unoptimized")
@pytest.mark.slow
def test_a_sharded_batch_stays_sharded_and_draws_the_same(kind, key):
    images = pixels(16, 6, 7, 3)
    sharding = jax.NamedSharding(jax.make_mesh((8,), ("data",), (kind,)), jax.P("data"))
    out = transform_images(jax.device_put(images, sharding), key, **EVERYTHING)
    assert out.sharding.is_equivalent_to(sharding, 4)
    np.testing.assert_allclose(out, transform_images(images, key, **EVERYTHING), atol=1e-5)


@pytest.mark.usefixtures("unoptimized")
def test_inside_shard_map():
    images = pixels(16, 6, 7, 3)
    mesh = jax.make_mesh((2,), ("data",), (AxisType.Auto,))

    def transform(x):
        return transform_images(x, KEY, **EVERYTHING)

    mapped = jax.shard_map(transform, mesh=mesh, in_specs=jax.P("data"), out_specs=jax.P("data"))
    expected = np.concatenate([transform(half) for half in np.split(images, 2)])
    np.testing.assert_allclose(jax.jit(mapped)(images), expected, atol=1e-5)


def test_traced_mean_and_scale():
    images = pixels(2, 3, 3, 2)
    run = jax.jit(lambda mean, scale: transform_images(images, mean=[mean, 0.0], scale=scale))
    np.testing.assert_allclose(run(4.0, 0.5), (images - [4.0, 0.0]) * 0.5)


@pytest.mark.parametrize(
    ("shape", "options", "error", "message"),
    [
        ((2, 6, 7), {}, ValueError, r"got \(2, 6, 7\).*images\[\.\.\., None\]"),
        ((2, 3, 8, 8), {"crop": 6}, ValueError, "does not fit in images of height 3"),
        ((2, 6, 7, 3), {"crop": 0}, ValueError, "does not fit"),
        ((2, 6, 7, 3), {"crop": 0.5}, TypeError, "crop must be an integer"),
        ((2, 6, 7, 3), {"mean": np.zeros((3, 6, 7))}, ValueError, r"mean has shape \(3, 6, 7\)"),
        ((2, 6, 7, 3), {"scale": [1, 2]}, ValueError, r"scale has shape \(2,\)"),
        ((2, 6, 7, 3), {"contrast": 0.2}, ValueError, r"contrast must be a pair \(low, high\)"),
        ((2, 6, 7, 3), {"gamma": (-0.2, 0.2)}, ValueError, "factors around 1"),
        ((2, 6, 7, 3), {"brightness": -1}, ValueError, "not negative"),
        ((2, 6, 7, 3), {"value_range": (1, 0)}, ValueError, "low <= high"),
        ((2, 6, 7, 4), {"saturation": (0, 1)}, ValueError, "have 4 channels"),
    ],
)
def test_mistakes_are_named_even_without_a_key(shape, options, error, message):
    with pytest.raises(error, match=message):
        transform_images(pixels(*shape), **options)


def pillow_resized(image, size, box=None):
    planes = (Image.fromarray(plane.astype(np.float32)) for plane in np.moveaxis(image, -1, 0))
    return np.dstack([p.resize(size[::-1], Image.Resampling.BILINEAR, box) for p in planes])


@pytest.mark.parametrize(("resize", "size"), [(6, (6, 10)), ((20, 7), (20, 7))])
def test_resizing_agrees_with_pillow(resize, size):
    images = pixels(2, 12, 21, 3)
    expected = [pillow_resized(image, size) for image in images]
    np.testing.assert_allclose(transform_images(images, resize=resize), expected, atol=1e-2)


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect"])
@pytest.mark.usefixtures("unoptimized")
@pytest.mark.slow
def test_padding_comes_before_the_crop(mode):
    images = pixels(40, 4, 5, 3)
    padded = np.pad(images, [(0, 0), (2, 2), (1, 1), (0, 0)], mode)
    out = transform_images(images, KEY, pad=(2, 1), pad_mode=mode, crop=(4, 5), mean=3)
    np.testing.assert_array_equal(out, transform_images(padded, KEY, crop=(4, 5), mean=3))
    np.testing.assert_array_equal(transform_images(images, pad=2, crop=(4, 5)), images)


def regions(count, height, width, **options):
    """Reads each resized crop's box from a picture whose pixels hold their own coordinates."""
    ruler = np.dstack([*np.mgrid[:height, :width] + 0.5, pixels(height, width)]).astype(np.float32)
    out = np.asarray(transform_images(np.stack([ruler] * count), KEY, crop=64, **options))
    near, far = out[:, 16, 16, :2], out[:, 47, 47, :2]
    sides = (far - near) * 64 / 31
    return ruler, out, (near + far - sides) / 2, sides


@pytest.mark.slow
def test_a_random_resized_crop_draws_area_ratio_and_place_evenly_and_agrees_with_pillow():
    ruler, out, corners, sides = regions(400, 40, 48, crop_area=(0.1, 0.3), crop_ratio=(0.5, 2))
    draws = [
        (sides.prod(axis=1) / (40 * 48) - 0.1) / 0.2,
        (np.log2(sides[:, 1] / sides[:, 0]) + 1) / 2,
        *(corners / ([40, 48] - sides)).T,
    ]
    for draw in draws:
        assert -0.001 < draw.min() < draw.max() < 1.001
        assert scipy.stats.kstest(draw, "uniform").pvalue > 0.001
    for image, (top, left), (height, width) in zip(out[:5], corners, sides, strict=False):
        expected = pillow_resized(ruler, (64, 64), (left, top, left + width, top + height))
        np.testing.assert_allclose(image, expected, atol=0.05)


@pytest.mark.usefixtures("unoptimized")
@pytest.mark.slow
def test_a_region_that_never_fits_becomes_the_largest_central_one():
    _, _, corners, sides = regions(2, 10, 60, crop_area=(0.9, 1.0), crop_ratio=(1, 2))
    np.testing.assert_allclose([*corners[0], *sides[0]], [0, 20, 10, 20], atol=1e-3)


def test_evaluation_with_a_resized_crop_is_central():
    (image,) = images = pixels(1, 12, 20, 3)
    options = {"crop": 4, "crop_area": (0.1, 1)}
    expected = pillow_resized(image, (6, 10))[1:5, 3:7]
    np.testing.assert_allclose(
        transform_images(images, resize=6, **options)[0], expected, atol=0.01
    )
    expected = pillow_resized(image, (4, 4), (4, 0, 16, 12))
    np.testing.assert_allclose(transform_images(images, **options)[0], expected, atol=0.01)


@pytest.mark.parametrize("options", [{"crop_area": (0.2, 1)}, {"resize": 9, "pad_mode": "edge"}])
@pytest.mark.usefixtures("unoptimized")
@pytest.mark.slow
def test_a_mean_image_follows_the_new_geometry_on_a_mesh(options):
    image = pixels(6, 7, 3)
    mesh = jax.make_mesh((2,), ("data",), (AxisType.Explicit,))
    images = jax.device_put(np.stack([image] * 4), jax.NamedSharding(mesh, jax.P("data")))
    with jax.set_mesh(mesh):
        out = transform_images(
            images, KEY, mean=image - 1.0, crop=5, pad=1, **{"pad_mode": "reflect", **options}
        )
    assert out.sharding.spec[0] == "data"
    np.testing.assert_allclose(out, 1, atol=1e-3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pad": -1}, "at least 0"),
        ({"resize": 0}, "at least 1"),
        ({"pad_mode": "wrap"}, "'edge' or 'reflect'"),
        ({"resize": 3, "crop": 4}, "height 3 and width 3"),
        ({"crop_area": (0.5, 1)}, "needs crop"),
        ({"crop": 2, "crop_area": (8, 100)}, "shares of the image"),
        ({"crop_ratio": (0, 1)}, "above 0"),
    ],
)
def test_bad_geometry_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        transform_images(pixels(1, 6, 6, 3), **options)
