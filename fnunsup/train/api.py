"""`fit` and `sweep`."""

import contextlib
import dataclasses
import functools
import itertools
import warnings
from collections.abc import Callable, Iterable, Sequence
from os import PathLike
from typing import Any, Literal

import torch

from fnunsup import _checks, random, tree
from fnunsup._numerics import row_slices
from fnunsup.data import as_tensors
from fnunsup.random import Key
from fnunsup.train.distributed.group import joined
from fnunsup.train.engine import configs
from fnunsup.train.engine.configs import Config, Settings
from fnunsup.train.engine.interruption import Salvage
from fnunsup.train.engine.loop import train
from fnunsup.train.engine.memory import check_fits
from fnunsup.train.engine.options import Callback, Options
from fnunsup.train.engine.run_batch import RunBatch, as_index, inputs_of
from fnunsup.train.engine.sources import Sources, grouped, is_function
from fnunsup.train.engine.step import BatchedAlgorithm, StepInputs, run_keys
from fnunsup.train.protocol import Algorithm
from fnunsup.train.results.run import Run
from fnunsup.train.results.runs import Runs
from fnunsup.train.stopping import Stop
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
    stop: Stop | None = None,
    checkpoint: str | PathLike[str] | None = None,
    save_every: int | None = None,
    callback: Callback | None = None,
    compile: bool = False,
    progress: bool | Literal["delayed"] = True,
    device: torch.device | str | None = None,
    distribute: str | None = None,
    timeout: float = 600,
    workers: int | None = None,
) -> Run:
    """Train one model. An exception that leaves it, Ctrl-C too, has the run so far in its `.runs`.

    Args:
        key: It decides the start, the batches and the noise.
        algorithm: What to train, from a combinator such as `descend` or from a method in `models`.
        steps: The number of steps.
        data: A tensor, NumPy array or numeric DataFrame, or a pytree of them with one row count. Or a `Dataset` of
            such rows. Or, without `batch_size`, a `DataLoader` or any other iterable of batches but a list or tuple.
        batch_size: Rows in each step, shuffled anew each epoch. Without it a step sees all rows in order.
        params: Where to start, in place of the algorithm's own initialisation.
        held_out: Such data, to evaluate every `every` steps and at the end. That gives the "val/" metrics.
        every: Steps between evaluations: by default 100 with minibatches, and 1 without.
        keep_best: `(metric, "min" or "max")`; the params at the best evaluation become `best_params`.
        stop: A rule from `plateau`, or a function that gets what `callback` does and says whether to prune the run.
        checkpoint: A folder to save to. The same call resumes from it, also with more `steps`.
        save_every: Steps between saves: by default `every` if that is given, or else 100.
        callback: Gets `(config, step, metrics)` for each run at each evaluation.
        compile: Compile the whole step. Results then differ from eager ones by rounding.
        progress: Show a progress bar, on rank 0 only. With "delayed" it appears only after two seconds.
        device: Where to train, by default where the data is. The data moves there whole, or batch by batch if
            ranks share the batches.
        distribute: In a job of several processes, "batches" gives each rank a slice of every batch.
        timeout: The seconds after which a silent rank ends the job.
        workers: The processes that read the rows of a `Dataset` ahead: by default one for each core, up to four.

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
            workers=workers,
        )
        if options.halving:
            raise ValueError("`stop` comes from fu.halving, which ranks the settings of a sweep; `fit` has one run")
        inputs, config = StepInputs(tree.stack([run_keys(key)]), {}), {"seed": random.seed_of(key)}
        alone = RunBatch(BatchedAlgorithm(lambda: algorithm, vmapped=False), {0: config}, inputs, options)
        (run,) = _trained([alone], data, held_out, params, salvage)
        if run.failure:
            message = f"the run diverged after {run.failure.step} steps: {run.failure.cause}"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        return run


def sweep(
    make: Callable[..., Algorithm],
    data: Any,
    *,
    seeds: int | Iterable[int],
    grid: Settings | None = None,
    static: Settings | Sequence[str] | None = None,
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
        grid: Numbers that reach `make` as tensors, all in one batched program: a dict of lists for their product,
            or a list of dicts for just those settings. Two settings that are equal in float32 are refused, and a
            name that `make` never reads gets a warning.
        static: Values of any kind that reach `make` as they are, with one program for each: again a dict of lists
            or a list of dicts. Or a list of the names in `grid` that are to be passed in this way.
        chunk: The most runs to train at once, to bound memory.
        memory: The bytes that the sweep may use, by default those that are free. One that needs more is
            refused, with a `chunk` that would fit. `math.inf` skips the estimate.
        fingerprint: Hash shared data for the record. That takes a pass over it, which `checkpoint` needs.
        distribute: In a job of several processes, what the ranks share: "runs", "batches", or with None nothing.
        fit_options: The other options of `fit`, of which `steps` is needed. Here `steps` and `batch_size` may be
            functions of the config, `stop` may come from `halving`, and a `checkpoint` may hold other seeds and
            settings too: only what it lacks is trained.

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
        settings, batched = configs.settings(grid, static)
        runs = [setting | {"seed": seed} for setting, seed in itertools.product(settings, configs.seed_list(seeds))]
        inputs = [*filter(is_function, (data, held_out, params))]
        chunks = _chunks(make, runs, batched, fit_options | {"distribute": distribute}, chunk, inputs)
        hashed = fingerprint or fit_options.get("checkpoint") is not None
        return Runs(_trained(chunks, data, held_out, params, salvage, hashed=hashed, memory=memory, chunk=chunk))


def _chunks(
    make: Callable[..., Algorithm],
    runs: Sequence[Config],
    batched: Sequence[str],
    options: dict[str, Any],
    chunk: int | None,
    inputs: Sequence[Callable[..., Tree]],
) -> list[RunBatch]:
    """The runs as batches of at most `chunk`, each with the same static values, `steps` and `batch_size`."""
    read: set[str] = set()
    functions = {name: options[name] for name in ("steps", "batch_size") if callable(options.get(name))}
    lengths = [{name: fn(configs.Watched(config, read)) for name, fn in functions.items()} for config in runs]
    by_length = functools.cache(lambda *own: Options(**options | dict(zip(functions, own, strict=True))))
    run_options = [by_length(*own.values()) for own in lengths]
    names = [name for name in runs[0] if name != "seed"]
    taking = configs.taking(make, names, read)
    axes = {name: [config[name] for config in runs] for name in names if name not in read}
    configs.check_used(make, axes, run_options[0], inputs)

    static = [name for name in names if name not in batched]
    static_keys = configs.value_keys(runs, static)
    all_inputs, size, chunks = (
        inputs_of(runs, batched),
        _checks.count("chunk", len(runs) if chunk is None else chunk),
        [],
    )
    for alike in grouped(range(len(runs)), static_keys.__getitem__):
        algorithm = BatchedAlgorithm(functools.partial(taking, **{name: runs[alike[0]][name] for name in static}))
        for indices in grouped(alike, lambda index: id(run_options[index])):
            for own in (indices[rows] for rows in row_slices(len(indices), size)):
                own_inputs = tree.take(all_inputs, as_index(own))
                chunks.append(RunBatch(algorithm, {i: runs[i] for i in own}, own_inputs, run_options[own[0]]))
    return chunks


def _trained(
    chunks: Sequence[RunBatch],
    data: Any,
    held_out: Any,
    params: Any,
    salvage: Salvage,
    *,
    hashed: bool = True,
    memory: float | None = None,
    chunk: int | None = None,
) -> list[Run]:
    options = chunks[0].options
    with joined(options.distribute is not None, options.timeout) as group, contextlib.ExitStack() as stack:
        sources = Sources(data, held_out, params, [own.options for own in chunks], hashed=hashed)
        if sources.stream:
            size = tree.rows(as_tensors(stack.enter_context(contextlib.closing(sources.stream)).first))
            sized = {id(own.options): dataclasses.replace(own.options, batch_size=size) for own in chunks}
            chunks = [dataclasses.replace(own, options=sized[id(own.options)]) for own in chunks]
        check_fits(chunks, sources, memory, group.size)
        return train(chunks, sources, group, salvage, chunk)
