"""A module for each method: its `Params`, pure functions of them, and its `algorithm`."""

from fnunsup.models import gan, gmm, kmeans, vae

__all__ = ["gan", "gmm", "kmeans", "vae"]
