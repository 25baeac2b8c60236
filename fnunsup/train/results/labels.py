"""Config values of any kind as labels for tables and legends."""

import functools
import math
from collections import Counter
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from fnunsup._describe import describe
from fnunsup.stats.rounding import as_written, shortened
from fnunsup.stats.tables import SETTINGS
from fnunsup.train.engine.configs import Config, rough_hash, same

if TYPE_CHECKING:
    from pandas import DataFrame


class Labels:
    """A label of its own for each distinct value in some configs: two lambdas are "<lambda> #1" and "<lambda> #2"."""

    def __init__(self, configs: Iterable[Config]) -> None:
        self._known: dict[tuple[str, int], list[tuple[Any, str]]] = {}  # by name and `rough_hash`
        self._floats: dict[str, set[float]] = {}
        self._shortened: dict[str, dict[float, float]] = {}
        places = []
        for name, value in {(name, id(x)): (name, x) for config in configs for name, x in config.items()}.values():
            if isinstance(value, int | float):
                self._floats.setdefault(name, set()).update([value] if abs(value) < 1e300 else [])
                continue
            known = self._known.setdefault((name, rough_hash(value)), [])
            if not any(same(value, other) for other, _ in known):
                known.append((value, label(value)))
                places.append(((name, known[-1][1]), known, len(known) - 1))
        totals, seen = Counter(named for named, _, _ in places), Counter[tuple[str, str]]()
        for named, known, i in places:
            seen[named] += 1
            if totals[named] > 1:
                known[i] = known[i][0], f"{named[1]} #{seen[named]}"

    def of(self, name: str, value: Any) -> Any:
        """A number as it is, and anything else as text."""
        if isinstance(value, int | float):
            return value if value == value else math.nan  # one object for every NaN, so that they group
        known = self._known.get((name, rough_hash(value)), [])
        return next((text for other, text in known if same(value, other)), None) or label(value)

    def short(self, name: str, value: Any) -> Any:
        """As `of`, but a float with many digits, such as a sampled one, keeps only those that tell it from the rest."""
        if not isinstance(value, float):
            return self.of(name, value)
        if name not in self._shortened:
            self._shortened[name] = shortened(self._floats.get(name, ()))
        return self._shortened[name].get(value, _short(self.of(name, value)))

    def matches(self, name: str, own: Any, wanted: Any) -> bool:
        """Whether a config value is the one asked for: by value, by its label, or as written for float32."""
        if isinstance(wanted, str):
            return bool(wanted == self.of(name, own) or same(own, wanted))
        written = (_short(own), self.short(name, own)) if isinstance(own, float) else ()
        return any(same(value, wanted) for value in (own, *written))

    def shown(self, config: Config) -> dict[str, Any]:
        return {name: self.short(name, value) for name, value in config.items()}

    def cells(self, config: Config) -> dict[str, Any]:
        return {name: self.of(name, value) for name, value in config.items()}

    def text(self, config: Config) -> str:
        """Such as "beta=4, lr=0.001"."""
        return ", ".join(f"{name}={cell}" for name, cell in self.shown(config).items())

    def table(self, rows: Iterable[tuple[Config, dict[str, Any]]]) -> "DataFrame":
        """Config columns, then measured ones. A measured column with a config's name gets a trailing underscore."""
        import pandas

        listed = list(rows)
        names = list(dict.fromkeys(name for config, _ in listed for name in config))
        frame = pandas.DataFrame(
            dict.fromkeys(names)
            | self.cells(config)
            | {f"{name}_" if name in names else name: value for name, value in measured.items()}
            for config, measured in listed
        )
        frame.attrs[SETTINGS] = names
        return frame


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
    return as_written(cell) if isinstance(cell, float) else cell
