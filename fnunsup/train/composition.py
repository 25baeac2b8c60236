"""Algorithms made of algorithms."""

import functools
from collections.abc import Callable

import torch

from fnunsup import _checks, _collectives, _describe, random, tree
from fnunsup.random import Key
from fnunsup.train.engine import failures
from fnunsup.train.engine.evaluation import in_parts
from fnunsup.train.protocol import Algorithm, Evaluate, Info, Init, State, averaged, starting_params
from fnunsup.tree import Tree


def alternate(
    init: Init | None, *, prefix: bool = True, evaluate: Evaluate | None = None, **parts: Algorithm
) -> Algorithm:
    """One step of each part in keyword order, on shared params, each with its own carry and key.

    Args:
        init: `init(key, data)` gives the params of all the parts, whose own `init` may then be None.
        prefix: Put a part's name before its metrics, as in "critic/loss". Without it, their names must differ.
        evaluate: `evaluate(params, key, data)` gives the held-out metrics. By default they are those of every part.
        **parts: The algorithms, by name.

    A gradient step, and then a projection onto the unit interval:

    >>> import fnunsup as fu
    >>> descent = fu.descend(lambda w, key, x: ((x - w).square(), {}), None, fu.optim.sgd(0.5))
    >>> clip = map_params(lambda w, key, x: w.clamp(0, 1))
    >>> both = alternate(lambda key, x: torch.zeros(()), descent=descent, clip=clip, prefix=False)
    >>> state, history = fu.unroll(fu.random.key(0), both, torch.tensor([3.0]), steps=2)
    >>> state.params, history
    (tensor(1.), {'loss': tensor([9., 4.])})
    """
    if isinstance(prefix, Algorithm) or isinstance(evaluate, Algorithm):
        raise TypeError("`prefix` and `evaluate` are options of `alternate`; give the part another name")
    if not parts or not all(isinstance(part, Algorithm) for part in parts.values()):
        raise TypeError("`alternate` needs one or more parts, each an Algorithm, as in critic=descend(...)")

    def joined(info: Info, part: str, own: Info) -> Info:
        if prefix:
            return info | {f"{part}/{name}": value for name, value in own.items()}
        if both := sorted(info.keys() & own.keys()):
            raise ValueError(f"{part!r} and an earlier part both report {both}; rename them, or leave `prefix` on")
        return {**info, **own}

    def start(key: Key, data: Tree, params: Tree = None) -> State:
        init_key, *keys = random.split(key, len(parts) + 1)
        params, carry = starting_params(init, init_key, data, params), {}
        for (name, part), own_key in zip(parts.items(), keys, strict=True):
            params, carry[name] = part.init(own_key, data, params)
        return State(params, carry)

    def step(key: Key, state: State, batch: Tree) -> tuple[State, Info]:
        params, carry = state.params, {}
        info: Info = {}
        for (name, part), own_key in zip(parts.items(), random.split(key, len(parts)), strict=True):
            with failures.part(name):
                (params, carry[name]), own_info = part.step(own_key, State(params, state.carry[name]), batch)
            info = joined(info, name, own_info)
        return State(params, carry), info

    def evaluate_parts(params: Tree, key: Key, data: Tree) -> Info:
        info: Info = {}
        for (name, part), own_key in zip(parts.items(), random.split(key, len(parts)), strict=True):
            info = joined(info, name, part.evaluate(params, own_key, data) if part.evaluate else {})
        return info

    if evaluate is None and any(part.evaluate for part in parts.values()):
        evaluate = evaluate_parts
    return Algorithm(start, step, evaluate, _describe.call("alternate", **parts))


def repeat(algorithm: Algorithm, times: int, *, split: bool = False) -> Algorithm:
    """`times` steps of `algorithm` as one, with the metrics averaged.

    Args:
        algorithm: The algorithm to repeat. Each of its steps gets its own key.
        times: How many of its steps make one.
        split: Give each step its own slice of the batch, which should then be `times` as large.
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
    """A step that changes the params without a gradient, as a moving average or a projection does.

    Args:
        fn: `fn(params, key, batch)` gives the new params.
    """

    def start(key: Key, data: Tree, params: Tree = None) -> State:
        return State(starting_params(None, key, data, params), ())

    def step(key: Key, state: State, batch: Tree) -> tuple[State, Info]:
        params = fn(state.params, key, batch)
        failures.note("the new value of {}", params)
        return State(params, ()), {}

    return Algorithm(start, step, description=_describe.call("map_params", fn))
