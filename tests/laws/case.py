from collections.abc import Callable
from typing import Any, NamedTuple


class Case(NamedTuple):
    """An algorithm for the laws suite. A model joins with a file in `cases/` that defines CASES."""

    name: str
    make: Callable  # gives the Algorithm; it takes the names in `grid`
    data: Any  # a few dozen rows
    grid: dict = {}  # noqa: RUF012
    batch_size: int | None = None
    rises: str | None = None  # a metric that must never fall
    falls: str | None = None  # a metric that must never rise
    offset_free: str | None = None  # for classical methods: a metric that shifting the data leaves alone
    compile: bool = False  # build and run it, among the slow checks; the others are only lowered
