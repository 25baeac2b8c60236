"""What all figures share: axes, colours, plain text, and a look for each known class."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from fnunsup.data.arrays import check_one_per_row, to_numpy

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# Okabe and Ito's palette, which colour-blind readers can tell apart, without its faint yellow.
COLORS = ("#0072B2", "#E69F00", "#009E73", "#D55E00", "#56B4E9", "#CC79A7", "#000000")
GREY = "#999999"
LINES = 4 * len(COLORS)  # that `line` can tell apart

_SMALL_MARKERS = "ox^+s"  # at a few pixels, filled shapes look alike


def axes(ax: "Axes | None") -> "Axes":
    """`ax`, or that of a new figure."""
    if ax is not None:
        return ax
    import matplotlib.pyplot as plt

    return plt.subplots(layout="constrained")[1]


def color(i: int) -> str:
    return COLORS[i % len(COLORS)]


def line(i: int) -> dict[str, Any]:
    """A distinct look for the i-th line."""
    return {"color": color(i), "linestyle": ("-", "--", ":", "-.")[i // len(COLORS) % 4]}


def dot(i: int, markers: str = "os^Dv") -> dict[str, Any]:
    """A distinct look for the points of the i-th class."""
    return {"color": color(i), "marker": markers[i // len(COLORS) % len(markers)]}


def text(value: Any) -> str:
    """A user's label as plain text, which matplotlib will not read as mathematics."""
    return str(value).replace("$", r"\$")


def coded(labels: Any, name: str, rows: int) -> tuple[list[str], np.ndarray]:
    """The distinct labels as text, in order, and the index of each row's. Any value is drawn, a missing one too."""
    values = to_numpy(labels)
    check_one_per_row(values.shape, name, rows)
    distinct, codes = np.unique(values.astype(str) if values.dtype == object else values, return_inverse=True)
    return [text(value) for value in distinct], codes


def scatter(ax: "Axes | None", xy: np.ndarray, labels: Any, *, size: float, alpha: float, title: str = "") -> "Axes":
    """Points with a look for each label, and with `labels` a legend beside them."""
    names, codes = coded(np.zeros(len(xy)) if labels is None else labels, "labels", len(xy))
    if len(names) > (most := len(_SMALL_MARKERS) * len(COLORS)):
        raise ValueError(f"`labels` has {len(names)} values, but only {most} can be told apart; group them")
    ax, dots = axes(ax), []
    for i in range(len(names)):
        own, look = xy[codes == i], dot(i, _SMALL_MARKERS)
        dots.append(ax.scatter(own[:, 0], own[:, 1], size, alpha=alpha, lw=0.9 * (look["marker"] in "x+"), **look))
    if labels is not None:
        ax.legend(dots, names, title=title, loc="upper left", bbox_to_anchor=(1, 1), markerscale=(40 / size) ** 0.5)
    return ax


def legend_above(ax: "Axes", handles: Sequence[Any], names: Sequence[str], title: str, *, lift: float = 0.0) -> None:
    place: dict[str, Any] = {"loc": "lower center", "bbox_to_anchor": (0.5, 1 + lift), "ncols": min(len(names), 5)}
    ax.legend(handles, names, title=title, frameon=False, fontsize="small", title_fontsize="small", **place)
