import math

import pytest
import torch
import torch.nn.functional as F

import fnunsup as fu
from fnunsup.metrics import alignment, effective_rank, uniformity
from tests.helpers import normal
from tests.memory import largest_tensor


def test_against_all_pairs_in_bounded_memory():
    z1, z2 = normal(0, 2, 2100, 5) + 0.5
    u1, u2 = F.normalize(z1.double()), F.normalize(z2.double())
    value, largest = largest_tensor(lambda: uniformity(z1.numpy(), t=3))
    torch.testing.assert_close(value, torch.pdist(u1).square().mul(-3).exp().mean().log())
    assert largest <= 1024**2
    torch.testing.assert_close(alignment(z1, 1e-30 * z2, alpha=1), (u1 - u2).norm(dim=1).mean())


def test_uniformity_of_a_circle():
    angles = torch.arange(1000) * 2 * math.pi / 1000
    kernel = torch.special.i0e(torch.tensor(4.0)).item()  # the mean of exp(4·cos − 4), with each row's own pair
    expected = math.log((1000 * kernel - 1) / 999)
    assert uniformity(torch.stack([angles.cos(), angles.sin()], 1)).item() == pytest.approx(expected)


@pytest.mark.parametrize("shape", [(50, 6), (6, 50)])
@pytest.mark.parametrize("center", [False, True])
def test_effective_rank_against_the_svd(shape, center):
    z = normal(0, *shape) * torch.arange(1, shape[1] + 1) + 30_000 * center
    values = torch.linalg.svdvals(z.double() - center * z.double().mean(0))
    torch.testing.assert_close(effective_rank(z, center=center), torch.special.entr(values / values.sum()).sum().exp())


@pytest.mark.parametrize("value", [0.0, 0.1])
def test_constant_features(value):
    z = torch.full((7, 4), value)
    assert (alignment(z, z).item(), uniformity(z).item()) == pytest.approx((0, 0), abs=1e-12)
    assert effective_rank(z).item() == pytest.approx(float(value > 0)) and effective_rank(z, center=True) == 0


def test_they_batch_over_runs():
    def measures(z):
        return torch.stack([alignment(z, z.flip(0)), uniformity(z), effective_rank(z), effective_rank(z, center=True)])

    z = normal(0, 3, 20, 4)
    torch.testing.assert_close(torch.func.vmap(measures)(z), torch.stack([measures(own) for own in z]))


def test_training_without_negatives_is_exposed_as_collapse():
    x, net = normal(0, 64, 8), fu.nn.linear(8, 8)

    def views(params, key, x):
        return [net.apply(params, x + 0.3 * noise) for noise in fu.random.normal(key, (2, *x.shape))]

    def trained(objective):
        def loss(params, key, x):
            return objective(*views(params, key, x)), {}

        algorithm = fu.descend(loss, lambda key, x: net.init(key), fu.optim.sgd(0.3))
        z1, z2 = views(fu.fit(fu.random.key(0), algorithm, x, steps=60, progress=False).params, fu.random.key(1), x)
        return alignment(z1, z2), uniformity(z1), effective_rank(z1)

    collapsed = trained(lambda a, b: (a - b).square().sum(1))
    healthy = trained(lambda a, b: fu.objectives.nt_xent(a, b, 0.5))
    assert collapsed[0] < healthy[0]  # alignment alone would prefer it
    assert collapsed[1] > -0.01 and healthy[1] < -2.5
    assert collapsed[2] < 1.2 and healthy[2] > 7


def test_bad_input():
    with pytest.raises(ValueError, match="shapes must match"):
        alignment(torch.ones(3, 2), torch.ones(1, 2))
    with pytest.raises(ValueError, match="one row"):
        uniformity(torch.ones(1, 2))
