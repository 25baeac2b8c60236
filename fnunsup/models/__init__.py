"""A module for each method: its `Params`, pure functions of them, and its `algorithm`."""

from fnunsup.models import agglomerative, dbscan, gan, gmm, hmm, kmeans, likelihood, markov, max_entropy, vae

__all__ = ["agglomerative", "dbscan", "gan", "gmm", "hmm", "kmeans", "likelihood", "markov", "max_entropy", "vae"]
