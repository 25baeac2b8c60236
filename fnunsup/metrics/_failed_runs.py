"""Measures inside a sweep, where one run's NaN must not stop the others."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

from fnunsup import _checks, tree

P = ParamSpec("P")
Result = TypeVar("Result")


def nan_for_failed_runs(measure: Callable[P, Result]) -> Callable[P, Result]:
    """Under `vmap` or `grad`, an array that is not finite gives NaN for its run. Elsewhere it stays an error."""

    @functools.wraps(measure)
    def guarded(*args: P.args, **kwargs: P.kwargs) -> Result:
        spoilt = {id(x): x for x in (*args, *kwargs.values()) if _has_failed_run(x)}
        if not spoilt:
            return measure(*args, **kwargs)
        sound = torch.stack([x.isfinite().all() for x in spoilt.values()]).all()  # type: ignore[attr-defined]
        args, kwargs = tree.map(lambda x: x.nan_to_num(0, 0, 0) if id(x) in spoilt else x, (args, kwargs))
        return tree.map(lambda value: torch.where(sound, value, torch.nan), measure(*args, **kwargs))

    return guarded


def _has_failed_run(x: Any) -> bool:
    transformed = isinstance(x, Tensor) and x.ndim > 0 and _checks.readable() and _checks.plain(x) is not x
    return transformed and _checks.anywhere(~x.isfinite())
