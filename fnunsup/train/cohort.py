"""Runs that train as one batched program, each of which can end on its own."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fnunsup import tree
from fnunsup.train import compilation, cpu
from fnunsup.train.family import Family, Seats
from fnunsup.train.inputs import Inputs, grouped, identity, pool
from fnunsup.train.ledger import Ledger, Series, Standing
from fnunsup.train.options import Options
from fnunsup.train.protocol import Info, State
from fnunsup.tree import Tree


class Cohort:
    """The runs sit in the seats of stacked tensors.

    When one ends, its state is set aside and a copy of a live run takes its seat. The shapes of the
    program stay the same, no NaN stays in it, and the other runs compute the very same bits. Only an
    eager cohort gives up the seats of converged runs, to save their time.
    """

    def __init__(
        self,
        family: Family,
        seats: Seats,
        states: State,
        inputs: Sequence[Inputs],
        options: Options,
        metrics: tuple[Info, Info],
    ) -> None:
        self.family, self.options = family, options
        self.ledger = Ledger(options, *metrics, states)
        self.steps = 0
        self.data, windows = pool([own.data for own in inputs])
        self.held_out = [own.held_out for own in inputs]
        self.size = options.batch_size or tree.rows(inputs[0].data)
        self._all_runs = seats, windows
        self.seats, self.windows, self.states = seats, windows, states
        self.live = self.seat_of_live = self._owners = torch.arange(len(inputs), device=windows.rows.device)
        self._eager = functools.partial(family.step, size=self.size, shuffle=options.batch_size is not None)
        self._program: Callable[..., Any] | None = None if options.compile else self._eager

    @property
    def done(self) -> bool:
        return self.steps >= self.options.steps or not len(self.live)

    def advance(self) -> Tensor | None:
        """One step of every live run. If a reading is due, it gives the runs that were read."""
        step = torch.full((), self.steps, device=self.live.device)
        arguments = self.seats, self.states, self.windows, step, self.data
        try:
            self._program = self._program or compilation.compiled(self._eager, *arguments)
            with cpu.fast_products():
                states, info, sums = self._program(*arguments)
        except torch.linalg.LinAlgError:
            # One singular matrix makes a factorisation raise for the whole batch.
            failed = torch.tensor([self._raises_alone(seat, step) for seat in self.seat_of_live.tolist()])
            if not failed.any():
                raise
            self._end(failed.to(step.device), "diverged")
            return None
        info = tree.take(info, self.seat_of_live)
        self.ledger.add_step(self.steps, self.live, info)
        if self.ledger.keeps_before_step:
            self.ledger.keep_best(self.steps + 1, self.live, self.states.params, self.seat_of_live)
        if sums.isfinite().all():
            self.states = states
        else:  # a sum may merely have overflowed, so look at the values
            self._end(~_finite((tree.take(states, self.seat_of_live), info)), "diverged", then=states)
        self.steps += 1
        return self._read() if len(self.live) and self.steps % self.options.interval == 0 else None

    def close(self) -> Tensor | None:
        """Finish the live runs, with a last reading if they are between two. It gives the runs that were read."""
        read = self._read() if len(self.live) and self.steps % self.options.interval else None
        self._end(torch.ones_like(self.live, dtype=torch.bool), "finished")
        return read

    def standing(self) -> Standing:
        self.ledger.set(self.live, "unfinished", self.steps, self.states, self.seat_of_live)
        return self.ledger.standing

    def restore(self, series: Series, standing: Standing) -> None:
        self.ledger.restore(series, standing)
        self.steps = int(standing.steps.max())
        self.live = self.ledger.runs_that_are("unfinished").nonzero()[:, 0]
        self._seat(self.ledger.standing.states, self.live)

    def _read(self) -> Tensor:
        evals = self._evaluate()
        if evals and not (finite := _finite(evals)).all():
            self._end(~finite, "diverged")
            evals = tree.take(evals, finite)
        read = self.live
        converged = self.ledger.add_reading(self.steps, read, evals, self.states.params, self.seat_of_live)
        if converged.any():
            self._end(converged, "converged")
        return read

    def _evaluate(self) -> Info:
        """Held-out metrics of the live runs, in one call for each distinct held-out set."""
        evals = {name: x.new_empty(len(self._owners)) for name, x in self.ledger.series.evals.items()}
        held_out = [self.held_out[run] for run in self._owners.tolist()] if evals else []
        for group in grouped(range(len(held_out)), lambda seat: identity(held_out[seat])):
            seats, params = tree.take((self.seats, self.states.params), torch.tensor(group))
            for name, values in self.family.evaluate(seats, params, held_out[group[0]], size=self.size).items():
                evals[name][group] = values
        return tree.take(evals, self.seat_of_live)

    def _end(self, which: Tensor, status: str, then: State | None = None) -> None:
        """End the live runs marked in `which` at their present state. The others go on from `then`, if given."""
        self.ledger.set(self.live[which], status, self.steps, self.states, self.seat_of_live[which])
        self.live = self.live[~which]
        self._seat(self.states if then is None else then, self.seat_of_live[~which])

    def _seat(self, states: State, positions: Tensor) -> None:
        """Seat the live runs, which are at `positions` in `states`. The layout depends on the statuses alone."""
        if not len(self.live):
            self.seat_of_live = positions
            return
        self._owners = (~self.ledger.runs_that_are("converged") | bool(self.options.compile)).nonzero()[:, 0]
        self.seat_of_live = torch.searchsorted(self._owners, self.live)
        source = torch.zeros_like(self._owners)
        source[self.seat_of_live] = torch.arange(len(self.live), device=source.device)
        self.states = tree.map(lambda x: x[positions[source]].contiguous(), states)
        self.seats, self.windows = tree.take(self._all_runs, self.live[source])

    def _raises_alone(self, seat: int, step: Tensor) -> bool:
        try:
            seats, states, windows = tree.take((self.seats, self.states, self.windows), slice(seat, seat + 1))
            self._eager(seats, states, windows, step, self.data)
        except torch.linalg.LinAlgError:
            return True
        return False


def _finite(stacked: Tree) -> Tensor:
    """For each run, whether all its values are finite."""
    return torch.stack([x.isfinite().unsqueeze(-1).flatten(1).all(1) for x in tree.leaves(stacked)]).all(0)
