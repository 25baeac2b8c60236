"""The codes of rows, for fixed components `h`."""

import math

import torch
from jaxtyping import Float
from torch import Tensor

from fnunsup import _distances
from fnunsup._numerics import concatenated, float_dtype, row_blocks

_CHECK_EVERY = 8  # updates


def least_squares(x: Tensor, h: Tensor, steps: int) -> Float[Tensor, "rows k"] | None:
    """The non-negative codes of least squared error, or None if the components are too much alike for `steps` updates.

    This is the modulus method (Bai, 2010). With G = h·hᵀ, the codes are |t| + t and the slopes of the error are
    ρ·(|t| − t), where (ρ + G)·t = (ρ − G)·|t| + h·x. Iterating that takes one small product a step, at a known rate.
    """
    unit, lengths = _unit_rows(h)
    values, vectors = torch.linalg.eigh(unit @ unit.T)
    low, high = math.sqrt(max(float(values[0]), 0)), math.sqrt(float(values[-1]))
    dtype = float_dtype(x) if _distances.exact_products(x.device) else torch.float64
    accuracy = 1e-6 if dtype == torch.float32 else 1e-10
    if not 2 * low * steps > -math.log(accuracy) * high:  # the error shrinks by (high − low) / (high + low)
        return None
    balance, needed = low * high, math.ceil(-math.log(accuracy) * high / (2 * low))
    feedback = (vectors * (balance - values) / (balance + values) @ vectors.T).to(dtype)
    inverse = vectors / (balance + values) @ vectors.T

    def solve(rows: Tensor) -> Tensor:
        products = concatenated((unit @ block.double().T for block in row_blocks(rows, 1 << 18)), len(rows), 1)
        sizes = products.amax(0).clamp_min(1e-300)  # so that every row counts alike, in any units
        t = offsets = (inverse @ products.div_(sizes)).to(dtype)
        for step in range(1, needed + 1):
            t, before = torch.addmm(offsets, feedback, t.abs()), t
            if step % _CHECK_EVERY == 0 and (t - before).abs_().max() < accuracy * low / high:
                break
        return (t.relu_() * (2 * sizes)).div_(lengths).T.to(float_dtype(x))

    return concatenated(map(solve, x.split(max(256, (1 << 16) // len(h)))), len(x))


def first_codes(x: Tensor, h: Tensor) -> Float[Tensor, "k rows"]:
    """Least-squares codes, kept above zero. They are already the answer where that constraint does not bind."""
    unit, lengths = _unit_rows(h)
    ridge = 1e-12 * torch.eye(len(h), dtype=h.dtype, device=h.device)
    w = torch.linalg.solve_ex(unit @ unit.T + ridge, unit @ x.T).result
    size = x.norm(dim=1)  # no code of a unit component is much above it
    return torch.where(w > 0, torch.minimum(w, size), 0.01 * size / len(h)) / lengths


def in_span(x: Tensor, h: Tensor) -> tuple[Tensor, Tensor]:
    """Both in k coordinates that span the components, and one for all the rest. Every code keeps its squared error."""
    basis, triangle = torch.linalg.qr(h.T)
    inside = x @ basis
    outside = (x.norm(dim=1).square() - inside.square().sum(1)).clamp(min=0).sqrt()
    return torch.column_stack([inside, outside]), torch.nn.functional.pad(triangle.T, (0, 1))


def _unit_rows(h: Tensor) -> tuple[Tensor, Tensor]:
    lengths = h.norm(dim=1, keepdim=True)
    lengths = torch.where(lengths > 0, lengths, 1)
    return h / lengths, lengths
