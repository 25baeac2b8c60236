"""Expectation-maximisation, over all rows or stepwise (Cappé and Moulines, 2009)."""

from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor

from fnunsup import _checks, _collectives, _describe, random, tree
from fnunsup._numerics import cast, row_slices, widen
from fnunsup.optim.schedules import Rate, value_at
from fnunsup.random import Key
from fnunsup.train.engine.evaluation import in_parts
from fnunsup.train.protocol import Algorithm, Evaluate, Info, Init, State, averaged, per_row, starting_params
from fnunsup.tree import Tree

EStep: TypeAlias = Callable[..., tuple[Tree, Info]]


def em(
    init: Init | None,
    e_step: EStep,
    m_step: Callable[..., Any],
    *,
    rate: Rate | None = None,
    block: int | None = 4096,
    evaluate: Evaluate | None = None,
    has_info: bool = False,
    constants: Callable[[Tree, Tree], Tree] | None = None,
    running: Callable[[Tree, Tree], Tree] | None = None,
) -> Algorithm:
    """Alternate an E-step, which sums statistics over the rows, and an M-step, which makes params of them.

    Args:
        init: `init(key, data)` gives the starting params.
        e_step: `e_step(params, key, batch)` gives `(statistics, info)`. The statistics are sums over rows.
        m_step: `m_step(params, statistics, rows)` gives the new params. The statistics are scaled to the
            `rows` of the data.
        rate: Needed for minibatches: a number in (0, 1], or a schedule. The M-step then gets a running average
            of the statistics, which starts at the first batch and moves by this share.
        block: The rows that the E-step gets at a time, which bounds memory. Pass None if it needs them all at once.
        evaluate: The held-out metrics. By default they are the E-step's info. With `constants` there is no default.
        has_info: The M-step returns a dict of metrics as its last result, as in `(params, info)`.
        constants: `constants(params, data)` is computed once from the starting params and all the data, such as
            a floor under the variances. Both steps get it as their last argument.
        running: For an M-step that keeps running statistics by a rule of its own, or needs the rows, for instance
            to restart an empty component. `running(params, data)` gives their starting value, which may be `()`.
            The M-step is then `m_step(params, statistics, batch, running, share)` and returns `(params, running)`.
            The statistics are those of the batch, unscaled. `share` is the rate, or 1 at the first step and
            without a `rate`.

    >>> def e_step(mean, key, x):
    ...     return x.sum(0), {"error": (x - mean).square()}
    >>> averaging = em(lambda key, x: x[0], e_step, lambda mean, total, rows: total / rows)
    >>> key, x = random.key(0), torch.tensor([1.0, 2.0, 6.0])
    >>> state, info = averaging.step(key, averaging.init(key, x), x)
    >>> float(state.params)
    3.0
    """
    if block is not None:
        _checks.count("block", block)
    _checks.rate(rate)

    def start(key: Key, data: Tree, params: Tree = None) -> State:
        params = starting_params(init, key, data, params)
        extra = () if constants is None else (constants(params, data),)
        if rate is None:
            # The row count is kept as a shape, so that `step` can check it without reading a value.
            carry = {"rows": torch.empty(tree.rows(data), 0, device=key.device)}
        else:
            count = torch.zeros((), dtype=torch.int64, device=key.device)
            carry = {"rows": count + tree.rows(data), "count": count}
        if running is not None:
            carry["running"] = running(params, data)
        elif rate is not None:
            statistics, _ = e_step(params, key, tree.take(data, slice(block)), *extra)
            carry["statistics"] = tree.map(lambda s: torch.zeros_like(widen(s)), statistics)
        return State(params, (*extra, carry) if extra else carry)

    def step(key: Key, state: State, batch: Tree) -> tuple[State, Info]:
        *extra, carry = (state.carry,) if constants is None else state.carry
        size = _collectives.total_rows(tree.rows(batch))
        if rate is None:
            _checks.all_rows(size, len(carry["rows"]), "give the algorithm a `rate` for stepwise EM")
        statistics, info = _summed(lambda *args: e_step(*args, *extra), state.params, key, batch, block)

        arguments: tuple[Any, ...]
        if running is not None:
            arguments = statistics, batch, carry["running"], 1.0 if rate is None else _share(rate, carry["count"])
        elif rate is None:
            arguments = statistics, torch.full((), size, device=key.device)
        else:
            share = _share(rate, carry["count"])
            carry = {**carry, "statistics": _mixed(carry["statistics"], statistics, share, carry["rows"], size)}
            arguments = carry["statistics"], carry["rows"]
        if rate is not None:
            carry = {**carry, "count": carry["count"] + 1}

        results = _named(m_step(state.params, *arguments, *extra), running=running is not None, info=has_info)
        if running is not None:
            carry = {**carry, "running": results["running"]}
        return State(results["params"], (*extra, carry) if extra else carry), info | averaged(results.get("info", {}))

    def e_step_info(params: Tree, key: Key, data: Tree) -> Info:
        return per_row(e_step(params, key, data)[1], tree.rows(data))

    measure = evaluate or (e_step_info if constants is None else None)
    in_blocks = None if measure is None else in_parts(measure, lambda rows: row_slices(rows, block or rows))
    return Algorithm(start, step, in_blocks, _describe.call("em", e_step, m_step, rate=rate))


def _share(rate: Rate, count: Tensor) -> Tensor:
    """The weight of the newest batch, in float64. The first has nothing to be averaged with."""
    return torch.where(count == 0, 1, value_at(rate, count) * torch.ones_like(count, dtype=torch.float64))


def _mixed(average: Tree, statistics: Tree, share: Tensor, rows: Tensor, size: int) -> Tree:
    """The running average after a batch of `size` rows, whose statistics are scaled to all `rows`."""
    scale = share * rows / size
    return tree.map(lambda old, new: cast(1 - share, old) * old + cast(scale, old) * new, average, statistics)


def _named(result: Any, **expected: bool) -> dict[str, Any]:
    """The results of an M-step by name: the params, and then those that are `expected`."""
    names = ["params", *(name for name in expected if expected[name])]
    if len(names) == 1:
        return {"params": result}
    if type(result) is not tuple or len(result) != len(names):
        raise TypeError(f"with these options of `em`, `m_step` must return ({', '.join(names)})")
    return dict(zip(names, result, strict=True))


def _summed(e_step: EStep, params: Tree, key: Key, batch: Tree, block: int | None) -> tuple[Tree, Info]:
    """The statistics of the batch, which other ranks may hold parts of, and the info of this rank's rows."""
    with _collectives.drawing_by_row():
        statistics, info = _in_blocks(e_step, params, key, batch, block)
    return _collectives.psum(statistics), info


def _in_blocks(e_step: EStep, params: Tree, key: Key, batch: Tree, block: int | None) -> tuple[Tree, Info]:
    """The statistics summed, and the info averaged, over blocks of rows."""
    rows = tree.rows(batch)
    if block is None or rows <= block:
        statistics, info = e_step(params, key, batch)
        return statistics, averaged(info)
    blocks, total = row_slices(rows, block), None
    if _collectives.is_shared():
        key = random.fold_in(key, _collectives.axis_index())
    for own_rows, own_key in zip(blocks, random.split(key, len(blocks)), strict=True):
        part = tree.take(batch, own_rows)
        statistics, info = e_step(params, own_key, part)
        result = statistics, {name: value * (tree.rows(part) / rows) for name, value in averaged(info).items()}
        total = result if total is None else tree.map(torch.add, total, result)
    assert total is not None
    return total
