"""`random.sample` against SciPy's distribution functions, closed-form moments and torch's own gradients."""

import threading

import pytest
import scipy.stats as stats
import torch
import torch.distributions as D
from torch.func import grad, jacfwd, jacrev, vmap

import fnunsup as fu
from fnunsup import _draws, random
from tests.helpers import assert_close, assert_equal, normal

KEY = random.key(0)
KEYS = random.split(KEY, 2)
TRIL = torch.tensor([[1.0, 0], [0.5, 2]])

# Each is a function of a positive vector of two.
FAMILIES = {
    "normal": lambda a: D.Normal(a, a),
    "log-normal": lambda a: D.LogNormal(a / 4, a / 4),
    "half-normal": lambda a: D.HalfNormal(a),
    "uniform": lambda a: D.Uniform(-a, 2 * a),
    "laplace": lambda a: D.Laplace(a, a),
    "exponential": lambda a: D.Exponential(a),
    "gumbel": lambda a: D.Gumbel(a, a),
    "weibull": lambda a: D.Weibull(a, a + 1),
    "gamma": lambda a: D.Gamma(a, a + 1),
    "chi2": lambda a: D.Chi2(a),
    "inverse-gamma": lambda a: D.InverseGamma(a + 8, a),
    "beta": lambda a: D.Beta(a, a.flip(0)),
    "dirichlet": lambda a: D.Dirichlet(a),
    "student": lambda a: D.StudentT(a + 8, a),
    "fisher": lambda a: D.FisherSnedecor(a + 8, a + 20),
    "multivariate": lambda a: D.MultivariateNormal(a, scale_tril=TRIL * a),
    "low-rank": lambda a: D.LowRankMultivariateNormal(a, a[:, None], a),
    "wishart": lambda a: D.Wishart(torch.tensor(4.0), scale_tril=TRIL * a),
    "independent": lambda a: D.Independent(D.Normal(a, 1), 1),
    "bernoulli": lambda a: D.Bernoulli(logits=a),
    "one-hot": lambda a: D.OneHotCategorical(logits=a),
    "straight-through": lambda a: D.OneHotCategoricalStraightThrough(logits=a),
    "multinomial": lambda a: D.Multinomial(5, logits=a),
    "geometric": lambda a: D.Geometric(logits=a),
    "poisson": lambda a: D.Poisson(a**4),
    "binomial": lambda a: D.Binomial(20, logits=a),
    "negative-binomial": lambda a: D.NegativeBinomial(a + 2, logits=-a),
    "mixture": lambda a: D.MixtureSameFamily(D.Categorical(logits=a), D.Normal(a, a)),
}
POINTS = torch.tensor([[0.4, 2.5], [1.5, 0.8]])


@pytest.mark.parametrize("name", FAMILIES)
def test_draws_have_the_mean_and_variance_of_their_distribution_and_the_gradient_of_its_mean(name):
    family, n, before = FAMILIES[name], 4000, torch.get_rng_state()

    def mean(a, key):
        x = random.sample(key, family(a), n)
        return (x.mean(0) * (1 + torch.arange(x[0].numel())).view_as(x[0])).sum(), x

    slopes, draws = vmap(grad(mean, has_aux=True))(POINTS, KEYS)
    for a, key, slope, x in zip(POINTS, KEYS, slopes, draws, strict=True):
        exact = family(a.clone().requires_grad_())
        assert_close(x[:9], random.sample(key, family(a), n)[:9])
        assert ((x.mean(0) - exact.mean).abs() < 4.5 * (exact.variance / n).sqrt()).all()
        squares = (x - exact.mean).square()
        assert ((squares.mean(0) - exact.variance).abs() < 4.5 * squares.std(0) / n**0.5).all()
        weights = 1 + torch.arange(x[0].numel()).view_as(x[0])
        wanted = grad(lambda a, w=weights: (family(a).mean * w).sum())(a) if exact.has_rsample else torch.zeros(2)
        assert_close(slope, wanted, rtol=0.15, atol=0.15)
    assert_equal(torch.get_rng_state(), before)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        *[(D.Gamma(torch.tensor(a).double(), 1), stats.gamma(a)) for a in (0.02, 0.7, 1.0, 1e6)],
        (D.Beta(torch.tensor(0.2).double(), 3), stats.beta(0.2, 3)),
        (D.Cauchy(1.0, 2.0), stats.cauchy(1, 2)),
        (D.Pareto(1.0, 2.0), stats.pareto(2)),
    ],
)
def test_the_whole_distribution_is_right(ours, theirs):
    assert stats.kstest(random.sample(KEY, ours, 20_000).numpy(), theirs.cdf).pvalue > 1e-3


def test_a_dirichlet_whose_gammas_underflow_still_picks_one_corner():
    x = random.sample(KEY, D.Dirichlet(torch.tensor([1e-5, 3e-5])), 4000)
    assert (x.amax(1) > 0.99).float().mean() > 0.99
    assert x[:, 1].mean() == pytest.approx(0.75, abs=0.03)


def test_counts_that_are_certain():
    assert random.sample(KEY, D.Poisson(torch.tensor(0.0)), 3).tolist() == [0, 0, 0]
    certain = D.Binomial(torch.tensor([0.0, 4, 4]), torch.tensor([0.5, 0, 1]))
    assert random.sample(KEY, certain, 2).tolist() == [[0, 0, 4]] * 2


def test_classes_follow_each_rows_probabilities_and_never_take_an_impossible_one():
    probabilities = torch.tensor([[0, 0.2, 0, 0.8, 0], [0.5, 0, 0.1, 0, 0.4]])
    drawn = random.sample(KEY, D.Categorical(probabilities), (50, 100))
    shares = torch.nn.functional.one_hot(drawn, 5).float().mean((0, 1))
    assert drawn.shape == (50, 100, 2) and ((shares == 0) == (probabilities == 0)).all()
    assert_close(shares, probabilities, atol=0.025)
    with _draws.Draws(KEY):
        orders = torch.multinomial(probabilities[1].expand(4000, 5), 3)
    assert (orders.sort().values == torch.tensor([0, 2, 4])).all()
    assert (orders[:, 0] == 4).float().mean() == pytest.approx(0.4, abs=0.03)


@pytest.mark.parametrize("jacobian", [jacrev, jacfwd])
@pytest.mark.parametrize("name", ["gamma", "dirichlet"])
def test_a_draw_has_the_gradient_that_torch_gives_that_value(name, jacobian, monkeypatch):
    a = torch.tensor([0.3, 1.0, 7.0], dtype=torch.float64)
    family = {"gamma": lambda a: D.Gamma(a, 1), "dirichlet": D.Dirichlet}[name]
    x, ours = random.sample(KEY, family(a)), jacobian(lambda a: random.sample(KEY, family(a)))(a)
    if name == "gamma":
        # The derivative of the quantile function, at a fixed quantile.
        ends = [stats.gamma(a.numpy() + step).ppf(stats.gamma(a.numpy()).cdf(x.numpy())) for step in (1e-6, -1e-6)]
        assert_close(ours, torch.tensor((ends[0] - ends[1]) / 2e-6).diag(), rtol=2e-3)
    else:
        monkeypatch.setattr(torch, "_sample_dirichlet", lambda _: x.clone())
        assert_close(ours, torch.autograd.functional.jacobian(lambda a: family(a).rsample(), a))


def test_a_second_derivative_is_refused_not_taken_for_zero():
    with pytest.raises(NotImplementedError, match="no second derivative"):
        grad(grad(lambda a: random.sample(KEY, D.Gamma(a, 1.0))))(torch.tensor(2.0))


def variational():
    def loss(params, key, x):
        keys, a = random.split(key, 3), params.exp()
        rate = random.sample(keys[0], D.Gamma(a[0], a[1]), len(x))
        share = random.sample(keys[1], D.Beta(a[0], a[1]), len(x))
        noise = random.sample(keys[2], D.Poisson(x.abs())) + random.sample(key, D.Categorical(logits=a), len(x))
        return (rate - x).square() + share * noise, {}

    return fu.descend(loss, lambda key, x: random.normal(key, 2) / 4, fu.optim.sgd(0.01))


def test_a_loss_with_draws_is_swept_and_traced(tmp_path):
    x, options = normal(0, 8) + 2, {"seeds": 2, "progress": False}
    runs = fu.sweep(variational, x, steps=5, checkpoint=tmp_path, **options)
    alone = fu.fit(random.key(1), variational(), x, steps=5, progress=False)
    assert_close(runs[1].params, alone.params)
    assert not runs[0].params.equal(alone.params)


def test_other_threads_and_later_code_keep_torchs_own_samplers():
    seen = []

    class Nosy(D.Normal):
        def rsample(self, shape):
            a = torch.ones(2, requires_grad=True)
            thread = threading.Thread(target=lambda: seen.append(D.Dirichlet(a).rsample().grad_fn.name()))
            thread.start()
            thread.join()
            noise = torch.empty(shape)
            noise.normal_()  # in place, where only the key differs by run
            return noise

    before = dict(vars(D.dirichlet._Dirichlet)), D.Wishart.rsample
    draws = vmap(lambda key: random.sample(key, Nosy(0.0, 1.0), 3))(KEYS)
    assert_equal(draws[1], random.sample(KEYS[1], D.Normal(0.0, 1.0), 3))
    assert seen == ["_DirichletBackward"]
    assert (dict(vars(D.dirichlet._Dirichlet)), D.Wishart.rsample) == before


def test_bad_input():
    with pytest.raises(TypeError, match=r"`distribution` must be one of torch\.distributions"):
        random.sample(KEY, stats.norm())
    with pytest.raises(TypeError, match="`key`"):
        random.sample(0, D.Normal(0.0, 1.0))
