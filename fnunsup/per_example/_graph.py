"""Prove from the autograd graph that one backward pass holds every example's gradient, and take them from it.

Call a tensor *by row* if its first axis splits into equal blocks, one for each loss, and loss i sends
gradient to block i alone. The losses are by row. We walk from them towards the params, through
operations known to hand that property to their inputs. If every path ends where a param is a matrix
product's weight or is broadcast over the rows, block i of the gradient there belongs to example i.

The proof reads names, shapes and axes, never values, so it holds under `vmap`, while tracing, and at
every point of training. Whatever it does not know, it refuses. Only this file reads autograd's nodes.
"""

import functools
import re
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

# Operations by the name of their node. The last two kinds also need inputs as long as their output.
_RESHAPES = re.compile(r"(View|UnsafeView|ReshapeAlias|Squeeze|Unsqueeze)Backward\d")
_ALONG_AXES = re.compile(
    r"(Sum|Mean|Var|Std|Amax|Amin|Max|Min|Logsumexp|LinalgVectorNorm|Softmax|LogSoftmax|Cumsum|Gather|Select"
    r"|Split|SplitWithSizes|Unbind|Cat|Stack|Transpose)Backward\d"
)
_WITHIN_ROWS = re.compile(
    r"(Add|Sub|Rsub|Mul|Div|Where|Neg|Abs|Pow|Sqrt|Rsqrt|Reciprocal|Exp|Expm1|Log|Log1P|Sin|Cos|Erf|Clamp|ClampMin"
    r"|ClampMax|Maximum|Minimum|MaskedFill|Relu|LeakyRelu|Elu|Gelu|Silu|Mish|Tanh|Hardtanh|Sigmoid|LogSigmoid"
    r"|Softplus|MseLoss|HuberLoss|SmoothL1Loss|BinaryCrossEntropy|BinaryCrossEntropyWithLogits"
    r"|ThresholdBackward|ToCopy|Clone|Alias|Expand|Slice|Bmm)Backward\d"
)
# Called directly, these nodes give a broadcast input's gradient before it is summed over the rows.
_BROADCASTS = re.compile(r"(Add|Sub|Mul|Div)Backward0")


class Unproven(Exception):
    """Why the rows' gradients cannot be taken from one backward pass."""


class Factors(NamedTuple):
    """A weight's gradients as `left.mT @ right`. The middle axis runs over all its uses by one example."""

    left: Tensor  # [rows, uses, weight.shape[0]]
    right: Tensor  # [rows, uses, weight.shape[1]]


class _Use(NamedTuple):
    """A param that is input number `slot` of `node`."""

    path: str
    node: Any
    slot: int
    role: str  # "weight", "transposed" or "broadcast"


def factored_gradients(losses: Tensor, leaves: dict[str, Tensor]) -> dict[str, Factors | Tensor]:
    """By path, each example's gradient for the leaves that `losses` depends on. Raises `Unproven`.

    Call it inside the transform that differentiates `leaves`. Nothing returned is larger than the activations.
    """
    uses, rows = _uses(losses, leaves), len(losses)
    slopes = _arriving_gradients(losses, [use.node for use in uses])
    parts: dict[str, list[Any]] = {}
    for (path, node, slot, role), slope in zip(uses, slopes, strict=True):
        part: Any
        if role == "broadcast":
            part = _summed_within_rows(node(slope)[slot] if _is_broadcast(node) else slope, leaves[path], rows)
        else:
            inputs = node._saved_self if node.name() == "MmBackward0" else node._saved_mat1
            pair = [x.reshape(rows, len(x) // rows, x.shape[1]) for x in (inputs, slope)]
            part = Factors(*(pair if role == "weight" else pair[::-1]))
        parts.setdefault(path, []).append(part)
    return {path: _joined(own) for path, own in parts.items()}


def repair_cdist(losses: Tensor) -> None:
    """Under a `vmap` over gradients alone, as in `jacrev`, the backward of `torch.cdist` is silently wrong."""
    pending = [losses.grad_fn] if losses.grad_fn else []
    seen: set[Any] = {None}
    while pending:
        node: Any = pending.pop()
        sources = {source for source, _ in node.next_functions} - seen
        seen |= sources
        pending += sources
        if node.name() == "CdistBackward0":
            saved = node._saved_x1, node._saved_x2, node._saved_p, node._saved_result.detach()
            node.register_hook(functools.partial(_cdist_backward, *saved))


def _cdist_backward(x: Tensor, y: Tensor, p: float, distances: Tensor, wrong: Any, slopes: Any) -> tuple[Any, ...]:
    distances = distances + torch.zeros_like(slopes[0])  # it is right once these are batched too
    sides = (slopes[0], x, y, distances), (slopes[0].mT, y, x, distances.mT.contiguous())
    return tuple(
        None if old is None else torch.ops.aten._cdist_backward(g.contiguous(), a, b, p, d).sum_to_size(a.shape)
        for old, (g, a, b, d) in zip(wrong, sides, strict=True)
    )


def _arriving_gradients(losses: Tensor, nodes: list[Any]) -> list[Tensor]:
    # Stopping at the layers' outputs skips the products that give the ordinary gradients of the weights.
    edges = [GradientEdge(node, 0) for node in nodes]
    # At a node that it goes on through, `grad` reports the gradient from before any `Tensor.register_hook`.
    hooked: dict[int, tuple[Tensor, ...]] = {}
    handles = [node.register_prehook(functools.partial(hooked.__setitem__, i)) for i, node in enumerate(nodes)]
    slopes = torch.autograd.grad(losses, edges, torch.ones_like(losses), create_graph=True)
    for handle in handles:
        handle.remove()
    return [hooked[i][0] if i in hooked else slope for i, slope in enumerate(slopes)]


def _uses(losses: Tensor, leaves: dict[str, Tensor]) -> list[_Use]:
    if losses.grad_fn is None:
        raise Unproven("the losses are not computed from the params")
    if any(leaf._backward_hooks for leaf in leaves.values()):
        raise Unproven("a param has a backward hook")
    paths = {id(leaf): path for path, leaf in leaves.items()}
    uses, pending, seen = [], [losses.grad_fn], {losses.grad_fn}
    while pending:
        node = pending.pop()
        for slot, (source, output) in enumerate(node.next_functions):
            if source is None:  # no gradient goes there, so it may mix the rows as it likes
                continue
            role = _role(node, slot, _shape(source, output), len(losses))
            if role == "rows":
                if hasattr(source, "variable"):
                    raise Unproven(f"{paths.get(id(source.variable))!r} is used outside a dense layer")
                if source not in seen:
                    seen.add(source)
                    pending.append(source)
                continue
            if role == "weight" and _transposes(source):
                role, source = "transposed", source.next_functions[0][0]
            if (path := paths.get(id(getattr(source, "variable", None)))) is None:
                raise Unproven(f"the rows share a result of {_name(source)}, as in a penalty or a loss over pairs")
            uses.append(_Use(path, node, slot, role))
    if both := {use.path for use in uses if use.role == "broadcast"} & {u.path for u in uses if u.role != "broadcast"}:
        raise Unproven(f"{min(both)!r} is used both inside and outside a matrix product")
    return uses


def _role(node: Any, slot: int, shape: list[int], rows: int) -> str:
    """What input number `slot`, of this `shape`, is to a node whose output is by row."""
    name, result = node.name(), _shape(node, 0)
    aligned = shape[:1] == result[:1]
    if name == "MmBackward0":
        return ("rows", "weight")[slot]
    if name == "AddmmBackward0" and node._saved_alpha == node._saved_beta == 1 and (slot or len(shape) < 2):
        return ("broadcast", "rows", "weight")[slot]
    if _RESHAPES.fullmatch(name) and shape and shape[0] % rows == 0:
        return "rows"
    if _ALONG_AXES.fullmatch(name) and aligned and _spares_first_axis(node, max(len(shape), len(result))):
        return "rows"
    if _WITHIN_ROWS.fullmatch(name) and aligned and len(shape) == len(result):
        return "rows"
    if _is_broadcast(node):
        return "broadcast"
    raise Unproven(f"{_name(node)} from shape {tuple(shape)} to {tuple(result)} is not known to keep the rows apart")


def _spares_first_axis(node: Any, ndim: int) -> bool:
    axes = (node._saved_dim0, node._saved_dim1) if hasattr(node, "_saved_dim0") else getattr(node, "_saved_dim", None)
    axes = [axes] if isinstance(axes, int) else axes or [0]  # none means all
    return all(axis not in (0, -ndim, 2**64 - ndim) for axis in axes)  # negative axes may come unsigned


def _transposes(node: Any) -> bool:
    if node.name() == "PermuteBackward0":
        return node._saved_dims[0] in (1, -1, 2**64 - 1)
    if node.name() == "TransposeBackward0":
        return (node._saved_dim0 - node._saved_dim1) % 2 == 1
    return node.name() == "TBackward0"


def _is_broadcast(node: Any) -> bool:
    return bool(_BROADCASTS.fullmatch(node.name()))


def _summed_within_rows(slope: Tensor, leaf: Tensor, rows: int) -> Tensor:
    blocks = slope.unflatten(0, (rows, len(slope) // rows))
    return blocks.sum_to_size(rows, *[1] * (slope.ndim - leaf.ndim), *leaf.shape).reshape(rows, *leaf.shape)


def _joined(parts: list[Any]) -> Factors | Tensor:
    if len(parts) > 1 and isinstance(parts[0], Factors):
        return Factors(*(torch.cat(side, 1) for side in zip(*parts, strict=True)))
    return sum(parts[1:], parts[0])


def _shape(node: Any, output: int) -> list[int]:
    return list(node._input_metadata[output].shape)


def _name(node: Any) -> str:
    return f"`{re.sub(r'Backward[0-9]*$', '', node.name())}`"
