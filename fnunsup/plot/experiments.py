"""Figures of the results of a sweep."""

from typing import TYPE_CHECKING

import numpy as np

from fnunsup import stats
from fnunsup.plot import _style
from fnunsup.train.runs import Runs, label

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def curves(runs: Runs, metric: str, *, ax: "Axes | None" = None, level: float = 0.95) -> "Axes":
    """For each setting, the mean of `metric` over seeds against the step, with its interval as a band.

    Diverged runs are left out and counted in the legend. A run that converged keeps its last value.
    """
    ax = _style.axes(ax)
    lines, names = [], []
    for i, (setting, group) in enumerate(runs.by_setting()):
        readings = [run.curve(metric) for run in group if run.status != "diverged"]
        steps = max((steps for steps, _ in readings), key=len, default=np.empty(0))
        values = [np.pad(values.cpu().numpy(), (0, len(steps) - len(values)), "edge") for _, values in readings]
        mean, low, high = np.reshape([stats.mean(column, level=level) for column in np.transpose(values)], (-1, 3)).T
        lines += ax.plot(steps, mean, marker="o" if len(steps) == 1 else None, **_style.line(i))
        ax.fill_between(steps, low, high, color=lines[-1].get_color(), alpha=0.25, linewidth=0)
        name = ", ".join(f"{key}={label(value)}" for key, value in setting.items()) or "mean"
        failures = len(group) - len(readings)
        names.append(_style.text(name + (f" ({failures} of {len(group)} diverged)" if failures else "")))
    ax.set(xlabel="step", ylabel=_style.text(metric))
    ax.legend(lines, names, fontsize="small", title=f"band: {level:.0%} interval over seeds", title_fontsize="small")
    return ax
