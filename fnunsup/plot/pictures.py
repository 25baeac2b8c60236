"""Figures of images."""

import math
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from fnunsup import _checks
from fnunsup.plot import _style

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def images(x: Tensor, *, columns: int = 10, ax: "Axes | None" = None) -> "Axes":
    """Grey images of shape [n, height, width], with values in [0, 1], as one grid."""
    if x.ndim != 3:
        raise ValueError(f"`x` must be [n, height, width], not {tuple(x.shape)}; reshape it first")
    n, height, width = x.shape
    lines = math.ceil(n / _checks.count("columns", columns))
    # NaN is drawn as background, which separates the tiles.
    tiles = torch.nn.functional.pad(x.detach().cpu().float(), (0, 1, 0, 1, 0, lines * columns - n), value=math.nan)
    sheet = tiles.view(lines, columns, height + 1, width + 1).transpose(1, 2).flatten(2).flatten(0, 1)
    ax = _style.axes(ax)
    ax.imshow(sheet[:-1, :-1], cmap="gray", vmin=0, vmax=1, interpolation="nearest")
    ax.set_axis_off()
    return ax
