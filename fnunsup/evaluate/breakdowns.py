"""What one accuracy hides: corrupted inputs, subgroups, and attributes that the features give away.

The intervals are for the sampling of test rows, with the classifier fixed. Where consecutive rows tend to be right
or wrong together, as overlapping windows do, they count as fewer.
"""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from statistics import NormalDist
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from fnunsup import _checks, _columns, random
from fnunsup.data.arrays import as_array, with_columns
from fnunsup.data.columns import by_name, encode
from fnunsup.evaluate import _labelled
from fnunsup.evaluate._dependence import rows_per_draw
from fnunsup.evaluate._labelled import Pair
from fnunsup.evaluate.linear import linear_probe
from fnunsup.random import Key
from fnunsup.stats.intervals import check_level

if TYPE_CHECKING:
    from pandas import DataFrame

_ROWS_AT_ONCE = 256
_SCORES = ["accuracy", "low", "high", "balanced_accuracy", "balanced_low", "balanced_high"]


@torch.no_grad()
def robustness(
    key: Key,
    predict: Callable[[Tensor], Any],
    test: Pair,
    corruptions: Mapping[Any, Callable[[Key, Tensor], Tensor]],
    *,
    level: float = 0.95,
) -> "DataFrame":
    """The scores of `predict(x) -> labels` on the test inputs, "clean" and after each `fn(key, x)`.

    Beside the scores and their intervals, "drop" is the accuracy lost and "changed" the share of predictions
    that differ from the clean ones. All corruptions get the same keys, so strengths of one kind are paired.

    Args:
        test: A pair (inputs, labels).
        corruptions: A dict from names to functions `fn(key, x)`, such as those of `data.augment`.
        level: The confidence level of the interval.
    """
    import pandas

    check_level(level)
    if not isinstance(corruptions, Mapping) or not all(map(callable, corruptions.values())) or "clean" in corruptions:
        raise TypeError("`corruptions` must be a dict from names, other than 'clean', to functions fn(key, x)")
    x, labels = _labelled.unpacked(test, "test")
    columns, x = _columns.names_of(x), as_array(x, "test").detach()
    encode(labels, "test", len(x))
    key = random.checked(key).to(x.device)

    def predictions(corrupt: Callable[[Key, Tensor], Tensor]) -> np.ndarray:
        parts = []
        for i, rows in enumerate(x.split(_ROWS_AT_ONCE)):
            corrupted = with_columns(corrupt(random.fold_in(key, i), rows.clone()), columns)
            names, codes = encode(predict(corrupted), "predict(x)", len(rows))
            parts.append(names[codes])
        return np.concatenate(parts)

    predicted = {name: predictions(fn) for name, fn in {"clean": lambda key, x: x, **corruptions}.items()}
    table = pandas.DataFrame(
        [(name, *_scores(*_labelled.correct(labels, own), level)) for name, own in predicted.items()],
        columns=["corruption", *_SCORES],
    )
    changed = [(own != predicted["clean"]).mean() for own in predicted.values()]
    return table.assign(drop=table["accuracy"][0] - table["accuracy"], changed=changed)


def by_subgroup(labels: Any, predictions: Any, groups: Any, *, level: float = 0.95) -> "DataFrame":
    """The "rows", scores and intervals of each subgroup, and its "gap" in accuracy from all rows together.

    `groups` has a value for each row. A DataFrame or dict of such columns gives each combination that occurs.

    Args:
        labels, predictions: The true and the predicted class of each row.
        level: The confidence level of the interval.
    """
    import pandas

    check_level(level)
    right, codes = _labelled.correct(labels, predictions)
    columns = {}
    for name, values in by_name(groups, "group").items():
        if name in ("rows", "gap", *_SCORES):
            raise ValueError(f"`groups` has a column {name!r}, and so does the result; rename it")
        distinct, index = encode(values, "groups", len(right))
        columns[name] = distinct[index]
    table = []
    for group, members in pandas.DataFrame(columns).groupby(list(columns)):
        rows = members.index.to_numpy()
        table.append((*group, len(rows), *_scores(right[rows], codes[rows], level), right[rows].mean() - right.mean()))
    return pandas.DataFrame(table, columns=[*columns, "rows", *_SCORES, "gap"])


def sensitive_probe(
    key: Key,
    train: Pair,
    test: Pair,
    *,
    probe: Callable[[Key, Pair, Pair], Any] | None = None,
    permutations: int = 999,
    level: float = 0.95,
) -> "DataFrame":
    """How well `probe` reads an attribute from the features. `train` and `test` are pairs (features, attribute).

    An attribute has a value for each row; a DataFrame or dict gives several, and a row of the result for each.
    Compare "balanced_accuracy" with "chance", and "accuracy" with "majority", the share of the commonest value.
    "p_value" ranks the balanced accuracy among those for `permutations` shuffles of the test set's values, or
    rotations where its rows are related. The default probe is linear, with balanced class weights.
    A score at chance does not clear the features: another probe may do better.
    """
    import pandas

    check_level(level)
    probe = probe or partial(linear_probe, class_weights="balanced")
    probe_key, *shuffle_keys = random.split(key, 1 + _checks.count("permutations", permutations))
    (x, known), (test_x, hidden) = _labelled.unpacked(train, "train"), _labelled.unpacked(test, "test")
    test_x = as_array(_columns.aligned(test_x, _columns.names_of(x), "test", "train"), "test").detach()
    x = with_columns(as_array(x, "train").detach(), _columns.names_of(x))
    known, hidden = by_name(known, "attribute"), by_name(hidden, "attribute")
    if known.keys() != hidden.keys():
        raise ValueError(f"`train` has the attributes {list(known)}, but `test` has {list(hidden)}; give both the same")
    table = []
    for name, values in hidden.items():
        truth = encode(values, "test", len(test_x))
        counts = np.bincount(truth.codes)
        if len(counts) < 2:
            raise ValueError(f"`test` has only one value of {name!r}, so there is nothing to tell apart")
        predictions = probe(probe_key, (x, known[name]), (test_x, values)).predictions
        guesses = _labelled.recoded(predictions, truth.names, len(test_x))
        orders = _null_orders(shuffle_keys, guesses, truth.codes)
        null = np.array([_labelled.recalls(guesses[order] == truth.codes, truth.codes)[0].mean() for order in orders])
        scores = _scores(guesses == truth.codes, truth.codes, level)
        p_value = (1 + (null >= scores[3] - 1e-12).sum()) / (1 + permutations)
        table.append((name, *scores, 1 / len(counts), counts.max() / counts.sum(), p_value))
    return pandas.DataFrame(table, columns=["attribute", *_SCORES, "chance", "majority", "p_value"])


def _null_orders(keys: list[Key], guesses: np.ndarray, codes: np.ndarray) -> Iterator[np.ndarray]:
    """Shuffles of the rows; or rotations if guesses and values both come in runs, which a shuffle would break up."""
    rows = len(codes)
    in_runs = (codes[1:] == codes[:-1]).mean() > np.square(np.bincount(codes) / rows).sum()
    if in_runs and rows_per_draw(torch.tensor(guesses == codes), torch.tensor(codes)) > 1:
        return (np.roll(np.arange(rows), int(random.randint(key, (), 0, rows))) for key in keys)
    return (random.permutation(key, rows).cpu().numpy() for key in keys)


def _scores(right: np.ndarray, codes: np.ndarray, level: float) -> tuple[float, ...]:
    hits, classes = torch.tensor(right), torch.tensor(codes)
    by_class = classes.argsort(stable=True)
    whole = _mean_share(right.mean(keepdims=True), np.array([len(right) / rows_per_draw(hits, classes)]), level)
    recalls, counts = _labelled.recalls(right, codes)
    return *whole, *_mean_share(recalls, counts / rows_per_draw(hits[by_class], classes[by_class]), level)


def _mean_share(shares: np.ndarray, rows: np.ndarray, level: float) -> tuple[float, float, float]:
    """The mean of independent proportions. Their Wilson intervals' margins add in squares (Newcombe, 1998)."""
    pull = NormalDist().inv_cdf((1 + level) / 2) ** 2 / rows
    center = (shares + pull / 2) / (1 + pull)
    margin = np.sqrt(pull * shares * (1 - shares) + pull**2 / 4) / (1 + pull)
    below, above = (np.linalg.norm(center + sign * margin - shares) / len(shares) for sign in (-1, 1))
    return float(shares.mean()), float(max(0, shares.mean() - below)), float(min(1, shares.mean() + above))
