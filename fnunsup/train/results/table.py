"""The table for a paper: a row for each setting, with means, their intervals, and the best in bold."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from fnunsup import stats
from fnunsup.stats.rounding import Cell, score_cells
from fnunsup.train.engine.configs import Config
from fnunsup.train.results.comparisons import contrast
from fnunsup.train.results.labels import Labels
from fnunsup.train.results.outcomes import Outcome
from fnunsup.train.stopping import sign

if TYPE_CHECKING:
    from pandas import DataFrame


class Scored(NamedTuple):
    """One metric."""

    name: str
    mode: str | None
    outcomes: list[Outcome]  # of the settings that have the metric


class Entry(NamedTuple):
    row: frozenset[Any]
    column: Any  # the label of the pivot's value
    outcome: Outcome


def table(
    metrics: Sequence[Scored],
    settings: Sequence[Config],
    labels: Labels,
    *,
    pivot: str | None,
    bold: str,
    top: int | None,
    level: float,
    decimals: int | None,
    headers: Mapping[str, str],
) -> "DataFrame":
    """The frame that `Runs.table` describes."""
    import pandas

    def place(setting: Config) -> tuple[frozenset[Any], Any]:
        shown = labels.shown(setting)
        column = None if pivot is None else shown.pop(pivot)
        return frozenset(shown.items()), column

    rows, columns = (list(dict.fromkeys(axis)) for axis in zip(*map(place, settings), strict=True))
    entries = [[Entry(*place(outcome.setting), outcome) for outcome in metric.outcomes] for metric in metrics]
    if top is not None:
        ranked = sorted(entries[0], key=lambda entry: entry.outcome.rank(sign(str(metrics[0].mode))))
        rows = list(dict.fromkeys([*(entry.row for entry in ranked), *rows]))[:top]

    names = [name for name in dict.fromkeys(name for setting in settings for name in setting) if name != pivot]
    header = [headers.get(name, name) for name in names]
    body = [[dict(row).get(name) for name in names] for row in rows]
    for metric, own in zip(metrics, entries, strict=True):
        cells = _cells(own, set(rows), _best(own, metric.mode, bold, level, labels), level, decimals)
        for column in columns:
            parts = [headers.get(metric.name, metric.name)] if pivot is None or len(metrics) > 1 else []
            title = ", ".join(parts + ([] if pivot is None else [f"{headers.get(pivot, pivot)}={column}"]))
            while title in header:  # a setting's name, or that of another lambda
                title += "_"
            header.append(title)
            for row, line in zip(rows, body, strict=True):
                line.append(cells.get((row, column)))
    return pandas.DataFrame(body, columns=header, dtype=object)


def _cells(
    entries: list[Entry], rows: set[Any], best: set[Any], level: float, decimals: int | None
) -> dict[tuple[Any, Any], Cell]:
    entries = [entry for entry in entries if entry.row in rows]
    cells = score_cells(
        [stats.mean(entry.outcome.usable, level=level) for entry in entries],
        [entry.outcome.note for entry in entries],
        [entry[:2] in best for entry in entries],
        decimals,
    )
    return {entry[:2]: cell for entry, cell in zip(entries, cells, strict=True)}


def _best(entries: list[Entry], mode: str | None, within: str, level: float, labels: Labels) -> set[tuple[Any, Any]]:
    """The places of the bold cells. Only a setting with a score for every seed competes."""
    if mode is None:
        return set()
    contests: dict[Any, list[Entry]] = {}
    for entry in entries:
        if entry.outcome.usable and not entry.outcome.failures:
            contests.setdefault({"column": entry.column, "row": entry.row, "table": None}[within], []).append(entry)

    places = set()
    for rivals in contests.values():
        best = min((entry.outcome for entry in rivals), key=lambda outcome: outcome.rank(sign(mode)))
        for row, column, outcome in rivals:
            if outcome is best or min(len(outcome.scores), len(best.scores)) < 2:  # one seed allows no test
                tied = outcome.rank(1) == best.rank(1)
            else:
                _, _, ours, theirs = contrast(outcome, best, labels)
                test = stats.paired(ours, theirs, mode, level=level, comparisons=len(rivals) - 1)
                tied = not test.p_value < 1 - level
            if tied:
                places.add((row, column))
    return places
