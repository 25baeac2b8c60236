import math

import pytest
import torch

import fnunsup as fu
from fnunsup import nn, objectives
from fnunsup.models import mae
from fnunsup.testing import check_objective
from tests.helpers import assert_close, assert_equal, normal, run_script

KEY = fu.random.key(0)
MODEL = mae.vit((2, 4, 8), 2, 8, 1, 2, decoder_width=4)
IMAGES = normal(0, 5, 2, 4, 8)


def test_the_loss_is_the_mean_over_hidden_elements():
    def reference(prediction, x, hidden):
        return torch.stack([(a[h] - b[h]).square().mean() for a, b, h in zip(prediction, x, hidden, strict=True)])

    patches = (normal(2, 7, 4) > 0) | (torch.arange(4) == 0)
    for hidden in patches, normal(3, 7, 4, 3) > -1:
        check_objective(objectives.masked_mse, normal(0, 7, 4, 3), normal(1, 7, 4, 3), hidden, reference=reference)


def test_a_row_with_nothing_hidden_gives_zero_and_a_zero_gradient_whatever_it_holds():
    prediction = torch.tensor([[math.nan], [3.0]], requires_grad=True)
    losses = objectives.masked_mse(prediction, torch.tensor([[math.inf], [1]]), torch.tensor([[False], [True]]))
    assert losses.tolist() == [0, 4]
    assert torch.autograd.grad(losses.sum(), prediction)[0].tolist() == [[0], [4]]


def test_masks_hide_whole_patches_uniformly():
    hidden = mae.hidden_pixels(MODEL, mae.choose_visible(MODEL, KEY, 2000, 0.75))
    assert (hidden.sum((1, 2, 3)) == 48).all()
    assert_close(hidden.float().mean(0), torch.full((2, 4, 8), 0.75), atol=0.04)
    expected = torch.ones(1, 2, 4, 8, dtype=torch.bool)
    expected[..., 2:4, 2:4] = False
    assert_equal(mae.hidden_pixels(MODEL, torch.tensor([[5]])), expected)


def test_nothing_hidden_reaches_the_encoder_or_the_prediction():
    seen = []

    def spy(params, x, key=None):
        seen.append(x)
        return MODEL.encoder.apply(params, x, key)

    model = MODEL._replace(encoder=nn.Net(MODEL.encoder.init, spy))
    params, visible = mae.init(model, KEY), mae.choose_visible(model, KEY, 5)
    hidden = mae.hidden_pixels(model, visible)
    outputs = [mae.reconstruct(model, params, x, visible) for x in (IMAGES, IMAGES + 9 * hidden, IMAGES + 9 * ~hidden)]
    assert seen[0].shape == (5, 2, 8)
    assert_equal((seen[1], outputs[1]), (seen[0], outputs[0]))
    assert (outputs[2] != outputs[0]).all()
    assert_equal(outputs[0][~hidden], IMAGES[~hidden])
    assert_close(mae.reconstruct(model, params, IMAGES.numpy(), visible.flip(1)), outputs[0])


def test_held_out_loss_is_the_error_of_the_reconstruction_at_its_own_rate():
    model, pixels = MODEL._replace(divide_by=255), (255 * IMAGES.sigmoid()).to(torch.uint8)
    params, visible = mae.init(model, KEY), mae.choose_visible(model, KEY, 5, 0.5)
    errors = (mae.reconstruct(model, params, pixels, visible) - pixels / 255).square().sum((1, 2, 3)) / 32
    assert_close(mae.algorithm(model, fu.optim.adam(), held_out_rate=0.5).evaluate(params, KEY, pixels)["loss"], errors)


def test_training_fills_in_what_follows_from_the_visible_and_no_more():
    x = normal(0, 2000, 1, 1, 1) * torch.linspace(-1, 1, 16).view(4, 4).sign() + 0.5 * normal(1, 2000, 1, 4, 4)
    model = mae.vit((1, 4, 4), 2, 16, 1, 2)
    algorithm = mae.algorithm(model, fu.optim.adam(fu.optim.cosine(0.02, 150)), rate=0.5)
    run = fu.fit(KEY, algorithm, x[500:], held_out=x[:500], steps=150, every=150, batch_size=64, progress=False)
    best = 0.25 + 1 / (1 + 8 / 0.25)  # the noise, and what 8 pixels leave unknown of the amplitude
    assert best - 0.03 < run.final("val/loss") < best + 0.1
    assert mae.encode(model, run.params, x).shape == (2000, 16)


def test_bad_input_is_named():
    adam, params = fu.optim.adam(), mae.init(MODEL, KEY)
    with pytest.raises(ValueError, match="move it to `static`"):
        fu.sweep(lambda rate: mae.algorithm(MODEL, adam, rate=rate), IMAGES, seeds=1, grid={"rate": [0.5]}, steps=1)
    for rate in 0.01, 0.99:
        with pytest.raises(ValueError, match="some must be hidden and some visible"):
            mae.algorithm(MODEL, adam, rate=rate)
    with pytest.raises(ValueError, match="`patch` must divide"):
        mae.init(MODEL._replace(patch=3), KEY)
    with pytest.raises(ValueError, match="images of `shape`"):
        mae.encode(MODEL, params, IMAGES.mT)  # as many patches, in another grid
    with pytest.raises(ValueError, match="from 0 to 7"):
        mae.reconstruct(MODEL, params, IMAGES, torch.full((5, 1), 8))
    with pytest.raises(ValueError, match="must be patch numbers"):
        mae.reconstruct(MODEL, params, IMAGES, torch.ones(5, 8, dtype=torch.bool))


@pytest.mark.slow
def test_the_script(tmp_path, fashion_folder):
    metrics = run_script("masked_images.py", tmp_path, "--quick")
    assert metrics["mean_image_mse"] == pytest.approx(0.087, abs=0.01)  # the mean variance of a pixel
    assert metrics["linear_mse"] < metrics["mean_image_mse"] / 2
    assert metrics["masked_mse"] < 0.2  # the error of a black image
    assert (tmp_path / "reconstructions.png").exists()
