"""The linear probe: logistic regression on frozen features.

It minimises mean(weight · cross-entropy) + penalty/2 · ‖W‖² on standardised features, with a free bias.
That is scikit-learn's multinomial `LogisticRegression` at C = 1 / (penalty · rows).
"""

import math
import warnings
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from fnunsup import _checks, _columns, random
from fnunsup._numerics import map_rows, row_blocks
from fnunsup._sizes import check_room
from fnunsup.data.rows import column_moments
from fnunsup.evaluate import _folds, _labelled, _logistic
from fnunsup.evaluate._labelled import ClassWeights, Labelled, Pair
from fnunsup.evaluate._logistic import Problem
from fnunsup.models import ConvergenceWarning
from fnunsup.random import Key
from fnunsup.tree import summarized

if TYPE_CHECKING:
    from pandas import DataFrame

PENALTIES = [10 ** (i / 2) for i in range(-14, 7)]
_TUNING_TOL = 1e-4
_FAINT = 0.01  # of the features' mean variance
_TIED = 1.01  # validation losses within this factor are equally good

Splits: TypeAlias = list[Sequence[Problem]]  # the rows to fit and those to score


@summarized
class Params(NamedTuple):
    """The logits are (x − mean) / scale @ weight + bias."""

    mean: Float[Tensor, " features"]
    scale: Float[Tensor, " features"]
    weight: Float[Tensor, "features classes"]
    bias: Float[Tensor, " classes"]


class _Tuning(NamedTuple):
    penalty: float
    fits: list[Tensor]  # with it, for each split
    losses: dict[float, float]  # by penalty

    @property
    def loss(self) -> float:
        return self.losses[self.penalty]


class LinearProbe(NamedTuple):
    """Scores and predictions on the test set, and the classifier that made them."""

    accuracy: float
    balanced_accuracy: float
    predictions: Any
    params: Params
    classes: np.ndarray
    penalty: float
    tuning: "DataFrame"  # the validation "log_loss" of each "penalty" that was tried

    def probabilities(self, x: Any) -> Float[Tensor, "rows classes"]:
        """Of each of `classes`, for new features."""
        return _of_logits(self.params, x, lambda logits: logits.softmax(1))

    def predict(self, x: Any) -> Any:
        return _predicted(self.params, x, self.classes)

    def __repr__(self) -> str:
        return f"LinearProbe({_labelled.score_text(self)}, penalty={self.penalty:.3g})"


@torch.no_grad()
def linear_probe(
    key: Key,
    train: Pair,
    test: Pair,
    *,
    validation: Pair | None = None,
    penalty: float | None = None,
    class_weights: ClassWeights = None,
    standardize: bool | None = None,
    tol: float = 1e-9,
    steps: int = 1000,
) -> LinearProbe:
    """Fit on `train` and score on `test`, each a pair (features, labels). Rows of any shape are flattened.

    Args:
        validation: The rows on which to choose the penalty. By default they are random fifths of each class in
            `train`, and the probe is then fitted on all of `train`. Where consecutive rows are related, the fifths are
            runs of them, and the related rows on each side, up to a fifth of the class, are left out of the fit.
        penalty: Fixes the penalty. By default it moves by factors of √10 while the validation log loss falls.
        class_weights: "balanced", or a weight for each label. They weigh the validation loss too.
        standardize: True scales each feature to variance 1, and False gives all one scale. By default it is True,
            but where the penalty is chosen, features with under 1% of the mean variance are scaled as if they had
            1%, unless the validation loss is lower with them magnified.
        tol: The fit ends when the decrease still expected is this share of the objective. It warns after `steps`.
    """
    import pandas

    random.checked(key)
    _checks.count("steps", steps)
    _checks.within("tol", tol, 0, 1, open_low=True)
    if penalty is not None:
        _checks.within("penalty", penalty, 0, 1e12, open_low=True)
    rows, classes = _labelled.training(train)
    tested = _labelled.held_out(test, "test", rows, classes)
    weights = _labelled.weights_of(class_weights, rows.codes, classes)
    mean, variances = column_moments(_labelled.flat(rows.x))
    what = f"a linear probe of {len(classes):,} classes and {len(mean):,} features"
    check_room(40 * len(classes) * len(mean), mean.device, what, "reduce the features with PCA, or use knn_probe")
    scale = _scale(variances if standardize in (True, None) else variances.mean().expand_as(variances))
    start = weights.new_zeros(len(classes), len(mean) + 1)
    losses: dict[float, float] = {}
    if penalty is None:
        given = None if validation is None else _labelled.validating(validation, rows, classes)
        folds = [] if given else _folds.folds(key, _folds.order_of(_standard(rows.x, mean, scale), rows.codes))

        def splits(scale: Tensor) -> Splits:
            x, codes, _, axes = whole = _problem(rows, mean, scale, weights)
            if given:
                return [(whole, _weighted(_standard(given.x, mean, scale).to(x.dtype), given.codes, weights, axes))]
            return [[_weighted(x[side], codes[side], weights, axes) for side in fold] for fold in folds]

        best = _tuned(splits(scale), 0.5 * len(mean) / len(rows.x), [start] * _folds.FOLDS, steps)
        if standardize is None and best.losses and (faint := faint_features(variances)).any():
            floored, lower = _scale(torch.where(faint, _FAINT * variances.mean(), variances)), best.loss / _TIED
            other = _tuned(splits(floored), best.penalty, best.fits, steps, give_up=lower)
            if other.loss <= _TIED * best.loss:
                scale, best = floored, other if other.loss <= lower else best._replace(fits=other.fits)
        penalty, fits, losses = best
        start = torch.stack(fits).mean(0)
    whole = _problem(rows, mean, scale, weights)
    coefficients, converged = _logistic.solve(whole, float(penalty), start, tol=tol, steps=steps)
    if not converged:
        warnings.warn(f"not converged after {steps} steps; raise `steps`, `penalty` or `tol`", ConvergenceWarning, 3)

    params = Params(mean, scale, coefficients[:, :-1].T.contiguous(), coefficients[:, -1].clone())
    params = _columns.named(params, rows.columns)
    predictions = _predicted(params, tested.x, classes)
    tuning = pandas.DataFrame(sorted(losses.items()), columns=["penalty", "log_loss"])
    scores = _labelled.scores(tested.labels, predictions)
    return LinearProbe(*scores, predictions, params, classes, float(penalty), tuning)


def faint_features(variances: Tensor) -> Tensor:
    """Those that are nearly constant or in small units, which their values alone cannot tell apart."""
    return (variances > 0) & (variances < _FAINT * variances.mean())


def _tuned(splits: Splits, guess: float, starts: list[Tensor], steps: int, give_up: float = math.inf) -> _Tuning:
    """Walk downhill from `guess`, unless the loss there is above `give_up`."""
    best = min(range(len(PENALTIES)), key=lambda i: abs(math.log(PENALTIES[i] / guess)))
    if not splits:  # one row for each class
        return _Tuning(PENALTIES[best], starts, {})
    losses, sizes = {}, [len(held.x) for _, held in splits]

    def tried(i: int, starts: list[Tensor]) -> list[Tensor]:
        fits = [
            _logistic.solve(kept, PENALTIES[i], start, tol=_TUNING_TOL, steps=steps)[0]
            for (kept, _), start in zip(splits, starts, strict=True)
        ]
        each = [_logistic.log_loss(held, fit) for (_, held), fit in zip(splits, fits, strict=True)]
        losses[i] = float(np.average(each, weights=sizes))
        return fits

    fits = tried(best, starts[: len(splits)])
    for way in -1, 1:  # weak penalties are slow from a cold start, so `guess` errs on the strong side
        while 0 <= best + way < len(PENALTIES) and best + way not in losses and losses[best] <= give_up:
            others = tried(best + way, fits)
            if losses[best + way] >= losses[best]:
                break
            best, fits = best + way, others
    return _Tuning(PENALTIES[best], fits, {PENALTIES[i]: loss for i, loss in losses.items()})


def _problem(rows: Labelled, mean: Tensor, scale: Tensor, weights: Tensor) -> Problem:
    x = _standard(rows.x, mean, scale)
    return _weighted(x, rows.codes, weights, _logistic.leading_axes(x, len(weights)))


def _weighted(x: Tensor, codes: Tensor, weights: Tensor, axes: Tensor) -> Problem:
    return Problem(x, codes, weights[codes] / weights[codes].sum(), axes)


def _scale(variances: Tensor) -> Tensor:
    return torch.where(variances > 0, variances, 1).sqrt()


def _standard(x: Tensor, mean: Tensor, scale: Tensor) -> Tensor:
    """One standardised copy, in float32 unless `x` is float64."""
    x = x.reshape(len(x), -1)
    result = torch.empty(x.shape, dtype=torch.promote_types(x.dtype, torch.float32), device=x.device)
    for block, place in zip(row_blocks(x, 1 << 16), row_blocks(result, 1 << 16), strict=True):
        place.copy_((block.double() - mean).div_(scale))
    return result


def _of_logits(params: Params, x: Any, fn: Callable[[Tensor], Tensor]) -> Tensor:
    """`fn` of the logits, a block of rows at a time."""
    x = _labelled.flat(_columns.aligned(x, _columns.names_of(params), source="train"), len(params.mean))
    mean, scale, weight, bias = params
    return map_rows(lambda rows: fn((rows.double() - mean) / scale @ weight + bias), x, (1 << 20) // max(weight.shape))


def _predicted(params: Params, x: Any, classes: np.ndarray) -> Any:
    return _labelled.decoded(_of_logits(params, x, lambda logits: logits.argmax(1)), classes)
