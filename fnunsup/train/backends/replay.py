"""Call a function's kernels again without its Python, which is most of the time of a small step.

A replay calls the same kernels on the same values in the same layout, so it gives the same bits. It only leaves out
what is unused, repeated or the same in every call, and writes a result over an operand that is no longer needed.
"""

import contextlib
import functools
import gc
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from fnunsup import tree
from fnunsup.train.backends import recording
from fnunsup.train.backends.recording import Call, Recording, Unreplayable, View
from fnunsup.train.engine import failures, python_state
from fnunsup.train.engine.step import BatchedAlgorithm
from fnunsup.tree import Tree

_PRODUCTS = {"mm", "bmm", "addmm"}
# Torch would make a tensor of their Python number in every call.
_TAKE_NUMBERS = {"add", "sub", "mul", "div", "bitwise_and", "bitwise_xor", "rshift"}
_NUMBER_DTYPES = torch.float32, torch.float64, torch.int64


class Diverted(Exception):
    """The function would now take another branch than the one that was recorded."""


class Replay:
    """`flat(*leaves)` gives the leaves of `fn(*args)`, for arguments that it `accepts`."""

    def __init__(self, fn: Callable[..., Tree], *args: Tree) -> None:
        leaves = tree.leaves(args)
        with recording.recorded(leaves) as found:
            results, self.rebuild = tree.flatten(fn(*args))
            self.outputs = [found.view(x) for x in results]
        del results
        if found.survivors():
            gc.collect(1)
        if found.survivors():
            raise Unreplayable("it keeps a tensor that it made")
        self.inputs, self.calls = found.inputs, found.calls
        self._fixed = [(x, _version(x)) for x in found.fixed.values()]
        self.flat = _Writer(found, self.outputs).function()

    def accepts(self, views: Sequence[View]) -> bool:
        """Whether tensors lie in memory as the recorded ones did. `views` may be those of the first few."""
        buffers: dict[int, int] = {}
        return all(
            own[1:] == given[1:] and buffers.setdefault(own.buffer, given.buffer) == given.buffer
            for own, given in zip(self.inputs, views, strict=False)
        )

    def is_stale(self) -> bool:
        """Whether a tensor that the function closes over has been written to."""
        return any(_version(x) != version for x, version in self._fixed)


class Replayed:
    """`fn(*args)`, as Python for its first calls and by a replay after them, if that cannot change its result.

    The arguments are tensors, and `code` is what `fn` runs. A recording is made only of a function that has shown no
    side effect, and is used only after it has given the very bits of a later call.
    """

    def __init__(self, fn: Callable[..., Tree], code: Any, *, warm_up: int, lean: Callable[..., Tree] | None = None):
        """`lean` is recorded in place of `fn`, and gives the first of its results."""
        self._fn, self._lean, self._code = fn, lean or fn, code
        self._warm_up = self._wait = warm_up
        self._replay: Replay | None = None
        self._trusted = self.was_replayed = False
        self._seen: python_state.Snapshot = {}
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
        self._seen = python_state.snapshot(self._code, thorough=True)
        # With a grid, `make` is called in each step. It may well build a module, and was checked to be pure.
        with recording.side_effects(exempt=BatchedAlgorithm.algorithm) as effects:
            result = self._fn(*args)
        if names := effects or self._changed():
            self.obstacle = f"it uses or changes {names[0]!r}"
            return result
        try:
            self._replay = Replay(self._lean, *args)
        except Unreplayable as error:
            self.obstacle = str(error)
        except (RuntimeError, ValueError, TypeError) as error:  # an operation that cannot be watched
            self.obstacle = repr(error)
        return result

    def doubt(self, *, recheck: bool) -> None:
        """Other Python has run, and may have set what the function reads."""
        if self._replay and (self._replay.is_stale() or self._changed()):
            self.forget()
        self._trusted &= not recheck

    def forget(self) -> None:
        """Go back to Python, and wait twice as long for the next recording."""
        self._replay, self._trusted = None, False
        self._warm_up = self._wait = 2 * self._warm_up

    def _changed(self) -> list[str]:
        now = python_state.snapshot(self._code, thorough=True)
        return python_state.changed(self._seen, now) or ["too many objects to watch"] * python_state.is_cut(now)

    def _checked(self, replay: Replay, args: Sequence[Tree]) -> Tree:
        result, leaves = self._fn(*args), tree.leaves(args)
        if not self._trusted:
            try:
                self._trusted = replay.accepts(views(leaves)) and _same_bits(replay.flat(*leaves), tree.leaves(result))
            except (Diverted, RuntimeError, TypeError):
                self._trusted = False
            if not self._trusted:
                self.forget()
        return result


def views(tensors: Iterable[Tensor]) -> list[View]:
    return [View.of(x, id(x.untyped_storage())) for x in tensors]


def _version(x: Tensor) -> int:
    return 0 if x.is_inference() else x._version


def _same_bits(first: Sequence[Tensor], second: Sequence[Tensor]) -> bool:
    def as_bytes(x: Tensor) -> Tensor:
        return x.clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8)

    return all(a.shape == b.shape and as_bytes(a).equal(as_bytes(b)) for a, b in zip(first, second, strict=False))


class _Writer:
    """Writes the Python of a recording: lines that run once, and a function of the inputs. Buffer 7 is `b7`."""

    def __init__(self, found: Recording, outputs: list[View]) -> None:
        self._found, self._outputs = found, outputs
        self._names: dict[str, Any] = {f"b{buffer}": x.detach() for buffer, x in found.fixed.items()}
        self._names |= {"as_strided": torch.as_strided, "Diverted": Diverted}
        self._once: list[str] = []
        self._lines: list[str] = []
        self._constant = set(found.fixed)
        self._views: dict[int, dict[View, str]] = {}  # those that have a name, by buffer

    def function(self) -> Callable[..., list[Tensor]]:
        found = self._found
        calls, needed = [], {view.buffer for view in self._outputs}
        for call in reversed(found.calls):
            made = {*call.results, *call.writes.values()} - {None}
            if made & needed or (call.varies and not made):  # what makes no buffer is a check
                # Going backwards, the first use of a buffer that is met is its last.
                calls.append((call, {view.buffer for view in call.reads} - needed))
                needed |= calls[-1][1]
        given = {view.buffer for view in found.inputs}
        for call, last_used in reversed(calls):
            self._write(call, last_used - given - self._constant if call.varies else set())
        results = ", ".join(map(self._named, self._outputs))
        arguments = [f"b{view.buffer}" for view in found.inputs]
        arguments = [name if name not in arguments[:i] else f"_{i}" for i, name in enumerate(arguments)]
        body = "".join(f"\n    {line}" for line in [*self._lines, f"return [{results}]"])
        source = "\n".join([*self._once, f"def replay({', '.join(arguments)}):{body}"])
        with below_autograd():
            exec(compile(source, "<replay>", "exec"), self._names)
        replay = self._names["replay"]
        for name in self._names.keys() - {*replay.__code__.co_names, "__builtins__"}:
            del self._names[name]

        def flat(*leaves: Tensor) -> list[Tensor]:
            with below_autograd():
                return replay(*leaves)

        return flat

    def _write(self, call: Call, freed: set[int]) -> None:
        lines = self._lines if call.varies else self._once
        if not call.varies:
            self._constant |= {buffer for buffer in (*call.results, *call.writes.values()) if buffer is not None}
        for old, new in call.writes.items():
            lines.append(f"b{new} = b{old}" if old in freed else f"b{new} = b{old}.clone()")
        expression = self._expression(call, freed)
        targets = ["_" if buffer is None else f"b{buffer}" for buffer in call.results]
        if call.answer is not None:
            lines.append(f"if {expression} is not {call.answer}: raise Diverted")
        elif all(buffer is None for buffer in call.results):
            lines.append(expression)
        else:
            returns = call.kernel._schema.returns
            is_one = len(returns) == 1 and not isinstance(returns[0].type, torch.ListType)
            lines.append(f"{', '.join(targets)}{'' if is_one else ','} = {expression}")
        if names := [name for buffer in freed for name in (f"b{buffer}", *self._views.pop(buffer, {}).values())]:
            lines.append(f"del {', '.join(names)}")

    def _expression(self, call: Call, freed: set[int]) -> str:
        kernel, name, args, whole = call.kernel, call.kernel.overloadpacket.__name__, list(call.args), self._found.whole
        result = None if not call.results or call.results[0] is None else whole[call.results[0]]
        if result and self._takes_rows(call, result):  # a copy of whole rows, where `index` goes element by element
            table, rows = map(self._named, call.reads)
            return f"{table}.index_select(0, {rows}.reshape(-1)).view({result.shape})"
        binding = None
        if kernel.namespace == "aten" and args and isinstance(args[0], View) and not call.kwargs:
            # Torch's own bindings take a third less time than an operator's.
            if torch.Tag.pointwise in kernel.tags or name in _PRODUCTS:
                binding = getattr(torch._C.TensorBase if call.writes else torch._C._VariableFunctions, name, None)
            keeps_dtype = (result or args[0]).dtype == args[0].dtype in _NUMBER_DTYPES
            if binding and name.strip("_") in _TAKE_NUMBERS and type(args[1]) in (int, float) and keeps_dtype:
                args[1] = torch.tensor(args[1], dtype=args[0].dtype, device="cpu")
        texts = [self._text(x, call.writes) for x in args]
        texts += [f"{key}={self._text(x, call.writes)}" for key, x in call.kwargs.items()]
        if result and (reused := self._reusable(call, result, freed)) and (out := _out_overload(kernel)):
            kernel = out
            texts.append(f"{'out' if binding else out._schema.arguments[-1].name}=b{reused.buffer}")
        return f"{self._global(binding or kernel._op)}({', '.join(texts)})"

    def _takes_rows(self, call: Call, result: View) -> bool:
        if call.kernel is not torch.ops.aten.index.Tensor or len(call.args[1]) != 1:
            return False
        table, rows = call.reads
        is_dense = result.stride == torch.empty(result.shape, device="meta").stride()
        return table.buffer in self._found.fixed and rows.dtype == torch.int64 and is_dense and bool(rows.shape)

    def _reusable(self, call: Call, result: View, freed: set[int]) -> View | None:
        """An operand that an elementwise kernel may write its result over, which keeps it in the cache."""
        if torch.Tag.pointwise not in call.kernel.tags or len(call.results) != 1:
            return None
        whole = self._found.whole
        for view in call.reads:
            alone = all(other == view for other in call.reads if other.buffer == view.buffer)
            if view.buffer in freed and alone and view == whole[view.buffer] and view[1:] == result[1:]:
                return view
        return None

    def _text(self, x: Any, writes: dict[int, int]) -> str:
        if isinstance(x, View):
            return self._named(x._replace(buffer=writes.get(x.buffer, x.buffer)))
        if isinstance(x, list):
            return f"[{', '.join(self._text(item, writes) for item in x)}]"
        return repr(x) if x is None or type(x) in (int, bool) else self._global(x)

    def _named(self, view: View) -> str:
        if view == self._found.whole[view.buffer]:
            return f"b{view.buffer}"
        known = self._views.setdefault(view.buffer, {})
        if view not in known:
            known[view] = f"b{view.buffer}_{len(known)}"
            line = f"{known[view]} = as_strided(b{view.buffer}, {view.shape}, {view.stride}, {view.offset})"
            line += f".view({self._global(view.dtype)})" * (view.dtype != self._found.whole[view.buffer].dtype)
            (self._once if view.buffer in self._constant else self._lines).append(line)
        return known[view]

    def _global(self, value: Any) -> str:
        self._names[name := f"g{len(self._names)}"] = value
        return name


@functools.cache
def _out_overload(kernel: Any) -> Any:
    """The form of an operator that writes into a last argument. One that torch has generated would only copy."""

    def signature(arguments: Sequence[Any]) -> list[tuple[str, str]]:
        return [(own.name, str(own.type)) for own in arguments]

    for name in kernel.overloadpacket.overloads():
        other = getattr(kernel.overloadpacket, name)
        *inputs, last = other._schema.arguments or [None]
        if last and last.is_out and signature(inputs) == signature(kernel._schema.arguments):
            return None if torch.Tag.generated in other.tags else other
    return None


def below_autograd() -> Any:
    """Where the kernels were recorded: after autocast, and with no graph or version to keep."""
    keys = torch._C.DispatchKey
    excluded = torch._C.DispatchKeySet(keys.AutogradFunctionality).add(keys.ADInplaceOrView).add(keys.AutocastCPU)
    return torch._C._ExcludeDispatchKeyGuard(excluded)
