"""Default fits to TF-IDF matrices, beside scikit-learn's default fits: the time of each, and its quality.

One corpus is synthetic: 20,000 rows of about 100 words among 30,000, which follow Zipf's law within 50 topics. The
other is the paragraphs of text/shakespeare.txt, if FNUNSUP_DATA is set. The quality is computed from what each call
returns, by the same code for both.
"""

import functools
import os
import statistics
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import harness
import numpy as np
from scipy import sparse
from sklearn import cluster, decomposition
from sklearn.feature_extraction.text import TfidfTransformer, TfidfVectorizer

import fnunsup as fu
from fnunsup.models import kmeans, nmf, pca


class Method(NamedTuple):
    ours: Callable[[Any, int], Any]  # (x, k) -> arrays
    theirs: Callable[[Any, int], Any]
    quality: Callable[[Any, Any], float]  # (x, those arrays)
    label: str
    sizes: dict[str, list[int]]  # the values of k for each corpus


def shakespeare():
    text = (Path(os.environ["FNUNSUP_DATA"]) / "text" / "shakespeare.txt").read_text()
    return TfidfVectorizer().fit_transform(text.split("\n\n"))


def zipf(rows=20_000, words=30_000, topics=50, length=130):
    """Half of a row's words are common to all rows, and the others come from its three topics."""
    rng = np.random.default_rng(0)

    def draw(count, shape, head=1):
        odds = 1 / np.arange(head, count + head)
        return rng.choice(count, shape, p=odds / odds.sum())

    rankings = np.stack([np.arange(words), *(rng.permutation(words) for _ in range(topics))])
    own = np.c_[np.zeros(rows, int), 1 + draw(topics, (rows, 3), head=5)]
    sources = np.take_along_axis(own, rng.choice(4, (rows, length), p=[0.5, 0.3, 0.13, 0.07]), 1)
    places = np.arange(rows).repeat(length), rankings[sources, draw(words, (rows, length))].ravel()
    return TfidfTransformer().fit_transform(sparse.csr_matrix((np.ones(rows * length), places), (rows, words)))


CORPORA = {"shakespeare": shakespeare, "zipf": zipf, "small": functools.partial(zipf, 1000, 1500, 10, 40)}


def variance(x, components):
    return (x @ components.T).var(0, ddof=1).sum()


def squares(x, components):
    return np.square(x @ components.T).sum()


def inertia(x, centers):
    return x.multiply(x).sum() + (np.square(centers).sum(1) - 2 * (x @ centers.T)).min(1).sum()


def clustering(n_init, sizes):
    """The default fit, which has 10 restarts, beside scikit-learn's with `n_init` of them. Its own default is 1."""
    return Method(
        lambda x, k: arrays(kmeans.fit(fu.random.key(0), x, k).centers)[0],
        lambda x, k: cluster.KMeans(k, n_init=n_init, random_state=0).fit(x).cluster_centers_,
        inertia,
        "J ↓",
        sizes,
    )


def squared_error(x, factors):
    w, h = factors
    return 0.5 * (x.multiply(x).sum() + ((w.T @ w) * (h @ h.T)).sum()) - (w * (x @ h.T)).sum()


def divergence(x, factors):
    """The model gets scikit-learn's floor, since the peer sets small entries to zero."""
    (w, h), x = factors, x.tocoo()
    model = sum(codes[x.row] * component[x.col] for codes, component in zip(w.T, h, strict=True))
    return x.data @ (np.log(x.data / model.clip(np.finfo(np.float32).eps)) - 1) + w.sum(0) @ h.sum(1)


def factorization(loss, quality, sizes, **peer):
    def theirs(x, k):
        model = decomposition.NMF(k, random_state=0, **peer)
        return model.fit_transform(x), model.components_

    return Method(lambda x, k: arrays(*nmf.fit(fu.random.key(0), x, k, loss=loss)), theirs, quality, "loss ↓", sizes)


def arrays(*tensors):
    return [own.numpy(force=True) for own in tensors]


EVERY_SIZE = {"shakespeare": [10, 30, 100], "zipf": [10, 30, 100]}
METHODS = {
    "pca": Method(
        lambda x, k: arrays(pca.fit(x, k).components)[0],
        lambda x, k: decomposition.PCA(k, random_state=0).fit(x).components_,
        variance,
        "variance ↑",
        EVERY_SIZE,
    ),
    "lsa": Method(
        lambda x, k: arrays(pca.fit(x, k, center=False).components)[0],
        lambda x, k: decomposition.TruncatedSVD(k, random_state=0).fit(x).components_,
        squares,
        "squares ↑",
        EVERY_SIZE,
    ),
    "nmf": factorization("frobenius", squared_error, {"shakespeare": [10, 30, 100], "zipf": [10, 30]}),
    "nmf-kl": factorization("kl", divergence, {"shakespeare": [10, 30], "zipf": [10]}, solver="mu", beta_loss=1),
    "kmeans": clustering(10, {"shakespeare": [10, 30, 100], "zipf": [10]}),  # beyond that, the peer takes minutes
    "kmeans-once": clustering(1, {"shakespeare": [10, 100], "zipf": [10, 100]}),
}


def contender(side, corpus, device):
    warnings.simplefilter("ignore")  # scikit-learn's defaults often run out of steps
    x = CORPORA[corpus]()
    if side == "ours" and device != "cpu":
        x = fu.data.sparse.as_csr(x).to(device)
    return lambda name, k: getattr(METHODS[name], side)(x, k)


def measure(call, x, name, k):
    """Each side's median time and quality. Calls that are short get a first turn that does not count, and five more."""
    turns = [{side: call(side, name, k) for side in ("ours", "theirs")}]
    if (longest := max(own.seconds for own in turns[0].values())) < 2:
        turns = [{side: call(side, name, k) for side in turns[0]} for _ in range(5 if longest < 0.5 else 1)]
    times = {f"{side}_s": statistics.median(turn[side].seconds for turn in turns) for side in turns[0]}
    return times | {f"{side}_quality": float(METHODS[name].quality(x, own.result)) for side, own in turns[0].items()}


if __name__ == "__main__":
    parser = harness.make_parser(__doc__, "sparse", quick="one small corpus, and one k")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS), help="default: all")
    args, metrics = parser.parse_args(), {}
    print(f"{'':32}{'seconds':>9}{'peer':>9}{'speed-up':>9}{'quality':>14}{'peer':>14}")
    for corpus in ["small"] if args.quick else ["shakespeare"] * ("FNUNSUP_DATA" in os.environ) + ["zipf"]:
        x = CORPORA[corpus]()
        sides = {side: functools.partial(contender, side, corpus, args.device) for side in ("ours", "theirs")}
        with harness.workers(sides) as call:
            for name in args.methods:
                for k in [5] if args.quick else METHODS[name].sizes[corpus]:
                    row = measure(call, x, name, k)
                    metrics |= {f"{corpus}/{name}/{k}/{key}": value for key, value in row.items()}
                    ours, theirs, *qualities = row.values()
                    figures = f"{ours:9.3f}{theirs:9.3f}{theirs / ours:9.2f}" + "".join(f"{q:14.8g}" for q in qualities)
                    print(f"{corpus:12}{name:14}k={k:<4}{figures}  {METHODS[name].label}", flush=True)
    harness.write_metrics(args.out, metrics)
