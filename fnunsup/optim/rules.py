"""SGD, Adam, AdamW, RMSprop and Muon, with the equations and defaults of `torch.optim`, and LARS.

Moments are float32 or wider whatever the params are, since ε vanishes in half precision.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fnunsup import _checks, _describe, tree
from fnunsup._numerics import Scalar, cast, safe_sqrt, widen
from fnunsup.optim.optimizer import Optimizer, as_real, check_optimizer, compensated
from fnunsup.optim.parts import divided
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
    return _leafwise("sgd", rule, moments, lr, momentum=momentum, nesterov=nesterov, weight_decay=weight_decay)


def adam(
    lr: Rate = 1e-3, *, b1: Scalar = 0.9, b2: Scalar = 0.999, eps: Scalar = 1e-8, resettable: bool = False
) -> Optimizer:
    """Adam (Kingma and Ba, 2015).

    Args:
        lr: The learning rate: a number, a tensor or a schedule.
        b1, b2: The decays of the running means of the gradient and of its square.
        eps: Added to the root of the mean square.
        resettable: Count the steps of each entry, so that its bias correction starts again after `reset_moments`.
            It costs a third moment.

    >>> params, optimizer = torch.ones(1), adam(0.1)
    >>> updates, state = optimizer.update(2 * params, optimizer.init(params), params)
    >>> params + updates
    tensor([0.9000])
    """
    return _adam("adam", lr, resettable, b1=b1, b2=b2, eps=eps)


def adamw(
    lr: Rate = 1e-3,
    *,
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-8,
    weight_decay: Scalar = 0.01,
    resettable: bool = False,
) -> Optimizer:
    """Adam with decoupled weight decay (Loshchilov and Hutter, 2019), taken on the params before the step.

    Args:
        lr, b1, b2, eps, resettable: As in `adam`.
        weight_decay: Each step shrinks the params by the share lr·weight_decay.
    """
    _checks.within("weight_decay", weight_decay, 0)
    return _adam("adamw", lr, resettable, b1=b1, b2=b2, eps=eps, weight_decay=weight_decay)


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
    return _leafwise("rmsprop", rule, moments, lr, alpha=alpha, eps=eps, momentum=momentum)


def muon(
    lr: Rate = 1e-3,
    *,
    momentum: Scalar = 0.95,
    nesterov: bool = True,
    weight_decay: Scalar = 0.1,
    adjust_lr: str = "original",
    outputs_first: bool | None = None,
    ns_steps: int = 5,
    ns_coefficients: Sequence[Scalar] = (3.4445, -4.775, 2.0315),
    eps: Scalar = 1e-7,
    others: Optimizer | None = None,
) -> Optimizer:
    """Muon (Jordan et al., 2024): momentum whose singular values are brought near 1 by a Newton-Schulz iteration.

    A convolution's kernel counts as the matrix [first axis, all other axes]. The iteration runs in float32 or wider,
    where that of `torch.optim.Muon` runs in bfloat16.

    Args:
        lr: The learning rate: a number, a tensor or a schedule.
        momentum, nesterov: As in `sgd`.
        weight_decay: Each step shrinks the matrices by the share lr·weight_decay.
        adjust_lr: "original" multiplies a matrix's rate by √max(1, outputs / inputs). "match_rms_adamw" multiplies it
            by 0.2·√max(outputs, inputs), so that a rate tuned for AdamW carries over (Liu et al., 2025).
        outputs_first: Whether matrices are [outputs, inputs], as in torch, or [inputs, outputs], as in `nn.linear`.
            By default the "bias" beside a "weight" tells, and a matrix without one is taken as in torch. Only the
            "original" factor depends on it.
        ns_steps, ns_coefficients: The number of iterations X ← aX + b(XXᵀ)X + c(XXᵀ)²X, and (a, b, c).
        eps: The least norm by which the momentum is divided before the iteration.
        others: The optimizer of leaves with fewer than two axes, such as biases. By default it is `adam(lr)`.

    >>> params, optimizer = torch.zeros(2, 2), muon(1.0)
    >>> optimizer.update(torch.tensor([[100.0, 0], [0, 1]]), optimizer.init(params), params)[0].diag().round(decimals=1)
    tensor([-0.7000, -0.7000])
    """
    _checks.within("momentum", momentum, 0, 1)
    _checks.within("weight_decay", weight_decay, 0)
    _checks.within("eps", eps, 0, open_low=True)
    _checks.choice("adjust_lr", adjust_lr, ["original", "match_rms_adamw"])
    ns_steps = _checks.count("ns_steps", ns_steps)
    if len(ns_coefficients) != 3:
        raise ValueError(f"`ns_coefficients` must be three numbers, not {len(ns_coefficients)}")

    def rule(turned: bool, rate: Scalar, count: Tensor) -> Callable[..., tuple[Tensor, ...]]:
        def leaf(g: Tensor, p: Tensor, mean: Tensor) -> tuple[Tensor, ...]:
            mean = _average(mean, g, momentum)
            matrix = (_average(g, mean, 1 - momentum) if nesterov else mean).flatten(1)
            outputs, inputs = matrix.shape[::-1] if turned else matrix.shape
            factor = max(1, outputs / inputs) ** 0.5 if adjust_lr == "original" else 0.2 * max(outputs, inputs) ** 0.5
            step = factor * _orthogonalized(matrix, ns_steps, ns_coefficients, eps).reshape(g.shape)
            return cast(-rate, g) * _add_scaled(step, weight_decay, p), mean

        return leaf

    def is_turned(path: str, leaves: dict[str, Tensor]) -> bool:
        weight, bias = leaves[path], leaves.get(path.removesuffix("weight") + "bias")
        told = bias is not None and bias.shape == weight.shape[1:]
        return weight.ndim == 2 and (told if outputs_first is None else not outputs_first)

    settings: dict[str, Any] = {"momentum": momentum, "nesterov": nesterov, "weight_decay": weight_decay}
    settings |= {
        "adjust_lr": adjust_lr,
        "outputs_first": outputs_first,
        "ns_steps": ns_steps,
        "eps": eps,
        "others": others,
    }
    settings |= dict(zip("abc", ns_coefficients, strict=True))
    both = [_leafwise("muon", functools.partial(rule, turned), ["mean"], lr, **settings) for turned in (False, True)]
    return _for_matrices(both, others or adam(lr), is_turned)


def lars(
    lr: Rate,
    *,
    momentum: Scalar = 0.9,
    weight_decay: Scalar = 0.0,
    trust_coefficient: Scalar = 1e-3,
    others: Optimizer | None = None,
) -> Optimizer:
    """LARS (You et al., 2017): SGD with each layer's gradient rescaled to a share of its weight's norm.

    With g = gradient + weight_decay·w, the velocity gains trust_coefficient·‖w‖·g / ‖g‖, or g itself while w is zero.

    Args:
        lr: The learning rate: a number, a tensor or a schedule. It is typically 0.1 to 10.
        momentum, weight_decay: As in `sgd`.
        trust_coefficient: That share.
        others: The optimizer of leaves with fewer than two axes, such as biases and the scales of norms. By default it
            is `sgd(lr, momentum=momentum)`, with no rescaling or decay, as is usual in self-supervised learning.

    >>> params, optimizer = torch.tensor([[3.0, 4.0]]), lars(1.0, trust_coefficient=0.1)
    >>> optimizer.update(torch.tensor([[1000.0, 0]]), optimizer.init(params), params)[0][0, 0]
    tensor(-0.5000)
    """
    _checks.within("momentum", momentum, 0, 1)
    _checks.within("weight_decay", weight_decay, 0)
    _checks.within("trust_coefficient", trust_coefficient, 0, open_low=True)

    def rule(rate: Scalar, count: Tensor) -> Callable[..., tuple[Tensor, ...]]:
        def leaf(g: Tensor, p: Tensor, velocity: Tensor) -> tuple[Tensor, ...]:
            g = _add_scaled(g, weight_decay, p)
            size, slope = _norm(p), _norm(g)
            ratio = torch.where(size * slope == 0, 1, trust_coefficient * size / torch.where(slope == 0, 1, slope))
            velocity = _add_scaled(cast(ratio, g) * g, momentum, velocity)
            return cast(-rate, g) * velocity, velocity

        return leaf

    settings = {"momentum": momentum, "weight_decay": weight_decay, "trust_coefficient": trust_coefficient}
    matrices = _leafwise("lars", rule, ["velocity"], lr, **settings, others=others)
    return _for_matrices([matrices], others or sgd(lr, momentum=momentum))


def _adam(name: str, lr: Rate, resettable: bool, **settings: Scalar) -> Optimizer:
    b1, b2, eps, weight_decay = settings["b1"], settings["b2"], settings["eps"], settings.get("weight_decay", 0.0)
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

    def rule_by_age(rate: Scalar, count: Tensor) -> Callable[..., tuple[Tensor, ...]]:
        return lambda g, p, mean, square, age: (*rule(rate, age)(g, p, mean, square), age + 1)

    if resettable:
        return _leafwise(name, rule_by_age, ["mean", "square", "age"], lr, **settings, resettable=True)
    return _leafwise(name, rule, ["mean", "square"], lr, **settings)


def _for_matrices(
    optimizers: Sequence[Optimizer],
    others: Optimizer,
    which: Callable[[str, dict[str, Tensor]], int] = lambda path, leaves: 0,
) -> Optimizer:
    """`optimizers[which(path, leaves)]` for the real leaves that have two axes or more."""
    check_optimizer("others", others)

    def divide(leaves: dict[str, Tensor]) -> list[list[str]]:
        is_matrix = {path: x.ndim > 1 and x.numel() > 0 and not x.is_complex() for path, x in leaves.items()}
        chosen = {path: which(path, leaves) if is_matrix[path] else len(optimizers) for path in leaves}
        return [[path for path in leaves if chosen[path] == number] for number in range(len(optimizers) + 1)]

    return divided(divide, [*optimizers, others], optimizers[0].description)


def _orthogonalized(matrix: Tensor, steps: int, coefficients: Sequence[Scalar], eps: Scalar) -> Tensor:
    if len(matrix) > matrix.shape[1]:  # the smaller Gram matrix is the cheaper one
        return _orthogonalized(matrix.T, steps, coefficients, eps).T
    a, b, c = (cast(value, matrix) for value in coefficients)
    x = matrix / cast(_norm(matrix).clamp(min=eps), matrix)
    for _ in range(steps):
        gram = x @ x.T
        x = a * x + (b * gram + c * (gram @ gram)) @ x
    return x


def _norm(x: Tensor) -> Tensor:
    """In float64, where the squares neither overflow nor vanish."""
    return safe_sqrt(x.double().square().sum())


def _leafwise(name: str, rule: Callable[..., Any], moments: Sequence[str], lr: Rate, **settings: Any) -> Optimizer:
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
