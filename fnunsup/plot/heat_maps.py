"""Figures of a matrix in the order of its biclusters."""

from typing import TYPE_CHECKING, Any

import numpy as np

from fnunsup import _columns
from fnunsup.data.arrays import as_matrix, column_order, to_numpy
from fnunsup.models import spectral_biclustering
from fnunsup.models.spectral_biclustering import Biclusters
from fnunsup.plot import _style

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def heat_map(
    x: Any,
    *,
    row_order: Any = None,
    column_order: Any = None,
    row_classes: Any = None,
    column_classes: Any = None,
    name: str = "value",
    ax: "Axes | None" = None,
) -> "Axes":
    """The rows and columns of `x` that the orders list, with their known classes as strips along the edges.

    Signed values get colours that are white at 0. The most extreme 2% of `x` share the colours at the ends.
    `name` heads the colour bar.

    Args:
        row_order, column_order: The indices to draw, in order. By default all are drawn as they come.
        row_classes, column_classes: A label for each row and for each column of `x`.
        ax: The Axes to draw on, by default those of a new figure.
    """
    values = to_numpy(as_matrix(x).double())
    rows, columns = (
        np.arange(n) if order is None else np.arange(n)[to_numpy(order)]
        for order, n in zip((row_order, column_order), values.shape, strict=True)
    )
    low, high = np.quantile(values, [0.01, 0.99])
    low, high = (low, high) if low < high else (values.min(), values.max())
    colors: dict[str, Any] = {"cmap": "cividis", "vmin": low, "vmax": high}
    if low < 0 < high:
        colors = {"cmap": "RdBu_r", "vmin": -max(-low, high), "vmax": max(-low, high)}
    ax = _style.axes(ax)
    # A mesh keeps the few columns of a tall matrix sharp, where an image would be smoothed both ways.
    mesh = ax.pcolormesh(values[rows][:, columns], rasterized=True, **colors)
    ax.figure.colorbar(mesh, ax=ax, label=_style.text(name), extend="both", pad=0.07, aspect=35)
    ax.set(xlabel="columns, reordered", ylabel="rows, reordered", ylim=(len(rows), 0))
    _strips(ax, row_classes=(row_classes, rows, len(values)), column_classes=(column_classes, columns, values.shape[1]))
    return ax


def biclusters(x: Any, found: spectral_biclustering.Params | Biclusters, **options: Any) -> "Axes":
    """A `heat_map`, with its `options`, in an order that makes outlined blocks of what was `found`."""
    from matplotlib.patches import Rectangle

    order = column_order(_columns.names_of(found), _columns.names_of(x), "found", "x")
    x = as_matrix(x)
    if isinstance(found, spectral_biclustering.Params):
        found = spectral_biclustering.biclusters(found)
    rows, columns = map(to_numpy, found)
    if (shape := (rows.shape[1], columns.shape[1])) != x.shape:
        raise ValueError(f"`found` is about a matrix of shape {shape}, but `x` is {tuple(x.shape)}")
    columns = columns[:, order]
    down, across = _order(rows), _order(columns)
    ax = heat_map(x, row_order=down, column_order=across, **options)
    for own_rows, own_columns in zip(rows[:, down], columns[:, across], strict=True):
        for top, bottom in _runs(own_rows):
            for left, right in _runs(own_columns):
                ax.add_patch(Rectangle((left, top), right - left, bottom - top, fill=False, linewidth=0.8))
    return ax


def _order(members: np.ndarray) -> np.ndarray:
    """Items by the biclusters that hold them, in the order of a Gray code, which splits few. Outsiders come last."""
    if not len(members):
        return np.arange(members.shape[1])
    return np.lexsort(~np.logical_xor.accumulate(members, 0)[::-1])


def _runs(members: np.ndarray) -> np.ndarray:
    """The start and end of each stretch of members."""
    return np.flatnonzero(np.diff(members, prepend=False, append=False)).reshape(-1, 2)


def _strips(ax: "Axes", **sides: tuple[Any, np.ndarray, int]) -> None:
    from matplotlib.patches import Patch

    looks: dict[str, dict[str, Any]] = {}
    for argument, (classes, order, n) in sides.items():
        if classes is None:
            continue
        names, codes = _style.coded(classes, argument, n)
        on_top = argument == "column_classes"
        strip = ax.inset_axes((0, 1.01, 1, 0.03) if on_top else (1.01, 0, 0.03, 1))
        for code, name in enumerate(names):
            turn, hue = divmod(len(looks), len(_style.COLORS))
            new = {"facecolor": _style.COLORS[hue], "hatch": ("", "///", "...")[turn % 3], "edgecolor": "white"}
            look = looks.setdefault(name, {**new, "linewidth": 0})
            for start, end in _runs(codes[order] == code):
                (strip.axvspan if on_top else strip.axhspan)(start, end, **look)
        if on_top:
            strip.set_xlim(0, len(order))
        else:
            strip.set_ylim(len(order), 0)
        strip.set_axis_off()
    if looks:
        _style.legend_above(ax, [Patch(**look) for look in looks.values()], list(looks), "known class", lift=0.04)
