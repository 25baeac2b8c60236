"""Compile a function of tensor trees: trace it to a graph, and compile each distinct graph once.

Tracing first is what lets `vmap` and `grad` compile as one program, and any number of different
sweeps run in one process. A graph is specialised to its shapes and to the Python values that it met,
so the cache is keyed by the graph itself. Tensors that the function closes over become inputs.
"""

import functools
import operator
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode

from fnunsup import tree
from fnunsup.train import cpu
from fnunsup.tree import Tree


class PerformanceWarning(UserWarning):
    """The results are right, but could come sooner."""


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
                node.replace_all_uses_with(graph.graph.placeholder(f"constant_{len(constants)}"))
            graph.graph.erase_node(node)
            constants.append(constant.detach())
    graph.recompile()
    return Trace(graph, constants, rebuilders[0])


class Flat(NamedTuple):
    """A function of the leaves of its arguments, which spares a loop the cost of taking trees apart."""

    flat: Callable[..., Sequence[Tensor]]
    rebuild: Callable[[Sequence[Tensor]], Tree]


def traced(fn: Callable[..., Tree], *args: Tree) -> Flat:
    """`fn` as its bare sequence of tensor operations, for arguments with the shapes and dtypes of `args`."""
    graph, constants, rebuild = trace(fn, *args)
    return Flat(functools.partial(graph, *constants), rebuild)


def compiled(fn: Callable[..., Tree], *args: Tree, threaded: bool = False) -> Flat:
    """`fn` as machine code, for arguments like `args`. If `threaded`, several threads will call it at once."""
    graph, constants, rebuild = trace(fn, *args, rewrites={torch.ops.aten.bmm.default: cpu.narrow_product})
    if node := next(filter(_has_variable_shape, graph.graph.nodes), None):
        raise Untraceable(
            f"`compile` fixes every shape, but {node.target} gives a shape that depends on values; "
            "in place of a boolean index, use torch.where"
        )
    inputs = [*constants, *tree.leaves(args)]
    layouts = tuple((x.shape, x.stride(), x.dtype, x.device) for x in inputs)
    identity = graph.code, layouts, torch.get_num_threads(), threaded
    if identity not in _programs:
        _programs[identity] = _compile(graph, inputs, threaded)
    return Flat(functools.partial(_programs[identity], *constants), rebuild)


_programs: dict[Any, Callable[..., Any]] = {}


def _has_variable_shape(node: Node) -> bool:
    if node.target is torch.ops.aten.index.Tensor:
        return any(index.meta["val"].dtype == torch.bool for index in node.all_input_nodes if index is not node.args[0])
    return torch.Tag.dynamic_output_shape in getattr(node.target, "tags", ()) and "output_size" not in node.kwargs


def _compile(graph: GraphModule, inputs: Sequence[Tensor], threaded: bool) -> Callable[..., Any]:
    # The back end of torch.compile. Its front end would trace the graph again and add guards to every call.
    from torch import _inductor

    results = _keep_small_values(graph)
    for node in graph.graph.nodes:
        node.meta.clear()  # each has a fake tensor of a mode of its own, which Inductor cannot mix
    # Only a program that is all C++ lets go of the GIL. It takes longer to build, cannot call our own
    # operators, and turns a LinAlgError into another.
    special = any(name in graph.code for name in ("ops.fnunsup", "linalg", "cholesky"))
    # Shapes are in the cache's key, so the program need not check them at every step.
    options: dict[str, Any] = {"size_asserts": False, "cpp_wrapper": threaded and not special}
    # As an option, the number of threads is in the key of Inductor's cache on disk.
    options |= {"cpp.threads": torch.get_num_threads(), "triton.autotune_at_compile_time": False}
    program = _inductor.standalone_compile(
        graph, list(inputs), dynamic_shapes="from_example_inputs", options={"config_patches": options}
    )
    return lambda *args: program(*args)[:results]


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


@functools.cache
def has_compiler() -> bool:
    from torch._inductor.cpp_builder import get_cpp_compiler

    try:
        get_cpp_compiler()
    except (RuntimeError, OSError):
        return False
    return True


@functools.cache
def say_once(message: str) -> None:
    warnings.warn(message, PerformanceWarning, stacklevel=1)
