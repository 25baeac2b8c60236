"""The one training step, which `fit`, `sweep` and `unroll` share."""

from typing import NamedTuple

import torch
from torch import Tensor

from fnunsup import _checks, _collectives, _columns, _dropped, random, tree
from fnunsup.data import as_tensors
from fnunsup.data._features import CONDITION, FEATURES, columns_of, fitted_columns, in_fitted_order
from fnunsup.random import Key
from fnunsup.train.engine.batches import batch_indices
from fnunsup.train.protocol import Algorithm, Info, State, averaged, on_device
from fnunsup.tree import Tree


class Keys(NamedTuple):
    """The four streams of a run."""

    init: Key
    batches: Key
    steps: Key
    evaluation: Key


def run_keys(key: Key) -> Keys:
    return Keys(*random.split(key, 4))


class Window(NamedTuple):
    """Where a run's rows are in data that several runs share: their number, and the first in each leaf."""

    rows: Tensor
    starts: dict[str, Tensor]  # by path; a leaf that is not listed belongs to the run as a whole


def take_step(
    algorithm: Algorithm,
    keys: Keys,
    state: State,
    step: Tensor,
    data: Tree,
    window: Window,
    index: Tensor | None = None,
    *,
    size: int,
    shuffle: bool,
) -> tuple[State, Info]:
    """Draw a run's batch of `size` rows for step number `step`, and train on it.

    `index` is the batch's `batch_indices`, if the caller has worked them out ahead.
    """
    (leaves, replaced), part = tree.edit(data), _collectives.own_rows(size)
    if shuffle:
        index = batch_indices(keys.batches, step, window.rows, size, part) if index is None else index
        batch = {path: x[(index + window.starts.get(path, 0)).to(x.device)] for path, x in leaves.items()}
    else:
        index = torch.arange(part.start, part.stop if window.starts else part.start, device=step.device)
        batch = {path: x[part.start : part.stop] if _collectives.is_shared() else x for path, x in leaves.items()}
        batch |= {path: leaves[path][(index + start).to(leaves[path].device)] for path, start in window.starts.items()}
    batch = replaced({path: x.to(step.device) for path, x in batch.items()})
    new_state, info = algorithm.step(random.fold_in(keys.steps, step), state, batch)
    info = on_device(averaged(info), step.device)
    return State(*new_state), _collectives.pmean(info)


def watched(algorithm: Algorithm) -> Algorithm:
    """`algorithm` with a step that refuses to drop a new value."""

    def step(key: Key, state: State, batch: Tree) -> tuple[State, Info]:
        with _dropped.watching(state.params) as watch:
            (params, carry), info = algorithm.step(key, state, batch)
            if watch:
                watch.check(params)
        return State(params, carry), info

    return algorithm._replace(step=step)


def unroll(
    key: Key, algorithm: Algorithm, data: Tree, *, steps: int, batch_size: int | None = None, params: Tree = None
) -> tuple[State, Info]:
    """The final state and history of `fit`, as a function that works under `grad` and `vmap`.

    It does not evaluate, stop early or watch for divergence.
    """
    steps = _checks.count("steps", steps)
    columns = columns_of(data) | fitted_columns(params)
    data = as_tensors(in_fitted_order(data, params, "data"))
    rows = tree.rows(data)
    check_batch_size(batch_size, rows)
    key = on_device_of(key, data)
    keys, window = run_keys(key), Window(torch.full((), rows, device=key.device), {})
    state = State(*algorithm.init(keys.init, data, params))
    infos: list[Info] = []
    for step in torch.arange(steps, device=key.device):
        own = algorithm if infos else watched(algorithm)
        state, info = take_step(own, keys, state, step, data, window, size=batch_size or rows, shuffle=bool(batch_size))
        infos.append(info)
    params = _columns.named(state.params, columns.get(FEATURES), columns.get(CONDITION))
    return State(params, state.carry), tree.stack(infos)


def check_batch_size(batch_size: int | None, rows: int) -> None:
    if batch_size is not None and _checks.count("batch_size", batch_size) > rows:
        raise ValueError(f"`batch_size` is {batch_size}, but the data has {rows} rows; lower it, or leave it out")


def on_device_of(key: Key, data: Tree) -> Key:
    return random.checked(key).to(next((x.device for x in tree.leaves(data)), None))
