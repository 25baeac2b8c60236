"""Settings for a sweep, spread evenly over ranges by scrambled Sobol points (Sobol, 1967; Owen, 1998).

A product of lists tries only a few values of each name. A sample of the same size tries a new value of each in every
setting, which finds better ones when only some of the names matter (Bergstra and Bengio, 2012).
"""

import math
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
from torch import Tensor

from fnunsup import _checks, random
from fnunsup.random import Key

__all__ = ["choice", "log_uniform", "sample", "uniform"]


@dataclass(frozen=True)
class Interval:
    low: float
    high: float
    log: bool

    def at(self, share: float) -> float:
        low, high = (math.log(end) if self.log else end for end in (self.low, self.high))
        value = (1 - share) * low + share * high
        return min(max(math.exp(value) if self.log else value, self.low), self.high)


@dataclass(frozen=True)
class Choice:
    values: Sequence[Any]

    def at(self, share: float) -> Any:
        return self.values[int(share * len(self.values))]


def sample(key: Key, n: int, **ranges: Interval | Choice) -> list[dict[str, Any]]:
    """`n` different settings, as plain Python values, for the `grid` or `static` of a sweep.

    With the same key and ranges, a larger sample starts with the settings of a smaller one, so a search can grow.
    If every range is a `choice`, a combination that has been drawn is skipped, and `n` cannot exceed their number.

    Args:
        n: The number of settings. A power of 2 covers the ranges most evenly.
        ranges: For each name, a `uniform`, `log_uniform` or `choice`.

    >>> settings = sample(random.key(0), 4, lr=log_uniform(1e-4, 1), latent=choice([2, 8]))
    >>> sorted(math.floor(math.log10(setting["lr"])) for setting in settings)
    [-4, -3, -2, -1]
    >>> sorted(setting["latent"] for setting in settings)
    [2, 2, 8, 8]
    """
    from scipy.stats import qmc

    n = _checks.count("n", n)
    if not ranges:
        raise ValueError("`sample` needs at least one range, such as lr=fu.search.log_uniform(1e-4, 1e-1)")
    for name, own in ranges.items():
        if not isinstance(own, Interval | Choice):
            raise TypeError(f"`{name}` must come from fu.search.uniform, log_uniform or choice, not be {own!r}")
    sizes = [len(own.values) for own in ranges.values() if isinstance(own, Choice)]
    discrete = len(sizes) == len(ranges)
    if discrete and n > math.prod(sizes):
        raise ValueError(
            f"`n` is {n}, but the choices have only {math.prod(sizes)} combinations, and a sweep takes each once; "
            "lower `n`, or add a `uniform` or `log_uniform` range"
        )

    sobol = qmc.Sobol(len(ranges), rng=np.random.default_rng(int(random.bits(key)) % 2**64))
    points: dict[tuple[float, ...], list[float]] = {}
    while len(points) < n:
        # SciPy wants the total to stay a power of 2.
        for point in sobol.random(sobol.num_generated or 1 << (n - 1).bit_length()).tolist():
            cell = [int(share * size) for share, size in zip(point, sizes, strict=True)] if discrete else point
            points.setdefault(tuple(cell), point)
    return [
        {name: own.at(share) for (name, own), share in zip(ranges.items(), point, strict=True)}
        for point in list(points.values())[:n]
    ]


def uniform(low: float, high: float) -> Interval:
    """A range of floats in which equal differences are equally likely. For whole numbers, use `choice(range(...))`.

    Args:
        low, high: The ends.

    >>> 0.5 <= sample(random.key(0), 1, beta=uniform(0.5, 2))[0]["beta"] <= 2
    True
    """
    return _interval(low, high, log=False)


def log_uniform(low: float, high: float) -> Interval:
    """A range of floats in which equal ratios are equally likely, as suits a learning rate.

    Args:
        low, high: The ends themselves, not their logarithms.

    >>> sum(setting["lr"] < 0.01 for setting in sample(random.key(0), 8, lr=log_uniform(1e-4, 1)))
    4
    """
    return _interval(low, high, log=True)


def choice(values: Iterable[Any]) -> Choice:
    """A range of listed values, which are equally likely.

    Args:
        values: A list of values of any kind. Only numbers can go in a `grid`.

    >>> sorted(setting["hidden"] for setting in sample(random.key(0), 2, hidden=choice([[64], [64, 64]])))
    [[64], [64, 64]]
    """
    # The order of a set differs between processes, and so would the sample.
    if isinstance(values, str | bytes | Mapping | Set) or not isinstance(values, Iterable):
        raise TypeError(f"`values` must be a list, not {values!r}")
    listed = tuple(x.item() if isinstance(x, Tensor | np.ndarray | np.generic) and x.ndim == 0 else x for x in values)
    if not listed:
        raise ValueError("`values` is empty; give `choice` at least one value")
    plain = [x for x in listed if isinstance(x, int | float | str | None)]
    if len(set(plain)) < len(plain):
        raise ValueError(f"`values` repeats a value, in {plain}; list each once")
    return Choice(listed)


def _interval(low: float, high: float, *, log: bool) -> Interval:
    for name, end in ("low", low), ("high", high):
        if isinstance(end, bool) or not isinstance(end, Real):
            raise TypeError(f"`{name}` must be a number, not {end!r}")
        if not math.isfinite(end):
            raise ValueError(f"`{name}` must be finite, not {end}")
    if low >= high:
        raise ValueError(f"the range from {low} to {high} is empty; `low` must be below `high`")
    if log and low <= 0:
        raise ValueError(f"`low` must be positive, not {low}; `log_uniform` takes the ends, not their logarithms")
    return Interval(float(low), float(high), log)
