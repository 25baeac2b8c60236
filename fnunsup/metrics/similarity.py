"""Whether runs have learnt the same thing: the same geometry of the rows, or the very same features."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from fnunsup import _checks, _columns
from fnunsup._numerics import row_slices, running_sum, safe_sqrt
from fnunsup.data import as_matrix
from fnunsup.data.rows import column_means
from fnunsup.metrics._arguments import checked, nan_for_failed_runs

_BLOCK = 1024


class Recurrence(NamedTuple):
    share: Float[Tensor, ""]  # of a run's features that another run has too, as a mean over all pairs of runs
    found: Float[Tensor, "runs k"]  # for each feature, the share of the other runs that have it
    cosines: Float[Tensor, "runs k"]  # for each feature, the mean over the other runs of its closest cosine there


@nan_for_failed_runs
def linear_cka(x: Any, y: Any, *, debiased: bool = False) -> Tensor:
    """Centred kernel alignment (Kornblith et al., 2019): ‖XᵀY‖² / (‖XᵀX‖·‖YᵀY‖) for centred features of the same rows.

    It is 1 if one set is the other rotated, shifted and scaled as a whole, and 0 if they are uncorrelated or one is
    constant. The directions of most variance dominate it.

    Args:
        x, y: Two sets of features, with a row for each example. Their widths may differ.
        debiased: Use the unbiased estimate of each term, which can be negative. Without it, unrelated features score
            well above 0 unless there are many more rows than features.

    >>> x = torch.tensor([[0.0, 1], [2, 0], [3, 3]])
    >>> round(linear_cka(x, 5 * x.flip(1) + 1).item(), 6)
    1.0
    """
    (x,), (y,) = (checked(4 if debiased else 2, **{name: own}) for name, own in (("x", x), ("y", y)))
    if (n := len(x)) != len(y):
        raise ValueError(f"`x` and `y` must describe the same rows, but have {n} and {len(y)}")

    def alignment(a: Tensor, b: Tensor) -> Tensor:
        means = column_means(a), column_means(b)

        def blocks() -> Iterator[tuple[Tensor, Tensor]]:
            return ((a[rows].double() - means[0], b[rows].double() - means[1]) for rows in row_slices(n, _BLOCK))

        if n * (a.shape[1] + b.shape[1]) < a.shape[1] * b.shape[1]:  # the rows' Gram matrices are the cheaper way
            total = running_sum(((p @ r.T) * (q @ s.T)).sum() for p, q in blocks() for r, s in blocks())
        else:
            total = running_sum(p.T @ q for p, q in blocks()).square().sum()
        if not debiased:
            return total
        norms = torch.cat([torch.stack([p.square().sum(1), q.square().sum(1)]) for p, q in blocks()], 1)
        return total - n / (n - 2) * norms.prod(0).sum() + norms.sum(1).prod() / ((n - 1) * (n - 2))

    scale = safe_sqrt(alignment(x, x).clamp(min=0)) * safe_sqrt(alignment(y, y).clamp(min=0))
    return torch.where(scale > 0, alignment(x, y) / scale, 0).clamp(max=1)


def feature_recurrence(dictionaries: Sequence[Any], *, threshold: float = 0.7, signed: bool = True) -> Recurrence:
    """The share of features that recur across runs, and which ones do.

    Another run has a feature if one of its own has a cosine of at least `threshold` with it. Several features may
    find the same one; `align_components` pairs them one to one. A row of zeros is never found.

    Args:
        dictionaries: For each of two or more runs a matrix with a direction in each row, such as the `decoder` of a
            sparse autoencoder.
        threshold: The least cosine between two forms of one feature.
        signed: Whether opposite directions are different features. Pass False for components, as of ICA.

    >>> feature_recurrence(torch.tensor([[[1.0, 0], [0, 1]], [[0, -1], [2, 0]]])).found.tolist()
    [[1.0, 0.0], [0.0, 1.0]]
    """
    _checks.within("threshold", threshold, 0, 1, open_low=True, open_high=False)
    if len(dictionaries) < 2 or getattr(dictionaries, "ndim", 3) != 3:
        raise ValueError("`dictionaries` must hold a matrix for each of two or more runs")
    columns, given = _columns.names_of(dictionaries[0]), {f"dictionaries[{i}]": x for i, x in enumerate(dictionaries)}
    given = {name: as_matrix(_columns.aligned(x, columns, name, "dictionaries[0]"), name) for name, x in given.items()}
    _checks.same_shape(**given)
    runs = [x.detach() for x in given.values()]
    best = runs[0].new_full((len(runs), len(runs), len(runs[0])), -1, dtype=torch.float64)
    for i, j in itertools.combinations(range(len(runs)), 2):
        others = _directions(runs[j])
        for rows in row_slices(len(others), _BLOCK):
            cosines = _directions(runs[i][rows]) @ others.T
            cosines = cosines if signed else cosines.abs_()
            best[i, j, rows], best[j, i] = cosines.amax(1), best[j, i].maximum(cosines.amax(0))
    best = best[~torch.eye(len(runs), dtype=torch.bool, device=best.device)].unflatten(0, (len(runs), -1))
    found = (best >= threshold * (1 - 1e-12)).double().mean(1)  # a copy's cosine may round to just below 1
    return Recurrence(found.mean(), found, best.mean(1).clamp(max=1))


def _directions(x: Tensor) -> Tensor:
    return torch.nn.functional.normalize(x.double(), eps=torch.finfo(torch.float64).tiny)
