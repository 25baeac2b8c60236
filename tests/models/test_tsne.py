import pytest
import torch
from scipy.spatial.distance import squareform
from sklearn.manifold import TSNE, _t_sne

import fnunsup as fu
from fnunsup.metrics.neighborhoods import trustworthiness
from fnunsup.models import tsne
from fnunsup.models.tsne import _repulsion
from fnunsup.testing import check_algorithm
from tests.helpers import assert_close, assert_equal, blobs, normal
from tests.memory import largest_tensor

KEY = fu.random.key(0)
x = blobs(60, 5)[0]


def affinities(x, perplexity, neighbors):
    return tsne.algorithm(perplexity=perplexity, neighbors=neighbors).init(KEY, x).carry.affinities


def dense(p):
    half = torch.zeros(len(p.weights), len(p.weights)).double().scatter(1, p.neighbors, p.weights)
    return (half + half.T) / 2


def test_affinities_are_scikit_learns_and_have_the_perplexity():
    p = affinities(x, 10.0, 59)
    wanted = squareform(_t_sne._joint_probabilities(torch.cdist(x, x).square().numpy(), 10.0, 0))
    assert_close(dense(p), torch.tensor(wanted), rtol=1e-3, atol=1e-7)
    assert_close(torch.special.entr(60 * p.weights).sum(1).exp(), torch.full((60,), 10.0).double(), rtol=1e-7)


def test_kl_and_gradient_are_those_of_the_definition():
    p, y = affinities(x, 5.0, 15), normal(2, 60, 3, dtype=torch.float64)

    def definition(y):
        w = 1 / (1 + (y[:, None] - y).square().sum(2))
        return (dense(p).xlogy(dense(p)) - dense(p) * (w / (w.sum() - 60)).log()).sum()

    method = tsne.algorithm(3, perplexity=5, exaggerated_steps=0, lr=1.0)
    state, info = method.step(KEY, method.init(KEY, x, tsne.Params(y)), x)
    gradient = (y - y.mean(0) - state.params.embedding) / 0.8  # the gain of a first step
    assert_close((info["kl"], gradient), (definition(y), torch.func.grad(definition)(y)), 1e-9, 1e-12)
    assert_close(tsne.kl(tsne.Params(y), x, perplexity=5), definition(y))


@pytest.mark.parametrize(
    ("k", "spread", "error"), [(2, 1e-8, 1e-3), (2, 1, 1e-3), (2, 30, 0.03), (1, 30, 0.03), (3, 2, 0.02)]
)
def test_the_grid_gives_the_sums_over_pairs(k, spread, error):
    y = blobs(2000, k, 20, spread=6)[0].double() * spread / 6
    total, push = _repulsion.by_pairs(y)
    got = _repulsion.by_grid(y, *_repulsion.layout((y.amax(0) - y.amin(0)).tolist()))
    assert abs(got[0] / total - 1) < 1e-3
    assert (got[1] - push).norm() < error * push.norm()


def test_a_step_holds_nothing_quadratic():
    data, method = normal(0, 3000, 4), tsne.algorithm(perplexity=5)
    state = method.init(KEY, data)
    assert largest_tensor(lambda: method.step(KEY, state, data))[1] <= 3000 * 15
    assert largest_tensor(lambda: _repulsion._cheaper(state.params.embedding))[1] <= 3000 * 50
    assert largest_tensor(lambda: _repulsion._cheaper(1e4 * data[:, :2].double()))[1] <= 3000 * 50


def test_the_laws_hold_on_the_grid():
    check_algorithm(tsne.algorithm(perplexity=4), blobs(800)[0], steps=4)


@pytest.mark.filterwarnings("ignore:not converged")
def test_float32_at_an_offset_ends_where_float64_does():
    shifted = x + 30000
    got, wanted = (
        tsne.fit(KEY, data, perplexity=8, steps=150, exaggerated_steps=20).embedding
        for data in (shifted, shifted.double())
    )
    assert_equal(got, wanted.float())
    assert trustworthiness(x, got) > 0.95


@pytest.mark.parametrize("data", [torch.ones(20, 3), x[:4].repeat(5, 1), x[:20, :1], normal(0, 20, 300).numpy()])
def test_equal_rows_and_odd_shapes_stay_finite(data):
    run = fu.fit(KEY, tsne.algorithm(perplexity=3), data, steps=30, progress=False)
    assert run.status == "finished"
    assert run.params.embedding.shape == (20, 2)


def test_small_problems_differentiate_and_large_ones_say_that_they_do_not():
    def final(perplexity, data=x):
        method = tsne.algorithm(perplexity=perplexity, neighbors=20, exaggerated_steps=0)
        return fu.unroll(KEY, method, data, steps=4)[1]["kl"][-1]

    at = torch.tensor(6.0).double()
    assert_close(torch.func.grad(final)(at), (final(at + 1e-5) - final(at - 1e-5)) / 2e-5, rtol=1e-3)
    with pytest.raises(ValueError, match="no derivative"):
        torch.func.grad(final)(at, blobs(501)[0])


def test_impossible_settings_are_named():
    with pytest.raises(ValueError, match="`perplexity` is 30, but each of 8 rows"):
        tsne.fit(KEY, x[:8])
    with pytest.raises(ValueError, match="above the 10 `neighbors`"):
        tsne.fit(KEY, x, neighbors=10)
    with pytest.raises(ValueError, match="max_rows"):
        tsne.fit(KEY, torch.zeros(100_001, 1))
    with pytest.raises(ValueError, match="leave out `batch_size`"):
        fu.fit(KEY, tsne.algorithm(), x, steps=1, batch_size=10)
    with pytest.raises(ValueError, match=r"perplexity.*static"):
        fu.sweep(
            lambda perplexity: tsne.algorithm(perplexity=perplexity), x, seeds=1, grid={"perplexity": [5]}, steps=1
        )


@pytest.mark.slow
def test_digits_are_mapped_as_well_as_by_scikit_learn():
    data = fu.data.digits().x[:1000]
    ours, theirs = tsne.fit(KEY, data), tsne.Params(TSNE(random_state=0).fit_transform(data.numpy()))
    assert trustworthiness(data, ours.embedding) > trustworthiness(data, theirs.embedding) - 0.003
    assert tsne.kl(ours, data) < tsne.kl(theirs, data) + 0.02


def test_a_perplexity_that_makes_all_rows_equally_near_is_refused():
    with pytest.raises(ValueError, match="each of 31 rows has only 30 neighbours"):
        tsne.fit(KEY, x[:31])
