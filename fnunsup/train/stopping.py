"""When to stop a run, and which of its evaluations is the best."""

from collections.abc import Collection
from typing import NamedTuple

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


def sign(mode: str) -> int:
    """The factor that turns a metric into a cost, for which lower is better."""
    _checks.choice("mode", mode, ("min", "max"))
    return 1 if mode == "min" else -1


def check_metric(argument: str, metric: str, known: Collection[str]) -> None:
    if metric not in known:
        needs_held_out = str(metric).startswith("val/") and not any(name.startswith("val/") for name in known)
        remedy = "pass `held_out` to get 'val/' metrics, or use" if needs_held_out else "use"
        raise ValueError(f"`{argument}` names the unknown metric {metric!r}; {remedy} one of {list(known)}")
