"""Ways to take several steps of a batch of runs: eagerly, replayed, compiled in groups, or as a CUDA graph."""

import functools
import math
import operator
from collections.abc import Callable
from time import monotonic
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from fnunsup import tree
from fnunsup.train.backends import compilation, cpu, cuda, hints, replay, tracing
from fnunsup.train.backends.codegen import Diverted
from fnunsup.train.backends.meter import Meter
from fnunsup.train.backends.recording import View
from fnunsup.train.engine import failures
from fnunsup.train.engine.step import StepInputs
from fnunsup.train.protocol import Info, State
from fnunsup.tree import Tree

# `BatchedAlgorithm.step`: (inputs, step, data, index) -> (states, info, a sum of each run's values)
Step: TypeAlias = Callable[..., tuple[State, Info, Tensor]]

WORTH_RECORDING = 24  # calls still to come; a recording takes as long as a dozen small ones


class Block(NamedTuple):
    """A block of steps. If some run did not come out of one with finite values, what follows it is missing or void."""

    states: State
    metrics: Info  # [steps, runs]
    finite: Tensor  # [steps, runs]


# (inputs, the number of the first step, the batch indices of each step and run); it leaves the inputs as they were.
Program: TypeAlias = Callable[[StepInputs, int, Tensor], Block]


class Traced:
    """The program of a step's trace, for a batch of `runs` runs or for any that are left of it.

    A narrower program is built only when the runs fill no more than a quarter of the places that it takes at once.
    """

    def __init__(self, runs: int, *, compile: bool) -> None:
        self._runs, self._compile = runs, compile
        self._places: int | None = None
        self.release()

    def release(self) -> None:
        self._built: tuple[int, list[Tensor], Program] | None = None

    def is_ready(self, inputs: StepInputs, data: Tree) -> bool:
        same_data = self._built and all(map(operator.is_, self._built[1], tree.leaves(data)))
        return bool(same_data and self._built and self._built[0] == self._width(tree.rows(inputs)))

    def __call__(self, step: Step, data: Tree, inputs: StepInputs, first: int, batches: Tensor) -> Block:
        if not self.is_ready(inputs, data):
            self.release()
            if self._places is None:
                on_cpu = batches.is_cpu and self._runs > 1
                self._places = math.prod(_layout(step, inputs, data, batches[0], self._runs)) if on_cpu else self._runs
            width = self._width(runs := tree.rows(inputs))
            filled = torch.arange(width, device=batches.device) % runs
            like = (
                (inputs, data, batches[0]) if width == runs else (tree.take(inputs, filled), data, batches[0, filled])
            )
            if batches.is_cuda:
                with torch.cuda.device(batches.device):
                    program = captured(step, *like, compile=self._compile, capture=cuda.capture)
            else:
                program = compiled(step, *like)
            self._built = width, tree.leaves(data), program
        assert self._built
        return self._built[2](inputs, first, batches)

    def _width(self, runs: int) -> int:
        width, places = self._runs, self._places or self._runs
        while 4 * runs <= places:
            width = places = places // 4
        return width


def eager(step: Step, data: Tree) -> Program:
    """One step at a time."""

    def run(inputs: StepInputs, first: int, batches: Tensor) -> Block:
        return _single(*step(inputs, _counter(inputs, first), data, batches[0]))

    return run


class Replaying:
    """For a CPU, with no compiler: the first steps are eager, and the later ones replay their kernels if they can.

    It is for runs with the keys and grid of `inputs`, which take no step from `last` on, and `may_stop` before.
    """

    def __init__(self, step: Step, inputs: StepInputs, data: Tree, code: Any, last: int, may_stop: bool) -> None:
        def of_states(states: State, index: Tensor, counter: Tensor) -> tuple[State, Info, Tensor]:
            return step(fixed._replace(states=states), counter, data, index)

        fixed = inputs._replace(states=())
        self.step = replay.Replayed(of_states, code, warm_up=3, lean=lambda *args: of_states(*args)[:2])
        self._last, self._may_stop, self._taken, self._seconds = last, may_stop, 0, 0.0
        self._studied: tuple[replay.Replay | None, bool, list[int]] = None, False, []

    def __call__(self, inputs: StepInputs, first: int, batches: Tensor) -> Block:
        if (ready := self.step.replay) and (block := self._replayed(ready, inputs, first, batches)):
            return block
        # A slow step spends its time in kernels, so it takes longer to repay the two more calls of a recording.
        self._taken += 1
        to_come = min(self._last - first, 2 * self._taken if self._may_stop else math.inf)
        worthwhile = to_come >= WORTH_RECORDING * (1 if self._seconds < 0.5 else 4)
        started, index = monotonic(), batches[0].clone()
        block = _single(*self.step.as_python(inputs.states, index, _counter(inputs, first), worthwhile=worthwhile))
        self._seconds = monotonic() - started
        return block

    def _replayed(self, ready: replay.Replay, inputs: StepInputs, first: int, batches: Tensor) -> Block | None:
        """None if Python has to take the first step."""
        leaves, rows = tree.leaves(inputs.states), []
        count = len(leaves)
        if not ready.accepts(replay.views(leaves)):
            self.step.forget()
            return None
        if ready is not self._studied[0]:
            self._studied = ready, ready.accepts(ready.outputs[:count]), _may_recover(ready, count)
        _, steady, watched = self._studied
        try:
            for step, index in enumerate(batches if steady else batches[:1], first):
                results = ready.flat(*leaves, index.clone(), _counter(inputs, step))
                leaves = results[:count]
                rows.append([x.clone() if i in ready.slices else x for i, x in enumerate(results[count:], count)])
                if len(batches) > 1 and not all(math.isfinite(leaves[i].sum()) for i in watched):
                    break
        except Diverted:
            self.step.forget()
        except failures.ERRORS:
            if len(batches) > 1:
                raise
            self.step.forget()  # Python raises it again, with the user's own lines in the traceback
        if not rows:
            return None
        states, metrics = ready.rebuild([*leaves, *map(torch.stack, zip(*rows, strict=True))])
        losses = [x.T for x in failures.losses(metrics).values()]
        return Block(states, metrics, all_finite((leaves, losses)).expand(len(rows), -1))


def _may_recover(ready: replay.Replay, count: int) -> list[int]:
    """The leaves that must be checked at every step. One that a step only adds to stays NaN or infinite once it is.

    That saves a pass over the params and their moments. A library that meets a NaN may hang, so it must not meet one.
    """
    aten = torch.ops.aten
    sums = aten.add.Tensor, aten.sub.Tensor, aten.lerp.Scalar, aten.lerp.Tensor
    terms = {call.results[0]: call.reads[:2] for call in ready.calls if call.kernel in sums}
    if any(call.kernel.namespace == "fnunsup" or "linalg" in call.kernel.__name__ for call in ready.calls):
        terms = {}

    def is_added_to(old: View, new: View) -> bool:
        size = math.prod(old.shape)
        return any(term.buffer == old.buffer and _elements(term) == size for term in terms.get(new.buffer, ()))

    pairs = enumerate(zip(ready.inputs[:count], ready.outputs, strict=False))
    return [i for i, (old, new) in pairs if new.dtype.is_floating_point and not is_added_to(old, new)]


def _elements(view: View) -> int:
    """Without those that are repeated by broadcasting."""
    return math.prod(size for size, stride in zip(view.shape, view.stride, strict=True) if stride)


def compiled(step: Step, inputs: StepInputs, data: Tree, index: Tensor) -> Program:
    """For a CPU. Each thread takes one group of runs at a time through all the steps, so it stays in the cache.

    What is compiled is the step of one group, so the program serves any number of runs.
    """
    threads, size = _layout(step, inputs, data, index, tree.rows(inputs))
    spread = cpu.workers(threads)

    def arguments(inputs: StepInputs, start: int, first: int) -> tuple[Any, ...]:
        return _copy(tree.take(inputs, slice(start, start + size))), _counter(inputs, first), data

    with cpu.single_thread(threads > 1):
        program = compilation.compiled(
            _in_place(step), *arguments(inputs, 0, 0), index[:size].clone(), one_run=size == 1
        )

    def run_group(inputs: StepInputs, first: int, batches: Tensor, stepped: State, row: int) -> tuple[Info, Tensor]:
        start = min(row, tree.rows(inputs) - size)  # the last group reaches back to be full
        own, kept = arguments(inputs, start, first), slice(row - start, None)
        states, leaves, results = own[0].states, tree.leaves(own), []
        finite = torch.ones(len(batches), size, dtype=torch.bool, device=batches.device)
        for index in batches[:, start : start + size].contiguous().unbind():
            results.append(flat := program.flat(*leaves, index))
            if not math.isfinite(sum(flat[-1].tolist())):
                finite[len(results) - 1] = all_finite((states, failures.losses(program.rebuild(flat)[0])))
                if not finite.all():
                    break
        tree.map(lambda whole, part: whole[row : start + size].copy_(part[kept]), stepped, states)
        metrics, _ = program.rebuild([torch.stack(column)[:, kept] for column in zip(*results, strict=True)])
        return metrics, finite[: len(results), kept]

    def run(inputs: StepInputs, first: int, batches: Tensor) -> Block:
        stepped = tree.map(lambda x: x.new_empty(x.shape), inputs.states)
        starts = range(0, tree.rows(inputs), size)
        parts = list(spread(functools.partial(run_group, inputs, first, batches, stepped), starts))
        taken = min(len(finite) for _, finite in parts)
        return Block(stepped, *tree.map(lambda *xs: torch.cat([x[:taken] for x in xs], 1), *parts))

    return _filled(run, size)


def _layout(step: Step, inputs: StepInputs, data: Tree, index: Tensor, runs: int) -> tuple[int, int]:
    with Meter() as meter:
        step(tree.take(inputs, slice(1)), _counter(inputs, 0), data, index[:1])
    # A convolution's runs lie side by side as channels, so larger groups fill more of each vector.
    convolves = any(x.ndim > 3 for x in tree.leaves(inputs.states.params))
    return cpu.layout(runs, meter.peak // 6 if convolves else meter.peak)


def _filled(program: Program, least: int) -> Program:
    """For any number of runs: fewer than the `least` that it takes are filled up with copies."""

    def run(inputs: StepInputs, first: int, batches: Tensor) -> Block:
        if (runs := tree.rows(inputs)) >= least:
            return program(inputs, first, batches)
        filled = torch.arange(least, device=batches.device) % runs
        block = program(tree.take(inputs, filled), first, batches[:, filled])
        return Block(tree.take(block.states, slice(runs)), *tree.map(lambda x: x[:, :runs], block[1:]))

    return run


def captured(
    step: Step, inputs: StepInputs, data: Tree, index: Tensor, *, compile: bool, capture: Callable[..., Any]
) -> Program:
    """For a GPU, with no wait for the host. `capture(fn)` gives a function that runs `fn`'s kernels again, if any."""
    own, counter, index = _copy(inputs), _counter(inputs, 0), index.clone()

    def guarded(*arguments: Any) -> tuple[State, Info, Tensor]:
        # The host does not look in between, and a NaN that became an index would end the process.
        new, info, _ = step(*arguments)
        return tree.map(lambda x: x.nan_to_num(0, 0, 0), new), info, all_finite((new, failures.losses(info)))

    arguments = own, counter, data, index
    try:
        program = (compilation.compiled if compile else tracing.traced)(_in_place(guarded), *arguments)
        take_step = functools.partial(program.flat, *tree.leaves(arguments))
        graph = capture(take_step)
    except (tracing.Untraceable, RuntimeError):  # the tracer's own error, for a value that torch's C++ reads
        if compile:
            raise
        graph = None
    if graph is None:
        hints.say_once("this step waits for the host, so it cannot be replayed as a CUDA graph")
        if not compile:
            return eager(step, data)  # its shapes may depend on its values, which the trace has frozen
        graph = take_step

    def run(inputs: StepInputs, first: int, batches: Tensor) -> Block:
        tree.map(Tensor.copy_, own, inputs)
        counter.fill_(first)
        results = []
        for batch in batches:
            index.copy_(batch)
            results.append([x.clone() for x in graph()])
        return Block(_copy(own.states), *program.rebuild([torch.stack(x) for x in zip(*results, strict=True)]))

    return _filled(run, tree.rows(own))


def all_finite(stacked: Tree) -> Tensor:
    """For each run, whether all its values are finite."""
    leaves = [x.unsqueeze(-1).flatten(1) for x in tree.leaves(stacked)]
    largest = [_largest(x) for x in leaves if x.is_floating_point() and x.numel()]
    return functools.reduce(torch.maximum, largest, leaves[0].new_zeros(len(leaves[0]), dtype=torch.float32)).isfinite()


def _largest(rows: Tensor) -> Tensor:
    """The largest magnitude is NaN if any value is. `isfinite` takes four passes, and on a CPU the norm a slow one."""
    if rows.is_cpu and rows.numel() > 1 << 12:
        return torch.maximum(rows.amax(1), -rows.amin(1))
    return torch.linalg.vector_norm(rows, torch.inf, 1)


def _in_place(step: Step) -> Callable[..., tuple[Info, Tensor]]:
    """The step, writing over its states and counting itself."""

    def advance(inputs: StepInputs, counter: Tensor, *rows: Tree) -> tuple[Info, Tensor]:
        # Copies, which the compiler drops: a result may be another leaf of the old state, about to be overwritten.
        new, info, check = tree.map(torch.clone, step(inputs, counter, *rows))
        tree.map(Tensor.copy_, inputs.states, new)
        counter.add_(1)
        return info, check

    return advance


def _single(states: State, info: Info, sums: Tensor) -> Block:
    return Block(states, {name: x[None] for name, x in info.items()}, _checked(sums, states, lambda: info)[None])


def _checked(sums: Tensor, states: State, info: Callable[..., Info]) -> Tensor:
    """A sum may merely have overflowed, or hold a metric that is only logged, so then look at the values."""
    finite = sums.isfinite()
    return finite if finite.all() else all_finite((states, failures.losses(info())))


def _copy(values: Tree) -> Tree:
    return tree.map(lambda x: x.clone(memory_format=torch.contiguous_format), values)


def _counter(inputs: StepInputs, step: int) -> Tensor:
    return inputs.windows.rows.new_full((), step)
