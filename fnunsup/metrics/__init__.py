"""Measures of data, clusterings and components, as functions of arrays."""

from fnunsup.metrics.agreement import adjusted_rand, matched_accuracy, normalized_mutual_info
from fnunsup.metrics.alignment import Alignment, align_components, align_labels
from fnunsup.metrics.distances import pairwise_distances
from fnunsup.metrics.separation import calinski_harabasz, davies_bouldin, silhouette, within_squares

__all__ = [
    "Alignment",
    "adjusted_rand",
    "align_components",
    "align_labels",
    "calinski_harabasz",
    "davies_bouldin",
    "matched_accuracy",
    "normalized_mutual_info",
    "pairwise_distances",
    "silhouette",
    "within_squares",
]
