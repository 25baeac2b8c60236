"""From a `torch.nn.Module` to a `Net`, and back."""

import traceback
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from fnunsup import random, tree
from fnunsup.nn._module_ops import PureOps
from fnunsup.nn._module_weights import cloned, copy_with, fresh, reset, seeded, tensors
from fnunsup.nn.net import Net, from_update
from fnunsup.random import Key
from fnunsup.tree import Tree

Source: TypeAlias = nn.Module | Callable[[], nn.Module]
Output: TypeAlias = str | int | Callable[[Any], Tensor] | None


def from_module(module: Source, *, pretrained: bool = False, output: Output = None) -> Net:
    """A net that runs `module`: in training mode with a key, which feeds its dropout, and in eval mode without.

    `init(key)` gives fresh weights from each layer's `reset_parameters`, or with `pretrained` the module's own.
    To keep an initialisation that a constructor makes, pass a function that builds the module, such as its class.

    The params nest as the module does, with its buffers under "buffers". A tied weight is there once. A frozen
    one (`requires_grad=False`) is not trained. The module itself is never changed.

    A tuple `x` is passed as arguments and a dict as keywords. If the result is not one tensor, `output` is
    the index, the key, or a function that gives one.

    >>> net = from_module(nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.1)))
    >>> list(tree.paths(net.init(random.key(0))))[:5]
    ['0/weight', '0/bias', '1/weight', '1/bias', 'buffers/1/running_mean']
    """
    original = _instance(module)
    _refuse_what_cannot_work(original)
    worker = copy_with(original, lambda x: x)
    for layer in worker.modules():
        if isinstance(layer, nn.TransformerEncoder):
            layer.use_nested_tensor = False  # deciding on them reads the padding mask's values
    held_in_eval = [layer for layer in worker.modules() if worker.training and not layer.training]
    own, uses = tensors(worker), tensors(worker, every_name=True)
    buffers = [name for name, _ in worker.named_buffers()]
    trained = [name for name, x in worker.named_parameters() if x.requires_grad]
    # Runs share the frozen weights, unless each builds its own.
    rebuilt = original is not module and not pretrained
    untrained = [name for name in own if name not in trained and (rebuilt or name in buffers)]

    def init(key: Key) -> Tree:
        # An additive attention mask is no state, and its −∞ would mark every run as diverged.
        state = [name for name in untrained if own[name].ndim < 2 or not own[name].isneginf().any()]
        if pretrained:
            values = {name: own[name].detach().to(key.device, copy=True) for name in trained + state}
        else:
            values = fresh(module if rebuilt else lambda: reset(original), trained + state, random.checked(key))
        params = _nested({name: values[name] for name in trained})
        return {**params, "buffers": _nested({name: values[name] for name in state})} if state else params

    def update(params: Tree, x: Any, key: Key | None) -> tuple[Tensor, Tree]:
        paths = _paths(params, own, trained)
        leaves, replaced = tree.edit(params)
        values = {name: leaves[paths[name]] if name in paths else own[name].detach() for name in own}
        values |= {name: values[name].clone() for name in buffers}  # modules write to these in place
        by_original = {own[name]: value for name, value in values.items()}
        given = {name: by_original[x] for name, x in uses.items()}
        dtype = next((x.dtype for x in values.values() if x.is_floating_point()), None)
        x = tree.map(lambda x: _private(x, dtype), x)
        args, kwargs = ((), dict(x)) if isinstance(x, Mapping) else (tuple(x) if isinstance(x, tuple) else (x,), {})
        originals = {id(own[name]): name for name in trained if values[name] is not own[name]}
        worker.train(key is not None)
        for layer in held_in_eval:
            layer.training = False
        try:
            with PureOps(key, originals) as ops:  # `given` ends up with any buffer that the module assigns
                result = torch.func.functional_call(worker, given, args, kwargs, tie_weights=False)
        except Exception as error:
            _name_the_layer(error, worker)
            raise
        state = {paths[name]: ops.latest(given[name]) for name in buffers if name in paths}
        return _chosen(result, output), replaced(state)

    return from_update(init, update, stateful=bool(buffers))


def to_module(module: Source, params: Tree) -> nn.Module:
    """A copy of `module` that holds `params`, which come from the net of `from_module(module)`."""
    new = copy_with(_instance(module), cloned)
    own, leaves = tensors(new), tree.paths(params)
    with torch.no_grad():
        for name, path in _paths(params, own, [name for name, x in own.items() if x.requires_grad]).items():
            own[name].copy_(leaves[path])
    return new


def _instance(module: Source) -> nn.Module:
    if not callable(module) or isinstance(module, Net):
        raise TypeError(f"`module` must be an nn.Module or a function that builds one, not {type(module).__name__}")
    return module if isinstance(module, nn.Module) else seeded(module, 0)


def _refuse_what_cannot_work(module: nn.Module) -> None:
    for name, layer in module.named_modules():
        if reason := _obstacle(layer):
            raise ValueError(f"`from_module` cannot use {_label(name, layer)}: {reason}")


def _obstacle(layer: nn.Module) -> str | None:
    if isinstance(layer, nn.RNNBase):
        return "its kernel does not batch over runs; use a loop over a cell, `temporal_cnn` or `transformer`"
    if isinstance(layer, nn.EmbeddingBag):
        return "its kernel does not batch over runs; use an Embedding and a sum"
    if isinstance(layer, nn.Embedding) and (layer.sparse or layer.max_norm is not None):
        return "`sparse` and `max_norm` do not work under torch.func; leave them out"
    if isinstance(layer, nn.RReLU | nn.AlphaDropout | nn.FeatureAlphaDropout):
        return "its random numbers have no keyed form; use LeakyReLU or Dropout"
    if isinstance(layer, nn.FractionalMaxPool2d | nn.FractionalMaxPool3d):
        return "its random numbers have no keyed form; use adaptive pooling"
    if isinstance(layer, nn.SyncBatchNorm | nn.DataParallel | nn.parallel.DistributedDataParallel):
        return "it communicates between devices; use the plain layer"
    if isinstance(layer, torch.jit.ScriptModule) or hasattr(layer, "_orig_mod"):
        return "it is compiled; pass the module that it was made from, and give the sweep `compile=True`"
    if any(map(nn.parameter.is_lazy, layer.parameters(recurse=False))):
        return "its shapes are not known yet; call the module once first"
    if getattr(layer, "track_running_stats", False):
        if isinstance(layer, nn.InstanceNorm1d | nn.InstanceNorm2d | nn.InstanceNorm3d):
            return "it writes its running statistics inside the kernel; leave `track_running_stats` out"
        if getattr(layer, "momentum", 0) is None:
            return "`momentum=None` reads the count of batches as a Python number; give it a momentum"
    if type(layer).__name__ == "_SpectralNorm" or hasattr(layer, "weight_u"):
        return "its power iteration does not batch over runs; use fu.nn.spectral_norm"
    return None


def _name_the_layer(error: Exception, module: nn.Module) -> None:
    labels = {id(layer): _label(name, layer) for name, layer in module.named_modules()}
    owners = [id(frame.f_locals.get("self")) for frame, _ in traceback.walk_tb(error.__traceback__)]
    if inside := [labels[owner] for owner in owners if owner in labels]:
        error.add_note(f"This happened in {inside[-1]}.")


def _label(name: str, layer: nn.Module) -> str:
    return f"layer {name!r} ({type(layer).__name__})" if name else f"the module ({type(layer).__name__})"


def _nested(values: dict[str, Tensor]) -> Tree:
    root: dict[str, Any] = {}
    for name, x in values.items():
        *parents, last = name.split(".")
        node = root
        for parent in parents:
            node = node.setdefault(parent, {})
        node[last] = x
    return root


def _paths(params: Tree, own: dict[str, Tensor], required: list[str]) -> dict[str, str]:
    """By the module's name for it, the path of each leaf of `params`."""
    leaves = tree.paths(params)
    paths = {path.removeprefix("buffers/").replace("/", "."): path for path in leaves}
    wrong = [path for name, path in paths.items() if name not in own or own[name].shape != leaves[path].shape]
    if missing := [name for name in required if name not in paths]:
        raise ValueError(f"`params` are not those of this module: they lack {missing[:3]}")
    if wrong:
        raise ValueError(f"`params` are not one run's for this module: it has no tensor of the shape of {wrong[:3]}")
    return paths


def _private(x: Any, dtype: torch.dtype | None) -> Any:
    """A copy of an input, since a first layer may work in place."""
    return x.to(dtype=dtype if x.is_floating_point() else None, copy=True) if isinstance(x, Tensor) else x


def _chosen(result: Any, output: Output) -> Tensor:
    options = list(result) if isinstance(result, Mapping) else []
    options = list(range(len(result))) if isinstance(result, tuple | list) else options
    if isinstance(result, Tensor) and isinstance(output, int | str):
        raise TypeError("the module gives one tensor, so `output` has nothing to choose; leave it out")
    if callable(output):
        result = output(result)
    elif isinstance(output, int):
        result = result[output]
    elif output is not None:
        result = result.get(output) if isinstance(result, Mapping) else getattr(result, output, None)
    if not isinstance(result, Tensor):
        raise TypeError(f"`output`={output!r} gives no tensor; set it to one of {options}, or to a function")
    return result
