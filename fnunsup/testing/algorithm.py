"""`check_algorithm`."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from fnunsup import _checks, tree
from fnunsup.data import as_tensors
from fnunsup.random import Key
from fnunsup.testing import _figures, _programs
from fnunsup.testing._keys import keys_used_once
from fnunsup.testing._purity import copied, globals_untouched, require_pure
from fnunsup.testing._trial import ROUNDING, SEEDS, Trial, outcome
from fnunsup.testing._verdicts import Names, must_run, require_close, run_checks
from fnunsup.train.api import fit
from fnunsup.train.engine import configs, failures
from fnunsup.train.engine.step import check_batch_size, run_keys
from fnunsup.train.protocol import Algorithm, Info, State
from fnunsup.tree import Tree

_SOUND_STEPS = 2  # before a run is made to fail


def check_algorithm(
    algorithm: Algorithm | Callable[..., Algorithm],
    data: Tree,
    *,
    grid: Mapping[str, Iterable[Any]] | None = None,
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
    data, axes = as_tensors(data), configs.axes("grid", grid)
    configs.check_names(make, axes, ())
    check_batch_size(batch_size, tree.rows(data))
    steps = _checks.count("steps", steps, minimum=_SOUND_STEPS + 2)
    trial = Trial(make, copied(data), axes, batch_size, steps, rises, falls, offset_free, unit_free, compile)
    run_checks(_CHECKS, trial, skip)


def _pure(trial: Trial) -> None:
    algorithm, key = trial.algorithm, trial.key(1)
    require_pure("`init`", algorithm.init, {"key": key, "data": trial.data})
    state = trial.start()
    require_pure("`step`", algorithm.step, {"key": key, "state": state, "batch": trial.batch()})
    if algorithm.evaluate:
        require_pure("`evaluate`", algorithm.evaluate, {"params": state.params, "key": key, "data": trial.data})


def _keys(trial: Trial) -> None:
    with keys_used_once("`init`"):
        state = trial.start()
    with keys_used_once("`step`"):
        for seed in 1, 2:  # two steps, to find noise that ignores the step's key
            state = State(*trial.algorithm.step(trial.key(seed), state, trial.batch())[0])
    if trial.algorithm.evaluate:
        with keys_used_once("`evaluate`"):
            trial.algorithm.evaluate(state.params, trial.key(3), trial.data)


def _state(trial: Trial) -> None:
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


def _evaluate(trial: Trial) -> None:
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


def _seeds(trial: Trial) -> None:
    runs = trial.runs
    again = globals_untouched("A sweep of the algorithm", lambda: trial.sweep(steps=_SOUND_STEPS, held_out=None))
    require_close(
        again.map(lambda run: run.history),
        runs.map(lambda run: tree.take(run.history, slice(_SOUND_STEPS))),
        "The same sweep gives other numbers when it is run again. Look for something that is kept between calls.",
    )
    # The last run, because code that confuses runs tends to give each the values of the first.
    config = runs[-1].config
    algorithm = trial.make(**{name: config[name] for name in trial.grid})
    require_close(
        outcome(runs[-1]),
        outcome(fit(trial.key(config["seed"]), algorithm, trial.data, **trial.options)),
        f"The run with {config} differs in a sweep from `fit` with its seed. Look for code that treats a `grid` "
        "tensor and a Python number differently, or a step so unstable that it amplifies rounding.",
        **ROUNDING,
    )


def _failure(trial: Trial) -> None:
    """Give the runs of one seed NaN params in mid-training."""
    if not any(x.is_floating_point() for x in tree.leaves(trial.runs[0].params)):
        return
    doomed_key = run_keys(trial.key(SEEDS[0])).init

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
        doomed = run.config["seed"] == SEEDS[0]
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
            f"The failure of seed {SEEDS[0]} changes the history of the run with {run.config}.",
            **ROUNDING,
        )


def _step_from_nan(trial: Trial) -> None:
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


_CHECKS = {
    "pure": _pure,
    "keys": _keys,
    "state": _state,
    "evaluate": _evaluate,
    "seeds": _seeds,
    "unroll": _programs.unrolled,
    "failure": _failure,
    "monotone": _figures.monotone,
    "units": _figures.units,
    "trace": _programs.traced,
    "compile": _programs.compiled,
}
