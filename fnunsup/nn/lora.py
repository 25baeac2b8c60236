"""Low-rank adaptation (Hu et al., 2022): a frozen weight W acts as W + scale·BA, and only A and B are trained.

That sum is not formed. A layer gives Wx + scale·B(Ax), so the runs of a sweep share one W and one product with it.
"""

import fnmatch
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fnunsup import _checks, random, tree
from fnunsup._numerics import Scalar, cast, float_dtype
from fnunsup.nn.modules import nested
from fnunsup.nn.modules._lending import lending
from fnunsup.nn.net import Net, forward, from_update
from fnunsup.random import Key
from fnunsup.tree import Tree


def lora(
    net: Net, *, rank: int, targets: str | Sequence[str] | None = None, scale: Scalar = 1.0, base: Tree = None
) -> Net:
    """`net` with its weights frozen, and with trained adapters of low rank on some of them. It starts equal to `net`.

    The params are the adapters: under the path of each target, "A" of [rank, inputs], uniform within ±1/√inputs, and
    "B" of [outputs, rank], zero. A net with batch norm also has its running statistics there.

    Args:
        net: One from `from_module`, whose module's own weights are used without a copy, or any net with a `base`.
        rank: That of each adapter.
        targets: The ends of the names of the layers or weights to adapt, such as "q_proj" or "h.0.*.c_fc". By default
            they are all dense layers and convolutions, apart from those that are tied to an embedding.
        scale: What each adapter is multiplied by, which is peft's `lora_alpha / r`. It can be swept.
        base: The params of `net` to freeze, such as those of a finished run.

    >>> from fnunsup.nn import from_module
    >>> net = lora(from_module(nn.Sequential(nn.Linear(8, 4), nn.Tanh()), pretrained=True), rank=2)
    >>> {path: tuple(x.shape) for path, x in tree.paths(net.init(random.key(0))).items()}
    {'0/weight/A': (2, 8), '0/weight/B': (4, 2)}
    """
    if not isinstance(net, Net):
        raise TypeError(f"`net` must be a Net, such as from_module(module, pretrained=True), not {type(net).__name__}")
    rank = _checks.count("rank", rank)
    _checks.within("scale", scale, 0)
    base, layers = _base_and_layers(net, base)
    frozen, replaced = tree.edit(base)
    chosen = _chosen(frozen, layers, targets)
    statistics = [path for path in frozen if _is_statistic(path, layers[path])]
    shapes = {f"{path}/{name}": shape for path, own in chosen.items() for name, shape in own.shapes(rank).items()}
    shapes |= {path: frozen[path].shape for path in statistics}

    def init(key: Key) -> Tree:
        params = {path: frozen[path].to(random.checked(key).device, copy=True) for path in statistics}
        for (path, target), own_key in zip(chosen.items(), random.split(key, len(chosen)), strict=True):
            bound, dtype = target.inputs**-0.5, float_dtype(frozen[path])
            params[f"{path}/A"] = random.uniform(own_key, shapes[f"{path}/A"], low=-bound, high=bound, dtype=dtype)
            params[f"{path}/B"] = torch.zeros(shapes[f"{path}/B"], dtype=dtype, device=key.device)
        return nested({path: params[path] for path in shapes}, "/")

    def adapted(params: Tree) -> Tree:
        leaves = tree.paths(params)
        given = {path: x.shape for path, x in leaves.items()}
        if wrong := [path for path in shapes | given if given.get(path) != shapes.get(path)]:
            raise ValueError(f"`params` are not one run's adapters for this `rank` and `targets`; see {wrong[:3]}")
        device = next(iter(leaves.values())).device
        new = {path: x if x.device == device else x.to(device) for path, x in frozen.items()}
        new |= {path: leaves[path] for path in statistics}
        for path, target in chosen.items():
            a, b = leaves[f"{path}/A"], leaves[f"{path}/B"] * cast(scale, leaves[f"{path}/B"])
            new[path] = _Adapted.of(new[path], *((a.T, b.T) if target.inputs_first else (b, a)))
        return replaced(new)

    def update(params: Tree, x: Tensor, key: Key | None) -> tuple[Tensor, Tree]:
        y, new = forward(net, adapted(params), x, key)
        leaves = tree.paths(new) if statistics else {}
        return y, tree.replace(params, {path: leaves[path] for path in statistics})

    init.merged = lambda params: tree.map(_merged, adapted(params))  # type: ignore[attr-defined]
    return from_update(init, update, stateful=bool(statistics))


def merge_lora(net: Net, params: Tree) -> Tree:
    """The params of the original net, with the adapters added to its weights. `to_module` makes a module of them.

    Args:
        net: What `lora` gave, with the `scale` that the run was trained with.
        params: One run's adapters.

    >>> from fnunsup.nn import from_module, to_module
    >>> module = nn.Linear(8, 4)
    >>> net = lora(from_module(module, pretrained=True), rank=2)
    >>> to_module(module, merge_lora(net, net.init(random.key(0)))).weight.equal(module.weight)
    True
    """
    if not isinstance(net, Net) or not hasattr(net.init, "merged"):
        raise TypeError("`net` must be the net that `lora` gave")
    return net.init.merged(params)


class _Target(NamedTuple):
    """A weight, read as a matrix of its first axis by the rest."""

    inputs: int
    outputs: int
    inputs_first: bool

    def shapes(self, rank: int) -> dict[str, tuple[int, int]]:
        return {"A": (rank, self.inputs), "B": (self.outputs, rank)}


def _base_and_layers(net: Net, base: Tree) -> tuple[Tree, dict[str, dict[str, nn.Module]]]:
    """For each path, the layers of a module that hold it, by their full names. Our own layers have none."""
    with lending() as loans:
        start = net.init(random.key(0))
    own, layers = tree.paths(start), {}
    for path, x in own.items():
        holders = loans[id(x)][1] if id(x) in loans else {}
        prefix = path[: len(path) - len(next(iter(holders), ""))]  # of a module inside a larger net
        layers[path] = {prefix + name.replace(".", "/"): layer for name, layer in holders.items()}
    if base is None:
        if drawn := [path for path in own if not layers[path]]:
            warnings.warn(
                f"`lora` freezes untrained weights, such as {drawn[0]!r}; pass trained params as `base`", stacklevel=3
            )
        return start, layers
    given = tree.paths(base)
    # A module's frozen weights are not among its params, or are among their buffers.
    given = {path if path in own else path.replace("buffers/", "", 1): x for path, x in given.items()}
    wrong = [path for path, x in given.items() if path not in own or getattr(x, "shape", None) != own[path].shape]
    if wrong := wrong + [path for path in own if path not in given and _is_trained(layers[path])]:
        raise ValueError(f"`base` must be one run's params of `net`, but differs from those at {wrong[:3]}")
    # With a grid this runs in the step, and a trace moves only a tensor that it uses as it is to the device once.
    return tree.replace(start, {path: x.detach() if x.requires_grad else x for path, x in given.items()}), layers


def _chosen(
    leaves: dict[str, Tensor], layers: dict[str, dict[str, nn.Module]], targets: str | Sequence[str] | None
) -> dict[str, _Target]:
    names = {
        name: path
        for path, x in leaves.items()
        if x.ndim > 1 and x.is_floating_point() and "buffers" not in path.split("/")
        for name in layers[path] or [path]
    }
    if targets is None:
        weights = [name for name in names if name.endswith("weight")]
        matched = [name for name in weights if all(map(_is_dense, layers[names[name]].values()))]
    else:
        listed = [targets] if isinstance(targets, str) else targets
        matched = [name for target in listed for name in _matches(target, names)]
    if not matched:
        raise ValueError(f"`targets`={targets!r} leaves nothing to adapt; the weights are {list(names)[:12]}")
    chosen = {}
    for name, path in names.items():
        if name in matched and path not in chosen:
            first, rest = len(leaves[path]), leaves[path].shape[1:].numel()
            inputs_first = _has_inputs_first(layers[path][name]) if layers[path] else leaves[path].ndim == 2
            chosen[path] = _Target(first, rest, True) if inputs_first else _Target(rest, first, False)
    return chosen


def _matches(target: str, names: dict[str, str]) -> list[str]:
    if not isinstance(target, str):
        raise TypeError(f"`targets` must be names, such as ['q_proj', 'v_proj'], not {target!r}")
    patterns = [f"*/{target.replace('.', '/')}{end}" for end in ("", "/weight")]
    if found := [name for name in names if any(fnmatch.fnmatchcase(f"/{name}", own) for own in patterns)]:
        return found
    ends = dict.fromkeys(name.removesuffix("/weight").rpartition("/")[2] for name in names)
    raise ValueError(f"{target!r} in `targets` names no weight matrix; the names end in {list(ends)[:20]}")


def _is_conv1d(layer: nn.Module) -> bool:
    """The dense layer of GPT-2 in transformers."""
    return type(layer).__name__ == "Conv1D"


def _is_dense(layer: nn.Module) -> bool:
    return isinstance(layer, nn.Linear | nn.MultiheadAttention | nn.modules.conv._ConvNd) or _is_conv1d(layer)


def _has_inputs_first(layer: nn.Module) -> bool:
    return isinstance(layer, nn.Embedding | nn.modules.conv._ConvTransposeNd) or _is_conv1d(layer)


def _is_trained(layers: dict[str, nn.Module]) -> bool:
    return all(getattr(layer, name.rpartition("/")[2]).requires_grad for name, layer in layers.items())


def _is_statistic(path: str, layers: dict[str, nn.Module]) -> bool:
    """A module's other buffers, such as masks and tables of positions, belong to the base."""
    is_buffer = "buffers" in path.split("/")
    return is_buffer and all(isinstance(layer, nn.modules.batchnorm._BatchNorm) for layer in layers.values())


class _Adapted(Tensor):
    """Stands for `frozen + left @ right`. Only a function that has no rule here gets that sum."""

    frozen: Tensor
    left: Tensor
    right: Tensor

    @staticmethod
    def of(frozen: Tensor, left: Tensor, right: Tensor) -> Tensor:
        weight = frozen.as_subclass(_Adapted)
        weight.frozen, weight.left, weight.right = frozen, left, right
        return weight

    @property
    def parts(self) -> tuple[Tensor, Tensor, Tensor]:
        """The arguments of `of`, by which checkpointing builds the weight again."""
        return self.frozen, self.left, self.right

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _DESCRIBING:
            return func(args[0].frozen, *args[1:], **kwargs)
        place, rule = _RULES.get(func, (0, None))
        applies = [i for i, x in enumerate(args) if isinstance(x, cls)] == [place]
        if rule and applies and (result := rule(func, *args, **kwargs)) is not None:
            return result
        args, kwargs = tree.map(_merged, (args, kwargs))
        return func(*args, **kwargs)


def _merged(x: Any) -> Any:
    if not isinstance(x, _Adapted):
        return x
    if x.left.requires_grad and not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled():
        raise ValueError("`backward` cannot reach an adapter inside an autograd.Function; use torch.func.grad")
    change = (x.left @ x.right).view(x.frozen.shape)
    return (x.frozen + change).to(x.frozen.dtype)


def _product(func: Any, x: Tensor, weight: _Adapted) -> Tensor | None:
    return _plus(func(x, weight.frozen), x, weight.left, weight.right) if weight.frozen.ndim == 2 else None


def _linear(func: Any, x: Tensor, weight: _Adapted, bias: Tensor | None = None) -> Tensor:
    # Unless the rows are one block, torch would take a product for each run or sequence, with a copy of the weight.
    return _plus(func(x.contiguous(), weight.frozen, bias), x, weight.right.T, weight.left.T)


def _addmm(func: Any, bias: Tensor, x: Tensor, weight: _Adapted, **factors: Any) -> Tensor | None:
    return None if factors else _plus(func(bias, x, weight.frozen), x, weight.left, weight.right)


def _plus(y: Tensor, x: Tensor, first: Tensor, second: Tensor) -> Tensor:
    return (y + x.to(first.dtype) @ first @ second).to(y.dtype)


def _embedding(func: Any, weight: _Adapted, indices: Tensor, *options: Any) -> Tensor:
    y = func(weight.frozen, indices, *options)
    return (y + func(weight.left, indices, *options) @ weight.right).to(y.dtype)


def _convolution(func: Any, x: Tensor, weight: _Adapted, bias: Tensor | None = None, **options: Any) -> Tensor | None:
    """The adapter is a convolution to or from `rank` channels, and one of a single pixel."""
    if options.get("groups", 1) != 1:
        return None
    y, sides = func(x, weight.frozen, bias, **options), weight.frozen.shape[2:]
    pixel, kernel = weight.left.reshape(*weight.left.shape, *[1] * len(sides)), weight.right.unflatten(1, (-1, *sides))
    x = x.to(kernel.dtype)
    change = (
        func(func(x, pixel), kernel, **options)
        if "transpose" in func.__name__
        else func(func(x, kernel, **options), pixel)
    )
    return (y + change).to(y.dtype)


def _transposed(func: Any, weight: _Adapted, *axes: int) -> Tensor | None:
    if weight.frozen.ndim != 2 or (axes and {axis % 2 for axis in axes} != {0, 1}):
        return None
    return _Adapted.of(weight.frozen.T, weight.right.T, weight.left.T)


def _parts(func: Any, weight: _Adapted, sizes: Any, dim: int = 0) -> tuple[Tensor, ...] | None:
    """As attention splits its queries from its keys and values."""
    if dim:
        return None
    parts = zip(func(weight.frozen, sizes), func(weight.left, sizes), strict=True)
    return tuple(_Adapted.of(frozen, left, weight.right) for frozen, left in parts)


def _converted(func: Any, weight: _Adapted, *args: Any, **options: Any) -> Tensor:
    frozen = func(weight.frozen, *args, **options)
    factors = (x.to(frozen.device, float_dtype(frozen)) for x in (weight.left, weight.right))
    return weight if frozen is weight.frozen else _Adapted.of(frozen, *factors)


_DESCRIBING = {
    *(getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device", "layout", "is_cpu", "is_cuda")),
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.__len__, Tensor.is_floating_point),
    *(getattr(Tensor, name).__get__ for name in ("requires_grad", "is_meta", "is_sparse", "is_nested", "itemsize")),
    *(Tensor.data_ptr, Tensor.untyped_storage, Tensor.stride, Tensor.is_contiguous, Tensor.element_size),
}
# For each function, the place of the weight among its arguments, and a rule, which may decline with None.
_RULES: dict[Any, tuple[int, Callable[..., Any]]] = {
    F.linear: (1, _linear),
    torch.addmm: (2, _addmm),
    **dict.fromkeys([torch.matmul, Tensor.matmul, Tensor.__matmul__, torch.mm, Tensor.mm], (1, _product)),
    torch.embedding: (0, _embedding),
    F.embedding: (
        1,
        lambda func, indices, weight, **options: _embedding(lambda w, i: func(i, w, **options), weight, indices),
    ),
    **{getattr(F, f"conv{kind}{axes}d"): (1, _convolution) for kind in ("", "_transpose") for axes in "123"},
    **dict.fromkeys([Tensor.T.__get__, Tensor.mT.__get__, Tensor.t, Tensor.transpose], (0, _transposed)),  # type: ignore[attr-defined]
    **dict.fromkeys([Tensor.chunk, Tensor.split], (0, _parts)),
    **dict.fromkeys([Tensor.to, Tensor.float, Tensor.type_as], (0, _converted)),
}
