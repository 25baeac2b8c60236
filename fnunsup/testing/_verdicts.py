"""Running named checks, and saying how two results differ."""

import contextlib
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import TypeAlias, TypeVar

import torch
from torch import Tensor

from fnunsup import _checks, tree
from fnunsup.train.backends import turns
from fnunsup.tree import Tree

T = TypeVar("T")
Names: TypeAlias = str | Collection[str]


def names(argument: str, given: Names, known: Collection[str]) -> list[str]:
    listed = [given] if isinstance(given, str) else list(given)
    for name in listed:
        _checks.choice(argument, name, known)
    return listed


def run_checks(checks: Mapping[str, Callable[[T], None]], subject: T, skip: Names) -> None:
    """Stop at the first failure, because each check relies on those before. Its message starts with its name."""
    skipped = names("skip", skip, checks)
    for name, check in checks.items():
        try:
            if name not in skipped:
                with turns.exclusive():  # the checks watch settings of the whole process, and change some
                    check(subject)
        except AssertionError as error:
            error.args = (f"[{name}] {error}",)
            raise


@contextlib.contextmanager
def must_run(problem: str) -> Iterator[None]:
    """Report an error, or vmap's fallback to a loop, as `problem`."""
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "There is a performance drop")
        try:
            yield
        except (RuntimeError, ValueError, TypeError, IndexError, UserWarning) as error:
            raise AssertionError(f"{problem}\n{type(error).__name__}: {error}") from error


def require_close(got: Tree, wanted: Tree, problem: str, *, rtol: float = 0, atol: float = 0) -> None:
    if found := difference(got, wanted, rtol=rtol, atol=atol):
        raise AssertionError(f"{problem}\n{found}")


def difference(got: Tree, wanted: Tree, *, rtol: float = 0, atol: float = 0) -> str | None:
    """Where two trees first differ, or None. Integers must be equal, and so must floats by default."""
    ours, theirs = (
        {path: x.detach() for path, x in tree.paths(t).items() if isinstance(x, Tensor)} for t in (got, wanted)
    )
    if odd := ours.keys() ^ theirs.keys():
        return f"Only one of the two has {sorted(odd)}."
    for path, a in ours.items():
        b, label = theirs[path].to(a.device), f"`{path}`" if path else "The value"
        if a.shape != b.shape:
            return f"{label} has shape {tuple(a.shape)}, not {tuple(b.shape)}."
        if not (agree := _agree(a, b, rtol, atol)).all():
            index = (~agree).nonzero()[0].tolist()
            place = f" at {index}" if index else ""
            return f"{label}{place} is {a[*index].item():.9g}, not {b[*index].item():.9g}."
    return None


def _agree(a: Tensor, b: Tensor, rtol: float, atol: float) -> Tensor:
    if not (a.is_floating_point() or b.is_floating_point()):
        return a == b
    a, b = a.double(), b.double()
    # An entry near zero is what is left of terms as large as its neighbours, and has their rounding.
    typical = float(b.nan_to_num(0, 0, 0).abs().sum()) / max(1, b.numel())
    return torch.isclose(a, b, rtol=rtol, atol=atol + rtol * typical, equal_nan=True)
