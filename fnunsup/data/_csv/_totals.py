"""Rows that are the total or the mean of other rows.

An honest row can equal such a sum by chance: 1, 2, 3 does. So each column that adds up gives odds against chance,
a label multiplies them, and a row counts as a total when its odds pass a bar. All odds here are logarithms.
"""

import re
from math import log
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from pandas import DataFrame

# A label only adds to the odds, so a total in any other language is found by its numbers.
_TOTAL = re.compile(
    r"\b(?:(?:sub|sous|grand|del)?tot(?:a+l[eist]*|aux|\b)|(?:zwischen|gesamt|del)?sum(?:m?[ae]|s)?|somm?[ae]?|overall"
    r"|(?:ins)?gesamt(?:ergebnis)?|ergebnis|i alt|sammanlagt|samtals|yhteensä|kokku|kopā|iš viso|razem|ogółem|celkem"
    r"|součet|spolu|skupaj|ukupno|összesen|(?:ara ?)?toplam|jumlah?|tổng|kabuuan|σύνολο|итого?|всего|сумма|разом"
    r"|всього|усього|общо|укупно|(?:ال)?مجموع|(?:ال)?[إا]جمالي|جمع|סה.?כ|סך הכל)\b"
    r"|[合总總小総][计計]|[总總]和|汇总|^[計计계]$|[합총소]계|รวม|कुल|योग|মোট|மொத்தம்"
)
_MEAN = re.compile(
    r"\b(?:mean|average|avg|mittel(?:wert)?|durchschnitt|ø|moyenne|m[eé]di[ae]|promedio|gemiddelde?|medel(?:värde)?"
    r"|g[jen]+msnitt?|keskiarvo|średnia|průměr|átlag|ortalama|rata-rata|среднее|середнє|(?:ال)?متوسط|ממוצע)\b|平均|평균|औसत"
)
_NAMED, _BLANK, _ROUNDED, _DISAGREES = log(1000), log(20), log(1 / 3), log(1 / 5)
_BAR, _BAR_OF_A_MEAN, _BAR_AMONG_SUBTOTALS = log(100), log(100_000), log(10)
_PASSES = 20  # each finds the next of the subtotals that have no label
_SAMPLE = 100  # rows at each end, which show how a column is rounded
_ROUNDING = 5e-4  # of a number written with four digits


class _Table(NamedTuple):
    values: np.ndarray  # [rows, columns], NaN where there is no number
    lines: np.ndarray
    says_total: np.ndarray
    says_mean: np.ndarray  # or total, as a pivot table of means calls its last row
    blank: np.ndarray  # in a column that is mostly filled
    unit: np.ndarray  # of each column: its usual last decimal place
    step: np.ndarray  # the multiple of that in which it moves


def check(cells: "DataFrame", labels: "DataFrame", values: np.ndarray) -> None:
    """Refuse totals, subtotals and means, below their rows or above. `values` has the numbers among the `cells`."""
    if len(cells) < 2 or not values.size:
        return
    with np.errstate(all="ignore"):
        codes, says = _labels(labels)
        found = _above_or_below(_table(cells, values, says[:, codes]))
        # "Average" beside "Poor" and "Good" is a category: most of its rows do not add up, and a few do by chance.
        uses, hits = (np.bincount(own.ravel(), minlength=says.shape[1]) for own in (codes, codes[found]))
        if found.any() and (categories := says & (uses > 1) & (2 * hits < uses)).any():
            found = _above_or_below(_table(cells, values, (says & ~categories)[:, codes]))
    if lines := cells.index[found].tolist():
        subject = f"line {lines[0]} is" if len(lines) == 1 else f"line {lines[0]} and {len(lines) - 1} more are"
        raise ValueError(
            f"{subject} the total or the mean of other lines, by the look of it; pass skip={lines}, "
            "or totals='keep' if every line is data"
        )


def _labels(labels: "DataFrame") -> tuple[np.ndarray, np.ndarray]:
    """A code for each cell, and for each code whether it says total, and whether it says mean."""
    import pandas

    codes, texts = pandas.factorize(labels.to_numpy().ravel())
    texts = [text[:100].lower().replace("_", " ") for text in texts]
    says = np.array([[bool(word.search(text)) for text in texts] for word in (_TOTAL, _MEAN)], bool)
    return codes.reshape(labels.shape), says


def _table(cells: "DataFrame", values: np.ndarray, says: np.ndarray) -> _Table:
    says_total, says_mean = says.sum(2) > 0
    empty = cells.to_numpy() == ""
    blank = empty[:, empty.mean(0) <= 1 / 3].any(1)

    values = np.where(np.isfinite(values), values, np.nan)
    sample = np.nan_to_num(values if len(values) < 2 * _SAMPLE else np.r_[values[:_SAMPLE], values[-_SAMPLE:]])
    places = np.sort(np.where(sample == 0, np.inf, _last_place(sample)), 0)
    unit = places[np.maximum((sample != 0).sum(0) - 1, 0) // 2, np.arange(sample.shape[1])].clip(max=1)
    step = unit * np.gcd.reduce((sample / unit).round().clip(-(2**62), 2**62).astype(np.int64)).clip(min=1)
    return _Table(values, cells.index.to_numpy(), says_total, says_total | says_mean, blank, unit, step)


def _last_place(values: np.ndarray) -> np.ndarray:
    """1 for 120, and 0.01 for 1.25. Past twelve digits it is the twelfth."""
    noise = 1e-12 * np.abs(values)
    place = noise
    for digits in range(12, -1, -1):
        place = np.where(np.abs(values - values.round(digits)) <= noise, 10.0**-digits, place)
    return np.maximum(place, noise)


def _above_or_below(table: _Table) -> np.ndarray:
    upside_down = _Table._make([*(rows[::-1] for rows in table[:-2]), *table[-2:]])
    found = _search(table, 0)
    return found if found.any() else _search(upside_down, log(10))[::-1]


def _search(table: _Table, handicap: float) -> np.ndarray:
    """Each row against all above it, and against those since the last total, label or line left out."""
    rows = len(table.values)
    top, last, found = np.zeros(rows, int), np.arange(rows) == rows - 1, np.zeros(rows, bool)
    inner = np.where(last, 0, log(rows / 2)) + handicap  # the more rows are tried, the more chance can do
    # Under subtotals, the grand total is half of all that is above it.
    half = np.where(last[:, None], 2 * table.values, table.values)
    subtotals = rows > 5 and _sum_odds(table._replace(values=half), top, last)[-1] > _BAR + handicap + log(5)
    for _ in range(_PASSES):
        rest = table._replace(values=np.where(found[:, None], np.nan, table.values))
        starts = _block_starts(table, found)
        bar = _BAR_AMONG_SUBTOTALS if subtotals or found[:-1].any() else _BAR + inner
        new = np.zeros(rows, bool)
        for own in [top, starts] if starts.any() else [top]:
            new |= _sum_odds(rest, own, ~found) > bar
            new |= _mean_odds(rest, own, last | table.says_mean) > _BAR_OF_A_MEAN + inner
        if not new.any():
            break
        found |= new
    return found | (last & subtotals)


def _block_starts(table: _Table, found: np.ndarray) -> np.ndarray:
    """For each row, the first row of the block that ends just above it."""
    ends = (found | table.says_mean)[:-1] | (np.abs(np.diff(table.lines)) > 1)
    starts = np.maximum.accumulate(np.where(np.r_[True, ends], np.arange(len(found)), 0))
    return np.r_[0, starts[:-1]]


def _sum_odds(table: _Table, starts: np.ndarray, tried: np.ndarray) -> np.ndarray:
    terms, odds = np.nan_to_num(table.values), np.full(len(starts), -np.inf)
    rows = np.flatnonzero(tried)
    x, sums = table.values[rows], _sums(terms, starts, rows)
    tolerance = table.unit * np.sqrt(rows - starts[rows] + 1)[:, None] + _ROUNDING * np.abs(x)
    near = np.abs(x - sums) <= np.maximum(tolerance, (x == x.round()) / 2)
    if table.says_total[-1] and table.says_total.sum() == 1:  # it may count rows that are left out
        near[-1] |= (rows[-1] == len(starts) - 1) & (x[-1] > sums[-1]) & (sums[-1] > 0) & (rows[-1] > 1)
    balanced = table.says_total[rows, None] & (_sums(terms != 0, starts, rows) > 0)
    some = (near & ((sums != 0) | balanced)).any(1)
    rows, x, sums, near = rows[some], x[some], sums[some], near[some]

    named, size = table.says_total[rows], rows - starts[rows]
    error, norm = np.abs(x - sums), np.sqrt(_sums(terms**2, starts, rows))
    # How finely it agrees, times how far such a sum stands out from its terms
    column_odds = np.log(np.abs(sums) / (2 * error + table.step)) + 2 * np.log(np.abs(sums) / norm).clip(min=0)
    column_odds = (column_odds + _ROUNDED * (error > table.step / 2)).clip(min=0)
    telling = near & (np.abs(np.abs(sums) - norm) > _ROUNDING * np.abs(x))  # or else it only repeats one term
    telling &= (named | (telling & ~_continues(table, rows)).any(1))[:, None]
    hint = np.where(named, _NAMED, _BLANK * table.blank[rows] - log(5) * (size == 2))
    odds[rows] = _joined(np.where(telling, column_odds, 0), near, x) + hint
    return odds


def _mean_odds(table: _Table, starts: np.ndarray, tried: np.ndarray) -> np.ndarray:
    odds, rows = np.full(len(starts), -np.inf), np.flatnonzero(tried)
    # About a middle value: the squares keep their digits, and a column that is mostly one value gives no odds.
    middle = np.sort(np.nan_to_num(table.values[:: 1 + len(starts) // _SAMPLE]), 0)
    middle = middle[len(middle) // 2]
    terms, x, named = np.nan_to_num(table.values - middle), table.values[rows], table.says_mean[rows]
    counts = _sums(~np.isnan(table.values), starts, rows)
    means = _sums(terms, starts, rows) / counts
    spread = np.sqrt((_sums(terms**2, starts, rows) / counts - means**2).clip(min=0))
    error, place = np.abs(x - middle - means), _last_place(x)
    width = 2 * error + np.where(place < table.unit, place, table.step)
    column_odds = np.where((x != middle) | (len(starts) < 10), np.log(spread / width).clip(min=0), 0)
    near = error <= (place + table.unit / np.sqrt(counts)) / 2 + 1e-6 * np.abs(x)
    joined = _joined(column_odds, near, x) + np.where(named, 2 * _NAMED, _BLANK * table.blank[rows])
    odds[rows] = np.where((near & (spread > 0)).any(1), joined, -np.inf)
    return odds


def _sums(terms: np.ndarray, starts: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """For each of `rows`, the sum from its start to the row before it."""
    running = np.zeros((len(terms), terms.shape[1]))
    np.cumsum(terms[:-1], 0, out=running[1:])
    return running[rows] - running[starts[rows]]


def _continues(table: _Table, rows: np.ndarray) -> np.ndarray:
    """Whether a value is just the next of a progression, as in 10, 20, 30 and in 1, 2, 4, 8."""
    x, before, earlier = (table.values[np.maximum(rows - lag, 0)] for lag in range(3))
    slack = np.minimum(2 * table.unit, np.abs(x) / 50) + _ROUNDING * np.abs(x)
    return (np.abs(2 * before - earlier - x) <= slack) | (np.abs(before**2 / earlier - x) <= slack)


def _joined(column_odds: np.ndarray, near: np.ndarray, x: np.ndarray) -> np.ndarray:
    """Columns with the same odds are copies or multiples of each other, and count once."""
    agreeing = np.sort(np.where(near, np.nan_to_num(column_odds, posinf=0), 0), 1)
    distinct = np.diff(agreeing, axis=1, prepend=0) > 1e-9
    return (agreeing * distinct).sum(1) + _DISAGREES * (~near & ~np.isnan(x)).sum(1)
