import pytest
import torch

import fnunsup as fu
from fnunsup import nn
from fnunsup.models import simclr
from tests.helpers import assert_close, normal
from tests.nn.test_networks import KEY, shaken


class Twin(torch.nn.Module):
    """`resnet([2, 4, 4, 6], [1, 2, 1])`, whose second stage is no wider than its first."""

    BLOCKS = (4, 4, 1), (4, 4, 2), (4, 4, 1), (4, 6, 2)

    def __init__(self):
        super().__init__()
        shapes = [(2, 4, 3, 1, 1)]
        for inputs, width, stride in self.BLOCKS:
            shapes += [(inputs, width, 3, stride, 1), (width, width, 3, 1, 1)] + [(inputs, width, 1, 2)] * (stride - 1)
        self.layers = torch.nn.ModuleList(
            torch.nn.Sequential(torch.nn.Conv2d(*shape, bias=False), torch.nn.BatchNorm2d(shape[1])) for shape in shapes
        )

    def forward(self, x):
        layers = iter(self.layers)
        x = next(layers)(x).relu()
        for *_, stride in self.BLOCKS:
            first, second = next(layers), next(layers)
            x = (second(first(x).relu()) + (next(layers)(x) if stride == 2 else x)).relu()
        return x.mean((2, 3))

    def leaves(self):
        return [x for x in self.state_dict().values() if x.is_floating_point()]


def test_it_is_its_twin_in_training_and_in_inference():
    net, twin = nn.resnet([2, 4, 4, 6], [1, 2, 1], dtype=torch.float64), Twin().double()
    params, x = shaken(net), normal(0, 5, 2, 9, 7, dtype=torch.float64)
    for theirs, ours in zip(twin.leaves(), fu.tree.leaves(params), strict=True):
        theirs.copy_(ours)
    y, params = nn.forward(net, params, x, KEY)
    assert_close((y, fu.tree.leaves(params)), (twin(x), twin.leaves()), 1e-10, 1e-10)
    assert_close(net.apply(params, x), twin.eval()(x), 1e-10, 1e-10)


def test_the_stem_and_the_stages_set_the_size_of_the_map():
    net = nn.resnet([3, 4, 8], 1, kernel=7, stride=4, norm="group", pool=None)
    assert net.apply(net.init(KEY), torch.zeros(2, 3, 32, 24)).shape == (2, 8, 4, 3)


@pytest.mark.slow
def test_every_seed_learns_as_the_encoder_of_a_contrastive_method():
    model = simclr.with_head(nn.resnet([1, 8, 16], 1), 16, hidden=16, width=8)
    algorithm = simclr.algorithm(model, fu.optim.adam(1e-2), fu.data.augment.jitter(0.2))
    images = fu.data.digits().x.view(-1, 1, 8, 8)
    for run in fu.sweep(lambda: algorithm, images, seeds=3, steps=40, batch_size=64, progress=False):
        assert run.history["loss"][-5:].mean() < 0.7 * run.history["loss"][0]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(([3],), "`channels` must list"), (([3, 4], [1, 1]), "each of the 1 stages"), (([3, 4], 0), "`blocks` must be")],
)
def test_bad_input_is_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        nn.resnet(*arguments)
