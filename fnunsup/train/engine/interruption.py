"""A call that is cut short loses nothing: its exception carries the runs, and a signal waits for a save."""

import signal
import threading
from collections.abc import Callable
from typing import Any

from fnunsup.train.backends import turns
from fnunsup.train.results.run import Run
from fnunsup.train.results.runs import Runs
from fnunsup.train.storage import files, saving

_SIGNALS = signal.SIGINT, signal.SIGTERM


class Salvage:
    """An exception that leaves this context gets `.runs`: those that `so_far` gives."""

    def __init__(self) -> None:
        self.so_far: Callable[[], list[Run]] = list

    def __enter__(self) -> "Salvage":
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        if error is None:
            return
        runs = vars(error)["runs"] = _Carried(self.so_far())
        if runs:
            ended = sum(run.status != "unfinished" for run in runs)
            error.add_note(
                f"This exception's `.runs` holds the runs so far: {ended} ended and {len(runs) - ended} unfinished. "
                "Catch it, or in an interactive session take sys.last_value.runs."
            )


class _Carried(Runs):
    """An exception may be pickled on its way out of a worker. Its runs go as `save` writes them, lambdas too."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (files.to_bytes("runs", saving.as_stored(self)),)


def _unpickled(data: bytes) -> Runs:
    return Runs(Run(**run) for run in files.from_bytes(data, "the runs of an exception")[1])


class DeferredSignals:
    """Inside this context the first Ctrl-C or SIGTERM waits for `deliver`, or for the end. A second is not put off."""

    def __enter__(self) -> "DeferredSignals":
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
        while isinstance(deferred := getattr(signal.getsignal(number), "__self__", None), DeferredSignals):
            deferred._restore()


turns.at_fork(after_in_child=_stop_deferring)
