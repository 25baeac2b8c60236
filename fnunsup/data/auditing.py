"""What to know about a table before trusting a figure measured on it."""

import itertools
from collections.abc import Hashable, Iterator, Mapping, Sequence
from os import PathLike
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from fnunsup.data import _repeats
from fnunsup.data.arrays import refuse_sparse, to_numpy
from fnunsup.data.columns import changes
from fnunsup.data.times import Span, longest_step_in_hindsight, ticks

if TYPE_CHECKING:
    from pandas import DataFrame

# The problem, its column, the rows that have it, and a detail.
Finding: TypeAlias = tuple[str, Hashable, np.ndarray, str]


def audit(
    data: Any,
    *,
    time: Hashable = None,
    group: Hashable = None,
    ignore: Sequence[Hashable] = (),
    max_gap: Span | None = None,
) -> "DataFrame":
    """A row for each problem in a table, or in a dict of splits such as {"train": ..., "test": ...}.

    It finds duplicate rows within and across splits, constant columns, and missing or infinite values.
    A frozen sensor repeats a reading in over 10 rows of a `group`, and over four times as long as it otherwise does.
    With a `time` column it finds gaps, repeated times, time running backwards and splits that overlap in time, each
    within one `group`. `max_gap` is by default five times the median of a group's first 100 steps.
    Rows are compared without `time`, `group` and
    the columns to `ignore`, such as labels. `first_row` counts from 0 within its split.

    >>> audit({"train": np.array([[1, 2], [3, 4]]), "test": np.array([[5, 6], [3, 4]])}).values.tolist()
    [['test', 'duplicate rows across splits', '', 1, 1, "also in 'train'"]]
    """
    import pandas

    tables = {name: _frame(x, name) for name, x in (data if isinstance(data, Mapping) else {"data": data}).items()}
    if not tables:
        raise ValueError("`data` is empty; pass a table, or a dict of them")
    roles = [name for name in (time, group, *([ignore] if isinstance(ignore, str) else ignore)) if name is not None]
    columns = list(next(iter(tables.values())))
    if missing := [name for name in roles if name not in columns]:
        raise ValueError(f"there is no column {missing[0]!r}; the columns are {columns}")
    for name, table in tables.items():
        if set(table) != set(columns):
            raise ValueError(f"split {name!r} has the columns {list(table)}, but the first has {columns}")
    if not (features := [name for name in columns if name not in roles]):
        raise ValueError("no column is left to compare rows by; `ignore` fewer")

    findings = [(name, finding) for name, table in tables.items() for finding in _in_columns(table, roles)]
    findings += [(name, own) for name, table in tables.items() for own in _frozen(table, features, time, group)]
    findings += _duplicates(tables, features)
    if time is not None:
        findings += [(name, own) for name, table in tables.items() for own in _in_time(table, time, group, max_gap)]
        findings += _overlaps(tables, time, group)
    return pandas.DataFrame(
        [
            (split, problem, column, int(rows.sum()), int(rows.argmax()), detail)
            for split, (problem, column, rows, detail) in findings
            if rows.any()
        ],
        columns=["split", "problem", "column", "rows", "first_row", "detail"],
    )


def _frame(x: Any, name: Hashable) -> "DataFrame":
    import pandas

    if isinstance(x, tuple | str | PathLike):
        raise TypeError(f"`{name}` must be one table or array, not a {type(x).__name__}; see read_table, or pass its x")
    refuse_sparse(x, name)
    if not len(x):
        raise ValueError(f"`{name}` has no rows")
    if not isinstance(x, pandas.DataFrame):
        x = pandas.DataFrame(to_numpy(x).reshape(len(x), -1))
    if repeated := x.columns[x.columns.duplicated()].tolist():
        raise ValueError(f"`{name}` has the column {repeated[0]!r} more than once; rename them")
    halves = x.columns[x.dtypes == np.float16]  # which pandas cannot group by
    return x.astype(dict.fromkeys(halves, np.float32)).reset_index(drop=True)


def _in_columns(table: "DataFrame", roles: list[Hashable]) -> Iterator[Finding]:
    for name, column in table.items():
        missing = column.isna() | column.isin([""]) if column.dtype.kind == "O" else column.isna()
        yield "missing values", name, missing.to_numpy(), ""
        if column.dtype.kind == "f":
            yield "infinite values", name, np.isinf(column.to_numpy(float, na_value=np.nan)), ""
        if name not in roles and column.nunique() == 1 and len(column) > 1:
            yield "constant column", name, column.notna().to_numpy(), f"always {column.dropna().iloc[0]}"


def _frozen(table: "DataFrame", features: list[Hashable], time: Hashable, group: Hashable) -> Iterator[Finding]:
    members = [np.arange(len(table))] if group is None else list(table.groupby(group, observed=True).indices.values())
    for name in (name for name in features if table[name].dtype.kind in "iuf"):
        values, stuck = table[name].to_numpy(float, na_value=np.nan), np.zeros(len(table), bool)
        for rows in members:
            if len(known := rows[np.isfinite(values[rows])]):
                stuck[known] = _repeats.frozen(values[known])
        # Without times the rows may be no series, and a coarse column, such as a pixel's, repeats by chance.
        if stuck.any() and (time is not None or changes(values[~stuck]).mean() > 0.9):
            yield "frozen sensor", name, stuck, f"stuck at {values[stuck.argmax()]:g}"


def _duplicates(tables: dict[Hashable, "DataFrame"], features: list[Hashable]) -> Iterator[tuple[Hashable, Finding]]:
    import pandas

    joined = pandas.concat([table[features] for table in tables.values()], keys=range(len(tables)))
    kinds = joined.groupby(features, dropna=False, sort=False, observed=True).ngroup()  # equal for equal rows
    for i, name in enumerate(tables):
        yield name, ("duplicate rows", "", kinds.loc[i].duplicated().to_numpy(), "")
        for j, earlier in enumerate(list(tables)[:i]):
            shared = kinds.loc[i].isin(kinds.loc[j]).to_numpy()
            yield name, ("duplicate rows across splits", "", shared, f"also in {earlier!r}")


def _groups(table: "DataFrame", time: Hashable, group: Hashable) -> dict[Hashable, Any]:
    """The known times of each group, indexed by row."""
    times = table[time].dropna()
    return dict(iter(times.groupby(table[group] if group is not None else np.zeros(len(times)), observed=True)))


def _in_time(table: "DataFrame", time: Hashable, group: Hashable, max_gap: Span | None) -> Iterator[Finding]:
    gaps, backwards, repeated = np.zeros((3, len(table)), bool)
    longest, unit = 0.0, ""
    for own in _groups(table, time, group).values():
        times, per_second = ticks(own)
        order = np.argsort(times, kind="stable")
        steps, later = np.diff(times[order]), own.index[order[1:]]
        is_gap = steps > longest_step_in_hindsight(steps, max_gap, per_second)
        gaps[later], repeated[later], backwards[own.index[1:]] = is_gap, steps == 0, np.diff(times) < 0
        longest, unit = max(longest, steps[is_gap].max(initial=0) / per_second), " s" if per_second > 1 else ""
    yield "gaps in time", time, gaps, f"the longest is {longest:g}{unit}"
    yield "repeated times", time, repeated, ""
    yield "time goes backwards", time, backwards, ""


def _overlaps(
    tables: dict[Hashable, "DataFrame"], time: Hashable, group: Hashable
) -> Iterator[tuple[Hashable, Finding]]:
    grouped = {name: _groups(table, time, group) for name, table in tables.items()}
    for earlier, name in itertools.combinations(tables, 2):
        inside = np.zeros(len(tables[name]), bool)
        for shared in grouped[earlier].keys() & grouped[name].keys():
            others, own = grouped[earlier][shared], grouped[name][shared]
            inside[own.index] = own.between(others.min(), others.max()) | (own.min() < others.min() < own.max())
        yield name, ("splits overlap in time", time, inside, f"with {earlier!r}")
