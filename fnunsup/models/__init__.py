"""A module for each method: its `Params`, pure functions of them, and its `algorithm`."""

from fnunsup.models import agglomerative, boltzmann, dbscan, fabia, factor_analysis, gan, gmm, hmm, ica, kernel_pca, kmeans, likelihood, markov, max_entropy, nmf, pca, projection_pursuit, random_projection, rbm, som, spectral_biclustering, vae

__all__ = ['agglomerative', 'boltzmann', 'dbscan', 'fabia', 'factor_analysis', 'gan', 'gmm', 'hmm', 'ica', 'kernel_pca', 'kmeans', 'likelihood', 'markov', 'max_entropy', 'nmf', 'pca', 'projection_pursuit', 'random_projection', 'rbm', 'som', 'spectral_biclustering', 'vae']
