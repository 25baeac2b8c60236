"""Rows that are the total or the mean of other rows.

An honest row can equal such a sum by chance: 1, 2, 3 does. So each column that adds up gives odds against chance,
a label multiplies them, and a row counts as a total when its odds pass a bar. All odds here are logarithms.
"""

import itertools
import re
from math import log
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from fnunsup.data._csv._cells import shapes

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
_BLOCK = 1 << 15  # values that are searched at a time, so that they stay in the cache
_STRIDE = 64  # rows between two rough looks at the sums
_ROUNDING = 5e-4  # of a number written with four digits
_SCALES = 10.0 ** np.arange(16).clip(max=12)
_PLACES = np.array([10.0**-digits if digits <= 12 else 0 for digits in range(16)])


class _Table(NamedTuple):
    values: np.ndarray  # [rows, columns], NaN where there is no number
    terms: np.ndarray  # the same with 0 there
    lines: np.ndarray
    says_total: np.ndarray
    says_mean: np.ndarray  # or total, as a pivot table of means calls its last row
    blank: np.ndarray  # in a column that is mostly filled
    unit: np.ndarray  # of each column: its usual last decimal place
    step: np.ndarray  # the multiple of that in which it moves
    largest: np.ndarray  # of its magnitudes


def check(empty: np.ndarray, labels: "DataFrame", values: np.ndarray) -> None:
    """Refuse totals, subtotals and means, below their rows or above. `empty` marks the cells with nothing in them."""
    import pandas

    if len(labels) < 2 or not values.size:
        return
    with np.errstate(all="ignore"):
        cells = labels.to_numpy().T
        says = np.zeros((2, *cells.shape), bool)
        for i, column in enumerate(cells):
            says[:, i] = _says(column)
        table = _table(labels.index.to_numpy(), empty, values, says)
        if (found := _above_or_below(table)).any():
            # "Average" beside "Poor" and "Good" is a category: most of its rows do not add up, and a few do by chance.
            codes = pandas.factorize(cells.ravel())[0].reshape(cells.shape)
            uses, hits = (np.bincount(own.ravel(), minlength=codes.size)[codes] for own in (codes, codes[:, found]))
            if (categories := says & (uses > 1) & (2 * hits < uses)).any():
                found = _above_or_below(_table(table.lines, empty, values, says & ~categories))
    if lines := labels.index[found].tolist():
        subject = f"line {lines[0]} is" if len(lines) == 1 else f"line {lines[0]} and {len(lines) - 1} more are"
        raise ValueError(
            f"{subject} the total or the mean of other lines, by the look of it; pass skip={lines}, "
            "or totals='keep' if every line is data"
        )


def _says(labels: np.ndarray) -> np.ndarray:
    """For each label whether it says total, and whether it says mean."""
    own = shapes(labels)
    texts = {shape: shape[:100].lower().replace("_", " ") for shape in set(own)}
    saying = [{shape for shape, text in texts.items() if word.search(text)} for word in (_TOTAL, _MEAN)]
    return np.array([[shape in some for shape in own] if some else np.zeros(len(own), bool) for some in saying])


def _table(lines: np.ndarray, empty: np.ndarray, values: np.ndarray, says: np.ndarray) -> _Table:
    says_total, says_mean = says.sum(1) > 0
    blank = np.zeros(len(empty), bool)
    if empty.any():
        blank |= empty[:, empty.mean(0) <= 1 / 3].any(1)

    terms, largest = values, np.maximum(values.max(0), -values.min(0))
    if not np.isfinite(largest).all():
        terms = _zeroed(values := np.where(np.isinf(values), np.nan, values))
        largest = np.abs(terms).max(0)
    sample = terms if len(terms) < 2 * _SAMPLE else np.r_[terms[:_SAMPLE], terms[-_SAMPLE:]]
    places = np.sort(np.where(sample == 0, np.inf, _last_place(sample)), 0)
    unit = places[np.maximum((sample != 0).sum(0) - 1, 0) // 2, np.arange(sample.shape[1])].clip(max=1)
    step = unit * np.gcd.reduce((sample / unit).round().clip(-(2**62), 2**62).astype(np.int64)).clip(min=1)
    return _Table(values, terms, lines, says_total, says_total | says_mean, blank, unit, step, largest)


def _last_place(values: np.ndarray) -> np.ndarray:
    """1 for 120, and 0.01 for 1.25. Past twelve digits it is the twelfth."""
    noise = 1e-12 * np.abs(values)
    digits = np.zeros(values.shape, np.uint8)  # the fewest that hold the value, by bisection
    for more in 8, 4, 2, 1:
        scale = _SCALES[more - 1 :][digits]
        error = np.rint(values * scale)
        error /= scale
        error -= values
        digits += np.uint8(more) * (np.abs(error, out=error) > noise)
    return np.maximum(_PLACES[digits], noise)


def _zeroed(values: np.ndarray) -> np.ndarray:
    return np.where(missing, 0, values) if (missing := np.isnan(values)).any() else values


def _above_or_below(table: _Table) -> np.ndarray:
    upside_down = _Table._make([*(rows[::-1] for rows in table[:-3]), *table[-3:]])
    found = _search(table, 0)
    return found if found.any() else _search(upside_down, log(10))[::-1]


def _search(table: _Table, handicap: float) -> np.ndarray:
    """Each row against all above it, and against those since the last total, label or line left out."""
    rows = len(table.values)
    top, last, found = np.zeros(rows, int), np.arange(rows) == rows - 1, np.zeros(rows, bool)
    inner = np.where(last, 0, log(rows / 2)) + handicap  # the more rows are tried, the more chance can do
    # Under subtotals, the grand total is half of all that is above it.
    subtotals = rows > 5 and _sum_odds(table, top, last, times=2)[-1] > _BAR + handicap + log(5)
    rest = table
    for _ in range(_PASSES):
        starts = _block_starts(table, found)
        bar = _BAR_AMONG_SUBTOTALS if subtotals or found[:-1].any() else _BAR + inner
        new = np.zeros(rows, bool)
        for own in [top, starts] if starts.any() else [top]:
            new |= _sum_odds(rest, own, ~found & (_most_sum_odds(rest, own) > bar)) > bar
            new |= _mean_odds(rest, own, last | table.says_mean) > _BAR_OF_A_MEAN + inner
        if not new.any():
            break
        found |= new
        values = np.where(found[:, None], np.nan, table.values)
        rest = table._replace(values=values, terms=_zeroed(values))
    return found | (last & subtotals)


def _block_starts(table: _Table, found: np.ndarray) -> np.ndarray:
    """For each row, the first row of the block that ends just above it."""
    ends = (found | table.says_mean)[:-1] | (np.abs(np.diff(table.lines)) > 1)
    if not ends.any():
        return np.zeros(len(found), int)
    starts = np.maximum.accumulate(np.where(np.r_[True, ends], np.arange(len(found)), 0))
    return np.r_[0, starts[:-1]]


def _most_sum_odds(table: _Table, starts: np.ndarray) -> np.ndarray:
    """A limit on `_sum_odds`, in a few passes. In most tables it rules out every row."""
    rows, columns, errors = _close_to_sums(table, starts)
    x = table.values[rows, columns]
    near = errors <= np.maximum(_reach(x, table.unit[columns], len(starts)), (x == x.round()) / 2)
    rows, columns, errors, x = rows[near], columns[near], errors[near], x[near]
    # A sum stands out from the norm of its terms by no more than the root of their number.
    column_odds = np.log(((np.abs(x) + errors) / (2 * errors + table.step[columns]) * len(starts)).clip(min=1))
    agreeing, odds = np.bincount(rows, column_odds - _DISAGREES, len(starts)), np.full(len(starts), -np.inf)
    rows = np.flatnonzero(agreeing)
    hint = np.where(table.says_total[rows], _NAMED, _BLANK * table.blank[rows])
    odds[rows] = agreeing[rows] + _DISAGREES * (~np.isnan(table.values[rows])).sum(1) + hint
    odds[-1] = np.inf if table.says_total[-1] else odds[-1]  # it may count rows that are left out
    return odds


def _close_to_sums(table: _Table, starts: np.ndarray) -> tuple[np.ndarray, ...]:
    """The row, the column and the error of each value that may agree with the sum from its start."""
    reach = _reach(table.largest, table.unit, len(starts)).clip(min=0.5)
    # Most sums soon outgrow every value of their column, and the rows from there on need no look.
    coarse = np.add.reduceat(table.terms.T, np.arange(0, len(starts), _STRIDE), 1).cumsum(1)
    is_open = ~(np.abs(coarse) > ((_STRIDE + 1) * table.largest + reach)[:, None]) | (has_blocks := starts.any())
    ends = _STRIDE * (1 + (is_open * np.arange(1, coarse.shape[1] + 1)).max(1))
    found, width = [], 1 + _BLOCK // len(starts)
    for first in range(0, len(reach), width):
        own = slice(first, first + width)
        rows = min(len(starts), ends[own].max())
        errors = np.zeros((len(reach[own]), rows))
        np.cumsum(table.terms.T[own, : rows - 1], 1, out=errors[:, 1:])
        if has_blocks:
            errors -= errors[:, starts]
        errors -= table.values.T[own, :rows]
        places = np.flatnonzero(np.abs(errors, out=errors) <= reach[own, None])
        found.append((places % rows, first + places // rows, errors.ravel()[places]))
    return tuple(map(np.concatenate, zip(*found, strict=True)))


def _reach(x: np.ndarray, unit: np.ndarray, rows: int) -> np.ndarray:
    """The furthest that rounding can put a sum from a value."""
    return _ROUNDING * np.abs(x) + unit * np.sqrt(rows + 1)


def _sum_odds(table: _Table, starts: np.ndarray, tried: np.ndarray, times: int = 1) -> np.ndarray:
    """The odds that the sum is so many `times` the row."""
    terms, odds = table.terms, np.full(len(starts), -np.inf)
    if not len(rows := np.flatnonzero(tried)):
        return odds
    x, sums = times * table.values[rows], _sums(terms, starts, rows)
    tolerance = table.unit * np.sqrt(rows - starts[rows] + 1)[:, None] + _ROUNDING * np.abs(x)
    near = np.abs(x - sums) <= np.maximum(tolerance, (x == x.round()) / 2)
    if table.says_total[-1] and table.says_total.sum() == 1:  # it may count rows that are left out
        near[-1] |= (rows[-1] == len(starts) - 1) & (x[-1] > sums[-1]) & (sums[-1] > 0) & (rows[-1] > 1)
    balanced = table.says_total[rows, None]
    balanced = balanced & (_sums(terms != 0, starts, rows) > 0) if balanced.any() else balanced
    some = (near & ((sums != 0) | balanced)).any(1)
    rows, x, sums, near = rows[some], x[some], sums[some], near[some]
    if not len(rows):
        return odds

    named, size = table.says_total[rows], rows - starts[rows]
    error, norm = np.abs(x - sums), np.sqrt(_sums(terms**2, starts, rows))
    # How finely it agrees, times how far such a sum stands out from its terms
    column_odds = np.log(np.abs(sums) / (2 * error + table.step)) + 2 * np.log(np.abs(sums) / norm).clip(min=0)
    column_odds = (column_odds + _ROUNDED * (error > table.step / 2)).clip(min=0)
    telling = near & (np.abs(np.abs(sums) - norm) > _ROUNDING * np.abs(x))  # or else it only repeats one term
    telling &= (named | (telling & ~_continues(table, rows, x)).any(1))[:, None]
    hint = np.where(named, _NAMED, _BLANK * table.blank[rows] - log(5) * (size == 2))
    odds[rows] = _joined(np.where(telling, column_odds, 0), near, x) + hint
    return odds


def _mean_odds(table: _Table, starts: np.ndarray, tried: np.ndarray) -> np.ndarray:
    odds, rows = np.full(len(starts), -np.inf), np.flatnonzero(tried)
    x = table.values[rows]
    counts = (rows - starts[rows])[:, None] + np.zeros(x.shape)
    if table.terms is not table.values:  # some are missing
        counts -= _sums(np.isnan(table.values), starts, rows)
    place = _last_place(x)
    tolerance = (place + table.unit / np.sqrt(counts)) / 2 + 1e-6 * np.abs(x)
    # Only the columns that may agree need a closer look.
    own = np.flatnonzero((np.abs(x - _sums(table.terms, starts, rows) / counts) <= 2 * tolerance).any(0))
    if not len(own):
        return odds
    others = (~np.isnan(np.delete(x, own, 1))).sum(1)
    values, x, counts, place, tolerance = (columns[:, own] for columns in (table.values, x, counts, place, tolerance))
    # About a middle value: the squares keep their digits, and a column that is mostly one value gives no odds.
    middle = np.sort(_zeroed(values[:: 1 + len(starts) // _SAMPLE]), 0)
    middle = middle[len(middle) // 2]
    terms = _zeroed(values - middle)
    means = _sums(terms, starts, rows) / counts
    spread = np.sqrt((_sums(terms**2, starts, rows) / counts - means**2).clip(min=0))
    error = np.abs(x - middle - means)
    width = 2 * error + np.where(place < table.unit[own], place, table.step[own])
    column_odds = np.where((x != middle) | (len(starts) < 10), np.log(spread / width).clip(min=0), 0)
    near, hint = error <= tolerance, np.where(table.says_mean[rows], 2 * _NAMED, _BLANK * table.blank[rows])
    joined = _joined(column_odds, near, x) + _DISAGREES * others + hint
    odds[rows] = np.where((near & (spread > 0)).any(1), joined, -np.inf)
    return odds


def _sums(terms: np.ndarray, starts: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """For each of `rows`, the sum from its start to the row before it."""
    if len(rows) > 20 + len(terms) // 20:
        running = np.zeros((len(terms), terms.shape[1]))
        np.cumsum(terms[:-1], 0, out=running[1:])
        return running[rows] - running[starts[rows]]
    cuts = np.unique(np.r_[0, rows, starts[rows]])
    running = np.zeros((len(cuts), terms.shape[1]))
    for i, (start, end) in enumerate(itertools.pairwise(cuts), 1):
        running[i] = running[i - 1] + terms[start:end].sum(0)
    return running[cuts.searchsorted(rows)] - running[cuts.searchsorted(starts[rows])]


def _continues(table: _Table, rows: np.ndarray, x: np.ndarray) -> np.ndarray:
    """Whether a value is just the next of a progression, as in 10, 20, 30 and in 1, 2, 4, 8."""
    before, earlier = (table.values[np.maximum(rows - lag, 0)] for lag in (1, 2))
    slack = np.minimum(2 * table.unit, np.abs(x) / 50) + _ROUNDING * np.abs(x)
    return (np.abs(2 * before - earlier - x) <= slack) | (np.abs(before**2 / earlier - x) <= slack)


def _joined(column_odds: np.ndarray, near: np.ndarray, x: np.ndarray) -> np.ndarray:
    """Columns with the same odds are copies or multiples of each other, and count once."""
    agreeing = np.sort(np.where(near, np.nan_to_num(column_odds, posinf=0), 0), 1)
    distinct = np.diff(agreeing, axis=1, prepend=0) > 1e-9
    return (agreeing * distinct).sum(1) + _DISAGREES * (~near & ~np.isnan(x)).sum(1)
