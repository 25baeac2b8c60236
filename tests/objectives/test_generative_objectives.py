"""The objectives of VAEs and GANs beyond the plain ELBO and minimax game, and mode coverage."""

import math

import pytest
import torch
from torch import tensor
from torch.distributions import Categorical, Normal, kl_divergence

import fnunsup as fu
from fnunsup.metrics import mode_coverage
from fnunsup.objectives import (
    critic_loss,
    free_bits_kl,
    generator_loss,
    importance_weighted_bound,
    kl_per_dimension,
    log_likelihood,
    r1_penalty,
)
from fnunsup.testing import check_objective
from tests.helpers import assert_close, normal

X, Y, NOISE = normal(0, 6, 4), normal(1, 6, 4), normal(2, 6, 3, 2)


def encode(x):
    return x[:, :2].tanh(), x[:, 2:].tanh()


def decode(z):
    return torch.cat([z, z.sin()], 1)


@pytest.mark.parametrize("beta", [1.0, 0.5])
def test_the_importance_weighted_bound(beta):
    def by_densities(x, noise):
        mean, log_variance = encode(x)
        q, weights = Normal(mean, (log_variance / 2).exp()), []
        for draw in noise.unbind(1):
            z = q.loc + q.scale * draw
            ratio = (Normal(0, 1).log_prob(z) - q.log_prob(z)).sum(1).exp()
            weights.append(Normal(decode(z), 1).log_prob(x).sum(1).exp() * ratio**beta)
        return torch.stack(weights).mean(0).log()

    def bound(x, noise):
        return importance_weighted_bound(encode, decode, x, noise, likelihood="gaussian", beta=beta)

    check_objective(bound, X, NOISE, reference=by_densities)
    singles = [fu.objectives.elbo(encode, decode, X, draw, likelihood="gaussian")[1:] for draw in NOISE.unbind(1)]
    assert_close(bound(X, NOISE)[1:], fu.tree.map(lambda x: x.mean(0), fu.tree.stack(singles)))


def test_a_half_precision_log_variance_does_not_overflow():
    mean, log_variance = tensor([[0.0]]).half(), tensor([[12.0]]).half()
    assert kl_per_dimension(mean, log_variance).item() == pytest.approx(81370.9, abs=0.05)
    assert free_bits_kl(mean, log_variance, 1.0).item() == pytest.approx(81370.9, abs=0.05)
    value, _, _ = importance_weighted_bound(
        lambda x: (mean, log_variance), torch.zeros_like, mean, torch.ones(1, 2, 1).half(), likelihood="gaussian"
    )
    assert value.item() == pytest.approx(0.5 * (13 - math.exp(12) - math.log(2 * math.pi)), rel=1e-5)


def test_the_kl_of_each_dimension():
    assert_close(kl_per_dimension(X, Y), kl_divergence(Normal(X, (Y / 2).exp()), Normal(0, 1)))


def test_free_bits_put_a_floor_under_each_dimensions_mean_not_under_each_row():
    check_objective(free_bits_kl, X, Y, 0.7, coupled=True)
    mean = tensor([[0.0, 0.2], [2, 0.2]], requires_grad=True)  # KLs of (0, 2) and (0.02, 0.02)
    kl = free_bits_kl(mean, torch.zeros(2, 2), 0.5)
    kl.sum().backward()
    assert (kl.tolist(), mean.grad.tolist()) == ([0.5, 2.5], [[0, 0], [2, 0]])


def test_the_categorical_likelihood():
    check_objective(
        lambda logits, x: log_likelihood(logits, x, "categorical"),
        normal(0, 6, 2, 3),
        torch.arange(12, dtype=torch.uint8).view(6, 2).square() % 3,
        reference=lambda logits, x: Categorical(logits=logits).log_prob(x).sum(1),
    )


def log_d(scores):
    return scores.sigmoid().log()


GAMES = {
    "non_saturating": (lambda r, f: -log_d(r) - log_d(-f), lambda f: -log_d(f)),
    "minimax": (lambda r, f: -log_d(r) - log_d(-f), lambda f: log_d(-f)),
    "hinge": (lambda r, f: -(r - 1).clamp(max=0) - (-1 - f).clamp(max=0), lambda f: -f),
    "wasserstein": (lambda r, f: f - r, lambda f: -f),
}


@pytest.mark.parametrize("loss", GAMES)
def test_the_losses_of_the_game(loss):
    real, fake = tensor([-2, 0.5, 3, 1.5]), tensor([-3, 2, -0.5, 0.1])
    check_objective(lambda r, f: critic_loss(r, f, loss), real, fake, reference=GAMES[loss][0])
    check_objective(lambda f: generator_loss(f[:, None], loss), fake, reference=GAMES[loss][1])


def test_r1():
    check_objective(
        lambda weight, x: r1_penalty(lambda x: (weight * x.square()).sum(1), x),
        Y[0],
        X,
        reference=lambda weight, x: 2 * (weight * x).square().sum(1),
    )
    assert r1_penalty(lambda x: x.square() / 2, tensor([[200]], dtype=torch.uint8)).item() == 20000
    weight = torch.zeros(4, requires_grad=True)
    r1_penalty(lambda x: x @ weight, X).sum().backward()
    assert weight.grad.tolist() == [0] * 4


def test_mode_coverage_by_hand():
    centers = tensor([[0.0, 0], [10, 0], [0, 10]]) + 30000

    def covering(*groups):
        return mode_coverage((torch.cat([tensor([row] * n) for row, n in groups]) + 30000).numpy(), centers, 0.5)

    result = covering(([1.4, 0], 76), ([10.0, 0], 2), ([0.0, 9], 2), ([1.1, 1.1], 19), ([math.nan, 0], 1))
    assert (result.shares.tolist(), result.covered, result.quality, result.full) == ([0.76, 0.02, 0.02], 3, 0.8, True)
    blurred = covering(([0.0, 0], 75), ([10.0, 0], 2), ([0.0, 10], 2), ([5.0, 5], 21))
    assert (blurred.covered, blurred.full) == (3, False)
    collapsed = covering(([0.0, 0], 97), ([10.0, 0], 2), ([0.0, 10], 1))
    assert (collapsed.covered, collapsed.quality, collapsed.full) == (2, 1, False)


def test_true_samples_are_within_three_sigmas_as_often_as_the_chi_square_says():
    centers = 10 * torch.arange(128.0).view(64, 2)
    samples = centers.repeat(400, 1) + 0.1 * normal(0, 25600, 2)  # several blocks
    assert mode_coverage(samples, centers, 0.1).quality == pytest.approx(1 - math.exp(-4.5), abs=0.002)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: importance_weighted_bound(encode, decode, X, NOISE[:, 0], likelihood="gaussian"), "`noise` must be"),
        (lambda: free_bits_kl(X, Y, -1), "`floor` must be in"),
        (lambda: log_likelihood(X, Y, "categorical"), "last axis of categories"),
        (lambda: log_likelihood(NOISE, torch.full((6, 3), 2), "categorical"), "whole numbers from 0 to 1"),
        (lambda: log_likelihood(NOISE, torch.full((6, 3), 0.5), "categorical"), "whole numbers from 0 to 1"),
        (lambda: critic_loss(X[:, 0], Y[:, :1], "hinge"), "`fake_logits` is"),
        (lambda: generator_loss(X, "hinge"), "one logit per row"),
        (lambda: generator_loss(X[:, 0], "least_squares"), "`loss` must be one of"),
        (lambda: r1_penalty(torch.mean, X), "`critic` must give a result for each"),
        (lambda: mode_coverage(X, Y[:, :2], 1), r"`samples` must be \[rows, 2\]"),
        (lambda: mode_coverage(X, Y, 0), "`std` must be in"),
        (lambda: mode_coverage(X, Y, 1, min_share=2), "`min_share` must be in"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize("rows", [8, 12, 48, 96])
def test_a_penalty_refuses_minibatch_deviation_among_rows_a_stride_apart(rows):
    def critic(x):
        return x.sum(1) + x.view(4, -1, 3).std(0).mean(1).repeat(4)

    with pytest.raises(ValueError, match="couples the rows"):
        r1_penalty(critic, fu.random.normal(fu.random.key(0), (rows, 3)))


def test_a_penalty_takes_a_critic_whose_rows_meet_only_in_rounding():
    x = fu.random.normal(fu.random.key(0), (64, 4))
    for rows in x, x.flip(0), x.roll(1, 0):
        penalty = r1_penalty(lambda x: (x - x.max()).exp().sum(1).log() + x.max(), rows)
        torch.testing.assert_close(penalty, rows.softmax(1).square().sum(1) / 2, atol=1e-4, rtol=0)
