"""Statistics over seeds, tables of them, and how good an estimator is and can be."""

from fnunsup.stats.estimators import Quality, cramer_rao, estimator_quality, fisher_information
from fnunsup.stats.intervals import Comparison, Estimate, estimate, interquartile_mean, mean, median, paired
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
