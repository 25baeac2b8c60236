"""A recording as a Python function that calls its kernels.

It calls the same kernels on the same values in the same layout, so it gives the same bits. It only leaves out what is
unused or the same in every call, writes a result over an operand that is no longer needed, and works out keys and
random bits for many steps at once.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fnunsup.train.backends.recording import Call, Recording, Unreplayable, View

_PRODUCTS = {"mm", "bmm", "addmm"}
# Torch would make a tensor of their Python number in every call.
_TAKE_NUMBERS = {"add", "sub", "mul", "div", "bitwise_and", "bitwise_xor", "rshift"}
_NUMBER_DTYPES = torch.float32, torch.float64, torch.int64
# Elementwise kernels that round alike wherever an element lies in a tensor, unlike `log` or `pow`.
_EXACT = _TAKE_NUMBERS | {"bitwise_or", "lshift", "remainder", "neg", "lt", "le", "gt", "ge", "eq", "to_copy"}
_DECOMPOSITIONS = {"_linalg_svd", "_linalg_eigh", "linalg_eig"}
_AHEAD, _LARGEST_AHEAD = 32, 4096  # steps, and the elements of a result in each


class Diverted(Exception):
    """The function would now take another branch than the one that was recorded."""


def function(found: Recording, outputs: list[View], counter: int | None) -> Callable[..., list[Tensor]]:
    """The `outputs` from the recording's inputs. The input at `counter`, if any, is the number of the step."""
    return _Writer(found, outputs).function(counter)


class _Writer:
    """Writes the Python of a recording: lines that run once, those that run ahead, and those of each call.

    Buffer 7 is named `b7`.
    """

    def __init__(self, found: Recording, outputs: list[View]) -> None:
        self._found, self._outputs = found, outputs
        self._names: dict[str, Any] = {f"b{buffer}": x.detach() for buffer, x in found.fixed.items()}
        self._names |= {"as_strided": torch.as_strided, "Diverted": Diverted}
        self._once: list[str] = []
        self._ahead: list[str] = []
        self._lines: list[str] = []
        self._constant = set(found.fixed)
        self._views: dict[int, dict[View, str]] = {}  # those that have a name, by buffer

    def function(self, counter: int | None) -> Callable[..., list[Tensor]]:
        found = self._found
        calls, needed = [], {view.buffer for view in self._outputs}
        for call in reversed(found.calls):
            made = {*call.results, *call.writes.values()} - {None}
            if made & needed or (call.varies and not made):  # what makes no buffer is a check
                if call.kernel.overloadpacket.__name__ in _DECOMPOSITIONS and _has_unused_vectors(call, found, needed):
                    raise Unreplayable("it takes singular values or eigenvalues alone")
                # Going backwards, the first use of a buffer that is met is its last.
                calls.append((call, {view.buffer for view in call.reads} - needed))
                needed |= calls[-1][1]
        given = [view.buffer for view in found.inputs]
        stacked = set() if counter is None else {given[counter]}  # those that are known for many steps at once
        used = {view.buffer for view in self._outputs}
        for call, last_used in reversed(calls):
            if not self._write_ahead(call, stacked):
                self._write(call, last_used - {*given} - self._constant if call.varies else set())
                used |= {view.buffer for view in call.reads}
        handed = [f"b{buffer}" for buffer in stacked & used - {*given}]
        results = ", ".join(map(self._named, self._outputs))
        arguments = [f"_{i}" if buffer in given[:i] else f"b{buffer}" for i, buffer in enumerate(given)]
        source = [
            *self._once,
            f"def ahead({'' if counter is None else arguments[counter]}):",
            *(f"    {line}" for line in [*self._ahead, f"return [{', '.join(handed)}]"]),
            f"def replay({', '.join([*arguments, *handed])}):",
            *(f"    {line}" for line in [*self._lines, f"return [{results}]"]),
        ]
        with _below_autograd():
            exec(compile("\n".join(source), "<replay>", "exec"), self._names)
        ahead, replay = self._names["ahead"], self._names["replay"]
        for name in self._names.keys() - {*ahead.__code__.co_names, *replay.__code__.co_names, "__builtins__"}:
            del self._names[name]

        @functools.lru_cache(maxsize=1)
        def known(window: int) -> list[tuple[Tensor, ...]]:
            steps = torch.arange(window * _AHEAD, (window + 1) * _AHEAD, device="cpu")
            return list(zip(*(x.unbind() for x in ahead(steps)), strict=True))

        def flat(*leaves: Tensor) -> list[Tensor]:
            with _below_autograd():
                if counter is None or not handed:
                    return replay(*leaves)
                window, step = divmod(int(leaves[counter]), _AHEAD)
                return replay(*leaves, *map(Tensor.clone, known(window)[step]))

        return flat

    def _write_ahead(self, call: Call, stacked: set[int]) -> bool:
        """Write a call for many steps at once, with a first axis of steps, if it depends on the step's number alone."""
        name, made = call.kernel.overloadpacket.__name__, [*call.writes.values()] or call.results
        if not (call.varies and call.kernel.namespace == "aten" and name.strip("_") in _EXACT and made[0] is not None):
            return False
        result, buffers = self._found.whole[made[0]], {view.buffer for view in call.reads}
        if not (buffers & stacked and buffers <= stacked | self._constant and _is_dense(result)):
            return False
        # With an axis of steps a scalar would come to decide the dtype. `alpha` may or may not be fused.
        dtypes = {view.dtype for view in call.reads} | {self._found.whole[buffer].dtype for buffer in buffers}
        if len(dtypes) > 1 or call.kwargs.keys() - {"dtype"} or not 0 < math.prod(result.shape) <= _LARGEST_AHEAD:
            return False
        if call.writes and call.reads[0][1:] != result[1:]:
            return False

        def text(x: Any) -> str:
            if not isinstance(x, View) or x.buffer not in stacked:
                return self._text(x, {})
            ones = len(result.shape) - len(x.shape)
            stride = math.prod(self._found.whole[x.buffer].shape), *[0] * ones, *x.stride
            return f"as_strided(b{x.buffer}, {(_AHEAD, *[1] * ones, *x.shape)}, {stride}, {x.offset})"

        kernel = getattr(torch.ops.aten, name.removesuffix("_")) if call.writes else call.kernel
        texts = [*map(text, call.args), *(f"{key}={text(x)}" for key, x in call.kwargs.items())]
        self._ahead.append(f"b{result.buffer} = {self._global(kernel)}({', '.join(texts)}).contiguous()")
        stacked.add(result.buffer)
        return True

    def _write(self, call: Call, freed: set[int]) -> None:
        lines = self._lines if call.varies else self._once
        if not call.varies:
            self._constant |= {buffer for buffer in (*call.results, *call.writes.values()) if buffer is not None}
        for old, new in call.writes.items():
            lines.append(f"b{new} = b{old}" if old in freed else f"b{new} = b{old}.clone()")
        expression = self._expression(call, freed)
        targets = ["_" if buffer is None else f"b{buffer}" for buffer in call.results]
        if call.answer is not None:
            lines.append(f"if {expression} != {call.answer}: raise Diverted")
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
            return f"{self._global(_rows)}({table}, {rows}, {result.shape})"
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
        return table.buffer in self._found.fixed and rows.dtype == torch.int64 and _is_dense(result)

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


def _has_unused_vectors(call: Call, found: Recording, needed: set[int]) -> bool:
    """While it is watched, torch works out the vectors too, for a gradient, and the values round otherwise."""
    results = [found.whole[buffer] for buffer in call.results if buffer is not None]
    vectors = [view for view in results if len(view.shape) == len(call.reads[0].shape) and 0 not in view.shape]
    return bool(vectors) and not any(view.buffer in needed for view in vectors)


def _rows(table: Tensor, index: Tensor, shape: tuple[int, ...]) -> Tensor:
    try:
        return table.index_select(0, index.reshape(-1)).view(shape)
    except (IndexError, RuntimeError):  # it takes no index from the end
        return table[index]


def _is_dense(view: View) -> bool:
    """Whether it is a whole buffer, in row-major order."""
    strides = [math.prod(view.shape[axis + 1 :]) for axis in range(len(view.shape))]
    return not view.offset and list(view.stride) == strides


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


def _below_autograd() -> Any:
    """Where the kernels were recorded: after autocast, and with no graph or version to keep."""
    keys = torch._C.DispatchKey
    excluded = torch._C.DispatchKeySet(keys.AutogradFunctionality).add(keys.ADInplaceOrView).add(keys.AutocastCPU)
    return torch._C._ExcludeDispatchKeyGuard(excluded)
