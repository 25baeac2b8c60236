"""How many digits a table shows of a setting, and of a mean with its interval."""

import math
import statistics
from collections.abc import Iterable, Sequence

import numpy as np

from fnunsup.stats.intervals import Estimate


class Cell(str):
    """Text such as "**-21.30 ± 0.12**", from which a writer can still read the numbers, and whether they are bold."""

    value: float
    half_width: float
    bold: bool
    number: str  # the part of the text that has them, before any note


def score_cells(
    estimates: Sequence[Estimate], notes: Sequence[str], bold: Sequence[bool], decimals: int | None = None
) -> list[Cell]:
    """The means of one metric, all with the same decimals. Those too large or small for that get a power of ten."""
    scores = [(value, (high - low) / 2) for value, low, high in estimates]
    finite = [score for score in scores if math.isfinite(score[0])]
    places = _decimals(finite) if decimals is None else decimals
    tiny = decimals is None and places > 6 and any(0 < abs(value) < 1e-3 for value, _ in finite)

    def power_of(value: float, half_width: float) -> int | None:
        size = max(abs(value), half_width if half_width > 0 else 0)  # one seed has a half-width of NaN
        return exponent(size) if 0 < size < math.inf and (tiny or size >= 1e9) else None

    needed = [power - exponent(w) for value, w in finite if w > 0 and (power := power_of(value, w)) is not None]
    digits = max([2, *(count for count in needed if count <= 6)])

    def number(value: float, half_width: float) -> str:
        parts = [x for x in (value, half_width) if math.isfinite(x)]
        if (power := power_of(value, half_width)) is None:
            return " ± ".join(f"{x:z.{0 if tiny else places}f}" for x in parts)
        text = " ± ".join(f"{x / 10.0**power:z.{digits}f}" for x in parts)
        return (f"({text})" if len(parts) > 1 else text) + f"e{power}"

    def cell(score: tuple[float, float], note: str, bold: bool) -> Cell:
        plain = number(*score)
        text = f"**{plain}**" if bold else plain
        own = Cell(f"{text} ({note})" if text and note else text or note)
        own.value, own.half_width, own.bold, own.number = *score, bold, plain
        return own

    return [cell(*parts) for parts in zip(scores, notes, bold, strict=True)]


def shortened(values: Iterable[float], digits: int = 3) -> dict[float, float]:
    """Each of a setting's values with `digits` significant digits, or as many as it takes to tell them all apart.

    A value of up to six digits was written by someone, and stays. One close to 1 keeps two digits of 1 − x.
    """
    written = {value: as_written(value) for value in values if math.isfinite(value)}

    def cut(value: float, digits: int) -> float:
        if float(f"{value:.6g}") == value:
            return value
        whole = exponent(value) + 1 if abs(value) < 1e9 else 0
        return float(f"{value:.{max(digits, whole, 1 + (value > 1) - exponent(abs(1 - value)))}g}")

    for count in range(digits, 17):
        short = {value: cut(own, count) for value, own in written.items()}
        if len(set(short.values())) == len(short):
            return short
    return {value: value for value in written}


def as_written(value: float) -> float:
    """A value from a float32 grid without the digits that widening it added."""
    if isinstance(value, float) and abs(value) < 1e38 and float(np.float32(value)) == value:
        return float(str(np.float32(value)))
    return value


def exponent(number: float) -> int:
    return math.floor(math.log10(abs(number)))


def _decimals(scores: list[tuple[float, float]]) -> int:
    """Those that give the median half-width two digits and the least one digit, or else the median mean four."""
    values = [value for value, _ in scores]
    sizes, spread = [abs(value) for value in values if value], max(values, default=0) - min(values, default=0)
    # Seeds that differ only by rounding say nothing of how many digits matter.
    widths = [w for value, w in scores if max(1e-13 * abs(value), min(1e-5 * abs(value), 1e-4 * spread)) < w < math.inf]
    if widths:
        return max(0, 1 - exponent(statistics.median_low(widths)), -exponent(min(widths)))
    if not sizes:
        return 0
    return max(
        0, 3 - exponent(statistics.median_low(sizes)), 1 - exponent(spread) if spread > 1e-13 * max(sizes) else 0
    )
