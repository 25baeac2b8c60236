"""The linear probe: logistic regression on frozen features.

It minimises mean(weight · cross-entropy) + penalty/2 · ‖W‖² on standardised features, with a free bias.
That is scikit-learn's multinomial `LogisticRegression` at C = 1 / (penalty · rows).
"""

import math
import warnings
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from fnunsup import _checks, random
from fnunsup._numerics import row_blocks
from fnunsup.data.rows import column_moments
from fnunsup.evaluate import _folds, _labelled, _logistic
from fnunsup.evaluate._labelled import ClassWeights, Pair
from fnunsup.evaluate._logistic import Problem
from fnunsup.models import ConvergenceWarning
from fnunsup.random import Key
from fnunsup.tree import summarized

if TYPE_CHECKING:
    from pandas import DataFrame

PENALTIES = [10 ** (i / 2) for i in range(-14, 7)]
_TUNING_TOL = 1e-4


@summarized
class Params(NamedTuple):
    """The logits are (x − mean) / scale @ weight + bias."""

    mean: Float[Tensor, " features"]
    scale: Float[Tensor, " features"]
    weight: Float[Tensor, "features classes"]
    bias: Float[Tensor, " classes"]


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
        return _logits(self.params, x).softmax(1)

    def predict(self, x: Any) -> Any:
        return _labelled.decoded(_logits(self.params, x).argmax(1), self.classes)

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
    standardize: bool = True,
    tol: float = 1e-9,
    steps: int = 1000,
) -> LinearProbe:
    """Fit on `train` and score on `test`, each a pair (features, labels). Rows of any shape are flattened.

    Args:
        validation: The rows on which to choose the penalty. By default they are stratified folds of `train`,
            and the probe is then fitted on all of `train`. Give your own if rows are related, as windows are.
        penalty: Fixes the penalty. By default it moves by factors of √10 while the validation log loss falls.
        class_weights: "balanced", or a weight for each label. They weigh the validation loss too.
        standardize: Scale each feature to variance 1. If False, one scale gives them mean variance 1.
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
    mean, scale = _units(_labelled.flat(rows.x), standardize)
    x = _standard(rows.x, mean, scale)
    axes = _logistic.leading_axes(x, len(classes))

    def problem(x: Tensor, codes: Tensor) -> Problem:
        return Problem(x, codes, weights[codes] / weights[codes].sum(), axes)

    whole, start = problem(x, rows.codes), weights.new_zeros(len(classes), x.shape[1] + 1)
    losses: dict[float, float] = {}
    if penalty is None:
        if validation is None:
            splits = [
                (problem(x[~fold], rows.codes[~fold]), problem(x[fold], rows.codes[fold]))
                for fold in _folds.folds(key, rows.codes)
            ]
        else:
            given = _labelled.validating(validation, rows, classes)
            splits = [(whole, problem(_standard(given.x, mean, scale).to(x.dtype), given.codes))]
        penalty, start, losses = _tuned(splits, 0.5 * x.shape[1] / len(x), start, steps)
    coefficients, converged = _logistic.solve(whole, float(penalty), start, tol=tol, steps=steps)
    if not converged:
        warnings.warn(f"not converged after {steps} steps; raise `steps`, `penalty` or `tol`", ConvergenceWarning, 3)

    params = Params(mean, scale, coefficients[:, :-1].T.contiguous(), coefficients[:, -1].clone())
    predictions = _labelled.decoded(_logits(params, tested.x).argmax(1), classes)
    tuning = pandas.DataFrame(sorted(losses.items()), columns=["penalty", "log_loss"])
    scores = _labelled.scores(tested.labels, predictions)
    return LinearProbe(*scores, predictions, params, classes, float(penalty), tuning)


def _tuned(
    splits: list[tuple[Problem, Problem]], guess: float, zeros: Tensor, steps: int
) -> tuple[float, Tensor, dict[float, float]]:
    """Walk downhill from `guess`: the best penalty, coefficients near its solution, and the losses on the way."""
    best = min(range(len(PENALTIES)), key=lambda i: abs(math.log(PENALTIES[i] / guess)))
    if not splits:  # one row for each class
        return PENALTIES[best], zeros, {}
    losses, sizes = {}, [len(held.x) for _, held in splits]

    def tried(i: int, starts: list[Tensor]) -> list[Tensor]:
        fits = [
            _logistic.solve(kept, PENALTIES[i], start, tol=_TUNING_TOL, steps=steps)[0]
            for (kept, _), start in zip(splits, starts, strict=True)
        ]
        each = [_logistic.log_loss(held, fit) for (_, held), fit in zip(splits, fits, strict=True)]
        losses[i] = float(np.average(each, weights=sizes))
        return fits

    fits = tried(best, [zeros] * len(splits))
    for way in -1, 1:  # weak penalties are slow from a cold start, so `guess` errs on the strong side
        while 0 <= best + way < len(PENALTIES) and best + way not in losses:
            others = tried(best + way, fits)
            if losses[best + way] >= losses[best]:
                break
            best, fits = best + way, others
    return PENALTIES[best], torch.stack(fits).mean(0), {PENALTIES[i]: loss for i, loss in losses.items()}


def _units(x: Tensor, each: bool) -> tuple[Tensor, Tensor]:
    mean, variances = column_moments(x)
    variances = variances if each else variances.mean().expand_as(variances)
    return mean, torch.where(variances > 0, variances, 1).sqrt()


def _standard(x: Tensor, mean: Tensor, scale: Tensor) -> Tensor:
    """One standardised copy, in float32 unless `x` is float64."""
    x = x.reshape(len(x), -1)
    result = torch.empty(x.shape, dtype=torch.promote_types(x.dtype, torch.float32), device=x.device)
    for block, place in zip(row_blocks(x, 1 << 16), row_blocks(result, 1 << 16), strict=True):
        place.copy_((block.double() - mean).div_(scale))
    return result


def _logits(params: Params, x: Any) -> Tensor:
    blocks = row_blocks(_labelled.flat(x, len(params.mean)))
    return torch.cat([(block.double() - params.mean) / params.scale @ params.weight + params.bias for block in blocks])
