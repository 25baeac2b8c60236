"""The rectangular grid of a self-organising map. Values on it are [height, width, channels]."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fnunsup import _checks, objectives
from fnunsup._numerics import Scalar, concatenated, safe_sqrt, sum_by
from fnunsup.models import pca
from fnunsup.train.protocol import Info


def checked(shape: Any) -> tuple[int, int]:
    if not isinstance(shape, Sequence) or len(shape) != 2:
        raise TypeError(f"`shape` must be (height, width), such as (10, 10), or (1, 20) for a chain, not {shape!r}")
    height, width = (_checks.count("shape", side) for side in shape)
    if height * width < 2:
        raise ValueError("`shape` has one unit, but a map needs at least two")
    return height, width


def position(units: Tensor, width: int) -> Tensor:
    return torch.stack([units // width, units % width], -1)


def smoothed(values: Tensor, radius: Scalar) -> Tensor:
    """Σ_c h(c, j)·values[c] for each unit j. A Gaussian separates by axis, so no units × units table is made."""
    sides = [torch.arange(n, dtype=values.dtype, device=values.device) for n in values.shape[:2]]
    down, across = ((-0.5 * ((i[:, None] - i) / radius).square()).exp() for i in sides)
    return across @ (down @ values.flatten(1)).reshape(values.shape)


def neighborhoods(prototypes: Tensor, radius: Scalar) -> tuple[Tensor, Tensor]:
    """For each unit, line by line, the weighted mean and total variance of the prototypes around it."""
    shifted = prototypes - prototypes[0, 0]
    weights = smoothed(torch.ones_like(shifted[..., :1]), radius)
    means = smoothed(shifted, radius) / weights
    squares = smoothed(shifted.square().sum(2, keepdim=True), radius) / weights
    return (means + prototypes[0, 0]).flatten(0, 1), (squares[..., 0] - means.square().sum(2)).flatten()


def tally(prototypes: Tensor, blocks: Sequence[Tensor], radius: Scalar) -> tuple[Tensor, Tensor, Info]:
    """The number of rows that each unit wins, the sum of their differences from it, and the metrics."""
    units = prototypes.flatten(0, 1)
    means, spreads = neighborhoods(prototypes, radius)
    hits, pulls = torch.zeros_like(units[:, 0]), torch.zeros_like(units)

    def tallied(block: Tensor) -> Info:
        nonlocal hits, pulls
        winners = objectives.nearest_center(units, block)
        differences = block - units[winners]
        hits = hits + sum_by(winners, torch.ones_like(differences[:, 0]), len(units))
        pulls = pulls + sum_by(winners, differences, len(units))
        return {
            "quantization_error": safe_sqrt(differences.square().sum(1)),
            "distortion": (block - means[winners]).square().sum(1) + spreads[winners],
        }

    info = concatenated((tallied(block.double()) for block in blocks), sum(map(len, blocks)))
    return hits.reshape(*prototypes.shape[:2], 1), pulls.reshape(prototypes.shape), info


def on_principal_plane(x: Tensor, height: int, width: int) -> Tensor:
    mean, components, variances = pca.fit(x, min(2, x.shape[1]))
    axes = components * (variances[:, None] * (1 - 1 / len(x))).sqrt()
    # Units that start equal stay equal, so on a line of data the short side fills the gaps of the long one.
    flat = len(axes) == 1 or axes[1].norm() <= 1e-6 * axes[0].norm()
    second = torch.where(torch.as_tensor(flat, device=x.device), axes[0] / max(height, width), axes[-1])
    down, across = (axes[0], second) if height >= width else (second, axes[0])
    lines, columns = (
        (2 * torch.arange(n, dtype=mean.dtype, device=mean.device) - (n - 1)) / max(1, n - 1) for n in (height, width)
    )
    return mean + lines[:, None, None] * down + columns[:, None] * across
