"""The works that `classical.py` times. Each module here defines WORKS."""

from collections.abc import Callable
from typing import Any, NamedTuple


class Work(NamedTuple):
    name: str
    rows: int
    load: Callable[[int], Any]  # the data and starting points for a number of rows, as NumPy arrays
    # By name, "fnunsup" first: a top-level function that takes what was loaded, imports its library, and
    # gives the function to time. That returns the objective reached, or a picklable input for `score`.
    contenders: dict[str, Callable[[Any], Callable[[], Any]]]
    score: Callable[[Any, Any], float] | None = None  # (loaded, result) -> objective, outside the timing
    tolerance: float = 1e-4  # how far the objectives may differ, relatively
