import math

import pytest
import scipy.stats
import torch

import fnunsup as fu
from fnunsup import per_example
from fnunsup.models import simclr, vae
from tests.helpers import assert_close, assert_equal, normal
from tests.per_example.losses import KEY

METHODS = pytest.mark.parametrize("method", ["dense", "general"])


def linear(w, key, x):
    """The gradient of a row is the row."""
    return (x @ w).sum(1), {}


@METHODS
@pytest.mark.parametrize(("dtype", "huge"), [(torch.float32, 1e30), (torch.float16, 1e3), (torch.bfloat16, 1e30)])
def test_long_gradients_are_shortened_and_others_left_alone(method, dtype, huge):
    x = torch.tensor([[3, 4], [0.3, 0.4], [0, 0], [0, -huge]], dtype=dtype)
    grads, (losses, info) = per_example.clipped(1, method=method)(linear, torch.zeros(2, 1, dtype=dtype), KEY, x)
    assert_close(grads, torch.tensor([[0.9 / 4], [0.2 / 4]], dtype=dtype), atol=4 * torch.finfo(dtype).eps)
    assert info["clipped"].tolist() == [1, 0, 0, 1]
    assert losses.shape == (4,)


@METHODS
def test_norms_in_tiny_units(method):
    norms = per_example.norms(linear, torch.zeros(2, 1), KEY, torch.tensor([[3e-30, 4e-30], [0, 0]]), method=method)
    assert_close(norms, torch.tensor([5e-30, 0]), atol=0)


def test_the_noise_is_normal_with_the_stated_spread_and_its_own_stream():
    def loss(params, key, x):
        return (x * (params["a"] + params["b"])).sum(1), {}

    params, x = {"a": torch.zeros(20_000), "b": torch.zeros(20_000)}, torch.zeros(8, 20_000)
    gradient = per_example.clipped(3.0, noise=0.5)
    first, again, other = (gradient(loss, params, key, x)[0] for key in (KEY, KEY, fu.random.key(1)))
    assert_equal(first, again)
    assert scipy.stats.kstest(first["a"], "norm", (0, 3.0 * 0.5 / 8)).pvalue > 0.01
    keys = KEY, *fu.random.split(KEY), fu.random.fold_in(KEY, 0), fu.random.fold_in(KEY, 1)
    draws = torch.stack([first["a"], first["b"], other["a"], *(fu.random.normal(key, 20_000) for key in keys)])
    assert (draws.corrcoef() - torch.eye(len(draws))).abs().max() < 0.03


def mean_finder(**options):
    def loss(params, key, x):
        return 0.5 * (x - params["mean"]).square().sum(1), {}, {"buffers": params["buffers"] + 1}

    def init(key, x):
        return {"mean": torch.zeros(1), "buffers": torch.zeros(())}

    return fu.descend(loss, init, fu.optim.sgd(0.5), **options)


def test_a_sweep_over_the_limit_and_the_noise():
    x = torch.tensor([[0.0], [0], [0], [1000]])
    runs = fu.sweep(
        lambda limit, noise: mean_finder(gradient=per_example.clipped(limit, noise=noise)),
        x,
        seeds=2,
        grid={"limit": [3.0, math.inf], "noise": [0.0, 0.1]},
        steps=40,
        progress=False,
    )
    # Huber's estimate: the outlier pulls with a force of 3, and each other row with its distance.
    for run in runs.select(limit=3.0, noise=0.0):
        assert run.params["mean"].item() == pytest.approx(1)
        assert (run.history["clipped"] == 0.25).all()
        assert run.params["buffers"] == 40
    plain = fu.fit(KEY, mean_finder(), x, steps=40, progress=False)
    assert_close(runs.select(limit=math.inf, noise=0.0)[0].params, plain.params)
    first, second = runs.select(limit=3.0, noise=0.1)
    assert first.params["mean"] != second.params["mean"]
    assert {run.status for run in runs.select(limit=math.inf, noise=0.1)} == {"diverged"}


@METHODS
def test_a_noisy_run_resumes_only_with_the_same_limit(method, tmp_path):
    def fit(max_norm, **options):
        algorithm = mean_finder(gradient=per_example.clipped(max_norm, noise=0.5, method=method))
        return fu.fit(KEY, algorithm, torch.arange(4.0)[:, None], progress=False, **options)

    fit(1.0, steps=2, checkpoint=tmp_path)
    assert_equal(fit(1.0, steps=4, checkpoint=tmp_path).state, fit(1.0, steps=4).state)
    with pytest.raises(ValueError, match="differ"):
        fit(2.0, steps=6, checkpoint=tmp_path)


def test_the_record_names_the_settings():
    assert "clipped(2.0, noise=0.5)" in mean_finder(gradient=per_example.clipped(2.0, noise=0.5)).description


@pytest.mark.parametrize(
    "options", [{"max_norm": 0}, {"noise": -1}, {"noise": 1, "max_norm": math.inf}, {"method": "fast"}, {"chunk": 0}]
)
def test_bad_settings_are_named(options):
    with pytest.raises(ValueError, match=f"`{next(iter(options))}`"):
        per_example.clipped(**{"max_norm": 1, **options})


CLIPPED, SGD, ROWS = per_example.clipped(1.0), fu.optim.sgd(0.1), normal(0, 12, 4)


def reconstructing(*layers, before=lambda x: x):
    net = fu.nn.sequential(*layers)

    def loss(params, key, x):
        output, new = fu.nn.forward(net, params, before(x), key)
        return (output - x).square().sum(1), {}, new

    return fu.descend(loss, lambda key, x: net.init(key), SGD, gradient=CLIPPED)


COUPLED = {
    "negatives": lambda: simclr.algorithm(
        simclr.Model(fu.nn.linear(4, 4), fu.nn.linear(4, 4)), SGD, fu.data.augment.jitter(0.1), gradient=CLIPPED
    ),
    "batch norm": lambda: reconstructing(fu.nn.batch_norm(4)),
    "behind zeros": lambda: reconstructing(fu.nn.batch_norm(4), *[fu.nn.net.zeroed(fu.nn.linear(4, 4))] * 2),
    "mixed inputs": lambda: reconstructing(fu.nn.linear(4, 4), before=lambda x: x + x.roll(6, 0)),
    "free bits": lambda: vae.algorithm(vae.mlp(4, [], 2, likelihood="gaussian"), SGD, free_bits=9, gradient=CLIPPED),
}


@pytest.mark.parametrize("make", COUPLED.values(), ids=COUPLED)
def test_a_loss_that_couples_rows_is_refused_before_training(make):
    with pytest.raises(ValueError, match=r"couples the rows.*clip_by_global_norm"):
        fu.sweep(make, ROWS, seeds=2, steps=1, compile=True, progress=False)


def test_one_row_moves_the_step_of_an_accepted_loss_by_at_most_twice_the_limit():
    convolution = fu.nn.unflatten(2, 2), fu.nn.conv1d(2, 2, 1), fu.nn.flatten
    algorithm = reconstructing(*convolution, fu.nn.dropout(0.2), fu.nn.spectral_norm(fu.nn.linear(4, 4)))
    state, odd = algorithm.init(KEY, ROWS), torch.cat([ROWS[:-1], 1e4 * ROWS[-1:]])
    first, second = (
        torch.cat([*map(torch.flatten, fu.tree.leaves(algorithm.step(KEY, state, x)[0].params))]) for x in (ROWS, odd)
    )
    assert 0 < (first - second).norm() <= 0.1 * 2 / 12


def test_the_noise_scale_refuses_coupled_rows_too():
    with pytest.raises(ValueError, match=r"couples the rows.*`noise_scale`"):
        per_example.noise_scale(lambda w, key, x: linear(w, key, x - x.mean(0)), torch.ones(4, 1), KEY, ROWS)


def test_each_loss_is_tested_for_coupling_once():
    calls, clipped, weight = [], per_example.clipped(1.0), torch.ones(4, 1)

    def counted(*args):
        calls.append(1)
        return linear(*args)

    clipped(counted, weight, KEY, ROWS)
    calls.clear()
    clipped(counted, weight, KEY, ROWS)
    assert len(calls) == 1
    with pytest.raises(ValueError, match="couples the rows"):
        clipped(lambda w, key, x: linear(w, key, x - x.mean(0)), weight, KEY, ROWS)


def test_only_the_first_steps_pay_for_the_test_of_coupling():
    calls = []
    algorithm = fu.descend(
        lambda *args: calls.append(1) or linear(*args), lambda key, x: torch.ones(4, 1), SGD, gradient=CLIPPED
    )
    state = fu.unroll(KEY, algorithm, ROWS, steps=2)[0]
    calls.clear()
    algorithm.step(KEY, state, ROWS)
    assert len(calls) == 1
