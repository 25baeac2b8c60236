"""The other ways to run an algorithm's step, which must all agree with the eager loop."""

import torch
from torch import Tensor

from fnunsup import tree
from fnunsup.random import Key
from fnunsup.testing._trial import ROUNDING, SEEDS, Trial, outcome
from fnunsup.testing._verdicts import must_run, require_close
from fnunsup.train.backends import compilation, tracing
from fnunsup.train.engine import configs
from fnunsup.train.engine.step import unroll
from fnunsup.train.protocol import State, averaged
from fnunsup.tree import Tree


def unrolled(trial: Trial) -> None:
    def one(key: Key) -> Tree:
        state, history = unroll(key, trial.algorithm, trial.data, steps=trial.steps, batch_size=trial.batch_size)
        return {"history": history, "state": state}

    wanted = tree.stack([{"history": run.history, "state": run.state} for run in trial.runs[: len(SEEDS)]])
    with must_run("`unroll` fails under vmap."):
        got = torch.func.vmap(one)(torch.stack([trial.key(seed) for seed in SEEDS]))
    problem = "`unroll` differs from a sweep. Look for code that depends on `torch.is_grad_enabled()` or on `grid`."
    require_close(got, wanted, problem, **ROUNDING)


def traced(trial: Trial) -> None:
    """Trace the step at one point and replay it at another, which finds what compilation would freeze."""
    runs = trial.runs

    def one(key: Key, state: State, grid: dict[str, Tensor], batch: Tree) -> Tree:
        state, info = trial.make(**grid).step(key, state, batch)
        return {"info": averaged(info), "state": state}

    step = torch.func.vmap(one, in_dims=(0, 0, 0, None))
    keys = torch.stack([trial.key(i) for i in range(len(runs))])
    grid = {name: configs.grid_tensor(name, [run.config[name] for run in runs]).to(keys.device) for name in trial.grid}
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
        require_close(got, step(*there), problem, **ROUNDING)


def compiled(trial: Trial) -> None:
    if not trial.compile:
        return
    eager = trial.runs.map(outcome)
    with must_run("The step does not compile."):
        runs = trial.sweep(compile=True)
    if not all(run.record["compile"] for run in runs):
        raise AssertionError(f"The sweep ran eagerly, so nothing was checked. Install {compilation.missing_tool()}.")
    require_close(runs.map(outcome), eager, "The compiled step differs from the eager one.", **ROUNDING)
    require_close(trial.sweep(compile=True).map(outcome), runs.map(outcome), "The compiled sweep does not repeat.")
