"""What one network method teaches holds for the others."""

from functools import partial

import pytest
import torch

import fnunsup as fu
from fnunsup import nn
from fnunsup.models import (
    autoencoder,
    byol,
    classifier,
    diffusion,
    gan,
    mae,
    masked_tokens,
    moco,
    rotation,
    simclr,
    vae,
)
from tests.helpers import assert_close, assert_equal, normal

KEY, SGD = fu.random.key(0), fu.optim.sgd(0.1)
PIXELS, LABELS = fu.random.randint(KEY, (6, 1, 4, 4), 0, 256).byte(), torch.arange(6) % 2
ENCODER = nn.sequential(nn.flatten, nn.linear(16, 3))
MODELS = {
    vae: vae.cnn((1, 4, 4), [2], 2),
    autoencoder: autoencoder.mlp((1, 4, 4), [], 2, loss="cross_entropy"),
    gan: gan.cnn((1, 4, 4), [2], 2),
    diffusion: diffusion.mlp(3, [4]),
    mae: mae.vit((1, 4, 4), 2, 4, 1, 1),
    masked_tokens: masked_tokens.cnn(2, 3, [1]),
    rotation: rotation.with_head(ENCODER, 3),
    classifier: classifier.with_head(ENCODER, 3, 2),
    **{method: method.with_head(ENCODER, 3, hidden=4, width=2) for method in (simclr, moco, byol)},
}


def each(*methods):
    return pytest.mark.parametrize("method", methods, ids=lambda method: method.__name__.split(".")[-1])


def data_of(method, images):
    special = {classifier: (images, LABELS), diffusion: normal(0, 6, 3), masked_tokens: (normal(0, 6, 9) > 0).long()}
    return special.get(method, images)


def algorithm_of(method, model, **options):
    if method in (simclr, moco, byol):
        options = {"augment": fu.data.augment.jitter(0.1), **options}
    return method.algorithm(model, SGD, **options)


def history(method, model, images, **options):
    return fu.unroll(KEY, algorithm_of(method, model, **options), data_of(method, images), steps=2)[1]


@each(*(method for method, model in MODELS.items() if "divide_by" in model._fields))
def test_divide_by_scales_bytes_and_must_be_positive(method):
    model = MODELS[method]
    assert_equal(history(method, model._replace(divide_by=255), PIXELS), history(method, model, PIXELS / 255))
    with pytest.raises(ValueError, match="`divide_by` must be in"):
        history(method, model._replace(divide_by=0), PIXELS)


@each(vae, autoencoder, mae, masked_tokens, rotation, classifier)
def test_loss_and_evaluate_are_those_of_the_algorithm_and_take_the_same_arguments(method):
    model, data = MODELS[method], data_of(method, PIXELS / 255)
    algorithm = algorithm_of(method, model)
    state = algorithm.init(KEY, data)
    own = fu.descend(partial(method.loss, model), None, SGD)
    assert_close(own.step(KEY, own.init(KEY, data, state.params), data), algorithm.step(KEY, state, data))
    arrays = fu.tree.map(torch.Tensor.numpy, data)
    assert_equal(method.evaluate(model, state.params, KEY, arrays), algorithm.evaluate(state.params, KEY, data))


@each(*(method for method in MODELS if method is not gan))
def test_gradient_replaces_the_mean_gradient_and_the_metric_is_loss(method):
    def broken(loss, params, key, batch):
        return fu.tree.map(lambda p: p * torch.nan, params), loss(params, key, batch)

    assert history(method, MODELS[method], PIXELS / 255, gradient=broken)["loss"].isnan().tolist() == [False, True]


@each(vae, autoencoder, mae, rotation, classifier)
def test_an_augmentation_that_was_not_called_is_refused(method):
    with pytest.raises(TypeError, match="`augment` must be a function"):
        algorithm_of(method, MODELS[method], augment=fu.data.augment.flip)


@each(vae, autoencoder)
def test_rounding_just_outside_the_unit_range_is_allowed(method):
    assert history(method, MODELS[method], (PIXELS > 128) * (1 + 1e-6))["loss"].isfinite().all()
