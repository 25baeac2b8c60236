"""Statistics over seeds, tables of them, and how good an estimator is and can be."""

from fnunsup.stats.information import cramer_rao, fisher_information
from fnunsup.stats.intervals import Estimate, estimate, interquartile_mean, mean, median
from fnunsup.stats.pairs import Comparison, paired
from fnunsup.stats.simulation import Quality, estimator_quality
from fnunsup.stats.tables import to_csv, to_latex, to_markdown

__all__ = [
    "Comparison",
    "Estimate",
    "Quality",
    "cramer_rao",
    "estimate",
    "estimator_quality",
    "fisher_information",
    "interquartile_mean",
    "mean",
    "median",
    "paired",
    "to_csv",
    "to_latex",
    "to_markdown",
]
