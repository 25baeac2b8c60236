"""Compile a function of tensor trees: trace it to a graph, and compile each distinct graph once.

Tracing first is what lets `vmap` and `grad` compile as one program, and any number of different
sweeps run in one process. A graph is specialised to its shapes and to the Python values that it met,
so the cache is keyed by the graph itself.
"""

import functools
import operator
import os
import sys
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from fnunsup import random, tree
from fnunsup.train.backends import cpu, turns
from fnunsup.train.backends.tracing import Flat, Untraceable, source, trace
from fnunsup.tree import Tree
from fnunsup.version import __version__


def compiled(fn: Callable[..., Tree], *args: Tree, threaded: bool = False, one_run: bool = False) -> Flat:
    """`fn` as machine code, for arguments like `args`.

    If `threaded`, several threads will call it at once. `one_run` tunes it for a first axis of length one.
    """
    graph, constants, rebuild = trace(fn, *args, rewrites={torch.ops.aten.bmm.default: cpu.narrow_product})
    if node := next(filter(_has_variable_shape, graph.graph.nodes), None):
        raise Untraceable(
            f"`compile` fixes every shape, but {node.target} gives a shape that depends on values; "
            "in place of a boolean index, use torch.where"
        )
    inputs = [*constants, *tree.leaves(args)]
    layouts = tuple((x.shape, x.stride(), x.dtype, x.device) for x in inputs)
    identity = source(graph), layouts, torch.get_default_dtype(), torch.get_num_threads(), threaded
    with turns.compiling():
        if identity not in _programs:
            _programs[identity] = _compile(graph, inputs, threaded, one_run)
    return Flat(functools.partial(_programs[identity], *constants), rebuild)


_programs: dict[Any, Callable[..., Any]] = {}


def _has_variable_shape(node: Node) -> bool:
    if node.target is torch.ops.aten.index.Tensor:
        return any(index.meta["val"].dtype == torch.bool for index in node.all_input_nodes if index is not node.args[0])
    return torch.Tag.dynamic_output_shape in getattr(node.target, "tags", ()) and "output_size" not in node.kwargs


def _compile(graph: GraphModule, inputs: Sequence[Tensor], threaded: bool, one_run: bool) -> Callable[..., Any]:
    # The back end of torch.compile. Its front end would trace the graph again and add guards to every call.
    from torch import _inductor

    _lower_splitmix()
    results = _keep_small_values(graph)
    for node in graph.graph.nodes:
        node.meta.clear()  # each has a fake tensor of a mode of its own, which Inductor cannot mix
    # Only a program that is all C++ lets go of the GIL. It takes longer to build, cannot call our own
    # operators, and turns a LinAlgError into another.
    special = any(name in source(graph) for name in ("ops.fnunsup.", "linalg", "cholesky"))
    # Shapes are in the cache's key, so the program need not check them at every step.
    options: dict[str, Any] = {"size_asserts": False, "cpp_wrapper": threaded and not special}
    if one_run:
        # Work out a value with several users once: an optimizer's moments are then written in place, in one pass.
        # With several runs its loops differ in shape, and this would split them.
        options["realize_reads_threshold"] = 1
    # As an option, the number of threads is in the key of Inductor's cache on disk.
    options |= {"cpp.threads": torch.get_num_threads(), "triton.autotune_at_compile_time": False}
    # That key lacks our operators' code, the width of the CPU's vectors and, in torch 2.11, the default dtype.
    others = __version__, random.ROUNDS, torch.backends.cpu.get_cpu_capability(), torch.get_default_dtype()
    config: Any = torch.compiler.config
    with config.patch(cache_key_tag=f"{config.cache_key_tag}{others}"):
        program = _inductor.standalone_compile(
            graph, list(inputs), dynamic_shapes="from_example_inputs", options={"config_patches": options}
        )
    return lambda *args: program(*args)[:results]


@functools.cache
def _lower_splitmix() -> None:
    """From tensor operations, Inductor would expand each round's input twice, and so a hash of a hash 64 times."""
    from torch._inductor.lowering import make_pointwise, register_lowering
    from torch._inductor.virtualized import ops

    def splitmix(z: Any) -> Any:
        word = functools.partial(ops.constant, dtype=torch.int64)
        for factor, places in random.ROUNDS:
            z = ops.mul(z, word(factor))
            shifted = ops.bitwise_and(ops.bitwise_right_shift(z, word(places)), word((1 << (64 - places)) - 1))
            z = ops.bitwise_xor(z, shifted)
        return z

    register_lowering(torch.ops.fnunsup_random.splitmix.default)(make_pointwise(splitmix))


def _keep_small_values(graph: GraphModule) -> int:
    """Add to the results each value that is broadcast to many elements. Gives the number of results before.

    Inductor would otherwise work out a key's hash, or Adam's bias correction, again for every element.
    """

    def size(node: Node) -> int:
        return value.numel() if isinstance(value := node.meta.get("val"), Tensor) else 0

    kept: dict[Node, None] = {}
    for user in graph.graph.nodes:
        for node in user.all_input_nodes if torch.Tag.pointwise in getattr(user.target, "tags", ()) else ():
            while getattr(node.target, "is_view", False) or node.target is operator.getitem:
                node = node.all_input_nodes[0]
            if node.all_input_nodes and 0 < 16 * size(node) <= size(user):
                kept[node] = None
    output = graph.graph.output_node()
    results: Any = output.args[0]
    output.args = ([*results, *kept],)
    graph.recompile()
    return len(results)


def has_compiler() -> bool:
    return missing_tool() is None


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
