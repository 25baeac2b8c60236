"""One user at a time for a checkpoint folder."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import filelock


@contextlib.contextmanager
def held(folder: Path) -> Iterator[None]:
    try:
        lock = filelock.FileLock(folder / "lock").acquire(timeout=0)
    except filelock.Timeout:
        raise RuntimeError(f"`checkpoint` {folder} is in use by another run; wait, or use another folder") from None
    with lock:
        yield
