"""Figures of the tables that `fu.evaluate` makes of features. Several tables, by name, are drawn together."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from fnunsup.plot import _style

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from pandas import DataFrame


def label_curves(
    tables: "DataFrame | Mapping[str, DataFrame]", *, balanced: bool = False, ax: "Axes | None" = None
) -> "Axes":
    """Accuracy against the number of labels, with intervals, from `label_curve`.

    Args:
        tables: One table, or a dict of them by name.
        balanced: Whether to draw the balanced accuracy.
        ax: The Axes to draw on, by default those of a new figure.
    """
    named, ax, lines = _named(tables), _style.axes(ax), []
    for i, table in enumerate(named.values()):
        center, margins = _bars(table, balanced)
        lines.append(ax.errorbar(table["labels"], center, margins, marker="o", capsize=3, **_style.line(i)))
    ax.set(xscale="log", xlabel="labelled rows", ylabel=_score(balanced))
    counts = sorted({count for table in named.values() for count in table["labels"]})
    if len(counts) <= 8:
        ax.set_xticks(counts, [f"{count:,}" for count in counts])
        ax.set_xticks([], minor=True)
    _legend(ax, lines, named)
    return ax


def accuracies(
    tables: "DataFrame | Mapping[str, DataFrame]", *, balanced: bool = False, ax: "Axes | None" = None
) -> "Axes":
    """Each row of `robustness`, `by_subgroup` or `sensitive_probe`, with its interval and any chance level.

    Args:
        tables: One table, or a dict of them by name.
        balanced: Whether to draw the balanced accuracy.
        ax: The Axes to draw on, by default those of a new figure.
    """
    named, ax = _named(tables), _style.axes(ax)
    lines: list[Any] = []
    places: dict[str, int] = {}
    for i, table in enumerate(named.values()):
        rows = [places.setdefault(name, len(places)) for name in _row_names(table)]
        y = np.add(rows, 0.5 * ((i + 0.5) / len(named) - 0.5))
        center, margins = _bars(table, balanced)
        lines.append(ax.errorbar(center, y, xerr=margins, fmt="o", capsize=3, color=_style.color(i)))
        if "chance" in table:
            chance = ax.scatter(table["chance" if balanced else "majority"], y, s=200, marker="|", color="black")
    names = list(named)
    if any("chance" in table for table in named.values()):
        lines, names = [*lines, chance], [*names, "chance" if balanced else "commonest value"]
    ax.set_yticks(list(places.values()), list(places))
    ax.set(ylim=(len(places) - 0.5, -0.5), xlabel=_score(balanced))
    _legend(ax, lines, names)
    return ax


def _named(tables: Any) -> dict[str, Any]:
    named = dict(tables) if isinstance(tables, Mapping) else {"": tables}
    if not named or not all({"accuracy", "low", "high"} <= set(getattr(t, "columns", ())) for t in named.values()):
        raise TypeError("`tables` must be a table of scores from fu.evaluate, or a dict of them by name")
    return named


def _bars(table: "DataFrame", balanced: bool) -> tuple[np.ndarray, np.ndarray]:
    center, low, high = (table[("balanced_" if balanced else "") + name] for name in ("accuracy", "low", "high"))
    return center.to_numpy(), np.stack([center - low, high - center])


def _row_names(table: "DataFrame") -> list[str]:
    """From the columns before the scores."""
    names = [name for name in table.columns[: table.columns.get_loc("accuracy")] if name != "rows"]
    texts = [", ".join(map(_style.text, values)) for values in table[names].itertuples(index=False)]
    return [f"{text} (n = {n:,})" for text, n in zip(texts, table["rows"], strict=True)] if "rows" in table else texts


def _score(balanced: bool) -> str:
    return "balanced accuracy" if balanced else "accuracy"


def _legend(ax: "Axes", handles: list[Any], names: Iterable[str]) -> None:
    if shown := {_style.text(name): handle for name, handle in zip(names, handles, strict=True) if name != ""}:
        ax.legend(shown.values(), shown.keys(), fontsize="small")
