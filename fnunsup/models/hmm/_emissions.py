"""What the states of a hidden Markov model emit. Each family is a class with the same methods:

- `check` refuses emissions or data that do not fit, and `init` draws starting emissions.
- `constants` is what Baum-Welch computes once from the data.
- `log_likelihoods` and `statistics` make up the E-step, and `update` is the M-step.
- `draw` gives an observation for each of the listed states.

`x` is [steps, features]. Log-likelihoods and the posterior `q` are [states, steps].
"""

from typing import Any, NamedTuple, TypeAlias

import torch
from jaxtyping import Float
from torch import Tensor

from fnunsup import _checks, random
from fnunsup._numerics import Scalar, sum_by
from fnunsup._sizes import check_room
from fnunsup.models._shared import gaussians
from fnunsup.models._shared.chains import normalized, safe_log
from fnunsup.models._shared.gaussian_fitting import Rows, column_scales, starting_gaussians, variance_floor
from fnunsup.models._shared.gaussians import Gaussian, Moments, passes
from fnunsup.random import Key

_UNVISITED = 1e-20  # a state with fewer expected steps than this keeps its params
_MOST_SYMBOLS = 1 << 20


class Categorical(NamedTuple):
    """Each state's probabilities of the symbols, which are numbered from 0."""

    probabilities: Float[Tensor, "states symbols"]


class Poisson(NamedTuple):
    """Each state's mean count in each feature."""

    rates: Float[Tensor, "states features"]


Emissions: TypeAlias = Categorical | Gaussian | Poisson


def ratio_or_old(sums: Tensor, counts: Tensor, old: Tensor) -> Tensor:
    visited = counts > _UNVISITED
    return torch.where(visited, sums / torch.where(visited, counts, 1), old)


class CategoricalFamily(NamedTuple):
    symbols: int | None = None

    def check(self, emissions: Categorical | None, states: int, x: Tensor | None) -> None:
        symbols = self.symbols
        if emissions is not None:
            symbols = symbols or emissions.probabilities.shape[-1]
            _checks.probabilities("probabilities", emissions.probabilities, (states, symbols))
        if x is None:
            return
        if x.shape[1] != 1:
            raise ValueError(
                f"categorical `x` must have 1 feature, the symbol's number, not {x.shape[1]}; use x[..., None]"
            )
        if (highest := _check_counts(x, "categorical")) >= (symbols or _MOST_SYMBOLS):
            raise ValueError(
                f"`x` has the symbol {highest}, but the model's end at {(symbols or _MOST_SYMBOLS) - 1}; "
                "number them from 0, and give `symbols` when fitting"
            )

    def init(self, key: Key, x: Tensor, states: int) -> Categorical:
        symbols = self.symbols or _check_counts(x, "categorical") + 1
        remedy = "number the symbols from 0 without gaps, or lower `states`"
        check_room(8 * states * symbols, x.device, f"a fit of {states:,} states to {symbols:,} symbols", remedy)
        ones = torch.ones(len(x), dtype=torch.float64, device=x.device)
        odds = ones.new_ones(symbols).index_add(0, x[:, 0].long(), ones)
        odds = odds * -random.uniform(key, (states, symbols), dtype=torch.float64).log()
        return Categorical(odds / odds.sum(1, keepdim=True))

    def constants(self, emissions: Categorical, x: Tensor) -> Any:
        return ()

    def log_likelihoods(self, emissions: Categorical, x: Tensor) -> Tensor:
        return safe_log(normalized(emissions.probabilities)).index_select(1, x[:, 0].long())

    def statistics(self, emissions: Categorical, fixed: Any, x: Tensor, q: Tensor) -> Tensor:
        return sum_by(x[:, 0].long(), q.T, emissions.probabilities.shape[1]).T.contiguous()

    def update(self, emissions: Categorical, fixed: Any, counts: Tensor) -> Categorical:
        old = emissions.probabilities
        return Categorical(ratio_or_old(counts * (old > 0), counts.sum(1, keepdim=True), old))

    def draw(self, emissions: Categorical, key: Key, states: Tensor) -> Tensor:
        cumulative = emissions.probabilities.cumsum(1)
        cumulative, symbols = cumulative / cumulative[:, -1:], cumulative.shape[1]
        levels, low = random.uniform(key, len(states), dtype=torch.float64), torch.zeros_like(states)
        drawn = _bisect(lambda n: cumulative[states, n.clamp(max=symbols - 1)], levels, low, symbols.bit_length())
        return drawn[:, None]


class PoissonFamily(NamedTuple):
    def check(self, emissions: Poisson | None, states: int, x: Tensor | None) -> None:
        if emissions is not None:
            if emissions.rates.shape[:-1] != (states,):
                raise ValueError(f"`rates` must be [{states}, features], not {tuple(emissions.rates.shape)}")
            _checks.within("rates", emissions.rates, 0)
            _check_features(emissions.rates, x)
        if x is not None:
            _check_counts(x, "Poisson")

    def init(self, key: Key, x: Tensor, states: int) -> Poisson:
        roots, (seed_key, noise_key) = x.double().sqrt(), random.split(key)  # roots of counts vary alike at any rate
        means = starting_gaussians(seed_key, Rows(roots), states, "diagonal").means
        # EM never leaves a rate of 0, and seeds among few distinct counts often coincide.
        return Poisson(means.square() + 0.5 * random.uniform(noise_key, means.shape, dtype=torch.float64))

    def constants(self, emissions: Poisson, x: Tensor) -> Any:
        return ()

    def log_likelihoods(self, emissions: Poisson, x: Tensor) -> Tensor:
        x, rates = x.double(), emissions.rates
        return safe_log(rates) @ x.T - rates.sum(1, keepdim=True) - (x + 1).lgamma().sum(1)

    def statistics(self, emissions: Poisson, fixed: Any, x: Tensor, q: Tensor) -> tuple[Tensor, Tensor]:
        return q @ x.double(), q.sum(1, keepdim=True)

    def update(self, emissions: Poisson, fixed: Any, statistics: tuple[Tensor, Tensor]) -> Poisson:
        return Poisson(ratio_or_old(*statistics, emissions.rates))

    def draw(self, emissions: Poisson, key: Key, states: Tensor) -> Tensor:
        _checks.within("rates", emissions.rates, 0, 1e10)  # what 21 halvings of ±10 deviations cover
        rates = emissions.rates[states]
        levels = random.uniform(key, rates.shape, dtype=torch.float64)
        low = (rates - 10 * rates.sqrt()).clamp(min=0).long()
        return _bisect(lambda n: torch.igammac(n.double() + 1, rates), levels, low, 21)


class GaussianFamily(NamedTuple):
    kind: str | None = None
    ridge: Scalar | None = None
    expand: bool = False
    stepwise: bool = False  # a running average of moments needs anchors that stay put

    def check(self, emissions: Gaussian | None, states: int, x: Tensor | None) -> None:
        if emissions is not None:
            gaussians.check_shapes(emissions, states, self.kind)
            _check_features(emissions.means, x)

    def init(self, key: Key, x: Tensor, states: int) -> Gaussian:
        return starting_gaussians(key, Rows(x), states, self.kind or "full")

    def constants(self, emissions: Gaussian, x: Tensor) -> dict[str, Tensor]:
        floor = variance_floor(Rows(x), self.kind or "full", column_scales(Rows(x)), self.ridge)
        return {"floor": floor, "anchors": emissions.means}

    def log_likelihoods(self, emissions: Gaussian, x: Tensor) -> Tensor:
        density = passes(emissions, x, self.expand)
        blocks = [density.log_density(block) for block in density.blocks(x)]
        return blocks[0] if len(blocks) == 1 else torch.cat(blocks, 1)

    def statistics(self, emissions: Gaussian, fixed: Any, x: Tensor, q: Tensor) -> Moments:
        density = passes(emissions, x, self.expand)
        sums: Any = sum(map(density.sums, density.blocks(x), q.split(density.rows, 1)))
        moments = density.moments(sums)
        return moments.moved(fixed["anchors"] - emissions.means) if self.stepwise else moments

    def update(self, emissions: Gaussian, fixed: Any, moments: Moments) -> Gaussian:
        summary = moments.summary(fixed["anchors"] if self.stepwise else emissions.means)
        means, covariances = gaussians.most_likely(self.kind or "full", summary, fixed["floor"])
        visited = moments.counts > _UNVISITED
        if self.kind != "tied":
            covariances = torch.where(gaussians.each(visited, covariances), covariances, emissions.covariances)
        return Gaussian(torch.where(visited[:, None], means, emissions.means), covariances)

    def draw(self, emissions: Gaussian, key: Key, states: Tensor) -> Tensor:
        return gaussians.draw(emissions, key, states)


FAMILIES: dict[type, Any] = {Categorical: CategoricalFamily, Gaussian: GaussianFamily, Poisson: PoissonFamily}


def _check_features(like: Tensor, x: Tensor | None) -> None:
    if x is not None and x.shape[1] != like.shape[1]:
        raise ValueError(f"`x` has {x.shape[1]} features, but the model has {like.shape[1]}")


def _check_counts(x: Tensor, family: str) -> int:
    """Refuse anything but whole numbers from 0 up, and give the highest."""
    if not _checks.readable():
        return 0
    values = _checks.plain(x).double()
    if len(wrong := values[(values < 0) | (values != values.round())]):
        raise ValueError(
            f"{family} `x` must hold whole numbers from 0 up, not {wrong[0]:g}; real values need a Gaussian `emission`"
        )
    return int(values.max())


def _bisect(cdf: Any, levels: Tensor, low: Tensor, bits: int) -> Tensor:
    """The least n with cdf(n) ≥ level, among the 2^bits integers from `low`."""
    for bit in reversed(range(bits)):
        low = low + 2**bit * (cdf(low + 2**bit - 1) < levels)
    return low
