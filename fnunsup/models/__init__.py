"""A module for each method: its `Params`, pure functions of them, and its `algorithm`."""

from fnunsup.models import gan, gmm, kmeans, likelihood, max_entropy, vae

__all__ = ["gan", "gmm", "kmeans", "likelihood", "max_entropy", "vae"]
