"""Scores as probabilities of a fault, by isotonic regression, and how far such probabilities can be trusted.

>>> params = fit([1, 2, 3, 4], [0, 1, 0, 1])
>>> probability(params, [0, 2.5, 9]).tolist()
[0.0, 0.5, 1.0]
"""

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from fnunsup import _checks
from fnunsup.anomaly import _series
from fnunsup.tree import summarized

if TYPE_CHECKING:
    from pandas import DataFrame


@summarized
class Params(NamedTuple):
    scores: Float[Tensor, " knots"]
    probabilities: Float[Tensor, " knots"]


def fit(scores: Any, labels: Any) -> Params:
    """The rising curve nearest to the labels of validation rows. Infinite scores are left out."""
    from sklearn.isotonic import IsotonicRegression

    values = _series.numbers(scores, "scores")
    finite = np.isfinite(values)
    faulty = _series.flags(labels, "labels", len(values))[finite]
    _series.check_both_kinds(faulty, "with finite scores")
    distinct, ranks = np.unique(values[finite], return_inverse=True)  # scikit-learn would merge tiny scores
    curve = IsotonicRegression().fit(ranks.astype(float), faulty.astype(float))
    return Params(torch.tensor(distinct[curve.X_thresholds_.astype(int)]), torch.tensor(curve.y_thresholds_))


def probability(params: Params, scores: Any) -> Tensor:
    """The curve at each score, level beyond its ends. A NaN score stays NaN."""
    values = _series.numbers(scores, "scores", nan=True)
    return torch.from_numpy(np.interp(values, params.scores.numpy(), params.probabilities.numpy()))


def measure(probabilities: Any, labels: Any, *, bins: int = 10, by: Any = None) -> "DataFrame":
    """The Brier score, and the expected calibration error over `bins` of equal width, in all or for each group.

    `constant_brier` is the Brier score of always predicting the group's own share of faults.
    """
    import pandas

    p, bins = _series.numbers(probabilities, "probabilities"), _checks.count("bins", bins)
    if p.min() < 0 or p.max() > 1:
        raise ValueError(f"`probabilities` must be in [0, 1], not {p.min():g} to {p.max():g}; calibrate scores first")
    faulty = _series.flags(labels, "labels", len(p))
    codes, index = _series.groups(by, len(p))
    rows, cells = np.bincount(codes), codes * bins + np.minimum(p * bins, bins - 1).astype(int)
    gaps = np.bincount(cells, p - faulty, len(index) * bins).reshape(-1, bins)
    predicted, observed, brier = (np.bincount(codes, x) / rows for x in (p, faulty, (p - faulty) ** 2))
    table = {"rows": rows, "predicted": predicted, "observed": observed, "ece": np.abs(gaps).sum(1) / rows}
    return pandas.DataFrame(table | {"brier": brier, "constant_brier": observed * (1 - observed)}, index)
