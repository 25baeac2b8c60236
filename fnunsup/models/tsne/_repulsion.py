"""The sums over all pairs that t-SNE needs: Z = Σᵢ Σⱼ≠ᵢ wᵢⱼ and Σⱼ wᵢⱼ² (yᵢ − yⱼ), for wᵢⱼ = 1 / (1 + ‖yᵢ − yⱼ‖²).

For many points they are a convolution on a grid, by FFT (Linderman et al., 2019). The second sum is
minus half the gradient of the field Σⱼ w(y − yⱼ), so with B-splines to and from the grid, as in smooth
particle mesh Ewald (Essmann et al., 1995), one convolution gives both. The spacing is bounded and the
grid grows with the embedding, so accuracy does not fall as the points spread.
"""

import functools
import math

import torch
from torch import Tensor

from fnunsup import _checks
from fnunsup._numerics import sum_by
from fnunsup._operators import per_run

BATCHED_ROWS = 500  # up to here all pairs are plain tensor operations, which batch and differentiate
_SPACING = 0.5  # at most; w has width 1
_ORDER = 5  # nodes that a point touches along each axis
_MIN_NODES = 32  # across the embedding, however small it is
_MARGIN = 8  # nodes between the farthest pair and the kink where the kernel wraps round
_PAIRS_PER_CELL = 8  # a cell of the grid costs about as much as this many pairs
_MAX_CELLS = 1 << 24


def repulsion(y: Tensor) -> list[Tensor]:
    """Z, and the second sum in the shape of `y`, which is [rows, k] and float64."""
    return by_pairs(y) if len(y) <= BATCHED_ROWS else _by_cheaper(y)


def by_pairs(y: Tensor) -> list[Tensor]:
    """The exact sums, a block of rows at a time."""
    y = y - y.mean(0)
    norms, ones = y.square().sum(1, keepdim=True), torch.ones_like(y[:, :1])
    left, right = torch.cat([-2 * y, norms + 1, ones], 1), torch.cat([y, ones, norms], 1)
    totals, moments, size = [], [], max(16, (1 << 17) // len(y))
    # The blocks share one buffer. With one each, the small results between them would fragment the heap.
    buffer = y.new_empty(size, len(y)) if len(y) > BATCHED_ROWS and _checks.untransformed(y) else None
    for rows in left.split(size):
        out = None if buffer is None else buffer[: len(rows)]
        w = torch.reciprocal(torch.matmul(rows, right.T, out=out), out=out)
        totals.append(w.sum())
        moments.append(torch.square(w, out=out) @ right[:, :-1])
    sums = torch.cat(moments)
    return [torch.stack(totals).sum() - len(y), sums[:, -1:] * y - sums[:, :-1]]


def by_grid(y: Tensor, spacing: float, sizes: tuple[int, ...]) -> list[Tensor]:
    """The sums by convolution, on a grid from `layout`."""
    (rows, k), axes = y.shape, y.T.contiguous()
    places = (axes - axes.amin(1, keepdim=True)) / spacing
    weights, slopes = _splines(places.frac().float())
    nodes = places.long()[:, None] + torch.arange(_ORDER, device=y.device)[:, None]
    used = [size // 2 for size in sizes]  # the rest is padding, so that the convolution does not wrap
    cells, shares = nodes[0], weights[0]
    for axis in range(1, k):
        cells, shares = cells[..., None, :] * used[axis] + nodes[axis], shares[..., None, :] * weights[axis]
    density = sum_by(cells.flatten(), shares.flatten(), math.prod(used))
    spectrum, local, floor = _kernel(spacing, sizes, y.device)
    field = torch.fft.irfftn(torch.fft.rfftn(density.view(used), sizes).mul_(spectrum), sizes)
    field = field[tuple(map(slice, used))].flatten()

    def slope(along: int) -> Tensor:
        values = around
        for axis in range(k):
            values = (values.view(_ORDER, -1, rows) * (slopes if axis == along else weights)[axis, :, None]).sum(0)
        return values[0]

    # Subtract each point's own field, whose ripple on the grid would push the point about.
    shares = shares.view(-1, rows)
    around = field.index_select(0, cells.flatten()).view(-1, rows) - local @ shares
    total = (shares * around).sum(dtype=torch.float64) + floor * rows * (rows - 1)
    return [total, torch.stack([slope(axis) for axis in range(k)], 1).double() / (-2 * spacing)]


def layout(extents: list[float]) -> tuple[float, tuple[int, ...]]:
    """The spacing and padded sizes of a grid. They change in jumps, so that many steps share a kernel."""
    spacing = min(_SPACING, 2.0 ** math.floor(math.log2(max(*extents, 1e-12) / _MIN_NODES)))
    needed = [2 * (int(extent / spacing) + _ORDER + _MARGIN) for extent in extents]
    return spacing, tuple(min(m << ((n - 1) // m).bit_length() for m in (8, 10, 12, 14)) for n in needed)


def _cheaper(y: Tensor) -> list[Tensor]:
    """The sums by whichever way costs less for these points."""
    extents = [float(axis.max() - axis.min()) for axis in y.T]
    if not sum(extents) < 1e100:  # a run that has diverged
        return [x.fill_(math.nan) for x in _shapes(y)]
    spacing, sizes = layout(extents)
    cells = math.prod(sizes) + len(y) * _ORDER ** y.shape[1]
    on_grid = cells <= min(_MAX_CELLS, len(y) ** 2 // _PAIRS_PER_CELL)
    return by_grid(y, spacing, sizes) if on_grid else by_pairs(y)


def _shapes(y: Tensor) -> list[Tensor]:
    return [y.new_empty(()), y.new_empty(y.shape)]


_by_cheaper = per_run("tsne_repulsion", _cheaper, _shapes, what=f"t-SNE of more than {BATCHED_ROWS} rows")


def _splines(fractions: Tensor, order: int = _ORDER) -> tuple[Tensor, Tensor]:
    """B-spline weights of the nodes around points, and their derivatives, both [k, order, rows]."""
    t, weights = fractions[:, None], torch.ones_like(fractions[:, None])
    for degree in range(1, order):
        node = torch.arange(degree + 1, dtype=t.dtype, device=t.device)[:, None]
        before, after = (torch.nn.functional.pad(weights, (0, 0, *ends)) for ends in ((1, 0), (0, 1)))
        weights = ((t + (degree - node)) * before + ((node + 1) - t) * after) / degree
    return weights, before - after


@functools.lru_cache(8)
def _kernel(spacing: float, sizes: tuple[int, ...], device: torch.device) -> tuple[Tensor, Tensor, float]:
    """What the convolution needs of w less its least value, the floor.

    The results are its spectrum, corrected for the splines' blur, its values among one point's nodes, and the floor.
    """
    squares = torch.zeros((), dtype=torch.float64, device=device)
    twice = _splines(squares.view(1, 1), 2 * _ORDER)[0].flatten()  # the spline convolved with itself
    blur = torch.ones_like(squares)
    for size in sizes:
        steps = torch.arange(size, dtype=torch.float64, device=device)
        squares = squares[..., None] + (spacing * torch.minimum(steps, size - steps)).square()
        blur = blur[..., None] * torch.fft.fft(twice, size).abs()
    # In a small embedding w is all but constant, and float32 would lose the slope beside the floor.
    farthest = float(squares.max())
    spectrum = torch.fft.rfftn((farthest - squares) / ((1 + squares) * (1 + farthest))).real
    spectrum = spectrum / blur[..., : spectrum.shape[-1]]
    nodes = torch.cartesian_prod(*[torch.arange(_ORDER, device=device)] * len(sizes)).view(-1, len(sizes))
    local = torch.fft.irfftn(spectrum, sizes)[(nodes[:, None] - nodes).unbind(-1)]
    return spectrum.to(torch.complex64), local.float(), 1 / (1 + farthest)
