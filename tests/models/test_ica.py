import numpy as np
import pandas as pd
import pytest
import torch
from scipy.io import wavfile
from sklearn.decomposition import FastICA

import fnunsup as fu
from fnunsup.metrics.independence import amari_index, mutual_information
from fnunsup.models import ConvergenceWarning, ica
from tests.helpers import assert_close, normal

KEY = fu.random.key(0)
METHODS = ["logcosh", "kurtosis", "infomax"]
rng = np.random.default_rng(0)
SOURCES = np.c_[rng.uniform(-1.7, 1.7, (2000, 2)), rng.laplace(0, 0.7, 2000), rng.exponential(size=2000)]
MIXING = rng.normal(size=(4, 4))
X = torch.tensor(SOURCES @ MIXING.T)


def correlations(found, sources):
    """Of each true source with its best estimate."""
    k = sources.shape[1]
    return np.abs(np.corrcoef(np.asarray(sources).T, np.asarray(found).T)[:k, k:]).max(1)


@pytest.mark.parametrize("method", METHODS)
def test_unmixes_light_and_heavy_tails_together(method):
    params = ica.fit(KEY, X, method=method)
    found = ica.transform(params, X)
    assert correlations(found, SOURCES).min() > 0.99
    assert amari_index(params.components, MIXING) < 0.04
    assert mutual_information(found) < 0.05 < 0.5 < mutual_information(X)
    assert_close(ica.inverse_transform(params, found), X, atol=1e-9)
    assert_close(ica.fit(fu.random.key(1), X, method=method), params, atol=3e-4)  # order and signs too
    assert (params.mixing.square().sum(0).diff() < 0).all()
    assert (params.mixing.amax(0) == params.mixing.abs().amax(0)).all()


@pytest.mark.parametrize(("method", "fun"), [("logcosh", "logcosh"), ("kurtosis", "cube")])
def test_fastica_has_scikit_learns_fixed_point(method, fun):
    peer = FastICA(3, fun=fun, tol=1e-13, max_iter=2000, random_state=0).fit(X.numpy())
    assert amari_index(ica.fit(KEY, X, 3, method=method).components, peer.mixing_) < 1e-4


@pytest.mark.parametrize("dependence", [0, 1])
def test_larger_data_ends_at_a_fixed_point_of_scikit_learn_whether_or_not_the_first_start_is_quick(dependence):
    x = normal(0, 16400, 8).double() ** 3
    x = (x + dependence * x.roll(1, 1).abs()) @ normal(1, 8, 8).double()
    sources = ica.transform(ica.fit(KEY, x), x).numpy()
    peer = FastICA(whiten=False, w_init=np.eye(8), tol=1e-7).fit(sources)
    assert amari_index(peer.components_, np.eye(8)) < 1e-4


def test_infomax_solves_its_estimating_equations():
    run = fu.fit(KEY, ica.algorithm(4, method="infomax"), X, steps=300, stop=ica.settled(1e-9), progress=False)
    y = ica.transform(run.params, X) * run.state.carry["scales"]
    kinds = (y.pow(4).mean(0) / y.square().mean(0).square() - 3).sign()
    assert sorted(kinds.tolist()) == [-1, -1, 1, 1]
    assert_close((y + kinds * y.tanh()).T @ y / len(y), torch.eye(4).double(), atol=1e-7)


@pytest.mark.parametrize("method", METHODS)
def test_sources_have_variance_one(method):
    x = fu.random.uniform(KEY, (200, 3)) @ normal(1, 3, 3)
    found = ica.transform(ica.fit(KEY, x, method=method), x)
    assert_close((found.mean(0), found.var(0, correction=0)), (torch.zeros(3), torch.ones(3)))


@pytest.mark.parametrize("method", METHODS)
def test_float32_at_an_offset_and_in_mixed_units_gets_the_float64_answer(method):
    x = ((X + 3000) * torch.tensor([1e-9, 1, 1e6, 1])).float()
    got, wanted = (ica.transform(ica.fit(KEY, own, method=method), own) for own in (x, x.double()))
    assert_close(got, wanted.float(), atol=2e-4)
    assert correlations(got, SOURCES).min() > 0.99


def test_null_directions_are_dropped_or_refused():
    x = torch.cat([X, X[:, :1] + X[:, 1:2], torch.full((2000, 1), 0.1)], 1).float() + 100
    params = ica.fit(KEY, pd.DataFrame(x.numpy()))
    assert params.components.shape == (4, 6)
    assert correlations(ica.transform(params, x), SOURCES).min() > 0.99
    assert_close(ica.inverse_transform(params, ica.transform(params, x)), x)
    for k in 5, 6:
        with pytest.raises(ValueError, match="only 4 directions"):
            ica.fit(KEY, x, k)


def test_wide_data_and_one_source():
    x = SOURCES[:300, :2] @ np.random.default_rng(1).normal(size=(2, 400))
    assert correlations(ica.transform(ica.fit(KEY, x, 2), x), SOURCES[:300, :2]).min() > 0.99
    assert ica.transform(ica.fit(KEY, x, 1), x).var(correction=0) == pytest.approx(1)
    with pytest.raises(ValueError, match="set `k`"):
        ica.fit(KEY, x)


@pytest.mark.parametrize("method", ["logcosh", "infomax"])
def test_a_start_from_other_data_is_whitened_anew(method):
    start, options = ica.fit(KEY, 3 * X[:500] + 1), {"steps": 200, "stop": ica.settled(), "progress": False}
    params = fu.fit(KEY, ica.algorithm(4, method=method), X, params=start, **options).params
    assert amari_index(params.components, ica.fit(KEY, X, method=method).mixing) < 1e-4
    assert_close(ica.transform(params, X).var(0, correction=0), torch.ones(4).double())
    assert_close(params.components @ params.mixing, torch.eye(4).double())


@pytest.mark.filterwarnings("ignore:not converged", "ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize(("method", "fun"), [("logcosh", "logcosh"), ("kurtosis", "cube")])
def test_from_init_the_first_step_and_the_end_are_scikit_learns(method, fun):
    centered, w = (X - X.mean(0)).numpy(), np.linalg.qr(normal(3, 4, 4).double().numpy()).Q
    whitening = np.linalg.inv(np.linalg.cholesky(centered.T @ centered / len(X)))
    start = ica.Params(X.mean(0), torch.tensor(w @ whitening), torch.tensor(np.linalg.inv(w @ whitening)))
    for steps, error in (1, 1e-9), (1000, 1e-4):
        peer = FastICA(whiten=False, fun=fun, w_init=w, max_iter=steps, tol=1e-13).fit(centered @ whitening.T)
        params = ica.fit(KEY, X, method=method, init=start, steps=steps)
        assert amari_index(params.components, np.linalg.inv(peer.components_ @ whitening)) < error


@pytest.mark.filterwarnings("ignore:not converged")
@pytest.mark.parametrize("method", METHODS)
def test_init_may_come_from_other_rows_and_sets_the_order_of_the_columns(method):
    table = pd.DataFrame(X.numpy(), columns=list("abcd"))
    good = ica.fit(KEY, 3 * table[:1000] + 1, 3, method=method)
    params = ica.fit(KEY, table[list("dbca")], 3, method=method, init=good)
    assert_close(ica.transform(params, table), ica.transform(ica.fit(KEY, X, 3, method=method), X), atol=1e-3)
    poor, brief = ica.Params(good.mean, torch.eye(4)[:3], good.mixing), {"method": method, "steps": 1}
    assert_close(ica.fit(KEY, table, 3, init=[poor, good], **brief), ica.fit(KEY, table, 3, init=good, **brief))


def test_a_bad_init():
    start = ica.Params(torch.zeros(4), torch.eye(4), torch.eye(4))
    for init, error, message in [
        (torch.eye(4), TypeError, "`init` must be ica.Params"),
        ([], TypeError, "`init` must be ica.Params"),
        (start._replace(components=torch.eye(4)[:2]), ValueError, r"`init` must have components of shape .*`k`"),
        (start._replace(components=torch.ones(4, 4)), ValueError, "`init` span only 1 of the 4"),
        (start._replace(components=torch.eye(4) / 0), ValueError, "`init`.*NaN"),
    ]:
        with pytest.raises(error, match=message):
            ica.fit(KEY, X, init=init)


def test_reliability_tells_real_sources_from_gaussian_ones():
    sources = np.c_[SOURCES[:, :2], np.random.default_rng(1).normal(size=(2000, 8))]
    x = sources @ np.random.default_rng(2).normal(size=(10, 10))
    with pytest.warns(ConvergenceWarning):
        result = ica.reliability(KEY, x, seeds=6, steps=25)
    real = torch.tensor(correlations(sources[:, :2], ica.transform(result.params, x)) > 0.98)
    assert result.correlations.shape == (5, 10)
    assert real.sum() == 2
    assert result.scores[real].min() > 0.995 > result.scores[~real].max()


def test_bad_arguments():
    for call, message in [
        (lambda: ica.fit(KEY, X, 5), "`k` is 5"),
        (lambda: ica.fit(KEY, X, method="cube"), "`method`"),
        (lambda: ica.fit(KEY, torch.ones(9, 2)), "rows that differ"),
        (lambda: fu.fit(KEY, ica.algorithm(4, white=True), X, steps=1), "identity"),
        (lambda: fu.fit(KEY, ica.algorithm(4), X, steps=1, batch_size=50), "batch_size"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
def test_unmixes_three_speakers(real_data, method):
    clips = [wavfile.read(path)[1] for path in sorted(real_data.glob("speech/*.wav"))]
    speech = np.stack([clip[: min(map(len, clips))] for clip in clips], 1)
    x = (speech @ np.array([[1, 0.6, 0.5], [0.7, 1, 0.4], [0.5, 0.8, 1]])).astype(np.float32)
    assert correlations(ica.transform(ica.fit(KEY, x, method=method), x), speech).min() > 0.999
