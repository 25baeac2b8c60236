"""Independent component analysis, by FastICA (Hyvärinen, 1999) or extended Infomax (Lee et al., 1999).

x = mean + mixing·s for independent sources s, at most one of them Gaussian. `components` is the
unmixing matrix. The sources have variance 1 on the training rows. Params are always float64.
"""

from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from fnunsup import _checks, _columns, _describe, random
from fnunsup._numerics import float_dtype, widen
from fnunsup.data import as_matrix
from fnunsup.metrics.independence import negentropy
from fnunsup.metrics.matching import align_components
from fnunsup.models import _ica_updates as updates
from fnunsup.models import _sphering
from fnunsup.models._shared.axes import signs
from fnunsup.models._shared.restarts import all_restarts, best_restart, warn_unless_converged
from fnunsup.models._sphering import Params, inverse_transform, transform
from fnunsup.random import Key
from fnunsup.train.protocol import Algorithm, Info, State
from fnunsup.train.stopping import Plateau, plateau

__all__ = ["Params", "Reliability", "algorithm", "fit", "inverse_transform", "reliability", "settled", "transform"]


class Reliability(NamedTuple):
    params: Params  # of the best run
    correlations: Float[Tensor, "others k"]  # of each of its sources with its partner in every other run
    scores: Float[Tensor, " k"]  # their means


def algorithm(k: int, *, method: str = "logcosh", white: bool = False) -> Algorithm:
    """ICA of the first `k` principal components, from a random rotation.

    The metric "change" is the largest angle by which a step would turn a source, and "travel" is its
    running sum. Held-out data gets the sources' summed "negentropy".

    Args:
        method: FastICA with the contrast "logcosh" or "kurtosis", or extended "infomax".
        white: The data is already `k` uncorrelated columns of mean 0 and variance 1, which is checked.
            Products can then be taken in its own dtype with no loss, which is faster for float32.
    """
    k = _checks.count("k", k)
    _checks.choice("method", method, ("logcosh", "kurtosis", "infomax"))

    def init(key: Key, data: Tensor, params: Params | None = None) -> State:
        x = as_matrix(data, "data")
        if params is None:
            frame = _white_frame(x, k) if white else _sphering.sphere(x, k)
            rotation = _sphering.orthonormal(random.normal(key, (k, k), dtype=torch.float64))
            params = Params(frame.mean, rotation @ frame.components, frame.mixing @ rotation.T)
        else:
            params = _refitted(params, x, k, white, decorrelate=method != "infomax")
        one = params.mean.new_ones(())
        pace = updates.Pace(one, one.new_zeros(k, k), one.new_zeros(k, k))
        carry = {"pace": pace, "travel": 0 * one, "rows": x.new_empty(len(x), 0, dtype=float_dtype(x))}
        return State(params, carry | ({"scales": one.new_ones(k)} if method == "infomax" else {}))

    def step(key: Key, state: State, batch: Tensor) -> tuple[State, Info]:
        (mean, components, mixing), carry = state
        _checks.all_rows(len(batch), len(carry["rows"]))
        x, pace = widen(batch) if white else _sphering.centered(batch), carry["pace"]
        if method == "infomax":  # its densities set scales of their own, which the params leave out
            move = updates.infomax(carry["scales"][:, None] * components, x, pace.damping)
            matrix, pace = updates.paced(move, pace, orthogonal=False)
            matrix = matrix * carry["scales"]
            scales = (matrix @ components if white else matrix @ components @ x.T / len(x) ** 0.5).norm(dim=1)
            matrix, carry = matrix / scales[:, None], carry | {"scales": scales}
            inverse = torch.linalg.inv_ex(matrix)[0]
        else:
            move = updates.fastica(components, x, pace.damping, method)
            matrix, pace = updates.paced(move, pace, orthogonal=True)
            inverse = matrix.T
        change = move.direction.norm(dim=1).max()
        info = {"change": change, "travel": carry["travel"] + change}
        carry = carry | {"pace": pace, "travel": info["travel"]}
        return State(Params(mean, matrix @ components, mixing @ inverse), carry), info

    def evaluate(params: Params, key: Key, x: Tensor) -> Info:
        return {"negentropy": _negentropy(params, x, method)}

    return Algorithm(init, step, evaluate, _describe.call("ica", k, method=method, white=white or None))


def settled(tol: float = 1e-5) -> Plateau:
    """The rule for `stop`: a step turned no source by more than `tol` radians."""
    return plateau("travel", "max", tol=tol)


@_columns.fitted_on("x")
def fit(
    key: Key,
    x: Any,
    k: int | None = None,
    *,
    method: str = "logcosh",
    restarts: int = 4,
    steps: int = 1000,
    tol: float = 1e-5,
) -> Params:
    """The most independent sources of all restarts: `k` of them, or as many as the rank of `x`.

    They come in order of the variance that they explain, and each column of `mixing` has its largest
    entry positive.
    """
    frame, z = _whitened(x, k)
    best = best_restart(
        key,
        algorithm(z.shape[1], method=method, white=True),
        z,
        restarts=restarts,
        steps=steps,
        stop=settled(tol),
        score=lambda params: _independence(params, z, method),
    )
    return _canonical(_sphering.composed(best, frame))


def reliability(
    key: Key,
    x: Any,
    k: int | None = None,
    *,
    method: str = "logcosh",
    seeds: int = 16,
    steps: int = 1000,
    tol: float = 1e-5,
) -> Reliability:
    """The result of `fit` with `seeds` restarts, and how well the other restarts find each of its sources."""
    frame, z = _whitened(x, k)
    unmixing, seeds = algorithm(z.shape[1], method=method, white=True), _checks.count("seeds", seeds, 2)
    runs = all_restarts(key, unmixing, z, restarts=seeds, steps=steps, stop=settled(tol))
    warn_unless_converged(*runs)
    best = runs.best(lambda run: _independence(run.params, z, method), "max")
    params = _canonical(_sphering.composed(best.params, frame))
    # In white coordinates, the cosine of two components is the correlation of their sources.
    reference = params.components @ frame.mixing
    others = [run.params.components for run in runs if run is not best]
    correlations = torch.stack([1 - align_components(own, reference, by="direction").distances for own in others])
    return Reliability(_columns.named(params, _columns.names_of(x)), correlations, correlations.mean(0))


def _whitened(x: Any, k: int | None) -> tuple[Params, Tensor]:
    x = as_matrix(x).detach()
    frame = _sphering.without_null(_sphering.sphere(x, k))
    return frame, transform(frame, x)


def _white_frame(x: Tensor, k: int) -> Params:
    identity = torch.eye(k, dtype=torch.float64, device=x.device)
    if x.shape[1] != k:
        raise ValueError(f"`white` data must have `k` = {k} columns, not {x.shape[1]}; leave out `white`")
    x = x.double()
    error = torch.maximum((x.T @ x / len(x) - identity).abs().max(), x.mean(0).abs().max())
    if _checks.anywhere(error > 1e-4):
        raise ValueError("`white` data must have mean 0 and the identity as its covariance, over n; leave out `white`")
    return Params(identity.new_zeros(k), identity, identity)


def _refitted(params: Params, x: Tensor, k: int, white: bool, decorrelate: bool) -> Params:
    """A given start, with its sources centred and scaled on `x`."""
    components = params.components.double()
    if components.shape != (k, x.shape[1]):
        raise ValueError(f"`params` must have components of shape {(k, x.shape[1])}, not {tuple(components.shape)}")
    if white:
        mean, cross = _white_frame(x, k).mean, components.T
    else:
        mean, rows = x.double().mean(0), _sphering.centered(x)
        cross = rows.T @ (rows @ components.T) / len(x)
    second = components @ cross
    values, vectors = torch.linalg.eigh(second if decorrelate else torch.diag_embed(second.diagonal()))
    matrix = vectors / values.sqrt() @ vectors.T
    return Params(mean, matrix @ components, cross @ torch.linalg.inv(matrix @ second))


def _negentropy(params: Params, x: Tensor, method: str) -> Tensor:
    return negentropy(transform(params, x), method="cumulants" if method == "kurtosis" else "logcosh").double().sum()


def _independence(params: Params, z: Tensor, method: str) -> Tensor:
    """Minus the sources' mutual information, up to a constant, for white data `z`."""
    return _negentropy(params, z, method) + torch.linalg.slogdet(params.components)[1]


def _canonical(params: Params) -> Params:
    order = params.mixing.square().sum(0).argsort(descending=True, stable=True)
    return _sphering.arranged(params, order, signs(params.mixing.T[order])[:, 0])
