"""The kernels that a function calls, noted while it runs as Python, below `vmap` and `grad`.

A recording knows buffers, not tensors. A tensor is a `View` of a buffer, so reshapes and transposes leave no entry,
and a kernel that writes into a buffer gives a new buffer, so each has one value. Unlike a trace, it changes nothing
that the function can see: values can still be read, and the same branches are taken.
"""

import contextlib
import dis
import sys
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fnunsup import _checks, tree
from fnunsup.train.backends import turns
from fnunsup.train.backends.meter import Observer
from fnunsup.train.engine import python_state

aten = torch.ops.aten

# In bytes. Results that are the same in every call are worked out once and kept, up to these sizes.
LARGEST_KEPT, _ALL_KEPT = 1 << 20, 16 << 20
_RESIZERS = {"resize_", "resize_as_", "set_"}

# C functions that reach outside the process's memory: by module, and of the built-in ones by name.
_OUTSIDE = {"posix", "nt", "io", "_io", "time", "datetime", "_datetime", "_socket", "_sqlite3", "_queue", "_warnings"}
_OUTSIDE |= {"builtins.print", "builtins.input", "builtins.breakpoint", "builtins.open"}
_READERS = {"tolist", "numpy", "_to_dlpack", "_to_dlpack_versioned"}
_CONSTRUCTORS = {"tensor", "as_tensor", "asarray", "new_tensor"}


class Unreplayable(BaseException):
    """The argument says why the function has to run as Python. The function's own `except` should not catch it."""


class View(NamedTuple):
    buffer: int
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int
    dtype: torch.dtype

    @staticmethod
    def of(x: Tensor, buffer: int) -> "View":
        return View(buffer, tuple(x.shape), x.stride(), int(x.storage_offset()), x.dtype)


class Call(NamedTuple):
    kernel: Any  # an operator's overload
    args: tuple[Any, ...]  # with a View for each tensor
    kwargs: dict[str, Any]
    reads: list[View]
    results: list[int | None]  # the new buffer of each result
    writes: dict[int, int]  # for each buffer that it writes into, the buffer that this becomes
    varies: bool
    answer: Any = None  # the truth value or whole number that it gave to Python, which must be the same in a replay


class Recording(Observer):
    """Of the calls inside it. `inputs` will have other values in a replay, and all other outside tensors are fixed."""

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        super().__init__()
        self.calls: list[Call] = []
        self.whole: list[View] = []  # by buffer: the tensor that stands for it
        self.fixed: dict[int, Tensor] = {}  # the buffers that come from outside and are no inputs
        self._buffers: weakref.WeakKeyDictionary[torch.UntypedStorage, int] = weakref.WeakKeyDictionary()
        self._varying: set[int] = set()
        self._known: dict[str, Call] = {}
        self._kept = 0
        for x in inputs:
            if x.untyped_storage() not in self._buffers:
                self._new_buffer(x, varies=True)
        self.inputs = [self.view(x) for x in inputs]
        self._given = len(self.whole)

    def view(self, x: Tensor) -> View:
        _check_ordinary(x)
        if (buffer := self._buffers.get(x.untyped_storage())) is None:
            # A large one is read afresh in every call, since a change in it would be too costly to find.
            self.fixed[buffer := self._new_buffer(x, varies=x.untyped_storage().nbytes() > LARGEST_KEPT)] = x
        if x.itemsize != self.whole[buffer].dtype.itemsize:
            raise Unreplayable("it views a tensor as a dtype of another size")
        return View.of(x, buffer)

    def note_read(self, x: Tensor) -> None:
        if self.view(_checks.plain(x)).buffer in self._varying:
            raise Unreplayable("it reads the values of a tensor")

    def survivors(self) -> int:
        """The buffers that were made inside and are still in use."""
        return sum(buffer >= self._given and buffer not in self.fixed for buffer in self._buffers.values())

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.is_view:
            return func(*args, **(kwargs or {}))
        with _profiled(None):
            return self._noted(func, args, kwargs or {})

    def _noted(self, kernel: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        reads: list[View] = []

        def viewed(x: Any) -> Any:
            if isinstance(x, Tensor):
                reads.append(self.view(x))
                return reads[-1]
            return [*map(viewed, x)] if isinstance(x, list | tuple) else x

        own_args, own_kwargs = tuple(map(viewed, args)), {name: viewed(x) for name, x in kwargs.items()}
        written = [(x, self.view(x)) for x in _written(kernel, args, kwargs)]
        if any(view.buffer < self._given or view.buffer in self.fixed for _, view in written):
            raise Unreplayable("it writes into a tensor that it did not make")
        varies = any(view.buffer in self._varying for view in reads)
        _check_kernel(kernel, reads, self._varying)
        result = kernel(*args, **kwargs)
        if torch.Tag.inplace_view in kernel.tags or kernel is aten.is_same_size.default:
            return result
        if varies and not isinstance(result, Tensor | list | tuple | int | None):
            raise Unreplayable("it reads the value of a tensor")

        results = [*result] if isinstance(result, list | tuple) else [result]
        for x in results:
            if isinstance(x, Tensor):
                _check_ordinary(x)
        new = [x if isinstance(x, Tensor) and x.untyped_storage() not in self._buffers else None for x in results]
        if not written and any(isinstance(x, Tensor) for x in results) and all(x is None for x in new):
            return result  # a view that its schema does not declare
        if not varies:
            size = sum(x.untyped_storage().nbytes() for x in [*new, *(x for x, _ in written)] if x is not None)
            varies = size > LARGEST_KEPT or (size > 1024 and self._kept + size > _ALL_KEPT)
            self._kept += 0 if varies else size

        text = f"{kernel}{own_args}{own_kwargs}"
        if same := self._known.get(text):  # an earlier call has these results already
            pairs = [*zip(new, same.results, strict=True), *((x, same.writes[view.buffer]) for x, view in written)]
            self._buffers.update({x.untyped_storage(): own for x, own in pairs if x is not None and own is not None})
            return result
        targets = {view.buffer for _, view in written}
        # Buffers with equal values have become one, so two that are written into might not be told apart.
        if any(View.of(x, view.buffer) != view for x, view in written) or len(targets) < len(written):
            raise Unreplayable(f"{kernel} resizes a tensor, or writes into one twice")
        writes = {view.buffer: self._new_buffer(x, varies, self.whole[view.buffer]) for x, view in written}
        buffers = [None if x is None else self._new_buffer(x, varies) for x in new]
        answer = result if isinstance(result, int) else None
        self.calls.append(Call(kernel, own_args, own_kwargs, reads, buffers, writes, varies, answer))
        self._known[text] = self.calls[-1]
        return result

    def _new_buffer(self, x: Tensor, varies: bool, whole: View | None = None) -> int:
        buffer = self._buffers[x.untyped_storage()] = len(self.whole)
        self.whole.append(whole._replace(buffer=buffer) if whole else View.of(x, buffer))
        if varies:
            self._varying.add(buffer)
        return buffer


def _check_ordinary(x: Tensor) -> None:
    dense = type(x) in (Tensor, torch.nn.Parameter) and x.layout == torch.strided and x.is_cpu and not x.is_nested
    if not dense or x.is_conj() or x.is_neg() or x._is_zerotensor():
        raise Unreplayable("it uses a tensor that is not an ordinary dense one")


def _written(kernel: Any, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    schema = kernel._schema
    undeclared = kernel is aten.native_batch_norm.default and args[5]  # in training it updates its running statistics
    if not (schema.is_mutable or undeclared):
        return []
    given = dict(zip((argument.name for argument in schema.arguments), args, strict=False)) | kwargs
    names = ["running_mean", "running_var"] if undeclared else [own.name for own in schema.arguments if own.is_write]
    values = [given.get(name) for name in names]
    return [x for value in values for x in (value if isinstance(value, list | tuple) else [value]) if x is not None]


def _check_kernel(kernel: Any, reads: list[View], varying: set[int]) -> None:
    if not kernel.namespace.startswith(("aten", "fnunsup")) or kernel.overloadpacket.__name__ in _RESIZERS:
        raise Unreplayable(f"it calls {kernel}")
    if torch.Tag.nondeterministic_seeded in kernel.tags and "attention" not in kernel.__name__:  # with no dropout
        raise Unreplayable("it draws from a generator")
    if kernel is aten.index.Tensor:
        deciding = [view for view in reads[1:] if view.dtype in (torch.bool, torch.uint8)]
    else:
        deciding = reads if torch.Tag.dynamic_output_shape in kernel.tags else []
    if any(view.buffer in varying for view in deciding):
        raise Unreplayable(f"the shape that {kernel} gives depends on values")


class _Conversions(TorchFunctionMode):
    """`torch.tensor([a, b])` reads the values of `a` and `b` out of a recording's sight."""

    def __init__(self, recording: Recording) -> None:
        super().__init__()
        self._recording = recording

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", None)
        if name == "__float__" or name in _CONSTRUCTORS:
            read = [x for x in (*args, *(kwargs or {}).values()) if name == "__float__" or not isinstance(x, Tensor)]
            for x in tree.leaves(read):
                if isinstance(x, Tensor):
                    self._recording.note_read(x)
        return func(*args, **(kwargs or {}))


@contextlib.contextmanager
def recorded(inputs: Sequence[Tensor]) -> Iterator[Recording]:
    recording = Recording(inputs)

    def profile(frame: FrameType, event: str, function: Any) -> None:
        if event == "c_call" and function.__name__ in _READERS:
            x = function.__self__ if isinstance(function.__self__, Tensor) else frame.f_locals.get("self")
            if isinstance(x, Tensor):
                recording.note_read(x)
        elif event == "c_call" and function.__name__ in _CONSTRUCTORS and frame.f_code.co_name == "backward":
            raise Unreplayable("a backward pass makes a tensor of Python values")  # where no mode of functions looks

    caught = warnings.catch_warnings(record=True, action="always")
    with (
        turns.exclusive(),
        turns.uncollected(),
        caught as warned,
        recording,
        _Conversions(recording),
        _profiled(profile),
    ):
        yield recording
    # A replay would print a kernel's warning at every step. That of a slow path of vmap comes from no kernel.
    if any("performance drop" not in str(warning.message) for warning in warned or ()):
        raise Unreplayable("it warns")


@contextlib.contextmanager
def side_effects(exempt: Callable[..., Any]) -> Iterator[tuple[list[str], list[python_state.Globals]]]:
    """What the code inside does that a replay would leave out, and the globals of the user's code that has run.

    The first are printing, files, clocks, and setting globals. What happens in `exempt` does not count.
    """
    found: list[str] = []
    seen: set[CodeType] = set()
    roots: list[python_state.Globals] = []
    depth = 0

    def profile(frame: FrameType, event: str, function: Any) -> None:
        nonlocal depth
        if (code := frame.f_code) is exempt.__code__:
            depth += (event == "call") - (event == "return")
        elif depth:
            return
        elif event == "c_call":
            owner = function.__self__
            module = function.__module__ or (owner if isinstance(owner, type) else type(owner)).__module__
            reaches_out = module in _OUTSIDE or f"{module}.{function.__name__}" in _OUTSIDE
            if reaches_out and not str(frame.f_globals.get("__name__")).startswith("fnunsup."):
                found.append(function.__name__)
        elif event == "call" and code not in seen:
            seen.add(code)
            if not python_state.is_library(frame.f_globals.get("__name__")):
                roots.append(python_state.Globals(frame.f_globals, code))
                found.extend(own.argval for own in dis.get_instructions(code) if own.opname == "STORE_GLOBAL")

    with turns.uncollected(), _profiled(profile):  # or the finalizer of other garbage would be taken for the step
        yield found, roots


def is_debugged() -> bool:
    """Whether a debugger, a profiler or another mode is looking on, which must see the step's Python run."""
    monitoring = getattr(sys, "monitoring", None)
    modes = torch._C._len_torch_dispatch_stack()
    return bool(sys.gettrace() or sys.getprofile() or modes or (monitoring and monitoring.get_tool(0)))


@contextlib.contextmanager
def _profiled(profile: Callable[..., None] | None) -> Iterator[None]:
    before = sys.getprofile()
    sys.setprofile(profile)
    try:
        yield
    finally:
        sys.setprofile(before)
