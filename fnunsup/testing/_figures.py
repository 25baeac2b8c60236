"""What an algorithm's metrics must do: move one way, and not depend on the origin or units of the data."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from fnunsup import _checks, tree
from fnunsup.testing._trial import Trial
from fnunsup.testing._verdicts import difference, must_run, require_close
from fnunsup.train.results.runs import Runs
from fnunsup.tree import Tree

_FOUR_DIGITS = 2.5e-4
_UNIT = 2.0**-20  # a power of two, so that the data itself loses no digit


def monotone(trial: Trial) -> None:
    for argument, metric, sign in ("rises", trial.rises, 1), ("falls", trial.falls, -1):
        if metric is None:
            continue
        for run, values in zip(trial.runs, _finite_curves(trial.runs, argument, metric), strict=True):
            gains = sign * values.diff()
            if gains.min() < -1e-6 * values.abs().max():
                step = int(gains.argmin())
                raise AssertionError(
                    f"{metric!r} {'fell' if sign > 0 else 'rose'} from {values[step]:.7g} to {values[step + 1]:.7g} "
                    f"after step {step + 1} of the run with {run.config}. EM on all rows cannot do that: see that the "
                    "M-step optimises what the E-step reports, and that the statistics are sums over rows, not means."
                )
            if gains.sum() <= 0:
                raise AssertionError(
                    f"{metric!r} never improved on {values[0]:.7g} in the run with {run.config}. "
                    "See that the step returns the new params, and that the start is not already the answer."
                )


def units(trial: Trial) -> None:
    if trial.offset_free is None and trial.unit_free is None:
        return
    floats = [x.double() for x in tree.leaves(trial.data) if x.is_floating_point()]
    if not floats:
        raise ValueError("`offset_free` and `unit_free` need floating-point `data` to shift and scale")
    spread = max(float(x.std(0, correction=0).mean()) for x in floats)
    offset = 2.0 ** (10 + math.ceil(math.log2(spread or 1)))

    def train(data: Tree) -> Runs:
        return trial.sweep(data=data, held_out=None)

    # All three sets hold the same numbers: those that survive rounding to float32 at the offset.
    shifted = _map_floats(lambda x: (x + offset).float(), trial.data)
    exact = _map_floats(lambda x: x - offset, shifted)
    with must_run(
        "The algorithm fails on the data in float64, which this check compares with. "
        "Give new tensors the dtype of the data, and do not cast to float32."
    ):
        wanted = train(exact)
    if metric := trial.offset_free:
        require_close(
            {metric: _curves(train(shifted), "offset_free", metric, trial.steps)},
            {metric: _finite_curves(wanted, "offset_free", metric, trial.steps)},
            f"Adding {offset:g} to float32 data changes {metric!r} from its float64 value, by run and step. "
            "Centre the data before taking squares or products, and keep statistics in float64.",
            rtol=_FOUR_DIGITS,
        )
    if metric := trial.unit_free:
        got = _curves(train(_map_floats(lambda x: (x * _UNIT).float(), exact)), "unit_free", metric, trial.steps)
        if not _differ_by_units(got, expected := _finite_curves(wanted, "unit_free", metric, trial.steps)):
            raise AssertionError(
                f"Multiplying the data by {_UNIT:.3g} changes the course of {metric!r}, by more than a power of that "
                "factor or an added constant. Make each ridge, epsilon and tolerance relative to the data.\n"
                f"The first run has {_listed(got[0])} in place of {_listed(expected[0])}."
            )


def _differ_by_units(got: Tensor, wanted: Tensor) -> bool:
    """A distance or a variance is multiplied by a power of the unit; a log-density gains a multiple of its log."""
    power = ((got.abs().mean() / wanted.abs().mean()).log() / math.log(_UNIT)).nan_to_num(0, 0, 0).round()
    if not difference(got / _UNIT**power, wanted, rtol=_FOUR_DIGITS):
        return True
    return not difference(got - (got - wanted).mean(), wanted, rtol=_FOUR_DIGITS)


def _curves(runs: Runs, argument: str, metric: str, steps: int | None = None) -> Tensor:
    """`metric` by run and step, with NaN from where a run diverged."""
    _checks.choice(argument, metric, runs[0].history)
    curves = runs.map(lambda run: run.history[metric].double())
    return torch.stack([torch.cat([x, x.new_full(((steps or len(x)) - len(x),), math.nan)]) for x in curves])


def _finite_curves(runs: Runs, argument: str, metric: str, steps: int | None = None) -> Tensor:
    """A NaN in a metric other than the loss ends no run, and would pass every comparison."""
    curves = _curves(runs, argument, metric, steps)
    if not curves.isfinite().all():
        run, step = (~curves.isfinite()).nonzero()[0].tolist()
        raise AssertionError(
            f"{metric!r} is {curves[run, step]} in step {step + 1} of the run with {runs[run].config}, so "
            f"`{argument}` cannot hold. Look for 0 / 0 or the logarithm of 0."
        )
    return curves


def _map_floats(fn: Callable[[Tensor], Tensor], data: Tree) -> Tree:
    return tree.map(lambda x: fn(x.double()) if x.is_floating_point() else x, data)


def _listed(curve: Tensor) -> str:
    return ", ".join(f"{value:.5g}" for value in curve[:4].tolist()) + ", …"
