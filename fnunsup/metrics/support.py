"""Whether samples lie where the real rows do, and reach all of them.

Each row has a ball that reaches its k-th nearest neighbour in its own set, boundary included, so equal rows count as
inside even where repeats shrink a ball to a point. Memory grows with the rows, and time with their square.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fnunsup import _checks, _columns
from fnunsup._numerics import concatenated
from fnunsup.metrics import _sets
from fnunsup.metrics._failed_runs import nan_for_failed_runs


class Support(NamedTuple):
    precision: Tensor  # the share of samples in some real row's ball
    recall: Tensor  # the share of real rows in some sample's ball
    density: Tensor  # the number of real balls that hold a sample, over k: near 1 if the distributions are equal
    coverage: Tensor  # the share of real balls that hold some sample


@_columns.matched("real", "samples")
@nan_for_failed_runs
def precision_recall(real: Any, samples: Any, neighbors: int = 5) -> Support:
    """Precision and recall (Kynkäänniemi et al., 2019), and density and coverage (Naeem et al., 2020), in one pass.

    The last two use only the real rows' balls, so scattered samples cannot inflate them. Where ties put more than k
    other real rows in a ball, density divides by that number, and stays near 1 on repeated or discrete rows. All but
    density depend on the sizes of the sets, so compare sets of one size.

    >>> real = torch.tensor([[0.0], [1.0], [10.0], [11.0]])
    >>> [value.item() for value in precision_recall(real, torch.tensor([[0.25], [0.75]]), 1)]
    [1.0, 0.5, 2.0, 0.5]
    """
    real, samples = _sets.checked(2, real=real, samples=samples)
    if _checks.count("neighbors", neighbors) >= min(len(real), len(samples)):
        raise ValueError(
            f"`neighbors` is {neighbors}, but must be below the {len(real)} real rows and the {len(samples)} samples"
        )
    (radii, held), (sample_radii, _) = _balls(real, neighbors), _balls(samples, neighbors)
    precise, start = torch.zeros_like(sample_radii, dtype=torch.bool), 0

    def recalled_and_count(squares: Tensor) -> tuple[Tensor, Tensor]:
        nonlocal precise, start
        inside = squares <= radii[start : start + len(squares), None]
        precise, start = precise | inside.any(0), start + len(squares)
        return (squares <= sample_radii).any(1), inside.sum(1).double()

    recalled, count = concatenated(map(recalled_and_count, _sets.squared_rows(real, samples)), len(real))
    return Support(
        precision=precise.double().mean(),
        recall=recalled.double().mean(),
        density=(count / held).sum() / len(samples),
        coverage=(count > 0).double().mean(),
    )


def _balls(x: Tensor, neighbors: int) -> tuple[Tensor, Tensor]:
    """The squared radius of each row's ball, and the number of other rows in it."""

    def balls(squares: Tensor) -> tuple[Tensor, Tensor]:
        radii = squares.topk(neighbors + 1, largest=False).values[:, -1] * _sets.TIED  # the row is its own first
        return radii, (squares <= radii[:, None]).sum(1) - 1

    return concatenated(map(balls, _sets.squared_rows(x, x)), len(x))
