"""Start every run and try one step, so that mistakes surface before any training."""

import functools
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import torch

from fnunsup import tree
from fnunsup.train.backends import hints
from fnunsup.train.engine import failures, purity, python_state
from fnunsup.train.engine.configs import Config, grid_tensor
from fnunsup.train.engine.family import GLOBAL_RANDOMNESS, Family, Seats, Trial, keyed
from fnunsup.train.engine.inputs import Inputs, grouped, identity, pool
from fnunsup.train.engine.options import Options
from fnunsup.train.engine.step import check_batch_size, on_device_of, watched
from fnunsup.train.protocol import Info, State
from fnunsup.train.stopping import check_metric
from fnunsup.tree import Tree

_SAMPLE = 8  # runs


class Chunk(NamedTuple):
    """Consecutive runs with the same static values, whose inputs are in memory together."""

    family: Family
    configs: list[Config]
    seats: Seats


class Plan(NamedTuple):
    """The runs of a chunk that can be stacked, at their initial states."""

    members: list[int]
    seats: Seats
    states: State
    tried: int  # the position of a run whose first step works
    metrics: tuple[Info, Info]  # its training and held-out metrics
    errors: dict[int, Exception]  # of every run, if no first step works
    moved: Sequence[str] = ()  # the Python variables that starting and trying the runs has changed
    as_python: bool = False  # whether the step must not be traced
    constants: dict[str, str] | None = None  # for the record

    def trial(self, inputs: Sequence[Inputs]) -> Trial:
        return _trial(self.seats, self.states, self.tried, inputs[self.members[self.tried]].data)

    def probe(self, family: Family, inputs: Sequence[Inputs], options: Options) -> purity.Probe:
        trial = self.trial(inputs)
        size = options.trial_size(tree.rows(trial.data))
        return purity.Probe(family, trial, size=size, shuffle=bool(options.batch_size))

    def part(self, runs: range) -> "Plan":
        rows = slice(runs.start, runs.stop)
        seats, states = tree.take((self.seats, self.states), rows)
        errors = {i - runs.start: error for i, error in self.errors.items() if i in runs}
        return self._replace(members=self.members[rows], seats=seats, states=states, errors=errors)


def plan(chunk: Chunk, inputs: Sequence[Inputs], options: Options) -> list[Plan]:
    for own in inputs:
        check_batch_size(options.batch_size, tree.rows(own.data))
    try:
        code = chunk.family.code(chunk.seats)
        before = python_state.snapshot(code)
        plans = keyed(lambda: _plan(chunk, inputs, options))
    except (TypeError, ValueError, RuntimeError, IndexError) as error:
        if "randomness error mode" in str(error):  # from vmap
            raise ValueError(GLOBAL_RANDOMNESS) from error
        if str(error) == GLOBAL_RANDOMNESS:
            raise
        if names := _unbatchable(chunk, inputs, options):
            raise ValueError(
                f"{names} in `grid` cannot be batched: a grid value reaches `make` as a tensor, so it cannot set "
                "a shape or be used as a Python number, in `if` or in `range`; move it to `static`"
            ) from error
        if str(error).startswith("vmap"):
            error.add_note("A sweep runs the step under vmap; docs/vmap.md says what fails there, and what to write.")
        raise
    after = python_state.snapshot(code)
    if chunk.family.batched and (names := python_state.changed(before, after, "generator")):
        raise ValueError(
            f"`make` or its algorithm is not pure: it draws from the generator {names[0]!r}, once for all runs, and "
            "again at each call. Draw from the key with fu.random, or draw the settings beforehand for `grid`"
        )
    return [own._replace(moved=python_state.changed(before, after)) for own in plans]


def check_pure(chunk: Chunk, plan: Plan, inputs: Sequence[Inputs], options: Options, programs: int) -> bool:
    """Refuse Python state that the call's `programs` would misread. True if the step has to run as Python."""
    traced = options.compile or (plan.seats.keys.init.is_cuda and not options.shares_batches)
    hazards = {
        "with a `grid`, `make` starts it afresh or shares it between the runs at every step": chunk.seats.grid,
        "`compile` would freeze it at one value": options.compile,
        "a `checkpoint` would not hold it": options.checkpoint is not None,
        purity.SHARED: programs > 1 and plan.moved,
    }
    because = next((text for text, applies in hazards.items() if applies), None)
    if not (because or traced):
        return False
    probe = plan.probe(chunk.family, inputs, options)
    same, names, numbers = probe.repeats()
    # A number that lives inside `make` is no tally for the caller, so it is there to be read.
    if because and (not same or (chunk.seats.grid and set(numbers) - set(plan.moved))):
        raise purity.refusal(names, because)
    if chunk.seats.grid:
        probe.check_make()
    if as_python := bool(traced and (names or not same)):
        hints.say_once(f"the step changes Python state, {names[:4]}, which a trace would freeze; it runs uncompiled")
    return as_python


def _plan(chunk: Chunk, inputs: Sequence[Inputs], options: Options) -> list[Plan]:
    device = on_device_of(chunk.seats.keys.init[0], inputs[0].data).device
    seats = tree.map(lambda x: x.to(device), chunk.seats)

    def initial(members: list[int]) -> tuple[list[int], State]:
        first = inputs[members[0]]
        params = None if first.params is None else tree.stack([inputs[i].params for i in members])
        params = None if params is None else tree.map(lambda x: x.to(device), params)
        return members, chunk.family.init(tree.take(seats, torch.tensor(members)), first.data, params)

    def shapes(started: tuple[list[int], State]) -> Hashable:
        data = inputs[started[0][0]].data
        rows = slice(None if options.batch_size is None else 1)  # minibatches may come from sets of any length
        return tree.signature(tree.take(data, rows)), tree.signature(tree.take(started[1], 0))

    def sharing(i: int) -> Hashable:
        return identity(inputs[i].data), None if inputs[i].params is None else tree.signature(inputs[i].params)

    plans = []
    # One call of `init` for each distinct data set, which it sees whole and uncopied.
    for group in grouped(map(initial, grouped(range(len(inputs)), sharing)), shapes):
        members = [i for own_members, _ in group for i in own_members]
        states = tree.map(lambda *xs: torch.cat(xs).contiguous(), *(states for _, states in group))
        own_seats = tree.take(seats, torch.tensor(members))
        tried = _try(chunk.family, own_seats, states, [inputs[i] for i in members], options)
        plans.append(Plan(members, own_seats, states, *tried))
    return plans


def _try(
    family: Family, seats: Seats, states: State, inputs: Sequence[Inputs], options: Options
) -> tuple[int, tuple[Info, Info], dict[int, Exception]]:
    """The first run whose step and evaluation work, and its metrics. If there is none, the error of each run."""
    errors: dict[int, Exception] = {}
    family = family.wrapped(watched)
    for i in range(len(inputs)):
        # A mistake in the code fails for every run, so after the first, only a sample of them is tried.
        if errors and not failures.is_numerical(errors[0]) and i % -(-len(inputs) // _SAMPLE):
            continue
        try:
            metrics = _first_metrics(family, _trial(seats, states, i, inputs[i].data), inputs, options)
        except failures.ERRORS as error:
            errors[i] = error
            continue
        if options.keep_best:
            check_metric("keep_best", options.keep_best[0], [*metrics[0], *metrics[1]])
        if options.stop:
            check_metric("stop", options.stop.metric, [*metrics[0], *metrics[1]])
        return i, metrics, {}
    if mistake := next((error for error in errors.values() if not failures.is_numerical(error)), None):
        raise mistake
    return 0, ({}, {}), errors


def _first_metrics(family: Family, trial: Trial, inputs: Sequence[Inputs], options: Options) -> tuple[Info, Info]:
    """Of one step, and of its run's evaluation on each held-out set."""
    size = options.trial_size(tree.rows(trial.data))
    with purity.no_collectives():
        _, metrics, _ = family.step(*trial, size=size, shuffle=bool(options.batch_size))
    evals: Info = {}
    for first, *_ in grouped(inputs, lambda own: identity(own.held_out)):
        if first.held_out is not None:
            evals = family.evaluate(trial.seat, trial.state.params, first.held_out, size=size)
    if evals and any(own.held_out is None for own in inputs):
        raise ValueError("`held_out` gives None for some runs; give held-out data to all runs or to none")
    return metrics, evals


def _trial(seats: Seats, states: State, position: int, data: Tree) -> Trial:
    seat, state = tree.take((seats, states), slice(position, position + 1))
    data, window = pool([data])
    return Trial(seat, state, window, torch.zeros_like(window.rows[0]), data)


def _unbatchable(chunk: Chunk, inputs: Sequence[Inputs], options: Options) -> list[str]:
    """The grid names that fail as tensors where plain values work."""
    config, seats = chunk.configs[0], tree.take(chunk.seats, slice(1))

    def works(batched: list[str]) -> bool:
        plain = {name: config[name] for name in seats.grid if name not in batched}
        family = Family(functools.partial(chunk.family.make, **plain))
        grid = {name: grid_tensor(name, [config[name]]) for name in batched}
        try:
            _plan(Chunk(family, [config], seats._replace(grid=grid)), inputs[:1], options)
        except (TypeError, ValueError, RuntimeError, IndexError):
            return False
        return True

    return [name for name in seats.grid if not works([name])] if seats.grid and works([]) else []
