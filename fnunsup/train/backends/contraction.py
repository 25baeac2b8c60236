"""An einsum of two tensors for compiled steps on a CPU, by the kernel in contraction.cpp.

Torch prepares oneDNN anew for each product and convolution, which takes as long as a small one does. This kernel is as
fast as oneDNN's on large matrices, has nothing to prepare, and reads the windows of an image where they are.
"""

import ctypes
import functools
import sys
from collections.abc import Sequence
from importlib import resources
from typing import Any, TypeAlias

import torch
from torch import Tensor

Layout: TypeAlias = tuple[Sequence[int], Sequence[int]]  # sizes and strides

_SHARED_WORK = 1 << 22  # multiplications, from which it pays to give a library all threads

_library = torch.library.Library("fnunsup_contraction", "DEF")
_library.define("contract(str equation, Tensor a, Tensor b, int[] windows=[]) -> Tensor")


def _einsum(equation: str, a: Tensor, b: Tensor, windows: Sequence[int] = ()) -> Tensor:
    """With letters alone and no broadcasting. The result's last axis, which fills the vectors, is one of b's own.

    `windows` has a number of taps, a stride and a dilation for some axes of `a` after the first. The equation then
    sees the windows along those axes, and their taps as new last axes.
    """
    return torch.einsum(equation, a.as_strided(*_windowed(a.shape, a.stride(), windows)), b).contiguous()


def _shape(equation: str, a: Sequence[int], b: Sequence[int], windows: Sequence[int]) -> list[int]:
    """Of the result, from those of `a` and `b`."""
    letters, result = equation.replace(",", "").split("->")
    sizes = [*_windowed(a, a, windows)[0], *b]
    return [sizes[letters.index(x)] for x in result]


_library.impl("contract", _einsum, "CompositeExplicitAutograd")
_library.impl("contract", lambda eq, a, b, windows=(): a.new_empty(_shape(eq, a.shape, b.shape, windows)), "Meta")
contract = torch.ops.fnunsup_contraction.contract.default


def _windowed(sizes: Sequence[int], strides: Sequence[int], windows: Sequence[int]) -> Layout:
    sizes, strides = list(sizes), list(strides)
    for axis, (taps, stride, dilation) in enumerate(zip(windows[::3], windows[1::3], windows[2::3], strict=True), 1):
        sizes.append(taps)
        strides.append(strides[axis] * dilation)
        sizes[axis] = (sizes[axis] - dilation * (taps - 1) - 1) // stride + 1
        strides[axis] *= stride
    return sizes, strides


def suits(a: Tensor, b: Tensor, multiplications: int) -> bool:
    """The kernel uses one thread."""
    if not (_has_vectors() and all(x.is_cpu and x.dtype == torch.float32 for x in (a, b))):
        return False
    return multiplications > 0 and (torch.get_num_threads() == 1 or multiplications < _SHARED_WORK)


def _has_vectors() -> bool:
    return sys.platform == "linux" and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")


def plan(equation: str, windows: Sequence[int], *layouts: Layout) -> tuple[int, ...]:
    """What the kernel reads, from the layouts of `a`, `b` and the result."""
    layouts = _windowed(*layouts[0], windows), *layouts[1:]
    a, b, out = names = equation.replace("->", ",").split(",")
    sizes = dict(zip(a + b, [*layouts[0][0], *layouts[1][0]], strict=True))
    strides = [dict(zip(own, layout[1], strict=True)) for own, layout in zip(names, layouts, strict=True)]
    batch, rows, terms = set(b) & set(out[:-1]), set(out) - set(b), set(a) - set(out)
    numbers = []
    for letters, order in (batch, out), (rows, out), (terms, a), (out[-1], out):
        axes = [[sizes[x], *(own.get(x, 0) for own in strides)] for x in reversed(order) if x in letters]
        axes = [axis for axis in axes if axis[0] > 1] or [[1, 0, 0, 0]]
        numbers += [len(axes), *(number for axis in axes for number in axis)]
    return tuple(map(int, numbers))


def call(out: int, a: int, b: int, plan: tuple[int, ...]) -> None:
    """At those addresses."""
    kernel()(out, a, b, _array(plan))


@functools.cache
def _array(plan: tuple[int, ...]) -> Any:
    return (ctypes.c_int64 * len(plan))(*plan)


@functools.cache
def kernel() -> Any:
    """Built once for a machine, and loaded so that programs in C++ find it too."""
    from torch._inductor.codecache import CppCodeCache

    built = CppCodeCache.load(resources.files(__package__).joinpath("contraction.cpp").read_text())
    function = ctypes.CDLL(built._name, ctypes.RTLD_GLOBAL).fnunsup_contract
    function.argtypes, function.restype = [ctypes.c_void_p] * 4, None
    return function


def lowered(equation: str, a: Any, b: Any, windows: Sequence[int] = ()) -> Any:
    """`contract` in Inductor's terms. It takes any strides, so no view is copied."""
    from torch._inductor import ir
    from torch._inductor.virtualized import V

    class Contraction(ir.ExternKernelOut):
        def codegen(self, wrapper: Any) -> None:
            numbers = plan(equation, windows, *((x.get_size(), x.get_stride()) for x in (*self.inputs, self)))
            addresses = ", ".join(f"{x.codegen_reference()}.data_ptr()" for x in (self, *self.inputs))
            if V.graph.cpp_wrapper:
                wrapper.header.writeline('extern "C" void fnunsup_contract(void*, void*, void*, const int64_t*);')
                array = f"static const int64_t plan[] = {{{', '.join(map(str, numbers))}}};"
                wrapper.writeline(f"{{ {array} fnunsup_contract({addresses}, plan); }}")
            else:
                wrapper.add_import_once(f"from {__name__} import call as fnunsup_contract")
                wrapper.writeline(f"fnunsup_contract({addresses}, {numbers})")

    def in_memory(x: Any) -> Any:
        x.realize()
        if ir.is_storage_and_layout(base := x.data.unwrap_view() if isinstance(x.data, ir.BaseView) else x):
            ir.as_storage_and_layout(base)  # fixes its layout, as that of its sources
        ir.as_storage_and_layout(x := ir.ExternKernel.realize_input(x))
        return x

    a, b = in_memory(a), in_memory(b)
    layout = ir.FixedLayout(a.get_device(), a.get_dtype(), _shape(equation, a.get_size(), b.get_size(), windows))
    return ir.TensorBox.create(Contraction(layout, [a, b]))
