"""Whether a model treats its training rows otherwise than held-out rows from the same source.

A model that has learnt only the distribution cannot tell which real rows it was given. So each measure here is taken
on both sets alike, and has its chance value on average, whatever their sizes and however blurred the samples are.
"""

from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from fnunsup import _checks, _columns
from fnunsup.data.arrays import as_vector
from fnunsup.metrics._arguments import checked, nan_for_failed_runs
from fnunsup.metrics.distances import TIED, squared_rows


@_columns.matched("train", "held_out", "samples")
@nan_for_failed_runs
def copying_score(train: Any, held_out: Any, samples: Any, neighbors: int = 5) -> Float[Tensor, ""]:
    """0 on average if the samples are new, and about f if a share f of them are exact copies of training rows.

    Each sample votes for its nearest real row, in either set, with the weight (1 − d / d′)². Here d is its distance to
    that row and d′ to the `neighbors`-th beyond it, so an exact copy has weight 1 and a new row very little. The score
    is the mean vote of a training row less that of a held-out row, times training rows / samples.

    >>> train, held_out = torch.arange(20.0).view(2, 10, 1)
    >>> copying_score(train, held_out, train[:4]).item()
    1.0
    """
    train, held_out, samples = checked(1, train=train, held_out=held_out, samples=samples)
    votes, _ = votes_and_distances(train, held_out, samples, neighbors)
    return excess_votes(votes, len(train))


@nan_for_failed_runs
def membership_auc(train: Any, held_out: Any) -> Float[Tensor, ""]:
    """The chance that a training row has a lower value than a held-out row, with ties as half: 0.5 if none leaks.

    The values are one for each row, and low for what the model knows well: losses, or distances to the nearest sample.

    >>> membership_auc(torch.tensor([0.1, 0.5]), torch.tensor([0.5, 0.9])).item()
    0.875
    """
    train, held_out = as_vector(train, "train"), as_vector(held_out, "held_out").sort().values
    below, not_above = (torch.searchsorted(held_out, train.contiguous(), right=right) for right in (False, True))
    return 1 - (below + not_above).double().mean() / (2 * len(held_out))


def votes_and_distances(train: Tensor, held_out: Tensor, samples: Tensor, neighbors: int) -> tuple[Tensor, Tensor]:
    """For the training and then the held-out rows: votes over the number of samples, and the nearest sample's distance.

    Neither depends on which set a row is in. Rows that tie for a vote share it.
    """
    rows = len(train) + len(held_out)
    if _checks.count("neighbors", neighbors) >= rows:
        raise ValueError(f"`neighbors` is {neighbors}, but must be below the {rows} real rows; lower it")
    votes = train.new_zeros(rows, dtype=torch.float64)
    nearest = votes + torch.inf
    for squares in squared_rows(samples, train, held_out):
        least = squares.amin(1, keepdim=True)
        tied = squares <= least * TIED
        beyond = squares.masked_fill(tied, torch.inf).topk(neighbors, largest=False).values[:, -1]
        votes = votes + ((1 - (least[:, 0] / beyond).sqrt()).square() / tied.sum(1)) @ tied.double()
        nearest = nearest.minimum(squares.amin(0))
    return votes / len(samples), nearest.sqrt()


def excess_votes(votes: Tensor, train_rows: int) -> Tensor:
    """The votes for the training rows, less what as many held-out rows get."""
    return votes[:train_rows].sum() - train_rows * votes[train_rows:].mean()
