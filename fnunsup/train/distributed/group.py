"""The processes that make one call together, and how they notice that one of them is lost.

Ranks that share runs may work for hours without a message, so a collective's timeout cannot tell slow
from hung. Each rank counts up a heartbeat in the job's store instead, and watches those of the others.
"""

import contextlib
import functools
import itertools
import math
import os
import time
from collections.abc import Iterator
from contextvars import ContextVar
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from fnunsup._collectives import Axis
from fnunsup.train.storage import files

T = TypeVar("T")

_PART_BYTES = 2**26
_calls = itertools.count()
_training: ContextVar[bool] = ContextVar("training", default=False)


class RankError(RuntimeError):
    """Another process of the job has failed, died or hung."""


def rank() -> int:
    """The number of this process in its job, and 0 outside one. Use it to print or save only once."""
    return dist.get_rank() if _initialised() else int(os.environ.get("RANK", 0))


class ProcessGroup:
    """The processes that make a call together. This one is a process on its own."""

    rank, size = 0, 1

    def beat(self) -> None:
        """Show that this rank is alive, and raise if another is not."""

    def exchange(self, value: T) -> list[T]:
        """The `value` of every rank, once all have got this far. It travels as `save` writes it, never as a pickle."""
        return [value]

    def axis(self, rows: int) -> Axis | None:
        """This rank's part of a batch of `rows`, or None if that is all of it."""
        return None


@contextlib.contextmanager
def joined(wanted: bool, timeout: float) -> Iterator[ProcessGroup]:
    """The ranks of the job. A call from inside another, such as from a callback, is its own rank's alone."""
    size = dist.get_world_size() if _initialised() else int(os.environ.get("WORLD_SIZE", 1))
    job = _Job(timeout) if wanted and size > 1 and not _training.get() else None
    token = _training.set(True)
    try:
        yield job or ProcessGroup()
    except BaseException as error:
        if job and not isinstance(error, RankError):
            job.report(error)
        raise
    finally:
        _training.reset(token)


class _Job(ProcessGroup):
    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        with self._explained():
            if not _initialised():
                _initialise(timedelta(seconds=timeout))
            self._group = _group(dist.group.WORLD, timeout, "gloo")
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self._store = dist.PrefixStore(f"fnunsup/{next(_calls)}", self._group.get_group_store())
        self._exchanges = itertools.count()
        self._beaten = -math.inf
        # Silence counts from this rank's first beat, since all take about as long to read their data.
        self._heard = dict.fromkeys(set(range(self.size)) - {self.rank}, (-1, math.inf))

    def beat(self) -> None:
        if (now := time.monotonic()) - self._beaten < min(1, self._timeout / 10):
            return
        self._beaten = now
        with self._explained():
            self._store.add(f"beat/{self.rank}", 1)
            counts = {other: self._store.add(f"beat/{other}", 0) for other in self._heard}
        if failure := self._failure():
            raise RankError(failure)
        self._heard |= {other: (count, now) for other, count in counts.items() if count != self._heard[other][0]}
        if lost := [other for other, (_, when) in self._heard.items() if now - when > self._timeout]:
            raise RankError(f"rank {lost[0]} {self._advice()}")

    def exchange(self, value: T) -> list[T]:
        arrivals, pause = f"arrived/{next(self._exchanges)}", 0.001
        own = torch.frombuffer(bytearray(files.to_bytes("message", value)), dtype=torch.uint8)
        sizes = torch.tensor([len(own) * (rank == self.rank) for rank in range(self.size)], device="cpu")
        with self._explained():
            self._store.add(arrivals, 1)
            while self._store.add(arrivals, 0) < self.size:
                self.beat()
                time.sleep(pause := min(2 * pause, 0.1))
        sent = (
            own if rank == self.rank else own.new_empty(size) for rank, size in enumerate(self._sum(sizes).tolist())
        )
        return [
            files.from_bytes(self._broadcast(data, rank), f"the message from rank {rank}")[1]
            for rank, data in enumerate(sent)
        ]

    def axis(self, rows: int) -> Axis:
        if rows < self.size:
            raise ValueError(f"a batch of {rows} rows cannot be shared among {self.size} ranks; raise `batch_size`")
        return Axis([(rows + rank) // self.size for rank in range(self.size)], self.rank, self._sum)

    def report(self, error: BaseException) -> None:
        """Tell the others, so that they need not wait for the timeout."""
        with contextlib.suppress(RuntimeError):
            self._store.set("failure", f"rank {self.rank} failed with {type(error).__name__}: {error}")

    def _sum(self, x: Tensor) -> Tensor:
        total = x.clone(memory_format=torch.contiguous_format)
        with self._explained():
            dist.all_reduce(total, group=_group(dist.group.WORLD, self._timeout, "nccl") if x.is_cuda else self._group)
        return total

    def _broadcast(self, data: Tensor, source: int) -> bytes:
        """In parts, so that `timeout` does not limit the size."""
        with self._explained():
            for part in data.split(_PART_BYTES):
                dist.broadcast(part, source, self._group)
        return data.numpy().tobytes()

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except RankError:
            raise
        except RuntimeError as error:
            raise RankError(self._failure() or f"another rank {self._advice()}") from error

    def _failure(self) -> str | None:
        with contextlib.suppress(RuntimeError, AttributeError):  # there may be no store, or none any more
            return self._store.get("failure").decode() if self._store.check(["failure"]) else None
        return None

    def _advice(self) -> str:
        return (
            f"has died, or has been silent for `timeout`={self._timeout:g} s. Start the job again; with `checkpoint` "
            "it resumes. If only some ranks make this call, pass distribute=None"
        )


def _initialised() -> bool:
    return dist.is_available() and dist.is_initialized()


def _initialise(timeout: timedelta) -> None:
    """torchrun keeps its store when it restarts a job, with the addresses of the dead ranks in it."""
    store, own, size = next(dist.rendezvous("env://", timeout=timeout))
    attempt = _attempt(dist.PrefixStore("fnunsup", store), own, size, timeout.total_seconds())
    backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() and dist.is_nccl_available() else "gloo"
    fresh = dist.PrefixStore(f"attempt/{attempt}", store)
    dist.init_process_group(backend, store=fresh, rank=own, world_size=size, timeout=timeout)


def _attempt(store: Any, own: int, size: int, timeout: float) -> int:
    """A number that all ranks share and no earlier start had: the ticket of rank 0, which it tells the others.

    torchrun's count of restarts would not do, as it differs between machines.
    """
    ticket, deadline = store.add("tickets", 1), time.monotonic() + timeout
    if own:
        attempt = int(store.get(f"answer/{ticket}"))
        store.add(f"answered/{attempt}", 1)
        return attempt
    while store.add(f"answered/{ticket}", 0) < size - 1:
        if time.monotonic() > deadline:
            raise RuntimeError("not all ranks have started")
        for other in range(ticket - size + 1, store.add("tickets", 0) + 1):
            store.set(f"answer/{other}", str(ticket))
        time.sleep(0.02)
    return ticket


@functools.cache
def _group(world: Any, timeout: float, backend: str) -> Any:
    """A group of our own in this `world`, for the sake of its timeout."""
    return dist.new_group(timeout=timedelta(seconds=timeout), backend=backend)
