"""`fit` and `sweep`."""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Iterable, Mapping
from os import PathLike
from typing import Any, Literal

import torch

from fnunsup import _checks, random, tree
from fnunsup._numerics import row_slices
from fnunsup.random import Key
from fnunsup.train.distributed.group import joined
from fnunsup.train.engine import configs
from fnunsup.train.engine.interruption import Salvage
from fnunsup.train.engine.loop import train
from fnunsup.train.engine.memory import check_fits
from fnunsup.train.engine.options import Callback, Options
from fnunsup.train.engine.run_batch import RunBatch
from fnunsup.train.engine.sources import Sources
from fnunsup.train.engine.step import BatchedAlgorithm, StepInputs, run_keys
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
    progress: bool | Literal["delayed"] = True,
    device: torch.device | str | None = None,
    distribute: str | None = None,
    timeout: float = 600,
) -> Run:
    """Train one model. An exception that leaves it, Ctrl-C too, has the run so far in its `.runs`.

    Args:
        key: It decides the start, the batches and the noise.
        algorithm: What to train, from a combinator such as `descend` or from a method in `models`.
        steps: The number of steps.
        data: A tensor, NumPy array or numeric DataFrame, or a pytree of them with one row count.
        batch_size: Rows in each step, shuffled anew each epoch. Without it a step sees all rows in order.
        params: Where to start, in place of the algorithm's own initialisation.
        held_out: Data to evaluate every `every` steps and at the end, which gives the "val/" metrics.
        every: Steps between evaluations: by default 100 with minibatches, and 1 without.
        keep_best: `(metric, "min" or "max")`; the params at the best evaluation become `best_params`.
        stop: A rule from `plateau`.
        checkpoint: A folder to save to. The same call resumes from it, also with more `steps`.
        save_every: Steps between saves: by default `every` if that is given, or else 100.
        callback: Gets `(config, step, metrics)` for each run at each evaluation.
        compile: Compile the whole step. Results then differ from eager ones by rounding.
        progress: Show a progress bar, on rank 0 only. With "delayed" it appears only after two seconds.
        device: Where to train, by default where the data is. The data moves there whole, or batch by batch if
            ranks share the batches.
        distribute: In a job of several processes, "batches" gives each rank a slice of every batch.
        timeout: The seconds after which a silent rank ends the job.

    >>> import fnunsup as fu
    >>> def loss(params, key, batch):
    ...     return (batch - params).square(), {}
    >>> algorithm = fu.descend(loss, lambda key, data: torch.zeros(()), fu.optim.sgd(0.25))
    >>> fu.fit(fu.random.key(0), algorithm, torch.tensor([1.0, 3.0]), steps=30, progress=False).params
    tensor(2.)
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
        inputs = StepInputs(tree.stack([run_keys(key)]), {})
        alone = RunBatch(BatchedAlgorithm(lambda: algorithm, vmapped=False), {0: {"seed": random.seed_of(key)}}, inputs)
        with joined(distribute is not None, timeout) as group:
            sources = Sources(data, held_out, params, device=options.data_device)
            check_fits([alone], sources, options, None, group.size)
            (run,) = train([alone], sources, options, group, salvage)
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
        make: A function that gets each name in `grid` and `static` as a keyword, and returns an `Algorithm`.
        data: As for `fit`, or a function of a run's config: a dict of its setting and "seed". So are
            `held_out` and `params`. Such a function must give the same result when it is called again.
        seeds: A count, or a list.
        grid: Numbers that reach `make` as tensors, all in one batched program. Two that are equal in float32 are
            refused, and a name that `make` never reads gets a warning.
        static: Values of any kind that reach `make` as they are, with one program for each.
        chunk: The most runs to train at once, to bound memory.
        memory: The bytes that the sweep may use, by default those that are free. One that needs more is
            refused, with a `chunk` that would fit. `math.inf` skips the estimate.
        fingerprint: Hash shared data for the record. That takes a pass over it, which `checkpoint` needs.
        distribute: In a job of several processes, what the ranks share: "runs", "batches", or with None nothing.
        fit_options: The other options of `fit`, of which `steps` is needed.

    >>> import fnunsup as fu
    >>> def make(lr):
    ...     loss = lambda params, key, batch: ((batch - params).square(), {})
    ...     return fu.descend(loss, lambda key, data: fu.random.normal(key, ()), fu.optim.sgd(lr))
    >>> runs = fu.sweep(make, torch.tensor([1.0, 3.0]), grid={"lr": [0.01, 0.25]}, seeds=3, steps=10, progress=False)
    >>> runs.best("loss", "min").config["lr"]
    0.25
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
        chunks = _chunks(make, static_axes, grid_axes, configs.seed_list(seeds), chunk)
        hashed = fingerprint or options.checkpoint is not None
        with joined(distribute is not None, options.timeout) as group:
            sources = Sources(data, held_out, params, hashed=hashed, device=options.data_device)
            check_fits(chunks, sources, options, memory, group.size)
            return Runs(train(chunks, sources, options, group, salvage))


def _chunks(
    make: Callable[..., Algorithm],
    static: Mapping[str, list[Any]],
    grid: Mapping[str, list[Any]],
    seeds: list[int],
    chunk: int | None,
) -> list[RunBatch]:
    """The runs of a sweep in order, as batches of at most `chunk` runs with the same static values."""
    points = configs.product({**grid, "seed": seeds})
    inputs = StepInputs(
        torch.func.vmap(run_keys)(torch.stack([random.key(point["seed"]) for point in points])),
        {name: configs.grid_tensor(name, [point[name] for point in points]) for name in grid},
    )
    size, chunks = len(points) if chunk is None else _checks.count("chunk", chunk), []
    for number, setting in enumerate(configs.product(static)):
        algorithm = BatchedAlgorithm(functools.partial(make, **setting))
        for rows in row_slices(len(points), size):
            own = enumerate((setting | point for point in points[rows]), number * len(points) + rows.start)
            chunks.append(RunBatch(algorithm, dict(own), tree.take(inputs, rows)))
    return chunks
