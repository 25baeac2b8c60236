"""Judgements that fit or call models."""

from fnunsup.evaluate.breakdowns import by_subgroup, robustness, sensitive_probe
from fnunsup.evaluate.cards import model_card
from fnunsup.evaluate.choosing import KComparison, choose_k
from fnunsup.evaluate.clusterers import Clusterer
from fnunsup.evaluate.extraction import features
from fnunsup.evaluate.few_labels import label_curve, stratified_rows
from fnunsup.evaluate.fine_tuning import FineTuned, fine_tune
from fnunsup.evaluate.linear import LinearProbe, linear_probe
from fnunsup.evaluate.linear import Params as LinearParams
from fnunsup.evaluate.memorizing import Memorization, memorization
from fnunsup.evaluate.neighbors import NeighborProbe, knn_probe
from fnunsup.evaluate.neighbors import Params as NeighborParams
from fnunsup.evaluate.resampling import Stability, stability
from fnunsup.evaluate.samples import SampleScores, judge_samples, utility

__all__ = [
    "Clusterer",
    "FineTuned",
    "KComparison",
    "LinearParams",
    "LinearProbe",
    "Memorization",
    "NeighborParams",
    "NeighborProbe",
    "SampleScores",
    "Stability",
    "by_subgroup",
    "choose_k",
    "features",
    "fine_tune",
    "judge_samples",
    "knn_probe",
    "label_curve",
    "linear_probe",
    "memorization",
    "model_card",
    "robustness",
    "sensitive_probe",
    "stability",
    "stratified_rows",
    "utility",
]
