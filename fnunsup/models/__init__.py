"""A module for each method: its `Params`, pure functions of them, and its `algorithm`."""

from fnunsup.models import (
    agglomerative,
    boltzmann,
    dbscan,
    fabia,
    gan,
    gmm,
    hmm,
    kmeans,
    likelihood,
    markov,
    max_entropy,
    rbm,
    som,
    spectral_biclustering,
    vae,
)

__all__ = [
    "agglomerative",
    "boltzmann",
    "dbscan",
    "fabia",
    "gan",
    "gmm",
    "hmm",
    "kmeans",
    "likelihood",
    "markov",
    "max_entropy",
    "rbm",
    "som",
    "spectral_biclustering",
    "vae",
]
