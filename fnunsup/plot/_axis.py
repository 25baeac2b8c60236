"""A hyperparameter along the x axis: linear, logarithmic or as categories."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from fnunsup.plot import _style
from fnunsup.train.results.labels import Labels

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class Axis:
    """`places` has the x of each of the values. Any that are not finite numbers make them all categories."""

    def __init__(self, labels: Labels, name: str, values: Sequence[Any]) -> None:
        cells = [labels.of(name, value) for value in values]
        self.name = name
        self.numeric = not any(isinstance(cell, str | bool) or not math.isfinite(cell) for cell in cells)
        order = {cell: i for i, cell in enumerate(dict.fromkeys(cells))}
        self.places = np.array(cells if self.numeric else [order[cell] for cell in cells], dtype=float)
        self._ticks = {place: labels.short(name, value) for place, value in zip(self.places, values, strict=True)}

    def label(self, ax: "Axes") -> None:
        if self.numeric and _geometric(np.unique(self.places)):
            ax.set_xscale("log")
        if not self.numeric or len(self._ticks) <= 8:
            texts = [f"{cell:.7g}" if self.numeric else _style.text(cell) for cell in self._ticks.values()]
            ax.set_xticks(list(self._ticks), texts)
            ax.set_xticks([], minor=True)
        ax.set_xlabel(_style.text(self.name))


def _geometric(values: np.ndarray) -> bool:
    """Whether sorted values lie more evenly on a logarithmic axis. Over a narrow range both axes look alike."""
    if len(values) < 3 or values[0] <= 0 or values[-1] < 4 * values[0]:
        return False
    even = np.linspace(0, 1, len(values))
    logarithmic, linear = (np.abs((x - x[0]) / (x[-1] - x[0]) - even).mean() for x in (np.log(values), values))
    return bool(logarithmic < linear)
