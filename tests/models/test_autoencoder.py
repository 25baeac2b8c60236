import math

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F

import fnunsup as fu
from fnunsup import nn, objectives
from fnunsup.models import autoencoder
from fnunsup.testing import check_objective
from tests.helpers import assert_close, normal

KEY = fu.random.key(0)


def train(algorithm, x, steps, **options):
    return fu.fit(KEY, algorithm, x, steps=steps, every=steps, progress=False, **options)


def test_errors_are_torchs_means_over_features():
    output, x = normal(0, 7, 2, 3), normal(1, 7, 2, 3).sigmoid()
    for loss, oracle in ("mse", F.mse_loss), ("cross_entropy", F.binary_cross_entropy_with_logits):
        check_objective(
            objectives.reconstruction_error,
            output,
            x,
            loss,
            reference=lambda output, x, _, oracle=oracle: oracle(output, x, reduction="none").mean((1, 2)),
        )
    dark, light = torch.tensor([[[10]], [[30]]], dtype=torch.uint8)
    assert objectives.reconstruction_error(dark, light).item() == 400


def test_sparsity_penalties():
    code = normal(0, 7, 3)
    check_objective(objectives.l1_sparsity, code, reference=lambda code: torch.linalg.norm(code, 1, dim=1))

    def divergence(code, target):
        wanted, found = (torch.distributions.Bernoulli(p) for p in (torch.full_like(code[0], target), code.mean(0)))
        return torch.distributions.kl_divergence(wanted, found).sum()

    check_objective(objectives.kl_sparsity, code.sigmoid(), 0.1, scalar=True, reference=divergence)
    with pytest.raises(ValueError, match="end the encoder with a sigmoid"):
        objectives.kl_sparsity(code, 0.1)


def test_contraction_is_the_closed_form_of_a_sigmoid_layer_and_its_estimate_is_unbiased():
    weight, x = normal(0, 4, 2), normal(1, 7, 4)

    def penalty(weight, x, noise=None):
        return objectives.contraction(lambda x: (x @ weight).sigmoid(), x, noise)

    def closed_form(weight, x):
        h = (x @ weight).sigmoid()
        return (h * (1 - h)).square() @ weight.square().sum(0)

    check_objective(penalty, weight, x, reference=closed_form)
    check_objective(penalty, weight, x, normal(2, 7, 2))
    signs = torch.cartesian_prod(*[torch.tensor([-1.0, 1.0])] * 2)
    assert_close(sum(penalty(weight, x, sign.expand(7, 2)) for sign in signs) / 4, closed_form(weight, x))


def test_a_linear_autoencoder_finds_the_subspace_and_error_of_pca():
    x = (normal(0, 200, 5) * torch.tensor([3, 2, 0.7, 0.5, 0.2])) @ torch.linalg.qr(normal(1, 5, 5)).Q + 1
    model = autoencoder.mlp(5, [], 2)
    params = train(autoencoder.algorithm(model, fu.optim.adam(fu.optim.cosine(0.1, 300))), x, 300).params
    _, values, axes = np.linalg.svd(x.double().numpy() - x.double().numpy().mean(0))
    points = autoencoder.decode(model, params, torch.tensor([[0.0, 0], [1, 0], [0, 1]]))
    span = np.linalg.qr((points[1:] - points[0]).T.numpy())[0]
    np.testing.assert_allclose(span @ span.T, axes[:2].T @ axes[:2], atol=2e-3)
    assert autoencoder.error(model, params, x).mean() == pytest.approx((values[2:] ** 2).sum() / x.numel(), rel=3e-3)


def test_noise_and_contraction_shrink_as_theory_says_and_augmentation_does_not():
    x = normal(0, 2000, 1)
    x = (x - x.mean()) / x.std()
    optimizer = fu.optim.adam(fu.optim.cosine(0.05, 150))
    scale = nn.Net(lambda key: torch.ones(()), lambda weight, x, key=None: weight * x)
    model = autoencoder.Model(scale, nn.activation(lambda z: z))

    def noisy(key, x):
        return x + fu.random.normal(key, x.shape)

    def gain(**options):
        return train(autoencoder.algorithm(model, optimizer, **options), x, 150).params.encoder.item()

    assert gain(corrupt=noisy) == pytest.approx(1 / 2, abs=0.02)  # the Wiener filter
    assert gain(augment=noisy) == pytest.approx(1, abs=0.02)
    assert gain(contraction=3.0) == pytest.approx(1 / 4, abs=0.02)  # the minimum of (1 − w)² + 3w²
    assert gain(sparsity=1.0) == pytest.approx(1 - x.abs().mean().item() / 2, abs=0.02)  # of (1 − w)² + w·E|x|


def test_a_target_activity_is_reached():
    x = normal(0, 100, 4).sigmoid()
    model = autoencoder.mlp(4, [], 6, loss="cross_entropy", code_activation=torch.sigmoid)
    params = train(autoencoder.algorithm(model, fu.optim.adam(0.1), sparsity=1.0, activity=0.1), x, 100).params
    assert_close(autoencoder.encode(model, params, x).mean(0), torch.full((6,), 0.1), atol=0.01)


def test_held_out_error_is_on_clean_rows_with_carried_batch_statistics():
    x = 5 + normal(0, 40, 3)
    model = autoencoder.Model(nn.sequential(nn.batch_norm(3), nn.linear(3, 2)), nn.mlp([2, 4, 3], dropout_rate=0.5))
    algorithm = autoencoder.algorithm(model, fu.optim.sgd(0.0), corrupt=lambda key, x: x + 1, contraction=0.1)
    run = train(algorithm, x, 1, held_out=x)
    assert_close(run.params.encoder[0]["buffers"]["mean"], 0.1 * (x + 1).mean(0))
    for metric, given in ("val/error", x), ("val/denoising_error", x + 1):
        assert run.final(metric) == pytest.approx(
            F.mse_loss(autoencoder.reconstruct(model, run.params, given), x).item()
        )


def test_rows_of_any_shape_dtype_and_container():
    pixels = fu.random.randint(KEY, (5000, 1, 8, 8), 0, 256).to(torch.uint8)  # more than one block
    model = autoencoder.mlp((1, 8, 8), [4], 2, loss="cross_entropy", divide_by=255)
    params = train(autoencoder.algorithm(model, fu.optim.adam()), pixels.numpy(), 2, batch_size=8).params
    output = autoencoder.reconstruct(model, params, pixels)
    assert_close(output, autoencoder.decode(model, params, autoencoder.encode(model, params, pixels)))
    expected = F.binary_cross_entropy(output, pixels / 255, reduction="none").mean((1, 2, 3))
    assert_close(autoencoder.error(model, params, pixels.numpy()), expected)
    model, x = autoencoder.mlp(3, [], 1), normal(0, 4, 3)
    params = autoencoder.init(model, KEY)
    table = pd.DataFrame(x.double().numpy())
    assert_close(autoencoder.error(model, params, table), autoencoder.error(model, params, x))


def test_bad_input_is_named():
    model, adam, x = autoencoder.mlp(3, [], 2, loss="cross_entropy"), fu.optim.adam(), normal(0, 20, 3).sigmoid()
    stray = torch.cat([x, torch.tensor([[0, 2.0, 0]])])
    with pytest.raises(ValueError, match=r"`data` has some from 0 to 2; rescale"):
        train(autoencoder.algorithm(model, adam), stray, 1, batch_size=2)
    with pytest.raises(ValueError, match="`held_out` has some"):
        train(autoencoder.algorithm(model, adam), x, 1, held_out=stray)
    with pytest.raises(ValueError, match="`features` of shape"):
        autoencoder.encode(model, autoencoder.init(model, KEY), x[:, :2])
    with pytest.raises(ValueError, match="NaN"):
        autoencoder.error(model, autoencoder.init(model, KEY), x * math.nan)
    with pytest.raises(ValueError, match="`loss` must be one of"):
        autoencoder.mlp(3, [], 2, loss="l2")
    for corrupt in 0.3, fu.data.augment.color_jitter:  # which would take the key for a strength
        with pytest.raises(TypeError, match="`corrupt` must be a function"):
            autoencoder.algorithm(model, adam, corrupt=corrupt)
    with pytest.raises(ValueError, match="`sparsity` must be in"):
        autoencoder.algorithm(model, adam, sparsity=-1)
    with pytest.raises(ValueError, match="give that a weight"):
        autoencoder.algorithm(model, adam, activity=0.1)
