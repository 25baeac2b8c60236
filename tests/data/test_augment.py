import math

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F

import fnunsup as fu
from fnunsup.data import augment
from fnunsup.testing import check_objective
from fnunsup.train.backends.tracing import trace
from tests.helpers import assert_close, assert_equal, normal

KEY = fu.random.key(0)
IMAGES = fu.random.uniform(fu.random.key(1), (16, 3, 6, 10))
SIGNALS = normal(2, 16, 2, 20)
CASES = {
    "crop_resize": (augment.crop_resize, IMAGES),
    "crop_resize of signals": (augment.crop_resize, SIGNALS),
    "flip": (augment.flip, IMAGES),
    "blur": (lambda s: augment.blur(3 * s), IMAGES),
    "cutout": (augment.cutout, IMAGES),
    "cutout of signals": (augment.cutout, SIGNALS),
    "color_jitter": (lambda s: augment.color_jitter(s, s, s, s), IMAGES),
    "color_jitter of grey": (lambda s: augment.color_jitter(s, s), IMAGES[:, :1]),
    "grayscale": (augment.grayscale, IMAGES),
    "mask": (augment.mask, SIGNALS[:, 0]),
    "jitter": (augment.jitter, SIGNALS),
    "scale": (augment.scale, SIGNALS),
    "together": (lambda s: augment.compose(augment.flip(s), augment.sometimes(s, augment.jitter(s))), SIGNALS),
}
each = pytest.mark.parametrize(("make", "x"), CASES.values(), ids=CASES)


@each
def test_zero_strength_changes_nothing(make, x):
    assert_equal(make(0)(KEY, x), x)
    assert_equal(make(torch.tensor(0.0))(KEY, x), x)


@each
def test_each_row_and_each_key_has_its_own_draw(make, x):
    copies = x[:1].expand_as(x)
    changed = make(0.5)(KEY, copies)
    assert len(changed.unique(dim=0)) > 1
    assert not torch.equal(changed, make(0.5)(fu.random.key(1), copies))


@each
def test_swept_and_traced_strengths_equal_numbers(make, x):
    keys, strengths = fu.random.split(KEY, 3), [0.0, 0.3, 0.75]
    wanted = torch.stack([make(strength)(key, x) for key, strength in zip(keys, strengths, strict=True)])
    swept = torch.func.vmap(lambda key, strength: make(strength)(key, x))
    assert_close(swept(keys, torch.tensor(strengths)), wanted)
    graph, constants, rebuild = trace(swept, keys.flip(0), torch.full((3,), 0.1))
    assert_close(rebuild(graph(*constants, keys, torch.tensor(strengths))), wanted)


@each
def test_pure_and_differentiable_with_no_key_used_twice(make, x):
    def summed(key, x):
        return make(0.5)(key, x).square().flatten(1).sum(1)

    check_objective(summed, KEY, x.double())


@each
def test_dtypes_are_kept_and_arrays_work(make, x):
    wanted = make(0.5)(KEY, x)
    assert_equal(make(0.5)(KEY, x.numpy()), wanted)
    for dtype in torch.float16, torch.bfloat16, torch.float64:
        assert_close(make(torch.tensor(0.5))(KEY, x.to(dtype)), wanted.to(dtype), rtol=0.02, atol=0.02)


def boxes(augmentation, height=12, width=20, n=2000):
    """Each crop's top, left, height and width as shares, read off images of their own coordinates."""
    grid = torch.stack(
        torch.meshgrid((torch.arange(height) + 0.5) / height, (torch.arange(width) + 0.5) / width, indexing="ij")
    )
    y = augmentation(KEY, grid.double().expand(n, -1, -1, -1))
    middle = y[:, :, height // 2, width // 2]
    sides = (y[:, :, height // 2 + 1, width // 2 + 1] - middle) * torch.tensor([height, width])
    return middle - sides * grid[:, height // 2, width // 2], sides


def test_crops_lie_inside_and_have_the_area_and_proportions_asked_for():
    corners, sides = boxes(augment.crop_resize(0.6, aspect=1.5))
    area, ratio = sides.prod(1), sides[:, 0] / sides[:, 1]
    assert corners.min() > -1e-5 and (corners + sides).max() < 1 + 1e-5
    assert_close(area.sort().values, torch.linspace(0.4, 1, 2000).double(), atol=0.02)
    assert (ratio.min().item(), ratio.max().item()) == pytest.approx((1 / 1.5, 1.5), abs=0.01)
    assert_close((corners + sides / 2).mean(0), torch.full((2,), 0.5).double(), atol=0.01)
    assert torch.corrcoef((corners + sides / 2).T)[0, 1].abs() < 0.1


def test_crop_resize_equals_grid_sample():
    x, crop = normal(0, 8, 2, 12, 20, dtype=torch.float64), augment.crop_resize(0.8)
    corners, sides = boxes(crop, n=8)
    affine = torch.cat([sides.flip(1).diag_embed(), (2 * corners + sides - 1).flip(1)[..., None]], 2)
    grid = F.affine_grid(affine, x.shape, align_corners=False)
    assert_close(crop(KEY, x), F.grid_sample(x, grid, padding_mode="border", align_corners=False), atol=1e-4)


def test_a_cropped_ramp_is_a_ramp_of_the_kept_share():
    slopes = augment.crop_resize(0.5)(KEY, torch.arange(40.0).expand(2000, 1, 40)).diff()[:, 0, 1:-1]
    assert slopes.std(1).max() < 1e-4
    assert_close(slopes[:, 0].sort().values, torch.linspace(0.5, 1, 2000), atol=0.02)


def test_flip():
    assert_equal(augment.flip(1)(KEY, IMAGES), IMAGES.flip(3))
    assert_equal(augment.flip(1, axis=-2)(KEY, IMAGES), IMAGES.flip(2))
    flipped = augment.flip(0.3)(KEY, torch.tensor([0, 1], dtype=torch.uint8).expand(4000, 1, 2))
    assert flipped.dtype == torch.uint8 and flipped[:, 0, 0].float().mean().item() == pytest.approx(0.3, abs=0.025)


def test_blur_equals_scipy_and_keeps_the_edges_bright():
    from scipy.ndimage import gaussian_filter

    point = torch.zeros(200, 1, 41, 45, dtype=torch.float64)
    point[..., 20, 22] = 1
    spread = augment.blur(2)(KEY, point)[:, 0]
    sigmas = (2 * (spread[:, 20, 22] / spread[:, 20, 23]).log()).rsqrt().clamp(min=0.01)
    assert_close(sigmas.sort().values, torch.linspace(0, 2, 200).double(), atol=0.2)
    for got, sigma in zip(spread[:8], sigmas.tolist(), strict=False):
        np.testing.assert_allclose(got, gaussian_filter(point[0, 0].numpy(), sigma, truncate=8), atol=1e-7)
    assert_close(augment.blur(5)(KEY, torch.ones(4, 2, 5, 7)), torch.ones(4, 2, 5, 7))


def test_cutout_hides_one_whole_box_anywhere_in_all_channels():
    hidden = augment.cutout(0.5, value=7)(KEY, torch.zeros(1000, 2, 6, 10, dtype=torch.uint8)) == 7
    assert_equal(hidden[:, 0], hidden[:, 1])
    box = torch.ones(1, 1, 3, 5)
    assert (hidden[:, 0].sum((1, 2)) == 15).all() and (F.conv2d(hidden[:, :1].float(), box).amax((1, 2, 3)) == 15).all()
    assert len(hidden.unique(dim=0)) == 4 * 6
    assert (augment.cutout(1)(KEY, SIGNALS) == 0).all()


def test_brightness_contrast_and_saturation_scale_about_black_the_mean_and_the_luma():
    x = (0.4 + 0.2 * IMAGES[:1]).double().expand(1000, -1, -1, -1)
    luma = torch.einsum("nchw,c->nhw", x, torch.tensor([0.299, 0.587, 0.114], dtype=x.dtype))[:, None]
    for strengths, anchor in zip(0.5 * torch.eye(4), [0, luma.mean(), luma], strict=False):
        factors = ((augment.color_jitter(*strengths.tolist())(KEY, x) - anchor) / (x - anchor)).flatten(1)
        assert factors.std(1).max() < 1e-8
        assert_close(factors[:, 0].sort().values, torch.linspace(0.5, 1.5, 1000).double(), atol=0.05)
    assert_close(augment.grayscale(1)(KEY, x), luma.expand_as(x))


def test_hue_turns_as_in_hsv():
    import colorsys

    cyan = torch.tensor([0.4, 0.6, 0.6]).reshape(1, 3, 1, 1).expand(1000, -1, -1, -1)
    turned = augment.color_jitter(0, 0, 0, 0.25)(KEY, cyan).flatten(1)
    hues = torch.tensor(sorted(colorsys.rgb_to_hsv(*color)[0] for color in turned.tolist()))
    assert_close(hues, torch.linspace(0.25, 0.75, 1000), atol=0.025)
    assert_close(turned.mean(1), cyan.mean((1, 2, 3)))
    assert_close(turned.std(1), cyan.std((1, 2, 3)))


def test_colours_stay_in_range():
    changed = augment.color_jitter(1, 1, 1, 0.5)(KEY, IMAGES)
    assert (changed.min(), changed.max()) == (0, 1)


def test_mask_jitter_and_scale_have_their_distributions():
    tokens = augment.mask(0.25, value=9)(KEY, torch.ones(200, 100, dtype=torch.int64))
    assert tokens.unique().tolist() == [1, 9] and (tokens == 9).float().mean().item() == pytest.approx(0.25, abs=0.01)
    x = torch.full((2000, 3, 5), 2.0)
    noise, gains = augment.jitter(0.3)(KEY, x) - x, augment.scale(0.3)(KEY, x) / x
    assert_close(torch.cov(noise.flatten(1).T), 0.09 * torch.eye(15), atol=0.012)
    assert_close(torch.cov(gains[..., 0].T), 0.09 * torch.eye(3), atol=0.012)
    assert_equal(gains[..., 0], gains[..., 4])
    assert (noise.mean().item(), gains.mean().item()) == pytest.approx((0, 1), abs=0.01)


def test_composed_noise_is_independent_and_in_order():
    twice = augment.compose(augment.jitter(1), augment.jitter(1))(KEY, torch.zeros(100, 100))
    assert twice.std().item() == pytest.approx(math.sqrt(2), abs=0.03)
    assert_equal(augment.compose(lambda key, x: x + 1, lambda key, x: 2 * x)(KEY, SIGNALS), 2 * (SIGNALS + 1))


def test_integers_do_not_wrap_and_tables_work():
    table = pd.DataFrame({"a": [0, 255], "b": [255, 0]}, dtype="uint8")
    assert_equal(augment.jitter(5)(KEY, table), augment.jitter(5)(KEY, torch.tensor([[0.0, 255], [255, 0]])))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: augment.crop_resize(1), "`strength` must be in"),
        (lambda: augment.crop_resize(aspect=0.5), "`aspect` must be in"),
        (lambda: augment.mask(1.5), "rate` must be in"),
        (lambda: augment.mask(0.5, value=-1)(KEY, IMAGES.byte()), "cannot hold `value`=-1"),
        (lambda: augment.cutout(value=torch.tensor(0.5))(KEY, IMAGES.byte()), "cannot hold `value`=0.5"),
        (lambda: augment.jitter(-1), "`std` must be in"),
        (lambda: augment.compose(augment.flip), r"the result of augment.flip\(\)"),
        (lambda: augment.compose(lambda x: x), r"function of \(key, x\)"),
        (lambda: augment.sometimes(0.5, torch.nn.Identity()), r"function of \(key, x\)"),
        (lambda: augment.compose([augment.flip()]), "must be a function"),
        (lambda: augment.crop_resize()(KEY, torch.zeros(4, 784)), "`crop_resize` takes signals"),
        (lambda: augment.blur()(KEY, SIGNALS), "`blur` takes images"),
        (lambda: augment.flip()(KEY, torch.zeros(4, 784)), "after the rows and channels"),
        (lambda: augment.flip(axis=0)(KEY, IMAGES), "after the rows and channels"),
        (lambda: augment.color_jitter()(KEY, (255 * IMAGES).byte()), "divide 8-bit images by 255"),
        (lambda: augment.color_jitter()(KEY, IMAGES.permute(0, 2, 3, 1)), "channels come last"),
        (lambda: augment.sometimes(0.5, lambda key, x: x[:, :1])(KEY, IMAGES), "must keep the shape"),
        (lambda: augment.jitter(1)(SIGNALS, KEY), "two axes or more"),
    ],
)
def test_errors_name_the_cause(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
