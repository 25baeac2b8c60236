"""Accuracy against the number of labels."""

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from fnunsup import _checks, _columns, random, stats
from fnunsup.data.arrays import with_columns
from fnunsup.data.columns import encode
from fnunsup.evaluate import _folds, _labelled
from fnunsup.evaluate._labelled import Pair
from fnunsup.evaluate.linear import linear_probe
from fnunsup.random import Key
from fnunsup.stats.intervals import check_level

if TYPE_CHECKING:
    from pandas import DataFrame


def stratified_rows(key: Key, labels: Any, n: int) -> Tensor:
    """The numbers of `n` random rows, with the classes in proportion and each at least once.

    For one key, a smaller sample is part of every larger one.
    """
    classes, codes = encode(labels, "labels")
    _check_size("n", n, len(classes), len(codes))
    key = random.checked(key).to(labels.device if isinstance(labels, Tensor) else key.device)
    order = _folds.by_class(key, torch.as_tensor(codes, device=key.device))
    ordered = torch.as_tensor(codes, device=key.device)[order]
    counts = ordered.bincount()
    rank = torch.arange(len(order), device=key.device) - (counts.cumsum(0) - counts)[ordered]
    # Each class is spread evenly over one queue. The shuffle favours none of those that are due together.
    due = torch.where(rank == 0, 0, (rank.double() + 0.5) / counts[ordered])
    shuffle = random.permutation(random.fold_in(key, 0), len(order))
    return order[shuffle[due[shuffle].argsort(stable=True)[:n]]].sort().values


def label_curve(
    key: Key,
    train: Pair,
    test: Pair,
    counts: Iterable[int],
    *,
    repeats: int = 5,
    probe: Callable[[Key, Pair, Pair], Any] = linear_probe,
    level: float = 0.95,
) -> "DataFrame":
    """For each of `counts`, the mean test scores of `probe` over `repeats` stratified draws of that many rows.

    The probe sees only the rows drawn, so the labels that it is tuned on count too. One key draws the same
    rows for any features, which pairs the curves of different encoders. All of `train` is used only once.

    The columns are "labels", "accuracy" with the "low" and "high" of its t interval over the draws, the same
    three with "balanced_" in front, and "repeats".

    Args:
        train, test: Pairs (features, labels).
        level: The confidence level of the interval.
    """
    import pandas

    check_level(level)
    rows, classes = _labelled.training(train)
    test_x, test_labels = _labelled.unpacked(test, "test")
    test = _columns.aligned(test_x, rows.columns, "test", "train"), test_labels
    if not isinstance(counts, Iterable) or not (counts := list(counts)):
        raise TypeError("`counts` must be a list of numbers of labels, such as [100, 1000]")
    for count in counts:
        _check_size("counts", count, len(classes), len(rows.x))
    keys = [random.split(own) for own in random.split(key, _checks.count("repeats", repeats))]

    def scores(count: int, rows_key: Key, probe_key: Key) -> tuple[float, float]:
        chosen = slice(None) if count == len(rows.x) else stratified_rows(rows_key, rows.codes, count).cpu().numpy()
        drawn = with_columns(rows.x[chosen], rows.columns), _labelled.decoded(rows.codes[chosen], classes)
        result = probe(probe_key, drawn, test)
        return result.accuracy, result.balanced_accuracy

    table = []
    for count in sorted(set(counts)):
        draws = [scores(count, *own) for own in (keys[:1] if count == len(rows.x) else keys)]
        plain, balanced = (stats.mean(values, level=level) for values in zip(*draws, strict=True))
        table.append((count, *np.clip([*plain, *balanced], 0, 1), len(draws)))
    names = [prefix + name for prefix in ("", "balanced_") for name in ("accuracy", "low", "high")]
    return pandas.DataFrame(table, columns=["labels", *names, "repeats"])


def _check_size(name: str, n: int, classes: int, rows: int) -> None:
    if not classes <= _checks.count(name, n) <= rows:
        raise ValueError(f"`{name}` must be between the {classes} classes and the {rows} rows, not {n}")
