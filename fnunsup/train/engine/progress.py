"""The progress bar, and the hint that compiling would pay."""

import contextlib
import sys
from collections.abc import Iterator
from time import monotonic

from tqdm import tqdm

from fnunsup import _operators
from fnunsup.train.backends import compilation, hints, turns
from fnunsup.train.engine.options import Options

_WORTH_COMPILING = 120.0  # seconds still to train, at which even a small gain repays a cold compilation
_WATCH = 3.0  # seconds in which the first, slow steps are over, and again over which the pace is taken
_DELAY = 2.0  # seconds before a delayed bar appears


class Progress:
    """Counts steps, each weighted by the share of all runs that takes it."""

    def __init__(self, runs: int, options: Options, *, shown: bool = True) -> None:
        self._first, self._last, self._work = 0, options.steps, max(1, runs) * options.steps
        self._done = self._skipped = 0
        delayed = options.progress == "delayed"  # as in a classical `fit`, which has no `compile` to hint at
        self._may_hint = shown and not (options.compile or options.shares_batches or delayed)
        self._start, self._opaque = monotonic(), 0.0
        self._watched: tuple[float, int] | None = None  # since when, and the steps that had been taken
        label = f"{runs} runs" if runs > 1 else None
        pause = 0.1 if sys.stderr.isatty() else 2  # a log keeps every refresh
        hidden = not (shown and options.progress)
        delay = _DELAY if delayed else 0
        with turns.exclusive():  # or a fork could copy tqdm's lock while it is held
            self._bar = tqdm(
                total=options.steps, desc=label, unit="step", mininterval=pause, delay=delay, disable=hidden
            )
        self._may_project = options.stop is None

    def begin(self, first: int, last: int, run_steps: int) -> None:
        """From now on, that many steps of single runs move the bar from step `first` to step `last`."""
        self._first, self._last, self._work = first, last, max(1, run_steps)
        self._done = self._skipped = 0

    def skip(self, run_steps: int) -> None:
        """Count steps that cost no time: those in a checkpoint, or after a run's end."""
        self._skipped += run_steps
        self.add(run_steps)

    def add(self, run_steps: int) -> None:
        self._done += run_steps
        with turns.exclusive():
            self._bar.update(self._first + (self._last - self._first) * self._done // self._work - self._bar.n)
        if self._may_hint and self._would_pay():
            self._may_hint = False
            if compilation.has_compiler():
                hints.say_once("this is a long run; `compile=True` would probably make it faster")

    @contextlib.contextmanager
    def compiling(self) -> Iterator[None]:
        """Say so meanwhile, and leave the time out of the rate."""
        with turns.exclusive():
            self._bar.set_postfix_str("compiling")
        try:
            yield
        finally:
            with turns.exclusive():
                self._bar.unpause()
                self._bar.set_postfix_str("")

    def _would_pay(self) -> bool:
        """Whether the run is long, and spends most of its time in code that a compiler can see."""
        now, taken = monotonic(), self._done - self._skipped
        if self._watched is None:
            self._watched = (now, taken) if now - self._start > _WATCH else None
            self._opaque = _operators.per_run_seconds
            return False
        seconds, steps = now - self._watched[0], taken - self._watched[1]
        if _operators.per_run_seconds - self._opaque > seconds / 2:
            return False
        if not self._may_project:
            return seconds > _WORTH_COMPILING
        return seconds > _WATCH and seconds * (self._work - self._done) > _WORTH_COMPILING * steps > 0

    def complete(self) -> None:
        """Count all steps that are left as skipped."""
        self.skip(self._work - self._done)

    def close(self) -> None:
        with turns.exclusive():
            self._bar.close()
