"""`check_algorithm`, and a check for each law of the protocol. `_CHECKS`, at the end, gives their order."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from fnunsup import _checks, random, tree
from fnunsup.data import as_tensors
from fnunsup.random import Key
from fnunsup.testing._shared import (
    Names,
    copied,
    difference,
    globals_untouched,
    keys_used_once,
    must_run,
    require_close,
    require_pure,
    run_checks,
)
from fnunsup.train.api import fit, sweep
from fnunsup.train.backends import compilation, tracing
from fnunsup.train.engine import configs, failures
from fnunsup.train.engine.step import check_batch_size, on_device_of, run_keys, unroll
from fnunsup.train.protocol import Algorithm, Info, State, averaged
from fnunsup.train.results.run import Run
from fnunsup.train.results.runs import Runs
from fnunsup.tree import Tree

_SOUND_STEPS = 2  # before a run is made to fail

_SEEDS = [3, 7]
_ROUNDING = {"rtol": 1e-4, "atol": 1e-5}

_FOUR_DIGITS = 2.5e-4
_UNIT = 2.0**-20  # a power of two, so that the data itself loses no digit


def check_algorithm(
    algorithm: Algorithm | Callable[..., Algorithm],
    data: Tree,
    *,
    grid: configs.Settings | None = None,
    batch_size: int | None = None,
    steps: int = 10,
    rises: str | None = None,
    falls: str | None = None,
    offset_free: str | None = None,
    unit_free: str | None = None,
    compile: bool = False,
    skip: Names = (),
) -> None:
    """Train for a few steps, and raise an AssertionError that says which law is broken, if one is.

    Args:
        algorithm: An Algorithm, or a function that makes one from the names in `grid`, as for `sweep`.
        data: A few dozen rows.
        steps: Few, because training amplifies the rounding by which batched and single runs differ.
        rises: A metric that no step may lower, such as the log-likelihood under EM.
        falls: A metric that no step may raise.
        offset_free: A metric that adding a constant to the data leaves alone.
        unit_free: A metric that other units only multiply by a power of the unit, or shift by a constant.
        compile: Also compile the step, which takes up to a minute. It is traced in any case.
        skip: Checks to leave out, by the name that starts their message.
    """
    make = (lambda: algorithm) if isinstance(algorithm, Algorithm) else algorithm
    if not callable(make):
        raise TypeError(f"`algorithm` must be an Algorithm or a function that makes one, not {type(make).__name__}")
    data, (settings, names) = as_tensors(data), configs.settings(grid, None)
    configs.taking(make, names, ())
    check_batch_size(batch_size, tree.rows(data))
    steps = _checks.count("steps", steps, minimum=_SOUND_STEPS + 2)
    trial = _Trial(make, copied(data), settings, batch_size, steps, rises, falls, offset_free, unit_free, compile)
    run_checks(_CHECKS, trial, skip)


@dataclass(frozen=True)
class _Trial:
    make: Callable[..., Algorithm]
    data: Tree
    grid: list[dict[str, Any]]  # its settings
    batch_size: int | None
    steps: int
    rises: str | None
    falls: str | None
    offset_free: str | None
    unit_free: str | None
    compile: bool

    @cached_property
    def algorithm(self) -> Algorithm:
        """At the first setting of the grid."""
        algorithm = self.make(**self.grid[0])
        if not isinstance(algorithm, Algorithm):
            raise TypeError(f"`algorithm` must give an Algorithm, such as fu.descend(...), not {algorithm!r}")
        return algorithm

    def key(self, seed: int) -> Key:
        return on_device_of(random.key(seed), self.data)

    def start(self) -> State:
        return State(*self.algorithm.init(self.key(0), copied(self.data)))

    def batch(self) -> Tree:
        return copied(tree.take(self.data, slice(self.batch_size)))

    @property
    def options(self) -> dict[str, Any]:
        """Those that `fit` and `sweep` share."""
        steps, held_out = self.steps, self.data if self.algorithm.evaluate else None
        return {"steps": steps, "every": steps, "batch_size": self.batch_size, "held_out": held_out, "progress": False}

    def sweep(self, **changes: Any) -> Runs:
        return sweep(
            distribute=None,
            **{"make": self.make, "data": self.data, "seeds": _SEEDS, "grid": self.grid} | self.options | changes,
        )

    @cached_property
    def runs(self) -> Runs:
        with must_run(
            "The algorithm does not batch under vmap, as a sweep needs. Look for `.item()`, an `if` on a tensor, a "
            "boolean mask, or an operation with no batching rule; `torch.where` does the work of most."
        ):
            runs = self.sweep()
        for run in runs:
            if run.status != "finished":
                raise AssertionError(
                    f"The run with {run.config} became NaN or infinite, in its state or its loss, after "
                    f"{run.record['steps_taken']} sound steps. If its step size is merely too large, lower it."
                )
        return runs


def _outcome(run: Run) -> Tree:
    return {"history": run.history, "evals": run.evals, "state": run.state}


def _pure(trial: _Trial) -> None:
    algorithm, key = trial.algorithm, trial.key(1)
    require_pure("`init`", algorithm.init, {"key": key, "data": trial.data})
    state = trial.start()
    require_pure("`step`", algorithm.step, {"key": key, "state": state, "batch": trial.batch()})
    if algorithm.evaluate:
        require_pure("`evaluate`", algorithm.evaluate, {"params": state.params, "key": key, "data": trial.data})


def _keys(trial: _Trial) -> None:
    with keys_used_once("`init`"):
        state = trial.start()
    with keys_used_once("`step`"):
        for seed in 1, 2:  # two steps, to find noise that ignores the step's key
            state = State(*trial.algorithm.step(trial.key(seed), state, trial.batch())[0])
    if trial.algorithm.evaluate:
        with keys_used_once("`evaluate`"):
            trial.algorithm.evaluate(state.params, trial.key(3), trial.data)


def _state(trial: _Trial) -> None:
    def layout(state: State) -> dict[str, str]:
        leaves = tree.paths(State(*state))
        if wrong := {path: x for path, x in leaves.items() if not isinstance(x, Tensor)}:
            raise AssertionError(f"A State must hold only tensors, but has {wrong}. An empty carry is ().")
        return {path: f"{x.dtype} {list(x.shape)}" for path, x in leaves.items()}

    state = trial.start()
    before, after = layout(state), layout(trial.algorithm.step(trial.key(1), state, trial.batch())[0])
    for path in before | after:
        if before.get(path) != after.get(path):
            raise AssertionError(
                f"A step changes `{path}` from {before.get(path, 'absent')} to {after.get(path, 'absent')}. "
                "`init` must give each leaf of the state the shape and dtype that `step` returns."
            )


def _evaluate(trial: _Trial) -> None:
    if trial.algorithm.evaluate is None:
        return
    info, rows = trial.algorithm.evaluate(trial.start().params, trial.key(1), trial.data), tree.rows(trial.data)
    if not isinstance(info, Mapping) or not info:
        raise AssertionError(f"`evaluate` must give a dict with at least one metric, not {info!r}.")
    for name, value in info.items():
        if (shape := tuple(torch.as_tensor(value).shape)) not in ((rows,), ()):
            raise AssertionError(
                f"`evaluate` gives {name!r} in shape {shape} for {rows} rows. "
                "It must have one value per row, or be a scalar if it measures the whole set."
            )


def _seeds(trial: _Trial) -> None:
    runs = trial.runs
    again = globals_untouched("A sweep of the algorithm", lambda: trial.sweep(steps=_SOUND_STEPS, held_out=None))
    require_close(
        again.map(lambda run: run.history),
        runs.map(lambda run: tree.take(run.history, slice(_SOUND_STEPS))),
        "The same sweep gives other numbers when it is run again. Look for something that is kept between calls.",
    )
    # The last run, because code that confuses runs tends to give each the values of the first.
    config = runs[-1].config
    algorithm = trial.make(**{name: config[name] for name in trial.grid[0]})
    require_close(
        _outcome(runs[-1]),
        _outcome(fit(trial.key(config["seed"]), algorithm, trial.data, **trial.options)),
        f"The run with {config} differs in a sweep from `fit` with its seed. Look for code that treats a `grid` "
        "tensor and a Python number differently, or a step so unstable that it amplifies rounding.",
        **_ROUNDING,
    )


def _unroll(trial: _Trial) -> None:
    def one(key: Key) -> Tree:
        state, history = unroll(key, trial.algorithm, trial.data, steps=trial.steps, batch_size=trial.batch_size)
        return {"history": history, "state": state}

    wanted = tree.stack([{"history": run.history, "state": run.state} for run in trial.runs[: len(_SEEDS)]])
    with must_run("`unroll` fails under vmap."):
        got = torch.func.vmap(one)(torch.stack([trial.key(seed) for seed in _SEEDS]))
    problem = "`unroll` differs from a sweep. Look for code that depends on `torch.is_grad_enabled()` or on `grid`."
    require_close(got, wanted, problem, **_ROUNDING)


def _failure(trial: _Trial) -> None:
    """Give the runs of one seed NaN params in mid-training."""
    if not any(x.is_floating_point() for x in tree.leaves(trial.runs[0].params)):
        return
    doomed_key = run_keys(trial.key(_SEEDS[0])).init

    def make(**setting: Tensor) -> Algorithm:
        inner = trial.make(**setting)

        def init(key: Key, data: Tree, params: Tree = None) -> State:
            params, carry = inner.init(key, data, params)
            return State(params, (carry, torch.where(key == doomed_key, _SOUND_STEPS, -1)))

        def step(key: Key, state: State, batch: Tree) -> tuple[State, Info]:
            params, (carry, left) = state
            params = tree.map(lambda x: torch.where(left == 0, torch.nan, x) if x.is_floating_point() else x, params)
            (params, carry), info = inner.step(key, State(params, carry), batch)
            return State(params, (carry, left - 1)), info

        return inner._replace(init=init, step=step)

    steps = _SOUND_STEPS + 2
    with must_run(
        "A step with NaN params raises, which on a GPU stops the whole sweep. Look for an index that is computed "
        "from them, or an argument check that reads their values."
    ):
        _step_from_nan(trial)
        runs = trial.sweep(make=make, steps=steps, held_out=None)
    for run, healthy in zip(runs, trial.runs, strict=True):
        doomed = run.config["seed"] == _SEEDS[0]
        # An M-step may replace all the params, so that only a metric shows what they were.
        if doomed and run.status != "diverged" and all(x.isfinite().all() for x in run.history.values()):
            raise AssertionError(
                "A run with NaN params goes on as if it were sound, so tables would count it. "
                "Look for `nan_to_num` or a `where` that hides the NaN from both the state and the metrics."
            )
        sound = slice(_SOUND_STEPS if doomed else steps)
        require_close(
            tree.take(run.history, sound),
            tree.take(healthy.history, sound),
            f"The failure of seed {_SEEDS[0]} changes the history of the run with {run.config}.",
            **_ROUNDING,
        )


def _step_from_nan(trial: _Trial) -> None:
    params, carry = trial.start()
    params = tree.map(lambda x: x * torch.nan if x.is_floating_point() else x, params)
    try:
        # Under vmap, as in a sweep, where checks that can read their arguments stand aside.
        torch.func.vmap(lambda key, state: trial.algorithm.step(key, state, trial.batch())[0])(
            trial.key(1)[None], tree.stack([State(params, carry)])
        )
    except failures.ERRORS as error:
        if not failures.is_numerical(error):
            raise


def _monotone(trial: _Trial) -> None:
    for argument, metric, sign in ("rises", trial.rises, 1), ("falls", trial.falls, -1):
        if metric is None:
            continue
        for run, values in zip(trial.runs, _finite_curves(trial.runs, argument, metric), strict=True):
            gains = sign * values.diff()
            if gains.min() < -1e-6 * values.abs().max():
                step = int(gains.argmin())
                raise AssertionError(
                    f"{metric!r} {'fell' if sign > 0 else 'rose'} from {values[step]:.7g} to {values[step + 1]:.7g} "
                    f"after step {step + 1} of the run with {run.config}. EM on all rows cannot do that: see that the "
                    "M-step optimises what the E-step reports, and that the statistics are sums over rows, not means."
                )
            if gains.sum() <= 0:
                raise AssertionError(
                    f"{metric!r} never improved on {values[0]:.7g} in the run with {run.config}. "
                    "See that the step returns the new params, and that the start is not already the answer."
                )


def _units(trial: _Trial) -> None:
    if trial.offset_free is None and trial.unit_free is None:
        return
    floats = [x.double() for x in tree.leaves(trial.data) if x.is_floating_point()]
    if not floats:
        raise ValueError("`offset_free` and `unit_free` need floating-point `data` to shift and scale")
    spread = max(float(x.std(0, correction=0).mean()) for x in floats)
    offset = 2.0 ** (10 + math.ceil(math.log2(spread or 1)))

    def train(data: Tree) -> Runs:
        return trial.sweep(data=data, held_out=None)

    # All three sets hold the same numbers: those that survive rounding to float32 at the offset.
    shifted = _map_floats(lambda x: (x + offset).float(), trial.data)
    exact = _map_floats(lambda x: x - offset, shifted)
    with must_run(
        "The algorithm fails on the data in float64, which this check compares with. "
        "Give new tensors the dtype of the data, and do not cast to float32."
    ):
        wanted = train(exact)
    if metric := trial.offset_free:
        require_close(
            {metric: _curves(train(shifted), "offset_free", metric, trial.steps)},
            {metric: _finite_curves(wanted, "offset_free", metric, trial.steps)},
            f"Adding {offset:g} to float32 data changes {metric!r} from its float64 value, by run and step. "
            "Centre the data before taking squares or products, and keep statistics in float64.",
            rtol=_FOUR_DIGITS,
        )
    if metric := trial.unit_free:
        got = _curves(train(_map_floats(lambda x: (x * _UNIT).float(), exact)), "unit_free", metric, trial.steps)
        if not _differ_by_units(got, expected := _finite_curves(wanted, "unit_free", metric, trial.steps)):
            raise AssertionError(
                f"Multiplying the data by {_UNIT:.3g} changes the course of {metric!r}, by more than a power of that "
                "factor or an added constant. Make each ridge, epsilon and tolerance relative to the data.\n"
                f"The first run has {_listed(got[0])} in place of {_listed(expected[0])}."
            )


def _differ_by_units(got: Tensor, wanted: Tensor) -> bool:
    """A distance or a variance is multiplied by a power of the unit; a log-density gains a multiple of its log."""
    power = ((got.abs().mean() / wanted.abs().mean()).log() / math.log(_UNIT)).nan_to_num(0, 0, 0).round()
    if not difference(got / _UNIT**power, wanted, rtol=_FOUR_DIGITS):
        return True
    return not difference(got - (got - wanted).mean(), wanted, rtol=_FOUR_DIGITS)


def _curves(runs: Runs, argument: str, metric: str, steps: int | None = None) -> Tensor:
    """`metric` by run and step, with NaN from where a run diverged."""
    _checks.choice(argument, metric, runs[0].history)
    curves = runs.map(lambda run: run.history[metric].double())
    return torch.stack([torch.cat([x, x.new_full(((steps or len(x)) - len(x),), math.nan)]) for x in curves])


def _finite_curves(runs: Runs, argument: str, metric: str, steps: int | None = None) -> Tensor:
    """A NaN in a metric other than the loss ends no run, and would pass every comparison."""
    curves = _curves(runs, argument, metric, steps)
    if not curves.isfinite().all():
        run, step = (~curves.isfinite()).nonzero()[0].tolist()
        raise AssertionError(
            f"{metric!r} is {curves[run, step]} in step {step + 1} of the run with {runs[run].config}, so "
            f"`{argument}` cannot hold. Look for 0 / 0 or the logarithm of 0."
        )
    return curves


def _map_floats(fn: Callable[[Tensor], Tensor], data: Tree) -> Tree:
    return tree.map(lambda x: fn(x.double()) if x.is_floating_point() else x, data)


def _listed(curve: Tensor) -> str:
    return ", ".join(f"{value:.5g}" for value in curve[:4].tolist()) + ", …"


def _trace(trial: _Trial) -> None:
    """Trace the step at one point and replay it at another, which finds what compilation would freeze."""
    runs = trial.runs

    def one(key: Key, state: State, grid: dict[str, Tensor], batch: Tree) -> Tree:
        state, info = trial.make(**grid).step(key, state, batch)
        return {"info": averaged(info), "state": state}

    step = torch.func.vmap(one, in_dims=(0, 0, 0, None))
    keys = torch.stack([trial.key(i) for i in range(len(runs))])
    grid = {
        name: configs.grid_tensor(name, [run.config[name] for run in runs]).to(keys.device) for name in trial.grid[0]
    }
    states = tree.stack([run.state for run in runs])
    here = keys, states, grid, trial.batch()
    # The rows of a full batch keep their order, on which sequences and per-row params rely.
    there = *tree.map(lambda x: x.flip(0), here[:3]), tree.map(lambda x: x.flip(0) if trial.batch_size else x, here[3])
    remedy = "Look for a tensor's value read into Python, by `float`, `.item()`, `.tolist()` or NumPy."
    with torch.no_grad():
        with must_run(f"The step cannot be traced, as `compile=True` needs. {remedy}"):
            graph, constants, rebuild = tracing.trace(step, *here)
        got = rebuild(graph(*constants, *tree.leaves(there)))
        problem = f"The traced step, which `compile=True` runs, differs from the eager one. {remedy}"
        require_close(got, step(*there), problem, **_ROUNDING)


def _compile(trial: _Trial) -> None:
    if not trial.compile:
        return
    eager = trial.runs.map(_outcome)
    with must_run("The step does not compile."):
        runs = trial.sweep(compile=True)
    if not all(run.record["compile"] for run in runs):
        raise AssertionError(f"The sweep ran eagerly, so nothing was checked. Install {compilation.missing_tool()}.")
    require_close(runs.map(_outcome), eager, "The compiled step differs from the eager one.", **_ROUNDING)
    require_close(trial.sweep(compile=True).map(_outcome), runs.map(_outcome), "The compiled sweep does not repeat.")


_CHECKS = {
    "pure": _pure,
    "keys": _keys,
    "state": _state,
    "evaluate": _evaluate,
    "seeds": _seeds,
    "unroll": _unroll,
    "failure": _failure,
    "monotone": _monotone,
    "units": _units,
    "trace": _trace,
    "compile": _compile,
}
