"""What has been measured for runs that train together, and how each one ended."""

import torch
from torch import Tensor

from fnunsup import tree
from fnunsup.train.options import Options
from fnunsup.train.protocol import Info
from fnunsup.train.stopping import sign
from fnunsup.tree import Tree


class Ledger:
    """Tensors have an axis of all the runs; the `runs` argument of a method says which rows it is given."""

    def __init__(self, options: Options, metrics: Info, held_out_metrics: Info, params: Tree) -> None:
        count, steps = tree.rows(params), options.steps
        device = tree.leaves(params)[0].device
        self.options = options
        self.history = {name: x.new_empty(steps, count) for name, x in metrics.items()}
        readings = -(-steps // options.interval)
        self.evals = {name: x.new_empty(readings, count) for name, x in held_out_metrics.items()}
        self.best_params = tree.map(torch.clone, params) if options.keep_best else None
        self.best_cost = torch.full((count,), torch.inf, dtype=torch.float64, device=device)
        self.plateau_cost = self.best_cost.clone()
        self.stale = torch.zeros(count, dtype=torch.int64, device=device)
        self.readings = torch.zeros_like(self.stale)

    def add_step(self, step: int, runs: Tensor, info: Info) -> None:
        for name, values in info.items():
            self.history[name][step, runs] = values

    def add_reading(self, steps: int, runs: Tensor, evals: Info, params: Tree, seats: Tensor) -> Tensor:
        """Note the reading after `steps` steps, and say which of `runs` have converged.

        `seats` says where each of them is in `params`.
        """
        options = self.options
        for name, values in evals.items():
            self.evals[name][(steps - 1) // options.interval, runs] = values
        self.readings[runs] += 1

        def read(metric: str) -> Tensor:
            if metric in evals:
                return evals[metric]
            return self.history[metric][max(0, steps - options.interval) : steps, runs].double().mean(0)

        if options.keep_best:
            cost = sign(options.keep_best[1]) * read(options.keep_best[0])
            better = cost < self.best_cost[runs]
            self.best_cost[runs[better]] = cost[better]
            tree.map(lambda best, new: best.index_copy_(0, runs[better], new[seats[better]]), self.best_params, params)
        if options.stop is None or steps % options.interval:
            return torch.zeros_like(runs, dtype=torch.bool)
        self.plateau_cost[runs], self.stale[runs] = options.stop.update(
            self.plateau_cost[runs], self.stale[runs], read(options.stop.metric), steps
        )
        return self.stale[runs] >= options.stop.patience

    def of_run(self, run: int, steps: int) -> tuple[Info, Info, Tree]:
        """The history, held-out readings and best params of a run that has taken `steps` steps."""
        readings = int(self.readings[run])
        history = {name: x[:steps, run].clone() for name, x in self.history.items()}
        evals = {name: x[:readings, run].clone() for name, x in self.evals.items()}
        return history, evals, tree.map(lambda x: x[run].clone(), self.best_params) if self.options.keep_best else None
