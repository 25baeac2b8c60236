"""Put off Ctrl-C and SIGTERM until a step has ended and its result is saved."""

import signal
import threading
from typing import Any

from fnunsup.train.backends import turns

_SIGNALS = signal.SIGINT, signal.SIGTERM


class Deferred:
    """Inside this context the first signal waits for `deliver`, or for the end. A second is not put off."""

    def __enter__(self) -> "Deferred":
        self.waiting: int | None = None
        # Only the main thread can set handlers, and one that was not set from Python cannot be put back.
        numbers = _SIGNALS if threading.current_thread() is threading.main_thread() else ()
        self._usual = {number: handler for number in numbers if (handler := signal.getsignal(number)) is not None}
        for number in self._usual:
            signal.signal(number, self._note)
        return self

    def __exit__(self, *error: Any) -> None:
        self._restore()
        number, self.waiting = self.waiting, None
        if number:
            signal.raise_signal(number)

    def deliver(self) -> None:
        """Let the waiting signal take its usual course. If the program lives on, defer the next one too."""
        self.__exit__()
        self.__enter__()

    def _note(self, number: int, frame: Any) -> None:
        self.waiting = number
        self._restore()

    def _restore(self) -> None:
        for number, handler in self._usual.items():
            signal.signal(number, handler)


def _stop_deferring() -> None:
    """A child has no loop that would deliver a signal, so it would outlive its pool's `terminate`."""
    for number in _SIGNALS:
        while isinstance(deferred := getattr(signal.getsignal(number), "__self__", None), Deferred):
            deferred._restore()


turns.at_fork(after_in_child=_stop_deferring)
