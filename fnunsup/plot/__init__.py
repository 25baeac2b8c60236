"""Figures. They need matplotlib, which the `plot` extra installs, and each returns its Axes."""

from fnunsup.plot._style import COLORS
from fnunsup.plot.clustering import dendrogram, k_comparison, k_distances
from fnunsup.plot.embeddings import embedding, neighbor_agreement, u_matrix
from fnunsup.plot.experiments import curves, differences, sensitivity
from fnunsup.plot.heat_maps import biclusters, heat_map
from fnunsup.plot.pictures import images, nearest_images
from fnunsup.plot.probes import accuracies, label_curves
from fnunsup.plot.projections import biplot, scree
from fnunsup.plot.searches import search
from fnunsup.plot.timelines import timeline

__all__ = [
    "COLORS",
    "accuracies",
    "biclusters",
    "biplot",
    "curves",
    "dendrogram",
    "differences",
    "embedding",
    "heat_map",
    "images",
    "k_comparison",
    "k_distances",
    "label_curves",
    "nearest_images",
    "neighbor_agreement",
    "scree",
    "search",
    "sensitivity",
    "timeline",
    "u_matrix",
]
