"""UMAP of all of Fashion-MNIST, by us and by umap-learn, each at its defaults and with all threads.

Every contender has a process of its own, and first maps a part of the rows. So umap-learn has compiled its code, and we
hold no graph of the timed rows. umap-learn is timed once in full, and once with the neighbours of that call given as
`precomputed_knn`. Its times for 8 seeds are worked out from those: as 8 full calls, and as one with 7 of the other.
Trustworthiness is that of one random sample of the rows, at 15 neighbours. Without umap-learn, only we are timed.
"""

import importlib.util
import warnings
from functools import partial

import harness
import numpy as np
import torch

import fnunsup as fu
from fnunsup.models import umap

SEEDS, SAMPLE = 8, 5_000
WARM_ROWS = 15_000  # with 4,200, umap-learn leaves a part of its search to be compiled in the timed call


def images(rows):
    return torch.cat([part.x for part in fu.data.fashion_mnist(harness.FASHION)]).flatten(1)[:rows]


def ours(rows, device):
    x = images(rows).to(device)
    umap.fit(fu.random.key(0), x[: min(WARM_ROWS, rows // 2)], steps=2)

    def embed(seeds):
        if seeds == 1:
            return [umap.fit(fu.random.key(0), x).embedding.cpu().numpy()]
        runs = fu.sweep(umap.algorithm, x, seeds=seeds, steps=200, progress=False)
        return [run.params.embedding.cpu().numpy() for run in runs]

    return embed


def peer(rows):
    from umap import UMAP

    warnings.filterwarnings("ignore", "compatibility_layout|precomputed_knn")
    x, neighbors = images(rows).numpy(), []
    # The search is approximate anyway from 4,096 rows, and only then does a model keep its neighbours.
    model = partial(UMAP, force_approximation_algorithm=True)
    first = x[: min(WARM_ROWS, rows // 2)]
    warm = model(n_epochs=12).fit(first)
    model(n_epochs=12, precomputed_knn=(warm._knn_indices, warm._knn_dists)).fit(first)

    def embed(reuse):
        fitted = (model(precomputed_knn=tuple(neighbors)) if reuse else model()).fit(x)
        neighbors[:] = fitted._knn_indices, fitted._knn_dists
        return [fitted.embedding_]

    return embed


def main():
    parser = harness.make_parser(__doc__, "umap", quick="300 rows, and no umap-learn, which takes minutes to compile")
    parser.add_argument("--rows", type=int, help="by default all 70,000; it also brings umap-learn into a trial run")
    args = parser.parse_args()
    rows, metrics = args.rows or (300 if args.quick else 70_000), {}
    sample = fu.random.permutation(fu.random.key(0), rows)[:SAMPLE]
    x = images(rows)[sample]

    def note(name, timing):
        scores = [float(fu.metrics.trustworthiness(x, y[sample.numpy()], 15)) for y in timing.result]
        own = {"seconds": timing.seconds, "peak_mb": timing.peak_mb, "trustworthiness": np.mean(scores)}
        metrics.update({f"{name}/{measure}": value for measure, value in own.items()})
        shown = f"{np.mean(scores):.4f}" + f", from {min(scores):.4f} to {max(scores):.4f}" * (len(scores) > 1)
        print(f"{name:32}{timing.seconds:7.1f} s {timing.peak_mb:7.0f} MB   trustworthiness {shown}", flush=True)
        return timing.seconds

    def timed(name, seeds):
        with harness.workers({name: partial(ours, rows, args.device)}) as call:
            return note(name, call(name, seeds))

    one, many = timed("fnunsup", 1), timed(f"fnunsup, {SEEDS} seeds", SEEDS)
    if importlib.util.find_spec("umap") and (args.rows or not args.quick):
        with harness.workers({"peer": partial(peer, rows)}) as call:
            full = note("umap-learn", call("peer", False))
            reusing = note("umap-learn, given the neighbours", call("peer", True))
        speedups = {
            "one seed": full / one,
            f"{SEEDS} seeds, over {SEEDS} times one call": SEEDS * full / many,
            f"{SEEDS} seeds, over one call and {SEEDS - 1} given the neighbours": (full + (SEEDS - 1) * reusing) / many,
        }
        for name, speedup in speedups.items():
            metrics[f"speedup/{name}"] = speedup
            print(f"{speedup:5.1f} times as fast for {name}")
    harness.write_metrics(args.out, metrics)


if __name__ == "__main__":
    main()
