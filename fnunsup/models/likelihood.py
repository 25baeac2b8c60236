"""Maximum likelihood and MAP for any log-density: the params that maximise Σᵢ log p(xᵢ | θ) + log p(θ).

The method is Newton's, with a line search, so it has no rate to tune and the units do not matter.
`log_density(params, x)` gives a value for each row and `log_prior(params)` a scalar; they get
params and data in float64. The metrics "log_likelihood" and "log_posterior" are per row.
"""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, TypeAlias

import torch
from torch import Tensor

from fnunsup import _checks, _describe, random, tree
from fnunsup._sizes import check_room
from fnunsup.data import as_tensors
from fnunsup.models import _likelihood_newton as newton
from fnunsup.models._shared.restarts import all_restarts, warn_caller
from fnunsup.random import Key
from fnunsup.stats.densities import LogDensity, flat, in_float64, log_densities
from fnunsup.train.backends import turns
from fnunsup.train.engine.step import on_device_of
from fnunsup.train.protocol import Algorithm, Info, State
from fnunsup.train.results.runs import Run, Runs
from fnunsup.train.stopping import plateau
from fnunsup.tree import Tree

LogPrior: TypeAlias = Callable[[Tree], Tensor]


def algorithm(log_density: LogDensity, init: Any, *, log_prior: LogPrior | None = None) -> Algorithm:
    """Newton's method on all rows, from `init`: a tree of numbers or arrays, or a function `(key, x)` giving one."""

    def start(key: Key, data: Tree, params: Tree = None) -> State:
        params = _start(init, key, in_float64(data)) if params is None else in_float64(params, key.device)
        size = sum(leaf.numel() for leaf in tree.leaves(params))
        what = f"a step of Newton's method for {size:,} parameters on {tree.rows(data):,} rows"
        check_room(2 * size * tree.rows(data), key.device, what, "fit a sample of the rows, or use fu.descend")
        rows = key.new_empty(tree.rows(data), 0)  # a shape, so that `step` can check it without reading a value
        carry = {"count": torch.zeros_like(key), "rows": rows}
        with _unvalidated():
            total = _terms(log_density, log_prior, params, in_float64(data)).sum().detach()
        # No step leaves an impossible start, or goes to one. With this in its state, such a run diverges.
        return State(params, carry | {"log_density": total} if _checks.anywhere(~total.isfinite()) else carry)

    def step(key: Key, state: State, batch: Tree) -> tuple[State, Info]:
        rows, carry = tree.rows(batch), state.carry
        _checks.all_rows(rows, len(carry["rows"]), "use fu.descend")
        vector, rebuild = flat(state.params)
        x = in_float64(batch)
        with _unvalidated():
            new, terms = newton.step(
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

    Restarts differ only if `init` is a function of a key; then there are 4 by default.
    """
    x = tree.map(Tensor.detach, in_float64(as_tensors(x, "x")))
    restarts = (4 if callable(init) else 1) if restarts is None else _checks.count("restarts", restarts)
    if restarts > 1 and not callable(init):
        raise ValueError("`restarts` would all start at `init`; make it a function (key, x) that draws a start")
    example = _start(init, random.split(on_device_of(key, x))[0], x)
    log_densities(log_density, example, x)  # once with validation, which refuses data outside the support
    vector, rebuild = flat(example)

    def terms(vector: Tensor) -> Tensor:
        with _unvalidated():
            return _terms(log_density, log_prior, rebuild(vector), x)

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
    best = _best_allowed(runs, lambda params: _terms(log_density, log_prior, params, x).sum())
    if best.status != "converged":
        problem = f"not converged after {steps} steps; raise `steps`, or add a `log_prior` if there is no maximum"
        warn_caller(problem)
    elif not newton.is_stationary(terms, flat(best.params)[0], tree.rows(x) + 1):
        problem = (
            "stopped where the gradient is not zero: at a kink, at the edge of the support, or on the way to a "
            "maximum at infinity; check the result, start nearer, or add a `log_prior`"
        )
        warn_caller(problem)
    return best.params


def _best_allowed(runs: Runs, validated: Callable[[Tree], Tensor]) -> Run:
    """Without validation a density can be finite where it has no meaning, as a Bernoulli's is at p = 1.5."""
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
    return runs.best(score, "max")


def _start(init: Any, key: Key, x: Tree) -> Tree:
    return in_float64(init(key, x) if callable(init) else init, key.device)


def _terms(log_density: LogDensity, log_prior: LogPrior | None, params: Tree, x: Tree) -> Tensor:
    """What is summed: the log-density of each row, and last the log-prior."""
    values = log_densities(log_density, params, x).double()
    prior = values.new_zeros(()) if log_prior is None else log_prior(params)
    if not isinstance(prior, Tensor) or prior.numel() != 1:
        raise ValueError("`log_prior` must give one number, as a tensor; sum it over the parameters")
    return torch.cat([values, prior.reshape(1)])


def _unvalidated() -> AbstractContextManager[None]:
    """Let torch.distributions give NaN for a bad parameter, where it would raise for a whole batch."""
    return turns.setting(torch.distributions.Distribution, "_validate_args", False)
