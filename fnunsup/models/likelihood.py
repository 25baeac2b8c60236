"""Maximum likelihood and MAP for any log-density: the params that maximise Σᵢ log p(xᵢ | θ) + log p(θ).

The method is Newton's, with a line search, so it has no rate to tune and the units do not matter. `fit` first tries
L-BFGS, whose steps need no Hessian, and keeps its result if Newton's method confirms it as a maximum.
`log_density(params, x)` gives a value for each row and `log_prior(params)` a scalar; they get
params and data in float64. The metrics "log_likelihood" and "log_posterior" are per row.

>>> def poisson(log_rate, x):
...     return torch.distributions.Poisson(log_rate.exp()).log_prob(x)
>>> round(float(fit(random.key(0), torch.tensor([2.0, 3.0, 7.0]), poisson, 0.0).exp()), 6)
4.0
"""

import contextlib
import math
from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor

from fnunsup import _checks, _describe, random, tree
from fnunsup._sizes import check_room
from fnunsup.data import as_tensors
from fnunsup.models._shared import lbfgs
from fnunsup.models._shared.restarts import all_restarts, best_of, refuse_transforms, warn_caller
from fnunsup.random import Key
from fnunsup.stats.densities import LogDensity, derivatives, flat, in_float64, log_densities
from fnunsup.train.backends import turns
from fnunsup.train.engine import failures
from fnunsup.train.engine.step import on_device_of, run_keys
from fnunsup.train.protocol import Algorithm, Info, State
from fnunsup.train.results.runs import Run, Runs
from fnunsup.train.stopping import plateau
from fnunsup.tree import Tree

LogPrior: TypeAlias = Callable[[Tree], Tensor]
_Terms: TypeAlias = Callable[[Tensor], Tensor]

_PROBES = 13  # enough to find a step length to a factor of 2, from 2⁻⁶³ to 2³
_ROUNDS = 3  # of L-BFGS
_ROUNDING = 16 * torch.finfo(torch.float64).eps


def algorithm(log_density: LogDensity, init: Any, *, log_prior: LogPrior | None = None) -> Algorithm:
    """Newton's method on all rows.

    Args:
        log_density: A function `(params, x)` that gives the log-density of each row.
        init: Where to start: a tree of numbers or arrays, or a function `(key, x)` that gives one.
        log_prior: A function of the params that gives one number, for MAP.

    >>> import fnunsup as fu
    >>> newton = algorithm(lambda mean, x: -((x - mean) ** 2), 0.0)
    >>> round(float(fu.fit(fu.random.key(0), newton, torch.tensor([1.0, 5.0]), steps=2, progress=False).params), 6)
    3.0
    """

    def start(key: Key, data: Tree, params: Tree = None) -> State:
        params = _start(init, key, in_float64(data)) if params is None else in_float64(params, key.device)
        _check_size(sum(leaf.numel() for leaf in tree.leaves(params)), tree.rows(data), key.device)
        rows = key.new_empty(tree.rows(data), 0)  # a shape, so that `step` can check it without reading a value
        carry = {"count": torch.zeros_like(key), "rows": rows}
        with _unvalidated():
            total = _terms(log_density, log_prior, params, in_float64(data)).sum().detach()
        # No step can leave a start whose density is not finite. Putting that value in the carry marks the run failed.
        return State(params, carry | {"log_density": total} if _checks.anywhere(~total.isfinite()) else carry)

    def step(key: Key, state: State, batch: Tree) -> tuple[State, Info]:
        rows, carry = tree.rows(batch), state.carry
        _checks.all_rows(rows, len(carry["rows"]), "use fu.descend")
        vector, rebuild = flat(state.params)
        x = in_float64(batch)
        with _unvalidated():
            new, terms = _newton_step(
                lambda v: _terms(log_density, log_prior, rebuild(v), x), vector, rows + 1, carry["count"]
            )
        info = {"log_likelihood": terms[:-1].mean()} | ({"log_posterior": terms.sum() / rows} if log_prior else {})
        return State(rebuild(new), {**carry, "count": carry["count"] + 1}), info

    def evaluate(params: Tree, key: Key, x: Tree) -> Info:
        with _unvalidated():
            return {"log_likelihood": log_densities(log_density, params, in_float64(x))}

    return Algorithm(start, step, evaluate, _describe.call("likelihood", log_density, log_prior=log_prior))


def fit(
    key: Key,
    x: Tree,
    log_density: LogDensity,
    init: Any,
    *,
    log_prior: LogPrior | None = None,
    restarts: int | None = None,
    steps: int = 500,
) -> Tree:
    """The best params of all restarts, shaped like `init`, in float64. It warns unless they are at a maximum.

    Args:
        x: The data, an array or a tree of arrays with a row for each example.
        log_density, init, log_prior: As in `algorithm`.
        restarts: Restarts differ only if `init` is a function of a key. Then there are 4 by default, and otherwise 1.
        steps: The most steps of a run.

    >>> x, prior = torch.tensor([1.0, 5.0]), lambda mean: -(mean**2)
    >>> round(float(fit(random.key(0), x, lambda mean, x: -((x - mean) ** 2), 0.0, log_prior=prior)), 6)
    2.0
    """
    x = tree.map(Tensor.detach, in_float64(as_tensors(x, "x")))
    restarts = (4 if callable(init) else 1) if restarts is None else _checks.count("restarts", restarts)
    if restarts > 1 and not callable(init):
        raise ValueError("`restarts` would all start at `init`; make it a function (key, x) that draws a start")
    refuse_transforms((key, x))
    seeds = random.split(on_device_of(key, x), restarts)
    example, *others = (_start(init, run_keys(random.key(seed)).init, x) for seed in seeds)  # as in `all_restarts`
    log_densities(log_density, example, x)  # once with validation, which refuses data outside the support
    vector, rebuild = flat(example)

    def terms(vector: Tensor) -> Tensor:
        with _unvalidated():
            return _terms(log_density, log_prior, rebuild(vector), x)

    def total(params: Tree) -> Tensor:
        return log_densities(log_density, params, x).double().sum() + _prior(log_prior, params, vector)[0]

    _check_size(len(vector), tree.rows(x), vector.device)
    steps = _checks.count("steps", steps)
    with contextlib.suppress(_Irregular, *failures.ERRORS):  # Newton's method then copes, or says what is wrong
        with _unvalidated():
            starts = (flat(start)[0] for start in (example, *others))
            maxima = [_regular_maximum(lambda v: total(rebuild(v)), start, tree.rows(x), steps) for start in starts]
        return max(map(rebuild, maxima), key=total)

    # A step tries one parameter alone, in turn, so progress has ended only when each has had its turn.
    metric = "log_posterior" if log_prior else "log_likelihood"
    stop = plateau(metric, "max", tol=1e-14, relative=True, patience=min(len(vector), 16) + 2)
    method = algorithm(log_density, init, log_prior=log_prior)
    runs = all_restarts(key, method, x, restarts=restarts, steps=steps, stop=stop)
    if all(run.status == "diverged" for run in runs):
        where = "where the search went" if any(run.record["steps_taken"] for run in runs) else "at `init`"
        raise ValueError(
            f"the log-density is not finite {where}; start from params under which every row is possible, "
            "for example with an `init(key, x)` that uses the mean and spread of x"
        )
    best = _best_allowed(runs, total)
    if best.status != "converged":
        problem = f"not converged after {steps} steps; raise `steps`, or add a `log_prior` if there is no maximum"
        warn_caller(problem)
    elif not _is_stationary(terms, flat(best.params)[0], tree.rows(x) + 1):
        problem = (
            "stopped where the gradient is not zero: at a kink, at the edge of the support, or on the way to a "
            "maximum at infinity; check the result, start nearer, or add a `log_prior`"
        )
        warn_caller(problem)
    return best.params


class _Irregular(Exception):
    """L-BFGS has not led to a point where the sum is smooth, strictly concave and level."""


@torch.enable_grad()
def _regular_maximum(total: Callable[[Tensor], Tensor], vector: Tensor, rows: int, steps: int) -> Tensor:
    """L-BFGS, and two of Newton's steps with one Hessian. If it ends short, it goes on in that Hessian's coordinates.

    The second step must be far shorter than the first, which it is not at a kink, an edge or on the way to infinity.
    """

    def value_and_gradient(point: Tensor, *, graph: bool = False) -> tuple[float, Tensor]:
        value = total(point.requires_grad_())
        return value.item(), torch.autograd.grad(value, point, create_graph=graph)[0]

    def loss_and_slope(move: Tensor) -> tuple[float, Tensor]:
        value, gradient = value_and_gradient(vector + move @ axes)
        return -value / rows, axes @ gradient / -rows

    vector, axes = vector.detach(), torch.eye(len(vector), dtype=vector.dtype, device=vector.device)
    for _ in range(_ROUNDS):
        move = lbfgs.minimum(loss_and_slope, torch.zeros_like(vector), min(steps, 40 + 5 * len(vector)), tol=1e-10)
        vector = vector + move @ axes
        before, gradient = value_and_gradient(point := vector.clone(), graph=True)
        hessian = torch.stack([torch.autograd.grad(slope, point, retain_graph=True)[0] for slope in gradient])
        curvatures, directions = _spectrum(-hessian)
        if not (curvatures[0] > 1e-10 and hessian.isfinite().all() and math.isfinite(before)):
            break
        axes = (directions / curvatures.sqrt()).T  # along which a length of 1 is a standard error
        first = axes @ gradient.detach()
        after, gradient = value_and_gradient(vector + first @ axes)
        second = axes @ gradient
        settled = second.norm() <= 1e-4 * first.norm() or ((first @ axes).abs() <= 1e-12 * vector.abs()).all()
        if settled and first.norm() < 0.01 and after >= before - 1e-12 * max(abs(before), rows):
            return vector + (first + second) @ axes
        axes = axes * math.sqrt(rows)
    raise _Irregular


def _best_allowed(runs: Runs, validated: Callable[[Tree], Tensor]) -> Run:
    """The best run whose params pass validation, without which a Bernoulli's density is finite even at p = 1.5."""
    refusals = []

    def score(run: Run) -> Tensor | float:
        try:
            return validated(run.params)
        except ValueError as error:
            refusals.append(error)
            return math.nan

    if all(map(math.isnan, runs.scores(score))) and refusals:
        raise ValueError(
            "the search left the params that the distribution allows, as it can if the maximum is at their edge; "
            "use logits for probabilities and logarithms for positive params, or add a `log_prior`"
        ) from refusals[0]
    return best_of(runs, score, "max")


def _start(init: Any, key: Key, x: Tree) -> Tree:
    return in_float64(init(key, x) if callable(init) else init, key.device)


def _check_size(parameters: int, rows: int, device: torch.device) -> None:
    what = f"a step of Newton's method for {parameters:,} parameters on {rows:,} rows"
    check_room(2 * parameters * rows, device, what, "fit a sample of the rows, or use fu.descend")


def _terms(log_density: LogDensity, log_prior: LogPrior | None, params: Tree, x: Tree) -> Tensor:
    """What is summed: the log-density of each row, and last the log-prior."""
    values = log_densities(log_density, params, x).double()
    return torch.cat([values, _prior(log_prior, params, values)])


def _prior(log_prior: LogPrior | None, params: Tree, like: Tensor) -> Tensor:
    prior = like.new_zeros(()) if log_prior is None else log_prior(params)
    if not isinstance(prior, Tensor) or prior.numel() != 1:
        raise ValueError("`log_prior` must give one number, as a tensor; sum it over the parameters")
    return prior.reshape(1)


def _unvalidated() -> contextlib.AbstractContextManager[None]:
    """Let torch.distributions give NaN for a bad parameter, where it would raise for a whole batch."""
    return turns.setting(torch.distributions.Distribution, "_validate_args", False)


def _newton_step(terms: _Terms, vector: Tensor, size: int, count: Tensor) -> tuple[Tensor, Tensor]:
    """The best point along four directions, and the `size` terms at `vector`.

    Newton's direction does most of the work. That of Berndt, Hall, Hall and Hausman (1974) takes the
    curvature from the terms' gradients, which a kink does not hide. The direction that curves upward
    most leaves a saddle. Parameter number `count` alone can move when the others are at an edge.
    No result depends on a branch, so the step batches and traces.
    """
    values, gradient, scores, hessian = derivatives(terms, vector, vector.new_ones(size))
    outer = scores @ scores.T
    newton, upward = _solve(-hessian, gradient)
    curvature = torch.where(hessian.diagonal() == 0, outer.diagonal(), hessian.diagonal().abs())
    turn = torch.arange(len(vector), device=vector.device) == count % len(vector)
    alone = torch.where(turn, gradient / curvature, 0)
    directions = torch.stack([newton, _solve(outer, gradient)[0], upward, alone]).nan_to_num(0, 0, 0)

    # A step that gains from one parameter can throw another so far that its gradient vanishes. So each moves only
    # about as far as its gradient stays similar, except in Newton's step where the sum is concave.
    reach = (outer.diagonal() * size).sqrt() / hessian.diagonal().abs()
    excess = (2 * directions.abs() / reach).nan_to_num(0, 0, 0).amax(1).clamp(min=1)
    excess = torch.cat([torch.where((upward == 0).all(), 1, excess[:1]), excess[1:]])
    directions = directions / excess[:, None]

    noise = _ROUNDING * values.abs().sum()
    points, gains = torch.func.vmap(lambda d: _line_search(terms, vector, values, d, gradient @ d, noise))(directions)
    # Within rounding Newton's point wins, for it goes on converging after the sum has stopped changing.
    gains = torch.cat([gains[:1] + 4 * noise, gains[1:]])
    return points.index_select(0, gains.argmax()[None])[0], values


def _line_search(
    terms: _Terms, vector: Tensor, values: Tensor, direction: Tensor, slope: Tensor, noise: Tensor
) -> tuple[Tensor, Tensor]:
    """The point at the longest length 2ᵏ that gains a good share of what the slope promises, and that gain.

    The best point on the line would be worse: it can lie far out on a plateau, from which no step returns.
    """
    good, bad, power = torch.full_like(slope, -64), torch.full_like(slope, 4), torch.zeros_like(slope)
    point, gained = vector, torch.zeros_like(slope)
    for _ in range(_PROBES):
        length = power.exp2()
        trial = vector + length * direction
        gain = (terms(trial) - values).sum()
        enough = gain >= 0.3 * length * slope + torch.where(power > 0, noise, -noise)
        passed = enough & gain.isfinite() & trial.isfinite().all()
        point, gained = torch.where(passed, trial, point), torch.where(passed, gain, gained)
        good, bad = torch.where(passed, power, good), torch.where(passed, bad, power)
        # Bisect, but go down from 1 gradually: the gain of a very short step is lost in rounding.
        middle = ((good + bad) / 2).floor()
        power = torch.where(bad > 0, middle, torch.maximum(middle, 2 * bad - 1))
        if _checks.readable() and not _checks.anywhere((bad - good > 1) | (good == -64)):
            break  # the other probes would repeat the best one
    return point, gained


def _solve(matrix: Tensor, gradient: Tensor) -> tuple[Tensor, Tensor]:
    """|matrix|⁻¹·gradient, and the uphill direction of the lowest eigenvalue if that is negative."""
    values, vectors = _spectrum(matrix)
    sizes = values.abs().clamp(min=1e-14)
    slopes = gradient @ vectors
    upward = torch.where(slopes[0] < 0, -1, 1) * (values[0] < -1e-8) * vectors[:, 0] / sizes[0].sqrt()
    return vectors @ (slopes / sizes), upward


def _spectrum(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """The eigenvalues at a unit diagonal, which removes the units, and their directions in the units of `matrix`."""
    scales = matrix.diagonal().abs().sqrt()
    scales = torch.where(scales > 0, scales, 1)
    # NaN would make `eigh` raise for every run.
    values, vectors = torch.linalg.eigh((matrix / scales / scales[:, None]).nan_to_num(0, 0, 0))
    return values, vectors / scales[:, None]


def _is_stationary(terms: _Terms, vector: Tensor, size: int) -> bool:
    """Whether the gradient is small beside its sampling error (Rao's score test), or is only rounding."""
    _, gradient, scores, hessian = derivatives(terms, vector, vector.new_ones(size))
    newton = _solve(-hessian, gradient)[0]
    settled = (newton.abs() <= 1e-10 * vector.abs()).all() and (hessian.diagonal() < 0).all()
    return bool(settled or gradient @ _solve(scores @ scores.T, gradient)[0] < 0.05)
