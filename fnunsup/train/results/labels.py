"""Config values of any kind as labels for tables and legends."""

import functools
import math
from collections import Counter
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

from fnunsup._describe import describe
from fnunsup.train.engine.configs import Config, same

if TYPE_CHECKING:
    from pandas import DataFrame


class Labels:
    """A label of its own for each distinct value in some configs: two lambdas are "<lambda> #1" and "<lambda> #2"."""

    def __init__(self, configs: Iterable[Config]) -> None:
        self._known: dict[str, list[tuple[Any, str]]] = {}
        texts: dict[str, list[str]] = {}
        for config in configs:
            for name, value in config.items():
                known = self._known.setdefault(name, [])
                if isinstance(value, int | float) or any(same(value, other) for other, _ in reversed(known)):
                    continue
                known.append((value, label(value)))
                texts.setdefault(name, []).append(known[-1][1])
        for name, own in texts.items():
            totals, seen = Counter(own), Counter[str]()
            for i, (value, text) in enumerate(self._known[name]):
                seen[text] += 1
                if totals[text] > 1:
                    self._known[name][i] = value, f"{text} #{seen[text]}"

    def of(self, name: str, value: Any) -> Any:
        """A number as it is, and anything else as text."""
        if isinstance(value, int | float):
            return value if value == value else math.nan  # one object for every NaN, so that they group
        return next((text for other, text in self._known.get(name, []) if same(value, other)), None) or label(value)

    def cells(self, config: Config) -> dict[str, Any]:
        return {name: self.of(name, value) for name, value in config.items()}

    def text(self, config: Config) -> str:
        """Such as "beta=4, lr=0.001"."""
        return ", ".join(f"{name}={_short(cell)}" for name, cell in self.cells(config).items())

    def table(self, rows: Iterable[tuple[Config, dict[str, Any]]]) -> "DataFrame":
        """Config columns, then measured ones. A measured column with a config's name gets a trailing underscore."""
        import pandas

        listed = list(rows)
        names = list(dict.fromkeys(name for config, _ in listed for name in config))
        return pandas.DataFrame(
            dict.fromkeys(names)
            | self.cells(config)
            | {f"{name}_" if name in names else name: value for name, value in measured.items()}
            for config, measured in listed
        )


def label(value: Any) -> Any:
    """A config value as a table cell: numbers and text as they are, anything else as short text."""
    if isinstance(value, int | float | str):
        return value
    if isinstance(value, functools.partial):
        keywords = [f"{name}={label(item)}" for name, item in value.keywords.items()]
        return f"{label(value.func)}({', '.join([*(str(label(item)) for item in value.args), *keywords])})"
    if type(value) in (list, tuple):
        return "[" + ", ".join(str(_short(label(item))) for item in value) + "]"
    return label(value.tolist()) if hasattr(value, "tolist") else describe(value)


def _short(cell: Any) -> Any:
    """A value from a float32 grid without the digits that widening it added."""
    if isinstance(cell, float) and abs(cell) < 1e38 and float(np.float32(cell)) == cell:
        return float(str(np.float32(cell)))
    return cell


def matches(own: Any, cell: Any, wanted: Any) -> bool:
    """Whether a config value is the one asked for: by value, by its label `cell`, or as written for float32."""
    if isinstance(wanted, str):
        return bool(wanted == cell or same(own, wanted))
    return same(own, wanted) or (isinstance(own, float) and same(_short(own), wanted))
