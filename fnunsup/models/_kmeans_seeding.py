"""Greedy k-means++: of several rows drawn in proportion to their squared distance, keep the one that lowers J most."""

import math

import torch
from torch import Tensor

from fnunsup import random
from fnunsup._numerics import lower_median
from fnunsup._operators import over_runs
from fnunsup.random import Key

_ELEMENTS = 1 << 21  # of the samples that are held at once, in float64
_ROWS = 1 << 14


def new_centers(key: Key, x: Tensor, centers: Tensor, count: int) -> Tensor:
    """`count` rows of `x` to join `centers`, of which there may be none."""
    sample_key, draw_key = random.split(random.checked(key).to(x.device))
    trials = 2 + int(math.log(len(centers) + count))
    draws = random.uniform(draw_key, (count, trials), dtype=torch.float64)
    return x[_choose(x, centers.double(), sample_key, draws)[0]]


def _choose_all(x: Tensor, centers: Tensor, keys: Tensor, draws: Tensor) -> list[Tensor]:
    """Runs go a few at a time, each on its own sample of the rows, so that memory grows with neither."""
    (sets, runs, count, trials), (_, rows, features) = draws.shape, x.shape
    size = min(rows, max(8 * (centers.shape[2] + count), min(_ROWS, _ELEMENTS // features)))
    edges = torch.arange(size + 1, device=x.device) * rows // size
    (chosen,) = _choose_shapes(x, centers, keys, draws)
    together = max(1, _ELEMENTS // (size * (features + 4 * trials)))
    for piece in torch.arange(sets * runs, device=x.device).split(together):
        group, run = piece // runs, piece % runs
        if size < rows:  # one row from each of `size` stretches, so sorted data is covered evenly
            index = torch.stack([random.randint(key, size, edges[:-1], edges[1:]) for key in keys[group, run]])
        else:
            index = edges[:-1].expand(len(piece), -1)
        places = _greedy(x[group[:, None], index].double(), centers[group, run], draws[group, run])
        chosen[group, run] = index.gather(1, places)
    return [chosen]


def _greedy(sample: Tensor, centers: Tensor, draws: Tensor) -> Tensor:
    """The places in `sample`, [runs, rows, features], of the new centres. It is centred in place."""
    runs, rows, _ = sample.shape
    origin = lower_median(sample[:, :: -(-rows // 32)], 1)
    norms = torch.linalg.vector_norm(sample.sub_(origin), dim=2).square_()[:, None]
    each = torch.arange(runs, device=sample.device)

    def distances(points: Tensor) -> Tensor:
        squares = torch.baddbmm(norms + points.square().sum(2, keepdim=True), points, sample.mT, alpha=-2)
        # Where that has cancelled, take differences. A row's distance from itself is then exactly 0.
        for piece in (squares.amin(1) <= 1e-6 * norms[:, 0]).nonzero().split(max(1, (1 << 19) // points[0].numel())):
            run, row = piece.unbind(1)
            squares[run, :, row] = points[run].sub_(sample[run, row, None]).square_().sum(2)
        return squares

    nearest = torch.full_like(norms, math.inf)
    for points in (centers - origin).split(8, 1) if centers.shape[1] else ():
        nearest = nearest.minimum(distances(points).amin(1, keepdim=True))
    chosen = []
    for i, uniforms in enumerate(draws.unbind(1)):
        first = i == 0 and not centers.shape[1]
        totals = nearest[:, 0].cumsum(1)
        weighted = torch.searchsorted(totals, uniforms * totals[:, -1:]).clamp(max=rows - 1)
        # Uniform at first, and when every row is on a centre.
        candidates = torch.where(totals[:, -1:].nan_to_num(posinf=0) > 0, weighted, (uniforms * rows).long())
        candidates = candidates[:, :1] if first else candidates
        after = distances(sample[each[:, None], candidates]).clamp_(max=nearest)
        costs = after.sum(2)
        # Two rows that help only each other gain the same. Rounding must not be what picks one.
        best = (costs <= costs.amin(1, keepdim=True) * (1 + 1e-9)).byte().argmax(1)
        nearest = after[each, best, None]
        chosen.append(candidates[each, best])
    return torch.stack(chosen, 1)


def _choose_shapes(x: Tensor, centers: Tensor, keys: Tensor, draws: Tensor) -> list[Tensor]:
    return [keys.new_empty(draws.shape[:3])]


_choose = over_runs("kmeans_seeds", _choose_all, _choose_shapes)
