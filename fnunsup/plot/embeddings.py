"""Maps of the rows: from any projection or embedding, and from a self-organising map."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from fnunsup import _checks
from fnunsup.data import as_matrix
from fnunsup.data.arrays import as_vector, to_numpy
from fnunsup.metrics import neighborhoods
from fnunsup.models import som
from fnunsup.plot import _style

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def embedding(
    points: Any,
    labels: Any = None,
    *,
    values: Any = None,
    name: str | None = None,
    pair: tuple[int, int] = (0, 1),
    ax: "Axes | None" = None,
) -> "Axes":
    """A `pair` of the columns of `points`, to one scale, coloured by class `labels` or by continuous `values`.

    `points` may be params that have an `embedding`. `name` heads the legend or the colour bar.
    """
    y = as_matrix(points.embedding if isinstance(points, tuple) and hasattr(points, "embedding") else points, "points")
    if len(pair) != 2 or max(_checks.count("pair", i, 0) for i in pair) >= y.shape[1]:
        raise ValueError(f"`pair` is {pair}, but must name two of the {y.shape[1]} columns of `points`, from 0")
    if labels is not None and values is not None:
        raise ValueError("`labels` and `values` both set the colours; pass one")
    xy, title = to_numpy(y[:, list(pair)]), _style.text(name or "")
    size = min(30, max(2, 15_000 / len(y)))
    if values is None:
        ax = _style.scatter(ax, xy, labels, size=size, alpha=0.8, title=title)
    else:
        shades, ax = to_numpy(as_vector(values, "values", len(y))), _style.axes(ax)
        ax.figure.colorbar(ax.scatter(xy[:, 0], xy[:, 1], s=size, c=shades, lw=0), ax=ax, label=title or "value")
    ax.set_aspect("equal", adjustable="datalim")
    ax.set(xlabel=f"coordinate {pair[0] + 1}", ylabel=f"coordinate {pair[1] + 1}")
    return ax


def neighbor_agreement(
    embeddings: Sequence[Any], neighbors: int = 50, *, pair: tuple[int, int] = (0, 1), ax: "Axes | None" = None
) -> "Axes":
    """The first of the `embeddings`, with each point coloured by its `metrics.neighbor_agreement`, from 0 to 1.

    The dark points, whose neighbours change with the seed, are drawn last, so that no others hide them.
    """
    maps = neighborhoods.as_embeddings(embeddings)
    shares, order = neighborhoods.neighbor_agreement(maps, neighbors).sort(descending=True, stable=True)
    name = f"agreement on {neighbors} neighbours"
    ax = embedding(maps[0][order], values=shares, name=name, pair=pair, ax=ax)
    ax.collections[-1].set_clim(0, 1)
    return ax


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
    names, codes = _style.coded(np.full(len(units), "rows") if labels is None else labels, "labels", len(units))
    counts = np.zeros((distances.size, len(names)))
    np.add.at(counts, (units, codes), 1)
    hits, dots = counts.sum(1), []
    areas = hits / hits.max() * min(20, 170 / max(distances.shape)) ** 2
    for i in range(len(names)):
        own = np.flatnonzero((counts.argmax(1) == i) & (hits > 0))
        lines, columns = np.divmod(own, distances.shape[1])
        ax.scatter(columns, lines, s=areas[own], edgecolors="white", linewidths=0.6, **_style.dot(i))
        dots += ax.plot([], [], linestyle="none", **_style.dot(i))
    title = "area: number of rows" if labels is None else "colour: commonest class; area: number of rows"
    _style.legend_above(ax, dots, names, title)
    return ax
