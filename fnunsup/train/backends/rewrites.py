"""Changes to a step's graph that make it faster once compiled. Checkpoints know a step by its graph without them."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._prims_common import make_channels_last_strides_for
from torch.fx import GraphModule, Node
from torch.utils._pytree import tree_leaves

from fnunsup.nn._standardize import OverGroups, affine
from fnunsup.train.backends.inductor import STORED

aten = torch.ops.aten

# Their schemas hide that they give views. Recurrent cells write into those of `unsafe_split`.
_HIDDEN_VIEWS = aten._unsafe_view.default, aten.unsafe_split.Tensor, aten.unsafe_split_with_sizes.default

# Operators, each traced as a function that may decline with NotImplemented. A result keeps the layout that the
# operator gives, on which later views rely; the compiler makes no such copy.


def _narrow_product(a: Tensor, b: Tensor) -> Any:
    """Where the result has few columns, MKL takes half as long for its transpose."""
    if a.is_cpu and b.shape[2] < min(a.shape[1], 16):
        return torch.bmm(b.mT, a.mT).mT.contiguous()
    return NotImplemented


def _expm1(x: Tensor) -> Any:
    """In vectors, Inductor works out exp(x) − 1, which has no correct digit near 0."""
    return (x / 2).tanh() * (x.exp() + 1) if x.is_cpu and x.is_floating_point() else NotImplemented


def _group_norm(x: Tensor, scale: Any, bias: Any, _: int, __: int, ___: int, groups: int, eps: float) -> Any:
    """From sums for each channel. Torch's own formula reshapes the images, which takes them out of channels last."""
    if not _is_plain_images(x):
        return NotImplemented
    width = x.shape[1] // groups
    y, *by_channel = OverGroups(eps, width).kernel(x, *affine(x, scale, bias))
    return y, *(own[:, ::width, 0, 0].contiguous() for own in by_channel)


def _group_norm_backward(slope: Tensor, x: Tensor, mean: Tensor, inverse: Tensor, scale: Any, *sizes: Any) -> Any:
    if not _is_plain_images(x):
        return NotImplemented
    *_, groups, wanted = sizes
    width = x.shape[1] // groups
    kept = (own.reshape(len(x), groups, 1, 1, 1).expand(-1, -1, width, 1, 1).flatten(1, 2) for own in (mean, inverse))
    norm = OverGroups(0, width)  # the inverse deviations have `eps` in them
    gradients = norm.backward_kernel(slope, x, *affine(x, scale, None), *kept, needed=wanted)
    return tuple(y.contiguous() if flag else None for y, flag in zip(gradients, wanted, strict=True))


def _is_plain_images(x: Tensor) -> bool:
    return x.is_cpu and x.ndim == 4 and x.dtype.itemsize >= 4 and x.is_contiguous()


OPERATORS: dict[Any, Callable[..., Any]] = {
    aten.bmm.default: _narrow_product,
    aten.expm1.default: _expm1,
    aten.native_group_norm.default: _group_norm,
    aten.native_group_norm_backward.default: _group_norm_backward,
}


# The whole graph


def tidied(graph: GraphModule) -> GraphModule:
    _merge_repeats(graph)
    _store_small_values(graph)
    _update_in_one_pass(graph)
    _put_channels_last(graph)
    _pin_flat_kernels(graph)
    graph.recompile()
    return graph


def _merge_repeats(graph: GraphModule) -> None:
    """Work out once what the step works out several times, such as Adam's bias correction for each leaf."""
    results = set(map(_base, graph.graph.output_node().all_input_nodes))
    seen: dict[str, Node] = {}
    for node in list(graph.graph.nodes):
        if written := set(map(_base, _writes(node))):
            seen = {call: own for call, own in seen.items() if written.isdisjoint(map(_base, own.all_input_nodes))}
        elif node.op == "call_function" and not (node.is_impure() or _is_written(node) or _base(node) in results):
            first = seen.setdefault(repr((node.target, node.args, node.kwargs)), node)
            if first is not node:
                node.replace_all_uses_with(first)
                graph.graph.erase_node(node)


def _store_small_values(graph: GraphModule) -> None:
    """Inductor would work out a value that is broadcast, such as a key's hash, again for every element."""
    for user in list(graph.graph.nodes):
        for node in map(_viewed, user.all_input_nodes) if _has_tag(user, torch.Tag.pointwise) else ():
            if 0 < 16 * _size(node) <= _size(user):
                _store(node)


def _update_in_one_pass(graph: GraphModule) -> None:
    """Let an optimizer write its moments straight over the old ones.

    Inductor joins the copy to the loop that works them out only if both have one shape. That loop goes run by run, as
    each has its own bias correction, and a factor of one for each run makes the copy do so too.
    """
    call, ones = graph.graph.call_function, {}
    for copy in graph.graph.find_nodes(op="call_function", target=aten.copy_.default):
        old, new = copy.all_input_nodes[0], copy.all_input_nodes[-1]
        while new.target is aten.clone.default:
            new = new.all_input_nodes[0]
        value = old.meta["val"]
        if old.op != "placeholder" or not _has_tag(new, torch.Tag.pointwise) or _is_written(new):
            continue
        if (new.meta["val"].shape, new.meta["val"].dtype) != (value.shape, value.dtype):
            continue  # a copy that broadcasts or casts
        if not (value.is_cpu and value.is_floating_point() and value.ndim > 1 and len(value) > 1):
            continue
        shape = len(value), *[1] * (value.ndim - 1)
        if (kind := (shape, value.dtype)) not in ones:
            with graph.graph.inserting_before(graph.graph.find_nodes(op="placeholder")[-1].next):
                made = call(aten.ones.default, (shape,), {"dtype": value.dtype, "device": value.device})
                ones[kind] = call(STORED, (made,))
        with graph.graph.inserting_before(new.next):
            product = call(aten.mul.Tensor, (new, ones[kind]))
            _put_behind(new, product, call(STORED, (product,)))
        with graph.graph.inserting_before(copy):
            copy.update_arg(1, call(aten.mul.Tensor, (copy.args[1], ones[kind])))


def _put_channels_last(graph: GraphModule) -> None:
    """The layout of oneDNN's convolutions. Inductor picks it for the forward ones alone, and transposes in between."""
    from torch._inductor.inductor_prims import force_stride_order

    def is_image(node: Node) -> bool:
        return bool(_size(node)) and node.meta["val"].ndim == 4 and node.meta["val"].is_cpu

    def turn(x: Node) -> Node:
        last = call(force_stride_order, (x, make_channels_last_strides_for(x.meta["val"].shape)))
        last.meta = dict(x.meta)
        return last

    call, turned = graph.graph.call_function, {}
    for node in list(graph.graph.nodes):
        if node.target not in (aten.convolution.default, aten.convolution_backward.default):
            continue
        for x in filter(is_image, node.all_input_nodes):
            _store(_viewed(x))  # before vmap's reshapes, which would make it contiguous
        for x in filter(is_image, node.all_input_nodes):
            if x not in turned or _is_written(x):
                with graph.graph.inserting_before(node):
                    turned[x] = turn(x)
            node.replace_input_with(x, turned[x])
        # Later views rely on the layout that the result had. The compiler makes no such copy.
        for result in list(filter(is_image, [node] if node.target is aten.convolution.default else node.users)):
            if result.meta["val"].is_contiguous():
                with graph.graph.inserting_before(result.next):
                    last = turn(result)  # from a single channel it may have either layout
                    usual = call(aten.clone.default, (last,), {"memory_format": torch.contiguous_format})
                    _put_behind(result, last, usual)


def _pin_flat_kernels(graph: GraphModule) -> None:
    """Give oneDNN a kernel with a side of 1, such as 3 × 1, in exactly the usual strides of channels last.

    Inductor takes any stride for such an axis. But torch then silently reads grouped weights in the wrong order.
    """
    call = graph.graph.call_function
    for target, place in (aten.convolution.default, 1), (aten.convolution_backward.default, 2):
        for node in graph.graph.find_nodes(op="call_function", target=target):
            value = node.args[place].meta["val"]
            if value.is_cpu and min((shape := value.shape)[2:]) == 1 < max(shape[2:]):
                with graph.graph.inserting_before(node):
                    flat = call(aten.reshape.default, (call(aten.movedim.int, (node.args[place], 1, -1)), [-1]))
                    own = call(STORED, (call(aten.clone.default, (flat,)),))
                    strides = make_channels_last_strides_for(shape)
                    node.update_arg(place, call(aten.as_strided.default, (own, shape, strides)))


def _store(node: Node) -> None:
    if node.all_input_nodes and node.target is not STORED and not _is_written(node):
        with node.graph.inserting_after(node):
            _put_behind(node, node.graph.call_function(STORED, (node,)))


def _put_behind(node: Node, *chain: Node) -> None:
    """Let the users of `node` use the last of some new nodes that follow from it."""
    node.replace_all_uses_with(chain[-1], lambda user: user not in chain)
    chain[-1].meta = dict(node.meta)


def _writes(node: Node) -> list[Node]:
    """The arguments that it changes in place."""
    if node.target is aten.native_batch_norm.default:  # its schema hides that it updates the running statistics
        return [x for x in node.args[3:5] if isinstance(x, Node)]
    arguments = node.target._schema.arguments if isinstance(node.target, torch._ops.OpOverload) else []
    given = dict(zip((x.name for x in arguments), node.args, strict=False)) | node.kwargs
    return tree_leaves([given.get(x.name) or [] for x in arguments if x.alias_info and x.alias_info.is_write])


def _is_written(node: Node) -> bool:
    """Whether its memory is changed in place anywhere in the graph."""

    def from_here(node: Node) -> bool:
        return any(node in _writes(user) or (_is_view(user) and from_here(user)) for user in node.users)

    return from_here(_base(node))


def _base(node: Node) -> Node:
    """The node that made its memory."""
    if _is_view(node):
        return _base(node.all_input_nodes[0])
    in_place = isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable
    return _base(written[0]) if in_place and (written := _writes(node)) else node


def _viewed(node: Node) -> Node:
    """The tensor that it is a view of, or itself."""
    source = node.all_input_nodes[0] if node.target is operator.getitem else node
    return _viewed(source.all_input_nodes[0]) if _is_view(source) else node


def _is_view(node: Node) -> bool:
    """Or one of several results."""
    return getattr(node.target, "is_view", False) or node.target in (operator.getitem, *_HIDDEN_VIEWS)


def _has_tag(node: Node, tag: torch.Tag) -> bool:
    return tag in getattr(node.target, "tags", ())


def _size(node: Node) -> int:
    return value.numel() if isinstance(value := node.meta.get("val"), Tensor) else 0
