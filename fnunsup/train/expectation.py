"""Expectation-maximisation, over all rows or stepwise (Cappé and Moulines, 2009)."""

from collections.abc import Callable
from typing import TypeAlias

import torch
from torch import Tensor

from fnunsup import _checks, _collectives, _describe, random, tree
from fnunsup._numerics import cast, widen
from fnunsup.optim.schedules import Rate, value_at
from fnunsup.random import Key
from fnunsup.train.engine.evaluation import in_parts
from fnunsup.train.protocol import Algorithm, Evaluate, Info, Init, State, averaged, per_row, starting_params
from fnunsup.tree import Tree

EStep: TypeAlias = Callable[[Tree, Key, Tree], tuple[Tree, Info]]


def em(
    init: Init | None,
    e_step: EStep,
    m_step: Callable[[Tree, Tree, Tensor], Tree],
    *,
    rate: Rate | None = None,
    block: int | None = 4096,
    evaluate: Evaluate | None = None,
) -> Algorithm:
    """Alternate `e_step(params, key, batch) -> (statistics, info)` and `m_step(params, statistics, rows)`.

    The statistics are sums over rows. They are taken `block` rows at a time, which bounds memory; pass
    None if the E-step needs all rows at once. The M-step gets them scaled to the `rows` of the data.

    Minibatches need a `rate` in (0, 1], a number or a schedule: the M-step then gets a running average
    that starts at the first batch and moves by that share. Held-out data gets the E-step's info.
    """
    if block is not None:
        _checks.count("block", block)
    _checks.rate(rate)

    def start(key: Key, data: Tree, params: Tree = None) -> State:
        params = starting_params(init, key, data, params)
        rows = tree.rows(data)
        if rate is None:
            # The row count is kept as a shape, so that `step` can check it without reading a value.
            return State(params, {"rows": torch.empty(rows, 0, device=key.device)})
        statistics, _ = e_step(params, key, tree.take(data, slice(block)))
        zeros = tree.map(lambda s: torch.zeros_like(widen(s)), statistics)
        count = torch.zeros((), dtype=torch.int64, device=key.device)
        return State(params, {"rows": count + rows, "count": count, "statistics": zeros})

    def full_step(key: Key, state: State, batch: Tree) -> tuple[State, Info]:
        rows = len(state.carry["rows"])
        _checks.all_rows(_collectives.total_rows(tree.rows(batch)), rows, "give the algorithm a `rate` for stepwise EM")
        statistics, info = _summed(e_step, state.params, key, batch, block)
        params = m_step(state.params, statistics, torch.full((), rows, device=key.device))
        return State(params, state.carry), info

    def stepwise_step(key: Key, state: State, batch: Tree) -> tuple[State, Info]:
        assert rate is not None
        rows, count = state.carry["rows"], state.carry["count"]
        new, info = _summed(e_step, state.params, key, batch, block)
        share = torch.where(count == 0, 1, value_at(rate, count) * torch.ones_like(count, dtype=torch.float64))
        scale = share * rows / _collectives.total_rows(tree.rows(batch))
        statistics = tree.map(
            lambda old, new: cast(1 - share, old) * old + cast(scale, old) * new, state.carry["statistics"], new
        )
        carry = {"rows": rows, "count": count + 1, "statistics": statistics}
        return State(m_step(state.params, statistics, rows), carry), info

    def evaluate_info(params: Tree, key: Key, data: Tree) -> Info:
        return per_row(e_step(params, key, data)[1], tree.rows(data))

    step = full_step if rate is None else stepwise_step
    in_blocks = in_parts(evaluate or evaluate_info, lambda rows: _blocks(rows, block))
    return Algorithm(start, step, in_blocks, _describe.call("em", e_step, m_step, rate=rate))


def _blocks(rows: int, block: int | None) -> list[slice]:
    size = block or rows
    return [slice(start, start + size) for start in range(0, rows, size)]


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
    blocks, total = _blocks(rows, block), None
    if _collectives.is_shared():
        key = random.fold_in(key, _collectives.axis_index())
    for own_rows, own_key in zip(blocks, random.split(key, len(blocks)), strict=True):
        part = tree.take(batch, own_rows)
        statistics, info = e_step(params, own_key, part)
        result = statistics, {name: value * (tree.rows(part) / rows) for name, value in averaged(info).items()}
        total = result if total is None else tree.map(torch.add, total, result)
    assert total is not None
    return total
