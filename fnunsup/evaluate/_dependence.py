"""How far consecutive rows are alike, beyond what their classes explain."""

import math

import torch
from torch import Tensor

from fnunsup._numerics import sum_by

_NEGLIGIBLE = 0.05  # a correlation between rows
_FADING = 1.15  # how much more related rows differ at a dozen places apart than side by side, at least
# Contrasts of four consecutive values, with the same distribution if those are in random order.
_SLOPE, _ZIGZAG = (-3, -1, 1, 3), (-1, 3, -3, 1)
_GRADUAL = 0.68  # share of places with the larger slope. Independent rows have 1/2, and a random walk 3/4 or more.


def residuals(z: Tensor, codes: Tensor) -> Tensor:
    """The rows of `z` less the means of their classes."""
    counts = codes.bincount()
    return z - (sum_by(codes, z, len(counts)) / counts[:, None])[codes]


def autocorrelations(z: Tensor) -> Tensor:
    """Of centred rows, from lag 1 for as long as they are significant. Independent rows have none.

    They end at the first lag that is followed by as many without a significant one, and by five at least.
    """
    if not z.any():
        return z.new_zeros(0)
    z = z / z.norm()
    power = sum(torch.fft.rfft(column, 2 * len(z)).abs().square() for column in z.T)
    correlations = torch.fft.irfft(power, 2 * len(z))[1 : len(z)]
    error = (z.T @ z).norm() / math.sqrt(len(z))  # of a correlation between independent rows
    last = 0
    for lag in ((correlations > max(_NEGLIGIBLE, 4 * float(error))).nonzero()[:, 0] + 1).tolist():
        if lag > last + max(5, last):
            break
        last = lag
    return correlations[:last]


def reach(z: Tensor) -> int:
    """How many of the centred rows on each side of one give it away.

    Rows that are merely sorted into groups are correlated too, but a row is no nearer to its neighbours than to the
    rest of its group. They differ from overlapping windows by changing in a few jumps, and have a reach of 0.
    """
    if not (lags := len(autocorrelations(z))):
        return 0
    for width in 1, 2, 4, 8:  # the sum of a few rows shows a drift that their noise hides
        # What jumps alone can give: many among small groups, or else one in every `lags` rows.
        by_jumps = 0.6 if width == 1 else max(0.7, 0.5 + (2 * width - 1) / lags)
        if _gradual_share(z, width) > max(_GRADUAL, by_jumps + 2 * math.sqrt(width / len(z))):
            while width < lags and _gradual_share(z, width) > _GRADUAL:
                width *= 2
            return 2 * min(2 * width, lags)  # centring and noise hide the longer lags
    return 0


def rows_per_draw(values: Tensor, codes: Tensor) -> float:
    """How many consecutive `values` tell as much about their mean as one independent draw.

    A correlation that does not fade from the first lag on comes from rows that are sorted into groups.
    """
    correlations = autocorrelations(residuals(values.double()[:, None], codes))
    if len(correlations) > 8 and 1 - correlations[8:16].mean() < _FADING * (1 - correlations[:2].mean()):
        return 1.0
    return max(1.0, 1 + 2 * float(correlations.sum()))


def _gradual_share(z: Tensor, width: int) -> float:
    """Of the places where four consecutive sums of `width` rows slope more than they zigzag. Ties count half."""
    if len(z) < 4 * width:
        return 1.0
    sums = z.unfold(0, width, max(1, width // 2)).sum(2)
    step = min(2, width)
    fours = sums.unfold(0, 3 * step + 1, 1)[..., ::step]
    slope, zigzag = (fours @ z.new_tensor([_SLOPE, _ZIGZAG]).T).norm(dim=1).T
    return float((1 + (slope - zigzag).sign().mean()) / 2)
