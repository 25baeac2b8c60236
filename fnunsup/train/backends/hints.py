"""Warnings about speed."""

import functools
import warnings


class PerformanceWarning(UserWarning):
    """The results are right, but could come sooner."""


@functools.cache
def say_once(message: str) -> None:
    warnings.warn(message, PerformanceWarning, stacklevel=1)
