"""Stand-ins for the few functions of other libraries that do badly under torch.func, and that no mode can see."""

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

_INHERITED = object()


class Patches:
    """Each is named as "module:Class.attribute", and may decline a call with NotImplemented.

    One whose module is not imported, or lacks it, is passed over, unless `defaults` has an original for it.
    """

    def __init__(self, stand_ins: dict[str, Callable[..., Any]], defaults: dict[str, Any] | None = None) -> None:
        self._stand_ins, self._defaults = stand_ins, defaults or {}
        self._inside = ContextVar("patched", default=False)
        self._lock, self._users = threading.Lock(), 0
        self._originals: dict[str, tuple[Any, str, Any]] = {}

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """For the code inside alone. Other threads get the originals, which are put back when the last one leaves."""
        token = self._inside.set(True)
        try:
            with self._lock:
                self._users += 1
                for place in self._stand_ins.keys() - self._originals.keys():
                    self._install(place)
            yield
        finally:
            self._inside.reset(token)
            with self._lock:
                self._users -= 1
                while self._originals and not self._users:
                    owner, name, original = self._originals.popitem()[1]
                    delattr(owner, name) if original is _INHERITED else setattr(owner, name, original)

    def _install(self, place: str) -> None:
        module, _, path = place.partition(":")
        *parents, name = path.split(".")
        owner = functools.reduce(lambda x, part: getattr(x, part, None), parents, sys.modules.get(module))
        if owner is None or (original := getattr(owner, name, self._defaults.get(place))) is None:
            return

        def either(*args: Any, **kwargs: Any) -> Any:
            result = self._stand_ins[place](*args, **kwargs) if self._inside.get() else NotImplemented
            return original(*args, **kwargs) if result is NotImplemented else result

        self._originals[place] = owner, name, vars(owner).get(name, _INHERITED)
        setattr(owner, name, either)
