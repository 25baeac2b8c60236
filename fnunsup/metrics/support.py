"""Whether samples lie where the real distribution does, and reach all of it: by real rows, or by known modes."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fnunsup import _checks, _columns
from fnunsup._numerics import Scalar, concatenated, row_blocks
from fnunsup.data.arrays import as_matrix, to_tensor
from fnunsup.metrics._arguments import checked, nan_for_failed_runs
from fnunsup.metrics.distances import TIED, squared_rows


class Support(NamedTuple):
    precision: Tensor  # the share of samples in some real row's ball
    recall: Tensor  # the share of real rows in some sample's ball
    density: Tensor  # the number of real balls that hold a sample, over k: near 1 if the distributions are equal
    coverage: Tensor  # the share of real balls that hold some sample


@_columns.matched("real", "samples")
@nan_for_failed_runs
def precision_recall(real: Any, samples: Any, neighbors: int = 5) -> Support:
    """Precision and recall (Kynkäänniemi et al., 2019), and density and coverage (Naeem et al., 2020), in one pass.

    Each row has a ball that reaches its k-th nearest neighbour in its own set, boundary included, so equal rows count
    as inside even where repeats shrink a ball to a point. Memory grows with the rows, and time with their square.

    Density and coverage use only the real rows' balls, so scattered samples cannot inflate them. Where ties put more
    than k other real rows in a ball, density divides by that number, and stays near 1 on repeated or discrete rows.
    All but density depend on the sizes of the sets, so compare sets of one size.

    Args:
        real, samples: Two sets of rows with the same columns.
        neighbors: k, which must be below the size of each set.

    >>> real = torch.tensor([[0.0], [1.0], [10.0], [11.0]])
    >>> [value.item() for value in precision_recall(real, torch.tensor([[0.25], [0.75]]), 1)]
    [1.0, 0.5, 2.0, 0.5]
    """
    real, samples = checked(2, real=real, samples=samples)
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

    recalled, count = concatenated(map(recalled_and_count, squared_rows(real, samples)), len(real))
    return Support(
        precision=precise.double().mean(),
        recall=recalled.double().mean(),
        density=(count / held).sum() / len(samples),
        coverage=(count > 0).double().mean(),
    )


class ModeCoverage(NamedTuple):
    shares: Tensor  # [modes]: the share of all samples that is near each mode
    covered: Tensor  # the number of modes with at least `min_share`
    quality: Tensor  # the share of samples that is near some mode
    full: Tensor  # whether every mode is covered, and the quality is at least `min_quality`


@_columns.matched("centers", "samples")
def mode_coverage(
    samples: Any,
    centers: Any,
    std: Scalar,
    *,
    sigmas: Scalar | None = None,
    min_share: float | None = None,
    min_quality: float = 0.8,
) -> ModeCoverage:
    """Count each sample for its nearest centre, if it lies within `sigmas`·`std` of it. This works under `vmap`.

    A sample that is not finite is near no mode. By default `sigmas` is 3, or more where that would hold under 97% of
    true samples, as it does beyond three features; and `min_share` is 0.02, or half a mode's even share if less.

    Args:
        samples, centers: Rows with the same columns. There is one centre for each mode.
        std: The standard deviation of each feature within a mode.
        min_share: The share of all samples that a mode needs to count as covered.
        min_quality: The share of samples that must be near some mode for the coverage to be `full`.

    >>> mode_coverage(torch.tensor([[0.0], [0.1], [0.2], [3]]), torch.tensor([[0.0], [5]]), std=0.1).shares.tolist()
    [0.75, 0.0]
    """
    samples, centers = to_tensor(samples, "samples"), as_matrix(centers, "centers").double()
    if samples.shape[1:] != centers.shape[1:] or not len(samples):
        raise ValueError(
            f"`samples` must be [rows, {centers.shape[1]}], like `centers`, and not empty, "
            f"but is {tuple(samples.shape)}"
        )
    if sigmas is None:
        from scipy.special import chdtri

        sigmas = max(3, chdtri(centers.shape[1], 0.03) ** 0.5)
    min_share = min(0.02, 0.5 / len(centers)) if min_share is None else min_share
    _checks.within("std", std, 0, open_low=True)
    _checks.within("sigmas", sigmas, 0, open_low=True)
    _checks.within("min_share", min_share, 0, 1, open_low=True, open_high=False)
    _checks.within("min_quality", min_quality, 0, 1, open_low=True, open_high=False)
    centers, modes = centers.to(samples.device), torch.arange(len(centers), device=samples.device)
    counts = torch.zeros_like(modes)
    for block in row_blocks(samples, (1 << 20) // len(centers)):
        distance, nearest = torch.linalg.vector_norm(block.double()[:, None] - centers, dim=2).min(1)
        counts = counts + ((nearest[:, None] == modes) & (distance <= sigmas * std)[:, None]).sum(0)
    shares, quality = counts.double() / len(samples), counts.sum().double() / len(samples)
    covered = (shares >= min_share).sum()
    return ModeCoverage(shares, covered, quality, (covered == len(centers)) & (quality >= min_quality))


def _balls(x: Tensor, neighbors: int) -> tuple[Tensor, Tensor]:
    """The squared radius of each row's ball, and the number of other rows in it."""

    def balls(squares: Tensor) -> tuple[Tensor, Tensor]:
        radii = squares.topk(neighbors + 1, largest=False).values[:, -1] * TIED  # the row is its own first
        return radii, (squares <= radii[:, None]).sum(1) - 1

    return concatenated(map(balls, squared_rows(x, x)), len(x))
