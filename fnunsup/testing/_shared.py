"""What both checkers use: running named checks, comparing results, and the checks of purity and of keys."""

import contextlib
import copy
import inspect
import threading
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple, TypeAlias, TypeVar

import torch
from torch import Tensor

from fnunsup import _checks, random, tree
from fnunsup.train.backends import turns
from fnunsup.train.engine import generators
from fnunsup.tree import Tree

T = TypeVar("T")
Names: TypeAlias = str | Collection[str]

# These call a loss or an E-step again under its key on purpose, as for a gradient taken in chunks.
_REPLAYERS = ("fnunsup.train.", "fnunsup.per_example", "fnunsup.nn.modules._workers", "torch._functorch.")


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


def copied(arguments: Tree) -> Tree:
    """A copy that faulty code may spoil."""

    def one(x: Any) -> Any:
        if isinstance(x, Tensor):
            return x.detach().clone()
        return copy.deepcopy(x) if isinstance(x, torch.nn.Module) else x

    return tree.map(one, arguments)


def require_pure(what: str, fn: Callable[..., Tree], arguments: dict[str, Tree]) -> None:
    """Call `fn` twice, with the values of `arguments` in order."""
    given = copied(arguments)
    versions = {path: (x, x._version) for path, x in _tensors(given).items()}
    first = globals_untouched(what, lambda: copied(fn(*given.values())))
    remedy = "Build a new value instead: `x = x + 1`, not `x += 1`, and `{**params, name: x}`, not `params[name] = x`."
    # The version counts a write even if it changed nothing on this input, as `clamp_` may not.
    if written := [path for path, (x, version) in versions.items() if x._version != version]:
        raise AssertionError(f"{what} writes in place to its argument `{written[0]}`. {remedy}")
    require_close(_tensors(given), _tensors(arguments), f"{what} changes its arguments. {remedy}")
    require_close(
        fn(*copied(arguments).values()),
        first,
        f"{what} gives another result when it is called again with the same arguments. "
        "Look for a counter, a cache or a generator that it keeps between calls.",
    )


def globals_untouched(what: str, fn: Callable[[], Tree]) -> Tree:
    settings = _settings()
    result, library = generators.watched(fn, seeding_too=True)
    if library:
        raise AssertionError(
            f"{what} uses {library}'s global random numbers, so a seed does not fix its result. "
            "Take the noise as an argument, or draw it from a key with fu.random."
        )
    for name, value in _settings().items():
        if value != settings[name]:
            raise AssertionError(f"{what} leaves torch's {name} changed from {settings[name]} to {value}. Restore it.")
    return result


def _tensors(arguments: Tree) -> dict[str, Tensor]:
    opened = tree.map(lambda x: dict(x.state_dict()) if isinstance(x, torch.nn.Module) else x, arguments)
    return {path: x for path, x in tree.paths(opened).items() if isinstance(x, Tensor)}


def _settings() -> dict[str, Any]:
    return {
        "default dtype": torch.get_default_dtype(),
        "gradient mode": torch.is_grad_enabled(),
        "number of threads": torch.get_num_threads(),
        "deterministic mode": torch.are_deterministic_algorithms_enabled(),
        "precision of CPU products": torch.backends.mkldnn.matmul.fp32_precision,  # type: ignore[attr-defined]
        "precision of CUDA products": torch.backends.cuda.matmul.fp32_precision,
    }


class _Draw(NamedTuple):
    keys: Tensor  # several under vmap
    stack: list[FrameType]  # innermost first
    place: str


@contextlib.contextmanager
def keys_used_once(what: str) -> Iterator[None]:
    """Fail if the code inside draws twice from one key.

    No result shows this fault: the noise has the right distribution, and is only not independent. So
    the draws themselves are watched, at `random.bits` and, for permutations, `random._stream`.
    """
    draws, own_thread = [], threading.get_ident()

    def watched(source: Callable[..., Tensor], key: random.Key, *args: Any, **kwargs: Any) -> Tensor:
        words = source(key, *args, **kwargs)
        if threading.get_ident() != own_thread:
            return words
        stack = _stack()
        if words.numel() and not any(frame.f_code is random.split.__code__ for frame in stack):
            caller = next(frame for frame in stack if _module(frame) not in (__name__, random.__name__))
            place = f"{Path(caller.f_code.co_filename).name}:{caller.f_lineno} in {caller.f_code.co_name}"
            draws.append(_Draw(_checks.plain(key), stack, place))
        return words

    with (
        turns.exclusive(),
        turns.setting(random, "bits", partial(watched, random.bits)),
        turns.setting(random, "_stream", partial(watched, random._stream)),
    ):
        yield
    latest: dict[int, _Draw] = {}
    for draw in draws:
        for key in set(draw.keys.flatten().tolist()):
            if key in latest and not _replayed(latest[key], draw):
                raise AssertionError(
                    f"{what} draws from one key twice, at {latest[key].place} and at {draw.place}, so both draws "
                    "are the same noise. Give each its own key, by `split` or `fold_in` of the key that is passed in."
                )
            latest[key] = draw


def _replayed(first: _Draw, second: _Draw) -> bool:
    fork = next((frame for frame in first.stack if frame in second.stack), None)
    return fork is not None and _module(fork).startswith(_REPLAYERS)


def _stack() -> list[FrameType]:
    frames, frame = [], inspect.currentframe()
    while frame is not None:
        frames.append(frame)
        frame = frame.f_back
    return frames


def _module(frame: FrameType) -> str:
    return frame.f_globals.get("__name__", "")
