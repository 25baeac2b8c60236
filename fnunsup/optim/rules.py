"""SGD, Adam, AdamW and RMSprop, with the equations and defaults of `torch.optim`.

Moments are float32 or wider whatever the params are, since ε vanishes in half precision.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fnunsup import _checks, _describe, tree
from fnunsup._numerics import Scalar, cast, widen
from fnunsup.optim.optimizer import Optimizer, as_real, compensated
from fnunsup.optim.schedules import Rate, value_at
from fnunsup.tree import Tree


def sgd(lr: Rate, *, momentum: Scalar = 0.0, nesterov: bool = False, weight_decay: Scalar = 0.0) -> Optimizer:
    """Stochastic gradient descent. `weight_decay` is added to the gradient, as an L2 penalty.

    Args:
        lr: The learning rate: a number, a tensor or a schedule.
        momentum: The decay of the velocity. With 0 no velocity is kept.
        nesterov: Whether to use Nesterov's form of momentum.
    """
    _checks.within("momentum", momentum, 0, 1)
    _checks.within("weight_decay", weight_decay, 0)

    def rule(rate: Scalar, count: Tensor) -> Callable[..., tuple[Tensor, ...]]:
        def leaf(g: Tensor, p: Tensor, velocity: Tensor | None = None) -> tuple[Tensor, ...]:
            g = _add_scaled(g, weight_decay, p)
            if velocity is None:
                return (cast(-rate, g) * g,)
            velocity = _add_scaled(g, momentum, velocity)
            return cast(-rate, g) * (_add_scaled(g, momentum, velocity) if nesterov else velocity), velocity

        return leaf

    moments = [] if _is_zero(momentum) else ["velocity"]
    return _elementwise("sgd", rule, moments, lr, momentum=momentum, nesterov=nesterov, weight_decay=weight_decay)


def adam(lr: Rate = 1e-3, *, b1: Scalar = 0.9, b2: Scalar = 0.999, eps: Scalar = 1e-8) -> Optimizer:
    """Adam (Kingma and Ba, 2015).

    Args:
        lr: The learning rate: a number, a tensor or a schedule.
        b1, b2: The decays of the running means of the gradient and of its square.
        eps: Added to the root of the mean square.

    >>> params, optimizer = torch.ones(1), adam(0.1)
    >>> updates, state = optimizer.update(2 * params, optimizer.init(params), params)
    >>> params + updates
    tensor([0.9000])
    """
    return _elementwise("adam", _adam_rule(b1, b2, eps, 0.0), ["mean", "square"], lr, b1=b1, b2=b2, eps=eps)


def adamw(
    lr: Rate = 1e-3, *, b1: Scalar = 0.9, b2: Scalar = 0.999, eps: Scalar = 1e-8, weight_decay: Scalar = 0.01
) -> Optimizer:
    """Adam with decoupled weight decay (Loshchilov and Hutter, 2019), taken on the params before the step.

    Args:
        lr, b1, b2, eps: As in `adam`.
        weight_decay: Each step shrinks the params by the share lr·weight_decay.
    """
    _checks.within("weight_decay", weight_decay, 0)
    rule = _adam_rule(b1, b2, eps, weight_decay)
    return _elementwise("adamw", rule, ["mean", "square"], lr, b1=b1, b2=b2, eps=eps, weight_decay=weight_decay)


def rmsprop(lr: Rate = 1e-2, *, alpha: Scalar = 0.99, eps: Scalar = 1e-8, momentum: Scalar = 0.0) -> Optimizer:
    """RMSprop (Tieleman and Hinton, 2012); `alpha` is the decay of the mean square.

    Args:
        lr: The learning rate: a number, a tensor or a schedule.
        eps: Added to the root of the mean square.
        momentum: The decay of the velocity. With 0 no velocity is kept.
    """
    _checks.within("alpha", alpha, 0, 1)
    _checks.within("eps", eps, 0)
    _checks.within("momentum", momentum, 0, 1)

    def rule(rate: Scalar, count: Tensor) -> Callable[..., tuple[Tensor, ...]]:
        def leaf(g: Tensor, p: Tensor, square: Tensor, velocity: Tensor | None = None) -> tuple[Tensor, ...]:
            square = _average(square, g * g, alpha)
            step = g / (_root(square) + cast(eps, g))
            if velocity is None:
                return cast(-rate, g) * step, square
            velocity = _add_scaled(step, momentum, velocity)
            return cast(-rate, g) * velocity, square, velocity

        return leaf

    moments = ["square"] if _is_zero(momentum) else ["square", "velocity"]
    return _elementwise("rmsprop", rule, moments, lr, alpha=alpha, eps=eps, momentum=momentum)


def _adam_rule(b1: Scalar, b2: Scalar, eps: Scalar, weight_decay: Scalar) -> Callable[..., Any]:
    _checks.within("b1", b1, 0, 1)
    _checks.within("b2", b2, 0, 1)
    _checks.within("eps", eps, 0)

    def rule(rate: Scalar, count: Tensor) -> Callable[..., tuple[Tensor, ...]]:
        # Both bias corrections go into two scalars, which saves two passes over the params.
        steps = count.double() + 1
        correction = (1 - b2**steps).sqrt()
        size, floor = -rate * correction / (1 - b1**steps), eps * correction

        def leaf(g: Tensor, p: Tensor, mean: Tensor, square: Tensor) -> tuple[Tensor, ...]:
            mean, square = _average(mean, g, b1), _average(square, g * g, b2)
            step = cast(size, g) * mean / (_root(square) + cast(floor, g))
            return step if _is_zero(weight_decay) else step - cast(rate * weight_decay, g) * p, mean, square

        return leaf

    return rule


def _elementwise(name: str, rule: Callable[..., Any], moments: Sequence[str], lr: Rate, **settings: Any) -> Optimizer:
    """An optimizer from `rule(rate, count)(gradient, param, *moments) -> (update, *moments)`."""
    if not callable(lr):
        _checks.within("lr", lr, 0)

    def init(params: Tree) -> Tree:
        count = torch.zeros((), dtype=torch.int64, device=tree.leaves(params)[0].device)
        return {"count": count, **{m: tree.map(lambda p: torch.zeros_like(as_real(widen(p))), params) for m in moments}}

    def update(grads: Tree, state: Tree, params: Tree) -> tuple[Tree, Tree]:
        leaf = rule(value_at(lr, state["count"]), state["count"])
        results: list[tuple[Tensor, ...]] = []

        def step(p: Tensor, g: Tensor, *own: Tensor) -> None:
            change, *new = leaf(as_real(widen(g)), as_real(p), *own)
            results.append((torch.view_as_complex(change) if p.is_complex() else change, *new))

        tree.map(step, params, grads, *map(state.get, moments))
        updates, *new_moments = map(tree.flatten(params)[1], zip(*results, strict=True))
        return updates, {"count": state["count"] + 1, **dict(zip(moments, new_moments, strict=True))}

    return compensated(Optimizer(init, update, _describe.call(name, lr=lr, **settings)))


def _average(old: Tensor, new: Tensor, decay: Scalar) -> Tensor:
    return torch.lerp(old, new, cast(1 - decay, old))


def _root(square: Tensor) -> Tensor:
    # The smallest normal number keeps hypergradients finite where a gradient is zero.
    return (square + torch.finfo(square.dtype).tiny).sqrt_()


def _add_scaled(x: Tensor, scale: Scalar, y: Tensor) -> Tensor:
    return x if _is_zero(scale) else x + cast(scale, x) * y


def _is_zero(value: Scalar) -> bool:
    return not isinstance(value, Tensor) and value == 0
