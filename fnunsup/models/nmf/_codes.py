"""The codes of rows, for fixed components `h`."""

import math

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from fnunsup import _distances
from fnunsup._numerics import concatenated, float_dtype, row_blocks
from fnunsup.data.sparse import Sparse

_CHECK_EVERY = 8  # updates


def least_squares(x: Tensor | Sparse, h: Tensor, steps: int) -> Float[Tensor, "rows k"]:
    """The non-negative codes of least squared error.

    This is the modulus method (Bai, 2010). With G = h·hᵀ, the codes are |t| + t and the slopes of the error are
    ρ·(|t| − t), where (ρ + G)·t = (ρ − G)·|t| + h·x. Iterating that takes one small product a step, at a known rate.
    Where the components are too much alike for `steps` of them, an exact method takes its place.
    """
    unit, lengths = _unit_rows(h)
    values, vectors = torch.linalg.eigh(unit @ unit.T)
    low, high = math.sqrt(max(float(values[0]), 0)), math.sqrt(float(values[-1]))
    dtype = float_dtype(x) if _distances.exact_products(x.device) else torch.float64
    accuracy = 1e-6 if dtype == torch.float32 else 1e-10
    if not 2 * low * steps > -math.log(accuracy) * high:  # the error shrinks by (high − low) / (high + low)
        return (_by_active_sets(x, unit) / lengths).T.to(float_dtype(x)).contiguous()
    balance, needed = low * high, math.ceil(-math.log(accuracy) * high / (2 * low))
    feedback = (vectors * (balance - values) / (balance + values) @ vectors.T).to(dtype)
    inverse = vectors / (balance + values) @ vectors.T

    def solve(products: Tensor) -> Tensor:
        sizes = products.amax(0).clamp_min(1e-300)  # so that every row counts alike, in any units
        t = offsets = (inverse @ products.div_(sizes)).to(dtype)
        for step in range(1, needed + 1):
            t, before = torch.addmm(offsets, feedback, t.abs()), t
            if step % _CHECK_EVERY == 0 and (t - before).abs_().max() < accuracy * low / high:
                break
        return (t.relu_() * (2 * sizes)).div_(lengths).T.to(float_dtype(x))

    size = max(256, (1 << 16) // len(h))
    blocks = (
        _products(unit, x).split(size, 1) if isinstance(x, Sparse) else (_products(unit, own) for own in x.split(size))
    )
    return concatenated(map(solve, blocks), len(x))


def first_codes(x: Tensor | Sparse, h: Tensor) -> Float[Tensor, "k rows"]:
    """Least-squares codes, kept above zero. They are already the answer where that constraint does not bind."""
    unit, lengths = _unit_rows(h)
    ridge = 1e-12 * torch.eye(len(h), dtype=h.dtype, device=h.device)
    w = torch.linalg.solve_ex(unit @ unit.T + ridge, unit @ x.T).result
    size = x.norm(dim=1)  # no code of a unit component is much above it
    return torch.where(w > 0, torch.minimum(w, size), 0.01 * size / len(h)) / lengths


def _by_active_sets(x: Tensor | Sparse, unit: Tensor) -> Float[Tensor, "k rows"]:
    """The method of Lawson and Hanson (1974), row by row. It needs no h·hᵀ, which squares the condition number."""
    from scipy.optimize import nnls

    basis, triangle = torch.linalg.qr(unit.T)
    inside, matrix = _products(basis.T, x).T, triangle.contiguous().cpu().numpy()
    sizes = inside.abs().amax(1, keepdim=True).clamp_min(1e-300)
    codes = np.stack([nnls(matrix, row, maxiter=100 * len(unit))[0] for row in (inside / sizes).cpu().numpy()])
    return (torch.from_numpy(codes).to(x.device) * sizes).T


def _products(h: Tensor, x: Tensor | Sparse) -> Float[Tensor, "k rows"]:
    if isinstance(x, Sparse):
        return (x.double() @ h.T).T
    return concatenated((h @ block.double().T for block in row_blocks(x, 1 << 18)), len(x), 1)


def _unit_rows(h: Tensor) -> tuple[Tensor, Tensor]:
    lengths = h.norm(dim=1, keepdim=True)
    lengths = torch.where(lengths > 0, lengths, 1)
    return h / lengths, lengths
