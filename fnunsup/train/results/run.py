"""The result of `fit`."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fnunsup.train.engine.configs import Config
from fnunsup.train.engine.failures import Failure, window_mean
from fnunsup.train.protocol import Info, State
from fnunsup.train.stopping import check_metric, sign
from fnunsup.tree import Tree


@dataclass(frozen=True, eq=False, repr=False)
class Run:
    """One trained model. `status` is "finished", "converged", "pruned", "diverged" or, if interrupted, "unfinished".

    `history` has each training metric at every step taken, and `evals` each held-out metric at
    `eval_steps`. A diverged run holds its last finite state, and a pruned one all of these up to the step at
    which it was pruned.
    """

    state: State
    best_params: Tree
    history: Info
    evals: Info
    status: str
    config: Config
    record: dict[str, Any]

    @property
    def params(self) -> Tree:
        return self.state.params

    @property
    def failure(self) -> Failure | None:
        """For a diverged run, the step and what went wrong first in it: the loss, a gradient or a leaf."""
        if self.status != "diverged":
            return None
        known = self.record.get("failure")  # which files of format 1 lack
        return Failure(**known) if known else Failure(self.record["steps_taken"], "a leaf or a metric was not finite")

    @property
    def metrics(self) -> list[str]:
        return [*self.history, *self.evals]

    @property
    def eval_steps(self) -> Tensor:
        """The number of steps taken at each entry of `evals`."""
        return self._evaluation_steps()[: min(map(len, self.evals.values()), default=0)]

    def curve(self, metric: str) -> tuple[Tensor, Tensor]:
        """The steps at which `metric` was evaluated, and its values there.

        For a training metric that is its mean over the last `every` steps.
        """
        if self.status == "diverged" and not self.metrics:  # its first step raised
            return torch.zeros(0, dtype=torch.int64), torch.zeros(0, dtype=torch.float64)
        check_metric("metric", metric, self.metrics)
        if metric in self.evals:
            return self.eval_steps, self.evals[metric]
        values, every, steps = self.history[metric], self.record["every"], self._evaluation_steps()
        whole = len(values) // every
        windows = values[: whole * every].view(whole, every), values[None, -every:]
        means = torch.cat([window_mean(self.history, window, 1) for window in windows])
        return steps, means[: len(steps)]

    def final(self, metric: str) -> float:
        """The last value of `metric`, or NaN if the run diverged or has none yet."""
        values = self.curve(metric)[1]
        return math.nan if self.status == "diverged" or not len(values) else float(values[-1])

    def kept(self, metric: str) -> float:
        """The value of `metric` that describes `best_params`, or without `keep_best` the `final` one."""
        if not self.record.get("keep_best"):
            return self.final(metric)
        watched, mode = self.record["keep_best"]
        values, costs = self.curve(metric)[1], sign(mode) * self.curve(watched)[1]
        if self.best_params is None or not len(costs):
            return math.nan
        best = int(torch.where(costs.isfinite(), costs, math.inf).argmin())
        if self.record["every"] == 1:  # one step's training metric describes the params from before that step
            best += (metric in self.history) - (watched in self.history)
            best = min(best, len(values) - 1)
        return float(values[best]) if 0 <= best < len(values) else math.nan

    def _evaluation_steps(self) -> Tensor:
        taken, every = self.record["steps_taken"], self.record["every"]
        return torch.arange(every, taken + every, every).clamp(max=taken)

    def __repr__(self) -> str:
        finals = "".join(f", {name}={self.final(name):.5g}" for name in self.metrics if self.status != "diverged")
        cause = f": {self.failure.cause}" if self.failure else ""
        return f"Run({self.config}, {self.status} after {self.record['steps_taken']} steps{finals}{cause})"
