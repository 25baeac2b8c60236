"""Notice new values that a step works out and then drops, such as batch norm's statistics.

Nets and `descend` report to a `Watch`. There is one only in the step that is tried before training.
"""

import contextlib
from collections.abc import Collection, Iterator
from contextvars import ContextVar

from torch import Tensor

from fnunsup import _checks, tree
from fnunsup.tree import Tree


class Watch:
    """What happened in one step to the leaves of `params`."""

    def __init__(self, params: Tree) -> None:
        self._before = tree.paths(params)
        self._paths: dict[int, set[str]] = {}  # by address, which `grad` and `detach` keep
        self._alive: list[Tensor] = []  # so that no other tensor gets one of those addresses
        self._handed: dict[int, Tensor] = {}
        self._trained: set[str] = set()
        self._stored: set[str] = set()
        self._passes: list[tuple[set[str], list[set[str]]]] = []  # of nets: their weights, and the buffers that moved
        self.note_params(self._before, ())

    def note_params(self, leaves: dict[str, Tensor], trained: Collection[str]) -> None:
        """The params as a part of the step gets them."""
        self._trained.update(trained)
        for path, x in leaves.items():
            if isinstance(x, Tensor) and x.numel() and path in self._before:
                self._paths.setdefault(_address(x), set()).add(path)
                self._alive.append(x)

    def note_stored(self, old: dict[str, Tensor], new: dict[str, Tensor]) -> None:
        self._stored.update(path for path, x in new.items() if path in old and not same_tensor(old[path], x))

    def note_pass(self, params: Tree, new_params: Tree) -> None:
        """A net has run, and given back `new_params`."""
        new, weights, moved = tree.paths(new_params), set(), []
        for path, x in tree.paths(params).items():
            if not isinstance(x, Tensor):
                continue
            if "buffers" not in path.split("/"):
                weights |= self._paths.get(_address(x), set())
                self._handed[_address(x)] = x
            elif (
                path in new
                and differs(x, new[path])
                and (places := self._paths.get(_address(x)) or self._like(path, x))
            ):
                moved.append(places)
        self._passes.append((weights, moved))

    def handed_through(self, x: object) -> bool:
        """Whether `x` is a weight that a net was given, and so gave back. It may be a masked or cast form of a leaf."""
        return isinstance(x, Tensor) and _address(x) in self._handed

    def _like(self, path: str, x: Tensor) -> set[str]:
        """The leaves of which `x`, at `path` in a net's params, may be a copy."""
        named = (own for own in self._before if f"/{own}".endswith(f"/{path}"))
        return {own for own in named if not differs(self._before[own].to(x.dtype), x)}

    def check(self, params: Tree) -> None:
        """Refuse the step if it ends with these `params`, and they lack what a net has learnt."""
        after = tree.paths(params)

        def written(path: str) -> bool:
            return path in self._stored or path not in after or differs(self._before[path], after[path])

        def follows(path: str) -> bool:
            return path not in self._trained and not same_tensor(self._before[path], after.get(path))

        forgotten = {
            min(places): None
            for weights, moved in self._passes
            # A target net is a moving average of another, and its own statistics are meant to be dropped.
            if not (self._trained and weights and all(map(follows, weights)))
            for places in moved
            if not any(map(written, places))
        }
        if forgotten:
            raise ValueError(
                f"a net ran in training mode, but the step dropped its new state, {list(forgotten)[:4]}, so inference "
                "would use the state from the start, such as batch norm's first statistics. In the loss, call "
                "`y, new_params = fu.nn.forward(net, params, x, key)` and return (losses, info, new_params); "
                "or give a frozen net no key"
            )


_current: ContextVar[Watch | None] = ContextVar("watch", default=None)


def current() -> Watch | None:
    watch = _current.get()
    return watch if watch and _checks.readable() else None


@contextlib.contextmanager
def watching(params: Tree) -> Iterator[Watch | None]:
    token = _current.set(Watch(params) if _checks.readable() else None)
    try:
        yield _current.get()
    finally:
        _current.reset(token)


def same_tensor(old: object, new: object) -> bool:
    return isinstance(old, Tensor) and isinstance(new, Tensor) and _address(old) == _address(new)


def differs(old: Tensor, new: object) -> bool:
    """Whether the values differ, in any run."""
    if old is new:
        return False
    if not isinstance(new, Tensor) or old.shape != new.shape:
        return True
    return _checks.anywhere((old != new) & ~(old.isnan() & new.isnan()))


def _address(x: Tensor) -> int:
    plain = _checks.plain(x)
    return plain.data_ptr() or id(plain)
