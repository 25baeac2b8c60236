"""Copies of a module, and fresh weights for one."""

import copy
import itertools
import math
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from fnunsup.random import Key

_REMEDY = "pass `pretrained=True` to keep the module's weights, or a function that builds it, such as its class"


def tensors(module: Module, *, every_name: bool = False) -> dict[str, Tensor]:
    """The parameters and buffers, a tied one under its first name unless `every_name`."""
    options: dict[str, Any] = {"remove_duplicate": not every_name}
    return dict(itertools.chain(module.named_parameters(**options), module.named_buffers(**options)))


def copy_with(module: Module, change: Callable[[Tensor], Tensor]) -> Module:
    """New layers around `change` of each tensor. Ties hold."""
    plain = [x for layer in module.modules() for x in vars(layer).values() if isinstance(x, Tensor)]
    return copy.deepcopy(module, {id(x): change(x) for x in (*plain, *tensors(module).values())})


def cloned(x: Tensor, device: str | None = None) -> Tensor:
    data = x.detach().to(device=device, copy=True)
    return Parameter(data, x.requires_grad) if isinstance(x, Parameter) else data


def seeded(build: Callable[[], Module], seed: int) -> Module:
    """`build()` with torch's generator at `seed`, and put back afterwards."""
    with torch.random.fork_rng(devices=[]), ThreadPoolExecutor(1) as pool:
        torch.default_generator.manual_seed(seed)
        # Constructors fail under vmap, grad and tracing, none of which reach into another thread.
        module = pool.submit(build).result()
    if not isinstance(module, Module):
        raise TypeError(f"`module` must be an nn.Module or a function that builds one, but it gave {module!r}")
    if any(x.device.type != "cpu" for x in tensors(module).values()):
        raise ValueError("the function `module` must build on the CPU; the params go to the device of their key")
    return module


def fresh(build: Callable[[], Module], names: list[str], key: Key) -> dict[str, Tensor]:
    """The named tensors of the module that `key` builds."""

    def draw(key: Key) -> tuple[Tensor, ...]:
        found = tensors(seeded(build, int(key)))
        return tuple(found[name].detach().to(key.device, copy=True) for name in names)

    return dict(zip(names, _ForEachKey.apply(draw, key), strict=True)) if names else {}


def reset(module: Module) -> Module:
    """A copy on the CPU after each layer's `reset_parameters`, but for the layers that are frozen."""
    new = copy_with(module, lambda x: cloned(x, "cpu"))
    frozen = {inner for layer in new.modules() if _is_frozen(layer) for inner in layer.modules()}
    trained = {name: x for name, x in module.named_parameters() if x.requires_grad}
    with torch.no_grad():
        for name in trained:
            new.get_parameter(name).fill_(math.nan)  # shows what no layer resets
        # Backwards, so that a layer overrides its children, and a tied weight starts as its first owner's does.
        for layer in reversed([layer for layer in new.modules() if layer not in frozen]):
            if method := getattr(layer, "reset_parameters", None) or getattr(layer, "_reset_parameters", None):
                method()
        for name, old in trained.items():
            _complete(name, new.get_parameter(name), old)
    if unlike := [name for name, old in trained.items() if _differ_in_scale(new.get_parameter(name), old)]:
        warnings.warn(
            f"`from_module` replaces the values of {unlike[:3]}, which look trained or specially initialised, "
            f"with their layers' default start; {_REMEDY}",
            stacklevel=1,
        )
    return new


def _is_frozen(layer: Module) -> bool:
    return {x.requires_grad for x in layer.parameters()} == {False}


def _complete(name: str, new: Tensor, old: Tensor) -> None:
    if not new.isnan().any():
        return
    if (old != old.flatten()[0]).any():
        raise ValueError(f"no `reset_parameters` method gives {name!r} a fresh start for each seed; {_REMEDY}")
    new.copy_(old)  # a constant, such as a temperature


def _differ_in_scale(new: Tensor, old: Tensor) -> bool:
    """By more than two draws from one distribution would."""
    small, large = sorted(float(x.detach().double().norm()) for x in (new, old))
    return old.numel() >= 16 and large > small * math.exp(0.05 + 6 / math.sqrt(old.numel()))


class _ForEachKey(torch.autograd.Function):
    """`draw(key)` on plain keys, one at a time under vmap: torch's initialisers write in place and branch on values."""

    @staticmethod
    def forward(draw: Callable[[Key], tuple[Tensor, ...]], key: Key) -> tuple[Tensor, ...]:
        return draw(key)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        """Nothing is differentiated."""

    @staticmethod
    def vmap(info: Any, in_dims: Any, draw: Any, keys: Key) -> tuple[tuple[Tensor, ...], int]:
        runs = [_ForEachKey.apply(draw, key) for key in keys.unbind(in_dims[1])]
        return tuple(torch.stack(own) for own in zip(*runs, strict=True)), 0
