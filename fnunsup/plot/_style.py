"""What all figures share: axes, colours, and text that stays text."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# Okabe and Ito's palette, which colour-blind readers can tell apart, without its faint yellow.
COLORS = ("#0072B2", "#E69F00", "#009E73", "#D55E00", "#56B4E9", "#CC79A7", "#000000")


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
