"""Anomaly detection on sensors: scores, thresholds, alarms and events, their review, and measures of them."""

from fnunsup.anomaly import calibration, monitor, outliers, residuals, review, thresholds
from fnunsup.anomaly.alarming import alarms, events, sustained
from fnunsup.anomaly.measures import eventwise, pointwise
from fnunsup.anomaly.scoring import Scores, at_rows, mixture, q_residual, reconstruction, t_squared
from fnunsup.anomaly.selection import Choice, choose, choose_on_others
from fnunsup.anomaly.staleness import Drift, drift

__all__ = [
    "Choice",
    "Drift",
    "Scores",
    "alarms",
    "at_rows",
    "calibration",
    "choose",
    "choose_on_others",
    "drift",
    "events",
    "eventwise",
    "mixture",
    "monitor",
    "outliers",
    "pointwise",
    "q_residual",
    "reconstruction",
    "residuals",
    "review",
    "sustained",
    "t_squared",
    "thresholds",
]
