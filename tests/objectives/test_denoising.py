"""The objectives of diffusion beside `noise_prediction`, which test_objectives.py has."""

import itertools
import math

import pytest
import torch
from torch import tensor

from fnunsup.objectives import convert_prediction, diffusion_time, flow_matching, min_snr_weight, noise_prediction
from fnunsup.testing import check_objective
from tests.helpers import assert_close, normal

X, NOISE = normal(0, 6, 2, 3), normal(1, 6, 2, 3)
SHARES, TARGETS = normal(2, 6).sigmoid(), ["eps", "x0", "v"]


def network(x, t):
    return (x + t.view(-1, 1, 1)).tanh()


def test_diffusion_time():
    def classify(x):
        return x.sum(1).tanh()

    def naive(classify, x0, t, alpha_bar, noise):
        logits = classify(x0 + (1 - alpha_bar[t]).sqrt().view(-1, 1, 1) * noise)
        return torch.nn.functional.cross_entropy(logits, tensor([0, 0, 1, 1, 2, 2]), reduction="none")

    t, alpha_bar = tensor([0, 2, 3, 4, 5, 6]), torch.linspace(0.9, 0.1, 7)
    check_objective(diffusion_time, classify, X, t, alpha_bar, NOISE, reference=naive)
    with pytest.raises(ValueError, match="`t` must index `alpha_bar`"):
        diffusion_time(classify, X, t + 1, alpha_bar, NOISE)
    with pytest.raises(ValueError, match="`classify` must give a result for each of 6 rows"):
        diffusion_time(lambda x: classify(x).mean(0), X, t, alpha_bar, NOISE)


def test_flow_matching():
    def naive(velocity, x0, t, noise):
        return [
            (velocity((row + time * (eps - row))[None], time[None])[0] + row - eps).square().sum().item()
            for row, time, eps in zip(x0, t, noise, strict=True)
        ]

    check_objective(flow_matching, network, X, SHARES, NOISE, reference=naive)


@pytest.mark.parametrize(("source", "target"), list(itertools.product(TARGETS, TARGETS)))
def test_conversions_are_exact(source, target):
    a, s = SHARES.view(6, 1, 1).sqrt(), (1 - SHARES).view(6, 1, 1).sqrt()
    truth = {"eps": NOISE, "x0": X, "v": a * NOISE - s * X}
    assert_close(
        convert_prediction(truth[source], a * X + s * NOISE, SHARES, source=source, target=target), truth[target]
    )


def test_conversions_at_the_ends_of_a_schedule():
    def convert(alpha_bar, source, target):
        return convert_prediction(tensor([0.5]), tensor([0.7]), alpha_bar, source=source, target=target).item()

    assert [convert(0, "v", "x0"), convert(0, "v", "eps"), convert(0, "x0", "v")] == pytest.approx([-0.5, 0.7, -0.5])
    assert [convert(1, "v", "x0"), convert(1, "v", "eps"), convert(1, "eps", "v")] == pytest.approx([0.7, 0.5, 0.5])
    assert convert(1 - 1e-10, "x0", "eps") == pytest.approx(0.2e5, rel=1e-4)  # that ᾱ is 1 in float32
    for arguments in (0, "eps", "x0"), (0, "eps", "v"), (1, "x0", "eps"):
        with pytest.raises(ValueError, match="only repeats `x_t`"):
            convert(*arguments)


@pytest.mark.parametrize(
    ("target", "wanted"), [("v", [0, 0.5, 0.5, 0]), ("eps", [1, 1, 5 / 9, 0]), ("x0", [0, 1, 5, 5])]
)
def test_min_snr_weights(target, wanted):
    assert min_snr_weight(tensor([0, 1, 9, math.inf]), 5, target=target).tolist() == pytest.approx(wanted)


def test_min_snr_makes_the_loss_of_every_target_the_same():
    schedule, t = tensor([0.99, 0.9, 0.7, 0.4, 0.1, 0.01]), torch.arange(6)

    def weighted(target):
        def denoise(x, t):
            return convert_prediction(network(x, t), x, schedule[t], source="x0", target=target)

        weights = min_snr_weight(schedule / (1 - schedule), 5, target=target)
        return weights * noise_prediction(denoise, X, t, schedule, NOISE, target=target)

    assert_close(weighted("eps"), weighted("x0"))
    assert_close(weighted("v"), weighted("x0"))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: flow_matching(network, X, torch.arange(6), NOISE), "`t` must hold one float"),
        (lambda: flow_matching(network, X, SHARES + 1, NOISE), r"`t` must be in \[0, 1\]"),
        (lambda: flow_matching(network, X, SHARES, NOISE[:1]), "`noise` is"),
        (lambda: flow_matching(lambda x, t: x[:, :1], X, SHARES, NOISE), "`prediction` is"),
        (lambda: convert_prediction(X, X, SHARES[:3], source="v", target="x0"), "one for each of 6 rows"),
        (lambda: convert_prediction(X, X, 1.5, source="v", target="x0"), r"must be in \[0, 1\]"),
        (lambda: min_snr_weight(SHARES.log()), "not its logarithm"),
        (lambda: min_snr_weight(SHARES, 0), "`gamma` must be in"),
    ],
)
def test_bad_input_is_refused_by_name(call, message):
    with pytest.raises(ValueError, match=message):
        call()
