"""Algorithms made of algorithms."""

import functools
from collections.abc import Callable

import torch

from fnunsup import _checks, _collectives, _describe, random, tree
from fnunsup.random import Key
from fnunsup.train.engine import failures
from fnunsup.train.engine.evaluation import in_parts
from fnunsup.train.protocol import Algorithm, Info, Init, State, averaged, starting_params
from fnunsup.tree import Tree


def alternate(init: Init | None, **parts: Algorithm) -> Algorithm:
    """One step of each part in keyword order, on shared params, each with its own carry and key.

    Metrics are prefixed with the part's name, as in "critic/loss".
    """
    if not parts or not all(isinstance(part, Algorithm) for part in parts.values()):
        raise TypeError("`alternate` needs one or more parts, each an Algorithm, as in critic=descend(...)")

    def start(key: Key, data: Tree, params: Tree = None) -> State:
        init_key, *keys = random.split(key, len(parts) + 1)
        params, carry = starting_params(init, init_key, data, params), {}
        for (name, part), own_key in zip(parts.items(), keys, strict=True):
            params, carry[name] = part.init(own_key, data, params)
        return State(params, carry)

    def step(key: Key, state: State, batch: Tree) -> tuple[State, Info]:
        params, carry, info = state.params, {}, {}
        for (name, part), own_key in zip(parts.items(), random.split(key, len(parts)), strict=True):
            with failures.part(name):
                (params, carry[name]), own_info = part.step(own_key, State(params, state.carry[name]), batch)
            info.update(_prefixed(name, own_info))
        return State(params, carry), info

    def evaluate(params: Tree, key: Key, data: Tree) -> Info:
        info = {}
        for (name, part), own_key in zip(parts.items(), random.split(key, len(parts)), strict=True):
            info.update(_prefixed(name, part.evaluate(params, own_key, data) if part.evaluate else {}))
        return info

    evaluates = any(part.evaluate for part in parts.values())
    return Algorithm(start, step, evaluate if evaluates else None, _describe.call("alternate", **parts))


def repeat(algorithm: Algorithm, times: int, *, split: bool = False) -> Algorithm:
    """`times` steps of `algorithm` as one, with the metrics averaged.

    With `split`, each takes its own slice of the batch, so the batch should be `times` as large.
    """
    times = _checks.count("times", times)

    def slices(rows: int) -> list[slice]:
        return [slice(i * rows // times, (i + 1) * rows // times) for i in range(times)]

    def rows_of(i: int, rows: int) -> int:
        return len(range(rows)[slices(rows)[i]]) if split else rows

    def step(key: Key, state: State, batch: Tree) -> tuple[State, Info]:
        rows = tree.rows(batch)
        if split and rows < times:
            raise ValueError(f"cannot split a batch of {rows} rows {times} `times`; raise `batch_size`")
        infos = []
        for i, own_key in enumerate(random.split(key, times)):
            with _collectives.resized(functools.partial(rows_of, i)):
                state, info = algorithm.step(own_key, state, tree.take(batch, slices(rows)[i]) if split else batch)
            infos.append(averaged(info))
        return state, tree.map(torch.mean, tree.stack(infos))

    evaluate = in_parts(algorithm.evaluate, slices) if split and algorithm.evaluate else algorithm.evaluate
    return Algorithm(algorithm.init, step, evaluate, _describe.call("repeat", algorithm, times, split=split))


def map_params(fn: Callable[[Tree, Key, Tree], Tree]) -> Algorithm:
    """A step that replaces the params with `fn(params, key, batch)`: a moving average, a projection."""

    def start(key: Key, data: Tree, params: Tree = None) -> State:
        return State(starting_params(None, key, data, params), ())

    def step(key: Key, state: State, batch: Tree) -> tuple[State, Info]:
        params = fn(state.params, key, batch)
        failures.note("the new value of {}", params)
        return State(params, ()), {}

    return Algorithm(start, step, description=_describe.call("map_params", fn))


def _prefixed(prefix: str, info: Info) -> Info:
    return {f"{prefix}/{name}": value for name, value in info.items()}
