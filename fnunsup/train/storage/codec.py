"""Trees as JSON plus named tensors, and back. Decoding imports nothing and calls nothing that the JSON names."""

import collections
import functools
import importlib
import math
import sys
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fnunsup.data.arrays import to_tensor


def encode(value: Any, tensors: dict[str, Tensor], path: str = "") -> Any:
    """The JSON for `value`. Its arrays are added to `tensors`, named by their paths."""

    def inner(name: Any, item: Any) -> Any:
        return encode(item, tensors, f"{path}/{name}".lstrip("/"))

    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, Tensor | np.ndarray):
        name = path if path not in tensors and path != "__metadata__" else f"{path}#{len(tensors)}"
        tensors[name] = to_tensor(value, path).detach().cpu().clone(memory_format=torch.contiguous_format)
        return {"tensor" if isinstance(value, Tensor) else "array": name}
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": str(value)}
    if isinstance(value, bool | int | float | str | None):
        return value
    if isinstance(value, list):
        return [inner(*item) for item in enumerate(value)]
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        fields = {name: inner(name, item) for name, item in zip(value._fields, value, strict=True)}
        return {"namedtuple": [type(value).__module__, type(value).__name__, fields]}
    if isinstance(value, tuple):
        return {"tuple": [inner(*item) for item in enumerate(value)]}
    if isinstance(value, dict):
        kind = "ordereddict" if isinstance(value, collections.OrderedDict) else "dict"
        return {kind: [[inner(name, name), inner(name, item)] for name, item in value.items()]}
    raise TypeError(
        f"cannot save the {type(value).__name__} at {path or 'the top'!r}; only arrays, numbers and text can be "
        "saved, in dicts, lists, tuples and named tuples"
    )


def decode(node: Any, tensors: dict[str, Tensor]) -> Any:
    if isinstance(node, list):
        return [decode(item, tensors) for item in node]
    if not isinstance(node, dict):
        return node
    match list(node.items()):
        case [("tensor", name)]:
            return tensors[name]
        case [("array", name)]:
            return tensors[name].cpu().numpy()
        case [("float", text)]:
            return float(text)
        case [("tuple", items)]:
            return tuple(decode(items, tensors))
        case [("dict", pairs)]:
            return dict(decode(pairs, tensors))
        case [("ordereddict", pairs)]:
            return collections.OrderedDict(decode(pairs, tensors))
        case [("namedtuple", [module, name, fields])]:
            return tuple.__new__(_named_tuple(module, name, tuple(fields)), decode(list(fields.values()), tensors))
    raise ValueError(f"unknown entry {list(node)}")


def _named_tuple(module: str, name: str, fields: tuple[str, ...]) -> type[tuple[Any, ...]]:
    """The class itself if its module is already imported, or else one with the same name and fields."""
    for part in "fnunsup.models", "fnunsup.anomaly", "fnunsup.evaluate":  # a file never chooses what is imported
        if module.startswith(f"{part}."):
            importlib.import_module(part)
    known = getattr(sys.modules.get(module), "__dict__", {}).get(name)
    if isinstance(known, type) and issubclass(known, tuple) and getattr(known, "_fields", None) == fields:
        return known
    return _stand_in(module, name, fields)


@functools.cache
def _stand_in(module: str, name: str, fields: tuple[str, ...]) -> type[tuple[Any, ...]]:
    return collections.namedtuple(name, fields, module=module)  # it refuses all but plain identifiers
