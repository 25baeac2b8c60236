"""The figure of a search: how each setting scored, and how far it got."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from fnunsup.plot import _style
from fnunsup.plot._axis import Axis
from fnunsup.train.results.outcomes import Outcome, pruned_text
from fnunsup.train.results.runs import Metric, Runs, check_axis, name_of, outcomes
from fnunsup.train.stopping import sign

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_SHADES = 5  # of pruned settings
_ACROSS = 4  # panels


def search(
    runs: Runs,
    metric: Metric,
    mode: str,
    *,
    against: str | Sequence[str] | None = None,
    ax: "Axes | Sequence[Axes] | None" = None,
) -> list["Axes"]:
    """A panel for each hyperparameter, with a point for each setting: its mean `metric` over seeds.

    A pruned setting shows its value when it was pruned, and is darker the further it got. A star marks the first of
    `runs.best_settings`. Settings that failed, or are so bad that they would squash the rest, lie on the bad edge.
    Values that are spread more evenly on a logarithmic axis get one.

    Args:
        runs: The result of a sweep.
        metric: The name of a metric, or a function that scores a run.
        mode: Whether "min" or "max" is better.
        against: The hyperparameters, by default all that vary.
        ax: An Axes for each of them, by default those of a new figure.
    """
    factor, groups = sign(mode), outcomes(runs, metric)
    names = _names(runs, [group.setting for group in groups], against)
    panels = _panels(ax, len(names))
    values = np.array([_reached(group, metric) for group in groups])
    edge = factor * _worst_shown(factor * values, [bool(group.usable) for group in groups])
    beyond, heights = factor * values > factor * edge, np.where(factor * values <= factor * edge, values, edge)
    layers = _layers(groups, np.isfinite(values), factor)

    for name, panel in zip(names, panels, strict=True):
        axis = Axis(runs.labels, name, [group.setting[name] for group in groups])
        spread = 0 if axis.numeric else 0.4  # so that the points of a category do not hide each other
        x, handles = axis.places + spread * (np.arange(len(groups)) * 0.618 % 1 - 0.5), []
        for _, members, look in layers:
            inside, outside = members & ~beyond, members & beyond
            handles.append(panel.scatter(x[inside], heights[inside], **look))
            if outside.any():
                pointing: dict[str, Any] = look | {"marker": "^" if factor > 0 else "v"}
                panel.scatter(x[outside], heights[outside], **pointing)
        axis.label(panel)
    texts = [text for text, _, _ in layers]
    if beyond.any():
        handles.append(panels[-1].scatter([], [], 16, _style.GREY, marker="^" if factor > 0 else "v"))
        texts.append("off the scale")
    for panel in panels[::_ACROSS]:
        panel.set_ylabel(_style.text(name_of(metric)))
    place: dict[str, Any] = {"loc": "upper left", "bbox_to_anchor": (1, 1), "frameon": False, "fontsize": "small"}
    panels[min(len(panels), _ACROSS) - 1].legend(handles, texts, **place)
    return panels


def _names(runs: Runs, settings: list[dict[str, Any]], against: str | Sequence[str] | None) -> list[str]:
    if against is None:
        shared = [name for name in (settings or [{}])[0] if all(name in setting for setting in settings)]
        against = [name for name in shared if len({runs.labels.of(name, own[name]) for own in settings}) > 1]
    if not (names := [against] if isinstance(against, str) else list(against)):
        raise ValueError("no hyperparameter varies between the runs; sweep over several settings, or pass `against`")
    for name in names:
        check_axis("against", name, settings)
    return names


def _panels(ax: Any, count: int) -> list["Axes"]:
    if ax is not None:
        if len(panels := list(np.ravel(ax))) != count:
            raise ValueError(f"`ax` must have an Axes for each of the {count} hyperparameters, not {len(panels)}")
        return panels
    import matplotlib.pyplot as plt

    rows, across = math.ceil(count / _ACROSS), min(count, _ACROSS)
    size = 2 + 2.8 * across, 3.2 * rows
    panels = list(np.ravel(plt.subplots(rows, across, figsize=size, sharey=True, layout="constrained")[1]))
    for spare in panels[count:]:
        spare.remove()
    return panels[:count]


def _reached(group: Outcome, metric: Metric) -> float:
    """The mean final score, or that of the runs that were pruned first. NaN if there is none."""
    scores = group.usable
    if group.pruned:
        first = [run for run in group.runs if run.status == "pruned" and run.record["steps_taken"] == min(group.pruned)]
        scores = [float(metric(run)) if callable(metric) else run.final(metric) for run in first]
    return float(np.mean(scores)) if scores and np.isfinite(scores).all() else math.nan


def _worst_shown(costs: np.ndarray, trained: list[bool]) -> float:
    """The greatest cost that is not far out among all the settings, or among those that trained to the end."""
    worst = []
    for own in costs[np.isfinite(costs)], costs[trained]:
        if len(own):
            upper = np.quantile(own, 0.75, method="lower" if len(own) > 3 else "higher")
            worst.append(own[own <= upper + 3 * (upper - own.min())].max() if upper > own.min() else own.max())
    return float(max(worst, default=0))


def _layers(groups: list[Outcome], scored: np.ndarray, factor: int) -> list[tuple[str, np.ndarray, dict[str, Any]]]:
    """The text, members and look of each kind of point, from the back."""
    from matplotlib import colormaps

    steps = np.array([min(group.pruned, default=0) for group in groups]) * scored
    rungs = np.unique(steps[steps > 0])
    shades = np.array_split(rungs, min(len(rungs), _SHADES)) if len(rungs) else []
    layers: list[tuple[str, np.ndarray, dict[str, Any]]] = [("failed", ~scored, {"marker": "x", "color": "k", "s": 18})]
    for i, own in enumerate(shades):
        share = (i + 1) / len(shades)
        look = {"color": colormaps["Blues"](0.25 + 0.7 * share), "s": 8 + 16 * share, "linewidths": 0}
        layers.append((pruned_text(own.tolist()), np.isin(steps, own), look))
    trained, failures = scored & (steps == 0), np.array([group.failures > 0 for group in groups])
    layers.append(("some seeds failed", trained & failures, {"edgecolor": _style.COLORS[1], "facecolor": "none"}))
    layers.append(("trained to the end", trained & ~failures, {"color": _style.COLORS[1], "linewidths": 0}))
    best = np.arange(len(groups)) == min(range(len(groups)), key=lambda i: groups[i].rank(factor))
    layers.append(("best", best & trained, {"marker": "*", "color": _style.COLORS[3], "s": 150, "linewidths": 0}))
    return [layer for layer in layers if layer[1].any()]
