"""PCA and non-negative matrix factorisation."""

import warnings
from functools import partial

import harness
import numpy as np

from works import Work

COMPONENTS = 50
PARTS, SEEDS = 16, 16


def our_pca(x):
    from fnunsup.models import pca

    return lambda: pca.fit(x, COMPONENTS).components.numpy()


def their_pca(solver, x):
    from sklearn.decomposition import PCA

    return lambda: PCA(COMPONENTS, svd_solver=solver, random_state=0).fit(x).components_


def variance_kept(x, components):
    return (x @ components.T.astype(x.dtype)).var(0, ddof=1, dtype=np.float64).sum()


def digits_and_starts(rows):
    """The starts are drawn as scikit-learn's "random" ones are."""
    from sklearn.datasets import load_digits

    x, generator = (load_digits().data[:rows] / 16).astype(np.float32), np.random.default_rng(0)

    def draw(*shape):
        return np.abs(generator.standard_normal(shape, np.float32)) * np.sqrt(x.mean() / PARTS)

    return x, [(draw(len(x), PARTS), draw(PARTS, x.shape[1])) for _ in range(SEEDS)]


def our_nmf(steps, loaded):
    import torch

    import fnunsup as fu
    from fnunsup.models import nmf

    x, starts = loaded
    params = [nmf.Params(*map(torch.from_numpy, start)) for start in starts]

    def run():
        options = {"seeds": SEEDS, "steps": steps, "params": lambda config: params[config["seed"]], "progress": False}
        runs = fu.sweep(lambda: nmf.algorithm(PARTS), x, **options)
        return [[factor.numpy() for factor in run.params] for run in runs]

    return run


def their_nmf(steps, loaded):
    from sklearn.decomposition import non_negative_factorization
    from sklearn.exceptions import ConvergenceWarning

    warnings.simplefilter("ignore", ConvergenceWarning)
    x, starts = loaded
    solve = partial(non_negative_factorization, x, n_components=PARTS, init="custom", solver="cd", max_iter=steps)
    return lambda: [solve(w.copy(), h.copy())[:2] for w, h in starts]


def mean_loss(loaded, factors):
    return np.mean([0.5 * np.square(loaded[0] - w.astype(np.float64) @ h).sum() for w, h in factors])


def nmf_work(name, ours, theirs):
    """The solvers differ, so the step counts do: ours is the first multiple of ten with as low a mean loss."""
    contenders = {"fnunsup": partial(our_nmf, ours), "scikit-learn": partial(their_nmf, theirs)}
    # From one start the two can reach different local minima, which shows in the mean of 16.
    return Work(name, 1797, digits_and_starts, contenders, mean_loss, tolerance=0.02)


WORKS = [
    Work(
        "pca",
        60_000,
        harness.fashion_images,
        {
            "fnunsup": our_pca,
            "scikit-learn covariance": partial(their_pca, "covariance_eigh"),
            "scikit-learn randomized": partial(their_pca, "randomized"),
        },
        variance_kept,
        tolerance=1e-3,  # the randomised solver is approximate
    ),
    nmf_work("nmf", ours=70, theirs=200),  # their default limit, which ends most runs early
    nmf_work("nmf-converged", ours=90, theirs=1000),  # their default tolerance ends the runs
]
