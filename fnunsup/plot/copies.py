"""Samples beside the training images that they are most like."""

from typing import TYPE_CHECKING, Any

import torch

from fnunsup import _checks, metrics
from fnunsup.data.arrays import to_tensor
from fnunsup.evaluate._feature_sets import Features, matrices
from fnunsup.plot import _style
from fnunsup.plot.pictures import images

if TYPE_CHECKING:
    from matplotlib.axes import Axes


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
