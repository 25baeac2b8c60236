"""One machine's scores and alarms over time."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from fnunsup.anomaly import _series, alarming
from fnunsup.data.columns import column
from fnunsup.plot import _style

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def timeline(
    scores: Any,
    threshold: Any,
    *,
    time: Any = None,
    labels: Any = None,
    shares: Any = None,
    sensors: Sequence[str] | None = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """Scores against their threshold, with labelled faults shaded and a strip of alarms along the top.

    With `shares`, each alarm has the colour of the sensor with the largest. Rows with no score are marked below.

    Args:
        scores, threshold: As in `anomaly.alarms`, for one machine.
        time: Each row's time.
        labels: Whether each row is a fault.
        sensors: The names of the columns of `shares`.
        ax: The Axes to draw on, by default those of a new figure.
    """
    values = _series.numbers(scores, "scores", nan=True)
    limits, on = alarming.limits(threshold, len(values)), alarming.alarms(values, threshold, missing="quiet").numpy()
    times = column(np.arange(len(values)) if time is None else time, "time", len(values))
    x = (times.map(_style.text) if isinstance(times[0], str) else times).to_numpy()
    strips = [("alarm", on, _style.COLORS[3], 0.96)]
    if shares is not None:
        parts, names = alarming.named_shares(shares, sensors, len(values))
        leader, colors = parts.argmax(1).numpy(), (*_style.COLORS[1:], "#999999", _style.COLORS[0])
        strips = [
            (f"alarm: {_style.text(name)}", on & (leader == i), colors[i % len(colors)], 0.96)
            for i, name in enumerate(names)
        ]

    ax = _style.axes(ax)
    edge = ax.get_xaxis_transform()
    ax.plot(x, values, color=_style.COLORS[0], linewidth=1, label="score")
    ax.plot(x, limits, color="black", linestyle="--", linewidth=1, drawstyle="steps-post", label="threshold")
    if labels is not None and (faulty := _series.flags(labels, "labels", len(values))).any():
        ax.fill_between(x, 0, 1, where=faulty.tolist(), transform=edge, color="0.88", zorder=0, label="labelled fault")
    for name, rows, color, height in [*strips, ("no score", np.isnan(values), "0.4", 0.02)]:
        if rows.any():
            ax.plot(x[rows], np.full(rows.sum(), height), "|", transform=edge, color=color, markersize=9, label=name)
    ax.margins(x=0.01, y=0.12)
    ax.set(xlabel="row" if time is None else "time", ylabel="anomaly score")
    if times.dtype.kind == "M":
        from matplotlib.dates import ConciseDateFormatter

        ax.xaxis.set_major_formatter(ConciseDateFormatter(ax.xaxis.get_major_locator()))
    for handle in ax.legend(loc="upper left", bbox_to_anchor=(1, 1)).get_lines():
        handle.set_markeredgewidth(6)
    return ax
