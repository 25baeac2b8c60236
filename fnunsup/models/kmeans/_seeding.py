"""Greedy k-means++, as an operator that serves all runs of a sweep at once."""

import math

import torch
from torch import Tensor

from fnunsup import _distances, random
from fnunsup._numerics import lower_median, row_slices
from fnunsup._operators import over_runs
from fnunsup.models.kmeans._passes import exact_blocks
from fnunsup.models.kmeans._sparse import SparseRows
from fnunsup.random import Key

_SAMPLE_ELEMENTS = 1 << 21  # of the samples that are held at once, in float64
_SAMPLE_ROWS = 1 << 14
_NARROW = 64  # features, below which the product is faster with the rows side by side in memory
_SMALL_PRODUCTS = 1 << 22  # multiplications of a sparse run, which cost little in float64


def new_centers(key: Key, x: Tensor, k: int, weights: Tensor | None = None) -> Tensor:
    """`k` rows of `x`."""
    own = _randomness(key, k, x.device)
    return x[(_choose_op(x, *own) if weights is None else _choose_weighted_op(x, *own, weights))[0]]


def sparse_choices(keys: Key, x: SparseRows, k: int, weights: Tensor | None) -> Tensor:
    """The indices of the centres for each of the `keys`, drawn from all rows as they are from small dense data."""
    draws = torch.func.vmap(lambda key: _randomness(key, k, x.device)[1])(keys)
    together = max(1, _SAMPLE_ELEMENTS // (max(x.shape) * draws.shape[2]))
    return torch.cat([_sparse_greedy(x, own, weights) for own in _by_weight(draws, weights).split(together)])


def _randomness(key: Key, k: int, device: torch.device) -> tuple[Key, Tensor]:
    """The key of a run's sample, and a uniform number for each candidate for each centre."""
    sample_key, draw_key = random.split(random.checked(key).to(device))
    return sample_key, random.uniform(draw_key, (k, 2 + int(math.log(k))), dtype=torch.float64)


def _rows_at(uniforms: Tensor, weights: Tensor) -> Tensor:
    totals = weights.cumsum(0)
    return torch.searchsorted(totals, uniforms * totals[-1], right=True).clamp_(max=totals.argmax())


def _by_weight(draws: Tensor, weights: Tensor | None) -> Tensor:
    """The `draws` of several runs, changed so that the first centre is drawn by weight."""
    if weights is None:
        return draws
    return torch.cat([(_rows_at(draws[:, :1], weights).double() + 0.5) / len(weights), draws[:, 1:]], 1)


def _choose_all(x: Tensor, keys: Tensor, draws: Tensor) -> list[Tensor]:
    return [_chosen(x, keys, draws, None)]


def _choose_weighted(x: Tensor, keys: Tensor, draws: Tensor, weights: Tensor) -> list[Tensor]:
    (chosen,) = _choose_shapes(x, keys, draws)
    for i, own in enumerate(weights):
        for runs in row_slices(len(own), len(own) if (own == own[0]).all() else 1):
            shared = own[runs][0]
            chosen[i, runs] = _chosen(x[None, i], keys[None, i, runs], draws[None, i, runs], shared)[0]
            # When every row that counts is on a centre, the rest are drawn from all rows.
            chosen[i, runs] = torch.where(shared[chosen[i, runs]] > 0, chosen[i, runs], shared.argmax())
    return [chosen]


def _chosen(x: Tensor, keys: Tensor, draws: Tensor, weights: Tensor | None) -> Tensor:
    """The indices of each run's centres. With `weights` there is one set of data.

    Runs go a few at a time, each on its own sample, so that memory grows with neither the runs nor the rows.
    A run's `reach` is the largest squared distance that its centres leave in its sample.
    """
    (sets, runs, k, trials), (_, rows, features) = draws.shape, x.shape
    size = min(rows, max(8 * k, min(_SAMPLE_ROWS, _SAMPLE_ELEMENTS // features)))
    (chosen,) = _choose_shapes(x, keys, draws)
    if size == rows and sets == 1:  # all runs share the rows
        together = max(1, _SAMPLE_ELEMENTS // (4 * size * trials))
        return torch.cat([_greedy(x, own, weights)[0] for own in _by_weight(draws[0], weights).split(together)])[None]
    edges = torch.arange(size + 1, device=x.device) * rows // size
    together = max(1, _SAMPLE_ELEMENTS // (size * (features + 4 * trials)))
    reach = draws.new_empty(sets, runs)

    def sampled(key: Key) -> Tensor:  # one row from each of `size` stretches, so sorted data is covered evenly
        if weights is None:
            return random.randint(key, size, edges[:-1], edges[1:])
        places = random.uniform(key, size, dtype=torch.float64) + torch.arange(size, device=x.device)
        return _rows_at(places / size, weights)

    for piece in torch.arange(sets * runs, device=x.device).split(together):
        group, run = piece // runs, piece % runs
        index = torch.stack([*map(sampled, keys[group, run])]) if size < rows else edges[:-1].expand(len(piece), -1)
        picks, reach[group, run] = _greedy(x[group[:, None], index], draws[group, run])
        chosen[group, run] = index.gather(1, picks)
    if size == rows:
        return chosen

    # A sample can miss a rare cluster. Then the draws are made again, with the rows that it left farthest.
    seeds = x[torch.arange(sets, device=x.device)[:, None, None], chosen].double()
    for own, run in _missed_something(x, seeds, reach, weights).nonzero().tolist():
        strays = _strays(x[own], seeds[own, run], reach[own, run], max(k, size // 8), weights)
        index = torch.cat([sampled(keys[own, run]), strays])
        total, alone = (rows, reach.new_ones(len(strays))) if weights is None else (weights.sum(), weights[strays])
        counts = torch.cat([reach.new_ones(size) * (total / size), alone])
        again = _by_weight(draws[None, own, run], None if weights is None else counts)
        chosen[own, run] = index[_greedy(x[None, own, index], again, counts)[0][0]]
    return chosen


def _choose_shapes(x: Tensor, keys: Tensor, draws: Tensor, *weights: Tensor) -> list[Tensor]:
    return [keys.new_empty(draws.shape[:3])]


_choose_op = over_runs("kmeans_seeds", _choose_all, _choose_shapes)
_choose_weighted_op = over_runs("kmeans_weighted_seeds", _choose_weighted, _choose_shapes)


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
    for uniforms, anywhere in zip(draws.unbind(1), (draws * rows).long().unbind(1), strict=True):
        candidates = _candidates(nearest, weights, uniforms, anywhere) if chosen else anywhere[:, :1]
        points = table[each[:, None], candidates]
        after = (points[..., order].mul_(factors) @ columns).clamp_(max=nearest[:, None])
        best = _best(after, weights)
        before, point = nearest, points[each, best]
        nearest = after.flatten(0, 1).index_select(0, each * after.shape[1] + best).clamp_(min=0)
        for piece in _distances.where("less_equal", nearest, limits).split(max(1, (1 << 19) // features)):
            run, row = piece // rows, piece % rows
            exact = (table[run, row] - point[run])[:, :features].square_().sum(1).minimum(before[run, row])
            nearest[run, row] = exact
            limits[run, row] -= torch.where(exact == 0, math.inf, 0)  # it can get no nearer
        chosen.append(candidates[each, best])
    return torch.stack(chosen, 1), nearest.amax(1)


def _sparse_greedy(x: SparseRows, draws: Tensor, weights: Tensor | None) -> Tensor:
    runs, k, trials = draws.shape
    dtype = torch.float64 if len(x.values) * k * trials <= _SMALL_PRODUCTS else torch.float32
    scale, each = 1 if dtype == torch.float64 else x.scale, torch.arange(runs, device=x.device)
    norms, table = (x.norms / scale / scale).to(dtype), x.values.new_zeros(x.shape[1], runs * trials, dtype=dtype)
    limits, nearest = 32 * torch.finfo(dtype).eps * norms, norms.new_full((runs, len(x)), math.inf)
    shares = None if weights is None else weights.to(dtype)
    chosen: list[Tensor] = []
    for uniforms, anywhere in zip(draws.unbind(1), (draws * len(x)).long().unbind(1), strict=True):
        rows = _candidates(nearest.double(), weights, uniforms, anywhere) if chosen else anywhere[:, [0] * trials]
        places, owners = x.places(rows.flatten())
        table[x.columns[places], owners] = (x.values[places] * (-2 / scale)).to(dtype)
        after = x.products(table).add_(norms[rows.flatten()]).T.contiguous().add_(norms).view(runs, trials, -1)
        table[x.columns[places], owners] = 0
        best = _best(after.clamp_(max=nearest[:, None]), shares)
        nearest = after[each, best]
        nearest.masked_fill_(nearest <= limits, 0)  # a copy of a centre must not be drawn for its rounding
        chosen.append(rows[each, best])
    return torch.stack(chosen, 1)


def _candidates(nearest: Tensor, weights: Tensor | None, uniforms: Tensor, anywhere: Tensor) -> Tensor:
    """Rows drawn by what they add to J, or the rows `anywhere` when every row is on a centre."""
    totals = (nearest if weights is None else nearest * weights).cumsum(1)
    total = totals[:, -1:].nan_to_num(posinf=0)
    drawn = torch.searchsorted(totals, uniforms * total).clamp_(max=nearest.shape[1] - 1)
    return torch.where(total > 0, drawn, anywhere)


def _best(after: Tensor, weights: Tensor | None) -> Tensor:
    """Each run's best candidate, from the squared distances that each would leave, [runs, candidates, rows]."""
    costs = (after.sum(2) if weights is None else after @ weights).clamp_(min=0)
    # Two rows that help only each other gain the same. Rounding must not be what picks one.
    return (costs <= costs.amin(1, keepdim=True) * (1 + 1e-9)).byte().argmax(1)


def _missed_something(x: Tensor, seeds: Tensor, reach: Tensor, weights: Tensor | None) -> Tensor:
    """Whether rows beyond the `reach` of a run's sample add half as much to J as its average cluster does."""
    cost, beyond, end = torch.zeros_like(reach), torch.zeros_like(reach), 0
    for block in exact_blocks(x, seeds):
        distances, limits, rows = block.distances, reach[..., None], slice(end, end := end + block.x.shape[1])
        if weights is not None:
            distances, limits = distances * weights[rows], limits * weights[rows]
        cost += distances.sum(2)
        beyond += distances.sub_(limits).clamp_(min=0).sum(2)
    return 2 * seeds.shape[2] * beyond > cost


def _strays(x: Tensor, seeds: Tensor, reach: Tensor, most: int, weights: Tensor | None) -> Tensor:
    """The indices of the `most` rows beyond `reach` that add most to J."""
    largest, rows, start = reach.new_empty(0), torch.empty(0, dtype=torch.int64, device=x.device), 0
    for block in exact_blocks(x[None], seeds[None, None]):
        distances = block.distances[0, 0]
        far = (distances > reach).nonzero()[:, 0]
        costs = distances[far] if weights is None else distances[far] * weights[start + far]
        largest, order = torch.cat([largest, costs]).sort(stable=True, descending=True)
        largest, rows, start = largest[:most], torch.cat([rows, start + far])[order[:most]], start + len(distances)
    return rows
