"""Figures of a self-organising map."""

from typing import TYPE_CHECKING, Any

import numpy as np

from fnunsup.data.arrays import to_numpy
from fnunsup.models import som
from fnunsup.plot import _classes, _style

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def u_matrix(params: som.Params, x: Any = None, labels: Any = None, *, ax: "Axes | None" = None) -> "Axes":
    """The U-matrix, whose dark ridges part clusters.

    With `x`, each unit gets a marker whose area is the number of rows that it wins. With their `labels`
    too, the marker is that of the commonest class there.
    """
    from matplotlib.ticker import MaxNLocator

    if x is None and labels is not None:
        raise ValueError("`labels` describes the rows of `x`; pass `x` too")
    distances = to_numpy(som.u_matrix(params))
    ax = _style.axes(ax)
    image = ax.imshow(distances, cmap="Greys", interpolation="nearest")
    ax.figure.colorbar(image, ax=ax, label="mean distance to neighbouring prototypes")
    ax.set(xlabel="column of the grid", ylabel="line of the grid")
    for axis in ax.xaxis, ax.yaxis:
        axis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    if x is None:
        return ax
    units = to_numpy(som.assign(params, x))
    names, codes = _classes.coded(np.full(len(units), "rows") if labels is None else labels, "labels", len(units))
    counts = np.zeros((distances.size, len(names)))
    np.add.at(counts, (units, codes), 1)
    hits, dots = counts.sum(1), []
    areas = hits / hits.max() * min(20, 170 / max(distances.shape)) ** 2
    for i in range(len(names)):
        own = np.flatnonzero((counts.argmax(1) == i) & (hits > 0))
        lines, columns = np.divmod(own, distances.shape[1])
        ax.scatter(columns, lines, s=areas[own], edgecolors="white", linewidths=0.6, **_style.dot(i))
        dots += ax.plot([], [], linestyle="none", **_style.dot(i))
    title = "area: rows won" if labels is None else "commonest class; area: rows won"
    _classes.legend_above(ax, dots, names, title)
    return ax
