"""Activation checkpointing under torch.func, which refuses both of torch's own forms.

The checkpointed function runs once, while a tape notes its calls of torch. Its results are then cut from their graph,
and the backward pass plays the tape again. So the tape finds the weights that the function closes over, and nothing
in the module, such as a cache or a hook, runs twice.
"""

import contextvars
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C import _functorch
from torch.utils import _pytree

from fnunsup import _checks
from fnunsup._blockwise import recomputed
from fnunsup._patches import Patches
from fnunsup.nn import _layout
from fnunsup.nn.modules._ops import Guard, PureOps, writes

_OPTIONS = {"use_reentrant", "preserve_rng_state", "context_fn", "determinism_check", "debug", "early_stop"}
_UNPLAYABLE = {"register_hook", "__set__", "grad", "backward"}


def _checkpoint(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    kwargs = {name: x for name, x in kwargs.items() if name not in _OPTIONS}
    modes = [mode for mode in torch.overrides._get_current_function_mode_stack() if isinstance(mode, PureOps)]
    in_grad = any(level.key() == _functorch.TransformType.Grad for level in _functorch.get_interpreter_stack() or [])
    if not (modes and in_grad and torch.is_grad_enabled()) or modes[-1].tape:
        return function(*args, **kwargs)
    ops = modes[-1]
    ops.tape = tape = _Tape(ops)
    try:
        result = function(*args, **kwargs)
    finally:
        ops.tape = None
    with torch._C.DisableTorchFunction():
        return tape.cut(result)


class _Slot(int):
    """The place of a tensor among those of a tape."""


class _Composed(NamedTuple):
    """A weight with an adapter, which is made of several tensors."""

    of: Callable[..., Tensor]
    parts: list[_Slot]


class _Call(NamedTuple):
    func: Callable[..., Any]
    arguments: list[Any]  # the leaves of `(args, kwargs)`
    structure: _pytree.TreeSpec
    results: list[_Slot]
    has_grad: bool
    autocast: tuple[str, torch.dtype, bool]


class _Input(NamedTuple):
    """A tensor that the function reads and did not make."""

    slot: _Slot
    given: Tensor
    value: Tensor
    version: int | None  # None for a buffer, which may be written to, and whose `value` is a copy


class _Tape:
    def __init__(self, ops: PureOps) -> None:
        self._ops, self._level = ops, _functorch.maybe_current_level()
        self._calls: list[_Call] = []
        self._inputs: list[_Input] = []
        self._tensors: list[Tensor] = []  # held, so that no `id` is used twice
        self._slots: dict[int, _Slot] = {}
        self._obstacle = ""
        self._draws, self._in_layout = ops.position, _layout.resumable()

    def __call__(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Make one call of torch, and note it."""
        if func == Tensor.requires_grad.__set__:  # type: ignore[attr-defined]  # torch's checkpointing needs it, as in T5
            return self._ops.run(func, args, kwargs)
        name = getattr(func, "__name__", "")
        if name in _UNPLAYABLE or _functorch.maybe_current_level() != self._level:
            self._obstacle = "sets a hook or an attribute of a tensor, or calls vmap or grad"
        if self._obstacle:
            return self._ops.run(func, args, kwargs)
        leaves, structure = _pytree.tree_flatten((args, kwargs))
        arguments = [self._found(x) if isinstance(x, Tensor) else x for x in leaves]
        result = self._ops.run(func, args, kwargs)
        results = [self._added(x) for x in _tensors(result)]
        if results or writes(name):
            device = next((x.device.type for x in leaves if isinstance(x, Tensor)), "cpu")
            autocast = device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)
            self._calls.append(_Call(func, arguments, structure, results, torch.is_grad_enabled(), autocast))
        return result

    def _added(self, x: Tensor) -> _Slot:
        slot = self._slots[id(x)] = _Slot(len(self._tensors))
        self._tensors.append(x)
        return slot

    def _found(self, x: Tensor) -> _Slot | _Composed:
        if id(x) in self._slots:
            return self._slots[id(x)]
        if hasattr(x, "parts"):
            return _Composed(x.of, [self._found(part) for part in x.parts])  # type: ignore[attr-defined,misc]
        value = self._ops.read(x)
        kept = (value.clone(), None) if self._ops.is_buffer(x) else (value, _version(value))
        self._inputs.append(_Input(self._added(x), x, *kept))
        return self._slots[id(x)]

    def cut(self, result: Any) -> Any:
        """The same values, whose gradients need only the tape and its inputs."""
        for _, given, value, version in self._inputs:
            if version is None:
                self._ops.detach_statistic(given)
            elif self._ops.latest(given) is not value or _version(value) != version:
                self._obstacle = "changes one of its inputs in place"
        if self._obstacle:
            warnings.warn(f"checkpointing saves no memory, since its function {self._obstacle}", stacklevel=1)
            return result
        leaves, structure = _pytree.tree_flatten(result)
        passed = {id(own.given) for own in self._inputs}
        made = {id(x): x for x in _tensors(leaves) if id(x) in self._slots and id(x) not in passed}
        if not (made := {place: x for place, x in made.items() if x.is_floating_point() or x.is_complex()}):
            return result
        keys = [] if self._ops.own_key is None else [self._ops.own_key]
        inputs = [(own.slot, own.version is None) for own in self._inputs]
        player = _Player(self._calls, inputs, [self._slots[place] for place in made], self._draws)
        # A GPU's backward pass runs in another thread, which would not know the ranks that share the batch.
        context, in_layout = contextvars.copy_context(), self._in_layout
        new = recomputed(
            lambda *values: context.copy().run(in_layout, player.play, *values),
            [*(own.value for own in self._inputs), *keys],
            [self._ops.read(x) for x in made.values()],
        )
        replaced = dict(zip(made, new, strict=True))
        return _pytree.tree_unflatten([replaced.get(id(x), x) for x in leaves], structure)


class _Player(NamedTuple):
    """A finished tape. It holds no tensor."""

    calls: list[_Call]
    inputs: list[tuple[_Slot, bool]]  # and whether each is a buffer
    outputs: list[_Slot]
    draws: tuple[int, bool]

    def play(self, *values: Tensor) -> tuple[Tensor, ...]:
        """The outputs, from the inputs and then the key, if there is one."""
        ops = PureOps(values[-1] if len(values) > len(self.inputs) else None, Guard({}, ()))
        tensors = {slot: x.clone() if copied else x for (slot, copied), x in zip(self.inputs, values, strict=False)}
        ops.redirect({}, [tensors[slot] for slot, is_buffer in self.inputs if is_buffer])
        ops.position = self.draws
        with torch.autograd.forward_ad._set_fwd_grad_enabled(True):  # as outside an autograd.Function
            for call in self.calls:
                args, kwargs = _pytree.tree_unflatten([_filled(x, tensors) for x in call.arguments], call.structure)
                with torch.set_grad_enabled(call.has_grad), torch.autocast(*call.autocast, cache_enabled=False):
                    tensors.update(zip(call.results, _tensors(ops.run(call.func, args, kwargs)), strict=True))
        return tuple(ops.read(tensors[slot]) for slot in self.outputs)


def _filled(x: Any, tensors: dict[_Slot, Tensor]) -> Any:
    if isinstance(x, _Composed):
        return x.of(*(tensors[part] for part in x.parts))
    return tensors[x] if isinstance(x, _Slot) else x


def _tensors(values: Any) -> list[Tensor]:
    return [x for x in _pytree.tree_leaves(values) if isinstance(x, Tensor)]


def _version(x: Tensor) -> int:
    """It counts the writes."""
    return 0 if x.is_inference() else _checks.plain(x)._version


# Libraries import `checkpoint` by name, so it cannot be replaced. But it calls whatever this attribute holds.
_INSIDE_CHECKPOINT = "torch.utils.checkpoint:checkpoint.__wrapped__.__dynamo_disable"


def _torchs_checkpoint(*args: Any, **kwargs: Any) -> Any:
    """What torch puts in that attribute at its first call."""
    plain = torch.utils.checkpoint.checkpoint.__wrapped__  # type: ignore[attr-defined]
    return torch.compiler.disable(plain)(*args, **kwargs)


PATCHES = Patches(
    {
        _INSIDE_CHECKPOINT: _checkpoint,
        "torch.utils.checkpoint:CheckpointFunction.apply": lambda function, _, *args: _checkpoint(function, *args),
    },
    defaults={_INSIDE_CHECKPOINT: _torchs_checkpoint},
)
