"""Figures. They need matplotlib, which the `plot` extra installs, and each returns its Axes."""

from fnunsup.plot.clustering import dendrogram, k_comparison, k_distances
from fnunsup.plot.experiments import curves, differences, sensitivity
from fnunsup.plot.pictures import images

__all__ = ["curves", "dendrogram", "differences", "images", "k_comparison", "k_distances", "sensitivity"]
