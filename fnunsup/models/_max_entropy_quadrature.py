"""Nodes for integrating a density on an interval, in whatever units.

The interval is mapped to the whole line, y, by a logarithm at each finite end. The nodes are evenly
spaced in asinh((y − center) / scale), so they resolve the bulk, long tails and a pole at an end.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

CELLS = 4096
_EDGE = 700.0  # in y, which is as near to a finite end as nodes go


class Window(NamedTuple):
    """The stretch of y that has nodes, and where they are densest."""

    start: Tensor
    end: Tensor
    center: Tensor
    scale: Tensor


class Interval(NamedTuple):
    low: float
    high: float

    @property
    def bounded(self) -> bool:
        return math.isfinite(self.low) and math.isfinite(self.high)

    def survey(self, device: torch.device | None) -> Window:
        """A window that covers a bounded interval, or else every order of magnitude, thinly."""
        whole_line = math.isinf(self.low) and math.isinf(self.high)
        numbers = (-1e30, 1e30, 0, 1e-30) if whole_line else (-_EDGE, _EDGE if self.bounded else 70, 0, 1)
        return Window(*torch.tensor(numbers, dtype=torch.float64, device=device))

    def around(self, positions: Tensor) -> Window:
        """A window on the part of the survey that is at these `positions`."""
        survey = self.survey(positions.device)
        y = _line(survey, positions)[0] if len(positions) else survey.center[None]
        center = y.quantile(0.5)
        if self.bounded:
            return survey._replace(center=center)
        if math.isfinite(self.low) or math.isfinite(self.high):
            return survey._replace(center=center, end=y.max() + math.log(4))
        spread = float((y - center).abs().max()) or 1.0
        return Window(center - 4 * spread, center + 4 * spread, center, center.new_tensor(spread / 10))

    def widened(self, window: Window, factor: float) -> Window:
        """With each infinite end `factor` times as far away."""
        start, end, center, _ = window
        if math.isfinite(self.low) or math.isfinite(self.high):
            return window._replace(end=end + math.log(factor))
        return window._replace(start=center + factor * (start - center), end=center + factor * (end - center))

    def place(self, window: Window, position: Tensor) -> tuple[Tensor, Tensor]:
        """The x at each `position` from 0 to 1 across the window, and log |dx / dposition|."""
        y, log_slope = _line(window, position)
        low, high = self
        if self.bounded:
            x = torch.where(y < 0, low + (high - low) * y.sigmoid(), high - (high - low) * (-y).sigmoid())
            return x, log_slope + math.log(high - low) - y.abs() - 2 * (-y.abs()).exp().log1p()
        if math.isfinite(low) or math.isfinite(high):
            return low + y.exp() if math.isfinite(low) else high - y.exp(), log_slope + y
        return y, log_slope

    def nodes(self, window: Window, cells: int = CELLS) -> tuple[Tensor, Tensor]:
        """The middle of each cell, and the logarithm of its width."""
        position = (torch.arange(cells, dtype=torch.float64, device=window.start.device) + 0.5) / cells
        x, log_slope = self.place(window, position)
        return x, log_slope - math.log(cells)


def focused(window: Window, mass: Tensor) -> Window:
    """With the nodes densest between the quartiles of a distribution that has this `mass` in the window's cells."""
    cells = torch.searchsorted(mass.cumsum(0), mass.new_tensor([0.25, 0.5, 0.75]))
    lower, center, upper = _line(window, (cells + mass.new_tensor([0, 0.5, 1])) / len(mass))[0]
    return window._replace(center=center, scale=upper - lower)


def _line(window: Window, position: Tensor) -> tuple[Tensor, Tensor]:
    start, end, center, scale = window
    first, last = ((start - center) / scale).asinh(), ((end - center) / scale).asinh()
    u = first + (last - first) * position
    return center + scale * u.sinh(), (scale * (last - first) * u.cosh()).log()
