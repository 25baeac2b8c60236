import itertools

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import torch
from scipy.special import logsumexp
from scipy.stats import multivariate_normal
from sklearn.datasets import make_biclusters, make_checkerboard
from sklearn.metrics import adjusted_rand_score, consensus_score

import fnunsup as fu
from fnunsup.models import fabia
from fnunsup.models import spectral_biclustering as spectral
from fnunsup.plot import heat_maps
from tests.helpers import assert_close, assert_equal, normal, run_script

KEY = fu.random.key(0)


def consensus(found, truth):
    """The mean Jaccard index of matched biclusters; a missing or surplus one counts as 0."""
    kept = found.rows.any(1)
    return consensus_score(tuple(members[kept].numpy() for members in found), tuple(truth))


def planted(seed, shape=(100, 60), k=3, *, noise=1.0, signed=False):
    """Biclusters on 10 to 20% of the rows and columns, free to overlap: raised by 3, or products of ±N(2, 0.25)."""
    rng = np.random.default_rng(seed)
    truth = [np.array([rng.permutation(n) < int(n * rng.uniform(0.1, 0.2)) for _ in range(k)]) for n in shape]
    z, w = (
        own * (rng.normal(2, 0.5, own.shape) * rng.choice([-1, 1], own.shape) if signed else 3**0.5) for own in truth
    )
    return z.T @ w + noise * rng.normal(size=shape), truth


@pytest.mark.parametrize("shape", [(60, 50), (260, 220)], ids=["dense", "iterative"])
@pytest.mark.parametrize("offset", [-50, 50], ids=["signed", "positive"])
def test_spectral_recovers_a_checkerboard(shape, offset):
    x, *truth = make_checkerboard(shape, (4, 3), noise=5, random_state=0)
    assert consensus(spectral.biclusters(spectral.fit(KEY, x + offset, (4, 3))), truth) == 1


def test_spectral_repeats_when_asked_for_more_clusters_than_a_large_matrix_has():
    x = (normal(0, 3, 3).abs() + 1)[torch.arange(220) % 3][:, torch.arange(260) % 3]
    assert_equal(spectral.fit(KEY, x, 5, restarts=1), spectral.fit(KEY, x, 5, restarts=1))


def test_spectral_pairs_diagonal_blocks():
    x, *truth = make_biclusters((80, 60), 4, noise=5, random_state=0)
    assert consensus(spectral.biclusters(spectral.fit(KEY, x, 4), diagonal=True), truth) == 1


def test_spectral_ignores_the_levels_of_rows_and_columns():
    x, *truth = make_checkerboard((60, 50), (3, 3), noise=1, random_state=1)
    rows, columns = normal(0, 60, 1).numpy(), normal(1, 1, 50).numpy()
    for changed in x * np.exp(rows + columns), x + 100 * (rows + columns), 1e-30 * x, np.float32(x + 3e4):
        assert consensus(spectral.biclusters(spectral.fit(KEY, changed, 3, restarts=4)), truth) == 1


def test_spectral_can_cluster_by_level():
    rows, columns = torch.arange(12) % 3, torch.arange(8) % 2
    x = ((rows[:, None] + 1) * (columns + 1)).to(torch.uint8)
    with pytest.raises(ValueError, match="normalize='none'"):
        spectral.fit(KEY, x, (3, 2))
    params = spectral.fit(KEY, x, (3, 2), normalize="none")
    assert adjusted_rand_score(rows, params.row_labels) == adjusted_rand_score(columns, params.column_labels) == 1


@pytest.mark.parametrize("signed", [False, True])
def test_spectral_names_a_zero_row_or_column(signed):
    x = normal(0, 6, 5) if signed else normal(0, 6, 5).abs()
    x[4] = 0
    with pytest.raises(ValueError, match="row 4 of `x` is all zero"):
        spectral.fit(KEY, x, 2)
    with pytest.raises(ValueError, match=r"column 4 \('e'\)"):
        spectral.fit(KEY, pd.DataFrame(x.T.numpy(), columns=list("abcdef")), 2)
    assert len(spectral.fit(KEY, x, 2, normalize="center").row_labels) == 6


@pytest.mark.parametrize("options", [{}, {"signed": True}, {"noise": 0.0}, {"shape": (50, 300), "noise": 0.5}], ids=str)
def test_fabia_recovers_overlapping_biclusters(options):
    x, truth = planted(0, **options)
    assert consensus(fabia.biclusters(fabia.fit(KEY, x, 3), x), truth) > 0.93


def test_fabia_leaves_surplus_biclusters_empty():
    x, truth = planted(1)
    params = fabia.fit(KEY, x, 5)
    assert (params.evidence > 0).tolist() == [True, True, True, False, False]
    assert consensus(fabia.biclusters(params, x), truth) > 0.95
    noise = normal(0, 60, 30)
    assert not fabia.biclusters(fabia.fit(KEY, noise, 2), noise).rows.any()


def test_fabia_ignores_units_offsets_and_constant_columns():
    x, _ = planted(2, signed=True)
    wanted = fabia.biclusters(fabia.fit(KEY, x, 3), x)
    changed = pd.DataFrame(np.float32((x + 3000) * np.logspace(-12, 12, 60))).assign(constant=np.float32(0.1))
    rows, columns = fabia.biclusters(fabia.fit(KEY, changed, 3), changed)
    assert consensus(fabia.Biclusters(rows, columns[:, :-1]), [own.numpy() for own in wanted]) == 1
    assert not columns[:, -1].any()


def small_model(features=6):
    loadings = 2 * normal(0, features, 2, dtype=torch.float64)
    prior = fabia.Prior(*torch.tensor([[0.3, 0.6], [0.8, 0.0], [0.36, 1.0]]).double())
    noise = torch.linspace(0.2, 0.6, features).double()
    return fabia.Params(normal(1, features).double(), loadings, 0 * loadings, noise, prior, torch.ones(2))


def test_fabia_density_bound_and_samples_agree_with_the_mixture():
    params = small_model()
    (share, center, spread), w = params.prior, params.loadings
    x, terms = fabia.sample(params, KEY, 40000), []
    for on in map(torch.tensor, itertools.product([0, 1], repeat=2)):
        gaussian = multivariate_normal(
            params.mean + w @ (on * center), on * spread * w @ w.T + params.noise_variances.diag()
        )
        terms.append(gaussian.logpdf(x[:200]) + float(torch.where(on == 1, share, 1 - share).log().sum()))
    exact = fabia.log_prob(params, x[:200])
    assert_close(exact, torch.tensor(logsumexp(terms, 0)), 1e-9, 1e-9)
    gaps = exact - fabia.algorithm(2).evaluate(params, KEY, x[:200])["bound"]
    assert gaps.min() > -1e-9 and gaps.mean() < 0.2
    assert_close(x.mean(0), params.mean + w @ (share * center), 0, 0.05)
    variances = share - (share * center).square()
    assert_close(x.T.cov(), variances * w @ w.T + params.noise_variances.diag(), 0.05, 0.1)


def test_fabia_recovers_its_own_model_and_its_bound_is_close():
    truth = small_model(20)
    x = fabia.sample(truth, KEY, 2000)
    run = fu.fit(KEY, fabia.algorithm(2), x, steps=30, params=truth)
    assert 0 < fabia.log_prob(run.params, x).mean() - run.final("bound") < 0.2
    assert_close(run.params.prior.share, truth.prior.share, 0, 0.08)
    assert_close(run.params.noise_variances, truth.noise_variances, 0.2, 0)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: spectral.fit(KEY, x, (2, 30)), "lower `k`"),
        (lambda x: spectral.fit(KEY, x, (2, 2, 2)), "pair"),
        (lambda x: spectral.fit(KEY, x, 2, normalize="scale"), "negative values"),
        (lambda x: fabia.fit(KEY, x, 20), "below both sides"),
        (lambda x: fu.fit(KEY, fabia.algorithm(2), x, steps=1, batch_size=5), "leave out `batch_size`"),
        (lambda x: fabia.log_prob(fabia.algorithm(13).init(KEY, x).params, x), "at most 12"),
        (lambda x: heat_maps.biclusters(x.T, spectral.fit(KEY, x, 2)), "`found` is about"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call(normal(0, 30, 20))


def test_the_heat_map_is_reordered_with_its_classes():
    x = torch.tensor([[1.0, -2, 3], [4, 5, 6], [7, 8, 9]])
    labels = spectral.Params(torch.tensor([1, 0, 1]), torch.tensor([0, 1, 0]))
    ax = heat_maps.biclusters(x, labels, column_classes=["$a$", "b", "$a$"], row_classes=torch.arange(3))
    ax.figure.canvas.draw()
    assert_equal(torch.tensor(ax.collections[0].get_array().data).float(), x[[1, 0, 2]][:, [0, 2, 1]])
    assert [patch.get_bbox().bounds for patch in ax.patches] == [(0, 0, 2, 1), (2, 0, 1, 1), (0, 1, 2, 2), (2, 1, 1, 2)]
    assert [(patch.get_x(), patch.get_width()) for patch in ax.child_axes[1].patches] == [(0, 2), (2, 1)]
    assert [text.get_text() for text in ax.get_legend().texts] == ["0", "1", "2", r"\$a\$", "b"]
    plt.close(ax.figure)


@pytest.mark.slow
@pytest.mark.parametrize(("options", "least"), [({}, 0.97), ({"signed": True}, 0.93), ({"noise": 2.0}, 0.6)], ids=str)
def test_fabia_on_many_planted_matrices(options, least):
    cases = [planted(seed, **options) for seed in range(10)]
    scores = [consensus(fabia.biclusters(fabia.fit(KEY, x, 3), x), truth) for x, truth in cases]
    print(f"{options}: mean {np.mean(scores):.3f}, lowest {min(scores):.3f}")
    assert np.mean(scores) > least


@pytest.mark.slow
def test_spectral_on_many_planted_matrices():
    cases = (make_checkerboard((300, 300), (4, 3), noise=10, random_state=seed) for seed in range(10))
    scores = [consensus(spectral.biclusters(spectral.fit(KEY, x, (4, 3))), truth) for x, *truth in cases]
    print(f"spectral: mean {np.mean(scores):.3f}, lowest {min(scores):.3f}")
    assert min(scores) > 0.95


@pytest.mark.slow
@pytest.mark.parametrize("arguments", [[], ["--quick"]], ids=str)
def test_the_golub_script(real_data, tmp_path, arguments):
    metrics = run_script("golub.py", tmp_path, "--data", real_data, *arguments)
    assert metrics["spectral/purity"] >= 35 / 38
    assert max(metrics[f"fabia/{i}/auc"] for i in (1, 2, 3)) > 0.85
    assert (tmp_path / "heat_map.png").stat().st_size > 10_000


def test_a_heat_map_takes_a_descending_numpy_order():
    ax = fu.plot.heat_map(np.array([[1], [3], [2]]), row_order=np.argsort([1, 3, 2])[::-1])
    assert ax.collections[0].get_array().ravel().tolist() == [3, 2, 1]


def test_float32_rounding_is_not_taken_for_blocks():
    with pytest.raises(ValueError, match="no blocks"):
        spectral.fit(fu.random.key(0), normal(0, 20, 1).exp() * normal(1, 1, 12).exp(), 2)
