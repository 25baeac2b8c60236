import pytest
import torch
from sklearn.metrics import roc_auc_score

import fnunsup as fu
from fnunsup import per_example
from tests.helpers import assert_close, normal
from tests.per_example import losses
from tests.per_example.losses import KEY, NOT_PROVEN, PARAMS, as_loss, flat, looped


def squared_error(mean, key, x):
    return 0.5 * (x - mean).square().sum(1), {}


@pytest.mark.parametrize("method", ["dense", "general"])
def test_the_noise_scale_against_its_definition(method):
    (loss, params), x = losses.regularized_vae(), normal(0, 20, 6, dtype=torch.float64) + 1
    gradients = flat(looped(loss, params, KEY, x))
    variance, products = gradients.var(0).sum(), gradients @ gradients.T
    signal = (products.sum() - products.trace()) / (20 * 19)  # the mean over pairs of different rows
    got = per_example.noise_scale(loss, params, KEY, x, method=method)
    assert_close(tuple(got), (variance / signal, variance, signal), rtol=1e-9)


def test_the_parts_of_the_noise_scale_are_unbiased_in_small_batches():
    # Gradients are N(1, 4·I) in 3 dimensions.
    estimate = torch.func.vmap(lambda x: per_example.noise_scale(squared_error, torch.ones(3), KEY, x))
    scale, variance, signal = estimate(2 * normal(0, 20_000, 4, 3))
    assert (variance.mean().item(), signal.mean().item()) == pytest.approx((12, 3), rel=0.03)
    assert torch.equal(scale.isinf(), signal <= 0)
    assert scale.min() > 0


def test_the_noise_scale_needs_two_rows():
    with pytest.raises(ValueError, match="at least two"):
        per_example.noise_scale(squared_error, torch.ones(3), KEY, torch.ones(1, 3))


@pytest.mark.parametrize("batch_size", [1, 4, 256])
def test_self_influence_against_its_closed_form(batch_size):
    x, means, rates = normal(0, 10, 3), list(normal(1, 2, 3)), [0.5, 0.1]
    wanted = sum(rate * (x - mean).square().sum(1) for rate, mean in zip(rates, means, strict=True))
    got = per_example.self_influence(squared_error, means, KEY, x, rates=rates, batch_size=batch_size)
    assert_close(got, wanted.double())


def test_self_influence_scores_a_coupled_loss_in_full_batches():
    loss, x = as_loss(NOT_PROVEN["nt_xent"]), normal(0, 5, 4, dtype=torch.float64)
    first, last = (flat(looped(loss, PARAMS, KEY, rows)).square().sum(1) for rows in (x[:4], x[1:]))
    assert_close(per_example.self_influence(loss, [PARAMS], KEY, x, batch_size=4), torch.cat([first, last[-1:]]))


def test_self_influence_draws_anew_for_each_batch_and_checkpoint():
    (loss, params), x = losses.noise_prediction(), torch.ones(6, 6, dtype=torch.float64)
    scores = [per_example.self_influence(loss, [params] * 2, KEY, x, rates=r, batch_size=2) for r in ([1, 0], [0, 1])]
    assert len(torch.cat(scores).unique()) == 12


def test_self_influence_finds_scrambled_digits():
    x, net = fu.data.digits().x[:300].clone(), fu.nn.sequential(fu.nn.linear(64, 8), fu.nn.linear(8, 64))
    x[:10] = x[:10, fu.random.permutation(KEY, 64)]

    def loss(params, key, x):
        return (net.apply(params, x) - x).square().sum(1), {}

    algorithm = fu.descend(loss, lambda key, x: net.init(key), fu.optim.adam(1e-2))
    sweeps = [fu.sweep(lambda: algorithm, x, seeds=3, steps=steps, progress=False) for steps in (50, 100)]
    for runs in zip(*sweeps, strict=True):
        scores = per_example.self_influence(loss, [run.params for run in runs], KEY, x)
        assert roc_auc_score(torch.arange(300) < 10, scores) > 0.9


@pytest.mark.parametrize("params", [PARAMS, fu.nn.mlp([4, 3, 4]).init(KEY), losses.regularized_vae()[1], []])
def test_params_are_not_taken_for_checkpoints(params):
    with pytest.raises(ValueError, match=r"pass \[params\]"):
        per_example.self_influence(squared_error, params, KEY, torch.ones(2, 4))


@pytest.mark.parametrize("rates", [0.1, [0.1, 0.1], [-1]])
def test_bad_rates(rates):
    with pytest.raises(ValueError, match="`rates`"):
        per_example.self_influence(squared_error, [torch.ones(4)], KEY, torch.ones(2, 4), rates=rates)


def test_all_are_metrics_of_a_sweep():
    def evaluate(mean, key, x):
        return {
            "norm": per_example.norms(squared_error, mean, key, x),
            "influence": per_example.self_influence(squared_error, [mean], key, x),
            "variance": per_example.noise_scale(squared_error, mean, key, x).variance,
        }

    def make():
        return fu.descend(squared_error, lambda key, x: fu.random.normal(key, 3), fu.optim.sgd(0.1), evaluate=evaluate)

    x = normal(0, 30, 3)
    for run in fu.sweep(make, x, held_out=x, seeds=2, steps=2, batch_size=8, progress=False):
        distances = (x - run.params).norm(dim=1)
        got = [run.final(f"val/{name}") for name in ("norm", "influence", "variance")]
        wanted = torch.stack([distances.mean(), distances.square().mean(), x.var(0).sum()])
        assert got == pytest.approx(wanted.tolist(), rel=1e-5)
