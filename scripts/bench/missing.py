"""A Gaussian mixture on rows with a fifth of their values missing at random.

scikit-learn's mixture refuses NaN, so it fits rows that are filled with the columns' means, or by its IterativeImputer.
All take ten restarts. The error is that of the filled values, and the likelihood that of the complete rows.
"""

from functools import partial

import harness
import numpy as np

SHAPES = (50_000, 20, 5), (5_000, 100, 3)  # rows, features and clusters


def table(rows, features, k):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(k, features))[np.arange(rows) % k] + rng.normal(size=(rows, features))
    x += 0.5 * rng.normal(size=(rows, 3)) @ rng.normal(size=(3, features))
    return x, np.where(rng.random(x.shape) < 0.2, np.nan, x)


def ours(device):
    import torch

    import fnunsup as fu
    from fnunsup.models import gmm

    def run(x, gappy, k):
        x, gappy = (torch.as_tensor(own, device=device) for own in (x, gappy))
        params = gmm.fit(fu.random.key(0), gappy, k)
        return gmm.impute(params, gappy).cpu().numpy(), float(gmm.log_prob(params, x).mean())

    return run


def peer(iterative):
    from sklearn.experimental import enable_iterative_imputer  # noqa: F401
    from sklearn.impute import IterativeImputer, SimpleImputer
    from sklearn.mixture import GaussianMixture

    def run(x, gappy, k):
        filled = (IterativeImputer() if iterative else SimpleImputer()).fit_transform(gappy)
        return filled, GaussianMixture(k, n_init=10, random_state=0).fit(filled).score(x)

    return run


def main():
    args = harness.make_parser(__doc__, "missing", quick="one small table").parse_args()
    contenders = {"ours": partial(ours, args.device), "means": partial(peer, False), "iterative": partial(peer, True)}
    metrics, small = {}, (300, 4, 2)
    with harness.workers(contenders) as call:
        for name in contenders:
            call(name, *table(*small), small[2])  # to warm up
            for rows, features, k in [small] if args.quick else SHAPES:
                x, gappy = table(rows, features, k)
                seconds, (filled, likelihood), peak = call(name, x, gappy, k)
                error = float(np.square(filled - x)[np.isnan(gappy)].mean() ** 0.5)
                found = {"seconds": seconds, "mb": peak, "error": error, "log_likelihood": likelihood}
                metrics |= {f"{rows}x{features}/{figure}/{name}": value for figure, value in found.items()}
    for name, value in sorted(metrics.items()):
        print(f"{name:40}{value:10.3f}")
    harness.write_metrics(args.out, metrics)


if __name__ == "__main__":
    main()
