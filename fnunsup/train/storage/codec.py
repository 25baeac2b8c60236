"""Trees as JSON plus named tensors, and back. Decoding calls nothing that the JSON names.

Both directions work on columns: the values that lie at one path in many trees, such as the runs of a sweep. Values
that are alike share one entry, and their tensors are stacked. docs/file-format.md lists the entries.
"""

import collections
import itertools
import math
import operator
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fnunsup import _columns
from fnunsup.data.arrays import to_tensor
from fnunsup.train.storage import classes

DTYPES = {str(x).removeprefix("torch."): x for x in vars(torch).values() if isinstance(x, torch.dtype)}
_CONTAINERS: dict[str, Any] = {"ordereddict": collections.OrderedDict, "dict": dict, "tuple": tuple, "list": list}
_NUMPY_KINDS = "biufcmMU"  # numbers, times and text, which are all in the array's own bytes
# The items of a longer list or dict make one column, and have no paths of their own.
_LONGEST_LIST, _LONGEST_DICT = 100, 10_000
_DEEPEST = 100  # so that whatever is written can be read within Python's recursion limit


def encode(value: Any) -> tuple[Any, dict[str, Tensor]]:
    """The JSON for `value`, and copies of its arrays on the CPU, named by their paths."""
    encoder = _Encoder()
    with torch.no_grad():
        return encoder.column([value], ()), encoder.tensors


def decode(entry: Any, tensors: dict[str, Tensor]) -> Any:
    """The value, in which no two parts share a tensor or a container."""
    return _Decoder(tensors).column(entry, 1)[0]


def can_encode(value: Any) -> bool:
    try:
        encode(value)
    except (TypeError, ValueError):
        return False
    return True


class _Encoder:
    def __init__(self) -> None:
        self.tensors: dict[str, Tensor] = {}

    def column(self, values: Sequence[Any], path: tuple[Any, ...]) -> Any:
        if len(path) > _DEEPEST:
            raise ValueError(f"cannot save a value that contains itself, or is nested more than {_DEEPEST} deep")
        if len(values) == 1:
            return self._alike(values, path)
        which, groups = _grouped(values)
        return {"column": [[self._alike(group, path) for group in groups], which]}

    def _alike(self, values: Sequence[Any], path: tuple[Any, ...]) -> Any:
        """The one entry for values with equal traits."""
        match first := values[0]:
            case Tensor() if first.layout == torch.strided and not (first.is_quantized or first.is_nested):
                return {"tensor": self._stored(values, path)}
            case np.ndarray() if first.dtype.kind in "biuf" and first.itemsize <= 8:
                return {"array": self._stored([to_tensor(x, _name(path)) for x in values], path)}
            case np.ndarray() if first.dtype.kind in _NUMPY_KINDS and first.itemsize and not np.ma.isMA(first):
                raw = [torch.from_numpy(x.copy()[..., None].view(np.uint8)) for x in values]
                return {"array": [self._stored(raw, path), first.dtype.str]}
            case np.generic() if first.dtype.kind in _NUMPY_KINDS and not isinstance(first, str):
                return {"scalar": [first.dtype.str, first.tobytes().hex()]}
            case float() if not math.isfinite(first):
                return {"float": str(first)}
            case int() if first.bit_length() > 64:
                return {"int": hex(first)}
            case int() | float() | str() | None:
                return first
            case range():
                return {"range": [first.start, first.stop, first.step]}
            case torch.dtype():
                return {"dtype": str(first).removeprefix("torch.")}
            case np.dtype() if first.kind in _NUMPY_KINDS:
                return {"numpy_dtype": first.str}
            case tuple() if hasattr(first, "_fields"):
                fields = {name: self._items(values, i, (*path, name)) for i, name in enumerate(first._fields)}
                names = [_columns.names_of(first), *filter(None, [_columns.condition_of(first)])]
                return {"namedtuple": [classes.name_of(_columns.declared(first)), fields, *names]}
            case list() | tuple() | dict():
                return self._containers(values, path)
        raise TypeError(
            f"cannot save the {type(first).__name__} at {_name(path) or 'the top'!r}; only dense arrays, numbers and "
            "text can be saved, in dicts, lists, tuples and named tuples"
        )

    def _containers(self, values: Sequence[Any], path: tuple[Any, ...]) -> Any:
        first = values[0]
        kind = next(name for name, container in _CONTAINERS.items() if isinstance(first, container))

        def joined(rows: Iterable[Iterable[Any]]) -> Any:
            return self.column(list(itertools.chain.from_iterable(rows)), (*path, "*"))

        if not isinstance(first, dict):
            if len(first) > _LONGEST_LIST:
                return {"long": [kind, len(first), joined(values)]}
            items = [self._items(values, i, (*path, i)) for i in range(len(first))]
            return items if kind == "list" else {kind: items}
        # Keys that are not text may be equal and yet differ, as 1 and True do.
        if len(first) > _LONGEST_DICT or (len(values) > 1 and not all(isinstance(key, str) for key in first)):
            return {"long": [kind, len(first), joined(values), joined(own.values() for own in values)]}
        return {kind: [[self.column([key], (*path, key)), self._items(values, key, (*path, key))] for key in first]}

    def _items(self, values: Sequence[Any], key: Any, path: tuple[Any, ...]) -> Any:
        return self.column(list(map(operator.itemgetter(key), values)), path)

    def _stored(self, tensors: Sequence[Tensor], path: tuple[Any, ...]) -> str:
        name = _name(path)
        while name in self.tensors or name == "__metadata__":
            name += f"#{len(self.tensors)}"
        copy = torch.stack(tuple(tensors)) if len(tensors) > 1 else tensors[0].clone()
        self.tensors[name] = copy.cpu().contiguous()
        return name


def _name(path: tuple[Any, ...]) -> str:
    return "/".join(map(str, path)).encode(errors="replace").decode()


def _grouped(values: Sequence[Any]) -> tuple[list[int], list[Sequence[Any]]]:
    """The group of each value, and the groups of values that are alike."""
    traits = {kind: _traits(kind) for kind in set(map(type, values))}
    # The keys are not kept: millions of them would keep Python's garbage collector busy.
    keys: Iterable[Any] = ((type(value), traits[type(value)](value)) for value in values)
    if len(traits) == 1:
        keys = map(traits[type(values[0])], values)
    numbers: dict[Hashable, int] = collections.defaultdict(itertools.count().__next__)
    which = list(map(numbers.__getitem__, keys))
    if len(numbers) == 1:
        return which, [values]
    groups: list[Any] = [[] for _ in numbers]
    for number, value in zip(which, values, strict=True):
        groups[number].append(value)
    return which, groups


def _traits(kind: type) -> Callable[[Any], Hashable]:
    """A function of what two values of this type must have in common to share an entry."""
    if issubclass(kind, Tensor):
        return operator.attrgetter("shape", "dtype", "device", "layout")
    if issubclass(kind, np.ndarray):
        return operator.attrgetter("shape", "dtype")
    if issubclass(kind, tuple) and hasattr(kind, "_fields"):
        return lambda value: id(type(value))  # classes with column names and without are equal
    if issubclass(kind, list | tuple):
        return len
    if issubclass(kind, dict):
        return tuple
    return kind if kind in (str, int, bool) else repr if kind is float else id  # 0.0 equals -0.0


class _Decoder:
    """Every value takes room in the JSON and every number in a tensor, so a file cannot ask for more than its size."""

    def __init__(self, tensors: dict[str, Tensor]) -> None:
        self._tensors = tensors
        self._bytes_left = sum(x.nbytes for x in tensors.values()) + 2**20

    def column(self, entry: Any, count: int) -> Sequence[Any]:
        if count == 1:
            return self._alike(entry, 1)
        match entry:
            case {"column": [list(entries), list(which)]} if len(which) == count:
                if len(entries) == 1 and not any(which):
                    return self._alike(entries[0], count)
                sizes = collections.Counter(which)
                if sizes.keys() == set(range(len(entries))):
                    groups = [iter(self._alike(own, sizes[number])) for number, own in enumerate(entries)]
                    return [next(groups[number]) for number in which]
        raise ValueError("a column does not have one value for each of its trees")

    def _alike(self, entry: Any, count: int) -> Sequence[Any]:
        if not isinstance(entry, list | dict):
            return [entry] * count
        match list(entry.items()) if isinstance(entry, dict) else [("list", entry)]:
            case [("tensor", str(name))]:
                return self._unstacked(name, count)
            case [("array", str(name))]:
                return [x.numpy() for x in self._unstacked(name, count)]
            case [("array", [str(name), dtype])]:
                return [x.numpy().view(_numpy_dtype(dtype)).squeeze(-1) for x in self._unstacked(name, count)]
            case [("list" | "tuple" as kind, list(items))]:
                return list(map(_CONTAINERS[kind], self._rows(items, count)))
            case [("dict" | "ordereddict" as kind, list(pairs))]:
                keys = [self.column(key, 1)[0] for key, _ in pairs]
                rows = self._rows([item for _, item in pairs], count)
                return list(map(_CONTAINERS[kind], map(zip, itertools.repeat(keys), rows)))
            case [("long", [kind, int(length), *parts])] if length > 0 and len(parts) == 1 + kind.endswith("dict"):
                columns = [self.column(part, count * length) for part in parts]
                flat = columns[0] if len(parts) == 1 else list(zip(*columns, strict=True))
                return [_CONTAINERS[kind](flat[start : start + length]) for start in range(0, len(flat), length)]
            case [("namedtuple", [str(name), dict(fields), list() | None as names, *condition])]:
                return self._named_tuples(name, fields, [names, *condition], count)
            case [("namedtuple", [str(module), str(name), dict(fields)])]:  # format 1
                return self._named_tuples(classes.migrated(module, name), fields, [None], count)
        return [_constant(entry)] * count

    def _rows(self, entries: Iterable[Any], count: int) -> Iterable[tuple[Any, ...]]:
        columns = [self.column(entry, count) for entry in entries]
        return zip(*columns, strict=True) if columns else itertools.repeat((), count)

    def _named_tuples(self, name: str, fields: dict[str, Any], names: Any, count: int) -> list[Any]:
        example = tuple.__new__(classes.find(name, tuple(fields)), fields)
        kind = type(_columns.named(example, *names))
        return list(map(tuple.__new__, itertools.repeat(kind), self._rows(fields.values(), count)))

    def _unstacked(self, name: str, count: int) -> Sequence[Tensor]:
        """Copies, since a view would keep the whole stack alive, and take it along into a pickle."""
        stored = self._tensors[name]
        self._bytes_left -= stored.nbytes
        if self._bytes_left < 0:
            raise ValueError("it uses its tensors many times over")
        if count > 1 and stored.shape[:1] != (count,):
            raise ValueError(f"the tensor {name!r} does not have {count} rows")
        return torch.unbind_copy(stored) if count > 1 else [stored.clone()]  # type: ignore[func-returns-value, return-value]


def _constant(entry: Any) -> Any:
    match list(entry.items()):
        case [("float", str(text))]:
            return float(text)
        case [("int", str(text))]:
            return int(text, 16)
        case [("range", [start, stop, step])]:
            return range(start, stop, step)
        case [("scalar", [dtype, str(text)])]:
            return np.frombuffer(bytes.fromhex(text), _numpy_dtype(dtype)).reshape(())[()]
        case [("dtype", name)]:
            return DTYPES[name]
        case [("numpy_dtype", name)]:
            return _numpy_dtype(name)
    raise ValueError(f"it has an unknown or malformed entry, {list(entry)[:3]}")


def _numpy_dtype(name: str) -> np.dtype:
    if not (isinstance(name, str) and name[1:2] in _NUMPY_KINDS and (dtype := np.dtype(name)).kind in _NUMPY_KINDS):
        raise ValueError("it has an unknown NumPy dtype")
    return dtype
