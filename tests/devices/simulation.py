"""A second device for a machine that has one: CPU tensors with a mark, held to CUDA's rules of placement."""

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

DEVICE = torch.device("cpu", 1)  # torch takes this name, and gives plain CPU tensors for it
_MAY_MIX = {"copy_", "expand_as", "view_as", "reshape_as", "grad", "__get__", "__set__"}
_NO_SCALARS = {"stack", "cat", "searchsorted", "bucketize", "gather", "index_select", "equal"}


def _physical(x):
    """Under vmap a scalar is a vector, and no longer mixes with another device."""
    return torch.func.debug_unwrap(x)


def _marked(x):
    return isinstance(x, Tensor) and hasattr(_physical(x).untyped_storage(), "simulated")


def _tensors(values):
    return [x for x in tree_leaves(values) if isinstance(x, Tensor)]


def _check(name, args, operands):
    if name in ("__getitem__", "__setitem__") and _marked(args[0]):  # the index may be anywhere, as may a plain copy
        operands = [args[0], *_tensors(args[2:])] if _tensors(args[1]) else []
    elif name == "__getitem__":
        operands = [x for x in operands if x is args[0] or _physical(x).ndim]  # one integer is read
    if name in _MAY_MIX or not any(map(_marked, operands)):
        return
    if any(not _marked(x) and (_physical(x).ndim or name in _NO_SCALARS) for x in operands):
        raise RuntimeError(f"{name} expected all tensors to be on the same device")


class SimulatedDevice(TorchFunctionMode):
    """It sees calls of torch's functions, but not what they call: a custom operator or a backward pass."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        operands = _tensors((args, kwargs))
        there, first = any(map(_marked, operands)), bool(args) and _marked(args[0])
        if first and func == Tensor.device.__get__:
            return DEVICE
        if first and func == Tensor.is_cpu.__get__:
            return False
        if first and name in ("numpy", "__array__") and not kwargs.get("force"):
            raise TypeError("a tensor on a device cannot be converted to NumPy")
        places = [x for x in (*args[1:], kwargs.get("device")) if isinstance(x, torch.device | str)]
        if name == "cpu":
            there = False
        elif places and (name == "to" or kwargs.get("device")):
            there = torch.device(places[0]) == DEVICE
        elif name in ("to", "type_as"):
            there = _marked(operands[-1])
        elif name in ("tensor", "as_tensor", "new_tensor", *_MAY_MIX) and name != "grad":
            there = first
        else:
            _check(name, args, operands)
        result = func(*args, **kwargs)
        if name in ("cpu", "to", "type_as", "as_tensor") and there != first:
            result = result.clone()
        for x in _tensors(result) if there else ():
            if not any(x is given for given in operands):
                _physical(x).untyped_storage().simulated = True
        return result
