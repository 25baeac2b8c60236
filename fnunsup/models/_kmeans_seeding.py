"""Greedy k-means++: of several rows drawn in proportion to their squared distance, keep the one that lowers J most."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from fnunsup import random
from fnunsup._distances import differences, nearest_blocks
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
    reach = draws.new_empty(sets, runs)

    def sampled(key: Key) -> Tensor:  # one row from each of `size` stretches, so sorted data is covered evenly
        return random.randint(key, size, edges[:-1], edges[1:])

    for piece in torch.arange(sets * runs, device=x.device).split(together):
        group, run = piece // runs, piece % runs
        index = torch.stack([*map(sampled, keys[group, run])]) if size < rows else edges[:-1].expand(len(piece), -1)
        places, reach[group, run] = _greedy(x[group[:, None], index].double(), centers[group, run], draws[group, run])
        chosen[group, run] = index.gather(1, places)
    if size == rows or centers.shape[2]:
        return [chosen]

    # A sample can miss a rare cluster. Then the draws are made again, with the rows that it left farthest.
    seeds = x[torch.arange(sets, device=x.device)[:, None, None], chosen].double()
    for own, run in _missed_something(x, seeds, reach).nonzero().tolist():
        strays = _strays(x[own], seeds[own, run], reach[own, run], max(count, size // 8))
        index = torch.cat([sampled(keys[own, run]), strays])
        weights = torch.cat([reach.new_full((size,), rows / size), reach.new_ones(len(strays))])
        places, _ = _greedy(x[None, own, index].double(), centers[None, own, run], draws[None, own, run], weights)
        chosen[own, run] = index[places[0]]
    return [chosen]


def _distances(x: Tensor, centers: Tensor) -> Iterator[Tensor]:
    """Squared, from the nearest centre: [sets, runs, rows], a block of rows at a time."""
    for block in nearest_blocks(x, centers):
        for pairs, gaps in differences(block, centers):
            block.distances[pairs] = gaps.square_().sum(1)
        yield block.distances


def _missed_something(x: Tensor, seeds: Tensor, reach: Tensor) -> Tensor:
    """Whether rows beyond the `reach` of a run's sample add half as much to J as its average cluster does."""
    cost, beyond = torch.zeros_like(reach), torch.zeros_like(reach)
    for distances in _distances(x, seeds):
        cost += distances.sum(2)
        beyond += distances.sub_(reach[..., None]).clamp_(min=0).sum(2)
    return 2 * seeds.shape[2] * beyond > cost


def _strays(x: Tensor, seeds: Tensor, reach: Tensor, most: int) -> Tensor:
    """The indices of the `most` farthest rows that are beyond `reach`."""
    largest, rows, start = reach.new_empty(0), torch.empty(0, dtype=torch.int64, device=x.device), 0
    for ((distances,),) in _distances(x[None], seeds[None, None]):
        far = (distances > reach).nonzero()[:, 0]
        largest, order = torch.cat([largest, distances[far]]).sort(stable=True, descending=True)
        largest, rows, start = largest[:most], torch.cat([rows, start + far])[order[:most]], start + len(distances)
    return rows


def _greedy(sample: Tensor, centers: Tensor, draws: Tensor, weights: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """The places of the new centres in `sample`, [runs, rows, features], and the largest squared distance left.

    `sample` is centred in place. `weights` is the number of rows that each of its own stands for.
    """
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
        totals = (nearest[:, 0] if weights is None else nearest[:, 0] * weights).cumsum(1)
        weighted = torch.searchsorted(totals, uniforms * totals[:, -1:]).clamp(max=rows - 1)
        # Uniform at first, and when every row is on a centre.
        candidates = torch.where(totals[:, -1:].nan_to_num(posinf=0) > 0, weighted, (uniforms * rows).long())
        candidates = candidates[:, :1] if first else candidates
        after = distances(sample[each[:, None], candidates]).clamp_(max=nearest)
        costs = after.sum(2) if weights is None else after @ weights
        # Two rows that help only each other gain the same. Rounding must not be what picks one.
        best = (costs <= costs.amin(1, keepdim=True) * (1 + 1e-9)).byte().argmax(1)
        nearest = after[each, best, None]
        chosen.append(candidates[each, best])
    return torch.stack(chosen, 1), nearest[:, 0].amax(1)


def _choose_shapes(x: Tensor, centers: Tensor, keys: Tensor, draws: Tensor) -> list[Tensor]:
    return [keys.new_empty(draws.shape[:3])]


_choose = over_runs("kmeans_seeds", _choose_all, _choose_shapes)
