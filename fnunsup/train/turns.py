"""Threads take turns at training, since torch's tracer and its precision settings belong to the whole process."""

import threading
from contextlib import AbstractContextManager
from typing import Any

_lock = threading.RLock()


def exclusive() -> AbstractContextManager[Any]:
    """Hold this while a step is tried, traced, taken or evaluated, but not in a callback or a wait for ranks."""
    return _lock
