"""Figures of images."""

import math
from typing import TYPE_CHECKING, Any

import torch

from fnunsup import _checks, metrics
from fnunsup.data.arrays import to_tensor
from fnunsup.evaluate.extraction import Features, matrices
from fnunsup.plot import _style

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_GAP = (0.36, 0.5, 0.64, 1.0)  # a blue, so that no shade of grey merges with the space between images


def images(x: Any, *, columns: int = 10, limits: tuple[float, float] | None = None, ax: "Axes | None" = None) -> "Axes":
    """Images of shape [n, height, width], or [n, 1 or 3, height, width], as one grid.

    `limits` are the values drawn as black and white: 0 and 255 for uint8, and otherwise 0 and 1, widened
    to hold every value. A pixel that is NaN is transparent.

    Args:
        columns: The most images in one line of the grid.
        ax: The Axes to draw on, by default those of a new figure.
    """
    x = to_tensor(x, "x").detach().cpu()
    if not x.numel() or not (x.ndim == 3 or (x.ndim == 4 and x.shape[1] in (1, 3))):
        raise ValueError(
            f"`x` must be [n, height, width] or [n, 1 or 3, height, width], not {tuple(x.shape)}; reshape it first"
        )
    white, x = 255 if x.dtype == torch.uint8 else 1, x.double()
    finite = x.nan_to_num(0, 0, 0)
    low, high = limits or (min(0, float(finite.min())), max(white, float(finite.max())))
    if not low < high:
        raise ValueError(f"`limits` must be (black, white) with black below white, not {limits}")
    x = ((x - low) / (high - low)).clamp(0, 1).reshape(len(x), -1, *x.shape[-2:])
    n, _, height, width = x.shape
    columns = min(n, _checks.count("columns", columns))
    lines = math.ceil(n / columns)
    rgba = torch.cat([x.nan_to_num().expand(-1, 3, -1, -1), ~x.isnan().any(1, keepdim=True)], 1)
    tiles = x.new_tensor(_GAP)[:, None, None].repeat(lines * columns, 1, height + 1, width + 1)
    tiles[:n, :, :-1, :-1] = rgba
    sheet = tiles.view(lines, columns, 4, height + 1, width + 1).permute(0, 3, 1, 4, 2).flatten(2, 3).flatten(0, 1)
    ax = _style.axes(ax)
    ax.imshow(sheet[:-1, :-1].numpy(), interpolation="nearest")
    ax.set_axis_off()
    return ax


def nearest_images(
    train: Any,
    samples: Any,
    *,
    count: int = 10,
    neighbors: int = 3,
    features: Features = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """The `count` samples most like copies, each above its nearest training images. Shapes are as in `images`.

    Samples are ranked by the distance to their nearest training image over that to the sixth nearest, which is
    written below them: 0 is a copy. Distance alone would pick plain images, which are near to everything.

    Args:
        train, samples: The training images and the generated ones.
        neighbors: The number of training images to show below each sample.
        features: A function of a batch, in whose output the distances are taken. By default they are in pixels.
        ax: The Axes to draw on, by default those of a new figure.
    """
    train, samples = to_tensor(train, "train"), to_tensor(samples, "samples")
    if train.ndim not in (3, 4):
        raise ValueError(f"`train` and `samples` must be images, not shape {tuple(train.shape)}; reshape them first")
    if _checks.count("neighbors", neighbors) > len(train):
        raise ValueError(f"`neighbors` is {neighbors}, but `train` has only {len(train)} images; lower it")
    count = _checks.count("count", count)
    rows, queries = matrices(features, train=train, samples=samples)
    indices, squares = metrics.nearest_neighbors(rows, min(len(rows), max(neighbors, 6)), queries=queries)
    ratios = (squares[:, 0] / squares[:, :6].amax(1)).sqrt().nan_to_num(0)
    shown = ratios.argsort(stable=True)[:count]
    tiles = torch.cat([samples[shown], train[indices[shown, :neighbors].T.flatten()]])
    ax = images(tiles, columns=len(shown), ax=ax)
    height, width = train.shape[-2:]
    ax.axhline(height, color=_style.COLORS[1], linewidth=2)
    labels = ["sample", *(f"training {i + 1}" for i in range(neighbors))]
    ax.set_yticks([i * (height + 1) + (height - 1) / 2 for i in range(len(labels))], labels)
    ax.set_xticks([i * (width + 1) + (width - 1) / 2 for i in range(len(shown))], [f"{r:.2f}" for r in ratios[shown]])
    ax.set(xlabel="distance to the nearest training image ÷ to the sixth nearest", frame_on=False)
    ax.tick_params(length=0)
    ax.set_axis_on()
    return ax
