"""One user at a time for a checkpoint folder."""

import contextlib
import warnings
from collections.abc import Iterator
from pathlib import Path

import filelock

# In seconds. A lease that has not been renewed for this long is a dead job's.
_LEASE, _RENEWAL = 30.0, 0.5


@contextlib.contextmanager
def held(folder: Path) -> Iterator[None]:
    """The system frees an `flock` however its holder ends. Where a file system has none, a lease runs out instead."""
    try:
        try:
            lock = filelock.FileLock(folder / "lock", fallback_to_soft=False).acquire(timeout=0)
        except filelock.Timeout:
            raise
        except OSError:  # Lustre, NFS and FUSE each say it with another errno; any other fault shows again
            lock = _leased(folder / "lease")
    except filelock.Timeout:
        raise RuntimeError(f"`checkpoint` {folder} is in use by another run; wait, or use another folder") from None
    with lock:
        yield


def _leased(path: Path) -> filelock.AcquireReturnProxy:
    """Wait until the holder renews its lease, which shows that it lives, or lets it run out."""

    def lost(_: object) -> None:
        message = f"`checkpoint` {path.parent} may have a second user, since this run could not renew its lock in time"
        warnings.warn(message, RuntimeWarning, stacklevel=1)

    lease = filelock.SoftFileLease(path, lease_duration=_LEASE, heartbeat_interval=_RENEWAL, on_compromise=lost)
    first = _last_renewal(path)
    return lease.acquire(2 * _LEASE, _RENEWAL / 2, cancel_check=lambda: _last_renewal(path) not in (first, None))


def _last_renewal(path: Path) -> int | None:
    try:
        return path.stat().st_mtime_ns
    except FileNotFoundError:
        return None
