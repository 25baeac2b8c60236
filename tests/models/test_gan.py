import math

import pytest
import torch

import fnunsup as fu
from fnunsup.models import gan
from tests.helpers import normal

KEY = fu.random.key(0)


@pytest.mark.slow
def test_it_learns_a_gaussian_and_reaches_the_value_of_the_equilibrium():
    x, model = 0.5 * normal(0, 2000, 1) + 2, gan.mlp(1, [16], 2)

    def make():
        return gan.algorithm(model, fu.optim.adam(fu.optim.cosine(5e-3, 600), b1=0.5))

    runs = fu.sweep(make, x, seeds=5, steps=600, batch_size=128, held_out=x, every=600, progress=False)
    samples = torch.stack(runs.map(lambda run: gan.sample(model, run.params, KEY, 2000)[:, 0]))
    assert samples.mean(1).median() == pytest.approx(2, abs=0.1)
    assert samples.std(1).median() == pytest.approx(0.5, abs=0.15)
    assert runs.summary("val/value")["mean"][0] == pytest.approx(-math.log(4), abs=0.05)


@pytest.mark.parametrize(("loss", "slope"), [("non_saturating", 0.75), ("minimax", 0.25)])
def test_one_step_of_the_generator_by_hand(loss, slope):
    """The generator gives a constant g = 0, and the frozen critic the logit g − log 3, so D = 1/4."""
    constant = fu.nn.Net(lambda key: torch.zeros(1), lambda g, z, key=None: g.expand(len(z), 1))
    critic = fu.nn.Net(lambda key: torch.tensor(-math.log(3)), lambda bias, x, key=None: x + bias)
    algorithm = gan.algorithm(
        gan.Model(constant, critic, 1), fu.optim.sgd(1.0), critic_optimizer=fu.optim.sgd(0.0), loss=loss
    )
    run = fu.fit(KEY, algorithm, torch.zeros(4, 1), steps=1, progress=False)
    assert run.params.generator == pytest.approx(slope)
    assert run.final("critic/loss") == pytest.approx(-math.log(1 / 4) - math.log(3 / 4))
