"""FastICA from 16 starts, and factor analysis of 200 bootstrap resamples. Each run goes on until it converges."""

import functools
import math
import os
import warnings
from pathlib import Path

import harness
import numpy as np

from works import Work

SOURCES, SEEDS, FACTORS = 20, 16, 3
ICA_TOL = 1e-5  # of 1 − cosine between steps; at scikit-learn's default of 1e-4, some runs stop on a plateau


def load_images(rows):
    """Fashion-MNIST as 20 white principal components, which all runs share, and the starts."""
    x = harness.fashion_images(rows)
    x -= x.mean(0)
    x = (x @ np.linalg.eigh((x.T @ x).astype(np.float64))[1][:, -SOURCES:].astype(np.float32)).astype(np.float64)
    white = np.linalg.svd(x - x.mean(0), full_matrices=False)[0] * math.sqrt(rows)
    starts = np.linalg.qr(np.random.default_rng(0).normal(size=(SEEDS, SOURCES, SOURCES)))[0]
    return white.astype(np.float32), starts.astype(np.float32)


def contrast(loaded, unmixings):
    """What FastICA maximises, Σ |E log cosh s − E log cosh ν|, as a mean over the runs."""
    x = loaded[0].astype(np.float64)
    return np.mean([np.abs(np.log(np.cosh(x @ w.T)).mean(0) - 0.3745672075).sum() for w in unmixings])


def our_ica(loaded):
    import fnunsup as fu
    from fnunsup.models import ica

    x, starts = loaded

    def run():
        runs = fu.sweep(
            lambda: ica.algorithm(SOURCES, white=True),
            x,
            seeds=SEEDS,
            params=lambda config: ica.Params(0 * x[0], starts[config["seed"]], starts[config["seed"]].T),
            steps=1000,
            stop=ica.settled(math.sqrt(2 * ICA_TOL)),
            progress=False,
        )
        return [run.params.components.numpy() for run in runs]

    return run


def scikit_learn_ica(loaded, tol):
    from sklearn.decomposition import FastICA

    x, starts = loaded
    x = np.asfortranarray(x)  # it works on the transpose
    return lambda: [FastICA(whiten=False, w_init=w, tol=tol, max_iter=1000).fit(x).components_ for w in starts]


def load_pupils(resamples):
    """The scores, and the resamples that `bootstrap` draws from key 0, for the peer to fit too."""
    import fnunsup as fu
    from fnunsup.train.engine.step import run_keys

    table = Path(os.environ["FNUNSUP_DATA"]) / "tables" / "hs1939.csv"
    x = np.loadtxt(table, delimiter=",", skiprows=1, usecols=range(6, 15))
    seeds = fu.random.split(fu.random.key(0), resamples).tolist()
    keys = [fu.random.split(run_keys(fu.random.key(seed)).init)[1] for seed in seeds]
    return x, np.stack([fu.random.randint(key, len(x), 0, len(x)).numpy() for key in keys])


def log_likelihood(loaded, covariances):
    """Per row, as a mean over the resamples."""
    x, resamples = loaded
    spreads = np.stack([np.cov(x[rows].T, bias=True) for rows in resamples])
    distances = np.trace(np.linalg.solve(covariances, spreads), axis1=1, axis2=2)
    return -0.5 * np.mean(np.linalg.slogdet(2 * np.pi * np.array(covariances))[1] + distances)


def our_bootstrap(loaded):
    import fnunsup as fu
    from fnunsup.models import factor_analysis as fa

    (x, resamples), key = loaded, fu.random.key(0)
    params = fa.fit(key, x, FACTORS)
    return lambda: fa.covariance(fa.bootstrap(key, params, x, resamples=len(resamples))).numpy()


def scikit_learn_bootstrap(loaded, tol):
    from sklearn.decomposition import FactorAnalysis

    x, resamples = loaded
    warnings.filterwarnings("ignore", "FactorAnalysis did not converge")
    model = functools.partial(FactorAnalysis, FACTORS, svd_method="lapack", max_iter=10_000)
    start = model(tol=1e-8).fit(x).noise_variance_
    return lambda: [model(tol=tol, noise_variance_init=start).fit(x[rows]).get_covariance() for rows in resamples]


def contenders(ours, peer, *tolerances):
    """At the first tolerance the peer comes close to our quality. The last is its default, which stops short."""
    return {"fnunsup": ours} | {f"scikit-learn tol={tol:g}": functools.partial(peer, tol=tol) for tol in tolerances}


WORKS = [Work("fastica", 60_000, load_images, contenders(our_ica, scikit_learn_ica, ICA_TOL, 1e-4), contrast, 1e-2)]
if "FNUNSUP_DATA" in os.environ:  # the table is not ours to ship
    BOOTSTRAPS = contenders(our_bootstrap, scikit_learn_bootstrap, 1e-5, 1e-2)
    WORKS.append(Work("factor-bootstrap", 200, load_pupils, BOOTSTRAPS, log_likelihood, 1e-4))
