"""Known classes of rows or columns, for figures that show them beside what a method found."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor

from fnunsup.plot import _style

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def coded(classes: Any, n: int, name: str) -> tuple[list[str], np.ndarray]:
    """The distinct classes as text, in order, and the index of each item's."""
    values = np.asarray(classes.cpu() if isinstance(classes, Tensor) else classes)
    if values.shape != (n,):
        raise ValueError(f"`{name}` must hold {n} labels, one for each, not have shape {values.shape}")
    distinct, codes = np.unique(values.astype(str) if values.dtype == object else values, return_inverse=True)
    return [_style.text(value) for value in distinct], codes


def legend_above(ax: "Axes", handles: Sequence[Any], names: Sequence[str], title: str, *, lift: float = 0.0) -> None:
    place: dict[str, Any] = {"loc": "lower center", "bbox_to_anchor": (0.5, 1 + lift), "ncols": min(len(names), 5)}
    ax.legend(handles, names, title=title, frameon=False, fontsize="small", title_fontsize="small", **place)
