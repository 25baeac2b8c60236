"""A ranked queue of events for a person to review in a spreadsheet, and the threshold that the verdicts suggest."""

import copy
import csv
from collections.abc import Hashable, Mapping
from functools import partial
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from fnunsup.anomaly.thresholds import cheapest, in_key_order
from fnunsup.data._csv import read_table
from fnunsup.data._csv._cells import cells_of_any_length
from fnunsup.stats.tables import from_spreadsheet_text, spreadsheet_text

if TYPE_CHECKING:
    from pandas import DataFrame

_DTYPES = {"rank": "Int64", "first_row": "Int64", "last_row": "Int64", "peak": float, "threshold": float}
_NUMBERS = list(_DTYPES)
_TEXTS = ["machine", "regime", "start", "end", "sensor", "verdict", "note"]
_LEADING = ["rank", *_TEXTS]
_VERDICTS = ["fault", "false alarm", "unsure", ""]


def write(events: "DataFrame", path: str | PathLike[str]) -> None:
    """`anomaly.events` as CSV, with an empty `verdict` and `note` for the reviewer.

    Text that a spreadsheet would take for a formula, number or date gets a leading apostrophe, which `read` removes.
    An existing file is replaced only if it is a queue that nobody has written in.
    """
    path = Path(path).expanduser()
    if absent := [name for name in _NUMBERS[1:] if name not in events]:
        raise ValueError(f"`events` lacks the columns {absent}; pass the table that anomaly.events gives")
    table = events.assign(rank=np.arange(1, len(events) + 1), **{name: "" for name in _TEXTS if name not in events})
    table = table[_LEADING + [name for name in table if name not in _LEADING]]
    if path.exists() and not _untouched(path, len(table.columns)):
        raise FileExistsError(f"{path} has a reviewer's work in it, or is no queue; write to a new file")
    escaped = partial(spreadsheet_text, reversible=True)
    for name in table:
        if name in _TEXTS or table[name].dtype.kind not in "biuf":
            table[name] = table[name].astype(object).map(escaped, na_action="ignore")
    # Excel reads UTF-8 only after a byte-order mark.
    table.rename(columns=escaped).to_csv(path, index=False, encoding="utf-8-sig", quoting=csv.QUOTE_NONNUMERIC)


def read(path: str | PathLike[str], **options: Any) -> "DataFrame":
    """A queue, however a spreadsheet saved it. `options` are those of `data.read_table`.

    A verdict is "fault", "false alarm", "unsure" or empty, in any letter case. Every line break within a cell
    comes back as a line feed.
    """
    import pandas

    header, *rows = _lines(Path(path).expanduser())
    if not rows and header[: len(_LEADING)] == _LEADING:  # a quiet spell, which the reader would refuse
        return pandas.DataFrame(columns=_NUMBERS + _TEXTS).astype(_DTYPES)
    queue = read_table(path, text=_TEXTS, columns=_NUMBERS, **{"totals": "keep", **options}).astype(_DTYPES)
    for name in _TEXTS:
        queue[name] = queue[name].map(from_spreadsheet_text)
    return queue.assign(verdict=_verdicts(queue))


def next_threshold(queue: "DataFrame", current: float, *, miss: float, false_alarm: float) -> float:
    """The threshold at which the reviewed events would have cost least, given the cost of one event of each kind.

    Nobody saw what lay below `current`, so the result is never lower. Without verdicts it is `current`.
    """
    verdicts = _verdicts(queue)
    judged = verdicts.isin(_VERDICTS[:2]) & queue["peak"].notna()  # no threshold acts on a missing score
    peaks, faulty = queue["peak"][judged].to_numpy(float), (verdicts[judged] == "fault").to_numpy()
    return max(float(current), cheapest(peaks, faulty, miss, false_alarm))


def next_thresholds(
    queue: "DataFrame", current: Mapping[Any, float], by: str | list[str], *, miss: float, false_alarm: float
) -> dict[Hashable, float]:
    """`next_threshold` for each group of `thresholds.per_group`. `by` is "machine", "regime" or a list of both."""
    columns = in_key_order(current, [by] if isinstance(by, str) else by)
    rows = [tuple(map(str, row)) for row in queue[columns].itertuples(index=False)]
    names = {key: tuple(map(str, key if isinstance(key, tuple) else [key])) for key in current}
    if unknown := sorted(set(rows) - set(names.values())):
        raise ValueError(
            f"the queue has the {columns} {unknown}, but `current` has thresholds only for {list(current)}"
        )
    found = copy.copy(current) if isinstance(current, dict) else dict(current)
    for key, name in names.items():
        own = queue.loc[[row == name for row in rows]]
        found[key] = next_threshold(own, current[key], miss=miss, false_alarm=false_alarm)
    return found


def _verdicts(queue: "DataFrame") -> Any:
    given = queue["verdict"].fillna("").astype(str)
    verdicts = given.str.replace(r"[\s_-]+", " ", regex=True).str.strip().str.lower()
    if (wrong := ~verdicts.isin(_VERDICTS)).any():
        raise ValueError(
            f"the verdict of event {wrong.argmax() + 1} from the top is {given[wrong].iloc[0]!r}; "
            f"write one of {_VERDICTS[:-1]} or nothing, and put remarks under `note`"
        )
    return verdicts


def _untouched(path: Path, columns: int) -> bool:
    """Whether the file is laid out as `write` left it. One that a spreadsheet saved in another way counts as work."""
    header, *rows = _lines(path)
    same = header[: len(_LEADING)] == _LEADING and all(len(row) == columns for row in [header, *rows])
    return same and not any(row[header.index("verdict")] or row[header.index("note")] for row in rows)


@cells_of_any_length()
def _lines(path: Path) -> list[list[str]]:
    with path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
        return list(csv.reader(file)) or [[]]
