"""The memory limits that Linux sets on groups of processes, such as a container or a Slurm job."""

import contextlib
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

_ROOT = Path("/")


class _Version(NamedTuple):
    mount: str
    limit: str
    usage: str
    reclaimable: tuple[str, ...]  # entries of memory.stat; not "file" or "cache", which include shared memory


_V2 = _Version("sys/fs/cgroup", "memory.max", "memory.current", ("active_file", "inactive_file", "slab_reclaimable"))
_V1 = _Version(
    "sys/fs/cgroup/memory",
    "memory.limit_in_bytes",
    "memory.usage_in_bytes",
    ("total_active_file", "total_inactive_file"),
)


def free_bytes() -> Iterator[int]:
    """What is left under the limit of this process's group, and under that of each group around it."""
    for line in _lines(_ROOT / "proc/self/cgroup"):
        _, controllers, name = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            version, group = _V1 if controllers else _V2, PurePosixPath(name.lstrip("/"))
            # A container may see its own group at the mount, and none of the path to it.
            for folder in (_ROOT / version.mount / part for part in (group, *group.parents)):
                if (limit := _number(folder / version.limit)) is not None:
                    entries = dict(map(str.split, _lines(folder / "memory.stat")))
                    cache = sum(int(entries.get(entry, 0)) for entry in version.reclaimable)
                    yield limit - max(0, (_number(folder / version.usage) or 0) - cache)


def _number(path: Path) -> int | None:
    return next((int(line) for line in _lines(path) if line.isdigit()), None)


def _lines(path: Path) -> list[str]:
    with contextlib.suppress(OSError):
        return path.read_text(errors="surrogateescape").splitlines()
    return []
