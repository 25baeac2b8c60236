"""Measures of data, clusterings and components, as functions of arrays.

NaN or infinite input is an error. Under `vmap` or `grad`, as in a sweep, a measure gives NaN for that run alone.
The exceptions give indices or counts: `nearest_neighbors` and `neighbor_agreement` raise, and `mode_coverage` does so
for its `centers`.
"""

from fnunsup.metrics.agreement import adjusted_rand, matched_accuracy, normalized_mutual_info
from fnunsup.metrics.collapse import alignment, effective_rank, uniformity
from fnunsup.metrics.copying import copying_score, membership_auc
from fnunsup.metrics.distances import pairwise_distances
from fnunsup.metrics.distributions import frechet_distance, kernel_distance, mmd, sliced_wasserstein
from fnunsup.metrics.independence import amari_index, cumulants, mutual_information, negentropy
from fnunsup.metrics.matching import Matching, align_components, align_labels
from fnunsup.metrics.neighborhoods import continuity, nearest_neighbors, neighbor_agreement, trustworthiness
from fnunsup.metrics.retrieval import Recall, recall_at_k
from fnunsup.metrics.separation import calinski_harabasz, davies_bouldin, silhouette, within_squares
from fnunsup.metrics.similarity import Recurrence, feature_recurrence, linear_cka
from fnunsup.metrics.support import ModeCoverage, Support, mode_coverage, precision_recall

__all__ = [
    "Matching",
    "ModeCoverage",
    "Recall",
    "Recurrence",
    "Support",
    "adjusted_rand",
    "align_components",
    "align_labels",
    "alignment",
    "amari_index",
    "calinski_harabasz",
    "continuity",
    "copying_score",
    "cumulants",
    "davies_bouldin",
    "effective_rank",
    "feature_recurrence",
    "frechet_distance",
    "kernel_distance",
    "linear_cka",
    "matched_accuracy",
    "membership_auc",
    "mmd",
    "mode_coverage",
    "mutual_information",
    "nearest_neighbors",
    "negentropy",
    "neighbor_agreement",
    "normalized_mutual_info",
    "pairwise_distances",
    "precision_recall",
    "recall_at_k",
    "silhouette",
    "sliced_wasserstein",
    "trustworthiness",
    "uniformity",
    "within_squares",
]
