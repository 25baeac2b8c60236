"""Compile a function of tensor trees: trace it to a graph, and compile each distinct graph once.

Tracing first is what lets `vmap` and `grad` compile as one program, and any number of different
sweeps run in one process. A graph is specialised to its shapes and to the Python values that it met,
so the cache is keyed by the graph itself.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from fnunsup import tree
from fnunsup.train.backends import inductor, rewrites, turns
from fnunsup.train.backends.inductor import missing_tool
from fnunsup.train.backends.tracing import Flat, Untraceable, source, trace
from fnunsup.tree import Tree


def compiled(fn: Callable[..., Tree], *args: Tree, one_run: bool = False) -> Flat:
    """`fn` as machine code, for arguments like `args`. `one_run` tunes it for a first axis of length one."""
    graph, constants, rebuild = trace(fn, *args, rewrites=rewrites.OPERATORS)
    if node := next(filter(_has_variable_shape, graph.graph.nodes), None):
        raise Untraceable(
            f"`compile` fixes every shape, but {node.target} gives a shape that depends on values; "
            "in place of a boolean index, use torch.where"
        )
    inputs = [*constants, *tree.leaves(args)]
    layouts = tuple((x.shape, x.stride(), x.dtype, x.device) for x in inputs)
    identity = source(graph), layouts, torch.get_default_dtype(), torch.get_num_threads(), one_run
    with turns.compiling():
        if identity not in _programs:
            _programs[identity] = _compile(graph, inputs, one_run)
    return Flat(functools.partial(_programs[identity], *constants), rebuild)


_programs: dict[Any, Callable[..., Any]] = {}


def _has_variable_shape(node: Node) -> bool:
    if node.target is torch.ops.aten.index.Tensor:
        return any(index.meta["val"].dtype == torch.bool for index in node.all_input_nodes if index is not node.args[0])
    return torch.Tag.dynamic_output_shape in getattr(node.target, "tags", ()) and "output_size" not in node.kwargs


def _compile(graph: GraphModule, inputs: Sequence[Tensor], one_run: bool) -> Callable[..., Any]:
    # A program that is all C++ is built in one piece and lets go of the GIL. But it cannot call our own operators,
    # and turns a LinAlgError into another.
    special = any(name in source(graph) for name in ("ops.fnunsup.", "linalg", "cholesky"))
    options: dict[str, Any] = {"cpp_wrapper": all(x.is_cpu for x in inputs) and not special}
    if one_run:
        # Work out a value with several users once: an optimizer's moments are then written in place, in one pass.
        # With several runs its loops differ in shape, and this would split them.
        options["realize_reads_threshold"] = 1
    return inductor.build(rewrites.tidied(graph), inputs, options)


def has_compiler() -> bool:
    return missing_tool() is None
