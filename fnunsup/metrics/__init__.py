"""Measures of data, clusterings and components, as functions of arrays."""

from fnunsup.metrics.agreement import adjusted_rand, matched_accuracy, normalized_mutual_info
from fnunsup.metrics.distances import pairwise_distances
from fnunsup.metrics.independence import amari_index, cumulants, mutual_information, negentropy
from fnunsup.metrics.matching import Alignment, align_components, align_labels
from fnunsup.metrics.neighborhoods import continuity, nearest_neighbors, trustworthiness
from fnunsup.metrics.separation import calinski_harabasz, davies_bouldin, silhouette, within_squares

__all__ = [
    "Alignment",
    "adjusted_rand",
    "align_components",
    "align_labels",
    "amari_index",
    "calinski_harabasz",
    "continuity",
    "cumulants",
    "davies_bouldin",
    "matched_accuracy",
    "mutual_information",
    "nearest_neighbors",
    "negentropy",
    "normalized_mutual_info",
    "pairwise_distances",
    "silhouette",
    "trustworthiness",
    "within_squares",
]
