"""Runs that train as one batched program, each of which can end on its own."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from time import monotonic

import torch
from torch import Tensor

from fnunsup import _collectives, tree
from fnunsup.train.backends import cpu, cuda, programs
from fnunsup.train.backends.programs import Program, Stack, all_finite
from fnunsup.train.engine import failures
from fnunsup.train.engine.batches import batches_ahead
from fnunsup.train.engine.family import Family, Seats
from fnunsup.train.engine.inputs import Inputs, grouped, identity, pool
from fnunsup.train.engine.ledger import Ledger, Series, Standing
from fnunsup.train.engine.options import Options
from fnunsup.train.protocol import Info, State

_LONGEST, _SECONDS = 1000, 1.0  # of a stretch of steps
_INDICES, _CUDA_INDICES = 1 << 19, 1 << 23  # of batch rows, worked out at once
_PIECES = 4  # of that size in a stretch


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
        shard: _collectives.Axis | None = None,
        control: tuple[dict[str, Tensor], State] | None = None,
    ) -> None:
        """`control` is a grid point and a state that are known to work. An error that they meet too is no run's own."""
        self.family, self.options = family, options
        self.ledger = Ledger(options, *metrics, states)
        self.steps = 0
        self.data, windows = pool([own.data for own in inputs])
        windows = tree.map(lambda x: x.to(seats.keys.init.device), windows)  # shared batches stay on the host
        self.held_out = [own.held_out for own in inputs]
        self.size = options.batch_size or tree.rows(inputs[0].data)
        self._all_runs = seats, windows
        self.seats, self.windows, self.states = seats, windows, states
        self.live = self.seat_of_live = self._owners = torch.arange(len(inputs), device=windows.rows.device)
        self._seated = self.live  # the run that is in each seat: its owner, or one that stands in
        self._step = functools.partial(family.step, size=self.size, shuffle=options.batch_size is not None)
        self._shard, self._control = shard, control
        self._program: Program | None = None
        # A compiled or captured program has one shape, and takes many steps at once.
        self.traced = bool(options.compile) or (self.live.is_cuda and not shard)
        self._stride = 1
        self._ahead: tuple[int, Tensor] | None = None  # a step, and the batches from there on
        self._settle()

    @property
    def done(self) -> bool:
        return self.steps >= self.options.steps or not len(self.live)

    @property
    def _stack(self) -> Stack:
        return Stack(self.seats, self.states, self.windows)

    def advance(self) -> Tensor | None:
        """One or more steps of every live run, up to a reading or a save. It gives the runs that were read."""
        options = self.options
        marks = [options.interval, *([options.save_interval] if options.checkpoint else [])]
        steps = min(self._stride, options.steps - self.steps, *(mark - self.steps % mark for mark in marks))
        batches = self._batches(steps)
        steps = len(batches)
        stride, self._stride = self._stride, 1  # after a failure, short stretches close in on it
        try:
            with self._stepping():
                self._program = self._program or self._choose_program(batches[0])
                started = monotonic()
                states, history, finite = self._program(self._stack, self.steps, batches)
        except failures.ERRORS as error:
            # One run's values, such as a singular matrix, make an operation raise for the whole batch.
            if steps == 1:
                self._fail_alone(error, "the step", functools.partial(self._step_again, self.family, batches))
            return None
        if not (sound := bool(finite.all())) and steps > 1:
            return None
        steps = len(finite)
        history = {name: x.index_select(1, self.seat_of_live) for name, x in history.items()}
        self.ledger.add_steps(self.steps, self.live, history)
        if self.ledger.keeps_before_step:
            self.ledger.keep_best(self.steps + 1, self.live, self.states.params, self.seat_of_live)
        if sound:
            self.states, self._stride = states, self._next_stride(stride, steps, monotonic() - started)
        else:
            failed = ~finite[0, self.seat_of_live]
            info, seats = {name: x[0, failed] for name, x in history.items()}, self.seat_of_live[failed]
            self.fail(self._diagnose(seats, batches, info, states), then=states)
        self.steps += steps
        self._settle()
        return self._read() if len(self.live) and self.steps % options.interval == 0 else None

    def close(self) -> Tensor | None:
        """Finish the live runs, with a last reading if they are between two. It gives the runs that were read."""
        read = self._read() if len(self.live) and self.steps % self.options.interval else None
        self._end(torch.ones_like(self.live, dtype=torch.bool), "finished")
        return read

    def fail(self, causes: dict[int, str], then: State | None = None) -> None:
        """End as diverged the runs in the seats that `causes` has."""
        seated = dict(zip(self.seat_of_live.tolist(), self.live.tolist(), strict=True))
        self.ledger.failures |= {seated[seat]: failures.Failure(self.steps, cause) for seat, cause in causes.items()}
        self._end(self.live.new_tensor([seat in causes for seat in seated], dtype=torch.bool), "diverged", then)

    def run_as_python(self) -> None:
        """From here on, neither compile nor replay the step."""
        self.traced, self._program, self._stride = False, None, 1

    def standing(self) -> Standing:
        """With the live runs as they were after their last whole step, wherever an exception has cut in since."""
        steps, runs, states, seats = self._settled
        going = self.ledger.runs_that_are("unfinished")[runs]
        self.ledger.set(runs[going], "unfinished", steps, states, seats[going])
        return self.ledger.standing

    def restore(self, series: Series, standing: Standing) -> None:
        self.ledger.restore(series, standing)
        self.steps = int(standing.steps.max())
        self.live = self.ledger.runs_that_are("unfinished").nonzero()[:, 0]
        self._seat(self.ledger.standing.states, self.live)
        self._settle()

    def _settle(self) -> None:
        self._settled = self.steps, self.live, self.states, self.seat_of_live

    def _read(self) -> Tensor:
        evals = None
        while evals is None:
            try:
                evals = tree.take(self._evaluate(self._stack, range(len(self._owners))), self.seat_of_live)
            except failures.ERRORS as error:
                self._fail_alone(error, "`evaluate`", self._evaluate)
                if not len(self.live):
                    return self.live
        if (losses := failures.losses(evals)) and not (finite := all_finite(losses)).all():
            causes = failures.causes({}, tree.take(losses, ~finite), ())
            self.fail(dict(zip(self.seat_of_live[~finite].tolist(), causes, strict=True)))
            evals = tree.take(evals, finite)
        read = self.live
        converged = self.ledger.add_reading(self.steps, read, evals, self.states.params, self.seat_of_live)
        if converged.any():
            self._end(converged, "converged")
        return read

    def _evaluate(self, stack: Stack, chosen: Sequence[int]) -> Info:
        """Held-out metrics by seat, for the `chosen` ones, in one call for each distinct held-out set."""
        evals = {name: x.new_empty(len(self._owners)) for name, x in self.ledger.series.evals.items()}
        held_out = [self.held_out[run] for run in self._seated.tolist()] if evals else []
        for group in grouped(chosen if evals else (), lambda seat: identity(held_out[seat])):
            seats, params = tree.take((stack.seats, stack.states.params), torch.tensor(group))
            for name, values in self.family.evaluate(seats, params, held_out[group[0]], size=self.size).items():
                evals[name][group] = values
        return evals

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
        self._owners = (~self.ledger.runs_that_are("converged") | self.traced).nonzero()[:, 0]
        self.seat_of_live = torch.searchsorted(self._owners, self.live)
        source = torch.zeros_like(self._owners)
        source[self.seat_of_live] = torch.arange(len(self.live), device=source.device)
        self.states = tree.map(lambda x: x[positions[source]].contiguous(), states)
        self._seated = self.live[source]
        self.seats, self.windows = tree.take(self._all_runs, self._seated)
        self._ahead = None

    def _batches(self, steps: int) -> Tensor:
        """The rows of each seat in the next `steps` steps, or in fewer of them."""
        seats, part = len(self._owners), self._shard.rows if self._shard else range(self.size)
        if self.options.batch_size is None:
            return self.live.new_empty(steps, seats, 0)
        # Piece by piece, since working them out takes ten times their room.
        most = max(1, (_CUDA_INDICES if self.live.is_cuda else _INDICES) // (seats * len(part)))
        steps = min(steps, _PIECES * most)
        pieces = [self._ahead[1][self.steps - self._ahead[0] :]] if self._ahead else []
        while (known := self.steps + sum(map(len, pieces))) < self.steps + steps:
            upcoming = range(known, min(known + most, known + _LONGEST, self.options.steps))
            pieces.append(batches_ahead(self.seats.keys.batches, self.windows.rows, upcoming, self.size, part))
        self._ahead = self.steps, torch.cat(pieces) if len(pieces) > 1 else pieces[0]
        return self._ahead[1][:steps]

    def _choose_program(self, index: Tensor) -> Program:
        stack = self._stack
        if not self.traced:
            return programs.eager(self._step, self.data)
        if not self.live.is_cuda:
            return programs.compiled(self._step, stack, self.data, index)
        with torch.cuda.device(self.live.device):
            return programs.replayed(
                self._step, stack, self.data, index, compile=self.options.compile, capture=cuda.capture
            )

    def _next_stride(self, stride: int, steps: int, seconds: float) -> int:
        """On a CPU, few enough steps that the bar moves and Ctrl-C is heard. Their number changes no result."""
        if not self.traced:
            return 1
        most = _LONGEST if self.live.is_cuda else min(_LONGEST, 1 + int(_SECONDS * steps / (seconds + 1e-9)))
        return min(most, 4 * stride)

    @contextlib.contextmanager
    def _stepping(self) -> Iterator[None]:
        with cuda.exact_kernels() if self.live.is_cuda else cpu.fast_products(), _collectives.bound(self._shard):
            yield

    def _step_again(self, family: Family, batches: Tensor, stack: Stack, seats: Sequence[int]) -> Info:
        """The metrics of the next step of some seats, taken eagerly and then forgotten."""
        chosen = self.live.new_tensor(seats)
        stack = tree.take(stack, chosen)
        step = functools.partial(family.step, **self._step.keywords)
        with self._stepping():
            return tree.take(programs.eager(step, self.data)(stack, self.steps, batches[:, chosen]).history, 0)

    def _diagnose(self, seats: Tensor, batches: Tensor, info: Info, states: State) -> dict[int, str]:
        """Why the step that gave `info` and `states` failed in `seats`. Training does not keep the gradients."""
        stages: Info = {}
        with contextlib.suppress(*failures.ERRORS):  # a check that the compiled step leaves out
            stages = self._step_again(self.family.wrapped(failures.diagnosing), batches, self._stack, seats.tolist())
        return dict(zip(seats.tolist(), failures.causes(stages, info, tree.take(states, seats)), strict=True))

    def _fail_alone(self, error: Exception, where: str, attempt: Callable[[Stack, Sequence[int]], object]) -> None:
        """End the runs for which `attempt(stack, seats)` raises because of their own values, or else raise `error`."""
        if not (self._control or failures.is_numerical(error)):
            raise error
        if not (errors := failures.culprits(functools.partial(attempt, self._stack), self.seat_of_live.tolist())):
            raise error
        if self._control and (doubtful := [seat for seat, own in errors.items() if not failures.is_numerical(own)]):
            # The same rows and noise with sound values: a bad label, or a fault of the machine, raises again.
            grid, states = tree.map(lambda x: x.expand(len(self._owners), *x.shape), self._control)
            if failures.culprits(
                functools.partial(attempt, Stack(self.seats._replace(grid=grid), states, self.windows)), doubtful
            ):
                raise error
        self.fail({seat: failures.raised(where, own) for seat, own in errors.items()})
