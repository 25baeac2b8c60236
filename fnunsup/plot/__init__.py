"""Figures. They need matplotlib, which the `plot` extra installs, and each returns its Axes."""

from fnunsup.plot.experiments import curves, differences, sensitivity
from fnunsup.plot.pictures import images

__all__ = ["curves", "differences", "images", "sensitivity"]
