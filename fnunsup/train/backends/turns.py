"""Threads take turns at training, since torch's tracer and its precision settings belong to the whole process.

A fork takes a turn too. The child has only the thread that forked, so it would inherit another thread's settings,
locks and half-imported modules, with nobody to put them right.
"""

import concurrent.futures.thread  # noqa: F401
import contextlib
import gc
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

# Like the first import, it takes a lock at a fork. Hooks run in reverse order, and a turn may need those locks to end.
import filelock  # noqa: F401

# The seconds that a fork waits. A step may itself be waiting for the child, but the compiler only takes long.
_PATIENCE, _COMPILER_PATIENCE = 20, 600

# The name of threads for which the one that has the turn may be waiting. They work under its settings.
WORKER = "fnunsup-worker"

_lock = threading.RLock()
_thread = threading.local()
_undo: list[Callable[[], None]] = []  # for each setting that the present turn has changed
_compiling = False


def exclusive() -> AbstractContextManager[Any]:
    """Hold this while a step is tried, traced, taken or evaluated, but not in a callback or a wait for ranks."""
    return contextlib.nullcontext() if is_worker() else _lock


def is_worker() -> bool:
    return threading.current_thread().name.startswith(WORKER)


@contextlib.contextmanager
def setting(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Take a turn, with an attribute that all threads see at `value`."""
    with exclusive():
        before = getattr(owner, name)

        def undo() -> None:
            if name == "fp32_precision":  # it reads as its parent while it is "none", and should go on following that
                setattr(owner, name, "none")
            if getattr(owner, name) != before:
                setattr(owner, name, before)

        _undo.append(undo)
        try:
            setattr(owner, name, value)
            yield
        finally:
            undo()
            del _undo[-1:]  # a fork may have emptied it


def compiling() -> AbstractContextManager[None]:
    """A turn that runs none of the user's code, so that a fork can wait for its end."""
    return setting(sys.modules[__name__], "_compiling", True)


def _before_fork() -> None:
    _thread.has_turn = False
    for _ in range(_COMPILER_PATIENCE // _PATIENCE):
        was_compiling = _compiling
        _thread.has_turn = _lock.acquire(timeout=_PATIENCE)
        if _thread.has_turn or not (was_compiling or _compiling):
            return


def _in_parent() -> None:
    if _thread.has_turn:
        _lock.release()


def _in_child() -> None:
    global _lock
    _lock = threading.RLock()
    while _undo:
        _undo.pop()()


def at_fork(**hooks: Callable[[], object]) -> None:
    if hasattr(os, "register_at_fork"):  # Windows does not fork
        os.register_at_fork(**hooks)


at_fork(before=_before_fork, after_in_parent=_in_parent, after_in_child=_in_child)


_pauses: list[None] = []


@contextlib.contextmanager
def uncollected() -> Iterator[None]:
    """Pause Python's cycle collector.

    Only a pause that turns the collector off turns it on, so threads may overlap.
    """
    if not gc.isenabled():
        yield
        return
    _pauses.append(None)
    try:
        gc.disable()
        yield
    finally:
        gc.enable()
        del _pauses[-1:]


def _resume_in_child() -> None:
    """The thread that would end the pause does not survive a fork."""
    if _pauses:
        _pauses.clear()
        gc.enable()


at_fork(after_in_child=_resume_in_child)
