"""From a `torch.nn.Module` to a `Net`, and back."""

import itertools
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from fnunsup import random, tree
from fnunsup._draws import storage
from fnunsup.nn import _layout
from fnunsup.nn.modules import _lending
from fnunsup.nn.modules._errors import refuse_what_cannot_work
from fnunsup.nn.modules._ops import Guard, NeedsUsualLayout, PureOps
from fnunsup.nn.modules._weights import built, fresh, reset, started
from fnunsup.nn.modules._workers import Worker, Workers, cloned, copy_with, tensors, unregistered
from fnunsup.nn.net import Net, from_update
from fnunsup.random import Key
from fnunsup.tree import Tree

Source: TypeAlias = nn.Module | Callable[[], nn.Module]
Output: TypeAlias = str | int | Callable[[Any], Tensor] | None


def from_module(module: Source, *, pretrained: bool = False, output: Output = None) -> Net:
    """A net that runs `module`: in training mode with a key, which feeds its draws, and in eval mode without.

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
    refuse_what_cannot_work(original)
    workers = Workers(original)
    for layer in workers.module.modules():
        if isinstance(layer, nn.TransformerEncoder):
            layer.use_nested_tensor = False  # deciding on them reads the padding mask's values
    own = tensors(workers.module)
    buffers = [name for name, _ in workers.module.named_buffers()]
    trained = [name for name, x in workers.module.named_parameters() if x.requires_grad]
    stale = _stale(workers.module, trained)
    # Runs share the frozen weights, unless each builds its own.
    rebuilt = original is not module and not pretrained
    untrained = [name for name in own if name not in trained and (rebuilt or name in buffers)]

    takes_any_layout = True

    def in_best_layout(run: Callable[[Any], Tree], x: Any) -> Tree:
        """A module that fails on images with their channels last gets a second call, and from then on, usual ones."""
        nonlocal takes_any_layout
        if takes_any_layout:
            was_in_use = _layout.in_use()
            try:
                return run(x)
            except (NeedsUsualLayout, Exception):
                if not _layout.in_use():
                    raise
            if not was_in_use:  # or this call would round otherwise than the later ones
                _layout.release()
        result = _layout.unscoped(run, x)
        takes_any_layout = False
        return result

    def init(key: Key) -> Tree:
        random.checked(key)
        if lent := _lending.lent(workers.module, own):
            return _as_params(lent, [name for name in own if name not in buffers], buffers)
        # An additive attention mask is no state, and its −∞ would mark every run as diverged.
        state = [name for name in untrained if own[name].ndim < 2 or not own[name].isneginf().any()]
        if pretrained:
            values = {name: own[name].detach().to(key.device, copy=True) for name in trained + state}
        else:
            values = fresh(partial(built, module) if rebuilt else partial(reset, original), trained + state, key)
        return _as_params(values, trained, state)

    def update(params: Tree, x: Any, key: Key | None) -> tuple[Tensor, Tree]:
        paths = _paths(params, own, trained)
        leaves, replaced = tree.edit(params)
        given = {name: leaves[paths[name]] if name in paths else own[name].detach() for name in own}
        dtype = next((x.dtype for x in given.values() if x.is_floating_point()), None)
        carried = {name: paths[name] for name in buffers if name in paths}
        # The module's own weights may be the params.
        unread = stale if all(given[name] is not own[name] for name in trained) else {}

        def call(worker: Worker, x: Any) -> tuple[Tensor, dict[str, Tensor]]:
            values = given | {name: given[name].clone() for name in buffers}  # modules write to these in place
            args, kwargs = _call_arguments(tree.map(lambda x: _private(x, dtype), x))
            fixed = ((name, x) for name, x in values.items() if name not in carried and not _is_count(name))
            ops = PureOps(key, Guard(unread, itertools.chain(fixed, worker.shared)))
            ops.redirect({own[name]: values[name] for name in untrained}, [values[name] for name in buffers])
            result, state = worker.call(values, carried, ops, args, kwargs)
            if ops.met_own_backward and _layout.in_use():  # it would fail too late for a second call
                raise NeedsUsualLayout
            return ops.read(_chosen(result, output)), state

        y, state = in_best_layout(partial(workers.run, call, training=key is not None), x)
        return y, replaced({carried[name]: x for name, x in state.items()})

    return from_update(init, update, stateful=bool(buffers))


def to_module(module: Source, params: Tree) -> nn.Module:
    """A copy of `module` that holds `params`, which come from the net of `from_module(module)`."""
    new = copy_with(_instance(module), cloned).module
    own, leaves = tensors(new), tree.paths(params)
    with torch.no_grad():
        for name, path in _paths(params, own, [name for name, x in own.items() if x.requires_grad]).items():
            own[name].copy_(leaves[path])
    return new


def _instance(module: Source) -> nn.Module:
    if not callable(module) or isinstance(module, Net):
        raise TypeError(f"`module` must be an nn.Module or a function that builds one, not {type(module).__name__}")
    return module if isinstance(module, nn.Module) else started(partial(built, module), 0)


def _stale(module: nn.Module, trained: list[str]) -> dict[int, str]:
    """By `id`, the tensors that would follow a trained weight in torch, but do not follow params."""
    own = tensors(module)
    places = {storage(own[name]) for name in trained}
    stale = {
        id(x): f"the module reads {name!r}, which was made from a weight before the call and does not follow params; "
        "compute it in `forward`, or use torch.nn.utils.parametrize"
        for name, x in unregistered(module).items()
        if x.grad_fn is not None or storage(x) in places
    }
    return stale | {
        id(own[name]): f"the module reaches {name!r} through a closure or a list, where params cannot replace it; "
        "read it from `self` in `forward`"
        for name in trained
    }


def _is_count(name: str) -> bool:
    """Of a batch norm's batches, which no result depends on."""
    return name.endswith("num_batches_tracked")


def _as_params(values: Mapping[str, Tensor], weights: list[str], state: list[str]) -> Tree:
    params = nested({name: values[name] for name in weights})
    return {**params, "buffers": nested({name: values[name] for name in state})} if state else params


def nested(values: Mapping[str, Tree], separator: str = ".") -> Tree:
    root: dict[str, Any] = {}
    for name, x in values.items():
        *parents, last = name.split(separator)
        node = root
        for parent in parents:
            node = node.setdefault(parent, {})
        node[last] = x
    return root


def _paths(params: Tree, own: dict[str, Tensor], required: list[str]) -> dict[str, str]:
    """By the module's name for it, the path of each leaf of `params`."""
    leaves = tree.paths(params)
    paths = {path.removeprefix("buffers/").replace("/", "."): path for path in leaves}
    if missing := [name for name in required if name not in paths]:
        parts = list(dict.fromkeys(path.partition("/")[0] for path in leaves))
        raise ValueError(f"`params` are not those of this module: they lack {missing[:3]}, and have the parts {parts}")
    if wrong := [path for name, path in paths.items() if name not in own or own[name].shape != leaves[path].shape]:
        raise ValueError(f"`params` are not one run's for this module: it has no tensor of the shape of {wrong[:3]}")
    return paths


def _private(x: Any, dtype: torch.dtype | None) -> Any:
    """A copy of an input, since a first layer may work in place."""
    return x.to(dtype=dtype if x.is_floating_point() else None, copy=True) if isinstance(x, Tensor) else x


def _call_arguments(x: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if isinstance(x, Mapping):
        return (), dict(x)
    return tuple(x) if isinstance(x, tuple) else (x,), {}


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
