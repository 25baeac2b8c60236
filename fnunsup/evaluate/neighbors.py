"""The k-nearest-neighbour probe: each row takes the commonest label of the nearest training rows.

Of labels with equal votes, the one with the nearest row wins. Distances are exact, and held for a block of
rows at a time.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from fnunsup import _checks, _columns, random
from fnunsup._numerics import concatenated, map_rows
from fnunsup.data.rows import unit_rows
from fnunsup.evaluate import _folds, _labelled
from fnunsup.evaluate._labelled import ClassWeights, Pair
from fnunsup.metrics._search import ranked_blocks
from fnunsup.metrics.neighborhoods import nearest_neighbors
from fnunsup.random import Key
from fnunsup.tree import summarized

if TYPE_CHECKING:
    from pandas import DataFrame


@summarized
class Params(NamedTuple):
    x: Float[Tensor, "rows features"]  # at length 1 for the cosine metric
    codes: Int[Tensor, " rows"]
    weights: Float[Tensor, " classes"]  # of a vote


class NeighborProbe(NamedTuple):
    """Scores and predictions on the test set, and the classifier that made them."""

    accuracy: float
    balanced_accuracy: float
    predictions: Any
    params: Params
    classes: np.ndarray
    k: int
    metric: str
    tuning: "DataFrame"  # the validation "accuracy", with class weights, of each "k"

    def probabilities(self, x: Any) -> Float[Tensor, "rows classes"]:
        """The share of the vote of each of `classes`, for new features."""
        votes = _votes(self.params, _nearest_codes(self.params, x, self.k, self.metric, "x"))
        return votes / votes.sum(1, keepdim=True)

    def predict(self, x: Any) -> Any:
        codes = _nearest_codes(self.params, x, self.k, self.metric, "x")
        return _labelled.decoded(_winners(self.params, codes), self.classes)

    def __repr__(self) -> str:
        return f"NeighborProbe({_labelled.score_text(self)}, k={self.k}, metric={self.metric!r})"


def knn_probe(
    key: Key,
    train: Pair,
    test: Pair,
    *,
    validation: Pair | None = None,
    k: int | Sequence[int] = (1, 3, 5, 10, 20, 50),
    metric: str = "euclidean",
    class_weights: ClassWeights = None,
) -> NeighborProbe:
    """Classify `test` by its neighbours in `train`, each a pair (features, labels). Features are not standardised.

    Args:
        validation: The rows on which to choose `k`. By default they are up to 2,000 rows of `train`, each
            classified by all the others but the related rows on each side of it, up to a third of its class.
        k: The number of neighbours, or those to choose from. Of equally good ones the smallest is taken.
        metric: "euclidean" or "cosine".
        class_weights: "balanced", or a weight for each label. They weigh the votes and the validation rows.
    """
    import pandas

    random.checked(key)
    _checks.choice("metric", metric, ["euclidean", "cosine"])
    rows, classes = _labelled.training(train)
    tested = _labelled.held_out(test, "test", rows, classes)
    x = _labelled.flat(rows.x)
    weights = _labelled.weights_of(class_weights, rows.codes, classes)
    params = Params(unit_rows(x, "train") if metric == "cosine" else x, rows.codes, weights)
    params = _columns.named(params, rows.columns)
    asked = sorted({_checks.count("k", each) for each in (k if isinstance(k, Sequence) else [k])})
    most = len(x) - (len(asked) > 1 and validation is None)
    if not (candidates := [each for each in asked if each <= most]):
        raise ValueError(f"`k` is {k}, but the {len(x)} rows of `train` allow at most {most}; lower it")

    accuracies = {}
    if len(candidates) > 1:
        if validation is None:
            truth, nearest = _left_out(key, params, candidates[-1])
        else:
            given = _labelled.validating(validation, rows, classes)
            truth, nearest = given.codes, _nearest_codes(params, given.x, candidates[-1], metric, "validation")
        for each in (each for each in candidates if each <= nearest.shape[1]):
            right = _winners(params, nearest[:, :each]) == truth
            accuracies[each] = float((weights[truth] * right).sum() / weights[truth].sum())
    best = max(candidates, key=lambda each: accuracies.get(each, 0))
    predictions = _labelled.decoded(_winners(params, _nearest_codes(params, tested.x, best, metric, "test")), classes)
    tuning = pandas.DataFrame(accuracies.items(), columns=["k", "accuracy"])
    scores = _labelled.scores(tested.labels, predictions)
    return NeighborProbe(*scores, predictions, params, classes, best, metric, tuning)


def _nearest_codes(params: Params, x: Any, k: int, metric: str, name: str) -> Tensor:
    x = _labelled.flat(_columns.aligned(x, _columns.names_of(params), name, "train"), params.x.shape[1])
    return params.codes[nearest_neighbors(params.x, k, queries=unit_rows(x, name) if metric == "cosine" else x)[0]]


def _left_out(key: Key, params: Params, k: int) -> tuple[Tensor, Tensor]:
    """The classes of a stratified sample of the training rows, and of the `k` nearest rows unrelated to each.

    There are fewer if some row has fewer.
    """
    (x, codes, _), start = params, 0
    order, sample = _folds.order_of(x, codes), _folds.by_class(key, codes)[:: -(-len(x) // _folds.VALIDATION_ROWS)]

    def nearest(keys: Tensor) -> tuple[Tensor, Tensor]:
        nonlocal start
        related, start = _folds.around(order, sample[start : start + len(keys)]), start + len(keys)
        keys.masked_fill_(related, torch.iinfo(keys.dtype).max)
        return keys.topk(k, largest=False).indices, len(x) - related.sum(1)

    indices, unrelated = concatenated((nearest(keys) for _, keys in ranked_blocks(x, x[sample])), len(sample))
    return codes[sample], codes[indices[:, : int(unrelated.min())]]


def _votes(params: Params, codes: Tensor) -> Tensor:
    counts = codes.new_zeros(len(codes), len(params.weights)).scatter_add_(1, codes, torch.ones_like(codes))
    return counts * params.weights


def _winners(params: Params, codes: Tensor) -> Tensor:
    def winners(block: Tensor) -> Tensor:
        return block.gather(1, _votes(params, block).gather(1, block).argmax(1, keepdim=True))[:, 0]

    return map_rows(winners, codes, (1 << 20) // len(params.weights))
