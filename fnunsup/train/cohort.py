"""Runs that train as one batched program, each of which can end on its own."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fnunsup import tree
from fnunsup.train import compilation, cpu
from fnunsup.train.family import Family, Seats
from fnunsup.train.inputs import Inputs, grouped, identity, pool
from fnunsup.train.ledger import Ledger
from fnunsup.train.options import Options
from fnunsup.train.protocol import Info, State
from fnunsup.tree import Tree


class Ending(NamedTuple):
    status: str
    steps: int
    state: State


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
        self.ledger = Ledger(options, *metrics, states.params)
        self.endings: dict[int, Ending] = {}
        self.steps = 0
        self.data, windows = pool([own.data for own in inputs])
        self.held_out = [own.held_out for own in inputs]
        self.size = options.batch_size or tree.rows(inputs[0].data)
        self._all_runs = seats, windows
        self.seats, self.windows, self.states = seats, windows, states
        self.live = self.seat_of_live = torch.arange(len(inputs), device=windows.rows.device)
        self._eager = functools.partial(family.step, size=self.size, shuffle=options.batch_size is not None)
        self._program: Callable[..., Any] | None = None if options.compile else self._eager

    def advance(self) -> None:
        """One step of every live run, and a reading if one is due."""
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
            return
        info = tree.take(info, self.seat_of_live)
        self.ledger.add_step(self.steps, self.live, info)
        if sums.isfinite().all():
            self.states = states
        else:  # a sum may merely have overflowed, so look at the values
            self._end(~_finite((tree.take(states, self.seat_of_live), info)), "diverged", then=states)
        self.steps += 1
        if len(self.live) and (self.steps % self.options.interval == 0 or self.steps == self.options.steps):
            self._read()

    def _read(self) -> None:
        evals = self._evaluate()
        if evals and not (finite := _finite(evals)).all():
            self._end(~finite, "diverged")
            evals = tree.take(evals, finite)
        converged = self.ledger.add_reading(self.steps, self.live, evals, self.states.params, self.seat_of_live)
        if converged.any():
            self._end(converged, "converged")
        if self.steps == self.options.steps:
            self._end(torch.ones_like(self.live, dtype=torch.bool), "finished")

    def _evaluate(self) -> Info:
        """Held-out metrics of the live runs, in one call for each distinct held-out set."""
        evals = {name: x.new_empty(len(self.live)) for name, x in self.ledger.evals.items()}
        held_out = [self.held_out[run] for run in self.live.tolist()] if evals else []
        for group in grouped(range(len(held_out)), lambda i: identity(held_out[i])):
            seats, params = tree.take((self.seats, self.states.params), self.seat_of_live[group])
            for name, values in self.family.evaluate(seats, params, held_out[group[0]], size=self.size).items():
                evals[name][group] = values
        return evals

    def _end(self, which: Tensor, status: str, then: State | None = None) -> None:
        """End the live runs marked in `which` at their present state. The others go on from `then`, if given."""
        for run, seat in zip(self.live[which].tolist(), self.seat_of_live[which].tolist(), strict=True):
            self.endings[run] = Ending(status, self.steps, tree.map(lambda x, i=seat: x[i].clone(), self.states))
        self.live = self.live[~which]
        self.seat(self.states if then is None else then, self.seat_of_live[~which])

    def seat(self, states: State, positions: Tensor) -> None:
        """Seat the live runs, which are at `positions` in `states`. The layout depends on the endings alone."""
        if not len(self.live):
            self.seat_of_live = positions
            return
        given_up = {run for run, end in self.endings.items() if end.status == "converged" and not self.options.compile}
        kept = torch.tensor([run for run in range(len(self.held_out)) if run not in given_up], device=self.live.device)
        self.seat_of_live = torch.searchsorted(kept, self.live)
        source = torch.zeros_like(kept)
        source[self.seat_of_live] = torch.arange(len(self.live), device=kept.device)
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
