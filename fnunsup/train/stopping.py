"""When to stop a run, and which of its evaluations is the best."""

import itertools
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from fnunsup import _checks


class Plateau(NamedTuple):
    metric: str
    mode: str
    tol: float
    patience: int
    after: int
    relative: bool

    def update(self, best: Tensor, stale: Tensor, value: Tensor, step: int) -> tuple[Tensor, Tensor]:
        """Each run's best cost so far, and the number of evaluations since that last improved."""
        if step < self.after:
            return best, stale
        cost = sign(self.mode) * value
        # A value that is not finite says nothing of convergence, either way.
        improved = cost.isfinite() & (cost + self.tol * (cost.abs() if self.relative else 1) < best)
        return torch.where(improved, cost, best), torch.where(improved, 0, stale + cost.isfinite())


def plateau(
    metric: str, mode: str, *, tol: float, patience: int = 1, after: int = 0, relative: bool = False
) -> Plateau:
    """A rule for `stop`: a run has converged when `patience` evaluations in a row fail to beat its best by `tol`.

    Args:
        metric: The name of a training or held-out metric. It is evaluated every `every` steps.
        mode: Whether "min" or "max" is better.
        tol: The least improvement that counts.
        patience: The number of evaluations in a row without one.
        after: Evaluations before this step are ignored.
        relative: Take `tol` as a share of the metric, so that the units of the data do not matter.
    """
    sign(mode)
    _checks.within("tol", tol, 0)
    return Plateau(metric, mode, tol, _checks.count("patience", patience), _checks.count("after", after, 0), relative)


class Halving(NamedTuple):
    metric: str
    mode: str
    after: int
    keep: float

    def rungs(self, steps: int) -> list[int]:
        """The steps before `steps` at which settings are pruned."""
        rungs = [self.after]
        for power in itertools.count(1):
            if rungs[-1] >= steps:
                break
            rungs.append(max(rungs[-1] + 1, round(self.after / self.keep**power)))
        return rungs[:-1]

    def survivors(self, scores: Sequence[Sequence[float]]) -> set[int]:
        """Which settings go on, given each one's score for each seed. Of equal ones the first does."""

        def rank(setting: int) -> tuple[int, float]:
            costs = [sign(self.mode) * score for score in scores[setting] if math.isfinite(score)]
            return len(scores[setting]) - len(costs), math.fsum(costs) / max(1, len(costs))

        count = max(1, math.ceil(round(self.keep * len(scores), 9)))
        return set(sorted(range(len(scores)), key=rank)[:count])


def halving(metric: str, mode: str, *, after: int, keep: float = 1 / 3) -> Halving:
    """A rule for the `stop` of a sweep: successive halving over its settings (Jamieson and Talwalkar, 2016).

    At the steps `after`, `after / keep`, `after / keep²` and so on, the settings that still train are ranked by their
    mean over seeds. The best go on as if nothing had happened, and the runs of the others end as "pruned".
    A setting with a seed that has diverged ranks below all those with none.

    Args:
        metric: The name of a training or held-out metric. It is evaluated at each rung, whatever `every` is.
        mode: Whether "min" or "max" is better.
        after: The step of the first rung.
        keep: The share of settings that go on from each rung. Their number is rounded up.

    >>> halving("val/loss", "min", after=30).rungs(steps=2430)
    [30, 90, 270, 810]
    """
    sign(mode)
    _checks.within("keep", keep, 0, 1, open_low=True, open_high=True)
    return Halving(metric, mode, _checks.count("after", after), float(keep))


# A function of the user's is asked `(config, step, metrics)` at each evaluation, and says whether to prune that run.
Stop: TypeAlias = Plateau | Halving | Callable[[dict[str, Any], int, dict[str, float]], object]


def sign(mode: str) -> int:
    """The factor that turns a metric into a cost, for which lower is better."""
    _checks.choice("mode", mode, ("min", "max"))
    return 1 if mode == "min" else -1


def check_metric(argument: str, metric: str, known: Collection[str]) -> None:
    if metric not in known:
        needs_held_out = str(metric).startswith("val/") and not any(name.startswith("val/") for name in known)
        remedy = "pass `held_out` to get 'val/' metrics, or use" if needs_held_out else "use"
        raise ValueError(f"`{argument}` names the unknown metric {metric!r}; {remedy} one of {list(known)}")
