import math
from functools import partial

import pytest
import torch

import fnunsup as fu
from fnunsup.models import gan
from tests.helpers import assert_close, assert_equal, normal, run_script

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


def linear_game(weight=(3.0, 4.0), bias=0.0):
    """The generator gives a constant that starts at 0, and the critic is linear."""
    constant = fu.nn.Net(lambda key: torch.zeros(2), lambda g, z, key=None: g.expand(len(z), 2))
    start = {"weight": torch.tensor(weight)[:, None], "bias": torch.tensor([bias])}
    return gan.Model(constant, fu.nn.linear(2, 1)._replace(init=lambda key: start), 1)


def train(model, x=None, *, lr=1.0, critic_lr=0.0, steps=1, params=None, **options):
    x = torch.ones(4, 2) if x is None else x
    algorithm = gan.algorithm(model, fu.optim.sgd(lr), critic_optimizer=fu.optim.sgd(critic_lr), **options)
    return fu.fit(KEY, algorithm, x, held_out=x, steps=steps, params=params, progress=False)


@pytest.mark.parametrize(
    ("weight", "options", "loss", "gradient"),
    [
        ((3.0, 4.0), {"loss": "hinge"}, 1, (0, 0)),
        ((3.0, 4.0), {"loss": "wasserstein"}, -7, (-1, -1)),
        ((3.0, 4.0), {"loss": "wasserstein", "gradient_penalty": 10}, -7 + 160, (47, 63)),
        ((0.0, 0.0), {"loss": "wasserstein", "gradient_penalty": 10}, 10, (-1, -1)),
        ((3.0, 4.0), {"loss": "wasserstein", "r1": 2}, -7 + 25, (5, 7)),
        ((3.0, 4.0), {"loss": (lambda real, fake: (real - 1) ** 2 + fake**2, torch.neg)}, 36, (12, 12)),
    ],
)
def test_one_step_of_the_critic_by_hand(weight, options, loss, gradient):
    run = train(linear_game(weight), critic_lr=1.0, **options)
    assert run.final("critic/loss") == pytest.approx(loss)
    assert_close(run.params.critic["weight"][:, 0], torch.tensor(weight) - torch.tensor(gradient))
    assert_close(run.params.generator, run.params.critic["weight"][:, 0])  # it climbs the new critic


def test_each_players_loss_is_the_binary_cross_entropy_of_the_critics_scores():
    model, x = linear_game(bias=-1.0)._replace(divide_by=2), normal(0, 5, 2)
    params = gan.init(model, KEY)._replace(generator=torch.tensor([1.0, -1.0]))
    real, fake = x / 2 @ torch.tensor([3.0, 4.0]) - 1, torch.full((5,), -2.0)

    def cross_entropy(logits, label):
        return torch.nn.functional.binary_cross_entropy_with_logits(logits, torch.full((5,), label), reduction="none")

    losses, info, _ = gan.loss(model, params, KEY, x, gradient_penalty=0.5, r1=2.0)
    penalties = {"gradient_penalty": torch.full((5,), 16.0), "r1": torch.full((5,), 12.5)}  # the critic's slope is 5
    assert_close(info, {"accuracy": ((real > 0) + 1) / 2, **penalties})
    assert_close(losses, cross_entropy(real, 1.0) + cross_entropy(fake, 0.0) + 0.5 * 16 + 2 * 12.5)
    of_generator = partial(gan.loss, model, params, KEY, x, player="generator")
    assert_close(of_generator(r1=2.0)[0], cross_entropy(fake, 1.0))
    assert_close(of_generator(loss="minimax")[0], -cross_entropy(fake, 0.0))
    with pytest.raises(ValueError, match="`player`"):
        gan.loss(model, params, KEY, x, player="discriminator")


def test_each_critic_step_takes_its_own_slice_of_the_scaled_batch():
    x = torch.tensor([[10, 0], [0, 20]], dtype=torch.uint8)
    run = train(linear_game()._replace(divide_by=10), x, critic_lr=1.0, critic_steps=2, loss="wasserstein")
    assert run.params.critic["weight"][:, 0].tolist() == [4, 6]


@pytest.mark.parametrize(("loss", "accuracy"), [("hinge", 0.5), ("wasserstein", 1)])
def test_a_wasserstein_critics_accuracy_ignores_its_offset(loss, accuracy):
    run = train(linear_game(bias=100.0), lr=0.0, loss=loss)
    assert run.final("critic/accuracy") == run.final("val/accuracy") == accuracy


def test_the_average_weighs_only_trained_generators_and_is_what_samples_and_the_judge_use():
    """The generator is (3, 4)·t after t steps."""
    model, options = linear_game(), {"loss": "wasserstein", "average": 0.5}
    run = train(model, steps=3, judge=lambda samples, real: {"gap": (samples - real)[:, 0].mean()}, **options)
    wanted = (1 / 4 + 2 / 2 + 3) / (1 / 4 + 1 / 2 + 1) * torch.tensor([[3.0, 4]])
    assert_close(gan.sample(model, run.params, KEY, 1), wanted)
    assert gan.sample(model, run.params, KEY, 1, averaged=False).tolist() == [[9, 12]]
    assert run.final("val/gap") == pytest.approx(wanted[0, 0].item() - 1)
    assert_equal(train(model, params=train(model, steps=2, **options).params, **options).params, run.params)
    unaveraged = train(model, params=run.params, loss="wasserstein")
    assert gan.sample(model, unaveraged.params, KEY, 1).tolist() == [[12, 16]]


def test_each_network_updates_its_state_in_its_own_steps_only():
    counter = fu.nn.Net(
        lambda key: {"buffers": torch.tensor(0)},
        lambda params, x, key=None: x,
        lambda params, x, key: (x, {"buffers": params["buffers"] + 1}),
    )
    model = gan.Model(*(fu.nn.sequential(net, counter) for net in gan.mlp(2, [], 2)[:2]), 2)
    generator, critic, average = train(model, steps=3, r1=1, average=0.9).params
    assert [part[1]["buffers"] for part in (generator, average["generator"], critic)] == [3, 3, 6]


def test_a_convolutional_gan_trains_on_images_with_a_critic_of_bounded_slope():
    model, x = gan.cnn((2, 4, 8), [3, 4], 2, output=fu.nn.sigmoid, spectral_norm=True), normal(0, 4, 2, 4, 8).sigmoid()
    params = train(model, x, critic_lr=0.01).params
    samples = gan.sample(model, params, KEY, 4)
    assert samples.shape == x.shape
    assert 0 < samples.min() < samples.max() < 1
    larger = {path: 10 * w for path, w in fu.tree.paths(params.critic).items() if path.endswith("weight")}
    assert_close(model.critic.apply(fu.tree.replace(params.critic, larger), x), model.critic.apply(params.critic, x))


@pytest.mark.slow
def test_a_conditional_gan_learns_where_each_class_is():
    labels, centers = torch.arange(1000) % 2, torch.tensor([[-1.0], [2.0]])
    model = gan.mlp(1, [16], 1, classes=2)
    algorithm = gan.algorithm(model, fu.optim.adam(fu.optim.cosine(1e-2, 300), b1=0.5), r1=0.1, average=0.98)
    data = (centers[labels] + 0.3 * normal(0, 1000, 1), labels)
    params = fu.fit(KEY, algorithm, data, steps=300, batch_size=64, progress=False).params
    assert_close(torch.stack([gan.sample(model, params, KEY, 3000, c).mean(0) for c in (0, 1)]), centers, atol=0.25)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loss": "least_squares"}, "`loss` must be one of"),
        ({"r1": -1}, "`r1` must be in"),
        ({"average": 1}, "`average` must be in"),
        ({"x": torch.ones(4, 3)}, r"`data` is \(4, 3\), `samples` is \(4, 2\)"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises(ValueError, match=message):
        train(linear_game(), **options)


@pytest.mark.slow
def test_the_modes_script(tmp_path):
    metrics = run_script("gan_modes.py", tmp_path, "--quick")
    assert metrics["true_samples_quality"] == pytest.approx(1 - math.exp(-4.5), abs=0.01)
    assert metrics["gaussian_modes"] == metrics["best_full_coverage"] == 0  # a few steps learn nothing
