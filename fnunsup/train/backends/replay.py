"""Call a function's kernels again without its Python, which is most of the time of a small step."""

import contextlib
import ctypes
import gc
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from fnunsup import tree
from fnunsup.train.backends import codegen, recording
from fnunsup.train.backends.codegen import Diverted
from fnunsup.train.backends.recording import LARGEST_KEPT, Unreplayable, View
from fnunsup.train.engine import failures, python_state
from fnunsup.train.engine.step import BatchedAlgorithm
from fnunsup.tree import Tree


class Replay:
    """`flat(*leaves)` gives the leaves of `fn(*args)`, for arguments that it `accepts`."""

    def __init__(self, fn: Callable[..., Tree], *args: Tree, counts: bool = False) -> None:
        """If it `counts`, the last argument is the number of a step, which grows by one in each call."""
        leaves = tree.leaves(args)
        place = len(leaves) - 1 if counts else None
        with recording.recorded(leaves) as found:
            results, self.rebuild = tree.flatten(fn(*args))
            self.outputs = [found.view(x) for x in results]
        del results
        if found.survivors():
            gc.collect(1)
        if found.survivors():
            raise Unreplayable("it keeps a tensor that it made")
        self.inputs, self.calls = found.inputs, found.calls
        self._fixed = [(x, _bytes(x)) for x in found.fixed.values() if x.untyped_storage().nbytes() <= LARGEST_KEPT]
        self.flat = codegen.function(found, self.outputs, place)
        # These would keep a larger buffer alive.
        self.slices = [i for i, view in enumerate(self.outputs) if view.shape != found.whole[view.buffer].shape]
        self.slices = [i for i in self.slices if math.prod(found.whole[self.outputs[i].buffer].shape) > 1024]

    def accepts(self, views: Sequence[View]) -> bool:
        """Whether tensors lie in memory as the recorded ones did. `views` may be those of the first few."""
        buffers: dict[int, int] = {}
        return all(
            own[1:] == given[1:] and buffers.setdefault(own.buffer, given.buffer) == given.buffer
            for own, given in zip(self.inputs, views, strict=False)
        )

    def is_stale(self) -> bool:
        """Whether a tensor from which results were worked out once has been written to, by whatever way."""
        return any(_bytes(x) != kept for x, kept in self._fixed)


class Watch:
    """Looks at one real call of a function, and from then on at all the Python state that it could reach."""

    def __init__(self, code: Any, call: Callable[[], Tree]) -> None:
        # With a grid, `make` is called in each step. It may well build a module, and was checked to be pure.
        with recording.side_effects(exempt=BatchedAlgorithm.algorithm) as (self.effects, roots):
            self.result = call()
        self._roots = code, *roots
        self._seen = python_state.snapshot(self._roots, thorough=True)
        self.unseen = python_state.unwatched(self._seen)

    def changed(self) -> list[str]:
        """The variables that have changed since it was last asked."""
        before, self._seen = self._seen, python_state.snapshot(self._roots, thorough=True)
        return python_state.changed(before, self._seen)


class Replayed:
    """`fn(*args)`, as Python for its first calls and by a replay after them, if that cannot change its result.

    The arguments are tensors, and `code` is what `fn` runs. A recording is made only of a function that has shown no
    side effect, and is used only after it has given the very bits of a later call.
    """

    def __init__(self, fn: Callable[..., Tree], code: Any, *, warm_up: int, lean: Callable[..., Tree] | None = None):
        """A training step, which `counts` as in `Replay`, has a `lean` form to record. That gives its first results."""
        self._fn, self._lean, self._code = fn, lean, code
        self._warm_up = self._wait = warm_up
        self._replay: Replay | None = None
        self._trusted = self.was_replayed = False
        self._watch: Watch | None = None
        self.obstacle: str | None = None

    @property
    def replay(self) -> Replay | None:
        """The replay, if the next call may use it."""
        return self._replay if self._trusted and not recording.is_debugged() else None

    def __call__(self, *args: Tree, worthwhile: bool = True) -> Tree:
        if ready := self.replay:
            if ready.accepts(views(leaves := tree.leaves(args))):
                with contextlib.suppress(Diverted, *failures.ERRORS):  # Python raises it again, from the user's line
                    result, self.was_replayed = ready.rebuild(ready.flat(*leaves)), True
                    return result
            self.forget()
        return self.as_python(*args, worthwhile=worthwhile)

    def as_python(self, *args: Tree, worthwhile: bool = True) -> Tree:
        """The function's own result. On the way it makes or checks a recording, if that is `worthwhile`."""
        self._wait, self.was_replayed = self._wait - 1, False
        if self._wait > 0 or self.obstacle or recording.is_debugged() or not (worthwhile or self._replay):
            return self._fn(*args)
        if self._replay:
            return self._checked(self._replay, args)
        if self._watch is None:
            watch = self._watch = Watch(self._code, lambda: self._fn(*args))
            if hidden := next(iter(watch.effects), watch.unseen):
                self.obstacle = f"it uses {hidden}"
            result, watch.result = watch.result, None
            return result
        self._watch.changed()  # by what has run in between
        result = self._fn(*args)
        if names := self._watch.changed():
            self.obstacle = f"it changes {names[0]!r}"
            return result
        try:
            self._replay = Replay(self._lean or self._fn, *args, counts=bool(self._lean))
        except (Unreplayable, Exception) as error:  # no fault of the user's: Python has just taken the same step
            self.obstacle = str(error) or repr(error)
        return result

    def doubt(self, *, recheck: bool) -> None:
        """Other Python has run, and may have set what the function reads."""
        if self._replay and self._watch and (self._replay.is_stale() or self._watch.changed()):
            self.forget()
        self._trusted &= not recheck

    def forget(self) -> None:
        """Go back to Python, and wait twice as long for the next recording."""
        self._replay, self._watch, self._trusted = None, None, False
        self._warm_up = self._wait = 2 * self._warm_up

    def _checked(self, replay: Replay, args: Sequence[Tree]) -> Tree:
        result, leaves = self._fn(*args), tree.leaves(args)
        if not self._trusted:
            try:
                self._trusted = replay.accepts(views(leaves)) and _same_bits(replay.flat(*leaves), tree.leaves(result))
            except Exception:  # Python has just taken the same step
                self._trusted = False
            if not self._trusted:
                self.forget()
        return result


def views(tensors: Iterable[Tensor]) -> list[View]:
    return [View.of(x, id(x.untyped_storage())) for x in tensors]


def _bytes(x: Tensor) -> bytes:
    return ctypes.string_at(x.untyped_storage().data_ptr(), x.untyped_storage().nbytes())


def _same_bits(first: Sequence[Tensor], second: Sequence[Tensor]) -> bool:
    def as_bytes(x: Tensor) -> Tensor:
        return x.clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8)

    return all(a.shape == b.shape and as_bytes(a).equal(as_bytes(b)) for a, b in zip(first, second, strict=False))
