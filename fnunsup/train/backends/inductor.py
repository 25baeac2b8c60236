"""Inductor, the back end of `torch.compile`, set up for steps. The front end would trace again and guard each call."""

import contextlib
import contextvars
import functools
import os
import re
import sys
import warnings
import zlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import platformdirs
import torch
from torch import Tensor
from torch.fx import GraphModule

from fnunsup import random
from fnunsup.train.backends import turns
from fnunsup.version import __version__

_CACHE_VARIABLE = "TORCHINDUCTOR_CACHE_DIR"

_OPTIONS = {
    "triton.autotune_at_compile_time": False,
    "cpp.min_chunk_size": 8192,  # fewer elements do not repay a thread
    "cpp.use_two_step_variance_threshold": sys.maxsize,  # Welford's single pass divides at every element
    # These take time, and find nothing in a step that has its gradient in it.
    "pattern_matcher": False,
    "use_joint_graph_passes": False,
    "fallback_random": True,  # one of those passes would replace torch's own draws
    "aot_inductor.enable_line_tables": False,
}

# Inductor precompiles the header of the code that calls the kernels, with parts that a step does not need, and parses
# the kernels' own for every program. That code only makes calls, so optimising it would take long for nothing.
_HEADER = """
#undef TORCH_INDUCTOR_PRECOMPILE_HEADERS
#pragma GCC diagnostic ignored "-Wuninitialized"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#include <torch/csrc/inductor/cpp_wrapper/cpu.h>
#include <torch/csrc/inductor/cpp_prefix.h>
__attribute__((optimize("O0"))) void inductor_entry_impl(AtenTensorHandle*, AtenTensorHandle*);
"""

_library = torch.library.Library("fnunsup_compilation", "DEF")
_library.define("stored(Tensor x) -> Tensor")
_library.impl("stored", torch.clone, "CompositeExplicitAutograd")
# Its argument, which Inductor then keeps in memory, in the layout of what it comes from, and works out only once.
STORED = torch.ops.fnunsup_compilation.stored.default


def build(graph: GraphModule, inputs: Sequence[Tensor], options: dict[str, Any]) -> Callable[..., Sequence[Tensor]]:
    """The graph as machine code, under those `options` of Inductor."""
    # As an option, the number of threads is in the key of the cache on disk.
    options = _OPTIONS | options | {"cpp.threads": torch.get_num_threads()}
    options = {name: options[name] for name in options.keys() & torch._inductor.list_options()}  # older torch has fewer
    # That key lacks our operators' code, the width of the CPU's vectors and, in torch 2.11, the default dtype.
    others = __version__, random.ROUNDS, torch.backends.cpu.get_cpu_capability(), torch.get_default_dtype()
    config: Any = torch.compiler.config
    for node in graph.graph.nodes:
        node.meta.clear()  # each has a fake tensor of a mode of its own, which Inductor cannot mix
    tagged = config.patch(cache_key_tag=f"{config.cache_key_tag}{others}")
    # The compiler makes millions of objects, and searching them for garbage would take a tenth of its time.
    with turns.uncollected(), _own_cache(), _shortcuts(), tagged:
        if any(x.is_cpu for x in inputs):
            _find_vectors()
        with _header_meanwhile(options):
            _lower_our_operators()
            return torch._inductor.standalone_compile(
                graph, list(inputs), dynamic_shapes="from_example_inputs", options={"config_patches": options}
            )


@contextlib.contextmanager
def _header_meanwhile(options: dict[str, Any]) -> Iterator[None]:
    """Precompiling the header takes as long as writing a first program, so another core does it."""
    from torch._inductor import codecache, config

    if not options.get("cpp_wrapper"):
        yield
        return
    with config.patch(options), ThreadPoolExecutor(1) as pool:
        # This builds no program. If it fails, so will the real one, with the same error.
        pool.submit(contextvars.copy_context().run, codecache.CppWrapperCodeCache.load_async, "", "cpu")
        yield


def _find_vectors() -> None:
    """Inductor takes seconds to try whether the compiler knows each kind. One that is new enough may only lack AMX."""
    from torch._inductor.cpu_vec_isa import VecISA, pick_vec_isa

    def builds(isa: Any, code: str, usual: Any = VecISA.check_build) -> bool:
        return (_has_widest_vectors() and "_tile_" not in code) or usual(isa, code)

    with turns.setting(VecISA, "check_build", builds):
        pick_vec_isa()  # it remembers, and must not be asked first by two threads


def _has_widest_vectors() -> bool:
    """Whether torch's own kernels, which the generated ones call, are built for all of this x86 CPU's vectors."""
    return torch.backends.cpu.get_cpu_capability() == ("AVX512" if torch.cpu._is_avx512_supported() else "AVX2")


def cache_folder() -> Path | None:
    """In the user's cache folder, which outlives a reboot. None leaves the choice to Inductor."""
    from torch._inductor.runtime.cache_dir_utils import default_cache_dir

    default = os.path.abspath(default_cache_dir())
    if os.path.abspath(os.environ.get(_CACHE_VARIABLE, default)) != default:  # torch itself sets it to the default
        return None
    # Machines may share a home folder. The code is built for all of one CPU's instructions, which its key lacks.
    features = sorted(name for name, value in torch.cpu.get_capabilities().items() if value is True)
    machine = f"{zlib.crc32(repr(features).encode()):08x}"
    folder = platformdirs.user_cache_path("fnunsup", appauthor=False) / "compiled" / machine
    if not folder.is_absolute() or re.search(r"""[\s'"]""", str(folder)):
        return None  # there is no home folder, or Inductor's commands would need quotes that they lack
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    return folder if os.access(folder, os.W_OK) else None


@contextlib.contextmanager
def _own_cache() -> Iterator[None]:
    """Only meanwhile, so that the user's own `torch.compile` caches where it did."""
    from torch._inductor import codecache

    with contextlib.ExitStack() as stack:
        if folder := cache_folder():
            for name in _CACHE_VARIABLE, "TRITON_CACHE_DIR":  # Inductor derives the second from the first
                stack.callback(_set_variable, name, os.environ.get(name))
            _set_variable(_CACHE_VARIABLE, str(folder))
            # Precompiled headers do not follow the variable.
            stack.enter_context(turns.setting(codecache, "_HEADER_DIR", str(folder / "headers")))
            stack.enter_context(turns.setting(codecache, "_HEADER_LOCK_DIR", str(folder / "headers/locks")))
        yield


@contextlib.contextmanager
def _shortcuts() -> Iterator[None]:
    """Each saves a tenth or so of the time that a program takes to build."""
    import sympy
    from torch._inductor import codecache
    from torch._inductor.codegen import common

    def simplify(index: Any, *args: Any, slowly: Any = sympy.simplify, **options: Any) -> Any:
        linear = isinstance(index, sympy.Expr) and all(x.as_coeff_Mul()[1].is_Atom for x in sympy.Add.make_args(index))
        return index if linear else slowly(index, *args, **options)

    with (
        turns.setting(codecache, "_get_cpp_wrapper_header", lambda *_, **__: codecache.write(_HEADER, "h")[1]),
        turns.setting(sympy, "simplify", simplify),  # a linear index is simple already
        turns.setting(common, "DtypePropagationOpsHandler", functools.cache(common.DtypePropagationOpsHandler)),
    ):
        yield


def _set_variable(name: str, value: str | None) -> None:
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value


@functools.cache
def _lower_our_operators() -> None:
    from torch._inductor.ir import ComputedBuffer
    from torch._inductor.lowering import clone, make_pointwise, register_lowering
    from torch._inductor.virtualized import ops

    def stored(x: Any) -> Any:
        x.realize()
        if not isinstance(buffer := getattr(x.data, "data", None), ComputedBuffer):
            return clone(x)  # it may be an input, which is about to be overwritten
        buffer.decide_layout()
        return x

    def splitmix(z: Any) -> Any:
        """From tensor operations, Inductor would expand each round's input twice, and a hash of a hash 64 times."""
        word = functools.partial(ops.constant, dtype=torch.int64)
        for factor, places in random.ROUNDS:
            z = ops.mul(z, word(factor))
            shifted = ops.bitwise_and(ops.bitwise_right_shift(z, word(places)), word((1 << (64 - places)) - 1))
            z = ops.bitwise_xor(z, shifted)
        return z

    register_lowering(STORED, type_promotion_kind=None)(stored)
    register_lowering(torch.ops.fnunsup_random.splitmix.default)(make_pointwise(splitmix))


@functools.cache
def missing_tool() -> str | None:
    """What compiling for a CPU needs and this machine lacks, in words that follow "needs"."""
    with turns.compiling():
        from torch._inductor import cpp_builder

        try:
            cpp_builder.get_cpp_compiler()
        except (RuntimeError, OSError):
            return "a C++ compiler, such as g++"
        with warnings.catch_warnings(action="ignore"):  # Inductor warns of the headers, and goes on
            folders = cpp_builder._get_python_related_args()[0]
    for variable in "CPATH", "CPLUS_INCLUDE_PATH":
        folders += os.environ.get(variable, "").split(os.pathsep)
    if not any(Path(folder, "Python.h").exists() for folder in folders if folder):
        return "Python's headers (Python.h, from a package such as python3-dev)"
    return None


def _forget_compiler_threads() -> None:
    """Inductor would hand a child's kernels to its parent's threads."""
    if module := sys.modules.get("torch._inductor.async_compile"):
        module.AsyncCompile.pool.cache_clear()


turns.at_fork(after_in_child=_forget_compiler_threads)
