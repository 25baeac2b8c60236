import gzip
import itertools
import math

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F

import fnunsup as fu
from fnunsup.models import ConvergenceWarning, boltzmann, rbm
from tests.helpers import assert_close, blobs, normal

KEY = fu.random.key(0)
TOO_MANY_TO_SUM, BLOCK_GIBBS = rbm.MAX_EXACT_UNITS + 1, 65  # layer sizes at which the method changes
XOR = torch.tensor([[0, 0, 0], [0, 1, 1], [1, 0, 1], [1, 1, 0]])


def states(n):
    return torch.tensor(list(itertools.product([0, 1], repeat=n))).double()


def binary(visible, hidden, scale=1.0):
    shapes = [(visible, hidden), (visible,), (hidden,)]
    return rbm.Params(*(scale * normal(i, *shape, dtype=torch.float64) for i, shape in enumerate(shapes)))


def gaussian(visible, hidden, scale=1.0):
    weights, visible_bias, hidden_bias = binary(visible, hidden, scale)
    hidden_bias = hidden_bias - 0.5 * weights.square().sum(0)  # so that several modes have weight
    return rbm.GaussianParams(weights, visible_bias, hidden_bias, 0.3 * normal(3, visible).double())


def general(visible, hidden, scale=1.0):
    upper = scale * normal(0, visible + hidden, visible + hidden).double().triu(1)
    return boltzmann.Params(upper + upper.T, normal(1, visible).double(), normal(2, hidden).double())


def joint(params):
    """Minus the energy of every state of a binary restricted machine, [visible states, hidden states]."""
    v, h = map(states, params.weights.shape)
    return v @ params.weights @ h.T + (v @ params.visible_bias)[:, None] + h @ params.hidden_bias


def padded(params, units):
    """With unconnected units, so that each binary layer has `units`, and what they add to log Z.

    The first units keep their distribution, so the methods for large machines can be checked against exact ones.
    """
    visible, hidden = (max(0, units - size) for size in params.weights.shape)
    visible = 0 if isinstance(params, rbm.GaussianParams) else visible
    weights, hidden_bias = F.pad(params.weights, (0, hidden, 0, visible)), F.pad(params.hidden_bias, (0, hidden))
    larger = params._replace(weights=weights, visible_bias=F.pad(params.visible_bias, (0, visible)))
    return larger._replace(hidden_bias=hidden_bias), (visible + hidden) * math.log(2)


def frequencies(x):
    return (x[:, None].double() == states(x.shape[1])).all(2).double().mean(0)


@pytest.mark.parametrize("shape", [(4, 3), (3, 5)])
def test_a_binary_machine_against_enumeration(shape):
    params, v = binary(*shape), states(shape[0])
    table = joint(params)
    p = table.logsumexp(1).softmax(0)
    assert_close(rbm.log_partition(params), table.flatten().logsumexp(0))
    assert_close(rbm.log_prob(params, v.bool()), p.log())
    assert_close(rbm.transform(params, v), table.softmax(1) @ states(shape[1]))
    assert_close(frequencies(rbm.sample(params, KEY, 20000)), p, 0, 0.012)
    assert_close(frequencies(rbm.gibbs(params, KEY, torch.zeros(5000, shape[0]), 20)), p, 0, 0.025)
    annealed = rbm.sample(padded(params, TOO_MANY_TO_SUM)[0], KEY, 3000, steps=100)
    assert_close(frequencies(annealed[:, : shape[0]]), p, 0, 0.025)


def test_a_gaussian_machine_against_quadrature():
    params, h = gaussian(2, 3), states(3)
    x = torch.cartesian_prod(*[torch.arange(-15, 15, 0.2, dtype=torch.float64)] * 2)
    v = (x - params.visible_bias) / params.log_scales.exp()
    weights = (v @ params.weights @ h.T + h @ params.hidden_bias).logsumexp(1) - 0.5 * v.square().sum(1)
    log_z = weights.logsumexp(0) + math.log(0.2**2)
    assert_close(rbm.log_partition(params), log_z)
    assert_close(rbm.log_prob(params, x), weights - log_z)
    draws = [rbm.sample(params, KEY, 8000), rbm.gibbs(params, KEY, torch.zeros(8000, 2), 30)]
    for sample in *draws, rbm.sample(padded(params, TOO_MANY_TO_SUM)[0], KEY, 8000, steps=150):
        assert_close(sample.mean(0), weights.softmax(0) @ x, 0, 0.07)
        assert_close(sample.T.cov(), x.T.cov(aweights=weights.softmax(0)), 0.07, 0.07)


def test_no_key_is_used_twice():
    params, x = rbm.Params(torch.zeros(64, 64), torch.zeros(64), torch.zeros(64)), torch.zeros(50, 64)
    first, second = (rbm.gibbs(params, KEY, x, steps) for steps in (1, 2))
    assert 30 < (first != second).sum() / 50 < 34
    algorithm = rbm.algorithm(64, fu.optim.sgd(0.0), k=1)
    first, second = (fu.unroll(KEY, algorithm, x, steps=n, params=params)[0].carry["chains"] for n in (1, 2))
    assert 30 < (first != second).sum() / len(first) < 34
    assert 30 < (first[1:] != first[:-1]).sum() / (len(first) - 1) < 34
    free = boltzmann.Params(torch.zeros(64, 64), torch.zeros(64), torch.zeros(0))
    assert 30 < (boltzmann.gibbs(free, KEY, x, 1) != boltzmann.gibbs(free, KEY, x, 2)).sum() / 50 < 34


@pytest.mark.parametrize(("persistent", "k", "steps"), [(False, 1, 1), (False, 3, 1), (True, 1, 4)])
def test_the_update_has_the_expectation_that_the_gibbs_kernel_gives(persistent, k, steps):
    params, v, h, rate = binary(3, 2, 1.5), states(3), states(2), 1e-6
    table = joint(params)
    kernel, hidden = table.softmax(1) @ table.softmax(0).T, table.softmax(1) @ h
    algorithm = rbm.algorithm(2, fu.optim.sgd(rate), k=k, persistent=persistent, chains=20000)
    state, _ = fu.unroll(KEY, algorithm, v[5].expand(20000, 3), steps=steps, params=params)
    reached = sum(kernel.matrix_power(k * (i + 1))[5] for i in range(steps)) / steps
    wanted = -(v - v[5]).T @ (reached[:, None] * (hidden - 0.5))  # centred on the data, whose own term is then 0
    assert_close((state.params.weights - params.weights) / (rate * steps), wanted, 0, 0.012)


def test_a_trained_binary_machine_is_near_the_entropy_and_ais_finds_its_z():
    x = torch.eye(4).repeat_interleave(3, 1).repeat(8, 1)
    params = rbm.fit(KEY, x.numpy() > 0, 4, steps=300, lr=0.1, k=2, persistent=False)
    assert rbm.log_prob(params, x).mean() > -math.log(4) - 1  # independent units: -6.75
    assert abs(rbm.ais(params, KEY).log_z - rbm.log_partition(params)) < 0.1


@pytest.mark.parametrize("hidden", [3, 6])  # either layer may be the smaller
def test_an_exact_fit_is_a_maximum_of_the_likelihood_with_its_prior(hidden):
    x = (normal(0, 300, 2) @ normal(1, 2, 5) + normal(2, 300, 5) > 0.5).double()
    params = rbm.Params(*(leaf.requires_grad_() for leaf in rbm.fit(KEY, x, hidden, steps=1000)))
    table = joint(params).logsumexp(1).log_softmax(0)
    posterior = table[(x @ 2.0 ** torch.arange(4, -1, -1).double()).long()].sum() - params.weights.square().sum() / 12
    assert max(slope.abs().max() for slope in torch.autograd.grad(posterior / len(x), params)) < 2e-3
    assert params.weights.abs().max() > 1


@pytest.mark.parametrize("k", [1, 3])
def test_the_chains_of_fit_follow_the_gibbs_kernel(monkeypatch, k):
    params, v, h, rate = binary(3, 2, 1.5), states(3), states(2), 1e-6
    table = joint(params)
    reached, hidden = (table.softmax(1) @ table.softmax(0).T).matrix_power(k)[5], table.softmax(1) @ h
    monkeypatch.setattr(rbm, "_initial", lambda *_: params)
    monkeypatch.setattr(fu.optim, "adam", lambda schedule: fu.optim.sgd(rate))
    fitted = rbm.fit(KEY, v[5].expand(4, 3), 2, steps=1, k=k, chains=20000)
    wanted = -(v - v[5]).T @ (reached[:, None] * (hidden - 0.5))
    assert_close((fitted.weights - params.weights) / rate, wanted, 0, 0.012)


def test_persistent_chains_learn_from_probabilities():
    x = torch.eye(4).repeat_interleave(3, 1).repeat(8, 1)
    params = rbm.fit(KEY, 0.01 + 0.98 * x, 4, steps=400, lr=0.1)
    assert rbm.log_prob(params, x).mean() > -4.5  # independent units: -6.75


def test_only_a_small_machine_on_zeros_and_ones_is_fitted_exactly_by_default():
    def same(x, hidden, exact, **options):
        pair = (rbm.fit(KEY, x, hidden, steps=2, **options, **own) for own in ({}, {"exact": exact}))
        return torch.equal(*(params.weights for params in pair))

    assert same(XOR, 2, True) and not same(XOR, 2, False)
    assert same(XOR, 2, False, k=1) and same(0.5 * XOR, 2, False) and same(torch.eye(30), 30, False)


def test_a_gaussian_machine_ignores_offsets_and_units():
    x, units = blobs(60, 2)[0].double(), torch.tensor([1e-9, 1e6]).double()
    plain, changed = (rbm.fit(KEY, own, 3, visible="gaussian", steps=30, k=1) for own in (x, (x + 3e4) * units))
    assert_close(rbm.log_prob(changed, (x + 3e4) * units) + units.log().sum(), rbm.log_prob(plain, x))


def test_a_constant_column_keeps_a_gaussian_machine_finite():
    x = pd.DataFrame({"constant": np.uint8(7), "other": np.arange(20, dtype=np.uint8)})
    params = rbm.fit(KEY, x, 2, visible="gaussian", steps=80, lr=0.3, k=1)
    assert params.log_scales[0] >= -3 and rbm.log_prob(params, x).isfinite().all()


def test_the_pseudo_likelihood_of_independent_units_is_the_likelihood():
    params = binary(4, 2)._replace(weights=torch.zeros(4, 2).double())
    info = rbm.evaluate(params, KEY, XOR.new_tensor([[1, 0, 1, 1]]).bool().expand(20000, 4))
    assert_close(info["pseudo_likelihood"].mean(), info["log_likelihood"][0], 0.03)


@pytest.mark.parametrize(
    ("model", "params"), [(rbm, binary(30, 10, 2.0)), (rbm, gaussian(6, 10)), (boltzmann, general(6, 6, 2.0))]
)
def test_ais_on_strong_random_weights(model, params):
    estimate = model.ais(params, KEY)
    assert estimate.standard_error <= 0.02
    assert abs(estimate.log_z - model.log_partition(params)) < 0.1


@pytest.mark.parametrize("params", [binary(30, 10), gaussian(6, 10)], ids=["binary", "gaussian"])
def test_the_path_of_large_machines(params):
    large, extra = padded(params, BLOCK_GIBBS)
    assert abs(rbm.ais(large, KEY).log_z - extra - rbm.log_partition(params)) < 0.1
    wanted = rbm.sample(params, KEY, 1000)
    draws = rbm.sample(large, KEY, 1000, steps=100)[:, : wanted.shape[1]]
    assert_close(draws.mean(0), wanted.mean(0), 0, 0.15 * float(wanted.std(0).max()))


@pytest.mark.parametrize("value", [math.nan, -math.inf])
def test_ais_refuses_params_that_are_not_finite(value):
    biases = torch.tensor([value, 0, 0])
    general = boltzmann.Params(torch.zeros(4, 4), biases, torch.zeros(1))
    for model, params in (rbm, binary(3, 2, 1.0)._replace(visible_bias=biases)), (boltzmann, general):
        with pytest.raises(ValueError, match="`params` must be finite"):
            model.ais(params, KEY)


def test_ais_warns_when_it_falls_short():
    with pytest.warns(ConvergenceWarning, match="raise `max_steps`"):
        rbm.ais(binary(30, 10, 2.0), KEY, max_steps=6)


@pytest.mark.parametrize(("visible", "hidden"), [(3, 2), (4, 0), (1, 0), (2, 5)])
def test_the_general_machine_against_enumeration(visible, hidden):
    params, s = general(visible, hidden), states(visible + hidden)
    pairs = sum(params.weights[i, j] * s[:, i] * s[:, j] for i, j in itertools.combinations(range(s.shape[1]), 2))
    harmony = pairs + s @ torch.cat(params[1:])
    table = harmony.reshape(2**visible, -1)
    p = table.logsumexp(1).softmax(0)
    assert_close(boltzmann.energy(params, s), -harmony)
    assert_close(boltzmann.log_partition(params), harmony.logsumexp(0))
    assert_close(boltzmann.log_prob(params, states(visible).numpy()), p.log())
    assert_close(boltzmann.transform(params, states(visible)), table.softmax(1) @ states(hidden))
    assert_close(frequencies(boltzmann.sample(params, KEY, 20000)), p, 0, 0.012)
    chains = boltzmann.gibbs(params, KEY, torch.zeros(5000, s.shape[1]), 15)
    assert_close(frequencies(chains), harmony.softmax(0), 0, 0.025)


def test_without_hidden_units_the_fit_matches_the_moments():
    x = boltzmann.sample(general(4, 0), KEY, 500)
    p = boltzmann.log_prob(boltzmann.fit(KEY, x), states(4)).exp()
    assert_close(states(4).T @ (p[:, None] * states(4)), x.T @ x / len(x), 0, 2e-3)


def test_a_hidden_unit_learns_xor():
    params = boltzmann.fit(KEY, XOR, 1, tol=3e-3)
    assert boltzmann.log_prob(params, XOR).mean() > -math.log(4) - 0.1  # with none: -log 8
    assert abs(boltzmann.ais(params, KEY).log_z - boltzmann.log_partition(params)) < 0.1


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: boltzmann.fit(KEY, torch.ones(2, 64)), "at most 20 units"),
        (lambda: boltzmann.sample(general(11, 10), KEY, 1), "at most 20 units"),
        (lambda: boltzmann.fit(KEY, 2 * XOR - 1), "zeros and ones"),
        (lambda: boltzmann.log_prob(general(3, 0)._replace(weights=torch.eye(3)), XOR), "zero diagonal"),
        (lambda: rbm.fit(KEY, 255 * XOR, 2), "visible='gaussian'"),
        (lambda: rbm.fit(KEY, XOR, 2, exact=True, lr=0.1), "takes no `lr`"),
        (lambda: rbm.fit(KEY, 0.5 * XOR, 2, exact=True), "zeros and ones"),
        (lambda: rbm.fit(KEY, torch.eye(30), 30, exact=True), "at most 20 units"),
        (lambda: torch.func.vmap(lambda x: rbm.fit(KEY, x, 2))(XOR[None]), "fu.sweep"),
        (lambda: rbm.log_prob(binary(3, 2), XOR / 2), "zeros and ones"),
        (lambda: rbm.log_prob(binary(21, 21), torch.ones(1, 21)), "rbm.ais"),
        (lambda: rbm.log_prob(binary(3, 2), XOR, log_z=torch.zeros(4, 1)), "one number"),
        (lambda: rbm.transform(binary(4, 2), XOR), "3 features"),
        (lambda: rbm.algorithm(2, fu.optim.sgd(1)).init(KEY, XOR, gaussian(3, 2)), "binary machine"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def check_ais(name, model, params, x):
    estimate = model.ais(params, KEY)
    error, fit = estimate.log_z - model.log_partition(params), model.log_prob(params, x).mean()
    print(f"{name}: log p {fit:.2f}, error of log Z {error:+.3f} after {estimate.steps} steps")
    assert abs(error) < 0.1
    return fit


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"persistent": False, "k": 1}], ids=str)
def test_machines_trained_on_digits(options):
    x = fu.data.digits().x > 0.5
    assert check_ais(options, rbm, rbm.fit(KEY, x[:1500], 16, **options), x[1500:]) > -19


@pytest.mark.slow
def test_a_general_machine_trained_on_digits():
    x = fu.data.digits().x[:, 26:36] > 0.5
    assert check_ais("general", boltzmann, boltzmann.fit(KEY, x[:1500], 4, restarts=2, tol=1e-3), x[1500:]) > -4.5


@pytest.mark.slow
def test_a_gaussian_machine_trained_on_old_faithful(real_data):
    x = pd.read_csv(real_data / "tables" / "faithful.csv")[["eruptions", "waiting"]]
    # Two full Gaussians reach -1130.264 / 272 = -4.155, and one -4.742.
    assert check_ais("faithful", rbm, rbm.fit(KEY, x, 4, visible="gaussian"), x) > -4.3


@pytest.mark.slow
def test_a_machine_trained_on_fashion(fashion_folder):
    pixels = gzip.decompress((fashion_folder / "t10k-images-idx3-ubyte.gz").read_bytes())
    x = np.frombuffer(pixels, np.uint8, offset=16).reshape(-1, 784) > 127
    assert (
        check_ais("fashion", rbm, rbm.fit(KEY, x[:9000], 12, steps=500, k=1, chains=64, batch_size=64), x[9000:]) > -330
    )


def narrow_modes(*patterns):
    """Each hidden unit stores a pattern, in a mode about 10 nats above the broad one that has all units off."""
    weights = 12 * torch.stack(patterns, 1).double() - 6
    return rbm.Params(weights, torch.zeros(100).double(), 10 + 100 * math.log(2) - weights.relu().sum(0))


@pytest.mark.filterwarnings("error")
def test_ais_of_a_large_machine_finds_a_narrow_mode():
    small = narrow_modes(torch.arange(100) % 2)
    large, extra = padded(small, BLOCK_GIBBS)
    estimate = rbm.ais(large, KEY, chains=128, tol=0.04, max_steps=1000)
    assert abs(estimate.log_z - rbm.log_partition(small) - extra) < 0.1


def several_modes(count):
    """Narrow ones, of which each has less weight than the one before."""
    params = narrow_modes(*(normal(0, count, 100) > 0))
    return params._replace(hidden_bias=params.hidden_bias - torch.linspace(0, 2, count))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("units", [0, BLOCK_GIBBS])
def test_ais_weighs_narrow_modes_of_similar_weight(units):
    for params in narrow_modes(torch.arange(100) % 2, 1 - torch.arange(100) % 2), several_modes(5):
        large, extra = padded(params, units)
        assert abs(rbm.ais(large, KEY, chains=128, tol=0.04).log_z - extra - rbm.log_partition(params)) < 0.1


@pytest.mark.filterwarnings("error")
def test_ais_weighs_both_phases_of_a_ferromagnet():
    weights = 3 * (1 - torch.eye(18).double())
    params = boltzmann.Params(weights, 0.05 - weights.sum(1) / 2, torch.zeros(0).double())
    assert abs(boltzmann.ais(params, KEY).log_z - boltzmann.log_partition(params)) < 0.06


def test_ais_shows_that_it_has_too_few_chains_for_the_modes():
    small = narrow_modes(*(normal(0, 40, 100) > 0))
    params, extra = padded(small, BLOCK_GIBBS)
    exact = extra + (small.hidden_bias + F.softplus(small.weights).sum(0)).logsumexp(0)  # one unit is on
    with pytest.warns(ConvergenceWarning, match="missed some .* raise `chains`"):
        few = rbm.ais(params, KEY, chains=16, tol=0.3)
    assert 1 < exact - few.log_z < 1.5 * few.standard_error
    assert abs(rbm.ais(params, KEY, chains=256, tol=0.06).log_z - exact) < 0.15


def test_samples_of_a_large_machine_visit_narrow_modes_by_their_weights():
    params = several_modes(3)
    wanted = rbm.transform(params, rbm.sample(params, KEY, 4000)).mean(0)
    large = padded(params, BLOCK_GIBBS)[0]
    draws = torch.func.vmap(lambda key: rbm.sample(large, key, 500, steps=100))(fu.random.split(KEY, 2))
    assert_close(rbm.transform(params, draws.flatten(0, 1)).mean(0), wanted, 0, 0.06)


def test_without_hidden_units_a_maximum_at_infinity_gives_finite_weights_and_the_moments_of_the_data():
    x = fu.random.bernoulli(KEY, 0.3, (200, 6)).double()
    x[:, 1], x[:, 2], x[:, 3] = x[:, 0], 1, 0
    params, every = boltzmann.fit(KEY, x), states(6).double()
    p = boltzmann.log_prob(params, every).exp()
    torch.testing.assert_close(every.T @ (p[:, None] * every), x.T @ x / 200, rtol=0, atol=3e-4)
    assert params.weights.abs().max() < 30
