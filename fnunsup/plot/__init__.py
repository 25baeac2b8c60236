"""Figures. They need matplotlib, which the `plot` extra installs, and each returns its Axes."""

from fnunsup.plot.clustering import dendrogram, k_comparison, k_distances
from fnunsup.plot.experiments import curves, differences, sensitivity
from fnunsup.plot.heat_maps import biclusters, heat_map
from fnunsup.plot.maps import u_matrix
from fnunsup.plot.pictures import images

__all__ = [
    "biclusters",
    "curves",
    "dendrogram",
    "differences",
    "heat_map",
    "images",
    "k_comparison",
    "k_distances",
    "sensitivity",
    "u_matrix",
]
