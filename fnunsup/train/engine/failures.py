"""What ends a run as diverged, and why it did."""

import contextlib
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from fnunsup import tree
from fnunsup.random import Key
from fnunsup.train.protocol import Algorithm, Info, State
from fnunsup.tree import Tree

# Errors that the values of one run can cause, such as an index made of a NaN.
ERRORS = (ValueError, RuntimeError, IndexError, ArithmeticError, AssertionError)

# Something that is done for some rows of a batch of runs, and may raise.
Attempt: TypeAlias = Callable[[Sequence[int]], object]


class Failure(NamedTuple):
    """Why a run diverged. `step` counts from 0, so it is also the number of steps that the run took."""

    step: int
    cause: str

    def __str__(self) -> str:
        return f"step {self.step}: {self.cause}"


def losses(info: Info) -> Info:
    """The metrics that must stay finite. The others are only logged."""
    whole = {name: x for name, x in info.items() if name in ("loss", "val/loss")}
    return whole or {name: x for name, x in info.items() if name.endswith("/loss")}  # those of the parts


def window_mean(history: Info, values: Tensor, axis: int) -> Tensor:
    """The mean of a metric's `values`. NaN is skipped only beside a loss, or the metric may be the objective."""
    return values.double().nanmean(axis) if losses(history) else values.double().mean(axis)


def is_numerical(error: BaseException) -> bool:
    """Whether torch raised `error` for a singular matrix or for a distribution's invalid arguments."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    while frame.f_back and str(frame.f_globals.get("__name__")).startswith("torch._"):  # which prints the values
        frame = frame.f_back
    validating = frame.f_globals.get("__name__") == "torch.distributions.distribution"
    return isinstance(error, torch.linalg.LinAlgError) or (validating and isinstance(error, ValueError))


def raised(where: str, error: BaseException) -> str:
    """An error as a cause, with the innermost line outside torch."""
    frames = [own for own in traceback.walk_tb(error.__traceback__) if not _in_torch(own[0].f_globals)]
    line = f" at {frames[-1][0].f_code.co_filename.rpartition('/')[2]}:{frames[-1][1]}" if frames else ""
    return f"{where} raised {type(error).__name__}{line}: {str(error).partition(chr(10))[0][:200]}"


def deferred(error: Exception, note: str) -> Exception:
    """An error of a data source, to be raised later. It lets go of any DataLoader in its frames, whose workers end.

    Torch would otherwise report a dead one again from a signal handler, in whatever code is running by then.
    """
    error.add_note(note)
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if str(frame.f_globals.get("__name__")).partition(".")[0] in ("torch", "fnunsup"):
            with contextlib.suppress(RuntimeError):  # it is still running
                frame.clear()
    return error


def _in_torch(variables: dict[str, object]) -> bool:
    return str(variables.get("__name__")).partition(".")[0] == "torch"


def at_fault(error: Exception, attempt: Attempt, control: Attempt | None, rows: Sequence[int]) -> dict[int, Exception]:
    """The rows whose own values make `attempt` raise, as it did for the whole batch. If there are none, raise `error`.

    `control` is the same attempt from a grid point and a state that are known to work. Without one, only a
    numerical error counts as a run's own.
    """
    if not (control or is_numerical(error)) or not (errors := culprits(attempt, rows)):
        raise error
    # A bad label, or a fault of the machine, raises with sound values too.
    doubtful = [row for row, own in errors.items() if not is_numerical(own)]
    if control and doubtful and culprits(control, doubtful):
        raise error
    return errors


def culprits(attempt: Attempt, runs: Sequence[int]) -> dict[int, Exception]:
    """Those of `runs` for which `attempt` raises when they are alone, found by halving."""
    try:
        attempt(runs)
    except ERRORS as error:
        if len(runs) == 1:
            traceback.clear_frames(error.__traceback__)  # they hold a step's tensors
            return {runs[0]: error}
    else:
        return {}
    return culprits(attempt, runs[: len(runs) // 2]) | culprits(attempt, runs[len(runs) // 2 :])


_stages: ContextVar[list[tuple[str, Tensor]] | None] = ContextVar("stages", default=None)


def note(label: str, values: Tree) -> None:
    """Values that the step has just worked out, for a diagnosis if one is under way. `label` has {} for a path."""
    if (stages := _stages.get()) is not None:
        stages += [(label.format(repr(path or "params")), x) for path, x in tree.paths(values).items()]


@contextlib.contextmanager
def part(name: str) -> Iterator[None]:
    """What is noted inside belongs to this part of the step."""
    first = len(_stages.get() or ())
    yield
    if stages := _stages.get():
        stages[first:] = [(f"{label} in {name!r}", x) for label, x in stages[first:]]


def diagnosing(algorithm: Algorithm) -> Algorithm:
    """`algorithm` with other metrics: for each value that it notes, in order, a sum that is NaN unless it is finite."""

    def step(key: Key, state: State, batch: Tree) -> tuple[State, Info]:
        stages: list[tuple[str, Tensor]] = []
        token = _stages.set(stages)
        try:
            state, _ = algorithm.step(key, state, batch)
        finally:
            _stages.reset(token)
        return state, {f"{i} {label}": (0 * x).sum() for i, (label, x) in enumerate(stages)}

    return algorithm._replace(step=step)


def causes(stages: Info, info: Info, states: Tree) -> list[str]:
    """For each of some stacked runs, what first stopped being finite. `stages` are the metrics of `diagnosing`."""
    values = [(name.partition(" ")[2], x) for name, x in stages.items()]
    values += [(f"the metric {name!r}", x) for name, x in losses(info).items()]
    values += [(f"the leaf {path!r}", x) for path, x in tree.paths(states).items()]
    flawed = torch.stack([~x.unsqueeze(-1).flatten(1).isfinite().all(1) for _, x in values], 1).tolist()
    return [f"{values[row.index(True)][0] if any(row) else 'the state'} was not finite" for row in flawed]
