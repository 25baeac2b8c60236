"""Statistics over seeds."""

from fnunsup.stats.intervals import Estimate, mean

__all__ = ["Estimate", "mean"]
