"""One-line checks of an objective or an algorithm, for any test runner. A failure is an AssertionError."""

from fnunsup.testing.algorithm import check_algorithm
from fnunsup.testing.objective import check_objective

__all__ = ["check_algorithm", "check_objective"]
