"""How far consecutive rows are alike, beyond what their classes explain."""

import math

import torch
from torch import Tensor

from fnunsup._numerics import sum_by

_NEGLIGIBLE = 0.05  # a correlation between rows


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


def rows_per_draw(values: Tensor, codes: Tensor) -> float:
    """How many consecutive `values` tell as much about their mean as one independent draw."""
    return max(1.0, 1 + 2 * float(autocorrelations(residuals(values.double()[:, None], codes)).sum()))
