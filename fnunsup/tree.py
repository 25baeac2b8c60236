"""Pytrees: nested dicts, lists, tuples and named tuples with tensors at the leaves.

These are the trees that `torch.func` understands. A leaf's path joins its keys with "/", as in
"encoder/0/weight".
"""

import builtins
import math
import reprlib
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.utils import _pytree

Tree: TypeAlias = Any
Class = TypeVar("Class", bound=type)


def map(fn: Callable[..., Any], tree: Tree, *others: Tree) -> Tree:
    """Apply `fn` to matching leaves of trees with one structure."""
    return _pytree.tree_map(fn, tree, *others)


def leaves(tree: Tree) -> list[Any]:
    return _pytree.tree_leaves(tree)


def flatten(tree: Tree) -> tuple[list[Any], Callable[[Sequence[Any]], Tree]]:
    """The leaves, and a function that builds the same structure around other leaves."""
    flat, structure = _pytree.tree_flatten(tree)
    return flat, structure.unflatten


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
    flat, structure = _pytree.tree_flatten_with_path(tree)
    old = {"/".join(builtins.map(_key_name, path)): leaf for path, leaf in flat}
    if len(old) < len(flat):
        raise ValueError("two leaves have the same path; rename the dict key that contains '/'")

    def replaced(new: Mapping[str, Any]) -> Tree:
        if unknown := new.keys() - old.keys():
            raise ValueError(f"no leaf at {sorted(unknown)}; the paths are {list(old)}")
        return structure.unflatten([new.get(path, leaf) for path, leaf in old.items()])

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


def _key_name(entry: Any) -> str:
    if isinstance(entry, _pytree.SequenceKey):
        return str(entry.idx)
    return entry.name if isinstance(entry, _pytree.GetAttrKey) else str(entry.key)
