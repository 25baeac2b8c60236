"""Known classes of rows or columns, for figures that show them beside what a method found."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from fnunsup.data.arrays import check_one_per_row, to_numpy
from fnunsup.plot import _style

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_SMALL_MARKERS = "ox^+s"  # at a few pixels, filled shapes look alike


def coded(labels: Any, name: str, rows: int) -> tuple[list[str], np.ndarray]:
    """The distinct labels as text, in order, and the index of each row's. Any value is drawn, a missing one too."""
    values = to_numpy(labels)
    check_one_per_row(values.shape, name, rows)
    distinct, codes = np.unique(values.astype(str) if values.dtype == object else values, return_inverse=True)
    return [_style.text(value) for value in distinct], codes


def scatter(ax: "Axes | None", xy: np.ndarray, labels: Any, *, size: float, alpha: float, title: str = "") -> "Axes":
    """Points with a look for each label, and with `labels` a legend beside them."""
    names, codes = coded(np.zeros(len(xy)) if labels is None else labels, "labels", len(xy))
    if len(names) > (most := len(_SMALL_MARKERS) * len(_style.COLORS)):
        raise ValueError(f"`labels` has {len(names)} values, but only {most} can be told apart; group them")
    ax, dots = _style.axes(ax), []
    for i in range(len(names)):
        own, look = xy[codes == i], _style.dot(i, _SMALL_MARKERS)
        dots.append(ax.scatter(own[:, 0], own[:, 1], size, alpha=alpha, lw=0.9 * (look["marker"] in "x+"), **look))
    if labels is not None:
        ax.legend(dots, names, title=title, loc="upper left", bbox_to_anchor=(1, 1), markerscale=(40 / size) ** 0.5)
    return ax


def legend_above(ax: "Axes", handles: Sequence[Any], names: Sequence[str], title: str, *, lift: float = 0.0) -> None:
    place: dict[str, Any] = {"loc": "lower center", "bbox_to_anchor": (0.5, 1 + lift), "ncols": min(len(names), 5)}
    ax.legend(handles, names, title=title, frameon=False, fontsize="small", title_fontsize="small", **place)
