"""A function of tensor trees as a graph of tensor operations. Tensors that it closes over become inputs."""

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import GraphModule
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode

from fnunsup import tree
from fnunsup.train.backends import turns
from fnunsup.tree import Tree

# It has no result, so torch 2.11 would drop it as dead code, and a failed factorisation would pass for a good one.
torch.fx.has_side_effect(torch.ops.aten._linalg_check_errors.default)


class Untraceable(ValueError):
    """A step reads the value of a tensor."""


class Trace(NamedTuple):
    graph: GraphModule  # of the constants, then the leaves of the arguments
    constants: list[Tensor]
    rebuild: Callable[[Sequence[Tensor]], Tree]


class _NoReading(TorchFunctionMode):
    """A value that leaves torch while a step is traced would be frozen into the graph."""

    _READERS = frozenset(["numpy", "tolist", "item", "__array__", "__dlpack__", "__bool__", "__float__", "__int__"])

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch._is_all_true:  # torch.distributions checks its arguments, which our own checks skip here too
            return True
        if getattr(func, "__name__", None) in self._READERS:
            raise Untraceable(
                f"`compile` and `checkpoint` trace the step, so it cannot read a tensor's value, as {func.__name__} "
                "does; use tensor operations, such as torch.where in place of `if`"
            )
        return func(*args, **(kwargs or {}))


def trace(fn: Callable[..., Tree], *args: Tree, rewrites: Mapping[Any, Callable[..., Any]] | None = None) -> Trace:
    """`rewrites` maps an operator to a function to trace in its place, which may decline with NotImplemented."""
    leaves, rebuild_args = tree.flatten(args)
    rebuilders = []

    def flat_fn(*leaves: Tensor) -> list[Tensor]:
        with _NoReading():
            results, rebuild = tree.flatten(fn(*rebuild_args(leaves)))
        rebuilders.append(rebuild)
        return [x.contiguous() for x in results]  # they are fed back in, so their strides must not drift

    with turns.exclusive():
        # A new object for each leaf: the tracer would take one tensor that is passed twice for one input.
        graph = make_fx(flat_fn, rewrites)(*[x.detach() for x in leaves])
    graph.graph.eliminate_dead_code()
    first = next(iter(graph.graph.nodes))
    constants: list[Tensor] = []
    for node in graph.graph.find_nodes(op="get_attr"):
        constant = operator.attrgetter(node.target)(graph)
        if isinstance(constant, Tensor):
            # A table that the step copies to its device, such as a noise schedule, goes there once.
            targets = {user.kwargs.get("device") for user in node.users}
            if len(targets) == 1 and all(user.target is torch.ops.aten._to_copy.default for user in node.users):
                constant = constant.to(targets.pop())
            with graph.graph.inserting_before(first):
                node.replace_all_uses_with(placeholder := graph.graph.placeholder(f"constant_{len(constants)}"))
            placeholder.meta["val"] = constant.detach()
            graph.graph.erase_node(node)
            constants.append(constant.detach())
    graph.recompile()
    return Trace(graph, constants, rebuilders[0])


def source(graph: GraphModule) -> str:
    """Its code, with that of the graphs inside it, such as the branches of `torch.cond`, and their tensors."""
    inner = [part for part in graph.children() if isinstance(part, GraphModule)]
    return graph.code + "".join(f"{source(part)}{[x.tolist() for x in part.buffers()]}" for part in inner)


class Flat(NamedTuple):
    """A function of the leaves of its arguments, which spares a loop the cost of taking trees apart."""

    flat: Callable[..., Sequence[Tensor]]
    rebuild: Callable[[Sequence[Tensor]], Tree]


def traced(fn: Callable[..., Tree], *args: Tree) -> Flat:
    """`fn` as its bare sequence of tensor operations, for arguments with the shapes and dtypes of `args`."""
    graph, constants, rebuild = trace(fn, *args)
    return Flat(functools.partial(graph, *constants), rebuild)
