"""`fit` and `sweep`."""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Iterable, Mapping
from os import PathLike
from typing import Any

import torch

from fnunsup import _checks, random, tree
from fnunsup.random import Key
from fnunsup.train.distributed import ranks
from fnunsup.train.engine import configs
from fnunsup.train.engine.family import Family, Seats
from fnunsup.train.engine.inputs import Sources
from fnunsup.train.engine.loop import train
from fnunsup.train.engine.memory import check_fits
from fnunsup.train.engine.options import Callback, Options
from fnunsup.train.engine.planning import Chunk
from fnunsup.train.engine.salvage import Salvage
from fnunsup.train.engine.step import run_keys
from fnunsup.train.protocol import Algorithm
from fnunsup.train.results.run import Run
from fnunsup.train.results.runs import Runs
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
    checkpoint: str | PathLike[str] | None = None,
    save_every: int | None = None,
    callback: Callback | None = None,
    compile: bool = False,
    progress: bool = True,
    device: torch.device | str | None = None,
    distribute: str | None = None,
    timeout: float = 600,
) -> Run:
    """Train one model. An exception that leaves it, Ctrl-C too, has the run so far in its `.runs`.

    Args:
        data: A tensor, NumPy array or numeric DataFrame, or a pytree of them with one row count.
        batch_size: Rows in each step, shuffled anew each epoch. Without it a step sees all rows in order.
        params: Where to start, in place of the algorithm's own initialisation.
        held_out: Data to evaluate at each reading and at the end, which gives the "val/" metrics.
        every: Steps between readings: by default 100 with minibatches, and 1 without.
        keep_best: `(metric, "min" or "max")`; the params at the best reading become `best_params`.
        stop: A rule from `plateau`.
        checkpoint: A folder to save to. The same call resumes from it, also with more `steps`.
        save_every: Steps between saves: by default `every` if that is given, or else 100.
        callback: Gets `(config, step, metrics)` for each run at each reading.
        compile: Compile the whole step. Results then differ from eager ones by rounding.
        device: Where to train, by default where the data is. Unless batches are shared, the data moves there whole.
        distribute: In a job of several processes, "batches" gives each rank a slice of every batch.
        timeout: The seconds after which a silent rank ends the job.
    """
    with Salvage() as salvage:
        options = Options(
            steps=steps,
            batch_size=batch_size,
            every=every,
            keep_best=keep_best,
            stop=stop,
            checkpoint=checkpoint,
            save_every=save_every,
            callback=callback,
            compile=compile,
            progress=progress,
            device=device,
            distribute=distribute,
            timeout=timeout,
        )
        seats = Seats(tree.stack([run_keys(key)]), {})
        chunk = Chunk(Family(lambda: algorithm, batched=False), [{"seed": random.seed_of(key)}], seats)
        with ranks.joined(distribute is not None, timeout) as team:
            sources = Sources(data, held_out, params, device=options.data_device)
            check_fits([chunk], sources, options, None, team.size)
            (run,) = train([chunk], sources, options, team, salvage)
        if run.failure:
            message = f"the run diverged after {run.failure.step} steps: {run.failure.cause}"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        return run


def sweep(
    make: Callable[..., Algorithm],
    data: Any,
    *,
    seeds: int | Iterable[int],
    grid: Mapping[str, Iterable[Any]] | None = None,
    static: Mapping[str, Iterable[Any]] | None = None,
    chunk: int | None = None,
    memory: float | None = None,
    fingerprint: bool = True,
    held_out: Any = None,
    params: Any = None,
    distribute: str | None = "runs",
    **fit_options: Any,
) -> Runs:
    """Train `make(**setting)` for every setting and seed, as batched programs.

    Seed `s` gets the initial state, batches and noise of `fit(random.key(s), ...)`. An exception that
    leaves the sweep, Ctrl-C too, has the runs so far in its `.runs`.

    Args:
        data: As for `fit`, or a function of a run's config: a dict of its setting and "seed". So are
            `held_out` and `params`. Such a function must give the same result when it is called again.
        seeds: A count, or a list.
        grid: Numbers that reach `make` as tensors, all in one batched program.
        static: Values of any kind that reach `make` as they are, with one program for each.
        chunk: The most runs to train at once, to bound memory.
        memory: The bytes that the sweep may use, by default those that are free. One that needs more is
            refused, with a `chunk` that would fit. `math.inf` skips the estimate.
        fingerprint: Hash shared data for the record. That takes a pass over it, which `checkpoint` needs.
        distribute: In a job of several processes, what the ranks share: "runs", "batches", or with None nothing.
        fit_options: The other options of `fit`.
    """
    with Salvage() as salvage:
        known = [field.name for field in dataclasses.fields(Options)]
        if "steps" not in fit_options or fit_options.keys() - known:
            raise TypeError(
                f"`sweep` needs `steps`, and takes these options of `fit`: {known}; it got {list(fit_options)}"
            )
        options = Options(distribute=distribute, **fit_options)
        grid_axes, static_axes = configs.axes("grid", grid), configs.axes("static", static)
        configs.check_names(make, grid_axes, static_axes)
        configs.check_used(make, grid_axes | static_axes, options, [*filter(callable, (data, held_out, params))])
        batched = configs.product({**grid_axes, "seed": configs.seed_list(seeds)})
        seats = Seats(
            torch.func.vmap(run_keys)(torch.stack([random.key(config["seed"]) for config in batched])),
            {name: configs.grid_tensor(name, [config[name] for config in batched]) for name in grid_axes},
        )
        size = len(batched) if chunk is None else _checks.count("chunk", chunk)
        families = [(setting, Family(functools.partial(make, **setting))) for setting in configs.product(static_axes)]
        chunks = [
            Chunk(
                family,
                [{**setting, **config} for config in batched[start : start + size]],
                tree.take(seats, slice(start, start + size)),
            )
            for setting, family in families
            for start in range(0, len(batched), size)
        ]
        hashed = fingerprint or options.checkpoint is not None
        with ranks.joined(distribute is not None, options.timeout) as team:
            sources = Sources(data, held_out, params, hashed=hashed, device=options.data_device)
            check_fits(chunks, sources, options, memory, team.size)
            return Runs(train(chunks, sources, options, team, salvage))
