"""Pytrees: nested dicts, lists, tuples and named tuples with tensors at the leaves.

These are the trees that `torch.func` understands. A leaf's path joins its keys with "/", as in
"encoder/0/weight".
"""

import builtins
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.utils import _pytree

Tree: TypeAlias = Any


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


def _key_name(entry: Any) -> str:
    if isinstance(entry, _pytree.SequenceKey):
        return str(entry.idx)
    return entry.name if isinstance(entry, _pytree.GetAttrKey) else str(entry.key)
