"""Figures that help to choose a cut, a radius or a number of clusters."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from fnunsup import _checks
from fnunsup.evaluate.choosing import COLUMNS, KComparison
from fnunsup.models import agglomerative, dbscan
from fnunsup.plot import _style

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_GREY = "0.45"
_Y_LABELS = {
    "elbow": "within-cluster sum of squares",
    "silhouette": "mean silhouette (higher is better)",
    "bic": "BIC (lower is better)",
    "stability": "adjusted Rand of resamples",
}


def dendrogram(
    params: agglomerative.Params,
    k: int | None = None,
    *,
    height: float | None = None,
    names: Sequence[Any] | None = None,
    leaves: int = 40,
    ax: "Axes | None" = None,
) -> "Axes":
    """The top of a hierarchy, down to `leaves` branches. A branch of several rows shows their count in brackets.

    A cut by `k` or `height` is drawn as a line, and cluster i of `agglomerative.cut` gets the i-th colour.
    """
    from matplotlib.collections import LineCollection

    cutting = k is not None or height is not None
    made = agglomerative.merges_made(params, k if cutting else 1, height)
    children, heights, sizes = (part.tolist() for part in params)
    rows = len(heights) + 1
    names = list(range(rows) if names is None else names.tolist() if hasattr(names, "tolist") else names)
    if len(names) != rows:
        raise ValueError(f"`names` has {len(names)} entries for {rows} rows; pass one for each row")
    hidden = max(0, rows - _checks.count("leaves", leaves, 2))
    clusters = agglomerative.cut(params, rows - made).tolist()
    for left, _ in children[:made]:
        clusters.append(clusters[left])

    def color(node: int) -> str:
        return _style.color(clusters[node]) if node < len(clusters) else _GREY

    tips, stack = [], [2 * rows - 2]
    while stack:  # no recursion: single linkage makes trees as deep as the data is long
        if (node := stack.pop()) < rows + hidden:
            tips.append(node)
        else:
            stack.extend(reversed(children[node - rows]))
    places = {node: (float(i), 0.0) for i, node in enumerate(tips)}
    segments, colors = [], []
    for node in range(rows + hidden, 2 * rows - 1):
        pair, top = children[node - rows], heights[node - rows]
        places[node] = (sum(places[child][0] for child in pair) / 2, top)
        for child in pair:
            segments.append([places[child], (places[child][0], top), places[node]])
            colors.append(color(child))

    ax = _style.axes(ax)
    ax.add_collection(LineCollection(segments, colors=colors))
    ticks = [_style.text(names[node]) if node < rows else f"({sizes[node - rows]})" for node in tips]
    ax.set_xticks(range(len(tips)), ticks, rotation=90, fontsize="small")
    ceiling = max(heights, default=0) or 1
    if cutting:
        levels = [0, *heights, 1.05 * ceiling]
        level = (levels[made] + levels[made + 1]) / 2 if height is None else min(float(height), levels[-1])
        ax.axhline(level, color=_GREY, linestyle="--", linewidth=1)
        ax.set_title(f"cut into {rows - made} cluster{'s' * (rows - made > 1)}", fontsize="medium")
    ax.set(xlim=(-1, len(tips)), ylim=(0, 1.08 * ceiling), ylabel="merge height")
    ax.set_xlabel("row, or (rows in the branch)" if hidden else "row")
    return ax


def k_distances(
    x: Any, min_samples: int = 5, *, eps: float | None = None, metric: str = "euclidean", ax: "Axes | None" = None
) -> "Axes":
    """The sorted `dbscan.k_distances`. A good `eps` lies where the curve turns upwards; the rows below it are cores."""
    distances = dbscan.k_distances(x, min_samples, metric=metric).sort().values.cpu().numpy()
    ax = _style.axes(ax)
    ax.plot(np.arange(1, len(distances) + 1), distances, **_style.line(0))
    if eps is not None:
        _checks.within("eps", eps, 0, open_low=True)
        label = f"eps = {float(eps):g}: {(distances <= float(eps)).mean():.1%} of rows are cores"
        ax.axhline(float(eps), color=_style.COLORS[3], linestyle="--", label=label)
        ax.legend(loc="upper left", fontsize="small")
    ax.set(xlabel="rows, sorted", ylabel=f"least eps that holds {min_samples} rows", ylim=(0, None))
    return ax


def k_comparison(comparison: KComparison, *, axes: "Sequence[Axes] | None" = None) -> "list[Axes]":
    """A panel for each criterion of `evaluate.choose_k`, with its choice ringed."""
    import matplotlib.pyplot as plt
    from matplotlib.ticker import MaxNLocator

    table, best, _ = comparison
    if axes is None:
        columns = 2 if len(best) == 4 else len(best)
        lines = math.ceil(len(best) / columns)
        axes = plt.subplots(lines, columns, figsize=(4.5 * columns, 3.3 * lines), layout="constrained")[1]
    panels = list(np.ravel(np.array(axes, dtype=object)))
    if len(panels) != len(best):
        raise ValueError(f"`axes` has {len(panels)} panels for {len(best)} criteria; pass one for each")
    for ax, (name, k) in zip(panels, best.items(), strict=True):
        values = table[COLUMNS[name]]
        ax.plot(table.index, values, marker="o", markersize=4, **_style.line(0))
        if name == "elbow" and values.min() > 0:
            ax.set_yscale("log")
        if name == "stability":
            band = table["stability_low"], table["stability_high"].clip(upper=1)
            ax.fill_between(table.index, *band, color=_style.COLORS[0], alpha=0.25, linewidth=0, label="95% interval")
            failures = table["failures"].sum()
            ax.legend(fontsize="small", title=f"{failures} resamples diverged" if failures else None)
        if k is not None:
            ax.plot(k, values[k], "o", markersize=12, fillstyle="none", markeredgewidth=2, color=_style.COLORS[3])
        ax.set_title(f"{'BIC' if name == 'bic' else name}: {'no choice' if k is None else f'k = {k}'}")
        ax.set(xlabel="clusters, k", ylabel=_Y_LABELS[name], xlim=(table.index[0] - 0.5, table.index[-1] + 0.5))
        ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    return panels
