"""A map of the rows, from any projection or embedding."""

from typing import TYPE_CHECKING, Any

from fnunsup import _checks
from fnunsup.data import as_matrix
from fnunsup.data.arrays import as_vector, to_numpy
from fnunsup.plot import _classes, _style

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
        ax = _classes.scatter(ax, xy, labels, size=size, alpha=0.8, title=title)
    else:
        shades, ax = to_numpy(as_vector(values, "values", len(y))), _style.axes(ax)
        ax.figure.colorbar(ax.scatter(xy[:, 0], xy[:, 1], s=size, c=shades, lw=0), ax=ax, label=title or "value")
    ax.set_aspect("equal", adjustable="datalim")
    ax.set(xlabel=f"coordinate {pair[0] + 1}", ylabel=f"coordinate {pair[1] + 1}")
    return ax
