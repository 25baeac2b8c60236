"""The result of `fit`."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fnunsup.train.configs import Config
from fnunsup.train.protocol import Info, State
from fnunsup.train.stopping import check_metric
from fnunsup.tree import Tree


@dataclass(frozen=True, eq=False, repr=False)
class Run:
    """One trained model. `status` is "finished", "converged", "diverged", or in a checkpoint "unfinished".

    `history` has each training metric at every step taken, and `evals` each held-out metric at
    `eval_steps`. A diverged run holds its last finite state.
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
    def metrics(self) -> list[str]:
        return [*self.history, *self.evals]

    @property
    def eval_steps(self) -> Tensor:
        """The number of steps taken at each entry of `evals`."""
        return self._reading_steps()[: min(map(len, self.evals.values()), default=0)]

    def curve(self, metric: str) -> tuple[Tensor, Tensor]:
        """The steps at which `metric` was read, and the readings.

        A training metric is read as its mean over the last `every` steps.
        """
        check_metric("metric", metric, self.metrics)
        if metric in self.evals:
            return self.eval_steps, self.evals[metric]
        values, every, steps = self.history[metric].double(), self.record["every"], self._reading_steps()
        whole = len(values) // every
        means = torch.cat([values[: whole * every].view(whole, every).mean(1), values[-every:].mean(0, keepdim=True)])
        return steps, means[: len(steps)]

    def final(self, metric: str) -> float:
        """The last reading of `metric`, or NaN if the run diverged or has none yet."""
        readings = self.curve(metric)[1]
        return math.nan if self.status == "diverged" or not len(readings) else float(readings[-1])

    def _reading_steps(self) -> Tensor:
        taken, every = self.record["steps_taken"], self.record["every"]
        return torch.arange(every, taken + every, every).clamp(max=taken)

    def __repr__(self) -> str:
        finals = "".join(f", {name}={self.final(name):.5g}" for name in self.metrics if self.status != "diverged")
        return f"Run({self.config}, {self.status} after {self.record['steps_taken']} steps{finals})"
