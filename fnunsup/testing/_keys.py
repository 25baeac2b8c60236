"""Finding a key that is drawn from twice.

No result shows this fault: the noise has the right distribution, and is only not independent. So
the draws themselves are watched, at `random.bits` and, for permutations, `random._stream`.
"""

import contextlib
import inspect
import threading
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

from torch import Tensor

from fnunsup import _checks, random
from fnunsup.train.backends import turns

# These call a loss or an E-step again under its key on purpose, as for a gradient taken in chunks.
_REPLAYERS = ("fnunsup.train.", "fnunsup.per_example", "fnunsup.nn._module_workers", "torch._functorch.")


class _Draw(NamedTuple):
    keys: Tensor  # several under vmap
    stack: list[FrameType]  # innermost first
    place: str


@contextlib.contextmanager
def keys_used_once(what: str) -> Iterator[None]:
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
