"""Pytrees: nested dicts, lists, tuples and named tuples with tensors at the leaves.

These are the trees that `torch.func` understands. A leaf's path joins its keys with "/", as in
"encoder/0/weight".
"""

import collections
import functools
import math
import reprlib
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.utils import _pytree

Tree: TypeAlias = Any
Class = TypeVar("Class", bound=type)


def map(fn: Callable[..., Any], tree: Tree, *others: Tree) -> Tree:
    """Apply `fn` to matching leaves of trees with one structure."""
    if others:
        return _pytree.tree_map(fn, tree, *others)
    flat, rebuild = flatten(tree)
    return rebuild([fn(leaf) for leaf in flat])


def leaves(tree: Tree) -> list[Any]:
    return flatten(tree)[0]


def flatten(tree: Tree) -> tuple[list[Any], Callable[[Sequence[Any]], Tree]]:
    """The leaves, and a function that builds the same structure around other leaves."""
    flat: list[Any] = []
    structure = _walk(tree, flat)
    return flat, functools.partial(_rebuilt, structure, len(flat))


def paths(tree: Tree) -> dict[str, Any]:
    """The leaves by path, in the order of `leaves`.

    >>> paths({"encoder": [{"weight": 1}], "scale": 2})
    {'encoder/0/weight': 1, 'scale': 2}
    """
    return edit(tree)[0]


def replace(tree: Tree, new: Mapping[str, Any]) -> Tree:
    """A copy of `tree` with the leaves at the given paths replaced."""
    return edit(tree)[1](new)


def edit(tree: Tree) -> tuple[dict[str, Any], Callable[[Mapping[str, Any]], Tree]]:
    """`paths`, and `replace` as a function of the new leaves, from one pass over the tree."""
    flat: list[Any] = []
    structure = _walk(tree, flat)
    old = dict(zip(_paths(structure), flat, strict=True))
    if len(old) < len(flat):
        raise ValueError("two leaves have the same path; rename the dict key that contains '/'")

    def replaced(new: Mapping[str, Any]) -> Tree:
        if unknown := new.keys() - old.keys():
            raise ValueError(f"no leaf at {sorted(unknown)}; the paths are {list(old)}")
        return _built(structure, (new.get(path, leaf) for path, leaf in old.items()))

    return dict(old), replaced


def stack(trees: Sequence[Tree]) -> Tree:
    """One tree whose leaves have a new first axis, ready for `vmap`."""
    return map(lambda *xs: torch.stack(xs), *trees)


def take(tree: Tree, index: int | slice | Tensor) -> Tree:
    """Index the first axis of every leaf."""
    return map(lambda x: x[index], tree)


def rows(tree: Tree) -> int:
    """The length of the first axis, which the leaves of a data set share."""
    return leaves(tree)[0].shape[0]


def signature(tree: Tree) -> Hashable:
    """Equal for trees that can be stacked."""
    return tuple((path, x.shape, x.dtype, x.device) for path, x in paths(tree).items())


def summary(tree: Tree, *, limit: int | None = 40) -> str:
    """The size of a tree, and the dtype and shape of its first `limit` leaves. It reads no tensor's values.

    >>> print(summary({"encoder": [{"weight": torch.zeros(64, 20)}], "steps": torch.tensor(0)}))
    dict: 1,281 numbers
      encoder/0/weight  float32[64, 20]
      steps             int64[]
    """
    named = list(paths(tree).items())
    numbers = sum(math.prod(leaf.shape) for _, leaf in named if isinstance(leaf, Tensor | np.ndarray))
    shown = named[:limit]
    width = max((len(path) for path, _ in shown), default=0)
    lines = [f"{type(tree).__name__}: {numbers:,} number{'' if numbers == 1 else 's'}"]
    lines += [f"  {path:{width}}  {_brief(leaf)}" for path, leaf in shown]
    if len(shown) < len(named):
        lines.append(f"  and {len(named) - len(shown)} more; fu.tree.summary(..., limit=None) lists all")
    return "\n".join(lines)


def summarized(cls: Class) -> Class:
    """Decorate a named tuple, so that it prints as its `summary`."""
    cls.__repr__ = summary  # type: ignore[assignment, method-assign]
    return cls


def _brief(leaf: Any) -> str:
    if isinstance(leaf, Tensor | np.ndarray):
        return f"{str(leaf.dtype).removeprefix('torch.')}{list(leaf.shape)}"
    return reprlib.repr(leaf)


# These do what torch's own functions do, in a quarter of the time, which counts in every eager step.
# A structure is None for a leaf, and else (a function of the children, their names, their structures).


def _walk(tree: Tree, flat: list[Any]) -> Any:
    build: Callable[[list[Any]], Tree]
    names: Sequence[Any]
    if (kind := type(tree)) is dict:
        names, children = [*tree], tree.values()
        build = lambda children: dict(zip(names, children, strict=True))  # noqa: E731
    elif kind is list or kind is tuple:
        build, names, children = kind, range(len(tree)), tree
    elif kind is Tensor:
        return flat.append(tree)
    elif (node_type := _pytree._get_node_type(tree)) not in _pytree.SUPPORTED_NODES:
        # What the tokenizers and image processors of transformers give is a UserDict, and becomes a dict.
        return _walk(dict(tree), flat) if isinstance(tree, collections.UserDict) else flat.append(tree)
    elif node_type is collections.namedtuple:
        build, names, children = lambda children: kind(*children), kind._fields, tree
    else:
        node = _pytree.SUPPORTED_NODES[node_type]
        children, context = node.flatten_fn(tree)
        build = lambda children: node.unflatten_fn(children, context)  # noqa: E731
        keyed = node.flatten_with_keys_fn
        names = [_key_name(key) for key, _ in keyed(tree)[0]] if keyed else range(len(children))
    return build, names, [_walk(child, flat) for child in children]


def _rebuilt(structure: Any, count: int, flat: Sequence[Any]) -> Tree:
    if len(flat := list(flat)) != count:
        raise ValueError(f"the tree has {count} leaves, but {len(flat)} were given")
    return _built(structure, iter(flat))


def _built(structure: Any, flat: Iterator[Any]) -> Tree:
    return structure[0]([_built(child, flat) for child in structure[2]]) if structure else next(flat)


def _paths(structure: Any) -> list[str]:
    if not structure:
        return [""]
    children = zip(structure[1], structure[2], strict=True)
    return [f"{name}/{path}" if child else str(name) for name, child in children for path in _paths(child)]


def _key_name(entry: Any) -> str:
    if isinstance(entry, _pytree.SequenceKey):
        return str(entry.idx)
    return entry.name if isinstance(entry, _pytree.GetAttrKey) else str(entry.key)
