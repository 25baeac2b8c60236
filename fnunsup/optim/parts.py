"""Parts of the params, chosen by path: an optimizer for each, and a fresh start for their moments."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.utils import _pytree

from fnunsup import _describe, tree
from fnunsup.optim.optimizer import Optimizer, as_real, check_optimizer, combined
from fnunsup.tree import Tree

Pattern: TypeAlias = str | Callable[[str, Tensor], bool]
Leaves: TypeAlias = dict[str, Tensor]

_MOMENTS = {"mean", "square", "velocity", "age"}  # as the rules name them


def partition(
    rules: Mapping[Any, Optimizer | None] | Iterable[tuple[Any, Optimizer | None]], default: Optimizer | None
) -> Optimizer:
    """Give each leaf to the optimizer of the first rule that matches its path. None freezes it.

    A pattern is a path, such as "encoder/0", and matches all that lies under it. `*` stands for any text, so "*/bias"
    matches every bias. A function `fn(path, leaf) -> bool` may look at the leaf's shape too. A pattern that
    gets no leaf is an error. Each optimizer sees only its own leaves, so put global clipping before the partition.

    Args:
        rules: For each pattern, or tuple of patterns, its optimizer.
        default: The optimizer of the other leaves.

    >>> from fnunsup.optim import sgd
    >>> params = {"base": torch.ones(1), "head": {"weight": torch.ones(1), "bias": torch.ones(1)}}
    >>> optimizer = partition({"base": None, "*/bias": sgd(0.5)}, sgd(0.25))
    >>> optimizer.update(params, optimizer.init(params), params)[0]
    {'base': tensor([0.]), 'head': {'weight': tensor([-0.2500]), 'bias': tensor([-0.5000])}}
    """
    try:
        by_pattern = dict(rules)
    except (TypeError, ValueError):
        raise TypeError(f"`rules` must be a dict from path patterns to optimizers, not {rules!r}") from None
    for pattern, optimizer in by_pattern.items():
        if optimizer is not None:
            check_optimizer(f"rules[{pattern!r}]", optimizer)
    if default is not None:
        check_optimizer("default", default)

    def divide(leaves: Leaves) -> list[list[str]]:
        left, groups = dict.fromkeys(leaves), []
        for patterns in by_pattern:
            matched = _matching("rules", patterns, leaves)
            if not (own := [path for path in left if path in matched]):
                raise ValueError(f"earlier `rules` take every leaf that {_described(patterns)} matches; put it first")
            groups.append(own)
            left = dict.fromkeys(path for path in left if path not in matched)
        return [*groups, list(left)]

    shown = ", ".join(f"{_described(patterns)}: {_describe.describe(own)}" for patterns, own in by_pattern.items())
    return divided(divide, [*by_pattern.values(), default], f"partition({{{shown}}}, {_describe.describe(default)})")


def divided(
    divide: Callable[[Leaves], Sequence[Sequence[str]]], optimizers: Sequence[Optimizer | None], description: str
) -> Optimizer:
    """`divide(leaves)` gives the paths that each of the optimizers gets."""

    def init(params: Tree) -> Tree:
        leaves = tree.paths(params)
        return tuple(
            optimizer.init({path: leaves[path] for path in paths}) if optimizer and paths else ()
            for optimizer, paths in zip(optimizers, divide(leaves), strict=True)
        )

    def update(grads: Tree, state: Tree, params: Tree) -> tuple[Tree, Tree]:
        (leaves, replaced), slopes = tree.edit(params), tree.paths(grads)
        updates, new_state = {}, []
        for optimizer, paths, own_state in zip(optimizers, divide(leaves), state, strict=True):
            own_grads, own_params = ({path: whole[path] for path in paths} for whole in (slopes, leaves))
            if optimizer and paths:
                own_updates, own_state = optimizer.update(own_grads, own_state, own_params)
            else:
                own_updates = tree.map(torch.zeros_like, own_grads)
            updates.update(own_updates)
            new_state.append(own_state)
        return replaced(updates), tuple(new_state)

    return combined(Optimizer(init, update, description), [own for own in optimizers if own])


def reset_moments(carry: Tree, params: Tree, where: Mapping[Any, bool | Tensor]) -> Tree:
    """`carry` with the optimizers' moments at zero for some entries of the params, such as those of a revived unit.

    Step counts go on, so schedules are not affected. Adam's bias correction also follows the count. Late in training,
    reset entries therefore take steps up to 6.6 times too long, unless it is `adam(resettable=True)`.

    Args:
        carry: The state of an optimizer, or the carry of an algorithm that has `descend` anywhere in it.
        params: The params that it trains.
        where: For each pattern, as in `partition`, True for the whole leaves or a boolean mask. A mask applies to
            a leaf's first axes and is broadcast, so `dead` chooses rows and `dead[None]` chooses columns.

    >>> from fnunsup.optim import sgd
    >>> params, optimizer = {"w": torch.ones(2)}, sgd(1.0, momentum=0.5)
    >>> _, state = optimizer.update(params, optimizer.init(params), params)
    >>> state = reset_moments(state, params, {"w": torch.tensor([True, False])})
    >>> optimizer.update(params, state, params)[0]
    {'w': tensor([-1.0000, -1.5000])}
    """
    if not isinstance(where, Mapping):
        raise TypeError(f"`where` must be a dict from path patterns to masks, not a {type(where).__name__}")
    leaves, masks = tree.paths(params), dict[str, Tensor]()
    for patterns, mask in where.items():
        for path in _matching("where", patterns, leaves):
            masks[path] = _aligned(mask, path, leaves[path]) | masks.get(path, False)

    def mirrors_params(node: Tree) -> bool:
        own = tree.paths(node)
        return bool(own) and all(
            path in leaves and x.is_floating_point() and x.shape == as_real(leaves[path]).shape
            for path, x in own.items()
        )

    def in_optimizer(place: tuple[Any, ...]) -> bool:
        """Within that of `descend`, or beside the count of a rule. A carry may also hold an average of the params."""
        names = [None, *(getattr(key, "key", None) for key in place)]
        return "optimizer" in names or (names[-1] in _MOMENTS and "count" in _pytree.key_get(carry, place[:-1]))

    def reset(place: tuple[Any, ...], node: Tree) -> Tree:
        if not (in_optimizer(place) and mirrors_params(node)):
            return node
        moments, replaced = tree.edit(node)
        return replaced({path: torch.where(masks[path], 0, x) for path, x in moments.items() if path in masks})

    return _pytree.tree_map_with_path(reset, carry, is_leaf=mirrors_params)


def _matching(name: str, patterns: Pattern | tuple[Pattern, ...], leaves: Leaves) -> set[str]:
    """The paths that any of the patterns matches. Each must match one."""
    paths: set[str] = set()
    for pattern in patterns if isinstance(patterns, tuple) else [patterns]:
        if callable(pattern):
            own = {path for path, x in leaves.items() if pattern(path, x)}
        elif isinstance(pattern, str):
            under = f"{pattern.strip('/')}/*"  # with a "/" before the path, "*/bias" also matches at the top
            own = {path for path in leaves if fnmatchcase(f"{path}/", under) or fnmatchcase(f"/{path}/", under)}
        else:
            raise TypeError(f"a pattern in `{name}` must be a string or a function of (path, leaf), not {pattern!r}")
        if not own:
            shown = ", ".join(map(repr, list(leaves)[:12])) + (", ..." if len(leaves) > 12 else "")
            raise ValueError(f"{_describe.describe(pattern)} in `{name}` matches no leaf; the paths are {shown}")
        paths |= own
    return paths


def _described(patterns: Pattern | tuple[Pattern, ...]) -> str:
    return _describe.call("", *patterns) if isinstance(patterns, tuple) else _describe.describe(patterns)


def _aligned(mask: bool | Tensor, path: str, leaf: Tensor) -> Tensor:
    """`mask` with as many axes as the leaf's moments."""
    mask = torch.full((), mask, device=leaf.device) if isinstance(mask, bool) else mask
    if not isinstance(mask, Tensor) or mask.dtype != torch.bool:
        given = mask.dtype if isinstance(mask, Tensor) else type(mask).__name__
        raise TypeError(f"`where` must give {path!r} True or a boolean mask, not {given}")
    if mask.ndim > leaf.ndim or any(own not in (1, size) for own, size in zip(mask.shape, leaf.shape, strict=False)):
        raise ValueError(
            f"`where` has a mask of shape {tuple(mask.shape)} for {path!r}, of shape {tuple(leaf.shape)}; "
            "it applies to the first axes, so choose columns with mask[None]"
        )
    return mask.reshape((*mask.shape, *[1] * (as_real(leaf).ndim - mask.ndim)))
