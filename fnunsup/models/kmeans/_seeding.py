"""Greedy k-means++, as an operator that serves all runs of a sweep at once."""

import math

import torch
from torch import Tensor

from fnunsup import _distances, random
from fnunsup._numerics import lower_median
from fnunsup._operators import over_runs
from fnunsup.models.kmeans._passes import exact_blocks
from fnunsup.random import Key

_SAMPLE_ELEMENTS = 1 << 21  # of the samples that are held at once, in float64
_SAMPLE_ROWS = 1 << 14
_NARROW = 64  # features, below which the product is faster with the rows side by side in memory


def new_centers(key: Key, x: Tensor, k: int) -> Tensor:
    """`k` rows of `x`."""
    sample_key, draw_key = random.split(random.checked(key).to(x.device))
    draws = random.uniform(draw_key, (k, 2 + int(math.log(k))), dtype=torch.float64)
    return x[_choose_op(x, sample_key, draws)[0]]


def _choose_all(x: Tensor, keys: Tensor, draws: Tensor) -> list[Tensor]:
    """The indices of each run's centres.

    Runs go a few at a time, each on its own sample, so that memory grows with neither the runs nor the rows.
    A run's `reach` is the largest squared distance that its centres leave in its sample.
    """
    (sets, runs, k, trials), (_, rows, features) = draws.shape, x.shape
    size = min(rows, max(8 * k, min(_SAMPLE_ROWS, _SAMPLE_ELEMENTS // features)))
    (chosen,) = _choose_shapes(x, keys, draws)
    if size == rows and sets == 1:  # all runs share the rows
        together = max(1, _SAMPLE_ELEMENTS // (4 * size * trials))
        return [torch.cat([_greedy(x, own)[0] for own in draws[0].split(together)])[None]]
    edges = torch.arange(size + 1, device=x.device) * rows // size
    together = max(1, _SAMPLE_ELEMENTS // (size * (features + 4 * trials)))
    reach = draws.new_empty(sets, runs)

    def sampled(key: Key) -> Tensor:  # one row from each of `size` stretches, so sorted data is covered evenly
        return random.randint(key, size, edges[:-1], edges[1:])

    for piece in torch.arange(sets * runs, device=x.device).split(together):
        group, run = piece // runs, piece % runs
        index = torch.stack([*map(sampled, keys[group, run])]) if size < rows else edges[:-1].expand(len(piece), -1)
        picks, reach[group, run] = _greedy(x[group[:, None], index], draws[group, run])
        chosen[group, run] = index.gather(1, picks)
    if size == rows:
        return [chosen]

    # A sample can miss a rare cluster. Then the draws are made again, with the rows that it left farthest.
    seeds = x[torch.arange(sets, device=x.device)[:, None, None], chosen].double()
    for own, run in _missed_something(x, seeds, reach).nonzero().tolist():
        strays = _strays(x[own], seeds[own, run], reach[own, run], max(k, size // 8))
        index = torch.cat([sampled(keys[own, run]), strays])
        weights = torch.cat([reach.new_full((size,), rows / size), reach.new_ones(len(strays))])
        chosen[own, run] = index[_greedy(x[None, own, index], draws[None, own, run], weights)[0][0]]
    return [chosen]


def _choose_shapes(x: Tensor, keys: Tensor, draws: Tensor) -> list[Tensor]:
    return [keys.new_empty(draws.shape[:3])]


_choose_op = over_runs("kmeans_seeds", _choose_all, _choose_shapes)


def _greedy(sample: Tensor, draws: Tensor, weights: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """The indices of the centres in `sample`, [runs or 1, rows, features], and the largest squared distance left.

    `weights` is the number of rows that each of its own stands for.
    """
    runs, (_, rows, features) = len(draws), sample.shape
    # Each row is (x, 1, ‖x‖²) about a median, so that one product with (−2c, ‖c‖², 1) gives its squared distance.
    table = draws.new_ones(len(sample), rows, features + 2)
    x = table[..., :features].copy_(sample)
    x -= lower_median(x[:, :: -(-rows // 32)], 1)
    table[..., -1] = torch.linalg.vector_norm(x, dim=2).square_()
    order, factors = torch.tensor([*range(features), -1, -2], device=x.device), draws.new_ones(features + 2)
    factors[:features] = -2
    columns = (table.mT.contiguous() if features < _NARROW else table.mT).squeeze(0)
    table, each = table.expand(runs, -1, -1), torch.arange(runs, device=x.device)

    limits = 1e-6 * table[..., -1]  # below which the product has lost too many digits
    nearest = torch.full_like(limits, math.inf)
    chosen: list[Tensor] = []
    for uniforms, candidates in zip(draws.unbind(1), (draws * rows).long().unbind(1), strict=True):
        if chosen:
            totals = (nearest if weights is None else nearest * weights).cumsum(1)
            total = totals[:, -1:].nan_to_num(posinf=0)
            weighted = torch.searchsorted(totals, uniforms * total).clamp_(max=rows - 1)
            candidates = torch.where(total > 0, weighted, candidates)  # uniform when every row is on a centre
        else:
            candidates = candidates[:, :1]
        points = table[each[:, None], candidates]
        after = (points[..., order].mul_(factors) @ columns).clamp_(max=nearest[:, None])
        costs = (after.sum(2) if weights is None else after @ weights).clamp_(min=0)
        # Two rows that help only each other gain the same. Rounding must not be what picks one.
        best = (costs <= costs.amin(1, keepdim=True) * (1 + 1e-9)).byte().argmax(1)
        before, point = nearest, points[each, best]
        nearest = after.flatten(0, 1).index_select(0, each * after.shape[1] + best).clamp_(min=0)
        for piece in _distances.where("less_equal", nearest, limits).split(max(1, (1 << 19) // features)):
            run, row = piece // rows, piece % rows
            exact = (table[run, row] - point[run])[:, :features].square_().sum(1).minimum(before[run, row])
            nearest[run, row] = exact
            limits[run, row] -= torch.where(exact == 0, math.inf, 0)  # it can get no nearer
        chosen.append(candidates[each, best])
    return torch.stack(chosen, 1), nearest.amax(1)


def _missed_something(x: Tensor, seeds: Tensor, reach: Tensor) -> Tensor:
    """Whether rows beyond the `reach` of a run's sample add half as much to J as its average cluster does."""
    cost, beyond = torch.zeros_like(reach), torch.zeros_like(reach)
    for block in exact_blocks(x, seeds):
        cost += block.distances.sum(2)
        beyond += block.distances.sub_(reach[..., None]).clamp_(min=0).sum(2)
    return 2 * seeds.shape[2] * beyond > cost


def _strays(x: Tensor, seeds: Tensor, reach: Tensor, most: int) -> Tensor:
    """The indices of the `most` farthest rows that are beyond `reach`."""
    largest, rows, start = reach.new_empty(0), torch.empty(0, dtype=torch.int64, device=x.device), 0
    for block in exact_blocks(x[None], seeds[None, None]):
        distances = block.distances[0, 0]
        far = (distances > reach).nonzero()[:, 0]
        largest, order = torch.cat([largest, distances[far]]).sort(stable=True, descending=True)
        largest, rows, start = largest[:most], torch.cat([rows, start + far])[order[:most]], start + len(distances)
    return rows
