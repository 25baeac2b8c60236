"""Figures of principal components."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from fnunsup import _checks, _columns
from fnunsup.data.arrays import column_order, to_numpy
from fnunsup.models import pca
from fnunsup.plot import _style

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def scree(params: pca.Params, x: Any, *, ax: "Axes | None" = None) -> "Axes":
    """Each component's share of the variance of `x`, and their running total."""
    shares = 100 * to_numpy(pca.explained(params, x))
    numbers, ax = np.arange(1, len(shares) + 1), _style.axes(ax)
    ax.bar(numbers, shares, color=_style.COLORS[0], label="each")
    ax.plot(numbers, shares.cumsum(), marker=".", label="cumulative", **_style.line(1))
    ax.set(xlabel="component", ylabel="share of variance (%)", ylim=(0, 103))
    ax.locator_params(axis="x", integer=True, min_n_ticks=1)
    ax.legend()
    return ax


def biplot(
    params: pca.Params,
    x: Any,
    *,
    labels: Any = None,
    names: Sequence[Any] | None = None,
    pair: tuple[int, int] = (0, 1),
    arrows: int = 10,
    ax: "Axes | None" = None,
) -> "Axes":
    """Rows as points in the plane of a `pair` of components, and features as arrows.

    An arrow is the projection of a step along its feature, the same step for all. Only the longest `arrows`
    are drawn. `labels` colour the rows, and `names` are those of the columns of `x`: by default a DataFrame's own.
    """
    k, features = params.components.shape
    if len(pair) != 2 or pair[0] == pair[1] or max(_checks.count("pair", i, minimum=0) for i in pair) >= k:
        raise ValueError(f"`pair` must be two different indices below k = {k}, not {pair}")
    arrows = _checks.count("arrows", arrows, minimum=0)
    points, shares, tips = (
        to_numpy(values)[..., list(pair)]
        for values in (pca.transform(params, x), pca.explained(params, x), params.components.T)
    )
    names = list(getattr(x, "columns", _columns.names_of(params) or range(features)) if names is None else names)
    if len(names) != features:
        raise ValueError(f"`names` has {len(names)} entries, but there are {features} features")
    tips = tips[column_order(_columns.names_of(params), _columns.names_of(x), "params", "x")]

    ax = _style.scatter(ax, points, labels, size=14, alpha=0.6)
    lengths = np.hypot(*tips.T)
    tips = tips * 0.8 * (np.abs(points).max() or 1) / (lengths.max() or 1)
    for i in np.argsort(-lengths, kind="stable")[: min(arrows, np.count_nonzero(lengths))]:
        _arrow(ax, tips[i], _style.text(names[i]))
    ax.set_aspect("equal", adjustable="datalim")
    xlabel, ylabel = (f"component {i + 1} ({share:.1%} of variance)" for i, share in zip(pair, shares, strict=True))
    ax.set(xlabel=xlabel, ylabel=ylabel)
    return ax


def _arrow(ax: "Axes", tip: np.ndarray, name: str) -> None:
    """The name continues the line of its arrow, which keeps those of neighbours apart."""
    ax.annotate("", tuple(tip), (0, 0), arrowprops={"arrowstyle": "->", "shrinkA": 0, "shrinkB": 0})
    left, angle = tip[0] < 0, np.degrees(np.arctan2(tip[1], tip[0]))
    side = "right" if left else "left"
    ax.text(tip[0], tip[1], name, ha=side, va="center", rotation=angle + 180 * left, rotation_mode="anchor", size=9)
    ax.update_datalim([(1.1 + 0.05 * min(len(name), 30)) * tip])
    ax.autoscale_view()
