"""What all figures share."""

from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# Okabe and Ito's palette, which colour-blind readers can tell apart, without its faint yellow.
COLORS = ("#0072B2", "#E69F00", "#009E73", "#D55E00", "#56B4E9", "#CC79A7", "#000000")
MARKERS = "o^sDv"


def axes(ax: "Axes | None") -> "Axes":
    """`ax`, or that of a new figure."""
    if ax is not None:
        return ax
    import matplotlib.pyplot as plt

    return plt.subplots(layout="constrained")[1]


def line(i: int) -> dict[str, Any]:
    """A distinct look for the i-th line."""
    return {"color": COLORS[i % len(COLORS)], "linestyle": ("-", "--", ":", "-.")[i // len(COLORS) % 4]}


def text(value: Any) -> str:
    """A user's label as plain text, which matplotlib will not read as mathematics."""
    return str(value).replace("$", r"\$")


def groups(labels: Any, rows: int) -> dict[str, np.ndarray]:
    """The rows of each label."""
    if labels is None:
        return {"": np.arange(rows)}
    values = np.asarray(labels.cpu() if hasattr(labels, "cpu") else labels)
    if values.shape != (rows,):
        raise ValueError(f"`labels` must have one entry for each of the {rows} rows, not shape {values.shape}")
    distinct, index = np.unique(values.astype(str) if values.dtype == object else values, return_inverse=True)
    if len(distinct) > (most := len(MARKERS) * len(COLORS)):
        raise ValueError(f"`labels` has {len(distinct)} values, but only {most} can be told apart; group them")
    return {text(label): np.flatnonzero(index == i) for i, label in enumerate(distinct)}
