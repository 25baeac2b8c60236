"""Figures of the results of a sweep. Failed runs and pruned settings are left out of means, and counted in a label."""

import functools
from typing import TYPE_CHECKING, Any

import numpy as np

from fnunsup import stats
from fnunsup.plot import _style
from fnunsup.plot._axis import Axis
from fnunsup.train.engine.configs import Config
from fnunsup.train.results.outcomes import pruned_steps
from fnunsup.train.results.runs import Metric, Runs, check_axis, name_of, outcomes, paired_scores

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def curves(
    runs: Runs, metric: str, *, statistic: str = "mean", level: float = 0.95, ax: "Axes | None" = None
) -> "Axes":
    """For each setting, `metric` over seeds against the step, with its interval as a band.

    A run that converged keeps its last value. A pruned setting is a thin grey line, up to its first pruning.

    Args:
        runs: The result of a sweep.
        statistic: "mean", "median" or "iqm", over the seeds.
        level: The confidence level of the interval.
        ax: The Axes to draw on, by default those of a new figure.
    """
    bands: list[Any] = []
    pruned: list[Any] = []
    for setting, group in runs.by_setting():
        steps, values = _curves_of(group, metric)
        name = (runs.labels.text(setting) or statistic) + _failures(len(group) - len(values), len(group), "diverged")
        (pruned if pruned_steps(group) else bands).append((name, steps, stats.estimate(values, statistic, level=level)))
    # In a search, settings that diverged on every seed would crowd the survivors out of the legend.
    drawn = [band for band in bands if len(band[1]) or not pruned]
    bands, lost = drawn, len(bands) - len(drawn)
    ax, lines, names = _style.axes(ax), [], [name for name, *_ in bands]
    for i, (_, steps, (center, low, high)) in enumerate(bands):
        lines += ax.plot(steps, center, marker="o" if len(steps) == 1 else None, **_style.line(i))
        ax.fill_between(steps, low, high, color=lines[-1].get_color(), alpha=0.25, linewidth=0)
    if pruned:
        lines.append(_faint_lines(ax, [(steps, estimate.value) for _, steps, estimate in pruned]))
        names.append(f"{len(pruned)} pruned" + (f", {lost} diverged" if lost else ""))
    ax.set(xlabel="step", ylabel=_style.text(metric))
    _legend(ax, lines, names, statistic, level)
    return ax


def sensitivity(
    runs: Runs, metric: Metric, against: str, *, statistic: str = "mean", level: float = 0.95, ax: "Axes | None" = None
) -> "Axes":
    """The final `metric` against the hyperparameter `against`, with a line for each setting of the others.

    Positive values that are spaced more evenly on a logarithmic axis get one. Other than numbers are categories.
    A pruned setting has no point. For sampled settings, use `search`.

    Args:
        runs: The result of a sweep.
        statistic: "mean", "median" or "iqm", over the seeds.
        level: The confidence level of the interval.
        ax: The Axes to draw on, by default those of a new figure.
    """
    groups = outcomes(runs, metric)
    check_axis("against", against, [group.setting for group in groups])
    axis = Axis(runs.labels, against, [group.setting[against] for group in groups])
    series: dict[str, list[tuple[float, ...]]] = {}
    for group, place in zip(groups, axis.places, strict=True):
        others = runs.labels.text({name: value for name, value in group.setting.items() if name != against})
        counts = group.failures, len(group.pruned), len(group.runs)
        point = place, *stats.estimate(group.usable, statistic, level=level), *counts
        series.setdefault(others or statistic, []).append(point)

    ax, lines, names = _style.axes(ax), [], []
    for i, (name, points) in enumerate(series.items()):
        x, center, low, high, failed, pruned, total = np.transpose(sorted(points))
        look = _style.line(i)
        if not axis.numeric:  # side by side, and with no line, for there is nothing between two categories
            x, look = x + 0.4 * ((i + 0.5) / len(series) - 0.5), {**look, "linestyle": "none"}
        lines.append(ax.errorbar(x, center, (center - low, high - center), marker="o", capsize=3, **look))
        lacking = {"failed": failed, "pruned": pruned}
        names.append(name + "".join(_failures(int(n.sum()), int(total.sum()), what) for what, n in lacking.items()))
    axis.label(ax)
    ax.set_ylabel(_name(metric))
    _legend(ax, lines, names, statistic, level)
    return ax


def differences(
    runs: Runs,
    metric: Metric,
    mode: str,
    *,
    baseline: Config | Runs | None = None,
    level: float = 0.95,
    ax: "Axes | None" = None,
) -> "Axes":
    """Each row of `runs.compare`: the difference on every seed, and their mean with its corrected interval.

    Args:
        metric, mode, baseline, level: As in `runs.compare`.
        ax: The Axes to draw on, by default those of a new figure.
    """
    family = paired_scores(runs, metric, baseline)
    results = [stats.paired(c.scores, c.baseline, mode, level=level, comparisons=len(family)) for c in family]
    ax, names = _style.axes(ax), []
    for i, (contrast, result) in enumerate(zip(family, results, strict=True)):
        gaps = np.array([a - b for a, b in zip(contrast.scores, contrast.baseline, strict=True)])
        gaps = gaps[np.isfinite(gaps)]
        dots = ax.scatter(gaps, i + np.linspace(0.12, 0.3, len(gaps)), s=12, color=_style.COLORS[1], linewidths=0)
        margin = result.high - result.difference
        bar = ax.errorbar(result.difference, i, xerr=margin, marker="o", capsize=3, color=_style.COLORS[0])
        failures = _failures(result.failures, len(contrast.scores), "pairs failed")
        names.append(_style.text(f"{runs.labels.text(contrast.setting) or 'runs'}\nvs {contrast.versus}{failures}"))
    ax.axvline(0, color=_style.COLORS[-1], linewidth=0.8, zorder=0)
    ax.set_yticks(range(len(family)), names, fontsize="small")
    better = "higher" if mode == "max" else "lower"
    ax.set(ylim=(len(family) - 0.4, -0.5), xlabel=f"difference in {_name(metric)} ({better} is better)")
    interval = f"mean, {_percent(level)} {'simultaneous ' if len(family) > 1 else ''}interval"
    above: dict[str, Any] = {"loc": "lower right", "bbox_to_anchor": (1, 1), "ncols": 2, "frameon": False}
    handles: list[Any] = [dots, bar]
    ax.legend(handles, ["one seed", interval], fontsize="small", **above)
    return ax


def _curves_of(group: Runs, metric: str) -> tuple[np.ndarray, np.ndarray]:
    """The steps, and the values [runs, steps] of the runs that did not diverge, up to the first that was pruned."""
    curves = [(run, *run.curve(metric)) for run in group]
    curves = [curve for curve in curves if curve[0].status != "diverged"]
    steps = max((own.numpy() for _, own, _ in curves), key=len, default=np.empty(0))
    if pruned_steps(group):  # after the first pruning, the mean would be that of the lucky seeds
        steps = functools.reduce(np.intersect1d, [own.numpy() for _, own, _ in curves])
        curves = [
            (run, own[kept], values[kept]) for run, own, values in curves for kept in [np.isin(own, steps).tolist()]
        ]
    for run, own, _ in curves:
        if not np.array_equal(own, steps[: len(own)] if run.status == "converged" else steps):
            raise ValueError("runs of one setting were evaluated at different steps; use one `steps` and `every`")
    values = [np.pad(own.double().cpu().numpy(), (0, len(steps) - len(own)), "edge") for *_, own in curves]
    return steps, np.reshape(values, (len(curves), len(steps)))


def _faint_lines(ax: "Axes", curves: list[tuple[np.ndarray, np.ndarray]]) -> Any:
    """Draw them behind the other lines, which the far-out ones must not squash. It gives one, for the legend."""
    ends = np.array(ax.dataLim.intervaly)
    look: dict[str, Any] = {"color": _style.GREY, "linewidth": 0.6, "marker": ".", "markevery": [-1], "zorder": 0}
    lines = [ax.plot(steps, values, **look)[0] for steps, values in curves]
    values = np.concatenate([values for _, values in curves])
    if np.isfinite(ends).all() and len(values):
        distances = np.abs(values - ends.mean())
        shown = np.concatenate([ends, values[distances <= 3 * np.quantile(distances, 0.75, method="lower")]])
        ax.dataLim.intervaly = shown.min(), shown.max()
        ax.autoscale_view()
    return lines[0]


def _legend(ax: "Axes", handles: list[Any], names: list[str], statistic: str, level: float) -> None:
    title = f"{statistic}, {_percent(level)} interval over seeds"
    if len(names) > _style.LINES:  # their looks repeat, and the legend would hide the figure
        handles, names = handles[-1:], [f"{names[-1]}, and {len(names) - 1} more"]
    ax.legend(handles, [_style.text(name) for name in names], fontsize="small", title=title, title_fontsize="small")


def _failures(count: int, total: int, what: str) -> str:
    return f" ({count} of {total} {what})" if count else ""


def _percent(level: float) -> str:
    return f"{100 * level:g}%"


def _name(metric: Metric) -> str:
    return _style.text(name_of(metric))
