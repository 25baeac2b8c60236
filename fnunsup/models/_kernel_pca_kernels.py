"""The kernels of kernel PCA. The built-in ones are trees of tensors, so their params batch and save."""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from fnunsup import _checks
from fnunsup._numerics import Scalar
from fnunsup.models import _pca_summary


class Kernel(Protocol):
    def __call__(self, a: Tensor, b: Tensor, /) -> Tensor: ...


class RBF(NamedTuple):
    """exp(−γ‖a − b‖²), less the constant 1, which would swamp a wide kernel and which centring removes anyway."""

    gamma: Tensor
    origin: Tensor

    def __call__(self, a: Tensor, b: Tensor) -> Tensor:
        a, b = a - self.origin, b - self.origin
        distances = a.square().sum(1)[:, None] + b.square().sum(1) - 2 * a @ b.T
        return (-self.gamma * distances.clamp(min=0)).expm1()


class Polynomial(NamedTuple):
    """(γ·a·b + constant)^degree, with `a` and `b` measured from `origin`."""

    gamma: Tensor
    constant: Tensor
    degree: Tensor
    origin: Tensor

    def __call__(self, a: Tensor, b: Tensor) -> Tensor:
        return (self.gamma * ((a - self.origin) @ (b - self.origin).T) + self.constant) ** self.degree


def make(kernel: str | Kernel, x: Tensor, gamma: Scalar | None, degree: int | None, constant: Scalar | None) -> Kernel:
    """The kernel of that name, with defaults that do not depend on the units of `x`."""
    if not callable(kernel):
        _checks.choice("kernel", kernel, ("rbf", "polynomial", "linear"))
    if kernel != "polynomial" and (degree is not None or constant is not None):
        raise ValueError("`degree` and `constant` belong to kernel='polynomial'; choose it, or leave them out")
    if gamma is not None:
        if kernel not in ("rbf", "polynomial"):
            raise ValueError("`gamma` belongs to the 'rbf' and 'polynomial' kernels; leave it out")
        _checks.within("gamma", gamma, 0, open_low=True)
    if callable(kernel):
        return kernel
    mean, variances, _ = _pca_summary.columns(x)
    one = torch.ones_like(mean[0])
    if kernel == "linear":
        return Polynomial(one, 0 * one, one, mean)
    size = variances.sum() if kernel == "rbf" else (variances + mean.square()).sum()
    gamma = 1 / torch.where(size > 0, size, 1) if gamma is None else gamma * one
    if kernel == "rbf":
        return RBF(gamma, mean)
    constant, degree = 1.0 if constant is None else constant, 3 if degree is None else degree
    _checks.within("constant", constant, 0)
    return Polynomial(gamma, constant * one, _checks.count("degree", degree) * one, torch.zeros_like(mean))


def matrix(kernel: Kernel, a: Tensor, b: Tensor) -> Tensor:
    """The checked values of `kernel` between float64 rows."""
    values = kernel(a.double(), b.double())
    if not isinstance(values, Tensor) or values.shape != (len(a), len(b)):
        got = tuple(values.shape) if isinstance(values, Tensor) else type(values).__name__
        raise ValueError(f"`kernel(a, b)` must give a tensor of shape [len(a), len(b)] = {(len(a), len(b))}, not {got}")
    if _checks.untransformed(values) and not values.isfinite().all():
        raise ValueError("`kernel` gave NaN or infinite values; rescale the data, or lower `gamma` or `degree`")
    return values
