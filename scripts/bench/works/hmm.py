"""A Gaussian hidden Markov model on one sequence: 4 states, 8 restarts of 20 steps from the same starts."""

import warnings
from functools import partial

import numpy as np

from works import Work

STATES, RESTARTS, STEPS = 4, 8, 20


def load(rows, features):
    """States that overlap, so that EM is still moving at its last step. Covariances are diagonal."""
    rng = np.random.default_rng(0)
    means = np.arange(STATES)[:, None] * 1.5 / features + 0.3 * rng.normal(size=(STATES, features))
    states = np.cumsum((rng.random(rows) < 0.05) * rng.integers(1, STATES, size=rows)) % STATES
    x = means[states] + rng.normal(size=(rows, features))
    chain = np.full(STATES, 1 / STATES), 0.5 * np.eye(STATES) + 0.5 / STATES
    return x, [(*chain, x[rng.integers(rows, size=STATES)], np.ones((STATES, features))) for _ in range(RESTARTS)]


def ours(loaded):
    import fnunsup as fu
    from fnunsup.models import hmm

    x, starts = loaded
    init = [hmm.Params(initial, transitions, hmm.Gaussian(*gaussian)) for initial, transitions, *gaussian in starts]
    warnings.filterwarnings("ignore", "not converged")

    def run():
        params = hmm.fit(fu.random.key(0), x, STATES, covariance="diagonal", init=init, steps=STEPS, tol=0)
        return [leaf.numpy() for leaf in fu.tree.leaves(params)]

    return run


def peer_at(params):
    from hmmlearn.hmm import GaussianHMM

    model = GaussianHMM(
        STATES, "diag", covars_prior=0, n_iter=STEPS, tol=-np.inf, init_params="", implementation="scaling"
    )
    model.startprob_, model.transmat_, model.means_, model.covars_ = (leaf.copy() for leaf in params)
    return model


def hmmlearn(loaded, threads=None):
    from threadpoolctl import threadpool_limits

    x, starts = loaded
    peer_at(starts[0])
    threadpool_limits(threads)

    def run():
        best = max((peer_at(start).fit(x) for start in starts), key=lambda model: model.monitor_.history[-1])
        return best.startprob_, best.transmat_, best.means_, best.covars_.diagonal(axis1=1, axis2=2)

    return run


def score(loaded, params):
    return peer_at(params).score(loaded[0]) / len(loaded[0])


CONTENDERS = {"fnunsup": ours, "hmmlearn": hmmlearn, "hmmlearn-1-thread": partial(hmmlearn, threads=1)}
WORKS = [
    Work("hmm", 100_000, partial(load, features=1), CONTENDERS, score),
    Work("hmm-4-features", 100_000, partial(load, features=4), CONTENDERS, score),
]
