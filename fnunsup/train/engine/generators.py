"""Whether a function uses the global random numbers, from which other threads may be drawing too."""

import random
import threading
import time
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

T = TypeVar("T")

_ROUNDS = 4
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.05, 5.0  # seconds


class _Generator(NamedTuple):
    get: Callable[[], Any]
    put: Callable[[Any], object]
    draw: Callable[[], object]


_GENERATORS = {
    "torch": _Generator(torch.get_rng_state, torch.set_rng_state, lambda: torch.rand((), device="cpu")),
    "NumPy": _Generator(lambda: np.random.get_state(legacy=False), np.random.set_state, np.random.random),
    "Python": _Generator(random.getstate, random.setstate, random.random),
}


class GlobalRandomness(ValueError):
    def __str__(self) -> str:
        return (
            "the algorithm uses global random numbers; draw from its key with fu.random instead, "
            "and construct any nn.Module outside `make`"
        )


def keyed(fn: Callable[[], T]) -> T:
    """The result of `fn`, which must leave the global random numbers alone."""
    result, library = watched(fn)
    if library:
        raise GlobalRandomness
    return result


def watched(fn: Callable[[], T], *, seeding_too: bool = False) -> tuple[T, str | None]:
    """The result of `fn`, and the library whose global generator it uses, if any.

    Nothing says which thread has moved a generator. So with other threads about, `fn` is blamed only if the generator
    moves in each of several calls, and in none of the pauses between them.

    With `seeding_too`, each call starts one draw further on, so that code which seeds a generator cannot land on
    the state that it found. The generators are then put back, unless another thread is using them.
    """
    found, suspects = _states(_GENERATORS), list(_GENERATORS)
    results: list[T] = []
    for _ in range(_ROUNDS):
        alone, saved = threading.active_count() == 1, _states(suspects)
        for name in suspects if seeding_too else ():
            _GENERATORS[name].draw()
        before, started = _states(suspects) if seeding_too else saved, time.monotonic()
        try:
            results[1:] = [fn()]  # the first is kept
        finally:
            suspects = _moved(before)
            if seeding_too:
                _put_back(saved, saved.keys() - suspects)
        if not suspects or alone:
            break
        before = _states(suspects)
        time.sleep(min(max(2 * (time.monotonic() - started), _SHORTEST_PAUSE), _LONGEST_PAUSE))
        others = _moved(before)
        if not (suspects := [name for name in suspects if name not in others]):
            break
    if seeding_too:
        _put_back(found, suspects)
    return results[0], next(iter(suspects), None)


def _states(names: Iterable[str]) -> dict[str, Any]:
    return {name: _GENERATORS[name].get() for name in names}


def _put_back(states: dict[str, Any], names: Iterable[str]) -> None:
    for name in names:
        _GENERATORS[name].put(states[name])


def _moved(before: dict[str, Any]) -> list[str]:
    # Out of sight of any mode that traces or records the caller, which would take the state for an input.
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction(), torch._C._DisableFuncTorch():
        return [name for name, state in _states(before).items() if _plain(state) != _plain(before[name])]


def _plain(state: Any) -> Any:
    if isinstance(state, dict):
        return [_plain(part) for part in state.values()]
    return np.asarray(state).tobytes() if isinstance(state, Tensor | np.ndarray) else state
