"""What the measures do to their arguments: check them, and keep one run's NaN from stopping a sweep."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

from fnunsup import _checks, tree
from fnunsup.data import as_matrix

P = ParamSpec("P")
Result = TypeVar("Result")


def checked(least: int, **sets: Any) -> list[Tensor]:
    """The sets as matrices of one width, with `least` rows or more, and no gradient."""
    matrices = {name: as_matrix(x, name).detach() for name, x in sets.items()}
    if len({x.shape[1] for x in matrices.values()}) > 1:
        widths = ", ".join(f"`{name}` has {x.shape[1]}" for name, x in matrices.items())
        raise ValueError(f"the sets must have the same features, but {widths}")
    for name, x in matrices.items():
        if len(x) < least:
            raise ValueError(f"`{name}` needs at least {least} rows, but has {len(x)}")
    return list(matrices.values())


def nan_for_failed_runs(measure: Callable[P, Result]) -> Callable[P, Result]:
    """Under `vmap`, `grad` or a trace, an array that is not finite gives NaN for its run. Elsewhere it is an error."""

    @functools.wraps(measure)
    def guarded(*args: P.args, **kwargs: P.kwargs) -> Result:
        suspects: list[Any] = [x for x in (*args, *kwargs.values()) if _may_have_failed(x)]
        if not suspects:
            return measure(*args, **kwargs)
        sound = torch.stack([x.isfinite().all() for x in suspects]).all()
        args, kwargs = tree.map(lambda x: _own_or_stand_in(x) if _may_have_failed(x) else x, (args, kwargs))
        return tree.map(lambda value: torch.where(sound, value, torch.nan), measure(*args, **kwargs))

    return guarded


def _may_have_failed(x: Any) -> bool:
    if not isinstance(x, Tensor) or not x.is_floating_point() or x.ndim == 0:
        return False
    return not _checks.readable() or (_checks.plain(x) is not x and _checks.anywhere(~x.isfinite()))


def _own_or_stand_in(x: Tensor) -> Tensor:
    """The stand-in's rows differ, since a kernel refuses a set without spread."""
    stand_in = torch.linspace(1, 2, x.numel(), device=x.device).to(x.dtype).view(x.shape)
    return torch.where(x.isfinite().all(), x, stand_in)
