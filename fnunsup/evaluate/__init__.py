"""Judgements that fit or call models."""

from fnunsup.evaluate.cards import model_card
from fnunsup.evaluate.choosing import KComparison, choose_k
from fnunsup.evaluate.clusterers import Clusterer
from fnunsup.evaluate.resampling import Stability, stability

__all__ = ["Clusterer", "KComparison", "Stability", "choose_k", "model_card", "stability"]
