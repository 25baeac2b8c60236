"""The networks for images that `autoencoder.cnn`, `vae.subpixel` and `gan.dcgan` build."""

import itertools

import pytest
import torch

import fnunsup as fu
from fnunsup.models import autoencoder, gan, vae
from tests.helpers import assert_close, normal

KEY = fu.random.key(0)
# A bright top half, or a bright left half, with noise.
HALVES = torch.stack([torch.arange(8)[:, None].expand(8, 8) < 4, torch.arange(8).expand(8, 8) < 4])[:, None].float()
LABELS = torch.arange(256) % 2
IMAGES = (4 * HALVES[LABELS] - 2 + 0.3 * normal(0, 256, 1, 8, 8)).sigmoid()


@pytest.mark.parametrize("patch", [1, 2, 3, 4])
def test_the_latents_of_a_patch_see_half_a_patch_around_it(patch):
    model, x = autoencoder.cnn((2, 12, 24), 8, 3, patch=patch), normal(0, 1, 2, 12, 24)
    params = autoencoder.init(model, KEY)

    def at_second_patch(x):
        return autoencoder.encode(model, params, x).view(3, 12 // patch, 24 // patch)[:, 1, 1].sum()

    seen, wanted = torch.func.grad(at_second_patch)(x)[0, 0] != 0, torch.zeros(12, 24, dtype=torch.bool)
    span = slice(patch - patch // 2, 2 * patch + patch // 2)
    wanted[span, span] = True
    assert torch.equal(seen, wanted)
    assert autoencoder.reconstruct(model, params, x).shape == x.shape


def test_the_probabilities_of_all_categorical_images_sum_to_one():
    model = vae.subpixel((1, 2, 2), 8, 1, patch=2, likelihood="categorical", categories=3, classes=2)
    params = vae.init(model, KEY)
    params = params._replace(encoder=fu.tree.map(torch.zeros_like, params.encoder))
    images = torch.tensor(list(itertools.product(range(3), repeat=4))).view(-1, 1, 2, 2)
    assert vae.log_prob(model, params, KEY, images, 1, samples=300).exp().sum() == pytest.approx(1, abs=0.03)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "model"),
    [
        (vae, vae.subpixel((1, 8, 8), 32, 2, classes=2)),
        (gan, gan.dcgan((1, 8, 8), [8, 16], 4, classes=2, output=fu.nn.sigmoid)),
    ],
)
def test_samples_follow_their_class(method, model):
    algorithm = method.algorithm(model, fu.optim.adam(3e-3, b1=0.5))
    for run in fu.sweep(lambda: algorithm, (IMAGES, LABELS), seeds=3, steps=400, batch_size=32, progress=False):
        samples = method.sample(model, run.params, KEY, 100, LABELS[:100])
        assert ((samples > 0.5) == HALVES[LABELS[:100]]).float().mean() > 0.9


@pytest.mark.parametrize("condition", [{}, {"condition_size": 2}])
def test_a_seed_of_a_sweep_is_its_own_fit(condition):
    data = (IMAGES, normal(1, 256, 2)) if condition else IMAGES
    optimizer, options = fu.optim.sgd(1e-3), {"steps": 2, "batch_size": 8, "progress": False}
    for algorithm in (
        vae.algorithm(vae.subpixel((1, 8, 8), 8, 2, **condition), optimizer),
        gan.algorithm(gan.dcgan((1, 8, 8), [2, 4], 2, **condition), optimizer, average=0.9),
    ):
        runs = fu.sweep(lambda algorithm=algorithm: algorithm, data, seeds=2, **options)
        assert_close(runs[1].params, fu.fit(fu.random.key(1), algorithm, data, **options).params, atol=1e-5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: autoencoder.cnn((1, 28), 8, 2), "`shape` is that of one image"),
        (lambda: autoencoder.cnn((1, 28, 30), 8, 2), r"`patch`=4 must divide the image's size \(28, 30\)"),
        (lambda: autoencoder.cnn((1, 8, 8), 8, 0), "`channels` must be at least 1"),
        (lambda: vae.subpixel((1, 8, 8), 3, 2), "`width` must be at least 4"),
        (lambda: gan.dcgan((1, 8, 8), [2], 2, hidden=0), "`hidden` must be at least 1"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()
