"""Fit normal rows and score as many new ones, by nearest neighbours and the local outlier factor, beside scikit-learn.

Both sides standardise the rows and may use all cores, and their scores must agree. The default method has no peer.
"""

import harness
import numpy as np
import torch
from sklearn.neighbors import LocalOutlierFactor, NearestNeighbors
from sklearn.preprocessing import StandardScaler

import fnunsup as fu
from fnunsup.anomaly import outliers

# Rows, columns, and the dimensions that the rows fill.
SHAPES = [(100_000, 3, 3), (30_000, 6, 6), (10_000, 10, 10), (50_000, 10, 3), (20_000, 30, 30), (2_000, 1_500, 20)]


def ours():
    def run(method, x, new, device):
        x, new = (torch.as_tensor(own, device=device) for own in (x, new))
        return outliers.score(outliers.fit(fu.random.key(0), x, method=method), new).cpu().numpy()

    return run


def peer():
    def run(method, x, new, device):
        scaler = StandardScaler()
        x, new = scaler.fit_transform(x), scaler.transform(new)
        if method == "knn":
            return NearestNeighbors(n_neighbors=5, n_jobs=-1).fit(x).kneighbors(new)[0][:, -1]
        return -LocalOutlierFactor(novelty=True, n_jobs=-1).fit(x).score_samples(new)

    return run


def main():
    args = harness.make_parser(__doc__, "outliers", quick="a hundredth of the rows, once").parse_args()
    rng, metrics = np.random.default_rng(0), {}
    with harness.workers({"ours": ours, "scikit-learn": peer}) as call:
        for rows, columns, filled in SHAPES:
            rows //= 100 if args.quick else 1
            x = rng.normal(size=(2, rows, columns))
            if filled < columns:
                x = x[..., :filled] @ rng.normal(size=(filled, columns)) + 0.01 * x
            for method in "knn", "lof", "combined":
                sides = ["ours"] if method == "combined" else ["ours", "scikit-learn"]
                turns = [[call(side, method, *x, args.device) for side in sides] for _ in range(1 if args.quick else 3)]
                np.testing.assert_allclose(turns[0][0].result, turns[0][-1].result, rtol=1e-6)
                best = {side: min(turn[i].seconds for turn in turns) for i, side in enumerate(sides)}
                print(f"{rows:7,} × {columns:<5,} {method:9}", *(f"{side} {time:.3f} s" for side, time in best.items()))
                metrics |= {f"{rows}x{columns}/{method}/{side}_s": time for side, time in best.items()}
    harness.write_metrics(args.out, metrics)


if __name__ == "__main__":
    main()
