"""k-means by Lloyd's algorithm, started with k-means++ (Arthur and Vassilvitskii, 2007).

It minimises J = Σᵢ min_c ‖xᵢ − c‖². The metric "j" is J divided by the number of rows.
"""

from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from fnunsup import _checks, objectives, random
from fnunsup._numerics import row_blocks, widen
from fnunsup.data import as_matrix
from fnunsup.models._restarts import best_restart
from fnunsup.optim.schedules import Rate
from fnunsup.random import Key
from fnunsup.train.expectation import em
from fnunsup.train.protocol import Algorithm, Info
from fnunsup.train.stopping import plateau


class Params(NamedTuple):
    centers: Float[Tensor, "k features"]


def assign(params: Params, x: Any) -> Tensor:
    """The index of each row's nearest centre."""
    x = as_matrix(x, features=params.centers.shape[1])
    return torch.cat([objectives.nearest_center(params.centers, block) for block in row_blocks(x)])


def cost(params: Params, x: Any) -> Tensor:
    """J, in float64."""
    x = as_matrix(x, features=params.centers.shape[1])
    return torch.stack([objectives.kmeans_j(params.centers.double(), block).sum() for block in row_blocks(x)]).sum()


def plus_plus(key: Key, x: Tensor, k: int) -> Params:
    """`k` rows, each drawn with probability proportional to its squared distance from those before."""
    x = as_matrix(x, "data")
    if _checks.count("k", k) > len(x):
        raise ValueError(f"`k` is {k}, but the data has only {len(x)} rows; lower `k`")
    centers, distances = [], torch.full((len(x),), torch.inf, dtype=torch.float64, device=x.device)
    for own_key in random.split(key, k):
        logits = distances.clamp(1e-300, 1e300).log()  # uniform at first, and if every row is taken
        centers.append(x[random.categorical(own_key, logits)[None]])
        new = torch.cat([(block.double() - centers[-1]).square().sum(1) for block in row_blocks(x, 1 << 16)])
        distances = torch.minimum(distances, new)
    return Params(widen(torch.cat(centers)))


def algorithm(k: int, *, rate: Rate | None = None) -> Algorithm:
    """Lloyd's algorithm, or with a `rate` its stepwise form for minibatches. A centre with no rows stays put."""
    k = _checks.count("k", k)

    def e_step(params: Params, key: Key, x: Tensor) -> tuple[tuple[Tensor, Tensor], Info]:
        x, centers = x.double(), params.centers.double()
        labels = objectives.nearest_center(centers, x)
        members = (labels == torch.arange(k, device=x.device)[:, None]).double()
        return (members.sum(1), members @ x), {"j": (x - centers[labels]).square().sum(1)}

    def m_step(params: Params, statistics: tuple[Tensor, Tensor], rows: Tensor) -> Params:
        counts, sums = statistics[0][:, None], statistics[1]
        means = sums / torch.where(counts > 0, counts, 1)
        return Params(torch.where(counts > 0, means.to(params.centers.dtype), params.centers))

    return em(lambda key, x: plus_plus(key, x, k), e_step, m_step, rate=rate)


def fit(
    key: Key, x: Any, k: int, *, restarts: int = 10, init: Any = None, steps: int = 300, tol: float = 1e-9
) -> Params:
    """The centres with the lowest J of all restarts. Given centres as `init`, there is one run, from them."""
    x = as_matrix(x)
    start = None
    if init is not None:
        start = Params(as_matrix(init, "init", features=x.shape[1]).to(widen(x[:1]).dtype))
        if not len(start.centers) == k <= len(x):
            raise ValueError(
                f"`k` is {k}; it must match the {len(start.centers)} centres of `init`, and not exceed {len(x)} rows"
            )
    return best_restart(
        key,
        algorithm(k),
        x,
        restarts=restarts if start is None else 1,
        steps=steps,
        stop=plateau("j", "min", tol=tol, relative=True),
        score=lambda params: cost(params, x),
        params=start,
    )
