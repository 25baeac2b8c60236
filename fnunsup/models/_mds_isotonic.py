"""The monotone regression of non-metric scaling, in which tied dissimilarities get one value."""

import torch
from torch import Tensor

from fnunsup._numerics import sum_by
from fnunsup._operators import per_run


def levels(table: Tensor) -> Tensor:
    """The rank of each entry among the distinct values, from 1. The diagonal has level 0 to itself."""
    diagonal = torch.eye(len(table), dtype=torch.bool, device=table.device)
    values, order = torch.where(diagonal, -1, table).flatten().sort()
    ranks = (values.diff(prepend=values[:1]) > 0).cumsum(0)
    return ranks.scatter(0, order, ranks).view_as(table)


def closest(levels: Tensor, distances: Tensor) -> Tensor:
    """The non-decreasing function of `levels` that is closest to `distances` in least squares."""
    return _operator(levels, distances)[0]


def _pool_adjacent_violators(levels: Tensor, distances: Tensor) -> list[Tensor]:
    from scipy.optimize import isotonic_regression

    counts = levels.flatten().bincount()
    sums = sum_by(levels.flatten(), distances.flatten(), len(counts))
    values = isotonic_regression((sums / counts).cpu().numpy(), weights=counts.cpu().numpy()).x
    return [torch.as_tensor(values, device=levels.device).take(levels)]


_operator = per_run(
    "isotonic",
    _pool_adjacent_violators,
    lambda levels, distances: [distances.new_empty(distances.shape)],
    what="non-metric scaling",
)
