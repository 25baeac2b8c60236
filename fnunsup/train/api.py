"""`fit` and `sweep`."""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from fnunsup import _checks, random, tree
from fnunsup.random import Key
from fnunsup.train import configs
from fnunsup.train.family import Family, Seats
from fnunsup.train.inputs import Sources
from fnunsup.train.loop import train
from fnunsup.train.options import Options
from fnunsup.train.planning import Chunk
from fnunsup.train.protocol import Algorithm
from fnunsup.train.runs import Run, Runs
from fnunsup.train.step import run_keys
from fnunsup.train.stopping import Plateau
from fnunsup.tree import Tree


def fit(
    key: Key,
    algorithm: Algorithm,
    data: Tree,
    *,
    steps: int,
    batch_size: int | None = None,
    params: Tree = None,
    held_out: Tree = None,
    every: int | None = None,
    keep_best: tuple[str, str] | None = None,
    stop: Plateau | None = None,
    compile: bool = False,
    progress: bool = True,
) -> Run:
    """Train one model.

    Args:
        data: A tensor, NumPy array or numeric DataFrame, or a pytree of them with one row count.
        batch_size: Rows in each step, shuffled anew each epoch. Without it a step sees all rows in order.
        params: Where to start, in place of the algorithm's own initialisation.
        held_out: Data to evaluate at each reading and at the end, which gives the "val/" metrics.
        every: Steps between readings: by default 100 with minibatches, and 1 without.
        keep_best: `(metric, "min" or "max")`; the params at the best reading become `best_params`.
        stop: A rule from `plateau`.
        compile: Compile the whole step. Results then differ from eager ones by rounding.
    """
    options = Options(steps, batch_size, every, keep_best, stop, compile, progress)
    seats = Seats(tree.stack([run_keys(key)]), {})
    chunk = Chunk(Family(lambda: algorithm, batched=False), [{}], seats)
    return train([chunk], Sources(data, held_out, params), options)[0]


def sweep(
    make: Callable[..., Algorithm],
    data: Any,
    *,
    seeds: int | Iterable[int],
    grid: Mapping[str, Iterable[Any]] | None = None,
    static: Mapping[str, Iterable[Any]] | None = None,
    chunk: int | None = None,
    held_out: Any = None,
    params: Any = None,
    **fit_options: Any,
) -> Runs:
    """Train `make(**setting)` for every setting and seed, as batched programs.

    Seed `s` gets the initial state, batches and noise of `fit(random.key(s), ...)`.

    Args:
        data: As for `fit`, or a function of a run's config: a dict of its setting and "seed". So are
            `held_out` and `params`. Such a function must give the same result when it is called again.
        seeds: A count, or a list.
        grid: Numbers that reach `make` as tensors, all in one batched program.
        static: Values of any kind that reach `make` as they are, with one program for each.
        chunk: The most runs to train at once, to bound memory.
        fit_options: The other options of `fit`.
    """
    options = Options(**fit_options)
    grid_axes, static_axes = configs.axes("grid", grid), configs.axes("static", static)
    configs.check_names(make, grid_axes, static_axes)
    batched = configs.product({**grid_axes, "seed": configs.seed_list(seeds)})
    seats = Seats(
        torch.func.vmap(run_keys)(torch.stack([random.key(config["seed"]) for config in batched])),
        {name: configs.grid_tensor(name, [config[name] for config in batched]) for name in grid_axes},
    )
    size = len(batched) if chunk is None else _checks.count("chunk", chunk)
    chunks = [
        Chunk(
            Family(functools.partial(make, **setting)),
            [{**setting, **config} for config in batched[start : start + size]],
            tree.take(seats, slice(start, start + size)),
        )
        for setting in configs.product(static_axes)
        for start in range(0, len(batched), size)
    ]
    return Runs(train(chunks, Sources(data, held_out, params), options))
