import math

import numpy as np
import pandas
import pytest
import torch
from sklearn.datasets import load_iris
from sklearn.metrics import adjusted_rand_score, silhouette_score
from sklearn.mixture import GaussianMixture

import fnunsup as fu
from fnunsup import evaluate
from fnunsup.models import agglomerative
from tests.helpers import normal

KEY = fu.random.key(0)
TRUTH = torch.arange(300) % 3
X = torch.tensor([[0.0, 0], [12, 0], [5, 15]])[TRUTH] + normal(0, 300, 2)


def ward(key, x, k):
    return agglomerative.fit(x, k)


def test_all_criteria_find_three_blobs_and_the_table_holds_the_textbook_values():
    table, best, labels = evaluate.choose_k(KEY, pandas.DataFrame(X.numpy()), [4, 1, 3, 2], resamples=4)
    assert best == {"elbow": 3, "silhouette": 3, "bic": 3, "stability": 3}
    assert table.index.tolist() == [1, 2, 3, 4] and adjusted_rand_score(labels[3], TRUTH) == 1
    x = X.double().numpy()
    assert table.within_squares[3] == pytest.approx(sum(100 * x[i::3].var(0).sum() for i in range(3)))
    assert table.silhouette[3] == pytest.approx(silhouette_score(x, TRUTH))
    assert table.bic[3] == pytest.approx(GaussianMixture(3, random_state=0).fit(x).bic(x), rel=1e-4)
    assert table.stability_low[4] < table.stability[4] < table.stability_high[4]
    assert math.isnan(table.silhouette[1]) and math.isnan(table.stability[1])


def test_a_mixture_as_the_method():
    result = evaluate.choose_k(KEY, X, [2, 3], method="gmm", criteria=["silhouette", "stability"], resamples=2)
    assert result.best == {"silhouette": 3, "stability": 3}


def test_a_row_of_the_table_does_not_depend_on_the_other_ks():
    options = {"method": ward, "criteria": ["silhouette", "stability"], "silhouette_rows": 50}
    alone, among = (evaluate.choose_k(KEY, X, ks, **options).table for ks in ([5], range(2, 7)))
    pandas.testing.assert_series_equal(alone.loc[5], among.loc[5])
    assert 0 < abs(among.silhouette[3] - silhouette_score(X, TRUTH)) < 0.05


@pytest.mark.parametrize(
    ("x", "ks", "elbow"),
    [
        (X, range(1, 9), 3),
        (1e-20 * X, range(3, 9), 3),
        (X[:3].repeat(9, 1), range(1, 7), 3),  # J reaches 0
        (load_iris().data, range(1, 9), 3),
        (X, [1, 2], None),
        (fu.random.uniform(KEY, (600, 2)), range(1, 9), None),
        (normal(0, 600, 2), range(1, 9), None),
        (torch.ones(9, 2), range(1, 5), None),
    ],
)
def test_an_elbow_only_where_there_is_one(x, ks, elbow):
    assert evaluate.choose_k(KEY, x, ks, method=ward, criteria=["elbow"]).best == {"elbow": elbow}


@pytest.mark.parametrize(
    ("ks", "options", "message"),
    [
        (5, {}, "range"),
        ([], {}, "`ks`"),
        ([0, 1], {}, "`ks`"),
        ([2, 241], {}, "1 to 240"),
        ([2], {"criteria": "bic"}, "list"),
        ([2], {"criteria": ["gap"]}, "criteria"),
        ([2], {"method": "ward"}, "method"),
    ],
)
def test_refusals(ks, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        evaluate.choose_k(KEY, X, ks, **options)


@pytest.mark.slow
def test_fifteen_clusters_in_s1(real_data):
    x = np.loadtxt(real_data / "clustering/s1.data.gz")
    criteria = ["elbow", "silhouette", "stability"]  # BIC goes on falling past 15, as scikit-learn's does
    assert set(evaluate.choose_k(KEY, x, range(13, 18), criteria=criteria).best.values()) == {15}


@pytest.mark.slow
def test_two_kinds_of_eruption(real_data):
    x = pandas.read_csv(real_data / "tables/faithful.csv")[["eruptions", "waiting"]]
    z = fu.data.standardize.transform(fu.data.standardize.fit(x), x)
    assert set(evaluate.choose_k(KEY, z, range(1, 7)).best.values()) == {2}


def test_stability_does_not_choose_more_clusters_than_were_found():
    x = torch.tensor([[0.0], [1.0], [5.0]]).repeat(10, 1)
    assert fu.evaluate.choose_k(fu.random.key(0), x, [3, 4], criteria=["stability"], resamples=2).best["stability"] == 3
